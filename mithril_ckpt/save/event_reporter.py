"""The trainer's part in the event log: it tells the agent when it saves, and why it goes."""

import os
import sys
import threading
import time
import traceback
from contextlib import suppress

from mithril_ckpt.errors import CheckpointError, InvalidArgument
from mithril_ckpt.format.events import Cause, Mark, Recovery, ReplicaFault, Start, Straggler
from mithril_ckpt.format.records import Claim
from mithril_ckpt.options import Options
from mithril_ckpt.save.agent_session import AgentSession
from mithril_ckpt.save.writer import Writer
from mithril_ckpt.wire.messages import LogEntry, LogExit, OpenLog
from mithril_ckpt.world.world import World


class EventReporter:
    """Nothing here waits for a reply. `fault` may come from any thread, the rest from the training one."""

    def __init__(self, session: AgentSession, world: World, writer: Writer, options: Options) -> None:
        self._session, self._world, self._writer, self._options = session, world, writer, options
        self._training_since_s, self._restore_s = time.time(), 0.0
        self._told_waits_s = 0.0
        self._opening: OpenLog | None = None
        self._opened_at_restart = -1
        self._telling = threading.Lock()
        # Not the errors themselves, whose frames could keep a failed attempt's tensors alive.
        self._old_errors = {_identify(error) for error in _errors(uncaught=True)}

    def restored(self, started_s: float) -> None:
        self._training_since_s = time.time()
        self._restore_s += time.perf_counter() - started_s

    def saved(self, step: int, save_s: float) -> None:
        stalled_s, job = save_s + self._fresh_waits_s(), self._world.job
        if job and self._world.place.rank == 0:
            self._enter(job.claim, LogEntry(mark=Mark(step, time.time(), stalled_s)))

    def fault(self, replica: int, cause: str, at_s: float) -> None:
        if at_s > time.time() + 86_400:
            raise InvalidArgument(f"at={at_s} is in the future. Give seconds, as time.time() does.")
        self._enter_for_group(LogEntry(fault=ReplicaFault(replica, at_s, _printable(cause))))

    def recovered(self, share: float) -> None:
        if isinstance(share, bool) or not isinstance(share, int | float) or not 0 < share <= 1:
            raise InvalidArgument(f"share must be more than 0 and at most 1, not {share!r}")
        self._enter_for_group(LogEntry(recovery=Recovery(time.time(), float(share))))

    def straggled(self, replica: int, node: str, factor: float, lost_s: float) -> None:
        """`lost_s` is the time lost since the last such call."""
        straggler = Straggler(replica, _printable(node), time.time(), factor, lost_s)
        self._enter_for_group(LogEntry(straggler=straggler))

    def leaving(self, closing_since_s: float | None = None) -> None:
        """Say why this trainer is about to go. An error's text may hold secrets, so it is left out."""
        errors = _errors(uncaught=closing_since_s is None)
        error = next((error for error in errors if _identify(error) not in self._old_errors), None)
        cause: Cause = "closed"
        detail = "" if closing_since_s else "without close()"
        if self._world.preempted:
            cause, detail = "preemption", ""
        elif error is not None and not (isinstance(error, SystemExit) and not error.code):
            cause, detail = "exception", _locate(error)
        closing_s = time.perf_counter() - closing_since_s if closing_since_s else 0.0
        with self._telling:
            self._open()
            self._session.tell(LogExit(cause, detail, self._fresh_waits_s() + closing_s))

    def _fresh_waits_s(self) -> float:
        """Training has stood still this long outside `save` since the last call."""
        told_s = self._told_waits_s
        self._told_waits_s = self._writer.copy_wait_s + self._writer.waiter.handle_wait_s
        return self._told_waits_s - told_s

    def _enter_for_group(self, entry: LogEntry) -> None:
        if (replicas := self._world.replicas) is None:
            raise InvalidArgument("only a replica group has faults to log: call join() first")
        with suppress(CheckpointError):  # A lost store is for the caller's next real call to report.
            if claim := self._opening.claim if self._opening else replicas.shared_claim():
                self._enter(claim, entry)

    def _enter(self, claim: Claim, entry: LogEntry) -> None:
        if not self._options.log_interval_s:
            return
        with self._telling:
            if self._opening is None or self._opening.claim != claim:
                start = Start(self._training_since_s, self._restore_s, claim.resumed_from)
                options = self._options
                self._opening = OpenLog(
                    claim, start, options.log_interval_s, options.settings.storage_options
                )
                self._restore_s, self._opened_at_restart = 0.0, -1
            self._open()
            self._session.tell(entry)

    def _open(self) -> None:
        """Once for each agent."""
        if self._opening and self._opened_at_restart != self._session.restarts:
            self._opened_at_restart = self._session.restarts
            self._session.tell(self._opening)


def _errors(*, uncaught: bool) -> list[BaseException]:
    """The one being handled and, for an exit handler, the one that is ending the program."""
    found = sys.exception(), getattr(sys, "last_value", None) if uncaught else None
    return [error for error in found if error is not None]


def _identify(error: BaseException) -> tuple[int, str]:
    return id(error), _locate(error)


def _locate(error: BaseException) -> str:
    where = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        where = f" at {os.path.basename(frame.f_code.co_filename)}:{line}"
    return _printable(f"{type(error).__name__}{where}")


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()
