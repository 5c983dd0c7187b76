"""Bridge's own `pretrain` on two ranks, with Mithril's manager, against Bridge running alone."""

import shutil
import signal
from pathlib import Path

import pytest

import mithril_ckpt as mc
from mithril_ckpt.tiers.root import Root

KILLED = [-signal.SIGKILL] * 2
TP2, PP2 = {"tensor_model_parallel_size": 2}, {"pipeline_model_parallel_size": 2}


@pytest.fixture
def run(tmp_path):
    return {"save": str(tmp_path / "run"), "load": str(tmp_path / "run"), "save_interval": 1}


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """Where `alone` leaves Bridge's own checkpoints of steps 3 and 6."""
    return str(tmp_path_factory.mktemp("theirs"))


@pytest.fixture(scope="module")
def alone(train, theirs):
    return train(6, save=theirs, save_interval=3)


def stored(run):
    return sorted(snapshot.step for snapshot in Root.at(run["save"]).committed())


def assert_goes_on(ranks, reference, start, tier="memory"):
    for rank, expected in zip(ranks, reference, strict=True):
        assert rank["start"] == start
        assert rank["tiers"] == (tier and {tier})
        assert rank["steps"] == {step: seen for step, seen in expected["steps"].items() if step > start}
        assert rank["steps"]


def test_a_killed_run_goes_on_from_memory(train, alone, run):
    run |= {"save_interval": 5, "non_persistent_save_interval": 1}
    assert train(6, {}, {4: "kill"}, **run) == KILLED
    assert not list(Path(run["save"]).glob("latest*"))

    ranks = train(6, {}, **run)

    assert_goes_on(ranks, alone, 3)
    assert [rank["warnings"] for rank in ranks] == [[], []]
    assert ranks[0]["saves"] == [4, 5, 6]  # Bridge asks for the last one twice.
    assert stored(run)[-2:] == [5, 6] and 4 not in stored(run)
    assert "hidden_size: 40" in mc.load(run["save"], keys=["common"])["common"]["bridge"]["run_config"]


@pytest.mark.parametrize(
    "model",
    [TP2, PP2 | {"num_layers": 4, "virtual_pipeline_model_parallel_size": 2}],
    ids=["tensor parallel", "virtual pipeline"],
)
def test_a_split_model_goes_on_from_memory(train, run, model):
    assert train(4, {"overlap": True}, {3: "kill"}, model=model, **run) == KILLED
    assert_goes_on(train(4, {"overlap": True}, model=model, **run), train(4, model=model), 2)


def test_a_run_of_bridges_own_goes_on_in_its_folder_and_then_from_mithril(
    train, alone, theirs, run, tmp_path
):
    shutil.copytree(f"{theirs}/iter_0000003", f"{run['save']}/iter_0000003")
    shutil.copy(f"{theirs}/iter_0000003/train_state.pt", f"{run['save']}/latest_train_state.pt")
    run |= {"non_persistent_ckpt_type": "local", "non_persistent_local_ckpt_dir": str(tmp_path / "disk")}

    stopped = train(
        6, {"remote_every": 100}, {4: "sigterm"}, changes={"train.exit_signal_handler": True}, **run
    )

    assert [rank["steps"] for rank in stopped] == [{4: rank["steps"][4]} for rank in alone]
    assert stored(run) == [4]
    assert_goes_on(train(6, {}, **run), alone, 4, "local")


def test_a_failed_run_starts_again_in_its_process(train, alone, run):
    ranks = train(6, {}, {3: "raise"}, most_recent_k=2, **run)

    assert [(rank["start"], rank["tiers"]) for rank in ranks] == [(2, {"memory"})] * 2
    assert [rank["steps"] for rank in ranks] == [rank["steps"] for rank in alone]
    assert stored(run) == [5, 6]


def test_lora_on_a_base_of_mithrils(train, alone, theirs, run, tmp_path):
    base = str(tmp_path / "base")
    train(6, {}, save=base)
    lora = {"lora": True, "pretrained_checkpoint": base}
    assert train(4, {}, {3: "kill"}, **lora, **run) == KILLED

    ranks = train(4, {}, **lora, **run)

    assert_goes_on(ranks, train(4, lora=True, pretrained_checkpoint=theirs), 2)
    keys = mc.load(run["save"], keys=["model"])["model"]
    assert keys and all(".adapter." in key for key in keys)


