import signal

import pytest

import mithril_ckpt as mc
from tests.integrations.accelerate_runs import assert_goes_on


@pytest.mark.parametrize("stage", [2, 3])
def test_a_killed_job_ends_as_accelerate_alone_does_and_goes_on_with_three_ranks(zygote, tmp_path, stage):
    train = zygote.launcher("tests.stacks.deepspeed.accelerate_runs", "train")
    assert train(2, tmp_path, stage, kill_after=6) == [-signal.SIGKILL] * 2
    for resumed, alone in zip(train(2, tmp_path, stage, keep=None), train(2, None, stage), strict=True):
        assert_goes_on(resumed, alone, 6)
        assert resumed["warnings"] == [] and set(resumed["restored"].bytes_by_tier) == {"memory"}
    if stage == 3:
        weights = {name: one.tolist() for name, one in mc.load(tmp_path, 6, keys=["model"])["model"].items()}
        assert [rank["first_weights"] for rank in train(3, tmp_path, stage, resume_from=6)] == [weights] * 3


def test_a_frozen_base_is_refused_under_zero_3(zygote, tmp_path):
    train = zygote.launcher("tests.stacks.deepspeed.accelerate_runs", "train")
    with pytest.raises(mc.InvalidArgument, match="frozen_base=True does not work with ZeRO-3"):
        train(2, tmp_path, 3, frozen_base=True)
