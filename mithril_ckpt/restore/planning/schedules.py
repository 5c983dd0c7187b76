"""Fits a restored scheduler to an optimizer whose groups or base rates are no longer the saved ones.

A scheduler keeps lists with a value for each group, and goes by position. Most work out the next rate from
the last, so a group that is new or has a new base rate needs the rate that is due at the saved position.
"""

import copy
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isclose
from types import SimpleNamespace
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, SequentialLR

from mithril_ckpt.restore.planning.setting_values import NOT_PLAIN, are_same, in_form_of, is_number, plain
from mithril_ckpt.state import optimizers

_BASES = ("base_lrs", "base_values")  # The second is timm's.
# The rates that torch's schedulers are built with, and never change.
_BOUNDS = frozenset({"eta_min", "default_min_lr", "min_lrs", "max_lrs", "base_momentums", "max_momentums"})
_RATE_WORDS = frozenset({"lr", "lrs", "rate", "rates", "peak", "eta", "base"})
_PER_GROUP = frozenset({*_BASES, "_last_lr", *(name for name in _BOUNDS if name.endswith("s"))})


@dataclass
class Changes:
    """How an optimizer's restore departed from what was saved."""

    sources: list[int | None]  # Each group's position among the saved ones. None if it is new.
    saved_groups: int
    is_live: bool
    # The groups whose rate is only an estimate so far, each with its new base rate over the saved one.
    rebased: dict[int, float | None] = field(default_factory=dict)
    are_made: bool = False  # Until then they are only planned.

    @property
    def is_regrouped(self) -> bool:
        return self.sources != list(range(self.saved_groups))


def optimizers_of(scheduler: Any) -> list[Optimizer]:
    """None for an object that merely holds one, and cannot `step`."""
    held = getattr(scheduler, "__dict__", {}).get("optimizer")
    return optimizers.unwrap(held) if hasattr(type(scheduler), "step") else []


def schedulers_in(holder: Any) -> list[Any]:
    """Those that an object wraps, as Accelerate's does one and torchtitan's a list."""
    if isinstance(holder, LRScheduler):
        return []
    found = list(getattr(holder, "__dict__", {}).values())
    found += [one for some in found if type(some) is list and len(some) <= 64 for one in some]
    return [one for one in found if issubclass(type(one), LRScheduler)]


class Schedule:
    """One scheduler's numbers as the script built them and as last loaded. It holds no scheduler.

    It is fitted once its load and its optimizer's have both been made, in one call or two, in either order.
    """

    def __init__(self, scheduler: Any) -> None:
        self._built = _numbers(scheduler)
        self._loaded: list[dict[str, Any]] = []  # Until it is fitted.
        self._fitted: Changes | None = None

    def forget_load(self) -> None:
        self._loaded = []

    def before_load(self, state: Any, groups: int, changes: Changes | None) -> None:
        """The load gives each saved function's attributes to the live function at its position."""
        if not isinstance(state, dict):
            return
        if isinstance(saved := state.get("lr_lambdas"), list):
            is_due = changes and changes is not self._fitted and len(changes.sources) == groups
            sources = changes.sources if changes and is_due else range(groups)
            state["lr_lambdas"] = _regrouped(saved, [None] * groups, sources)
        for member in state["_schedulers"] if isinstance(state.get("_schedulers"), list) else ():
            self.before_load(member, groups, changes)

    def note_load(self, scheduler: Any) -> None:
        self._loaded = _numbers(scheduler)

    def fit(self, scheduler: Any, groups: list[dict[str, Any]], changes: Changes, *, is_alone: bool) -> None:
        """`is_alone` says that no other scheduler sets the rates."""
        if not self._loaded or changes is self._fitted:
            return
        stale, members = set(changes.rebased), _members(scheduler)
        for member, built, loaded in zip(members, self._built, self._loaded, strict=False):
            if _fit_attributes(member, built, loaded, changes):
                stale = set(range(len(groups)))
            for bases in filter(None, map(vars(member).get, _BASES)):
                for at in changes.rebased:
                    if at < len(bases) and "initial_lr" in groups[at]:
                        bases[at] = copy.deepcopy(groups[at]["initial_lr"])
        self._loaded, self._fitted = [], changes
        for at, due in enumerate(_due(scheduler, groups) if stale and is_alone else ()):
            for key, value in due.items() if at in stale else ():
                groups[at][key] = in_form_of(groups[at][key], plain(value))
        for member in members if stale else ():
            if "_last_lr" in vars(member):
                member._last_lr = [copy.deepcopy(group["lr"]) for group in groups]


def _fit_attributes(scheduler: Any, built: dict[str, Any], loaded: dict[str, Any], changes: Changes) -> bool:
    """True if one of the script's rates took a saved one's place."""
    has_new_rates = False
    for name in loaded.keys() & built.keys():
        own, value = built[name], loaded[name]
        if changes.is_regrouped and _is_per_group(name, own, value, changes):
            value = _regrouped(value, own, changes.sources)
        if changes.is_live and not are_same(own, value) and _is_rate(scheduler, name, own, value, changes):
            value, has_new_rates = own, True
        if value is not loaded[name]:
            setattr(scheduler, name, _like(getattr(scheduler, name), value))
    return has_new_rates


