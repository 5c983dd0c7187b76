"""A double of NCCL, of torch's ProcessGroupNCCL over it, and of the one card that they run on.

Tensors stay on the CPU, and ranks meet through files, so they may be threads or processes. It models:

- A blocking communicator waits inside its calls; a non-blocking one says "in progress" until it is ready.
- Rings connect inside the first collective, and take device memory then. So does the tree, which serves
  only sums of `TREE_SIZES` bytes.
- A peer that is lost causes no error, only silence, until the abort.
- A kernel runs until all ranks have come or it is aborted. Whatever waits for the device waits for it.
- Two ranks on one GPU are refused unless their NCCL_HOSTID differs.
- NCCL allocates beside torch, so memory in torch's cache is not free, and an abort is slow to free its own.
- Streams run nothing but those kernels. They note which others they were told to wait for.
- A process group reads its watchdog's settings from the environment when it is constructed.
"""

import ctypes
import itertools
import os
import tempfile
import threading
import time
import weakref
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

from mithril_ckpt.recovery import nccl_link

INIT_BYTES, RING_BYTES = 100 << 20, 200 << 20
_CUDA_ERROR, _INVALID_ARGUMENT, _INVALID_USAGE, _REMOTE_ERROR, _IN_PROGRESS = 1, 4, 5, 6, 7
_DTYPES = {4: torch.int64, 6: torch.float16, 7: torch.float32, 8: torch.float64, 9: torch.bfloat16}
TREE_BYTES, TREE_SIZES = 50 << 20, range(100_000, 300_000)
_ABORT_S = 0.2


class _Failure(Exception):
    """A result code and its detail."""


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_char * 128),)


class _Config(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int))


class CardDouble:
    def __init__(self, gpu="0", host=""):
        self.name = f"{host}/{gpu}"
        self.free, self.cached = 1 << 40, 0
        self.kernels = []
        self._lock = threading.RLock()

    def take(self, nbytes):
        with self._lock:
            if nbytes > self.free:
                raise _Failure(_CUDA_ERROR, "Cuda failure 2 'out of memory'")
            self.free -= nbytes

    def give(self, nbytes):
        with self._lock:
            self.free += nbytes

    def take_for_torch(self, tensor):
        with self._lock:
            if tensor.nbytes > self.free + self.cached:
                raise torch.OutOfMemoryError("CUDA out of memory.\nMore detail.")
            reused = min(self.cached, tensor.nbytes)
            self.cached, self.free = self.cached - reused, self.free - (tensor.nbytes - reused)
        weakref.finalize(tensor.untyped_storage(), self._cache, tensor.nbytes)
        return tensor

    def fill_cache(self):
        """As a training step leaves it."""
        with self._lock:
            self.cached, self.free = self.cached + self.free, 0

    def empty_cache(self):
        self.synchronize()
        with self._lock:
            self.cached, self.free = 0, self.free + self.cached

    def synchronize(self):
        for kernel in list(self.kernels):
            kernel.join()

    def _cache(self, nbytes):
        with self._lock:
            self.cached += nbytes


class StreamDouble:
    def __init__(self, number):
        self.cuda_stream, self.kernels, self.waited_for = number, [], set()

    def record_event(self):
        return self

    def wait_stream(self, other):
        self.waited_for |= {other, *other.waited_for}

    wait_event = wait_stream

    def synchronize(self):
        for kernel in list(self.kernels):
            kernel.join()


