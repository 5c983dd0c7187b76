"""From a live state and a saved one to the bytes to read, and to what happens once they have landed."""

import gc
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module

from mithril_ckpt.errors import Damaged, InvalidArgument, StateMismatch, warn
from mithril_ckpt.format.byte_runs import Runs
from mithril_ckpt.format.tree import MAPPINGS, Path, label, show, tag_of
from mithril_ckpt.restore.planning import notices
from mithril_ckpt.restore.planning.data_loaders import resuming
from mithril_ckpt.restore.planning.gradients import plan_gradients
from mithril_ckpt.restore.planning.live_values import holds, module_states, modules_of, part_for, tiled_memory
from mithril_ckpt.restore.planning.load_guard import loading
from mithril_ckpt.restore.planning.modules import excused_keys, fits, plan_modules
from mithril_ckpt.restore.planning.optimizers import plan_optimizers, plan_other_params
from mithril_ckpt.restore.planning.planned import ABSENT, HINT, AfterRead, Mode, resolve
from mithril_ckpt.restore.planning.saved_items import Item, Items
from mithril_ckpt.restore.planning.selection import OWN_OR_FIRST, Selection, WithOptionalKey, plan_selection
from mithril_ckpt.restore.planning.values import ValuePlanner
from mithril_ckpt.restore.saved_state import SavedState
from mithril_ckpt.state import optimizers
from mithril_ckpt.state.classes import Classes
from mithril_ckpt.state.markers import RNG, Gradients, Merged
from mithril_ckpt.state.master_weights import OTHER_PARAMS
from mithril_ckpt.state.place import Place

_SHOWN = 8
_RNG_KEYS = {"python", "numpy", "torch"}  # By way of DCP or a file, an RNG is a dict.


class RestorePlan:
    """Nothing is written until the bytes of `reads` land in `targets`; a plan may simply be dropped."""

    def __init__(self, values: ValuePlanner, complete: Callable[[], Any]) -> None:
        self.targets: list[torch.Tensor] = values.targets.tensors
        self.reads: dict[int, Runs] = values.targets.reads.tables()
        self.skipped: list[str] = values.skipped + list(map(label, values.mismatches))
        self.classless = values.classless
        self._values, self._complete = values, complete

    def finish(self) -> Any:
        """Call once, after every run has landed."""
        self._values.targets.settle()
        result = self._complete()
        for action in self._values.last:
            action()
        for message in self._values.warnings:
            warn(message)
        return result


class _Loader(ValuePlanner):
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


class _Planner(ValuePlanner):
    """Adds the objects that restore themselves."""

    def __init__(self, items: Items, place: Place, stand_in: bool, namesake: int) -> None:
        super().__init__(items, place, stand_in, namesake)
        self._modules: list[tuple[Path, dict[int, str]]] = []
        self._sets_rng = False
        self.waiting: list[Callable[[], None]] = []

    def plan_owner(self, live: Any, item: Item) -> Any:
        if isinstance(live, Gradients):
            return plan_gradients(self, live, item)
        parts = live.parts if isinstance(live, Merged) else [live]
        if isinstance(parts[0], Module):
            planned, names = plan_modules(self, live, parts, item)
            self._modules.append((item.path, names))
            return planned
        if isinstance(live, Merged) or _goes_by_name(live, tag_of(item.node)):
            return self._optimizers(live, [one for p in parts for one in optimizers.parts_of(p) or [p]], item)
        return self._object(live, item)

    def excused(self, owner: Any, hint: Mapping[Any, Any], item: Item) -> Collection[Any]:
        return excused_keys(self, modules_of(owner), hint, item)

    def _optimizers(self, live: Any, parts: list[Any], item: Item) -> AfterRead:
        """Planned last, when all the modules that name their parameters are known."""
        later = AfterRead(lambda: live)

        def plan() -> None:
            planned = plan_optimizers(self, live, parts, item, self._modules)
            later.get = lambda: resolve(planned)

        self.waiting.append(plan)
        return later

    def _object(self, live: Any, item: Item) -> Any:
        tag, is_rng = tag_of(item.node), isinstance(live, RNG)
        if tag == ("rng" if is_rng else "object"):
            item = self.items.inner(item)
        elif tag not in MAPPINGS or (is_rng and not self.items.members(item).keys() >= _RNG_KEYS):
            return self.mismatch(item.path, f"is a {type(live).__name__}, but no such object was saved", live)
        hint = ABSENT
        if not is_rng and self.needs_hint(item):
            try:
                hint = live.state_dict()
                self.tiled |= tiled_memory(hint)
                # A module's is made anew each time. One that the object keeps may view weights that it does
                # not own, and a restore must not write through it.
                if made := module_states(hint):
                    self.kept |= {key: made[key] for key in made.keys() & module_states(live.state_dict())}
            except Exception:  # An object that shapes itself on first use may have no state to give yet.
                hint = ABSENT
        stepped = None
        parameters = _stepped_by(live)
        self.targets.stepped += parameters.values()
        if parameters and (saved := self._other_params(hint, item)):
            hint = {**(hint if isinstance(hint, dict) else {}), OTHER_PARAMS: parameters}
            # An object that is no optimizer may build its parameters anew, at the saved size.
            misfits = set() if optimizers.unwrap(live) else self._misfits(parameters, saved)
            stepped = plan_other_params(
                self, {n: p for n, p in parameters.items() if n not in misfits}, saved
            )
            if misfits:
                self.last.append(lambda: self._warn_of_misfits(live, saved))
        known = len(self.mismatches)
        planned = self.plan(hint, item, HINT._replace(owner=live))
        if hint is ABSENT and len(self.mismatches) > known:
            return live
        if is_rng:
            self._sets_rng = True
            self.last.append(lambda: loading(item.path, live.load_state_dict, resolve(planned)))
            return live

        def load() -> Any:
            state = resolve(planned)
            if stepped:
                stepped.get()
                del state[OTHER_PARAMS]
            with resuming(live, sets_rng=self._sets_rng):
                loading(
                    item.path, live.load_state_dict, state, () if hint is ABSENT else self.targets.guarded
                )
            return live

        return AfterRead(load)

    def _misfits(self, parameters: dict[Any, Any], saved: Item) -> set[Any]:
        members = self.items.members(saved)
        return {n for n, one in parameters.items() if n in members and not fits(self, one, members[n])}

    def _warn_of_misfits(self, live: Any, saved: Item) -> None:
        if left := self._misfits(_stepped_by(live), saved):
            warn(f"{show((*saved.path, min(left)))} was left out: it was saved with another shape or dtype")

    def _other_params(self, hint: Any, item: Item) -> Item | None:
        """What a save added to an object's state. The object may have a key of that name itself."""
        if tag_of(item.node) not in MAPPINGS or (isinstance(hint, dict) and OTHER_PARAMS in hint):
            return None
        saved = self.items.members(item).get(OTHER_PARAMS)
        if saved is None or tag_of(saved.node) != "dict" or not self.needs_hint(saved):
            return None
        return saved if set(map(type, self.items.members(saved))) == {int} else None


