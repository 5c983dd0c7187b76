"""Plans the restore of `mc.Gradients`."""

from typing import Any

import torch
from torch.nn.parameter import is_lazy

from mithril_ckpt.format.tree import TENSOR, tag_of
from mithril_ckpt.restore.planning.live_values import part_for
from mithril_ckpt.restore.planning.modules import unwrapped
from mithril_ckpt.restore.planning.planned import HINT, AfterRead, resolve
from mithril_ckpt.restore.planning.saved_items import Item
from mithril_ckpt.restore.planning.targets import difference
from mithril_ckpt.restore.planning.values import ValuePlanner
from mithril_ckpt.state.modules import parameters_of
from mithril_ckpt.state.tensors import TORCH_DTYPES


def plan_gradients(values: ValuePlanner, live: Any, item: Item) -> Any:
    mapping = unwrapped(values, item, live)
    if mapping is None:
        return live
    saved = values.items.members(mapping)
    gradients: list[tuple[torch.nn.Parameter, Any]] = []
    parameters = parameters_of(live.model)
    parts = [part_for(name, item.path) for name in parameters]
    if values.are_renamed(parts, list(saved)):
        parts = list(saved)
    for part, parameter in zip(parts, parameters.values(), strict=True):
        child = saved.pop(part, None)
        if child is None:
            values.mismatch((*item.path, part), "is not in the checkpoint", None)
        elif values.contested(child):
            continue
        elif child.node is None or tag_of(child.node) == "composite":
            gradients.append((parameter, values.plan(None, child, HINT)))
        elif child.node != TENSOR or is_lazy(parameter):
            values.mismatch(child.path, "is no gradient of this parameter", None)
        else:
            entry, gradient = values.targets.entry(child), parameter.grad
            dtype = getattr(parameter, "grad_dtype", parameter.dtype) or TORCH_DTYPES.get(entry.dtype)
            if why := difference(torch.empty(parameter.shape, dtype=dtype, device="meta"), entry):
                values.mismatch(child.path, why, None)
                continue
            usable = gradient is not None and not difference(gradient, entry)
            if not usable or not values.targets.fill(gradient, child, entry, tied=False):
                gradient = values.targets.make(child, entry, parameter.device, parameter)
            gradients.append((parameter, gradient))
    for part in saved:
        values.mismatch((*item.path, part), "is in the checkpoint, but not in the module", None)

    def assign() -> Any:
        for parameter, gradient in gradients:
            parameter.grad = resolve(gradient)
        return live

    return AfterRead(assign)
