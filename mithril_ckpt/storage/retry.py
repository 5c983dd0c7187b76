"""Which failures are worth another try, and how long a store goes on trying by itself.

A service that throttles is alive and asks for patience, so it is waited for until the caller's timeout.
Any other passing fault gets a few quick tries only: the service may be gone, and the caller should know.
"""

import errno
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from mithril_ckpt.errors import StorageError

T = TypeVar("T")

PAUSES_S = (0.05, 0.15, 0.4, 1.0)
# After a try this slow (a stall), the caller hears of the failure rather than waiting through more.
BUDGET_S = 20.0
# For callers that give no timeout, such as the agent. It outlasts a limit of one write a second to a key.
BRIEF_TIMEOUT_S = 2.0
# 23 days. poll(2), and so a socket, counts milliseconds in 31 bits.
LONGEST_WAIT_S = 2e6
_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.05, 4.0
_TICK_S = 0.1

_ticks: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("ticks", default=())
# Not the global generator: that one is training state. Not seeded either: ranks must not retry in step.
_jitter = random.SystemRandom()

# A lower `keep` would not help: retention runs only once a new step has been stored.
_GC = "In the root, `mithril gc ROOT --keep N --delete` removes older steps."
NO_SPACE = f"Free some space there. {_GC}"
NO_QUOTA = f"Raise the quota. {_GC}"
_CURES = {
    errno.ENOSPC: NO_SPACE,
    errno.EDQUOT: NO_QUOTA,
    errno.EFBIG: "Raise the file size limit (ulimit -f).",
    errno.EACCES: "Give this user access, or choose another folder.",
    errno.EPERM: "Give this user access, or choose another folder.",
    errno.EROFS: "Mount it writable, or choose another folder.",
    errno.ENOTDIR: "A file stands where a folder belongs: move it, or choose another folder.",
    errno.EEXIST: "A file stands where a folder belongs: move it, or choose another folder.",
    errno.EISDIR: "A folder stands where a file belongs: move it.",
    errno.ENAMETOOLONG: "Choose a shorter path.",
    errno.ELOOP: "Repair the symbolic links on that path.",
}


class DiskFull(StorageError):
    """A folder's disk or quota is used up. Not transient, but deleting there may cure it."""


class Throttled(StorageError):
    """The service is up, and asks for fewer requests."""


def explain_os_error(error: OSError) -> tuple[str, str, bool]:
    """The cause, the cure, and whether it is transient: it is, unless it is known to need a person."""
    cure = _CURES.get(errno.EACCES if isinstance(error, PermissionError) else error.errno or 0)
    cause = error.strerror or f"{type(error).__name__}: {error}"
    return cause, cure or "Check the disk, the mount or the network.", cure is None


def retrying(
    attempt: Callable[[], T],
    kind: type[StorageError] = StorageError,
    most: int | None = None,
    *,
    timeout_s: float | None = None,
) -> T:
    """Call `attempt`, and again while it fails transiently with `kind`.

    That is after each of `most` short pauses, or for `timeout_s` if it is throttled.
    """
    pauses, backoff_s = iter(PAUSES_S[:most]), _FIRST_BACKOFF_S
    answered_s, deadline_s = time.monotonic(), None
    while True:
        asked_s = time.monotonic()
        try:
            return attempt()
        except Throttled:
            pauses, answered_s = iter(PAUSES_S[:most]), time.monotonic()
            if deadline_s is None:
                deadline_s = answered_s + (BRIEF_TIMEOUT_S if timeout_s is None else timeout_s)
            if asked_s >= deadline_s:  # A slow refusal of an earlier try says nothing about now.
                raise
            _back_off(min(deadline_s, answered_s + backoff_s * _jitter.uniform(0.5, 1.5)))
            backoff_s = min(_LONGEST_BACKOFF_S, 2 * backoff_s)
        except kind as error:
            pause_s = next(pauses, None)
            if pause_s is None or not error.transient or time.monotonic() > answered_s + BUDGET_S:
                raise
            time.sleep(pause_s * _jitter.uniform(0.5, 1.5))


@contextmanager
def while_backing_off(tick: Callable[[], None]) -> Iterator[None]:
    """Have `tick` called often while a request in this context waits out throttling. It may raise."""
    token = _ticks.set((*_ticks.get(), tick))
    try:
        yield
    finally:
        _ticks.reset(token)


def _back_off(until_s: float) -> None:
    while (left_s := until_s - time.monotonic()) > 0:
        for tick in _ticks.get():
            tick()
        time.sleep(min(left_s, _TICK_S))
