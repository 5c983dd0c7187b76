import signal

import pytest

import mithril_ckpt as mc
from tests.support.frameworks import Preempt


@pytest.fixture
def fit(zygote):
    return zygote.launcher("tests.stacks.deepspeed.lightning_fits", "fit")


def assert_same_end(resumed, reference):
    for ours, stock in zip(resumed, reference, strict=True):
        assert 0 < len(ours["losses"]) < len(stock["losses"]) and ours["warnings"] == []
        assert ours["losses"] == stock["losses"][-len(ours["losses"]) :]
        assert ours["weights"] == stock["weights"]


# With three batches to an epoch, Lightning counts step 2 after the fifth batch and the engine steps after the
# sixth. A kill between the two must not find step 2 saved.
@pytest.mark.parametrize(
    ("stage", "options", "kill_after", "step"),
    [(1, {"precision": "32-true"}, 2, 2), (2, {"batches": 3, "epochs": 2}, 2, 1), (3, {}, 3, 3)],
)
def test_a_killed_fit_ends_as_lightnings_own_does(fit, tmp_path, stage, options, kill_after, step):
    reference = fit(2, None, stage, **options)
    assert fit(2, tmp_path, stage, kill_after=kill_after, **options) == [-signal.SIGKILL] * 2
    resumed = fit(2, tmp_path, stage, **options)
    assert_same_end(resumed, reference)
    for rank in resumed:
        assert rank["restored"].step == step and rank["restored"].bytes_by_tier["memory"] > 0


def test_a_signal_stores_its_step_and_the_fit_goes_on_exactly_and_then_on_three_ranks(fit, tmp_path):
    reference, preempt = fit(2, None, 3), Preempt("on_train_batch_start", 2, rank=1)
    assert fit(2, tmp_path, 3, every_n_train_steps=100, preempt=preempt) == [143] * 2
    resumed = fit(2, tmp_path, 3)
    assert resumed[0]["restored"].step in (3, 4)
    assert_same_end(resumed, reference)
    weights = mc.load(tmp_path / "run", keys=["model"])["model"]
    assert {name: one.tolist() for name, one in weights.items()} == reference[0]["weights"]

    for rank in fit(3, tmp_path, 3, epochs=4, rate=0.0, hyperparameters="live"):
        assert (rank["rates"], rank["weights"]) == ([0.0] * 4, reference[0]["weights"])


def test_a_frozen_base_is_refused_under_zero_3(fit, tmp_path):
    with pytest.raises(mc.InvalidArgument, match="frozen_base=True does not work with ZeRO-3"):
        fit(2, tmp_path, 3, frozen_base=True)
