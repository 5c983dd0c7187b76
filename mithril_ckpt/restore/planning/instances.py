"""Plans the restore of dataclasses and namespaces, which are saved as their attributes."""

import copy
import dataclasses
from collections.abc import Mapping
from types import MemberDescriptorType
from typing import TYPE_CHECKING, Any

from mithril_ckpt.format.tree import MAPPINGS, label, malformed, show, tag_of
from mithril_ckpt.restore.planning.live_values import holds, is_data
from mithril_ckpt.restore.planning.planned import ABSENT, AfterRead, Mode, resolve
from mithril_ckpt.restore.planning.saved_items import Item
from mithril_ckpt.state.classes import fields_of, has_fields

if TYPE_CHECKING:
    from mithril_ckpt.restore.planning.values import ValuePlanner


def plan_instance(values: "ValuePlanner", live: Any, item: Item, mode: Mode) -> Any:
    """`item` is an instance, or the dict that an export made of one if `live` is an instance."""
    kind: Any = type(live)
    if tag_of(item.node) == "instance":
        saved, item = item, values.items.inner(item)
        if isinstance(live, Mapping) and not mode.hint:
            return values.plan(live, item, mode)
        kind = values.class_for(saved, live)
        if kind is None:
            return live if values.place else values.plan(None, item, mode)
    if tag_of(item.node) not in MAPPINGS or not has_fields(kind):
        raise malformed(item.path, f"it is no {kind.__name__}")
    same = type(live) is kind
    if not same and not mode.hint and holds(live, is_data):
        return values.mismatch(
            item.path, f"is a {type(live).__name__}, but a {kind.__name__} was saved", live
        )
    old, members = fields_of(live) if same else {}, values.items.members(item)
    added = {}
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if field.name not in members and (value := old.get(field.name, _default(field))) is not ABSENT:
            added[field.name] = value
            if holds(value, is_data) and not mode.hint:
                continue  # The mapping's plan makes that a mismatch.
            values.skipped.append(label((*item.path, field.name)))
            values.warnings.append(
                f"{show(item.path)} was saved without its field {field.name!r}, which stays as it is"
            )
        elif field.name not in members and field.init:
            return values.mismatch((*item.path, field.name), "is not in the checkpoint", live)
    planned = values.plan(dict(old), item, mode)
    frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    in_place = same and not frozen and values.may_change(live, mode)

    new: Any = kind.__new__

    def build() -> Any:
        instance = live if in_place else copy.copy(live) if same else new(kind)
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
