"""Plans the restore of optimizers, by parameter name, without a dummy step and without a cast."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from mithril_ckpt.format.manifest import Entry
from mithril_ckpt.format.tree import MAPPINGS, TENSOR, WRAPPERS, Part, Path, children, part_of, show, tag_of
from mithril_ckpt.restore.planning.live_values import key_for, part_for
from mithril_ckpt.restore.planning.load_guard import loading
from mithril_ckpt.restore.planning.load_hooks import keep_attributes
from mithril_ckpt.restore.planning.modules import unwrapped
from mithril_ckpt.restore.planning.planned import ABSENT, FIXED, HINT, AfterRead, Mode, resolve
from mithril_ckpt.restore.planning.saved_items import Item
from mithril_ckpt.restore.planning.values import ValuePlanner
from mithril_ckpt.state import optimizers
from mithril_ckpt.state.master_weights import OTHER_PARAMS, frozen
from mithril_ckpt.state.optimizers import NAME_KEYS
from mithril_ckpt.state.tensor_subclasses import is_wrapper
from mithril_ckpt.state.tensors import check_storable, is_dtensor, local_tensor

# In torch.optim these always have their parameter's shape, which lets a fresh optimizer check it.
_MOMENTS = frozenset(
    {"exp_avg", "exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "sum", "ax", "prev"}
)
_SCHEDULED = frozenset({"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"})
_STALE = object()
# State that tells torch's optimizers apart where their settings do not.
_TELLTALES = {
    "Adam": "exp_avg_sq",
    "AdamW": "exp_avg_sq",
    "RAdam": "exp_avg_sq",
    "Adamax": "exp_inf",
    "NAdam": "mu_product",
    "RMSprop": "square_avg",
    "Adadelta": "acc_delta",
    "Adagrad": "sum",
    "ASGD": "ax",
}


@dataclass
class _Saved:
    states: dict[Part, Item]
    groups: list[Item]
    names: list[list[Part]]
    rest: dict[Part, Item]
    other_params: Item | None
    # It was saved as a plain `state_dict`, with no knowledge of its parameters.
    is_plain: bool
    groups_of: dict[Part, list[Item]] = field(default_factory=lambda: defaultdict(list))


def _read(values: ValuePlanner, item: Item, live: Any) -> _Saved | None:
    mapping = unwrapped(values, item, live)
    if mapping is None:
        return None
    rest = values.items.members(mapping)
    states, groups = rest.pop("state", None), rest.pop("param_groups", None)
    if states and groups and tag_of(states.node) in MAPPINGS and tag_of(groups.node) == "list":
        if values.contested(states) or values.contested(groups):
            return None
        listed_groups, others = list(values.items.members(groups).values()), rest.pop(OTHER_PARAMS, None)
        saved = _Saved(
            values.items.members(states), listed_groups, [], rest, others, tag_of(item.node) not in WRAPPERS
        )
        for group in saved.groups:
            listed = values.items.members(group).get("params") if tag_of(group.node) in MAPPINGS else None
            if listed is None or tag_of(listed.node) not in ("list", "packed"):
                break
            if values.contested(group) or any(node != listed.node for _, node in listed.rivals):
                return values.mismatch(
                    group.path, "differed between ranks (save the optimizer in mc.Merged)", None
                )
            saved.names.append(_names(values, listed, sum(map(len, saved.names))))
            for name in saved.names[-1]:
                saved.groups_of[name].append(group)
        else:
            return saved
    return values.mismatch(item.path, "is an optimizer, but no optimizer's state was saved", None)


def _names(values: ValuePlanner, listed: Item, first: int) -> list[Part]:
    if listed.node[0] == "list":
        return list(map(part_of, children(listed.node, listed.path).values()))
    # A `state_dict()` that the user saved as plain data numbers its parameters in order.
    if listed.node[-1] is None:
        return list(range(first, first + values.targets.entry(listed, payload=True).shape[0] // 8))
    return list(values.plan(ABSENT, listed, HINT))


def _make(
    values: ValuePlanner, parameter: Any, group: Item, is_plain: bool, item: Item, entry: Entry
) -> torch.Tensor:
    """New state lives where its parameter does, and is sharded and ordered as it is unless it was not."""
    settings = children(group.node, group.path)
    if not is_lazy(parameter):
        if not is_wrapper(parameter):
            check_storable(local_tensor(parameter, item.path), item.path)
        follows = entry.shape == parameter.shape and bool(entry.shape or item.path[-1] != "step")
        if is_dtensor(parameter):
            follows = not entry.local and (follows or entry.dtensor or len(entry.shape) == parameter.ndim > 0)
        if follows:
            own_order = entry.own_order or entry.shape != parameter.shape
            own_order |= is_plain and settings.get("fused") is not True and values.targets.knows_order(item)
            return values.targets.make(item, entry, parameter.device, parameter, saved_order=own_order)
    if entry.shape:
        return values.targets.make(item, entry, parameter.device)
    on_device = entry.device != "cpu" or settings.get("fused") is True or settings.get("capturable") is True
    return values.targets.make(item, entry, parameter.device if on_device else torch.device("cpu"))


def _misfit(values: ValuePlanner, real: Optimizer, parameter: Any, state: Item) -> str | None:
    if not type(real).__module__.startswith("torch.optim."):
        return None
    if is_lazy(parameter) or tag_of(state.node) not in MAPPINGS:
        return None
    nodes, kind = children(state.node, state.path), type(real).__name__
    if nodes and kind in _TELLTALES and _TELLTALES[kind] not in nodes:
        return f"is of another kind of optimizer, without {kind}'s {_TELLTALES[kind]!r}"
    for key, node in nodes.items():
        if key in _MOMENTS and node == TENSOR:
            shape = values.items.saved.entry(state.rank, (*state.path, key)).shape
            if shape != parameter.shape:
                return f"is for a parameter of shape {shape}, but this one has {tuple(parameter.shape)}"
    return None


def _settings(
    values: ValuePlanner, real: Optimizer, live: dict[Any, Any], groups: list[Item], path: Path
) -> dict[Any, Any]:
    if not groups:
        return {}
    nodes = [{k: v for k, v in children(g.node, g.path).items() if k not in NAME_KEYS} for g in groups]
    if any(other != nodes[0] for other in nodes):
        return values.mismatch(path, "joins parameters that were saved with different settings", {})
    absent, unknown = _defaults(real) - nodes[0].keys(), nodes[0].keys() - live.keys() - _SCHEDULED
    if absent - {"differentiable"} and unknown:
        why = f"is of another kind of optimizer, with {sorted(absent)} and no {sorted(map(str, unknown))}"
        return values.mismatch(path, why, {})
    members = {key_for(part, path): member for part, member in values.items.members(groups[0]).items()}
    planned = {k: values.plan(live.get(k, ABSENT), v, HINT) for k, v in members.items() if k not in NAME_KEYS}
    # What the optimizer has noted in the group since, such as a step count, goes.
    return planned | dict.fromkeys(
        live.keys() - {*members, *NAME_KEYS, *_SCHEDULED, *_defaults(real)}, _STALE
    )


def _defaults(real: Optimizer) -> set[str]:
    return set(getattr(real, "defaults", ()))  # A wrapper may have none.


def _settle(group: dict[Any, Any], settings: dict[Any, Any]) -> dict[Any, Any]:
    """`group`, changed in place."""
    for key, value in _resolved(settings).items():
        if value is _STALE:
            group.pop(key, None)
        else:
            group[key] = value
    return group


def plan_optimizers(
    values: ValuePlanner, live: Any, parts: list[Any], item: Item, modules: list[tuple[Path, dict[int, str]]]
) -> Any:
    """`parts` is `[live]`, or the optimizers that it merges."""
    path, merged = item.path, optimizers.share_of(parts[0]) is not live
    saved = _read(values, item, live)
    if saved is None:
        return live
    reals = [real for part in parts for real in optimizers.unwrap(part)]
    if not merged and not _loads_plainly(live) and values.items.saved.read:
        _rehearse(values, live, reals, saved)
    parameters = optimizers.parameters_in(reals)
    values.targets.stepped += parameters
    names = [part_for(name, path) for name in optimizers.name_parameters(list(map(id, parameters)), modules)]
    if not saved.groups_of.keys() >= set(names):
        sizes = [len(group["params"]) for real in reals for group in real.param_groups]
        by_position = int in set(map(type, (*names, *saved.groups_of)))
        listed = [name for group in saved.names for name in group]
        if (by_position or values.are_renamed(names, listed)) and sizes == list(map(len, saved.names)):
            names = listed
        elif tag_of(item.node) == "merged" and not item.rivals:
            saved = _widen(values, saved, item, live)
    if not merged:
        fewer = sum(len(real.param_groups) for real in reals) < len(saved.groups)
        cure = " (add its group, or first restore alone the key that adds it)" if fewer else ""
        for name in saved.groups_of.keys() - set(names):
            values.mismatch(
                (*path, "state", name), f"is in the checkpoint, but not in the optimizer{cure}", None
            )
    name_of = dict(zip(map(id, parameters), names, strict=True))
    loads = [_plan_part(values, part, saved, name_of, path) for part in parts]
    if not merged and _has_moved_groups(reals, name_of, saved):
        values.warnings.append(
            f"{show(path)} has its parameter groups in another order than was saved. They got their own "
            "settings, but a scheduler goes by position: build the groups in the saved order."
        )
    by_name = dict(zip(names, parameters, strict=True))
    if saved.other_params:
        loads.insert(0, plan_other_params(values, by_name, saved.other_params))
    elif saved.is_plain or not values.items.saved.manifest(item.rank).revision:
        held = {one for _, own in modules for one in own}
        held |= frozen(reals) - {id(one) for name, one in by_name.items() if name in saved.states}
        unsaved = [name for name, one in by_name.items() if type(name) is int and id(one) not in held]
        if lacking := [name for name in unsaved if not values.targets.fills(by_name[name])]:
            values.warnings.append(
                f"{show(path)} steps {len(lacking)} tensors that this restore did not fill (the first is its "
                f"parameter {lacking[0]}), because they were not saved with it. If they are master weights, "
                "copy the model's weights into them now, or the next step will undo the restore."
            )

    def load() -> Any:
        for one in loads:
            one.get()
        return live

    return AfterRead(load)


def _has_moved_groups(reals: list[Optimizer], name_of: dict[int, Part], saved: _Saved) -> bool:
    firsts = [group["params"][:1] for real in reals for group in real.param_groups]
    is_scheduled = (
        "initial_lr" in children(saved.groups[0].node, saved.groups[0].path) if saved.groups else False
    )
    return is_scheduled and any(
        name_of[id(parameter)] not in names
        for first, names in zip(firsts, saved.names, strict=False)
        for parameter in first
    )


def _rehearse(values: ValuePlanner, live: Any, reals: list[Optimizer], saved: _Saved) -> None:
    """If the groups differ, shows the saved ones to the optimizer's own load, which may add or drop some."""
    groups = [group for real in reals for group in real.param_groups]
    if len(groups) == len(saved.names) and sum(len(g["params"]) for g in groups) == len(saved.groups_of):
        return
    read = values.read_now(*saved.groups, *saved.rest.values())
    given, numbers = read[: len(saved.groups)], count()
    for group, names in zip(given, saved.names, strict=True):
        if isinstance(group, dict):
            group["params"] = [next(numbers) for _ in names]
            group |= {"param_names": list(map(str, names))} if groups and "param_names" in groups[0] else {}
    state = dict(zip(saved.rest, read[len(given) :], strict=True)) | {"state": {}, "param_groups": given}
    keep_attributes(values.rehearsals, {id(one): one for one in (live, *reals)}.values())
    with suppress(Exception):  # Whatever it did to the groups, the plan judges them by their parameters.
        live.load_state_dict(state)


