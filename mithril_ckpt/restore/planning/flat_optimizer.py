"""Plans the restore of a `FlatOptimizer`, from any optimizer that was saved by parameter name."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from mithril_ckpt.format.tree import MAPPINGS, TENSOR, Part, show, tag_of
from mithril_ckpt.restore.planning.live_values import key_for, part_for
from mithril_ckpt.restore.planning.optimizers import (
    plan_group,
    plan_settings,
    read_optimizer,
    settle_group,
    sources_of,
)
from mithril_ckpt.restore.planning.parameter_names import left_out
from mithril_ckpt.restore.planning.planned import ABSENT, FIXED, HINT, resolve
from mithril_ckpt.restore.planning.planner import MISSING, BasePlanner
from mithril_ckpt.restore.planning.saved_items import Item
from mithril_ckpt.state.flat_optimizer import FlatOptimizer, Row
from mithril_ckpt.state.tensors import TORCH_DTYPES

_TORCH_COUNTERS = ("step", "mu_product", "eta", "mu")


def plan_flat_optimizer(planner: BasePlanner, flat: FlatOptimizer, item: Item) -> Callable[[], None]:
    real, path = flat.real, item.path
    saved = read_optimizer(planner, item, real)
    if saved is None:
        return lambda: None
    live = {part_for(one.name, path): one.parameter for row in flat.rows for one in row.stretches}
    for name in saved.states.keys() - live.keys():  # Groups may list frozen parameters, which rows do not.
        planner.mismatch((*path, "state", name), "is in the checkpoint, but not in the optimizer", None)
    for name in live.keys() - saved.groups_of.keys():
        planner.mismatch((*path, "state", name), MISSING, None)
    skipped = left_out(planner, path, live)
    masters = planner.items.members(saved.other_params) if saved.other_params else {}
    for name, shards in flat.masters.items():
        if (part := part_for(name, path)) in masters and id(live[part]) not in skipped:
            planner.plan(shards, masters[part], FIXED)
    states = {name: one for name, one in saved.states.items() if name in live}
    for name in [name for name in states if id(live[name]) in skipped]:
        planner.mismatch(states.pop(name).path, "is for a parameter that was left out", None)
    rows = [_plan_row(planner, flat, row, states, masters) for row in flat.rows]
    groups, settings = [[live[part_for(name, path)] for name in names] for names in flat.names], []
    name_of = {id(parameter): name for name, parameter in live.items()}
    for index, (group, parameters) in enumerate(zip(real.param_groups, groups, strict=True)):
        found = {id(one): one for p in parameters for one in saved.groups_of.get(name_of[id(p)], ())}
        if not parameters and index < len(saved.groups) and not saved.names[index]:
            found[0] = saved.groups[index]
        place = (*path, "param_groups", index)
        settings.append(plan_group(planner, real, group, list(found.values()), place))
    loads = []
    if chosen := planner.hyperparameters:
        named: Any = SimpleNamespace(param_groups=[{"params": parameters} for parameters in groups])
        sources = sources_of(planner, [named], name_of, saved)
        loads = plan_settings(chosen, [real], sources, saved, by_position=False)

    def load() -> None:
        for load_row in rows:
            load_row()
        flat.forget_state()
        for group, own in zip(real.param_groups, settings, strict=True):
            settle_group(group, own)
        for one in loads:
            one()

    return load


def _plan_row(
    planner: BasePlanner, flat: FlatOptimizer, row: Row, states: dict[Part, Item], masters: dict[Part, Item]
) -> Callable[[], None]:
    """A parameter that has no saved state keeps what it has, which in a fresh optimizer is zeros."""
    by_key: dict[Part, dict[str, Item]] = {}
    for one in row.stretches:
        state = states.get(part_for(one.name, ()))
        if state and tag_of(state.node) not in MAPPINGS:
            planner.mismatch(state.path, "is no dict, and so does not fit a flat optimizer", None)
        elif state and not planner.contested(state):
            for key, member in planner.items.members(state).items():
                by_key.setdefault(key, {})[one.name] = member
    old, sizes = flat.real.state.get(row.master, {}), {one.name: one.shape for one in row.stretches}
    tensors, counters = {}, {}
    for part, members in by_key.items():
        name = max(members, key=lambda name: len(sizes[name]))
        key, member = key_for(part, ()), members[name]
        entry = planner.targets.entry(member) if member.node == TENSOR else None
        if entry is None or (
            _is_scalar(planner, member) and (sizes[name] or _is_counter(planner, part, states))
        ):
            counters[key] = [(one.path, planner.plan(ABSENT, one, HINT)) for one in members.values()]
            continue
        dtype, master = row.master.dtype, masters.get(part_for(name, ()))
        if master and planner.targets.entry(master).dtype != entry.dtype:  # As fp32 moments of bf16 masters.
            dtype = TORCH_DTYPES.get(entry.dtype, dtype)
        own = old.get(key)
        fits = torch.is_tensor(own) and (own.shape, own.dtype) == (row.master.shape, dtype)
        tensors[key] = own if fits else torch.zeros_like(row.master, dtype=dtype)
        for name, shards in flat.cut(row, tensors[key]).items():
            if name in members:
                planner.plan(shards, members[name], FIXED)

    def load() -> None:
        state = {key: tensors.get(key) for key in (key_for(part, ()) for part in by_key)}
        for key, planned in counters.items():
            values = [resolve(one) for _, one in planned]
            state[key] = values[0].clone() if torch.is_tensor(values[0]) else values[0]
            if len({one.item() if torch.is_tensor(one) else repr(one) for one in values}) > 1:
                planner.warnings.append(
                    f"{show(planned[0][0])} now stands for {len(values)} parameters that were saved with "
                    "different values, since the optimizer steps them as one"
                )
        flat.real.state.pop(row.master, None)
        flat.real.state.update({row.master: state} if state else {})

    return load


def _is_scalar(planner: BasePlanner, item: Item) -> bool:
    if item.node != TENSOR:
        return False
    entry = planner.targets.entry(item)
    return not entry.shape and not entry.shards


def _is_counter(planner: BasePlanner, key: Part, states: dict[Part, Item]) -> bool:
    """For a row of 0-dim parameters, whose moments look like counters: whether any state tells them apart."""
    for state in states.values():
        members = planner.items.members(state) if tag_of(state.node) in MAPPINGS else {}
        are_scalars = {part: _is_scalar(planner, one) for part, one in members.items() if one.node == TENSOR}
        if key in are_scalars and not all(are_scalars.values()):
            return are_scalars[key]
    return key in _TORCH_COUNTERS
