"""Ranks that disagree, are absent, or are told to stop."""

import ctypes
import itertools
import os
import signal
import subprocess
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import mithril_ckpt as mc
from mithril_ckpt.restore import pinning
from mithril_ckpt.tiers.root import Root
from tests.support.rank_calls import restore_own, save_own
from tests.support.runs import NEVER, close_run, committed, open_run

CLONE_NEWNS = 0x20000


def assert_all(outcomes, kind, text):
    for outcome in outcomes:
        assert isinstance(outcome, kind) and text in str(outcome), outcome


def test_an_absent_rank_is_named(tmp_path, launch):
    job = launch.job("aab")
    job[0].start(open_run, tmp_path, timeout=0.5)
    job[1].start(open_run, tmp_path, timeout=0.5)
    assert "rank 2 did not open" in str(job[0].outcome())
    assert isinstance(job[1].outcome(), mc.Timeout)

    job.call(open_run, tmp_path, timeout=3)
    job[0].start(save_own, [1], "memory")
    assert_all([job[0].outcome()], mc.Timeout, "ranks 1, 2 did not save step 1")
    job[1].start(restore_own)
    assert_all([job[1].outcome()], mc.Timeout, "rank 2 did not call restore")
    assert committed(tmp_path) == []


def save_declared(me, step, ranks_with_it):
    state = {"own": torch.ones(1)}
    if dist.get_rank() in ranks_with_it:
        state["shared"] = mc.Replicated(torch.ones(1000))
    me.ckpt.save(step, state).wait()


def restore_wrongly_on_rank_1(me):
    me.state = {"weights": torch.zeros(7 if dist.get_rank() == 1 else 50_000)}
    me.ckpt.restore(me.state)


def is_untouched(me):
    return not me.state["weights"].any()


def test_ranks_that_disagree_all_hear_why(tmp_path, launch):
    job = launch.job("ab")
    for process, keep in zip(job, (3, 4), strict=True):
        process.start(open_run, tmp_path, keep=keep)
    assert_all(
        [process.outcome() for process in job], mc.InvalidArgument, "keep is 3 on rank 0 but 4 on rank 1"
    )

    job.call(open_run, tmp_path)
    assert_all(job.outcomes(save_declared, 1, [0]), mc.SnapshotDropped, "do not cover its shared state")
    job[0].start(save_own, [2], "memory")
    job[1].call(save_own, [3])
    assert_all([job[0].outcome()], mc.SnapshotDropped, "rank 1 did not save it")
    job[0].call(save_own, [3], "remote")

    assert_all(job.outcomes(restore_wrongly_on_rank_1), mc.StateMismatch, "weights")
    assert job.call(is_untouched) == [True, True]
    job.call(close_run)
    assert committed(tmp_path) == [3]


def train_until_stopped(me, signal_at):
    for step in itertools.count(1):
        save_own(me, [step])
        if (dist.get_rank(), step) == (1, signal_at):
            os.kill(os.getpid(), signal.SIGTERM)
        if me.ckpt.should_stop(step):
            me.ckpt.close()
            return step, signal.getsignal(signal.SIGTERM)


def test_a_signal_to_one_rank_stops_all_at_one_step_that_is_then_durable(tmp_path, launch):
    job = launch.job("abc")
    job.call(open_run, tmp_path, remote_every=NEVER)
    ((step, handler),) = set(job.call(train_until_stopped, 5))
    assert 5 <= step <= 10 and handler == signal.SIG_DFL
    assert committed(tmp_path) == [step]


def test_all_nodes_store_the_same_steps_on_a_timed_schedule(tmp_path, launch):
    root, job, step = tmp_path / "run", launch.job("ab"), 0
    every = {"local_every": timedelta(seconds=0.05), "remote_every": timedelta(seconds=0.1)}
    job.call(open_run, root, local_dir=tmp_path / "local", keep=None, **every)
    while len(committed(root)) < 3:
        job.call(save_own, range(step + 1, step + 6))
        step += 5
    job.call(close_run)
    assert len(committed(root)) < step
    assert len(list((root / "snapshots").glob("e*"))) == len(committed(root))
    assert not [warning for process in job for warning in process.warnings]


def save_in_subgroup(me, root):
    groups = [dist.new_group([0]), dist.new_group([1, 2])]
    group = groups[dist.get_rank() > 0]
    with mc.Checkpointer(root / str(group.size()), process_group=group) as me.ckpt:
        save_own(me, [1], "memory")
        return restore_own(me).step


def test_process_groups_save_apart(tmp_path, launch):
    assert launch.job("aab").call(save_in_subgroup, tmp_path) == [1, 1, 1]


def list_and_pin(me):
    me.ckpt.pin(2, "final")
    return [step.step for step in me.ckpt.steps()]


@pytest.mark.parametrize("last", [0, 1])
def test_one_rank_lists_and_pins_after_the_other_node_has_closed(tmp_path, launch, last):
    job = launch.job("ab")
    job.call(open_run, tmp_path, remote_every=NEVER)
    job.call(save_own, [1, 2], "peer")
    job[1 - last].call(close_run)
    assert job[last].call(list_and_pin)[-1] == 2
    job[last].call(close_run)
    assert mc.load(tmp_path, "final")["step"] == 2


def use_own_socket_folder(me):
    os.environ["MITHRIL_SOCKET_DIR"] += f"/{dist.get_rank()}"


def test_ranks_of_one_node_that_could_not_share_an_agent_are_refused(tmp_path, launch):
    job = launch.job("aa")
    job.call(use_own_socket_folder)
    assert_all(job.outcomes(open_run, tmp_path), mc.InvalidArgument, "different socket folders")


def mount_own_disk(me, folder):
    """Only this process and its agent see it."""
    if ctypes.CDLL(None).unshare(CLONE_NEWNS):
        return False
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", folder], check=True)
    return True


def test_a_root_that_the_nodes_do_not_share_is_never_acknowledged(tmp_path, launch):
    job = launch.job("ab")
    if not job[1].call(mount_own_disk, tmp_path):
        pytest.skip("a mount namespace needs root")
    job.call(open_run, tmp_path, max_outage=0.1)
    assert_all(job.outcomes(save_own, [1], "remote"), mc.StorageError, "does not see what rank 1 stored")
    assert committed(tmp_path) == []


def survey(me):
    me.catalog = me.ckpt._catalog()


def pin_surveyed(me):
    pinning.pin(me.catalog, me.catalog.restorable()[0], "best")


def test_a_pin_stands_if_an_agent_falls_silent_during_its_copy(tmp_path, launch):
    job = launch.job("ab")
    job.call(open_run, tmp_path, peers=0, remote_every=NEVER)
    job.call(save_own, [1], "memory")
    job[0].call(survey)
    job[1].kill_node()
    with pytest.raises(mc.StorageError, match="node b"):
        job[0].call(pin_surveyed)
    assert list(Root.at(tmp_path).pins()) == ["best"]
