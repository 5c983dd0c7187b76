"""Keeps the one copy or the fingerprints of what `FrozenBase` declared, and checks that the promise holds.

At                                      The live tensors are
the first save                          taken: compared with the agent's bases, and copied if none is equal
the first after a restore wrote them    taken again, and those that it did not write are checked
the first after their layout changed    taken again, and those that stay frozen are checked
a save with `durable=True`              checked in full
every other save                        checked in one of their `slices_of`, and wherever torch saw a write
a clean close                           checked in full, if a step has not had every slice checked

Saves that are far apart check more slices, so that a run with few of them is covered too.
"""

import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from mithril_ckpt._native import are_equal, crc32c, gather
from mithril_ckpt.errors import StateMismatch, warn
from mithril_ckpt.format.boxes import Span
from mithril_ckpt.format.byte_runs import Crcs
from mithril_ckpt.format.tree import Part, show
from mithril_ckpt.save.agent_session import AgentSession
from mithril_ckpt.snapshot.copier import Copier
from mithril_ckpt.snapshot.copy_plan import NO_LAYOUTS
from mithril_ckpt.state.declared import DeclaredTensors, Mark, Marks, Site
from mithril_ckpt.state.fingerprints import checksum
from mithril_ckpt.state.layout import BoxKey
from mithril_ckpt.state.weak_views import WeakViews
from mithril_ckpt.tiers.held_parts import region_bytes_for, slices_of
from mithril_ckpt.tiers.shared_memory import Region

_WINDOW_BYTES = 16 << 20
_SECONDS_PER_SLICE = 2.0


@dataclass
class Base:
    """What was taken of some `DeclaredTensors`. It never changes."""

    region: Region | None  # The image's declared part, if it has one.
    form: object
    crcs: Crcs  # Of the blocks.
    sums: dict[BoxKey, int]  # The CRC32C of each box, in order.
    sites: list[Site]
    fingerprints: dict[BoxKey, str]  # Of the boxes that are not stored.


