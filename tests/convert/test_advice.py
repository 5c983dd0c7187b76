"""Each error's advice is followed, and works."""

import os

import pytest
import torch
from safetensors.torch import save_file

import mithril_ckpt as mc
from mithril_ckpt.convert import selection
from tests.support.commands import attempt, mithril, save_once
from tests.support.sameness import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
ONE = torch.ones(1)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    state = {
        "clash": {"a.b": ONE, "a": {"b": -ONE}},
        "reserved": {"__metadata__": ONE + 1},
        "wide": ONE.to(torch.complex128),
        "app": {"w": ONE + 2},
        "n": 3,
    }
    return save_once(tmp_path_factory.mktemp("advice") / "run", state)


@pytest.mark.parametrize(
    ("options", "advice", "followed"),
    [
        ("--key clash", "with --key", "--key clash/a"),
        ("--key clash", "--format torch", "--key clash --format torch"),
        ("--key reserved", "--format torch", "--key reserved --format torch"),
        ("--key wide", "--format torch", "--key wide --format torch"),
        ("--key n", "--format torch", "--key n --format torch"),
        ("--key clash --format dcp", "--format torch", "--key clash --format torch"),
        ("--key app/w --format dcp", "Export the key above it", "--key app --format dcp"),
        ("--key app --key n --format torch", "leave it out for all", "--format torch"),
    ],
)
def test_an_export_that_is_refused_says_which_options_work(tmp_path, root, options, advice, followed):
    assert advice in attempt("export", root, tmp_path / "out", *options.split()).err
    assert mithril("export", root, tmp_path / "out", *followed.split()).startswith("Exported")


def test_an_output_that_is_taken(tmp_path, root, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "Name a folder in it" in attempt("export", root, ".", "--key", "app").err
    mithril("export", root, "out", "--key", "app")
    assert "Remove it" in attempt("export", root, "out", "--key", "app").err
    os.remove("out/model.safetensors")
    os.rmdir("out")
    mithril("export", root, "out", "--key", "app")


def test_zarr_exports_a_tensor_that_does_not_fit_in_memory(tmp_path, monkeypatch):
    root, empty = save_once(tmp_path / "run", {"w": torch.ones(3 << 20)}), torch.empty

    def small_machine_double(*size, **options):
        if isinstance(size[0], int) and size[0] > 8 << 20:
            raise RuntimeError("can't allocate memory")
        return empty(*size, **options)

    monkeypatch.setattr(selection.torch, "empty", small_machine_double)
    assert "--format zarr needs less" in attempt("export", root, tmp_path / "out").err
    mithril("export", root, tmp_path / "out", "--format", "zarr")


def test_a_step_that_is_only_in_memory_is_flushed_for_open_zarr(tmp_path):
    with mc.Checkpointer(tmp_path / "run", remote_every=100) as ckpt:
        ckpt.save(1, {"w": ONE}).wait()
        with pytest.raises(mc.StepNotFound, match="mithril flush"):
            mc.open_zarr(tmp_path / "run")
        mithril("flush", tmp_path / "run")
        assert mc.open_zarr(tmp_path / "run")["w"][0] == 1


def test_one_of_several_files_is_named_and_a_new_root_chosen(tmp_path, root):
    for name in "ab":
        save_file({name: ONE}, tmp_path / f"{name}.safetensors")
    assert "Name one of the files" in attempt("import", tmp_path, tmp_path / "run").err
    assert "Import into a new root" in attempt("import", tmp_path / "b.safetensors", root).err
    mithril("import", tmp_path / "b.safetensors", tmp_path / "run")
    assert_same(mc.load(tmp_path / "run"), {"model": {"b": ONE}})


@pytest.mark.parametrize("content", [{"w": ONE, "rest": torch.nn.ReLU()}, {"w": ONE, "_orig_mod.w": -ONE}])
def test_a_file_that_import_refuses_is_saved_from_a_script(tmp_path, content):
    torch.save(content, tmp_path / "old.pt")
    assert "in your own script" in attempt("import", tmp_path / "old.pt", tmp_path / "run").err
    save_once(tmp_path / "run", {"w": torch.load(tmp_path / "old.pt", weights_only=False)["w"]})
    assert_same(mc.load(tmp_path / "run"), {"w": ONE})
