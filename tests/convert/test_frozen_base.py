"""No reader gives values for a base that was not stored, and each gives those of one that was."""

import json

import pytest
import torch
from safetensors.torch import load_file

import mithril_ckpt as mc
from mithril_ckpt.convert.dcp_files import read_dcp
from mithril_ckpt.errors import Damaged
from mithril_ckpt.format.manifest import decode_manifest
from tests.state.frozen_models import Tuned, contents
from tests.support.commands import files_in, mithril, mithril_json

ALWAYS = {"empty", *(key for key in Tuned().state_dict() if key.startswith(("adapter", "norm")))}
LEFT_OUT = r"embed.weight.* are left out, since FrozenBase\(store=False\)"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    with mc.Checkpointer(root) as ckpt:
        ckpt.save(1, {"model": mc.FrozenBase(Tuned(), store=False), "step": 1})
        ckpt.save(2, {"model": mc.FrozenBase(Tuned()), "step": 2})
    return root


def exported(kind, name, read):
    def export(root, step, folder):
        mithril("export", root, folder / f"{step}{name}", "--format", kind, "--step", step, "--key", "model")
        return read(folder / f"{step}{name}")

    return export


def from_zarr(root, step, _):
    group = mc.open_zarr(root, step)["model"]
    return {key: torch.from_numpy(array[...][None])[0] for key, array in group.arrays()}


READERS = {
    "load": lambda root, step, _: mc.load(root, step)["model"],
    "open_zarr": from_zarr,
    "safetensors": exported("safetensors", ".safetensors", load_file),
    "torch": exported("torch", ".pt", torch.load),
    "dcp": exported("dcp", "", read_dcp),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_reader_has_a_stored_base_and_says_that_it_lacks_another(root, tmp_path, reader):
    weights = Tuned().state_dict()
    with pytest.warns(mc.CheckpointWarning, match=LEFT_OUT):
        found = READERS[reader](root, 1, tmp_path)
    assert found.keys() == ALWAYS
    assert all(torch.equal(value, weights[key]) for key, value in found.items())
    assert torch.equal(READERS[reader](root, 2, tmp_path)["fc.weight"], weights["fc.weight"])


def test_inspect_leaves_it_out_and_load_into_checks_it(root, recwarn):
    mithril("inspect", root, "--step", 1, "--key", "step")
    assert not recwarn.list
    with pytest.warns(mc.CheckpointWarning, match=LEFT_OUT):
        shown = mithril_json("inspect", root, "--step", 1)
    assert {tensor["name"] for tensor in shown["tensors"]} == {f"model/{key}" for key in ALWAYS}
    mc.load_into({"model": (fresh := Tuned(seed=1))}, root, 1)
    assert contents(fresh) == contents(Tuned())
    with pytest.raises(mc.StateMismatch, match=r"differs.*and so do.*embed.weight"):
        mc.load_into({"model": Tuned(base=1)}, root, 1)


def test_the_step_has_fingerprints_in_place_of_bytes_and_a_reader_checks_their_form(root):
    files = [data for name, data in files_in(root).items() if "-s1/" in name]
    assert not any(contents(Tuned())["fc.weight"][:64] in data for data in files)
    (text,) = [data for data in files if b'"fingerprints"' in data]
    manifest = json.loads(text)
    assert manifest["version"] == 2 and "parts" not in manifest
    (entry,) = [one for one in manifest["entries"] if one["path"] == ["model", "fc.weight"]]
    ((offset, shape, sums),) = entry["fingerprints"]
    assert (offset, shape, len(sums), "boxes" in entry) == ([0, 0], [16, 16], 32, False)
    for edit in (
        {"fingerprints": []},
        {"fingerprints": [[offset, [16, 15], sums]]},
        {"fingerprints": [[offset, shape, "z" * 32]]},
        {"fingerprints": [[offset, shape, sums]], "boxes": [[offset, shape, 0]]},
    ):
        entry.update(edit)
        with pytest.raises(Damaged):
            decode_manifest(json.dumps(manifest).encode())
