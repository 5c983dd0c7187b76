"""The layout of parity, with the real kernel on arrays."""

import random
from itertools import combinations

import numpy as np
import pytest

from mithril_ckpt.format.parity import LAYERS, UNIT_BYTES, ParityGroup, Segment
from mithril_ckpt.format.pieces import Geometry, Receipt, SharedPart, SnapshotId
from mithril_ckpt.tiers.parity import add_up


def receipt(rank, blocks, part_units=0):
    parts = (SharedPart(part_units * UNIT_BYTES, UNIT_BYTES),) if part_units else ()
    return Receipt(
        "0" * 32, SnapshotId(1, 0, 1), rank, 99, Geometry(blocks * 4096, 4096, 4096), 1, 0, 0, 0, (), parts
    )


def summed(nbytes, terms, images):
    target = bytearray(b"\xff" * nbytes)
    add_up(memoryview(target), 0, terms, lambda one, start, stop: [memoryview(images[one.rank])[start:stop]])
    return target


@pytest.mark.parametrize(("size", "losses"), [(2, 1), (3, 2), (5, 1), (5, 2), (6, 3)])
def test_any_losses_within_the_limit_are_rebuilt_from_uneven_nodes(size, losses):
    rng, numbers = random.Random(size), iter(range(99))
    group = ParityGroup(tuple(tuple(next(numbers) for _ in range(1 + at % 2)) for at in range(size)), losses)
    receipts = {
        r: receipt(r, rng.choice([1, 63, 200]), rng.choice([0, 3])) for node in group.ranks for r in node
    }
    images = {rank: np.random.default_rng(rank).bytes(one.nbytes) for rank, one in receipts.items()}
    for layer in LAYERS:
        nbytes, rows = group.row_bytes(layer, receipts), {}

        def cells(sources, layer=layer):
            return [(s, factor) for at, c, factor in sources for s in group.cell(at, c, layer, receipts)]

        for at in range(size):
            for row in range(losses):
                rows[at, row] = receipt(100 + len(rows), 1)
                images[rows[at, row].rank] = summed(nbytes, cells(group.sources(at, row)), images)
        for lost in combinations(range(size), losses):
            left = set(range(size)).difference(lost)
            gone = [rank for at in lost for rank in group.ranks[at]]
            held = {rank: image for rank, image in images.items() if rank not in gone}
            assert {rank for at in left for rank in group.wards(at)} >= set(gone)
            for column in range(group.columns):
                known, parity = group.recipe(lost[0], column, left, left)
                assert {at for at, _, _ in parity} <= left
                terms = [(Segment(rows[at, row], 0, nbytes, 0), factor) for at, row, factor in parity]
                cell = summed(nbytes, cells(known) + terms, held)
                for one, start, stop, offset in group.cell(lost[0], column, layer, receipts):
                    assert cell[offset : offset + stop - start] == images[one.rank][start:stop]


def test_segments_cover_each_image_once():
    group, receipts = ParityGroup(((0,), (1,), (2,), (3,)), 1), {0: receipt(0, 300, 7)}
    spans = [
        s[1:3] for layer in LAYERS for column in range(3) for s in group.cell(0, column, layer, receipts)
    ]
    assert [start for start, _ in spans] == [0, *(stop for _, stop in spans[:-1])]
    assert spans[-1][1] == receipts[0].nbytes


def test_one_loss_too_many_cannot_be_rebuilt():
    group, left = ParityGroup(tuple((rank,) for rank in range(8)), 2), set(range(3, 8))
    assert not group.can_rebuild(0, left, left)
    assert group.can_rebuild(0, left | {2}, left | {2})
    assert group.can_rebuild(0, set(range(1, 8)), set(range(2, 8)))


def test_one_row_is_a_plain_xor():
    group = ParityGroup(tuple((rank,) for rank in range(255)), 1)
    assert {factor for _, _, factor in group.sources(7, 0)} == {1}
