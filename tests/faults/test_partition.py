"""Nodes that cannot reach each other acknowledge nothing new, lose nothing, and go on when they can."""

import os
import signal
from unittest import mock

import pytest
import torch

import mithril_ckpt as mc
from mithril_ckpt.save.agent_session import AgentSession
from tests.faults.relay import Relay
from tests.support.agents import agent_of, eventually, freeze
from tests.support.rank_calls import restore_own, save_own
from tests.support.runs import NEVER, close_run, committed, damage_slots, open_run


def open_behind(me, relay_port, root, **options):
    """The other nodes are told the relay's port. Returns the agent's own."""
    listen, ports = AgentSession.listen, []
    with mock.patch.object(AgentSession, "listen", lambda *args: ports.append(listen(*args)) or relay_port):
        open_run(me, root, keep=1, **options)
    return ports[0]


def wait(me, tier, timeout=None):
    me.handle.wait(tier, timeout)


@pytest.fixture
def cluster(request, tmp_path, launch):
    job, relays = launch.job("ab"), [Relay(), Relay()]
    for process, relay in zip(job, relays, strict=True):
        process.start(open_behind, relay.port, tmp_path, **getattr(request, "param", {}))
    for process, relay in zip(job, relays, strict=True):
        relay.target_port = process.result()
    yield job, relays
    for relay in relays:
        relay.close()


def test_partitions_a_frozen_agent_and_bad_bytes_on_the_wire(tmp_path, cluster):
    job, relays = cluster
    job.call(save_own, [1], "peer")
    job.call(wait, "remote")

    def is_held_up(step):
        job.call(save_own, [step])
        for error in job.outcomes(wait, "peer", 0.3):
            assert isinstance(error, mc.Timeout) and f"step {step}" in str(error)

    def catches_up(step):
        job.call(wait, "peer")
        job.call(wait, "remote")
        eventually(lambda: committed(tmp_path) == [step])

    # Both ways, ending with the bytes delivered; both ways, ending with a reset; towards each node alone.
    for step, (cut, reset) in enumerate(
        [(relays, False), (relays, True), (relays[:1], True), (relays[1:], True)], 2
    ):
        for relay in cut:
            relay.held = 0
            relay.up.clear()
        is_held_up(step)
        eventually(lambda cut=cut: all(relay.held for relay in cut))
        assert relays[0] not in cut or committed(tmp_path) == [step - 1]
        for relay in cut:
            if reset:
                relay.reset()
            relay.up.set()
        catches_up(step)

    frozen = agent_of("a").pid
    freeze(frozen)
    try:
        is_held_up(6)
    finally:
        os.kill(frozen, signal.SIGCONT)
    catches_up(6)

    relays[1].flips = 2
    job.call(save_own, [7])
    catches_up(7)
    assert relays[1].flips == 0
    damage_slots(agent_of("a").pid)
    first = job.call(restore_own)[0]
    assert (first.step, first.bytes_by_tier.keys()) == (7, {"memory", "peer"})

    job.call(save_own, [8], "remote")
    job.call(close_run)


def save_shared(me, step, durable):
    me.ckpt.save(step, {"shared": mc.Replicated(torch.full([1 << 20], step))}, durable=durable).wait()


def restore_shared(me):
    state = {"shared": None}
    step = me.ckpt.restore(state).step
    assert (state["shared"].value == step).all()
    return step


@pytest.mark.parametrize("cluster", [{"peers": 0, "remote_every": NEVER}], indirect=True)
def test_a_broken_connection_never_sends_a_restore_back_to_an_older_step(cluster):
    job, relays = cluster
    job.call(save_shared, 1, True)
    job.call(save_shared, 2, False)
    relays[1].cuts = 2
    assert job.call(restore_shared) == [2, 2] and not relays[1].cuts
    relays[1].cuts = 1000
    for error in job.outcomes(restore_shared):
        assert isinstance(error, mc.StorageError) and "cannot reach the memory of node b" in str(error)
    relays[1].cuts = 0
    assert job.call(restore_shared) == [2, 2]
