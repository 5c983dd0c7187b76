"""Made-up pages of an event log, with times that make the right answers plain."""

from mithril_ckpt.format.events import Ending, Mark, Page, Start
from mithril_ckpt.format.pieces import SnapshotId

ZERO_S = 1_000_000.0


def page(epoch, start_s, steps, ending=None, *, resumed=None, restore_s=0.0, stall_s=0.0, **fields):
    """One second of training a step, then the stall. `ending` is (cause, seconds after the last save)."""
    base = resumed[1] if resumed else 0
    start_s += ZERO_S
    marks = [
        Mark(step, start_s + (step - base) + count * stall_s, stall_s) for count, step in enumerate(steps, 1)
    ]
    last_s = marks[-1].at_s if marks else start_s
    end = ending and Ending(ending[0], last_s + ending[1], *ending[2:])
    start = Start(start_s, restore_s, resumed and SnapshotId(resumed[0], 0, resumed[1]))
    fields = {"seen_s": end.at_s if end else last_s, "node": "a", "marks": marks, **fields}
    return Page("0" * 32, epoch, f"{epoch:016x}", start=start, interval_s=30.0, ending=end, **fields)
