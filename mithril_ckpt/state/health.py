"""Has the copy look for NaN and infinity in trained tensors, and names the first that it found one in.

trained.py gives each tensor's rule. Here that becomes a limit for each stored box, which the native code
tests as it sums the bytes (native/scan.h). A save that finds nothing costs no step per tensor in Python.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mithril_ckpt._native import reaches
from mithril_ckpt.format.tree import show
from mithril_ckpt.snapshot.copy_plan import Batch, limit_for
from mithril_ckpt.state.layout import BoxKey, Layout
from mithril_ckpt.state.trained import Rule, Trained
from mithril_ckpt.state.walk import Walk

Flags = NDArray[np.uint8]


class HealthCheck:
    """A row for each box in a slot, made once for a layout. It holds no tensor.

    `began_finite` outlives it, and tells of each box under `Rule.AS_FIRST_SAVED` that has been saved. The
    training thread uses both, and so does the thread that publishes a snapshot, which ends before the next.
    """

    def __init__(self, walk: Walk, layout: Layout, began_finite: dict[BoxKey, bool]) -> None:
        self._layout, self._began_finite, self._trained = layout, began_finite, Trained(walk)
        self._signature = self._trained.signature(walk)
        self._boxes = [*layout.eager.stored, *layout.deferred.stored, *layout.unchanged.stored]
        self._unsaved: dict[int, BoxKey] = {}  # By row, those that `began_finite` does not know yet.
        # Tensors with the same memory are stored once, under the strictest rule and the entry that has it.
        strictest: dict[int, tuple[Rule, int]] = {}
        for index, rule in self._trained.rules.items():
            stored = layout.forms.aliases.get(index, index)
            if stored not in strictest or rule > strictest[stored][0]:
                strictest[stored] = rule, index
        limits, entries = [], []
        for row, one in enumerate(self._boxes):
            found, entry = strictest.get(one.tensor, (None, one.tensor))
            infinity = found is Rule.FINITE
            if found is Rule.AS_FIRST_SAVED:
                infinity = began_finite.get(key := layout.key_of(one), True)
                if key not in began_finite:
                    self._unsaved[row] = key
            limits.append(limit_for(layout.entries[entry].dtype, infinity=infinity) if found else (0, 0))
            entries.append(entry)
        self._limits, self._entries = np.array(limits, np.int64).reshape(-1, 2), np.array(entries, np.intp)

    def fits(self, walk: Walk, layout: Layout) -> bool:
        return layout is self._layout and self._trained.signature(walk) == self._signature

    def attach(self, batches: Sequence[Batch | None]) -> Flags:
        """To the eager, deferred and unchanged batch. Their copies will set the flags."""
        flags, start = np.zeros(len(self._boxes), np.uint8), 0
        for batch in filter(None, batches):
            rows = slice(start, start := start + len(batch.tensors))
            batch.limits, batch.flags = self._limits[rows], flags[rows]
        return flags

    def first_fault(self, flags: Flags, image: memoryview) -> str:
        """Once the batches have landed in `image`: the path of the first faulty tensor, or ""."""
        while self._unsaved:
            row, key = self._unsaved.popitem()
            self._began_finite[key] = not flags[row]
            if flags[row]:
                one, start = self._boxes[row], self._boxes[row].box.position
                self._limits[row] = limit = limit_for(key.dtype, infinity=False)
                flags[row] = reaches(image[start : start + one.nbytes], *limit)
        if 1 not in flags.tobytes():  # With cold caches, that is far quicker than NumPy's search.
            return ""
        return show(self._layout.entries[self._entries[flags > 0].min()].path)
