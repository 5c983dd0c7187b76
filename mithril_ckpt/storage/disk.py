"""A store in a folder, local or shared. Every system call of the store is made in this file.

An object is written under a temporary name, synced, then renamed, so a reader sees all of it or none.
There are no locks: other processes may write or delete the same keys and prune the same folders at any
moment, so a write whose folder or temporary file vanishes starts again.
"""

import errno
import fcntl
import mmap
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from mithril_ckpt.errors import StorageError
from mithril_ckpt.format.pieces import PAGE_BYTES
from mithril_ckpt.storage.retry import DiskFull, explain_os_error, retrying
from mithril_ckpt.storage.store import (
    check_folder,
    check_key,
    is_temporary,
    temporary_key,
    too_large,
    too_short,
)

T = TypeVar("T")

_RACE_TRIES = 100
_NO_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EMLINK, errno.EXDEV)
_OCCUPIED = (errno.ENOTEMPTY, errno.EEXIST)


class DiskStore:
    """The `Store` protocol over a folder, which is made by the first write and never removed.

    Any thread or process may call it. All that it remembers is whether it has synced its root's own name.
    """

    concurrency = 8  # Half of them are busy with checksums, and the disk wants four requests.

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.url = os.path.abspath(path)
        self._name_is_synced = False

    def __repr__(self) -> str:
        return f"DiskStore({self.url!r})"

    def put(self, key: str, data: bytes | memoryview) -> None:
        path = self._path(key)

        def attempt() -> None:
            self._publish(path, data, os.rename)
            self._sync_to_root(os.path.dirname(path))

        _retrying(f"write {path}", attempt)

    def stage(self, key: str, data: memoryview) -> None:
        path = self._path(key)
        _retrying(f"write {path}", lambda: self._publish(path, data, os.rename, direct=True))

    def sync(self, folder: str) -> None:
        path = self._folder(folder)
        try:
            self._sync_to_root(path)
        except OSError as error:
            # No retry: the kernel reports a lost write once, so the objects must be staged again.
            raise _failure(error, f"sync {path}") from error

    def create(self, key: str, data: bytes) -> bool:
        path = self._path(key)

        def attempt() -> bool:
            for _ in range(_RACE_TRIES):
                self._publish(path, data, _rename_unless_taken)
                # Reading back also settles a link that NFS made but reported as failed.
                with suppress(FileNotFoundError), _opened(path, os.O_RDONLY | os.O_NONBLOCK) as fd:
                    held = bytearray(len(data) + 1)
                    count = _read_into(fd, memoryview(held), 0)
                    self._sync_to_root(os.path.dirname(path))
                    return held[:count] == data
            raise _keeps_vanishing(path)

        return _retrying(f"create {path}", attempt)

    def get(self, key: str, max_bytes: int) -> bytes:
        path = self._path(key)

        def whole(fd: int, size_bytes: int) -> bytes:
            if size_bytes > max_bytes:
                raise too_large(path, max_bytes)
            parts = []
            while size_bytes and (part := os.read(fd, size_bytes)):
                parts.append(part)
                size_bytes -= len(part)
            return b"".join(parts)

        return self._reading(path, whole)

    def stream(self, key: str, offset: int, scratch: memoryview, block_bytes: int) -> Iterator[memoryview]:
        path = self._path(key)
        end = offset + scratch.nbytes

        def span(fd: int, size_bytes: int) -> memoryview:
            if offset % PAGE_BYTES == 0 and end % PAGE_BYTES == 0:
                _set_direct(fd, True)
            if size_bytes < end or _read_into(fd, scratch, offset) < scratch.nbytes:
                raise too_short(path, end)
            return scratch

        yield self._reading(path, span)

    def children(self, folder: str) -> list[str]:
        path = self._folder(folder)
        entries = _retrying(f"list {path}", lambda: self._entries(path))
        return sorted(name for name, _ in entries if not is_temporary(name))

    def stamps(self, folder: str) -> dict[str, object]:
        path, names = self._folder(folder), self.children(folder)

        def attempt() -> dict[str, object]:
            stamps: dict[str, object] = {}
            for name in names:
                with suppress(FileNotFoundError):
                    status = os.stat(os.path.join(path, name))
                    stamps[name] = status.st_size, status.st_mtime_ns
            return stamps

        return _retrying(f"list {path}", attempt)

    def unfinished(self, folder: str) -> list[str]:
        path = self._folder(folder)
        entries = _retrying(f"list {path}", lambda: self._entries(path))
        return sorted(name for name, _ in entries if is_temporary(name))

    def walk(self, folder: str) -> list[str]:
        top = self._folder(folder)

        def attempt() -> list[str]:
            keys = []
            pending = [f"{folder}/" if folder else ""]
            while pending:
                prefix = pending.pop()
                for name, is_folder in self._entries(os.path.join(self.url, prefix)):
                    if is_folder:
                        pending.append(f"{prefix}{name}/")
                    else:
                        keys.append(prefix + name)
            return sorted(keys)

        return _retrying(f"list {top}", attempt)

    def delete(self, keys: Iterable[str]) -> None:
        paths = [self._path(key) for key in keys]

        def attempt() -> None:
            for path in paths:
                try:
                    os.unlink(path)
                except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                    self._check_root()
            folders = sorted({os.path.dirname(path) for path in paths}, key=len, reverse=True)
            for folder in dict.fromkeys([self._prune(folder) for folder in folders]):
                # If another deleter has just pruned this one, the removal to make durable is its own.
                while not _sync_folder(folder) and folder != self.url:
                    folder = os.path.dirname(folder)

        _retrying(f"delete from {self.url}", attempt)

    def takes_direct_io(self, key: str) -> bool:
        """Whether the object at `key`, a page or more, can be read past the page cache."""

        def try_page(fd: int, size_bytes: int) -> bool:
            with mmap.mmap(-1, PAGE_BYTES) as page, memoryview(page) as view:
                _set_direct(fd, True)
                _read_into(fd, view, 0)
            return _is_direct(fd)

        return self._reading(self._path(key), try_page)

    def _path(self, key: str) -> str:
        return os.path.join(self.url, check_key(key))

    def _folder(self, folder: str) -> str:
        return self._path(folder) if check_folder(folder) else self.url

    def _publish(
        self, path: str, data: bytes | memoryview, rename: Callable[[str, str], None], direct: bool = False
    ) -> None:
        """Write, sync and rename. The new name is durable once its folders are synced."""
        for _ in range(_RACE_TRIES):
            temporary = temporary_key(path)
            try:
                _write_file(temporary, data, direct)
                rename(temporary, path)
                return
            except BaseException as error:
                with suppress(OSError):
                    os.unlink(temporary)
                if not isinstance(error, FileNotFoundError):
                    raise
            with suppress(FileNotFoundError):
                self._make_folder(os.path.dirname(path))
        raise _keeps_vanishing(path)

    def _make_folder(self, path: str) -> None:
        with suppress(FileExistsError):
            try:
                os.mkdir(path)
            except FileNotFoundError:
                self._make_folder(os.path.dirname(path))
                os.mkdir(path)
        if path == self.url:
            self._name_is_synced = False

    def _sync_to_root(self, folder: str) -> None:
        # All the way up, since whoever made a folder on the way may have died before syncing it.
        _sync_folder(folder)
        while folder != self.url:
            folder = os.path.dirname(folder)
            _sync_folder(folder)
        if not self._name_is_synced:
            folder = os.path.realpath(folder)
            while not os.path.ismount(folder):
                folder = os.path.dirname(folder)
                with suppress(PermissionError):  # a drop box can be written to but not opened
                    _sync_folder(folder)
            self._name_is_synced = True

    def _prune(self, folder: str) -> str:
        """Remove `folder` and its parents while they are empty. Returns the first that stays."""
        while folder != self.url:
            try:
                os.rmdir(folder)
            except FileNotFoundError:
                pass
            except OSError as error:
                if error.errno in (*_OCCUPIED, errno.ENOTDIR, errno.EBUSY):
                    break
                raise
            folder = os.path.dirname(folder)
        return folder

    def _reading(self, path: str, use: Callable[[int, int], T]) -> T:
        def attempt() -> T | None:
            try:
                # Non-blocking, or a named pipe in the object's place would hang the open.
                with _opened(path, os.O_RDONLY | os.O_NONBLOCK) as fd:
                    status = os.fstat(fd)
                    return use(fd, status.st_size) if stat.S_ISREG(status.st_mode) else None
            except (FileNotFoundError, NotADirectoryError):
                self._check_root()
                return None

        result = _retrying(f"read {path}", attempt)
        if result is None:
            raise FileNotFoundError(errno.ENOENT, "No such object", path)
        return result

    def _entries(self, path: str) -> list[tuple[str, bool]]:
        try:
            with os.scandir(path) as entries:
                return [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries]
        except (FileNotFoundError, NotADirectoryError):
            self._check_root()
            return []

    def _check_root(self) -> None:
        """Absence is believed only if the root is a folder, or is itself plainly absent."""
        with suppress(FileNotFoundError):
            os.stat(os.path.join(self.url, ""))


