"""`mithril pin`, `unpin`, `flush`, `rollback` and `gc`: they change which steps a root holds."""

from typing import Annotated

import typer

from mithril_ckpt.admin.flush import copy_progress, flush_step, partial_hint, pin_step
from mithril_ckpt.admin.gc import Garbage, collect
from mithril_ckpt.admin.listing import identity
from mithril_ckpt.admin.rollback import roll_back
from mithril_ckpt.admin.wording import counted
from mithril_ckpt.cli import arguments
from mithril_ckpt.cli.output import print_json, print_result, progress_bar, say
from mithril_ckpt.errors import InvalidArgument
from mithril_ckpt.format import paths
from mithril_ckpt.options import seconds
from mithril_ckpt.restore.catalog import Catalog

NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The pin's name: any text but a number.")]
_STEPS_NAMED = 10


def pin(
    root: arguments.RootArgument,
    step: Annotated[str, typer.Argument(metavar="STEP", help="A step's number, or another pin's name.")],
    name: NameArgument,
    epoch: arguments.EpochOption = None,
    local_dir: arguments.LocalDirs = None,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.JsonOption = False,
) -> None:
    """Name a step, copy it to the root if it is not there, and exempt it from retention."""
    paths.pin(name)
    with progress_bar("pinning") as advance:
        sources = arguments.open_sources(root, storage_option, local_dir)
        snapshot = pin_step(sources, arguments.parse_step(step), epoch, name, advance)
    print_result(as_json, {"name": name, **identity(snapshot)}, f"Pinned {snapshot} as {name}")


def unpin(
    root: arguments.RootArgument,
    name: NameArgument,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.JsonOption = False,
) -> None:
    """Remove a pin, which leaves its step to retention again."""
    arguments.open_root(root, storage_option).unpin(name)
    print_result(as_json, {"name": name}, f"Removed the pin {name}")


def flush(
    root: arguments.RootArgument,
    step: arguments.StepOption = None,
    epoch: arguments.EpochOption = None,
    local_dir: arguments.LocalDirs = None,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.JsonOption = False,
) -> None:
    """Copy a step from memory or a local tier to the root.

    For a step that is spread over several machines, run it on each of them with the same --step. If the job
    has serve=True, once is enough, on any machine.
    """
    sources, wanted = arguments.open_sources(root, storage_option, local_dir), arguments.parse_step(step)
    with progress_bar("flushing") as advance:
        snapshot, copied, newer = flush_step(sources, wanted, epoch, advance)
    if as_json:
        return print_json({**identity(snapshot), "copied": copied, "newer_partial_steps": newer})
    where = sources.root.where
    say(f"Copied {snapshot} to {where}" if copied else f"{where} has {snapshot} already")
    if newer:
        say(partial_hint(newer[-1]))


def rollback(
    root: arguments.RootArgument,
    step: Annotated[str, typer.Option(metavar="N|PIN", help="The step to resume from, or a pin's name.")],
    epoch: arguments.EpochOption = None,
    local_dir: arguments.LocalDirs = None,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.JsonOption = False,
) -> None:
    """Have the next start resume from an older step, once. A job that is running stops with Fenced."""
    wanted = arguments.parse_step(step)
    catalog = Catalog.survey(arguments.open_sources(root, storage_option, local_dir))
    snapshot = catalog.candidates(wanted, epoch)[0]
    with progress_bar("storing") as advance:
        superseded = roll_back(catalog, snapshot, copy_progress(catalog, snapshot, advance))
    if as_json:
        return print_json({**identity(snapshot), "superseded": list(map(identity, superseded))})
    say(f"The next start resumes from {snapshot}. A job that is still running stops with Fenced.")
    if superseded:
        steps = [str(other.step) for other in superseded]
        listed = ", ".join(steps if len(steps) <= _STEPS_NAMED else ["...", *steps[-_STEPS_NAMED:]])
        say(f"Superseded: {listed}. To undo this: {catalog.rollback_command(superseded[-1])}")


def gc(
    root: arguments.RootArgument,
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
    local_dir: arguments.LocalDirs = None,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.JsonOption = False,
) -> None:
    """List or delete unfinished steps, unused shared parts, temporary files, and steps past --keep."""
    grace_s = seconds(grace, "--grace", zero=True)
    if keep_every and not keep:
        raise InvalidArgument("--keep-every only spares steps from --keep. Give both, or neither.")
    sources = arguments.open_sources(root, storage_option, local_dir)
    garbage = collect(sources, keep, keep_every, delete=delete, grace_s=grace_s)
    if not as_json:
        return _show_garbage(garbage, deleted=delete)
    steps = {
        kind: [{**identity(snapshot), "files": len(garbage.files[snapshot])} for snapshot in snapshots]
        for kind, snapshots in (("expired", garbage.expired), ("unfinished", garbage.unfinished))
    }
    spared = [{**identity(snapshot), "reason": reason} for snapshot, reason in garbage.spared.items()]
    parts = {
        "parts": [{"part": part, "files": len(garbage.part_files[part])} for part in garbage.parts],
        "spared_parts": [{"part": part, "reason": reason} for part, reason in garbage.spared_parts.items()],
    }
    print_json({"deleted": delete, **steps, "temporary": garbage.temporary, "spared": spared, **parts})


def _show_garbage(garbage: Garbage, *, deleted: bool) -> None:
    verb = "Deleted" if deleted else "Would delete"
    for why, snapshots in (("past --keep", garbage.expired), ("unfinished", garbage.unfinished)):
        for snapshot in snapshots:
            say(f"{verb} {snapshot}: {why}, {counted(len(garbage.files[snapshot]), 'file')}")
    for part in garbage.parts:
        files = counted(len(garbage.part_files[part]), "file")
        say(f"{verb} {paths.part_folder(part)}: a shared part that no remaining step needs, {files}")
    for key in garbage.temporary:
        say(f"{verb} {key}: temporary")
    for snapshot, reason in garbage.spared.items():
        say(f"Spared {snapshot}: {reason}")
    for part, reason in garbage.spared_parts.items():
        say(f"Spared {paths.part_folder(part)}: {reason}")
    if not (garbage.expired or garbage.unfinished or garbage.parts or garbage.temporary):
        say("Nothing to delete.")
    elif not deleted:
        say("This was a dry run. Add --delete to do it.")
