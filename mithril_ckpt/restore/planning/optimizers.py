"""Plans the restore of optimizers, by parameter name, without a dummy step and in the saved dtypes."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from mithril_ckpt.format.manifest import Entry
from mithril_ckpt.format.tree import MAPPINGS, TENSOR, WRAPPERS, Part, Path, children, part_of, show, tag_of
from mithril_ckpt.restore.planning.hyperparameters import Hyperparameters, Source
from mithril_ckpt.restore.planning.live_values import key_for, part_for
from mithril_ckpt.restore.planning.load_guard import loading
from mithril_ckpt.restore.planning.load_hooks import keep_attributes
from mithril_ckpt.restore.planning.modules import unwrapped
from mithril_ckpt.restore.planning.parameter_names import as_saved, left_out
from mithril_ckpt.restore.planning.planned import ABSENT, FIXED, HINT, AfterRead, Mode, resolve, resolve_all
from mithril_ckpt.restore.planning.planner import MISSING, BasePlanner
from mithril_ckpt.restore.planning.saved_items import Item
from mithril_ckpt.restore.planning.setting_values import SCHEDULED
from mithril_ckpt.state import optimizers
from mithril_ckpt.state.optimizers import NAME_KEYS, OTHER_PARAMS, frozen
from mithril_ckpt.state.tensor_subclasses import is_wrapper
from mithril_ckpt.state.tensors import check_storable, is_dtensor, local_tensor

# In torch.optim these always have their parameter's shape, which lets a fresh optimizer check it.
_MOMENTS = frozenset(
    {"exp_avg", "exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "sum", "ax", "prev"}
)
_STALE = object()
# State that tells torch's optimizers apart where their settings do not.
_TELLTALES = dict.fromkeys(("Adam", "AdamW", "RAdam"), "exp_avg_sq") | {"Adamax": "exp_inf", "ASGD": "ax"}
_TELLTALES |= {"NAdam": "mu_product", "RMSprop": "square_avg", "Adadelta": "acc_delta", "Adagrad": "sum"}
# The state that a setting needs from the first step on. SGD makes its momentum when it finds none.
_NEEDS = {"amsgrad": "max_exp_avg_sq", "centered": "grad_avg", "momentum": "momentum_buffer"}


_Load = Callable[[], None]


@dataclass
class _Saved:
    """An optimizer's saved state. `rest` is what it has beside `state` and `param_groups`."""

    path: Path
    states: dict[Part, Item]
    groups: list[Item]
    other_params: Item | None
    rest: dict[Part, Item]
    # It was saved as a plain `state_dict`, with no knowledge of its parameters.
    is_plain: bool
    names: list[list[Part]] = field(default_factory=list)  # Of each group's parameters.
    groups_of: dict[Part, list[Item]] = field(default_factory=lambda: defaultdict(list))
    left_out: set[int] = field(default_factory=set)  # The ids of the parameters that keep their own values.


def read_optimizer(planner: BasePlanner, item: Item, live: Any) -> _Saved | None:
    if (mapping := unwrapped(planner, item, live)) is None:
        return None
    members, rest = planner.items.members, planner.items.members(mapping)
    states, groups = rest.pop("state", None), rest.pop("param_groups", None)
    if states and groups and tag_of(states.node) in MAPPINGS and tag_of(groups.node) == "list":
        if planner.contested(states) or planner.contested(groups):
            return None
        in_order, is_plain = list(members(groups).values()), tag_of(item.node) not in WRAPPERS
        saved = _Saved(item.path, members(states), in_order, rest.pop(OTHER_PARAMS, None), rest, is_plain)
        for group in saved.groups:
            listed = members(group).get("params") if tag_of(group.node) in MAPPINGS else None
            if listed is None or tag_of(listed.node) not in ("list", "packed"):
                break
            if planner.contested(group) or any(node != listed.node for _, node in listed.rivals):
                why = "differed between ranks (save the optimizer in mc.Merged)"
                return planner.mismatch(group.path, why, None)
            saved.names.append(_names(planner, listed, sum(map(len, saved.names))))
            for name in saved.names[-1]:
                saved.groups_of[name].append(group)
        else:
            return saved
    return planner.mismatch(item.path, "is an optimizer, but no optimizer's state was saved", None)


