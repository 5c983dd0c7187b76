"""One generation's connection between replicas through Gloo, in host memory.

Gloo cannot cancel a collective, and a group's destructor waits for those still pending. So the exchange's
thread builds the group, waits for it and drops it, and may be left behind with it.
"""

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

# A collective waits as long as the slowest replica keeps making progress; the judge decides when to stop.
_COLLECTIVE_TIMEOUT = timedelta(days=1)
_CONNECT_TIMEOUT = timedelta(minutes=2)
_WAIT = timedelta(seconds=0.25)


class GlooLink:
    """Owns the process group. `averaging.Link` says which thread makes which call."""

    close_patience_s = 1.0

    def __init__(self, index: int, size: int, closing: Callable[[], bool]) -> None:
        """Once `closing`, it no longer waits for a collective."""
        self._index, self._size, self._closing = index, size, closing
        self._group: Any = None

    def connect(self, store: dist.Store) -> None:
        gloo: Any = dist.ProcessGroupGloo
        settings = gloo._Options()
        settings._timeout = _CONNECT_TIMEOUT
        settings._devices = devices = _lazy_devices()
        settings._threads = 2 * len(devices)
        self._group = gloo(store, self._index, self._size, settings)
        for _ in devices:  # Sums take them in turn, and the first on each connects its ring.
            self.begin_sum(torch.zeros(1, device="cpu"))()

    def allocate(self, dtype: torch.dtype, count: int) -> torch.Tensor:
        return torch.empty(count, dtype=dtype, device="cpu")

    def begin_sum(self, tensor: torch.Tensor) -> Callable[[], None]:
        options = dist.AllreduceOptions()
        options.timeout = _COLLECTIVE_TIMEOUT
        return partial(self._finish, self._group.allreduce([tensor], options))

    def close(self) -> None:
        self._group = None  # Closes its sockets, which frees any replica still blocked on this one.

    def _finish(self, work: dist.Work) -> None:
        while not work.is_completed():
            if self._closing():  # Never to be destroyed, since the group's destructor would wait too.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._group, work)))
                raise RuntimeError("the group has closed")
            with suppress(RuntimeError):  # A timeout, or a failure, which the last wait raises again.
                work.wait(_WAIT)
        work.wait()


def _lazy_devices() -> list[Any]:
    """They connect a rank to its two neighbours. Otherwise each would look up and dial every other."""
    gloo: Any = dist.ProcessGroupGloo
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        return [gloo.create_device(interface=name, lazy_init=True) for name in names.split(",")]
    if host := os.environ.get("MITHRIL_HOST"):
        return [gloo.create_device(hostname=host, lazy_init=True)]
    return [gloo.create_default_device(lazy_init=True)]
