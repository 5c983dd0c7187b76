"""Any layout restores into any other. Ranks are played in turn; test_distributed.py has real ones."""

import subprocess
import sys
from math import prod

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from mithril_ckpt.errors import Damaged, InvalidArgument, StateMismatch, UnsupportedState
from mithril_ckpt.format.boxes import Share
from mithril_ckpt.format.manifest import decode_manifest
from mithril_ckpt.restore.planning.plan import plan_restore
from mithril_ckpt.restore.saved_state import SavedState
from mithril_ckpt.state.markers import Replicated
from mithril_ckpt.state.place import Place
from mithril_ckpt.state.tensors import bytes_of
from tests.support.meshes import mesh_seen_by, shard_of, wrap
from tests.support.sameness import assert_same
from tests.support.saved_images import Images, piece, place_of, save, save_ranks


@st.composite
def layouts(draw, ndim):
    mesh = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3).filter(lambda sizes: prod(sizes) <= 12))
    ranks = draw(st.just(range(prod(mesh))) | st.permutations(range(prod(mesh))))
    choices = [Replicate(), *map(Shard, range(ndim))]
    # No product of mesh sizes is five, so this cuts in blocks and does not stand for an order.
    choices += [_StridedShard(dim, split_factor=5) for dim in range(ndim)]
    return torch.tensor(list(ranks)).view(mesh), [draw(st.sampled_from(choices)) for _ in mesh]


def states(wholes, ranks, placements):
    meshes = [mesh_seen_by(rank, ranks) for rank in range(ranks.numel())]
    return [{key: shard_of(whole, mesh, placements) for key, whole in wholes.items()} for mesh in meshes]


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(st.data(), st.lists(st.sampled_from([0, 1, 2, 3, 5, 8, 13, 23]), max_size=3))
def test_random_layouts(data, shape):
    whole = torch.arange(1, prod(shape) + 1, dtype=torch.int32).view(shape)
    wholes = {"a": whole, "b": whole.double() / 2}
    images = save_ranks(states(wholes, *data.draw(layouts(len(shape)))))
    assert sum(map(images.stored_bytes, range(len(images.receipts)))) == 12 * prod(shape)
    assert_same(images.load(), wholes)
    ranks, placements = data.draw(layouts(len(shape)))
    zeros = states({key: torch.zeros_like(one) for key, one in wholes.items()}, ranks, placements)
    for rank, (live, want) in enumerate(zip(zeros, states(wholes, ranks, placements), strict=True)):
        plan = images.plan(live, place_of(rank, len(zeros)))
        assert sum(runs[:, 3].sum() for runs in plan.reads.values()) == sum(
            t._local_tensor.nbytes for t in live.values()
        )
        images.run(plan)
        for key in wholes:
            assert_same(live[key]._local_tensor, want[key]._local_tensor)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.data(), st.lists(st.sampled_from([0, 1, 3, 8, 23]), max_size=3))
def test_a_cast_at_random_layouts(data, shape):
    whole = torch.arange(1, prod(shape) + 1).view(shape) / 7
    images = save_ranks(states({"a": whole, "b": whole.half()}, *data.draw(layouts(len(shape)))))
    wholes, layout = {"a": whole.bfloat16(), "b": whole.half().double()}, data.draw(layouts(len(shape)))
    zeros = states({key: torch.zeros_like(one) for key, one in wholes.items()}, *layout)
    for rank, (live, want) in enumerate(zip(zeros, states(wholes, *layout), strict=True)):
        images.restore(live, place_of(rank, len(zeros)), cast=True)
        for key in wholes:
            assert_same(live[key]._local_tensor, want[key]._local_tensor)


