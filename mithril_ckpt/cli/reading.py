"""`mithril ls`, `inspect` and `verify`: they read a run's steps, and change none."""

import json
from typing import Annotated, Any

import typer

from mithril_ckpt.admin.listing import describe_step, list_steps
from mithril_ckpt.admin.verify import Findings, verify_run
from mithril_ckpt.admin.wording import counted, size
from mithril_ckpt.cli import arguments
from mithril_ckpt.cli.output import print_json, print_table, progress_bar, say
from mithril_ckpt.convert.open_step import open_step
from mithril_ckpt.restore.catalog import Catalog

_VALUE_WIDTH = 60
_FAULTS_SHOWN = 5


def ls(
    root: arguments.RootArgument,
    show_all: Annotated[bool, typer.Option("--all", help="Also list steps that are not whole.")] = False,
    local_dir: arguments.LocalDirs = None,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.JsonOption = False,
) -> None:
    """List a run's steps, oldest first, with their tiers, pins and metrics."""
    catalog = Catalog.survey(arguments.open_sources(root, storage_option, local_dir))
    steps = list_steps(catalog, show_all=show_all)
    if as_json:
        print_json(steps)
    elif not steps:
        say(f"{catalog.root.where} is a run with no whole step within reach; try --local-dir or --all.")
    else:
        shares = any(step["shared_bytes"] for step in steps)
        headings = "step", "epoch", "status", "tiers", "ranks", "size", *["shared"] * shares, "pins"
        names = list(dict.fromkeys(name for step in steps for name in step["metrics"]))
        rows = ([*_step_row(step, shares), *(_metric(step, name) for name in names)] for step in steps)
        print_table([*headings, *names], rows)


def _step_row(step: dict[str, Any], shares: bool) -> list[object]:
    epoch = f"{step['epoch']} (generation {step['generation']})" if step["generation"] else step["epoch"]
    sizes = [size(step[key]) if step[key] else "" for key in ("bytes", *["shared_bytes"] * shares)]
    tiers, pins = ", ".join(step["tiers"]), ", ".join(step["pins"])
    words = [step["status"], *["not finite"] * (step["healthy"] is False), *["best"] * step["best"]]
    status = ", ".join(words[1:] if words[:2] == ["ok", "not finite"] else words)
    return [step["step"], epoch, status, tiers, step["ranks"] or "", *sizes, pins]


def _metric(step: dict[str, Any], name: str) -> str:
    value = step["metrics"].get(name, "")
    return _cut(f"{value:.6g}" if isinstance(value, float) else str(value))


def inspect(
    root: arguments.RootArgument,
    step: arguments.StepOption = None,
    epoch: arguments.EpochOption = None,
    key: Annotated[str | None, typer.Option(help="Only what is under this key, such as model.")] = None,
    local_dir: arguments.LocalDirs = None,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.JsonOption = False,
) -> None:
    """Show a step's tensors and plain values, without reading any tensor."""
    sources = arguments.open_sources(root, storage_option, local_dir)
    with open_step(sources, arguments.parse_step(step), epoch) as opened:
        found = describe_step(opened, key)
    if as_json:
        return print_json(found)
    tensors, ranks, tiers = found["tensors"], counted(opened.saved.world, "rank"), ", ".join(opened.tiers)
    amounts = counted(len(tensors), "tensor"), counted(found["elements"], "element"), size(found["bytes"])
    shared = f", of which {size(found['shared_bytes'])} in shared parts" if found["shared_bytes"] else ""
    say(f"{opened.snapshot}, saved by {ranks}, in {tiers}: {', '.join(amounts)}{shared}")
    for headings, rows in (
        (("tensor", "dtype", "shape", "size", "stored"), list(map(_tensor_row, tensors))),
        (("value", ""), [[value["name"], _brief(value)] for value in found["values"]]),
        (("object", "class"), [[one["name"], one["class"]] for one in found["objects"]]),
    ):
        if rows:
            print()
            print_table(headings, rows)


def _tensor_row(tensor: dict[str, Any]) -> list[object]:
    stored = f"tied to {tensor['tied_to']}" if tensor["tied_to"] else tensor["stored"]
    stored += ", in a shared part" if tensor["shared"] and not tensor["tied_to"] else ""
    return [tensor["name"], tensor["dtype"], tensor["shape"], size(tensor["bytes"]), stored]


def _brief(value: dict[str, Any]) -> str:
    if "value" in value:
        text = json.dumps(value["value"], ensure_ascii=False)
    else:
        text = value.get("text", f"<{value['kind']}>")
    return _cut(text)


def _cut(text: str) -> str:
    return text if len(text) <= _VALUE_WIDTH else text[: _VALUE_WIDTH - 3] + "..."


def verify(
    root: arguments.RootArgument,
    step: Annotated[
        str | None, typer.Option(metavar="N|PIN", help="A step's number or a pin's name; by default all.")
    ] = None,
    epoch: arguments.EpochOption = None,
    local_dir: arguments.LocalDirs = None,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.JsonOption = False,
) -> None:
    """Check every checksum of every copy within reach. Exits with 1 if anything is damaged."""
    catalog = Catalog.survey(arguments.open_sources(root, storage_option, local_dir))
    with progress_bar("verifying") as advance:
        findings = verify_run(catalog, arguments.parse_step(step), epoch, advance)
    intact = not findings.record_faults and all(copy["status"] != "damaged" for copy in findings.copies)
    if as_json:
        print_json({"ok": intact, **findings._asdict()})
    else:
        _show_findings(findings)
    raise typer.Exit(0 if intact else 1)


def _show_findings(findings: Findings) -> None:
    results, record_faults, damaged_parts = findings
    if results:
        print_table(("step", "epoch", "tier", "pieces", "size", "status", "where"), map(_copy_row, results))
    for faults in (record_faults, *(result["faults"] for result in results)):
        for fault in faults[:_FAULTS_SHOWN]:
            say(fault)
        if len(faults) > _FAULTS_SHOWN:
            say(f"and {len(faults) - _FAULTS_SHOWN} more, which --json lists")
    for part in damaged_parts:
        say(_damaged_part(part))
    statuses = [result["status"] for result in results]
    intact = counted(statuses.count("ok"), "copy", "copies")
    others = f"; {counted(len(record_faults), 'other fault')}" if record_faults else ""
    say(f"{intact} intact, {statuses.count('damaged')} damaged{others}.")


def _damaged_part(part: dict[str, Any]) -> str:
    steps = ", ".join(f"{step['step']} (epoch {step['epoch']})" for step in part["steps"])
    what = f"The shared part {part['part']}" if part["part"] else "A shared part"
    told = f"{what} in {part['where']} is damaged. The steps that need it: {steps}."
    if not part["part"]:
        return f"{told} A restore takes it from another tier, if one has it."
    if not part["marked"]:
        return f"{told} It could not be marked, so it stays damaged until a save of the next job needs it."
    flush = ", and so does `mithril flush` from a copy on this machine" if part["tier"] == "remote" else ""
    return f"{told} The next save that needs it writes it again{flush}."


def _copy_row(copy: dict[str, Any]) -> list[object]:
    pieces, nbytes = f"{copy['pieces']} of {copy['ranks'] or '?'}", size(copy["bytes"])
    return [copy["step"], copy["epoch"], copy["tier"], pieces, nbytes, copy["status"], copy["where"]]
