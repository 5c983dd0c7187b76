"""Waits until this machine's agents have put what they hold into the root. No torch."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mithril_ckpt.agent.registry import connect, socket_folder
from mithril_ckpt.errors import CheckpointError, Damaged, StorageError, Timeout
from mithril_ckpt.format.messages import Describe, Description, Message, Store, Unstored
from mithril_ckpt.options import DEFAULT_TIMEOUT_S
from mithril_ckpt.tiers.channel import Channel

_PAUSE_S = 0.05
_RECONNECTIONS = 5


@dataclass
class _Awaited:
    """One agent, and those that its trainers may start in its place."""

    path: Path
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
    awaited = [_Awaited(path) for path in sorted(socket_folder().glob("*.sock"))]
    errors: list[CheckpointError] = []
    while awaited:
        for one in list(awaited):
            try:
                if not _has_finished(one, root, tell):
                    _check_time(one, started_s, timeout_s)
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
    except (FileNotFoundError, ConnectionRefusedError, PermissionError):
        if one.state:
            raise CheckpointError(f"{one.name} ended before it had stored {one.steps}") from None
        return True
    except OSError as error:
        one.close()
        one.reconnections += 1
        if one.reconnections > _RECONNECTIONS:
            raise CheckpointError(
                f"{one.name} keeps hanging up ({error}). It may be of an earlier release."
            ) from None
        return False
    if isinstance(answer, Description):
        one.agent = answer
        if root not in (None, answer.root):
            return True
        _ask(one.channel, Store(rescue=True))
        return False
    if not isinstance(answer, Unstored):
        raise CheckpointError(f"{one.name} answered {answer}")
    if _judge(one, answer, tell):
        return True
    _ask(one.channel, Store(rescue=False))
    return False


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


def _check_time(one: _Awaited, started_s: float, timeout_s: float | None) -> None:
    waited_s = time.monotonic() - (one.moved_at_s if timeout_s is None else started_s)
    if waited_s <= (DEFAULT_TIMEOUT_S if timeout_s is None else timeout_s):
        return
    cause = "the root is slow" if one.state else "it does not answer, so it may be stopped"
    if one.state and one.state.fault:
        cause = one.state.fault.message
    raise Timeout(f"{one.name} has not stored {one.steps} after {waited_s:.0f} s: {cause}")
