"""Converts floating-point values on their way from a window into a tensor, on the thread that read them."""

import ctypes
from dataclasses import dataclass
from functools import cache

import torch

# The packed and the exponent-only formats mean nothing without their scales.
FLOATS = frozenset(
    {torch.float64, torch.float32, torch.float16, torch.bfloat16}
    | {torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz}
)
# Up to this many elements, torch copies on the calling thread. Past it, each reader would start a team.
_SERIAL_ELEMENTS = 32768
_SIGNED = {2: torch.int16, 4: torch.int32}


@dataclass
class Cast:
    """A sink's target that was saved in another dtype. Its runs count bytes of that one."""

    tensor: torch.Tensor
    saved: torch.dtype
    overflowed: bool = False  # Whether a finite value became infinite or NaN, or was clamped.

    def convert(self, source: int, destination: int, count: int) -> bool:
        """Between two addresses on the host. True if a value overflowed."""
        old, new = _at(source, count, self.saved), _at(destination, count, self.tensor.dtype)
        torch._foreach_copy_(new.split(_SERIAL_ELEMENTS), old.split(_SERIAL_ELEMENTS))
        if torch.finfo(new.dtype).max >= torch.finfo(old.dtype).max or _is_surely_finite(new):
            return False
        wide, lost = old.double(), ~new.float().isfinite()
        if new.dtype is torch.float8_e4m3fn:  # Which some versions of torch clamp to.
            lost |= wide.abs() > torch.finfo(new.dtype).max
        return bool((wide.isfinite() & lost).any())


def _at(address: int, count: int, dtype: torch.dtype) -> torch.Tensor:
    """A view that autograd knows nothing about, even of memory that is read-only."""
    return torch.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype=dtype)


def _is_surely_finite(values: torch.Tensor) -> bool:
    """Read as integers, the largest signed one is the top positive value, and the unsigned the negative."""
    size = values.element_size()
    if size not in _SIGNED:
        return False
    bits, largest = values.view(_SIGNED[size]).numpy(), _largest_bits(values.dtype)
    return int(bits.max()) <= largest and int(bits.view(f"u{size}").max()) <= largest | 1 << 8 * size - 1


@cache
def _largest_bits(dtype: torch.dtype) -> int:
    return int(torch.tensor(torch.finfo(dtype).max, dtype=dtype, device="cpu").view(_SIGNED[dtype.itemsize]))
