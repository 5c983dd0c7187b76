"""Makes any whole snapshot durable in the root, and pins it, without a claim. No torch."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import chain
from typing import Protocol

from mithril_ckpt.errors import CheckpointError, Damaged, InvalidArgument, StepNotFound, StorageError
from mithril_ckpt.format import paths
from mithril_ckpt.format.pieces import Receipt, SnapshotId
from mithril_ckpt.restore.catalog import Catalog
from mithril_ckpt.restore.pieces import Pieces
from mithril_ckpt.tiers.tier import Reader, Unreadable

_RETENTION_WAIT_S = 10.0
Progress = Callable[[int], None]
"""Takes the bytes just copied."""


class Clock(Protocol):
    def monotonic(self) -> float: ...
    def sleep(self, seconds: float, /) -> None: ...


def flush(
    catalog: Catalog, snapshot: SnapshotId, first_rank: int = 0, progress: Progress = lambda _: None
) -> bool:
    """Copy to the root what it lacks, and commit. False if it had all of the step, and its record.

    Callers that start at different ranks share the work.
    """
    root = catalog.root
    if _is_stored(catalog, snapshot):
        return False
    choice = catalog.choose(snapshot)
    start = first_rank % len(choice.receipts)
    with closing(Pieces(catalog.sources, choice)) as pieces:
        for receipt in (*choice.receipts[start:], *choice.receipts[:start]):
            if not root.has(receipt):
                _copy_piece(catalog, pieces, receipt, progress)
            root.finish(receipt)
    root.commit(list(choice.receipts), extra=True)
    return True


def _is_stored(catalog: Catalog, snapshot: SnapshotId) -> bool:
    """The commit record is not enough: a rescue may write it just after retention has taken the pieces."""
    root = catalog.root
    receipts = root.receipts(catalog.run or "", snapshot) if snapshot in root.committed() else []
    if not receipts or root.lacks(snapshot, receipts[0].world):
        return False
    return all(root.at_once(root.has, [receipt for receipt in receipts if receipt.parts]))


def _copy_piece(catalog: Catalog, pieces: Pieces, receipt: Receipt, progress: Progress) -> None:
    root, faults = catalog.root, list[CheckpointError]()
    chunks = sum(len(area.chunk_starts) for area in receipt.areas)
    for reader, where in chain(pieces.open(receipt.rank), _with_parts_of_other_steps(catalog, receipt)):
        try:
            return root.put(receipt, reader, where, lambda _: progress(receipt.nbytes // chunks))
        except (Damaged, Unreadable) as error:
            faults.append(error)
    told = f"no tier holds a good copy of {receipt} any more: {'; '.join(map(str, faults))}"
    raise next((fault for fault in faults if isinstance(fault, Unreadable)), Damaged(told))


def _with_parts_of_other_steps(catalog: Catalog, receipt: Receipt) -> Iterator[tuple[Reader, str]]:
    """The root's copy of a piece, with its shared parts from each step that a node holds, newest first."""
    stored, rank = catalog.root.open(receipt), receipt.rank
    for snapshot in reversed(catalog.snapshots()) if receipt.parts else ():
        if snapshot == receipt.snapshot or set(catalog.tiers(snapshot)) <= {"remote"}:
            continue
        with suppress(Damaged, StorageError):
            choice, names = catalog.choose(snapshot), stored.part_names()
            if rank < len(choice.receipts) and choice.holders[rank] and choice.receipts[rank].parts:
                with closing(Pieces(catalog.sources, choice)) as pieces:
                    for lender, where in pieces.open(rank):
                        if where != catalog.root.where and set(names) & set(lender.part_names()):
                            yield _Borrowing(stored, receipt, lender, choice.receipts[rank]), where


class _Borrowing:
    """A piece whose shared parts come from another piece, as far as that has the same ones."""

    def __init__(self, reader: Reader, receipt: Receipt, lender: Reader, lent: Receipt) -> None:
        self._reader, self._lender, self._areas = reader, lender, receipt.areas
        starts = {name: area.start for name, area in zip(lender.part_names(), lent.areas[1:], strict=True)}
        self._lent_starts = [None, *map(starts.get, reader.part_names())]

    def manifest(self) -> bytes:
        return self._reader.manifest()

    def part_names(self) -> list[str]:
        return self._reader.part_names()

    def stream(self, start: int, stop: int) -> Iterator[memoryview]:
        for area, lent_start in zip(self._areas, self._lent_starts, strict=True):
            if (low := max(start, area.start)) < (high := min(stop, area.stop)):
                if lent_start is None:
                    yield from self._reader.stream(low, high)
                else:
                    shift = lent_start - area.start
                    yield from self._lender.stream(low + shift, high + shift)

    def close(self) -> None:
        """Both readers are the caller's."""


def _outwait_retention(catalog: Catalog, snapshot: SnapshotId, clock: Clock) -> None:
    """Pieces that a delete has yet to reach look stored, and copies made meanwhile would go with them."""
    deadline_s = clock.monotonic() + _RETENTION_WAIT_S
    while catalog.root.is_retiring(snapshot):
        if clock.monotonic() > deadline_s:
            raise StepNotFound(
                f"retention is deleting {snapshot} from {catalog.root.where}. Pin a newer step."
            )
        clock.sleep(0.05)


def pin(
    catalog: Catalog,
    snapshot: SnapshotId,
    name: str,
    first_rank: int = 0,
    progress: Progress = lambda _: None,
    clock: Clock = time,
) -> None:
    """The pin goes first, so that retention cannot delete the step behind the copy."""
    root = catalog.root
    paths.pin(name)
    before = None
    with suppress(Damaged):
        before = root.pinned(name)
    if before and before != snapshot:
        raise InvalidArgument(
            f"the pin {name!r} already names {before}. Unpin it first, or choose another name."
        )
    root.pin(name, snapshot)
    try:
        _outwait_retention(catalog, snapshot, clock)
        flush(catalog, snapshot, first_rank, progress)
    except (Damaged, StepNotFound):
        # After any other failure the pin stays: another rank may have been promised it.
        with suppress(CheckpointError):
            if not before and (root.is_retiring(snapshot) or not _is_stored(catalog, snapshot)):
                root.unpin(name)
        raise
