"""Checks every copy of every step that this machine can reach, for `mithril verify`.

A restore falls back from a bad copy to a good one, which hides damage. So here each tier is read on its own,
and no fault ends the search. A copy is checked along its chain of checksums: the commit record lists the
receipts, a receipt has its manifest's checksum, and a manifest those of the image's blocks.

    What a tier holds of a step                                 Status
    pieces that all pass, even if they are not all the step's   ok
    a file that is missing, wrong or cannot be read             damaged
    the same, but a live run has dropped the copy meanwhile     gone, which is no fault
    neither a commit record nor a receipt                       not listed: it was never finished

Faults in what belongs to no step (claims, pins, tokenizers and Zarr's groups) are listed apart. A damaged
shared part is a fault of every step that needs it, and is listed once more with those steps. Its mark, which
has the next writer mend it, is all that a check ever writes.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from mithril_ckpt.admin.listing import identity, shared_bytes
from mithril_ckpt.admin.sources import node_tiers
from mithril_ckpt.admin.verify_parts import TierParts
from mithril_ckpt.convert.open_step import Advance
from mithril_ckpt.errors import Damaged, StorageError
from mithril_ckpt.format import paths, records
from mithril_ckpt.format.models import decode_models
from mithril_ckpt.format.pieces import Area, Receipt, SnapshotId, whole
from mithril_ckpt.format.records import Claim, Closing, Commit, Run, StoredPart
from mithril_ckpt.restore.catalog import Catalog
from mithril_ckpt.storage.parallel import in_parallel
from mithril_ckpt.tiers.chunks import StoreReader
from mithril_ckpt.tiers.durable import DurableTier
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.tiers.tier import ReadableTier, Reader, check_window, checked_manifest, fitting_manifest
from mithril_ckpt.tiers.tokenizers import read_tokenizer


class Findings(NamedTuple):
    copies: list[dict[str, Any]]  # A result for each tier's copy of each step.
    record_faults: list[str]
    damaged_parts: list[dict[str, Any]]


@dataclass
class _TierCopy:
    """What one tier holds of one snapshot."""

    name: str
    tier: ReadableTier
    parts: TierParts
    snapshot: SnapshotId
    committed: bool = False
    receipts: list[Receipt] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    tokenizers: set[str] = field(default_factory=set)  # Those that its models name.

    @property
    def nbytes(self) -> int:
        return sum(receipt.nbytes for receipt in self.receipts)


def verify_run(catalog: Catalog, step: int | str | None, epoch: int | None, advance: Advance) -> Findings:
    run, wanted = catalog.run or "", None
    if (step, epoch) != (None, None):
        wanted = set(catalog.candidates(step, epoch))
        if step is None:
            wanted = {snapshot for snapshot in catalog.snapshots() if snapshot.epoch == epoch}
    faults: list[str] = []
    _check_run_records(catalog.root, run, faults)
    copies: list[_TierCopy] = []
    for name, tier in [*node_tiers(catalog.sources, run), ("remote", catalog.root)]:
        with _noting(faults):
            copies += (held := _copies(name, tier, run, wanted))
            if isinstance(tier, DurableTier):
                _check_groups(tier, run, faults, shares=any(r.parts for copy in held for r in copy.receipts))
    total_bytes = sum(copy.nbytes for copy in copies)
    for copy in copies:
        _check_pieces(copy, lambda nbytes: advance(nbytes, total_bytes))
    # Last, and only for the root's whole steps, since a live run uploads them in the background.
    stored = (copy for copy in copies if copy.name == "remote" and copy.committed)
    for tokenizer in sorted({tokenizer for copy in stored for tokenizer in copy.tokenizers}):
        with _noting(faults):
            _check_tokenizer(catalog.root, tokenizer)
    copies.sort(key=lambda copy: copy.snapshot)
    results = list(map(_result, copies))
    gone: dict[TierParts, list[SnapshotId]] = {copy.parts: [] for copy in copies}
    for copy, result in zip(copies, results, strict=True):
        if result["status"] == "gone":
            gone[copy.parts].append(copy.snapshot)
    return Findings(results, faults, [part for parts in gone for part in parts.mark_and_report(gone[parts])])


@contextmanager
def _noting(faults: list[str]) -> Iterator[None]:
    """Notes a fault and goes on. What cannot be read is not known to be good."""
    try:
        yield
    except (Damaged, StorageError) as error:
        faults.append(str(error))


def _check_run_records(root: Root, run: str, faults: list[str]) -> None:
    stored = root.committed()
    for epoch in sorted({*root.epochs(), *(snapshot.epoch for snapshot in stored)}):
        with _noting(faults):
            claim = root.record(paths.claim(epoch), Claim)
            if claim is None or (claim.run, claim.epoch) != (run, epoch):
                raise Damaged(f"{root.where}/{paths.claim(epoch)} is missing, or is another claim")
            _check_node(root, paths.claim(epoch))
        with _noting(faults):
            end = root.record(paths.closing(epoch), Closing)
            if end and end.snapshot.epoch != epoch:
                raise Damaged(f"{root.where}/{paths.closing(epoch)} is the record of another epoch")
            _check_node(root, paths.closing(epoch), required=False)
    for name in root.names(paths.PINS, paths.parse_pin):
        with _noting(faults):
            snapshot = root.pinned(name)
            _check_node(root, paths.pin(name), required=False)
            if snapshot and snapshot not in stored and snapshot not in root.started():
                raise Damaged(f"the pin {name!r} names {snapshot}, which is not in {root.where}")


def _check_groups(tier: DurableTier, run: str, faults: list[str], *, shares: bool) -> None:
    with _noting(faults):
        if tier.record(paths.NODE, Run) not in (None, Run(run)):
            raise Damaged(f"{tier.where}/{paths.NODE} names another run")
        _check_node(tier, paths.NODE, required=False)
    for group in (*paths.GROUPS, paths.SHARED):
        with _noting(faults):
            _check_node(tier, f"{group}/{paths.NODE}", required=shares and group == paths.SHARED)


def _check_tokenizer(root: Root, name: str) -> None:
    try:
        nbytes = len(read_tokenizer(root.store, name))
    except Damaged as error:
        raise Damaged(f"{error}. Steps restore without that tokenizer, but an export needs it") from None
    _check_node(root, f"{paths.tokenizer_folder(name)}/{paths.NODE}", records.encode_bytes(nbytes))
    _check_node(root, f"{paths.TOKENIZERS}/{paths.NODE}")


def _check_node(
    tier: DurableTier, key: str, expected: bytes = records.EMPTY_GROUP, *, required: bool = True
) -> None:
    """The part of a zarr.json that is outside our checksum, which only other Zarr readers use."""
    try:
        found = json.loads(tier.store.get(key, records.MAX_RECORD_BYTES))
    except FileNotFoundError:
        if required:
            raise Damaged(f"{tier.where}/{key} is missing") from None
        return
    except (ValueError, RecursionError):
        found = None
    due = {name: value for name, value in json.loads(expected).items() if name != "attributes"}
    if not isinstance(found, dict) or any(found.get(name) != value for name, value in due.items()):
        raise Damaged(f"{tier.where}/{key} is damaged: it is not the Zarr metadata that was written")


def _copies(name: str, tier: ReadableTier, run: str, wanted: set[SnapshotId] | None) -> list[_TierCopy]:
    copy_of = partial(_TierCopy, name, tier, TierParts(name, tier))
    if isinstance(tier, DurableTier):
        committed = set(tier.committed())
        snapshots = sorted(s for s in {*committed, *tier.started()} if wanted is None or s in wanted)
        copies = [copy_of(snapshot, snapshot in committed) for snapshot in snapshots]
        for copy in copies:
            with _noting(copy.faults):
                _check_records(copy, tier, run)
        return [copy for copy in copies if copy.receipts or copy.faults]
    held = defaultdict(list)
    for receipt in tier.holdings(run).receipts:
        if wanted is None or receipt.snapshot in wanted:
            held[receipt.snapshot].append(receipt)
    return [copy_of(snapshot, receipts=receipts) for snapshot, receipts in held.items()]


def _check_records(copy: _TierCopy, tier: DurableTier, run: str) -> None:
    """Fills in the receipts: those that the commit record promises, and any others beside an image."""
    snapshot, folder = copy.snapshot, paths.snapshot_folder(copy.snapshot)
    promised: dict[int, Receipt] = {}
    with _noting(copy.faults):
        if copy.committed:
            key = paths.commit(snapshot)
            commit = tier.record(key, Commit)
            listed = commit.receipts if commit else []
            is_short = copy.name == "remote" and not whole(listed)  # A local tier has only its node's.
            if is_short or {(r.run, r.snapshot) for r in listed} != {(run, snapshot)}:
                raise Damaged(f"{tier.where}/{key} is not the commit record of {snapshot}")
            promised = {receipt.rank: receipt for receipt in listed}
            _check_node(tier, key)
            _check_node(tier, f"{folder}/{paths.NODE}")

    def receipt_of(rank: int) -> Receipt | None:
        key, receipt = f"{paths.piece_folder(snapshot, rank)}/{paths.NODE}", promised.get(rank)
        with _noting(copy.faults):
            found = tier.record(key, Receipt)
            misplaced = found and (found.run, found.snapshot, found.rank) != (run, snapshot, rank)
            if misplaced or (found and receipt and found != receipt):
                raise Damaged(f"{tier.where}/{key} is the record of another piece")
            if receipt := receipt or found:
                _check_node(tier, key, records.encode_array(receipt))
                _check_uses(tier, receipt)
        return receipt

    present = (rank for rank in map(paths.parse_rank, tier.store.children(folder)) if rank is not None)
    copy.receipts = list(filter(None, tier.at_once(receipt_of, sorted({*promised, *present}))))


def _check_uses(tier: DurableTier, receipt: Receipt) -> None:
    """Without one, retention would delete a part that the piece needs."""
    for part in tier.open(receipt).recorded_part_folders() if receipt.parts else ():
        if not tier.parts.is_used(receipt, part):
            key = paths.use(receipt.snapshot, receipt.rank, part)
            raise Damaged(f"{tier.where}/{key} is missing or damaged")


def _check_pieces(copy: _TierCopy, advance: Callable[[int], None]) -> None:
    for receipt in copy.receipts:
        with _noting(copy.faults), closing(copy.tier.open(receipt)) as reader:
            _check_piece(copy, receipt, reader, advance)


def _check_piece(copy: _TierCopy, receipt: Receipt, reader: Reader, advance: Callable[[int], None]) -> None:
    tier, (own, *parts) = copy.tier, receipt.areas
    manifest = fitting_manifest(checked_manifest(reader.manifest(), receipt, tier.where), receipt, tier.where)
    copy.tokenizers |= {model.tokenizer for model in decode_models(manifest.models) if model.tokenizer}
    read: set[Area] = set()

    def chunk_faults(area: Area, start: int) -> list[str]:
        faults: list[str] = []
        with _noting(faults):
            for window in reader.stream(start, start + area.chunk_bytes):
                check_window(window, start, manifest.crcs, receipt, tier.where)
                start += len(window)
        advance(area.chunk_bytes)
        return faults

    def area_faults(area: Area) -> list[str]:
        read.add(area)
        found = in_parallel(partial(chunk_faults, area), area.chunk_starts, tier.read_threads)
        return [fault for faults in found for fault in faults]

    def part_faults(number: int) -> list[str]:
        faults = area_faults(parts[number])
        if isinstance(tier, DurableTier) and isinstance(reader, StoreReader):
            with _noting(faults):
                _check_part_record(tier, receipt, number, reader.part_folders()[number])
        return faults

    copy.faults += area_faults(own)
    for number in range(len(parts)):
        copy.faults += copy.parts.faults(receipt, reader, number, manifest.crcs, partial(part_faults, number))
    advance(sum(area.nbytes for area in parts if area not in read))


def _check_part_record(tier: DurableTier, receipt: Receipt, number: int, part: str) -> None:
    key, name = f"{paths.part_folder(part)}/{paths.NODE}", paths.name_in(part)
    if tier.record(key, StoredPart) not in (None, StoredPart(name)):
        raise Damaged(f"{tier.where}/{key} is the record of another shared part")
    _check_node(tier, key, records.encode_part(receipt.parts[number], name))


def _is_gone(copy: _TierCopy) -> bool:
    """Whether a live run has dropped the copy. Retention deletes the records first."""
    tier = copy.tier
    if not isinstance(tier, DurableTier):
        return not set(copy.receipts) <= set(tier.holdings(copy.receipts[0].run).receipts)
    if copy.committed:
        return copy.snapshot not in tier.committed()
    keys = set(tier.store.walk(paths.snapshot_folder(copy.snapshot)))
    due = {f"{paths.piece_folder(copy.snapshot, receipt.rank)}/{paths.NODE}" for receipt in copy.receipts}
    return not keys or not due <= keys


def _result(copy: _TierCopy) -> dict[str, Any]:
    gone = False
    with _noting(copy.faults):
        gone = bool(copy.faults) and _is_gone(copy)
    return {
        **identity(copy.snapshot),
        "tier": copy.name,
        "where": copy.tier.where,
        "pieces": len(copy.receipts),
        "ranks": copy.receipts[0].world if copy.receipts else None,
        "bytes": copy.nbytes,
        "shared_bytes": shared_bytes(copy.receipts),
        "status": "gone" if gone else "damaged" if copy.faults else "ok",
        "faults": [] if gone else copy.faults,
    }
