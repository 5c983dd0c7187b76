import json
import pickle
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file, save_model
from torch.distributed.checkpoint.state_dict import get_state_dict

import mithril_ckpt as mc
from mithril_ckpt.wire import local_agents
from tests.support.commands import (
    attempt,
    files_in,
    make_run,
    mithril,
    mithril_json,
    save_once,
    tied_model,
    train_step,
)
from tests.support.processes import Launcher
from tests.support.sameness import assert_same, bits

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def training(seed, steps):
    model = tied_model(seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 + seed)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4, 5], 0.5)
    state = {"model": model, "optim": optimizer, "sched": scheduler}
    advance(state, steps)
    return state


def advance(state, steps):
    for _ in range(steps):
        train_step(state["model"], state["optim"])
        state["sched"].step()


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("way", ["torch", "legacy torch", "dcp by position", "dcp by name"])
def test_training_resumes_exactly_from_an_import(tmp_path, way, steps):
    old, source = training(0, steps), tmp_path / "source"
    saved = {key: value.state_dict() for key, value in old.items()} | {"seen": [1, 2]}
    if way == "dcp by name":
        saved["model"], saved["optim"] = get_state_dict(old["model"], old["optim"])
    if way.startswith("dcp"):
        dcp.save(saved, checkpoint_id=source)
    else:
        torch.save(saved, source, _use_new_zipfile_serialization=way == "torch")
    report = mithril_json("import", source, tmp_path / "run", "--step", steps, "--trust-pickle")
    assert set(report["keys"]) == set(saved) and local_agents.agents() == []
    new = training(1, 0) | {"seen": None}
    with mc.Checkpointer(tmp_path / "run") as ckpt:
        assert (ckpt.restore(new).step, new["seen"]) == (steps, [1, 2])
        ckpt.save(steps + 1, new)
    advance(old, 2)
    advance(new, 2)
    assert_same(new["model"].state_dict(), old["model"].state_dict())


def _sharded_training(seed):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    model = fully_shard(tied_model(seed), mesh=init_device_mesh("cpu", (2,)))
    return model, torch.optim.AdamW(model.parameters())


def _two_steps_with_dcp_between(me, folder):
    model, optimizer = _sharded_training(0)
    train_step(model, optimizer)
    dcp.save(
        dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder
    )
    train_step(model, optimizer)
    return [bits(parameter.to_local()) for parameter in model.parameters()]


def _second_step_from(me, root):
    model, optimizer = _sharded_training(1)
    mc.load_into({"model": model, "optim": optimizer}, root)
    train_step(model, optimizer)
    return [bits(parameter.to_local()) for parameter in model.parameters()]


def test_a_sharded_dcp_checkpoint_resumes_under_fsdp(tmp_path):
    with closing(Launcher()) as launcher:
        job = launcher.job("aa")
        expected = job.call(_two_steps_with_dcp_between, tmp_path / "dcp")
        mithril("import", tmp_path / "dcp", tmp_path / "run", "--trust-pickle")
        assert job.call(_second_step_from, tmp_path / "run") == expected


def test_tied_weights_come_back_from_safetensors(tmp_path):
    model = tied_model()
    save_model(model, tmp_path / "named.safetensors")
    mithril("import", tmp_path / "named.safetensors", tmp_path / "named")
    loaded = mc.load(tmp_path / "named")["model"]
    assert loaded["0.weight"] is loaded["3.weight"]
    # With no word on the tie in the file, the live model's own tie fills the gap; nothing else does.
    save_file({k: v for k, v in model.state_dict().items() if k != "0.weight"}, tmp_path / "bare.bin")
    mithril("import", tmp_path / "bare.bin", tmp_path / "bare", "--key", "net")
    mc.load_into({"net": (fresh := tied_model(1))}, tmp_path / "bare")
    assert_same(fresh.state_dict(), model.state_dict())
    fresh[3].weight = torch.nn.Parameter(torch.ones(37, 10))
    with pytest.raises(mc.StateMismatch, match=r"0\.weight"):
        mc.load_into({"net": fresh}, tmp_path / "bare")


def test_the_names_that_wrappers_add_are_removed(tmp_path):
    model = tied_model()
    wrapped = torch.nn.ModuleDict({"_orig_mod": torch.nn.ModuleDict({"module": model})})
    torch.save(wrapped.state_dict(), tmp_path / "ddp.pt")
    with pytest.warns(mc.CheckpointWarning, match="--strip-prefix"):
        mithril("import", tmp_path / "ddp.pt", tmp_path / "kept")
    mithril("import", tmp_path / "ddp.pt", tmp_path / "run", "--strip-prefix", "module.")
    mc.load_into({"model": (fresh := tied_model(1))}, tmp_path / "run")
    assert_same(fresh.state_dict(), model.state_dict())


