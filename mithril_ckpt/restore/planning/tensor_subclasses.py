"""Plans the restore of tensor subclasses that were saved as their parts, alone or as a DTensor's shards.

Such shards are saved apart. A rank takes the one that covers the same part of the whole as its own. Failing
that, its shard is cut and joined from the others, where it is certain how their inner tensors divide.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import torch

from mithril_ckpt.format.boxes import StoredShape
from mithril_ckpt.format.pieces import Count
from mithril_ckpt.format.tree import TENSOR, malformed, tag_of
from mithril_ckpt.restore.planning.planned import ABSENT, HINT, AfterRead, Mode, resolve
from mithril_ckpt.restore.planning.planner import NO_EXAMPLE, BasePlanner
from mithril_ckpt.restore.planning.saved_items import Item
from mithril_ckpt.restore.planning.targets import difference
from mithril_ckpt.state.classes import is_wrapper_class, short_name
from mithril_ckpt.state.plain_values import decode_whole
from mithril_ckpt.state.tensor_subclasses import is_wrapper, patches_of, unwrap, wrap
from mithril_ckpt.state.tensors import PLAIN, TORCH_DTYPES, is_dtensor

_PARTS = {"shape", "dtype", "stride", "tensors", "context"}
_Patch = tuple[StoredShape, StoredShape]  # Offset and shape.


def plan_wrapper(planner: BasePlanner, live: Any, item: Item, mode: Mode) -> Any:
    inside = planner.items.inner(item)
    members = planner.items.members(inside)
    if members.keys() != _PARTS or tag_of(members["tensors"].node) != "dict" or len(item.node) < 3:
        raise malformed(item.path, "it lacks a part")
    why = _misfit(planner, live, str(item.node[2]), members)
    if why and isinstance(live, torch.Tensor) and not mode.hint:
        return planner.mismatch(item.path, why, live)
    kind = planner.class_for(item, live)
    if kind is None:
        return live if planner.place else planner.plan(None, inside, mode)
    if not is_wrapper_class(kind):
        raise malformed(item.path, f"{kind.__name__} is no tensor")
    old, known = unwrap(live) if type(live) is kind else {}, len(planner.mismatches)
    planned = {}
    for name, member in members.items():
        hint = ABSENT if why and name == "tensors" else old.get(str(name), ABSENT)
        planned[name] = planner.plan(hint, member, mode if name == "tensors" else HINT)
    if len(planner.mismatches) > known:
        return live

    def build() -> Any:
        parts = {str(name): resolve(one) for name, one in planned.items()}
        return wrap(kind, parts) if why else _refill(live, parts, in_place=not mode.hint)

    return AfterRead(build)


def _refill(live: Any, parts: dict[str, Any], *, in_place: bool) -> Any:
    """`live` with those of `parts` that it does not have already, or else a new tensor like it."""
    old = unwrap(live)
    if all(one is old["tensors"][name] for name, one in parts["tensors"].items()):
        with suppress(RuntimeError, ValueError):  # Arrays in a context do not compare.
            if parts["context"] == old["context"]:
                return live
    made = wrap(type(live), parts)
    if not in_place:
        return made
    vars(live).update(vars(made))
    return live


def _misfit(planner: BasePlanner, live: Any, name: str, members: dict[Any, Item]) -> str | None:
    """Checked as a whole, since codes are wrong without their own scales."""
    if type(live).__name__ != short_name(name) or not is_wrapper_class(type(live)):
        return f"is a {type(live).__name__}, but a {short_name(name)} was saved"
    dtype, shape = (decode_whole(members[part].node, members[part].path) for part in ("dtype", "shape"))
    if (live.dtype, live.shape) != (dtype, shape):
        return f"is {live.dtype} of shape {tuple(live.shape)}, but {dtype} of {tuple(shape)} was saved"
    tensors, saved = unwrap(live)["tensors"], planner.items.members(members["tensors"])
    if tensors.keys() != saved.keys():
        return f"is made of {sorted(tensors)}, but {sorted(map(str, saved))} were saved"
    for part, member in saved.items():
        if member.node == TENSOR and (why := difference(tensors[part], planner.targets.entry(member))):
            return f"has a part {part!r} that {why}"
    return None


class _Shard(NamedTuple):
    item: Item
    dtype: str
    shape: StoredShape
    patches: list[_Patch]
    mesh: int


class _Uncuttable(Exception):
    pass


def plan_shard(planner: BasePlanner, live: Any, item: Item, mode: Mode) -> Any:
    own, path = _parse(item), item.path
    fixed = isinstance(live, torch.Tensor) and not mode.hint
    if fixed and live.shape != own.shape:
        return planner.mismatch(path, f"has the shape {tuple(live.shape)}, but {own.shape} was saved", live)
    if is_dtensor(live):
        planner.targets.add_example(path, live)
    models = (live, mode.parameter, planner.targets.example(own.shape, path) if mode.hint else None)
    like = next((one for one in models if torch.is_tensor(one) and one.shape == own.shape), None)
    wanted: list[_Patch] = [((0,) * len(own.shape), own.shape)]
    if is_dtensor(like):
        wanted = [(tuple(offset), tuple(shape)) for offset, shape in patches_of(like, path)]
    elif like is None and mode.hint and planner.place and len(planner.place.ranks) > 1:
        return planner.mismatch(path, NO_EXAMPLE, live)
    local, known = live._local_tensor if is_dtensor(live) else live, len(planner.mismatches)
    shards = [own] if own.patches == wanted and planner.items.source_rank is not None else _all(planner, item)
    try:
        if len({shard.mesh for shard in shards}) > 1:
            raise _Uncuttable("it was saved on several meshes")
        if same := next((shard for shard in shards if shard.patches == wanted), None):
            planned = planner.plan(local, same.item, mode)
        else:
            planned = _recut(planner, local, shards, wanted, like, fixed)
    except _Uncuttable as error:
        if planner.place:
            why = f"cannot be sharded anew, because {error} (restore it at the layout that saved it)"
            return planner.mismatch(path, why, live)
        planner.unjoined.append(path)
        pieces = [(shard.patches, planner.plan(None, shard.item, mode)) for shard in shards]
        return AfterRead(lambda: [{"patches": patches, "local": resolve(one)} for patches, one in pieces])
    if len(planner.mismatches) > known:
        return live

    def build() -> Any:
        value = resolve(planned)
        if value is local:
            return live
        return _as_dtensor(value, like, TORCH_DTYPES[own.dtype]) if is_dtensor(like) else value

    return AfterRead(build)


def _parse(item: Item) -> _Shard:
    try:
        details = msgspec.convert(item.node[2:], tuple[str, StoredShape, list[_Patch], Count])
    except msgspec.ValidationError as error:
        raise malformed(item.path, error) from None
    dtype, shape, patches, _ = details
    if dtype not in TORCH_DTYPES or any(len(side) != len(shape) for patch in patches for side in patch):
        raise malformed(item.path, "it is no shard")
    return _Shard(Item(item.rank, item.node[1], item.path), *details)


def _all(planner: BasePlanner, item: Item) -> list[_Shard]:
    """One of each."""
    found = (planner.items.located(rank, item.path, "shard") for rank in planner.items.saved.representatives)
    shards = [_parse(item), *map(_parse, filter(None, found))]
    distinct = {(shard.mesh, *shard.patches): shard for shard in reversed(shards)}
    return sorted(distinct.values(), key=lambda shard: shard.patches)


def _as_dtensor(local: Any, like: Any, dtype: torch.dtype) -> Any:
    """Not `from_local`, whose view of a subclass is the subclass's to get wrong."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    spec = DTensorSpec(like.device_mesh, like.placements, TensorMeta(like.shape, like.stride(), dtype))
    return DTensor(local, spec, requires_grad=False)


