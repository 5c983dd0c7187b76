"""Keeps the event log's pages for this node's trainers, and writes them to the root in the background.

As a rule only a job's first rank has a page. When it goes without closing, its agent asks the other nodes
what they saw, so that one interruption is one record however many ranks it took.
"""

import math
import secrets
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from mithril_ckpt.agent import log
from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.rules import stragglers
from mithril_ckpt.agent.system import OutOfThreads, needing_threads, start_thread
from mithril_ckpt.agent.trainer_session import TrainerSession
from mithril_ckpt.agent.vitals import VitalsSampler
from mithril_ckpt.errors import CheckpointError
from mithril_ckpt.format.events import Ending, Page, Straggler, Trail
from mithril_ckpt.storage.credentials import redact
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire import messages as m
from mithril_ckpt.wire.channel import Channel

_FLUSH_WAIT_S = 1.0
_FIRST_WAIT_S = 1.0
_NOTES_PER_PAGE = 256
_PAGES_KEPT = 64
_DETAIL_CHARS = 300
_INQUIRY_THREADS = 64
_INQUIRY_PATIENCE_S = 3.0
# A killed rank's neighbours may raise before its agent has noticed that it is gone.
_KILL_HEAD_START_S = 0.05


@dataclass(eq=False)
class _Draft:
    opening: m.OpenLog
    page: Page  # Without what `_page` adds.
    trail: Trail = field(default_factory=Trail)
    closed_s: float | None = None  # When it stopped taking entries.
    due_s: float = 0.0  # Monotonic. Infinite when the page is final and written.
    wait_s: float = _FIRST_WAIT_S
    failing: bool = False


