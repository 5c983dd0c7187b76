"""`hyperparameters="live"` against a run with the new settings from its start; the default's warning."""

import copy
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lrs

import mithril_ckpt as mc
from mithril_ckpt.restore.planning.hyperparameters import Hyperparameters, load_scheduler
from mithril_ckpt.restore.planning.scripts import first_settings, note_built
from mithril_ckpt.state.capture import Capturer
from tests.support.saved_images import ALONE, Images, piece_of
from tests.test_docs import run_code_of

pytestmark = pytest.mark.filterwarnings("error::mithril_ckpt.CheckpointWarning", "ignore:Detected call of")


class Floored(lrs.LRScheduler):
    def get_lr(self):
        return [1e-3 + (base - 1e-3) / (1 + self.last_epoch) for base in self.base_lrs]


class Handmade:
    def __init__(self, optimizer, peak):
        self.optimizer, self.peak, self.count = optimizer, peak, 0

    def step(self):
        self.count += 1
        for group, share in zip(self.optimizer.param_groups, (1, 0.5), strict=False):
            group["lr"] = share * self.peak / (1 + self.count)

    def state_dict(self):
        return {"peak": self.peak, "count": self.count}

    def load_state_dict(self, state):
        vars(self).update(state)


def warm_then_cosine(o, lr):
    phases = [lrs.LambdaLR(o, lambda step: step / 4), lrs.CosineAnnealingLR(o, 20, eta_min=lr / 10)]
    return lrs.SequentialLR(o, phases, [4])


SCHEDULES = {
    "lambda": lambda o, lr: lrs.LambdaLR(o, partial(pow, 0.9)),
    "step": lambda o, lr: lrs.StepLR(o, 2, 0.5),
    "multiplicative": lambda o, lr: lrs.MultiplicativeLR(o, lambda step: 0.9),
    "cosine": lambda o, lr: lrs.CosineAnnealingLR(o, 20, eta_min=1e-3),
    "restarts": lambda o, lr: lrs.CosineAnnealingWarmRestarts(o, 3, 2, eta_min=1e-3),
    "one cycle": lambda o, lr: lrs.OneCycleLR(o, lr, total_steps=20, max_momentum=0.9 + lr / 10),
    "sequential": warm_then_cosine,
    "chained": lambda o, lr: lrs.ChainedScheduler(
        [lrs.LinearLR(o, 0.1, total_iters=4), lrs.CosineAnnealingLR(o, 20, eta_min=1e-3)]
    ),
    "plateau": lambda o, lr: lrs.ReduceLROnPlateau(o, factor=0.5, patience=1),
    "cyclic": lambda o, lr: lrs.CyclicLR(o, lr, lr + 0.5, step_size_up=4),
    "subclass": lambda o, lr: Floored(o),
}


class Run:
    """A script's objects. It saves and restores as a Checkpointer does, but with images in memory."""

    def __init__(self, schedule=None, lr=0.1, form=float, groups="ab", **settings):
        self.model = nn.ModuleDict({name: nn.Linear(1, 1) for name in groups})
        shares = {"a": 1, "b": 0.5, "c": 0.25}
        groups = [{"params": one.parameters(), "lr": form(lr * shares[n])} for n, one in self.model.items()]
        self.optimizer = optim.AdamW(groups, form(lr), **settings)
        self.state = {"model": self.model, "optim": self.optimizer}
        if schedule:
            self.state["sched"] = SCHEDULES.get(schedule, schedule)(self.optimizer, lr)

    def start(self):
        note_built(self.state)

    def save(self, record=True):
        capturer = Capturer(ALONE, False)
        capturer.first_settings = first_settings(self.state) if record else None
        return Images([piece_of(capturer.capture(self.state))])

    def restore(self, images, choice, strict=True, keys=None):
        state = {key: self.state[key] for key in keys or self.state}
        chosen = Hyperparameters(is_live=choice == "live", strict=strict, warns=choice == "saved")
        images.restore(state, strict=strict, hyperparameters=chosen)

    def settings(self):
        groups = self.optimizer.param_groups
        return [float(one) for g in groups for one in (g["lr"], g["weight_decay"], *g["betas"])]

    def train(self, steps):
        """The settings at each step."""
        used, scheduler = [], self.state.get("sched")
        for _ in range(steps):
            used += self.settings()
            for parameter in self.model.parameters():
                parameter.grad = torch.ones_like(parameter)
            self.optimizer.step()
            if scheduler:
                scheduler.step(*[1.0][: isinstance(scheduler, lrs.ReduceLROnPlateau)])
        return used


