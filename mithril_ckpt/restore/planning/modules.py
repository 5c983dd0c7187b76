"""Plans the restore of modules, and of their gradients."""

from collections import OrderedDict
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from mithril_ckpt.errors import UnsupportedState
from mithril_ckpt.format.models import decode_models
from mithril_ckpt.format.tree import MAPPINGS, TENSOR, WRAPPERS, Part, Path, label, malformed, show, tag_of
from mithril_ckpt.restore.planning.live_values import part_for
from mithril_ckpt.restore.planning.load_guard import loading
from mithril_ckpt.restore.planning.load_hooks import keep_module
from mithril_ckpt.restore.planning.planned import ABSENT, FIXED, HINT, AfterRead, Mode, resolve
from mithril_ckpt.restore.planning.planner import MISSING, UNEXPECTED, BasePlanner
from mithril_ckpt.restore.planning.saved_items import Item
from mithril_ckpt.restore.planning.targets import difference, dtype_difference
from mithril_ckpt.state.markers import undeclared
from mithril_ckpt.state.modules import (
    ModuleSurvey,
    as_named_in,
    metadata_of,
    named_modules,
    parameters_of,
    state_dict_of,
)
from mithril_ckpt.state.optimizers import unheld
from mithril_ckpt.state.plain_values import decode_whole
from mithril_ckpt.state.shards import Shards
from mithril_ckpt.state.tensor_subclasses import is_wrapper
from mithril_ckpt.state.tensors import TORCH_DTYPES, is_dtensor

Partitions = dict[int, Shards]  # By id of an empty parameter, what is filled in its place.
_RESIZABLE = Mode(hint=True, module=True)
_UNTIED = (
    "is tied to another weight here, but was imported with values of its own (give it a Parameter of its "
    "own first, as from_pretrained does)"
)
# In the key of a bitsandbytes value that is JSON in a tensor, whose length depends on the weights.
_BNB_SETTINGS = ".weight.quant_state.bitsandbytes__"


def unwrapped(planner: BasePlanner, item: Item, live: Any) -> Item | None:
    """The mapping inside an item's wrappers; None, with the mismatch noted, if there is none to use."""
    while not planner.contested(item):
        tag = tag_of(item.node)
        if tag in MAPPINGS:
            return item
        if tag not in WRAPPERS:
            planner.mismatch(item.path, f"is a {type(live).__name__}, but no state_dict was saved", None)
            break
        item = planner.items.inner(item)
    return None


def members_for(
    planner: BasePlanner, live: Any, item: Item, wanted: set[Part]
) -> tuple[Item | None, dict[Part, Item]]:
    """The `unwrapped` mapping and its members, with other ranks' stages if this rank's lack a wanted key."""
    mapping = unwrapped(planner, item, live)
    saved = planner.items.members(mapping) if mapping else {}
    if mapping and tag_of(item.node) == "merged" and not wanted <= saved.keys() and not item.rivals:
        mapping = planner.items.inner(planner.items.widened(item))
        saved = planner.items.members(mapping) | saved
    return mapping, saved


def _metadata(item: Item) -> dict[Any, Any]:
    found = {}
    for node in (*(rival for _, rival in item.rivals), item.node):
        if tag_of(node) == "ordered" and len(node) > 3:
            metadata = decode_whole(node[3], item.path)
            if not isinstance(metadata, dict) or not all(isinstance(one, dict) for one in metadata.values()):
                raise malformed(item.path, "its _metadata is not a dict of dicts")
            found.update(metadata)
    return found


def plan_modules(
    planner: BasePlanner, live: Any, modules: list[Module], item: Item, partitions: Partitions | None = None
) -> AfterRead:
    """`Merged` stages take only their own keys."""
    loaders = [_ModuleLoader(planner, module, item.path, None, partitions) for module in modules]
    mapping, saved = members_for(planner, live, item, set().union(*(loader.state for loader in loaders)))
    if mapping:
        for loader in loaders:
            loader.plan(mapping, saved, is_stage=not isinstance(undeclared(live), Module))

    def load() -> Any:
        for loader in loaders if mapping else ():
            loader.load()
        return live

    names = {one: name for each in reversed(loaders) for one, name in each.names.items()}
    planner.parameter_names.append((item.path, names))
    return AfterRead(load)


