"""Finding this machine's agents, one per user, node name and root, and their environment variables."""

import hashlib
import ipaddress
import os
import re
import select
import socket
import stat
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from mithril_ckpt._native import open_process
from mithril_ckpt.errors import CheckpointError, InvalidArgument
from mithril_ckpt.wire.channel import Channel, on_failure
from mithril_ckpt.wire.messages import Describe, Description

_ADDRESS = re.compile(r"(?:(?:\[(?P<v6>[^]]+)\]|(?P<v4>[^:]+)):)?(?P<port>[0-9]{1,5})")
_LOG_KEPT_BYTES = 1 << 20
_LOG_TAIL_BYTES = 2000


def node_name() -> str:
    return os.environ.get("MITHRIL_NODE") or socket.gethostname()


def namespace_id(kind: str) -> str:
    """Equal for processes in one Linux namespace of this kind, on one machine. Raises `OSError`."""
    return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink(f"/proc/self/ns/{kind}")


def linger_s() -> float:
    """How long an agent without trainers keeps its memory."""
    text = os.environ.get("MITHRIL_LINGER") or "600"
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise InvalidArgument(f"MITHRIL_LINGER must be a number of seconds, not {text!r}")


def trainers_start_agents() -> bool:
    text = (os.environ.get("MITHRIL_START_AGENT") or "1").strip().lower()
    if text not in ("0", "1", "false", "true"):
        raise InvalidArgument(
            f"MITHRIL_START_AGENT must be 0 (wait for `mithril agent`) or 1 (start one), not {text!r}"
        )
    return text in ("1", "true")


def socket_folder() -> Path:
    # Not TMPDIR: schedulers give each job its own, and the next job must find the agent.
    return make_socket_folder(
        Path(os.environ.get("MITHRIL_SOCKET_DIR") or f"/tmp/mithril-{os.geteuid()}").absolute()
    )


def make_socket_folder(folder: Path) -> Path:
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


def await_exit(pid: int, *, timeout_s: float | None = None, or_hang_up: socket.socket | None = None) -> bool:
    """Wait for a process to end, and say if it has. Raises `OSError` if it is gone or cannot be watched."""
    process = open_process(pid)
    try:
        poller = select.poll()
        poller.register(process, select.POLLIN)
        if or_hang_up:
            poller.register(or_hang_up, select.POLLHUP)
        return process in dict(poller.poll(None if timeout_s is None else timeout_s * 1000))
    finally:
        os.close(process)


@contextmanager
def short_name(path: Path) -> Iterator[str]:
    """A name for `path` that fits a socket address, however deep its folder is."""
    folder = os.open(path.parent, os.O_PATH | os.O_CLOEXEC)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def connect(path: Path, timeout_s: float | None) -> Channel:
    channel = Channel(socket.socket(socket.AF_UNIX))
    with on_failure(channel.close):
        channel.socket.settimeout(timeout_s)
        with short_name(path) as name:
            channel.socket.connect(name)
        peer_process(channel.socket)
    return channel


@dataclass(frozen=True)
class Address:
    """Where an agent is found. Its socket, lock and log are `stem` with a suffix each."""

    root: str
    node: str
    stem: Path

    @classmethod
    def of(cls, root: str, node: str) -> "Address":
        digest = hashlib.sha256(os.fsencode(f"{node}\0{root}")).hexdigest()[:24]
        return cls(root, node, socket_folder() / digest)

    def file(self, suffix: str) -> Path:
        return self.stem.with_suffix(suffix)

    def connect(self, timeout_s: float | None = 30.0) -> Channel:
        return connect(self.file(".sock"), timeout_s)

    def open_log(self) -> BinaryIO:
        """To append to, since the last agent's log may say why it died."""
        log = os.open(self.file(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)
        if os.fstat(log).st_size > _LOG_KEPT_BYTES:
            os.ftruncate(log, 0)
        return os.fdopen(log, "ab")

    def log_bytes(self) -> int:
        with suppress(OSError):
            return self.file(".log").stat().st_size
        return 0

    def log_tail(self, since_bytes: int = 0) -> str:
        try:
            log = self.file(".log").read_bytes()
        except OSError:
            return ""
        fresh = log[since_bytes:] if since_bytes <= len(log) else log
        return fresh[-_LOG_TAIL_BYTES:].decode(errors="replace").strip()


def agents(folder: Path | None = None) -> list[Description]:
    """The agents that answer. Asking starts none and keeps none alive."""
    found = []
    for path in sorted((folder or socket_folder()).glob("*.sock")):
        with suppress(OSError, CheckpointError), closing(connect(path, 5.0)) as channel:
            found.append(channel.call(Describe(), Description))
    return found


def metrics_address() -> tuple[str, int] | None:
    """Where MITHRIL_METRICS says to listen. A name is refused: it could resolve to more than was meant."""
    text = os.environ.get("MITHRIL_METRICS")
    if not text:
        return None
    if (match := _ADDRESS.fullmatch(text)) and 0 < int(match["port"]) < 65536:
        host = match["v6"] or match["v4"] or "localhost"
        with suppress(ValueError):
            return str(ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)), int(match["port"])
    raise InvalidArgument(
        f"MITHRIL_METRICS must be PORT (on loopback), IP:PORT or [IPV6]:PORT, not {text!r}. Unset it for no "
        "metrics."
    )