def _stepped_by(live: Any) -> dict[Any, Any]:
    return dict(enumerate(optimizers.parameters_in(optimizers.held_by(live))))


def _goes_by_name(live: Any, tag: str) -> bool:
    """False too for an optimizer with a `state_dict` of its own form, if that was saved as plain data."""
    if tag == "object" or not (reals := optimizers.unwrap(live)):
        return False
    if tag not in MAPPINGS or optimizers.parts_of(live):
        return True
    return optimizers.is_standard(live.state_dict(), len(optimizers.parameters_in(reals)))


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
    stand_in: bool = False,
    namesake: int | None = None,
) -> RestorePlan:
    """Plan an in-place restore of the keys in `state`.

    `source_rank` is the saved rank whose private values this rank takes, or None after a resize. A
    `stand_in` takes another replica's values, and so leaves its `PerRank` and `RNG` values alone.
    After a resize those come from the saved rank `namesake`, by default the one with this rank's number.
    """
    if not isinstance(state, MutableMapping):
        raise InvalidArgument(
            f"the state must be a dict, such as {{'model': model}}, not a {type(state).__name__}"
        )
    yielding: set[Path] = set()
    shared: set[Path] = set()
    classes = Classes(state)
    examples: dict[Any, Any] = {}
    while True:
        examples_known = bool(examples)
        planner = _Planner(
            Items(saved, source_rank), place, stand_in, place.rank if namesake is None else namesake
        )
        planner.targets.yielding, planner.classes = yielding, classes
        planner.targets.shared, planner.targets.examples = shared, examples
        with planner.rehearsals:
            complete = _plan_state(planner, state)
        overlapping = planner.targets.overlapping()
        # A DTensor that would have served as an example may come later in the state.
        late = (
            not examples_known and bool(examples) and ValuePlanner.NO_EXAMPLE in planner.mismatches.values()
        )
        if planner.targets.usurpers <= yielding and overlapping <= shared and not late:
            break
        yielding |= planner.targets.usurpers
        shared |= overlapping
    if strict and planner.mismatches:
        raise notices.refusal(planner)
    planner.warnings += notices.of_restore(planner, place)
    return RestorePlan(planner, complete)


def _plan_state(planner: _Planner, state: MutableMapping[Any, Any]) -> Callable[[], None]:
    planned, mode, items = {}, Mode(), planner.items
    selected = plan_selection(planner, state) if isinstance(state, Selection) else None
    # Another value may still be a view of a module, as a "best so far" is. Modules first saves a second plan.
    for key, live in () if selected else sorted(state.items(), key=lambda pair: not _has_module(pair[1])):
        part = part_for(key, ())
        if item := items.top(part):
            if live is OWN_OR_FIRST:
                live, item.rivals = None, ()
            planned[key] = planner.plan(live, item, mode)
        else:
            planner.mismatch((part,), f"is not in the checkpoint, which has {_some(items)}", None)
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
    return holds(live, lambda value: isinstance(value, Module | Merged), depth=2)


def _some(items: Items) -> str:
    keys = items.first_keys(_SHOWN + 1)
    return ", ".join(map(repr, keys[:_SHOWN])) + (", ..." if len(keys) > _SHOWN else "") or "no keys"


@_planning()
def plan_load(saved: SavedState, keys: Sequence[Any] | None) -> RestorePlan:
    """Plan `mc.load`: `finish()` returns plain data and whole CPU tensors."""
    if isinstance(keys, str | bytes):
        raise InvalidArgument(f"keys is a list of top-level keys; write keys=[{keys!r}]")
    items = Items(saved, None)
    values = _Loader(items, None)
    planned, mode = {}, Mode()
    for part in items.all_keys() if keys is None else [part_for(key, ()) for key in keys]:
        item = items.top(part)
        if item is None:
            raise StateMismatch(f"{show((part,))} is not in the checkpoint, which has {_some(items)}")
        planned[values.key_for(part, (), None)] = values.plan(None, item, mode)
    values.warnings += notices.of_load(values)
    return RestorePlan(values, lambda: {key: resolve(value) for key, value in planned.items()})
