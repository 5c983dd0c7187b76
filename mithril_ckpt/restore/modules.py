"""Plans the restore of modules and of their gradients."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from mithril_ckpt.format.tree import MAPPINGS, TENSOR, WRAPPERS, Part, Path, malformed, show, tag_of
from mithril_ckpt.restore.items import Item
from mithril_ckpt.restore.later import FIXED, HINT, Later, Mode, resolve
from mithril_ckpt.restore.live import part_for
from mithril_ckpt.restore.targets import difference
from mithril_ckpt.restore.values import Values
from mithril_ckpt.state.leaves import TORCH_DTYPES, decode_whole
from mithril_ckpt.state.modules import Survey, metadata_of, parameters_of, state_dict_of

_RESIZABLE = Mode(hint=True, module=True)


def unwrapped(values: Values, item: Item, live: Any) -> Item | None:
    """The mapping inside an item's wrappers; None, with the mismatch noted, if there is none to use."""
    while not values.contested(item):
        tag = tag_of(item.node)
        if tag in MAPPINGS:
            return item
        if tag not in WRAPPERS:
            values.mismatch(item.path, f"is a {type(live).__name__}, but no state_dict was saved", None)
            break
        item = values.items.inner(item)
    return None


def loading(path: Path, load: Callable[[Any], object], state: Any) -> None:
    try:
        with torch.no_grad():
            load(state)
    except Exception as error:
        error.add_note(
            f"This came from {show(path)}.load_state_dict, during a restore that is now incomplete."
        )
        raise


def _metadata(item: Item) -> dict[Any, Any]:
    found = {}
    for node in (*(rival for _, rival in item.rivals), item.node):
        if tag_of(node) == "ordered" and len(node) > 3:
            metadata = decode_whole(node[3], item.path)
            if not isinstance(metadata, dict) or not all(isinstance(one, dict) for one in metadata.values()):
                raise malformed(item.path, "its _metadata is not a dict of dicts")
            found.update(metadata)
    return found


def _twin_was_saved(survey: Survey, tensor_id: int, saved: dict[Part, Item]) -> bool:
    """An imported safetensors file has a tied tensor under one of its names only."""
    return any(key in saved for key, member in survey.members.items() if member.tensor_id == tensor_id)


def plan_modules(values: Values, live: Any, modules: list[Module], item: Item) -> tuple[Any, dict[int, str]]:
    """Also gives the canonical name of each parameter. `Merged` stages take only their own keys."""
    path = item.path
    states = [state_dict_of(module, path) for module in modules]
    surveys = [Survey(module) for module in modules]
    names = {one: name for survey in reversed(surveys) for one, name in survey.parameter_names.items()}
    mapping = unwrapped(values, item, live)
    if mapping is None:
        return live, names
    saved = values.items.members(mapping)
    keys = [list(map(survey.canonical, state)) for survey, state in zip(surveys, states, strict=True)]
    parts = [[part_for(key, path) for key in own] for own in keys]
    wanted: set[Part] = set().union(*parts)
    if tag_of(item.node) == "merged" and not wanted <= saved.keys() and not item.rivals:
        mapping = values.items.inner(values.items.widened(item))
        saved = values.items.members(mapping) | saved
    if isinstance(live, Module):
        for part in saved:
            if part not in wanted:
                values.mismatch((*path, part), "is in the checkpoint, but not in the module", None)
    loads = []
    for module, state, survey, own_keys, own_parts in zip(modules, states, surveys, keys, parts, strict=True):
        planned, plain = {}, survey.loads_plainly
        for (raw, value), key, part in zip(state.items(), own_keys, own_parts, strict=True):
            member, child = survey.members.get(key), saved.get(part)
            if child is None and member and _twin_was_saved(survey, member.tensor_id, saved):
                planned[raw] = value
                continue
            if child is None:
                planned[raw] = values.mismatch((*path, part), "is not in the checkpoint", value)
                continue
            free = member.resizable if member else isinstance(key, str) and key.endswith("_extra_state")
            planned[raw] = values.plan(
                value, child, _RESIZABLE if free or not torch.is_tensor(value) else FIXED
            )
            plain = plain and planned[raw] is value and member is not None and member.tensor_id == id(value)
        # With nothing to do but copy each tensor onto itself, load_state_dict would only cost time.
        if not plain:
            versions = _metadata(mapping)
            metadata = {k: versions.get(survey.canonical(k), v) for k, v in metadata_of(state).items()}
            loads.append((module, planned, metadata))

    def load() -> Any:
        for module, planned, metadata in loads:
            state: Any = OrderedDict((key, resolve(value)) for key, value in planned.items())
            state._metadata = metadata
            loading(path, module.load_state_dict, state)
        return live

    return Later(load), names


def plan_gradients(values: Values, live: Any, item: Item) -> Any:
    mapping = unwrapped(values, item, live)
    if mapping is None:
        return live
    saved = values.items.members(mapping)
    gradients: list[tuple[torch.nn.Parameter, Any]] = []
    for name, parameter in parameters_of(live.model).items():
        part = part_for(name, item.path)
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

    return Later(assign)
