"""slots=1: one image in memory, which is overwritten only once its step is durable."""

import os
from contextlib import closing
from dataclasses import replace
from datetime import timedelta

import pytest

import mithril_ckpt as mc
from mithril_ckpt.restore.catalog import Catalog
from mithril_ckpt.restore.pieces import Pieces
from mithril_ckpt.tiers.root import Root
from tests.support.agents import StalledRootDouble, agent_of, eventually, freeze, in_agents, kill
from tests.support.frozen import LITTLE_MEMORY, MIB, shared_memory
from tests.support.nodes import lose_nodes
from tests.support.rank_calls import restore_own, save_own, tiers_of
from tests.support.runs import (
    NEVER,
    close_run,
    committed,
    local_folder,
    open_run,
    restore_and_check,
    restore_there,
    save_and_wait,
    save_steps,
    state_at,
)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("overlap", [False, True])
def test_each_save_waits_until_the_last_is_durable_whatever_the_schedule(tmp_path, overlap):
    earlier = shared_memory(os.getpid())
    with mc.Checkpointer(tmp_path, slots=1, remote_every=NEVER, overlap=overlap) as ckpt:
        last = ckpt.save(1, state_at(1))
        for step in range(2, 8):
            handle = ckpt.save(step, state_at(step))
            assert last.done("remote") and step - 1 in committed(tmp_path)
            last = handle
        last.wait()
        assert len(shared_memory(os.getpid(), agent_of().pid, besides=earlier)) == 1
        assert restore_and_check(ckpt).bytes_by_tier.keys() == {"memory"}
    assert committed(tmp_path) == [5, 6, 7]


def test_a_step_for_the_root_alone_waits_only_for_the_disk(tmp_path, monkeypatch):
    root = StalledRootDouble(monkeypatch, tmp_path, tmp_path / "run")
    options = {"local_dir": tmp_path / "local", "local_every": NEVER, "remote_every": 2, "timeout": 30}
    with mc.Checkpointer(tmp_path / "run", slots=1, **options) as ckpt:
        root.stall(0)
        try:
            handle = save_steps(ckpt, [1, 2])
            eventually(lambda: root.has_stalled(0))
            save_steps(ckpt, [3])
            handle.wait("local")  # The slot comes free a moment before the commit record is written.
            assert not handle.done("remote")
        finally:
            root.resume(0)
    assert committed(tmp_path / "run") == [2, 3]


def test_a_restart_restores_from_the_slot_and_then_writes_to_it(tmp_path, launch):
    options = {"slots": 1, "local_dir": tmp_path / "local", "remote_every": NEVER}
    first = launch.process()
    first.call(open_run, tmp_path / "run", **options)
    first.call(save_and_wait, [1, 2, 3])
    slots = shared_memory(agent_of().pid)
    assert committed(tmp_path / "run") == []
    first.kill()
    second = launch.process()
    second.call(open_run, tmp_path / "run", **options)
    restored = second.call(restore_there)
    assert (restored.step, set(restored.bytes_by_tier)) == (3, {"memory"})
    second.call(save_and_wait, [4], "local")
    assert shared_memory(agent_of().pid, second.pid) == slots
    assert committed(local_folder(tmp_path / "local"))[-2:] == [3, 4]


def reserve(me):
    me.ckpt.reserve(state_at(0))


def test_reserve_after_a_crash_takes_no_second_slot_while_the_first_is_stored(tmp_path, launch, monkeypatch):
    root = StalledRootDouble(monkeypatch, tmp_path, tmp_path / "run")
    first, second = launch.process(), launch.process()
    first.call(open_run, tmp_path / "run", slots=1)
    root.stall(0)
    first.call(save_and_wait, [1])
    eventually(lambda: root.has_stalled(0))
    slots = shared_memory(agent_of().pid)
    first.kill()
    second.call(open_run, tmp_path / "run", slots=1)
    assert second.call(restore_there).step == 1
    second.call(reserve)
    assert shared_memory(agent_of().pid, second.pid) == slots
    root.resume(0)
    second.call(save_and_wait, [2], "remote")
    assert shared_memory(agent_of().pid, second.pid) == slots and committed(tmp_path / "run") == [1, 2]


def test_an_agent_that_dies_while_a_save_waits_loses_nothing(tmp_path, launch):
    process = launch.process()
    process.call(open_run, tmp_path, slots=1, keep=None)
    process.call(save_and_wait, [1], None)
    for step in (2, 3):
        freeze(pid := agent_of().pid)
        process.start(save_and_wait, [step])
        kill(pid)
        process.result()
    process.call(close_run)
    assert committed(tmp_path) == [1, 2, 3]


def test_a_state_that_grows_needs_room_for_its_new_size_alone(tmp_path, monkeypatch):
    earlier = shared_memory(os.getpid())
    in_agents(monkeypatch, tmp_path, LITTLE_MEMORY.format(room=30))
    with mc.Checkpointer(tmp_path / "run", slots=1) as ckpt:
        save_steps(ckpt, [1], 4 * MIB)
        save_steps(ckpt, [2, 3], 6 * MIB)
        assert list(shared_memory(os.getpid(), agent_of().pid, besides=earlier).values()) == [26 * MIB]
    assert committed(tmp_path / "run") == [1, 2, 3]


