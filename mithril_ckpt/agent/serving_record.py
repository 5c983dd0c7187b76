"""Keeps the root's record of where a job with `serve=True` is. The job's coordinator does that."""

import threading
from contextlib import suppress

from mithril_ckpt.agent import log
from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.system import (
    OutOfThreads,
    back_off,
    needing_threads,
    start_thread,
    start_when_possible,
)
from mithril_ckpt.errors import CheckpointError
from mithril_ckpt.format.records import Serving
from mithril_ckpt.tiers import serving
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire.channel import read_token
from mithril_ckpt.wire.messages import JobSpec

_LEAVING_PATIENCE_S = 2.0


class ServingRecord:
    """Owns what this agent has put in the root, under a lock of its own. Any thread may call it."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._started = threading.Lock()  # Never released.
        self._writing = threading.Lock()
        self._written: tuple[Root, Serving] | None = None
        self._has_left = False

    def start(self) -> None:
        if self._started.acquire(blocking=False):
            start_when_possible("serving record", self._run)

    def leave(self) -> None:
        """As the agent exits. The record stays for the next agent, or after a crash for the other nodes'."""
        agent, job = self._agent, self._agent.job
        is_needed = agent.trainers or (agent.orphaned and job and job.node_count > 1)
        if self._started.locked() and not is_needed:
            self._has_left = True
            with suppress(OutOfThreads):
                start_thread("serving record", self._withdraw).join(_LEAVING_PATIENCE_S)

    def _run(self) -> None:
        agent, done, failures = self._agent, None, 0
        while True:
            with agent.lock:
                while agent.job is done:
                    agent.downlinks.woken.wait()
                job, root, coordinates = agent.job, agent.root, bool(agent.coordinator)
            if not job or not job.serves_on(job.nodes[0].name):
                self._withdraw()
            elif root and coordinates and not self._publish(root, job, quietly=failures > 0):
                back_off(failures := failures + 1)
                continue
            done, failures = job, 0

    def _publish(self, root: Root, job: JobSpec, *, quietly: bool) -> bool:
        nodes = [(node.name, *node.for_readers) for node in job.nodes if node.for_readers]
        marks = serving.identity(root, job.claim.epoch)
        record = Serving(job.claim.run, *job.term, read_token(job.secret), marks, nodes)
        try:
            with self._writing, needing_threads():
                if not self._has_left:
                    self._written = root, record
                    serving.publish(root, record)
        except Exception as error:  # Whatever it is, checkpoints matter more.
            if not quietly:
                log.warning("%s", message := f"readers on other machines cannot find this job yet: {error}")
                self._agent.health.note_error("serve", message)
            return False
        return True

    def _withdraw(self) -> None:
        """One that cannot be removed costs readers a short wait."""
        with self._writing, suppress(CheckpointError), needing_threads():
            if self._written:
                serving.withdraw(*self._written)
                self._written = None
