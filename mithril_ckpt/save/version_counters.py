"""When a thread other than the one that trains may trust the version counters.

torch counts an in-place write when it ends. One that tore a copy may therefore be uncounted for as long as it
runs, which only the training thread can rule out by being somewhere else. But a write to host memory keeps
some thread running, so it has ended once the process has been seen at rest. A write on an accelerator is
counted as soon as it is queued.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_PAUSE_S = 0.05
_LONGEST_LOOK_S = 2.0  # Any longer, and the process was paused, with its writes.
_LOOKS = 3  # In a row, since the threads cannot all be seen at one instant.
QUEUEING_S = 1.0
LONGEST_WRITE_S = 30.0


def await_quiet(needless: Callable[[], bool], limit_s: float) -> None:
    """Return once the writes that are running now have ended, taking none to last over `limit_s`."""
    looks, waited_s = 0, 0.0
    while looks < _LOOKS and waited_s < limit_s and not needless():
        started_s = time.monotonic()
        time.sleep(_PAUSE_S)
        looks = looks + 1 if _is_at_rest() else 0
        waited_s += min(time.monotonic() - started_s, _LONGEST_LOOK_S)


def _is_at_rest() -> bool:
    """Whether all other threads sleep, and not for a page from disk."""
    own = str(threading.get_native_id())
    with suppress(OSError):
        others = (task / "stat" for task in Path("/proc/self/task").iterdir() if task.name != own)
        return all(stat.read_bytes().rpartition(b") ")[2].startswith(b"S") for stat in others)
    return False
