"""`mithril verify`."""

from typing import Annotated, Any

import typer

from mithril_ckpt.admin.verify import verify_run
from mithril_ckpt.cli import output
from mithril_ckpt.cli.arguments import (
    EpochOption,
    JsonOption,
    LocalDirs,
    RootArgument,
    StorageOptions,
    open_sources,
    parse_step,
)
from mithril_ckpt.restore.catalog import Catalog

_FAULTS_SHOWN = 5


def verify(
    root: RootArgument,
    step: Annotated[
        str | None, typer.Option(metavar="N|PIN", help="A step's number or a pin's name; by default all.")
    ] = None,
    epoch: EpochOption = None,
    local_dir: LocalDirs = None,
    storage_option: StorageOptions = None,
    as_json: JsonOption = False,
) -> None:
    """Check every checksum of every copy within reach. Exits with 1 if anything is damaged."""
    catalog = Catalog.survey(open_sources(root, storage_option, local_dir))
    with output.progress_bar("verifying") as advance:
        results, faults = verify_run(catalog, parse_step(step), epoch, advance)
    intact = not faults and all(result["status"] != "damaged" for result in results)
    if as_json:
        output.print_json({"ok": intact, "copies": results, "record_faults": faults})
    else:
        _print(results, faults)
    if not intact:
        raise typer.Exit(1)


def _print(results: list[dict[str, Any]], record_faults: list[str]) -> None:
    if results:
        output.print_table(("step", "epoch", "tier", "pieces", "size", "status", "where"), map(_row, results))
    for faults in (record_faults, *(result["faults"] for result in results)):
        for fault in faults[:_FAULTS_SHOWN]:
            output.say(fault)
        if len(faults) > _FAULTS_SHOWN:
            output.say(f"and {len(faults) - _FAULTS_SHOWN} more, which --json lists")
    statuses = [result["status"] for result in results]
    intact = output.counted(statuses.count("ok"), "copy", "copies")
    others = f"; {output.counted(len(record_faults), 'other fault')}" if record_faults else ""
    output.say(f"{intact} intact, {statuses.count('damaged')} damaged{others}.")


def _row(result: dict[str, Any]) -> list[object]:
    pieces, size = f"{result['pieces']} of {result['ranks'] or '?'}", output.size(result["bytes"])
    return [result["step"], result["epoch"], result["tier"], pieces, size, result["status"], result["where"]]
