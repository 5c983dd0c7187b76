"""The tests of torchtitan 0.3 on the current release, and what only that release has."""

import pytest

import mithril_ckpt as mc
from tests.stacks.torchtitan import job
from tests.stacks.torchtitan.test_manager import *  # noqa: F403
from tests.stacks.torchtitan.test_manager import lasts, whole


def test_a_rate_that_a_cuda_graph_would_read_stays_a_tensor(train, tmp_path):
    settings = {"edit": job.keep_rates_in_tensors, "steps": 4}
    first = train(tmp_path, "one", mithril={"interval": 2}, **settings)
    again = train(tmp_path, "one", mithril={"load_step": 2}, **settings)
    assert again[0]["rates"] == {step: first[0]["rates"][step] for step in (3, 4)}
    assert again[0]["rates"][3][0][0] == "tensor"
    assert lasts(again) == lasts(first)


def test_an_average_starts_from_an_initial_load_and_reshards(train, finished, tmp_path):
    settings = {
        "mithril": {"initial_load_path": str(finished[0] / "checkpoint")},
        "edit": job.average_the_weights,
    }
    saved = train(tmp_path, "pp", steps=2, **settings)
    assert set(whole(saved, "first", "ema").values()) == set(
        whole(finished[1], "last", "parameters").values()
    )
    resumed = train(tmp_path, "one", steps=3, **settings)
    assert whole(resumed, "first", "ema") == whole(saved, "last", "ema") != whole(saved, "first", "ema")


def test_purge_exempt_is_refused(train, tmp_path):
    with pytest.raises(mc.InvalidArgument, match="purge_exempt is not supported"):
        train(tmp_path, "one", mithril={}, edit=job.exempt_even_steps)
