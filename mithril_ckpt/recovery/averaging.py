"""Averaging gradients across replicas, over a link that lasts one generation.

Gradients are reduced in buffers of our own, and a thread of its own connects the link, waits for it and
closes it. So the training thread can walk away at any moment and leave all three behind.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from mithril_ckpt.errors import UnsupportedState
from mithril_ckpt.recovery import libnccl
from mithril_ckpt.recovery.gloo_link import GlooLink
from mithril_ckpt.recovery.nccl_link import NcclLink
from mithril_ckpt.recovery.worker import Worker

BUCKET_BYTES = 32 << 20
# One bucket travels while the next is filled.
_IN_FLIGHT = 2
_FINISH_PATIENCE_S = 1.0


class Interrupted(Exception):
    """The generation ended during an exchange."""


class LinkFailed(Exception):
    """The link reported an error. It says nothing reliable about whose fault that is."""


class Link(Protocol):
    """The training thread calls `allocate` and `begin_sum`, and the exchange's thread all else."""

    close_patience_s: float

    def connect(self, store: dist.Store) -> None: ...

    def allocate(self, dtype: torch.dtype, count: int) -> torch.Tensor: ...

    def begin_sum(self, tensor: torch.Tensor) -> Callable[[], None]:
        """The result returns once `tensor` holds the sum over the replicas."""

    def close(self) -> None: ...


@dataclass
class _Bucket:
    parameters: list[torch.Tensor]
    buffer: torch.Tensor
    reduced: Future[str | None]


