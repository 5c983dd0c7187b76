"""The private part of a replica's state, as bytes that can be compared, sent with a vote, and put back.

It is cut into units: each buffer of a module, each optimizer's settings, and each other value as a whole.
A unit holds the state layer's own tree and tensors, and goes back through the ordinary restore planner.
"""

import sys
from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from operator import setitem
from typing import Any, NamedTuple

import msgspec
import torch
from msgspec import Raw, Struct, msgpack
from torch.nn import Module, Parameter

from mithril_ckpt.errors import UnsupportedState
from mithril_ckpt.format.manifest import VERSION, Box, Entry, Manifest
from mithril_ckpt.format.pieces import PAGE_BYTES, Receipt, SnapshotId, geometry_for
from mithril_ckpt.format.tree import Path, show
from mithril_ckpt.restore.planning.plan import plan_restore
from mithril_ckpt.restore.saved_state import SavedState
from mithril_ckpt.state import optimizers
from mithril_ckpt.state.classes import fields_of
from mithril_ckpt.state.markers import Gradients, Merged, Replicated, undeclared
from mithril_ckpt.state.modules import named_modules
from mithril_ckpt.state.place import Place
from mithril_ckpt.state.tensors import DTYPE_NAMES, check_storable, is_dtensor, local_tensor, order_of
from mithril_ckpt.state.walk import Hidden, Walk, is_instance

Units = dict[str, bytes]
State = MutableMapping[Any, Any]

# A `Replicated` counter is rewound like a private value. A larger one is not worth copying every step.
_SMALL_BYTES = 64 << 10


# `_Tensor`, `_Unit` and the names that `_units` gives are stored in checkpoints, for absent replicas. Every
# later release must read them (docs/reference/format.md), so keep the names and the order of the fields.
class _Tensor(Struct, array_like=True):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    device: str
    data: bytes
    order: tuple[int, ...] | None = None


class _Unit(Struct, array_like=True):
    marked: bool  # Holds a `PerRank` or an `RNG`.
    node: bytes
    tensors: list[_Tensor]


class _Marking(Struct, array_like=True):
    marked: bool


class _Live(NamedTuple):
    value: Any
    put: Callable[[Any], object]


class _ExtraState:
    def __init__(self, module: Module) -> None:
        self.state_dict, self.load_state_dict = module.get_extra_state, module.set_extra_state


