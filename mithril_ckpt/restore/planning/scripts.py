"""What the script built its optimizers with, and what the run was started with. Each manifest has the latter.

A schedule changes a group's settings and a restore overwrites them, so they are noted when an optimizer is
first seen. That is kept with the optimizer and not with a Checkpointer, which a process may open again.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.weak import WeakIdKeyDictionary

from mithril_ckpt.format.tree import Path, label
from mithril_ckpt.restore.planning.live_values import part_for
from mithril_ckpt.restore.planning.schedules import Changes, Schedule, optimizers_of, schedulers_in
from mithril_ckpt.restore.planning.setting_values import SCHEDULED, Settings, are_same, base_settings, plain
from mithril_ckpt.state import deepspeed_engine as engines
from mithril_ckpt.state import optimizers
from mithril_ckpt.state.classes import fields_of
from mithril_ckpt.state.markers import Merged, PerRank, Replicated, undeclared
from mithril_ckpt.state.tensors import PLAIN
from mithril_ckpt.state.walk import is_instance, is_stateful

DEFAULTS = "defaults"  # In a group's record: the optimizer's own values for the settings that it lacks.
_KERNELS = frozenset({"foreach", "fused", "capturable", "differentiable"})  # They change no result.
_USUAL = frozenset({"lr", "weight_decay", "betas", "eps", "momentum", *SCHEDULED})
_HAND_SCHEDULED = ("lr", "weight_decay", "momentum", "betas")
_LEAVES = PLAIN | {type(None), bool, int, float, str}
_LONG = 64  # A container with more members holds data, and no optimizer.
_scripts: Any = WeakIdKeyDictionary()


@dataclass
class Group:
    """One parameter group's base settings."""

    built: Settings  # The script's, less those that a schedule may have changed before we saw them.
    record: Settings  # Those, in the form for a manifest.
    started: Settings  # The run's record.
    left: Settings  # What the group had when it was first seen or last restored.
    edits: Settings = field(default_factory=dict)  # What the script set just before a rollback.
    moved: set[str] = field(default_factory=set)  # What the loop changes as it goes, as by a schedule.

    def note_moves(self, group: dict[str, Any]) -> None:
        """At a save, so it reads no tensor on a GPU."""
        for key in _HAND_SCHEDULED if "initial_lr" not in group else _HAND_SCHEDULED[1:]:
            value = group.get(key)
            parts = value if isinstance(value, tuple | list) else [value]
            if all(getattr(one, "is_cpu", True) for one in parts) and not are_same(
                plain(value), self.left.get(key)
            ):
                self.moved.add(key)


