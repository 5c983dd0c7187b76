"""An agent's Unix socket, and the lock that makes it the only agent at its address."""

import fcntl
import os
import socket
import stat
from contextlib import suppress
from pathlib import Path

from mithril_ckpt.wire.channel import on_failure
from mithril_ckpt.wire.local_agents import Address, make_socket_folder, short_name

_BACKLOG = 512
_MODE = 0o600 | stat.S_ISVTX  # systemd-tmpfiles spares files that have the sticky bit.


class Listener:
    """Both descriptors may be passed to another process, which then has the address without a gap."""

    def __init__(self, address: Address, lock: int, sock: socket.socket) -> None:
        self.address, self.socket, self._lock = address, sock, lock
        self._bound = _inode(address.file(".sock"))

    @classmethod
    def take(cls, address: Address) -> "Listener | None":
        """None if an agent has the address, or is about to."""
        if (lock := _lock(address.file(".lock"))) is None:
            return None
        with on_failure(lambda: os.close(lock)):
            return cls(address, lock, _bind(address.file(".sock")))

    @classmethod
    def inherit(cls, address: Address, lock: int, sock: int) -> "Listener":
        for descriptor in (lock, sock):
            os.set_inheritable(descriptor, False)  # A credential helper that hangs must not keep them.
        return cls(address, lock, socket.socket(fileno=sock))

    @property
    def descriptors(self) -> tuple[int, int]:
        return self._lock, self.socket.fileno()

    def renew(self) -> bool:
        """Put back what was cleaned out of the folder. True if there is a new `socket` to accept on."""
        if not self._has_lock():
            if (lock := _lock(self.address.file(".lock"))) is None:
                return False  # Another agent came in between. The address is ours again when it leaves.
            os.close(self._lock)
            self._lock, self._bound = lock, None
        path = self.address.file(".sock")
        if self._bound and self._bound == _inode(path):
            return False
        old, self.socket = self.socket, _bind(path)
        self._bound = _inode(path)
        old.shutdown(socket.SHUT_RDWR)  # Ends the thread that accepts on it, which closes it.
        return True

    def vacate(self, *, keep_log: bool = False) -> None:
        if self._has_lock():
            for suffix in (".sock", ".lock") if keep_log else (".log", ".sock", ".lock"):
                self.address.file(suffix).unlink(missing_ok=True)

    def close(self) -> None:
        self.socket.close()
        os.close(self._lock)

    def _has_lock(self) -> bool:
        return os.fstat(self._lock).st_ino == _inode(self.address.file(".lock"))


def _inode(path: Path) -> int | None:
    with suppress(OSError):
        return path.lstat().st_ino
    return None


def _lock(path: Path) -> int | None:
    make_socket_folder(path.parent)
    lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, _MODE)
    with suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(lock).st_ino == _inode(path):  # Or an agent that was leaving has removed this file.
            return lock
    os.close(lock)
    return None


def _bind(path: Path) -> socket.socket:
    path.unlink(missing_ok=True)
    sock = socket.socket(socket.AF_UNIX)
    with on_failure(sock.close), short_name(path) as name:
        sock.bind(name)
        path.chmod(_MODE)
        sock.listen(_BACKLOG)
    return sock
