"""Waiting at a c10d store, in few requests however many wait and however long.

The store's own wait would block the connection's other users, and nothing can end it early. So these poll.
`crowd` is how many processes may be polling that store meanwhile.
"""

import math
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from mithril_ckpt.errors import CheckpointError, SnapshotDropped
from mithril_ckpt.wire.messages import Failure
from mithril_ckpt.world.bounded_store import BoundedStore

_NAP_S = 0.01
_LONGEST_PAUSE_S = 2.0
_LEAST_PATIENCE_S = 2.0
_WORKING, _DONE, _FAILED = b"?", b"=", b"!"
_NONCE_BYTES = 8


def pause_s(waited_s: float, crowd: int) -> float:
    """A share of the time waited so far, which is what a wait may overrun: from 1% for few, to 25%."""
    at_first_s = max(0.0002, crowd * 20e-6, min(waited_s / 2, _NAP_S))
    return min(_LONGEST_PAUSE_S, max(at_first_s, waited_s * min(0.25, crowd / 256)))


def poll(
    ready: Callable[[], bool],
    timeout_s: float,
    crowd: int,
    *,
    progress: Callable[[], int] | None = None,
    check: Callable[[], object] = lambda: None,
) -> bool:
    """False after `timeout_s` without a change in `progress`. `check` is called often, and may raise."""
    started_s = looked_s = time.monotonic()
    seen, deadline_s = None, started_s + timeout_s
    while not ready():
        now_s = time.monotonic()
        if progress and now_s >= min(looked_s + timeout_s / 10, deadline_s):
            looked_s = now_s
            if (mark := progress()) != seen:
                seen, deadline_s = mark, now_s + timeout_s
        if now_s >= deadline_s:
            return False
        until_s = min(now_s + pause_s(now_s - started_s, crowd), deadline_s)
        while (left_s := until_s - time.monotonic()) > 0:
            check()
            time.sleep(min(left_s, _NAP_S))
    return True


def once(
    store: BoundedStore | None,
    key: str,
    work: Callable[[], bytes],
    crowd: int,
    check: Callable[[], object] = lambda: None,
) -> bytes:
    """The first to come does `work`, and all get its result. It must do no harm if it is done again.

    That one may die, so another takes over each time that the wait has doubled. An error is raised in all
    who were waiting, and whoever comes later tries again. Setting the key to "" forgets the result.
    """
    if store is None:
        return work()
    nonce, started_s = secrets.token_bytes(_NONCE_BYTES), time.monotonic()
    seen, due_s = store.compare_set(key, b"", _WORKING + nonce), started_s + _LEAST_PATIENCE_S
    if seen.startswith(_FAILED):
        seen = store.compare_set(key, seen, _WORKING + nonce)

    def is_settled() -> bool:
        return seen == _WORKING + nonce or seen.startswith((_DONE, _FAILED))

    def look() -> bool:
        nonlocal seen, due_s
        before, now_s = seen, time.monotonic()
        seen = store.compare_set(key, seen if now_s >= due_s else b"", _WORKING + nonce)
        if seen != before:
            due_s = now_s + max(_LEAST_PATIENCE_S, now_s - started_s)
        return is_settled()

    if not is_settled():
        poll(look, math.inf, crowd, check=check)
    if seen.startswith(_DONE):
        return seen[1:]
    if seen.startswith(_FAILED):
        raise msgspec.msgpack.decode(seen[1 + _NONCE_BYTES :], type=Failure).error()
    try:
        result = work()
    except BaseException as error:
        # An interruption concerns this process alone, so the next may as well start at once.
        is_shared = isinstance(error, CheckpointError) and not isinstance(error, SnapshotDropped)
        outcome = _FAILED + nonce + msgspec.msgpack.encode(Failure.of(error)) if is_shared else b""
        with suppress(CheckpointError):
            if (seen := store.peek(key) or b"").startswith(_WORKING):
                store.compare_set(key, seen, outcome)
        raise
    if not (seen := store.compare_set(key, _WORKING + nonce, _DONE + result)):
        return once(store, key, work, crowd, check)  # It was forgotten meanwhile, so it may be stale.
    if not seen.startswith(_DONE):
        store.set(key, _DONE + result)
    return result
