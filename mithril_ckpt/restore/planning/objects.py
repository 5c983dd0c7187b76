"""Plans the restore of objects that have a `load_state_dict`, and hands modules and optimizers on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from mithril_ckpt.errors import warn
from mithril_ckpt.format.tree import MAPPINGS, SEQUENCES, show, tag_of
from mithril_ckpt.restore.planning.deepspeed_engine import plan_engine
from mithril_ckpt.restore.planning.hyperparameters import Source, plan_schedulers
from mithril_ckpt.restore.planning.live_values import module_states
from mithril_ckpt.restore.planning.load_guard import loading
from mithril_ckpt.restore.planning.modules import fits, plan_base_only, plan_gradients, plan_modules
from mithril_ckpt.restore.planning.optimizers import plan_optimizers, plan_other_params
from mithril_ckpt.restore.planning.planned import ABSENT, HINT, AfterRead, resolve
from mithril_ckpt.restore.planning.planner import BasePlanner
from mithril_ckpt.restore.planning.saved_items import Item
from mithril_ckpt.restore.planning.schedules import schedulers_in
from mithril_ckpt.restore.planning.shards import plan_merged_dicts
from mithril_ckpt.restore.planning.unstored import BaseOnly
from mithril_ckpt.state import optimizers
from mithril_ckpt.state.deepspeed_engine import SAVED_WITH_ENGINE, WeightsOnly, is_engine
from mithril_ckpt.state.markers import RNG, Gradients, Merged, undeclared
from mithril_ckpt.state.optimizers import OTHER_PARAMS
from mithril_ckpt.state.walk import is_stateful

_RNG_KEYS = {"python", "numpy", "torch"}  # By way of DCP or a file, an RNG is a dict.


def plan_owner(planner: BasePlanner, live: Any, item: Item) -> Any:
    if isinstance(live, Gradients):
        return plan_gradients(planner, live, item)
    if isinstance(live, BaseOnly):
        return plan_base_only(planner, live, item)
    bare = undeclared(live)
    if is_engine(bare) or isinstance(bare, WeightsOnly):
        return plan_engine(planner, live, item)
    if item.node == SAVED_WITH_ENGINE and optimizers.unwrap(live):
        return live
    parts = bare.parts if isinstance(bare, Merged) else [bare]
    if isinstance(parts[0], Module):
        return plan_modules(planner, live, parts, item)
    if isinstance(live, Merged) and isinstance(parts[0], dict):
        return plan_merged_dicts(planner, live, item)
    if isinstance(live, Merged) or _goes_by_name(live, tag_of(item.node)):
        return _optimizers(planner, live, optimizers.all_parts(parts), item)
    return _object(planner, live, item)


def _optimizers(planner: BasePlanner, live: Any, parts: list[Any], item: Item) -> AfterRead:
    """Planned last, when all the modules that name their parameters are known."""
    later = AfterRead(lambda: live)
    planner.loaded.update(id(real) for part in parts for real in optimizers.unwrap(part))

    def plan() -> None:
        planned = plan_optimizers(planner, live, parts, item)
        later.get = lambda: resolve(planned)

    planner.waiting.append(plan)
    return later


def _object(planner: BasePlanner, live: Any, item: Item) -> Any:
    tag, is_rng = tag_of(item.node), isinstance(live, RNG)
    if tag == ("rng" if is_rng else "object"):
        item = planner.items.inner(item)
    elif tag not in MAPPINGS or (is_rng and not planner.items.members(item).keys() >= _RNG_KEYS):
        return planner.mismatch(item.path, f"is a {type(live).__name__}, but no such object was saved", live)
    hint = ABSENT
    if not is_rng and planner.needs_hint(item):
        try:
            hint = live.state_dict()
            planner.flat_buffers |= _flat_buffers(hint)
            # A module's is made anew each time. One that the object keeps may view weights that it does
            # not own, and a restore must not write through it.
            if made := module_states(hint):
                kept = made.keys() & module_states(live.state_dict())
                planner.kept_hints |= {key: made[key] for key in kept}
        except Exception:  # An object that shapes itself on first use may have no state to give yet.
            hint = ABSENT
    stepped = None
    parameters = _stepped_by(live)
    planner.targets.stepped += parameters.values()
    if parameters and (saved := _other_params(planner, hint, item)):
        hint = {**(hint if isinstance(hint, dict) else {}), OTHER_PARAMS: parameters}
        # An object that is no optimizer may build its parameters anew, at the saved size.
        misfits = set() if optimizers.unwrap(live) else _misfits(planner, parameters, saved)
        fitting = {number: one for number, one in parameters.items() if number not in misfits}
        stepped = plan_other_params(planner, fitting, saved)
        if misfits:
            planner.last.append(lambda: _warn_of_misfits(planner, live, saved))
    load_state = _plan_settings(planner, live, item)
    known = len(planner.mismatches)
    planned = planner.plan(hint, item, HINT._replace(owner=live))
    if hint is ABSENT and len(planner.mismatches) > known:
        return live
    if is_rng:
        planner.sets_rng = True
        planner.last.append(lambda: loading(item.path, live.load_state_dict, resolve(planned)))
        return live

    def load() -> Any:
        state = resolve(planned)
        if stepped:
            stepped()
            del state[OTHER_PARAMS]
        with _resuming(live, sets_rng=planner.sets_rng):
            loading(item.path, load_state, state, () if hint is ABSENT else planner.targets.guarded)
        return live

    return AfterRead(load)


def _plan_settings(planner: BasePlanner, live: Any, item: Item) -> Callable[[Any], object]:
    """Its `load_state_dict`, and then whatever the schedulers or optimizers that it loads need."""
    if (chosen := planner.hyperparameters) is None:
        return live.load_state_dict  # type: ignore[no-any-return]
    held = optimizers.held_by(live)
    reals, settles, first = held if held and _has_groups(planner, item) else [], [], 0
    for real in reals:  # It loads them in its own way, and so by position.
        count, manifest = len(real.param_groups), planner.items.saved.manifest(item.rank)
        sources = [Source(at, manifest.first_settings_of(item.path, first + at)) for at in range(count)]
        settles.append(chosen.plan(item.path, real, sources, count))
        first += count
    planner.loaded.update(map(id, [live, *schedulers_in(live), *reals]))
    load_and_fit = plan_schedulers(live, saves_optimizer=bool(reals))

    def load(state: Any) -> None:
        load_and_fit(state)
        for settle in settles:
            settle()

    return load


def _has_groups(planner: BasePlanner, item: Item, depth: int = 3) -> bool:
    if tag_of(item.node) not in MAPPINGS | SEQUENCES:
        return False
    members = planner.items.members(item)
    inside = (_has_groups(planner, one, depth - 1) for one in members.values())
    return "param_groups" in members or (depth > 0 and any(inside))


def _misfits(planner: BasePlanner, parameters: dict[Any, Any], saved: Item) -> set[Any]:
    members = planner.items.members(saved)
    return {n for n, one in parameters.items() if n in members and not fits(planner, one, members[n])}


def _warn_of_misfits(planner: BasePlanner, live: Any, saved: Item) -> None:
    if left := _misfits(planner, _stepped_by(live), saved):
        warn(f"{show((*saved.path, min(left)))} was left out: it was saved with another shape or dtype")


def _other_params(planner: BasePlanner, hint: Any, item: Item) -> Item | None:
    """What a save added to an object's state. The object may have a key of that name itself."""
    if tag_of(item.node) not in MAPPINGS or (isinstance(hint, dict) and OTHER_PARAMS in hint):
        return None
    saved = planner.items.members(item).get(OTHER_PARAMS)
    if saved is None or tag_of(saved.node) != "dict" or not planner.needs_hint(saved):
        return None
    return saved if set(map(type, planner.items.members(saved))) == {int} else None