def _retrying(doing: str, attempt: Callable[[], T]) -> T:
    def explained() -> T:
        try:
            return attempt()
        except OSError as error:
            raise _failure(error, doing) from error

    return retrying(explained)


def _failure(error: OSError, doing: str) -> StorageError:
    cause, cure, transient = explain_os_error(error)
    kind = DiskFull if error.errno in (errno.ENOSPC, errno.EDQUOT) else StorageError
    return kind(f"Cannot {doing}: {cause}. {cure}", transient=transient)


def _keeps_vanishing(path: str) -> StorageError:
    return StorageError(
        f"Cannot write {path}: its folder cannot be made, or keeps vanishing. "
        "Check the path for a broken link, and that nothing else is deleting it."
    )


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    fd = os.open(path, flags, 0o666)
    try:
        yield fd
    finally:
        os.close(fd)


def _is_direct(fd: int) -> bool:
    return bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT)


def _set_direct(fd: int, direct: bool) -> None:
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT if direct else 0)
    except OSError as error:
        if error.errno != errno.EINVAL:  # the file system has no direct I/O
            raise


def _transfer(fd: int, data: bytes | memoryview, move: Callable[[memoryview, int], int]) -> int:
    """Call `move(rest, done_bytes)` until all is moved or it moves nothing. Returns the bytes moved."""
    done = 0
    # Views are released at once: one kept alive by a traceback would stop its slot from being unmapped.
    with memoryview(data) as outer, outer.cast("B") as view:
        while done < len(view):
            try:
                with view[done:] as rest:
                    count = move(rest, done)
            except OSError as error:
                # Only the kernel knows which alignments and mappings it takes for direct I/O.
                if error.errno not in (errno.EINVAL, errno.EFAULT) or not _is_direct(fd):
                    raise
                fcntl.fcntl(fd, fcntl.F_SETFL, 0)
                continue
            if not count:
                break
            done += count
    return done


