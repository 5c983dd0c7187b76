"""A store behind an fsspec URL: the rules that hold for every service, over a driver for each kind."""

import errno
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar

from mithril_ckpt.errors import CheckpointError, StorageError, warn
from mithril_ckpt.storage.credentials import redact
from mithril_ckpt.storage.retry import Throttled, retrying
from mithril_ckpt.storage.store import check_folder, check_key, is_temporary, too_large, too_short

T = TypeVar("T")

_KEYS_PER_DELETE = 1000
_WARN_AFTER_S = 10.0
# A reply is handed on in windows that are still in the CPU's cache. To gather them first would cost a copy.
_WINDOW_BYTES = 4 << 20


class Driver(Protocol):
    """One try at each operation, raising whatever its library raises."""

    def write(self, key: str, data: bytes | memoryview) -> None: ...

    def write_unless_taken(self, key: str, data: bytes) -> None: ...

    def get(self, key: str, limit_bytes: int) -> bytes | None:
        """The first `limit_bytes` of an object at most; None if there is no object."""

    def stream(self, key: str, offset: int, nbytes: int, part_bytes: int) -> Iterator[bytes | memoryview]:
        """A range, which is not empty, in parts of `part_bytes`; no parts if there is no object.

        Where the object ends before the range does, a part is short or empty.
        """

    def keys(self, folder: str, deep: bool) -> dict[str, object]:
        """If `deep`, the objects below `folder`, else its objects and folders; both relative to it.

        Each comes with its stamp: whatever the listing says that changes with an object's bytes.
        """

    def delete(self, keys: list[str]) -> None: ...

    def explain(self, error: Exception) -> tuple[str, str, bool]:
        """The cause of a failure, its cure, and whether it is transient."""

    def is_throttling(self, error: Exception) -> bool:
        """Whether the service is up, and asks for fewer requests."""


