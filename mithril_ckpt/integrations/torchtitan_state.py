"""torchtitan's training state as a state of ours, under torchtitan's own keys.

model, optimizer    the live objects, so a save calls no `state_dict` of torchtitan's containers
dataloader, ema     the union of the ranks' `state_dict`s, as in torchtitan's own checkpoints
train_state         each rank's own, and rank 0's after a resize
rng                 each rank's own, and only in the layout that saved it
job                 that layout, and whether the step ended the training
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from mithril_ckpt.errors import InvalidArgument, StateMismatch, warn
from mithril_ckpt.restore.planning.selection import OWN_OR_FIRST
from mithril_ckpt.restore.restorer import Restored
from mithril_ckpt.state.markers import RNG, Merged, Replicated

MODEL, OPTIMIZER, LR_SCHEDULER, EMA = "model", "optimizer", "lr_scheduler", "ema"
DATALOADER, TRAIN_STATE, GENERATORS, JOB = "dataloader", "train_state", "rng", "job"
_DEGREES = ("dp_replicate", "dp_shard", "cp", "tp", "pp")
# torchtitan 0.3 splits its fused weights in a `state_dict`. That copies them, and gathers QKV on every rank.
_SPLITTING_HOOKS = ("_split_qkv_on_save", "_split_w13_on_save")

Read = Callable[[dict[str, Any]], Restored | None]


class TrainingState:
    """Owns no values: `objects` are the trainer's, as torchtitan's manager lists them."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        if taken := [key for key in (GENERATORS, JOB) if key in objects]:
            raise InvalidArgument(f"Mithril saves {taken} itself. Give the trainer's states other names.")
        if not (kind := type(objects[OPTIMIZER])).state_dict.__module__.startswith("torchtitan.components."):
            raise InvalidArgument(
                f"{kind.__name__} has a state_dict of its own, and only the optimizers in it would be saved. "
                "Keep what it adds in the trainer's state_dict."
            )
        self._objects = {key: value for key, value in objects.items() if value is not None}
        self._parts: list[Module] = objects[MODEL].model
        self._splitters = [
            (module._state_dict_hooks, number, hook)
            for part in self._parts
            for module in part.modules()
            for number, hook in module._state_dict_hooks.items()
            if getattr(hook, "__name__", None) in _SPLITTING_HOOKS
        ]
        trainer = objects.get(TRAIN_STATE)
        dims = getattr(trainer, "parallelism_context", None) or getattr(trainer, "parallel_dims", None)
        self._layout = {name: getattr(dims, name, 1) for name in _DEGREES}
        self._by_key = self._objects.keys() & {DATALOADER, EMA}

    @contextmanager
    def to_save(self, *, is_last: bool) -> Iterator[dict[str, Any]]:
        state = self._objects | {MODEL: Merged(self._parts), GENERATORS: RNG()}
        state[JOB] = Replicated({"layout": self._layout, "is_last": is_last})
        state |= {key: Merged([_state_of(state[key])]) for key in self._by_key}
        if TRAIN_STATE in state:
            state[TRAIN_STATE] = self._objects[TRAIN_STATE].state_dict()
        with self._fused():
            yield state

    def restore_model(self, read: Read) -> Restored | None:
        with self._fused():
            restored = read({MODEL: Merged(self._parts)})
        self._restart_average()
        return restored

    def restore(self, read: Read, layout: dict[str, int], excluded: Collection[str]) -> Restored | None:
        """Of a step that was saved in `layout`."""
        wanted = {key: value for key, value in self._objects.items() if key not in excluded}
        if excluded:
            warn(f"exclude_from_loading leaves {sorted(excluded)} as built, at this and every later start")
        if hasattr(wanted.get(DATALOADER), "_rank_id") and _readers(layout) != _readers(self._layout):
            raise StateMismatch(
                f"the step was saved with a data-parallel degree of {_readers(layout)}, and this job has "
                f"{_readers(self._layout)}. torchtitan cannot reshard its data loader. To read the data from "
                f"its start, resume once with exclude_from_loading=['{DATALOADER}']."
            )
        dicts = {key: _places_for(key, wanted[key]) for key in self._by_key & wanted.keys()}
        state = wanted | {key: Merged([one]) for key, one in dicts.items()} | {MODEL: Merged(self._parts)}
        if TRAIN_STATE in state:
            state[TRAIN_STATE] = OWN_OR_FIRST
        if layout == self._layout:
            state[GENERATORS] = RNG()
        else:  # Ranks that share a stage must draw the same numbers, and another stage's would not.
            warn(
                f"the step was saved with {_shown(layout)}, and this job has {_shown(self._layout)}. So the "
                "random generators stay as they were seeded."
            )
        with self._fused(), _rates_in_place(self._objects[OPTIMIZER]):
            restored = read(state)
        if restored:
            self._hand_over(state, dicts, restored.skipped)
        return restored

    def _hand_over(self, state: dict[str, Any], dicts: dict[str, Any], skipped: list[str]) -> None:
        """What a restore cannot fill in place."""
        generators = RNG().state_dict()
        if TRAIN_STATE in state:
            self._objects[TRAIN_STATE].load_state_dict(state[TRAIN_STATE])
        whole = dicts.keys() - {label.partition("[")[0] for label in skipped}
        for key in whole:
            _load(self._objects[key], dicts[key])
        if EMA not in whole:
            self._restart_average()
        if LR_SCHEDULER in state:
            # The container does not save these, so the script's would overrule the restored rates.
            for scheduler in state[LR_SCHEDULER]:
                scheduler.base_lrs = [group["initial_lr"] for group in scheduler.optimizer.param_groups]
            state[LR_SCHEDULER].load_state_dict(state[LR_SCHEDULER].state_dict())
        RNG().load_state_dict(generators)  # A loader draws as it starts, and the saved run's had started.

    def _restart_average(self) -> None:
        """From the model's weights. torchtitan warns of it."""
        if EMA in self._objects:
            self._objects[EMA].load_state_dict({})

    @contextmanager
    def _fused(self) -> Iterator[None]:
        """Inside, a module's `state_dict` has its fused weights as they are trained."""
        for hooks, number, _ in self._splitters:
            del hooks[number]
        try:
            yield
        finally:
            for hooks, number, hook in self._splitters:
                hooks[number] = hook
                hooks.move_to_end(number, last=False)  # The module's constructor added it.


