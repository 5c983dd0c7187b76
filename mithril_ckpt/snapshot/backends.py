"""The two ways to copy between an accelerator and host memory: the native CUDA code, and torch.

Both work on a side stream, behind whatever the given stream holds at the time of the call.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from mithril_ckpt import _cuda
from mithril_ckpt.snapshot.copy_plan import NO_LAYOUTS, CopyPlan, Table, locate, make_plan
from mithril_ckpt.snapshot.runtime import Pairs, Runtime, Stream
from mithril_ckpt.tiers.shared_memory import Region

_PATTERN_BYTES = 1 << 20
# (start, nbytes): two direct copies, and packed pieces that need each access width.
_SPANS = [(0, 4096), (4104, 1000), (5124, 100), (5302, 70), (5401, 33), (8192, 200_001), (262_144, 262_144)]


class UploadPlan(NamedTuple):
    targets: Sequence[torch.Tensor]
    addresses: Table  # Of the targets.
    runs: Table  # Rows of (target, offset in it, position in host memory, nbytes), already checked.


class NativeBackend:
    def __init__(self, device: _cuda.Device, *, batched: bool) -> None:
        self._device, self._batched = device, batched
        self.description = f"native CUDA, {'batched' if batched else 'single'} copies"

    def download(self, plan: CopyPlan, memory: memoryview, after: Stream) -> "Transfer":
        stream, keep = after.cuda_stream, plan.storages()
        return self._device.transfer(memory, plan.runs, plan.layouts, stream, False, self._batched, keep)

    def upload(self, plan: UploadPlan, memory: memoryview, after: Stream) -> "Transfer":
        stream, runs = after.cuda_stream, plan.runs[:, 1:].copy()
        runs[:, 0] += plan.addresses[plan.runs[:, 0]]
        return self._device.transfer(memory, runs, NO_LAYOUTS, stream, True, self._batched, plan.targets)


class TorchBackend:
    def __init__(self, runtime: Runtime, device: torch.device, reason: str) -> None:
        self._runtime, self._device = runtime, device
        self._stream = runtime.new_stream(device)
        self.description = f"torch copies ({reason})"

    def download(self, plan: CopyPlan, memory: memoryview, after: Stream) -> "Transfer":
        image = torch.frombuffer(memory, dtype=torch.uint8)
        sources = [tensor.detach() for tensor in plan.tensors]
        pairs = (
            (image[position : position + nbytes].view(source.dtype).view(source.shape), source)
            for source, (_, position, nbytes) in zip(sources, plan.runs.tolist(), strict=True)
        )
        return self._start(pairs, after, (sources, image))

    def upload(self, plan: UploadPlan, memory: memoryview, after: Stream) -> "Transfer":
        image = torch.frombuffer(memory, dtype=torch.uint8)
        pairs = (
            (_bytes_of(plan.targets[target], offset, nbytes), image[position : position + nbytes])
            for target, offset, position, nbytes in plan.runs.tolist()
        )
        return self._start(pairs, after, (plan.targets, image))

    def _start(self, pairs: Pairs, after: Stream, keep: object) -> "Transfer":
        if self._stream is None:
            self._runtime.copy(self._device, pairs, None)
            return _TorchTransfer(None, None)
        self._stream.wait_stream(after)
        try:
            self._runtime.copy(self._device, pairs, self._stream)
        finally:
            # After an error this is dropped, and so waits for the copies that were enqueued.
            transfer = _TorchTransfer(self._runtime.record(self._device, self._stream), keep)
        return transfer


class _TorchTransfer:
    """Has the methods of `_cuda.Transfer`, but no gate by which checksums could follow the copies."""

    def __init__(self, event: torch.Event | None, keep: object) -> None:
        self._event, self._keep, self._owner = event, keep, os.getpid()

    def done(self) -> bool:
        try:
            return (event := self._event) is None or event.query()
        except RuntimeError:
            return True  # `wait` reports it.

    def gate(self) -> None:
        return None

    def guard(self, stream: Stream) -> None:
        if (event := self._event) is not None:
            stream.wait_event(event)

    def wait(self) -> None:
        if (event := self._event) is not None:
            event.synchronize()
            self._event = self._keep = None

    def __del__(self) -> None:
        if self._owner == os.getpid():
            with suppress(RuntimeError):
                self.wait()


CopyBackend = NativeBackend | TorchBackend
# Enqueued copies. They keep their memory alive until they end, even if this is dropped.
# `wait` raises RuntimeError if the device failed.
Transfer = _cuda.Transfer | _TorchTransfer


def hold_back(stream: Stream, transfer: Transfer) -> None:
    """Makes the stream, but not the host, wait for the transfer."""
    transfer.guard(stream if isinstance(transfer, _TorchTransfer) else stream.cuda_stream)


def _bytes_of(tensor: torch.Tensor, offset: int, nbytes: int) -> torch.Tensor:
    """A view that autograd and inference mode know nothing about."""
    start = int(tensor.storage_offset()) * tensor.element_size() + offset
    empty = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return empty.set_(tensor.untyped_storage(), start, (nbytes,), (1,))


def self_check(backend: CopyBackend, driver: _cuda.Device, runtime: Runtime, device: torch.device) -> None:
    """Sends a pattern both ways, through every kind of copy. Raises RuntimeError if torch disagrees."""
    # A generator of our own: a checkpoint must not move the trainer's.
    pattern = torch.from_numpy(np.random.default_rng(0).integers(0, 256, _PATTERN_BYTES, np.uint8))
    expected = [view.contiguous().view(-1).view(torch.uint8) for view in _views(pattern)]
    sizes = np.array([len(part) for part in expected], np.int64)
    padded = sizes + -sizes % 64
    offsets = np.cumsum(padded) - padded
    stream = runtime.current_stream(device)
    region = Region.allocate(2 * _PATTERN_BYTES)
    try:
        pin = driver.pin(region.view)
    except _cuda.DriverError:
        pin = None  # Slots will fail to pin too, and say so. The copies must be right regardless.
    try:
        sources = _views(runtime.to_device(pattern, device))
        backend.download(make_plan(sources, locate(sources), offsets), region.view, stream).wait()
        image = torch.frombuffer(region.view, dtype=torch.uint8)
        for part, offset in zip(expected, offsets, strict=True):
            if not torch.equal(image[offset : offset + len(part)], part):
                raise RuntimeError("the self-check read wrong bytes from the device")

        wanted = ~pattern
        targets = [runtime.to_device(wanted, device)]
        runs = np.array([(0, start, offsets[i], n) for i, (start, n) in enumerate(_SPANS)], np.int64)
        backend.upload(UploadPlan(targets, locate(targets).addresses, runs), region.view, stream).wait()
        for start, nbytes in _SPANS:
            wanted[start : start + nbytes] = pattern[start : start + nbytes]
        if not torch.equal(runtime.to_host(targets[0]), wanted):
            raise RuntimeError("the self-check wrote wrong bytes to the device")
    finally:
        del pin
        region.close()


def _views(data: torch.Tensor) -> list[torch.Tensor]:
    grid = data.view(torch.int32).view(16, 128, 128)
    strided = [grid[:5, :33, :7].permute(2, 0, 1), grid[:, ::9]]
    return [data[start : start + n] for start, n in _SPANS] + strided
