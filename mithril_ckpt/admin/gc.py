"""Decides what `mithril gc` may delete from a root, and deletes it.

A job on another machine may be writing there. gc may not see that job and takes no lock, so each rule must
hold beside one. It touches only files that the engine names, and judges a step by the first row that fits:

    The step                                                        Verdict
    is committed, and no --keep is given                            stays
    is committed, and --keep, --keep-every or a pin keeps it        stays
    is pinned, or the newest epoch resumed from it and has no step  spared
    is committed                                                    expired
    is in the memory of an agent within reach                       spared: it may be on its way
    is newer than every committed step                              spared: it may yet be completed
    can be restored without a commit record, and is within --keep   spared
    is any other                                                    unfinished

A shared part goes if no step that stays or is spared needs it. A temporary file goes unless it lies in an
uncommitted or expired step or in such a part, whose verdict it shares. The record of where a job served
goes once another job has the run.

An unfinished step looks just like a slow upload: after a crash, agents store their newest step first and
older ones after it. So gc looks twice, a grace period apart, and spares a step whose list of files has
changed, those of its shared parts included. A pin or a resume that comes later still is caught by
`Root.retire`, which looks for both first, and a new use of a part by `PartSweeper`. The notice of another
process's delete stays until it is void, and its step or part is then reported as spared.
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
from mithril_ckpt.tiers import serving
from mithril_ckpt.tiers.notices import LIFE_S
from mithril_ckpt.tiers.stored_parts import files_of


@dataclass
class Garbage:
    """The verdicts of one look at a root."""

    expired: list[SnapshotId] = field(default_factory=list)
    unfinished: list[SnapshotId] = field(default_factory=list)
    temporary: list[str] = field(default_factory=list)
    spared: dict[SnapshotId, str] = field(default_factory=dict)  # With the reason.
    files: dict[SnapshotId, list[str]] = field(default_factory=lambda: defaultdict(list))
    parts: list[str] = field(default_factory=list)  # Shared ones that no step needs.
    spared_parts: dict[str, str] = field(default_factory=dict)  # With the reason.
    part_files: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def files_with_parts(self, snapshot: SnapshotId) -> list[str]:
        used = filter(None, map(paths.parse_use, self.files[snapshot]))
        return [*self.files[snapshot], *(key for part in used for key in self.part_files.get(part, ()))]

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
    part_notices = [
        key for part in garbage.parts for key in garbage.part_files[part] if paths.is_notice_key(key)
    ]
    if delete and (garbage.unfinished or garbage.temporary or part_notices):
        for key in filter(paths.is_notice_key, chain(*garbage.files.values(), part_notices)):
            catalog.root.notices.is_void(key)  # So that the grace period counts towards its life.
        time.sleep(grace_s)
        catalog = Catalog.survey(sources)
        before, garbage = garbage, _find(catalog, keep, keep_every)
        for snapshot in list(garbage.unfinished):
            changed = before.files_with_parts(snapshot) != garbage.files_with_parts(snapshot)
            if changed or snapshot not in before.unfinished:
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
        elif group == paths.SHARED and paths.is_part(part := rest.partition("/")[0]):
            garbage.part_files[part].append(key)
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
    garbage.parts = sorted(root.sweeper.unused(garbage.part_files, {*garbage.expired, *garbage.unfinished}))
    in_parts = {key for part in garbage.parts for key in garbage.part_files[part]}
    loose = (key for snapshot, key in temporary if snapshot is None or snapshot in lasting)
    garbage.temporary = [key for key in loose if key not in in_parts] + serving.outdated(root)
    return garbage


def _is_ours(key: str) -> bool:
    """Whether the engine wrote the key, or was writing it. Anything else in a root is somebody's own."""
    match final_name(key).split("/"):
        case [paths.NODE]:
            return True
        case [group, paths.NODE]:
            return group in (*paths.GROUPS, paths.SHARED, paths.TOKENIZERS)
        case [paths.TOKENIZERS, name, paths.NODE] | [paths.TOKENIZERS, name, "c", "0"]:
            return paths.is_tokenizer(name)
        case [paths.SHARED, name, *rest]:
            return paths.is_part(name) and paths.written_in_part("/".join(rest))
        case [paths.EPOCHS, name, paths.NODE]:
            return paths.parse_epoch(name) is not None
        case [paths.EPOCHS, name, _, paths.NODE]:
            epoch, record = paths.parse_epoch(name), final_name(key)
            return bool(epoch and (record == paths.closing(epoch) or paths.parse_serving(record)))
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
            garbage.spare(snapshot, f"its pieces are gone, and {_notice_stays()}")
    _delete_parts(catalog, garbage)


def _delete_parts(catalog: Catalog, garbage: Garbage) -> None:
    root = catalog.root
    root.sweeper.sweep(only=garbage.parts)
    left = [part for part in garbage.parts if files_of(root.store, part)]
    unused = root.sweeper.unused(left)
    for part in left:
        garbage.parts.remove(part)
        why = f"its bytes are gone, and {_notice_stays()}" if part in unused else "a step needs it after all"
        garbage.spared_parts[part] = why


def _notice_stays() -> str:
    return f"the notice of another process's delete needs --grace {LIFE_S:g}"
