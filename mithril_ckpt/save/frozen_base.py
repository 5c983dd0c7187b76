"""Keeps the one copy of what `FrozenBase` declared, and checks that the promise holds.

At                                       The live tensors are
the first save, and after a restore      compared with the bases that the agent has; copied if none is equal
a save after parameters were unfrozen    the same, and those that stay frozen are checked
every other save                         checked in one of their `slices_of`, and wherever torch saw a write

Saves that are far apart check more slices, so that a run with few of them is covered too.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from mithril_ckpt._native import crc32c, verify
from mithril_ckpt.errors import StateMismatch, warn
from mithril_ckpt.format.boxes import Span
from mithril_ckpt.format.byte_runs import Crcs
from mithril_ckpt.format.tree import Path, show
from mithril_ckpt.save.agent_session import AgentSession
from mithril_ckpt.snapshot.copier import Copier
from mithril_ckpt.state.capture import DeclaredTensors
from mithril_ckpt.state.layout import BoxKey
from mithril_ckpt.tiers.held_parts import are_equal, region_bytes_for, slices_of
from mithril_ckpt.tiers.shared_memory import Region

_WINDOW_BYTES = 16 << 20
_SECONDS_PER_SLICE = 2.0


@dataclass
class Base:
    """The declared part of an image. Its bytes never change."""

    region: Region
    form: object  # Of the `DeclaredTensors` that it was taken from.
    crcs: Crcs  # Of its blocks.
    sums: dict[BoxKey, int]  # The CRC32C of each box.


class BaseKeeper:
    """Owns the base, and the record of its checks. It belongs to the training thread."""

    def __init__(self, session: AgentSession, copier: Copier) -> None:
        self._session, self._copier = session, copier
        self._base: Base | None = None
        self._marks: list[object] = []  # Of each box, when it was last seen.
        self._scratch: Region | None = None
        self._turn, self._checked_s = 0, 0.0  # The slices that have been checked, and when the last was.
        # The steps since which not every slice has been checked, each with the turn at which it was saved.
        self._unchecked: deque[tuple[int, int]] = deque()

    def forget(self) -> None:
        """After a restore, which may have written to the tensors."""
        self._base = None
        self._unchecked.clear()

    def keep(self, tensors: DeclaredTensors | None, step: int) -> Base | None:
        """The base for these tensors. Raises if they have changed; the next call then takes them anew."""
        if tensors is None:
            self.forget()
            return None
        base, marks = self._base, tensors.marks()
        if base and base.form == tensors.form:
            slices = slices_of(tensors.nbytes)
            count = min(len(slices), 1 + int((time.monotonic() - self._checked_s) / _SECONDS_PER_SLICE))
            due = [slices[turn % len(slices)] for turn in range(self._turn, self._turn + count)]
            if self._changed(base, tensors, {*due, *self._written(tensors, marks, slices)}):
                raise self._broken_promise(self._changed(base, tensors, [(0, tensors.nbytes)]))
            if all(_is_intact(base, tensors.block_bytes, *one) for one in due):
                self._unchecked.append((self._turn, step))
                self._marks, self._turn, self._checked_s = marks, self._turn + count, time.monotonic()
                while self._unchecked and self._turn - self._unchecked[0][0] >= len(slices):
                    self._unchecked.popleft()
                return base
            warn("the copy of a FrozenBase in this node's memory is damaged, so it is taken again")
        fresh = self._take(tensors)
        if base and (
            changed := [key.path for key, crc in fresh.sums.items() if base.sums.get(key, crc) != crc]
        ):
            raise self._broken_promise(changed)
        self._base, self._marks, self._checked_s = fresh, marks, time.monotonic()
        self._unchecked.clear()
        return fresh

    def _written(self, tensors: DeclaredTensors, marks: list[object], slices: list[Span]) -> list[Span]:
        if marks == self._marks:
            return []
        spans = [tensors.span(box) for box, mark in enumerate(marks) if mark != self._marks[box]]
        return [one for one in slices if any(low < one[1] and one[0] < high for low, high in spans)]

    def _changed(self, base: Base, tensors: DeclaredTensors, spans: Iterable[Span]) -> list[Path]:
        changed, block_bytes = dict[int, Path](), tensors.block_bytes
        for at, window, crcs in (found for span in spans for found in self._windows(tensors, *span)):
            for block in np.flatnonzero(crcs != base.crcs[at // block_bytes :][: len(crcs)]).tolist():
                start = at + block * block_bytes
                for box in set(tensors.touching(start, start + block_bytes)).difference(changed):
                    low, high = np.clip(tensors.span(box), start, start + block_bytes)
                    if bytes(window[low - at : high - at]) != bytes(base.region.view[low:high]):
                        changed[box] = tensors.keys[box].path
        return list(dict.fromkeys(path for _, path in sorted(changed.items())))

    def _broken_promise(self, changed: list[Path]) -> StateMismatch:
        stale, others = [step for _, step in self._unchecked], len(set(changed)) - 1
        self.forget()
        what = show(changed[0]) + (f" and {others} more have" if others else " has")
        steps = f"Steps {stale[0]} to {stale[-1]}" if stale[1:] else f"Step {stale[0]}" if stale else ""
        harm = (
            f"{steps} may hold the old values; earlier ones are right" if stale else "No saved step is stale"
        )
        return StateMismatch(
            f"{what} changed, though FrozenBase declared that it never would. {harm}. This step was not "
            "saved: save it again to store the present values. If they will change again, remove FrozenBase."
        )

    def _take(self, tensors: DeclaredTensors) -> Base:
        """A restarted job finds its base with the agent, and needs no room for a second."""
        nbytes, block_bytes = tensors.nbytes, tensors.block_bytes
        crcs, numa_node = np.empty(nbytes // block_bytes, np.uint32), self._copier.numa_node(tensors.devices)
        equal = self._session.bases(nbytes, fresh=False)
        for at, window, found in self._windows(tensors, 0, nbytes) if equal else ():
            crcs[at // block_bytes :][: len(found)] = found
            if not (equal := [one for one in equal if are_equal(one.view[at : at + len(window)], window)]):
                break
        if equal:
            region = equal[0]
        else:
            (region,) = self._session.bases(nbytes, fresh=True, numa_node=numa_node)
            self._copier.start(tensors.batch(), region.view, block_bytes, crcs, background=False).wait()
        spans = map(tensors.span, range(len(tensors.keys)))
        sums = {
            key: crc32c(region.view[low:high]) for key, (low, high) in zip(tensors.keys, spans, strict=True)
        }
        return Base(region, tensors.form, crcs, sums)

    def _windows(
        self, tensors: DeclaredTensors, start: int, stop: int
    ) -> Iterator[tuple[int, memoryview, Crcs]]:
        """The live bytes with their position and checksums, each valid until the next."""
        if self._scratch is None:
            self._scratch = Region.allocate(
                region_bytes_for(min(_WINDOW_BYTES, slices_of(tensors.nbytes)[0][1]))
            )
        memory, block_bytes = self._scratch.view, tensors.block_bytes
        self._copier.pin(memory, tensors.devices)
        crcs = np.empty(len(memory) // block_bytes, np.uint32)
        for at in range(start, stop, len(memory)):
            batch = tensors.window(at, min(at + len(memory), stop))
            self._copier.start(batch, memory, block_bytes, crcs, background=False).wait()
            yield at, memory[: batch.stop], crcs[: batch.stop // block_bytes]

    def close(self) -> None:
        self.forget()
        if self._scratch:
            self._copier.unpin(self._scratch.view)
            self._scratch = None


def _is_intact(base: Base, block_bytes: int, start: int, stop: int) -> bool:
    crcs = base.crcs[start // block_bytes : stop // block_bytes]
    return not verify(base.region.view[start:stop], block_bytes, crcs)
