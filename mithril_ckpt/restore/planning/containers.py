"""Plans the restore of dicts, sequences, and the dataclasses and namespaces that are saved as a dict."""

import copy
import dataclasses
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Mapping
from functools import partial
from types import MemberDescriptorType
from typing import Any

import torch

from mithril_ckpt.format.tree import MAPPINGS, label, malformed, show, tag_of
from mithril_ckpt.restore.planning.live_values import holds, is_data, is_in_use, part_for
from mithril_ckpt.restore.planning.modules import excused_keys
from mithril_ckpt.restore.planning.planned import ABSENT, FIXED, AfterRead, Mode, resolve, resolve_all
from mithril_ckpt.restore.planning.planner import MISSING, UNEXPECTED, BasePlanner
from mithril_ckpt.restore.planning.saved_items import Item
from mithril_ckpt.state.classes import fields_of, has_fields
from mithril_ckpt.state.modules import as_named_in, metadata_of, without_wrappers
from mithril_ckpt.state.plain_values import decode_whole
from mithril_ckpt.state.tree import DICT_CLASSES, FACTORIES


def plan_mapping(planner: BasePlanner, live: Any, item: Item, mode: Mode) -> AfterRead:
    node, path, plan = item.node, item.path, planner.plan
    members = planner.items.members(item)
    old = live if isinstance(live, Mapping) else {}
    # A module's state_dict inside another object's is held to its keys and shapes.
    of_module = mode.hint and hasattr(old, "_metadata")
    excused = excused_keys(planner, mode.owner, old, item) if of_module else ()
    if id(old) in planner.kept_hints:
        old = {key: v.detach().clone() if torch.is_tensor(v) else v for key, v in old.items()}
    keys: list[Any] = list(members)
    if not set(map(type, keys)) <= {str, int}:
        keys = [planner.key_for(part, path, next(iter(old), None)) for part in members]
    if path in planner.mismatches:
        return AfterRead(lambda: live)
    keys = as_named_in(old, keys) if of_module else keys
    planned = {}
    for key, member in zip(keys, members.values(), strict=True):
        value = old.get(key, ABSENT)
        if key in excused:
            planned[key] = plan(value, member, mode._replace(module=True))
        elif of_module and value is ABSENT:
            planner.mismatch(member.path, UNEXPECTED, None)
        else:
            planned[key] = plan(value, member, FIXED if of_module and torch.is_tensor(value) else mode)
    if of_module or not mode.hint:
        for key in old.keys() - planned.keys():
            if key not in excused and holds(old[key], is_data):
                planned[key] = planner.mismatch((*path, part_for(key, path)), MISSING, old[key])
    kind: Any = DICT_CLASSES[node[0]]
    result = old if type(old) is kind and old is live and planner.may_change(old, mode) else kind()
    if kind is defaultdict and result is not live:
        name = node[3] if len(node) > 3 and type(node[3]) is str else ""
        result.default_factory = getattr(live, "default_factory", None) or FACTORIES.get(name)
    metadata = decode_whole(node[3], path) if kind is OrderedDict and len(node) > 3 else None
    if of_module and isinstance(metadata, dict):
        saved = {without_wrappers(str(name)): one for name, one in metadata.items()}
        for name in metadata_of(live).keys() - metadata.keys():
            if (bare := without_wrappers(str(name))) in saved:
                metadata[name] = saved[bare]

    def build() -> Any:
        values = resolve_all(planned)
        result.clear()
        for key, value in values.items():
            result[key] = value
        if metadata is not None:
            result._metadata = metadata
        return result

    return AfterRead(build)


def plan_sequence(planner: BasePlanner, live: Any, item: Item, mode: Mode) -> AfterRead:
    node, path = item.node, item.path
    members = planner.items.members(item)
    old = list(live) if isinstance(live, list | tuple | deque) else []
    hints = old + [ABSENT] * (len(members) - len(old))
    planned = [planner.plan(hint, one, mode) for hint, one in zip(hints, members.values(), strict=False)]
    if not mode.hint and holds(extra := old[len(members) :], is_in_use):
        planned += planner.mismatch(path, f"has {len(old)} members, but {len(members)} were saved", extra)
    make = _maker(live, item, len(members))
    same = type(live) is list if node[0] == "list" else type(live) is deque and [live.maxlen] == node[2:]
    in_place = same and planner.may_change(live, mode)

    def build() -> Any:
        values = [None if value is ABSENT else value for value in map(resolve, planned)]
        if not in_place:
            return make(values)
        live.clear()
        live.extend(values)
        return live

    return AfterRead(build)


def _maker(live: Any, item: Item, length: int) -> Callable[[list[Any]], Any]:
    """A class is never found by its name: a named tuple takes the live value's class, or gets a new one."""
    tag, _, *details = item.node
    make: Callable[[list[Any]], Any] = tuple if tag == "tuple" else list
    try:
        if tag == "deque":
            make = partial(deque, maxlen=details[0])
        elif tag == "namedtuple":
            name, fields = details
            same = hasattr(live, "_make") and list(live._fields) == fields
            kind: Any = type(live) if same else namedtuple(name, fields, rename=True)
            make = kind._make
        make([None] * length)
    except (IndexError, TypeError, ValueError, OverflowError, SyntaxError) as error:
        raise malformed(item.path, error) from None
    return make


def plan_instance(planner: BasePlanner, live: Any, item: Item, mode: Mode) -> Any:
    """`item` is an instance, or the dict that an export made of one if `live` is an instance."""
    kind: Any = type(live)
    if tag_of(item.node) == "instance":
        saved, item = item, planner.items.inner(item)
        if isinstance(live, Mapping) and not mode.hint:
            return planner.plan(live, item, mode)
        kind = planner.class_for(saved, live)
        if kind is None:
            return live if planner.place else planner.plan(None, item, mode)
    if tag_of(item.node) not in MAPPINGS or not has_fields(kind):
        raise malformed(item.path, f"it is no {kind.__name__}")
    same = type(live) is kind
    if not same and not mode.hint and holds(live, is_data):
        why = f"is a {type(live).__name__}, but a {kind.__name__} was saved"
        return planner.mismatch(item.path, why, live)
    old, members = fields_of(live) if same else {}, planner.items.members(item)
    added = {}
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if field.name not in members and (value := old.get(field.name, _default(field))) is not ABSENT:
            added[field.name] = value
            if holds(value, is_data) and not mode.hint:
                continue  # The mapping's plan makes that a mismatch.
            why = f"was saved without its field {field.name!r}, which stays as it is"
            planner.skipped.append(label((*item.path, field.name)))
            planner.warnings.append(f"{show(item.path)} {why}")
        elif field.name not in members and field.init:
            return planner.mismatch((*item.path, field.name), MISSING, live)
    planned = planner.plan(dict(old), item, mode)
    frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    in_place = same and not frozen and planner.may_change(live, mode)

    def build() -> Any:
        instance = live if in_place else copy.copy(live) if same else kind.__new__(kind)
        fields = added | resolve(planned)
        for name in old.keys() - fields.keys():
            object.__delattr__(instance, name)
        for name, value in fields.items():
            # Past `__setattr__` and properties, whose work is already in the saved values.
            if isinstance(getattr(kind, str(name), None), MemberDescriptorType):
                object.__setattr__(instance, name, value)
            else:
                vars(instance)[name] = value
        return instance

    return AfterRead(build)


def _default(field: "dataclasses.Field[Any]") -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return ABSENT if field.default is dataclasses.MISSING else field.default