def plan_base_only(planner: BasePlanner, live: Any, item: Item) -> Any:
    if planner.items.lacks_bytes(item) and (mapping := unwrapped(planner, item, live)):
        state = _ModuleLoader(planner, live.model, item.path).state
        for part, child in planner.items.members(mapping).items():
            if planner.items.lacks_bytes(child):
                planner.plan(state.get(part), child, FIXED)
    return live


def plan_gradients(planner: BasePlanner, live: Any, item: Item) -> Any:
    mapping = unwrapped(planner, item, live)
    if mapping is None:
        return live
    saved = planner.items.members(mapping)
    gradients: list[tuple[torch.nn.Parameter, Any]] = []
    parameters = parameters_of(live.model)
    parts = [part_for(name, item.path) for name in parameters]
    if planner.are_renamed(parts, list(saved)):
        parts = list(saved)
    for part, parameter in zip(parts, parameters.values(), strict=True):
        child = saved.pop(part, None)
        if child is None:
            planner.mismatch((*item.path, part), MISSING, None)
        elif planner.contested(child):
            continue
        elif child.node is None or tag_of(child.node) == "composite":
            gradients.append((parameter, planner.plan(None, child, HINT)))
        elif child.node != TENSOR or is_lazy(parameter):
            planner.mismatch(child.path, "is no gradient of this parameter", None)
        else:
            entry, gradient = planner.targets.entry(child), parameter.grad
            dtype = getattr(parameter, "grad_dtype", parameter.dtype) or TORCH_DTYPES.get(entry.dtype)
            if why := difference(
                torch.empty(parameter.shape, dtype=dtype, device="meta"), entry, planner.targets.cast
            ):
                planner.mismatch(child.path, why, None)
                continue
            usable = (
                gradient is not None and gradient.dtype == dtype and not difference(gradient, entry, True)
            )
            if not usable or not planner.targets.fill(gradient, child, entry, tied=False):
                gradient = planner.targets.make(child, entry, parameter.device, parameter, dtype=dtype)
            gradients.append((parameter, gradient))
    for part in saved:
        planner.mismatch((*item.path, part), UNEXPECTED, None)

    def assign() -> Any:
        for parameter, gradient in gradients:
            parameter.grad = resolve(gradient)
        return live

    return AfterRead(assign)


def excused_keys(planner: BasePlanner, owner: Any, hint: Mapping[Any, Any], item: Item) -> set[Any]:
    """The keys of `hint`, the state of one of `owner`'s modules, that its load hooks let differ."""
    members = planner.items.members(item)
    saved = dict(zip(as_named_in(hint, members), members.values(), strict=True))
    if saved.keys() == hint.keys() and all(fits(planner, hint[key], one) for key, one in saved.items()):
        return set()
    module = _source_of(hint, _modules_of(owner), item.path)
    if module is None or not (survey := ModuleSurvey(module)).hooked:
        return set()
    loader = _ModuleLoader(planner, module, item.path, hint)
    judged = loader.judge(item, {survey.canonical(key): one for key, one in saved.items()}, False)
    free = {part for part in judged if (*item.path, part) not in planner.mismatches}
    free |= {key for key in map(survey.canonical, saved.keys() & hint.keys()) if loader.is_free(key)}
    return {key for key in (*saved, *hint) if survey.canonical(key) in free}


def _modules_of(owner: Any) -> list[torch.nn.Module]:
    """Those among its attributes, or in short lists and dicts there. A long one is a data set."""
    found = list(getattr(owner, "__dict__", {}).values())
    for one in found[:]:
        if type(one) in (dict, list, tuple) and len(one) <= 256:
            found += one.values() if type(one) is dict else one
    return [one for one in found if issubclass(type(one), torch.nn.Module)]


