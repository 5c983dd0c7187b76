"""`mithril inspect`."""

import json
from math import prod
from typing import Annotated, Any

import typer

from mithril_ckpt.cli import output
from mithril_ckpt.cli.arguments import JsonOption, LocalDirs, RootArgument, StorageOptions, open_sources
from mithril_ckpt.cli.steps import EpochOption, StepOption, identity, parse_step
from mithril_ckpt.convert.contents import Contents, is_under, is_under_any
from mithril_ckpt.convert.open_step import OpenStep, name_of, nbytes_of, open_step
from mithril_ckpt.format.tree import SEQUENCES, Node, tag_of
from mithril_ckpt.restore.saved_state import SavedTensor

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
        prefix = () if key is None else opened.resolve(key)
        contents = Contents(opened.saved, prefix)
        chosen, split = (
            [tensor for tensor in opened.tensors if is_under(tensor.path, prefix)],
            contents.split(),
        )
        tensors = [_describe(opened, tensor, is_under_any(tensor.path, split)) for tensor in chosen]
        values = [{"name": name_of(leaf.path), **_value(leaf.node)} for leaf in contents.leaves()]
        objects = [
            {"name": name_of(path), "kind": tag, "class": name}
            for path, (tag, name) in contents.classes().items()
        ]
    distinct = {tensor.alias_of or tensor.path: tensor for tensor in chosen}.values()
    elements, nbytes = sum(prod(t.shape) for t in distinct), sum(map(nbytes_of, distinct))
    if as_json:
        whole = {"tiers": opened.tiers, "ranks": opened.saved.world, "elements": elements, "bytes": nbytes}
        parts = {"tensors": tensors, "values": values, "objects": objects}
        return output.print_json({**identity(opened.snapshot), **whole, **parts})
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


def _describe(opened: OpenStep, tensor: SavedTensor, is_split: bool) -> dict[str, Any]:
    saved = opened.saved
    rank = next(rank for rank in saved.representatives if tensor.path in saved.manifest(rank).index)
    spread = saved.spread(rank, saved.stored(rank, saved.entry(rank, tensor.path)))
    if is_split:
        stored = "one shard"
    elif spread and spread.size > 1:
        stored = "sharded" if spread.holders < spread.size else "replicated"
    else:
        stored = "per rank" if saved.world > 1 else "whole"
    return {
        "name": name_of(tensor.path),
        "dtype": tensor.dtype,
        "shape": list(tensor.shape),
        "bytes": nbytes_of(tensor),
        "stored": stored,
        "tied_to": tensor.alias_of and name_of(tensor.alias_of),
    }


def _row(tensor: dict[str, Any]) -> list[object]:
    stored = f"tied to {tensor['tied_to']}" if tensor["tied_to"] else tensor["stored"]
    return [tensor["name"], tensor["dtype"], tensor["shape"], output.size(tensor["bytes"]), stored]


def _value(node: Node) -> dict[str, Any]:
    """What JSON can hold has a `value`. Anything else has its `kind`, and a `text` if it is stored as one."""
    tag = tag_of(node)
    if not tag or tag in SEQUENCES:
        return {"value": node[1] if tag else node}
    if tag == "enum" and len(node) > 2:
        return {"kind": tag, "text": f"{str(node[1]).rpartition(':')[2]}.{node[2]}"}
    if tag in ("date", "dtype", "path") and len(node) > 1 and type(node[1]) is str:
        return {"kind": tag, "text": node[1]}
    return {"kind": tag}


def _brief(value: dict[str, Any]) -> str:
    if "value" in value:
        text = json.dumps(value["value"], ensure_ascii=False)
    else:
        text = value.get("text", f"<{value['kind']}>")
    return text if len(text) <= _VALUE_WIDTH else text[: _VALUE_WIDTH - 3] + "..."
