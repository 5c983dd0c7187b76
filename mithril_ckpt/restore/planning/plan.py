"""From a live state and a saved one to the bytes to read, and to what happens once they have landed.

A plan is usually made in one pass. It is made again if that pass found live values that share memory, or met
a DTensor too late to shard another like it.
"""

import gc
from collections.abc import Callable, Collection, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch.nn import Module

from mithril_ckpt.errors import Damaged, InvalidArgument, StateMismatch, warn
from mithril_ckpt.format.byte_runs import Runs
from mithril_ckpt.format.tree import Path, label, show, tag_of
from mithril_ckpt.restore.planning.hyperparameters import Hyperparameters
from mithril_ckpt.restore.planning.live_base import DIFFERS, Comparison, compare
from mithril_ckpt.restore.planning.live_values import holds, part_for
from mithril_ckpt.restore.planning.parameter_names import note_new_modules
from mithril_ckpt.restore.planning.planned import AfterRead, Mode, resolve
from mithril_ckpt.restore.planning.planner import MISSING, NO_EXAMPLE
from mithril_ckpt.restore.planning.saved_items import Item, Items
from mithril_ckpt.restore.planning.selection import (
    OWN_OR_FIRST,
    RANK_0,
    Selection,
    WithOptionalKey,
    plan_selection,
)
from mithril_ckpt.restore.planning.targets import CASTABLE
from mithril_ckpt.restore.planning.values import ValuePlanner
from mithril_ckpt.restore.saved_state import SavedState
from mithril_ckpt.state.classes import Classes, cure_for, short_name
from mithril_ckpt.state.markers import FrozenBase, Merged
from mithril_ckpt.state.optimizers import OTHER_PARAMS
from mithril_ckpt.state.place import Place
from mithril_ckpt.state.walk import check_is_dict

_SHOWN = 8


class RestorePlan:
    """Nothing is written until the bytes of `reads` land in `targets`; a plan may simply be dropped."""

    def __init__(self, planner: ValuePlanner, complete: Callable[[], Any]) -> None:
        self.targets: list[Any] = planner.targets.tensors
        self.reads: dict[int, Runs] = planner.targets.reads.tables()
        self.common = planner.targets.common  # Targets that `reads` fill only in part.
        self.skipped: list[str] = planner.skipped + list(map(label, planner.mismatches))
        self.classless = planner.classless
        self._planner, self._complete = planner, complete
        self.base = Comparison([], [], {})  # If any rank's has residues, call `note_faults` before reading.
        self.strict = True

    def note_faults(self, faults: dict[Path, str]) -> None:
        """Takes what `live_base.settle` made of all ranks' residues."""
        if faults and self.strict:
            raise _refusal(faults)
        if faults := {path: why for path, why in faults.items() if label(path) not in self.skipped}:
            self.skipped += map(label, faults)
            self._planner.warnings.append(f"strict=False left out what does not match: {_mismatches(faults)}")

    def finish(self) -> Any:
        """Call once, after every run has landed."""
        self._planner.targets.settle()
        result = self._complete()
        for action in self._planner.last:
            action()
        if overflowed := self._planner.targets.overflowed():
            warn(
                f"cast=True overflowed on finite values in {_paths(overflowed)}, since they are "
                "too large for the live dtype. Give those tensors a dtype with more range, such as bfloat16."
            )
        chosen = self._planner.hyperparameters
        for message in self._planner.warnings + (chosen.warnings if chosen else []):
            warn(message)
        return result


class _LoadPlanner(ValuePlanner):
    """Gives an object's state as its `state_dict` did, for a `load_state_dict` that takes no other key."""

    def plan(self, live: Any, item: Item, mode: Mode) -> Any:
        planned = super().plan(live, item, mode)
        if type(planned) is not AfterRead or tag_of(item.node) != "object" or item.node[2:] != [OTHER_PARAMS]:
            return planned
        self.warnings.append(
            f"{show(item.path)} steps tensors that are not in its state_dict, so mc.load leaves them out. "
            "mc.load_into fills them."
        )

        def without() -> Any:
            state = resolve(planned)
            if isinstance(state, dict):
                state.pop(OTHER_PARAMS, None)
            return state

        return AfterRead(without)


