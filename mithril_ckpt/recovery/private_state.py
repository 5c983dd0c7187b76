"""The private part of a replica's state, as bytes that can be compared, sent with a vote, and put back.

It is cut into units: each buffer of a module, each optimizer's settings, and each other value as a whole.
A unit holds the state layer's own tree and tensors, and goes back through the ordinary restore planner.

Nothing that torch keeps can prove a tensor unchanged, so every capture reads them all, but it copies only
what changed. Host memory is compared with the last unit. A device sends its small tensors and the checksums
of its large ones together, and then those large ones whose checksums are new.
"""

import sys
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import suppress
from functools import partial
from operator import setitem
from typing import Any, NamedTuple

import msgspec
import torch
from msgspec import Raw, Struct, msgpack
from msgspec.structs import replace
from torch.nn import Module, Parameter

from mithril_ckpt._native import are_equal
from mithril_ckpt.errors import UnsupportedState
from mithril_ckpt.format.manifest import VERSION, Box, Entry, Manifest
from mithril_ckpt.format.pieces import PAGE_BYTES, Receipt, SnapshotId, geometry_for
from mithril_ckpt.format.tree import Path, show
from mithril_ckpt.restore.planning.plan import plan_restore
from mithril_ckpt.restore.saved_state import SavedState
from mithril_ckpt.state import host_bytes, optimizers
from mithril_ckpt.state.classes import fields_of
from mithril_ckpt.state.markers import Gradients, Merged, Replicated, undeclared
from mithril_ckpt.state.modules import named_modules
from mithril_ckpt.state.place import Place
from mithril_ckpt.state.row_sums import row_sums
from mithril_ckpt.state.shards import Shards
from mithril_ckpt.state.tensors import (
    DTYPE_NAMES,
    PLAIN,
    bytes_of,
    check_storable,
    is_dense,
    is_dtensor,
    local_tensor,
    order_of,
)
from mithril_ckpt.state.tree import Memo
from mithril_ckpt.state.walk import Hidden, Walk, is_instance

Units = dict[str, bytes]
State = MutableMapping[Any, Any]

# A `Replicated` counter is rewound like a private value. A larger one is not worth copying every step.
# Nor is a larger tensor worth fetching or copying only to compare it.
_SMALL_BYTES = 64 << 10
_NO_DATA = memoryview(b"")


# `_Tensor`, `_Unit` and the names that `_units` gives are stored in checkpoints, for absent replicas. Every
# later release must read them (docs/reference/format.md), so keep the names and the order of the fields.
class _Tensor(Struct, array_like=True):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    device: str
    data: memoryview
    order: tuple[int, ...] | None = None


class _Unit(Struct, array_like=True):
    marked: bool  # Holds a `PerRank` or an `RNG`.
    node: bytes
    tensors: list[_Tensor]


class _Marking(Struct, array_like=True):
    marked: bool


_decode = msgpack.Decoder(_Unit).decode  # Its `data` are views, not copies.


class _Outline(NamedTuple):
    """A unit that waits for its data, and what lets the next capture skip the walk that made it."""

    unit: _Unit | None  # None for a value that is not private.
    memos: dict[Path, Memo]
    form: object = None  # If the value is one plain tensor.
    is_view: bool = False  # That tensor is small, and `unit` has its live memory for data.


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


