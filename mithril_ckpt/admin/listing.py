"""What `mithril ls` and `mithril inspect` show, as plain data. No torch."""

from collections import defaultdict
from collections.abc import Iterable
from math import isfinite, prod
from typing import Any

from mithril_ckpt.admin.sources import node_tiers
from mithril_ckpt.convert.contents import Contents, is_under, is_under_any
from mithril_ckpt.convert.open_step import OpenStep, nbytes_of, path_name
from mithril_ckpt.errors import Damaged, warn
from mithril_ckpt.format import history, paths
from mithril_ckpt.format.boxes import Patch
from mithril_ckpt.format.marks import Marks
from mithril_ckpt.format.metrics import metrics_in
from mithril_ckpt.format.pieces import Receipt, SnapshotId, whole
from mithril_ckpt.format.tree import SEQUENCES, Node, tag_of
from mithril_ckpt.restore.catalog import Catalog
from mithril_ckpt.restore.saved_state import SavedState, SavedTensor
from mithril_ckpt.storage.parallel import in_parallel
from mithril_ckpt.tiers.root import Root

_READS_AT_ONCE = 32  # Of records, which are mostly small.


def identity(snapshot: SnapshotId) -> dict[str, int]:
    return {"step": snapshot.step, "epoch": snapshot.epoch, "generation": snapshot.generation}


def shared_bytes(receipts: Iterable[Receipt]) -> int:
    """What a tier stores once for all the steps in which it is the same."""
    return sum(part.nbytes for receipt in receipts for part in receipt.parts)


def list_steps(catalog: Catalog, *, show_all: bool) -> list[dict[str, Any]]:
    root = catalog.root
    started = set(root.started() if catalog.run else ())
    # The catalog remembers these, and would otherwise read them one by one.
    first = min((snapshot.epoch for snapshot in started | catalog.committed), default=catalog.highest_epoch)
    in_parallel(catalog.claim_of, [epoch for epoch in catalog.epochs if epoch > first], _READS_AT_ONCE)
    root.at_once(catalog.tiers, sorted(started - catalog.committed))
    pins, restorable = _pins(root), set(catalog.restorable())
    snapshots = {*catalog.snapshots(), *pins}
    if show_all and catalog.run:
        snapshots.update(started)
        for _, tier in node_tiers(catalog.sources, catalog.run):
            snapshots.update(receipt.snapshot for receipt in tier.holdings(catalog.run).receipts)

    def receipts_of(snapshot: SnapshotId) -> list[Receipt]:
        """Past the catalog where that will do, or it would hold every receipt of every step."""
        stored = root.receipts(catalog.run or "", snapshot) if snapshot in catalog.committed else []
        return stored if whole(stored) else list(catalog.choose(snapshot).receipts)

    def describe(snapshot: SnapshotId) -> dict[str, Any]:
        try:
            receipts = receipts_of(snapshot)
            status = "ok" if snapshot in restorable else "superseded"
        except Damaged:
            # Retention may have deleted it since the survey.
            lost = snapshot in catalog.committed and root.is_committed(snapshot)
            receipts, status = [], "damaged" if lost else "partial"
        found = Marks.of(receipts)
        if receipts:
            marks[snapshot] = found
        metrics = metrics_in(found.metrics)
        return {
            **identity(snapshot),
            "status": status,
            "tiers": list(catalog.tiers(snapshot)),
            "ranks": len(receipts) or None,
            "bytes": sum(r.nbytes + r.manifest_bytes for r in receipts) or None,
            "shared_bytes": shared_bytes(receipts) if receipts else None,
            "pins": pins.get(snapshot, []),
            "healthy": not found.not_finite if receipts else None,
            "not_finite": found.not_finite or None,
            "metrics": {name: value if _is_json(value) else str(value) for name, value in metrics.items()},
        }

    marks: dict[SnapshotId, Marks] = {}
    described = in_parallel(describe, ordered := sorted(snapshots), _READS_AT_ONCE)
    best = history.best_steps(marks, restorable, marks.get)
    described = [step | {"best": snapshot in best} for snapshot, step in zip(ordered, described, strict=True)]
    return [step for step in described if show_all or step["status"] != "partial" or step["pins"]]


