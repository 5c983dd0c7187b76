"""Whose settings an optimizer has after a restore: the saved ones, or the script's.

Optimizers and schedulers are always loaded as they were saved. Then each setting that the script was built
with is compared with the one that the run was started with (scripts.py):

                        "saved"                     "live"
    the same            stays as saved              stays as saved, so the option can stay in the script
    another             stays, with a warning       is the script's; a rate keeps its share of its base
    not on record       stays                       is the script's
    in a new group      is the script's, and the rate is as far along its schedule as the others'
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from mithril_ckpt.format.tree import Path, show
from mithril_ckpt.restore.planning.schedules import Changes, optimizers_of, schedulers_in
from mithril_ckpt.restore.planning.scripts import DEFAULTS, Group, Script
from mithril_ckpt.restore.planning.setting_values import (
    NOT_PLAIN,
    SCHEDULED,
    Settings,
    are_same,
    base_settings,
    in_form_of,
    is_number,
    plain,
)

_UNKNOWN: Any = object()
_SHOWN = 4


class Source(NamedTuple):
    """The saved group from which a live one is filled."""

    position: int
    record: Settings | None
    is_scheduled: bool | None = None  # Whether it had an `initial_lr`, if that is known.


@dataclass
class _Before:
    """A group before anything was written. The read itself may fill a tensor among its settings."""

    known: Group
    values: dict[str, Any]
    base: Settings
    rate: Any


class Hyperparameters:
    """One call's choice, for all of its attempts. `warns` is for a run that goes on."""

    def __init__(self, *, is_live: bool, strict: bool, warns: bool) -> None:
        self.is_live, self._strict, self._warns = is_live, strict, warns
        self._before: dict[int, list[_Before]] = {}
        self.warnings: list[str] = []  # For the end of the restore.

    def look_at(self, optimizer: Optimizer) -> list[_Before]:
        """Groups that a load hook adds are seen when they are there."""
        seen, known = self._before.setdefault(id(optimizer), []), Script.of(optimizer).groups(optimizer)
        for own, group in list(zip(known, optimizer.param_groups, strict=True))[len(seen) :]:
            seen.append(_Before(own, dict(group), base_settings(group), plain(group.get("lr"))))
        return seen

    def plan(
        self, path: Path, optimizer: Optimizer, sources: Sequence[Source | None], saved_groups: int
    ) -> Callable[[], None]:
        """Gives what to call after the optimizer's load."""
        script, before = Script.of(optimizer), self.look_at(optimizer)
        positions = [source and source.position for source in sources]
        changes = script.changes = Changes(positions, saved_groups, self.is_live)

        def settle() -> None:
            groups = [
                _Restored(script, group, old, source)
                for group, old, source in zip(optimizer.param_groups, before, sources, strict=False)
            ]
            progress = next((one.progress for one in groups if one.progress is not None), None)
            for at, one in enumerate(groups):
                if one.source is None:
                    one.join(progress)
                elif self.is_live:
                    one.take_script(1.0 if progress is None else progress)
                elif self._warns:  # Another run's record is not this one's.
                    one.keep_saved()
                if one.has_new_schedule and (self.is_live or not self._strict):
                    one.start_new_schedule()
                if one.is_rebased:
                    changes.rebased[at] = one.ratio
                one.known.left = base_settings(one.group)
            if self._warns and not script.is_in_use and any(one.overridden for one in groups):
                self.warnings.append(_overridden(path, groups))
            self.warnings += [f"{show(path)} {one.guess}" for one in groups if one.guess][:1]
            script.is_in_use = changes.are_made = True
            _fit_schedules(optimizer)

        return settle


