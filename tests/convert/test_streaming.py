"""An import makes its image one window at a time, from tensors that stay in their files."""

import json
import re
import zipfile
from contextlib import closing
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import mithril_ckpt as mc
from mithril_ckpt.convert import mapped_files
from mithril_ckpt.convert.dcp_files import read_dcp
from mithril_ckpt.convert.streamed_image import StreamedImage
from mithril_ckpt.format import pieces
from tests.support.commands import attempt, mithril, mithril_json, save_once
from tests.support.images import awkward_tensors, noise
from tests.support.processes import Launcher
from tests.support.runs import flip_bit, piece_folder
from tests.support.sameness import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
MIB = 1 << 20


def large():
    """96 MiB, most of it in one tensor."""
    sizes = {"a": 16, "b": 4, "c": 4}
    return {name: torch.arange(size * MIB, dtype=torch.int32).view(-1, 1024) for name, size in sizes.items()}


def _save_sharded(me, folder):
    from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh

    def cut(tensor, dim):
        return distribute_tensor(tensor, mesh, [Shard(dim)], src_data_rank=None)

    mesh = init_device_mesh("cpu", (2,))
    own = noise(6, 40, 7, 9, dtype=torch.float16).chunk(2)[mesh.get_rank()]
    odd = {
        "uneven rows": cut(noise(301, 70, dtype=torch.bfloat16), 0),
        "uneven columns": cut(noise(90, 333, dtype=torch.int64), 1),
        "long rows": cut(noise(3, 5, 3001, dtype=torch.float32), 2),
        "an empty shard": cut(noise(1, 9000), 0),
        "small floats": cut(noise(50, 200, dtype=torch.float8_e4m3fn), 1),
        "channels last": DTensor.from_local(
            own.contiguous(memory_format=torch.channels_last), mesh, [Shard(0)]
        ),
        "whole": noise(70, 50, dtype=torch.float32).t(),
        "empty": torch.ones(0, 3),
        "count": torch.tensor(3),
        "text": "odd, so that what follows is not aligned",
    }
    dcp.save({"odd": odd}, checkpoint_id=folder / "odd")
    weights = {name: cut(tensor, int(name == "b")) for name, tensor in large().items()}
    dcp.save({"model": weights}, checkpoint_id=folder / "dcp")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder, weights = tmp_path_factory.mktemp("sources"), large()
    with closing(Launcher()) as launcher:
        launcher.job("aa").call(_save_sharded, folder)
    torch.save(weights, folder / "torch")
    (folder / "safetensors").mkdir()
    for name, tensor in weights.items():
        save_file({name: tensor}, folder / f"safetensors/{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in weights}}
    (folder / "safetensors/model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def _growth_during_import_and_copy(me, source, root):
    """Of the resident bytes, mapped files and shared memory included. Chunks shrink with the source."""

    def status(name):
        return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    pieces.MAX_CHUNK_BYTES = MIB
    mithril("import", source.parent / "odd", f"{root}-first", "--trust-pickle")  # Loads the libraries.
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    mithril("import", source, root, "--trust-pickle")
    mithril("cp", root, f"{root}-copy")
    return status("VmHWM") - before


@pytest.mark.parametrize("kind", ["safetensors", "torch", "dcp"])
def test_memory_does_not_grow_with_the_checkpoint(sources, tmp_path, launch, kind):
    growth = launch.process().call(_growth_during_import_and_copy, sources / kind, tmp_path / "run")
    assert growth < 48 * MIB
    assert_same(dict(mc.load(tmp_path / "run-copy")["model"]), large())


def image_in(root):
    folder = piece_folder(root, 0)
    chunks = sorted((folder / "c").iterdir(), key=lambda chunk: int(chunk.name))
    return b"".join(chunk.read_bytes() for chunk in chunks), (folder / "manifest.json").read_bytes()


@pytest.mark.parametrize("kind", ["torch", "dcp"])
@pytest.mark.filterwarnings("ignore:.*has NaN or infinity")  # Noise does.
def test_the_windows_make_the_image_that_a_save_makes(sources, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(pieces, "MAX_CHUNK_BYTES", 5 * pieces.PAGE_BYTES)
    monkeypatch.setattr(mapped_files, "_LONGEST_ROW", 100)
    torch.save({"odd": awkward_tensors()}, tmp_path / "odd.pt")
    source = sources / "odd" if kind == "dcp" else tmp_path / "odd.pt"
    mithril("import", source, tmp_path / "imported", "--trust-pickle")
    saved = save_once(tmp_path / "saved", read_dcp(source) if kind == "dcp" else torch.load(source), 0)
    assert len(list(piece_folder(saved, 0).glob("c/*"))) > 20
    assert image_in(tmp_path / "imported") == image_in(saved)


@pytest.mark.parametrize(
    ("name", "value", "is_fault"),
    [("weight", "nan", True), ("exp_avg", "inf", True), ("bound", "inf", False), ("bound", "nan", True)],
)
def test_an_import_is_marked_as_a_save_would_be(tmp_path, monkeypatch, recwarn, name, value, is_fault):
    monkeypatch.setattr(pieces, "MAX_CHUNK_BYTES", pieces.PAGE_BYTES)
    tensors = {key: torch.ones(3001) for key in ("weight", "exp_avg", "bound")}
    tensors[name][2000] = float(value)
    model = {"mask": torch.full((9,), -torch.inf), "weight": tensors.pop("weight")}
    state = {"model": model, "optim": {"state": {0: tensors}, "param_groups": [{"params": [0]}]}}
    torch.save(state, tmp_path / "in.pt")
    mithril("import", tmp_path / "in.pt", tmp_path / "imported")
    assert any(f"{name!r}] has NaN" in str(warning.message) for warning in recwarn) == is_fault
    mithril("cp", tmp_path / "imported", tmp_path / "copied")
    assert any("is not healthy" in str(warning.message) for warning in recwarn) == is_fault
    roots = tmp_path / "imported", tmp_path / "copied", save_once(tmp_path / "saved", state)
    (mark,) = {mithril_json("ls", root)[0]["not_finite"] for root in roots}
    assert name in mark if is_fault else mark is None


def test_a_file_of_the_other_byte_order_is_swapped(tmp_path):
    torch.save({"w": torch.tensor([1, 2], dtype=torch.int16)}, tmp_path / "ours.pt")
    with zipfile.ZipFile(tmp_path / "ours.pt") as ours, zipfile.ZipFile(tmp_path / "big.pt", "w") as big:
        for name in ours.namelist():
            big.writestr(name, b"big" if name.endswith("/byteorder") else ours.read(name))
    mithril("import", tmp_path / "big.pt", tmp_path / "run")
    assert mc.load(tmp_path / "run")["model"]["w"].tolist() == [256, 512]


def test_a_source_that_changes_meanwhile_starts_no_job_and_can_be_imported_again(tmp_path, monkeypatch):
    source, root, describe = tmp_path / "w.safetensors", tmp_path / "run", StreamedImage.describe
    save_file({"w": torch.zeros(100, dtype=torch.uint8)}, source)
    with monkeypatch.context() as patch:
        patch.setattr(StreamedImage, "describe", lambda *args: (describe(*args), flip_bit(source, -1))[0])
        outcome = attempt("import", source, root)
    assert outcome.status == 1 and "has changed" in outcome.err and mithril_json("ls", root) == []
    with mc.Checkpointer(root) as ckpt, pytest.raises(mc.Damaged):
        ckpt.restore({"model": None})
    mithril("import", source, root)
    assert mc.load(root)["model"]["w"].sum() == 1 and mithril_json("verify", root)["ok"]
    assert "already holds a run" in attempt("import", source, root).err
