"""What crashes, stops and rollbacks leave of a run's history."""

import os
import re
import shlex
import signal
from datetime import timedelta

import pytest

import mithril_ckpt as mc
from tests.support.agents import eventually
from tests.support.commands import mithril, mithril_json
from tests.support.runs import (
    NEVER,
    assert_holds,
    close_run,
    committed,
    local_folder,
    open_run,
    restore_and_check,
    save_and_wait,
    save_steps,
    state_at,
)

pytestmark = [
    pytest.mark.filterwarnings("error::mithril_ckpt.CheckpointWarning"),
]


def resume(me, root, step=None, **options):
    open_run(me, root, **options)
    me.ckpt.restore(state_at(0), step)


def trained(launch, root, steps, *, start=None, salt=0, **options):
    """A live trainer that has resumed, and saved `steps`."""
    trainer = launch.process()
    trainer.call(resume, root, start, **options)
    for step in steps:
        trainer.call(save_and_wait, [step], None, salt=salt)
        trainer.call(settle)
    return trainer


def settle(me):
    me.handle.wait()


def crash(trainer):
    trainer.kill()
    mithril("wait")


def stop(me, step, durable):
    assert not me.ckpt.should_stop(step - 1)
    os.kill(os.getpid(), signal.SIGTERM)
    assert me.ckpt.should_stop(step)
    save_steps(me.ckpt, [step], durable=durable)
    me.ckpt.close()


def finish(root, steps, **options):
    with mc.Checkpointer(root, **options) as ckpt:
        ckpt.restore(state_at(0))
        save_steps(ckpt, steps)


def test_crashes_neither_cost_the_scheduled_steps_nor_pile_up(tmp_path, launch):
    root, options = tmp_path / "run", {"remote_every": 50, "local_every": 10, "local_dir": tmp_path / "nvme"}
    finish(root, [50, 100, 150], **options)
    local = local_folder(tmp_path / "nvme")
    for steps, rescued in [
        ([170, 180, 190, 191, 192], [191, 192]),
        ([193, 194, 195], [192, 194, 195]),
        ([196, 197, 198], [195, 197, 198]),
    ]:
        crash(trained(launch, root, steps, **options))
        eventually(lambda rescued=rescued: committed(root) == [50, 100, 150, *rescued])
        eventually(lambda rescued=rescued: committed(local) == [170, 180, 190, *rescued])
    assert_holds(mc.load(root), 198)
    finish(root, [199, 200], **options)
    assert (committed(root), committed(local)) == ([100, 150, 200], [180, 190, 200])


@pytest.mark.parametrize("durable", [False, True])
def test_preemptions_do_not_cost_the_scheduled_steps(tmp_path, launch, durable):
    finish(tmp_path, [50, 100, 150], remote_every=50)
    for step in (160, 170):
        trained(launch, tmp_path, [], remote_every=50).call(stop, step, durable)
        assert committed(tmp_path) == [50, 100, 150, *range(160, step + 1, 10)]
    finish(tmp_path, [200], remote_every=50)
    assert committed(tmp_path) == [100, 150, 200]


def test_a_finished_run_has_keep_steps_and_its_last_gives_way_when_it_goes_on(tmp_path):
    for steps, left in (([50, 100, 150, 160], [160]), ([170], [160, 170]), ([180, 200], [200])):
        finish(tmp_path, steps, remote_every=50)
        assert committed(tmp_path) == [100, 150, *left]


def save_until_stored(me, root, count):
    """Returns the last step."""
    step = 0
    while len(committed(root)) < count:
        step += 1
        save_steps(me.ckpt, [step]).wait()
    return step


def test_the_steps_of_a_timed_schedule_outlast_a_crash(tmp_path, launch):
    trainer = trained(launch, tmp_path, [], remote_every=timedelta(seconds=0.05))
    last = trainer.call(save_until_stored, tmp_path, 3)
    trainer.call(close_run)
    timed = committed(tmp_path)
    crash(trained(launch, tmp_path, range(last + 1, last + 4), remote_every=timedelta(hours=1)))
    eventually(lambda: committed(tmp_path) == [*timed, last + 2, last + 3])