class _Restored:
    """One group just after its load, with what it had before."""

    def __init__(self, script: Script, group: dict[str, Any], before: _Before, source: Source | None) -> None:
        self._script, self.group, self._before, self.known = script, group, before, before.known
        self.source = source
        self._saved, self._rate = base_settings(group), plain(group.get("lr"))
        self.has_new_schedule = source and source.is_scheduled is False and "initial_lr" in before.values
        self._base: Any = self._saved.get("lr") if "initial_lr" in group else self._started("lr")
        self.progress: float | None = None  # The saved rate as a share of its base.
        if source and not self.has_new_schedule and is_number(self._base) and is_number(self._rate):
            self.progress = self._rate / self._base if self._base else None
        self.overridden: dict[str, tuple[Any, Any]] = {}  # The script's value, and the run's.
        self.is_rebased = False
        self.guess = ""  # A warning that its rate rests on one.
        self.ratio: float | None = None  # The new base rate over the saved one.

    def keep_saved(self) -> None:
        known, record = self.known, self.source and self.source.record
        for key, value in known.built.items():
            if (started := self._started(key)) is not _UNKNOWN and not are_same(value, started):
                self.overridden[key] = value, started
        # Without a record, only what the script and the step agree on is known to be the run's.
        agreed = {key: value for key, value in known.record.items() if are_same(value, self._saved.get(key))}
        known.started, known.edits = record or agreed, {}

    def take_script(self, progress: float) -> None:
        known, script, before = self.known, self._script, self._before
        has_base = "initial_lr" in before.values
        for key, value in before.base.items():
            is_scheduled = key in known.moved or (key == "lr" and script.has_scheduler and not has_base)
            if script.is_setting(key) and not is_scheduled and not are_same(value, known.left.get(key)):
                known.edits[key] = value
        for key, value in (known.built | known.edits).items():
            started = _UNKNOWN if key in known.edits else self._started(key)
            is_new = script.is_setting(key) if started is _UNKNOWN else not are_same(value, started)
            if key == "lr" and is_new and is_number(value):
                self._rebase(value, progress, is_literal=key in known.edits and not has_base)
            elif is_new or key not in self.group:
                self._set(key, value)
        for key in before.values.keys() & {"lr", "initial_lr", "betas"} & self.group.keys():
            self._put(key, plain(self.group[key]))  # In a tensor, or not, as the script has it.
        # A rate that is set by hand, with no scheduler, may well be a hand-written schedule's.
        known.started = known.record | {k: v for k, v in known.edits.items() if k != "lr" or has_base}

    def join(self, progress: float | None) -> None:
        """A group that was not saved."""
        self.known.started, base = self.known.record, self.known.built.get("lr", NOT_PLAIN)
        self.is_rebased = True
        if is_number(base) and progress is not None:
            self._put("lr", base * progress)

    def start_new_schedule(self) -> None:
        """A scheduler that the step did not have begins at its first rate, since the next follow from it."""
        self._put("lr", self._before.rate)
        self.overridden.pop("lr", None)
        self.known.started = self.known.started | {k: v for k, v in self.known.record.items() if k == "lr"}

    def _started(self, key: str) -> Any:
        record = (self.source and self.source.record) or {}
        if key in record:
            return record[key]
        defaults, own = record.get(DEFAULTS), self.known.built.get(key, _UNKNOWN)
        if isinstance(defaults, dict) and are_same(own, self._script.defaults.get(key)):
            return defaults.get(key, _UNKNOWN)
        return _UNKNOWN

    def _rebase(self, base: float, progress: float, *, is_literal: bool) -> None:
        is_scheduled = "initial_lr" in self.group or self._script.has_scheduler
        if are_same(base, self._base if is_scheduled else self._rate):
            return  # Without a scheduler: the script has caught up with a rate that was lowered by hand.
        if "initial_lr" in self.group:
            self._put("initial_lr", base)
        self._put("lr", base if is_literal else base * (progress if self.progress is None else self.progress))
        is_guess = self._script.has_scheduler and self.progress is None and not self.has_new_schedule
        if is_guess and not is_literal and not are_same(plain(self.group["lr"]), self._rate):
            self.guess = (
                f"goes on at lr={_shown(plain(self.group['lr']))} and not at the saved {_shown(self._rate)}: "
                "the step does not say what rate its schedule began at. If the script's rate is unchanged, "
                'resume once without hyperparameters="live".'
            )
        self.is_rebased, self.ratio = True, base / self._base if self.progress is not None else None

    def _set(self, key: str, value: Any) -> None:
        if "max_momentum" in self.group and key in ("momentum", "betas"):  # A scheduler cycles it.
            now = plain(self.group.get(key))
            value = [now[0], *value[1:]] if isinstance(now, list) and isinstance(value, list) else now
        self.is_rebased |= key in SCHEDULED and not are_same(value, self._saved.get(key))
        self._put(key, value)

    def _put(self, key: str, value: Any) -> None:
        if value is not NOT_PLAIN:
            self.group[key] = in_form_of(self._before.values.get(key), value)


def _overridden(path: Path, groups: list[_Restored]) -> str:
    lines = [
        f"{key}={_shown(own)} where the run was started with {_shown(started)}"
        for one in groups
        for key, (own, started) in one.overridden.items()
    ]
    lines = list(dict.fromkeys(lines))
    more = f", and {len(lines) - _SHOWN} more" if len(lines) > _SHOWN else ""
    return (
        f"the script gives {show(path)} {', '.join(lines[:_SHOWN])}{more}. The restore brought back the "
        'saved settings. To keep the script\'s, pass hyperparameters="live".'
    )


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"({', '.join(map(_shown, value))})"
    return f"{value:.7g}" if type(value) is float else repr(value)


def plan_schedulers(holder: Any, *, saves_optimizer: bool = False) -> Callable[[Any], None]:
    """`holder.load_state_dict`, after which the schedulers that it is or has fit their optimizers."""
    found = [*([] if saves_optimizer else [holder]), *schedulers_in(holder)]
    pairs = [(one, real) for one in found for real in optimizers_of(one)]
    for scheduler, real in pairs:
        Script.of(real).schedule(scheduler).forget_load()

    def load(state: Any) -> None:
        for scheduler, real in pairs[:1]:
            script = Script.of(real)
            script.schedule(scheduler).before_load(state, len(real.param_groups), script.changes)
        holder.load_state_dict(state)
        for scheduler, real in pairs:
            Script.of(real).schedule(scheduler).note_load(scheduler)
            _fit_schedules(real)

    return load


def load_scheduler(scheduler: Any, state: dict[str, Any]) -> None:
    """For an adapter, in place of `load_state_dict`. The optimizer's restore may come before or after."""
    plan_schedulers(scheduler)(dict(state))


def _fit_schedules(optimizer: Optimizer) -> None:
    script = Script.of(optimizer)
    if script.changes and script.changes.are_made:
        known = list(script.schedules.items())
        torchs = [one for one, _ in known if isinstance(one, LRScheduler)]
        for one, schedule in known:
            schedule.fit(one, optimizer.param_groups, script.changes, is_alone=torchs == [one])
