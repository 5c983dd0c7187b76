"""Runs a whole replica group on one machine: the store, the replicas, and a pool of spares kept full."""

import logging
import os
import signal
import socket
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

from torch.distributed import TCPStore

from mithril_ckpt.recovery import store
from mithril_ckpt.recovery.gpu_shares import GpuShares, visible_gpus
from mithril_ckpt.recovery.group_keys import GroupKeys
from mithril_ckpt.recovery.rules import membership
from mithril_ckpt.recovery.rules.membership import Stage, View

logger = logging.getLogger(__name__)

_POLL_S = 0.05
_FENCED_GRACE_S = 5.0
_SHUTDOWN_GRACE_S = 30.0
# A spare that keeps failing is started again after a pause that doubles, until one has lasted.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 60.0


class Process(Protocol):
    """The leader of a process group of its own."""

    @property
    def pid(self) -> int: ...

    def poll(self) -> int | None: ...


Spawn = Callable[[dict[str, str]], Process]


def spawner(command: Sequence[str]) -> Spawn:
    return lambda env: subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, start_new_session=True)


@dataclass(frozen=True)
class GroupShape:
    replicas: int
    spares: int = 0
    ranks: int = 1

    @property
    def nodes(self) -> int:
        return self.replicas + self.spares


@dataclass
class LaunchedReplica:
    node: str
    ranks: list[Process]
    # What torchrun would provide: the store at which the ranks set up their own process group.
    rendezvous: TCPStore
    fenced_at: float | None = None
    code: int | None = None
    started_at: float = field(default_factory=time.monotonic)

    def is_named(self, name: str) -> bool:
        return name.startswith(f"{self.node}:{self.ranks[0].pid}:")

    def was_seated(self, view: View) -> bool:
        lost = (fault.name for fault in view.faults if fault.replica is not None)
        return any(map(self.is_named, (*(seat.name for seat in view.seats), *lost)))

    def alive(self) -> list[int]:
        return [rank.pid for rank in self.ranks if rank.poll() is None]

    def kill(self) -> None:
        _send(os.killpg, self.alive(), signal.SIGKILL)

    def poll(self) -> int | None:
        """The first failure's exit code, once every rank is gone. One failure takes the others along."""
        codes = [rank.poll() for rank in self.ranks]
        self.code = self.code or next((code for code in codes if code), None)
        if None not in codes:
            return self.code or 0
        if self.code:
            self.kill()
        return None


