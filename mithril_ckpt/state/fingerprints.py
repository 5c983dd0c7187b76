"""Fingerprints of tensors whose bytes are not stored. docs/reference/manifest.md specifies them.

Each element is mixed with its position in the whole tensor, and the results are summed. So the fingerprints
of the shards add up to that of the whole, however it is cut. The sums are taken on the tensor's own device.
"""

from collections.abc import Iterable, Iterator
from math import prod
from typing import NamedTuple

import torch

from mithril_ckpt._native import crc32c
from mithril_ckpt.format.boxes import Shape
from mithril_ckpt.state.host_bytes import memory_of
from mithril_ckpt.state.tensors import bytes_of

_MASK = (1 << 64) - 1
# SplitMix64's increment, and the shift and multiplier of each of its rounds.
_GAMMA = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The dozen passes over these stay in a core's cache. With any more, torch would wake its threads for each
# pass, which is a hundred times slower while other processes have the cores.
_ELEMENTS_ON_HOST = (1 << 15) - 1
_ELEMENTS_AT_ONCE = 1 << 22


class Sums(NamedTuple):
    """Of the mixed elements, and of their squares, modulo 2**64."""

    plain: int = 0
    squares: int = 0

    @classmethod
    def parse(cls, text: str) -> "Sums":
        return cls(int(text[:16], 16), int(text[16:], 16))

    @classmethod
    def total(cls, added: Iterable["Sums"], less: Iterable["Sums"] = ()) -> "Sums":
        terms = [(0, 0), *added, *((-plain, -squares) for plain, squares in less)]
        return cls(*(sum(column) & _MASK for column in zip(*terms, strict=True)))

    def __str__(self) -> str:
        return f"{self.plain:016x}{self.squares:016x}"


def fingerprint(box: torch.Tensor, offset: Shape, whole: Shape) -> Sums:
    """Of a plain tensor that lies at `offset` in one of the shape `whole`."""
    box = box.detach().resolve_conj().resolve_neg()
    if box.element_size() == 16:
        box, offset, whole = torch.view_as_real(box), (*offset, 0), (*whole, 2)
    steps = [_GAMMA * prod(whole[dim + 1 :]) for dim in range(len(whole))]
    limit = _ELEMENTS_ON_HOST if box.is_cpu else _ELEMENTS_AT_ONCE
    sums = torch.zeros(2, dtype=torch.int64, device=box.device)
    for slab, at in slabs(box.view(_INTEGERS[box.element_size()]), offset, limit):
        mixed = slab.to(torch.int64, memory_format=torch.contiguous_format, copy=True)
        mixed += _positions(slab, _GAMMA + sum(a * step for a, step in zip(at, steps, strict=True)), steps)
        spare = torch.empty_like(mixed)
        for shift, multiplier in _ROUNDS:
            # torch shifts the sign in, and its unsigned integers have no arithmetic.
            mixed ^= torch.bitwise_right_shift(mixed, shift, out=spare).bitwise_and_(_MASK >> shift)
            if multiplier > 1:
                mixed *= _signed(multiplier)
        sums += torch.stack((mixed.sum(), torch.mul(mixed, mixed, out=spare).sum()))
    return Sums.total([Sums(*sums.tolist())])


def checksum(box: torch.Tensor) -> int:
    """The CRC32C of a plain tensor's bytes in C order."""
    crc = 0
    for slab, _ in slabs(box.detach(), (0,) * box.ndim, _ELEMENTS_AT_ONCE):
        crc = crc32c(memory_of(slab if slab.is_cpu else bytes_of(slab).cpu()), crc)
    return crc


def _signed(number: int) -> int:
    return (number + (1 << 63) & _MASK) - (1 << 63)


def _positions(slab: torch.Tensor, first: int, steps: list[int]) -> torch.Tensor | int:
    positions: torch.Tensor | int = _signed(first)
    for dim, length in enumerate(slab.shape):
        if length > 1:
            along = torch.arange(length, device=slab.device).mul_(_signed(steps[dim]))
            positions = along.view(-1, *[1] * (slab.ndim - dim - 1)) + positions
    return positions


def slabs(box: torch.Tensor, offset: Shape, limit: int) -> Iterator[tuple[torch.Tensor, Shape]]:
    """Views of at most `limit` elements, in C order, with their offsets."""
    if box.numel() <= limit:
        yield box, offset
        return
    dim, length = next((dim, length) for dim, length in enumerate(box.shape) if length > 1)
    rows = max(1, limit * length // box.numel())
    for start in range(0, length, rows):
        moved = (*offset[:dim], offset[dim] + start, *offset[dim + 1 :])
        yield from slabs(box.narrow(dim, start, min(rows, length - start)), moved, limit)
