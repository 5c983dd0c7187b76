"""Sorts the leaves of a Megatron sharded state dict by their global keys, and makes `Shards` of them."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import torch
from megatron.core import fp8_utils
from megatron.core.dist_checkpointing.dict_utils import extract_matching_values, nested_values
from megatron.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedBase,
    ShardedObject,
    ShardedTensor,
    ShardedTensorFactory,
    is_main_replica,
)

from mithril_ckpt.errors import StateMismatch, UnsupportedState, warn
from mithril_ckpt.integrations.megatron_copies import Copies, Form
from mithril_ckpt.state.markers import Merged
from mithril_ckpt.state.shards import Shards
from mithril_ckpt.state.tensors import PLAIN, is_dtensor

_LARGE_COMMON_BYTES = 16 << 20
_Box = tuple[tuple[int, ...], tuple[int, ...]]  # Offset and local shape.


@cache
def _section_of(key: str) -> str:
    """By the key alone, since Megatron lets a load nest its dict in another way than the save did."""
    return "optimizer" if re.search(r"(^|\.)optimizer\.", key) else "model"


def by_section(tensors: Mapping[str, Shards], objects: dict[str, Any]) -> dict[str, Any]:
    """A state for the Checkpointer. A restore fills `objects` itself."""
    sections: dict[str, dict[str, Any]] = {"model": {}, "optimizer": {}, "objects": objects}
    for key, shards in tensors.items():
        sections[_section_of(key)][key] = shards
    return {name: Merged([members]) for name, members in sections.items()}


class SortedState:
    """One rank's sharded state dict at one save. It changes nothing in that dict."""

    def __init__(self, given: Any, content_metadata: Mapping[str, Any] | None, optimizers: list[Any]) -> None:
        kinds = ShardedBase, LocalNonpersistentObject
        sharded, self.common = extract_matching_values(given, lambda leaf: isinstance(leaf, kinds))
        if content_metadata is not None:
            self.common["content_metadata"] = dict(content_metadata)
        if isinstance(metadata := self.common.get("content_metadata"), dict):
            metadata.pop("dp_cp_group", None)  # A process group, which Megatron's own save drops too.
        _check_common(self.common)
        self.objects: dict[str, Any] = {}
        self._optimizers = optimizers
        self._tensors: dict[str, dict[_Box, ShardedTensor]] = defaultdict(dict)
        self.not_trained: set[str] = set()
        self._visit(sharded, learns=False)
        self.forms = {key: _form_of(boxes) for key, boxes in self._tensors.items()}

    def shards(self, copies: Copies) -> dict[str, Shards]:
        made = {}
        for key, boxes in self._tensors.items():
            first, (holders, gives_copies) = next(iter(boxes.values())), copies.share(key, self.forms[key])
            stepped_by = None if key in self.not_trained else self._optimizers or None
            made[key] = shards = Shards(first.global_shape, first.dtype, stepped_by=stepped_by)
            for leaf in boxes.values():
                if gives_copies or is_main_replica(leaf.replica_id):
                    shards.add(leaf.data, leaf.global_offset, holders=holders)
        return made

    def _visit(self, value: Any, *, learns: bool) -> None:
        if isinstance(value, ShardedTensor):
            self._add(_dequantized(value), learns=learns)
        elif isinstance(value, dict | list):
            if isinstance(value, dict) and _is_gap(value):
                value = {name: _zeroed(leaf) for name, leaf in value.items()}
            for member in value.values() if isinstance(value, dict) else value:
                self._visit(member, learns=learns)
        elif isinstance(value, ShardedObject):
            if value.unique_key not in self.objects or is_main_replica(value.replica_id):
                self.objects[value.unique_key] = value.data
        elif isinstance(value, ShardedTensorFactory):
            self._visit(_dequantized(value).build(), learns=getattr(value.data, "requires_grad", False))
        elif not isinstance(value, LocalNonpersistentObject):
            raise UnsupportedState(f"a {type(value).__name__} is no ShardedTensor or ShardedObject")

    def _add(self, leaf: ShardedTensor, *, learns: bool) -> None:
        if leaf.data is None:
            raise UnsupportedState(f"the ShardedTensor {leaf.key!r} has no data to save")
        boxes, box = self._tensors[leaf.key], (tuple(leaf.global_offset), tuple(leaf.data.shape))
        _check_part(leaf, next(iter(boxes.values()), leaf))
        if not (learns or leaf.data.requires_grad or _section_of(leaf.key) == "optimizer"):
            self.not_trained.add(leaf.key)  # A buffer, such as a router's bias, changes before the step.
        if (known := boxes.setdefault(box, leaf)) is not leaf and is_main_replica(leaf.replica_id):
            if is_main_replica(known.replica_id) and not known.data.is_set_to(leaf.data):
                raise UnsupportedState(
                    f"two tensors are the main replica of {leaf.key!r} at {box[0]}; give each its own key"
                )
            boxes[box] = leaf