class Script:
    """What is known of one optimizer. It belongs to the thread that saves and restores."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.defaults = base_settings(getattr(optimizer, "defaults", {}))
        self.is_in_use = False  # Whether it has been saved or restored.
        self.has_scheduler = False
        self.changes: Changes | None = None  # Those of the last restore, until the next save.
        self.schedules: Any = WeakIdKeyDictionary()  # A `Schedule` for each scheduler that was restored.
        self._is_torchs = type(optimizer).__module__.startswith("torch.")
        self._groups: dict[int, Group] = {}  # By id of the first parameter, since a load may replace a group.

    @staticmethod
    def of(optimizer: Optimizer) -> "Script":
        script: Script = _scripts.get(optimizer) or _scripts.setdefault(optimizer, Script(optimizer))
        return script

    def is_setting(self, key: str) -> bool:
        """For certain. Some optimizers keep their state beside their settings, as Prodigy does its `d`."""
        return key in _USUAL or (self._is_torchs and key in self.defaults)

    def groups(self, optimizer: Optimizer, *, late: bool = False) -> list[Group]:
        """`late` says that training may have begun."""
        found = []
        for at, group in enumerate(optimizer.param_groups):
            key = id(group["params"][0]) if group["params"] else at
            if key not in self._groups:
                self._groups[key] = self._first_seen(optimizer, group, late or self.is_in_use)
            found.append(self._groups[key])
        return found

    def schedule(self, scheduler: Any) -> Schedule:
        self.has_scheduler = True
        known: Schedule = self.schedules.get(scheduler) or Schedule(scheduler)
        self.schedules[scheduler] = known
        return known

    def _first_seen(self, optimizer: Optimizer, group: dict[str, Any], late: bool) -> Group:
        now = base_settings(group)
        built = {
            key: value for key, value in now.items() if not late or self._is_as_built(optimizer, group, key)
        }
        # A schedule that fills a tensor changes the optimizer's default with it.
        unsure = [key for key in now if key not in built and not _is_tensor(optimizer, key)]
        record = {
            key: value for key, value in built.items() if key not in _KERNELS and type(value) is not str
        }
        if defaults := {key: self.defaults[key] for key in unsure if key in self.defaults}:
            record[DEFAULTS] = defaults
        return Group(built, record, record, now)

    def _is_as_built(self, optimizer: Optimizer, group: dict[str, Any], key: str) -> bool:
        """A guess, for a script that saves without a restore. In doubt, a hand-written schedule set it."""
        if "initial_lr" in group and self.is_setting(key):
            return True
        if key not in self.defaults or _is_tensor(optimizer, key):
            return False
        if are_same(plain(group[key]), self.defaults[key]):
            return True
        values = [plain(one.get(key)) for one in optimizer.param_groups[:_LONG]]
        has_default = any(are_same(value, self.defaults[key]) for value in values)
        varies = key != "lr" and not all(are_same(value, values[0]) for value in values)
        return self.is_setting(key) and (has_default or varies)


def _is_tensor(optimizer: Optimizer, key: str) -> bool:
    return type(getattr(optimizer, "defaults", {}).get(key)) in PLAIN


def note_built(state: object) -> list[Optimizer]:
    """Before training begins, and before a restore can overwrite anything. Returns the state's optimizers."""
    found = {id(real): real for _, reals in _optimizers_in(state, ()) for real in reals}
    for real in found.values():
        Script.of(real).groups(real)
    return list(found.values())


def first_settings(state: object) -> dict[str, list[Settings]]:
    """For the manifest of a save: each optimizer's records, by its place in the state."""
    found: dict[str, list[Settings]] = {}
    for path, reals in _optimizers_in(state, ()):
        records = found[label(path)] = []
        for real in reals:
            script = Script.of(real)
            for known, group in zip(script.groups(real, late=True), real.param_groups, strict=True):
                known.note_moves(group)
                records.append(known.started)
            script.is_in_use = True
            if script.changes:
                script.changes = None
                for schedule in script.schedules.values():
                    schedule.forget_load()
    return found


def _optimizers_in(value: Any, path: Path) -> Iterator[tuple[Path, list[Optimizer]]]:
    """It looks at no module and no long container, since every save calls it. It notes schedulers too."""
    if isinstance(value, PerRank | Replicated):
        yield from _optimizers_in(value.value, path)
    elif path and engines.is_engine(engine := undeclared(value)):
        if real := engines.optimizer_of(engine):
            Script.of(real).has_scheduler |= vars(engine).get("lr_scheduler") is not None
            yield (part_for(engines.key_of_rest(path), ()), "optimizer"), [real]
    elif isinstance(value, Merged):
        if reals := [real for part in value.parts for real in optimizers.unwrap(part)]:
            yield path, reals
    elif isinstance(value, dict | list | tuple) or (not path and isinstance(value, Mapping)):
        if not path or (len(path) < 4 and len(value) <= _LONG):
            for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
                if type(member) not in _LEAVES and (
                    not isinstance(member, Module) or engines.is_engine(member)
                ):
                    yield from _optimizers_in(member, (*path, part_for(key, path)))
    elif not path:
        return  # It is no state, as the caller will say.
    elif reals := optimizers.unwrap(value):
        yield path, reals
    elif is_instance(value):
        yield from _optimizers_in(fields_of(value), path)
    elif is_stateful(value):
        for scheduler in [value] if isinstance(value, LRScheduler) else schedulers_in(value):
            for real in optimizers_of(scheduler):
                Script.of(real).has_scheduler = True
        if not isinstance(value, LRScheduler) and (reals := optimizers.held_by(value)):
            yield path, reals
