"""Copies one step to another root as a new run, for `mithril cp`. No torch.

Images and manifests go over byte for byte. Only the receipts change, which name the run and the snapshot.
Nothing is written to the source, and only this machine's slots can be held. So a running job may drop the
step under the copy:

    Asked for     Then
    a step        the copy fails, and says to pin it
    the newest    it begins again on the newest step in the root, which lasts longest, with a warning
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

from mithril_ckpt._native import verify
from mithril_ckpt.convert.new_run import NewRun
from mithril_ckpt.convert.open_step import Advance, find_snapshot
from mithril_ckpt.errors import CheckpointError, Damaged, InvalidArgument, StepNotFound, StorageError, warn
from mithril_ckpt.format.marks import Marks
from mithril_ckpt.format.pieces import Receipt, SnapshotId
from mithril_ckpt.options import DEFAULT_TIMEOUT_S
from mithril_ckpt.restore.catalog import Catalog
from mithril_ckpt.restore.outside import OutsideSources
from mithril_ckpt.restore.pieces import Pieces
from mithril_ckpt.restore.sources import Sources
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.tiers.tier import Reader, Scratch, checked_crcs
from mithril_ckpt.tiers.tokenizers import read_tokenizer, tokenizer_names

_TRIES = 3
_scratch = Scratch()


class Copied(NamedTuple):
    source: SnapshotId
    copy: SnapshotId
    root: str
    ranks: int
    nbytes: int


def copy_step(
    sources: Sources,
    step: int | str | None,
    epoch: int | None,
    target: str,
    options: Mapping[str, Any],
    advance: Advance,
) -> Copied:
    """`options` are the target's."""
    root, catalog = Root.at(target, options, timeout_s=DEFAULT_TIMEOUT_S), Catalog.survey(sources)
    _check_apart(catalog, root, options)
    snapshot, tries = find_snapshot(catalog, step, epoch), _TRIES
    new = NewRun(root, f"mithril cp of run {catalog.run}", "Copy to a new root.")
    with new.explaining_failure():
        while True:
            try:
                return _copy(catalog, snapshot, new, advance)
            except Damaged:
                before, catalog, tries = catalog.tiers(snapshot), Catalog.survey(sources), tries - 1
                if (now := catalog.tiers(snapshot)) == before or (now and not tries):
                    raise
            if now:  # It has only moved to another tier.
                continue
            lost = f"{snapshot} was dropped from {catalog.root.where} while it was being copied"
            if (step, epoch) != (None, None) or not tries:
                raise StepNotFound(
                    f"{lost}, as a running job does with its older steps. Keep a step with `mithril pin`, "
                    "and give the pin as --step."
                )
            stored = filter(catalog.committed.__contains__, catalog.restorable())
            snapshot = next(stored, None) or find_snapshot(catalog, None, None)
            warn(f"{lost}, so {snapshot} is copied instead")


def _check_apart(catalog: Catalog, target: Root, options: Mapping[str, Any]) -> None:
    source, where = catalog.root.where, target.where
    if not any(f"{a}/".startswith(f"{b.rstrip('/')}/") for a, b in ((source, where), (where, source))):
        return
    there = Root.at(source, options, timeout_s=DEFAULT_TIMEOUT_S)  # Another service may have the same names.
    if there.run_id(there.epochs(), there.committed()) == catalog.run:
        fault = "is" if where == source else "lies inside" if len(where) > len(source) else "holds"
        raise InvalidArgument(f"{where} {fault} the run that is to be copied. Name a new root beside it.")


def _copy(catalog: Catalog, snapshot: SnapshotId, new: NewRun, advance: Advance) -> Copied:
    sources, choice, held = catalog.sources, catalog.choose(snapshot), dict[int, Pieces]()
    receipts, content = choice.receipts, f"{snapshot.epoch}.{snapshot.generation}.{snapshot.step}"
    here = {("memory", node) for node in sources.agents} if isinstance(sources, OutsideSources) else set()

    @contextmanager
    def open_piece(rank: int) -> Iterator[Reader]:
        # One for each rank, so that the manifests and connections of a large job do not pile up.
        with closing(held.get(rank) or Pieces(sources, choice)) as pieces:
            yield _GoodBlocks(pieces, receipts[rank])

    with ExitStack() as leases:
        for rank, holders in enumerate(choice.holders) if snapshot not in catalog.committed else ():
            if here.intersection(holders):
                held[rank] = leases.enter_context(closing(Pieces(sources, choice)))
                held[rank].manifest_bytes(rank)  # Takes the lease, or the slot may go before its turn.
        copy = new.write(
            content, receipts, open_piece, catalog.root.where, advance, _tokenizers(catalog.root)
        )
    if fault := Marks.of(receipts).not_finite:
        warn(f"{snapshot} is not healthy: it has NaN or infinity in {fault}. See `mithril ls` for others.")
    nbytes = sum(receipt.nbytes + receipt.manifest_bytes for receipt in receipts)
    return Copied(snapshot, copy, new.where, len(receipts), nbytes)


def _tokenizers(root: Root) -> Iterator[bytes]:
    for name in tokenizer_names(root.store):
        try:
            yield read_tokenizer(root.store, name)
        except Damaged as error:
            warn(f"a tokenizer is not copied, since {error}")


class _GoodBlocks:
    """A `Reader` that takes each block from the cheapest source in which it is good. Any thread may read."""

    def __init__(self, pieces: Pieces, receipt: Receipt) -> None:
        self._pieces, self._receipt = pieces, receipt
        self._crcs = checked_crcs(self.manifest(), receipt, "the source")

    def manifest(self) -> bytes:
        return self._pieces.manifest_bytes(self._receipt.rank)

    def stream(self, start: int, stop: int) -> Iterator[memoryview]:
        memory, block_bytes = _scratch.take(stop - start), self._receipt.geometry.block_bytes

        def take(window: memoryview, at: int) -> list[int]:
            # The copy is checked and not the window, which may be a slot that is being overwritten.
            own, first = memory[at - start : at - start + len(window)], at // block_bytes
            own[:] = window
            crcs = self._crcs[4 * first : 4 * (first + len(own) // block_bytes)]
            return [first + bad for bad in verify(own, block_bytes, crcs)]

        self._pieces.read(self._receipt.rank, (start, stop), take)
        yield memory

    def part_names(self) -> list[str]:
        fault: CheckpointError = Damaged(f"no tier holds {self._receipt} any more")
        for reader, _ in self._pieces.open(self._receipt.rank):
            try:
                return reader.part_names()
            except (Damaged, StorageError) as error:
                fault = error
        raise fault

    def close(self) -> None:
        """The pieces are the caller's."""
