"""Shared memory for slots, and how much of it the node can still give.

A region is a memfd: it needs no /dev/shm, passes over a Unix socket, and lives while any process holds it.
It can grow, and is sealed against shrinking, so that no mapping of it can ever fault.
"""

import errno
import os
import re
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import cast

from mithril_ckpt import _native
from mithril_ckpt.errors import InvalidArgument, OutOfMemory

HUGE_PAGE_BYTES = 2 << 20
SLOT_SLACK = 1 / 64  # The room in a slot beyond its image, as a share of that.
_PART_BYTES = 64 << 20
_ALLOCATING_THREADS = 4
# Left over for page tables and for the process to report the error in.
_HEADROOM_BYTES = 64 << 20
_MADV_POPULATE_READ = 22  # Linux 5.14
_MADV_COLLAPSE = 25  # Linux 6.1
_PROC = Path("/proc")
CURE = "Use fewer slots or peers, save less state, or raise the job's memory limit."

# File system type -> files with a limit, the file with the usage, and memory.stat's prefix for the subtree.
_CGROUP_FILES = {
    "cgroup": (["memory.limit_in_bytes"], "memory.usage_in_bytes", "total_"),
    "cgroup2": (["memory.max", "memory.high"], "memory.current", ""),
}

_open_regions: "weakref.WeakSet[Region]" = weakref.WeakSet()


class Region:
    """A mapping of the memfd `fd`, which the region owns from now on. A forked child gets neither."""

    def __init__(self, fd: int, *, writable: bool = True, populate: bool = False) -> None:
        self.fd = fd
        self._close_fd = weakref.finalize(self, os.close, fd)
        self._close_fd.atexit = False  # Another exit handler may still have to send it.
        self._view: memoryview | None = None
        _open_regions.add(self)
        try:
            os.set_inheritable(fd, False)
            self.nbytes = os.fstat(fd).st_size
            mapping = _native.Mapping(fd, self.nbytes, writable)
        except OSError as error:
            self.close()
            if error.errno == errno.ENOMEM:
                raise OutOfMemory(f"Cannot map a slot of {_size(self.nbytes)}. Raise `ulimit -v`.") from error
            raise
        self._view = memoryview(mapping)
        if populate:
            _populate(mapping, 0, self.nbytes)

    @classmethod
    def allocate(cls, nbytes: int, numa_node: int | None = None) -> "Region":
        """A zeroed region whose pages all exist, so that no later write can fault for want of memory."""
        if nbytes < 0 or nbytes % HUGE_PAGE_BYTES:
            raise InvalidArgument(f"A region's size must be a multiple of 2 MiB, not {nbytes} bytes.")
        require_memory(nbytes, "a slot")
        with _within_file_limit(nbytes):
            fd = _native.memory_file("mithril-slot", nbytes)
        return cls(fd)._with_pages(0, numa_node)

    def grown(self, nbytes: int, numa_node: int | None = None) -> "Region":
        """The same memory with zeros after it, in a new mapping. This one stays valid.

        Raises `PermissionError` for a slot of an earlier release, whose size is sealed. After any other
        error the memfd may be larger than this region, and lack pages there.
        """
        with _within_file_limit(nbytes):
            os.ftruncate(self.fd, nbytes)
        return Region(os.dup(self.fd))._with_pages(self.nbytes, numa_node)

    @property
    def id(self) -> int:
        """The same in every process that holds the slot, so it outlives the agent."""
        return os.fstat(self.fd).st_ino

    @property
    def view(self) -> memoryview:
        if self._view is None:
            raise InvalidArgument("This slot is closed, or belongs to the process that this one forked from.")
        return self._view

    def close(self) -> None:
        """Close the descriptor. Views that are still alive stay valid; the mapping ends with the last."""
        self._view = None
        self.fd = -1
        self._close_fd()
        _open_regions.discard(self)

    def _with_pages(self, start: int, numa_node: int | None) -> "Region":
        """From `start` to the end. If that fails, the region is closed."""
        starts = range(start, self.nbytes, _PART_BYTES)
        try:
            if numa_node is not None:
                _native.prefer_node(self.view, numa_node)
            if len(starts) == 1:
                self._reserve_part(start, start)
            else:
                with ThreadPoolExecutor(min(_ALLOCATING_THREADS, len(os.sched_getaffinity(0)))) as threads:
                    list(threads.map(partial(self._reserve_part, start), starts))
        except BaseException:
            self.close()
            raise
        return self

    def _reserve_part(self, first: int, start: int) -> None:
        mapping = cast(_native.Mapping, self.view.obj)
        stop = min(start + _PART_BYTES, self.nbytes)
        if start > first:
            # The node's other ranks allocate at the same moment, and each saw room for itself.
            missing_bytes = self.nbytes - os.fstat(self.fd).st_blocks * 512
            require_memory(missing_bytes, f"the rest of a slot of {_size(self.nbytes)}")
        try:
            # Huge pages make mapping and freeing a slot almost free. Collapsing gets them even where they
            # are off for shared memory, but only for a range that has a page already.
            for position in range(start, stop, HUGE_PAGE_BYTES):
                os.posix_fallocate(self.fd, position, 1)
            mapping.advise(_MADV_COLLAPSE, start, stop)
            os.posix_fallocate(self.fd, start, stop - start)
        except OSError as error:
            if error.errno in (errno.ENOMEM, errno.ENOSPC):
                raise OutOfMemory(f"The kernel refused a slot of {_size(self.nbytes)}. {CURE}") from error
            if error.errno != errno.EOPNOTSUPP:  # Some sandboxes have no fallocate; touching pages remains.
                raise
        _populate(mapping, start, stop)