@contextmanager
def _planning() -> Iterator[None]:
    # A plan makes a few objects per tensor and no cycle, and each full collection walks all of torch.
    collecting = gc.isenabled()
    gc.disable()
    try:
        with torch.inference_mode(False):  # Or new optimizer state could never be updated.
            yield
    except RecursionError:
        raise Damaged("a manifest's values nest too deep to be read; use another step") from None
    finally:
        if collecting:
            gc.enable()


@_planning()
def plan_restore(
    state: MutableMapping[Any, Any],
    saved: SavedState,
    place: Place,
    *,
    source_rank: int | None,
    strict: bool = True,
    cast: bool = False,
    hyperparameters: Hyperparameters | None = None,
    stand_in: bool = False,
    namesake: int | None = None,
) -> RestorePlan:
    """Plan an in-place restore of the keys in `state`.

    `source_rank` is the saved rank whose private values this rank takes, or None after a resize. A
    `stand_in` takes another replica's values, and so leaves its `PerRank` and `RNG` values alone.
    After a resize those come from the saved rank `namesake`, by default the one with this rank's number.
    """
    check_is_dict(state, MutableMapping)
    yielding: set[Path] = set()
    shared: set[Path] = set()
    classes = Classes(state)
    examples: dict[Any, Any] = {}
    saved.reader = place.local_rank, len(place.ranks)
    namesake = place.rank if namesake is None else namesake
    while True:
        examples_known = bool(examples)
        planner = ValuePlanner(Items(saved, source_rank), place, stand_in, namesake)
        planner.strict, planner.hyperparameters = strict, hyperparameters
        planner.targets.yielding, planner.classes = yielding, classes
        planner.targets.shared, planner.targets.examples = shared, examples
        planner.targets.share, planner.targets.cast = saved.share, cast
        with planner.rehearsals:
            complete = _plan_state(planner, state)
        overlapping = planner.targets.overlapping()
        # A DTensor that would have served as an example may come later in the state.
        late = not examples_known and bool(examples) and NO_EXAMPLE in planner.mismatches.values()
        if planner.targets.usurpers <= yielding and overlapping <= shared and not late:
            break
        yielding |= planner.targets.usurpers
        shared |= overlapping
    base = compare(saved, () if strict and planner.mismatches else planner.targets.bases)
    planner.mismatches |= dict.fromkeys(base.differing, DIFFERS)
    if strict and planner.mismatches:
        raise _refusal(planner.mismatches)
    planner.warnings += _restore_warnings(planner, place)
    plan = RestorePlan(planner, complete)
    plan.base, plan.strict = base, strict
    return plan


def _refusal(mismatches: dict[Path, str]) -> StateMismatch:
    cure = "Build the state as it was saved"
    if DIFFERS in mismatches.values():
        cure = "Load the base that the run was trained with before the restore"
    return StateMismatch(
        f"the state does not match the checkpoint, and nothing was written: {_mismatches(mismatches)}. "
        f"{cure}, or give restore or load_into strict=False to leave those values as they are"
    )


def _plan_state(planner: ValuePlanner, state: MutableMapping[Any, Any]) -> Callable[[], None]:
    planned, mode, items = {}, Mode(), planner.items
    selected = plan_selection(planner, state) if isinstance(state, Selection) else None
    # Another value may be a view of a module, as a "best so far" is. Planned after the module, it leaves that
    # memory alone at once. Planned before, it would come out right too, but only in a second pass.
    for key, live in () if selected else sorted(state.items(), key=lambda pair: not _has_module(pair[1])):
        part = part_for(key, ())
        if item := items.locate(0, (part,)) if live is RANK_0 else items.top(part):
            if live is OWN_OR_FIRST or live is RANK_0:
                live, item.rivals = None, ()
            planned[key] = planner.plan(live, item, mode)
        else:
            planner.mismatch((part,), _no_such_key(items), None)
            note_new_modules(planner, live, (part,))
    if isinstance(state, WithOptionalKey):
        for path in [path for path in planner.mismatches if path[0] == state.key]:
            del planner.mismatches[path]
            planned.pop(state.key, None)
    for plan in planner.waiting:
        plan()

    def complete() -> None:
        resolve(selected)
        for key in [key for key in state if key in planned]:
            state[key] = resolve(planned[key])

    return complete


def _has_module(live: Any) -> bool:
    return holds(live, lambda value: isinstance(value, Module | Merged | FrozenBase), depth=2)


