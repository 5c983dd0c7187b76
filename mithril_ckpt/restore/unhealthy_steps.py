"""What a restore does about steps that have NaN or infinity: it passes over them, or warns of them."""

from mithril_ckpt.errors import StepNotFound
from mithril_ckpt.format.marks import Marks
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.restore.catalog import Catalog, Choice


class UnhealthySteps:
    """For one restore, on the rank that chooses. It owns the steps that were passed over, newest first."""

    def __init__(self, *, insists: bool) -> None:
        self._insists = insists
        self.passed_over: dict[SnapshotId, str] = {}

    def refuses(self, choice: Choice) -> bool:
        if self._insists and (fault := Marks.of(choice.receipts).not_finite):
            self.passed_over[choice.snapshot] = fault
        return choice.snapshot in self.passed_over

    def caution(self, catalog: Catalog, choice: Choice) -> str:
        """The warning that goes with this choice, if any."""
        chosen = choice.snapshot
        if fault := Marks.of(choice.receipts).not_finite:
            return f"{chosen} has NaN or infinity in {fault}. {_way_out(catalog)}"
        if not self.passed_over:
            return ""
        first, last = min(self.passed_over), max(self.passed_over)
        return (
            f"went back to {chosen}, the newest healthy one. The kept steps after it, up to {last.step}, "
            f"have NaN or infinity: step {first.step} in {self.passed_over[first]}"
        )

    def error(self, catalog: Catalog) -> StepNotFound:
        """For when there is nothing left to try."""
        first = min(self.passed_over)
        return StepNotFound(
            f"{first} of {catalog.root.where} has NaN or infinity in {self.passed_over[first]}, and "
            f"healthy=True refuses it. {_way_out(catalog)}"
        )


def _way_out(catalog: Catalog) -> str:
    for snapshot in catalog.restorable():
        if catalog.tiers(snapshot) and (marks := catalog.marks(snapshot)) and not marks.not_finite:
            return (
                f"The newest healthy one is step {snapshot.step}, which restore(state, healthy=True) takes."
            )
    return "No step within reach is healthy."
