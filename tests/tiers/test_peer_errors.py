import signal
import socket
import threading

import pytest

from mithril_ckpt.errors import StorageError, Timeout
from mithril_ckpt.tiers.peer import Pacer, push, talking_to
from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.wire.messages import Failure, Push
from tests.support.rules import receipt


def test_a_peer_without_room_is_told_apart_from_one_that_is_silent():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.settimeout(0.01)
        Channel(theirs).send(Failure.of(Timeout("no free slot yet")))
        for kind in (Timeout, StorageError):
            with pytest.raises(kind), talking_to("a peer"):
                push(Channel(ours), Push(receipt(1), b""), -1, Pacer(None), lambda: None)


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
        with ours, theirs, pytest.raises(TimeoutError), channel.in_bulk(1):
            channel.receive_into(memoryview(bytearray(1)))
    finally:
        over.set()
        nagger.join()
        signal.signal(signal.SIGUSR2, before)
    assert signals
