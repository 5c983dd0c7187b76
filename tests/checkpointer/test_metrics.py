"""`save(metrics=...)`, `keep_best` and `keep_local`."""

import enum
import math
from fractions import Fraction

import numpy as np
import pytest
import torch

import mithril_ckpt as mc
from mithril_ckpt.format import paths
from mithril_ckpt.tiers.root import Root
from tests.support.agents import eventually
from tests.support.commands import mithril, mithril_json
from tests.support.runs import (
    NEVER,
    close_run,
    committed,
    flip_bit,
    local_folder,
    open_run,
    restore_and_check,
    save_steps,
    state_at,
)

BEST_TWO = {"keep": 1, "remote_every": NEVER, "keep_best": mc.Best("loss", count=2)}


def save_losses(ckpt, losses):
    """Each step is stored before the next, so that the next is compared with it."""
    for step, loss in losses.items():
        ckpt.save(step, state_at(step), metrics={"loss": loss}).wait()


def stored(root):
    return [(snapshot.epoch, snapshot.step) for snapshot in Root.at(root).committed()]


class Phase(enum.StrEnum):
    WARM = "warm-up"


def test_metrics_come_back_from_every_tier_as_plain_values(tmp_path):
    given = {
        "loss": torch.tensor([0.5], requires_grad=True),
        "tokens": np.int64(1 << 40),
        "lr": np.float32(0.25),
    }
    given |= {"half": Fraction(1, 2), "flops": 10**24, "ok": np.True_, "phase": Phase.WARM, "unset": None}
    given |= {"whole": 1.0, "nan": torch.tensor(math.nan), "low": -math.inf, "text": "nan", "ключ": "é\n"}
    plain = {"loss": 0.5, "tokens": 1 << 40, "lr": 0.25, "half": 0.5, "flops": 1e24, "ok": True}
    plain |= {
        "phase": "warm-up",
        "whole": 1.0,
        "nan": math.nan,
        "low": -math.inf,
        "text": "nan",
        "ключ": "é\n",
    }
    with mc.Checkpointer(tmp_path, remote_every=NEVER) as ckpt:
        ckpt.save(1, state_at(1))
        ckpt.save(2, state_at(2), metrics=given).wait()
        assert repr([step.metrics for step in ckpt.steps()]) == repr([{}, plain])
    with mc.Checkpointer(tmp_path) as ckpt:
        (step,) = ckpt.steps()
        assert step.tiers == ("remote",) and step.healthy and repr(step.metrics) == repr(plain)
        assert {step} == set(ckpt.steps())
        assert repr(restore_and_check(ckpt).metrics) == repr(plain)


@pytest.mark.parametrize(
    ("metrics", "complaint"),
    [
        (0.5, "must be a dict"),
        ({1: 0.5}, "name must be text"),
        ({"": 0.5}, "name must be text"),
        ({"loss": torch.ones(2)}, r"'loss' has shape \(2,\)"),
        ({"acc": {"top1": 0.5}}, "such as 'acc/top1'"),
        ({"loss": [0.5]}, "'loss' is a list"),
        ({"loss": 1j}, "'loss' is a complex"),
        ({"path": "\udc80"}, "not valid Unicode"),
        ({"log": "x" * 70_000}, "65536 is the most"),
    ],
)
def test_bad_metrics_are_refused_and_the_step_can_still_be_saved(tmp_path, metrics, complaint):
    with mc.Checkpointer(tmp_path) as ckpt:
        with pytest.raises(mc.InvalidArgument, match=complaint):
            ckpt.save(1, state_at(1), metrics=metrics)
        ckpt.save(1, state_at(1))
    assert committed(tmp_path) == [1]


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda root: mc.Best(""), "name of a metric"),
        (lambda root: mc.Best("loss", mode="lowest"), "'min' or 'max'"),
        (lambda root: mc.Best("loss", count=0), "1 or more"),
        (lambda root: mc.Checkpointer(root, keep_best="loss"), r"mc\.Best\("),
        (lambda root: mc.Checkpointer(root, keep_local=5), "Give local_dir"),
        (lambda root: mc.Checkpointer(root / "a", local_dir=root / "b", keep_local=0), "keep_local must be"),
    ],
)
def test_bad_options_are_named(tmp_path, make, complaint):
    with pytest.raises(mc.InvalidArgument, match=complaint):
        make(tmp_path)