class CommunicatorDouble:
    """`reach(phase)` is called as it comes to "init", "rings" and each "kernel"."""

    def __init__(self, card, folder, rank, size, *, blocking, reach=lambda phase: None):
        self.card, self.folder, self.rank, self.size = card, Path(folder), rank, size
        self.blocking, self._reach = blocking, reach
        self.failure, self.aborted, self.phase, self.sums = None, False, None, 0
        self._held, self._has_rings, self._call, self._kernels = 0, False, None, []
        self.has_tree = False

    def state(self):
        if (self.folder / "broken").exists():
            self.failure = self.failure or _Failure(_REMOTE_ERROR, "Connection closed\nby remote peer")
        busy = self._call and self._call.is_alive()
        return self.failure.args[0] if self.failure else _IN_PROGRESS if busy else 0

    def init(self):
        def work():
            self._take(INIT_BYTES)
            cards = self._meet("init", self.card.name.encode())
            if len(set(cards)) < self.size:
                raise _Failure(_INVALID_USAGE, "Duplicate GPU detected")

        return self._run(work)

    def all_reduce(self, address, count, dtype, stream):
        def kernel():
            nbytes = count * dtype.itemsize
            parts = self._meet("kernel", ctypes.string_at(address, nbytes), self.sums)
            total = sum(torch.frombuffer(bytearray(part), dtype=dtype) for part in parts)
            ctypes.memmove(address, total.data_ptr(), nbytes)
            self.sums += 1

        def launch():
            if not self._has_rings:
                self._take(RING_BYTES)
                self._has_rings = self._meet("rings", b"")
            if not self.has_tree and count * dtype.itemsize in TREE_SIZES:
                self._take(TREE_BYTES)
                self.has_tree = True
            earlier = self._kernels[-1:]
            running = self._start(lambda: [*(one.join() for one in earlier), kernel()])
            for kernels in (self._kernels, self.card.kernels, stream):
                kernels.append(running)

        return _INVALID_ARGUMENT if self.state() else self._run(launch)

    def abort(self):
        assert not (self.blocking and self.state() == _IN_PROGRESS), "aborted under a blocking call"
        self.aborted = True
        for thread in filter(None, (self._call, *self._kernels)):
            thread.join()
        time.sleep(_ABORT_S)
        self.card.give(self._held)
        self._held = 0

    def _take(self, nbytes):
        self.card.take(nbytes)
        self._held += nbytes

    def _run(self, work):
        self._call = self._start(work)
        if self.blocking:
            self._call.join()
        return self.state()

    def _start(self, work):
        def guarded():
            try:
                work()
            except _Failure as failure:
                self.failure = self.failure or failure

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    def _meet(self, phase, data, number=0):
        self._reach(phase)
        files = [self.folder / f"{phase}-{number}-{rank}" for rank in range(self.size)]
        (draft := self.folder / f"draft-{self.rank}").write_bytes(data)
        draft.rename(files[self.rank])
        self.phase = phase
        while not all(file.exists() for file in files):
            if self.aborted:
                raise _Failure(_REMOTE_ERROR, "aborted")
            time.sleep(0.002)
        self.phase = None
        return [file.read_bytes() for file in files]


class NcclDouble:
    """Stands in for this process's NCCL, its process group and `torch.cuda`, until `patch` is undone."""

    def __init__(self, folder, patch, reach=lambda phase: None):
        self.folder, self.reach = folder, reach
        self.card = CardDouble(os.environ.get("CUDA_VISIBLE_DEVICES", "0"), os.environ.get("NCCL_HOSTID", ""))
        self.communicators, self.groups, self.pinned = [], [], 0
        self.allocated_on, self._patch = set(), patch
        self._streams, self._numbers = {}, itertools.count(1)
        self._error = ctypes.create_string_buffer(256)
        self.library = self._library()
        self._stand_in_for_cuda(patch)
        group = type("ProcessGroupNCCL", (ProcessGroupNCCLDouble,), {"nccl": self})
        patch.setattr(dist, "ProcessGroupNCCL", group, raising=False)
        load = ctypes.CDLL
        patch.setattr(ctypes, "CDLL", lambda path, *a, **k: self._load(path) or load(path, *a, **k))

    def make_id(self):
        return tempfile.mkdtemp(prefix="id-", dir=self.folder).rpartition("/")[2].encode()

    def join(self, unique_id, rank, size, *, blocking):
        blocking = int(os.environ.get("NCCL_COMM_BLOCKING", blocking))
        folder = self.folder / unique_id.decode()
        made = CommunicatorDouble(self.card, folder, rank, size, blocking=blocking, reach=self.reach)
        self.communicators.append(made)
        return made

    def count_reads(self):
        """Returns a list that gains each call for which the host would wait for the device."""

        def counted(name, real):
            return lambda tensor: reads.append(name) or real(tensor)

        reads = []
        for name in ("item", "tolist", "cpu", "__bool__", "__int__", "__float__"):
            self._patch.setattr(torch.Tensor, name, counted(name, getattr(torch.Tensor, name)))
        return reads

    def _load(self, path):
        return self.library if path == torch._C.__file__ else None

    def _library(self):
        """Real function pointers with the prototypes of nccl.h, so that calls are marshalled."""

        def get_id(unique_id):
            unique_id[0].internal = self.make_id()
            return 0

        def init(handle, size, unique_id, rank, config):
            if config[0].magic != 0xCAFEBEEF or config[0].size < ctypes.sizeof(_Config):
                return _INVALID_ARGUMENT
            blocking = config[0].blocking if config[0].version >= 21400 else 1
            made = self.join(unique_id.internal, rank, size, blocking=blocking)
            handle[0] = self.communicators.index(made) + 1
            return noted(made, made.init())

        def noted(communicator, result):
            if communicator.failure:
                self._error.value = communicator.failure.args[1].encode()
            return result

        def async_error(handle, state):
            communicator = self.communicators[handle - 1]
            state[0] = noted(communicator, communicator.state())
            return _INVALID_ARGUMENT if communicator.aborted else 0

        def all_reduce(source, target, count, kind, operation, handle, stream):
            if source != target or operation:
                return _INVALID_ARGUMENT
            communicator = self.communicators[handle - 1]
            result = communicator.all_reduce(target, count, _DTYPES[kind], self._streams[stream].kernels)
            return noted(communicator, result)

        def abort(handle):
            self.communicators[handle - 1].abort()
            return 0

        words = ctypes.create_string_buffer(b"error")
        pointer = c_void_p
        return SimpleNamespace(
            ncclGetUniqueId=CFUNCTYPE(c_int, POINTER(_UniqueId))(get_id),
            ncclCommInitRankConfig=CFUNCTYPE(
                c_int, POINTER(pointer), c_int, _UniqueId, c_int, POINTER(_Config)
            )(init),
            ncclCommGetAsyncError=CFUNCTYPE(c_int, pointer, POINTER(c_int))(async_error),
            ncclAllReduce=CFUNCTYPE(c_int, pointer, pointer, c_size_t, c_int, c_int, pointer, pointer)(
                all_reduce
            ),
            ncclCommAbort=CFUNCTYPE(c_int, pointer)(abort),
            ncclGetErrorString=CFUNCTYPE(pointer, c_int)(lambda _: ctypes.addressof(words)),
            ncclGetLastError=CFUNCTYPE(pointer, pointer)(lambda _: ctypes.addressof(self._error)),
        )

    def _stand_in_for_cuda(self, patch):
        def stream(device=None):
            number = next(self._numbers)
            self._streams[number] = StreamDouble(number)
            return self._streams[number]

        def current_stream(device=None):
            return getattr(chosen, "stream", default)

        @contextmanager
        def use_stream(stream):
            before, chosen.stream = current_stream(), stream
            try:
                yield
            finally:
                chosen.stream = before

        def on_card(device):
            return isinstance(device, torch.device) and device.type == "cuda"

        def empty(*args, device=None, pin_memory=False, **options):
            self.pinned += bool(pin_memory)
            if on_card(device):
                self.allocated_on.add(current_stream())
            tensor = real_empty(*args, device="cpu" if on_card(device) else device, **options)
            return self.card.take_for_torch(tensor) if on_card(device) else tensor

        def to(tensor, *args, **options):
            return tensor if args and on_card(args[0]) else real_to(tensor, *args, **options)

        real_empty, real_to, default, chosen = torch.empty, torch.Tensor.to, stream(), threading.local()
        patch.setattr(torch, "empty", empty)
        patch.setattr(torch.Tensor, "to", to)
        patch.setattr(torch.cuda, "Stream", stream)
        patch.setattr(nccl_link, "_stream_of", cache(nccl_link._stream_of.__wrapped__))
        patch.setattr(torch.cuda, "current_stream", current_stream)
        patch.setattr(torch.cuda, "stream", use_stream)
        patch.setattr(torch.cuda, "set_device", lambda device: None)
        patch.setattr(torch.cuda, "empty_cache", self.card.empty_cache)


