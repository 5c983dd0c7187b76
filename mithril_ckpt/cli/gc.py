"""`mithril gc`."""

from typing import Annotated, Any

import typer

from mithril_ckpt.admin.gc import Garbage, collect
from mithril_ckpt.admin.listing import identity
from mithril_ckpt.cli import output
from mithril_ckpt.cli.arguments import JsonOption, LocalDirs, RootArgument, StorageOptions, open_sources
from mithril_ckpt.errors import InvalidArgument
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.options import seconds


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
    _report(garbage, deleted=delete, as_json=as_json)


def _report(garbage: Garbage, *, deleted: bool, as_json: bool) -> None:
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
