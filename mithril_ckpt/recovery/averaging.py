"""Averaging gradients across replicas, over a link that lasts one generation.

Gradients are reduced in buffers of our own, and a thread of its own connects the link, waits for it and
closes it. So the training thread can walk away at any moment and leave all three behind.

Every replica makes the same sums in the same order, whatever its own backward pass did:

    Sums            Which                                              When
    Early buckets   Those that the last step's flags settled on        In the backward pass, else in `average`
    Flags           Who has which gradient; which early bucket has     In `average`
                    changed since; when each bucket was ready
    Late buckets    The others, then the early ones that changed       In `average`, two at a time

There are early buckets only if some replica overlapped the last step, so a generation's first step has none.
They are held until the flags are in. If the parameters have changed by then, all buckets are late.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist

from mithril_ckpt.recovery import libnccl
from mithril_ckpt.recovery.buckets import (
    Bucket,
    all_finite,
    as_real,
    lay_out,
    local,
    partial_axes,
    separate_gradients,
)
from mithril_ckpt.recovery.gloo_link import GlooLink
from mithril_ckpt.recovery.nccl_link import NcclLink
from mithril_ckpt.recovery.overlap import Overlap
from mithril_ckpt.recovery.worker import Worker

BUCKET_BYTES = 32 << 20
# One bucket travels while the next is filled.
_IN_FLIGHT = 2
# A bucket that has changed after leaving in so many steps in a row no longer leaves early.
_MOST_REPEATS = 3
_FINISH_PATIENCE_S = 1.0
_MANY = 1 << 20  # More than there are replicas, so that one flag can hold a count of them and a sum.


class Interrupted(Exception):
    """The generation ended during an exchange."""


class LinkFailed(Exception):
    """The link reported an error. It says nothing reliable about whose fault that is."""


class Link(Protocol):
    """The training thread or autograd's calls `allocate` and `begin_sum`, and the exchange's all else."""

    close_patience_s: float

    def connect(self, store: dist.Store) -> None: ...

    def allocate(self, dtype: torch.dtype, count: int) -> torch.Tensor: ...

    def begin_sum(self, tensor: torch.Tensor) -> Callable[[], None]:
        """The result returns once `tensor` holds the sum over the replicas."""

    def close(self) -> None: ...


class Load(Protocol):
    """What fills one buffer of `count` words, and takes their sums."""

    count: int

    def pack(self, words: torch.Tensor) -> None: ...

    def unpack(self, words: torch.Tensor) -> None: ...


@dataclass
class _Sum:
    buffer: torch.Tensor  # Of which the first `count` values are summed.
    count: int
    done: Future[str | None]


@dataclass
class _Flags:
    changed: list[float]  # By bucket: on how many replicas it changed after it had left.
    ready_at: list[float]  # By bucket: later is larger. All are zero if no replica overlapped.
    had: dict[int, int]  # The `partial_axes` of each gradient that any replica has, by its parameter's id.
    finite: bool  # This rank's own.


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
        self._size, self._device, self._wait = size, device, wait
        self._contributors, self._contributes = size, True
        self._parameters = list(parameters)
        self._buckets = lay_out(parameters, BUCKET_BYTES)
        self._early: list[int] = []  # Indices of buckets, in the order in which they leave.
        self._sent: list[_Sum] = []  # The first so many of those.
        self._repeats: Counter[int] = Counter()
        self._overlap: Overlap | None = None
        self._usual_calls: dict[int, int] = {}
        self._failure: str | None = None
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
                max((bucket.count * bucket.dtype.itemsize for bucket in self._buckets), default=0),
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

    def set_contributors(self, count: int, *, contributes: bool) -> None:
        """From the next step on, the mean is over `count` replicas. The others only receive it."""
        self._contributors, self._contributes = count, contributes

    @contextmanager
    def overlapping(self) -> Iterator[None]:
        """Around a step's last backward pass. It waits for nobody, and leaves any fault to `average`."""
        if self._size == 1 or self._abandoned or not self._contributes or self._overlap:
            yield
            return
        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None

        def send(bucket: Bucket) -> bool:
            try:
                # torch keeps memory apart by stream, and the training stream's is what the pass is freeing.
                with torch.cuda.stream(stream) if stream else nullcontext():
                    buffer = self._borrow(bucket.dtype, bucket.count)
                self._sent.append(self._launch(bucket, buffer))
            except torch.OutOfMemoryError:
                return False
            except LinkFailed as error:
                self._failure = str(error)
            return self._failure is None

        early = [self._buckets[index] for index in self._early]
        self._overlap = Overlap(early, self._usual_calls, self._device)
        with self._overlap.following(self._parameters, send):
            yield

    def average(self, parameters: Sequence[torch.Tensor]) -> bool:
        """Replace each gradient by its mean, and say whether this rank's own were all finite.

        A gradient that only some replicas have counts as zero on the others; one that none has stays None.
        If this raises, the gradients are garbage.
        """
        if self._size == 1:
            return not self._contributes or bool(all_finite(parameters))
        self._await(self._connected)
        if self._failure is not None:
            raise LinkFailed(self._failure)
        try:
            return self._average(parameters)
        except torch.OutOfMemoryError as error:  # The replica is sound, and so is the step that it holds.
            raise LinkFailed(str(error).partition("\n")[0]) from None
        finally:
            self._sent, self._overlap = [], None

    def sum_words(self, loads: Iterable[Load]) -> None:
        """Sum something other than gradients, as int64."""

        def land() -> None:
            load, summed = travelling.popleft()
            self._await(summed.done)
            load.unpack(summed.buffer[: summed.count])
            self._release(summed.buffer)

        travelling: deque[tuple[Load, _Sum]] = deque()
        self._await(self._connected)
        for load in loads:
            buffer = self._borrow(torch.int64, load.count)
            load.pack(buffer[: load.count])
            travelling.append((load, self._sum(buffer, load.count)))
            if len(travelling) == _IN_FLIGHT:
                land()
        while travelling:
            land()

    def abandon(self) -> None:
        if not self._abandoned:
            self._abandoned = True
            self._free, self._sent, self._overlap = {}, [], None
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

    def _average(self, parameters: Sequence[torch.Tensor]) -> bool:
        def send_late() -> None:
            while late and len(travelling) < _IN_FLIGHT:
                travelling.append((late[0], self._send(late.popleft())))

        self._adopt(parameters)
        changed = self._changed()
        separate_gradients(parameters)
        self._sent += [self._send(index) for index in self._early[len(self._sent) :]]
        flags = self._send_flags(changed)
        late = deque(sorted(set(range(len(self._buckets))) - set(self._early)))
        travelling: deque[tuple[int, _Sum]] = deque()
        send_late()
        finite = all_finite(parameters if self._contributes else ())
        for each in self._sent:  # One by one, since each wait shows that this rank is at work.
            self._await(each.done)
        agreed = self._read_flags(flags, finite)
        for index in self._early:
            if agreed.changed[index]:
                self._release(self._sent.pop(0).buffer)
                self._repeats[index] += 1
                late.append(index)
            else:
                self._land(index, self._sent.pop(0), agreed.had)
                self._repeats[index] = 0
        send_late()
        while travelling:
            self._land(*travelling.popleft(), agreed.had)
            send_late()
        # The last is ready only as the pass ends. It travels while the others are unpacked.
        order = sorted(range(len(self._buckets)), key=agreed.ready_at.__getitem__)[:-1]
        self._early = [i for i in order if self._repeats[i] < _MOST_REPEATS] if any(agreed.ready_at) else []
        return agreed.finite

    def _adopt(self, parameters: Sequence[torch.Tensor]) -> None:
        buckets = lay_out(parameters, BUCKET_BYTES)
        if [(b.dtype, b.count) for b in buckets] != [(b.dtype, b.count) for b in self._buckets]:
            # Another replica may have sent any of the early buckets.
            for index in self._early[len(self._sent) :]:
                bucket = self._buckets[index]
                self._sent.append(self._sum(self._borrow(bucket.dtype, bucket.count).zero_(), bucket.count))
            for each in self._sent:
                self._await(each.done)
            self._early, self._sent, self._repeats, self._free = [], [], Counter(), {}
        if self._sent and list(map(id, parameters)) != list(map(id, self._parameters)):
            self._overlap = None  # It has followed other parameters.
        self._parameters, self._buckets = list(parameters), buckets

    def _changed(self) -> set[int]:
        """The buckets that left in the backward pass, and no longer hold what the gradients do."""
        sent, overlap = self._early[: len(self._sent)], self._overlap
        return {index for index in sent if not (overlap and overlap.unchanged(self._buckets[index]))}

    def _send_flags(self, changed: set[int]) -> _Sum:
        gradients = [parameter.grad if self._contributes else None for parameter in self._parameters]
        flags = [
            *(index in changed for index in range(len(self._buckets))),
            *(self._overlap.ready_at(bucket) if self._overlap else 0 for bucket in self._buckets),
            *(0 if gradient is None else 1 + _MANY * partial_axes(gradient) for gradient in gradients),
        ]
        buffer = self._borrow(torch.float64, len(flags) + 1)  # With room for one that is not summed.
        buffer[: len(flags)].copy_(torch.tensor(flags, dtype=torch.float64, device="cpu"), non_blocking=True)
        return self._sum(buffer, len(flags))

    def _read_flags(self, flags: _Sum, finite: torch.Tensor) -> _Flags:
        self._await(flags.done)
        flags.buffer[flags.count].copy_(finite)
        *sums, was_finite = flags.buffer[: flags.count + 1].tolist()  # The step's one wait for the device.
        self._release(flags.buffer)
        count = len(self._buckets)
        totals = zip(self._parameters, map(int, sums[2 * count :]), strict=True)
        had = {id(parameter): total // _MANY // (total % _MANY) for parameter, total in totals if total}
        return _Flags(sums[:count], sums[count : 2 * count], had, bool(was_finite))

    def _send(self, index: int) -> _Sum:
        bucket = self._buckets[index]
        return self._launch(bucket, self._borrow(bucket.dtype, bucket.count))

    def _launch(self, bucket: Bucket, buffer: torch.Tensor) -> _Sum:
        if self._contributes:
            bucket.pack(buffer[: bucket.count], self._contributors)
        else:
            buffer[: bucket.count].zero_()
        return self._sum(buffer, bucket.count)

    def _sum(self, buffer: torch.Tensor, count: int) -> _Sum:
        try:
            finish = self._link.begin_sum(as_real(buffer[:count]))
        except RuntimeError as error:
            raise LinkFailed(str(error)) from error
        return _Sum(buffer, count, self._worker.submit(finish))

    def _land(self, index: int, summed: _Sum, had: dict[int, int]) -> None:
        self._await(summed.done)
        self._buckets[index].unpack(summed.buffer[: summed.count], had)
        self._release(summed.buffer)

    def _borrow(self, dtype: torch.dtype, count: int) -> torch.Tensor:
        free = self._free.get(dtype, [])
        for position in range(len(free)):
            # Early buckets are all held at once, so there a larger one would be memory lost.
            if free[position].numel() == count or (free[position].numel() > count and not self._early):
                return free.pop(position)
        if not self._early:
            del free[-1:]  # First, so that its memory can be part of the larger one.
        return self._link.allocate(dtype, count)

    def _release(self, buffer: torch.Tensor) -> None:
        free = self._free.setdefault(buffer.dtype, [])
        free.append(buffer)
        free.sort(key=torch.numel)
        if isinstance(self._link, NcclLink):  # torch's cache lends the rest to the next forward pass.
            del free[:-_IN_FLIGHT]

    def _await(self, future: Future[str | None]) -> None:
        if not self._wait(future):
            raise Interrupted
        if (failure := future.result()) is not None:
            raise LinkFailed(failure)


def device_for(parameters: Sequence[torch.Tensor]) -> torch.device:
    """Where gradients are reduced: NCCL serves a CUDA device, and Gloo all else through host memory."""
    devices = (local(parameter).device for parameter in parameters)
    return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))
