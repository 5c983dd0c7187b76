"""Shards given by offset: any tiling comes back in any other, and a faulty one never completes."""

import json
from math import prod
from types import SimpleNamespace

import msgspec
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import mithril_ckpt as mc
from mithril_ckpt.recovery import private_state
from mithril_ckpt.state.capture import Capturer
from mithril_ckpt.state.place import Place
from tests.support.commands import mithril_json
from tests.support.runs import close_run, open_run
from tests.support.saved_images import ALONE, Images, judge, piece, piece_of, place_of, save, save_ranks

F32 = torch.float32


def numbered(*shape):
    return torch.arange(1.0, prod(shape) + 1).reshape(shape)


def box(whole, offset, shape):
    return whole[tuple(slice(at, at + size) for at, size in zip(offset, shape, strict=True))]


def rows(whole, start, stop, **options):
    return mc.Shards(whole.shape, F32).add(whole[start:stop].clone(), (start, 0), **options)


def flat_share(whole, rank, world, fill=1):
    """As ZeRO-3 cuts it: equal runs, padded at the end. With the run itself."""
    size = -(-whole.numel() // world)
    padded = torch.cat([whole.flatten() * fill, torch.full((size * world - whole.numel(),), -1.0)])
    run = padded[rank * size : (rank + 1) * size].clone()
    return mc.Shards(whole.shape, F32).add_flat(run, rank * size), run


def images_of(states):
    return Images([piece(state, place_of(rank, len(states))) for rank, state in enumerate(states)])


@st.composite
def tilings(draw, shape):
    """A world size, and runs of flattened boxes that fill `shape`, each with its holders."""
    world, boxes, parts = draw(st.integers(1, 4)), [((0,) * len(shape), shape)], []
    for _ in range(draw(st.integers(0, 4)) if shape else 0):
        offset, size = boxes.pop(draw(st.integers(0, len(boxes) - 1)))
        dim = draw(st.integers(0, len(shape) - 1))
        cut = draw(st.integers(0, size[dim]))
        for start, length in (0, cut), (cut, size[dim] - cut):
            moved = (offset, offset[dim] + start), (size, length)
            boxes.append(tuple((*old[:dim], new, *old[dim + 1 :]) for old, new in moved))
    for offset, size in boxes:
        cut = draw(st.none() | st.integers(0, prod(size)))
        for run in [None] if cut is None else [(0, cut), (cut, prod(size))]:
            parts.append((offset, size, run, draw(st.sets(st.integers(0, world - 1), min_size=1))))
    return world, parts


def held_by(rank, parts, whole):
    shards, tensors = mc.Shards(whole.shape, F32), []
    for offset, size, run, holders in parts:
        if rank in holders:
            tensor = box(whole, offset, size).clone()
            if run:
                tensor = tensor.flatten()[slice(*run)]
                shards.add_flat(tensor, run[0], within=(offset, size), holders=holders)
            else:
                tensor = tensor[0] if size[:1] == (1,) else tensor
                shards.add(tensor, offset, holders=holders)
            tensors.append(tensor)
    return shards, tensors


@settings(max_examples=120, deadline=None)
@given(st.data(), st.lists(st.integers(1, 5), max_size=3).map(tuple))
def test_any_tiling_is_stored_once_and_comes_back_in_any_other(data, shape):
    whole, (world, parts), later = numbered(*shape), data.draw(tilings(shape)), data.draw(tilings(shape))
    images = save_ranks([{"w": held_by(rank, parts, whole)[0]} for rank in range(world)])
    assert sum(map(images.stored_bytes, range(world))) == whole.nbytes
    assert torch.equal(images.load()["w"], whole)
    for size, tiling in (world, parts), later:
        for rank in range(size):
            shards, tensors = held_by(rank, tiling, torch.zeros(shape))
            images.restore({"w": shards}, place_of(rank, size))
            assert all(map(torch.equal, tensors, held_by(rank, tiling, whole)[1]))


@pytest.mark.parametrize(
    "spans",
    [
        [(0, 2), (3, 6)],
        [(0, 4), (3, 6)],
        [(1, 3), (3, 6)],
        [(0, 3), (3, 5)],
        [(0, 3), (0, 0)],
        [(0, 3), (2, 5)],  # As many elements as the whole has.
    ],
)
def test_a_hole_or_an_overlap_does_not_balance(spans):
    assert not images_of([{"w": rows(numbered(6, 2), *span)} for span in spans]).balanced


def test_holders_must_all_have_the_box_and_ranks_must_agree_on_the_whole():
    whole = numbered(1, 2)  # One row, so one holder stores nothing.
    for absent in (0, 1):
        states = [{"w": rows(whole, 0, 1, holders=[0, 1])} for _ in range(2)]
        assert images_of(states).balanced
        states[absent] = {}
        assert not images_of(states).balanced
    assert not images_of([{"w": rows(numbered(4, 2), 0, 2)}, {"w": rows(numbered(5, 2), 2, 4)}]).balanced
    with pytest.raises(mc.UnsupportedState, match=r"rank 0 has a part of state\['w'\], but is not among"):
        save({"w": rows(whole, 0, 1, holders=[1, 2])})


def test_a_restore_reads_few_manifests_of_many():
    whole, world = numbered(64, 50), 64
    images = save_ranks([{"w": flat_share(whole, rank, world)[0]} for rank in range(world)])
    for size, rank, most in (64, 41, 1), (32, 20, 5), (80, 50, 4):
        shards, run = flat_share(whole, rank, size, fill=0)
        images.restore({"w": shards}, place_of(rank, size))
        assert torch.equal(run, flat_share(whole, rank, size)[1]) and len(images.fetched) <= most
    far = [
        {"w": rows(whole, rank % 32 * 2, rank % 32 * 2 + 2, holders=[rank % 32, rank % 32 + 32])}
        for rank in range(64)
    ]
    images = save_ranks(far)
    images.restore(far[3], place_of(3, 64))
    assert images.fetched == [3, 35] and images.stored_bytes(3) == images.stored_bytes(35) == 200


def test_plain_tensors_and_shards_restore_into_each_other_strided_or_cast():
    whole = numbered(4, 6)
    columns = torch.zeros(3, 4, dtype=torch.bfloat16).T
    state = {"w": mc.Shards((4, 6), torch.bfloat16).add(columns, (0, 3))}
    with pytest.raises(mc.StateMismatch, match="is bfloat16, but float32 was saved"):
        save({"w": whole}).restore(state)
    save({"w": whole}).restore(state, cast=True)
    assert torch.equal(columns, whole[:, 3:].bfloat16())
    halves = [{"w": mc.Shards((4, 6), F32).add(whole[:, at : at + 3], (0, at))} for at in (0, 3)]
    save_ranks(halves).restore(state := {"w": torch.zeros(4, 6)}, place_of(1, 2))
    assert torch.equal(state["w"], whole)


def test_another_shape_is_a_mismatch_unless_it_is_padding():
    images, part = save({"w": rows(numbered(5, 2), 0, 5)}), torch.full((4, 2), 9.0)
    with pytest.raises(mc.StateMismatch, match=r"has the shape \(8, 2\), but \(5, 2\) was saved"):
        images.restore({"w": mc.Shards((8, 2), F32).add(part, (4, 0))})
    with pytest.raises(mc.StateMismatch, match="no plain tensor was saved"):
        save({"w": 3}).restore({"w": mc.Shards((8, 2), F32).add(part, (4, 0))})
    assert (part == 9).all()
    images.restore({"w": mc.Shards((8, 2), F32, padded=True).add(part, (4, 0))})
    assert part.tolist() == [[9, 10], [0, 0], [0, 0], [0, 0]]
    images.restore({"w": mc.Shards((4, 2), F32, padded=True).add(part, (0, 0))})
    assert torch.equal(part, numbered(4, 2))


def test_one_object_under_two_keys_is_stored_once_beside_other_ties():
    whole, plain = numbered(4, 2), numbered(3)
    halves = [rows(whole, 0, 2), rows(whole, 2, 4)]
    images = save_ranks([{"in": half, "a": plain, "out": half, "b": plain} for half in halves])
    loaded = images.load()
    assert loaded["in"] is loaded["out"] and torch.equal(loaded["out"], whole) and loaded["a"] is loaded["b"]
    assert images.stored_bytes(0) == whole.nbytes // 2 + plain.nbytes
    images.restore({"out": mc.Shards((4, 2), F32).add(part := torch.zeros(2, 2), (1, 0))})
    assert torch.equal(part, whole[1:3])


def test_a_rank_without_parts_has_no_say_in_ties():
    whole, nothing = numbered(4, 2), mc.Shards((4, 2), F32)
    apart = save_ranks([{"a": nothing, "b": nothing}, {"a": rows(whole, 0, 4), "b": rows(-whole, 0, 4)}])
    assert torch.equal(apart.load()["b"], -whole)
    halves = [dict.fromkeys("ab", rows(whole, at, at + 2)) for at in (0, 2)]
    assert torch.equal(save_ranks([{"a": nothing, "b": nothing}, *halves]).load()["b"], whole)


def test_a_replica_rewinds_its_own_shards_and_refuses_them_inside_an_object():
    parts = [numbered(1, 2), numbered(1, 2)]
    shards = mc.Shards((2, 2), F32).add(parts[0], (0, 0)).add(parts[1], (1, 0))
    capturer = private_state.Capturer({"buffer": shards})
    before = capturer.capture()
    parts[0] += 5
    capturer.apply(before)
    assert torch.equal(parts[0], numbered(1, 2))
    holder = SimpleNamespace(state_dict=lambda: {"w": shards}, load_state_dict=print)
    with pytest.raises(mc.UnsupportedState, match="Shards inside a private value"):
        private_state.Capturer({"object": holder}).capture()


def test_stages_with_keys_of_their_own_are_one_dict():
    def stage(names, fill):
        return {f"{name}.w": rows(numbered(2, 2) * fill * ord(name), 0, 2) for name in names}

    stages = [[stage("a", 1), stage("c", 1) | {"c.note": "text"}], [stage("b", 1)]]
    images = save_ranks([{"model": mc.Merged(parts)} for parts in stages])
    assert images.load()["model"].keys() == {"a.w", "b.w", "c.w", "c.note"}
    for place in place_of(1, 2), ALONE:
        live = {"a.w": torch.zeros(2, 2), "c.note": None}
        images.restore({"model": mc.Merged([live])}, place)
        assert live["c.note"] == "text" and torch.equal(live["a.w"], numbered(2, 2) * ord("a"))
    with pytest.raises(mc.StateMismatch, match=r"\['d.w'\] is not in the checkpoint"):
        images.restore({"model": mc.Merged([stage("d", 0)])})
    with pytest.raises(mc.UnsupportedState, match=r"two values named 'a\.w'"):
        save({"model": mc.Merged([stage("a", 1), stage("a", 2)])})


def test_each_save_takes_the_parts_as_they_are_then():
    capturer, part = Capturer(ALONE, False), numbered(1, 2)
    shards = mc.Shards((2, 2), F32).add(part, (0, 0))
    assert not Images([piece_of(capturer.capture({"w": shards}))]).balanced
    shards.add(numbered(2), (1, 0))
    for value in (5.0, 6.0):
        part.data = torch.full((1, 2), value)
        assert Images([piece_of(capturer.capture({"w": shards}))]).load()["w"].tolist() == [
            [value] * 2,
            [1, 2],
        ]
    part.data = torch.zeros(0)
    with pytest.raises(mc.UnsupportedState, match="since it was added"):
        capturer.capture({"w": shards})


def test_what_an_optimizer_steps_is_checked_and_may_wait():
    flat = torch.zeros(100, requires_grad=True)
    optimizer, flat.data[70] = torch.optim.SGD([flat]), float("inf")
    for stepped_by, fault in (optimizer, "state['w']"), (None, ""):
        state = {"w": mc.Shards((10, 10), F32, stepped_by=stepped_by).add_flat(flat, 0)}
        capture = Capturer(ALONE, True).capture(state)
        assert judge(capture) == fault
        assert (capture.optimizers, len(capture.deferred.tensors)) == (([optimizer], 1) if fault else ([], 0))


def test_replicas_split_what_is_stepped_and_keep_the_rest_apart():
    optimizer, whole = torch.optim.SGD([torch.zeros(1)]), numbered(4, 2)

    def state(replica, rank, fill=1):
        half = whole[rank * 2 : rank * 2 + 2] * fill
        trained = mc.Shards((4, 2), F32, stepped_by=optimizer).add(half, (rank * 2, 0))
        return {"trained": trained, "own": rows(whole + replica, rank * 2, rank * 2 + 2)}

    places = [Place((0, 1), rank, replica, 2, True) for replica in (0, 1) for rank in (0, 1)]
    pieces = [piece(state(place.replica_index, place.local_rank), place) for place in places]
    pieces[0] = (msgspec.structs.replace(pieces[0][0], members=(0, 1)), *pieces[0][1:])
    images = Images(pieces)
    assert images.balanced and sum(map(images.stored_bytes, range(4))) == 3 * whole.nbytes
    images.restore(live := {"trained": torch.zeros(4, 2), "own": torch.zeros(4, 2)}, places[2], source_rank=2)
    assert torch.equal(live["trained"], whole) and torch.equal(live["own"], whole + 1)


def test_a_reader_that_does_not_know_shards_is_told_to_upgrade():
    manifest = json.loads(save({"w": rows(numbered(2, 2), 0, 2)}).manifests[0])
    assert (manifest["version"], manifest["required"]) == (2, ["shards"])


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: mc.Shards(4, F32), "shape must be whole numbers"),
        (lambda: mc.Shards((4,), "float32"), "dtype must be"),
        (lambda: mc.Shards((4,), F32, stepped_by=[]), "stepped_by must be a torch optimizer"),
        (lambda: mc.Shards((4,), F32).add(torch.zeros(2), (3,)), r"\(2,\) at \(3,\) does not fit"),
        (lambda: mc.Shards((4,), F32).add(torch.zeros(2), (-1,)), "offset must be"),
        (lambda: mc.Shards((4,), F32).add(torch.zeros(2, 1), (0,)), "does not fit"),
        (lambda: mc.Shards((4, 2), F32).add(torch.zeros(2, 2), (0,)), "does not fit"),
        (lambda: mc.Shards((4,), F32).add(torch.zeros(2).double(), (0,)), "a part is torch.float64"),
        (lambda: mc.Shards((4,), F32).add([1.0], (0,)), "not a list"),
        (lambda: mc.Shards((4,), F32).add(torch.zeros(2), (0,), holders=1), "holders must be a list"),
        (lambda: mc.Shards((4,), F32).add_flat(torch.zeros(2, 1), 0), "one dimension"),
        (lambda: mc.Shards((4,), F32).add_flat(torch.zeros(2), 0.5), "start must be"),
    ],
)
def test_bad_arguments_are_named(build, cause):
    with pytest.raises(mc.InvalidArgument, match=cause):
        build()