class ProcessGroupNCCLDouble:
    """`NcclDouble` makes a subclass that knows it as `nccl`."""

    class Options:
        def __init__(self):
            self.config = SimpleNamespace(blocking=1)

    def __init__(self, store, rank, size, options=None):
        self._store, self._rank, self._size, self._options = store, rank, size, options or self.Options()
        # What its watchdog does about a collective that has failed.
        self.watchdog = SimpleNamespace(
            sleeps_s=4 * int(os.environ.get("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "15000")) / 1000,
            ends_process=os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3") in ("1", "3"),
        )
        self._communicator, self._lock = None, threading.Lock()
        self.nccl.groups.append(self)

    def eager_connect_single_device(self, device):
        if self._rank == 0:
            self._store.set("0", self.nccl.make_id())
        unique_id, blocking = self._store.get("0"), self._options.config.blocking
        self._communicator = self.nccl.join(unique_id, self._rank, self._size, blocking=blocking)
        self._check(self._communicator.init())

    def allreduce(self, tensors, options=None):
        (tensor,), kernels = tensors, []
        with self._lock:  # As torch does, which keeps `abort` out until the connection is ready.
            self._await_ready()
        self._communicator.all_reduce(tensor.data_ptr(), tensor.numel(), tensor.dtype, kernels)
        self._await_ready()
        return SimpleNamespace(
            tensor=tensor,
            is_completed=lambda: (
                self._communicator.state() not in (0, _IN_PROGRESS) or not kernels[0].is_alive()
            ),
            wait=lambda: self._check(self._communicator.state()),
        )

    def abort(self):
        with self._lock:
            self._communicator.abort()

    def _await_ready(self):
        while self._check(self._communicator.state()) == _IN_PROGRESS:
            time.sleep(0.002)

    def _check(self, result):
        if result not in (0, _IN_PROGRESS):
            raise dist.DistBackendError(f"NCCL error: {self._communicator.failure.args[1]}")
        return result