def _source_of(hint: Mapping[Any, Any], modules: list[Module], path: Path) -> Module | None:
    """Of the modules with its keys, such as a student and a teacher, the one that has most of its memory."""
    tensors = {key: value for key, value in hint.items() if torch.is_tensor(value)}
    states = ((module, state_dict_of(module, path)) for module in modules)
    held = {m: list(filter(torch.is_tensor, own.values())) for m, own in states if own.keys() == hint.keys()}
    return min(held, key=lambda module: len(unheld(tensors, held[module])), default=None)


def _layer_of(part: Part) -> str:
    return str(part).rpartition(".")[0]


def fits(planner: BasePlanner, live: Any, item: Item) -> bool:
    if item.node != TENSOR or not torch.is_tensor(live) or is_lazy(live):
        return True
    return not difference(live, planner.targets.entry(item), planner.targets.cast)


class _ModuleLoader:
    """One module's restore. Its tables are keyed by canonical name."""

    def __init__(
        self,
        planner: BasePlanner,
        module: Module,
        path: Path,
        hint: Mapping[Any, Any] | None = None,
        partitions: Partitions | None = None,
    ) -> None:
        self._planner, self._module, self._path, self._survey = planner, module, path, ModuleSurvey(module)
        state, canonical = hint or state_dict_of(module, path), self._survey.canonical
        self._keys = {part_for(canonical(raw), path): raw for raw in state}
        self.state = {part: state[raw] for part, raw in self._keys.items()}
        ids = {part: self._survey.tensor_id(part, one) for part, one in self.state.items() if partitions}
        self._shards = {
            part: partitions[one] for part, one in ids.items() if partitions and one in partitions
        }
        self.names = self._survey.parameter_names
        self._metadata = dict(metadata_of(state))
        self._planned: dict[Part, Any] = {}
        self._plain = self._survey.loads_plainly
        self._misfits: set[str] = set()  # The layers whose own load did not take what was saved.

    def judge(self, mapping: Item, saved: dict[Part, Item], is_stage: bool) -> set[Part]:
        """The keys that do not match, and on which the module's own load has had its say."""
        self._mapping, can_read = mapping, self._planner.items.saved.read
        doubts = self._doubts(saved, is_stage) if self._survey.hooked and can_read else set()
        if not doubts or self._rehearse(saved, doubts):
            return doubts
        self._misfits = set(map(_layer_of, doubts))
        return set()

    def plan(self, mapping: Item, saved: dict[Part, Item], is_stage: bool) -> None:
        planner, judged = self._planner, self.judge(mapping, saved, is_stage)
        for part in saved:
            if part in judged:
                if (*self._path, part) not in planner.mismatches:
                    self._planned[part] = planner.plan(ABSENT, saved[part], HINT)
                self._plain = False
            elif part not in self.state and not is_stage:
                planner.mismatch((*self._path, part), UNEXPECTED, None)
        wrongly_tied = self._wrongly_tied(mapping)
        for part, value in self.state.items():
            if part in wrongly_tied:
                self._planned[part] = planner.mismatch((*self._path, part), _UNTIED, value)
            elif part not in judged:
                self._planned[part] = self._plan_one(part, value, saved)

    def _wrongly_tied(self, mapping: Item) -> set[str]:
        """The weights that an import found to differ from those that they are tied to here."""
        models, members = (
            decode_models(self._planner.items.saved.manifest(mapping.rank).models),
            self._survey.members,
        )
        if not (untied := {name for model in models if model.path == self._path for name in model.untied}):
            return set()
        others = {member.tensor_id for name, member in members.items() if name not in untied}
        return {name for name in untied if name in members and members[name].tensor_id in others}

    def _plan_one(self, part: Part, value: Any, saved: dict[Part, Item]) -> Any:
        member, child = self._survey.members.get(part), saved.get(part)
        if child is None and self._twin_was_saved(part, saved):
            return value
        if child is None:
            return self._planner.mismatch((*self._path, part), MISSING, value)
        if part in self._shards:
            self._planner.plan(self._shards[part], child, FIXED)
            return value
        planned = self._planner.plan(value, child, _RESIZABLE if self.is_free(part) else FIXED)
        # With nothing to do but copy each tensor onto itself, load_state_dict would only cost time.
        in_place = planned is value or (child.node != TENSOR and is_wrapper(value) and not self.is_free(part))
        self._plain = self._plain and in_place and member is not None and member.tensor_id == id(value)
        return planned

    def is_free(self, part: Part) -> bool:
        """Whether the checkpoint decides its shape."""
        if member := self._survey.members.get(part):
            return member.resizable and _layer_of(part) not in self._misfits
        name = f".{part}"
        return name.endswith("_extra_state") or _BNB_SETTINGS in name or not torch.is_tensor(self.state[part])

    def _twin_was_saved(self, part: Part, saved: dict[Part, Item]) -> bool:
        """An imported safetensors file has a tied tensor under one of its names only."""
        members = self._survey.members
        own = members.get(part)
        return bool(own and any(key in saved for key, m in members.items() if m.tensor_id == own.tensor_id))

    def _doubts(self, saved: dict[Part, Item], is_stage: bool) -> set[Part]:
        """The keys that do not match, though a hook might see to that. A stage knows only its own layers."""
        layers = set(map(_layer_of, self.state)) | {p[:-1] for p in self._survey.hooked}
        doubts = {p for p in saved.keys() - self.state.keys() if not is_stage or _layer_of(p) in layers}
        for part, value in self.state.items():
            child = saved.get(part)
            if child is None:
                if not self._twin_was_saved(part, saved):
                    doubts.add(part)
            elif (
                part not in self._shards and not self.is_free(part) and not fits(self._planner, value, child)
            ):
                doubts.add(part)
        hooked = tuple(self._survey.hooked)
        return {part for part in doubts if isinstance(part, str) and part.startswith(hooked)}

    def _rehearse(self, saved: dict[Part, Item], doubts: set[Part]) -> bool:
        """Whether the module's own load takes those keys. What it then still lacks or refuses is noted."""
        planner, module, survey = self._planner, self._module, self._survey
        scope = tuple(p for p in survey.hooked if any(str(part).startswith(p) for part in doubts))
        own = state_dict_of(module, self._path)  # Not the hint's values, which the load would copy in.
        state = {part: own[raw] for part, raw in self._keys.items() if part not in doubts}
        for part, value in self.state.items():
            if is_dtensor(value):
                planner.targets.add_example((*self._path, part), value)
        in_scope = {p for p in saved.keys() & state.keys() - self._shards.keys() if str(p).startswith(scope)}
        read = [
            p for p in saved if p in doubts or (p in in_scope and not planner.items.lacks_bytes(saved[p]))
        ]
        staged = planner.read_now(*(saved[part] for part in read))
        lazy = {part for part, value in state.items() if is_lazy(value)}
        state |= {part: one for part, one in zip(read, staged, strict=True) if part not in lazy}
        # The hooks must see an old layer's version as it was saved, even if that is none.
        versions = _metadata(self._mapping)
        for raw in self._metadata:
            if f"{survey.canonical(raw)}.".lstrip(".").startswith(scope):
                self._metadata[raw] = {}
        self._metadata |= {survey.raw(name): one for name, one in versions.items() if isinstance(name, str)}
        with ExitStack() as undo:
            keep_module(undo, module, tuple(survey.hooked))
            try:
                missing, unexpected = self._call(state, guard=False)
                after = {survey.canonical(k): v for k, v in state_dict_of(module, self._path).items()}
            except Exception:
                return False
            planner.rehearsals.push(undo.pop_all())
        self.names = ModuleSurvey(module).parameter_names
        planner.renamed |= (doubts - saved.keys()) - set(missing)
        refused = dict.fromkeys(missing, MISSING) | dict.fromkeys(unexpected, UNEXPECTED)
        for part in [p for p in saved if p in doubts and p in after]:  # torch casts unasked.
            if saved[part].node == TENSOR and torch.is_tensor(after[part]):
                entry = planner.targets.entry(saved[part])
                if why := dtype_difference(after[part].dtype, entry, planner.targets.cast):
                    planner.mismatch(saved[part].path, why, None)
        for key, why in refused.items():
            path = (*self._path, key)
            if survey.overrides_load:  # It has chosen to go on without them.
                planner.skipped.append(label(path))
                planner.warnings.append(f"{show(path)} {why}; the module's own load let that pass")
            else:
                planner.mismatch(path, why, None)
        return True

    def _call(self, state: dict[Part, Any], guard: bool) -> tuple[list[Any], list[Any]]:
        """Loads, and gives the keys that the module missed and those that it did not take."""
        module, survey, versions = self._module, self._survey, _metadata(self._mapping)
        scales = _load_bnb_scales(module, state)
        keys = {part: self._keys.get(part) or survey.raw(part) for part in state if part not in scales}
        given: Any = OrderedDict((key, _detached(state[part])) for part, key in keys.items())
        given._metadata = {k: versions.get(survey.canonical(k), v) for k, v in self._metadata.items()}
        guarded = self._planner.targets.guarded if guard and survey.has_own_loader else ()
        filled = {id(given[key]) for part, key in keys.items() if id(state[part]) in guarded}
        found: list[Any] = []
        if survey.overrides_load:
            if not guard:
                module.register_load_state_dict_post_hook(lambda _, keys: found.append(keys))  # Undone later.
            loading(self._path, module.load_state_dict, given, filled)
        else:  # A module may save keys that it will not load, or the reverse, and so fail a strict load.
            found.append(loading(self._path, partial(module.load_state_dict, strict=False), given, filled))
        missing, unexpected = ([survey.canonical(k) for keys in found for k in keys[side]] for side in (0, 1))
        return [key for key in missing if key in self.state or key not in survey.members], unexpected

    def load(self) -> None:
        state = {part: resolve(value) for part, value in self._planned.items()}
        if self._plain:
            return
        _, unexpected = self._call(state, guard=True)
        now = state_dict_of(self._module, self._path) if unexpected else {}
        for key in unexpected:
            if key not in state or not _equal(now.get(self._keys.get(key)), state[key]):
                raise UnsupportedState(
                    f"{show(self._path)} saves {key!r} but does not load it, so the restore is incomplete; "
                    "give the module a load hook that takes it"
                )


