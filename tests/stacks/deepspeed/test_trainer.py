import signal

import pytest

import mithril_ckpt as mc
from tests.support.frameworks import Preempt

KILLED = [-signal.SIGKILL] * 2
OWN_OPTIMIZER = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
}
BEST = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
BEST |= {"load_best_model_at_end": True, "metric_for_best_model": "age", "greater_is_better": False}


@pytest.fixture
def train(zygote):
    return zygote.launcher("tests.stacks.deepspeed.trainer_runs", "train")


def assert_same_end(resumed, reference, step):
    for ours, stock in zip(resumed, reference, strict=True):
        assert (ours["restored"].step, ours["warnings"]) == (step, [])
        assert ours["rates"] == stock["rates"][step:]
        for key in ("logs", "best", "weights"):
            assert ours[key] == stock[key]


@pytest.mark.parametrize(
    ("stage", "options", "step"),
    [(1, {"bf16": False}, 3), (2, {"config": OWN_OPTIMIZER, "warmup_steps": 9}, 5), (3, BEST, 4)],
)
def test_a_killed_run_ends_as_the_stock_trainer_does(train, tmp_path, stage, options, step):
    reference = train(2, tmp_path, stage, stock=True, **options)
    assert train(2, tmp_path, stage, kill_after=step, **options) == KILLED
    resumed = train(2, tmp_path, stage, **options)
    assert_same_end(resumed, reference, step)
    assert all(rank["restored"].bytes_by_tier["memory"] > 0 for rank in resumed)
    assert resumed[0]["best"] == (2 if options is BEST else None)


def test_a_signal_stores_its_step_and_the_run_goes_on_exactly_and_then_on_three_ranks(
    zygote, train, tmp_path
):
    reference = train(2, tmp_path, 3, stock=True)
    assert train(2, tmp_path, 3, save_steps=100, preempt=Preempt("on_step_begin", 3, rank=1)) == [143] * 2
    resumed = train(2, tmp_path, 3)
    assert resumed[0]["restored"].step in (4, 5)
    assert_same_end(resumed, reference, resumed[0]["restored"].step)
    (exported,) = zygote.launcher("tests.stacks.deepspeed.trainer_runs", "export")(1, tmp_path)
    assert exported["weights"] == reference[0]["weights"]

    live = {"adapter": {"hyperparameters": "live"}, "learning_rate": 0.0, "weight_decay": 0.0}
    for rank in train(3, tmp_path, 3, max_steps=9, **live):
        assert (rank["rates"], rank["weights"]) == ([0.0, 0.0], reference[0]["weights"])


def test_a_damaged_step_is_passed_over_with_the_engine_that_was_built_for_it(train, tmp_path):
    whole = train(2, tmp_path, 2, max_steps=4, save_steps=2)
    newest = [path for path in (tmp_path / "run").glob("*/*-s4/**/*") if path.is_file()]
    chunk = max(newest, key=lambda path: path.stat().st_size)
    chunk.write_bytes(bytes(chunk.stat().st_size))
    for again, first in zip(train(2, tmp_path, 2, max_steps=4, save_steps=2), whole, strict=True):
        assert (again["restored"].step, again["rates"]) == (2, first["rates"][2:])
        assert again["weights"] == first["weights"]


def test_a_frozen_base_is_refused_under_zero_3(train, tmp_path):
    with pytest.raises(mc.InvalidArgument, match="frozen_base=True does not work with ZeRO-3"):
        train(2, tmp_path, 3, adapter={"frozen_base": True})
