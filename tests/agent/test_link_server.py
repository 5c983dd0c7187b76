"""The coordinator's end of its links, over real sockets. The test plays the other nodes."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing

import pytest

from mithril_ckpt.agent import agent, coordinator_link
from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.coordinator_link import Downlink, serve_link
from mithril_ckpt.errors import Timeout
from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.wire.messages import Announce, Done, Follow, Report
from tests.support.rules import RUN, job, receipt, snap, status

FOLLOW = Follow(RUN, (1, 0), "a node")


class Coordinating:
    def __init__(self, folder, stack):
        self.agent, self._stack = Agent(str(folder), "n0"), stack
        self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))

    def begin(self, nodes):
        with self.agent.change():
            self.agent.begin(job(nodes))

    def follow(self):
        """As the daemon does once it has read a `Follow`."""
        ours = Channel(socket.create_connection(self._listener.getsockname(), 60))
        with closing(Channel(self._listener.accept()[0])) as theirs, pytest.raises(ConnectionAbortedError):
            serve_link(self.agent, theirs, FOLLOW)
        self._stack.enter_context(closing(ours)).expect(Done)
        return ours


@pytest.fixture
def first(tmp_path):
    with ExitStack() as stack:
        yield Coordinating(tmp_path, stack)


def arrive(channel, step, ranks, world):
    channel.send(Report([status(step, "memory")], [(receipt(step, rank, world), "memory") for rank in ranks]))


def await_complete(channel, step):
    """Returns how many announcements that took."""
    count = 1
    while not any(s.snapshot == snap(step) and s.complete for s in channel.expect(Announce).statuses):
        count += 1
    return count


@pytest.mark.parametrize("nodes", [4, 200])
def test_one_thread_serves_any_number_of_nodes_with_a_few_messages_each(first, nodes):
    before = set(threading.enumerate())
    first.begin(nodes)
    channels = [first.follow() for _ in range(nodes)]
    for rank, channel in enumerate(channels):
        arrive(channel, 1, [rank], nodes)
    assert max(await_complete(channel, 1) for channel in channels) <= 3
    assert len(set(threading.enumerate()) - before) == 1


def test_nodes_that_stop_reading_or_stop_in_mid_message_hold_up_no_other(first):
    first.begin(3)
    deaf, stuttering, healthy = (first.follow() for _ in range(3))
    frame = bytearray()
    stuttering.send_raw, send_raw = frame.extend, stuttering.send_raw
    arrive(stuttering, 1000, [1], 3)
    send_raw(memoryview(frame)[:-5])

    for step in range(100):  # Far more than a socket holds.
        with first.agent.change() as ledger:
            ledger.statuses.fail(snap(step), ["remote"], "long" * (1 << 16))
        arrive(healthy, step, range(3), 3)
        await_complete(healthy, step)
    assert sum(bool(connection.unsent) for connection in first.agent.downlinks.server()._connections) >= 2

    send_raw(memoryview(frame)[-5:])
    arrive(healthy, 1000, [0, 2], 3)
    assert await_complete(deaf, 1000) < 100 and await_complete(stuttering, 1000) < 100


def test_a_node_that_sends_nonsense_loses_only_its_own_link(first):
    first.begin(2)
    rude, healthy = first.follow(), first.follow()
    rude.expect(Announce)
    rude.send(Done())
    with pytest.raises(ConnectionError):
        rude.receive()
    arrive(healthy, 1, range(2), 2)
    assert await_complete(healthy, 1)


def test_only_a_few_nodes_hold_a_thread_while_they_wait_for_the_job_to_begin(first, monkeypatch):
    monkeypatch.setattr(agent, "_JOB_WAIT_S", 60)
    monkeypatch.setattr(coordinator_link, "_EARLY_LINKS", 2)
    with ThreadPoolExecutor(5) as pool:
        ended = as_completed([pool.submit(Downlink, first.agent, FOLLOW) for _ in range(5)])
        assert all(isinstance(next(ended).exception(), Timeout) for _ in range(3))
        first.begin(6)
        assert [bool(link.result().news()) for link in ended] == [True, True]
