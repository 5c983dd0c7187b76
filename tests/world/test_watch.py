"""`Checkpointer.watch` by itself, as other recovery logic would use it."""

import json
import os
import queue
import signal
import socket
from contextlib import ExitStack, closing, suppress

import pytest

import mithril_ckpt as mc
from mithril_ckpt.recovery import store
from tests.faults.relay import Relay
from tests.recovery import trainer
from tests.recovery.jobs import FORKS, PATIENCE_S

pytestmark = pytest.mark.usefixtures("sockets")


def test_an_exit_is_told_at_once_though_a_forked_child_lives_on(tmp_path, monkeypatch):
    monkeypatch.setenv("MITHRIL_HOST", "127.0.0.1")
    server, faults = store.serve(), queue.SimpleQueue()
    environment = {**os.environ, "MITHRIL_NODE": "watched"}
    watched = FORKS.Process(target=trainer.be_watched, args=(environment, tmp_path, store.address_of(server)))
    watched.start()
    child = int(server.get("child"))
    try:
        with mc.Checkpointer(tmp_path) as ckpt:
            with pytest.raises(mc.InvalidArgument, match="join"):
                ckpt.watch(print)
            ckpt.join(server, replica=0, members=[0, 1], generation=1)
            # With this lease no heartbeat comes before the test would time out.
            watch = ckpt.watch(lambda *fault: faults.put(fault), lease=100 * PATIENCE_S)
            with pytest.raises(mc.InvalidArgument, match="address"):
                watch.follow({"other": b"127.0.0.1:1"})
            watch.follow({"other": server.get("address")})
            with pytest.raises(queue.Empty):
                faults.get(timeout=0.3)
            watched.kill()
            assert faults.get(timeout=PATIENCE_S) == ("other", "exited")
            watch.follow({"late": server.get("address")})
            assert faults.get(timeout=PATIENCE_S) == ("late", "exited")
            watch.close()
    finally:
        watched.kill()
        os.kill(child, signal.SIGKILL)
        watched.join()


@pytest.fixture
def joined(tmp_path, monkeypatch):
    monkeypatch.setenv("MITHRIL_HOST", "127.0.0.1")
    server = store.serve()
    with mc.Checkpointer(tmp_path) as ckpt:
        ckpt.join(server, replica=0, members=[0], generation=1)
        yield ckpt


def at_port(address, port):
    fields = json.loads(address)
    return json.dumps({**fields, "node": {**fields["node"], "port": port}}).encode()


def test_a_link_that_goes_silent_loses_its_lease(joined):
    faults = queue.SimpleQueue()
    with (
        closing(Relay()) as relay,
        closing(joined.watch(print)) as watched,
        closing(joined.watch(lambda *fault: faults.put(fault), lease=1)) as watch,
    ):
        relay.target_port = json.loads(watched.address)["node"]["port"]
        watch.follow({"cut": at_port(watched.address, relay.port), "direct": watched.address})
        with pytest.raises(queue.Empty):  # Heartbeats renew the lease.
            faults.get(timeout=1.5)
        relay.up.clear()
        name, cause = faults.get(timeout=PATIENCE_S)
        assert name == "cut" and "lease of 1 s ran out" in cause
        assert relay.held and faults.empty()


@pytest.mark.parametrize(("neighbours", "tries"), [(1, 2), (2, 4)])
def test_a_rank_that_reaches_nobody_lets_the_others_accuse_first(joined, neighbours, tries):
    faults = queue.SimpleQueue()
    with ExitStack() as stack:
        mute = {
            str(n): stack.enter_context(socket.create_server(("127.0.0.1", 0))) for n in range(neighbours)
        }
        watch = stack.enter_context(closing(joined.watch(lambda *fault: faults.put(fault), lease=0.3)))
        watch.follow({name: at_port(watch.address, each.getsockname()[1]) for name, each in mute.items()})
        name, cause = faults.get(timeout=PATIENCE_S)
        assert "timed out" in cause
        mute[name].setblocking(False)
        calls = []
        with suppress(BlockingIOError):
            while True:
                calls.append(stack.enter_context(mute[name].accept()[0]))
        assert len(calls) == tries
