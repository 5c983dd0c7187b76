"""`mithril pin`, `unpin` and `flush`. None of them claims an epoch, so none fences a live run."""

from collections.abc import Callable
from contextlib import closing, suppress
from typing import Annotated

import typer

from mithril_ckpt.cli import output
from mithril_ckpt.cli.arguments import JsonOption, LocalDirs, RootArgument, StorageOptions, open_sources
from mithril_ckpt.cli.steps import EpochOption, StepOption, identity, node_tiers, parse_step
from mithril_ckpt.convert.open_step import with_snapshot
from mithril_ckpt.errors import CheckpointError, Damaged, StepNotFound, name_ranks
from mithril_ckpt.format import history, paths
from mithril_ckpt.format.pieces import Receipt, SnapshotId
from mithril_ckpt.restore import pinning
from mithril_ckpt.restore.catalog import Catalog
from mithril_ckpt.tiers.tier import ReadableTier

NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The pin's name: any text but a number.")]
Advance = Callable[[int, int], None]
Held = dict[SnapshotId, dict[Receipt, list[ReadableTier]]]


def pin(
    root: RootArgument,
    step: Annotated[str, typer.Argument(metavar="STEP", help="A step's number, or another pin's name.")],
    name: NameArgument,
    epoch: EpochOption = None,
    local_dir: LocalDirs = None,
    storage_option: StorageOptions = None,
    as_json: JsonOption = False,
) -> None:
    """Name a step, copy it to the root if it is not there, and exempt it from retention."""
    paths.pin(name)

    def pin_it(catalog: Catalog, snapshot: SnapshotId) -> SnapshotId:
        pinning.pin(catalog, snapshot, name, progress=_progress(catalog, snapshot, advance))
        return snapshot

    with output.progress_bar("pinning") as advance:
        snapshot = with_snapshot(
            open_sources(root, storage_option, local_dir), parse_step(step), epoch, pin_it
        )
    if as_json:
        output.print_json({"name": name, **identity(snapshot)})
    else:
        output.say(f"Pinned {snapshot} as {name}")


def unpin(
    root: RootArgument, name: NameArgument, storage_option: StorageOptions = None, as_json: JsonOption = False
) -> None:
    """Remove a pin, which leaves its step to retention again."""
    open_sources(root, storage_option).root.unpin(name)
    if as_json:
        output.print_json({"name": name})
    else:
        output.say(f"Removed the pin {name}")


def flush(
    root: RootArgument,
    step: StepOption = None,
    epoch: EpochOption = None,
    local_dir: LocalDirs = None,
    storage_option: StorageOptions = None,
    as_json: JsonOption = False,
) -> None:
    """Copy a step from this machine's memory or local tier to the root.

    For a step that is spread over several machines, run it on each of them with the same --step.
    """
    sources, wanted = open_sources(root, storage_option, local_dir), parse_step(step)
    survey = Catalog.survey(sources)
    held = _held(survey)
    partial = [s for s in sorted(held) if epoch in (None, s.epoch) and not survey.tiers(s)]
    if epoch is None:  # Leave out those that a rollback has superseded.
        partial = [s for s in partial if history.lineage([s], survey.claim_of, survey.epochs)]
    matching = [s for s in (*held, *survey.snapshots()) if s.step == wanted and epoch in (None, s.epoch)]

    def flush_it(catalog: Catalog, snapshot: SnapshotId) -> tuple[SnapshotId, bool]:
        pinning.flush(catalog, snapshot, progress=_progress(catalog, snapshot, advance))
        return snapshot, snapshot not in catalog.committed

    with output.progress_bar("flushing") as advance:
        if matching and max(matching) in partial:
            snapshot, copied = max(matching), True
            _flush_share(survey, held[snapshot], advance)
        elif partial and wanted is None and not survey.steps(survey.restorable()):
            raise StepNotFound(f"no step is whole within reach. {_hint(partial[-1].step)}")
        else:
            snapshot, copied = with_snapshot(sources, wanted, epoch, flush_it)
    newer = sorted({s.step for s in partial if s > snapshot}) if wanted is None else []
    if as_json:
        return output.print_json({**identity(snapshot), "copied": copied, "newer_partial_steps": newer})
    where = sources.root.where
    output.say(f"Copied {snapshot} to {where}" if copied else f"{where} has {snapshot} already")
    if newer:
        output.say(_hint(newer[-1]))


def _hint(step: int) -> str:
    return f"This machine has part of step {step}: run flush --step {step} on every node."


def _progress(catalog: Catalog, snapshot: SnapshotId, advance: Advance) -> Callable[[int], None]:
    total_bytes = sum(receipt.geometry.image_bytes for receipt in catalog.choose(snapshot).receipts)
    return lambda nbytes: advance(nbytes, total_bytes)


def _held(catalog: Catalog) -> Held:
    held: Held = {}
    for _, tier in node_tiers(catalog.sources, catalog.run or ""):
        # The survey has warned of a tier that fails.
        with suppress(CheckpointError):
            for receipt in tier.holdings(catalog.run or "").receipts:
                held.setdefault(receipt.snapshot, {}).setdefault(receipt, []).append(tier)
    return held


def _flush_share(catalog: Catalog, pieces: dict[Receipt, list[ReadableTier]], advance: Advance) -> None:
    """Upload this machine's pieces. Whichever machine is last finds the step whole, and commits it."""
    root, first = catalog.root, next(iter(pieces))
    total_bytes = sum(receipt.geometry.image_bytes for receipt in pieces)
    for receipt, tiers in pieces.items():
        for tier in () if root.has(receipt) else tiers:
            try:
                with closing(tier.open(receipt)) as reader:
                    root.put(receipt, reader, tier.where)
                break
            except Damaged:
                if tier is tiers[-1]:
                    raise
        advance(receipt.geometry.image_bytes, total_bytes)
    if not root.commit_if_whole(first.run, first.snapshot, first.world):
        stored = {receipt.rank for receipt in root.receipts(first.run, first.snapshot)}
        missing = [rank for rank in range(first.world) if rank not in stored]
        raise CheckpointError(
            f"this machine's part of {first.snapshot} is now in {root.where}, which still lacks "
            f"{name_ranks(missing) if missing else 'some shards'}. Run the same command on the other nodes."
        )
