"""Watches the root for a successor's claim, so that a stale job stops even if it only saves to memory."""

import threading

from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.system import needing_threads
from mithril_ckpt.errors import CheckpointError, StorageError
from mithril_ckpt.format import paths
from mithril_ckpt.format.records import Claim

_INTERVAL_S = 5.0
_PATIENCE_S = 2.0


class SuccessorCheck:
    """Owns what the root last answered, under a lock of its own. `run` needs a thread."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._turn = threading.Condition()
        self._asked = self._answered = 0
        self._reachable = True
        self._missing_since_s: float | None = None

    def run_is_deleted(self) -> bool:
        """Whether the root has answered for some time that the job's claim is not there."""
        since_s = self._missing_since_s
        return since_s is not None and self._agent.system.monotonic() - since_s > 1.5 * _INTERVAL_S

    def check_now(self) -> None:
        """Check now, and wait for the answer unless the root is down: the local tier must outlast that."""
        with self._turn:
            self._asked += 1
            asked = self._asked
            self._turn.notify_all()
            if not self._turn.wait_for(lambda: self._answered >= asked or not self._reachable, _PATIENCE_S):
                self._reachable = False

    def run(self) -> None:
        while True:
            with self._turn:
                self._turn.wait_for(lambda: self._asked > self._answered, _INTERVAL_S)
                asked = self._asked
            try:
                with needing_threads():
                    self.check()
                reachable = True
            except CheckpointError as error:
                reachable = isinstance(error, StorageError) and not error.transient
            with self._turn:
                self._answered, self._reachable = asked, reachable
                self._turn.notify_all()

    def check(self) -> None:
        agent = self._agent
        job, root = agent.job_and_root()
        missing_since_s, self._missing_since_s = self._missing_since_s, None
        if not root or not job:
            return
        if not agent.trainers:
            claim = root.record(paths.claim(job.claim.epoch), Claim)
            if claim is None or claim.run != job.claim.run:
                self._missing_since_s = missing_since_s or self._agent.system.monotonic()
        if job.nodes[0].name == agent.node and (successor := root.successor(job.claim)):
            with agent.change():
                if agent.job is job:
                    agent.displace(successor)