@contextmanager
def _rates_in_place(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """For a CUDA graph, torchtitan keeps each rate in a tensor, which it saves as a number."""
    before = [[group["lr"] for group in one.param_groups] for one in optimizers]
    yield
    for optimizer, rates in zip(optimizers, before, strict=True):
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            if isinstance(rate, Tensor):
                group["lr"] = rate.fill_(group["lr"])


def _unpickled(holder: Any) -> Any:
    """For torchtitan 0.3's loader, which only pickles torchdata's state: the methods that it wraps."""
    owner = next(kind for kind in type(holder).__mro__ if "state_dict" in vars(kind))
    return super(owner, holder) if owner.__name__ == "ParallelAwareDataloader" else None


def _state_of(holder: Any) -> dict[str, Any]:
    inner = _unpickled(holder)
    return {holder._rank_id: inner.state_dict()} if inner is not None else dict(holder.state_dict())


def _places_for(key: str, holder: Any) -> dict[str, Any]:
    """Tensors are filled in place, but a loader's state changes its form as it goes."""
    if _unpickled(holder) is not None:
        return {holder._rank_id: None}
    return dict.fromkeys(holder.state_dict()) if key == DATALOADER else dict(holder.state_dict())


def _load(holder: Any, saved: dict[str, Any]) -> None:
    if (inner := _unpickled(holder)) is not None:
        inner.load_state_dict(saved[holder._rank_id])
        inner.state_dict()  # This starts the iterator that the training will use.
    else:
        holder.load_state_dict(saved)


def _readers(layout: dict[str, int]) -> int:
    return layout["dp_replicate"] * layout["dp_shard"]


def _shown(layout: dict[str, int]) -> str:
    return ", ".join(f"{name}={degree}" for name, degree in layout.items() if degree > 1) or "one rank"
