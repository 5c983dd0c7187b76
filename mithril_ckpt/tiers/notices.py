"""The notices by which a delete holds off a pin or a writer, and who may take one down.

Several processes may delete one step at once: agents of two jobs, agents that rescue, and `mithril gc`. Each
posts its own notice, which has to stand for as long as that process may delete anything more. Otherwise a
pin could copy the step back after the first delete, and lose it to the second. So a delete takes down its own
notice, and only those others that are *void*:

    The notice was posted by             It is void once
    this process                         the call that posted it has ended
    another process of this machine      that process is gone
    anyone                               this process has seen it stand for `LIFE_S`
"""

import hashlib
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from mithril_ckpt.format import paths
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.wire.local_agents import await_exit, namespace_id

LIFE_S = 3600.0
Doomed = TypeVar("Doomed", SnapshotId, str)

_under_way: set[str] = set()  # The notices of this process's running deletes, through whichever `Root`.


def _this_machine() -> str:
    """Equal only for processes that mean the same by a pid."""
    try:
        pids = namespace_id("pid")
    except OSError:
        return secrets.token_hex(8)
    return hashlib.sha256(os.fsencode(f"{socket.gethostname()} {pids}")).hexdigest()[:16]


def _is_gone(pid: int) -> bool:
    with suppress(OSError):  # Another user's process, or a kernel without pidfds.
        try:
            os.kill(pid, 0)
            return await_exit(pid, timeout_s=0)  # In a container with no init, nobody reaps a dead agent.
        except ProcessLookupError:
            return True
    return False


class Notices:
    """Names the notices of one tier's deletes, and owns when it first saw others. Any thread may call it."""

    def __init__(
        self, monotonic: Callable[[], float] = time.monotonic, machine: Callable[[], str] = _this_machine
    ) -> None:
        self._monotonic, self._machine = monotonic, machine
        self._first_seen_s: dict[str, float] = {}

    @contextmanager
    def of_a_delete(self, doomed: Iterable[Doomed]) -> Iterator[dict[Doomed, str]]:
        """A new key for each snapshot or shared part. The caller posts them, and deletes within the block."""
        token, poster = secrets.token_hex(8), (self._machine(), os.getpid())
        keys = {one: paths.notice(one, token, poster) for one in doomed}
        _under_way.update(keys.values())
        try:
            yield keys
        finally:
            _under_way.difference_update(keys.values())

    def is_void(self, key: str) -> bool:
        """Whether the delete that posted this notice is over."""
        machine, pid = paths.parse_poster(key) or ("", 0)
        if machine == self._machine():
            if pid == os.getpid():
                return key not in _under_way
            if _is_gone(pid):
                return True
        now_s = self._monotonic()
        return now_s - self._first_seen_s.setdefault(key, now_s) >= LIFE_S
