"""Find out, by trying, whether a store can be trusted with a run."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from mithril_ckpt.errors import Damaged, StorageError
from mithril_ckpt.format.paths import PROBE
from mithril_ckpt.format.pieces import PAGE_BYTES
from mithril_ckpt.storage.disk import DiskStore
from mithril_ckpt.storage.store import Store, temporary_key

_RACERS = _TRIES = 3


@dataclass(frozen=True)
class Probe:
    """What `probe` found out about a store."""

    writable: bool
    """An object could be written, read back and deleted."""
    exclusive_create: bool
    """A taken key stayed as it was. Fencing rests on this, and some S3 look-alikes only pretend."""
    direct_io: bool
    """Chunks bypass the page cache. Never true of a bucket."""
    error: StorageError | None = None
    """Why `writable` or `exclusive_create` is false, ready to be raised."""


class _MayBeSwept(StorageError):
    """An agent that tidies the run at that moment causes this too, since the probe's names are temporary."""


def probe(store: Store) -> Probe:
    """Write, race for and delete two small objects, under temporary names that `children` does not show."""
    for _ in range(_TRIES):
        if not isinstance((found := _try(store)).error, _MayBeSwept):
            break
    return found


def _try(store: Store) -> Probe:
    plain, contested = temporary_key(PROBE), temporary_key(PROBE)
    writable = exclusive = direct = False
    error = None
    try:
        direct = _round_trip(store, plain)
        writable = True
        _race(store, plain, contested)
        exclusive = True
    except StorageError as failure:
        error = failure
    try:
        store.delete([plain, contested])
    except StorageError as failure:
        writable, error = False, error or failure
    return Probe(writable, exclusive, direct, error)


def _round_trip(store: Store, key: str) -> bool:
    """Returns whether the object takes direct I/O."""
    data = os.urandom(PAGE_BYTES)
    page = mmap.mmap(-1, PAGE_BYTES)
    page.write(data)
    store.stage(key, memoryview(page))
    with suppress(FileNotFoundError, Damaged):
        if store.get(key, PAGE_BYTES) == data:
            return isinstance(store, DiskStore) and store.takes_direct_io(key)
    raise _MayBeSwept(f"{store.url} did not give back an object just written. Use other storage.")


def _race(store: Store, taken: str, free: str) -> None:
    overwritten = store.create(taken, b"late")
    with ThreadPoolExecutor(_RACERS) as pool:
        winners = sum(pool.map(lambda racer: store.create(free, bytes([racer])), range(_RACERS)))
    if overwritten or winners != 1:
        raise (_MayBeSwept if overwritten else StorageError)(
            f"{store.url} ignores exclusive create, so two jobs could both believe that they own the run. "
            "Use a folder, or a service that honours conditional writes (If-None-Match)."
        )
