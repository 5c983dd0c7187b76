"""Proves a backend on a device before any checkpoint depends on it."""

import numpy as np
import torch

from mithril_ckpt import _cuda
from mithril_ckpt.snapshot.backends import CopyBackend, UploadPlan
from mithril_ckpt.snapshot.copy_plan import locate, make_plan
from mithril_ckpt.snapshot.runtime import Runtime
from mithril_ckpt.tiers.shared_memory import Region, slot_bytes_for

# With `expandable_segments`, torch maps memory in pieces of this size at most. A longer copy spans two.
MAPPING_BYTES = 20 << 20
_GRID_BYTES = 1 << 20
# (start, nbytes) in the grid: packed pieces that need each access width, and a direct copy.
_SPANS = [(0, 4096), (4104, 1000), (5124, 100), (5302, 70), (5401, 33), (8192, 200_001)]


def self_check(backend: CopyBackend, driver: _cuda.Device, runtime: Runtime, device: torch.device) -> None:
    """Sends a pattern both ways, through every kind of copy. Raises RuntimeError if torch disagrees."""
    spans = [*_SPANS, (_GRID_BYTES // 2, MAPPING_BYTES + _GRID_BYTES // 2)]
    # A generator of our own: a checkpoint must not move the trainer's.
    pattern = torch.from_numpy(np.random.default_rng(0).integers(0, 256, sum(spans[-1]), np.uint8))
    expected = [view.contiguous().view(-1).view(torch.uint8) for view in _views(pattern, spans)]
    sizes = np.array([len(part) for part in expected], np.int64)
    padded = sizes + -sizes % 64
    offsets = np.cumsum(padded) - padded
    stream = runtime.current_stream(device)
    region = Region.allocate(slot_bytes_for(int(padded.sum())))
    try:
        pin = driver.pin(region.view)
    except _cuda.DriverError:
        pin = None  # Slots will fail to pin too, and say so. The copies must be right regardless.
    try:
        sources = _views(runtime.to_device(pattern, device), spans)
        backend.download(make_plan(sources, locate(sources), offsets), region.view, stream).wait()
        image = torch.frombuffer(region.view, dtype=torch.uint8)
        for part, offset in zip(expected, offsets, strict=True):
            if not torch.equal(image[offset : offset + len(part)], part):
                raise RuntimeError("the self-check read wrong bytes from the device")
        del sources  # The card may have room for only one pattern.

        wanted = ~pattern
        targets = [runtime.to_device(wanted, device)]
        runs = np.array([(0, start, offsets[i], n) for i, (start, n) in enumerate(spans)], np.int64)
        backend.upload(UploadPlan(targets, locate(targets).addresses, runs), region.view, stream).wait()
        for start, nbytes in spans:
            wanted[start : start + nbytes] = pattern[start : start + nbytes]
        if not torch.equal(runtime.to_host(targets[0]), wanted):
            raise RuntimeError("the self-check wrote wrong bytes to the device")
    finally:
        del pin
        region.close()


def _views(data: torch.Tensor, spans: list[tuple[int, int]]) -> list[torch.Tensor]:
    grid = data[:_GRID_BYTES].view(torch.int32).view(16, 128, 128)
    strided = [grid[:5, :33, :7].permute(2, 0, 1), grid[:, ::9]]
    return [data[start : start + n] for start, n in spans] + strided
