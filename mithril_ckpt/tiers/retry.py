"""Which failures are worth another try, and the few quick tries that a store makes by itself."""

import errno
import random
import time
from collections.abc import Callable
from typing import TypeVar

from mithril_ckpt.errors import StorageError

T = TypeVar("T")

PAUSES_S = (0.05, 0.15, 0.4, 1.0)
# After a try this slow (a stall), the caller hears of the failure rather than waiting through more.
BUDGET_S = 20.0

# Not the global generator: that one is training state. Not seeded either: ranks must not retry in step.
_jitter = random.SystemRandom()

_CURES = {
    errno.ENOSPC: "Free some space there, or keep fewer steps.",
    errno.EDQUOT: "Raise the quota, or keep fewer steps.",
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


def explain_os_error(error: OSError) -> tuple[str, str, bool]:
    """The cause, the cure, and whether it is transient: it is, unless it is known to need a person."""
    cure = _CURES.get(errno.EACCES if isinstance(error, PermissionError) else error.errno or 0)
    cause = error.strerror or f"{type(error).__name__}: {error}"
    return cause, cure or "Check the disk, the mount or the network.", cure is None


def retrying(attempt: Callable[[], T], kind: type[StorageError] = StorageError, most: int | None = None) -> T:
    """Call `attempt`, and again after each of a few short pauses while it fails transiently with `kind`."""
    deadline = time.monotonic() + BUDGET_S
    for pause_s in PAUSES_S[:most]:
        try:
            return attempt()
        except kind as error:
            if not error.transient or time.monotonic() > deadline:
                raise
        time.sleep(pause_s * _jitter.uniform(0.5, 1.5))
    return attempt()
