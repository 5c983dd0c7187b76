"""The metrics that the adapters save with a step, and the steps that `keep_best` keeps by them."""

from types import SimpleNamespace

import pytest
import torch

import mithril_ckpt as mc
from mithril_ckpt.tiers.root import Root
from tests.recipes.jobs import only_when_long

BEST_TWO = {"keep": 1, "remote_every": 1000}


@pytest.fixture
def fit(zygote):
    return zygote.launcher("tests.integrations.long_fits", "fit")


@pytest.fixture
def train(zygote):
    return zygote.launcher("tests.integrations.long_trainings", "train")


def metrics_of(root):
    with mc.Checkpointer(root, keep=None) as ckpt:
        return {step.step: step.metrics for step in ckpt.steps()}


def having(root, name):
    return {step: metrics[name] for step, metrics in metrics_of(root).items() if name in metrics}


def weights_at(root, step):
    saved = mc.load(root, step, keys=["model"])["model"]
    return {key.removeprefix("net."): value.double().tolist() for key, value in saved.items()}


def test_a_lightning_metric_goes_only_with_the_step_that_logged_it(fit, tmp_path):
    root, options = tmp_path / "run", {"trainer": {"val_check_interval": 2}, "keep": None}
    (first,), (second,) = fit(1, root, 4, **options), fit(1, root, 7, **options)
    assert second["restored"].metrics["val_loss"] == 0.25
    assert having(root, "val_loss") == {2: 0.5, 4: 0.25, 6: 0.75}
    assert having(root, "seldom") == {3: 3.0}
    assert len(set(having(root, "loss").values())) == 7
    assert ["without the metrics ['histogram']" in text for text in first["warnings"]] == [True]
    assert second["warnings"] == []


def test_lightning_saves_at_a_validation_for_keep_best_and_resumes_exactly(fit, tmp_path):
    root, trainer = tmp_path / "run", {"val_check_interval": 2}
    options = {"every_n_train_steps": 5, "keep_best": mc.Best("val_loss", count=2), **BEST_TWO}
    first, _ = fit(2, root, 4, trainer=trainer, **options)
    second, _ = fit(2, root, 11, trainer=trainer, **options)
    assert having(root, "val_loss") == {4: 0.25, 8: 0.125} and set(metrics_of(root)) == {4, 8, 11}
    assert (weights_at(root, 4), weights_at(root, 8)) == (first["validated"][4], second["validated"][8])
    assert second["weights"] == fit(2, None, 11, trainer=trainer)[0]["weights"]


def test_a_validation_inside_an_accumulation_waits_for_its_step_only_for_keep_best(fit, tmp_path):
    options = {"trainer": {"val_check_interval": 3, "accumulate_grad_batches": 2}, "keep": None}
    (plain,) = fit(1, tmp_path / "plain", 6, **options)
    assert list(plain["validated"]) == [0, 1, 3, 4, 6]
    assert list(having(tmp_path / "plain", "val_loss")) == [3, 6]

    root, options = tmp_path / "run", {**options, "keep_best": mc.Best("val_loss"), "every_n_train_steps": 99}
    (whole,) = fit(1, root, 6, **options)
    assert list(having(root, "val_loss")) == list(whole["validated"])[1:] == [2, 3, 5, 6]
    assert sum("waits for the second" in text for text in whole["warnings"]) == 1
    assert fit(1, root, 6, resume_from=2, **options)[0]["weights"] == whole["weights"]


class GpuScalarDouble:
    is_cpu, shape, reads = False, (), 0

    def item(self):
        self.reads += 1
        return 0.5


def _reads_of_a_gpu_metric(root, overlap):
    from mithril_ckpt.checkpointer import options_of
    from mithril_ckpt.integrations.lightning_metrics import FitMetrics

    logged = {}
    connector = SimpleNamespace(_callback_metrics=logged)
    trainer_double = SimpleNamespace(_logger_connector=connector, global_step=0, is_global_zero=True)
    with mc.Checkpointer(root, overlap=overlap) as ckpt:
        metrics = FitMetrics(trainer_double, options_of(ckpt))
    metrics.begin_batch()
    logged.update(loss=GpuScalarDouble(), rate=torch.tensor(2.0))
    after_batch = metrics.of_step(), logged["loss"].reads
    metrics.end_epoch()
    return {"after_batch": after_batch, "after_epoch": metrics.of_step()}


def test_an_overlapped_save_waits_for_no_gpu_metric_at_an_ordinary_step(zygote, tmp_path):
    zygote.load("mithril_ckpt.integrations.lightning")
    run, both = zygote.launcher(__name__, "_reads_of_a_gpu_metric"), {"loss": 0.5, "rate": 2.0}
    (overlapped,), (blocking,) = run(1, tmp_path / "a", True), run(1, tmp_path / "b", False)
    assert (overlapped["after_batch"], overlapped["after_epoch"]) == (({"rate": 2.0}, 0), both)
    assert blocking["after_batch"] == (both, 1)


def test_the_trainers_metrics_go_with_their_step_and_odd_ones_are_left_out(train, tmp_path):
    args = {"eval_strategy": "epoch", "eval_on_start": True, "logging_steps": 2}
    (first,) = train(1, tmp_path, 8, args=args, features=["odd metrics"], keep=None)
    root = tmp_path / "run"
    assert having(root, "eval_loss") == {6: 0.75, 8: 0.125}  # The second epoch was cut short.
    assert list(having(root, "loss")) == [2, 4, 6, 8]
    names = {"loss", "grad_norm", "learning_rate", "epoch", "eval_loss", "eval_verdict"}
    assert (set(metrics_of(root)[6]), metrics_of(root)[7]) == (names, {})
    assert ["['eval_per_class', 'eval_essay']" in text for text in first["warnings"]] == [True]
    (longer,), (stock,) = (
        train(1, tmp_path, 10, args=args),
        train(1, tmp_path, 10, args=args, features=["stock"]),
    )
    assert (longer["restored"].step, longer["weights"]) == (8, stock["weights"])


@pytest.mark.parametrize("world", [1, pytest.param(2, marks=[pytest.mark.long, only_when_long])])
def test_the_trainer_saves_at_an_evaluation_for_keep_best_and_loads_that_best(train, tmp_path, world):
    args = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 10, "load_best_model_at_end": True}
    root, options = tmp_path / "run", {"keep_best": mc.Best("eval_loss", count=2), **BEST_TWO}
    train(world, tmp_path, 7, args=args, **options)
    last, *_ = train(world, tmp_path, 11, args=args, **options)
    assert having(root, "eval_loss") == {4: 0.25, 8: 0.125} and set(metrics_of(root)) == {4, 8, 11}
    assert (last["best"], list(Root.at(root, None).pins())) == (8, ["best-8"])
    assert (last["weights"], last["warnings"]) == (weights_at(root, 8), [])


def test_the_trainer_keeps_a_streams_epochs_and_says_what_keep_best_cannot_do(train, tmp_path):
    args = {"eval_strategy": "epoch", "metric_for_best_model": "loss"}
    options = {"keep_best": mc.Best("eval_loss", mode="max"), "keep": None}
    (outcome,) = train(1, tmp_path, 8, args=args, features=["stream"], **options)
    assert having(tmp_path / "run", "eval_loss") == {6: 0.75, 8: 0.125}
    assert ["One of them keeps the worst step" in text for text in outcome["warnings"]] == [True]

    (outcome,) = train(1, tmp_path / "late", 8, args=args, features=["late stop"], **options)
    assert "keep_best passes over step 8" in outcome["warnings"][-1]
