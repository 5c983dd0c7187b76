"""The kernel's counts, against amounts that the test chose."""

import os
import socket

from mithril_ckpt.bench import counters
from mithril_ckpt.tiers.shared_memory import HUGE_PAGE_BYTES, Region
from tests.support.agents import eventually

US = [os.getpid()]


def test_a_region_counts_once_and_for_as_long_as_it_is_mapped():
    region = Region.allocate(HUGE_PAGE_BYTES)
    inode, twin = region.id, Region(os.dup(region.fd))
    assert counters.memory_files(US * 2)[inode] == HUGE_PAGE_BYTES
    view = region.view
    region.close()
    twin.close()
    assert counters.memory_files(US)[inode] == HUGE_PAGE_BYTES
    del view
    assert inode not in counters.memory_files(US)


def test_the_peak_has_memory_that_was_given_back_before_the_end():
    with counters.PeakMemory(US[0], [], counters.memory_files(US)) as peak:
        region = Region.allocate(2 * HUGE_PAGE_BYTES)
        eventually(lambda: peak.shared_bytes == region.nbytes)
        region.close()
    assert peak.shared_bytes == 2 * HUGE_PAGE_BYTES and peak.private_bytes > 0


def test_bytes_are_counted_by_connection():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as sender,
        server.accept()[0] as receiver,
    ):
        sender.sendall(bytes(12_345))
        receiver.recv(12_345, socket.MSG_WAITALL)
        counts = counters.received_bytes(US)
        assert [counts[os.fstat(one.fileno()).st_ino] for one in (sender, receiver)] == [0, 12_345]