def replica_states(wholes, layout, replicas):
    """With each rank's place."""
    for replica in range(replicas):
        for rank, state in enumerate(ranks := states(wholes, *layout)):
            place = Place(tuple(range(len(ranks))), rank, replica, replicas, joined=True)
            yield {"shared": Replicated(state)}, place


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.data(), st.lists(st.sampled_from([1, 2, 5, 13, 23]), max_size=3), st.integers(2, 4), st.integers(2, 5)
)
def test_the_shares_of_any_replicas_make_up_the_whole(data, shape, before, now):
    whole = torch.arange(1, prod(shape) + 1, dtype=torch.int32).view(shape)
    wholes, zeros = ({"a": one, "b": one.double() / 2} for one in (whole, 0 * whole))
    images = Images([piece(*one) for one in replica_states(wholes, data.draw(layouts(len(shape))), before)])
    receipts = [replace(receipt, members=tuple(range(before))) for receipt in images.receipts]
    layout, summed, cast = data.draw(layouts(len(shape))), {}, data.draw(st.booleans())
    if cast:
        wholes["b"], zeros["b"] = wholes["b"].bfloat16(), zeros["b"].bfloat16()
    for live, place in replica_states(zeros, layout, now):
        saved = SavedState(receipts, images.manifest, share=Share(place.replica_index, now))
        plan = plan_restore(live, saved, place, source_rank=None, cast=cast)
        images.read(plan.targets, plan.reads)
        read = sum(runs[:, 3].sum() for runs in plan.reads.values())
        shrunk = {torch.int32: 1, torch.float64: 1, torch.bfloat16: 4}
        assert read == sum((stop - start) * shrunk[one.dtype] for _, one, (start, stop) in plan.common)
        for name, tensor, own in plan.common:
            total = summed.setdefault(place.local_rank, {}).setdefault(name, torch.zeros_like(tensor))
            bytes_of(total)[slice(*own)] += bytes_of(tensor)[slice(*own)]
    for rank, want in enumerate(states(wholes, *layout)):
        wanted = [one._local_tensor for one in want.values() if one._local_tensor.numel()]
        assert_same(list(summed.get(rank, {}).values()), wanted)


@pytest.mark.parametrize("rows", [1, 5, 9, 16])
def test_a_strided_shard_that_stands_for_fsdp_after_tp(rows):
    whole, ranks, pieces = torch.arange(float(rows)), torch.arange(8).view(4, 2), []
    for rank in range(8):
        local = shard_of(whole, mesh_seen_by(rank, ranks.t()), [Shard(0), Shard(0)])._local_tensor
        tensor = wrap(local, mesh_seen_by(rank, ranks), [_StridedShard(0, split_factor=2), Shard(0)], [rows])
        pieces.append({"w": tensor})
    assert_same(save_ranks(pieces).load()["w"], whole)


@pytest.mark.parametrize("rows", [2, 8])
def test_tied_shards_agree_on_being_tied_even_where_they_are_empty(rows):
    whole = torch.arange(float(rows))
    tied = [
        s
        | {
            "same": s["w"],
            "view": wrap(s["w"]._local_tensor.detach(), s["w"].device_mesh, [Shard(0)], [rows]),
        }
        for s in states({"w": whole}, torch.arange(4), [Shard(0)])
    ]
    images = save_ranks(tied)
    assert_same(images.load(), dict.fromkeys(tied[0], whole))
    assert sum(tensor.alias_of is not None for tensor in images.saved().tensors()) == (1 if rows == 2 else 2)


def test_an_optimizer_that_keeps_plain_local_moments_gets_them_back():
    class LocalMomentum(torch.optim.SGD):
        pass

    def make(rank):
        weight = shard_of(torch.ones(4, 2), mesh_seen_by(rank, torch.arange(2)), [Shard(0)])
        return LocalMomentum([weight]), weight

    saved = [make(rank) for rank in range(2)]
    for rank, (optimizer, weight) in enumerate(saved):
        optimizer.state[weight]["exp_avg"] = torch.full((2, 2), float(rank))
    fresh, weight = make(1)
    save_ranks([{"o": optimizer} for optimizer, _ in saved]).restore({"o": fresh}, place_of(1, 2))
    assert type(fresh.state[weight]["exp_avg"]) is torch.Tensor
    assert_same(fresh.state[weight]["exp_avg"], torch.ones(2, 2))


def test_a_rank_outside_the_mesh_stores_and_restores_nothing():
    whole, ranks = torch.arange(4.0), torch.tensor([1, 2])
    outside = {"w": wrap(torch.zeros(0), mesh_seen_by(0, ranks), [Shard(0)], [4])}
    inside = [{"w": shard_of(whole, mesh_seen_by(rank, ranks), [Shard(0)])} for rank in (1, 2)]
    images = save_ranks([outside, *inside])
    assert_same(images.load()["w"], whole)
    assert images.plan(outside, place_of(0, 3)).reads == {}