class _Audit:
    """Sums a slice of the copy in the background, to find a fault in the memory that holds it."""

    def __init__(self, base: Base, tensors: DeclaredTensors, start: int, stop: int) -> None:
        assert base.region
        stop, block_bytes = min(stop, tensors.stored_bytes), tensors.block_bytes
        self._due = base.crcs[start // block_bytes : stop // block_bytes]
        self._found, in_place = np.empty_like(self._due), np.array([[0, 0, stop - start]], np.int64)
        memory = base.region.view[start:stop]
        self._summing = gather(memory, 0, stop - start, block_bytes, self._found, in_place, NO_LAYOUTS, 1)

    def passed(self) -> bool:
        self._summing.wait()
        return self._found.tobytes() == self._due.tobytes()


class BaseKeeper:
    """Owns the base, and the record of its checks. It belongs to the training thread."""

    def __init__(self, session: AgentSession, copier: Copier) -> None:
        self._session, self._copier = session, copier
        self._base: Base | None = None
        self._marks, self._views = Marks([], [], []), WeakViews()  # Of its boxes, when they were last seen.
        self._restored: set[Part] = set()  # The top-level keys, since then.
        self._expected: dict[BoxKey, str] = {}  # The fingerprints that those restores found.
        # Fingerprints are slow to take, so each is kept with its box's mark and CRC32C at that time.
        self._fingerprints: dict[BoxKey, tuple[object, str]] = {}
        self._scratch: Region | None = None
        self._audits: list[_Audit] = []  # Of the slices that the last save checked.
        self._turn, self._checked_s = 0, 0.0  # The slices that have been checked, and when the last was.
        # The steps since which not every slice has been checked, each with the turn at which it was saved.
        self._unchecked: deque[tuple[int, int]] = deque()

    def note_restore(self, keys: Collection[Part], fingerprints: dict[BoxKey, str]) -> None:
        """Its writes under these keys break no promise. It found these fingerprints, as a restart would."""
        self._restored.update(keys)
        self._expected = {key: sums for key, sums in self._expected.items() if key.path[0] not in keys}
        self._expected |= fingerprints

    def prepare(self, tensors: DeclaredTensors | None) -> None:
        """Take the fingerprints ahead of the first save. It promises nothing yet."""
        if tensors and not self._base:
            boxes = range(tensors.stored, len(tensors.keys))
            self._take_fingerprints(tensors, {tensors.keys[box]: tensors.checksum(box) for box in boxes})

    def keep(self, tensors: DeclaredTensors | None, step: int, *, in_full: bool = False) -> Base | None:
        """The base for these tensors. Raises if they have changed; the next call then takes them anew."""
        if tensors is None:
            self._forget()
            return None
        base, marks = self._base, tensors.marks()
        if self._restored:
            # The later ones are rolled back.
            self._unchecked = deque(one for one in self._unchecked if one[1] < step)
        if base and base.form == tensors.form and not self._is_any_restored(tensors, marks):
            self._restored, self._expected = set(), {}
            if self._check(base, tensors, marks, step, in_full=in_full):
                return base
            warn("the copy of a FrozenBase in this node's memory is damaged, so it is taken again")
        fresh = self._take(tensors)
        changed = [key for key, sums in fresh.fingerprints.items() if self._expected.get(key, sums) != sums]
        if changed := changed or (self._changed_between(base, fresh, tensors) if base else []):
            raise self._broken_promise(fresh, tensors, changed)
        self._forget()
        self._base, self._marks, self._checked_s = fresh, marks, time.monotonic()
        for box in range(len(tensors.keys)):
            self._views.note(box, tensors.view(box))
        return fresh

    def check_last_steps(self) -> None:
        """No later save will. It only warns, since a script may well merge into its base once it is done."""
        if not (self._base and self._unchecked):
            return
        changed = [
            key
            for box, (key, crc) in enumerate(self._base.sums.items())
            if key.path[0] not in self._restored
            and (live := self._views.get(box)) is not None
            and checksum(live) != crc
        ]
        if changed:
            warn(
                f"{_has_changed(changed)} If that was before the last save: {self._harm(self._base, changed)}"
            )

    def close(self) -> None:
        self._forget()
        if self._scratch:
            self._copier.unpin(self._scratch.view)
            self._scratch = None

    def _forget(self) -> None:
        self._base, self._views, self._restored, self._expected = None, WeakViews(), set(), {}
        self._unchecked.clear()
        self._audits.clear()

    def _is_restored(self, box: int, key: BoxKey, mark: Mark) -> bool:
        """Whether a restore may have written to this box of the base, which now has that mark."""
        is_written = mark != self._marks.of(box) or mark[0] is None or box in self._views.freed
        return is_written and key.path[0] in self._restored

    def _is_any_restored(self, tensors: DeclaredTensors, marks: Marks) -> bool:
        keys = tensors.keys if self._restored else ()
        return any(self._is_restored(box, key, marks.of(box)) for box, key in enumerate(keys))

    def _check(self, base: Base, tensors: DeclaredTensors, marks: Marks, step: int, *, in_full: bool) -> bool:
        """The slices that are due. False if the live tensors are right, and the copy is not."""
        slices = slices_of(tensors.nbytes)
        overdue = int((time.monotonic() - self._checked_s) / _SECONDS_PER_SLICE)
        count = len(slices) if in_full else min(len(slices), 1 + overdue)
        due = [slices[turn % len(slices)] for turn in range(self._turn, self._turn + count)]
        # Once a tensor's memory is freed, other values can come to lie at its address.
        written = self._views.freed.copy()
        if marks != self._marks:
            written.update(box for box in range(len(tensors.keys)) if marks.of(box) != self._marks.of(box))
        size, spans = slices[0][1], map(tensors.span, written)
        also = (one for low, high in spans for one in slices[low // size : -(-high // size)])
        if self._changed(base, tensors, {*due, *also}):
            raise self._broken_promise(base, tensors, self._changed(base, tensors, [(0, tensors.nbytes)]))
        if not all(audit.passed() for audit in self._audits):
            return False
        self._audits = [
            _Audit(base, tensors, *one) for one in due if base.region and one[0] < tensors.stored_bytes
        ]
        for box in written:
            self._views.note(box, tensors.view(box))
        self._unchecked.append((self._turn, step))
        self._marks, self._turn, self._checked_s = marks, self._turn + count, time.monotonic()
        while self._unchecked and self._turn - self._unchecked[0][0] >= len(slices):
            self._unchecked.popleft()
        return True

    def _changed(self, base: Base, tensors: DeclaredTensors, spans: Iterable[Span]) -> list[BoxKey]:
        suspects, block_bytes = set[int](), tensors.block_bytes
        for at, crcs in (found for span in spans for found in self._live_crcs(tensors, *span)):
            known = base.crcs[at // block_bytes :][: len(crcs)]
            for block in () if crcs.tobytes() == known.tobytes() else np.flatnonzero(crcs != known).tolist():
                suspects.update(tensors.touching(at + block * block_bytes, at + (block + 1) * block_bytes))
        keys = tensors.keys
        return [keys[box] for box in sorted(suspects) if tensors.checksum(box) != base.sums[keys[box]]]

    def _changed_between(self, old: Base, fresh: Base, tensors: DeclaredTensors) -> list[BoxKey]:
        """Where ranks share a tensor, this rank's box of it may be another one now."""
        changed = []
        for box, ((key, crc), site) in enumerate(zip(old.sums.items(), old.sites, strict=True)):
            if found := tensors.earlier(key, site):
                mark, live = found
                if self._is_restored(box, key, mark):
                    continue
                if crc != (fresh.sums[key] if key in fresh.sums else checksum(live)):
                    changed.append(key)
        return changed

    def _broken_promise(self, base: Base, tensors: DeclaredTensors, changed: list[BoxKey]) -> StateMismatch:
        harm, cure = self._harm(base, changed), "save it again to store the present values"
        if any(key in base.fingerprints for key in changed):
            cure = "save it again with store=True, unless a restart can load the present values itself"
        if tensors.has_other_ranks:
            harm += " That is for this rank's share: a save with durable=True checks all of each rank's."
        self._forget()
        return StateMismatch(
            f"{_has_changed(changed)} {harm} This step was not saved: {cure}. If they will change again, "
            "remove FrozenBase."
        )

    def _harm(self, base: Base, changed: list[BoxKey]) -> str:
        if not (stale := [step for _, step in self._unchecked]):
            return "No saved step is stale."
        steps = f"Steps {stale[0]} to {stale[-1]}" if stale[1:] else f"Step {stale[0]}"
        held = "values' fingerprint" if any(key in base.fingerprints for key in changed) else "values"
        return (
            f"{steps} may hold the old {held}; any earlier ones that are still kept are right. A restart "
            "resumes from the newest all the same, unless `mithril rollback` has set the run back."
        )

    def _take(self, tensors: DeclaredTensors) -> Base:
        block_bytes, keys = tensors.block_bytes, tensors.keys
        crcs, sums = np.empty(tensors.nbytes // block_bytes, np.uint32), dict.fromkeys(keys, 0)
        region = self._copy(tensors, crcs[: tensors.stored_bytes // block_bytes]) if tensors.stored else None

        def add(at: int, window: memoryview) -> None:
            for box in tensors.touching(at, at + len(window)):
                low, high = tensors.span(box)
                sums[keys[box]] = crc32c(window[max(low - at, 0) : high - at], sums[keys[box]])

        if region:
            add(0, region.view[: tensors.stored_bytes])
        for at, window, found in self._windows(tensors, tensors.stored_bytes, tensors.nbytes):
            crcs[at // block_bytes :][: len(found)] = found
            add(at, window)
        sites = list(map(tensors.site, range(len(keys))))
        return Base(region, tensors.form, crcs, sums, sites, self._take_fingerprints(tensors, sums))

    def _copy(self, tensors: DeclaredTensors, crcs: Crcs) -> Region:
        """A restarted job finds its base with the agent, and needs no room for a second."""
        nbytes, block_bytes = tensors.stored_bytes, tensors.block_bytes
        equal = self._session.bases(nbytes, fresh=False)
        for at, window, found in self._windows(tensors, 0, nbytes) if equal else ():
            crcs[at // block_bytes :][: len(found)] = found
            if not (equal := [one for one in equal if are_equal(one.view[at : at + len(window)], window)]):
                break
        if equal:
            return equal[0]
        (region,) = self._session.bases(nbytes, fresh=True, numa_node=self._copier.numa_node(tensors.devices))
        self._copier.start(tensors.batch(), region.view, block_bytes, crcs, background=False).wait()
        return region

    def _take_fingerprints(self, tensors: DeclaredTensors, sums: dict[BoxKey, int]) -> dict[BoxKey, str]:
        known, marks, taken = self._fingerprints, tensors.marks(), {}
        for box, key in enumerate(tensors.keys[tensors.stored :], tensors.stored):
            look = (marks.of(box), sums[key])
            taken[key] = (
                known[key] if key in known and known[key][0] == look else (look, tensors.fingerprint(box))
            )
        self._fingerprints = taken
        return {key: text for key, (_, text) in taken.items()}

    def _live_crcs(self, tensors: DeclaredTensors, start: int, stop: int) -> Iterator[tuple[int, Crcs]]:
        """Each save pays for this, so tensors that can be summed where they lie are not copied first."""
        if (crcs := tensors.crcs_in_place(start, stop)) is not None:
            return iter([(start, crcs)])
        return ((at, crcs) for at, _, crcs in self._windows(tensors, start, stop))

    def _windows(
        self, tensors: DeclaredTensors, start: int, stop: int
    ) -> Iterator[tuple[int, memoryview, Crcs]]:
        """The live bytes with their position and checksums, each valid until the next."""
        if start == stop:
            return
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


def _has_changed(changed: list[BoxKey]) -> str:
    others = len({key.path for key in changed}) - 1
    what = show(changed[0].path) + (f" and {others} more have" if others else " has")
    return f"{what} changed, though FrozenBase declared that it never would."
