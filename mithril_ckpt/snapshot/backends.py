"""The two ways to copy between an accelerator and host memory: the native CUDA code, and torch.

Both work on a side stream, behind whatever the given stream holds at the time of the call.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from mithril_ckpt import _cuda
from mithril_ckpt.snapshot.copy_plan import NO_LAYOUTS, CopyPlan, Table
from mithril_ckpt.snapshot.runtime import Pairs, Runtime, Stream

# A slot is pinned in parts of this size, and the driver refuses a copy that spans two.
PIN_BYTES = 256 << 20
AT_ONCE = 0.0  # In place of a rate: enqueue the whole copy now.


class UploadPlan(NamedTuple):
    targets: Sequence[torch.Tensor]
    addresses: Table  # Of the targets.
    runs: Table  # Rows of (target, offset in it, position in host memory, nbytes), already checked.


class NativeBackend:
    def __init__(self, device: _cuda.Device, *, batched: bool) -> None:
        self._device, self._batched = device, batched
        self.description = f"native CUDA, {'batched' if batched else 'single'} copies"

    def download(
        self, plan: CopyPlan, memory: memoryview, after: Stream, bytes_per_s: float = AT_ONCE
    ) -> "Transfer":
        stream, keep = after.cuda_stream, plan.storages()
        return self._device.transfer(
            memory, plan.runs, plan.layouts, stream, False, self._batched, PIN_BYTES, bytes_per_s, keep
        )

    def upload(self, plan: UploadPlan, memory: memoryview, after: Stream) -> "Transfer":
        stream, runs = after.cuda_stream, plan.runs[:, 1:].copy()
        runs[:, 0] += plan.addresses[plan.runs[:, 0]]
        return self._device.transfer(
            memory, runs, NO_LAYOUTS, stream, True, self._batched, PIN_BYTES, AT_ONCE, plan.targets
        )


class TorchBackend:
    def __init__(self, runtime: Runtime, device: torch.device, reason: str) -> None:
        self._runtime, self._device = runtime, device
        self._stream = runtime.new_stream(device)
        self.description = f"torch copies ({reason})"

    def download(
        self, plan: CopyPlan, memory: memoryview, after: Stream, bytes_per_s: float = AT_ONCE
    ) -> "Transfer":
        """Everything is enqueued at once, whatever the rate."""
        image = torch.frombuffer(memory, dtype=torch.uint8)
        sources = [tensor.detach() for tensor in plan.tensors]

        def pairs() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
            for source, (_, position, nbytes) in zip(sources, plan.runs.tolist(), strict=True):
                packed, at, stop = self._pack(source), position, position + nbytes
                while at < stop:
                    count = min(stop - at, PIN_BYTES - at % PIN_BYTES)
                    yield image[at : at + count], _bytes_of(packed, at - position, count)
                    at += count

        return self._start(pairs(), after, (sources, image))

    def upload(self, plan: UploadPlan, memory: memoryview, after: Stream) -> "Transfer":
        image = torch.frombuffer(memory, dtype=torch.uint8)
        pairs = (
            (_bytes_of(plan.targets[target], offset, nbytes), image[position : position + nbytes])
            for target, offset, position, nbytes in plan.runs.tolist()
        )
        return self._start(pairs, after, (plan.targets, image))

    def _pack(self, tensor: torch.Tensor) -> torch.Tensor:
        """In row-major order: on its device or, if that is full, in host memory, which blocks the host."""
        try:
            return self._runtime.contiguous(tensor)
        except torch.OutOfMemoryError:
            shape, strides = tensor.shape, tensor.stride()
            extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            return tensor.as_strided((extent,), (1,)).cpu().as_strided(shape, strides).contiguous()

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
