"""Writes a step as safetensors, Zarr, DCP or a `torch.save` file."""

import json
import re
from collections import OrderedDict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import torch

from mithril_ckpt.convert.atomic_output import publishing
from mithril_ckpt.convert.contents import is_under_any, overlaps
from mithril_ckpt.convert.extras import require
from mithril_ckpt.convert.importing import HARMLESS
from mithril_ckpt.convert.open_step import Advance, OpenStep, nbytes_of, path_name
from mithril_ckpt.convert.per_rank import NOTE, note_of
from mithril_ckpt.convert.selection import ExportSelection
from mithril_ckpt.convert.zarr_layout import ZarrLayout
from mithril_ckpt.errors import InvalidArgument, StorageError, UnsupportedState, warn
from mithril_ckpt.format.tree import show
from mithril_ckpt.restore.saved_state import SavedTensor

_PEFT_NAME = re.compile(
    r"base_model\.model\..+\.base_layer\.|\.lora_A\.[^.]+\.weight|prompt_encoder\.default\."
)


def export(
    step: OpenStep,
    out: Path,
    kind: str,
    key: str | None,
    dtype: str | None,
    max_shard_bytes: int,
    advance: Advance,
) -> tuple[str | None, int, int]:
    """Returns the key that it took, and the counts of tensors and of bytes."""
    if kind == "safetensors":
        require("safetensors", "an export to safetensors")
        if key is None and "model" in step.top_keys():
            key = "model"
    selection = ExportSelection(step, () if key is None else step.resolve(key), dtype)
    if not selection.tensors and kind in ("safetensors", "zarr"):
        what = step.snapshot if key is None else f"the key {key!r}"
        raise InvalidArgument(f"{what} has no tensors, and {kind} holds nothing else. Use --format torch.")
    written = selection.distinct() if kind in ("safetensors", "torch") else selection.tensors
    total_bytes = sum(map(nbytes_of, written))
    selection.progress = lambda nbytes: advance(nbytes, total_bytes)
    one_file = kind == "torch" or (kind == "safetensors" and out.suffix == ".safetensors")
    with publishing(out, folder=not one_file) as draft:
        if kind == "safetensors":
            _write_safetensors(selection, draft, None if one_file else max_shard_bytes)
        elif kind == "zarr":
            _write_zarr(selection, draft)
        elif kind == "torch":
            _write_torch(selection, draft)
        else:
            from mithril_ckpt.convert.dcp_files import write_dcp

            write_dcp(selection, draft)
    selection.warn(kind)
    _warn_if_not_published(selection)
    if caution := step.caution():
        warn(caution)
    return key, len(written), total_bytes


def is_peft(names: Iterable[str]) -> bool:
    """By the names of a module's weights, for a step that does not describe its model."""
    return any(map(_PEFT_NAME.search, names))


def _warn_if_not_published(selection: ExportSelection) -> None:
    """`from_pretrained` takes such weights without an error, and may give a wrong model."""
    models = [model for model in selection.step.models if overlaps(model.path, selection.prefix)]
    if any(model.adapters for model in models) or is_peft(str(t.path[-1]) for t in selection.tensors):
        warn(
            "this is a PEFT run, and its weights have their live names, so from_pretrained would load a "
            "wrong model from them. --format hf gives the adapter, and with --merge a whole model."
        )
    elif any(model.renamed for model in models):
        warn(
            "the model's weights have their live names, and Transformers publishes some under others, which "
            "other programs expect. --format hf gives those."
        )


def _write_safetensors(selection: ExportSelection, draft: Path, max_shard_bytes: int | None) -> None:
    """The library writes a file from whole tensors, so one shard is in memory at a time."""
    names = {tensor.path: path_name(selection.relative(tensor), ".") for tensor in selection.tensors}
    _check_safetensors(selection.tensors, list(names.values()))
    # As the library's `save_model` does: a tied tensor is stored once, and the metadata names its twins.
    owners = selection.owners()
    twins = [(names[path], owner) for path, owner in owners.items() if owner != path]
    per_rank = [path for path in names if is_under_any(path, selection.private)]
    shards = _shards(selection.distinct(), max_shard_bytes)
    for number, shard in enumerate(shards):
        file = draft if max_shard_bytes is None else draft / shard_name(number, len(shards))
        here = {tensor.path for tensor in shard}
        metadata = {name: names[owner] for name, owner in twins if owner in here} | {"format": "pt"}
        if private := [[names[path]] for path in per_rank if owners[path] in here]:
            metadata[NOTE] = note_of(private)
        save_safetensors({names[tensor.path]: selection.whole(tensor) for tensor in shard}, file, metadata)
    total_bytes = sum(nbytes_of(tensor) for shard in shards for tensor in shard)
    write_index(draft, [[names[tensor.path] for tensor in shard] for shard in shards], total_bytes)


