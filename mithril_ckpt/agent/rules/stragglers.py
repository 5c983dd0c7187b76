"""A total for each slow replica, and how long it is taken to stay slow. Pure.

A trainer reports a straggler every few steps, and says nothing when it is well again. So it counts as slow
until several reports are overdue. A report's own numbers tell how long its steps took, and so when the next
is due.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from mithril_ckpt.format.events import MAX_SECONDS, Straggler, StragglerTotal

_MISSED_REPORTS = 3
_LEAST_PATIENCE_S = 30.0
_TOGETHER_S = 1.0
_MOST_FACTOR = 1e6  # JSON has no infinity.


def added(totals: Sequence[StragglerTotal], report: Straggler) -> list[StragglerTotal]:
    """The report's total comes last, so the first is the one that has been quiet longest."""
    at_s, factor = report.at_s, min(report.factor, _MOST_FACTOR)
    covered_s = min(at_s, report.lost_s * factor / max(factor - 1, 0.1))
    # Of several that are slow at once, each is charged only its lag behind the next, which may be nothing.
    together = (one.slow_until_s for one in totals if abs(at_s - one.last_s) <= _TOGETHER_S)
    until_s = max([at_s + max(_LEAST_PATIENCE_S, _MISSED_REPORTS * covered_s), *together])
    own = total_for(totals, report)
    since_s, lost_s = (own.since_s, own.lost_s + report.lost_s) if own else (at_s - covered_s, report.lost_s)
    until_s, lost_s = min(until_s, MAX_SECONDS), min(lost_s, MAX_SECONDS)
    total = StragglerTotal(report.replica, report.node, since_s, at_s, until_s, factor, lost_s)
    return [*(one for one in totals if one is not own), total]


def total_for(totals: Sequence[StragglerTotal], report: Straggler) -> StragglerTotal | None:
    return next((one for one in totals if (one.replica, one.node) == (report.replica, report.node)), None)


def ended(totals: Sequence[StragglerTotal], replica: int | None = None) -> list[StragglerTotal]:
    """With a replica that has gone, or all, no longer slow."""
    return [replace(one, slow_until_s=0.0) if replica in (None, one.replica) else one for one in totals]
