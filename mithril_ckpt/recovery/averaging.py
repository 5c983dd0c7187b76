"""Averaging gradients across replicas, in a process group that lasts one generation.

Gloo cannot cancel a collective, and a group's destructor waits for those still pending. So gradients are
reduced in buffers of our own, and a thread of its own builds the group, waits for it and drops
it. The training thread can walk away at any moment and leave all three behind.
"""

import ctypes
import os
import queue
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from mithril_ckpt.errors import UnsupportedState
from mithril_ckpt.threads import background

BUCKET_BYTES = 32 << 20
# One bucket travels while the next is filled.
_IN_FLIGHT = 2
# A collective waits as long as the slowest replica keeps making progress; the judge decides when to stop.
_COLLECTIVE_TIMEOUT = timedelta(days=1)
_CONNECT_TIMEOUT = timedelta(minutes=2)
_NCCL_POLL_S = 0.0001
_GLOO_WAIT = timedelta(seconds=0.25)
_CLOSE_PATIENCE_S = 1.0


class Interrupted(Exception):
    """The generation ended during an exchange."""


class LinkFailed(Exception):
    """The process group reported an error. It says nothing reliable about whose fault that is."""


@dataclass
class _Bucket:
    parameters: list[torch.Tensor]
    buffer: torch.Tensor
    reduced: Future[Any]


class Exchange:
    """Owns one generation's process group, which only its thread waits for. The training thread calls it.

    It connects in the background at once, so that the first step's forward pass hides the cost.
    """

    def __init__(
        self,
        open_store: Callable[[], dist.Store],
        index: int,
        size: int,
        device: torch.device,
        wait: Callable[[Future[Any]], bool],
        outdated: Callable[[], bool],
    ) -> None:
        """`wait` blocks until a future is done, or returns false to give up. Our thread asks `outdated`."""
        self._size = size
        self._device = device
        self._wait, self._outdated = wait, outdated
        self._group: Any = None
        self._abandoned = self._aborted = self._closing = False
        self._free: dict[torch.dtype, list[torch.Tensor]] = {}
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = background("mithril-exchange", self._serve)
        self._connected = self._submit(lambda: self._connect(open_store(), index) if size > 1 else None)

    def average(self, parameters: Sequence[torch.Tensor]) -> None:
        """Replace each gradient by its mean. If this raises, the gradients are garbage.

        A gradient that only some replicas have counts as zero on the others; one that none has stays None.
        """
        if self._size == 1:
            return
        self._result(self._connected)
        pending: deque[_Bucket] = deque()
        with torch.no_grad():
            for members in _buckets(parameters):
                if len(pending) == _IN_FLIGHT:
                    self._land(pending.popleft())
                pending.append(self._launch(members))
            while pending:
                self._land(pending.popleft())

    def abandon(self) -> None:
        self._abandoned = True
        self._free.clear()
        self._jobs.put(None)

    def close(self) -> None:
        """End the thread even if a peer is stuck: one that wakes in torch as Python exits aborts it."""
        self.abandon()
        if not self.ended(_CLOSE_PATIENCE_S):
            self._closing = True
            self.ended(_CLOSE_PATIENCE_S)

    def ended(self, timeout_s: float = 0.0) -> bool:
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def _launch(self, parameters: list[torch.Tensor]) -> _Bucket:
        sizes = [_local(parameter).numel() for parameter in parameters]
        count = sum(sizes) + len(parameters)
        buffer = self._borrow(_local(parameters[0]).dtype, count)
        *spans, present = buffer[:count].split([*sizes, len(parameters)])
        for parameter, span in zip(parameters, spans, strict=True):
            if parameter.grad is None:
                span.zero_()
            else:
                gradient = _gradient(parameter)
                # Dividing first keeps a sum of half-precision gradients in range.
                torch.div(gradient.to(self._device), self._size, out=span.view(gradient.shape))
        present.copy_(torch.tensor([parameter.grad is not None for parameter in parameters]))
        used = buffer[:count]
        options = dist.AllreduceOptions()
        options.timeout = _COLLECTIVE_TIMEOUT
        try:
            work = self._group.allreduce([torch.view_as_real(used) if used.is_complex() else used], options)
        except RuntimeError as error:
            raise LinkFailed(str(error)) from error
        return _Bucket(parameters, buffer, self._submit(lambda: self._finish(work)))

    def _land(self, bucket: _Bucket) -> None:
        work = self._result(bucket.reduced)
        try:
            work.wait()  # It is complete; on CUDA this orders our stream after it.
        except RuntimeError as error:  # NCCL counts a failed collective as complete, and raises only here.
            raise LinkFailed(str(error).partition("\n")[0]) from error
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
        free = self._free.get(dtype)
        if free and (buffer := free.pop()).numel() >= count:
            return buffer
        return torch.empty(count, dtype=dtype, device=self._device)

    def _result(self, future: Future[Any]) -> Any:
        if not self._wait(future):
            raise Interrupted
        if (error := future.exception()) is not None:
            raise error
        return future.result()

    def _submit(self, job: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((job, future))
        return future

    def _serve(self) -> None:
        while (item := self._jobs.get()) is not None:
            try:
                item[1].set_result(item[0]())
            except Exception as error:
                item[1].set_exception(LinkFailed(str(error).partition("\n")[0]))
        self._abort()
        self._group = None  # Closes its sockets, which frees any replica still blocked on this one.

    def _abort(self) -> None:
        if self._group is not None and self._device.type == "cuda" and not self._aborted:
            self._aborted = True
            self._group.abort()

    def _connect(self, store: dist.Store, index: int) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = _COLLECTIVE_TIMEOUT  # On a timeout, NCCL's watchdog would end the process.
            self._group = dist.ProcessGroupNCCL(store, index, self._size, options)
            self._group.eager_connect_single_device(self._device)
        elif (host := os.environ.get("MITHRIL_HOST")) and "GLOO_SOCKET_IFNAME" not in os.environ:
            gloo: Any = dist.ProcessGroupGloo
            settings = gloo._Options()
            settings._timeout = _CONNECT_TIMEOUT
            settings._devices = [gloo.create_device(hostname=host)]
            self._group = gloo(store, index, self._size, settings)
        else:
            self._group = dist.ProcessGroupGloo(store, index, self._size, _CONNECT_TIMEOUT)

    def _finish(self, work: dist.Work) -> dist.Work:
        if self._device.type == "cuda":
            while not work.is_completed():  # NCCL's wait does not block the host.
                # The training thread may be unable to say so: loading a kernel or freeing memory waits for
                # the device, and with it for this collective.
                if self._abandoned or self._outdated():
                    self._abort()
                    raise RuntimeError("the generation has ended")
                time.sleep(_NCCL_POLL_S)
            return work
        while not work.is_completed():
            if self._closing:  # Never to be destroyed, since the group's destructor would wait too.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._group, work)))
                break
            with suppress(RuntimeError):  # A timeout, or a failure, which `_land` raises again.
                work.wait(_GLOO_WAIT)
        return work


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
