"""A state as the transport sends it. The receiver has no live state to take classes or meshes from."""

import copy
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils import _pytree as pytree

from mithril_ckpt.convert.contents import Contents
from mithril_ckpt.errors import InvalidArgument, UnsupportedState, warn
from mithril_ckpt.format.tree import MAX_DEPTH, Path, show
from mithril_ckpt.restore.planning.live_values import is_owner
from mithril_ckpt.restore.saved_state import SavedState
from mithril_ckpt.state import classes, codecs
from mithril_ckpt.state.markers import PerRank, Replicated
from mithril_ckpt.state.shards import Shards
from mithril_ckpt.state.tensor_subclasses import is_wrapper, unwrap
from mithril_ckpt.state.tensors import PLAIN

_SHARD = "mithril.shard"


def to_send(state: Any) -> Any:
    """With each DTensor as its shard and its form. Warns of the objects that will arrive as their state."""
    changed: dict[str, Path] = {}

    def visit(value: Any, path: Path) -> Any:
        kind = type(value)
        if isinstance(value, DTensor):
            return {_SHARD: _form_of(value), "local": visit(value._local_tensor, path)}
        if kind is Shards:
            raise UnsupportedState(f"{show(path)} is a Shards, which cannot be sent. Send its parts instead.")
        if kind in PLAIN or kind in codecs.by_class:
            return value
        if isinstance(value, torch.Tensor) and is_wrapper(value):
            if any(map(callable, pytree.tree_leaves(unwrap(value)["context"]))):
                raise UnsupportedState(
                    f"{show(path)} is a {kind.__name__} that holds a function, which cannot be sent. Send "
                    "its inner tensors instead."
                )
        elif isinstance(value, torch.Tensor | PerRank | Replicated) or is_owner(value):
            changed.setdefault(kind.__name__, path)
            return value
        return _with_members(value, path, visit)

    sent = visit(state, ())
    for name, path in changed.items():
        warn(f"{show(path)} is a {name}, and a replica will get only its state, as plain data and tensors")
    return sent


def check_classes(needed: Mapping[type, Path]) -> None:
    """At the sender, on the grounds that all replicas run one script."""
    for kind, path in needed.items():
        if not classes.is_listed(kind):
            raise _unlisted(path, classes.name_of(kind))


def check_received(saved: SavedState, classless: Mapping[Path, str]) -> None:
    for path, name in classless.items():
        raise _unlisted(path, name)
    for path, (tag, name) in Contents(saved, ()).classes().items():
        if tag == "codec" and name not in codecs.by_name:
            raise UnsupportedState(
                f"{show(path[1:])} needs the codec {name!r}; on every replica, call mc.register_codec first"
            )


def _unlisted(path: Path, name: str) -> UnsupportedState:
    return UnsupportedState(
        f"{show(path[1:])} holds a {classes.short_name(name)}, and a replica finds no class by its name. On "
        f"every replica, {classes.cure_for(name)}."
    )


def as_received(state: Any, mesh: DeviceMesh | None) -> Any:
    def visit(value: Any, path: Path) -> Any:
        if isinstance(value, dict) and _SHARD in value:
            return _as_dtensor(value, mesh)
        return _with_members(value, path, visit)

    return visit(state, ())


def _with_members(value: Any, path: Path, visit: Callable[[Any, Path], Any]) -> Any:
    """A copy if `visit` replaces any member, and else `value` itself."""
    members: Any
    if len(path) > MAX_DEPTH or isinstance(value, torch.Tensor):  # The snapshot refuses what nests so deep.
        return value
    if isinstance(value, dict):
        members = value.items()
    elif isinstance(value, list | tuple | deque):
        members = enumerate(value)
    else:
        members = classes.fields_of(value).items() if classes.has_fields(type(value)) else ()
    new = {key: one for key, old in members if (one := visit(old, (*path, key))) is not old}
    if not new:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(new.get(index, old) for index, old in enumerate(value))
    copied = copy.copy(value)
    for key, one in new.items():
        if isinstance(copied, dict | list | deque):
            copied[key] = one
        else:
            object.__setattr__(copied, key, one)
    return copied


def _form_of(tensor: DTensor) -> tuple[Any, ...]:
    if any(placement.is_partial() for placement in tensor.placements):
        raise UnsupportedState(f"A DTensor of shape {tuple(tensor.shape)} is Partial. Redistribute it first.")
    cuts = [(getattr(each, "dim", None), int(getattr(each, "split_factor", 0))) for each in tensor.placements]
    mesh = tensor.device_mesh
    return mesh.mesh_dim_names, tuple(mesh.shape), cuts, torch.Size(tensor.shape), tuple(tensor.stride())


def _as_dtensor(shard: dict[str, Any], mesh: DeviceMesh | None) -> DTensor:
    names, mesh_shape, cuts, shape, stride = shard[_SHARD]
    if (
        mesh is not None
        and names
        and names != mesh.mesh_dim_names
        and set(names) <= set(mesh.mesh_dim_names or ())
    ):
        mesh = mesh[names]
    if mesh is None or tuple(mesh.shape) != mesh_shape:
        raise InvalidArgument(
            f"A DTensor was sent from a mesh of shape {mesh_shape}. Give ours: Transport(mesh)."
        )
    placements = tuple(
        Replicate() if dim is None else _StridedShard(dim, split_factor=factor) if factor else Shard(dim)
        for dim, factor in cuts
    )
    local = shard["local"]
    # `from_local` takes a view, which a subclass may not support, and empties a shard outside the mesh.
    spec = DTensorSpec(mesh, placements, TensorMeta(shape, stride, local.dtype))
    return DTensor(local.to(mesh.device_type), spec, requires_grad=False)
