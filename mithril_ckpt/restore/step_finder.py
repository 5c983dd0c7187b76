"""Which step a follower reads next, and how long it waits for one. No torch.

While a job goes on, its coordinator tells of each step as that completes. Anything else takes a survey: the
first step, a restart, a rollback, a read that failed, the end of the run, or a job that is out of reach.
"""

import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from mithril_ckpt.errors import CheckpointError, Damaged, StorageError, Timeout, warn
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.restore.catalog import Catalog, Choice
from mithril_ckpt.restore.outside import OutsideSources, await_step, outside_sources
from mithril_ckpt.restore.sources import Sources
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.tiers.tier import Unreachable
from mithril_ckpt.wire.messages import DURABLE

# The pause between two looks at the root is a share of the time waited so far.
_PAUSE_SHARE, _SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 0.2, 2.0
_SHORTEST_POLL_S, _LONGEST_POLL_S = 1.0, 5.0  # At the coordinator, where a step ends the wait at once.
_MISSES_OF_THE_SLOW = 2  # In a row.
_NO_RUN = "No run is there. Check the path; a job shows there from its first save."


class StepFinder:
    """On a follower's rank 0. Tell it of each choice that it `took` or `missed`, before asking for the next.

    `beat` is called every few seconds while it waits.
    """

    def __init__(self, root: Root, timeout_s: float | None, beat: Callable[[], None]) -> None:
        self.sources = Sources(root)
        self.has_surveyed = False  # For the last choice, so the job's agents may be others than before.
        self._root, self._beat = root, beat
        self._timeout_s = math.inf if timeout_s is None else timeout_s
        self._started_s, self._tries = 0.0, 0  # Of this wait.
        self._run: str | None = None
        self._epoch = 0  # The run's highest.
        self._taken: SnapshotId | None = None
        self._closed: SnapshotId | None = None  # The run's last, once its job has closed.
        self._committed: set[SnapshotId] = set()  # In the root, at the last survey.
        self._misses: Counter[SnapshotId] = Counter()  # Since the last step that was taken.
        self._damaged: dict[SnapshotId, str] = {}  # In the root, so there is no use in trying again.
        self._fault = ""  # Of the last miss.
        self._outage: StorageError | None = None
        self._stillness = _NO_RUN
        self._has_been_slow = False

    def start_clock(self) -> None:
        self._started_s, self._tries = time.monotonic(), 0

    def find(self) -> Choice | None:
        """Waits for a step that is newer than the last one taken. None if there will be none."""
        if self._tries > _MISSES_OF_THE_SLOW and not self._left_s():  # A stored step has had its turn.
            raise self._timeout()
        self._tries += 1
        while True:
            self._beat()
            pause_s = self._share_of_the_wait(_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S)
            until_s = time.monotonic() + pause_s
            try:
                choice = self._look(self._share_of_the_wait(_SHORTEST_POLL_S, _LONGEST_POLL_S))
                self._outage = None
                if choice and not self._passes_over(choice.snapshot):
                    if self._misses[choice.snapshot]:
                        time.sleep(pause_s)
                    return choice
                if self._has_ended():
                    return None
            except StorageError as error:
                self._wait_out(error)
            if not self._left_s():
                raise self._timeout()
            time.sleep(max(0.0, until_s - time.monotonic()))

    def took(self, snapshot: SnapshotId) -> None:
        self._taken = snapshot
        self._damaged = {other: fault for other, fault in self._damaged.items() if other > snapshot}
        self._misses.clear()

    def missed(self, snapshot: SnapshotId, error: CheckpointError) -> None:
        self._fault = str(error)
        self._misses[snapshot] += 1
        if isinstance(error, StorageError):
            self._wait_out(error)
        else:
            self._note_if_damaged(snapshot, error)

    def _note_if_damaged(self, snapshot: SnapshotId, error: CheckpointError) -> None:
        """A slot may be reused, or a stored step deleted, at any time. That is not worth a word."""
        with suppress(StorageError):
            if snapshot in self._committed and self._root.is_committed(snapshot):
                self._damaged[snapshot] = str(error)
                warn(f"passed over {snapshot} of {self._root.where}, which is damaged: {error}")

    def _look(self, poll_s: float) -> Choice | None:
        taken, is_quiet = self._taken, False
        if taken and taken.epoch == self._epoch and not self._misses and not self._closed:
            until_s = time.monotonic() + poll_s
            choice = await_step(self.sources, taken, poll_s)
            if choice and self._goes_on(choice, taken):
                self.has_surveyed = False
                return choice
            is_quiet = not choice and poll_s >= _SHORTEST_POLL_S and time.monotonic() >= until_s
        self.sources, self.has_surveyed = (sources := outside_sources(self._root)), True
        if taken and is_quiet and _has_one_coordinator(sources, taken):
            return self._choose(Catalog.survey(Sources(self._root)))  # It has spoken for the nodes.
        catalog = Catalog.survey(sources)
        self._stillness = _why_still(sources) if catalog.run else _NO_RUN
        return self._choose(catalog)

    def _goes_on(self, choice: Choice, taken: SnapshotId) -> bool:
        """Whether it is the same job's, and the run still is. A job hears late of a rollback."""
        snapshot = choice.snapshot
        term = choice.receipts[0].run, snapshot.epoch, snapshot.generation
        is_same_job = term == (self._run, taken.epoch, taken.generation)
        return is_same_job and snapshot not in self._damaged and not self._root.claim_of(taken.epoch + 1)

    def _choose(self, catalog: Catalog) -> Choice | None:
        self._note_run(catalog)
        is_slow = self._misses.total() >= _MISSES_OF_THE_SLOW
        newer = [s for s in catalog.restorable() if self._is_newer(s) and s not in self._damaged]

        def is_stored(snapshot: SnapshotId) -> bool:
            return not set(DURABLE).isdisjoint(catalog.tiers(snapshot))

        for snapshot in sorted(newer, key=lambda s: (self._misses[s], is_slow and not is_stored(s))):
            try:
                choice = catalog.choose(snapshot)
            except Damaged as error:
                self._note_if_damaged(snapshot, error)
                continue
            if is_slow and not self._damaged and not self._outage:
                self._warn_of_slowness()
            return choice
        return None

    def _note_run(self, catalog: Catalog) -> None:
        if catalog.run and self._run not in (None, catalog.run):
            warn(f"{self._root.where} was deleted and now holds another run, which is followed from here on")
            self._taken, self._damaged = None, {}
        self._run, self._committed = catalog.run or self._run, catalog.committed
        self._epoch = catalog.highest_epoch
        self._closed = self._root.closed_at(self._epoch) if catalog.run else None

    def _is_newer(self, snapshot: SnapshotId) -> bool:
        return self._taken is None or snapshot > self._taken

    def _passes_over(self, snapshot: SnapshotId) -> bool:
        """The survivors of a replica group save the step that they had committed again, for the spare."""
        taken = self._taken
        if self._misses or not taken or (snapshot.epoch, snapshot.step) != (taken.epoch, taken.step):
            return False
        self.took(snapshot)
        return True

    def _has_ended(self) -> bool:
        """Once a look has found nothing to read."""
        if not (closed := self._closed) or not self._is_newer(closed):
            return bool(closed)
        if closed not in self._damaged and self._root.is_committed(closed):
            return False  # The job closed in the middle of the survey.
        fault = self._damaged.get(closed, f"{closed} is gone from {self._root.where}")
        raise Damaged(f"the run has ended, but its last step cannot be read: {fault}.")

    def _wait_out(self, error: StorageError) -> None:
        if not error.transient:
            raise error
        if not isinstance(error, Unreachable):  # Agents come and go with the job.
            if not self._outage:
                warn(f"waiting for {self._root.where} to come back: {error}")
            self._outage = error

    def _warn_of_slowness(self) -> None:
        if not self._has_been_slow:
            self._has_been_slow = True
            warn(
                f"steps of {self._root.where} leave memory before this follower has read them, so whenever "
                "that happens it takes the newest stored step. Ask for fewer keys, or give the job more "
                f"slots. The last fault: {self._fault}"
            )

    def _share_of_the_wait(self, least_s: float, most_s: float) -> float:
        waited_s = time.monotonic() - self._started_s
        return min(max(_PAUSE_SHARE * waited_s, least_s), most_s, self._left_s())

    def _left_s(self) -> float:
        return max(0.0, self._started_s + self._timeout_s - time.monotonic())

    def _timeout(self) -> Timeout:
        cause = self._stillness
        if self._outage:
            cause = f"The root cannot be read: {self._outage}"
        elif self._misses:
            cause = f"No read got to its end. The last fault: {self._fault}."
        since = f" after {self._taken}" if self._taken else ""
        return Timeout(f"{self._root.where} gave no step{since} within {self._timeout_s:g} s. {cause}")


def _has_one_coordinator(sources: OutsideSources, taken: SnapshotId) -> bool:
    """That of a lost replica does not hear of the next generation, which may have another."""
    served = sources.served
    return len(sources.agents) < 2 and (not served or served.term == (taken.epoch, taken.generation))


def _why_still(sources: OutsideSources) -> str:
    """The likely cause, should a run give no step."""
    if silent := sources.silent_nodes():
        return f"Node {silent[0]} of its job does not answer. The job has died, or is cut off from here."
    if sources.agents or sources.served:
        alone = "" if sources.served else " If it has nodes on other machines, give it serve=True."
        return f"Its job saves less often than that, is stuck, or has died without closing.{alone}"
    return (
        "No agent of its job is within reach, so only steps in the root count. The job has stopped without "
        "closing, or runs on other machines and needs Checkpointer(serve=True)."
    )
