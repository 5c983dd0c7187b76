"""One generation's connection between replicas through NCCL, made so that no lost peer can hang it.

A peer that is lost often causes no error: NCCL just goes on waiting, on the host or in a kernel. And while
such a kernel runs, any CUDA call of any thread may block, since loading a kernel or freeing memory waits for
the whole device. Only an abort ends that, and NCCL allows none while another thread is in one of its calls.

    Thread          Does                                                   May block
    Training        Fills and empties buckets; never calls NCCL            On the device, until the abort
    The exchange's  Makes every NCCL call, polls, and aborts               Never while a kernel of ours runs
    The stream's    Waits for the kernel, with the GIL released            On the device, until the abort

So there is one collective at a time: starting another is a CUDA call.
"""

import ctypes
import os
import time
from collections.abc import Callable
from concurrent import futures
from functools import cache, partial

import torch
import torch.distributed as dist

from mithril_ckpt.errors import warn
from mithril_ckpt.recovery.libnccl import Communicator
from mithril_ckpt.recovery.worker import Worker

_ID_KEY, _BUCKET_KEY = "nccl id", "bucket bytes"
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.00002, 0.02
_FIRST_STORE_PAUSE_S, _LONGEST_STORE_PAUSE_S = 0.01, 1.0
_MOST_WARM_UP_BYTES = 256 << 20  # Beyond this, bandwidth alone decides NCCL's choice.
_EARLIER_PATIENCE_S = 10.0


@cache
def _stream_of(device: torch.device) -> torch.cuda.Stream:
    """torch deals out 32 streams in turn, so a new one for each generation would come to be the user's."""
    return torch.cuda.Stream(device)


class NcclLink:
    """Owns the communicator and its stream. `averaging.Link` says which thread makes which call."""

    close_patience_s = 10.0  # An abort takes a while, and CUDA must not shut down under it.

    def __init__(
        self,
        nccl: ctypes.CDLL,
        index: int,
        size: int,
        device: torch.device,
        bucket_bytes: int,
        over: Callable[[], bool],
        earlier_freed: Callable[[], bool],
    ) -> None:
        """It aborts once `over`. `earlier_freed` says whether this rank's earlier links have closed.

        `bucket_bytes` is the size of the largest sum to expect.
        """
        self._index, self._size, self._device = index, size, device
        self._bucket_bytes = bucket_bytes
        self._over, self._earlier_freed = over, earlier_freed
        self._communicator = Communicator(nccl)
        self._stream: torch.cuda.Stream | None = None
        self._stream_waiter = Worker("mithril-nccl-stream")
        if torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("NCCL_ALGO", "^NVLS")  # As torch's groups do: a switch sums in any order.

    def connect(self, store: dist.Store) -> None:
        """Returns with all that NCCL sets up lazily in place, its device memory included."""
        try:
            torch.cuda.set_device(self._device)
            self._stream_waiter.submit(partial(torch.cuda.set_device, self._device))
            if self._index == 0:
                # Its size holds for all: a spare's script may not have unfrozen the same parameters yet.
                store.set(_BUCKET_KEY, str(min(self._bucket_bytes, _MOST_WARM_UP_BYTES)))
                store.set(_ID_KEY, self._communicator.make_id())  # type: ignore[arg-type]
            self._make_room()
            self._stream = _stream_of(self._device)
            self._await_id(store)
            unique_id, bucket_bytes = store.multi_get([_ID_KEY, _BUCKET_KEY])
            self._communicator.connect(unique_id, self._index, self._size)
            self._poll(self._communicator.ready)
            self._warm_up(int(bucket_bytes))
        except BaseException:
            self.close()
            raise

    def allocate(self, dtype: torch.dtype, count: int) -> torch.Tensor:
        try:
            return torch.empty(count, dtype=dtype, device=self._device)
        except torch.OutOfMemoryError:
            pass
        warn(
            f"{self._device} has no room for a bucket of gradients, so the replicas average it through host "
            "memory, which is slower."
        )
        return torch.empty(count, dtype=dtype, device="cpu", pin_memory=True)

    def begin_sum(self, tensor: torch.Tensor) -> Callable[[], None]:
        filled = torch.cuda.current_stream(self._device).record_event()
        return partial(self._sum, tensor, filled)

    def close(self) -> None:
        stream, self._stream = self._stream, None
        self._communicator.abort()
        self._stream_waiter.end()
        if stream is not None:
            stream.synchronize()  # Until its kernel has quit, a bucket's memory is not free for other uses.
        self._stream_waiter.ended(self.close_patience_s)

    def _make_room(self) -> None:
        """NCCL allocates beside torch. It can use neither an old communicator's memory nor torch's cache."""
        deadline_s = time.monotonic() + _EARLIER_PATIENCE_S
        self._poll(lambda: self._earlier_freed() or time.monotonic() > deadline_s)
        torch.cuda.empty_cache()

    def _await_id(self, store: dist.Store) -> None:
        """The store's own wait could not be given up. Every rank of the job asks, so ever more rarely."""
        pause_s = _FIRST_STORE_PAUSE_S
        while not store.check([_ID_KEY]):
            self._pause(pause_s)
            pause_s = min(_LONGEST_STORE_PAUSE_S, pause_s * 2)

    def _pause(self, seconds: float) -> None:
        deadline_s = time.monotonic() + seconds
        self._poll(lambda: time.monotonic() > deadline_s)

    def _warm_up(self, nbytes: int) -> None:
        """NCCL picks an algorithm by size, and connects each at its first use, so this tries many."""
        self.begin_sum(self.allocate(torch.float32, 1))()  # First, since it leaves NCCL the most room.
        buffer = self.allocate(torch.float32, count := nbytes // 4)
        while count:
            self.begin_sum(buffer[:count])()
            count //= 2

    def _sum(self, tensor: torch.Tensor, filled: torch.cuda.Event) -> None:
        try:
            if (stream := self._stream) is None:
                raise RuntimeError("an earlier all-reduce failed")
            stream.wait_event(filled)
            self._communicator.all_reduce(tensor, stream.cuda_stream)
            self._poll(self._communicator.ready)
            finished = self._stream_waiter.submit(stream.synchronize)
            while not futures.wait([finished], _LONGEST_PAUSE_S).done:
                self._check_not_over()
                self._communicator.ready()  # Raises if the network has failed.
            if failure := finished.result():
                raise RuntimeError(failure)
            self._communicator.ready()
        except BaseException:
            self.close()  # Now, and not when the training thread says so: it may be waiting for the device.
            raise

    def _poll(self, ready: Callable[[], bool]) -> None:
        pause_s = _FIRST_PAUSE_S
        while not ready():
            self._check_not_over()
            time.sleep(pause_s)
            pause_s = min(_LONGEST_PAUSE_S, pause_s * 1.25)

    def _check_not_over(self) -> None:
        if self._over():
            raise RuntimeError("the generation has ended")