class Capturer:
    """Captures one state again and again, on the training thread. It keeps the last units."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._last: Units = {}
        self._outlines: dict[str, _Outline] = {}
        self._sums: dict[Path, object] = {}  # Of the large tensors in `_last` that were on a device.

    def capture(self) -> Units:
        """A unit that has not changed is the same object as last time."""
        outlines, tensors = {}, {}
        for name, live in _units(self._state).items():
            outline, held = self._outline(name, live.value)
            outlines[name] = outline
            if outline.unit and not outline.is_view:
                for one, tensor in zip(outline.unit.tensors, held, strict=True):
                    tensors[one.path] = tensor
        data, sums = self._read(tensors)
        units = {
            name: self._encode(name, one.unit, None if one.is_view else data)
            for name, one in outlines.items()
            if one.unit
        }
        self._outlines, self._last, self._sums = outlines, units, sums
        return dict(units)

    def apply(self, units: Units) -> None:
        """Put back only the units that differ from the state, so that a loader at rest is left alone."""
        now = self.capture()
        saved = {name: _decode(unit) for name, unit in units.items() if now.get(name, unit) != unit}
        if not saved:
            return
        lives = _units(self._state)
        values = {name: _fitting(lives[name].value, unit) for name, unit in saved.items()}
        described, image = _describe(saved)
        plan = plan_restore(values, described, Place(), source_rank=0)
        for target, offset, position, nbytes in plan.reads[0].tolist() if plan.reads else ():
            bytes_of(plan.targets[target])[offset : offset + nbytes] = image[position : position + nbytes]
        plan.finish()
        for name, value in values.items():
            if value is not lives[name].value:
                lives[name].put(value)

    def _outline(self, name: str, value: Any) -> tuple[_Outline, list[torch.Tensor]]:
        last, form = self._outlines.get(name), _form_of(value)
        if last and form and last.form == form:
            return last, [value]
        if last and last.memos:
            with suppress(UnsupportedState, RuntimeError):  # A memo hides that a tensor has become sparse.
                return _walk(name, value, last.memos)
        outline, tensors = _walk(name, value, {})
        if outline.unit and form and tensors[0] is value:
            is_view = host_bytes.is_on_host(value) and value.nbytes <= _SMALL_BYTES and is_dense(value)
            if is_view:  # Most buffers. While the form stays, so does the memory.
                outline.unit.tensors[0].data = host_bytes.memory_of(value)
            outline = outline._replace(form=form, is_view=is_view)
        return outline, tensors

    def _read(self, tensors: dict[Path, torch.Tensor]) -> tuple[dict[Path, memoryview], dict[Path, object]]:
        """The bytes of each, and the next `_sums`."""
        large = {p: t for p, t in tensors.items() if not host_bytes.is_on_host(t) and t.nbytes > _SMALL_BYTES}
        data = _fetch(tensors | dict(zip(large, row_sums(list(large.values())), strict=True)))
        sums: dict[Path, object] = {p: (t.dtype, t.shape, bytes(data[p])) for p, t in large.items()}
        same = {path for path in large if sums[path] == self._sums.get(path)}
        for name in {str(path[0]) for path in same}:
            data.update((one.path, one.data) for one in _decode(self._last[name]).tensors if one.path in same)
        return data | _fetch({path: large[path] for path in large if path not in same}), sums

    def _encode(self, name: str, unit: _Unit, data: dict[Path, memoryview] | None) -> bytes:
        """Without `data`, the unit has its own."""
        last = self._last.get(name, b"")
        if data is not None:
            if len(last) > _SMALL_BYTES and _is_filled_with(_decode(last), unit, data):
                return last
            unit = replace(unit, tensors=[replace(one, data=data[one.path]) for one in unit.tensors])
        encoded = msgpack.encode(unit)
        return last if encoded == last else encoded


def capture(state: State) -> Units:
    return Capturer(state).capture()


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
    if isinstance(value, Shards):
        for index, part in enumerate([] if value._optimizers else value._tensors):
            yield from _split(f"{name}.{index}", part, partial(setitem, value._tensors, index))
    elif isinstance(value, Module):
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
    return isinstance(value, Module | Parameter | Replicated | Merged | Gradients | Shards) or bool(
        optimizers.unwrap(value)
    )


def _local(value: Any) -> Any:
    return value._local_tensor if is_dtensor(value) else value


def _form_of(value: Any) -> object:
    """All that a plain tensor's outline depends on. A freed storage shows in its address."""
    if type(value) not in PLAIN:
        return None
    try:
        return value.data_ptr(), value.device, value.dtype, value.shape, value.stride(), is_dense(value)
    except RuntimeError:  # Sparse or nested.
        return None


def _walk(name: str, value: Any, memos: dict[Path, Memo]) -> tuple[_Outline, list[torch.Tensor]]:
    walk = Walk({name: value}, False, memos)
    pairs = zip(walk.origins, walk.tensors, strict=True)
    sharded = next((path for (path, scope), one in pairs if scope.part or is_dtensor(one)), None)
    if isinstance(value, Replicated) and (sharded or sum(one.nbytes for one in walk.tensors) > _SMALL_BYTES):
        return _Outline(None, walk.memos), []
    if sharded:
        raise UnsupportedState(
            f"{show(sharded)} is a DTensor or Shards inside a private value, which cannot travel with a "
            "vote. Put it under a key of its own, or wrap the value in mc.Replicated if it is equal on all "
            "replicas."
        )
    tensors, described = [], []
    for tensor, (path, scope) in zip(walk.tensors, walk.origins, strict=True):
        check_storable(tensor := local_tensor(tensor, path), path)
        dtype = "bytes" if scope.payload else DTYPE_NAMES[tensor.dtype]
        shape, device = tuple(tensor.shape), tensor.device.type
        tensors.append(tensor)
        described.append(_Tensor(path, dtype, shape, device, _NO_DATA, order_of(tensor)))
    marks: list[Hidden] = []

    def reveal(hidden: Hidden) -> Any:
        marks.append(hidden)
        return hidden.node

    node = msgspec.json.encode(walk.tree[2][0], enc_hook=reveal)
    return _Outline(_Unit(bool(marks), node, described), walk.memos), tensors


def _fetch(tensors: dict[Path, torch.Tensor]) -> dict[Path, memoryview]:
    return dict(zip(tensors, host_bytes.fetch(list(tensors.values())), strict=True))


def _is_filled_with(unit: _Unit, outline: _Unit, data: dict[Path, memoryview]) -> bool:
    if replace(unit, tensors=[replace(one, data=_NO_DATA) for one in unit.tensors]) != outline:
        return False
    pairs = ((one.data, data[one.path]) for one in unit.tensors)
    return all(old.obj is new.obj or are_equal(old, new) for old, new in pairs)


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
