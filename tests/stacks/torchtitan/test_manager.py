"""torchtitan's real Trainer, on its debug Llama, against the same Trainer with no checkpoints."""

import shutil
import signal
from functools import cache, partial

import pytest
import torch
from safetensors.torch import load_file

import mithril_ckpt as mc
from mithril_ckpt.tiers.root import Root
from tests.stacks.torchtitan import job, stand_ins
from tests.stacks.torchtitan.job import IS_0_3, STEPS

KILLED = [-signal.SIGKILL] * 2
IN_MEMORY = {"interval": 3, "options": {"remote_every": 1000}}


@pytest.fixture(scope="module")
def train(zygote, tmp_path_factory):
    """`train(out, layout, ...)` gives what each rank saw, or its exit code."""
    stand_ins.write_assets(assets := tmp_path_factory.mktemp("assets"))
    launch = zygote.launcher(job.__name__, "run")

    def run(out, layout, **settings):
        return launch(1 if layout == "one" else 2, assets, out, layout, **settings)

    return run


@pytest.fixture(scope="module")
def alone(train, tmp_path_factory):
    """torchtitan's uninterrupted run in a layout."""
    return cache(lambda layout, **settings: train(tmp_path_factory.mktemp("alone"), layout, **settings))


@pytest.fixture(scope="module")
def finished(train, tmp_path_factory):
    """A run in two stages that has ended, with its DCP export, and what its ranks saw."""
    out = tmp_path_factory.mktemp("finished")
    settings = {"interval": 1, "keep_latest_k": 3, "async_mode": "disabled", "last_save_model_only": False}
    return out, train(out, "pp", mithril=settings)


def whole(ranks, when, key):
    return {name: one for rank in ranks for name, one in rank[when][key].items()}


def stored_steps(out):
    return [snapshot.step for snapshot in Root.at(out / "checkpoint/mithril", None).committed()]


def lasts(ranks):
    return [rank["last"] for rank in ranks]


def assert_from_memory(ranks, step):
    for rank in ranks:
        tiers = rank["restored"].bytes_by_tier
        assert (rank["restored"].step, rank["steps"][0]) == (step, step + 1)
        assert tiers["memory"] == sum(tiers.values()) > 0


@pytest.mark.parametrize("layout", ["fsdp", "tp", "pp"])
def test_killed_ranks_resume_from_memory_bit_for_bit(train, alone, tmp_path, layout):
    overlapped = IN_MEMORY | {"async_mode": "async_with_pinned_mem"}
    run = partial(train, tmp_path, layout, mithril=overlapped if layout == "tp" else job.AS_IN_THE_EXAMPLE)
    assert run(at={4: job.die_once_saved}) == KILLED
    resumed = run()
    assert_from_memory(resumed, 3)
    assert lasts(resumed) == lasts(alone(layout))
    assert [rank["warnings"] for rank in resumed] == [[], []]


def test_an_error_leaves_the_memory_tier(train, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, "one", mithril=IN_MEMORY, at={4: job.fail})
    assert_from_memory(train(tmp_path, "one", mithril=IN_MEMORY, steps=4), 3)


def test_sigterm_to_one_rank_stores_a_step_between_intervals(train, alone, tmp_path):
    edit = job.use_workers if IS_0_3 else job.average_the_weights
    run = partial(train, tmp_path, "fsdp", mithril={"interval": 100}, edit=edit)
    stopped = run(at={2: job.terminate_rank_1})
    (step,) = stored_steps(tmp_path)
    assert step in (2, 3)
    assert [(rank["exit"], rank["steps"][-1]) for rank in stopped] == [(143, step)] * 2
    resumed = run()
    assert resumed[0]["steps"][0] == step + 1
    assert lasts(resumed) == lasts(alone("fsdp", edit=edit))


def test_saving_changes_nothing_and_keeps_the_latest_k(finished, alone):
    out, ranks = finished
    assert lasts(ranks) == lasts(alone("pp"))
    assert stored_steps(out) == [4, 5, 6]
    weights = mc.load(out / "checkpoint/mithril", keys=["model"])["model"]
    assert job.digest(weights["lm_head.weight"]) == whole(ranks, "last", "model")["lm_head.weight"]


