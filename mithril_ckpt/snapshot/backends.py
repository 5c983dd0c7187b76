"""The two ways to copy between an accelerator and host memory: the native CUDA code, and torch.

Both work on a side stream, behind whatever the given stream holds at the time of the call.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Protocol

import torch

from mithril_ckpt import _cuda
from mithril_ckpt.snapshot.copy_plan import NO_LAYOUTS, CopyPlan, Table
from mithril_ckpt.snapshot.runtime import Runtime, Stream

Pairs = Iterator[tuple[torch.Tensor, torch.Tensor]]


class Transfer(Protocol):
    """Enqueued copies. It keeps their memory alive until they end, even if it is dropped."""

    def gate(self) -> object | None:
        """What lets checksums follow the copies as they land, if anything."""

    def guard(self, stream: Stream) -> None: ...

    def done(self) -> bool: ...

    def wait(self) -> None:
        """Raises RuntimeError if the device failed."""


class CopyBackend(Protocol):
    description: str

    def download(self, plan: CopyPlan, memory: memoryview, after: Stream) -> Transfer: ...

    def upload(
        self,
        targets: Sequence[torch.Tensor],
        addresses: Table,
        runs: Table,
        memory: memoryview,
        after: Stream,
    ) -> Transfer:
        """`runs` has rows (target, offset in it, position in `memory`, nbytes), already checked."""


class NativeBackend:
    def __init__(self, device: _cuda.Device, *, batched: bool) -> None:
        self._device, self._batched = device, batched
        self.description = f"native CUDA, {'batched' if batched else 'single'} copies"

    def download(self, plan: CopyPlan, memory: memoryview, after: Stream) -> Transfer:
        return self._start(memory, plan.runs, plan.layouts, after, False, plan.storages())

    def upload(
        self,
        targets: Sequence[torch.Tensor],
        addresses: Table,
        runs: Table,
        memory: memoryview,
        after: Stream,
    ) -> Transfer:
        located = runs[:, 1:].copy()
        located[:, 0] += addresses[runs[:, 0]]
        return self._start(memory, located, NO_LAYOUTS, after, True, targets)

    def _start(
        self, memory: memoryview, runs: Table, layouts: Table, after: Stream, upload: bool, keep: object
    ) -> Transfer:
        return _NativeTransfer(
            self._device.transfer(memory, runs, layouts, after.cuda_stream, upload, self._batched, keep)
        )


class _NativeTransfer:
    def __init__(self, transfer: _cuda.Transfer) -> None:
        self._transfer = transfer

    def done(self) -> bool:
        return self._transfer.done()

    def gate(self) -> object:
        return self._transfer.gate()

    def guard(self, stream: Stream) -> None:
        self._transfer.guard(stream.cuda_stream)

    def wait(self) -> None:
        self._transfer.wait()


class TorchBackend:
    def __init__(self, runtime: Runtime, device: torch.device, reason: str) -> None:
        self._runtime, self._device = runtime, device
        self._stream = runtime.new_stream(device)
        self.description = f"torch copies ({reason})"

    def download(self, plan: CopyPlan, memory: memoryview, after: Stream) -> Transfer:
        image = torch.frombuffer(memory, dtype=torch.uint8)
        sources = [tensor.detach() for tensor in plan.tensors]
        pairs = (
            (image[position : position + nbytes].view(source.dtype).view(source.shape), source)
            for source, (_, position, nbytes) in zip(sources, plan.runs.tolist(), strict=True)
        )
        return self._start(pairs, after, (sources, image))

    def upload(
        self,
        targets: Sequence[torch.Tensor],
        addresses: Table,
        runs: Table,
        memory: memoryview,
        after: Stream,
    ) -> Transfer:
        image = torch.frombuffer(memory, dtype=torch.uint8)
        pairs = (
            (_bytes_of(targets[target], offset, nbytes), image[position : position + nbytes])
            for target, offset, position, nbytes in runs.tolist()
        )
        return self._start(pairs, after, (targets, image))

    def _start(self, pairs: Pairs, after: Stream, keep: object) -> Transfer:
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


def _bytes_of(tensor: torch.Tensor, offset: int, nbytes: int) -> torch.Tensor:
    """A view that autograd and inference mode know nothing about."""
    start = int(tensor.storage_offset()) * tensor.element_size() + offset
    empty = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return empty.set_(tensor.untyped_storage(), start, (nbytes,), (1,))
