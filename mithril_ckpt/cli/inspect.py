"""`mithril inspect`."""

import json
from typing import Annotated, Any

import typer

from mithril_ckpt.admin.listing import describe_step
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
from mithril_ckpt.convert.open_step import open_step

_VALUE_WIDTH = 60


def inspect(
    root: RootArgument,
    step: StepOption = None,
    epoch: EpochOption = None,
    key: Annotated[str | None, typer.Option(help="Only what is under this key, such as model.")] = None,
    local_dir: LocalDirs = None,
    storage_option: StorageOptions = None,
    as_json: JsonOption = False,
) -> None:
    """Show a step's tensors and plain values, without reading any tensor."""
    with open_step(open_sources(root, storage_option, local_dir), parse_step(step), epoch) as opened:
        found = describe_step(opened, key)
    if as_json:
        return output.print_json(found)
    tensors, values, objects = found["tensors"], found["values"], found["objects"]
    elements, nbytes = found["elements"], found["bytes"]
    ranks, tiers = output.counted(opened.saved.world, "rank"), ", ".join(opened.tiers)
    amounts = output.counted(len(tensors), "tensor"), output.counted(elements, "element"), output.size(nbytes)
    output.say(f"{opened.snapshot}, saved by {ranks}, in {tiers}: {', '.join(amounts)}")
    if tensors:
        print()
        output.print_table(("tensor", "dtype", "shape", "size", "stored"), map(_row, tensors))
    if values:
        print()
        output.print_table(("value", ""), ((value["name"], _brief(value)) for value in values))
    if objects:
        print()
        output.print_table(("object", "class"), ((one["name"], one["class"]) for one in objects))


def _row(tensor: dict[str, Any]) -> list[object]:
    stored = f"tied to {tensor['tied_to']}" if tensor["tied_to"] else tensor["stored"]
    return [tensor["name"], tensor["dtype"], tensor["shape"], output.size(tensor["bytes"]), stored]


def _brief(value: dict[str, Any]) -> str:
    if "value" in value:
        text = json.dumps(value["value"], ensure_ascii=False)
    else:
        text = value.get("text", f"<{value['kind']}>")
    return text if len(text) <= _VALUE_WIDTH else text[: _VALUE_WIDTH - 3] + "..."
