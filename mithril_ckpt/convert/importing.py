"""Reads safetensors, `torch.save` and DCP checkpoints into a state, and saves that as a new run."""

import argparse
import datetime
import io
import json
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path, PosixPath, PurePosixPath
from types import SimpleNamespace
from typing import Any

import torch

from mithril_ckpt._native import crc32c
from mithril_ckpt.convert.extras import require
from mithril_ckpt.convert.mapped_files import MappedFiles, has_our_byte_order
from mithril_ckpt.convert.new_run import NewRun
from mithril_ckpt.convert.open_step import Advance
from mithril_ckpt.convert.per_rank import NOTE, marked, paths_in
from mithril_ckpt.convert.streamed_image import StreamedImage
from mithril_ckpt.errors import CheckpointError, Damaged, InvalidArgument, UnsupportedState, warn
from mithril_ckpt.format.models import ModelDescription
from mithril_ckpt.format.pieces import Receipt
from mithril_ckpt.state.classes import import_torchao, is_torchao
from mithril_ckpt.state.markers import PerRank
from mithril_ckpt.state.modules import without_wrappers

# How the path of a folder's main file may end, from the best choice to the last.
_ENTRIES: list[str | tuple[str, ...]] = [
    *(".safetensors.index.json", "/model.safetensors", ".safetensors"),
    *(".bin.index.json", "/pytorch_model.bin", (".bin", ".pt", ".pth", ".ckpt")),
]
# What a weights-only load may build besides its own list. None of these acts on what it is given.
HARMLESS: list[Any] = [
    *(argparse.Namespace, SimpleNamespace, io.BytesIO, PosixPath, PurePosixPath, range, frozenset),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone),
]

_Foreign = tuple[str, Any, list[list[str]]]  # The format's name, the content, and the per-rank paths.


@dataclass
class Source:
    """What an import writes."""

    kind: str  # The format's name.
    states: list[dict[Any, Any]]  # One for each rank.
    step: int
    models: Sequence[ModelDescription] = ()
    tokenizers: Sequence[bytes] = ()


def read_foreign(
    source: Path, *, key: str | None, strip_prefix: str, trust_pickle: bool, files: MappedFiles | None = None
) -> tuple[str, dict[Any, Any]]:
    """The format's name and the state. With `files`, read its tensors only inside `files.reading`."""
    try:
        kind, content, private = _read(source, trust_pickle, files)
    except CheckpointError:
        raise
    except Exception as error:  # Each library has its own ways to refuse a bad file.
        if isinstance(error, OSError) and error.filename:
            raise InvalidArgument(f"cannot read {error.filename}: {error.strerror}") from None
        cause = f"{type(error).__name__}: {error}".partition("\n")[0][:300]
        raise Damaged(f"{source} is damaged, or is not a checkpoint ({cause})") from None
    if isinstance(content, Mapping) and not content:
        raise InvalidArgument(f"{source} is empty, so there is nothing to import")
    if key is None and (_is_weights(content) or not isinstance(content, Mapping)):
        key = "model"
    if key is None and [] in private:
        private = [[str(name)] for name in content]
    for path in private:
        content = marked(content, path)
    return kind, dict(_canonical(content if key is None else {key: content}, strip_prefix))


