"""Sends a step to the root if it is among the best so far. Retention then keeps it while that holds.

Only rank 0 has the metrics, so it alone decides, and its step's status takes the word to every node. A step
is compared with those that are known to be healthy, and to be in the root or on their way. Knowing too few
costs an upload, and never a best step.
"""

from collections.abc import Callable
from contextlib import suppress
from threading import Thread

from mithril_ckpt.errors import CheckpointError, warn
from mithril_ckpt.format import history
from mithril_ckpt.format.metrics import Best, StoredMetrics, score
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.save.agent_session import Tracked
from mithril_ckpt.threads import background
from mithril_ckpt.tiers.root import Root

_ROOT_PATIENCE_S = 2.0
_NAMES_SHOWN = 8


class BestSteps:
    """Owns the scores to beat. It belongs to the training thread; another reads the root once in a job."""

    def __init__(self, root: Root, best: Best, start: Callable[..., Thread | None] = background) -> None:
        self._root, self._best, self._start = root, best, start
        self._term: tuple[int, int] | None = None
        self._reading: Thread | None = None
        self._earlier: list[float] = []  # Of the steps that this job descends from.
        self._own: list[tuple[float, Tracked]] = []
        self._names: dict[str, None] | None = {}  # The metrics so far, until the right one has come.

    def wins(self, snapshot: SnapshotId, metrics: StoredMetrics) -> bool:
        if (term := (snapshot.epoch, snapshot.generation)) != self._term:
            self._term, self._earlier, self._own = term, [], []
            self._reading = self._start("mithril best steps", self._read, snapshot, self._earlier)
        self._note_names(metrics)
        if (own := score(self._best, metrics)) is None:
            return False
        if reading := self._reading:
            self._reading = None
            reading.join(_ROOT_PATIENCE_S)
        rivals = [*self._earlier, *(one for one, step in self._own if _stands(step))]
        return sum(one <= own for one in rivals) < self._best.count

    def sent(self, metrics: StoredMetrics, step: Tracked) -> None:
        """Of a step that `wins`."""
        own = score(self._best, metrics)
        assert own is not None
        stored = [pair for pair in self._own if _stands(pair[1]) and not pair[1].awaited]
        stored.sort(key=lambda pair: pair[0])
        self._own = [
            *stored[: self._best.count],
            *(pair for pair in self._own if pair[1].awaited),
            (own, step),
        ]

    def warn_if_never_given(self) -> None:
        if self._term and self._names is not None and not self._earlier:
            given = f"They had {list(self._names)}" if self._names else "Pass it in save(metrics=...)"
            warn(f"keep_best kept nothing, since no save had the metric {self._best.metric!r}. {given}.")

    def _note_names(self, metrics: StoredMetrics) -> None:
        if self._names is None:
            return
        given, name = dict(metrics), self._best.metric
        if name in given:
            self._names = None
            if isinstance(given[name], str | bool):
                warn(f"keep_best passes over steps whose {name!r} is not a number, such as {given[name]!r}")
        elif len(self._names) < _NAMES_SHOWN:
            self._names.update(dict.fromkeys(list(given)[:_NAMES_SHOWN]))

    def _read(self, first: SnapshotId, scores: list[float]) -> None:
        root = self._root
        with suppress(CheckpointError):  # The agent reports an outage.
            line = history.lineage([first, *(s for s in root.committed() if s < first)], root.claim_of)
            found = [
                marks.score(self._best) for marks in root.at_once(root.committed_marks, line[1:]) if marks
            ]
            scores += sorted(one for one in found if one is not None)[: self._best.count]


def _stands(step: Tracked) -> bool:
    status = step.status
    return "memory" in status.complete and not status.not_finite and "remote" not in status.failed
