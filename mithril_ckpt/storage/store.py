"""The narrow interface to a folder or a bucket."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Protocol

from mithril_ckpt.errors import Damaged, InvalidArgument

_TEMPORARY = re.compile(r"\.(.+)\.[0-9a-f]{16}\.partial", re.DOTALL)


class Store(Protocol):
    """Objects under one root, named by relative `a/b/c` keys. Safe to call from many threads.

    A missing object raises `FileNotFoundError`. Every other failure raises `StorageError`, after a few
    retries if it is transient, or at the timeout if it is throttling: a failure is never reported as absence.
    """

    url: str
    """The root in its one canonical spelling, without credentials."""

    concurrency: int
    """How many chunk transfers to run at once."""

    def put(self, key: str, data: bytes | memoryview) -> None:
        """Write an object atomically, replacing any other. It is durable on return."""

    def stage(self, key: str, data: memoryview) -> None:
        """Like `put`, but the object is only sure to survive a power cut after `sync` of its folder."""

    def sync(self, folder: str) -> None:
        """Make the objects staged directly in `folder` durable."""

    def create(self, key: str, data: bytes) -> bool:
        """Write an object unless one exists. True if the object now holds exactly `data`."""

    def get(self, key: str, max_bytes: int) -> bytes:
        """A whole object. Raises `Damaged` if it is larger than `max_bytes`."""

    def stream(self, key: str, offset: int, scratch: memoryview, block_bytes: int) -> Iterator[memoryview]:
        """`len(scratch)` bytes from `offset`, in windows that lie in `scratch` or elsewhere.

        Every window but the last holds whole blocks. Raises `Damaged` if the object is too short.
        """

    def children(self, folder: str) -> list[str]:
        """Sorted names of the whole objects and the folders in `folder` ("" is the root); none if absent."""

    def stamps(self, folder: str) -> dict[str, object]:
        """The `children`, each with a value that changes with its bytes, as far as a listing shows."""

    def walk(self, folder: str) -> list[str]:
        """Sorted keys of all objects below `folder`, unfinished writes too; none if it is absent."""

    def unfinished(self, folder: str) -> list[str]:
        """Sorted names of the unfinished writes directly in `folder`, which `children` leaves out."""

    def delete(self, keys: Iterable[str]) -> None:
        """Delete exactly these objects, durably, and folders left empty. Missing ones are no error."""


def check_key(key: str) -> str:
    """Return `key`, unless it could name something outside the root or has a second spelling."""
    if "\0" in key or any(part in ("", ".", "..") for part in key.split("/")):
        raise InvalidArgument(
            f"{key!r} is not a storage key: use a relative a/b/c path with no empty, '.' or '..' part."
        )
    return key


def check_folder(folder: str) -> str:
    """Like `check_key`, but "" (the root) is allowed."""
    return folder and check_key(folder)


def temporary_key(key: str, token: str | None = None) -> str:
    """A fresh name beside `key` for a write in progress."""
    folder, slash, name = key.rpartition("/")
    return f"{folder}{slash}.{name}.{token or os.urandom(8).hex()}.partial"


def nothing_in(folder: str) -> str:
    """A key that names no object. Deleting it removes `folder` if that is empty."""
    return temporary_key(f"{folder}/zarr.json")


def is_temporary(key: str) -> bool:
    """Whether a key or name is an unfinished write. Deleting one is safe: a live writer starts again."""
    return final_name(key) != key


def final_name(key: str) -> str:
    """The key that an unfinished write was bound for; any other key as it is."""
    parts = key.split("/")
    for depth, part in enumerate(parts):
        if match := _TEMPORARY.fullmatch(part):
            return "/".join([*parts[:depth], match[1]])
    return key


def too_large(place: str, max_bytes: int) -> Damaged:
    return Damaged(f"{place} is larger than the {max_bytes} bytes expected. Use another copy or step.")


def too_short(place: str, needed_bytes: int) -> Damaged:
    return Damaged(f"{place} is shorter than the {needed_bytes} bytes expected. Use another copy or step.")