class _Settings:
    """An optimizer's learning rates and the like, which a scheduler changes."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._groups = optimizer.param_groups

    def state_dict(self) -> list[dict[str, Any]]:
        return [
            {k: group[k] for k in sorted(group) if k not in optimizers.NAME_KEYS} for group in self._groups
        ]

    def load_state_dict(self, saved: list[dict[str, Any]]) -> None:
        for group, settings in zip(self._groups, saved, strict=True):
            group.update(settings)


def capture(state: State) -> Units:
    units = {name: _encode(name, live.value) for name, live in _units(state).items()}
    return {name: unit for name, unit in units.items() if unit is not None}


def apply(state: State, units: Units) -> None:
    """Put back only those of `units` that differ from the state, so that a loader at rest is left alone."""
    lives, now = _units(state), capture(state)
    saved = {
        name: msgpack.decode(unit, type=_Unit) for name, unit in units.items() if now.get(name, unit) != unit
    }
    if not saved:
        return
    values = {name: _fitting(lives[name].value, unit) for name, unit in saved.items()}
    described, image = _describe(saved)
    plan = plan_restore(values, described, Place(), source_rank=0)
    for target, offset, position, nbytes in plan.reads[0].tolist() if plan.reads else ():
        _bytes_of(plan.targets[target])[offset : offset + nbytes] = image[position : position + nbytes]
    plan.finish()
    for name, value in values.items():
        if value is not lives[name].value:
            lives[name].put(value)


def changes(new: Units, old: Units) -> Units:
    return {name: unit for name, unit in new.items() if old.get(name) != unit}


def own_part(theirs: Units, ours: Units) -> Units:
    """What sets another replica apart from ours at one step. The rest, such as the schedule, moves on."""
    return {
        name: unit
        for name, unit in theirs.items()
        if ours.get(name) != unit or msgpack.decode(unit, type=_Marking).marked
    }


def extrapolate(their_vote: Units, our_vote: Units, our_end: Units) -> tuple[Units, list[str]]:
    """Where a replica that died after its vote would have ended the step, judging by how ours did.

    A value that we changed after voting, from the same start, they would have changed alike. Also returns
    the names of those that we changed from a different start: for them, nobody knows.
    """
    moved = changes(our_end, our_vote)
    alike = {name: unit for name, unit in moved.items() if their_vote.get(name) == our_vote.get(name)}
    return their_vote | alike, sorted(moved.keys() - alike.keys())


def _units(state: State) -> dict[str, _Live]:
    units: dict[str, _Live] = {}
    for key in state:
        for name, live in _split(str(key), state[key], partial(setitem, state, key)):
            while name in units:
                name += "'"
            units[name] = live
    return units


def _split(name: str, value: Any, put: Callable[[Any], object]) -> Iterator[tuple[str, _Live]]:
    value = undeclared(value)
    if isinstance(value, Parameter | Gradients):
        return
    if isinstance(value, Module):
        for prefix, module in named_modules(value, name, set()):
            for key, buffer in module._buffers.items():
                if key not in module._non_persistent_buffers_set:
                    yield f"{prefix}.{key}", _Live(_local(buffer), partial(setattr, module, key))
            if type(module).get_extra_state is not Module.get_extra_state:
                yield f"{prefix}._extra_state", _Live(_ExtraState(module), put)
    elif stepping := optimizers.unwrap(value):
        for optimizer in stepping:
            yield f"{name}.param_groups", _Live(_Settings(optimizer), put)
    elif isinstance(value, Merged):
        for index, part in enumerate(value.parts):
            yield from _split(f"{name}.{index}", part, put)
    elif isinstance(value, dict | list | tuple) and _holds_shared(value):
        for at, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _split(f"{name}.{at}", member, partial(setitem, value, at))
    elif is_instance(value) and _holds_shared(value):
        for at, member in fields_of(value).items():
            yield from _split(f"{name}.{at}", member, partial(object.__setattr__, value, at))
    else:
        yield name, _Live(_local(value), put)


def _holds_shared(value: Any, depth: int = 8) -> bool:
    value = fields_of(value) if is_instance(value) else undeclared(value)
    if isinstance(value, dict | list | tuple):
        members = value.values() if isinstance(value, dict) else value
        return depth > 0 and any(_holds_shared(member, depth - 1) for member in members)
    return isinstance(value, Module | Parameter | Replicated | Merged | Gradients) or bool(
        optimizers.unwrap(value)
    )


def _local(value: Any) -> Any:
    return value._local_tensor if is_dtensor(value) else value


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)


def _encode(name: str, value: Any) -> bytes | None:
    walk = Walk({name: value}, False, {})
    sharded = next(
        (path for (path, _), one in zip(walk.origins, walk.tensors, strict=True) if is_dtensor(one)), None
    )
    if isinstance(value, Replicated) and (sharded or sum(one.nbytes for one in walk.tensors) > _SMALL_BYTES):
        return None
    if sharded:
        raise UnsupportedState(
            f"{show(sharded)} is a DTensor inside a private value, which cannot travel with a vote. Put it "
            "under a key of its own, or wrap the value in mc.Replicated if it is equal on all replicas."
        )
    tensors = []
    for tensor, (path, scope) in zip(walk.tensors, walk.origins, strict=True):
        check_storable(tensor := local_tensor(tensor, path), path)
        dtype = "bytes" if scope.payload else DTYPE_NAMES[tensor.dtype]
        data = _bytes_of(tensor).cpu().numpy().tobytes() if tensor.numel() else b""
        tensors.append(_Tensor(path, dtype, tuple(tensor.shape), tensor.device.type, data, order_of(tensor)))
    marks: list[Hidden] = []

    def reveal(hidden: Hidden) -> Any:
        marks.append(hidden)
        return hidden.node

    node = msgspec.json.encode(walk.tree[2][0], enc_hook=reveal)
    return msgpack.encode(_Unit(bool(marks), node, tensors))


def _fitting(value: Any, unit: _Unit) -> Any:
    """None takes whatever was saved: for a buffer that has changed its shape since, or was not yet made."""
    if not isinstance(value, torch.Tensor):
        return value
    forms = [(tensor.dtype, tensor.shape) for tensor in unit.tensors]
    return value if forms == [(DTYPE_NAMES[value.dtype], value.shape)] else None


def _describe(units: dict[str, _Unit]) -> tuple[SavedState, torch.Tensor]:
    """The units as a snapshot of one rank."""
    image, entries = bytearray(1), []
    for tensor in (tensor for unit in units.values() for tensor in unit.tensors):
        boxes = (Box((0,) * len(tensor.shape), tensor.shape, len(image)),) if tensor.data else ()
        entries.append(
            Entry(
                tensor.path,
                tensor.dtype,
                tensor.shape,
                boxes,
                device=tensor.device,
                order=tensor.order or (),
                overlaps=True,  # Not known, so the values decide.
            )
        )
        image += tensor.data
    tree = msgspec.json.encode(["dict", list(units), [Raw(unit.node) for unit in units.values()]])
    geometry = geometry_for(len(image), PAGE_BYTES)
    manifest = Manifest(VERSION, [], geometry, b"", sys.byteorder, [], entries, Raw(tree))
    manifest.revision = all(one.order is not None for unit in units.values() for one in unit.tensors)
    receipt = Receipt("0" * 32, SnapshotId(0, 0, 0), 0, 1, geometry, len(tree), 0, 0, 0)
    return SavedState([receipt], lambda _: manifest), torch.frombuffer(image, dtype=torch.uint8)
