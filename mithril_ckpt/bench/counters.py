"""What the kernel counts for some processes: memory held, bytes written and bytes sent. No torch.

Nothing here asks the engine, so a fault in its bookkeeping cannot flatter a figure.
"""

import os
import socket
import struct
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

_SAMPLE_EVERY_S = 0.02
# From linux/netlink.h, linux/inet_diag.h and linux/tcp.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, _ERROR, _DONE, _TCP_INFO = 4, 20, 0x301, 2, 3, 2
_HEADER = struct.Struct("=IHHII")
_REQUEST = struct.Struct("=BBBxI48x")
_INODE = struct.Struct("=68xI")
_ATTRIBUTE = struct.Struct("=HH")
_BYTES_RECEIVED = struct.Struct("=128xQ")


def resident_bytes(pid: int | str, *kinds: str) -> int:
    rows = (line.split() for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return sum(int(row[1]) * 1024 for row in rows if row[0].rstrip(":") in kinds)


def memory_files(pids: Collection[int]) -> dict[int, int]:
    """The bytes of each distinct memfd, by inode. One that is only mapped counts with the size of its map."""
    files = {}
    for pid in pids:
        for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
            if b" /memfd:" in line:
                span, _, _, _, inode, _ = line.split(maxsplit=5)
                start, stop = (int(address, 16) for address in span.split(b"-"))
                files[int(inode)] = stop - start
    return files | {status.st_ino: status.st_blocks * 512 for status in _opened(pids, "/memfd:")}


def written_bytes(pids: Collection[int]) -> int:
    """Since they started, in calls of the `write` family. `sendfile` counts too, and `send` does not."""
    rows = (line.split() for pid in pids for line in Path(f"/proc/{pid}/io").read_text().splitlines())
    return sum(int(count) for name, count in rows if name == "wchar:")


def received_bytes(pids: Collection[int]) -> dict[int, int]:
    """What has arrived on each of their open TCP connections over IPv4, by inode. Raises `OSError`.

    The loopback interface's own counter would include every other program on the machine.
    """
    theirs, found = {status.st_ino for status in _opened(pids, "socket:")}, {}
    for message in _tcp_sockets():
        (inode,), at = _INODE.unpack_from(message), _INODE.size
        while inode in theirs and at < len(message):
            length, kind = _ATTRIBUTE.unpack_from(message, at)
            if kind == _TCP_INFO:
                (found[inode],) = _BYTES_RECEIVED.unpack_from(message, at + _ATTRIBUTE.size)
            at += length + -length % 4
    return found


def _tcp_sockets() -> Iterator[bytes]:
    request = _REQUEST.pack(socket.AF_INET, socket.IPPROTO_TCP, 1 << _TCP_INFO - 1, 0xFFFFFFFF)
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + request)
        while True:
            data = kernel.recv(1 << 16)
            while data:
                length, kind, *_ = _HEADER.unpack_from(data)
                message, data = data[_HEADER.size : length], data[length + -length % 4 :]
                if kind in (_DONE, _ERROR):
                    if code := -struct.unpack_from("=i", message)[0]:
                        raise OSError(code, os.strerror(code))
                    return
                yield message


def _opened(pids: Collection[int], prefix: str) -> Iterator[os.stat_result]:
    for path in (path for pid in pids for path in Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(FileNotFoundError):
            # The second look is for a number that went to another file in between.
            if (name := os.readlink(path)).startswith(prefix):
                status = path.stat()
                if os.readlink(path) == name:
                    yield status


class PeakMemory:
    """The most that one node held inside the `with` block. Its thread takes CPU, so time nothing there.

    `earlier` are the inodes of memfds that the trainers had before they opened the Checkpointer.
    """

    def __init__(self, agent: int, trainers: Sequence[int], earlier: Collection[int] = ()) -> None:
        self.shared_bytes = self.private_bytes = 0  # Of all of them together, and of the agent.
        self._agent, self._pids, self._earlier = agent, [agent, *trainers], earlier
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> "PeakMemory":
        self._thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        if kind is None:
            self.sample()

    def _watch(self) -> None:
        with suppress(OSError):  # A process has died, and the last sample will say so.
            while not self._ended.wait(_SAMPLE_EVERY_S):
                self.sample()

    def sample(self) -> None:
        held = sum(nbytes for inode, nbytes in memory_files(self._pids).items() if inode not in self._earlier)
        self.shared_bytes = max(self.shared_bytes, held)
        self.private_bytes = max(self.private_bytes, resident_bytes(self._agent, "RssAnon"))
