"""A peer copy in stripes, between a real sender and a real agent."""

import socket
import threading
from contextlib import closing

import pytest

import mithril_ckpt as mc
from mithril_ckpt.tiers.memory import MemoryTier
from mithril_ckpt.tiers.peer import PeerTier
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.tiers.tier import Unreachable, Unreadable
from mithril_ckpt.wire import messages as m
from mithril_ckpt.wire.bulk import Pacer
from mithril_ckpt.wire.channel import Channel
from tests.support.runs import state_at

SIZE = 13_000_000  # Enough for three stripes.


class Copy:
    """Of a stored step into the memory of another run's agent. `fault` is given each window of the image."""

    def __init__(self, root, session):
        self.receipt = root.holdings(root.claim_of(1).run).receipts[0]
        self._reader, self._memory = root.open(self.receipt), MemoryTier(session.address.connect)
        self._node = m.Node("n", "", "127.0.0.1", session.listen("127.0.0.1", "s"))
        self.channels, self.most_channels, self.fault = [], 4, lambda window, stop: window
        self.manifest, self.part_names = self._reader.manifest, list
        self.tier = PeerTier("n", self.dial, Pacer(None), repair=True, connections=4)

    def dial(self):
        if len(self.channels) >= self.most_channels:
            raise ConnectionRefusedError
        self.channels.append(Channel.dial(self._node, "s", 30))
        return self.channels[-1]

    def stream(self, start, stop):
        return (self.fault(window, stop) for window in self._reader.stream(start, stop))

    def put(self):
        counts = []
        self.tier.put(self.receipt, self, "a root", counts.append)
        assert counts == list(range(1, len(counts) + 1))

    def is_held(self):
        return self.receipt in self._memory.holdings(self.receipt.run).receipts

    def assert_whole(self):
        with closing(self._memory.open(self.receipt)) as held:
            images = [
                b"".join(map(bytes, one.stream(0, self.receipt.nbytes))) for one in (held, self._reader)
            ]
        assert images[0] == images[1]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    with mc.Checkpointer(folder := tmp_path_factory.mktemp("run")) as ckpt:
        ckpt.save(1, state_at(1, SIZE))
    return Root.at(folder)


@pytest.fixture
def copy(root, tmp_path):
    with mc.Checkpointer(tmp_path) as ckpt, closing((copy := Copy(root, ckpt._session)).tier):
        yield copy


@pytest.mark.parametrize("connections", [1, 2, 3])
def test_an_image_lands_whole_on_the_connections_that_there_are(copy, connections):
    stops = set()
    copy.most_channels, copy.fault = connections, lambda window, stop: stops.add(stop) or window
    copy.put()
    assert len(stops) == len(copy.channels) == connections
    copy.assert_whole()


@pytest.mark.parametrize(
    ("fault", "error"), [("flip", mc.Damaged), ("bad sector", Unreadable), ("cut", Unreachable)]
)
def test_a_fault_in_the_last_stripe_alone_is_reported_and_the_next_try_works(copy, fault, error):
    def spoil(window, stop):
        if stop < copy.receipt.nbytes:
            return window
        if fault == "bad sector":
            raise mc.StorageError(fault)
        if fault == "cut":
            copy.channels[-1].socket.shutdown(socket.SHUT_WR)
        return memoryview(bytes([window[0] ^ 1]) + window[1:])

    copy.most_channels, copy.fault = 9, spoil
    with pytest.raises(error):
        copy.put()
    assert not copy.is_held()
    copy.fault = lambda window, stop: window
    copy.put()
    copy.assert_whole()


@pytest.mark.parametrize("wrong", [{"ticket": "another"}, {"number": 0}, {"number": 3}], ids=str)
def test_a_stripe_that_is_not_due_is_hung_up_on(copy, wrong):
    with closing(copy.dial()) as first, closing(copy.dial()) as second:
        ready = first.call(m.Push(copy.receipt, copy.manifest(), True, connections=3), m.Ready)
        first.send_raw(memoryview(bytes(ready.cuts[0])))
        second.send(m.Stripe(**{"ticket": ready.ticket, "number": 1} | wrong))
        with pytest.raises(ConnectionError):
            second.receive()
    assert not copy.is_held()


def test_a_sender_that_can_start_no_thread_goes_on_with_one_connection(copy, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    copy.most_channels = 9
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(RuntimeError):
            copy.put()
        copy.put()
    copy.assert_whole()
