"""Trainers and agents that die, are signalled, or are taken over."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing

import pytest

import mithril_ckpt as mc
from mithril_ckpt.tiers.memory import MemoryTier
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire import local_agents
from tests.support.agents import agent_of, eventually, is_running, kill, sidecar
from tests.support.runs import (
    NEVER,
    assert_holds,
    committed,
    open_run,
    restore_and_check,
    save_and_wait,
    save_steps,
    state_at,
)


def crash_after(launch, root, steps, **options):
    trainer = launch.process(**options.pop("environment", {}))
    trainer.call(open_run, root, remote_every=NEVER, **options)
    trainer.call(save_and_wait, steps, None)
    trainer.kill()


def test_slots_survive_sigkill_and_are_used_again(tmp_path, launch):
    crash_after(launch, tmp_path, [1, 2, 3])
    agent = agent_of()
    eventually(lambda: 3 in committed(tmp_path))  # Pushed though no schedule asked for it.
    with mc.Checkpointer(tmp_path) as ckpt:
        restored = restore_and_check(ckpt)
        assert (restored.step, restored.bytes_by_tier.keys()) == (3, {"memory"})
        save_steps(ckpt, [4, 5, 6]).wait()
        assert (agent_of().pid, agent_of().held_bytes) == (agent.pid, agent.held_bytes)
    assert not is_running(agent.pid)


def test_an_exception_detaches_and_keeps_the_memory_tier(tmp_path):
    with pytest.raises(ZeroDivisionError), mc.Checkpointer(tmp_path, remote_every=NEVER) as ckpt:
        save_steps(ckpt, [1, 2])
        raise ZeroDivisionError
    with pytest.raises(mc.InvalidArgument, match="closed"):
        save_steps(ckpt, [3])
    with mc.Checkpointer(tmp_path) as ckpt:
        with pytest.raises(mc.InvalidArgument, match=r"Call restore\(\) before"):
            save_steps(ckpt, [1])
        assert restore_and_check(ckpt).bytes_by_tier.keys() == {"memory"}


def test_an_orphaned_agent_leaves_after_its_stated_time(tmp_path, launch, sockets):
    crash_after(launch, tmp_path, [1], environment={"MITHRIL_LINGER": "0.2"})
    eventually(lambda: not list(sockets.iterdir()))
    assert_holds(mc.load(tmp_path), 1)


def fork_a_worker(me):
    if not (pid := os.fork()):
        signal.pause()
    return pid


def test_a_forked_worker_does_not_hide_the_trainers_death(tmp_path, launch):
    trainer = launch.process()
    trainer.call(open_run, tmp_path, remote_every=NEVER)
    trainer.call(save_and_wait, [1])
    worker = trainer.call(fork_a_worker)
    try:
        os.kill(trainer.pid, signal.SIGKILL)
        eventually(lambda: committed(tmp_path) == [1])
        assert is_running(worker)
    finally:
        kill(worker)


@pytest.mark.parametrize("local", [False, True])
def test_a_killed_agent_is_replaced_and_loses_no_step(tmp_path, local):
    root, killed = tmp_path / "run", set()
    with mc.Checkpointer(
        root, local_dir=tmp_path / "local" if local else None, remote_every=2, keep=None
    ) as ckpt:
        for step in range(1, 13):
            ckpt.save(step, state_at(step))
            if step % 3 == 1:
                killed.add(pid := agent_of().pid)
                kill(pid)
        assert restore_and_check(ckpt).bytes_by_tier.keys() == {"memory"}
        assert ckpt.stats()["agent_restarts"] == len(killed) == 4
    assert committed(root) == [2, 4, 6, 8, 10, 12]


def test_sigterm_sends_the_newest_snapshot_to_storage_and_training_goes_on(tmp_path):
    with mc.Checkpointer(tmp_path, remote_every=NEVER) as ckpt:
        save_steps(ckpt, [1, 2, 3]).wait()
        kill(agent_of().pid, signal.SIGTERM)
        assert_holds(mc.load(tmp_path), 3)
        save_steps(ckpt, [4])
    assert_holds(mc.load(tmp_path), 4)


def test_a_slot_that_is_being_read_is_not_reused(tmp_path, launch):
    crash_after(launch, tmp_path, [1])
    tier = MemoryTier(local_agents.Address.of(str(tmp_path), local_agents.node_name()).connect)
    (receipt,) = eventually(lambda: tier.holdings(Root.at(tmp_path).claim_of(1).run).receipts)
    with closing(tier.open(receipt)) as reader, mc.Checkpointer(tmp_path) as ckpt:
        before = bytes(next(reader.stream(0, receipt.geometry.image_bytes)))
        restore_and_check(ckpt)
        save_steps(ckpt, range(2, 9)).wait()
        assert bytes(next(reader.stream(0, receipt.geometry.image_bytes))) == before


def test_leftovers_of_a_deleted_root_are_not_the_new_runs_state(tmp_path, launch):
    root, local = tmp_path / "run", tmp_path / "local"
    crash_after(launch, root, [1, 2], local_dir=local)
    eventually(lambda: committed(root) == [1, 2])
    shutil.rmtree(root)
    assert agent_of().held_bytes
    with mc.Checkpointer(root, local_dir=local) as ckpt:
        assert ckpt.restore(state_at(0)) is None
        save_steps(ckpt, [1], salt=1)
        assert restore_and_check(ckpt, salt=1).step == 1


@pytest.mark.parametrize("node", ["same", "other"])
def test_a_successor_fences_the_old_writer_and_a_reader_does_not(tmp_path, launch, monkeypatch, node):
    monkeypatch.setenv("MITHRIL_NODE", node)
    old = launch.process("same")
    old.call(open_run, tmp_path)
    old.call(save_and_wait, [1], "remote")
    with mc.Checkpointer(tmp_path) as reader:
        restore_and_check(reader)
    old.call(save_and_wait, [2], "remote")
    with mc.Checkpointer(tmp_path) as ckpt:
        restore_and_check(ckpt)
        save_steps(ckpt, [3], salt=1).wait()
        with pytest.raises(mc.Fenced, match="another job has taken over"):
            old.call(save_and_wait, [3, 4], "remote")
        old.kill()
        assert restore_and_check(ckpt, salt=1).step == 3
    assert_holds(mc.load(tmp_path), 3, salt=1)


def test_of_two_jobs_that_restored_the_first_to_save_wins(tmp_path):
    with mc.Checkpointer(tmp_path) as first, mc.Checkpointer(tmp_path) as second:
        assert first.restore(state_at(0)) is second.restore(state_at(0)) is None
        save_steps(second, [1])
        with pytest.raises(mc.Fenced, match="claimed epoch 1"):
            save_steps(first, [1], salt=1)
    assert_holds(mc.load(tmp_path), 1)


def test_a_resident_agent_serves_job_after_job(tmp_path):
    command = [sys.executable, "-m", "mithril_ckpt"]
    with sidecar(tmp_path) as agent:
        agent.stdout.readline()
        for step in (1, 2):
            with mc.Checkpointer(tmp_path) as ckpt:
                ckpt.restore(state_at(0))
                save_steps(ckpt, [step])
                assert agent_of().held_bytes > 0
        (listed,) = json.loads(subprocess.check_output([*command, "agents", "--json"]))
        assert (listed["pid"], listed["root"], listed["held_bytes"]) == (agent.pid, str(tmp_path), 0)
        with sidecar(tmp_path) as second:
            assert second.wait() == 1 and "already" in second.stderr.read()
        agent.terminate()
        agent.wait()
    assert agent.returncode == 0 and committed(tmp_path) == [1, 2]
