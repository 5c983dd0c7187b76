import signal
import socket
import threading
from contextlib import suppress

import pytest

from mithril_ckpt.errors import StorageError, Timeout
from mithril_ckpt.tiers.peer import PeerTier
from mithril_ckpt.tiers.tier import SlotReader
from mithril_ckpt.wire.bulk import Pacer, carrier_for
from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.wire.messages import Done, Failure
from tests.support.rules import receipt


def test_a_peer_without_room_is_told_apart_from_one_that_is_silent():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.settimeout(0.01)
        Channel(theirs).send(Failure.of(Timeout("no free slot yet")))
        peer = PeerTier("n", lambda: Channel(ours), Pacer(None))
        for kind in (Timeout, StorageError):
            with pytest.raises(kind):
                peer.put(receipt(1), SlotReader(None, b"", None), "a slot")


def test_a_late_answer_is_not_taken_for_the_next_pieces():
    ours, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
    with ours[0], ours[1], theirs[0], theirs[1]:
        for each in ours:
            each.settimeout(0.01)
        peer = PeerTier("n", map(Channel, ours).__next__, Pacer(None))
        for step in (1, 2):
            with pytest.raises(StorageError, match="cannot reach"):
                peer.put(receipt(step), SlotReader(None, b"", None), "a slot")
            with suppress(BrokenPipeError):
                Channel(theirs[0]).send(Done())


def test_a_stream_of_signals_does_not_put_a_timeout_off():
    ours, theirs = socket.socketpair()
    over, main, signals = threading.Event(), threading.get_ident(), []

    def nag():
        while not over.wait(0.01):
            signal.pthread_kill(main, signal.SIGUSR2)

    before = signal.signal(signal.SIGUSR2, lambda *_: signals.append(1))
    nagger, channel = threading.Thread(target=nag), Channel(ours)
    nagger.start()
    try:
        with ours, theirs, pytest.raises(TimeoutError):
            next(carrier_for(channel).receive([memoryview(bytearray(1))], 1))
    finally:
        over.set()
        nagger.join()
        signal.signal(signal.SIGUSR2, before)
    assert signals
