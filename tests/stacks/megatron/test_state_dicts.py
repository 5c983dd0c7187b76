"""Sharded state dicts that are made by hand, for what a small model does not show."""

import argparse
import io
import random
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from megatron.core import fp8_utils
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject, ShardedTensor
from megatron.core.enums import ModelType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import mithril_ckpt as mc
from mithril_ckpt.integrations import megatron, megatron_copies
from mithril_ckpt.integrations.megatron_state import SortedState
from mithril_ckpt.restore.saved_state import SavedState
from mithril_ckpt.world.agreement import Agreement
from tests.stacks.megatron import calls
from tests.stacks.megatron.gpt import Setup
from tests.support.sameness import assert_same

MIB = 1 << 20


def whole(key, tensor, **options):
    return ShardedTensor.from_rank_offsets(key, tensor, **options)


def of_step(step):
    return {"w": whole("w", torch.full((1024,), float(step))), "iteration": step}


@pytest.fixture
def ckpt(tmp_path):
    with mc.Checkpointer(tmp_path) as made:
        yield made


def test_objects_and_common_state_come_back_with_their_types(ckpt):
    assert megatron.load_common(ckpt) is None and megatron.load(ckpt, of_step(0)) is None
    args = argparse.Namespace(kind=ModelType.encoder_or_decoder, dtype=torch.bfloat16, paths=["a", None])
    values = {
        "none": None,
        "tensor": torch.arange(9, dtype=torch.uint8),
        "empty": torch.empty(0, dtype=torch.uint8),
        "rng": [{"python": random.getstate(), "numpy": np.random.get_state()}],
        "buffer": io.BytesIO(b"amax"),
    }

    def state(values, local):
        objects = {key: ShardedObject(key, value, (1,), (0,)) for key, value in values.items()}
        return {"objects": objects, "local": LocalNonpersistentObject(local)}

    metadata = {"version": 2, "dp_cp_group": object()}
    megatron.save(ckpt, 1, state(values, object()) | {"args": args}, content_metadata=metadata)
    assert "dp_cp_group" in metadata

    template = state(dict.fromkeys(values, "fresh"), "mine") | {"args": argparse.Namespace(kind=None)}
    loaded = megatron.load(ckpt, template)
    assert loaded["objects"].pop("buffer").getvalue() == values.pop("buffer").getvalue()
    assert_same(
        dict(loaded), {"args": args, "content_metadata": {"version": 2}, "local": "mine", "objects": values}
    )
    assert template["args"].kind is None and template["objects"]["none"].data == "fresh"


def test_a_function_builds_the_dict_only_if_there_is_a_step(ckpt):
    build = mock.Mock(return_value=of_step(0))
    assert megatron.load(ckpt, build) is None and not build.called
    with pytest.warns(mc.CheckpointWarning, match="moments uninitialised"):
        assert (
            megatron.load(ckpt, {"optimizer": {0: {"param_state_sharding_type": "dp_reshardable"}}}) is None
        )
    for step in (1, 2):
        megatron.save(ckpt, step, of_step(step), content_metadata={"version": step})
    assert megatron.load(ckpt, build)["w"].eq(2).all()
    megatron.load_common(ckpt, 1)
    assert megatron.load(ckpt, build)["w"].eq(1).all()
    assert [call.args[0]["content_metadata"] for call in build.call_args_list] == [
        {"version": 2},
        {"version": 1},
    ]


def test_a_load_takes_the_step_of_load_common(ckpt):
    for step in (1, 2, 3):
        megatron.save(ckpt, step, of_step(step))
    for asked, then, step in [(2, None, 2), (None, None, 3), (None, 1, 1)]:
        common = megatron.load_common(ckpt, asked)
        assert common == {"iteration": asked or 3}
        common["iteration"] = "changed"
        loaded = megatron.load(ckpt, of_step(0), then)
        assert (loaded.restored.step, loaded["iteration"], loaded["w"][0]) == (step, step, step)
    assert megatron.load(ckpt, of_step(0)).restored.step == 3


def test_a_damaged_step_is_passed_over_unless_its_common_state_was_read(tmp_path):
    with mc.Checkpointer(tmp_path) as ckpt:
        for step in (1, 2):
            megatron.save(ckpt, step, of_step(step))
    twos = of_step(2)["w"].data.numpy().tobytes()
    (image,) = [path for path in tmp_path.rglob("*") if path.is_file() and twos in path.read_bytes()]
    image.write_bytes(image.read_bytes().replace(twos, bytes(len(twos))))

    with mc.Checkpointer(tmp_path) as ckpt:
        assert megatron.load_common(ckpt) == {"iteration": 2}
        with pytest.raises(mc.Damaged, match="older step"):
            megatron.load(ckpt, of_step(0))
    with mc.Checkpointer(tmp_path) as ckpt, pytest.warns(mc.CheckpointWarning, match="restored the older"):
        loaded = megatron.load(ckpt, lambda common: of_step(0))
    assert (loaded["iteration"], loaded["w"][0]) == (1, 1)


