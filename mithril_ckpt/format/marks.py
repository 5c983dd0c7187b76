"""What a snapshot's receipts say of it as a whole: whether it is healthy, and its metrics. Pure."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from mithril_ckpt.format.metrics import Best, StoredMetrics, score
from mithril_ckpt.format.pieces import Receipt, SnapshotId


class Marks(NamedTuple):
    not_finite: str = ""  # Where a NaN or an infinity is. Empty for a healthy step.
    metrics: StoredMetrics = ()
    best: Best | None = None  # The job's `keep_best`.

    @classmethod
    def of(cls, receipts: Iterable[Receipt]) -> "Marks":
        """`receipts` are in rank order, and need not be all."""
        marks = cls()
        for receipt in receipts:
            if receipt.rank == 0:
                marks = cls("", receipt.metrics, receipt.best)
            if receipt.not_finite:
                return marks._replace(not_finite=fault_of(receipt))
        return marks

    def score(self, best: Best) -> float | None:
        """None for a step that cannot win."""
        return None if self.not_finite else score(best, self.metrics)


def fault_of(receipt: Receipt) -> str:
    return receipt.not_finite and f"{receipt.not_finite} on rank {receipt.rank}"


def winners(best: Best, steps: Mapping[SnapshotId, Marks]) -> list[SnapshotId]:
    """The best first. Of equals, the earlier wins."""
    scored = ((marks.score(best), snapshot) for snapshot, marks in steps.items())
    return [snapshot for _, snapshot in sorted(one for one in scored if one[0] is not None)[: best.count]]