def saved_after(steps, *args, **settings):
    run = Run(*args, **settings)
    run.start()
    run.train(steps)
    return run.save()


def due_after(steps, *args, **settings):
    run = Run(*args, **settings)
    run.train(steps)
    return pytest.approx(run.train(6), rel=1e-5)


NEW = {"lr": 0.05, "weight_decay": 0.2, "betas": (0.8, 0.9)}


@pytest.mark.parametrize("steps", [0, 3, 7])
@pytest.mark.parametrize("schedule", [*SCHEDULES, Handmade, None])
def test_a_schedule_goes_on_with_the_new_base_through_restarts_and_rollbacks(schedule, steps):
    old, due = saved_after(steps, schedule), due_after(steps, schedule, **NEW)
    run = Run(schedule, **NEW)
    run.restore(old, "live")
    new = run.save()
    if hasattr(scheduler := run.state.get("sched"), "get_last_lr"):
        assert scheduler.get_last_lr() == [group["lr"] for group in run.optimizer.param_groups]
    assert run.train(6) == due
    for images in (old, new, old):
        run.restore(images, "live")
        assert run.train(6) == due
    for choice in ("live", "saved"):
        (restarted := Run(schedule, **NEW)).restore(new, choice)
        assert restarted.train(6) == due


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_an_unchanged_script_is_exact_and_quiet_either_way(schedule):
    first = Run(schedule)  # It saves without a restore, so its settings are first seen as scheduled.
    first.train(5)
    images, due = first.save(), first.train(6)
    for choice in ("saved", "live"):
        for run in (Run(schedule), first):
            run.restore(images, choice)
            assert run.train(6) == due


@pytest.mark.parametrize("schedule", [*SCHEDULES, None])
def test_the_default_warns_once_and_the_cure_then_works(schedule):
    images, run = saved_after(5, schedule), Run(schedule, lr=0.05, weight_decay=0.2)
    told = r"optim'\] .*weight_decay=0.2 where the run was started with 0.01.*hyperparameters=.live"
    with pytest.warns(mc.CheckpointWarning, match=told):
        run.restore(images, "saved")
    later = run.save()
    assert run.train(6) == due_after(5, schedule)
    run.restore(images, "saved")
    with pytest.warns(mc.CheckpointWarning, match=told):
        Run(schedule, lr=0.05, weight_decay=0.2).restore(later, "saved")
    run.restore(later, "live")
    assert run.train(6) == due_after(5, schedule, lr=0.05, weight_decay=0.2)


@pytest.mark.parametrize("schedule", ["lambda", "cosine", "sequential", "plateau", None])
@pytest.mark.parametrize(
    ("before", "after"), [(torch.tensor,) * 2, (float, torch.tensor), (torch.tensor, float)]
)
def test_a_rate_in_a_tensor_stays_in_that_tensor(schedule, before, after):
    images, run = saved_after(5, schedule, form=before), Run(schedule, form=after, **NEW)
    rate = run.optimizer.param_groups[0]["lr"]
    for _ in range(2):
        run.restore(images, "live")
        now = run.optimizer.param_groups[0]["lr"]
        assert now is rate if after is torch.tensor else type(now) is float
        assert run.train(6) == due_after(5, schedule, **NEW)
    Run(schedule, form=after).restore(images, "saved")


@pytest.mark.parametrize("starts_with_restore", [True, False])
@pytest.mark.parametrize("form", [float, torch.tensor])
def test_a_hand_written_schedule_is_no_change(starts_with_restore, form):
    first = Run(form=form)
    if starts_with_restore:
        first.start()
    for group in first.optimizer.param_groups:
        group["lr"] *= 0.25
    images = first.save()
    Run(form=form).restore(images, "saved")
    if starts_with_restore or form is float:
        with pytest.warns(mc.CheckpointWarning, match="lr=0.05 where the run was started with 0.1"):
            Run(lr=0.05, form=form).restore(images, "saved")
    if starts_with_restore:
        (run := Run(lr=0.2, form=form)).restore(images, "live")
        assert run.settings()[::4] == pytest.approx([0.05, 0.025])