def test_the_best_steps_go_to_the_root_and_stay_across_restarts(tmp_path):
    with mc.Checkpointer(tmp_path, **BEST_TWO) as ckpt:
        save_losses(ckpt, {1: 5.0, 2: 2.0, 3: math.nan, 4: None, 5: 3, 6: 3.0, 7: -math.inf, 8: 4.0})
        assert committed(tmp_path)[-2:] == [2, 5]  # A tie does not win, nor does what is not a finite number.
    assert committed(tmp_path) == [2, 5, 8]
    with mc.Checkpointer(tmp_path, **BEST_TWO) as ckpt:
        restore_and_check(ckpt)
        save_losses(ckpt, {9: 3.5})
        assert committed(tmp_path) == [2, 5, 8]
        save_losses(ckpt, {10: 2.5, 11: 9.0})
    assert committed(tmp_path) == [2, 10, 11]
    assert mc.load(tmp_path, 2)["step"] == 2


def test_mode_max_keeps_the_highest_among_scheduled_steps(tmp_path):
    with mc.Checkpointer(tmp_path, keep=2, keep_best=mc.Best("loss", "max")) as ckpt:
        save_losses(ckpt, {1: 1, 2: 7, 3: 2, 4: 3, 5: 4})
    assert committed(tmp_path) == [2, 4, 5]


def test_a_rollback_loses_neither_the_best_step_nor_the_best_within_reach(tmp_path):
    options = BEST_TWO | {"keep_best": mc.Best("loss"), "local_dir": tmp_path / "disk", "keep_local": 5}
    with mc.Checkpointer(tmp_path / "run", **options) as ckpt:
        save_losses(ckpt, {1: 5.0, 2: 6.0, 3: 1.0})
        restore_and_check(ckpt, 2)
        save_losses(ckpt, {3: 4.0, 4: 3.0, 5: 7.0})
    assert stored(tmp_path / "run") == [(1, 3), (2, 4), (2, 5)]
    listed = mithril_json("ls", tmp_path / "run")
    assert [(s["status"], s["best"]) for s in listed] == [("superseded", True), ("ok", True), ("ok", False)]


def test_neither_gc_nor_a_damaged_commit_record_costs_a_best_step(tmp_path):
    with mc.Checkpointer(tmp_path, keep=None, keep_best=mc.Best("loss")) as ckpt:
        save_losses(ckpt, {1: 3.0, 2: 1.0, 3: 2.0, 4: 4.0})
    flip_bit(tmp_path / paths.commit(Root.at(tmp_path).committed()[1]))
    mithril("gc", tmp_path, "--keep", 1, "--delete")
    assert committed(tmp_path) == [2, 4]


def test_a_metric_that_never_comes_or_is_text_is_warned_of(tmp_path):
    with (
        pytest.warns(mc.CheckpointWarning, match=r"no save had the metric 'loss'. They had \['val/loss'\]"),
        mc.Checkpointer(tmp_path / "a", **BEST_TWO) as ckpt,
    ):
        ckpt.save(1, state_at(1), metrics={"val/loss": 1.0})
    with (
        mc.Checkpointer(tmp_path / "b", **BEST_TWO) as ckpt,
        pytest.warns(match="not a number, such as '0.3'"),
    ):
        save_losses(ckpt, {1: "0.3"})


def _save_with_own_losses(me, losses):
    for step, loss in losses.items():
        me.ckpt.save(
            step, state_at(step), metrics={"loss": -loss if torch.distributed.get_rank() else loss}
        ).wait()