def _names(planner: BasePlanner, listed: Item, first: int) -> list[Part]:
    if listed.node[0] == "list":
        return list(map(part_of, children(listed.node, listed.path).values()))
    # A `state_dict()` that the user saved as plain data numbers its parameters in order.
    if listed.node[-1] is None:
        return list(range(first, first + planner.targets.entry(listed, payload=True).shape[0] // 8))
    return list(planner.plan(ABSENT, listed, HINT))


def _make(
    planner: BasePlanner, parameter: Any, settings: dict[Any, Any], is_plain: bool, item: Item, entry: Entry
) -> torch.Tensor:
    """New state lives where its parameter does, and is sharded and ordered as it is unless it was not."""
    make = partial(
        planner.targets.make, item, entry, dtype=planner.targets.state_dtype(parameter, item, entry)
    )
    if not is_lazy(parameter):
        if not is_wrapper(parameter):
            check_storable(local_tensor(parameter, item.path), item.path)
        follows = entry.shape == parameter.shape and bool(entry.shape or item.path[-1] != "step")
        if is_dtensor(parameter):
            follows = not entry.local and (follows or entry.dtensor or len(entry.shape) == parameter.ndim > 0)
        if follows:
            own_order = entry.own_order or entry.shape != parameter.shape
            own_order |= is_plain and settings.get("fused") is not True and planner.targets.knows_order(item)
            return make(parameter.device, parameter, saved_order=own_order)
    if entry.shape:
        return make(parameter.device)
    on_device = entry.device != "cpu" or settings.get("fused") is True or settings.get("capturable") is True
    return make(parameter.device if on_device else torch.device("cpu"))


def _misfit(
    planner: BasePlanner, real: Optimizer, parameter: Any, state: Item, kept: dict[Any, Any]
) -> str | None:
    """`kept` has the script's settings, if they are to stay."""
    if not type(real).__module__.startswith("torch.optim."):
        return None
    if is_lazy(parameter) or tag_of(state.node) not in MAPPINGS:
        return None
    nodes, kind = children(state.node, state.path), type(real).__name__
    if nodes and kind in _TELLTALES and _TELLTALES[kind] not in nodes:
        return f"is of another kind of optimizer, without {kind}'s {_TELLTALES[kind]!r}"
    for key, node in nodes.items():
        if key in _MOMENTS and node == TENSOR:
            shape = planner.items.saved.entry(state.rank, (*state.path, key)).shape
            if shape != parameter.shape:
                return f"is for a parameter of shape {shape}, but this one has {tuple(parameter.shape)}"
    for setting, key in _NEEDS.items() if nodes and kind != "SGD" else ():
        if kept.get(setting) and key not in nodes:
            return f"has no {key!r}, which the script's {setting}={kept[setting]} needs"
    return None


def plan_group(
    planner: BasePlanner, real: Optimizer, live: dict[Any, Any], groups: list[Item], path: Path
) -> dict[Any, Any]:
    if not groups:
        return {}
    nodes = [{k: v for k, v in children(g.node, g.path).items() if k not in NAME_KEYS} for g in groups]
    if any(other != nodes[0] for other in nodes):
        return planner.mismatch(path, "joins parameters that were saved with different settings", {})
    defaults = set(getattr(real, "defaults", ()))  # A wrapper may have none.
    absent, unknown = defaults - nodes[0].keys(), nodes[0].keys() - live.keys() - SCHEDULED
    if absent - {"differentiable"} and unknown:
        why = f"is of another kind of optimizer, with {sorted(absent)} and no {sorted(map(str, unknown))}"
        return planner.mismatch(path, why, {})
    members = {key_for(part, path): member for part, member in planner.items.members(groups[0]).items()}
    planned = {k: planner.plan(live.get(k, ABSENT), members[k], HINT) for k in members if k not in NAME_KEYS}
    # What the optimizer has noted in the group since, such as a step count, goes.
    stale = live.keys() - {*members, *NAME_KEYS, *SCHEDULED, *defaults}
    return planned | dict.fromkeys(stale, _STALE)


def settle_group(group: dict[Any, Any], settings: dict[Any, Any]) -> dict[Any, Any]:
    """`group`, changed in place."""
    for key, value in resolve_all(settings).items():
        if value is _STALE:
            group.pop(key, None)
        else:
            group[key] = value
    return group


def plan_optimizers(planner: BasePlanner, live: Any, parts: list[Any], item: Item) -> Any:
    """`parts` is `[live]`, or the optimizers that it merges."""
    path, merged = item.path, optimizers.share_of(parts[0]) is not live
    saved, modules = read_optimizer(planner, item, live), planner.parameter_names
    if saved is None:
        return live
    reals = [real for part in parts for real in optimizers.unwrap(part)]
    if chosen := planner.hyperparameters:
        for real in reals:
            chosen.look_at(real)  # Before a rehearsal can load anything.
    if not merged and not _loads_plainly(live) and planner.items.saved.read:
        _rehearse(planner, live, reals, saved)
    parameters = optimizers.parameters_in(reals)
    planner.targets.stepped += parameters
    names = [part_for(name, path) for name in optimizers.name_parameters(list(map(id, parameters)), modules)]
    if not saved.groups_of.keys() >= set(names):
        sizes = [len(group["params"]) for real in reals for group in real.param_groups]
        by_position = int in set(map(type, (*names, *saved.groups_of)))
        listed = [name for group in saved.names for name in group]
        if not planner.strict:  # Equal numbers prove little where a layer may have taken another's place.
            by_position &= not any(type(name) is not int and name in saved.groups_of for name in names)
        if (by_position or planner.are_renamed(names, listed)) and sizes == list(map(len, saved.names)):
            names = listed
        elif tag_of(item.node) == "merged" and not item.rivals:
            saved = _widen(planner, saved, item, live)
        if not saved.groups_of.keys() >= set(names):
            names = as_saved(planner, path, list(map(id, parameters)), names, list(saved.groups_of))
    if not merged:
        fewer = sum(len(real.param_groups) for real in reals) < len(saved.groups)
        cure = " (add its group, or first restore alone the key that adds it)" if fewer else ""
        for name in saved.groups_of.keys() - set(names):
            why = f"is in the checkpoint, but not in the optimizer{cure}"
            planner.mismatch((*path, "state", name), why, None)
    name_of = dict(zip(map(id, parameters), names, strict=True))
    by_name = dict(zip(names, parameters, strict=True))
    loads = [plan_other_params(planner, by_name, saved.other_params)] if saved.other_params else []
    saved.left_out = left_out(planner, path, by_name)
    loads += [_plan_part(planner, part, saved, name_of) for part in parts]
    sources = sources_of(planner, reals, name_of, saved)
    is_reordered = not merged and _is_reordered(sources, len(saved.groups))
    if chosen:
        loads += plan_settings(chosen, reals, sources, saved, by_position=is_reordered or len(reals) > 1)
    if is_reordered:
        planner.warnings.append(
            f"{show(path)} has its parameter groups in another order than was saved. They got their own "
            "settings, but a scheduler goes by position: build the groups in the saved order."
        )
    if not saved.other_params and (saved.is_plain or not planner.items.saved.manifest(item.rank).revision):
        held = {one for _, own in modules for one in own}
        held |= frozen(reals) - {id(one) for name, one in by_name.items() if name in saved.states}
        unsaved = [name for name, one in by_name.items() if type(name) is int and id(one) not in held]
        if lacking := [name for name in unsaved if not planner.targets.fills(by_name[name])]:
            planner.warnings.append(
                f"{show(path)} steps {len(lacking)} tensors that this restore did not fill (the first is its "
                f"parameter {lacking[0]}), because they were not saved with it. If they are master weights, "
                "copy the model's weights into them now, or the next step will undo the restore."
            )

    def load() -> Any:
        for one in loads:
            one()
        return live

    return AfterRead(load)


def sources_of(
    planner: BasePlanner, reals: list[Optimizer], name_of: dict[int, Part], saved: _Saved
) -> list[Source | None]:
    """For each live group, the saved one that gives it its settings."""
    sources: list[Source | None] = []
    for index, group in enumerate(group for real in reals for group in real.param_groups):
        found = next((one for p in group["params"] for one in saved.groups_of.get(name_of[id(p)], ())), None)
        if not group["params"] and index < len(saved.groups) and not saved.names[index]:
            found = saved.groups[index]
        if found is None or (*saved.path, "param_groups", index) in planner.mismatches:
            sources.append(None)
            continue
        position = int(found.path[-1])  # type: ignore[arg-type]
        record = planner.items.saved.manifest(found.rank).first_settings_of(saved.path, position)
        sources.append(Source(position, record, "initial_lr" in children(found.node, found.path)))
    return sources


def _is_reordered(sources: list[Source | None], saved_groups: int) -> bool:
    """Whether scheduled groups have changed places, with none added or removed."""
    positions = [source.position for source in sources if source and source.is_scheduled]
    are_all = len(sources) == saved_groups and sorted(positions) == list(range(saved_groups))
    return are_all and positions != sorted(positions)


def plan_settings(
    chosen: Hyperparameters,
    reals: list[Optimizer],
    sources: list[Source | None],
    saved: _Saved,
    *,
    by_position: bool,
) -> list[_Load]:
    """With `by_position`, the saved positions say nothing about those in a scheduler's lists."""
    loads, remaining = [], iter(sources)
    for real in reals:
        own = list(islice(remaining, len(real.param_groups)))
        count = len({group.path for group in saved.groups})
        if by_position:
            own, count = [one and one._replace(position=at) for at, one in enumerate(own)], len(own)
        loads.append(chosen.plan(saved.path, real, own, count))
    return loads


def _rehearse(planner: BasePlanner, live: Any, reals: list[Optimizer], saved: _Saved) -> None:
    """If the groups differ, shows the saved ones to the optimizer's own load, which may add or drop some."""
    groups = [group for real in reals for group in real.param_groups]
    if len(groups) == len(saved.names) and sum(len(g["params"]) for g in groups) == len(saved.groups_of):
        return
    read = planner.read_now(*saved.groups, *saved.rest.values())
    given, numbers = read[: len(saved.groups)], count()
    for group, names in zip(given, saved.names, strict=True):
        if isinstance(group, dict):
            group["params"] = [next(numbers) for _ in names]
            group |= {"param_names": list(map(str, names))} if groups and "param_names" in groups[0] else {}
    state = dict(zip(saved.rest, read[len(given) :], strict=True)) | {"state": {}, "param_groups": given}
    keep_attributes(planner.rehearsals, {id(one): one for one in (live, *reals)}.values())
    with suppress(Exception):  # Whatever it did to the groups, the plan judges them by their parameters.
        live.load_state_dict(state)


def plan_other_params(planner: BasePlanner, parameters: dict[Part, Any], item: Item) -> _Load:
    """Fills the tensors that were saved with an optimizer, since nothing else held them."""
    saved = {} if planner.contested(item) else planner.items.members(item)
    planned = [(p, planner.plan(p, saved[name], FIXED)) for name, p in parameters.items() if name in saved]

    def load() -> None:
        for parameter, one in planned:
            if (value := resolve(one)) is not parameter:
                if is_lazy(parameter):
                    parameter.materialize(value.shape)
                with torch.no_grad():
                    parameter.copy_(value)

    return load


def _widen(planner: BasePlanner, own: _Saved, item: Item, live: Any) -> _Saved:
    wide = read_optimizer(planner, planner.items.widened(item), live)
    if wide is None:
        return own
    wide.states = {name: one for name, one in wide.states.items() if name not in own.groups_of} | own.states
    wide.groups_of.update(own.groups_of)
    return wide


def _plan_part(planner: BasePlanner, part: Any, saved: _Saved, name_of: dict[int, Part]) -> _Load:
    share, path = optimizers.share_of(part), saved.path
    if share is part:
        return _plan_one(planner, part, saved, name_of)
    load_share = _plan_one(planner, share, saved, name_of)
    # ZeRO's own groups, which a scheduler reads, also cover parameters that are other ranks' to step.
    settings = []
    for index, group in enumerate(part.param_groups):
        found = {id(one): one for p in group["params"] for one in saved.groups_of.get(name_of[id(p)], ())}
        settings.append(
            plan_group(planner, part, group, list(found.values()), (*path, "param_groups", index))
        )

    def load() -> None:
        load_share()
        optimizers.copy_settings(share, part)
        for group, own in zip(part.param_groups, settings, strict=True):
            settle_group(group, own)

    return load


def _plan_one(planner: BasePlanner, part: Any, saved: _Saved, name_of: dict[int, Part]) -> _Load:
    reals, old, path = optimizers.unwrap(part), part.state_dict(), saved.path
    if not reals or not optimizers.is_standard(old, len(optimizers.parameters_in(reals))):
        planner.mismatch(path, f"is a {type(part).__name__}, whose state_dict is not in torch's form", None)
        return lambda: None
    states, groups, owners = {}, [], {}
    live_groups = [(real, group) for real in reals for group in real.param_groups]
    for index, ((real, group), packed) in enumerate(zip(live_groups, old["param_groups"], strict=True)):
        sources: dict[int, Item] = {}
        script = group if planner.hyperparameters and planner.hyperparameters.is_live else {}
        for parameter, number in zip(group["params"], packed["params"], strict=True):
            name, kept = name_of[id(parameter)], old["state"].get(number, ABSENT)
            owners[number] = (real, parameter)
            found, state = saved.groups_of.get(name), saved.states.get(name)
            sources.update((id(source), source) for source in found or ())
            if not found:
                why = f"{MISSING} (put its module in the state too)" if type(name) is int else MISSING
                states[number] = planner.mismatch((*path, "state", name), why, kept)
            elif state is not None and (misfit := _misfit(planner, real, parameter, state, script)):
                states[number] = planner.mismatch(state.path, misfit, kept)
            elif state is not None and id(parameter) in saved.left_out:
                states[number] = planner.mismatch(state.path, "is for a parameter that was left out", kept)
            elif state is not None:
                placing = children(found[0].node, found[0].path) | script
                make = partial(_make, planner, parameter, placing, saved.is_plain)
                states[number] = planner.plan(kept, state, Mode(hint=True, make=make, parameter=parameter))
        if not group["params"] and index < len(saved.groups) and not saved.names[index]:
            sources[0] = saved.groups[index]
        settings = plan_group(planner, real, packed, list(sources.values()), (*path, "param_groups", index))
        groups.append((packed, settings))
    others = {key: value for key, value in old["state"].items() if key not in owners}
    hints = {**old, "other_state": others}
    rest = {key_for(k, path): planner.plan(hints.get(k, ABSENT), one, HINT) for k, one in saved.rest.items()}
    for key, member in saved.states.items():  # A plain `state_dict()` keeps these among the parameters'.
        if key not in saved.groups_of:
            states[key_for(key, path)] = planner.plan(others.get(key, ABSENT), member, HINT)

    def load() -> None:
        whole = old | resolve_all(rest)
        whole["state"] = resolve_all(states) | whole.pop("other_state", {})
        whole["param_groups"] = [settle_group(dict(packed), settings) for packed, settings in groups]
        if _loads_plainly(part):
            _install(part, whole, owners)
            return
        uncast = {number: dict(state) for number, state in whole["state"].items() if isinstance(state, dict)}
        loading(path, part.load_state_dict, whole, planner.targets.guarded)
        for number, (real, parameter) in owners.items():
            for key, value in uncast.get(number, {}).items():
                now = real.state.get(parameter, {}).get(key)
                are_tensors = torch.is_tensor(value) and torch.is_tensor(now)
                if are_tensors and value.dtype != now.dtype == parameter.dtype:
                    real.state[parameter][key] = value  # Undoes the cast to the parameter's dtype.

    return load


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


def in_torch_form(planned: Any) -> Any:
    """`Optimizer.load_state_dict` looks in `state` for what belongs to no parameter too."""
    loaded = resolve(planned)
    with suppress(KeyError, TypeError, AttributeError):
        names = {name for group in loaded["param_groups"] for name in group["params"]}
        if not names.isdisjoint(loaded["other_state"]):
            return loaded
        numbers = set(range(len(names)))
        if any(isinstance(one, dict) and one.keys() >= numbers for one in loaded["other_state"].values()):
            _renumber(loaded)  # A table there goes by the parameters' numbers, which must stay.
        loaded["state"].update(loaded.pop("other_state"))
    return loaded


def _renumber(optimizer: dict[str, Any]) -> None:
    numbers: dict[Any, int] = {}
    for group in optimizer["param_groups"]:
        group["params"] = [numbers.setdefault(name, len(numbers)) for name in group["params"]]
    optimizer["state"] = {numbers[name]: state for name, state in optimizer["state"].items()}
