"""Questions about the live values that a restore is given."""

from collections.abc import Callable
from typing import Any

import msgspec
import torch

from mithril_ckpt.errors import UnsupportedState
from mithril_ckpt.format.tree import Part, Path, malformed, part_of, show
from mithril_ckpt.state.classes import fields_of
from mithril_ckpt.state.deepspeed_engine import WeightsOnly
from mithril_ckpt.state.markers import FrozenBase, Gradients, Merged, PerRank, Replicated
from mithril_ckpt.state.plain_values import EnumFinder, NoEncoding, decode_whole, encode_whole
from mithril_ckpt.state.shards import Shards
from mithril_ckpt.state.tensors import PLAIN
from mithril_ckpt.state.walk import is_instance, is_stateful

_SCALARS = frozenset({type(None), bool, int, float, str})


def part_for(key: Any, path: Path) -> Part:
    try:
        return key if type(key) is str and key.isascii() else part_of(encode_whole(key))
    except NoEncoding:
        raise UnsupportedState(f"{show(path)} has a {type(key).__name__} as a key; use plain data") from None


def key_for(part: Part, path: Path, find_enum: EnumFinder | None = None) -> Any:
    if not isinstance(part, tuple):
        return part
    key = decode_whole(msgspec.json.decode(part[0]), path, find_enum)
    try:
        hash(key)
    except TypeError as error:
        raise malformed(path, error) from None
    return key


def is_owner(value: Any) -> bool:
    """Whether a value is restored through its own methods, and so must never be replaced."""
    if type(value) in _SCALARS:
        return False
    return isinstance(value, FrozenBase | Gradients | Merged | WeightsOnly) or is_stateful(value)


def holds(value: Any, wanted: Callable[[Any], bool], depth: int = 8) -> bool:
    if type(value) in _SCALARS:
        return False
    if type(value) in PLAIN:
        return wanted(value)
    if isinstance(value, PerRank | Replicated):
        return holds(value.value, wanted, depth)
    if is_instance(value):
        value = fields_of(value)
    if isinstance(value, dict | list | tuple) and not is_stateful(value):
        members = value.values() if isinstance(value, dict) else value
        return depth > 0 and any(holds(member, wanted, depth - 1) for member in members)
    return wanted(value)


def module_states(value: Any, depth: int = 4) -> dict[int, Any]:
    """By id, the dicts in `value` that came from a module's `state_dict`."""
    if not isinstance(value, dict):
        return {}
    if hasattr(value, "_metadata"):
        return {id(value): value}
    inside = (module_states(member, depth - 1) for member in value.values()) if depth else ()
    return {key: state for found in inside for key, state in found.items()}


def is_in_use(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter | Shards) or is_owner(value)


def is_data(value: Any) -> bool:
    return isinstance(value, torch.Tensor | Shards) or is_owner(value)
