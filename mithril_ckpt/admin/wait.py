"""Waits until this machine's agents have put what they hold into the root. No torch."""

import math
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
from mithril_ckpt.wire.messages import Describe, Description, StoreHeld, Unstored

_PAUSE_S = 0.05
_RECONNECTIONS = 5
_STRANGER_PATIENCE_S = 5.0


@dataclass
class _AwaitedAgent:
    """Owns the connection to one socket, and what its agent has said so far."""

    path: Path
    wanted: bool  # False while it may be another run's.
    channel: Channel | None = None
    agent: Description | None = None
    state: Unstored | None = None
    attempts_before: float = math.inf  # The fewest failed attempts that it has reported.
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

    def has_finished(self, root: str | None, tell: Callable[[str], None]) -> bool:
        """Take an answer if one is there, and ask again. An agent that is stopped holds up no other."""
        try:
            if self.channel is None:
                self.channel = connect(self.path, DEFAULT_TIMEOUT_S)
                self.channel.send(Describe())
            if not self.channel.readable():
                return False
            answer = self.channel.receive()
        except OSError as error:
            return self._is_gone(error)
        if isinstance(answer, Description):
            self.agent, self.wanted = answer, root in (None, answer.root)
            finished = not self.wanted
        elif isinstance(answer, Unstored):
            finished = self._take_answer(answer, tell)
        else:
            raise CheckpointError(f"{self.name} answered {answer}")
        if not finished:
            with suppress(OSError):  # An agent that leaves sends a last answer unasked, which can be read.
                self.channel.send(StoreHeld(rescue=isinstance(answer, Description)))
        return finished

    def _is_gone(self, error: OSError) -> bool:
        """False if it is worth connecting again."""
        self.close()
        if self.state:  # Another agent may have its address by now, but not its slots.
            raise CheckpointError(f"{self.name} ended before it had stored {self.steps}")
        if isinstance(error, ConnectionRefusedError) and self.wanted:
            warn(f"{self.name} was killed. What it had not stored by then is lost: see `mithril ls`.")
            with suppress(OSError):  # Said once is enough.
                if listener := Listener.take(Address("", "", self.path.with_suffix(""))):
                    listener.vacate(keep_log=True)
                    listener.close()
        elif isinstance(error, PermissionError) and self.wanted:
            raise CheckpointError(f"{self.name} is another user's. Run `mithril wait` as the trainers' user.")
        elif not isinstance(error, FileNotFoundError | ConnectionRefusedError | PermissionError):
            self.reconnections += 1
            if self.reconnections > _RECONNECTIONS:
                raise CheckpointError(
                    f"{self.name} keeps hanging up ({error}). It may be of an earlier release."
                )
            return False
        return True

    def _take_answer(self, state: Unstored, tell: Callable[[str], None]) -> bool:
        """True once the agent has nothing left to store."""
        before, self.state = self.state, state
        if before is None or state.progress != before.progress:
            self.moved_at_s = time.monotonic()
        if state.done:
            if state.lost is not None:
                raise Damaged(f"{self.name} had no good copy of step {state.lost} to store. See its log.")
            if before:
                tell(f"{self.name} has stored what it holds")
            return True
        if before is None:
            tell(f"waiting for {self.name} to store {self.steps}")
        attempts = state.fault.attempts if state.fault else 0
        self.attempts_before = min(attempts, self.attempts_before)
        # Only after a fresh attempt, in case the cause was put right just before this call.
        if state.fault and not state.fault.transient and attempts > self.attempts_before + 1:
            raise StorageError(f"{self.name} cannot store {self.steps}: {state.fault.message}")
        return False

    def is_worth_waiting_for(self, started_s: float, timeout_s: float | None) -> bool:
        waited_s = time.monotonic() - (self.moved_at_s if timeout_s is None else started_s)
        limit_s = DEFAULT_TIMEOUT_S if timeout_s is None else timeout_s
        if not self.wanted and waited_s > min(limit_s, _STRANGER_PATIENCE_S):
            warn(f"{self.name} does not answer. It is taken to be another run's.")
            return False
        if waited_s <= limit_s:
            return True
        cause = "the root is slow" if self.state else "it does not answer, so it may be stopped"
        if self.state and self.state.fault:
            cause = self.state.fault.message
        raise Timeout(f"{self.name} has not stored {self.steps} after {waited_s:.0f} s: {cause}")


def wait_until_stored(root: str | None, timeout_s: float | None, tell: Callable[[str], None]) -> None:
    """For the agents of `root`, or all. One that fails is raised only when the others have finished.

    `timeout_s` bounds the whole wait. Without it, each agent gets the default timeout without progress.
    """
    started_s = time.monotonic()
    own = root and Address.of(root, node_name()).file(".sock")
    awaited = [_AwaitedAgent(path, own in (None, path)) for path in sorted(socket_folder().glob("*.sock"))]
    errors: list[CheckpointError] = []
    while awaited:
        for one in list(awaited):
            try:
                if not one.has_finished(root, tell) and one.is_worth_waiting_for(started_s, timeout_s):
                    continue
            except CheckpointError as error:
                errors.append(error)
            one.close()
            awaited.remove(one)
        if awaited:
            time.sleep(_PAUSE_S)
    if errors:
        raise errors[0] if len(errors) == 1 else CheckpointError("\n".join(map(str, errors)))
