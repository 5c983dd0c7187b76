"""A stand-in for `os` in `storage/disk.py`: real files, calls that fail on request, and power cuts.

It makes no real fsync. It notes what each one would have made durable, and promises no more than POSIX
does: a file's bytes after an fsync of the file, a name after an fsync of its folder.
"""

import os
import shutil
import threading
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

from mithril_ckpt.storage.store import is_temporary

_CHANGES = {"pwrite", "fsync", "rename", "link", "unlink", "mkdir", "rmdir"}
_CALLS = _CHANGES | {"open", "close", "read", "preadv", "scandir", "listdir", "stat", "fstat", "lstat"}


@dataclass(eq=False)
class _Inode:
    """As of its last fsync."""

    is_folder: bool
    data: bytes = b""
    entries: dict = field(default_factory=dict)


def lay_out(top, contents):
    """Make `top` hold exactly `contents`: pairs of a relative path and its bytes, or None for a folder."""
    shutil.rmtree(top, ignore_errors=True)
    os.mkdir(top)
    for path, data in contents:
        if data is None:
            os.mkdir(f"{top}/{path}")
        else:
            with open(f"{top}/{path}", "wb") as file:
                file.write(data)


class FailingDiskDouble:
    """`top` is where the disk is mounted. All that is in it at the start counts as durable."""

    def __init__(self, top):
        self.top = str(top)
        self.path = SimpleNamespace(**vars(os.path) | {"ismount": lambda path: path == self.top})
        self.calls = []
        self.fired = 0
        self.error_for = lambda index: None  # An errno for the call of that number.
        self.loses_sync = lambda path: False
        self.after_change = lambda: None
        self._paths, self._inodes = {}, {}
        self._lock = threading.RLock()  # A call and the note of it are one step for the store's threads.
        for parent, _, names in os.walk(self.top, topdown=False):
            for path in [*(f"{parent}/{name}" for name in names), parent]:
                self._born(path)
                self._sync(path)

    def __getattr__(self, name):
        value = partial(self._locked_call, name) if name in _CALLS else getattr(os, name)
        setattr(self, name, value)
        return value

    def after_power_cut(self, lands):
        """What `lay_out` takes. `lands()` says whether one change of a name that was not synced survives."""

        def below(inode, path):
            here = f"{self.top}/{path}"
            is_live = os.path.isdir(here) and self._inode(here) is inode
            now = self._entries(here) if is_live else {}
            for name in sorted(inode.entries.keys() | now.keys()):
                old, new = inode.entries.get(name), now.get(name)
                child = new if old is not new and lands() else old
                if child and not is_temporary(name):
                    yield path + name, None if child.is_folder else child.data
                    if child.is_folder:
                        yield from below(child, f"{path}{name}/")

        return tuple(below(self._inode(self.top), ""))

    def _locked_call(self, *args):
        with self._lock:
            return self._call(*args)

    def _call(self, name, target, *args):
        path = self._paths.get(target, target)
        assert path.startswith(self.top), f"{name} of {path}"
        if name == "close":  # It releases the descriptor even when it fails.
            os.close(target)
            if not is_temporary(path):
                return None
        self.calls.append((name, path))
        if number := self.error_for(len(self.calls) - 1):
            self.fired += 1
            raise OSError(number, os.strerror(number))
        result = None if name in ("close", "fsync") else getattr(os, name)(target, *args)
        if name == "open":
            self._paths[result] = path
        if name == "mkdir" or (name == "open" and args[0] & os.O_CREAT):
            self._born(path)
        if name == "fsync" and not self.loses_sync(os.path.relpath(path, self.top)):
            self._sync(path)
        if name in _CHANGES:
            self.after_change()
        return result

    def _born(self, path):
        self._inodes[os.stat(path).st_ino] = _Inode(os.path.isdir(path))

    def _inode(self, path):
        return self._inodes[os.stat(path).st_ino]

    def _entries(self, folder):
        with os.scandir(folder) as entries:
            return {entry.name: self._inodes[entry.inode()] for entry in entries}

    def _sync(self, path):
        inode = self._inode(path)
        if inode.is_folder:
            inode.entries = self._entries(path)
        else:
            with open(path, "rb") as file:
                inode.data = file.read()
