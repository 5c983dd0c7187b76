"""When slots are made, and how they grow. Sizes are read from the kernel, and not from the engine."""

import os

import pytest
import torch
from torch import nn

import mithril_ckpt as mc
from mithril_ckpt.bench.counters import memory_files
from mithril_ckpt.state.forecast import forecast_bytes
from tests.support.agents import agent_of, eventually, in_agents, kill
from tests.support.runs import NEVER, open_run, restore_and_check, restore_there, save_and_wait, save_steps

MIB = 1 << 20
# Agents run this first. Slot number N is begun, and then waits, while the gate named N exists.
_GATED_MEMORY_DOUBLE = """
import sys
if "mithril_ckpt.agent" in sys.orig_argv:
    import itertools, pathlib, time
    from mithril_ckpt.agent.system import System

    def allocate(system, nbytes, node, real=System.allocate_region, numbers=itertools.count(1)):
        gate = pathlib.Path({gates!r}, str(next(numbers)))
        while gate.exists():
            gate.with_suffix(".reached").touch()
            time.sleep(0.01)
        return real(nbytes, node)

    System.allocate_region = allocate
"""
_FAILED_GROWTH_DOUBLE = """
import sys
if "mithril_ckpt.agent" in sys.orig_argv:
    import os
    from mithril_ckpt.agent.system import System
    from mithril_ckpt.errors import OutOfMemory

    def fail_once(region, nbytes, node, real=System.grow_region):
        System.grow_region = staticmethod(real)
        os.ftruncate(region.fd, 4 * nbytes)
        raise OutOfMemory("halfway")

    System.grow_region = staticmethod(fail_once)
"""
_FAILED_BACKGROUND_DOUBLE = """
import sys
if "mithril_ckpt.agent" in sys.orig_argv:
    import pathlib, threading
    from mithril_ckpt.agent.system import System

    def allocate(system, nbytes, node, real=System.allocate_region):
        if "slots" in threading.current_thread().name:
            pathlib.Path({fired!r}).touch()
            raise {error}
        return real(nbytes, node)

    System.allocate_region = allocate
"""
# It grows a slot by 2 MiB at a time, and finds too little memory for the third of those.
_BRIEF_SHORTAGE_DOUBLE = """
import sys
if "mithril_ckpt.agent" in sys.orig_argv:
    import itertools
    from mithril_ckpt.agent import allocator, system
    from mithril_ckpt.errors import OutOfMemory

    def require(nbytes, purpose, cure="", numbers=itertools.count(1)):
        if "to grow" in purpose and next(numbers) == 3:
            raise OutOfMemory("for a moment")

    allocator._GROWTH_BYTES, system.System.require_memory = 2 << 20, staticmethod(require)
"""


def slots():
    """Their sizes by inode, in the agent and in this process."""
    held = memory_files([agent_of().pid, os.getpid()])
    return {inode: nbytes for inode, nbytes in held.items() if inode not in slots.earlier}


@pytest.fixture(autouse=True)
def _only_this_tests_slots():
    slots.earlier = memory_files([os.getpid()])


@pytest.fixture
def gate(tmp_path, monkeypatch):
    in_agents(monkeypatch, tmp_path, _GATED_MEMORY_DOUBLE.format(gates=str(tmp_path)))
    return lambda number: (path := tmp_path / str(number), path.touch())[0]


class Fit:
    """4 MiB of weights that train, beside any number that do not or that never get a gradient."""

    def __init__(self, kind=torch.optim.AdamW, frozen=0, unused=0):
        self.model = nn.ParameterList(torch.rand(count * MIB // 4) for count in (4, frozen, unused))
        self.model[1].requires_grad_(False)
        self.state = {"model": self.model, "optim": kind(self.model.parameters())}

    def step(self):
        self.model[0].square().sum().backward()
        self.state["optim"].step()

    def assert_saved(self, root):
        assert all(map(torch.equal, mc.load(root)["model"].values(), self.model))


def test_a_restore_has_the_slots_made_before_the_first_save(tmp_path):
    for _ in ("a new run", "one that resumes from the root"):
        fit = Fit()
        with mc.Checkpointer(tmp_path) as ckpt:
            restored = ckpt.restore(fit.state)
            eventually(lambda ckpt=ckpt: len(ckpt._session.prepared) == 3)
            prepared = slots()
            fit.step()
            ckpt.save(restored.step + 1 if restored else 1, fit.state).wait()
            assert slots() == prepared and ckpt.stats()["slot_bytes"] == 3 * 14 * MIB
        fit.assert_saved(tmp_path)


@pytest.mark.parametrize(
    ("options", "slot_mib"), [({"unused": 8}, 22), ({"frozen": 2}, 16), ({"frozen": 32}, 46)], ids=str
)
def test_a_wrong_guess_of_the_size_is_put_right(tmp_path, options, slot_mib):
    fit = Fit(**options)
    with mc.Checkpointer(tmp_path) as ckpt:
        ckpt.restore(fit.state)
        eventually(lambda: len(ckpt._session.prepared) == 3)
        assert slot_mib * MIB not in slots().values()
        for step in (1, 2, 3):
            fit.step()
            ckpt.save(step, fit.state).wait()
        eventually(lambda: list(slots().values()) == [slot_mib * MIB] * 3)
    fit.assert_saved(tmp_path)


def test_the_guess_counts_what_trains_and_the_usual_moments():
    parameters = [nn.Parameter(torch.zeros(10)), nn.Parameter(torch.zeros(99), requires_grad=False)]
    kinds = (
        torch.optim.SGD(parameters),
        torch.optim.SGD(parameters, momentum=0.9),
        torch.optim.Adam(parameters),
    )
    assert [forecast_bytes([one], 1) for one in kinds] == [40, 80, 120]
    assert forecast_bytes(kinds[2:], 4) == 30


def test_a_restore_without_an_optimizer_makes_no_slot(tmp_path):
    with mc.Checkpointer(tmp_path) as ckpt:
        ckpt.restore({"model": Fit().model})
        ckpt._session.ping()
        assert not slots()


def test_a_restore_after_a_crash_takes_none_of_the_steps_in_memory(tmp_path, launch):
    crashed = launch.process()
    crashed.call(open_run, tmp_path, remote_every=NEVER)
    crashed.call(save_and_wait, [1, 2, 3])  # One for each slot, so that none is still being made.
    crashed.kill()
    with mc.Checkpointer(tmp_path) as ckpt:
        before = slots()
        with pytest.warns(mc.CheckpointWarning, match="strict=False"):
            ckpt.restore(Fit().state, strict=False)
        eventually(lambda: ckpt._session.prepared)
        assert slots().keys() == before.keys() and len(before) == 3
        assert restore_and_check(ckpt, 3).bytes_by_tier.keys() == {"memory"}


@pytest.mark.parametrize("restores", [False, True])
def test_the_first_save_waits_for_one_slot_only(tmp_path, gate, restores):
    second, fit = gate(2), Fit()
    with mc.Checkpointer(tmp_path / "run") as ckpt:
        if restores:
            ckpt.restore(fit.state)
            eventually(second.with_suffix(".reached").exists)
        fit.step()
        ckpt.save(1, fit.state).wait()
        eventually(second.with_suffix(".reached").exists)
        assert len(slots()) == 1
        second.unlink()
        eventually(lambda: list(slots().values()) == [14 * MIB] * 3)
        fit.step()
        ckpt.save(2, fit.state)
        assert list(slots().values()) == [14 * MIB] * 3
    fit.assert_saved(tmp_path / "run")


def test_an_agent_that_dies_while_it_makes_slots_loses_no_step(tmp_path, gate):
    second = gate(2)
    with mc.Checkpointer(tmp_path / "run", remote_every=NEVER) as ckpt:
        save_steps(ckpt, [1]).wait()
        eventually(second.with_suffix(".reached").exists)
        kill(agent_of().pid)
        second.unlink()
        assert restore_and_check(ckpt).step == 1
        save_steps(ckpt, range(2, 7)).wait()
        assert restore_and_check(ckpt).step == 6 and ckpt.stats()["agent_restarts"] == 1
        eventually(lambda: len(slots()) == 3)


def test_slots_that_a_dead_agent_had_prepared_are_let_go(tmp_path):
    with mc.Checkpointer(tmp_path, remote_every=NEVER) as ckpt:
        save_steps(ckpt, [1]).wait()
        eventually(lambda: len(ckpt._session.prepared) == 2)
        kill(agent_of().pid)
        ckpt._session.ping()
        eventually(lambda: len(slots()) == 1)


@pytest.mark.parametrize("error", ['RuntimeError("can\'t start new thread")', "OSError(24, 'no files')"])
def test_a_failure_to_make_a_slot_in_the_background_leaves_the_agent_alone(tmp_path, monkeypatch, error):
    in_agents(
        monkeypatch, tmp_path, _FAILED_BACKGROUND_DOUBLE.format(error=error, fired=str(tmp_path / "fired"))
    )
    with mc.Checkpointer(tmp_path / "run") as ckpt:
        save_steps(ckpt, [1]).wait()
        eventually((tmp_path / "fired").exists)
        save_steps(ckpt, range(2, 6)).wait()
        assert restore_and_check(ckpt).step == 5 and ckpt.stats()["agent_restarts"] == 0


def test_a_trainer_that_dies_while_its_slots_are_made_is_rescued_at_once(tmp_path, gate, launch):
    second, crashed = gate(2), launch.process()
    crashed.call(open_run, tmp_path / "run", remote_every=NEVER)
    crashed.call(save_and_wait, [1])
    eventually(second.with_suffix(".reached").exists)
    crashed.kill()
    eventually(lambda: any((tmp_path / "run").glob("commits/*/zarr.json")))
    second.unlink()


@pytest.mark.parametrize("count", [1, 3])
def test_a_state_that_grows_at_every_step_keeps_its_slots(tmp_path, count):
    with mc.Checkpointer(tmp_path, slots=count, keep=None) as ckpt:
        ckpt.reserve({"weights": torch.zeros(1)})
        inodes = slots().keys()
        for step in range(1, 9):
            save_steps(ckpt, [step], size=step * MIB)
            assert slots() == dict.fromkeys(inodes, (4 * step + 2) * MIB)
        assert restore_and_check(ckpt, size=8 * MIB).bytes_by_tier.keys() == {"memory"}
        for step in range(1, 8):
            restore_and_check(ckpt, step, size=step * MIB)


def test_a_peers_copies_grow_too(tmp_path, launch):
    job = launch.job("ab")
    job.call(open_run, tmp_path, remote_every=NEVER)
    for step in range(1, 7):
        job.call(save_and_wait, [step], "peer", size=step * MIB)
    assert list(memory_files([agent_of("b").pid]).values()) == [26 * MIB] * 5
    job.pop().kill_node()
    job.kill()
    job = launch.job("ac")
    job.call(open_run, tmp_path)
    assert [one.step for one in job.call(restore_there, size=6 * MIB)] == [6, 6]


def test_a_slot_that_failed_to_grow_is_not_used_again(tmp_path, monkeypatch):
    in_agents(monkeypatch, tmp_path, _FAILED_GROWTH_DOUBLE)
    with mc.Checkpointer(tmp_path / "run", remote_every=NEVER) as ckpt:
        ckpt.reserve({"weights": torch.zeros(1)})
        save_steps(ckpt, [1]).wait()
        with pytest.raises(mc.OutOfMemory, match="halfway"):
            save_steps(ckpt, [2], size=MIB)
        assert restore_and_check(ckpt).step == 1
        for step in range(2, 8):
            save_steps(ckpt, [step], size=step * MIB // 2).wait()
            restore_and_check(ckpt, size=step * MIB // 2)
        eventually(lambda: list(memory_files([agent_of().pid]).values()) == [14 * MIB] * 3)


def test_a_shortage_in_the_middle_of_growth_costs_no_slot(tmp_path, monkeypatch):
    in_agents(monkeypatch, tmp_path, _BRIEF_SHORTAGE_DOUBLE)
    with mc.Checkpointer(tmp_path / "run", slots=1) as ckpt:
        save_steps(ckpt, [1]).wait()
        (inode,) = slots()
        with pytest.raises(mc.OutOfMemory, match="for a moment"):
            save_steps(ckpt, [2], size=3 * MIB)
        assert slots() == {inode: 6 * MIB}
        save_steps(ckpt, [2], size=3 * MIB).wait()
        assert slots() == {inode: 14 * MIB} and restore_and_check(ckpt, size=3 * MIB).step == 2
