"""States with their own rules for what a restore reads, for the adapters and for replica groups."""

from collections.abc import Mapping
from typing import Any

from mithril_ckpt.format.tree import MAPPINGS, SEQUENCES, Part, Path, label, show, tag_of
from mithril_ckpt.restore.planning.live_values import holds, is_data, is_owner, key_for, part_for
from mithril_ckpt.restore.planning.planned import HINT, AfterRead, Mode, resolve
from mithril_ckpt.restore.planning.planner import MISSING, BasePlanner
from mithril_ckpt.restore.planning.saved_items import Item

# At a top-level key or in a `Merged` dict, takes whatever was saved, as None does; but after a resize the
# lowest rank that has it speaks for all.
OWN_OR_FIRST: Any = object()
# At a top-level key, takes whatever rank 0 saved. No other rank need have saved that key.
RANK_0: Any = object()
# Wrappers that say nothing about whose value is inside.
_TRANSPARENT = ("object", "optimizer", "merged", "replicated")


class WithOptionalKey(dict[Any, Any]):
    """A state and one more key, which takes what was saved under it and otherwise stays None."""

    def __init__(self, state: Mapping[Any, Any], key: str) -> None:
        super().__init__({**state, key: None})
        self.key = key


class Selection(dict[Any, Any]):
    """A state that is filled as by `dcp.load`: saved members that its containers lack are not read.

    A key also matches its `str`, and a key that this rank did not save is taken from a rank that did. An
    empty dict takes whatever was saved, since that is how a fresh optimizer's state looks. So do an
    optimizer's `state_dict` and a module's extra state, whose members come and go in training.

    `partial` skips what the checkpoint lacks.
    """

    def __init__(self, state: Mapping[Any, Any], *, partial: bool = False) -> None:
        super().__init__(state)
        self.partial = partial


def plan_selection(planner: BasePlanner, state: Selection) -> AfterRead:
    selector, tops = _Selector(planner, state.partial), {}
    for key in state:
        if item := planner.items.top(part_for(key, ())) or planner.items.top(str(key)):
            tops[item.path[0]] = item
    selector.visit(state, tops, ())
    # Last, because new DTensors are sharded like the live ones that have been seen.
    for container, key, item in selector.wholes:
        selector.planned.append((container, key, _whole(planner, container[key], item)))

    def assign() -> None:
        for container, key, planned in selector.planned:
            if (value := resolve(planned)) is not container[key]:
                container[key] = value

    return AfterRead(assign)


def _whole(planner: BasePlanner, live: Any, item: Item) -> AfterRead:
    planned = planner.plan(live, item, HINT)
    return AfterRead(lambda: _unflattened(resolve(planned), live))


def _unflattened(value: Any, live: Any) -> Any:
    """`value`, with what `live` has and DCP did not save: empty dicts, and keys that are not text."""
    if isinstance(value, dict) and isinstance(live, dict):
        for key, member in live.items():
            if key not in value and str(key) in value:
                value[key] = value.pop(str(key))
            if key in value:
                _unflattened(value[key], member)
            elif _is_hollow(member):
                value[key] = member
    elif isinstance(value, list) and isinstance(live, list):
        for pair in zip(value, live, strict=False):
            _unflattened(*pair)
    return value


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, Mapping) and "state" in value and isinstance(value.get("param_groups"), list)


def _is_by_parameter(value: Any) -> bool:
    """As is what an optimizer's wrapper keeps beside that optimizer's `state_dict`."""
    return isinstance(value, dict) and not any(isinstance(key, str) for key in value)


def _is_branch(value: Any) -> bool:
    """A list of plain values is one value, and its length comes from the checkpoint."""
    if is_owner(value):
        return False
    if isinstance(value, list):
        return any(_is_branch(member) or holds(member, is_data) for member in value)
    return isinstance(value, Mapping) and bool(value)


def _is_hollow(value: Any) -> bool:
    """Whether it is nothing but empty dicts, which DCP leaves out of what it saves."""
    if isinstance(value, list):
        return bool(value) and all(map(_is_hollow, value))
    return isinstance(value, Mapping) and all(map(_is_hollow, value.values()))


class _Selector:
    def __init__(self, planner: BasePlanner, partial: bool) -> None:
        self._planner, self._items, self._partial = planner, planner.items, partial
        self.planned: list[tuple[Any, Any, Any]] = []
        self.wholes: list[tuple[Any, Any, Item]] = []

    def visit(self, container: Any, saved: dict[Part, Item], path: Path) -> None:
        by_text = {str(key_for(part, path)): item for part, item in saved.items()}
        wraps = isinstance(container, Mapping) and any(map(_is_optimizer, container.values()))
        if hasattr(container, "_metadata") and self._items.source_rank is not None:
            self._note_unread(container, by_text, path)
        for key, live in container.items() if isinstance(container, Mapping) else enumerate(container):
            own = (*path, part_for(key, path))
            item = saved.get(own[-1]) or by_text.get(str(key)) or self._elsewhere(own)
            if item is None:
                self._missing(live, own)
            elif (
                str(key).endswith("_extra_state")
                or self._is_same_optimizer(live, item)
                or (wraps and path and _is_by_parameter(live))
            ):
                self.wholes.append((container, key, item))
            elif _is_branch(live) and (branch := self._container(item)):
                if tag_of(branch.node) in MAPPINGS:
                    branch.pooled = 1  # Pipeline stages save different keys.
                self.visit(live, self._items.members(branch), branch.path)
            elif _is_hollow(live):
                self.wholes.append((container, key, item))
            else:
                self.planned.append((container, key, self._planner.plan(live, item, Mode())))

    def _note_unread(self, module_state: Any, saved: dict[str, Item], path: Path) -> None:
        if unread := sorted(saved.keys() - set(map(str, module_state))):
            self._planner.warnings.append(
                f"{show(path)} has no place for {len(unread)} of the values that its module saved, such as "
                f"{unread[0]!r}, so dcp.load leaves them out"
            )

    def _is_same_optimizer(self, live: Any, item: Item) -> bool:
        """Not so if it names other parameters than were saved, as a pipeline stage's may."""
        if not _is_optimizer(live):
            return False
        names = {name for group in live["param_groups"] for name in dict(group).get("params", ())}
        groups = self._members(self._members(item).get("param_groups")).values()
        lists = (self._members(self._members(group).get("params")) for group in groups)
        saved = sorted(str(one.node) for listed in lists for one in listed.values())
        return bool(groups) and (str not in map(type, names) or saved == sorted(map(str, names)))

    def _container(self, item: Item | None) -> Item | None:
        while item and tag_of(item.node) in _TRANSPARENT:
            item = self._items.inner(item)
        return item if item and tag_of(item.node) in MAPPINGS | SEQUENCES else None

    def _members(self, item: Item | None) -> dict[Part, Item]:
        return self._items.members(container) if (container := self._container(item)) else {}

    def _elsewhere(self, path: Path) -> Item | None:
        found = (self._items.locate(rank, path) for rank in self._items.saved.representatives)
        return next(filter(None, found), None)

    def _missing(self, live: Any, path: Path) -> None:
        if _is_hollow(live):
            return
        if self._partial:
            self._planner.skipped.append(label(path))
        else:
            self._planner.mismatch(path, MISSING, None)
