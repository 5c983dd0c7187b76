"""Plans the restore of `Shards`, and of the dicts in `Merged` that stages keep them in."""

from typing import Any

import torch

from mithril_ckpt.format.boxes import Patch
from mithril_ckpt.format.tree import ARRAYS, tag_of
from mithril_ckpt.restore.planning.live_values import part_for
from mithril_ckpt.restore.planning.modules import members_for
from mithril_ckpt.restore.planning.planned import AfterRead, Mode, resolve
from mithril_ckpt.restore.planning.planner import MISSING, BasePlanner
from mithril_ckpt.restore.planning.saved_items import Item
from mithril_ckpt.restore.planning.selection import OWN_OR_FIRST
from mithril_ckpt.restore.planning.targets import dtype_difference
from mithril_ckpt.state.markers import Merged
from mithril_ckpt.state.shards import Shards
from mithril_ckpt.state.tensors import check_storable, local_tensor


def plan_shards(planner: BasePlanner, live: Shards, item: Item) -> Any:
    if tag_of(item.node) not in ARRAYS:
        return planner.mismatch(item.path, "is a Shards, but no plain tensor was saved", live)
    entry = planner.targets.entry(item)
    if live.shape != entry.shape and not (live._padded and len(live.shape) == len(entry.shape)):
        return planner.mismatch(item.path, f"has the shape {live.shape}, but {entry.shape} was saved", live)
    if why := dtype_difference(live.dtype, entry, planner.targets.cast):
        return planner.mismatch(item.path, why, live)
    views, padding = [], []
    for tensor, box in zip(live._tensors, live._boxes, strict=True):
        check_storable(local := local_tensor(tensor, item.path), item.path)
        view = local.detach()[(None,) * (len(box.shape) - local.ndim)]
        if (view.dtype, view.shape) != (live.dtype, box.shape):
            return planner.mismatch(item.path, "has a part that has changed since it was added", live)
        for dim, (start, size, length) in enumerate(zip(box.offset, box.shape, entry.shape, strict=True)):
            if (kept := max(0, length - start)) < size:
                view, beyond = view.split([kept, size - kept], dim)
                padding.append(beyond)
        views.append((view, box.offset))
    for view, offset in views:
        if view.numel():
            patch = Patch(offset, tuple(view.shape), (0,) * view.ndim)
            planner.targets.fill(view, item, entry, patches=[patch])

    def pad() -> Shards:
        for beyond in padding:
            with torch.inference_mode(beyond.is_inference()):
                beyond.zero_()
        return live

    return AfterRead(pad) if padding else live


def plan_merged_dicts(planner: BasePlanner, live: Merged, item: Item) -> Any:
    """Each takes only the keys that it has, from whichever rank saved them."""
    wanted = [(stage, key, part_for(key, item.path)) for stage in live.parts for key in stage]
    mapping, saved = members_for(planner, live, item, {part for *_, part in wanted})
    planned = []
    for stage, key, part in wanted if mapping else ():
        if part in saved:
            if (value := stage[key]) is OWN_OR_FIRST:
                value, saved[part].rivals = None, ()
            planned.append((stage, key, planner.plan(value, saved[part], Mode())))
        else:
            planner.mismatch((*item.path, part), MISSING, None)

    def assign() -> Merged:
        for stage, key, value in planned:
            stage[key] = resolve(value)
        return live

    return AfterRead(assign)