def for_loading(leaf: Any) -> Any:
    """The leaf, or a copy of it that has a plain tensor to fill."""
    if isinstance(leaf, ShardedTensor) and leaf.data is None:
        leaf = copy.copy(leaf)
        leaf.init_data("cpu")
    return _dequantized(leaf) if isinstance(leaf, ShardedTensor | ShardedTensorFactory) else leaf


def shards_for(leaves: Iterable[Any]) -> dict[str, Shards]:
    """What a restore fills: every tensor among `leaves`, main replica or not."""
    made: dict[str, tuple[ShardedTensor, Shards]] = {}
    for leaf in leaves:
        if isinstance(leaf, ShardedTensor):
            if leaf.key not in made:
                is_padded = bool(leaf.allow_shape_mismatch)
                made[leaf.key] = leaf, Shards(leaf.global_shape, leaf.dtype, padded=is_padded)
            first, shards = made[leaf.key]
            _check_part(leaf, first)
            shards.add(leaf.data, leaf.global_offset)
    return {key: shards for key, (_, shards) in made.items()}


def has_distributed_optimizer(value: Any) -> bool:
    if isinstance(value, dict):
        return "param_state_sharding_type" in value or any(map(has_distributed_optimizer, value.values()))
    return isinstance(value, list) and any(map(has_distributed_optimizer, value))


def check_skipped(sharded_state_dict: Any, skipped: list[str]) -> None:
    """A distributed optimizer's dict has blanks to fill, and not its live values."""
    needed = [one for one in skipped if not one.startswith(("objects", "common")) or "optimizer." in one]
    if needed and has_distributed_optimizer(sharded_state_dict):
        raise StateMismatch(
            f"strict=False cannot leave out {needed[0]} beside a distributed optimizer, which would then "
            "train from blank or misplaced values. Start again with a dict that has no optimizer, and call "
            "optimizer.reload_model_params() after the load."
        )


def check_leaf(leaf: Any) -> None:
    """Of the common state."""
    if is_dtensor(leaf):
        raise UnsupportedState(
            "the dict has a DTensor outside any ShardedTensor, as Megatron-FSDP's 'fsdp_dtensor' format has. "
            "That format is not supported; use 'torch_dist'."
        )


def _check_common(common: dict[Any, Any]) -> None:
    tensors = [leaf for leaf in nested_values(common) if isinstance(leaf, torch.Tensor)]
    for tensor in tensors:
        check_leaf(tensor)
    if (nbytes := sum(tensor.nbytes for tensor in tensors)) >= _LARGE_COMMON_BYTES:
        warn(
            f"{nbytes >> 20} MiB of tensors are in no ShardedTensor. As in Megatron's own save, only rank "
            "0's are stored, and all ranks load those. Is a state_dict() there for a sharded_state_dict()?"
        )


def _check_part(leaf: ShardedTensor, first: ShardedTensor) -> None:
    if leaf.flattened_range is not None:
        raise UnsupportedState(
            f"{leaf.key!r} has a flattened_range, as in the sharding type 'fully_sharded_model_space'. Use "
            "'dp_reshardable' or 'fully_reshardable'."
        )
    if (tuple(leaf.global_shape), leaf.data.dtype) != (tuple(first.global_shape), first.dtype):
        raise UnsupportedState(
            f"the parts of {leaf.key!r} disagree about the whole: it is {first.dtype} of "
            f"{first.global_shape}, and {leaf.data.dtype} of {leaf.global_shape}"
        )


def _form_of(boxes: dict[_Box, ShardedTensor]) -> Form:
    first = next(iter(boxes.values()))
    mains = sum(is_main_replica(leaf.replica_id) for leaf in boxes.values())
    return Form(str(first.dtype), tuple(first.global_shape), sorted(boxes), mains)


def _dequantized(leaf: Any) -> Any:
    """Transformer Engine's quantized weights are stored in their nominal dtype, as Megatron stores them."""
    if type(leaf.data) in PLAIN or not fp8_utils.is_float8tensor(leaf.data):
        return leaf
    return _with_data(leaf, fp8_utils.dequantize_fp8_tensor(leaf.data))


def _is_gap(members: dict[Any, Any]) -> bool:
    """'dp_reshardable' fills the gaps between parameters with `torch.empty`, which may well hold a NaN."""
    return isinstance(mark := members.get("padding"), LocalNonpersistentObject) and mark.unwrap() is True


def _zeroed(leaf: Any) -> Any:
    return _with_data(leaf, torch.zeros_like(leaf.data)) if isinstance(leaf, ShardedTensor) else leaf


def _with_data(leaf: Any, data: torch.Tensor) -> Any:
    changed = copy.copy(leaf)
    changed.data = data
    return changed