def test_stages_resume_in_other_layouts(train, finished, tmp_path):
    out, saved = finished
    shutil.copytree(out, tmp_path, dirs_exist_ok=True)
    with pytest.raises(mc.StateMismatch, match=r"degree of 1, and this job has 2.*exclude_from_loading"):
        train(tmp_path, "fsdp", mithril={})
    steps = [("tp", []), ("fsdp", ["dataloader"]), ("one", ["dataloader"]), ("pp", [])]
    for step, (layout, excluded) in enumerate(steps, STEPS + 1):
        ranks = train(tmp_path, layout, mithril={"exclude_from_loading": excluded}, steps=step)
        assert ranks[0]["steps"] == [step]
        for key in ("model", "schedule"):
            assert whole(ranks, "first", key) == whole(saved, "last", key)
        moments = [job.moments_in(whole(*one, "optimizer")) for one in ((ranks, "first"), (saved, "last"))]
        assert moments[0] == moments[1] != {}
        assert any("random generators stay as they were seeded" in one for one in ranks[0]["warnings"])
        assert any("exclude_from_loading leaves" in one for one in ranks[0]["warnings"]) == bool(excluded)
        saved = ranks


def test_load_step_and_load_only(train, finished, tmp_path):
    out, saved = finished
    files = sorted(out.glob("checkpoint/**/*"))
    ranks = train(out, "pp", mithril={"load_only": True, "load_step": 4, "interval": 1})
    assert ranks[0]["steps"] == [5, 6]
    assert lasts(ranks) == lasts(saved)
    assert sorted(out.glob("checkpoint/**/*")) == files

    shutil.copytree(out, tmp_path, dirs_exist_ok=True)
    with pytest.raises(mc.StepNotFound, match="2"):
        train(tmp_path, "one", mithril={"load_step": 2})
    assert train(tmp_path, "one", mithril={"load_step": 5})[0]["steps"] == [6]


@pytest.mark.parametrize("model_only", [True, False])
@pytest.mark.parametrize("source", ["checkpoint", "checkpoint/step-6"], ids=["mithril", "dcp"])
def test_an_initial_load_counts_only_while_the_run_is_new(train, finished, tmp_path, source, model_only):
    out, saved = finished
    settings = {"initial_load_path": str(out / source), "initial_load_model_only": model_only}
    step = 1 if model_only else STEPS + 1
    ranks = train(tmp_path, "one", mithril=settings, steps=step)
    assert ranks[0]["steps"] == [step]
    assert whole(ranks, "first", "model") == whole(saved, "last", "model")
    if model_only:
        assert not ranks[0]["first"]["optimizer"]
        assert train(tmp_path, "one", mithril=settings, steps=2)[0]["steps"] == [2]
    else:
        moments = [job.moments_in(whole(*one, "optimizer")) for one in ((ranks, "first"), (saved, "last"))]
        assert moments[0] == moments[1] != {}


def test_an_initial_load_takes_a_chosen_step(train, finished, tmp_path):
    settings = {"initial_load_path": str(finished[0] / "checkpoint/mithril"), "initial_load_step": 4}
    assert train(tmp_path, "one", mithril=settings, steps=1)[0]["restored"].step == 4


def test_it_takes_over_from_torchtitans_own_checkpoints(train, tmp_path):
    (first,) = train(tmp_path, "one", stock={"last_save_model_only": False}, steps=2)
    (second,) = train(tmp_path, "one", mithril={"last_save_model_only": False}, steps=3)
    assert (second["steps"], second["first"]["model"]) == ([3], first["last"]["model"])
    assert train(tmp_path, "one", stock={"last_save_model_only": False}, steps=4)[0]["steps"] == [4]
    (late,) = train(tmp_path, "one", mithril={}, steps=3)
    assert any("not from the later" in one and "step-4" in one for one in late["warnings"])


