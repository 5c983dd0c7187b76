"""Fingerprints are what docs/reference/manifest.md says, and those of shards add up."""

import pytest
import torch

from mithril_ckpt._native import crc32c
from mithril_ckpt.state import fingerprints
from mithril_ckpt.state.fingerprints import Sums, checksum, fingerprint

MASK = 2**64 - 1
DTYPES = [torch.bool, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


def raw(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def by_the_manual(tensor):
    data, size, mixed = raw(tensor), min(8, tensor.element_size()), []
    for index in range(len(data) // size):
        word = int.from_bytes(data[index * size :][:size], "little", signed=True)
        x = (word + (index + 1) * 0x9E3779B97F4A7C15) & MASK
        x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & MASK
        x = ((x ^ x >> 27) * 0x94D049BB133111EB) & MASK
        mixed.append(x ^ x >> 31)
    return f"{sum(mixed) & MASK:016x}{sum(x * x for x in mixed) & MASK:016x}"


def whole(tensor):
    return fingerprint(tensor, (0,) * tensor.ndim, tuple(tensor.shape))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (1, 1), (23,), (3, 1, 4, 5)])
def test_it_follows_the_manual_in_any_order_and_in_any_slabs(dtype, shape, monkeypatch):
    monkeypatch.setattr(fingerprints, "_ELEMENTS_ON_HOST", 3)
    monkeypatch.setattr(fingerprints, "_ELEMENTS_AT_ONCE", 7)
    tensor = (
        (torch.randn(shape[::-1]) * 3)
        .round()
        .to(dtype)
        .permute(*range(len(shape))[::-1], *[()] * (not shape))
    )
    before = raw(tensor)
    assert str(whole(tensor)) == by_the_manual(tensor)
    assert checksum(tensor) == crc32c(before)
    assert raw(tensor) == before


def test_the_first_word_of_zero_is_splitmix64s_first_output():
    assert whole(torch.zeros(1)).plain == 0xE220A8397B1DCDAF


def test_shards_add_up_and_moved_or_negated_values_show():
    tensor = torch.randn(9, 7)
    corners = [(0, 0, 4, 7), (4, 0, 9, 3), (4, 3, 9, 7)]
    shards = [fingerprint(tensor[a:c, b:d], (a, b), (9, 7)) for a, b, c, d in corners]
    assert Sums.total(shards) == whole(tensor) == Sums.parse(str(whole(tensor)))
    others = [tensor.flip(0), tensor.flip(1), -tensor, tensor.t().reshape(9, 7), tensor.roll(1)]
    assert len({whole(one) for one in (tensor, *others)}) == 6