def plan_other_params(values: ValuePlanner, parameters: dict[Part, Any], item: Item) -> AfterRead:
    """Fills the tensors that were saved with an optimizer, since nothing else held them."""
    saved = {} if values.contested(item) else values.items.members(item)
    planned = [(p, values.plan(p, saved[name], FIXED)) for name, p in parameters.items() if name in saved]

    def load() -> None:
        for parameter, one in planned:
            if (value := resolve(one)) is not parameter:
                if is_lazy(parameter):
                    parameter.materialize(value.shape)
                with torch.no_grad():
                    parameter.copy_(value)

    return AfterRead(load)


def _widen(values: ValuePlanner, own: _Saved, item: Item, live: Any) -> _Saved:
    wide = _read(values, values.items.widened(item), live)
    if wide is None:
        return own
    wide.states = {
        name: state for name, state in wide.states.items() if name not in own.groups_of
    } | own.states
    wide.groups_of.update(own.groups_of)
    return wide


def _plan_part(
    values: ValuePlanner, part: Any, saved: _Saved, name_of: dict[int, Part], path: Path
) -> AfterRead:
    share = optimizers.share_of(part)
    if share is part:
        return _plan_one(values, part, saved, name_of, path)
    planned = _plan_one(values, share, saved, name_of, path)
    # ZeRO's own groups, which a scheduler reads, also cover parameters that are other ranks' to step.
    settings = []
    for index, group in enumerate(part.param_groups):
        found = {id(one): one for p in group["params"] for one in saved.groups_of.get(name_of[id(p)], ())}
        settings.append(_settings(values, part, group, list(found.values()), (*path, "param_groups", index)))

    def load() -> None:
        planned.get()
        optimizers.copy_settings(share, part)
        for group, own in zip(part.param_groups, settings, strict=True):
            _settle(group, own)

    return AfterRead(load)