def test_another_run_is_read_with_the_options_of_a_restore(ckpt, tmp_path):
    megatron.save(ckpt, 7, of_step(7), metrics={"loss": 0.5}, durable=True).wait("remote")
    twice = [whole("w", torch.zeros(1024, dtype=torch.float16), replica_id=number) for number in (0, 1)]
    wanted = {"twice": twice, "new": ShardedObject("new", "live", (1,), (0,))}
    with pytest.raises(mc.StateMismatch, match="new/shard_0_1"):
        megatron.load_into(wanted, tmp_path, cast=True)
    with pytest.warns(mc.CheckpointWarning, match="new/shard_0_1"):
        loaded = megatron.load_into(wanted, tmp_path, cast=True, strict=False)
    assert_same(loaded["twice"], [torch.full((1024,), 7, dtype=torch.float16)] * 2)
    assert (loaded["new"], loaded.restored.metrics) == ("live", {"loss": 0.5})
    assert megatron.load_into({"w": of_step(0)["w"].without_data()}, tmp_path)["w"].eq(7).all()


class QuantizedDouble(torch.Tensor):
    """Stands in for Transformer Engine's FP8 tensor: what it holds is half of what it means."""


def test_quantized_weights_are_stored_dequantized(ckpt, monkeypatch):
    monkeypatch.setattr(fp8_utils, "is_float8tensor", lambda one: isinstance(one, QuantizedDouble))
    monkeypatch.setattr(fp8_utils, "dequantize_fp8_tensor", lambda one: one.as_subclass(torch.Tensor) * 2)
    megatron.save(ckpt, 1, {"w": whole("w", torch.ones(4).as_subclass(QuantizedDouble))})
    live = torch.zeros(4).as_subclass(QuantizedDouble)
    assert_same(megatron.load(ckpt, {"w": whole("w", live)})["w"], torch.full((4,), 2.0))
    assert not live.any()


def test_bad_input_is_refused_by_name(ckpt, tmp_path):
    one, flat = whole("w", torch.ones(4)), whole("w", torch.ones(4))
    flat.flattened_range = slice(0, 4)
    for state, why in [
        ([one.without_data()], "'w' has no data"),
        ([one, whole("w", torch.ones(4))], "two tensors are the main replica of 'w'"),
        ([one, whole("w", torch.ones(5))], "parts of 'w' disagree"),
        ([replace(one, replica_id=(0, 1))], "no rank has the main replica of 'w'"),
        ([flat], "fully_sharded_model_space"),
    ]:
        with pytest.raises(mc.UnsupportedState, match=why):
            megatron.save(ckpt, 1, {"model": state})
    with pytest.raises(mc.InvalidArgument, match=r"must be an mc\.Checkpointer"):
        megatron.save({"w": one}, 1, tmp_path)
    with pytest.raises(mc.InvalidArgument, match="must be a dict"):
        megatron.load(ckpt, torch.nn.Linear(1, 1))
    with pytest.raises(mc.InvalidArgument, match="must be a Megatron optimizer, not a dict"):
        megatron.save(ckpt, 1, {"w": one}, optimizer={})
    with pytest.warns(mc.CheckpointWarning, match="16 MiB of tensors are in no ShardedTensor"):
        megatron.save(ckpt, 1, {"w": one, "plain": torch.zeros(4 * MIB)})


def test_a_release_that_lacks_a_part_is_refused(ckpt, monkeypatch):
    monkeypatch.delattr(ShardedObject, "unique_key")
    megatron._check_release.cache_clear()
    with pytest.raises(mc.InvalidArgument, match=r"megatron.core 0.21.* lacks ShardedObject.unique_key"):
        megatron.save(ckpt, 1, of_step(1))


def in_pairs(keys, fill):
    """Each pair of neighbours has a half of every tensor, and each rank has an object and a copy of one."""
    half, copy = divmod(rank := dist.get_rank(), 2)
    rows = fill * torch.arange(half * MIB, (half + 1) * MIB, dtype=torch.int32)
    state = {
        key: ShardedTensor.from_rank_offsets(f"optimizer.{key}", rows.clone(), (0, half, 2), replica_id=copy)
        for key in keys
    }
    state["own"] = ShardedObject("own", fill * rank, (4,), (rank,))
    return state | {"copy": ShardedObject("copy", fill * rank, (1,), (0,), replica_id=rank), "rank": rank}


