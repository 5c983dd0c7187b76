"""Calls to a c10d store that end on time.

A TCPStore call waits for good if the server is stopped or its host has vanished, whatever its timeout, and
Python runs no signal handler meanwhile. Nothing can cancel it. So another thread makes each call, and the
one that wants the answer can walk away.
"""

import copy
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import torch.distributed as dist

from mithril_ckpt.errors import CheckpointError, Timeout
from mithril_ckpt.threads import background
from mithril_ckpt.world import sigterm

T = TypeVar("T")
Value = str | bytes
_ABSENT = b"\0absent"
_NAP_S = 0.1
_LEAST_PATIENCE_S = 2.0  # A busy machine is no lost store, however short the timeout.
_AFTER_SIGTERM_S = 5.0  # The rest of the grace period is for the agent, which pushes once we have left.
_AFTER_SILENCE_S = 1.0  # Cleaning up after a timeout must not take another.


class NoAnswer(Exception):
    """A call was given up. The text says after how long."""


class _Call:
    def __init__(self, work: Callable[[], Any]) -> None:
        self.work: Callable[[], Any] | None = work  # None once it is made, or no longer wanted.
        self.result: Any = None
        self.error: Exception | None = None
        self.pending = threading.Lock()  # The cheapest way to wait, and safe from Ctrl-C.
        self.pending.acquire()

    def make(self) -> None:
        try:
            self.result = self.work() if self.work else None
        except Exception as error:
            self.error = error
        self.work = None
        self.pending.release()


def _serve(calls: "queue.SimpleQueue[_Call | None]") -> None:
    while call := calls.get():
        call.make()
        del call


class Caller:
    """Owns the thread that makes one connection's calls, in order. Any thread may hand it one."""

    def __init__(self) -> None:
        self.silent = False  # The last call got no answer.
        self._lock = threading.RLock()  # A signal handler may make a call in the middle of another.
        self._calls: queue.SimpleQueue[_Call | None] | None = None
        self._thread: threading.Thread | None = None
        self._end: Callable[[], object] = lambda: None

    def run(self, work: Callable[[], T], timeout_s: float, after_sigterm_s: float | None = None) -> T:
        """What `work` returns or raises, or else `NoAnswer`. A call that is given up may still take place."""
        call = _Call(work)
        with self._lock:
            if (calls := self._calls) is None:
                calls = queue.SimpleQueue()
                self._thread = background("mithril store", _serve, calls)
                self._calls, self._end = calls, weakref.finalize(self, calls.put, None)
                self._end.atexit = False  # The program's own exit handlers may still need the store.
            calls.put(call)
        if not call.pending.acquire(timeout=_NAP_S):
            patience_s = _AFTER_SILENCE_S if self.silent else max(timeout_s, _LEAST_PATIENCE_S)
            self._await(call, patience_s, after_sigterm_s or _AFTER_SIGTERM_S)
        self.silent = False
        if call.error:
            raise call.error
        return call.result  # type: ignore[no-any-return]

    def close(self) -> None:
        """End the thread, unless it is stuck in a call. A later call starts another."""
        with self._lock:
            thread, self._thread, self._calls = self._thread, None, None
            self._end()
        if thread and not self.silent:
            thread.join(_AFTER_SILENCE_S)

    def _await(self, call: _Call, patience_s: float, after_sigterm_s: float) -> None:
        # Naps are summed, not read off the clock: a pause of this process is not the store's silence.
        waited_s = _NAP_S
        with sigterm.noting():
            while not call.pending.acquire(timeout=_NAP_S):
                waited_s += _NAP_S
                hurried = sigterm.received() and waited_s >= after_sigterm_s
                if hurried or waited_s >= patience_s:
                    self.silent, call.work = True, None
                    raise NoAnswer(f"no answer for {waited_s:.0f} s{' and told to end' * hurried}")


class BoundedStore:
    """The calls of a c10d store that we use. Each ends in `timeout_s`, and raises only our own errors."""

    def __init__(self, raw: dist.Store, timeout_s: float) -> None:
        self.raw: Any = raw
        self.caller = Caller()
        self._timeout_s = timeout_s

    @staticmethod
    def lost(cause: str) -> CheckpointError:
        return CheckpointError(f"lost the c10d store, so its host (often rank 0) has exited: {cause}")

    @staticmethod
    def silent(cause: str) -> CheckpointError:
        return Timeout(
            f"gave up on the c10d store ({cause}). Its process (often rank 0 or torchrun) is stopped, or its "
            "host is cut off. Saved steps are intact."
        )

    def under(self, prefix: str, timeout_s: float | None = None) -> Self:
        """The keys below `prefix`, on the same connection. `timeout_s` can only shorten the timeout."""
        part = copy.copy(self)
        part.raw = dist.PrefixStore(prefix, self.raw)
        part._timeout_s = min(self._timeout_s, timeout_s or self._timeout_s)
        return part

    def add(self, key: str, amount: int) -> int:
        return int(self._call(self.raw.add, key, amount))

    def append(self, key: str, value: Value) -> None:
        self._call(self.raw.append, key, value)

    def check(self, keys: Sequence[str]) -> bool:
        return bool(self._call(self.raw.check, keys))

    def compare_set(self, key: str, expected: Value, value: Value) -> bytes:
        return bytes(self._call(self.raw.compare_set, key, expected, value))

    def delete_key(self, key: str) -> None:
        self._call(self.raw.delete_key, key)

    def get(self, key: str) -> bytes:
        return bytes(self._call(self.raw.get, key))

    def peek(self, key: str) -> bytes | None:
        """Unlike `get`, this does not wait for a key that is missing."""
        found = self.compare_set(key, _ABSENT, _ABSENT)  # For a missing key, it gives what was expected.
        return None if found == _ABSENT else found

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return list(self._call(self.raw.multi_get, keys))

    def multi_set(self, keys: Sequence[str], values: Sequence[Value]) -> None:
        self._call(self.raw.multi_set, keys, values)

    def set(self, key: str, value: Value) -> None:
        self._call(self.raw.set, key, value)

    def _call(self, method: Callable[..., T], *args: object) -> T:
        try:
            return self.caller.run(partial(method, *args), self._timeout_s)
        except dist.DistError as error:
            raise self.lost(str(error).partition("\n")[0]) from None
        except NoAnswer as error:
            raise self.silent(str(error)) from None