def _recut(
    planner: BasePlanner, live: Any, shards: list[_Shard], wanted: list[_Patch], like: Any, fixed: bool
) -> Any:
    """Reads now, because only the shards' values can tell whether they join."""
    whole, shards = shards[0].shape, [shard for shard in shards if shard.patches]
    patches = [patch for shard in shards for patch in shard.patches] + wanted
    dims = {dim for _, shape in patches for dim, length in enumerate(shape) if length != whole[dim]}
    if len(dims) != 1 or len(patches) != len(shards) + 1 or not wanted:
        raise _Uncuttable("it is not cut into one run along one dimension")
    if any(planner.items.lacks_bytes(shard.item) for shard in shards):
        raise _Uncuttable("only the fingerprints of its shards' parts were stored")
    if planner.items.saved.read is None:
        raise _Uncuttable("this reader takes one shard at a time")
    (dim,), (offset, shape) = dims, wanted[0]
    spans = [(s.patches[0][0][dim] - offset[dim], s.patches[0][1][dim], s) for s in shards]
    cuts = [(s, max(0, -at), min(length, shape[dim] - at)) for at, length, s in spans]
    cuts = [(shard, start, stop) for shard, start, stop in cuts if start < stop]
    tags = {str(shard.item.node[2:]) for shard, _, _ in cuts}
    if len(tags) != 1 or sum(stop - start for _, start, stop in cuts) != shape[dim]:
        raise _Uncuttable("its shards are not all of one kind")
    first, device = cuts[0][0].item, torch.device("cpu") if like is None else like.device
    if first.node == TENSOR and not fixed:
        plain = [(planner.read_now(shard.item)[0], start, stop) for shard, start, stop in cuts]
        return torch.cat([one.narrow(dim, start, stop - start) for one, start, stop in plain], dim).to(device)
    kind = planner.classes.find(str(first.node[-1]), live) if tag_of(first.node) == "subclass" else None
    template = unwrap(live) if type(live) is kind and is_wrapper(live, True) else None
    if kind is None or (fixed and template is None):
        raise _Uncuttable("the class of its shards is not the live one")
    hint = {"context": template["context"]} if template else ABSENT
    pieces = [(planner.read_now(planner.items.inner(s.item), hint=hint)[0], a, b) for s, a, b in cuts]
    parts = _join(kind, pieces, template, dim, torch.Size(shape))
    if not fixed or template is None:
        moved = {name: one.to(device) for name, one in parts["tensors"].items()}
        return wrap(kind, parts | {"tensors": moved})
    if _forms(parts) != _forms(template):
        raise _Uncuttable("its parts have other shapes or dtypes here")

    def fill() -> Any:
        with torch.no_grad():
            for name, tensor in parts["tensors"].items():
                template["tensors"][name].copy_(tensor)
        return _refill(live, parts | {"tensors": template["tensors"]}, in_place=True)

    return AfterRead(fill)