@contextmanager
def _within_file_limit(nbytes: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.EFBIG:
            raise OutOfMemory(
                f"A slot of {_size(nbytes)} is over `ulimit -f`. Raise it, and send SIGTERM to an agent "
                "that has the old limit (see `mithril agents`)."
            ) from error
        raise


def map_once(fd: int, mapped: Mapping[int, Region], **how: bool) -> Region:
    """The region of `fd`: one of `mapped`, by id, unless it has grown since. This takes over `fd`."""
    status = os.fstat(fd)
    if (known := mapped.get(status.st_ino)) and known.nbytes == status.st_size:
        os.close(fd)
        return known
    return Region(fd, **how)


def _populate(mapping: _native.Mapping, start: int, stop: int) -> None:
    # Reading is enough: shared memory is mapped writable at once, and read faults come in batches.
    if mapping.advise(_MADV_POPULATE_READ, start, stop):
        memoryview(mapping)[start : stop : os.sysconf("SC_PAGE_SIZE")].tobytes()


def _close_inherited() -> None:
    for region in list(_open_regions):
        region.close()


os.register_at_fork(after_in_child=_close_inherited)


def available_bytes() -> int:
    """Memory that can be allocated without swapping or being killed, under every limit on this process."""
    return min(allowances())[0]


def spare_bytes() -> int:
    """The most that `require_memory` would allow."""
    return max(0, available_bytes() - _HEADROOM_BYTES)


def require_memory(nbytes: int, purpose: str, cure: str = CURE) -> None:
    """Raise OutOfMemory unless `nbytes` are available. `purpose` names the use: "3 slots of 2 GiB"."""
    available, limit = min(allowances())
    if nbytes + _HEADROOM_BYTES > available:
        raise OutOfMemory(
            f"Too little memory for {purpose}: {_size(nbytes)} needed, plus {_size(_HEADROOM_BYTES)} to "
            f"spare, but {limit} leaves {_size(available)}. {cure}"
        )


def allowances() -> Iterator[tuple[int, str]]:
    """What each limit leaves, and its name."""
    meminfo = _read_counters(_PROC / "meminfo")
    yield meminfo.get("MemAvailable:", meminfo["MemFree:"]) * 1024, "the node"
    for folder, kind in _cgroups():
        limit_files, usage_file, prefix = _CGROUP_FILES[kind]
        for name in limit_files:
            with suppress(OSError, ValueError):  # No such limit here: no file, or the word "max".
                limit = int((folder / name).read_text())
                if limit >= 1 << 62:
                    continue
                used = int((folder / usage_file).read_text())
                with suppress(OSError):
                    # The file lists hold the cache that can be dropped; shared memory is not on them.
                    stat = _read_counters(folder / "memory.stat")
                    used -= stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
                yield max(0, limit - used), f"the limit of {_size(limit)} in {folder / name}"


def _cgroups() -> Iterator[tuple[Path, str]]:
    """The folders of this process's memory cgroup and its visible ancestors."""
    try:
        memberships = (_PROC / "self/cgroup").read_text(errors="surrogateescape").splitlines()
        mounts = (_PROC / "self/mountinfo").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    paths = {}
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in mounts:
        mount, _, source = line.partition(" - ")
        kind, options = source.split(" ")[0], source.split(" ")[-1].split(",")
        if kind not in paths or (kind == "cgroup" and "memory" not in options):
            continue
        root, mount_point = (_unescape(field) for field in mount.split(" ")[3:5])
        inside = paths[kind].relative_to(root) if paths[kind].is_relative_to(root) else PurePosixPath()
        for level in (inside, *inside.parents):
            yield Path(mount_point, level), kind


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read_counters(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1}


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.0f} MiB"


def slot_bytes_for(image_bytes: int) -> int:
    """With a little room, so that a state that grows slowly does not need new slots at each step."""
    return -(-(image_bytes + int(image_bytes * SLOT_SLACK) + 1) // HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES
