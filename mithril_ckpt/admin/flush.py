"""Copies a step to the root from the tiers within reach, for `mithril flush` and `mithril pin`.

Neither claims an epoch, so neither fences a live run. Unless the job has `serve=True`, a machine may reach
only its own ranks' pieces of a step, which is then partial here.

    Asked for   Within reach            flush
    any step    all of it               copies what the root lacks, and commits
    a number    a part                  copies that part; the machine that comes last commits
    the newest  a whole step and parts  takes the whole one, and names the newer partial steps
    the newest  only parts              fails: each machine might pick another step
"""

from collections.abc import Callable
from contextlib import closing, suppress

from mithril_ckpt.admin.sources import node_tiers
from mithril_ckpt.convert.open_step import Advance, with_snapshot
from mithril_ckpt.errors import CheckpointError, Damaged, StepNotFound, name_ranks
from mithril_ckpt.format import history
from mithril_ckpt.format.pieces import Receipt, SnapshotId
from mithril_ckpt.restore import pinning
from mithril_ckpt.restore.catalog import Catalog
from mithril_ckpt.restore.sources import Sources
from mithril_ckpt.tiers.tier import ReadableTier

_Pieces = dict[Receipt, list[ReadableTier]]


def pin_step(
    sources: Sources, step: int | str | None, epoch: int | None, name: str, advance: Advance
) -> SnapshotId:
    def pin_it(catalog: Catalog, snapshot: SnapshotId) -> SnapshotId:
        pinning.pin(catalog, snapshot, name, progress=copy_progress(catalog, snapshot, advance))
        return snapshot

    return with_snapshot(sources, step, epoch, pin_it)


def flush_step(
    sources: Sources, wanted: int | str | None, epoch: int | None, advance: Advance
) -> tuple[SnapshotId, bool, list[int]]:
    """The step, whether anything had to be copied, and the newer steps that are partial here."""
    survey = Catalog.survey(sources)
    held = _held(survey)
    partial = [s for s in sorted(held) if epoch in (None, s.epoch) and not survey.tiers(s)]
    if epoch is None:  # Leave out those that a rollback has superseded.
        partial = [s for s in partial if history.lineage([s], survey.claim_of, survey.epochs)]
    matching = [s for s in (*held, *survey.snapshots()) if s.step == wanted and epoch in (None, s.epoch)]

    def flush_it(catalog: Catalog, snapshot: SnapshotId) -> tuple[SnapshotId, bool]:
        return snapshot, pinning.flush(catalog, snapshot, progress=copy_progress(catalog, snapshot, advance))

    if matching and max(matching) in partial:
        _flush_share(survey, held[max(matching)], advance)
        return max(matching), True, []
    if partial and wanted is None and not survey.steps(survey.restorable()):
        raise StepNotFound(f"no step is whole within reach. {partial_hint(partial[-1].step)}")
    snapshot, copied = with_snapshot(sources, wanted, epoch, flush_it)
    return snapshot, copied, sorted({s.step for s in partial if s > snapshot and wanted is None})


def partial_hint(step: int) -> str:
    return f"This machine has part of step {step}: run flush --step {step} on every node."


def copy_progress(catalog: Catalog, snapshot: SnapshotId, advance: Advance) -> Callable[[int], None]:
    total_bytes = sum(receipt.nbytes for receipt in catalog.choose(snapshot).receipts)
    return lambda nbytes: advance(nbytes, total_bytes)


def _held(catalog: Catalog) -> dict[SnapshotId, _Pieces]:
    held: dict[SnapshotId, _Pieces] = {}
    for _, tier in node_tiers(catalog.sources, catalog.run or ""):
        with suppress(CheckpointError):  # The survey has warned of a tier that fails.
            for receipt in tier.holdings(catalog.run or "").receipts:
                held.setdefault(receipt.snapshot, {}).setdefault(receipt, []).append(tier)
    return held


def _flush_share(catalog: Catalog, pieces: _Pieces, advance: Advance) -> None:
    """Upload this machine's pieces, and commit if that makes the step whole."""
    root, first = catalog.root, next(iter(pieces))
    total_bytes = sum(receipt.nbytes for receipt in pieces)
    for receipt, tiers in pieces.items():
        for tier in () if root.has(receipt) else tiers:
            try:
                with closing(tier.open(receipt)) as reader:
                    root.put(receipt, reader, tier.where)
                break
            except Damaged:
                if tier is tiers[-1]:
                    raise
        advance(receipt.nbytes, total_bytes)
    if not root.commit_if_whole(first.run, first.snapshot, first.world):
        stored = {receipt.rank for receipt in root.receipts(first.run, first.snapshot)}
        missing = [rank for rank in range(first.world) if rank not in stored]
        raise CheckpointError(
            f"this machine's part of {first.snapshot} is now in {root.where}, which still lacks "
            f"{name_ranks(missing) if missing else 'some shards'}. Run the same command on the other nodes."
        )