def _forms(parts: dict[str, Any]) -> dict[str, Any]:
    return {name: (one.shape, one.dtype) for name, one in parts["tensors"].items()}


def _join(
    kind: type, pieces: list[tuple[Any, int, int]], template: Any, dim: int, shape: torch.Size
) -> dict[str, Any]:
    """From each saved shard's parts, with the rows to take from it."""
    first, tensors = pieces[0][0], {}
    contexts = [_resized(parts["context"], parts["shape"], shape) for parts, _, _ in pieces]
    if any(context != contexts[0] for context in contexts):
        raise _Uncuttable("its shards have different settings")
    for name in first["tensors"]:
        inners = [parts["tensors"].get(name) for parts, _, _ in pieces]
        if not set(map(type, inners)) <= PLAIN:
            raise _Uncuttable(f"its part {name!r} is no plain tensor")
        along = _cut_dim(kind, name, first, template, dim)
        if along is None:
            if not all(torch.equal(one, inners[0]) for one in inners):
                raise _Uncuttable(f"each shard has its own {name!r}")
            tensors[name] = inners[0]
            continue
        slices = []
        for inner, (parts, start, stop) in zip(inners, pieces, strict=True):
            length, rows = inner.shape[along], parts["shape"][dim]
            if start * length % rows or stop * length % rows:
                raise _Uncuttable(f"the cut would split a block of its {name!r}")
            slices.append(inner.narrow(along, start * length // rows, (stop - start) * length // rows))
        tensors[name] = torch.cat(slices, along)
    stride = template["stride"] if template else torch.empty(shape, device="meta").stride()
    return {**first, "shape": shape, "stride": stride, "tensors": tensors, "context": contexts[0]}


def _cut_dim(kind: type, name: str, saved: dict[str, Any], template: Any, dim: int) -> int | None:
    """The dimension along which an inner tensor is cut with the outer one; None if all shards share it."""
    if kind.__module__.startswith("torchao.optim.") and dim == 0:
        return None if name == "qmap" else 0
    # Otherwise a live shard of another length shows which inner tensors grow with it.
    inner, other = saved["tensors"][name], template["tensors"].get(name) if template else None
    if other is not None and other.ndim == inner.ndim and template["shape"][dim] != saved["shape"][dim]:
        grown = [at for at in range(inner.ndim) if inner.shape[at] != other.shape[at]]
        if not grown:
            return None
        # Integers that pack several rows may do so in any order.
        if len(grown) == 1 and (inner.shape[grown[0]] == saved["shape"][dim] or inner.is_floating_point()):
            return grown[0]
    raise _Uncuttable(f"nothing tells how its {name!r} divides")


def _resized(context: Any, old: torch.Size, new: torch.Size) -> Any:
    """A context often repeats its tensor's shape."""
    if isinstance(context, dict):
        return {key: _resized(value, old, new) for key, value in context.items()}
    if type(context) in (list, tuple, torch.Size):
        is_shape = tuple(context) == tuple(old)
        return type(context)(new if is_shape else [_resized(value, old, new) for value in context])
    return context