@pytest.mark.parametrize("form", [float, np.float64, torch.tensor])
def test_a_rollback_takes_a_hand_written_schedule_back_too(form):
    run, steps = Run(form=form), []
    run.start()
    for _ in range(3):
        for group in run.optimizer.param_groups:
            group |= {key: group[key] / 2 for key in ("lr", "weight_decay")}
            group["betas"] = (group["betas"][0] - 0.125, 0.999)
        steps.append((run.save(), run.settings()))
    for images, due in steps:
        run.restore(images, "live")
        assert run.settings() == due
    Run(form=form).restore(run.save(), "saved")


@pytest.mark.parametrize("wrap", [lambda one: [one], mc.PerRank, lambda one: SimpleNamespace(inner=one)])
def test_an_optimizer_is_on_record_wherever_it_is_in_the_state(wrap):
    first, run = Run(), Run(lr=0.05)
    for one in (first, run):
        one.state["optim"] = wrap(one.optimizer)
    with pytest.warns(mc.CheckpointWarning, match="lr=0.05 where the run was started with 0.1"):
        run.restore(first.save(), "saved")


@pytest.mark.parametrize("schedule", ["step", "one cycle", None])
def test_a_step_without_a_record_never_warns_and_takes_live_settings(schedule):
    first = Run(schedule)
    first.train(5)
    images, run = first.save(record=False), Run(schedule, **NEW)
    run.restore(images, "saved")
    for step in (images, run.save()):
        (restarted := Run(schedule, **NEW)).restore(step, "live")
        assert restarted.train(6) == due_after(5, schedule, **NEW)


@pytest.mark.parametrize(("schedule", "key"), [("cosine", "initial_lr"), (None, "lr")])
def test_settings_that_the_script_sets_before_a_rollback_stay(schedule, key):
    run = Run(schedule)
    run.start()
    run.train(5)
    images = run.save()
    run.train(3)
    for group in run.optimizer.param_groups:
        group |= {key: group[key] / 2, "weight_decay": 0.2}
    for _ in range(2):
        run.restore(images, "live")
        assert run.train(6) == due_after(5, schedule, lr=0.05, weight_decay=0.2)
    (caught_up := Run(schedule, lr=0.05, weight_decay=0.2)).restore(run.save(), "live")
    assert caught_up.settings() == run.settings()


@pytest.mark.parametrize("order", ["optim sched", "sched optim", "optim plain", "plain optim"])
@pytest.mark.parametrize("schedule", ["lambda", "sequential", "cyclic"])
def test_the_scheduler_may_come_in_another_call_or_as_a_plain_dict(schedule, order):
    images, run = saved_after(7, schedule), Run(schedule, **NEW)
    for _ in range(2):
        for key in order.split():
            if key == "plain":
                load_scheduler(run.state["sched"], images.load()["sched"])
            else:
                run.restore(images, "live", keys=["model", key])
        assert run.train(6) == due_after(7, schedule, **NEW)


def test_an_object_that_holds_the_optimizer_and_its_scheduler():
    class Learner:
        def __init__(self, run):
            self.optimizer, self.scheduler = run.optimizer, run.state["sched"]

        def state_dict(self):
            return {key: one.state_dict() for key, one in vars(self).items()}

        def load_state_dict(self, state):
            for key, one in vars(self).items():
                one.load_state_dict(state[key])

    def held(run):
        holder = copy.copy(run)
        holder.state = {"model": run.model, "learner": Learner(run)}
        return holder

    first, run = Run("cosine"), Run("cosine", **NEW)
    first.train(5)
    images = held(first).save()
    with pytest.warns(mc.CheckpointWarning, match=r"state\['learner'\] lr=0.05"):
        held(run).restore(images, "saved")
    held(run).restore(images, "live")
    assert run.train(6) == due_after(5, "cosine", **NEW)


def test_state_that_an_optimizer_keeps_among_its_settings_is_restored():
    def make(lr):
        run = Run(lr=lr)
        run.optimizer = type("Counting", (optim.Optimizer,), {})(run.model.parameters(), {"lr": lr, "k": 0})
        run.state["optim"] = run.optimizer
        return run

    first, run = make(0.1), make(0.2)
    first.optimizer.param_groups[0]["k"] = 7
    run.optimizer.param_groups[0]["scale"] = 2.0
    for images in (first.save(), first.save(record=False)):
        run.restore(images, "live")
        assert [run.optimizer.param_groups[0][key] for key in ("lr", "k", "scale")] == [0.2, 7, 2.0]