def _stepped_by(live: Any) -> dict[Any, Any]:
    return dict(enumerate(optimizers.parameters_in(optimizers.held_by(live))))


def _goes_by_name(live: Any, tag: str) -> bool:
    """False too for an optimizer with a `state_dict` of its own form, if that was saved as plain data."""
    if tag == "object" or not (reals := optimizers.unwrap(live)):
        return False
    if tag not in MAPPINGS or optimizers.parts_of(live):
        return True
    return optimizers.is_standard(live.state_dict(), len(optimizers.parameters_in(reals)))


def _flat_buffers(hint: Any) -> set[int]:
    """The addresses of the buffers that the views in a `state_dict` mostly cover."""
    spare: dict[int, int] = {}
    for one in tree_leaves(hint):
        if type(one) is torch.Tensor and one.layout is torch.strided and not one.is_nested:
            storage = one.untyped_storage()
            spare[storage.data_ptr()] = spare.get(storage.data_ptr(), storage.nbytes() // 2) - one.nbytes
    return {address for address, left in spare.items() if left < 0}


@contextmanager
def _resuming(live: Any, *, sets_rng: bool) -> Iterator[None]:
    """Around any object's `load_state_dict`. Makes torchdata's loader resume exactly.

    That loader only notes a state for its next iterator. The iterator is not made here, since the caller may
    have yet to tell the sampler its epoch.
    """
    in_use = getattr(live, "_iterator", None) if isinstance(live, DataLoader) else None
    yield
    if isinstance(live, DataLoader) and getattr(live, "next_iter_state", None) is not None:
        # Without an RNG in the state, a dataset's own state may be what sets the generators.
        if sets_rng or not is_stateful(live.dataset):
            _undo_next_draws(live)
        if in_use is not None:
            _redirect(in_use, live)


def _undo_next_draws(loader: Any) -> None:
    """Making an iterator draws from torch's generator, and the run that was saved made none at this point."""

    def resumed_iterator() -> Any:
        del loader._get_iterator
        before = RNG().state_dict()
        try:
            return loader._get_iterator()
        finally:
            RNG().load_state_dict(before)

    loader._get_iterator = resumed_iterator


def _redirect(iterator: Any, loader: Any) -> None:
    """A loop that is in the middle of an epoch holds on to its iterator, as when a step is taken again."""

    def next_data() -> Any:
        if loader._iterator is None or loader._initial_iter_for_state_dict:
            iter(loader)
        return next(loader._iterator)

    iterator._next_data = next_data
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()