class Launcher:
    """Owns the replicas' processes. One thread calls `run`."""

    def __init__(
        self,
        spawn: Spawn,
        shape: GroupShape,
        *,
        refill: bool = True,
        max_restarts: int = 3,
        most_gpus: int | None = None,
    ) -> None:
        self.running: dict[int, LaunchedReplica] = {}
        self.view: View | None = None
        self._spawn = spawn
        self._shape = shape
        self._refill = refill
        self._max_restarts = max_restarts
        self._gpus = GpuShares(visible_gpus()[:most_gpus], shape.nodes, shape.ranks)
        if self._gpus.shared:
            logger.warning(
                "%d ranks take turns on %d GPUs, and NCCL runs over sockets. That is for trying things out.",
                shape.nodes * shape.ranks,
                len(self._gpus.gpus),
            )
        self._stopping = False  # Not an Event: a signal's handler may run while this thread holds its lock.
        self._preempting = self._deferred = False
        self._furthest_step = 0
        self._crashes = 0  # Of replicas, since the last new step.
        self._restarts = 0
        self._spare_crashes: Counter[int] = Counter()  # In a row, by node.
        self._due_at: dict[int, float] = {}  # When to start a spare, by node.

    def stop(self) -> None:
        """Pass SIGTERM on to all ranks and make `run` return. A signal handler may call this."""
        self._stopping = True

    def preempt(self) -> None:
        """Pass SIGUSR1 on to the ranks that train. A signal handler may call this."""
        self._preempting = True

    def run(self) -> int:
        """Returns the exit code for the whole job."""
        server = store.serve()
        while True:
            try:
                outcome = self._attempt(server)
            finally:
                self._shut_down()
            if isinstance(outcome, int):
                return outcome
            if self._restarts == self._max_restarts:
                logger.error("Giving up after %d restarts without progress: %s.", self._restarts, outcome)
                return 1
            self._restarts += 1
            logger.warning("Restarting from the newest checkpoint: %s.", outcome)
            earlier, server = server, store.serve()
            GroupKeys(server).succeed(GroupKeys(earlier))

    def _attempt(self, server: TCPStore) -> int | str:
        """The job's exit code, or the reason to restart it."""
        keys, self._address, self._crashes, worst = GroupKeys(server), store.address_of(server), 0, 0
        keys.refuse_requeues()  # A spare that is still starting when the job ends is no new job.
        self._due_at = {}
        for index in range(self._shape.nodes):
            self._launch(index)
        while self._pause():
            codes = {index: replica.poll() for index, replica in self.running.items()}
            view = self.view = keys.peek()
            self._follow(view)
            ended = view is not None and view.stage is Stage.ENDED
            if view is not None and (view.attempt or view.failure):
                if view.saved:
                    logger.error("Stopped with step %s saved: %s.", view.step, view.failure)
                    return self._drain(1)
                if ended or view.attempt:
                    return view.failure or "the group failed"
            for index, code in codes.items():
                if code is None:
                    continue
                gone, is_new = self.running.pop(index), view is None or view.step is None
                came_as_spare = not is_new or index >= self._shape.replicas
                is_idle = came_as_spare and not (view and gone.was_seated(view))
                if view is not None and ended:
                    worst = worst or (code if any(gone.is_named(seat.name) for seat in view.seats) else 0)
                elif code > 0 and is_new and not is_idle and not self._restarts:
                    logger.error(
                        "The script failed on %s, with exit code %d, before training.", gone.node, code
                    )
                    return code
                elif (code or view is not None) and not self._replace(index, gone, code, is_idle=is_idle):
                    cause = f"{self._crashes} incarnations failed without a step being committed"
                    if not (view and view.step and self._holds_step(view)):
                        return cause
                    keys.update(partial(membership.stop, cause=cause))  # A restart would lose their steps.
            for index, due_at in list(self._due_at.items()):
                if due_at <= time.monotonic() and not ended:
                    self._launch(index)
            if not self.running:
                return (128 - worst if worst < 0 else worst) if ended or not self._crashes else "all exited"
        return 128 + signal.SIGTERM

    def _follow(self, view: View | None) -> None:
        if view is None:
            return
        if (view.step or 0) > self._furthest_step:
            self._furthest_step, self._crashes, self._restarts = view.step or 0, 0, 0
        if self._preempting and view.stage is not Stage.ENDED:
            self._pass_on_preemption(view)
        for replica in self.running.values():
            if replica.fenced_at is not None:
                if time.monotonic() - replica.fenced_at > _FENCED_GRACE_S:
                    replica.kill()
            elif any(replica.is_named(fault.name) for fault in view.faults):
                replica.fenced_at = time.monotonic()

    def _pause(self) -> bool:
        """False once it has been told to stop."""
        time.sleep(_POLL_S)
        return not self._stopping

    def _pass_on_preemption(self, view: View) -> None:
        """The signal would kill a rank that has yet to call `should_stop`, and one rank is enough."""
        seated = [each for each in self.running.values() if any(each.is_named(s.name) for s in view.seats)]
        ready = [pid for each in seated for pid in each.alive() if _catches(pid, signal.SIGUSR1)]
        _send(os.kill, ready, signal.SIGUSR1)
        if not ready and not self._deferred:
            logger.warning("SIGUSR1 will be passed on once the training loop has called should_stop().")
        self._preempting = self._deferred = not ready

    def _holds_step(self, view: View) -> bool:
        return any(each.is_named(s.name) for each in self.running.values() for s in view.seats if s.synced)

    def _replace(self, index: int, gone: LaunchedReplica, code: int, *, is_idle: bool) -> bool:
        """False if too many replicas have failed. An idle spare's trouble never counts."""
        self._crashes += not is_idle
        if not is_idle and self._crashes > 2 * self._shape.nodes:
            return False
        in_a_row = is_idle and time.monotonic() - gone.started_at < 2 * _LONGEST_PAUSE_S
        crashes = self._spare_crashes[index] = min(16, self._spare_crashes[index] + 1) if in_a_row else 0
        pause_s = min(_LONGEST_PAUSE_S, _FIRST_PAUSE_S * 2 ** (crashes - 2)) if crashes > 1 else 0
        how = f"signal {-code}" if code < 0 else f"exit code {code}"
        then = f"; starting a spare there{f' in {pause_s:g} s' * bool(pause_s)}"
        logger.warning("%s ended with %s%s.", gone.node, how, then * self._refill)
        if self._refill:
            self._due_at[index] = time.monotonic() + pause_s
        return True

    def _launch(self, index: int) -> None:
        self._due_at.pop(index, None)
        # A node keeps its name, so that a new incarnation finds the agent and the memory of the last.
        node, ranks, rendezvous = f"{socket.gethostname()}-{index}", self._shape.ranks, store.serve()
        env = {
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            **os.environ,
            "MITHRIL_STORE": self._address,
            "MITHRIL_REPLICAS": str(self._shape.replicas),
            "MITHRIL_REPLICA": str(index) if index < self._shape.replicas else "spare",
            "MITHRIL_NODE": node,
            "MITHRIL_HOST": "127.0.0.1",
            "MASTER_ADDR": rendezvous.host,
            "MASTER_PORT": str(rendezvous.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": str(ranks),
        }
        self.running[index] = replica = LaunchedReplica(node, [], rendezvous)
        for rank in range(ranks):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank), **self._gpus.environment(index, rank)}
            replica.ranks.append(self._spawn(env | own))

    def _drain(self, code: int) -> int:
        """Let the ranks leave by themselves."""
        deadline = time.monotonic() + _SHUTDOWN_GRACE_S
        while time.monotonic() < deadline and None in [each.poll() for each in self.running.values()]:
            time.sleep(_POLL_S)
        return code

    def _shut_down(self) -> None:
        # At first the ranks alone: one whose data-loader workers die raises, and cannot stop in good order.
        ranks, deadline = self._alive(), time.monotonic() + _SHUTDOWN_GRACE_S
        _send(os.kill, ranks, signal.SIGTERM)
        _send(os.killpg, ranks, signal.SIGCONT)
        while ranks and time.monotonic() < deadline:
            time.sleep(_POLL_S)
            for replica in self.running.values():
                replica.poll()
            before, ranks = ranks, self._alive()
            # What a rank leaves behind goes at once: later, its group's number may be another's.
            _send(os.killpg, [pid for pid in before if pid not in ranks], signal.SIGKILL)
        _send(os.killpg, ranks, signal.SIGKILL)
        self._drain(0)
        self.running = {}

    def _alive(self) -> list[int]:
        return [pid for replica in self.running.values() for pid in replica.alive()]


def _catches(pid: int, number: int) -> bool:
    with suppress(OSError):
        _, _, rest = Path(f"/proc/{pid}/status").read_bytes().partition(b"\nSigCgt:")
        return bool(rest and int(rest.split()[0], 16) >> (number - 1) & 1)
    return False


def _send(kill: Callable[[int, int], None], pids: list[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            kill(pid, number)
