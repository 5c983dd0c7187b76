import os
import runpy
import signal
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

import mithril_ckpt as mc
from tests.support.commands import mithril
from tests.test_docs import examples

PROJECT = Path(__file__).parents[2]
KILLED = -signal.SIGKILL
IS_LONG = bool(os.environ.get("MITHRIL_LONG"))


@pytest.fixture
def launch(zygote):
    """`launch(name, world, ...)` calls that function of accelerate_runs.py on each rank."""
    return lambda name, *args, **kwargs: zygote.launcher("tests.integrations.accelerate_runs", name)(
        *args, **kwargs
    )


@pytest.mark.parametrize(("features", "step"), [("accumulate scaler", 9), ("fsdp accumulate", 4)])
def test_a_killed_job_ends_as_accelerate_alone_does_and_goes_on_with_three_ranks(
    launch, tmp_path, features, step
):
    root = tmp_path / "run"
    assert launch("train", 2, root, features, kill_after=step, keep=None) == [KILLED] * 2
    for rank in (ranks := launch("resume", 2, root, features, step)):
        assert rank["warnings"] == [] and set(rank["restored"].bytes_by_tier) == {"memory"}
    mithril("export", root, tmp_path / "out")
    exported = load_file(tmp_path / "out/model.safetensors")
    assert {name: one.tolist() for name, one in exported.items()} == ranks[0]["end"][0]

    resized = launch("train", 3, root, features, keep=None, resume_from=1 if "fsdp" in features else 3)
    saved = mc.load(root, resized[0]["restored"].step, keys=["model"], epoch=1)["model"]
    for rank in resized:
        assert rank["first_weights"] == {name: one.tolist() for name, one in saved.items()}
        assert any("goes on after 2 batches in place of 3" in warning for warning in rank["warnings"])
    # Two ranks had trained on 12 rows of the first epoch, and three take just the others.
    rest = {row for rank in resized for epoch, rows in rank["rows"] if epoch == 0 for row in rows}
    first = {row for rank in ranks for _, rows in rank["all_rows"][:3] for row in rows}
    assert len(first) == 12 and first | rest == set(range(21)) and len(rest - first) == 9


def test_under_ddp_the_weights_are_stored_once(launch, tmp_path):
    saved = launch("save_a_large_model", 2, tmp_path)
    assert sum(rank["bytes"] for rank in saved) < 1.2 * saved[0]["model_bytes"]


# The steps are in the middle and at the edges of both epochs. A long run tries every step.
ON_ONE_RANK = {
    "accumulate": (1, 4, 11, 12, 17, 24),
    "stateful": (5, 17),
    "stream state stateful": (2, 11, 12, 17),
    "replacement": (6,),
    "workers": (19,),
    "workers global persistent": (6, 12, 19),
    "workers stream": (19,),
}
ON_TWO_RANKS = {
    "stateful seedable": (7, 11),
    "dispatch": (5, 11),
    "dispatch split stateful": (17,),
    "stream": (11,),
    "stream sharded": (11,),
    "stream state stateful": (5, 13),
    "zip phases accumulate": (3, 7),
    "workers stateful": (4,),
    "workers global": (11,),
}


@pytest.mark.parametrize(("world", "cases"), [(1, ON_ONE_RANK), (2, ON_TWO_RANKS)], ids=["one", "two"])
def test_each_kind_of_loader_resumes_exactly(launch, world, cases):
    for rank in launch("resume_each", world, cases):
        assert rank["warnings"] == []


@pytest.mark.long
@pytest.mark.skipif(not IS_LONG, reason="set MITHRIL_LONG=1")
@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("features", {**ON_ONE_RANK, **ON_TWO_RANKS})
def test_a_resume_from_any_step_is_exact(launch, world, features):
    for rank in launch("resume_each", world, {features: None}):
        assert rank["warnings"] == []


@pytest.mark.parametrize(
    "check",
    [
        "earlier_batches_are_not_loaded_again",
        "a_script_without_a_seed_keeps_its_order",
        "a_loop_without_epochs_resumes",
        "what_may_not_be_exact_is_named",
        "what_cannot_be_saved_is_refused",
        "options_reach_the_restore_and_closing_undoes_all",
    ],
)
def test_in_one_process(zygote, tmp_path, check):
    zygote.launcher("tests.integrations.accelerate_checks", "run")(1, check, tmp_path)


def _run_script(folder, *arguments):
    os.chdir(folder)
    sys.argv = list(map(str, arguments))
    ckpt = runpy.run_path(sys.argv[0], run_name="__main__")["ckpt"]
    return {"steps": (ckpt.restored and ckpt.restored.step, ckpt.step)}


@pytest.fixture
def script(zygote):
    zygote.load("mithril_ckpt.integrations.accelerate")
    return zygote.launcher(__name__, "_run_script")


def test_the_example_resumes_after_a_kill(script, tmp_path):
    command = PROJECT / "examples/accelerate_loop.py", "run"
    assert script(1, tmp_path, *command, "--crash-at", 12) == [KILLED]
    assert script(1, tmp_path, *command) == [{"steps": (12, 20), "warnings": []}]


def test_the_guide_runs(script, tmp_path):
    (tmp_path / "guide.py").write_text("\n".join(examples("accelerate")))
    assert script(1, tmp_path, "guide.py") == [{"steps": (None, 40), "warnings": []}]
    assert mc.load(tmp_path / "runs/by-epoch")["best_loss"] < 1e9