def test_a_step_that_a_full_disk_cannot_take_goes_to_the_root_first(tmp_path, small_disk):
    options = {"slots": 1, "local_dir": small_disk, "remote_every": NEVER}
    with (
        pytest.warns(mc.CheckpointWarning, match="full"),
        mc.Checkpointer(tmp_path / "run", **options) as ckpt,
    ):
        save_steps(ckpt, [1, 2], MIB)
        assert 1 in committed(tmp_path / "run")


def test_parity_rebuilds_a_lost_node_from_the_disks_once_the_slots_are_written_again(tmp_path, launch):
    options = {"slots": 1, "parity_group": 3, "local_dir": tmp_path / "local", "remote_every": NEVER}
    job = launch.job("abc")
    job.call(open_run, tmp_path / "run", **options)
    job.call(save_own, [1], "peer")
    job[0].call(save_own, [2])
    eventually(lambda: (local_folder(tmp_path / "local" / "a") / "snapshots" / "e1-g0-s2").exists())
    lose_nodes(job, "b", tmp_path / "local")
    job = launch.job("adc")
    job.call(open_run, tmp_path / "run", **options)
    assert [restored.step for restored in job.call(restore_own)] == [1, 1, 1]


class FailingRootDouble(Root):
    def open(self, receipt):
        if receipt.rank == 0:
            raise mc.StorageError("the root fails for rank 0", transient=True)
        return super().open(receipt)


def read_lost_piece_from_a_failing_root(me):
    sources = me.ckpt._sources()
    catalog = Catalog.survey(replace(sources, root=FailingRootDouble(sources.root.store)))
    with closing(Pieces(catalog.sources, catalog.choose(catalog.restorable()[0]))) as pieces:
        pieces.read(1, (0, pieces.choice.receipts[1].nbytes), lambda window, at: [])


def test_parity_rebuilds_a_lost_node_from_the_root_once_a_slot_is_written_again(
    tmp_path, launch, monkeypatch
):
    options, run = {"slots": 1, "parity_group": 3, "remote_every": NEVER}, tmp_path / "run"
    root = StalledRootDouble(monkeypatch, tmp_path, run)
    size = 600_000  # Enough for two segments, so that a rebuild reads both other pieces.

    def restarted():
        job = launch.job("adc")
        job.call(open_run, run, **options)
        assert [restored.step for restored in job.call(restore_own, size=size)] == [1, 1, 1]
        return job

    job = launch.job("abc")
    job.call(open_run, run, **options)
    root.stall(0, 1, 2)
    job.call(save_own, [1], "peer", size)
    eventually(lambda: root.has_stalled(1, "b") and root.has_stalled(2, "c"))
    lose_nodes(job, "b")
    job = restarted()
    root.resume(0)
    job[0].call(save_own, [2], size=size)
    job.kill()
    with pytest.raises(mc.StorageError, match="fails for rank 0"):  # `Damaged` would mean an older step.
        restarted()[0].call(read_lost_piece_from_a_failing_root)
    root.resume(1, 2)
    eventually(lambda: 1 in committed(run))


@pytest.mark.parametrize("parity_group", [None, 3])
def test_a_new_agent_is_given_the_last_step_again_without_another_save(tmp_path, launch, parity_group):
    job = launch.job("abc")
    job.call(open_run, tmp_path, slots=1, parity_group=parity_group)
    job.call(save_own, [1, 2, 3], "remote")
    eventually(lambda: "peer" in job[0].call(tiers_of, 3))
    kill(agent_of("a").pid)
    agent_of("a")
    eventually(lambda: "peer" in job[0].call(tiers_of, 3))


@pytest.mark.parametrize(
    ("room", "advice"),
    [
        (40, r"would fit: slots=2 \(.*; or slots=1 \("),
        (20, r"would fit: slots=1 \("),
        (10, "Not even slots=1"),
    ],
)
def test_too_little_memory_names_the_settings_that_fit(tmp_path, monkeypatch, room, advice):
    in_agents(monkeypatch, tmp_path, LITTLE_MEMORY.format(room=room))
    with mc.Checkpointer(tmp_path / "run") as ckpt, pytest.raises(mc.OutOfMemory, match=advice):
        save_steps(ckpt, [1], 4 * MIB)
    if room > 10:
        with mc.Checkpointer(tmp_path / "run", slots=room // 20) as ckpt:
            assert ckpt.restore(state_at(0)) is None
            save_steps(ckpt, [1, 2, 3], 4 * MIB)


def test_a_timed_schedule_is_refused(tmp_path):
    with pytest.raises(mc.InvalidArgument, match="slots=3"):
        mc.Checkpointer(tmp_path, slots=1, remote_every=timedelta(minutes=1))