def test_a_seed_checkpoint_starts_a_sharded_job(train, alone, tmp_path):
    train(tmp_path, "one", mithril={}, edit=job.only_seed)
    ranks = train(tmp_path, "pp", mithril={"enable_first_step_checkpoint": True}, steps=2)
    assert whole(ranks, "first", "model") == alone("one")[0]["first"]["model"]
    assert whole(ranks, "first", "model") != whole(alone("pp"), "first", "model")
    assert stored_steps(tmp_path) == [1, 2]


def test_an_interrupted_hugging_face_export_is_made_at_the_restart_and_loads(train, tmp_path):
    settings = {"last_save_in_hf": True, "export_dtype": "bfloat16"}
    run = partial(train, tmp_path, "fsdp", mithril=settings, steps=2)
    assert run(at={2: job.die_in_export}) == KILLED
    assert run()[0]["steps"] == []

    export, trained = tmp_path / "checkpoint/step-2", mc.load(tmp_path / "checkpoint/mithril", keys=["model"])
    (file,) = export.glob("*.safetensors")
    head = trained["model"]["lm_head.weight"].bfloat16()
    assert torch.equal(load_file(file)["lm_head.weight"], head)
    settings = {"initial_load_path": str(export), "initial_load_in_hf": True}
    (tuned,) = train(tmp_path / "tuned", "one", mithril=settings, steps=1)
    rounded = {name: job.digest(one.bfloat16().float()) for name, one in trained["model"].items()}
    assert tuned["first"]["parameters"] == rounded


def test_whose_learning_rate_a_resume_has(train, alone, finished, tmp_path):
    def resumed(choice):
        shutil.copytree(finished[0], tmp_path / choice)
        settings = {"load_step": 4, "hyperparameters": choice}
        return train(tmp_path / choice, "pp", mithril=settings, edit=job.halve_the_rate)

    saved, live = resumed("saved"), resumed("live")
    assert lasts(saved) == lasts(alone("pp"))
    assert any('pass hyperparameters="live"' in one for one in saved[0]["warnings"])
    for step in (5, 6):
        assert live[0]["rates"][step] == pytest.approx([rate / 2 for rate in saved[0]["rates"][step]])


def test_a_new_layer_needs_strict_false(train, finished, tmp_path):
    out, saved = finished
    shutil.copytree(out, tmp_path, dirs_exist_ok=True)
    with pytest.raises(mc.StateMismatch, match=r"layers\.2\."):
        train(tmp_path, "one", mithril={}, layers=3)
    (grown,) = train(tmp_path, "one", mithril={"strict": False}, layers=3, steps=STEPS + 1)
    assert grown["steps"] == [STEPS + 1]
    assert grown["first"]["model"].items() > whole(saved, "last", "model").items()
    assert all("layers.2." in label for label in grown["restored"].skipped)


def test_a_container_with_state_of_its_own_is_refused(train, tmp_path):
    with pytest.raises(mc.InvalidArgument, match="OptimizersContainer has a state_dict of its own"):
        train(tmp_path, "one", mithril={}, edit=job.add_to_the_optimizers_state)


REFUSED = [
    ({"options": {"keep": 2}}, "'keep': set keep_latest_k"),
    ({"options": {"local": "/nvme"}}, "'local': mc.Checkpointer has no such keyword"),
    ({"exclude_from_loading": ["loader"]}, r"exclude_from_loading names \['loader'\]"),
    ({"exclude_from_loading": ["train_state"]}, "cannot have 'train_state'"),
    ({"load_only": True, "healthy": True}, "load_only supports neither healthy"),
    ({"initial_load_step": 3}, "initial_load_step needs a Mithril run"),
]


@pytest.mark.parametrize(("settings", "message"), REFUSED)
def test_what_is_refused_before_the_first_step(train, tmp_path, settings, message):
    with pytest.raises(mc.InvalidArgument, match=message):
        train(tmp_path, "one", mithril=settings, at={1: job.fail})
