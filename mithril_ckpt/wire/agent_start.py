"""The two ways in which an agent comes to run: a trainer starts it, or `mithril agent` takes the address."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from mithril_ckpt.errors import CheckpointError, Timeout, warn
from mithril_ckpt.wire.agent_listener import Listener
from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.wire.local_agents import Address
from mithril_ckpt.wire.messages import Done, TakeOver

_PAUSE_S = 0.1
_WORTH_SAYING_S = 5.0
_LOCK_PATIENCE_S = 60.0


def connect_or_start(address: Address, timeout_s: float) -> Channel:
    """Raises `ConnectionError` if the agent that this started has died already."""
    deadline_s = time.monotonic() + _LOCK_PATIENCE_S
    while time.monotonic() < deadline_s:
        with _usable(address):
            started = not (channel := _dial(address, timeout_s)) and _spawn(address)
            if channel := channel or _dial(address, timeout_s):
                return channel
        if started:
            raise ConnectionRefusedError("it ended at once")
        time.sleep(0.01)  # Another process holds the lock: an agent is starting or leaving.
    raise CheckpointError(
        f"the agent of node {address.node} does not start: another process holds {address.file('.lock')}, "
        "and does not listen"
    )


def await_sidecar(address: Address, timeout_s: float, wait_s: float, given_up: Callable[[], bool]) -> Channel:
    """Connect to `mithril agent`, which has `wait_s` to appear. `timeout_s` is the channel's."""
    absent = (
        f"node {address.node} has no agent for {address.root} in {address.stem.parent}, and "
        "MITHRIL_START_AGENT=0 keeps this trainer from starting one. Run `mithril agent` with the same root, "
        "MITHRIL_NODE and MITHRIL_SOCKET_DIR."
    )
    started_s, said = time.monotonic(), False
    while True:
        with _usable(address):
            if channel := _dial(address, timeout_s):
                return channel
        waited_s = time.monotonic() - started_s
        if given_up() or waited_s > wait_s:
            raise Timeout(f"after {waited_s:.0f} s, {absent} {address.log_tail()}".strip())
        if waited_s > _WORTH_SAYING_S and not said:
            said = True
            warn(f"{absent} Waiting for up to {wait_s:g} s.")
        time.sleep(_PAUSE_S)


def _dial(address: Address, timeout_s: float) -> Channel | None:
    with suppress(FileNotFoundError, ConnectionRefusedError):
        return address.connect(timeout_s)
    return None


@contextmanager
def _usable(address: Address) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot start the agent in {address.stem.parent}: {error}") from None


def _spawn(address: Address) -> bool:
    """Start an agent unless there is one. Connections queue from now on, while it starts."""
    if (listener := Listener.take(address)) is None:
        return False
    with closing(listener), address.open_log() as log:
        command = [sys.executable, "-P", "-m", "mithril_ckpt.agent", address.root, address.node]
        # The child forks again and ends at once, so the agent is nobody's child but init's. It keeps our
        # working directory, so that a relative path in any library's settings means the same to both.
        subprocess.run(
            [*command, str(address.stem), *map(str, listener.descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=listener.descriptors,
            start_new_session=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            check=False,
        )
    return True


def take_over(address: Address, waiting: Callable[[], None]) -> Listener:
    """Take the address, from an agent that a trainer started if there is one. That may take a while."""
    told = False
    while True:
        with _usable(address):
            if listener := Listener.take(address):
                return listener
        with suppress(OSError), closing(address.connect(None)) as channel:
            channel.call(TakeOver(), Done)
            if not told:
                told = True
                waiting()
            channel.expect(Done)
            return Listener.inherit(address, *channel.take_descriptors())
        time.sleep(_PAUSE_S)  # It has gone without handing over, or is only just starting.