def _plan_one(
    values: ValuePlanner, part: Any, saved: _Saved, name_of: dict[int, Part], path: Path
) -> AfterRead:
    reals, old = optimizers.unwrap(part), part.state_dict()
    if not reals or not optimizers.is_standard(old, len(optimizers.parameters_in(reals))):
        values.mismatch(path, f"is a {type(part).__name__}, whose state_dict is not in torch's form", None)
        return AfterRead(lambda: None)
    states, groups, owners = {}, [], {}
    live_groups = [(real, group) for real in reals for group in real.param_groups]
    for index, ((real, group), packed) in enumerate(zip(live_groups, old["param_groups"], strict=True)):
        sources: dict[int, Item] = {}
        for parameter, number in zip(group["params"], packed["params"], strict=True):
            name, kept = name_of[id(parameter)], old["state"].get(number, ABSENT)
            owners[number] = (real, parameter)
            found, state = saved.groups_of.get(name), saved.states.get(name)
            sources.update((id(source), source) for source in found or ())
            if not found:
                why = "is not in the checkpoint" + (
                    " (put its module in the state too)" if type(name) is int else ""
                )
                states[number] = values.mismatch((*path, "state", name), why, kept)
            elif state is not None:
                if misfit := _misfit(values, real, parameter, state):
                    states[number] = values.mismatch(state.path, misfit, kept)
                else:
                    mode = Mode(
                        hint=True,
                        make=partial(_make, values, parameter, found[0], saved.is_plain),
                        parameter=parameter,
                    )
                    states[number] = values.plan(kept, state, mode)
        if not group["params"] and index < len(saved.groups) and not saved.names[index]:
            sources[0] = saved.groups[index]
        groups.append(
            (packed, _settings(values, real, packed, list(sources.values()), (*path, "param_groups", index)))
        )
    others = {key: value for key, value in old["state"].items() if key not in owners}
    hints = {**old, "other_state": others}
    rest = {
        key_for(k, path): values.plan(hints.get(k, ABSENT), member, HINT) for k, member in saved.rest.items()
    }
    for key, member in saved.states.items():  # A plain `state_dict()` keeps these among the parameters'.
        if key not in saved.groups_of:
            states[key_for(key, path)] = values.plan(others.get(key, ABSENT), member, HINT)

    def load() -> None:
        whole = old | _resolved(rest)
        whole["state"] = _resolved(states) | whole.pop("other_state", {})
        whole["param_groups"] = [_settle(dict(packed), settings) for packed, settings in groups]
        if _loads_plainly(part):
            _install(part, whole, owners)
            return
        uncast = {number: dict(state) for number, state in whole["state"].items() if isinstance(state, dict)}
        loading(path, part.load_state_dict, whole, values.targets.guarded)
        for number, (real, parameter) in owners.items():
            for key, value in uncast.get(number, {}).items():
                now = real.state.get(parameter, {}).get(key)
                if (
                    torch.is_tensor(value)
                    and torch.is_tensor(now)
                    and value.dtype != now.dtype == parameter.dtype
                ):
                    real.state[parameter][key] = value  # Undoes the cast to the parameter's dtype.

    return AfterRead(load)


def _resolved(planned: dict[Any, Any]) -> dict[Any, Any]:
    pairs = ((key, resolve(value)) for key, value in planned.items())
    return {key: value for key, value in pairs if value is not ABSENT}


def _loads_plainly(part: Any) -> bool:
    return (
        type(part).load_state_dict is Optimizer.load_state_dict
        and optimizers.unwrap(part) == [part]
        and "load_state_dict" not in vars(part)
        and not part._optimizer_load_state_dict_pre_hooks
        and not part._optimizer_load_state_dict_post_hooks
    )


def _install(optimizer: Optimizer, whole: dict[Any, Any], owners: dict[int, tuple[Optimizer, Any]]) -> None:
    """What `load_state_dict` does, without its cast, which would copy the state and lose precision."""
    state: dict[Any, Any] = defaultdict(dict)
    state.update((owners[key][1] if key in owners else key, value) for key, value in whole["state"].items())
    for group, settings in zip(optimizer.param_groups, whole["param_groups"], strict=True):
        names = {key: group[key] for key in NAME_KEYS if key in group}
        group.clear()
        group.update(settings | names)
    optimizer.__setstate__({"state": state, "param_groups": optimizer.param_groups})