def _members(scheduler: Any) -> list[Any]:
    inside = scheduler._schedulers if isinstance(scheduler, SequentialLR | ChainedScheduler) else ()
    return [scheduler, *(member for one in inside for member in _members(one))]


def _numbers(scheduler: Any) -> list[dict[str, Any]]:
    found = ({name: plain(value) for name, value in vars(one).items()} for one in _members(scheduler))
    return [{name: value for name, value in own.items() if value is not NOT_PLAIN} for own in found]


def _like(model: Any, value: Any) -> Any:
    """In tensors of its own if `model` has tensors, since a list of another length cannot be filled."""
    if isinstance(value, list):
        return [_like(model[0] if isinstance(model, list) and model else None, one) for one in value]
    return in_form_of(copy.deepcopy(model), value)


def _regrouped(saved: list[Any], own: list[Any], sources: Sequence[int | None]) -> list[Any]:
    pairs = zip(own, sources, strict=True)
    return [saved[at] if at is not None and at < len(saved) else one for one, at in pairs]


def _is_per_group(name: str, own: Any, saved: Any, changes: Changes) -> bool:
    if not (isinstance(own, list) and isinstance(saved, list)):
        return False
    fits = (len(own), len(saved)) == (len(changes.sources), changes.saved_groups)
    return fits and (name in _PER_GROUP or len(own) != len(saved))


def _is_torchs(scheduler: Any) -> bool:
    return type(scheduler).__module__ == LRScheduler.__module__


def _is_rate(scheduler: Any, name: str, own: Any, saved: Any, changes: Changes) -> bool:
    """Whether the script's value is to stay. In a class that we do not know, it moved with the base rate."""
    if isinstance(own, list) and isinstance(saved, list):
        pairs = zip(own, saved, strict=False)
        return len(own) == len(saved) and any(_is_rate(scheduler, name, *pair, changes) for pair in pairs)
    if isinstance(scheduler, LRScheduler) and name in _BOUNDS:
        return True
    if _is_torchs(scheduler) or name in _PER_GROUP or not (type(own) is type(saved) is float and saved):
        return False
    if _RATE_WORDS.isdisjoint(name.lower().split("_")):  # A loss scale may well have halved with the rate.
        return False
    return any(ratio and ratio != 1 and isclose(own / saved, ratio) for ratio in changes.rebased.values())


def _due(scheduler: Any, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """What the scheduler would have set in each group by now; nothing if it cannot tell.

    The work is done on copies, since some schedulers write as they answer.
    """
    while isinstance(scheduler, SequentialLR):
        scheduler = scheduler._schedulers[bisect_right(scheduler._milestones, scheduler.last_epoch)]
    if floors := vars(scheduler).get("min_lrs"):  # A plateau's cuts follow a metric, and stop there.
        pairs = zip(groups, floors, strict=False)
        return [{"lr": max(float(group["lr"]), floor)} if is_number(floor) else {} for group, floor in pairs]
    copies = [{key: copy.deepcopy(value) for key, value in g.items() if key != "params"} for g in groups]
    chain = list(map(copy.copy, _members(scheduler)[1:] or [scheduler]))
    for member in chain:
        member.optimizer = SimpleNamespace(param_groups=copies)
        member._get_lr_called_within_step = True
    try:
        rates = _replayed(chain, copies) if len(chain) > 1 else _worked_out(chain[0], copies)
    except Exception:  # A class of the user's need not have what torch's do. The estimate then stands.
        return []
    cycled = [{key: own[key] for key in ("momentum", "betas") if key in own} for own in copies]
    return [own | {"lr": rate} for own, rate in zip(cycled, rates, strict=True)] if rates else []


def _worked_out(scheduler: Any, groups: list[dict[str, Any]]) -> list[float]:
    if _is_torchs(scheduler) and hasattr(scheduler, "_get_closed_form_lr"):
        return list(map(float, scheduler._get_closed_form_lr()))
    rates = list(map(float, copy.copy(scheduler).get_lr()))
    for group in groups:
        group["lr"] = group["lr"] + 1
    return rates if rates == list(map(float, scheduler.get_lr())) else []  # Or it goes from rate to rate.


def _replayed(chain: list[Any], groups: list[dict[str, Any]]) -> list[float]:
    """Each member works on the last one's rate, so a chain has no closed form."""
    rates = [group["initial_lr"] for group in groups]
    for position in range(chain[0].last_epoch + 1):
        for member in chain:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate
            member.last_epoch, member._step_count, member._is_initial = position, position + 1, not position
            rates = member.get_lr()
    return list(map(float, rates))
