"""What the machine can do with no checkpointer in the way: copy, write, read, upload and send."""

import mmap
import os
import socket
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from urllib.request import Request, urlopen

import numpy as np
import torch
from fsspec import url_to_fs

from mithril_ckpt import _native
from mithril_ckpt.bench.harness import Bench, Trial
from mithril_ckpt.bench.workloads import Workload
from mithril_ckpt.snapshot.copy_plan import NO_LAYOUTS, locate, make_plan
from mithril_ckpt.storage.locations import open_store
from mithril_ckpt.storage.parallel import in_parallel
from mithril_ckpt.tiers.tier import private_memory

_BLOCK_BYTES = 1 << 20
_REQUEST_BYTES = 16 << 20
_REQUESTS_AT_ONCE = 4
_TIMEOUT_S = 600.0


def huge_buffer(nbytes: int) -> memoryview:
    """Whole blocks, faulted in, on huge pages if the kernel has any."""
    memory = private_memory(nbytes + -nbytes % _BLOCK_BYTES)
    np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE] = 1
    return memory


def _random_buffer(nbytes: int) -> memoryview:
    memory = huge_buffer(nbytes)
    words = np.frombuffer(memory, np.uint64)
    for start in range(0, len(words), _BLOCK_BYTES):
        part = words[start : start + _BLOCK_BYTES]
        part[:] = np.random.SFC64().random_raw(len(part))
    return memory


def _change(memory: memoryview) -> None:
    words = np.frombuffer(memory, np.uint64)
    words += np.uint64(0x0101010101010101)


def copies(work: Workload, threads: int) -> list[Trial]:
    """The state into one buffer with no checksum, in each of the ways that is fastest on some machine."""
    if work.device.type == "cuda":
        source = torch.empty(work.nbytes, dtype=torch.uint8, device=work.device)
        pinned = torch.empty(work.nbytes, dtype=torch.uint8, pin_memory=True)
        return [Trial("bare copy, pinned", "limit", lambda: pinned.copy_(source))]
    located = locate(work.tensors)
    padded = located.sizes + -located.sizes % 64
    runs = make_plan(work.tensors, located, np.cumsum(padded) - padded).runs
    target = huge_buffer(int(padded.sum()))

    def copy(kernel: str) -> None:
        usual = _native.kernel()
        _native.kernel(kernel)
        try:
            _native.gather(target, 0, len(target), _BLOCK_BYTES, None, runs, NO_LAYOUTS, 0).wait(threads)
        finally:
            _native.kernel(usual)

    kernels = {"memcpy": "portable", "streaming": _native.kernels()[0]}
    return [
        Trial(f"bare copy, {way}", "limit", partial(copy, name), work.change) for way, name in kernels.items()
    ]


class DirectFile:
    """One preallocated file, with several large requests in flight past the page cache."""

    def __init__(self, path: Path, work: Workload) -> None:
        self._path, self._memory = path, _random_buffer(work.nbytes)

    @staticmethod
    def is_possible(path: Path) -> bool:
        try:
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT))
        except OSError:
            return False
        return True

    def write_trial(self) -> Trial:
        old = self._path.with_suffix(".old")

        def before() -> None:
            _change(self._memory)
            self._path.rename(old)  # Like a checkpoint, the last one stays until the next is complete.

        def write() -> None:
            with open(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT), "wb", 0) as file:
                os.posix_fallocate(file.fileno(), 0, len(self._memory))
                self._each_request(lambda part, at: os.pwritev(file.fileno(), [part], at))
                os.fsync(file.fileno())

        def after() -> None:
            old.unlink()
            sync_path(old.parent)

        return Trial("bare direct writes", "limit", write, before, after)

    def read_trial(self) -> Trial:
        def read() -> None:
            with open(os.open(self._path, os.O_RDONLY | os.O_DIRECT), "rb", 0) as file:
                self._each_request(lambda part, at: os.preadv(file.fileno(), [part], at))

        return Trial("bare direct reads", "limit", read)

    def _each_request(self, move: Callable[[memoryview, int], int]) -> None:
        def request(start: int) -> None:
            stop = min(start + _REQUEST_BYTES, len(self._memory))
            while start < stop:
                if not (count := move(self._memory[start:stop], start)):
                    raise OSError(f"{self._path} ends at byte {start}")
                start += count

        in_parallel(request, range(0, len(self._memory), _REQUEST_BYTES), _REQUESTS_AT_ONCE)