def save_pairs(me, step, keys):
    """The MiB that this rank stored, and whether it had to meet the others."""
    before = me.ckpt.stats()["bytes_saved"]
    with mock.patch.object(Agreement, "deal", autospec=True, side_effect=Agreement.deal) as deal:
        megatron.save(me.ckpt, step, in_pairs(keys, 1)).wait("memory")
    return round((me.ckpt.stats()["bytes_saved"] - before) / MIB), deal.called


def load_pairs(me, keys):
    """With the ranks whose manifests that took."""
    with mock.patch.object(SavedState, "manifest", autospec=True, side_effect=SavedState.manifest) as read:
        loaded = megatron.load(me.ckpt, in_pairs(keys, 0))
    for key, leaf in in_pairs(keys, 1).items():
        assert_same(loaded[key], 0 if key == "rank" else leaf.data)
    return {call.args[1] for call in read.call_args_list}


def load_copy(me):
    return megatron.load(me.ckpt, {"copy": ShardedObject("copy", None, (1,), (0,))})["copy"]


def save_wrongly(me, how):
    tensor = torch.ones(4)
    if how == "dtensor":
        state = {"w": distribute_tensor(tensor, init_device_mesh("cpu", (4,)), [Shard(0)])}
    else:
        state = {"w": whole("w", tensor).without_data() if how == dist.get_rank() else whole("w", tensor)}
    megatron.save(me.ckpt, 1, state)


def test_copies_split_the_storing_and_ranks_meet_only_at_first(launch, tmp_path):
    job = launch.job("aaaa")
    job.call(calls.open_run, tmp_path)
    for how, why in [("dtensor", "fsdp_dtensor"), (2, "has no data"), (None, "several ranks have the main")]:
        for error in job.outcomes(save_wrongly, how):
            assert isinstance(error, mc.UnsupportedState) and why in str(error)

    assert job.call(save_pairs, 1, "a") == [(2, True)] * 4
    assert job.call(save_pairs, 2, "ab") == [(4, True)] * 4
    assert job.call(load_pairs, "ab") == [{0, 1}, {0, 1}, {0, 2, 3}, {0, 2, 3}]
    assert job.call(save_pairs, 3, "bc") == [(6, False)] * 4
    job.call(load_pairs, "bc")
    for rank, keys in zip(job, ["b", "", "b", "b"], strict=True):
        rank.start(save_pairs, 4, keys)
    assert [type(rank.outcome()) for rank in job] == [mc.SnapshotDropped] * 4
    job.call(save_pairs, 5, "b")
    job.call(calls.close)

    fewer = launch.job("aa")
    fewer.call(calls.open_run, tmp_path)
    assert fewer.call(load_copy) == [0, 0]
    assert_same(mc.load(tmp_path, 3)["optimizer"]["optimizer.c"], torch.arange(2 * MIB, dtype=torch.int32))


def of_this_rank(key):
    return whole(key, torch.full((1024, 1024), float(dist.get_rank())), replica_id=1 - dist.get_rank())


def save_copies_that_differ(me):
    """Rank 1 has the main replicas. "tied" is trained there alone."""
    state = {key: of_this_rank(key) for key in ("buffer", "tied")}
    state["tied"].data.requires_grad_(dist.get_rank() == 1)
    megatron.save(me.ckpt, 1, state).wait("memory")
    loaded = megatron.load(me.ckpt, {key: of_this_rank(key) for key in state})
    return [loaded[key].unique().tolist() for key in state]


def load_wrongly_on_rank_1(me, root):
    state = {"buffer": of_this_rank("buffer")}
    state["buffer"].flattened_range = slice(0, 4) if dist.get_rank() else None
    megatron.load_into(state, root) if root else megatron.load(me.ckpt, state)


def test_copies_that_differ_are_not_mixed_and_one_ranks_bad_dict_fails_every_load(launch, tmp_path):
    job = launch.job("aa")
    job.call(calls.open_run, tmp_path)
    assert job.call(save_copies_that_differ) == [[[1], [1]]] * 2
    for root in None, tmp_path:
        for error in job.outcomes(load_wrongly_on_rank_1, root):
            assert isinstance(error, mc.UnsupportedState) and "flattened_range" in str(error)


def not_trained(me):
    return SortedState(me.gpt.sharded_state_dict(), None, []).not_trained


def test_all_of_a_gpts_tensors_count_as_trained_so_that_copies_split_them(launch):
    job = launch.job("a")
    job.call(calls.build, Setup())
    assert job.call(not_trained) == [set()]


def test_a_late_tensor_without_a_main_replica_is_stored(ckpt, tmp_path):
    for step in (1, 2):
        megatron.save(ckpt, step, of_step(step))
    megatron.save(ckpt, 3, of_step(3) | {"late": whole("late", torch.ones(4), replica_id=1)}).wait("remote")
    assert_same(mc.load(tmp_path, 3)["model"]["late"], torch.ones(4))