def test_durable_steps_count_and_flushed_or_pinned_ones_do_not(tmp_path):
    with mc.Checkpointer(tmp_path, remote_every=NEVER) as ckpt:
        save_steps(ckpt, [1, 2, 3, 4], durable=True).wait()
        for step in (5, 6):
            save_steps(ckpt, [step]).wait()
            assert mithril_json("flush", tmp_path)["copied"]
        save_steps(ckpt, [7])
        ckpt.pin(7, "best")
        eventually(lambda: committed(tmp_path) == [2, 3, 4, 5, 6, 7])
        save_steps(ckpt, [8], durable=True)
    assert committed(tmp_path) == [3, 4, 7, 8]


def test_gc_counts_rescued_steps_apart(tmp_path, launch):
    crash(trained(launch, tmp_path, [50, 100, 150, 197, 198], remote_every=50, keep=None))
    assert committed(tmp_path) == [50, 100, 150, 197, 198]
    for keep, left in ((4, [50, 100, 150, 197, 198]), (3, [100, 150, 197, 198]), (1, [198])):
        mithril("gc", tmp_path, "--keep", keep, "--delete", "--grace", 0)
        assert committed(tmp_path) == left


def test_a_rollback_outlasts_the_loss_of_its_steps(tmp_path, launch):
    root = tmp_path / "run"
    finish(root, [10, 20, 30])
    trained(launch, root, range(11, 16), start=10, salt=1, remote_every=NEVER).kill_node()
    assert committed(root) == [10, 20, 30]
    assert_holds(mc.load(root), 10)
    assert_holds(mc.load(root, 30, epoch=1), 30)
    assert [step["status"] for step in mithril_json("ls", root)] == ["ok", "superseded", "superseded"]
    assert mithril_json("status", root)["tiers"]["remote"]["step"] == 10
    assert "step 10" in mithril("export", root, tmp_path / "out.pt", "--format", "torch")
    trained(launch, root, [11], salt=2, remote_every=NEVER).kill_node()
    with mc.Checkpointer(root) as ckpt:
        assert [step.step for step in ckpt.steps()] == [10]
        assert restore_and_check(ckpt).step == 10


def test_a_look_at_an_old_step_changes_nothing(tmp_path):
    finish(tmp_path, [10, 20, 30])
    for step in (10, 10, None):
        with mc.Checkpointer(tmp_path) as ckpt:
            assert restore_and_check(ckpt, step).step == (step or 30)


def test_a_resume_that_could_not_reach_a_newer_step_is_no_rollback(tmp_path, launch):
    root, nvme = tmp_path / "run", tmp_path / "nvme"
    trained(launch, root, [10, 15], remote_every=10, local_dir=nvme).kill_node()
    trained(launch, root, [11], salt=1, remote_every=10).kill_node()
    with mc.Checkpointer(root, local_dir=nvme) as ckpt:
        assert restore_and_check(ckpt).step == 15


@pytest.mark.parametrize("cure", ["flush", "undo"])
def test_a_rollback_whose_own_step_is_lost_is_an_error_with_a_way_out(tmp_path, launch, cure):
    root = tmp_path / "run"
    finish(root, [10, 30], remote_every=30, local_dir=tmp_path / "nvme")
    trained(launch, root, [11], start=10, remote_every=30, local_dir=tmp_path / "nvme").kill_node()
    with mc.Checkpointer(root) as ckpt:
        with pytest.raises(mc.StepNotFound, match="rolled back to step 10") as caught:
            ckpt.restore(state_at(0))
        mithril(*(advice(caught.value) if cure == "undo" else [cure, root, "--local-dir", tmp_path / "nvme"]))
        assert restore_and_check(ckpt).step == (30 if cure == "undo" else 11)


