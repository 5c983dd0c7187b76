"""`mithril pin`, `unpin`, `flush`, `rollback` and `gc`: they change which steps a root holds."""

from typing import Annotated, Any

import typer

from mithril_ckpt.admin.flush import flush_step, hint, pin_step
from mithril_ckpt.admin.gc import Garbage, collect
from mithril_ckpt.admin.listing import identity
from mithril_ckpt.admin.rollback import roll_back
from mithril_ckpt.cli import output
from mithril_ckpt.cli.arguments import (
    EpochOption,
    JsonOption,
    LocalDirs,
    RootArgument,
    StepOption,
    StorageOptions,
    open_sources,
    parse_step,
)
from mithril_ckpt.errors import InvalidArgument
from mithril_ckpt.format import paths
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.options import seconds
from mithril_ckpt.restore.catalog import Catalog

NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The pin's name: any text but a number.")]
_STEPS_NAMED = 10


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
    with output.progress_bar("pinning") as advance:
        sources = open_sources(root, storage_option, local_dir)
        snapshot = pin_step(sources, parse_step(step), epoch, name, advance)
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
    with output.progress_bar("flushing") as advance:
        snapshot, copied, newer = flush_step(sources, wanted, epoch, advance)
    if as_json:
        return output.print_json({**identity(snapshot), "copied": copied, "newer_partial_steps": newer})
    where = sources.root.where
    output.say(f"Copied {snapshot} to {where}" if copied else f"{where} has {snapshot} already")
    if newer:
        output.say(hint(newer[-1]))


def rollback(
    root: RootArgument,
    step: Annotated[str, typer.Option(metavar="N|PIN", help="The step to resume from, or a pin's name.")],
    epoch: EpochOption = None,
    local_dir: LocalDirs = None,
    storage_option: StorageOptions = None,
    as_json: JsonOption = False,
) -> None:
    """Have the next start resume from an older step, once. A job that is running stops with Fenced."""
    wanted = parse_step(step)
    catalog = Catalog.survey(open_sources(root, storage_option, local_dir))
    snapshot = catalog.candidates(wanted, epoch)[0]
    total_bytes = sum(receipt.geometry.image_bytes for receipt in catalog.choose(snapshot).receipts)
    with output.progress_bar("storing") as advance:
        superseded = roll_back(catalog, snapshot, lambda nbytes: advance(nbytes, total_bytes))
    if as_json:
        return output.print_json({**identity(snapshot), "superseded": list(map(identity, superseded))})
    output.say(f"The next start resumes from {snapshot}. A job that is still running stops with Fenced.")
    if superseded:
        steps = [str(other.step) for other in superseded]
        listed = ", ".join(steps if len(steps) <= _STEPS_NAMED else ["...", *steps[-_STEPS_NAMED:]])
        output.say(f"Superseded: {listed}. To undo this: {catalog.rollback_command(superseded[-1])}")


def gc(
    root: RootArgument,
    delete: Annotated[bool, typer.Option("--delete", help="Delete. Without this, only list.")] = False,
    keep: Annotated[
        int | None,
        typer.Option(min=1, help="Also remove all but this many steps: the newest, then scheduled ones."),
    ] = None,
    keep_every: Annotated[
        int | None, typer.Option(min=1, help="With --keep, spare steps that this divides.")
    ] = None,
    grace: Annotated[
        float, typer.Option(metavar="SECONDS", help="Unfinished writes must stand still for this long.")
    ] = 5.0,
    local_dir: LocalDirs = None,
    storage_option: StorageOptions = None,
    as_json: JsonOption = False,
) -> None:
    """List or delete unfinished steps and temporary files in the root, and old steps past --keep."""
    grace_s = seconds(grace, "--grace", zero=True)
    if keep_every and not keep:
        raise InvalidArgument("--keep-every only spares steps from --keep. Give both, or neither.")
    sources = open_sources(root, storage_option, local_dir)
    garbage = collect(sources, keep, keep_every, delete=delete, grace_s=grace_s)
    _show_garbage(garbage, deleted=delete, as_json=as_json)


def _show_garbage(garbage: Garbage, *, deleted: bool, as_json: bool) -> None:
    def described(snapshots: list[SnapshotId]) -> list[dict[str, Any]]:
        return [{**identity(snapshot), "files": len(garbage.files[snapshot])} for snapshot in snapshots]

    if as_json:
        return output.print_json(
            {
                "deleted": deleted,
                "expired": described(garbage.expired),
                "unfinished": described(garbage.unfinished),
                "temporary": garbage.temporary,
                "spared": [{**identity(s), "reason": reason} for s, reason in garbage.spared.items()],
            }
        )
    verb = "Deleted" if deleted else "Would delete"
    for why, snapshots in (("past --keep", garbage.expired), ("unfinished", garbage.unfinished)):
        for snapshot in snapshots:
            output.say(f"{verb} {snapshot}: {why}, {output.counted(len(garbage.files[snapshot]), 'file')}")
    for key in garbage.temporary:
        output.say(f"{verb} {key}: temporary")
    for snapshot, reason in garbage.spared.items():
        output.say(f"Spared {snapshot}: {reason}")
    if not (garbage.expired or garbage.unfinished or garbage.temporary):
        output.say("Nothing to delete.")
    elif not deleted:
        output.say("This was a dry run. Add --delete to do it.")