@_planning()
def plan_load(saved: SavedState, keys: Sequence[Any] | None) -> RestorePlan:
    """Plan `mc.load`: `finish()` returns plain data and whole CPU tensors."""
    if isinstance(keys, str | bytes):
        raise InvalidArgument(f"keys is a list of top-level keys; write keys=[{keys!r}]")
    items = Items(saved, None)
    planner = _LoadPlanner(items, None)
    planned, mode = {}, Mode()
    for part in items.all_keys() if keys is None else [part_for(key, ()) for key in keys]:
        if (item := items.top(part)) is None:
            raise StateMismatch(f"{show((part,))} {_no_such_key(items)}")
        planned[planner.key_for(part, (), None)] = planner.plan(None, item, mode)
    planner.warnings += _load_warnings(planner)
    return RestorePlan(planner, lambda: {key: resolve(one) for key, one in planned.items()})


def _some(lines: Collection[str], separator: str = ", ") -> str:
    more = [f"and {len(lines) - _SHOWN} more"] if len(lines) > _SHOWN else []
    return separator.join([*list(lines)[:_SHOWN], *more])


def _paths(paths: Collection[Path]) -> str:
    return _some(dict.fromkeys(map(show, paths)))


def _mismatches(mismatches: dict[Path, str]) -> str:
    differing = [path for path, why in mismatches.items() if why == DIFFERS]  # A wrong base has hundreds.
    lines = [f"{show(path)} {why}" for path, why in mismatches.items() if why != DIFFERS]
    castable = sum(CASTABLE in line for line in lines)
    cure = f" (cast=True converts floating dtypes, and so mends {castable} of these)" if castable else ""
    lines = [line.replace(CASTABLE, "") for line in lines]
    others = f" (and so do {_paths(differing[1:])})" if differing[1:] else ""
    return _some([f"{show(path)} {DIFFERS}{others}" for path in differing[:1]] + lines, "; ") + cure


def _no_such_key(items: Items) -> str:
    keys = list(map(repr, islice(items.saved.manifest(items.source_rank or 0).top, _SHOWN + 1)))
    listed = ", ".join(keys if len(keys) <= _SHOWN else [*keys[:_SHOWN], "..."])
    return f"{MISSING}, which has {listed or 'no keys'}"


def _restore_warnings(plan: ValuePlanner, place: Place) -> Iterator[str]:
    saved = plan.items.saved.world
    if plan.mismatches:
        none = "" if plan.targets.tensors else ", and loaded no tensor"
        yield f"strict=False left out what does not match{none}: {_mismatches(plan.mismatches)}"
    if plan.others_left:
        yield (
            f"{saved} ranks saved {_paths(plan.others_left)}, and there are now {place.world}: the values "
            "of the ranks that are gone were left out"
        )
    if plan.unsaved:
        yield f"rank {place.rank} saved no {_paths(plan.unsaved)}, and keeps what it has"
    if plan.spread_out:
        yield (
            f"{_paths(plan.spread_out)} is private to each rank here, but the checkpoint has one value, as "
            f"an imported one does: all {place.world} ranks got it. Leave its key out to keep their own."
        )


def _load_warnings(plan: ValuePlanner) -> Iterator[str]:
    if plan.clashes:
        yield (
            f"stages of mc.Merged saved different values as {show(plan.clashes[0])} and under "
            f"{len(plan.clashes) - 1} more names. Only the lowest rank's are loaded; stages must keep the "
            "whole model's names."
        )
    if plan.others_left:
        yield (
            f"ranks saved values of their own as {_paths(plan.others_left)}. Only the lowest rank's are "
            "loaded; keys= can leave them out."
        )
    if plan.unstored:
        yield (
            f"{_paths(plan.unstored)} are left out, since FrozenBase(store=False) kept only their "
            "fingerprints. Take them from the base model; mc.load_into checks that it is the right one."
        )
    if plan.unjoined:
        yield (
            f"the shards of {_paths(plan.unjoined)} cannot be joined, so each is loaded as a list of shards"
        )
    for name in dict.fromkeys(plan.classless.values()):
        paths = [path for path, own in plan.classless.items() if own == name]
        yield (
            f"{_paths(paths)} is loaded as plain data. For the {short_name(name)} that was saved, "
            f"{cure_for(name)}."
        )