def advice(message):
    """The arguments of the last command that a message quotes."""
    return shlex.split(re.findall("`mithril (.*?)`", str(message))[-1])


@pytest.mark.parametrize("start", [10, "good"])
def test_a_requeued_rollback_warns_and_its_advice_brings_the_progress_back(tmp_path, launch, start):
    root = tmp_path / "my run"
    finish(root, [10, 20, 30])
    mithril("pin", root, 10, "good")
    first = trained(launch, root, [11, 12], start=start, salt=1)
    first.call(close_run)
    assert first.warnings == []
    with mc.Checkpointer(root) as ckpt:
        with pytest.warns(mc.CheckpointWarning, match="rolls .* back to step 10 again.*step 12") as caught:
            assert restore_and_check(ckpt, start).step == 10
        save_steps(ckpt, [11], salt=2)
    assert_holds(mc.load(root, start), 10)  # A reader is not warned.
    mithril(*advice(caught[0].message))
    with mc.Checkpointer(root) as ckpt:
        assert restore_and_check(ckpt, salt=1).step == 12


def test_every_rank_of_a_job_on_two_nodes_keeps_the_history_and_is_warned(tmp_path, launch):
    def start(step, steps):
        job = launch.job("ab")
        job.call(resume, tmp_path, step, remote_every=50)
        for each in steps:
            job.call(save_and_wait, [each], None)
            job.call(settle)
        return job

    crash(start(None, [50, 100, 150, 197, 198]))
    eventually(lambda: committed(tmp_path) == [50, 100, 150, 197, 198])
    start(100, [101, 102]).kill()
    assert [len(rank.warnings) for rank in start(100, [])] == [1, 1]


def test_a_requeued_rollback_whose_step_has_expired_says_what_to_remove(tmp_path):
    finish(tmp_path, [10, 20, 30])
    with mc.Checkpointer(tmp_path) as ckpt:
        restore_and_check(ckpt, 10)
        save_steps(ckpt, [11, 12, 13], salt=1)
    with mc.Checkpointer(tmp_path) as ckpt:
        with pytest.raises(mc.StepNotFound, match=r"already went back.*remove `resume_from`"):
            ckpt.restore(state_at(0), 10)
        assert restore_and_check(ckpt, salt=1).step == 13


def test_only_a_new_start_that_repeats_a_rollback_is_warned(tmp_path):
    finish(tmp_path, [10], keep=None)
    finish(tmp_path, [20, 30], keep=None)  # It resumed from 10, but nobody asked for that.
    with mc.Checkpointer(tmp_path, keep=None) as ckpt:
        for salt in (1, 2):
            restore_and_check(ckpt, 10)
            save_steps(ckpt, [11, 12], salt=salt)
    with mc.Checkpointer(tmp_path, keep=None) as ckpt:
        restore_and_check(ckpt, 11, salt=2)


@pytest.mark.parametrize(("module", "function"), [("lightning_fits", "fit"), ("transformers_runs", "train")])
def test_an_adapter_warns_of_a_repeated_resume_from_and_obeys_the_command(zygote, tmp_path, module, function):
    def start(**options):
        """The step that it resumed from, and the warnings about a rollback."""
        (outcome,) = run(1, tmp_path, [], keep=None, **options)
        return 12 - outcome["trained"], [text for text in outcome["warnings"] if "rollback" in text]

    run = zygote.launcher(f"tests.integrations.{module}", function)
    assert [start(), start(resume_from=10)] == [(0, []), (10, [])]
    step, (warning, *_) = start(resume_from=10)
    assert step == 10 and advice(warning)[2:] == ["--step", "12", "--epoch", "2"]
    mithril("rollback", tmp_path / "run", "--step", 9)
    assert [start(), start()] == [(9, []), (12, [])]
