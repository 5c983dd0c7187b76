"""A malformed manifest gets a named error, whatever is wrong with it."""

import copy
import json
import os
import random
from collections import Counter, defaultdict, deque, namedtuple
from functools import cache
from pathlib import Path

import google_crc32c
import numpy as np
import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

from mithril_ckpt.errors import CheckpointError, Damaged, UnsupportedFormat
from mithril_ckpt.format.manifest import block_crcs, decode_manifest
from mithril_ckpt.restore.planning.plan import plan_load
from mithril_ckpt.state.markers import RNG, Gradients, Merged, PerRank, Replicated
from mithril_ckpt.state.plain_values import decode_whole
from tests.support.meshes import mesh_seen_by, shard_of
from tests.support.saved_images import Images, piece, place_of, save_ranks


def state_of(rank):
    torch.manual_seed(0)
    model, tied = torch.nn.Linear(2, 2), torch.ones(2, 3)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    sharded = shard_of(
        torch.ones(4, 4), mesh_seen_by(rank, torch.arange(2).view(1, 2)), [Replicate(), Shard(1)]
    )
    return {
        "a": tied,
        "b": tied,
        "w": sharded,
        "r": Replicated([torch.ones(4), bytes(1 << 16)]),
        "m": Merged([model]),
        "o": Merged([optimizer]),
        "g": Gradients(model),
        "p": PerRank(rank),
        "rng": RNG(),
        "own": rank,
        "sparse": torch.eye(2).to_sparse(),
        "v": [
            2**70,
            float("nan"),
            1j,
            "\ud800",
            range(2),
            {(1, b"k"): {1}},
            deque([1], 2),
            [1] * 64,
            Counter("a"),
        ],
        "x": [
            namedtuple("P", "x")(1),
            defaultdict(list),
            np.ones(1),
            np.array(["a"]),
            np.int8(1),
            torch.Size([1]),
        ],
        "y": [np.random.default_rng(0), torch.half, torch.device("cpu")],
    }


@cache
def original():
    return save_ranks([state_of(0), state_of(1)])


def edited(edit):
    record = json.loads(original().manifests[0])
    edit(record)
    return json.dumps(record).encode()


def test_the_checksums_are_those_of_the_blocks():
    images = original()
    blocks = images.images[0].reshape(-1, images.receipts[0].geometry.block_bytes)
    want = b"".join(google_crc32c.value(block.tobytes()).to_bytes(4, "little") for block in blocks)
    assert block_crcs(images.manifests[0]) == decode_manifest(images.manifests[0]).crcs == want


def test_the_documented_example_is_what_is_written():
    page = (Path(__file__).parents[2] / "docs/reference/manifest.md").read_text()
    example = page.split("```json")[1].split("```")[0]
    assert json.loads(piece({"w": torch.zeros(2, 3), "lr": 0.1})[2]) == json.loads(example)


def test_a_newer_kind_of_value_is_not_called_damage_wherever_it_lies():
    for node in (["decimal", "1"], ["set", [["tuple", [["decimal", "1"]]]]]):
        with pytest.raises(UnsupportedFormat, match=r"\['x'\].* 'decimal'.*upgrade"):
            decode_whole(node, ("x",))


def test_unknown_fields_are_ignored():
    data = edited(lambda m: [one.update(later=[1]) for one in (m, m["entries"][0], m["spreads"][0])])
    assert decode_manifest(data).entries == decode_manifest(original().manifests[0]).entries


@pytest.mark.parametrize("read", [decode_manifest, block_crcs])
@pytest.mark.parametrize("change", [{"version": 3}, {"version": 3, "geometry": 0}, {"required": ["zstd"]}])
def test_a_newer_manifest_is_refused(read, change):
    with pytest.raises(UnsupportedFormat, match="upgrade"):
        read(edited(lambda m: m.update(change)))


@pytest.mark.parametrize(
    "edit", [lambda m: m.update(byte_order="big"), lambda m: m["entries"][0].update(dtype="float3")]
)
def test_what_this_machine_cannot_read_is_not_called_damage(edit):
    with pytest.raises(UnsupportedFormat):
        decode_manifest(edited(edit))


@pytest.mark.parametrize("read", [decode_manifest, block_crcs])
@pytest.mark.parametrize(
    "data", [b"", b"[]", b"{}", b"\xff", b'{"version":1,"required":[]}', b'{"x":' + b"[" * 1_000_000], ids=len
)
def test_what_is_no_manifest(read, data):
    with pytest.raises(Damaged):
        read(data)