class EventLog:
    """Owns the pages. Any thread may call it: its lock is never held while waiting for the agent's or I/O."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self.sampler = VitalsSampler(agent)
        self._changed = threading.Condition()
        self._open: dict[TrainerSession, _Draft] = {}
        self._drafts: deque[_Draft] = deque(maxlen=_PAGES_KEPT)
        self._exits: dict[TrainerSession, m.LogExit] = {}
        self._first_gone: dict[object, Ending] = {}  # By term, for one job only.
        self._terminated_s: float | None = None
        self._writing = False
        self._overdue = False  # Somebody has waited in vain for the write that is under way.
        self._root: tuple[object, Root] | None = None
        start_thread("event log", self._run)

    def hear(self, trainer: TrainerSession, message: m.OpenLog | m.LogEntry | m.LogExit) -> None:
        with self._changed:
            draft = self._open.get(trainer)
            if isinstance(message, m.LogExit):
                self._exits[trainer] = message
            elif isinstance(message, m.OpenLog):
                if draft and draft.opening.claim != message.claim:
                    self._close(draft, Ending("rollback", message.start.at_s - message.start.restore_s))
                if not draft or draft.page.ending:
                    self._begin(trainer, message)
            elif draft and message.mark:
                draft.trail.add(message.mark)
                self.sampler.count_stall(message.mark.stalled_s)
            elif draft:
                self._note(trainer, draft, message)

    def trainer_gone(self, trainer: TrainerSession, *, closing: bool) -> None:
        """One that did not say why was killed."""
        self.sampler.report()  # For the page's last sample.
        with self._changed:
            notice = self._exits.pop(trainer, None) or m.LogExit("closed" if closing else "kill")
            where = f"rank {trainer.rank} on node {self._agent.node}"
            detail = f"{notice.detail}, {where}" if notice.detail else where
            ending = Ending(notice.cause, time.time(), detail[:_DETAIL_CHARS], notice.stalled_s)
            if (job := trainer.job) and ending.cause != "closed":
                first = self._first_gone.get(job.term, ending)
                self._first_gone = {job.term: min(first, ending, key=_precedence)}
            if draft := self._open.pop(trainer, None):
                self._close(draft, ending)
                if job and ending.cause in ("kill", "exception"):
                    with suppress(OutOfThreads):  # The page then names this rank.
                        start_thread("inquiry", self._inquire, draft, job)
        if draft and closing:
            self.flush()  # Nothing should write to the root once `close` has returned.

    def terminated(self) -> None:
        with self._changed:
            self._terminated_s = time.time()
            for draft in self._drafts:
                self._hurry(draft)

    def flush(self) -> None:
        """Give pages that are due a moment to reach the root."""

        def flushed() -> bool:
            due = any(draft.due_s <= time.monotonic() for draft in self._drafts)
            return self._overdue or not (self._writing or due)

        with self._changed:
            if not self._changed.wait_for(flushed, _FLUSH_WAIT_S):
                self._overdue = True

    def answer(self, request: m.GetEvents) -> m.AgentEvents:
        report = self.sampler.report()
        with self._changed:
            pages = [self._page(draft) for draft in self._drafts] if request.term is None else []
            return replace(report, pages=pages, gone=self._first_gone.get(request.term))

    # With the lock.

    def _begin(self, trainer: TrainerSession, opening: m.OpenLog) -> None:
        if any(draft.opening.claim.run != opening.claim.run for draft in self._drafts):
            self._drafts.clear()  # Their root was deleted.
        claim, token = opening.claim, secrets.token_hex(8)
        page = Page(claim.run, claim.epoch, token, self._agent.node, opening.start, 0.0, opening.interval_s)
        self._open[trainer] = draft = _Draft(opening, page)
        # By then the first mark is in, and the first step has had the root to itself.
        draft.due_s = time.monotonic() + min(_FIRST_WAIT_S, opening.interval_s)
        self._drafts.append(draft)
        self._changed.notify_all()

    def _note(self, trainer: TrainerSession, draft: _Draft, entry: m.LogEntry) -> None:
        if fault := entry.fault:
            detail = redact(fault.detail, draft.opening.storage_options)[:_DETAIL_CHARS]
            draft.page = replace(draft.page, faults=[*draft.page.faults, replace(fault, detail=detail)])
            self._end_slowness(draft, fault.replica)
        if entry.recovery:
            draft.page = replace(draft.page, recoveries=[*draft.page.recoveries, entry.recovery])
        if entry.straggler:
            self._note_straggler(draft, replace(entry.straggler, node=entry.straggler.node[:_DETAIL_CHARS]))
        else:
            self._hurry(draft)
        if (
            len(draft.page.faults) + len(draft.page.recoveries) + len(draft.page.stragglers)
            >= _NOTES_PER_PAGE
        ):
            self._close(draft, None)
            self._begin(trainer, draft.opening)

    def _note_straggler(self, draft: _Draft, report: Straggler) -> None:
        known = stragglers.total_for(draft.page.stragglers, report)
        draft.page = replace(draft.page, stragglers=stragglers.added(draft.page.stragglers, report))
        self.sampler.count_straggler(report)
        if not known or known.slow_until_s < report.at_s:  # The reports that follow may be many a second.
            self._hurry(draft)

    def _end_slowness(self, draft: _Draft, replica: int | None = None) -> None:
        draft.page = replace(draft.page, stragglers=stragglers.ended(draft.page.stragglers, replica))
        self.sampler.end_slowness(replica)

    def _close(self, draft: _Draft, ending: Ending | None) -> None:
        if ending:
            self._end_slowness(draft)
        draft.page = replace(draft.page, ending=ending)
        draft.closed_s = ending.at_s if ending else time.time()
        self._hurry(draft)

    def _hurry(self, draft: _Draft) -> None:
        draft.due_s = 0.0
        self._changed.notify_all()

    def _page(self, draft: _Draft) -> Page:
        seen_s, marks, vitals = draft.closed_s or time.time(), draft.trail.marks(), self.sampler.vitals
        return replace(draft.page, seen_s=seen_s, marks=marks, terminated_s=self._terminated_s, vitals=vitals)

    # In the background.

    def _run(self) -> None:
        while True:
            with self._changed:
                draft = min(self._drafts, key=lambda draft: draft.due_s, default=None)
                left_s = draft.due_s - time.monotonic() if draft else math.inf
                if draft is None or left_s > 0:
                    self._changed.wait(None if left_s == math.inf else left_s)
                    continue
                page, self._writing = self._page(draft), True
                # Often at first, so that a short run that loses its node has left a trace.
                draft.wait_s = min(2 * draft.wait_s, draft.opening.interval_s)
                draft.due_s = math.inf if draft.closed_s else time.monotonic() + draft.wait_s
            failed = False
            try:
                self._root_for(draft.opening).write_page(page)
            except Exception as error:  # Whatever it is, checkpoints matter more.
                failed = True
                if not draft.failing:
                    log.warning("event log: %s", error)
            with self._changed:
                self._writing, self._overdue, draft.failing = False, False, failed
                if failed:
                    draft.due_s = min(draft.due_s, time.monotonic() + draft.wait_s)
                self._changed.notify_all()

    def _root_for(self, opening: m.OpenLog) -> Root:
        job, root, options = self._agent.job, self._agent.root, opening.storage_options
        if job and root and job.settings.storage_options == options:
            return root
        if not self._root or self._root[0] != options:  # A spare's agent has no job yet.
            self._root = options, Root.at_canonical(self._agent.url, options)
        return self._root[1]

    def _inquire(self, draft: _Draft, job: m.JobSpec) -> None:
        """Name the first cause in the job: this rank may only have been its victim."""
        own = draft.page.ending
        assert own

        def ask(node: m.Node) -> Ending | None:
            try:
                with closing(Channel.dial(node, job.secret, _INQUIRY_PATIENCE_S)) as channel:
                    found = channel.call(m.GetEvents(job.term), m.AgentEvents)
            except (OSError, CheckpointError):
                return Ending("node loss", 0.0, f"node {node.name} did not answer")
            # On our clock, since the nodes' may differ by more than the order is worth.
            return found.gone and replace(found.gone, at_s=found.gone.at_s + time.time() - found.vitals.at_s)

        others = [node for node in job.nodes if node.name != self._agent.node]
        endings: list[Ending] = []
        with suppress(OutOfThreads), needing_threads(), ThreadPoolExecutor(_INQUIRY_THREADS) as pool:
            endings = [ending for ending in pool.map(ask, others) if ending]
        time.sleep(_KILL_HEAD_START_S)
        with self._changed:
            first = min([own, *endings, self._first_gone.get(job.term, own)], key=_precedence)
            if (first.cause, first.detail) != (own.cause, own.detail):
                draft.page = replace(draft.page, ending=replace(own, cause=first.cause, detail=first.detail))
                self._hurry(draft)


def _precedence(ending: Ending) -> float:
    return ending.at_s - _KILL_HEAD_START_S * (ending.cause == "kill")
