import json
import os
import resource
import signal
import sys
from collections import defaultdict, namedtuple
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import zarr
from safetensors.torch import load_file, load_model

import mithril_ckpt as mc
from mithril_ckpt.convert import selection
from mithril_ckpt.convert.selection import ExportSelection
from tests.support.commands import (
    attempt,
    files_in,
    flip_bit,
    make_run,
    mithril,
    mithril_json,
    save_once,
    sharded_run,
    state_at,
    tied_model,
)
from tests.support.processes import Launcher
from tests.support.sameness import assert_same, bits

FORMATS = ["safetensors", "zarr", "dcp", "torch"]
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def sharded(tmp_path_factory):
    return sharded_run(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("small") / "run")


def read_back(kind, out, like):
    """With each format's own library."""
    if kind == "safetensors":
        return {name: t for file in out.glob("*.safetensors") for name, t in load_file(file).items()}
    if kind == "torch":
        return torch.load(out, weights_only=True)
    if kind == "dcp":
        stored = dcp.FileSystemReader(out).read_metadata().state_dict_metadata
        state = {name: torch.empty(t.shape, dtype=stored[name].properties.dtype) for name, t in like.items()}
        dcp.load(state, checkpoint_id=out)
        return state
    arrays = zarr.open_group(out, mode="r").arrays()
    return {name: torch.from_numpy(a[...]).view(getattr(torch, a.attrs["dtype"])) for name, a in arrays}


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize("kind", FORMATS)
def test_a_sharded_step_comes_out_whole(tmp_path, sharded, monkeypatch, kind, dtype):
    root, gathered = sharded
    monkeypatch.setattr(selection, "_SLAB_BYTES", 1 << 20)
    parts = {"model": gathered["model"], "extra": {"wide": gathered["wide"], "same": np.arange(50)}}
    for key, arrays in parts.items():
        expected = {name: torch.from_numpy(array) for name, array in arrays.items()}
        expected = {k: t.bfloat16() if dtype and t.is_floating_point() else t for k, t in expected.items()}
        if kind == "safetensors":
            expected.pop("3.weight", None)
        mithril(
            "export", root, tmp_path / key, "--format", kind, "--key", key, *["--dtype", dtype] * bool(dtype)
        )
        assert_same(
            dict(sorted(read_back(kind, tmp_path / key, expected).items())), dict(sorted(expected.items()))
        )


def test_a_whole_state_goes_to_torch_and_dcp_and_says_what_it_leaves_out(tmp_path, sharded):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    root, gathered = sharded
    for kind in ("torch", "dcp"):
        with pytest.warns(mc.CheckpointWarning, match="'private/mine', 'rng' differed between ranks"):
            mithril("export", root, tmp_path / kind, "--format", kind)
    state = torch.load(tmp_path / "torch", weights_only=False)
    assert_same(dict(state), mc.load(root))
    assert state["model"]["3.weight"].data_ptr() == state["model"]["0.weight"].data_ptr()
    model = tied_model(seed=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5)
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=tmp_path / "dcp")
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])
    assert optimizer.param_groups[0]["lr"] == 1e-3
    for name, parameter in model.named_parameters():
        assert bits(parameter) == gathered["model"][name].tobytes()
        assert (
            bits(optimizer.state[parameter]["exp_avg_sq"])
            == gathered["moments"][name]["exp_avg_sq"].tobytes()
        )


def test_odd_values_survive(tmp_path):
    odd = {
        "pair": (torch.ones(2), 3),
        "none": torch.ones(0, 2),
        "one": torch.tensor(1.5),
        "big": b"x" * 70_000,
    }
    point = namedtuple("Point", "x")(torch.ones(1))
    root = save_once(tmp_path / "run", {"app": {"odd": odd}, "p": point, "d": defaultdict(list, a=[1])})
    mithril("export", root, tmp_path / "all.pt", "--format", "torch")
    assert_same(torch.load(tmp_path / "all.pt"), {"app": {"odd": odd}, "p": tuple(point), "d": {"a": [1]}})
    mithril("export", root, tmp_path / "dcp", "--format", "dcp", "--key", "app/odd")
    state = {"pair": None, "none": torch.zeros(0, 2), "one": torch.tensor(0.0), "big": None}
    dcp.load(state, checkpoint_id=tmp_path / "dcp")
    assert_same(state, odd)
    mithril("export", root, tmp_path / "all.safetensors")
    assert set(load_file(tmp_path / "all.safetensors")) == {
        "app.odd.pair.0",
        "app.odd.none",
        "app.odd.one",
        "p.0",
    }


