"""Plans the restore of tensors of which a step has only fingerprints. They are checked, and never written."""

from typing import Any

import torch
from torch.nn.parameter import is_lazy

from mithril_ckpt.format.tree import TENSOR, tag_of
from mithril_ckpt.restore.planning.live_base import NO_TENSOR
from mithril_ckpt.restore.planning.planned import ABSENT, Mode
from mithril_ckpt.restore.planning.planner import BasePlanner
from mithril_ckpt.restore.planning.saved_items import Item
from mithril_ckpt.restore.planning.targets import difference
from mithril_ckpt.restore.planning.tensor_subclasses import plan_shard, plan_wrapper
from mithril_ckpt.state.markers import FrozenBase

NOT_STORED: Any = object()


class ChecksLater:
    """An object whose `load_state_dict` gets `NOT_STORED` for such a tensor. A later restore checks it."""


class BaseOnly(FrozenBase):
    """In a module's place, for an adapter that has loaded the weights itself. Only the base is checked."""


def plan_unstored(planner: BasePlanner, live: Any, item: Item, mode: Mode) -> Any:
    if planner.place is None:
        planner.unstored.append(item.path)
        return ABSENT
    if isinstance(mode.owner, ChecksLater):
        return NOT_STORED
    if not isinstance(live, torch.Tensor) or is_lazy(live):
        return planner.mismatch(item.path, NO_TENSOR, live)
    if item.node != TENSOR:
        plan = plan_wrapper if tag_of(item.node) == "subclass" else plan_shard
        return plan(planner, live, item, mode._replace(hint=False))
    entry = planner.targets.entry(item)
    if why := difference(live, entry):
        if planner.targets.cast and not difference(live, entry, True):
            why += " (store=False kept only its fingerprint, which cannot be cast)"
        return planner.mismatch(item.path, why, live)
    planner.targets.leave(live, item, entry)
    return live