def _detached(value: Any) -> Any:
    return value.detach() if type(value) is torch.nn.Parameter else value


def _equal(live: Any, saved: Any) -> bool:
    if torch.is_tensor(live) and torch.is_tensor(saved):
        return live.shape == saved.shape and bool(torch.isclose(live, saved, 0, 0, equal_nan=True).all())
    return type(live) is type(saved) and bool(live == saved)


def _load_bnb_scales(root: Module, state: dict[Any, Any]) -> set[str]:
    """bitsandbytes' 4-bit layers put their weight's scales in their `state_dict`, but cannot load them.

    Gives each such layer its saved scales, and returns their keys. `state` has canonical keys.
    """
    owners = {key.partition(_BNB_SETTINGS)[0] for key in (f".{key}" for key in state) if _BNB_SETTINGS in key}
    taken: set[str] = set()
    for name, module in named_modules(root, "", set()) if owners else ():
        weight: Any = module._parameters.get("weight") if name in owners else None
        if getattr(weight, "quant_state", None) is not None:
            prefix = f"{name}.weight."[1:]
            scales = {key: value for key, value in state.items() if str(key).startswith(prefix)}
            taken.update(scales)
            weight.quant_state = type(weight.quant_state).from_dict(scales, device=weight.device)
            module.quant_state = weight.quant_state
    return taken