def test_a_sparse_tensor_is_built_from_its_real_parts(tmp_path):
    root = save_once(tmp_path / "run", {"s": torch.eye(3).to_sparse()})
    mithril("export", root, tmp_path / "out.pt", "--format", "torch", "--dtype", "float16")
    assert_same(torch.load(tmp_path / "out.pt")["s"].to_dense(), torch.eye(3))
    assert "Use --format torch" in attempt("export", root, tmp_path / "dcp", "--format", "dcp").err


def test_gpt2_loads_with_from_pretrained_and_comes_back(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=99, n_positions=16, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = GPT2LMHeadModel(config).eval()
    root, tokens = (
        save_once(tmp_path / "run", {"model": model, "other": torch.ones(1)}),
        torch.arange(9)[None],
    )
    for size, is_sharded in ("2GB", False), ("10kB", True):
        out = tmp_path / size
        assert mithril_json("export", root, out, "--max-shard-size", size)["key"] == "model"
        assert (out / "model.safetensors.index.json").exists() == is_sharded
        config.save_pretrained(out)
        loaded, report = GPT2LMHeadModel.from_pretrained(out, output_loading_info=True, local_files_only=True)
        assert not any(report.values()) and loaded.lm_head.weight is loaded.transformer.wte.weight
        assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 4 * model.num_parameters()
    assert all(
        sum(t.nbytes for t in load_file(file).values()) <= 10_000 for file in out.glob("*.safetensors")
    )
    # Ours names the tied head in its metadata; that of transformers leaves it out.
    model.save_pretrained(tmp_path / "theirs", max_shard_size="10kB")
    for source in (out, tmp_path / "theirs"):
        mithril("import", source, f"{source}-run")
        fresh = GPT2LMHeadModel(config).eval()
        assert not mc.load_into({"model": fresh}, f"{source}-run").skipped
        assert torch.equal(fresh(tokens).logits, model(tokens).logits)


def test_one_safetensors_file_loads_with_load_model(tmp_path, sharded):
    root, gathered = sharded
    mithril("export", root, tmp_path / "m.safetensors", "--max-shard-size", 1)
    load_model(model := tied_model(seed=1), tmp_path / "m.safetensors")
    assert all(bits(t) == gathered["model"][name].tobytes() for name, t in model.state_dict().items())
    (tmp_path / "plain").touch()
    assert (tmp_path / "m.safetensors").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_cast_keeps_counters_and_reports_overflow(tmp_path):
    state = {"w": torch.tensor([1e6, 1]), "mask": torch.tensor([-torch.inf]), "step": torch.tensor(2049.0)}
    with pytest.warns(mc.CheckpointWarning, match="^'w' had values too large"):
        mithril(
            "export", save_once(tmp_path / "run", state), tmp_path / "o.safetensors", "--dtype", "float16"
        )
    found = load_file(tmp_path / "o.safetensors")
    assert (found["w"].dtype, found["step"].item()) == (torch.float16, 2049)


def test_what_a_format_cannot_hold_is_refused(tmp_path, monkeypatch):
    one = torch.ones(1)
    state = {
        "clash": {"a.b": one, "a": {"b": -one}},
        "wide": one.to(torch.complex128),
        "n": 3,
        "fine": one + 1,
    }
    root = save_once(tmp_path / "run", state)
    for options, cause in (
        (["--key", "clash"], "both become 'a.b'"),
        (["--key", "clash", "--format", "dcp"], "one name"),
        (["--key", "wide"], "complex128"),
        (["--key", "n"], "has no tensors"),
        (["--key", "n", "--format", "dcp"], "holds a dict"),
        (["--key", "model"], "no key 'model'"),
    ):
        outcome = attempt("export", root, tmp_path / "out", *options)
        assert outcome.status and cause in outcome.err
    monkeypatch.setitem(sys.modules, "safetensors", None)
    assert "mithril-ckpt[safetensors]" in attempt("export", root, tmp_path / "out", "--key", "fine").err
    assert os.listdir(tmp_path) == ["run"]


@pytest.mark.parametrize("kind", FORMATS)
def test_nothing_is_ever_overwritten(tmp_path, small, monkeypatch, kind):
    (tmp_path / "folder").mkdir()
    for name in ("file", "folder/config.json"):
        (tmp_path / name).write_text("mine")
    before = files_in(tmp_path)
    for name in ("file", "folder"):
        assert "never overwrites" in attempt("export", small, tmp_path / name, "--format", kind).err
    assert "Cannot write" in attempt("export", small, tmp_path / "file/below", "--format", kind).err
    fill = ExportSelection._fill

    def rival_comes_first(*args):
        (tmp_path / "late").write_text("mine")
        fill(*args)

    monkeypatch.setattr(ExportSelection, "_fill", rival_comes_first)
    assert "never overwrites" in attempt("export", small, tmp_path / "late", "--format", kind).err
    assert files_in(tmp_path) == {**before, "late": b"mine"}


def test_out_may_be_an_empty_folder_in_any_spelling(tmp_path, small):
    (out := tmp_path / "my [out] é").mkdir()
    mithril("export", small, f"{out.as_uri()}/", "--step", 2)
    assert_same(load_file(out / "model.safetensors"), state_at(2)["model"])


@contextmanager
def files_limited_to(nbytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_failed_or_stopped_export_leaves_nothing(tmp_path, sharded, monkeypatch, kind):
    export = ["export", sharded[0], tmp_path / "out", "--format", kind, "--key", "extra"]
    with files_limited_to(2_000_000):
        outcome = attempt(*export)
    assert outcome.status == 1 and "Cannot write" in outcome.err and not os.listdir(tmp_path)
    monkeypatch.setattr(ExportSelection, "_fill", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert attempt(*export).status == 128 + signal.SIGTERM and not os.listdir(tmp_path)


def test_damage_fails_the_export_rather_than_giving_an_older_step(tmp_path):
    root = make_run(tmp_path / "run")
    flip_bit(root / "snapshots/e1-g0-s3/rank-0/c/0", 5000)
    for kind in FORMATS:
        outcome = attempt("export", root, tmp_path / "out", "--format", kind)
        assert outcome.status == 1 and "checksum" in outcome.err and os.listdir(tmp_path) == ["run"]


def test_a_step_in_memory_lasts_through_its_export_while_training_goes_on(tmp_path, monkeypatch):
    with mc.Checkpointer(tmp_path / "run", remote_every=100) as ckpt:
        ckpt.save(1, state_at(1)).wait()
        fill = ExportSelection._fill

        def after_more_training(*args):
            for step in range(2, 12):
                ckpt.save(step, state_at(step)).wait()
            fill(*args)

        monkeypatch.setattr(ExportSelection, "_fill", after_more_training)
        mithril("export", tmp_path / "run", tmp_path / "out.safetensors")
        assert ckpt.steps()[-1].step == 11
    assert_same(load_file(tmp_path / "out.safetensors"), state_at(1)["model"])


def _peak_growth_bytes(me, *args):
    def status_bytes(name):
        return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) << 10

    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS")
    mithril("export", *args)
    return status_bytes("VmHWM") - before


def test_streaming_formats_need_a_fraction_of_the_state_in_memory(tmp_path, small):
    state_bytes = 128 << 20
    root = save_once(tmp_path / "run", {"model": {f"w{n}": torch.ones(1 << 20) for n in range(32)}})
    with closing(Launcher()) as launcher:
        process, growth = launcher.process(), {}
        for kind in FORMATS:
            options = "--format", kind, "--max-shard-size", "8MiB"
            process.call(_peak_growth_bytes, small, tmp_path / f"imports-{kind}", *options)
            growth[kind] = process.call(_peak_growth_bytes, root, tmp_path / kind, *options)
    assert growth.pop("torch") > state_bytes / 2  # So the probe can tell.
    assert max(growth.values()) < state_bytes / 2, growth