def _read_into(fd: int, scratch: memoryview, offset: int) -> int:
    return _transfer(fd, scratch, lambda rest, done: os.preadv(fd, [rest], offset + done))


def _write_file(path: str, data: bytes | memoryview, direct: bool) -> None:
    size_bytes = memoryview(data).nbytes
    with _opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
        if direct and size_bytes % PAGE_BYTES == 0:
            _set_direct(fd, True)
        if _transfer(fd, data, lambda rest, done: os.pwrite(fd, rest, done)) < size_bytes:
            raise OSError(errno.EIO, "The file system took no more bytes")
        os.fsync(fd)


def _sync_folder(path: str) -> bool:
    """False if the folder is gone."""
    try:
        with _opened(path, os.O_RDONLY | os.O_DIRECTORY) as fd:
            os.fsync(fd)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # some network mounts sync no folders
            raise
    return True


def _rename_unless_taken(temporary: str, path: str) -> None:
    try:
        os.link(temporary, path)
    except FileExistsError:
        pass
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        _rename_through_gate(temporary, path)
    with suppress(FileNotFoundError):
        os.unlink(temporary)


def _rename_through_gate(temporary: str, path: str) -> None:
    """An exclusive rename for file systems without links, which a crash cannot leave locked.

    A folder can be renamed onto another only if that is empty, so the gate folder holds one candidate at
    a time, under a name of its own. Whoever sees a candidate there and then no object moves it into place.
    """
    gate, carrier = temporary_key(path, "0" * 16), temporary_key(path)
    candidate = os.path.join(carrier, os.path.basename(temporary))
    os.mkdir(carrier)
    try:
        os.rename(temporary, candidate)
        try:
            os.rename(carrier, gate)
        except OSError as error:
            if error.errno not in _OCCUPIED:
                raise
        with suppress(FileNotFoundError):
            for name in os.listdir(gate):
                try:
                    os.lstat(path)
                except FileNotFoundError:
                    os.rename(os.path.join(gate, name), path)
                else:
                    os.unlink(os.path.join(gate, name))
    finally:
        for remove, leftover in ((os.unlink, candidate), (os.rmdir, carrier), (os.rmdir, gate)):
            with suppress(OSError):
                remove(leftover)
