"""`mithril ls`."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import typer

from mithril_ckpt.cli import output
from mithril_ckpt.cli.arguments import JsonOption, LocalDirs, RootArgument, StorageOptions, open_sources
from mithril_ckpt.cli.steps import identity, node_tiers
from mithril_ckpt.errors import Damaged, warn
from mithril_ckpt.format import paths
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.restore.catalog import Catalog
from mithril_ckpt.tiers.root import Root


def ls(
    root: RootArgument,
    show_all: Annotated[bool, typer.Option("--all", help="Also list steps that are not whole.")] = False,
    local_dir: LocalDirs = None,
    storage_option: StorageOptions = None,
    as_json: JsonOption = False,
) -> None:
    """List a run's steps, oldest first, with their tiers and pins."""
    catalog = Catalog.survey(open_sources(root, storage_option, local_dir))
    pins, line = _pins(catalog.root), set(catalog.restorable())
    snapshots = {*catalog.snapshots(), *pins}
    if show_all and catalog.run:
        snapshots.update(catalog.root.started())
        for _, tier in node_tiers(catalog.sources, catalog.run):
            snapshots.update(receipt.snapshot for receipt in tier.holdings(catalog.run).receipts)

    def describe(snapshot: SnapshotId) -> dict[str, Any]:
        try:
            receipts = catalog.choose(snapshot).receipts
            status = "ok" if snapshot in line else "superseded"
        except Damaged:
            # Retention may have deleted it since the survey.
            lost = snapshot in catalog.committed and snapshot in catalog.root.committed()
            receipts, status = [], "damaged" if lost else "partial"
        return {
            **identity(snapshot),
            "status": status,
            "tiers": list(catalog.tiers(snapshot)),
            "ranks": len(receipts) or None,
            "bytes": sum(r.geometry.image_bytes + r.manifest_bytes for r in receipts) or None,
            "pins": pins.get(snapshot, []),
        }

    with ThreadPoolExecutor(catalog.root.lanes) as pool:
        described = list(pool.map(describe, sorted(snapshots)))
    steps = [step for step in described if show_all or step["status"] != "partial" or step["pins"]]
    if as_json:
        output.print_json(steps)
    elif not steps:
        output.say(
            f"{catalog.root.where} is a run with no whole step within reach; try --local-dir or --all."
        )
    else:
        output.print_table(("step", "epoch", "status", "tiers", "ranks", "size", "pins"), map(_row, steps))


def _row(step: dict[str, Any]) -> list[object]:
    epoch = f"{step['epoch']} (generation {step['generation']})" if step["generation"] else step["epoch"]
    size = output.size(step["bytes"]) if step["bytes"] else ""
    tiers, pins = ", ".join(step["tiers"]), ", ".join(step["pins"])
    return [step["step"], epoch, step["status"], tiers, step["ranks"] or "", size, pins]


def _pins(root: Root) -> dict[SnapshotId, list[str]]:
    """A damaged pin must not hide the steps."""
    pins = defaultdict(list)
    for name in sorted(root.names(paths.PINS, paths.parse_pin)):
        try:
            if snapshot := root.pinned(name):
                pins[snapshot].append(name)
        except Damaged as error:
            warn(str(error))
    return pins