class Exchange:
    """Owns one generation's link, which only its thread waits for. The training thread calls it."""

    def __init__(
        self,
        open_store: Callable[[], dist.Store],
        index: int,
        size: int,
        device: torch.device,
        wait: Callable[[Future[Any]], bool],
        outdated: Callable[[], bool],
        earlier: Sequence["Exchange"] = (),
        parameters: Sequence[torch.Tensor] = (),
    ) -> None:
        """`wait` blocks until a future is done, or returns false to give up. Our thread asks `outdated`.

        It starts to connect at once, or on a GPU when the `earlier` exchanges have freed their memory.
        There it also warms up for the buckets that `parameters` make.
        """
        self._size, self._wait = size, wait
        self._abandoned = self._closing = False
        self._followed: bool = False
        self._free: dict[torch.dtype, list[torch.Tensor]] = {}
        self._link: Link
        if device.type == "cuda" and (nccl := libnccl.library()):
            # An abort can hang, and then is waited for only once.
            workers = [exchange._worker for exchange in earlier if not exchange._followed]
            for exchange in earlier:
                exchange._followed = True
            self._link = NcclLink(
                nccl,
                index,
                size,
                device,
                max((sum(_local(p).nbytes for p in bucket) for bucket in _buckets(parameters)), default=0),
                over=lambda: self._abandoned or outdated(),
                earlier_freed=lambda: all(worker.ended() for worker in workers),
            )
        else:
            self._link = GlooLink(index, size, lambda: self._closing)
        self._worker: Worker = Worker("mithril-exchange")
        self._connected = self._worker.submit(lambda: self._link.connect(open_store()) if size > 1 else None)

    def make_way(self) -> None:
        """Call before the generation's first step. Gloo goes on connecting behind it, but NCCL must not.

        The step would take the memory that was freed for NCCL, and its own collectives could deadlock with
        those of the warm-up.
        """
        if isinstance(self._link, NcclLink):
            self._await(self._connected)

    def average(self, parameters: Sequence[torch.Tensor]) -> None:
        """Replace each gradient by its mean. If this raises, the gradients are garbage.

        A gradient that only some replicas have counts as zero on the others; one that none has stays None.
        """
        if self._size == 1:
            return
        self._await(self._connected)
        pending: deque[_Bucket] = deque()
        try:
            with torch.no_grad():
                for members in _buckets(parameters):
                    if len(pending) == _IN_FLIGHT:
                        self._land(pending.popleft())
                    pending.append(self._launch(members))
                while pending:
                    self._land(pending.popleft())
        except torch.OutOfMemoryError as error:  # The replica is sound, and so is the step that it holds.
            raise LinkFailed(str(error).partition("\n")[0]) from None

    def abandon(self) -> None:
        if not self._abandoned:
            self._abandoned = True
            self._free.clear()
            self._worker.submit(self._link.close)
            self._worker.end()

    def close(self) -> None:
        """End the thread even if a peer is stuck: one that wakes in torch as Python exits aborts it."""
        self.abandon()
        if not self.ended(_FINISH_PATIENCE_S):
            self._closing = True
            self.ended(self._link.close_patience_s)

    def ended(self, timeout_s: float = 0.0) -> bool:
        return self._worker.ended(timeout_s)

    def _launch(self, parameters: list[torch.Tensor]) -> _Bucket:
        sizes = [_local(parameter).numel() for parameter in parameters]
        count = sum(sizes) + len(parameters)
        buffer = self._borrow(_local(parameters[0]).dtype, count)
        *spans, present = buffer[:count].split([*sizes, len(parameters)])
        for parameter, span in zip(parameters, spans, strict=True):
            if parameter.grad is None:
                span.zero_()
            # Dividing first keeps a sum of half-precision gradients in range.
            elif (gradient := _gradient(parameter)).device == span.device:
                torch.div(gradient, self._size, out=span.view(gradient.shape))
            else:  # On its own device, since a CPU rounds a quotient in another way than a GPU.
                span.view(gradient.shape).copy_(gradient.div_(self._size))
        present.copy_(torch.tensor([parameter.grad is not None for parameter in parameters]))
        used = buffer[:count]
        try:
            finish = self._link.begin_sum(torch.view_as_real(used) if used.is_complex() else used)
        except RuntimeError as error:
            raise LinkFailed(str(error)) from error
        return _Bucket(parameters, buffer, self._worker.submit(finish))

    def _land(self, bucket: _Bucket) -> None:
        self._await(bucket.reduced)
        sizes = [_local(parameter).numel() for parameter in bucket.parameters]
        *spans, present = bucket.buffer[: sum(sizes) + len(sizes)].split([*sizes, len(sizes)])
        for index, (parameter, span) in enumerate(zip(bucket.parameters, spans, strict=True)):
            if parameter.grad is None:
                if not present[index]:
                    continue
                parameter.grad = torch.empty_like(parameter)
            gradient = _gradient(parameter)
            gradient.copy_(span.view(gradient.shape))
        self._free.setdefault(bucket.buffer.dtype, []).append(bucket.buffer)

    def _borrow(self, dtype: torch.dtype, count: int) -> torch.Tensor:
        if free := self._free.get(dtype):
            if free[-1].numel() >= count:
                return free.pop()
            free.pop()  # First, so that its memory can be part of the larger one.
        return self._link.allocate(dtype, count)

    def _await(self, future: Future[str | None]) -> None:
        if not self._wait(future):
            raise Interrupted
        if (failure := future.result()) is not None:
            raise LinkFailed(failure)


def device_for(parameters: Sequence[torch.Tensor]) -> torch.device:
    """Where gradients are reduced: NCCL serves a CUDA device, and Gloo all else through host memory."""
    devices = (_local(parameter).device for parameter in parameters)
    return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def _gradient(parameter: torch.Tensor) -> torch.Tensor:
    assert parameter.grad is not None
    if parameter.grad.layout is not torch.strided:
        raise UnsupportedState(
            f"The parameter of shape {tuple(parameter.shape)} has a sparse gradient, which replicas cannot "
            "average. Build its module with sparse=False."
        )
    return _local(parameter.grad)


def _buckets(parameters: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    filling: dict[torch.dtype, tuple[list[torch.Tensor], int]] = {}
    for parameter in parameters:
        local = _local(parameter)
        members, nbytes = filling.get(local.dtype, ([], 0))
        if members and nbytes + local.nbytes > BUCKET_BYTES:
            yield members
            members, nbytes = [], 0
        members.append(parameter)
        filling[local.dtype] = (members, nbytes + local.nbytes)
    yield from (members for members, _ in filling.values())