def test_shards_are_not_per_rank():
    with pytest.raises(mc.UnsupportedState, match=r"take it out of mc\.PerRank"):
        save({"w": mc.PerRank(rows(numbered(2, 2), 0, 2))})


WHOLE = numbered(301, 7)


def save_flat(me, step, hole=False):
    shards, _ = flat_share(WHOLE * step, dist.get_rank(), dist.get_world_size() + hole)
    copied = mc.Shards(WHOLE.shape, F32).add(WHOLE, (0, 0), holders=range(dist.get_world_size()))
    try:
        me.ckpt.save(step, {"w": shards, "copied": copied}).wait("remote")
    except mc.CheckpointError as error:
        return str(error)


def restore_as_dtensor(me):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    columns = dist.tensor.zeros(WHOLE.shape, device_mesh=mesh, placements=[dist.tensor.Shard(1)])
    shards, run = flat_share(WHOLE, dist.get_rank(), dist.get_world_size(), fill=0)
    restored = me.ckpt.restore({"w": columns, "copied": shards})
    assert torch.equal(columns.full_tensor(), WHOLE)
    assert torch.equal(run, flat_share(WHOLE, dist.get_rank(), dist.get_world_size())[1])
    return restored


def test_real_ranks_resume_from_memory_on_a_mesh_and_a_step_with_a_hole_is_refused(tmp_path, launch):
    job = launch.job("aab")
    job.call(open_run, tmp_path)
    assert job.call(save_flat, 1) == [None] * 3
    assert all("mc.Shards leave a hole" in error for error in job.call(save_flat, 2, hole=True))
    job.kill()
    job = launch.job("ab")
    job.call(open_run, tmp_path)
    for restored in job.call(restore_as_dtensor):
        assert restored.step == 1 and restored.bytes_by_tier.keys() <= {"memory", "peer"}
    job.call(close_run)
    assert torch.equal(mc.load(tmp_path)["w"], WHOLE)
    assert (mc.open_zarr(tmp_path)["w"][100:200, 2:] == WHOLE[100:200, 2:].numpy()).all()
    assert [one["stored"] for one in mithril_json("inspect", tmp_path)["tensors"]] == ["sharded"] * 2