def test_rank_0s_metrics_send_every_nodes_piece_to_the_root(launch, tmp_path):
    ranks = launch.job(["a", "b"])
    ranks.call(open_run, tmp_path, **BEST_TWO)
    ranks.call(_save_with_own_losses, {1: 3.0, 2: 1.0, 3: 9.0, 4: 2.0, 5: 8.0, 6: 7.0})
    ranks.call(close_run)
    assert [(s["step"], s["ranks"], s["metrics"]) for s in mithril_json("ls", tmp_path)] == [
        (step, 2, {"loss": loss}) for step, loss in ((2, 1.0), (4, 2.0), (6, 7.0))
    ]


def test_ls_has_a_column_for_each_metric_and_shows_text_as_text(tmp_path):
    with mc.Checkpointer(tmp_path, keep_best=mc.Best("[bold]loss")) as ckpt:
        ckpt.save(1, state_at(1), metrics={"[bold]loss": 1 / 3, "a\nb": "[/red]\x1b[2J:smile:"})
        ckpt.save(2, state_at(2), metrics={"[bold]loss": math.nan})
    heading, first, second = mithril("ls", tmp_path).splitlines()
    assert heading.split()[-2:] == ["[bold]loss", r"a\nb"]
    assert "ok, best" in first and first.split()[-2:] == ["0.333333", r"[/red]\x1b[2J:smile:"]
    assert "best" not in second and second.endswith("nan")
    assert mithril_json("ls", tmp_path)[1]["metrics"] == {"[bold]loss": "nan"}  # JSON has no such number.


def test_keep_local_is_a_window_to_go_back_in_that_the_root_does_not_keep(tmp_path):
    root, disk = tmp_path / "run", tmp_path / "disk"
    with mc.Checkpointer(root, local_dir=disk, remote_every=10, keep=2, keep_local=21) as ckpt:
        save_steps(ckpt, range(1, 46), size=64).wait()
        eventually(lambda: committed(local_folder(disk)) == list(range(25, 46)))
        eventually(lambda: committed(root) == [30, 40])
        assert restore_and_check(ckpt, 25, size=64).bytes_by_tier.keys() == {"local"}
        save_steps(ckpt, [26, 27], size=64, salt=1).wait()
        assert [step.step for step in ckpt.steps()] == [25, 26, 27]
        assert restore_and_check(ckpt, size=64, salt=1).step == 27


def test_going_back_again_and_again_leaves_at_most_two_windows(tmp_path):
    with mc.Checkpointer(tmp_path / "run", local_dir=tmp_path / "disk", keep_local=4) as ckpt:
        save_steps(ckpt, range(1, 5), size=64)
        for _ in range(5):
            restore_and_check(ckpt, 1, size=64)
            save_steps(ckpt, range(2, 5), size=64)
    assert len(committed(local_folder(tmp_path / "disk"))) == 8


def test_a_mistyped_metric_costs_no_best_step(tmp_path):
    with mc.Checkpointer(tmp_path, keep=1, keep_best=mc.Best("loss")) as ckpt:
        save_losses(ckpt, {1: 1.0, 2: 2.0})
    with (
        pytest.warns(match="no save had"),
        mc.Checkpointer(tmp_path, keep=1, keep_best=mc.Best("los")) as ckpt,
    ):
        restore_and_check(ckpt)
        save_losses(ckpt, {3: 3.0, 4: 4.0})
    assert committed(tmp_path) == [1, 4]


def test_a_job_that_drops_keep_best_is_warned_before_it_saves(tmp_path):
    with mc.Checkpointer(tmp_path, **BEST_TWO) as ckpt:
        save_losses(ckpt, {1: 1.0})
    with mc.Checkpointer(tmp_path) as ckpt, pytest.warns(match=r"saved with keep_best=Best\(metric='loss'"):
        restore_and_check(ckpt)


def test_a_job_that_ends_by_restoring_its_best_step_has_closed_all_the_same(tmp_path):
    with mc.Checkpointer(tmp_path, **BEST_TWO) as ckpt:
        save_losses(ckpt, {1: 1.0, 2: 2.0, 3: 3.0})
        restore_and_check(ckpt, 1)
    assert [restored.step for restored in mc.follow(state_at(0), tmp_path, timeout=30)] == [3]