def _is_json(value: object) -> bool:
    return not isinstance(value, float) or isfinite(value)


def _pins(root: Root) -> dict[SnapshotId, list[str]]:
    """A damaged pin must not hide the steps."""

    def read(name: str) -> SnapshotId | Damaged | None:
        try:
            return root.pinned(name)
        except Damaged as error:
            return error

    pins, names = defaultdict(list), sorted(root.names(paths.PINS, paths.parse_pin))
    for name, found in zip(names, in_parallel(read, names, _READS_AT_ONCE), strict=True):
        if isinstance(found, Damaged):
            warn(str(found))
        elif found:
            pins[found].append(name)
    return pins


def describe_step(opened: OpenStep, key: str | None) -> dict[str, Any]:
    prefix = () if key is None else opened.resolve(key)
    contents = Contents(opened.saved, prefix)
    chosen = [tensor for tensor in opened.tensors if is_under(tensor.path, prefix)]
    classes = contents.classes()
    tensors = [
        _describe_tensor(opened, tensor, is_under_any(tensor.path, contents.split)) for tensor in chosen
    ]
    values = [{"name": path_name(leaf.path), **_describe_value(leaf.node)} for leaf in contents.leaves()]
    objects = [{"name": path_name(path), "kind": tag, "class": name} for path, (tag, name) in classes.items()]
    distinct = {tensor.alias_of or tensor.path: tensor for tensor in chosen}.values()
    elements, nbytes = sum(prod(t.shape) for t in distinct), sum(map(nbytes_of, distinct))
    shared = {
        t.alias_of or t.path: one["bytes"] for t, one in zip(chosen, tensors, strict=True) if one["shared"]
    }
    totals = {"tiers": opened.tiers, "ranks": opened.saved.world, "elements": elements, "bytes": nbytes}
    totals["shared_bytes"] = sum(shared.values())
    return {**identity(opened.snapshot), **totals, "tensors": tensors, "values": values, "objects": objects}


def _describe_tensor(opened: OpenStep, tensor: SavedTensor, is_split: bool) -> dict[str, Any]:
    saved = opened.saved
    rank = next(rank for rank in saved.representatives if tensor.path in saved.manifest(rank).index)
    spread = saved.spread(rank, entry := saved.stored(rank, saved.entry(rank, tensor.path)))
    if is_split:
        stored = "one shard"
    elif entry.shards and saved.world > 1:
        stored = "sharded"
    elif spread and spread.size > 1:
        stored = "sharded" if spread.holders < spread.size else "replicated"
    else:
        stored = "per rank" if saved.world > 1 else "whole"
    return {
        "name": path_name(tensor.path),
        "dtype": tensor.dtype,
        "shape": list(tensor.shape),
        "bytes": nbytes_of(tensor),
        "stored": stored,
        "tied_to": tensor.alias_of and path_name(tensor.alias_of),
        "shared": _is_in_a_shared_part(saved, rank, tensor),
    }


def _is_in_a_shared_part(saved: SavedState, rank: int, tensor: SavedTensor) -> bool:
    """By its first element, so as not to read every rank's manifest."""
    if not any(receipt.parts for receipt in saved.receipts):
        return False
    entry = saved.stored(rank, saved.entry(rank, tensor.path))
    origin, element = (0,) * len(entry.shape), tuple(min(1, length) for length in entry.shape)
    boxes = saved.boxes(rank, entry, Patch(origin, element, origin))
    return any(box.position >= saved.receipts[holder].geometry.image_bytes for holder, box in boxes)


def _describe_value(node: Node) -> dict[str, Any]:
    """What JSON can hold has a `value`. Anything else has its `kind`, and a `text` if it is stored as one."""
    tag = tag_of(node)
    if not tag or tag in SEQUENCES:
        return {"value": node[1] if tag else node}
    if tag == "enum" and len(node) > 2:
        return {"kind": tag, "text": f"{str(node[1]).rpartition(':')[2]}.{node[2]}"}
    if tag in ("date", "dtype", "path") and len(node) > 1 and type(node[1]) is str:
        return {"kind": tag, "text": node[1]}
    return {"kind": tag}
