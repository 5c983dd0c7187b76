"""Slots are pinned beside the training thread, on the driver double."""

import os
import signal
from functools import partial

import pytest
import torch

import mithril_ckpt as mc
from mithril_ckpt.errors import CheckpointWarning
from mithril_ckpt.save.agent_session import AgentSession
from mithril_ckpt.snapshot import backends
from mithril_ckpt.snapshot.copier import Copier
from mithril_ckpt.wire import local_agents
from tests.support.agents import eventually
from tests.support.cuda_double import GPU, both_copy_paths
from tests.support.images import Image, noise

pytestmark = pytest.mark.filterwarnings("error::mithril_ckpt.errors.CheckpointWarning")
ON_MAIN, ASIDE = "bytes pinned by the main thread", "bytes pinned aside"


@both_copy_paths
def test_no_copy_spans_two_pinned_parts(gpu):
    tensors = [noise(700_000), *(noise(30_000 + i) for i in range(5)), noise(2 << 20), noise(1000, 900).t()]
    image, copier = Image(list(map(gpu.to_device, tensors))), Copier(runtime=gpu)
    copier.pin(image.memory, [GPU])
    image.start(copier).wait()
    assert image.is_right() and gpu.count("pins") >= 5 and not gpu.count("pageable copies")


def test_a_copy_into_a_pinned_slot_does_not_wait_for_the_others(gpu):
    first, second = (Image([gpu.to_device(noise(n))]) for n in (1 << 20, 9 << 20))
    copier = Copier(runtime=gpu)
    copier.pin(first.memory, [GPU])
    first.start(copier).wait()
    calls = gpu.count("cuMemHostRegister_v2")
    gpu.set("pins allowed", gpu.count("pins") + 1)
    try:
        copier.pin(second.memory, [GPU])
        gpu.await_count("cuMemHostRegister_v2", calls + 2)  # The thread is stuck in the driver.
        first.start(copier).wait()
    finally:
        gpu.set("pins allowed", 0)
    second.start(copier).wait()
    assert first.is_right() and second.is_right() and not gpu.count("pageable copies")


def test_a_part_that_the_thread_fails_to_pin_is_tried_again_by_the_copy(gpu):
    image, copier = Image([gpu.to_device(noise(3 << 20))]), Copier(runtime=gpu)
    gpu.fail("cuMemHostRegister_v2", 2)
    copier.pin(image.memory, [GPU])
    gpu.await_count("faults", 1)
    image.start(copier).wait()
    assert image.is_right() and gpu.count(ASIDE) == backends.PIN_BYTES and not gpu.count("pageable copies")


@both_copy_paths
def test_a_slot_that_is_pinned_only_in_part_is_copied_right(gpu):
    image, copier = Image([gpu.to_device(noise(3 << 20))]), Copier(runtime=gpu)
    Image([gpu.to_device(noise(1))]).start(copier).wait()
    gpu.fail("cuMemHostRegister_v2", 3)
    copier.pin(image.memory, [GPU])
    gpu.await_count("faults", 1)
    gpu.fail("cuMemHostRegister_v2")
    with pytest.warns(CheckpointWarning, match="Cannot pin host memory for cuda:0"):
        image.start(copier).wait()
    assert image.is_right() and gpu.count("faults") == 2

    copier.pin(image.memory, [GPU])  # As the next save does.
    gpu.set("pageable copies", 0)
    image.start(copier).wait()
    assert image.is_right() and not gpu.count("pageable copies")


def test_a_slot_that_cannot_be_pinned_is_tried_ever_more_rarely(gpu):
    image, copier = Image([gpu.to_device(noise(1000))]), Copier(runtime=gpu)
    image.start(copier).wait()
    gpu.set("full", 1)
    with pytest.warns(CheckpointWarning, match="Cannot pin") as caught:
        for _ in range(20):
            copier.pin(image.memory, [GPU])
            image.start(copier).wait()
    assert image.is_right() and len(caught) == 1 and gpu.count("cache releases") == 6


class Crash(Exception):
    pass


@pytest.fixture
def crashed_run(gpu, tmp_path, monkeypatch):
    """Three steps were saved, and the agent has outlived its trainer. Gives the bytes of its slots."""
    monkeypatch.setattr("mithril_ckpt.checkpointer.Copier", partial(Copier, runtime=gpu))
    # To the state, the double's tensors are on the CPU.
    monkeypatch.setattr(gpu, "is_cuda", lambda device: True)
    with pytest.raises(Crash), mc.Checkpointer(tmp_path, remote_every=100) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, state_of(gpu, step)).wait("memory")
        slot_bytes = ckpt.stats()["slot_bytes"]
        raise Crash
    return slot_bytes


def state_of(gpu, value, count=1 << 20):
    return {"weights": gpu.to_device(torch.full((count,), value))}


def held_bytes():
    return sum(agent.held_bytes for agent in local_agents.agents())


def test_after_a_restart_the_slots_are_pinned_during_the_first_step(gpu, crashed_run, tmp_path):
    state = state_of(gpu, 0)
    with mc.Checkpointer(tmp_path) as ckpt:
        steps = [step.step for step in ckpt.steps()]
        gpu.set(ASIDE, 0)
        assert ckpt.restore(state).step == 3
        assert held_bytes() == crashed_run and [step.step for step in ckpt.steps()] == steps
        gpu.await_count(ASIDE, crashed_run)
        gpu.set(ON_MAIN, 0)
        for step in (4, 5, 6, 7):
            ckpt.save(step, state_of(gpu, step)).wait()
        assert held_bytes() == crashed_run and gpu.count(ON_MAIN) == gpu.count("pageable copies") == 0
    assert (mc.load(tmp_path)["weights"] == 7).all()


def test_a_restart_with_a_larger_state_lets_go_of_the_old_slots(gpu, crashed_run, tmp_path):
    with mc.Checkpointer(tmp_path) as ckpt:
        ckpt.restore(state_of(gpu, 0))
        for step in (4, 5, 6):
            ckpt.save(step, state_of(gpu, step, 3 << 20)).wait()
        assert ckpt.stats()["slot_bytes"] > 2 * crashed_run
    assert (mc.load(tmp_path)["weights"] == 6).all() and not gpu.count("pageable copies")


def test_adopted_slots_whose_agent_has_died_make_way_for_new_ones(gpu, crashed_run, tmp_path, monkeypatch):
    def reserve_on_a_tight_node(session, *request, reserve=AgentSession.reserve, **how):
        if session.regions:
            refusals.append(request)
            raise mc.OutOfMemory("a double of a node with room for one set of slots")
        reserve(session, *request, **how)

    refusals = []
    monkeypatch.setattr(AgentSession, "reserve", reserve_on_a_tight_node)
    with mc.Checkpointer(tmp_path) as ckpt:
        ckpt.restore(state_of(gpu, 0))
        (agent,) = local_agents.agents()
        os.kill(agent.pid, signal.SIGKILL)
        eventually(lambda: ckpt.stats()["agent_restarts"])
        ckpt.save(4, state_of(gpu, 4))
    assert len(refusals) == 1 and (mc.load(tmp_path, 4)["weights"] == 4).all()


def test_a_job_that_only_restores_allocates_no_slot(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("mithril_ckpt.checkpointer.Copier", partial(Copier, runtime=gpu))
    with mc.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, state_of(gpu, 1))
    with mc.Checkpointer(tmp_path) as ckpt:
        assert ckpt.restore(state_of(gpu, 0)).step == 1
        assert ckpt.stats()["slot_bytes"] == held_bytes() == 0
