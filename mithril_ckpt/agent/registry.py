"""Finding, starting and listing this machine's agents. There is one per user, node name and root."""

import fcntl
import hashlib
import os
import select
import socket
import stat
import struct
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from mithril_ckpt._native import open_process
from mithril_ckpt.errors import CheckpointError, InvalidArgument
from mithril_ckpt.format.messages import Describe, Description
from mithril_ckpt.tiers.channel import Channel

_BACKLOG = 512
_LOG_KEPT_BYTES = 1 << 20
_LOG_TAIL_BYTES = 2000


def node_name() -> str:
    return os.environ.get("MITHRIL_NODE") or socket.gethostname()


def linger_s() -> float:
    """How long an agent without trainers keeps its memory."""
    text = os.environ.get("MITHRIL_LINGER") or "600"
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise InvalidArgument(f"MITHRIL_LINGER must be a number of seconds, not {text!r}")


def socket_folder() -> Path:
    # Not TMPDIR: schedulers give each job its own, and the next job must find the agent.
    folder = Path(os.environ.get("MITHRIL_SOCKET_DIR") or f"/tmp/mithril-{os.geteuid()}").absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        raise InvalidArgument(
            f"cannot use {folder} for agent sockets: {error}. Set MITHRIL_SOCKET_DIR."
        ) from None
    # A volume that a container runtime made is root's and open to all; both ends check the other's user.
    if status.st_uid not in (0, os.geteuid()) or not stat.S_ISDIR(status.st_mode):
        raise InvalidArgument(
            f"{folder} belongs to another user. Set MITHRIL_SOCKET_DIR to a folder of yours."
        )
    return folder


def peer_process(sock: socket.socket) -> int:
    """The pid at the other end (0 if it is in another pid namespace). Refuses another user."""
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if uid != os.geteuid():
        raise PermissionError(f"the other end of the socket is user {uid}, not {os.geteuid()}")
    return int(pid)


def await_exit(pid: int, *, timeout_s: float | None = None, or_hang_up: socket.socket | None = None) -> None:
    """Wait for a process to end. Raises `OSError` if it is gone or cannot be watched."""
    process = open_process(pid)
    try:
        poller = select.poll()
        poller.register(process, select.POLLIN)
        if or_hang_up:
            poller.register(or_hang_up, select.POLLHUP)
        poller.poll(None if timeout_s is None else timeout_s * 1000)
    finally:
        os.close(process)


@contextmanager
def _short(path: Path) -> Iterator[str]:
    """A name for `path` that fits a socket address, however deep its folder is."""
    folder = os.open(path.parent, os.O_PATH | os.O_CLOEXEC)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def _connect(path: Path, timeout_s: float) -> Channel:
    channel = Channel(socket.socket(socket.AF_UNIX))
    try:
        channel.socket.settimeout(timeout_s)
        with _short(path) as name:
            channel.socket.connect(name)
        peer_process(channel.socket)
    except BaseException:
        channel.close()
        raise
    return channel


@dataclass(frozen=True)
class Address:
    root: str
    node: str
    stem: Path

    @classmethod
    def of(cls, root: str, node: str) -> "Address":
        digest = hashlib.sha256(os.fsencode(f"{node}\0{root}")).hexdigest()[:24]
        return cls(root, node, socket_folder() / digest)

    def connect(self, timeout_s: float = 30.0) -> Channel:
        return _connect(self.stem.with_suffix(".sock"), timeout_s)

    def occupy(self) -> tuple[int, socket.socket] | None:
        """The lock and the listening socket, or None if an agent has them or is about to."""
        lock_path, socket_path = self.stem.with_suffix(".lock"), self.stem.with_suffix(".sock")
        self.stem.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(lock_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(lock).st_ino != lock_path.stat().st_ino:
                raise FileNotFoundError  # An agent that was leaving removed this lock.
        except (BlockingIOError, FileNotFoundError):
            os.close(lock)
            return None
        socket_path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        with _short(socket_path) as name:
            listener.bind(name)
        socket_path.chmod(0o600)
        listener.listen(_BACKLOG)
        return lock, listener

    def vacate(self, *, keep_log: bool = False) -> None:
        for suffix in (".sock", ".lock") if keep_log else (".log", ".sock", ".lock"):
            self.stem.with_suffix(suffix).unlink(missing_ok=True)

    def spawn(self) -> None:
        """Start an agent unless there is one. Connections queue from now on, while it starts."""
        occupied = self.occupy()
        if occupied is None:
            return
        lock, listener = occupied
        # Appended to, since the last agent's log may say why it died.
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        log = os.open(self.stem.with_suffix(".log"), flags, 0o600)
        if os.fstat(log).st_size > _LOG_KEPT_BYTES:
            os.ftruncate(log, 0)
        descriptors = (lock, listener.fileno())
        command = [sys.executable, "-P", "-m", "mithril_ckpt.agent", self.root, self.node, str(self.stem)]
        search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        try:
            # The child forks again and ends at once, so the agent is nobody's child but init's.
            subprocess.run(
                [*command, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                start_new_session=True,
                cwd="/",
                env={**os.environ, "PYTHONPATH": search_path},
                check=False,
            )
        finally:
            listener.close()
            os.close(lock)
            os.close(log)

    def log_tail(self) -> str:
        try:
            return (
                self.stem.with_suffix(".log").read_bytes()[-_LOG_TAIL_BYTES:].decode(errors="replace").strip()
            )
        except OSError:
            return ""


def agents(folder: Path | None = None) -> list[Description]:
    """The agents that answer. Asking starts none and keeps none alive."""
    found = []
    for path in sorted((folder or socket_folder()).glob("*.sock")):
        with suppress(OSError, CheckpointError):
            channel = _connect(path, 5.0)
            try:
                found.append(channel.call(Describe(), Description))
            finally:
                channel.close()
    return found
