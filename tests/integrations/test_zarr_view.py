import asyncio
import multiprocessing
import operator
import pickle
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.core.buffer import default_buffer_prototype

import mithril_ckpt as mc
from mithril_ckpt.convert import zarr_layout
from mithril_ckpt.convert.open_step import slab_shape, slabs
from mithril_ckpt.restore.catalog import Catalog
from tests.support.commands import files_in, flip_bit, make_run, mithril, save_once, sharded_run
from tests.support.s3 import SECRET_KEY
from tests.support.sameness import bits


def arrays_of(group):
    return {name: node for name, node in group.members(max_depth=None) if isinstance(node, zarr.Array)}


def test_sharded_tensors_have_their_global_shape(tmp_path_factory):
    root, expected = sharded_run(tmp_path_factory.getbasetemp())
    group = mc.open_zarr(root)
    assert dict(group.attrs) == {"step": 7, "epoch": 1}
    assert set(group["model"].array_keys()) == set(expected["model"])
    for name, weight in expected["model"].items():
        np.testing.assert_array_equal(group["model"][name][...], weight, strict=True)
    assert (group["optim/state/1.weight/exp_avg"][...] == expected["moments"]["1.weight"]["exp_avg"]).all()
    wide = group["extra/wide"]
    assert wide.nchunks == wide.nchunks_initialized == 2
    for index in (np.s_[...], np.s_[598:604, 330:670:7], np.s_[-1, -1]):
        np.testing.assert_array_equal(wide[index], expected["wide"][index])


def test_every_dtype_and_shape_in_small_chunks(tmp_path, monkeypatch):
    names = [
        "bool",
        "uint8",
        "int16",
        "uint32",
        "int64",
        "float16",
        "bfloat16",
        "float64",
        "complex64",
        "complex128",
        "float8_e4m3fn",
    ]
    state = {name: (torch.rand(5, 7, 3) * 9).to(getattr(torch, name)) for name in names}
    state |= {"scalar": torch.tensor(2.5), "empty": torch.ones(3, 0), "long": torch.arange(101)}
    monkeypatch.setattr(zarr_layout, "CHUNK_BYTES", 64)
    arrays = arrays_of(mc.open_zarr(save_once(tmp_path / "run", {**state, "array": np.eye(3), "plain": 1})))
    assert set(arrays) == {*state, "array"} and (arrays["array"][...] == np.eye(3)).all()
    for name, tensor in state.items():
        assert (arrays[name].shape, f"torch.{arrays[name].attrs['dtype']}") == (
            tensor.shape,
            str(tensor.dtype),
        )
        assert np.asarray(arrays[name][...]).tobytes() == bits(tensor), name
    assert arrays["bfloat16"].dtype == np.uint16


@given(st.lists(st.integers(0, 9), max_size=4).map(tuple), st.integers(1, 200))
def test_slabs_are_bounded_and_follow_each_other_in_c_order(shape, max_items):
    whole, slab = np.arange(np.prod(shape, dtype=int)).reshape(shape), slab_shape(shape, 1, max_items)
    boxes = [whole[tuple(map(slice, at, np.add(at, sizes)))] for at, sizes in slabs(shape, slab)]
    assert np.prod(slab) <= max_items
    assert [value for box in boxes for value in box.ravel()] == list(whole.ravel())


def test_keys_that_zarr_forbids_or_confuses_stay_apart(tmp_path):
    keys = [
        1,
        "1",
        "%31",
        "",
        "%",
        ".",
        "..",
        "a/b",
        "a\\b",
        "__x",
        "zarr.json",
        "c",
        (1, 2),
        None,
        "null",
        "é \n",
    ]
    root = save_once(tmp_path / "run", {"t": {key: torch.tensor(n) for n, key in enumerate(keys)}})
    mithril("export", root, tmp_path / "out", "--format", "zarr")
    for group in (mc.open_zarr(root), zarr.open_group(tmp_path / "out", mode="r")):
        assert sorted(int(array[...]) for array in arrays_of(group).values()) == list(range(len(keys)))
        assert [group[name][...] for name in ("t/1", "t/%31", "t/a%2Fb")] == [0, 1, 7]


