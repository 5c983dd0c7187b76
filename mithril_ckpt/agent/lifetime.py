"""When an agent exits, and who waits for that."""

import signal
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from mithril_ckpt.errors import CheckpointError, StorageError
from mithril_ckpt.wire import messages as m
from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.wire.local_agents import linger_s

if TYPE_CHECKING:
    from mithril_ckpt.agent.daemon import Daemon

_TICK_S = 0.1
_FIRST_TRAINER_S = 30.0
_LINK_GRACE_S = 3.0
_STUCK_AFTER_SIGTERM_S = 60.0
_STUCK_WITHOUT_TRAINERS_S = 3600.0


class Lifetime:
    """Owns the reasons to stay and to go, under the agent's lock.

    `run` has the main thread. The other public methods are for the threads of connections.
    """

    def __init__(self, daemon: "Daemon", resident: bool) -> None:
        self._daemon, self._agent, self._workers = daemon, daemon.agent, daemon.workers
        self._resident, self._linger_s = resident, linger_s()
        self._replacements: list[Channel] = []  # Each is a `mithril agent` that waits for the address.
        self._waiting: set[Channel] = set()  # Each is a `mithril wait`.
        self._sessions = 0  # With those of trainers that have left, and have yet to get their answer.
        self._signalled = False
        self._visited = False
        self._released = False  # The last trainer closed cleanly.
        self._exiting = False  # And is being told that the agent exits.

    def run(self) -> NoReturn:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "_signalled", True))
        for number in (signal.SIGUSR1, signal.SIGUSR2):  # Slurm may send its warning to every process.
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        agent, daemon = self._agent, self._daemon
        alone_since_s = moved_at_s = time.monotonic()
        progress, terminated = 0, False
        while True:
            daemon.listeners.stay_reachable()
            time.sleep(_TICK_S)
            now_s = time.monotonic()
            if signalled := self._signalled and not terminated:
                terminated, moved_at_s = True, now_s
                daemon.events.terminated()
            with agent.lock:
                agent.health.tick(now_s)
                daemon.events.sampler.sample()
                if agent.trainers:
                    alone_since_s = now_s
                if agent.health.progress != progress:
                    progress, moved_at_s = agent.health.progress, now_s
                # To those who watch a replica, an agent that goes is a fault. So a replacement waits.
                leaving = terminated or (bool(self._replacements) and not daemon.heartbeats.is_watching())
                if signalled or (leaving and not agent.leaving):
                    self._rescue()
                agent.set_leaving(leaving)
                still_s = now_s - moved_at_s
                abandoned = not agent.trainers and self._may_leave(now_s - alone_since_s, still_s)
                if not leaving:
                    if abandoned:
                        self._leave()
                elif not self._replacements and not all(trainer.starts_agents for trainer in agent.trainers):
                    moved_at_s = now_s  # They could get no other agent.
                elif self._workers.has_rescued() and self._sessions == len(agent.trainers):
                    self._exit(0)
                elif abandoned or (terminated and not self._waiting and still_s > _STUCK_AFTER_SIGTERM_S):
                    self._exit(1)

    def admit_trainer(self) -> bool:
        """False if it comes too late. Call with the lock."""
        self._visited, self._released = True, False
        self._sessions += not self._exiting
        return not self._exiting

    def end_session(self) -> None:
        with self._agent.lock:
            self._sessions -= 1

    def release(self, trainer: Channel, *, rescue: bool) -> None:
        """A trainer has closed. The last one waits until the work is done, and sees the agent exit."""
        agent, health, is_idle = self._agent, self._agent.health, self._workers.is_idle

        def failures() -> list[m.TierFault]:
            return [f for f in health.of_node.faults if f.tier in m.DURABLE and f.attempts > 1 and not f.full]

        progress = -1
        while True:
            with agent.lock:
                if agent.changed.wait_for(lambda: agent.trainers or is_idle() or failures(), _TICK_S):
                    break
            if health.progress != progress:
                progress = health.progress
                trainer.send(m.Update(health=m.JobHealth(-progress)))
        with agent.lock:
            agent.downlinks.await_confirmed(_LINK_GRACE_S)
            self._released = not agent.trainers
            done = self._released and is_idle()
            unsaved = failures() if rescue and agent.ledger.rescuing() else []
            self._exiting = done and not self._resident
            if done and self._resident:
                self._leave()
        try:
            trainer.send(m.Failure.of(StorageError(unsaved[0].message)) if unsaved else m.Left(self._exiting))
        finally:
            if self._exiting:
                self._exit(0)

    def store_held(self, channel: Channel, request: m.StoreHeld) -> m.Unstored:
        """Until `stop_waiting`, the channel gets one more answer if the agent exits."""
        with self._agent.lock:
            self._waiting.add(channel)
            if request.rescue and self._agent.writers():  # After a crash, it has begun already.
                self._rescue()
            return self._workers.unstored()

    def stop_waiting(self, channel: Channel) -> None:
        if channel in self._waiting:
            with self._agent.lock:
                self._waiting.remove(channel)

    def queue_replacement(self, channel: Channel) -> None:
        agent = self._agent
        if self._resident and not self._signalled:
            raise CheckpointError(
                f"node {agent.node} has an agent for {agent.url} already: see `mithril agents`"
            )
        channel.send(m.Done())
        with agent.lock:
            self._replacements.append(channel)
        try:
            channel.readable(None)  # Until it gives up, or this process ends.
        finally:
            with agent.lock:
                self._replacements.remove(channel)

    def _rescue(self) -> None:
        with self._agent.change() as ledger:
            ledger.rescue(everything=True)

    def _may_leave(self, alone_s: float, still_s: float) -> bool:
        if not self._visited:
            return alone_s > _FIRST_TRAINER_S
        if self._daemon.successor_check.run_is_deleted():
            return True
        if not self._workers.is_idle():
            return min(alone_s, still_s) > self._linger_s + _STUCK_WITHOUT_TRAINERS_S
        holds_nothing = not any(piece.slot for piece in self._agent.ledger.pieces.values())
        return alone_s > self._linger_s or ((self._released or holds_nothing) and alone_s > _LINK_GRACE_S)

    def _leave(self) -> None:
        """A resident agent only gives all its memory back. Call with the lock."""
        if not self._resident:
            self._exit(0)
        elif self._agent.ledger.pool.slots:
            with self._agent.change() as ledger:
                self._agent.switch_run("")
                ledger.pool.sweep()

    def _exit(self, status: int) -> NoReturn:
        with self._agent.lock:
            for channel in self._waiting:
                with suppress(OSError):
                    channel.send(self._workers.unstored())
            replacements = list(self._replacements)
        self._daemon.events.flush()
        self._daemon.listeners.exit(status, replacements)
