"""Questions about the live values that a restore is given."""

import io
import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from mithril_ckpt.errors import UnsupportedState
from mithril_ckpt.format.tree import MAPPINGS, SEQUENCES, Part, Path, malformed, part_of, show
from mithril_ckpt.state import omega_conf
from mithril_ckpt.state.classes import fields_of
from mithril_ckpt.state.markers import Gradients, Merged, PerRank, Replicated
from mithril_ckpt.state.modules import without_wrappers
from mithril_ckpt.state.plain_values import UNSAVED_SEED, EnumFinder, NoEncoding, decode_whole, encode_whole
from mithril_ckpt.state.tensors import PLAIN
from mithril_ckpt.state.walk import is_instance, is_stateful

_SCALARS = frozenset({type(None), bool, int, float, str})
GENERATOR_SETTERS: dict[type, Callable[[Any, Any], object]] = {
    torch.Generator: lambda live, saved: live.set_state(saved.get_state()),
    random.Random: lambda live, saved: live.setstate(saved.getstate()),
    np.random.RandomState: lambda live, saved: live.set_state(saved.get_state(legacy=False)),
    np.random.Generator: lambda live, saved: _set_bits(live.bit_generator, saved.bit_generator),
}


def _set_bits(live: Any, saved: Any) -> None:
    # From NumPy 2 on, this also sets what `spawn` draws from. Without saved seeds the live ones stay.
    seeds = live.seed_seq if np.array_equal(saved.seed_seq.entropy, UNSAVED_SEED) else saved.seed_seq
    live.__setstate__((saved.state, seeds) if isinstance(live.__getstate__(), tuple) else saved.state)


def _fill_buffer(live: io.BytesIO, saved: io.BytesIO) -> None:
    live.seek(0)
    live.truncate(live.write(saved.getvalue()))
    live.seek(saved.tell())


def filler_of(live: Any) -> Callable[[Any, Any], object] | None:
    """What makes a live buffer or config equal to a saved one of its class, in place."""
    if type(live) is io.BytesIO and not live.closed:
        return _fill_buffer
    return omega_conf.fill if omega_conf.is_config(live) and type(live).__name__ != "TupleConfig" else None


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
    return isinstance(value, Gradients | Merged) or is_stateful(value)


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


def as_named_in(live: Mapping[Any, Any], keys: Iterable[Any]) -> list[Any]:
    """Keys of a module's `state_dict`, with the names that the live module's wrappers add, and no others."""
    keys = list(keys)
    if live.keys() >= set(keys):
        return keys
    own = {without_wrappers(key): key for key in live if type(key) is str}
    named = [
        key if key in live or type(key) is not str else own.get(without_wrappers(key), key) for key in keys
    ]
    return named if len(set(named)) == len(keys) else keys


def modules_of(owner: Any) -> list[torch.nn.Module]:
    """Those among its attributes, or in short lists and dicts there. A long one is a data set."""
    found = list(getattr(owner, "__dict__", {}).values())
    for one in found[:]:
        if type(one) in (dict, list, tuple) and len(one) <= 256:
            found += one.values() if type(one) is dict else one
    return [one for one in found if issubclass(type(one), torch.nn.Module)]


def tiled_memory(hint: Any) -> set[int]:
    """The addresses of the buffers, such as a flat one, that the views in a `state_dict` mostly cover."""
    spare: dict[int, int] = {}
    for one in tree_leaves(hint):
        if type(one) is torch.Tensor and one.layout is torch.strided and not one.is_nested:
            storage = one.untyped_storage()
            spare[storage.data_ptr()] = spare.get(storage.data_ptr(), storage.nbytes() // 2) - one.nbytes
    return {address for address, left in spare.items() if left < 0}


def is_in_use(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) or is_owner(value)


def is_data(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or is_owner(value)


def may_become(live: Any, tag: str) -> bool:
    """Whether a saved node may take a live value's place without dropping a tensor or an object."""
    if type(live) is torch.Tensor and not live.ndim and not live.requires_grad and tag == "number":
        return True  # As a best loss that began as `torch.tensor(inf)` does.
    if isinstance(live, dict):
        return tag in MAPPINGS or not holds(live, is_data)
    if isinstance(live, list | tuple) and (tag in SEQUENCES or tag == "packed"):
        return tag in SEQUENCES or not holds(live, is_in_use)
    return not holds(live, is_data)


def algorithm_of(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return generator.device.type
    if isinstance(generator, random.Random):
        return "MT19937"
    return type(getattr(generator, "bit_generator", None) or generator._bit_generator).__name__