@pytest.mark.parametrize("fault", ["flipped", "missing"])
def test_reads_are_lazy_and_damage_raises_instead_of_reading_as_zeros(tmp_path, tmp_path_factory, fault):
    whole, expected = sharded_run(tmp_path_factory.getbasetemp())
    root = shutil.copytree(whole, tmp_path / "run")
    (uses,) = root.glob("snapshots/e1-g0-s7/rank-1/uses-*")  # No optimizer steps it, so it is in a part.
    (chunk,) = root.glob(f"*/{uses.name.removeprefix('uses-')}*/c/0")
    flip_bit(chunk, 1_400_000) if fault == "flipped" else chunk.unlink()
    wide = mc.open_zarr(root)["extra/wide"]
    if fault == "flipped":
        assert (wide[:500] == expected["wide"][:500]).all()
    with pytest.raises(mc.Damaged, match="rank 1"):
        wide[...]


def test_steps_pins_and_no_writes(tmp_path):
    root = make_run(tmp_path / "run")
    mithril("pin", root, 2, "best")
    before = files_in(root)
    assert [mc.open_zarr(root, step)["model/w"][0] for step in (None, 1, "best")] == [3, 1, 2]
    with pytest.raises(ValueError, match="read-only"):
        mc.open_zarr(root)["model/w"][0] = 5
    for where, step in (root, 9), (tmp_path / "absent", None):
        with pytest.raises(mc.StepNotFound):
            mc.open_zarr(where, step)
    with pytest.raises(mc.InvalidArgument):
        mc.open_zarr(root, 1.5)
    assert files_in(root) == before
    store, data = mc.open_zarr(root).store, bits(torch.full((3000,), 3.0))
    asked = [("model/w/c/0", r) for r in (RangeByteRequest(1, 7), OffsetByteRequest(3), SuffixByteRequest(5))]
    parts = asyncio.run(store.get_partial_values(default_buffer_prototype(), asked))
    assert [part.to_bytes() for part in parts] == [data[1:7], data[3:], data[-5:]]


@pytest.mark.parametrize("start", ["spawn", "fork"])
def test_other_processes_read_pickled_groups_and_arrays(tmp_path, monkeypatch, s3, start):
    monkeypatch.chdir(tmp_path)
    make_run("run")
    make_run(f"{s3.url}/run", storage_options=s3.options)
    groups = [mc.open_zarr("run", 2), mc.open_zarr(f"{s3.url}/run", 2, storage_options=s3.options)]
    monkeypatch.chdir("/")
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as worker:
        for group in groups:
            assert group["model/w"][0] == 2  # So that a fork inherits connections and threads.
            array = worker.submit(operator.getitem, group, "model/w").result()
            assert array.store == group.store
            assert worker.submit(operator.getitem, array, slice(3)).result().tolist() == [2, 2, 2]
    assert SECRET_KEY not in f"{array!r} {array.store._address!r}"


def test_credentials_from_the_environment_stay_out_of_a_pickle(monkeypatch, s3):
    make_run(f"{s3.url}/run", [1], storage_options=s3.options)
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    pickled = pickle.dumps(mc.open_zarr(f"{s3.url}/run")["model/w"])
    assert SECRET_KEY.encode() not in pickled and pickle.loads(pickled)[0] == 1


def test_a_pickle_stays_on_its_step_and_is_opened_once(tmp_path, monkeypatch):
    root = make_run(tmp_path / "run", keep=None)
    newest, first = (pickle.dumps(mc.open_zarr(root, step)["model/w"]) for step in (None, 1))
    with mc.Checkpointer(root, keep=None) as ckpt:
        ckpt.restore({"model": None}, 2)
        ckpt.save(3, {"model": {"w": torch.zeros(3000)}})
    assert mc.open_zarr(root, 3)["model/w"][0] == 0
    surveys, survey = [], Catalog.survey
    monkeypatch.setattr(Catalog, "survey", lambda sources: surveys.append(sources) or survey(sources))
    copies = [pickle.loads(newest) for _ in range(20)]
    assert not surveys and len(newest) < 4096
    assert {float(copy[0]) for copy in copies} == {3} and len(surveys) == 1
    shutil.rmtree(root)
    make_run(root)  # Another run, with the same steps and epochs.
    with pytest.raises(mc.StepNotFound, match=r"step 1 \(epoch 1\)"):
        pickle.loads(first)[0]


def test_without_zarr_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(mc.CheckpointError, match=r"mithril-ckpt\[zarr\]"):
        mc.open_zarr(tmp_path)