def test_a_setting_that_needs_state_that_was_not_saved_is_a_mismatch():
    images, run = saved_after(2), Run(amsgrad=True)
    with pytest.raises(
        mc.StateMismatch, match="has no 'max_exp_avg_sq', which the script's amsgrad=True needs"
    ):
        run.restore(images, "live")
    with pytest.warns(mc.CheckpointWarning, match="strict=False left out"):
        run.restore(images, "live", strict=False)
    run.train(1)


@pytest.mark.parametrize(("before", "after"), [("a", "ab"), ("b", "ab"), ("abc", "ac"), ("ab", "bc")])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_scheduler_fits_groups_that_were_added_or_removed(schedule, before, after):
    images = saved_after(7, schedule, groups=before)
    for choice, settings in (("saved", {}), ("live", NEW)):
        run, due = Run(schedule, groups=after, **settings), due_after(7, schedule, groups=after, **settings)
        for _ in range(2):
            with pytest.warns(mc.CheckpointWarning, match="strict=False left out"):
                run.restore(images, choice, strict=False)
            new = run.save()
            assert run.train(6) == due
        (restarted := Run(schedule, groups=after, **settings)).restore(new, "saved")
        assert restarted.train(6) == due


def test_a_new_scheduler_begins_at_its_first_rate():
    run = Run("chained")
    with pytest.warns(mc.CheckpointWarning, match=r"state\['sched'\] is not in the checkpoint"):
        run.restore(saved_after(5), "saved", strict=False)
    assert run.train(6) == due_after(0, "chained")


def test_a_warm_start_does_not_take_the_other_runs_record():
    run = Run("plateau", lr=0.01)
    run.start()
    run.restore(saved_after(1, lr=0.1), None, keys=["model", "optim"])
    for group in run.optimizer.param_groups:
        group["lr"] /= 10
    run.train(5)
    for choice in ("live", "saved"):
        (restarted := Run("plateau", lr=0.01)).restore(run.save(), choice)
        assert restarted.settings() == run.settings()


def test_live_says_so_when_it_cannot_tell_a_plateaus_cuts_from_a_new_rate():
    (first := Run("plateau")).train(5)
    (run := Run("plateau")).start()
    with pytest.warns(mc.CheckpointWarning, match="goes on at lr=0.1 and not at the saved 0.025"):
        run.restore(first.save(record=False), "live")


def test_other_state_that_has_moved_as_far_as_the_rate_is_restored():
    class Scaled(Handmade):
        loss_scale = 1024.0

        def state_dict(self):
            return {key: value for key, value in vars(self).items() if key != "optimizer"}

    first, run = Run(Scaled), Run(Scaled, lr=0.05)
    first.state["sched"].loss_scale, run.state["sched"].loss_scale = 2048.0, 1024.0
    first.start()
    run.restore(first.save(), "live")
    assert (run.state["sched"].loss_scale, run.state["sched"].peak) == (2048, 0.05)


def test_the_guide_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.warns(mc.CheckpointWarning, match="strict=False left out"):
        names = run_code_of("docs/guides/changed-script.md")
    assert names["rates"] == pytest.approx([5e-5])
    run = Run("cosine")
    with mc.Checkpointer("runs/back") as ckpt:
        run.train(3)
        ckpt.save(3, run.state)
        run.train(2)
        names["go_back_gently"](ckpt, run.state, 3)
    assert run.train(6) == due_after(3, "cosine", lr=0.05)


def test_a_checkpointer_keeps_the_record_across_restarts(tmp_path):
    def resumed(step, lr, **options):
        run = Run("step", lr)
        with mc.Checkpointer(tmp_path) as ckpt:
            ckpt.restore(run.state, **options)
            rate = run.train(1)[0]
            ckpt.save(step, run.state)
        return rate

    assert resumed(1, 0.1) == resumed(2, 0.1) == 0.1
    with pytest.warns(mc.CheckpointWarning, match="lr=0.4 where the run was started with 0.1"):
        assert resumed(3, 0.4) == 0.05
    assert [resumed(4, 0.4, hyperparameters="live"), resumed(5, 0.4)] == [0.2, 0.1]
    mc.load_into((other := Run("step", 7.0)).state, tmp_path)
    assert other.settings()[0] == 0.1
    with mc.Checkpointer(tmp_path / "new") as ckpt:
        for bad in ("Live", None, True, ["live"]):
            with pytest.raises(mc.InvalidArgument, match='hyperparameters must be "saved" or "live", not'):
                ckpt.restore(other.state, hyperparameters=bad)
