"""Serving and reaching the c10d store at which the replicas meet."""

import socket
import time
from contextlib import closing
from datetime import timedelta

from torch.distributed import DistError, TCPStore

from mithril_ckpt.errors import GroupStopped, InvalidArgument, Timeout
from mithril_ckpt.world.bounded_store import BoundedStore, Caller, NoAnswer

# Losing the store costs a restart of the whole job, so a short `stuck_after` does not make us hasty.
LEAST_SILENCE_S = 15.0
_SLOW_CONNECT_S = 8.0  # TCPStore looks its peer up in DNS, where one lost packet costs 5 s.
_KNOCK_TIMEOUT_S = 5.0
_KNOCK_PAUSE_S = 0.2
_LOST = "The group's store is lost"


class GroupStore(BoundedStore):
    """The store that a group cannot go on without."""

    @staticmethod
    def lost(cause: str) -> GroupStopped:
        return GroupStopped(
            f"{_LOST} ({cause}). Start a store and restart the job; it resumes from the newest checkpoint."
        )

    silent = lost


def is_loss(error: BaseException) -> bool:
    """By its text, since that is all that is left of an error that another rank has passed on."""
    return isinstance(error, GroupStopped) and _LOST in str(error)


def parse_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 1 << 16:
        raise InvalidArgument(f"The store's address is {address!r}. Give it as HOST:PORT.")
    return host.strip("[]"), int(port)


def address_of(store: TCPStore) -> str:
    return f"[{store.host}]:{store.port}" if ":" in store.host else f"{store.host}:{store.port}"


def serve(host: str = "127.0.0.1", port: int = 0) -> TCPStore:
    """Serve a store on `host` alone, for as long as the result is kept."""
    # Left to itself, TCPStore listens on every interface whatever host it is given.
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except (OSError, OverflowError) as error:
        raise InvalidArgument(
            f"Cannot serve the store on {host}:{port}: {error}. "
            "Give an address of this machine and a free port."
        ) from error
    port = listener.getsockname()[1]
    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def connect(address: str, timeout_s: float) -> TCPStore:
    host, port = parse_address(address)
    deadline_s = time.monotonic() + timeout_s

    def reach() -> TCPStore:
        # TCPStore would go on trying past its timeout, and abort a process that is exiting when it returns.
        while True:
            try:
                socket.create_connection((host, port), _KNOCK_TIMEOUT_S).close()
            except OSError:
                if time.monotonic() > deadline_s:
                    raise
                time.sleep(_KNOCK_PAUSE_S)
            else:
                return TCPStore(host, port, timeout=timedelta(seconds=timeout_s), wait_for_workers=False)

    try:
        with closing(Caller()) as caller:
            return caller.run(reach, max(timeout_s, LEAST_SILENCE_S), _SLOW_CONNECT_S)
    except (DistError, NoAnswer, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise Timeout(
            f"No store answered at {address} ({cause}). Start one there with "
            f"`mithril store --host {host} --port {port}`."
        ) from None