@pytest.mark.parametrize(
    ("where", "change", "message"),
    [
        (None, {"version": 0}, "no version 0"),
        (None, {"crcs": "AAAA"}, "bytes of checksums"),
        (None, {"contents": [1]}, "content checksum"),
        (None, {"spreads": []}, "spread that is not there"),
        (None, {"spreads": [{"mesh": [2]}]}, "stride per axis"),
        (None, {"spreads": [{"mesh": [2**20, 2**20], "strides": [1, 1]}]}, "too large"),
        (None, {"spreads": [{"mesh": [2], "strides": [1], "cuts": [[1, 0]]}]}, "mesh axis"),
        (None, {"spreads": [{"mesh": [2], "strides": [1], "cuts": [[0, 2]]}]}, "dimension that it lacks"),
        (0, {"path": ["b"]}, "one path"),
        (0, {"path": ["a"] * 200}, "length"),
        (0, {"shape": [-1]}, ">= 0"),
        (0, {"shape": [2**40, 2**40, 0]}, "too large"),
        (0, {"boxes": []}, "not in one box"),
        (0, {"boxes": [[[0, 1], [2, 3], 0]]}, "not whole"),
        (0, {"boxes": [[[0, 0], [2, 3], 2**40]]}, "outside the image"),
        (1, {"alias": 1}, "earlier entry"),
        (1, {"shape": [6]}, "differs from its alias"),
        (2, {"line": [1, 64]}, "outside its line"),
        (2, {"boxes": [[[0], [4], 0]]}, "other dimensions"),
        (2, {"boxes": [[[0, 3], [4, 2], 0]]}, "outside its shape"),
        (2, {"boxes": [[[0, 0], [4, 2], 2**40]]}, "outside the image"),
    ],
)
def test_each_fault_is_named(where, change, message):
    with pytest.raises(Damaged, match=message):
        decode_manifest(edited(lambda m: (m if where is None else m["entries"][where]).update(change)))


@pytest.mark.parametrize("opening", ['["list",[', '["object",', '["set",['])
@pytest.mark.parametrize("depth", [400, 100_000])
def test_deep_values_are_refused(opening, depth):
    receipt, image, manifest = piece({"v": "HERE"})
    nested = opening * 3 * depth + "0" + "]" * opening.count("[") * 3 * depth
    with pytest.raises(Damaged):
        Images([(receipt, image, manifest.replace(b'"HERE"', nested.encode()))]).load()


def places_in(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from places_in(value)


ODD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**31,
    2**62,
    2**70,
    0.5,
    "",
    "O",
    "bytes",
    "tensor",
    "list",
    [],
    [[]],
    {},
    ["{"],
]


def test_fuzzed_manifests_are_planned_or_refused():
    """Run longer with MITHRIL_FUZZ_ROUNDS; the round number is the seed."""
    images, outcomes, live = original(), Counter(), state_of(0)
    for seed in range(int(os.environ.get("MITHRIL_FUZZ_ROUNDS", 500))):
        dice, rank = random.Random(seed), seed % 2
        record = json.loads(images.manifests[rank])
        places = list(places_in(record))
        for holder, key in dice.sample(places, dice.randint(1, 2)):
            donor, other = dice.choice(places)
            holder[key] = copy.deepcopy(dice.choice([dice.choice(ODD), donor[other]]))
        holder, key = dice.choice(places)
        if dice.random() < 0.3:
            del holder[key]
        fuzzed = copy.copy(images)
        fuzzed.manifests = [
            json.dumps(record).encode() if r == rank else m for r, m in enumerate(images.manifests)
        ]
        for world in (2, 3, None):
            try:
                if world is None:
                    plan = plan_load(fuzzed.saved(), None)
                else:
                    plan = fuzzed.plan(live, place_of(0, world), strict=world == 2)
                for source, runs in plan.reads.items():
                    sizes = np.array([target.nbytes for target in plan.targets])
                    assert runs.min() >= 0 and np.all(runs[:, 1] + runs[:, 3] <= sizes[runs[:, 0]])
                    assert np.all(runs[:, 2] + runs[:, 3] <= len(images.images[source]))
                if world is None:
                    images.run(plan)
                outcomes["planned"] += 1
            except CheckpointError as error:
                outcomes[type(error).__name__] += 1
            except Exception as error:
                error.add_note(f"seed {seed}")
                raise
    assert {"planned", "Damaged", "UnsupportedFormat", "StateMismatch"} <= outcomes.keys()