class BucketStore:
    """The `Store` protocol over a canonical URL. It connects on first use, and again after a fork.

    It owns a `Driver`, and adds the retries and the messages. Any thread may call it.
    A throttled request is tried again for `timeout_s`, or by default for a moment.
    """

    concurrency = 8

    def __init__(
        self, url: str, storage_options: Mapping[str, Any] | None = None, timeout_s: float | None = None
    ) -> None:
        self.url = url
        self._timeout_s = timeout_s
        self._options = dict(storage_options or {})
        self._driver: Driver
        if url.startswith("s3://"):
            from mithril_ckpt.storage.s3 import S3Driver

            self._driver = S3Driver(url, self._options)
        else:
            from mithril_ckpt.storage.fsspec_driver import FilesystemDriver

            self._driver = FilesystemDriver(url, self._options)

    def __repr__(self) -> str:
        return f"BucketStore({self.url!r})"

    def put(self, key: str, data: bytes | memoryview) -> None:
        def attempt() -> None:
            try:
                self._driver.write(key, data)
            except Exception as error:
                if self._held_if_throttled(error, key, memoryview(data).nbytes + 1) != data:
                    raise

        self._retrying("write", check_key(key), attempt)

    def stage(self, key: str, data: memoryview) -> None:
        self._retrying("write", check_key(key), lambda: self._driver.write(key, data))

    def sync(self, folder: str) -> None:
        check_folder(folder)  # an acknowledged upload is already as durable as the service makes it

    def create(self, key: str, data: bytes) -> bool:
        is_taken = False

        def attempt() -> bool:
            nonlocal is_taken
            try:
                # Not again if only the read failed: MinIO hangs up after a refusal, which can fail the read.
                if not is_taken:
                    self._driver.write_unless_taken(key, data)
                    is_taken = True
            except Exception as error:
                if (held := self._held_if_throttled(error, key, len(data) + 1)) is None:
                    raise
                return held == data
            # The reply does not say who won: a retry can lose to its own first try.
            held = self._driver.get(key, len(data) + 1)
            if held is None:
                is_taken = False
                raise StorageError(
                    f"Cannot create {self.url}/{key}: it vanished once written. Check that nothing else "
                    "deletes it, and that the service shows a write to the next read.",
                    transient=True,
                )
            return held == data

        return self._retrying("create", check_key(key), attempt)

    def get(self, key: str, max_bytes: int) -> bytes:
        data = self._retrying("read", check_key(key), lambda: self._driver.get(key, max_bytes + 1))
        if data is None:
            raise self._missing(key)
        if len(data) > max_bytes:
            raise too_large(f"{self.url}/{key}", max_bytes)
        return data

    def stream(self, key: str, offset: int, scratch: memoryview, block_bytes: int) -> Iterator[memoryview]:
        window_bytes = max(1, _WINDOW_BYTES // block_bytes) * block_bytes
        # HTTP has no empty range, so an empty read asks for the byte before it.
        at, stop = offset if scratch.nbytes else max(offset - 1, 0), offset + scratch.nbytes
        reply: Iterator[bytes | memoryview] | None = None

        def next_part() -> bytes | memoryview | None:
            nonlocal reply
            reply = reply or self._driver.stream(key, at, stop - at, window_bytes)
            try:
                return next(reply, None)
            except Exception:
                reply = None  # The next try asks for what is left.
                raise

        while at < stop:
            part = self._retrying("read", check_key(key), next_part)
            if part is None:
                raise self._missing(key)
            if len(part) < min(window_bytes, stop - at):
                raise too_short(f"{self.url}/{key}", stop)
            at += len(part)
            yield memoryview(part)[: scratch.nbytes]

    def children(self, folder: str) -> list[str]:
        return sorted(self.stamps(folder))

    def stamps(self, folder: str) -> dict[str, object]:
        found = self._retrying("list", check_folder(folder), lambda: self._driver.keys(folder, deep=False))
        return {name: stamp for name, stamp in found.items() if not is_temporary(name)}

    def unfinished(self, folder: str) -> list[str]:
        names = self._retrying("list", check_folder(folder), lambda: self._driver.keys(folder, deep=False))
        return sorted({name for name in names if is_temporary(name)})

    def walk(self, folder: str) -> list[str]:
        keys = self._retrying("list", check_folder(folder), lambda: self._driver.keys(folder, deep=True))
        return sorted(f"{folder}/{key}" if folder else key for key in keys)

    def delete(self, keys: Iterable[str]) -> None:
        checked = [check_key(key) for key in dict.fromkeys(keys)]
        for start in range(0, len(checked), _KEYS_PER_DELETE):
            batch = checked[start : start + _KEYS_PER_DELETE]
            self._retrying("delete from", "", partial(self._driver.delete, batch))

    def _held_if_throttled(self, error: Exception, key: str, limit_bytes: int) -> bytes | None:
        """R2 takes one write a second to a key. Ranks that write the same record need not queue for it."""
        if self._driver.is_throttling(error):
            with suppress(Exception):
                return self._driver.get(key, limit_bytes)
        return None

    def _missing(self, key: str) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, "No such object", f"{self.url}/{key}")

    def _retrying(self, verb: str, key: str, attempt: Callable[[], T]) -> T:
        warn_at_s = time.monotonic() + _WARN_AFTER_S

        def explained() -> T:
            nonlocal warn_at_s
            try:
                return attempt()
            except (CheckpointError, MemoryError):
                raise
            except Exception as error:
                throttled = self._driver.is_throttling(error)
                cause, cure, transient = self._driver.explain(error)
            # Raised out here so that the library's error, which may quote a secret, is not chained to it.
            place = f"{self.url}/{key}" if key else self.url
            failure = f"Cannot {verb} {place}: {redact(cause, self._options)[:500].rstrip('. ')}."
            if not throttled:
                raise StorageError(f"{failure} {cure}", transient=transient)
            if self._timeout_s and time.monotonic() > warn_at_s:
                warn_at_s += self._timeout_s
                warn(
                    f"{self.url} is throttling requests. Each is tried again for up to {self._timeout_s:g} s."
                )
            cure = "The service is throttling requests: save less often, or raise the timeout."
            raise Throttled(f"{failure} {cure}", transient=True)

        return retrying(explained, timeout_s=self._timeout_s)
