"""Waits until this machine's agents have put what they hold into the root. No torch."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mithril_ckpt.errors import CheckpointError, Damaged, StorageError, Timeout, warn
from mithril_ckpt.options import DEFAULT_TIMEOUT_S
from mithril_ckpt.wire.agent_listener import Listener
from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.wire.local_agents import Address, connect, node_name, socket_folder
from mithril_ckpt.wire.messages import Describe, Description, Message, StoreHeld, Unstored

_PAUSE_S = 0.05
_RECONNECTIONS = 5
_STRANGER_PATIENCE_S = 5.0


@dataclass
class _Awaited:
    """One socket, and what its agent has said so far."""

    path: Path
    wanted: bool  # False while it may be another run's.
    channel: Channel | None = None
    agent: Description | None = None
    state: Unstored | None = None
    attempts_before: int | None = None
    reconnections: int = 0
    moved_at_s: float = field(default_factory=time.monotonic)

    @property
    def name(self) -> str:
        if self.agent is None:
            return f"the agent at {self.path}"
        return f"the agent of node {self.agent.node} for {self.agent.root}"

    @property
    def steps(self) -> str:
        steps = self.state.steps if self.state else []
        return f"step{'s' * (len(steps) > 1)} {', '.join(map(str, steps))}" if steps else "what it holds"

    def close(self) -> None:
        if self.channel:
            self.channel.close()
            self.channel = None


def wait_until_stored(root: str | None, timeout_s: float | None, tell: Callable[[str], None]) -> None:
    """For the agents of `root`, or all. One that fails is raised only when the others have finished.

    `timeout_s` bounds the whole wait. Without it, each agent gets the default timeout without progress.
    """
    started_s = time.monotonic()
    own = root and Address.of(root, node_name()).file(".sock")
    awaited = [_Awaited(path, own in (None, path)) for path in sorted(socket_folder().glob("*.sock"))]
    errors: list[CheckpointError] = []
    while awaited:
        for one in list(awaited):
            try:
                if not _has_finished(one, root, tell) and _is_worth_waiting_for(one, started_s, timeout_s):
                    continue
            except CheckpointError as error:
                errors.append(error)
            one.close()
            awaited.remove(one)
        if awaited:
            time.sleep(_PAUSE_S)
    if errors:
        raise errors[0] if len(errors) == 1 else CheckpointError("\n".join(map(str, errors)))


def _has_finished(one: _Awaited, root: str | None, tell: Callable[[str], None]) -> bool:
    """Take an answer if one is there, and ask again. An agent that is stopped holds up no other."""
    try:
        if one.channel is None:
            one.channel = connect(one.path, DEFAULT_TIMEOUT_S)
            one.channel.send(Describe())
        if not one.channel.readable():
            return False
        answer = one.channel.receive()
    except OSError as error:
        return _is_gone(one, error)
    if isinstance(answer, Description):
        one.agent, one.wanted = answer, root in (None, answer.root)
        if one.wanted:
            _ask(one.channel, StoreHeld(rescue=True))
        return not one.wanted
    if not isinstance(answer, Unstored):
        raise CheckpointError(f"{one.name} answered {answer}")
    if _judge(one, answer, tell):
        return True
    _ask(one.channel, StoreHeld(rescue=False))
    return False


def _is_gone(one: _Awaited, error: OSError) -> bool:
    """False if it is worth connecting again."""
    one.close()
    if one.state:  # Another agent may have its address by now, but not its slots.
        raise CheckpointError(f"{one.name} ended before it had stored {one.steps}")
    if isinstance(error, ConnectionRefusedError) and one.wanted:
        warn(f"{one.name} was killed. What it had not stored by then is lost: see `mithril ls`.")
        with suppress(OSError):  # Said once is enough.
            if listener := Listener.take(Address("", "", one.path.with_suffix(""))):
                listener.vacate(keep_log=True)
                listener.close()
    elif isinstance(error, PermissionError) and one.wanted:
        raise CheckpointError(f"{one.name} is another user's. Run `mithril wait` as the trainers' user.")
    elif not isinstance(error, FileNotFoundError | ConnectionRefusedError | PermissionError):
        one.reconnections += 1
        if one.reconnections > _RECONNECTIONS:
            raise CheckpointError(f"{one.name} keeps hanging up ({error}). It may be of an earlier release.")
        return False
    return True


def _ask(channel: Channel, request: Message) -> None:
    with suppress(OSError):  # An agent that leaves sends a last answer unasked, which can still be read.
        channel.send(request)


def _judge(one: _Awaited, state: Unstored, tell: Callable[[str], None]) -> bool:
    before, one.state = one.state, state
    if before is None or state.progress != before.progress:
        one.moved_at_s = time.monotonic()
    if state.done:
        if state.lost is not None:
            raise Damaged(f"{one.name} had no good copy of step {state.lost} to store. See its log.")
        if before:
            tell(f"{one.name} has stored what it holds")
        return True
    if before is None:
        tell(f"waiting for {one.name} to store {one.steps}")
    attempts = state.fault.attempts if state.fault else 0
    one.attempts_before = attempts if one.attempts_before is None else min(attempts, one.attempts_before)
    # Only after a fresh attempt, in case the cause was put right just before this call.
    if state.fault and not state.fault.transient and attempts > one.attempts_before + 1:
        raise StorageError(f"{one.name} cannot store {one.steps}: {state.fault.message}")
    return False


def _is_worth_waiting_for(one: _Awaited, started_s: float, timeout_s: float | None) -> bool:
    waited_s = time.monotonic() - (one.moved_at_s if timeout_s is None else started_s)
    limit_s = DEFAULT_TIMEOUT_S if timeout_s is None else timeout_s
    if not one.wanted and waited_s > min(limit_s, _STRANGER_PATIENCE_S):
        warn(f"{one.name} does not answer. It is taken to be another run's.")
        return False
    if waited_s <= limit_s:
        return True
    cause = "the root is slow" if one.state else "it does not answer, so it may be stopped"
    if one.state and one.state.fault:
        cause = one.state.fault.message
    raise Timeout(f"{one.name} has not stored {one.steps} after {waited_s:.0f} s: {cause}")