def load_leniently(me, layers, root=None):
    calls.build(me, replace(me.gpt.setup, layers=layers))
    state = me.gpt.sharded_state_dict(is_loading=True) | {"new": ShardedObject("new", 1, (1,), (0,))}
    load = partial(megatron.load_into, root=root) if root else partial(megatron.load, me.ckpt)
    return load(state, strict=False).restored.skipped


def test_no_tensor_is_skipped_beside_a_distributed_optimizer(launch, tmp_path):
    job = launch.job("a")
    for sharding in "fully_reshardable", "dp_reshardable":
        job.call(calls.build, Setup(sharding=sharding))
        job.call(calls.open_run, tmp_path / sharding)
        job.call(calls.train, 1, saving=True)
        assert job.call(load_leniently, 2) == [["objects['new/shard_0_1']"]]
        with pytest.raises(mc.StateMismatch, match="beside a distributed optimizer"):
            job.call(load_leniently, 3)
    job.call(calls.close)
    with pytest.raises(mc.StateMismatch, match="beside a distributed optimizer"):
        job.call(load_leniently, 3, tmp_path / sharding)


def test_the_answers_stay_small_for_16384_ranks():
    """TP 8 and PP 8: a weight is copied along DP, a norm along TP too, and a tied one to the last stage."""
    notes = []
    for rank in range(16384):
        stage, dp, tp = rank // 2048, rank // 8 % 256, rank % 8
        own = [(1, (stage, tp), dp == 0), (2, stage, dp == tp == 0), (3, rank, True)]
        own += [(4, tp, dp == stage == 0)] if stage in (0, 7) else []
        notes.append([(name, hash((name, boxes)), is_main, is_main) for name, boxes, is_main in own])
    answers = megatron_copies.group(notes, range(16384))
    assert max(sum(map(len, answer.groups)) for answer in answers) < 200
    assert answers[9].of_keys == [0, 1, megatron_copies.ALONE, 2]
    tied = (*range(1, 2048, 8), *range(14337, 16384, 8))
    assert list(map(megatron_copies._unpack, answers[9].groups)) == [range(1, 2048, 8), range(2048), tied]


def save_with_nan(me, where):
    """Whether the step is healthy. Unused memory is NaN all along."""
    gpt = me.gpt
    gpt.train()
    state = gpt.optimizer.chained_optimizers[0].optimizer.state
    tensors = {"gaps": torch.zeros(1), "moment": next(iter(state.values()))["exp_avg_sq"]}
    tensors["swiglu"] = gpt.module.module.decoder.layers[1].mlp.linear_fc1.weight.data
    element = tensors[where].view(-1)[-1:]
    kept, gaps = element.clone(), []
    element.fill_(torch.inf)

    def empty(*args, **kwargs):
        gaps.append(torch.zeros(*args, **kwargs).fill_(torch.nan))
        return gaps[-1]

    with mock.patch.object(torch, "empty", empty):
        sharded = gpt.sharded_state_dict()
    megatron.save(
        me.ckpt, gpt.iteration, sharded, optimizer=gpt.optimizer if where != "swiglu" else None
    ).wait("memory")
    assert gaps and all(gap.isnan().all() for gap in gaps)
    element.copy_(kept)
    return me.ckpt.steps()[-1].healthy


def test_trained_tensors_are_checked_for_nan_and_the_gaps_between_them_are_not(launch, tmp_path):
    job = launch.job("a")
    job.call(calls.build, Setup(sharding="dp_reshardable"))
    job.call(calls.open_run, tmp_path)
    assert [job.call(save_with_nan, where)[0] for where in ("gaps", "moment", "swiglu")] == [
        True,
        False,
        False,
    ]


def train_past_an_overlapped_save(me):
    """The keys that had tensors left to copy late, and the tensors as they were at the save."""
    me.gpt.train()
    saved, capturer = calls.tensors(me), me.ckpt._capturer
    handle = calls.save(me)
    me.gpt.train()
    handle.wait("memory")
    layout = capturer._layout
    return {layout.entries[index].path[0] for index in layout.deferred.indices}, saved


def test_overlap_copies_weights_and_optimizer_state_late(launch, tmp_path):
    job = launch.job("aa")
    job.call(calls.build, Setup(sharding="dp_reshardable", hidden=256, ep=2, experts=2))
    job.call(calls.open_run, tmp_path, overlap=True)
    late, saved = zip(*job.call(train_past_an_overlapped_save), strict=True)
    assert late == ({"model", "optimizer"},) * 2
    job.call(calls.resume)
    assert_same(job.call(calls.tensors), list(saved))
