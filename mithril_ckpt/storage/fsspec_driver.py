"""Any other fsspec file system behind a `BucketStore`, through calls that expand no globs."""

import os
import posixpath
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from mithril_ckpt.storage.retry import PAUSES_S, explain_os_error
from mithril_ckpt.storage.store import temporary_key

_AZURE = ("abfs", "abfss", "az")
# Here a write is atomic and folders are only prefixes; `makedirs` could make a bucket.
_OBJECT_STORES = {*_AZURE, "gs", "gcs", "oci", "oss", "tos", "cos", "lakefs", "memory"}
# Google answers 410 and 499 for an upload that it lost or cancelled, which can be started again.
_TRANSIENT_STATUSES = (408, 409, 410, 429, 499)
# What plugins call the details that change when an object is written.
_STAMP_FIELDS = ("size", "etag", "ETag", "mtime", "last_modified", "created")
_RACE_TRIES = 20
_CHECK_SERVICE = "Check the service, the root and storage_options."


class FilesystemDriver:
    """The `Driver` for other protocols. It owns one plugin instance for each process, which threads share.

    Object stores are written directly; file systems with real folders, by write and rename.
    """

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self._url = url
        self._options = options | {"skip_instance_cache": True, "use_listings_cache": False}
        self._has_folders = url.partition(":")[0] not in _OBJECT_STORES
        # By process id: a connection cannot cross a fork, and collecting the parent's would close it.
        self._opened: dict[int, tuple[Any, str]] = {}

    def write(self, key: str, data: bytes | memoryview) -> None:
        fs, path = self._locate(key)
        if not self._has_folders:
            fs.pipe_file(path, bytes(data))
            return
        for tries_left in reversed(range(_RACE_TRIES)):
            temporary = temporary_key(path)
            try:
                fs.makedirs(posixpath.dirname(path), exist_ok=True)
                fs.pipe_file(temporary, bytes(data))
                fs.mv(temporary, path)
                return
            except Exception as error:
                with suppress(Exception):
                    fs.rm_file(temporary)
                # A deleter may prune the folder while it is being made or written to.
                if not isinstance(error, FileNotFoundError | FileExistsError) or not tries_left:
                    raise

    def write_unless_taken(self, key: str, data: bytes) -> None:
        fs, path = self._locate(key)
        if not self._has_folders:
            with suppress(FileExistsError):
                fs.pipe_file(path, data, mode="create")
            return
        fs.makedirs(posixpath.dirname(path), exist_ok=True)
        try:
            try:
                # `pipe_file(mode="create")` looks and then writes, so two racers can both win.
                file = fs.open(path, "xb")
            except (NotImplementedError, ValueError):
                fs.pipe_file(path, data, mode="create")
                return
        except OSError:
            if not fs.isfile(path):  # not every protocol has an error of its own for a taken name
                raise
            self._await_winner(key, data)
            return
        try:
            with file:
                file.write(data)
        except Exception:
            with suppress(Exception):
                fs.rm_file(path)
            raise

    def get(self, key: str, limit_bytes: int) -> bytes | None:
        return self._range(key, 0, limit_bytes)

    def stream(self, key: str, offset: int, nbytes: int, part_bytes: int) -> Iterator[memoryview]:
        if (data := self._range(key, offset, offset + nbytes)) is not None:
            yield from (memoryview(data)[at : at + part_bytes] for at in range(0, nbytes, part_bytes))

    def keys(self, folder: str, deep: bool) -> dict[str, object]:
        # Not `find` or `walk`, which take a failed listing for an empty one.
        fs, top = self._locate(folder)
        found: dict[str, object] = {}
        pending = [top]
        while pending:
            path = pending.pop()
            try:
                entries = fs.ls(path, detail=True)
            except (FileNotFoundError, NotADirectoryError):
                self._check_root()
                continue
            for entry in entries:
                name = entry["name"].rstrip("/")
                if name.lstrip("/") == path.lstrip("/"):  # listing an object gives the object
                    self._check_root()
                    continue
                child = posixpath.join(path, posixpath.basename(name))
                if deep and entry["type"] == "directory" and not entry.get("islink"):
                    pending.append(child)
                else:
                    found[child[len(top) :].lstrip("/")] = tuple(map(entry.get, _STAMP_FIELDS))
        return found

    def delete(self, keys: list[str]) -> None:
        for key in keys:
            fs, path = self._locate(key)
            try:
                fs.rm_file(path)
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                self._check_root()
        if self._has_folders:
            for folder in sorted({posixpath.dirname(key) for key in keys}, key=len, reverse=True):
                with suppress(OSError):  # it is not empty
                    while folder:
                        fs, path = self._locate(folder)
                        with suppress(FileNotFoundError):
                            fs.rmdir(path)
                        folder = posixpath.dirname(folder)

    def explain(self, error: Exception) -> tuple[str, str, bool]:
        if isinstance(error, _BadRoot):
            return str(error), "Create it, or fix the root.", False
        cause = f"{type(error).__name__}: {error}"
        status = _http_status(error)
        if status in (401, 403):
            return cause, "Check the credentials, and let them read, write, delete and list objects.", False
        if status:
            return cause, _CHECK_SERVICE, status in _TRANSIENT_STATUSES or status >= 500
        if isinstance(error, OSError):
            return explain_os_error(error)
        if isinstance(error, ImportError):
            return cause, "Install the fsspec plugin for this protocol.", False
        return cause, _CHECK_SERVICE, not isinstance(error, TypeError | ValueError | NotImplementedError)

    def is_throttling(self, error: Exception) -> bool:
        return _http_status(error) == 429 or getattr(error, "error_code", None) == "ServerBusy"  # Azure's.

    def _locate(self, key: str) -> tuple[Any, str]:
        if os.getpid() not in self._opened:
            self._opened.setdefault(os.getpid(), _open(self._url, self._options))
        fs, root = self._opened[os.getpid()]
        return fs, posixpath.join(root, key) if key else root

    def _range(self, key: str, start: int, end: int) -> bytes | None:
        fs, path = self._locate(key)
        try:
            # Services differ on a range past the end, and some allocate all that was asked for.
            details = fs.info(path)
            if details["type"] == "directory":
                return None
            end = min(end, details["size"])
            return bytes(fs.cat_file(path, start=start, end=end)) if start < end else b""
        except (FileNotFoundError, NotADirectoryError):
            self._check_root()
            return None

    def _await_winner(self, key: str, data: bytes) -> None:
        """The winner's file is visible while it is being written, and may turn out to equal ours."""
        for pause_s in PAUSES_S:
            held = self.get(key, len(data))
            if held is None or held == data or not data.startswith(held):
                return
            time.sleep(pause_s)

    def _check_root(self) -> None:
        """Absence is believed only if the bucket exists, or the root is no file."""
        fs, root = self._locate("")
        if self._has_folders:
            with suppress(FileNotFoundError):
                if fs.info(root)["type"] == "file":
                    raise _BadRoot("the root is a file, not a folder")
            return
        bucket = root.lstrip("/").partition("/")[0]
        try:
            fs.info(bucket)
        except FileNotFoundError:
            raise _BadRoot(f"the bucket {bucket} does not exist") from None


def _open(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    """The file system, and the root's path in it."""
    from fsspec.core import get_filesystem_class, url_to_fs

    protocol = url.partition(":")[0]
    if protocol not in _AZURE:
        return url_to_fs(url, **options)  # type: ignore[no-any-return]
    # adlfs parses every path as a URL, which cuts it off at "#" and trips on brackets.
    plugin = get_filesystem_class(protocol)
    literal = type(plugin.__name__, (plugin,), {"_strip_protocol": staticmethod(lambda path: path)})
    root = plugin._strip_protocol(url.replace("#", "\0")).replace("\0", "#")
    return literal(**plugin._get_kwargs_from_urls(url) | options), root


def _http_status(error: Exception) -> int:
    """The service's refusal, wherever a plugin keeps it; 0 if there was none."""
    if type(error) is OSError and str(error).startswith("Forbidden"):  # All that gcsfs leaves of a 403.
        return 403
    found = (getattr(error, name, None) for name in ("status_code", "status", "code"))
    return next((status for status in found if isinstance(status, int) and 400 <= status < 600), 0)


class _BadRoot(Exception):
    pass