class Marker:
    """Unpickling it makes a file, which shows that code ran."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_no_pickle_runs_without_trust(tmp_path):
    marker = tmp_path / "ran"
    (tmp_path / "dcp").mkdir()
    (tmp_path / "dcp/.metadata").write_bytes(pickle.dumps(Marker(marker)))
    torch.save({"w": Marker(marker)}, tmp_path / "code.pt")
    assert "--trust-pickle" in attempt("import", tmp_path / "dcp", tmp_path / "run").err
    assert "could run code" in attempt("import", tmp_path / "code.pt", tmp_path / "run", "--trust-pickle").err
    assert not marker.exists()
    assert attempt("import", tmp_path / "dcp", tmp_path / "run", "--trust-pickle").status == 1
    assert marker.exists() and not (tmp_path / "run").exists()


def test_a_bad_source_is_a_clear_error_and_makes_no_run(tmp_path, monkeypatch):
    weights = {"w": torch.ones(1000)}
    monkeypatch.chdir(tmp_path)
    for name in ("empty", "unindexed", "several", "lost", "lying", "outside"):
        (tmp_path / name).mkdir()
    for name in ("cut", "unindexed/m-00001-of-00002", "several/a", "several/b", "lying/a"):
        save_file(weights, f"{name}.safetensors")
    for name, shard in ("lost", "a"), ("lying", "a"), ("outside", "../several/a"):
        index = {"weight_map": {"v": f"{shard}.safetensors"}}
        (tmp_path / name / "model.safetensors.index.json").write_text(json.dumps(index))
    torch.save(weights, "cut.pt")
    torch.save({}, "nothing.pt")
    torch.save({"layer": torch.nn.ReLU()}, "layer.pt")
    torch.save({"w": torch.ones(2, device="meta")}, "meta.pt")
    dcp.save(weights, checkpoint_id="holed")
    for file in (tmp_path / "cut.pt", tmp_path / "cut.safetensors", *tmp_path.glob("holed/*.distcp")):
        file.write_bytes(file.read_bytes()[:-1000])
    (tmp_path / "text.pt").write_text("version https://git-lfs")
    for source, cause in {
        "absent": "No such file",
        "empty": "holds no safetensors",
        "unindexed": "no index",
        "several": "several checkpoints",
        "lost": "a.safetensors: No such file",
        "lying": "says that 'v' is in",
        "outside": "not a file beside it",
        "cut.pt": "damaged",
        "cut.safetensors": "damaged",
        "holed": "damaged",
        "text.pt": "neither",
        "nothing.pt": "is empty",
        "layer.pt": "activation.ReLU",
        "meta.pt": "meta device",
    }.items():
        outcome = attempt("import", source, "run", "--trust-pickle")
        assert outcome.status and cause in outcome.err and not (tmp_path / "run").exists(), (source, outcome)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    assert "mithril-ckpt[safetensors]" in attempt("import", "several/a.safetensors", "run").err


def test_an_existing_run_is_left_alone_even_before_its_first_upload(tmp_path):
    torch.save({"w": torch.ones(1)}, tmp_path / "w.pt")
    before = files_in(root := make_run(tmp_path / "run"))
    assert "Import into a new root" in attempt("import", tmp_path / "w.pt", root).err
    assert files_in(root) == before
    with mc.Checkpointer(tmp_path / "live", remote_every=100) as ckpt:
        ckpt.save(1, {"n": 1}).wait()
        assert "Import into a new root" in attempt("import", tmp_path / "w.pt", tmp_path / "live").err
        ckpt.save(100, {"n": 2}).wait("remote")
    assert attempt("import", tmp_path / "w.pt", tmp_path / "w.pt").status
    assert torch.load(tmp_path / "w.pt")["w"] == 1


def test_generators_go_through_a_torch_file_that_needs_no_trust(tmp_path):
    mithril("export", save_once(tmp_path / "first", {"rng": mc.RNG()}), tmp_path / "last.pt")
    expected = torch.rand(1), np.random.rand()
    mithril("import", tmp_path / "last.pt", tmp_path / "second")
    mc.load_into({"rng": mc.RNG()}, tmp_path / "second")
    assert (torch.rand(1), np.random.rand()) == expected
