"""`mithril gc`. It cannot see writers on other machines, so each rule here must hold beside one."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Annotated, Any

import typer

from mithril_ckpt.cli import output
from mithril_ckpt.cli.arguments import JsonOption, LocalDirs, RootArgument, StorageOptions, open_sources
from mithril_ckpt.cli.steps import identity, node_tiers
from mithril_ckpt.errors import Damaged, InvalidArgument
from mithril_ckpt.format import paths
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.options import seconds
from mithril_ckpt.restore.catalog import Catalog
from mithril_ckpt.storage.store import final_name, is_temporary
from mithril_ckpt.tiers.root import Root


@dataclass
class _Garbage:
    expired: list[SnapshotId] = field(default_factory=list)
    unfinished: list[SnapshotId] = field(default_factory=list)
    temporary: list[str] = field(default_factory=list)
    spared: dict[SnapshotId, str] = field(default_factory=dict)  # With the reason.
    files: dict[SnapshotId, list[str]] = field(default_factory=lambda: defaultdict(list))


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
    catalog = Catalog.survey(sources)
    garbage = _find(catalog, keep, keep_every)
    if delete:
        if garbage.unfinished or garbage.temporary:
            time.sleep(grace_s)
            catalog = Catalog.survey(sources)
            garbage = _unchanged(garbage, _find(catalog, keep, keep_every))
        _delete(catalog, garbage)
    _report(garbage, deleted=delete, as_json=as_json)


def _find(catalog: Catalog, keep: int | None, keep_every: int | None) -> _Garbage:
    root, garbage = catalog.root, _Garbage()
    temporary = []
    for key in _engine_keys(root, ""):
        group, _, rest = key.partition("/")
        snapshot = paths.parse_snapshot(rest.partition("/")[0]) if group == paths.SNAPSHOTS else None
        if snapshot:
            garbage.files[snapshot].append(key)
        if is_temporary(key):
            temporary.append((snapshot, key))
    # After the files: a step that was committed meanwhile must not be taken for an unfinished one.
    committed = set(root.committed())
    expired = set(root.expired(keep, keep_every, catalog.highest_epoch, is_final=lambda _: True))
    if expired:
        _check_survivors(catalog, committed - expired)
    in_use, newest = _in_use(catalog, committed), max(committed, default=None)
    for snapshot in sorted({*garbage.files, *committed}):
        if snapshot in committed and snapshot not in expired:
            continue
        if snapshot in in_use:
            garbage.spared[snapshot] = in_use[snapshot]
        elif snapshot in committed:
            garbage.expired.append(snapshot)
        elif newest is None or snapshot > newest:
            garbage.spared[snapshot] = "it is newer than any committed step, and may yet be completed"
        elif catalog.tiers(snapshot) and snapshot not in expired:
            garbage.spared[snapshot] = "it can be restored, though it has no commit record"
        else:
            garbage.unfinished.append(snapshot)
    lasting = committed.difference(garbage.expired)
    garbage.temporary = [key for snapshot, key in temporary if snapshot is None or snapshot in lasting]
    return garbage


def _engine_keys(root: Root, folder: str) -> list[str]:
    """The root's keys that the engine wrote or was writing. Anything else there is somebody's own."""

    def is_ours(key: str) -> bool:
        match final_name(key).split("/"):
            case [paths.NODE]:
                return True
            case [group, paths.NODE]:
                return group in paths.GROUPS
            case [paths.EPOCHS, name, paths.NODE]:
                return paths.parse_epoch(name) is not None
            case [paths.COMMITS, name, paths.NODE]:
                return paths.parse_snapshot(name) is not None
            case [paths.PINS, name, paths.NODE]:
                return paths.parse_pin(name) is not None
            case [paths.SNAPSHOTS, name, *rest]:
                return paths.parse_snapshot(name) is not None and paths.written_by_engine("/".join(rest))
        return False

    return list(filter(is_ours, root.store.walk(folder)))


def _in_use(catalog: Catalog, committed: set[SnapshotId]) -> dict[SnapshotId, str]:
    root, run = catalog.root, catalog.run or ""
    reasons = {
        receipt.snapshot: "an agent holds it, and may be uploading it"
        for name, tier in node_tiers(catalog.sources, run)
        if name == "memory"
        for receipt in tier.holdings(run).receipts
        if receipt.snapshot not in committed
    }
    # A job that passed over the newest steps is about to supersede them, and rests on an older one.
    claim = root.claim_of(catalog.highest_epoch)
    if claim and claim.resumed_from and all(snapshot.epoch < claim.epoch for snapshot in committed):
        reasons[claim.resumed_from] = f"epoch {claim.epoch} resumed from it, and has no step in the root yet"
    return reasons | {snapshot: f"it is pinned as {name}" for name, snapshot in root.pins().items()}


def _check_survivors(catalog: Catalog, survivors: set[SnapshotId]) -> None:
    for snapshot in survivors & catalog.committed:
        try:
            catalog.choose(snapshot)
        except Damaged as error:
            if snapshot in catalog.root.committed():
                raise Damaged(
                    f"{error}. Nothing was deleted, since --keep would count it; see `mithril verify`."
                ) from None


def _unchanged(before: _Garbage, now: _Garbage) -> _Garbage:
    """After a crash, agents store their newest step first, so an older one may still be growing."""
    for snapshot in list(now.unfinished):
        if snapshot not in before.unfinished or before.files[snapshot] != now.files[snapshot]:
            now.unfinished.remove(snapshot)
            now.spared[snapshot] = "it is being written"
    now.temporary = sorted(set(now.temporary) & set(before.temporary))
    return now


def _delete(catalog: Catalog, garbage: _Garbage) -> None:
    root = catalog.root
    root.store.delete(garbage.temporary)  # Safe in any case: a live writer starts that file again.
    for snapshot in list(garbage.unfinished):
        files = _engine_keys(root, paths.snapshot_folder(snapshot))
        if snapshot in root.committed() or not set(files) <= set(garbage.files[snapshot]):
            garbage.unfinished.remove(snapshot)
            garbage.spared[snapshot] = "it is being written"
        else:
            root.retire([snapshot], epoch=catalog.highest_epoch)
    root.retire(garbage.expired, epoch=catalog.highest_epoch)
    # `retire` has spared those that were pinned or resumed from just now.
    needed = dict.fromkeys(root.resumed_after(catalog.highest_epoch), "the run has just resumed from it")
    needed |= {snapshot: f"it is pinned as {name}" for name, snapshot in root.pins().items()}
    for snapshot, reason in needed.items():
        for doomed in (garbage.expired, garbage.unfinished):
            if snapshot in doomed:
                doomed.remove(snapshot)
                garbage.spared[snapshot] = reason


def _report(garbage: _Garbage, *, deleted: bool, as_json: bool) -> None:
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
