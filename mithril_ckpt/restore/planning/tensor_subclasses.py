"""Plans the restore of tensor subclasses that were saved as their parts."""

from contextlib import suppress
from typing import Any

import torch

from mithril_ckpt.format.tree import TENSOR, malformed, tag_of
from mithril_ckpt.restore.planning.planned import ABSENT, HINT, AfterRead, Mode, resolve
from mithril_ckpt.restore.planning.planner import BasePlanner
from mithril_ckpt.restore.planning.saved_items import Item
from mithril_ckpt.restore.planning.targets import difference
from mithril_ckpt.state.classes import is_wrapper_class, short_name
from mithril_ckpt.state.plain_values import decode_whole
from mithril_ckpt.state.tensor_subclasses import unwrap, wrap

_PARTS = {"shape", "dtype", "stride", "tensors", "context"}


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
        return wrap(kind, parts) if why else refill(live, parts, in_place=not mode.hint)

    return AfterRead(build)


def refill(live: Any, parts: dict[str, Any], *, in_place: bool) -> Any:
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
