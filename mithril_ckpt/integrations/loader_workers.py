"""What a DataLoader's workers need so that a run can stop on a signal, and go on exactly.

torchrun signals a rank's process group, and Slurm every process. A worker that died of that would make its
loader raise at once, before the step in progress could be finished and saved.

Persistent workers draw a seed from torch's generator only when they start. So those that had started before a
save must start again before the generator is restored.
"""

import ctypes
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache, partial
from multiprocessing.util import Finalize
from typing import Any

from torch.utils.data import DataLoader, dataloader

from mithril_ckpt.integrations.framework_checks import TESTED_TORCH, Framework

LOADERS = Framework(
    "torch",
    TESTED_TORCH,
    uses={
        "torch.utils.data:DataLoader": "._iterator",
        "torch.utils.data.dataloader": "_BaseDataLoaderIter",
        "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter": "._worker_init_fn",
    },
)


def has_started(loader: Any) -> bool:
    """Whether `loader` has persistent workers that are running."""
    return isinstance(loader, DataLoader) and loader.persistent_workers and loader._iterator is not None


def start_persistent(loader: Any) -> None:
    if isinstance(loader, DataLoader) and loader.persistent_workers and loader._iterator is None:
        iter(loader)


@contextmanager
def workers_ignoring(signals: Collection[int]) -> Iterator[None]:
    """Workers that start inside this block ignore `signals` until it ends.

    A framework builds, copies and wraps loaders where no adapter sees them. All their iterators, torchdata's
    too, keep `worker_init_fn` in one attribute, so that is where ours is put in front of it.
    """
    ignoring = _flag(os.getpid())

    def read(iterator: object) -> Callable[[int], None]:
        return partial(_start_worker, signals, ignoring.shared(), vars(iterator)["_worker_init_fn"])

    def write(iterator: object, function: object) -> None:
        vars(iterator)["_worker_init_fn"] = function

    iterators: Any = dataloader._BaseDataLoaderIter
    if ignoring.is_set:  # One training inside another.
        yield
        return
    iterators._worker_init_fn = property(read, write)
    ignoring.set(True)
    # A process that exits inside the block must clear it too, before it waits for its workers to end.
    clear = Finalize(None, ignoring.set, (False,), exitpriority=0)
    try:
        yield
    finally:
        clear()
        del iterators._worker_init_fn


class _Flag:
    """Moves to shared memory when a worker first needs it, since that takes a writable /dev/shm."""

    def __init__(self) -> None:
        self.is_set = False
        self._shared: ctypes.c_bool | None = None
        self._lock = threading.Lock()  # Any thread may start a loader.

    def set(self, value: bool) -> None:
        with self._lock:
            self.is_set = value
            if self._shared is not None:
                self._shared.value = value

    def shared(self) -> ctypes.c_bool:
        with self._lock:
            if self._shared is None:
                self._shared = multiprocessing.RawValue(ctypes.c_bool, self.is_set)
            return self._shared


@cache
def _flag(pid: int) -> _Flag:
    """One for the life of a process, because persistent workers may serve a second training."""
    return _Flag()


def _start_worker(
    signals: Collection[int], ignoring: ctypes.c_bool, users: Callable[[int], None] | None, worker: int
) -> None:
    """Not SIG_IGN: Python ends the workers that are left at exit with SIGTERM, and waits for them."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in signals:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)

    def exit_when_told() -> None:
        """On a thread, because a worker that is stuck in native code never runs a handler."""
        while os.read(reader, 1)[0] != signal.SIGTERM or ignoring.value:
            pass
        os._exit(0)

    threading.Thread(target=exit_when_told, name="mithril signals", daemon=True).start()
    if users:
        users(worker)