def save_as_run(source: Source, files: MappedFiles, new: NewRun, advance: Advance) -> int:
    """Returns the bytes saved. It reads the tensors twice, since their checksums go before them."""
    states, step, receipts, manifests = source.states, source.step, list[Receipt](), dict[int, bytes]()

    def open_piece(rank: int) -> closing[StreamedImage]:
        return closing(StreamedImage(states[rank], files, rank, len(states), manifests.get(rank, b"")))

    def half(nbytes: int, total_bytes: int) -> None:
        advance(nbytes // 2, total_bytes)

    with new.explaining_failure():
        for rank in range(len(states)):
            with open_piece(rank) as image:
                models = () if rank else source.models
                receipts.append(image.describe(step, lambda done, own: half(done, own * len(states)), models))
                manifests[rank] = image.manifest()
        if fault := next((receipt.not_finite for receipt in receipts if receipt.not_finite), None):
            warn(f"{fault} has NaN or infinity, so the step is marked as not finite")
        content = f"step {step}, manifest {crc32c(b''.join(manifests.values())):08x}"
        new.write(content, receipts, open_piece, "the source, which has changed,", half, source.tokenizers)
    return sum(receipt.nbytes for receipt in receipts)


def _read(source: Path, trust_pickle: bool, files: MappedFiles | None) -> _Foreign:
    if source.is_dir():
        if (source / ".metadata").is_file():
            if not trust_pickle:
                raise InvalidArgument(
                    f"{source} is a DCP checkpoint, whose metadata is a pickle: reading it runs any code "
                    "that its author put there. If you trust it, pass --trust-pickle."
                )
            from mithril_ckpt.convert.dcp_files import read_dcp

            note = source / NOTE
            return "dcp", read_dcp(source, files), paths_in(note.read_text() if note.exists() else None)
        source = _entry_of(source)
    if source.name.endswith(".index.json"):
        return _read_shards(source, files)
    return _read_file(source, files)


def _entry_of(folder: Path) -> Path:
    """The one file in a folder that stands for its weights."""
    files = sorted(file for file in folder.iterdir() if file.is_file() and not file.name.startswith("."))
    for ending in _ENTRIES:
        found = [file for file in files if f"/{file.name}".endswith(ending)]
        if any(re.search(r"-\d+-of-0*([2-9]|[1-9]\d+)\.\w+$", file.name) for file in found):
            raise InvalidArgument(
                f"{folder} has shards such as {found[0].name}, but no index that lists them"
            )
        if len(found) > 1:
            names = ", ".join(file.name for file in found[:5])
            raise InvalidArgument(f"{folder} holds several checkpoints ({names}). Name one of the files.")
        if found:
            return found[0]
    raise InvalidArgument(f"{folder} holds no safetensors, torch.save or DCP checkpoint")


def _read_shards(index: Path, files: MappedFiles | None) -> _Foreign:
    weight_map: dict[str, str] = json.loads(index.read_bytes())["weight_map"]
    kind, shards, private = "safetensors", {}, []
    for name in dict.fromkeys(weight_map.values()):
        if "/" in name:
            raise Damaged(f"{index} names the shard {name!r}, which is not a file beside it")
        kind, shards[name], own = _read_file(index.parent / name, files)
        private += own
    for key, name in weight_map.items():
        if key not in shards[name]:
            raise Damaged(f"{index} says that {key!r} is in {name}, but it is not")
    unlisted = {key: tensor for shard in shards.values() for key, tensor in shard.items()}
    return kind, unlisted | {key: shards[name][key] for key, name in weight_map.items()}, private


def _read_file(file: Path, files: MappedFiles | None) -> _Foreign:
    """By its content: a suffix such as .bin or .ckpt says nothing."""
    if file.exists() and not file.is_file():
        raise InvalidArgument(f"{file} is not a regular file")
    with open(file, "rb") as stream:
        head = stream.read(9)
    if head[8:] == b"{" and not head.startswith(b"PK\3\4"):
        with files.in_place_of_torchs() if files else nullcontext():
            return _read_safetensors(file)
    if not head.startswith((b"PK\3\4", b"\x80")):
        raise Damaged(f"{file} is neither a safetensors file nor one from torch.save")
    try:
        with torch.serialization.safe_globals(HARMLESS), open(file, "rb") as stream:
            mapped = zipfile.is_zipfile(file)
            if mapped and any(map(is_torchao, torch.serialization.get_unsafe_globals_in_checkpoint(file))):
                import_torchao()
            is_only_read = mapped and has_our_byte_order(stream)
            with files.in_place_of_torchs() if files and is_only_read else nullcontext():
                content = torch.load(
                    str(file) if mapped else stream, map_location="cpu", weights_only=True, mmap=mapped
                )
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise UnsupportedState(
            f"{file} holds {named[1] if named else 'something'} besides tensors and plain data, and loading "
            "that could run code. If you trust the file, load it in your own script and pass the parts that "
            "you need to Checkpointer.save."
        ) from None
    return "torch", content, paths_in(getattr(content, NOTE, None))


def _read_safetensors(file: Path) -> _Foreign:
    require("safetensors", "an import from safetensors")
    from safetensors import safe_open

    with safe_open(file, framework="pt") as stored:
        tensors = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
        metadata = stored.metadata() or {}
    # The library's `save_model` and our export name each dropped twin of a tied tensor here.
    twins = {name: tensors[kept] for name, kept in metadata.items() if kept in tensors and name != "format"}
    tensors |= {name: tensor for name, tensor in twins.items() if name not in tensors}
    return "safetensors", tensors, paths_in(metadata.get(NOTE))


def _is_weights(value: Any) -> bool:
    """Whether it has the form of a module's `state_dict`."""
    if not isinstance(value, Mapping) or not value:
        return False
    members = {name: one.value if isinstance(one, PerRank) else one for name, one in value.items()}
    return all(
        isinstance(name, str) and (torch.is_tensor(member) or name.endswith("_extra_state"))
        for name, member in members.items()
    )


def _canonical(value: Any, prefix: str) -> Any:
    """With weights under the names that the engine gives them, whatever wrapped the model."""

    def rename(name: str) -> str:
        return without_wrappers(name).removeprefix(prefix)

    if isinstance(value, PerRank):
        return PerRank(_canonical(value.value, prefix))
    if not _is_weights(value):
        if type(value) in (dict, OrderedDict):
            value.update({key: _canonical(member, prefix) for key, member in value.items()})
        return value
    renamed: Any = OrderedDict((rename(name), tensor) for name, tensor in value.items())
    if len(renamed) < len(value):
        raise InvalidArgument(
            "two weights would have one name without their prefixes. Load the file in your own script, "
            "rename one, and pass the weights to Checkpointer.save."
        )
    if all(name.startswith("module.") for name in renamed):
        warn(
            'every name starts with "module.", as DistributedDataParallel\'s do. Unless the model itself has '
            "a child of that name, import again with --strip-prefix module."
        )
    if list(renamed) == list(value):
        return value
    if hasattr(value, "_metadata"):
        renamed._metadata = {rename(f"{name}.").removesuffix("."): v for name, v in value._metadata.items()}
    return renamed