def test_shards_that_are_not_torchs_chunks_are_refused():
    state = {"w": wrap(torch.ones(3), mesh_seen_by(0, torch.arange(2)), [Shard(0)], [4])}
    with pytest.raises(UnsupportedState, match=r"local shape is \(3,\), but its placements give \(2,\)"):
        piece(state, place_of(0, 2))


def test_a_rank_that_saved_something_else_is_noticed():
    ranks = torch.arange(2)
    good, other = (states({"w": torch.ones(4, 4)}, ranks, [Shard(dim)]) for dim in (0, 1))
    images = Images([piece(good[0], place_of(0, 2)), piece(other[1], place_of(1, 2))])
    assert not images.balanced
    with pytest.raises(Damaged, match=r"disagree about state\['w'\]"):
        images.load()


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    layouts(3), st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)).map(sorted), min_size=3, max_size=3)
)
def test_any_box_can_be_read(layout, edges):
    assume(layout[0].numel() <= 6)
    whole = torch.arange(125, dtype=torch.int16).view(5, 5, 5)
    images = save_ranks(states({"w": whole}, *layout))
    want = whole[tuple(slice(*edge) for edge in edges)].numpy()
    got = bytearray(want.nbytes)
    for rank, runs in images.saved().runs_for(("w",), [low for low, _ in edges], want.shape).items():
        assert np.all(np.diff(runs[:, 2]) > 0)
        for _, offset, position, nbytes in runs:
            got[offset : offset + nbytes] = images.images[rank][position : position + nbytes].tobytes()
    assert got == want.tobytes()


def test_listing_and_bad_boxes():
    tensor = torch.ones(2, 3, dtype=torch.bfloat16)
    saved = save({"a": {1: tensor, None: tensor}, "n": np.ones(1, "i4")}).saved()
    assert saved.tensors() == [
        (("a", 1), "bfloat16", (2, 3), None),
        (("a", ("null",)), "bfloat16", (2, 3), ("a", 1)),
        (("n",), "int32", (1,), None),
    ]
    assert saved.runs_for(("a", ("null",)), (1, 0), (1, 3))[0].tolist() == [[0, 0, 6, 6]]
    with pytest.raises(InvalidArgument, match="outside"):
        saved.runs_for(("a", 1), (1, 0), (2, 3))
    with pytest.raises(StateMismatch, match="no tensor"):
        saved.runs_for(("a", "1"), (0, 0), (1, 1))


def test_reading_a_snapshot_needs_no_torch():
    check = "import sys, mithril_ckpt.format.manifest; assert 'numpy' not in sys.modules; "
    check += "import mithril_ckpt.restore.saved_state; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_among_16384_ranks_only_the_needed_manifests_are_read():
    world, fetched = 16_384, []
    whole = torch.arange(4.0 * world)

    def state(rank, size):
        return {"w": shard_of(whole, mesh_seen_by(rank, torch.arange(size)), [Shard(0)]), "lr": 0.1}

    def manifest(rank):
        fetched.append(rank)
        local = wrap(
            whole[4 * rank : 4 * rank + 4], mesh_seen_by(rank, torch.arange(world)), [Shard(0)], whole.shape
        )
        return decode_manifest(
            piece({"w": local, "lr": 0.1, "r": Replicated(whole[:2])}, place_of(rank, world))[2]
        )

    first = piece(state(0, world) | {"r": Replicated(whole[:2])}, place_of(0, world))[0]
    receipts = [replace(first, rank=rank) for rank in range(world)]
    plan = plan_restore(
        state(5000, 8192), SavedState(receipts, manifest), place_of(5000, 8192), source_rank=None
    )
    assert fetched == [0, 10_000, 10_001] and list(plan.reads) == [10_000, 10_001]
    plan = plan_restore({"r": None}, SavedState(receipts, manifest), place_of(9, world), source_rank=9)
    assert len(fetched) == 3 + 3 and len(plan.reads) == 2