def save_safetensors(tensors: dict[str, torch.Tensor], file: Path, metadata: dict[str, str]) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    try:
        save_file(tensors, file, metadata)
    except SafetensorError as error:
        raise StorageError(f"Cannot write {file.name}: {error}. Check the free space.") from None


def shard_name(number: int, count: int) -> str:
    return f"model-{number + 1:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"


def write_index(folder: Path, shards: list[list[str]], total_bytes: int) -> None:
    """If there are several shards. Each is given as its tensors' names."""
    if len(shards) > 1:
        files = {name: shard_name(at, len(shards)) for at, names in enumerate(shards) for name in names}
        index = {"metadata": {"total_size": total_bytes}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _check_safetensors(tensors: list[SavedTensor], names: list[str]) -> None:
    """Before any bytes move, so that a long export cannot fail for this at its end."""
    from safetensors import SafetensorError
    from safetensors.torch import save

    cure = "Pick a part of the state with --key, or use --format torch."
    taken: dict[str, SavedTensor] = {}
    for tensor, name in zip(tensors, names, strict=True):
        if (other := taken.setdefault(name, tensor)) is not tensor:
            raise UnsupportedState(f"{show(other.path)} and {show(tensor.path)} both become {name!r}. {cure}")
        reserved = name == "__metadata__" or (name in ("format", NOTE) and tensor.alias_of)
        if reserved or name.encode(errors="replace").decode() != name:
            raise UnsupportedState(f"safetensors cannot give {show(tensor.path)} the name {name!r}. {cure}")
    for dtype, tensor in {tensor.dtype: tensor for tensor in tensors}.items():
        try:
            save({"probe": torch.empty(2, dtype=getattr(torch, dtype))})
        except (SafetensorError, AttributeError, KeyError, TypeError, ValueError, RuntimeError):
            fault = f"{show(tensor.path)} is {dtype}, which safetensors lacks"
            raise UnsupportedState(f"{fault}. {cure}") from None


def _shards(tensors: list[SavedTensor], max_bytes: int | None) -> list[list[SavedTensor]]:
    shards: list[list[SavedTensor]] = [[]]
    used_bytes = 0
    for tensor in tensors:
        if max_bytes is not None and shards[-1] and used_bytes + nbytes_of(tensor) > max_bytes:
            shards.append([])
            used_bytes = 0
        shards[-1].append(tensor)
        used_bytes += nbytes_of(tensor)
    return shards


def _write_zarr(selection: ExportSelection, draft: Path) -> None:
    members = [(selection.relative(tensor), tensor) for tensor in selection.tensors]
    layout = ZarrLayout(selection.step.snapshot, members, selection.box)
    for key in layout.walk():
        data = layout.get(key)
        assert data is not None
        (draft / key).parent.mkdir(parents=True, exist_ok=True)
        with open(draft / key, "xb") as file:  # Exclusive: a file system may not tell "W" from "w".
            file.write(data)


def _write_torch(selection: ExportSelection, draft: Path) -> None:
    owners, by_path = selection.owners(), {tensor.path: tensor for tensor in selection.tensors}
    read_once = cache(selection.strided)
    state = selection.tree(lambda tensor: read_once(by_path[owners[tensor.path]]), keep_torchao=True)
    if type(state) in (dict, OrderedDict) and (private := selection.private_keys()):
        state = state if type(state) is OrderedDict else OrderedDict(state)  # A dict takes no attribute.
        setattr(state, NOTE, note_of(private))
    with open(draft, "xb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:
            # The zip writer's own complaint hides the failed write that it follows.
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
    if needed := sorted(torch.serialization.get_unsafe_globals_in_checkpoint(draft)):
        harmless = {f"{kind.__module__}.{kind.__qualname__}" for kind in HARMLESS}
        cure = "" if harmless.issuperset(needed) else " `mithril import` refuses it, but takes --format dcp."
        warn(f"the file holds {', '.join(needed)}, so torch.load needs weights_only=False.{cure}")
