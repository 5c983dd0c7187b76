"""What a run measured: the form of its JSON. No torch."""

import statistics
from typing import Literal

from msgspec import Struct

from mithril_ckpt.bench.settings import BenchSettings

Role = Literal["mithril", "peer", "limit"]  # Here a peer is another checkpointer, not another node.
Unit = Literal["x", "%", "s", "bytes", "S", ""]  # S is the size of a node's state.


class Series(Struct):
    """One contender's samples. `first` is its cold first try, which is not among them."""

    name: str
    role: Role
    samples: list[float] = []
    first: float | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


class Check(Struct, frozen=True):
    """A measured figure and its target."""

    label: str
    value: float
    target: float
    unit: Unit
    at_most: bool
    met: bool


class Comparison(Struct):
    """Series that were measured in turn, so that their ratios hold on a noisy machine too."""

    key: str
    title: str
    series: list[Series]
    unit: Literal["s", "bytes"] = "s"
    nbytes: int = 0  # Moved in each sample, if a rate means anything.
    checks: list[Check] = []
    state_bytes: int = 0  # S, if the samples are bytes that are to be shown in units of it too.
    quantity: str = "Memory"  # What such bytes are.

    def best(self, role: Role, prefix: str = "") -> Series:
        matches = (one for one in self.series if one.role == role and one.name.startswith(prefix))
        return min(matches, key=lambda one: one.median)

    def expect_share(self, limit: Series, of: str, percent: float) -> None:
        self.expect(f"share of {of}", 100 * limit.median / self.series[0].median, percent, "%")

    def expect_faster(self, theirs: Series, times: float) -> None:
        ours = self.series[0]
        self.expect(f"{ours.name} against {theirs.name}", theirs.median / ours.median, times, "x")

    def expect(self, label: str, value: float, target: float, unit: Unit, *, at_most: bool = False) -> None:
        met = value <= target if at_most else value >= target
        self.checks.append(Check(label, value, target, unit, at_most, met))


class RowResult(Struct):
    row: str
    comparisons: list[Comparison] = []
    skipped: list[str] = []
    seconds: float = 0.0


class BenchReport(Struct):
    settings: BenchSettings
    machine: dict[str, str]
    outcomes: list[RowResult] = []
    seconds: float = 0.0

    def comparisons(self) -> list[Comparison]:
        return [comparison for outcome in self.outcomes for comparison in outcome.comparisons]
