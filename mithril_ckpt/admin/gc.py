"""Decides what `mithril gc` may delete from a root, and deletes it.

A job on another machine may be writing there. gc cannot see that job and takes no lock, so each rule must
hold beside one. It touches only files that the engine names, and judges a step by the first row that fits:

    The step                                                        Verdict
    is committed, and no --keep is given                            stays
    is committed, and --keep, --keep-every or a pin keeps it        stays
    is pinned, or the newest epoch resumed from it and has no step  spared
    is committed                                                    expired
    is in the memory of an agent on this machine                    spared: it may be on its way
    is newer than every committed step                              spared: it may yet be completed
    can be restored without a commit record, and is within --keep   spared
    is any other                                                    unfinished

A temporary file goes unless it lies in an uncommitted or expired step, whose verdict it shares.

An unfinished step looks just like a slow upload: after a crash, agents store their newest step first and
older ones after it. So gc looks twice, a grace period apart, and spares a step whose list of files has
changed. A pin or a resume that comes later still is caught by `Root.retire`, which looks for both first.
The notice of another process's delete stays until it is void, and its step is then reported as spared.
"""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain

from mithril_ckpt.admin.sources import node_tiers
from mithril_ckpt.errors import Damaged
from mithril_ckpt.format import paths
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.restore.catalog import Catalog
from mithril_ckpt.restore.sources import Sources
from mithril_ckpt.storage.store import final_name, is_temporary
from mithril_ckpt.tiers.notices import LIFE_S


@dataclass
class Garbage:
    """The verdicts of one look at a root."""

    expired: list[SnapshotId] = field(default_factory=list)
    unfinished: list[SnapshotId] = field(default_factory=list)
    temporary: list[str] = field(default_factory=list)
    spared: dict[SnapshotId, str] = field(default_factory=dict)  # With the reason.
    files: dict[SnapshotId, list[str]] = field(default_factory=lambda: defaultdict(list))

    def spare(self, snapshot: SnapshotId, reason: str) -> None:
        for doomed in (self.expired, self.unfinished):
            if snapshot in doomed:
                doomed.remove(snapshot)
                self.spared[snapshot] = reason


def collect(
    sources: Sources, keep: int | None, keep_every: int | None, *, delete: bool, grace_s: float
) -> Garbage:
    catalog = Catalog.survey(sources)
    garbage = _find(catalog, keep, keep_every)
    if delete and (garbage.unfinished or garbage.temporary):
        for key in filter(paths.is_notice_key, chain(*garbage.files.values())):
            catalog.root.notices.is_void(key)  # So that the grace period counts towards its life.
        time.sleep(grace_s)
        catalog = Catalog.survey(sources)
        before, garbage = garbage, _find(catalog, keep, keep_every)
        for snapshot in list(garbage.unfinished):
            if snapshot not in before.unfinished or before.files[snapshot] != garbage.files[snapshot]:
                garbage.spare(snapshot, "it is being written")
        garbage.temporary = sorted(set(garbage.temporary) & set(before.temporary))
    if delete:
        _delete(catalog, garbage)
    return garbage


def _find(catalog: Catalog, keep: int | None, keep_every: int | None) -> Garbage:
    root, garbage = catalog.root, Garbage()
    temporary = []
    for key in filter(_is_ours, root.store.walk("")):
        group, _, rest = key.partition("/")
        snapshot = paths.parse_snapshot(rest.partition("/")[0]) if group == paths.SNAPSHOTS else None
        if snapshot:
            garbage.files[snapshot].append(key)
        if is_temporary(key):
            temporary.append((snapshot, key))
    # After the files: a step that was committed meanwhile must not be taken for an unfinished one.
    committed = set(root.committed())
    expired = set(root.expired(keep, keep_every, catalog.highest_epoch, is_final=lambda _: True))
    kept = committed - expired
    if expired:
        _check_survivors(catalog, kept)
    in_use, newest = _in_use(catalog, committed), max(committed, default=None)
    for snapshot in sorted({*garbage.files, *committed} - kept):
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


def _is_ours(key: str) -> bool:
    """Whether the engine wrote the key, or was writing it. Anything else in a root is somebody's own."""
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


def _delete(catalog: Catalog, garbage: Garbage) -> None:
    root = catalog.root
    root.store.delete(garbage.temporary)  # Safe in any case: a live writer starts that file again.
    for snapshot in list(garbage.unfinished):
        files = filter(_is_ours, root.store.walk(paths.snapshot_folder(snapshot)))
        if snapshot in root.committed() or not set(files) <= set(garbage.files[snapshot]):
            garbage.spare(snapshot, "it is being written")
        else:
            root.retire([snapshot], epoch=catalog.highest_epoch)
    root.retire(garbage.expired, epoch=catalog.highest_epoch)
    # `retire` has spared those that were pinned or resumed from just now.
    needed = dict.fromkeys(root.resumed_after(catalog.highest_epoch), "the run has just resumed from it")
    needed |= {snapshot: f"it is pinned as {name}" for name, snapshot in root.pins().items()}
    for snapshot, reason in needed.items():
        garbage.spare(snapshot, reason)
    for snapshot in [*garbage.expired, *garbage.unfinished]:
        if any(map(paths.is_notice_key, garbage.files[snapshot])) and root.is_retiring(snapshot):
            garbage.spare(
                snapshot,
                f"its pieces are gone, and the notice of another process's delete needs --grace {LIFE_S:g}",
            )