class BareObjects:
    """Objects of a chunk's size on S3, as many at once as the engine moves, by URLs signed beforehand."""

    def __init__(self, bench: Bench, work: Workload) -> None:
        self._memory, self._saves = _random_buffer(work.nbytes), 0
        self._starts = range(0, len(self._memory), _REQUEST_BYTES)
        url = f"{bench.config.remote}/bare/{bench.rank}"
        options = bench.config.storage_options
        self._store = open_store(url, options)
        signing = {"signature_version": "s3v4", **options.get("config_kwargs", {})}
        self._signer, self._folder = url_to_fs(url, **options | {"config_kwargs": signing})
        self._urls: dict[int, str] = {}

    def put_trial(self) -> Trial:
        def before() -> None:
            _change(self._memory)
            self._saves += 1
            self._sign("put_object")

        def put(start: int) -> None:
            body = self._memory[start : start + _REQUEST_BYTES]
            request = Request(self._urls[start], body, {"Content-Type": "binary/octet-stream"}, method="PUT")
            urlopen(request, timeout=_TIMEOUT_S).close()

        def after() -> None:
            self._store.delete(self._store.walk(str(self._saves - 1)))

        return Trial("bare PUTs", "limit", partial(self._each_request, put), before, after)

    def get_trial(self) -> Trial:
        def get(start: int) -> None:
            room = self._memory[start : start + _REQUEST_BYTES]
            with urlopen(self._urls[start], timeout=_TIMEOUT_S) as reply:
                if reply.readinto(room) != len(room):
                    raise ConnectionResetError("a bare GET broke off")

        return Trial("bare GETs", "limit", partial(self._each_request, get), lambda: self._sign("get_object"))

    def _sign(self, method: str) -> None:
        for start in self._starts:
            self._urls[start] = self._signer.url(
                f"{self._folder}/{self._saves}/{start}", client_method=method
            )

    def _each_request(self, request: Callable[[int], None]) -> None:
        in_parallel(request, self._starts, self._store.concurrency)


def transfers(bench: Bench, work: Workload, streams: Sequence[int]) -> list[Trial]:
    """The state from rank 0 into a buffer of rank 1, over plain sockets on loopback."""
    links = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(_TIMEOUT_S)
        address = ("127.0.0.1", int(bench.gather(listener.getsockname()[1])[0][1]))
        for _ in range(max(streams) if bench.rank < 2 else 0):
            link = listener.accept()[0] if bench.rank else socket.create_connection(address)
            links.append(bench.cleanup.enter_context(link))
    whole = [tensor.numpy().reshape(-1).view(np.uint8).data for tensor in work.tensors]
    parts = [one[at : at + _REQUEST_BYTES] for one in whole for at in range(0, len(one), _REQUEST_BYTES)]
    ends = np.cumsum([len(part) for part in parts])
    target = huge_buffer(work.nbytes if bench.rank == 1 else 1)

    def move(count: int, stream: int) -> None:
        own = np.flatnonzero((ends - 1) * count // work.nbytes == stream).tolist()
        if bench.rank == 0:
            for index in own:
                links[stream].sendall(parts[index])
        elif own and bench.rank == 1:
            rest = target[ends[own[0]] - len(parts[own[0]]) : ends[own[-1]]]
            while rest:
                if not (received := links[stream].recv_into(rest, 0, socket.MSG_WAITALL)):
                    raise ConnectionResetError("the sender of the bare transfer has gone")
                rest = rest[received:]

    def trial(count: int) -> Trial:
        run = partial(in_parallel, partial(move, count), range(count), count)
        return Trial(f"bare TCP, {count} stream{'s' * (count > 1)}", "limit", run)

    return [trial(count) for count in streams]


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