def test_other_runs_start_from_a_run_and_leave_it_as_it_is(train, alone, run, tmp_path):
    train(6, {}, save_retain_interval=2, **run)
    assert stored(run) == [2, 4, 6]
    files = sorted(Path(run["save"]).rglob("*"))
    new = {"save": str(tmp_path / "new"), "load": str(tmp_path / "new")}

    for rank, base in zip(train(1, {}, pretrained_checkpoint=run["save"], **new), alone, strict=True):
        assert (rank["start"], rank["first_weights"]) == (0, base["last_weights"])
    assert_goes_on(train(6, {}, load=run["save"], ckpt_step=4), alone, 4, "remote")
    assert sorted(Path(run["save"]).rglob("*")) == files

    assert_goes_on(train(6, {}, ckpt_step=2, **run), alone, 2, "remote")
    for changes, cause in [({"load": None}, "load=None"), ({"finetune": True}, "finetune=True")]:
        with pytest.raises(mc.InvalidArgument, match=f"already holds a run, and with {cause}"):
            train(6, {}, **run | changes)


def test_a_run_goes_on_in_another_layout(train, run):
    run |= {"dist_ckpt_optim_fully_reshardable": True, "save_interval": 100}
    train(4, {}, model=TP2, changes={"train.exit_interval": 2}, **run)

    ranks = train(4, {}, model=PP2, changes={"train.iterations_to_skip": [3, 4]}, **run)

    assert [(rank["start"], rank["steps"]) for rank in ranks] == [(2, {})] * 2
    assert ["the generators start anew" in warning for warning in ranks[0]["warnings"]] == [True]
    for part in ("model", "optimizer"):
        before, after = (mc.load(run["save"], step, keys=[part])[part] for step in (2, 4))
        assert before and before.keys() == after.keys()
        for key, tensor in after.items():
            assert before[key][: len(tensor)].equal(tensor), key  # TP pads the vocabulary more.


def test_an_energon_loader_goes_on_from_memory(call, train, run, tmp_path):
    call("write_energon_data", 1, data := str(tmp_path / "data"))
    assert train(5, {}, {3: "kill"}, energon=data, **run) == KILLED

    ranks = train(5, {}, energon=data, **run)

    assert_goes_on(ranks, train(5, energon=data), 2)
    assert [rank["warnings"] for rank in ranks] == [[], []]
    with pytest.raises(mc.StateMismatch, match="data-parallel size of 2, and this job has 1"):
        train(5, {}, energon=data, model=PP2, **run)


def test_a_suspect_step_is_run_again_after_a_restart(train, run):
    run |= {"changes": {"rerun_state_machine.rerun_mode": "validate_results"}, "faults": {3: "suspect"}}

    first, second = train(4, {}, **run), train(4, {}, **run)

    assert [rank["exit"] for rank in first] == [16, 16]  # Megatron's code for "resume to disambiguate".
    assert "the request to run it again is saved as step 3" in first[0]["warnings"][0]
    assert [rank["start"] for rank in second] == [2, 2]
    assert all("FROM_CHECKPOINT" in rank["rerun"] for rank in second)


def test_what_is_not_supported_is_refused_by_name(call, run):
    cases = {name: ({name: 1}, {}) for name in ("keep_best", "root", "remote_evry")} | {
        "cast": ({"cast": "no"}, {})
    }
    for path, value in {
        "checkpoint.ckpt_format": "fsdp_dtensor",
        "checkpoint.also_save_hf_checkpoint": True,
        "checkpoint.non_persistent_ckpt_type": "global",
        "checkpoint.most_recent_k": 0,
        "checkpoint.dist_ckpt_strictness": "raise_all",
        "dist.use_torch_fsdp2": True,
        "model.restore_modelopt_state": True,
        "model.gtp_weight_remat_size": 2,
    }.items():
        cases[path] = {}, {path: value}

    (messages,) = call("refusals", 1, run["save"], cases)

    assert [name for name in cases if name not in messages.get(name, "")] == []


def test_the_example_is_killed_and_resumes(call, run):
    script = str(Path(__file__).parents[3] / "examples/megatron_bridge_pretrain.py")

    assert call("run_script", 2, script, run["save"], "--crash-at", "6") == KILLED
    ranks = call("run_script", 2, script, run["save"])

    assert "at iteration 5\n" in ranks[0]["printed"]
    assert stored(run)[-1] == 8
