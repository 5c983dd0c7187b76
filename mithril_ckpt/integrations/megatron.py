"""Saves and loads Megatron-Core's sharded state dicts, in place of `dist_checkpointing.save` and `load`.

    A step's key    Holds
    model           Whole tensors by Megatron's global key, each rank giving its boxes as `Shards`
    optimizer       The same, for the keys that Megatron gives its optimizers' state
    objects         Each `ShardedObject` by its unique key. Every rank stores those that it has
    common          All else, as rank 0 has it

Every rank lists all of its keys, also those of which it stores nothing. So a load in the layout that saved
finds them in the rank's own manifest.
"""

import copy
import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, merge, nested_values
from megatron.core.dist_checkpointing.mapping import ShardedObject, apply_factory_merges
from megatron.core.dist_checkpointing.state_dict_utils import load_preprocess
from megatron.core.dist_checkpointing.utils import extract_sharded_base
from torch.nn import Module

from mithril_ckpt import loading
from mithril_ckpt.checkpointer import Checkpointer, world_of
from mithril_ckpt.errors import Damaged, InvalidArgument, StateMismatch, UnsupportedState, warn
from mithril_ckpt.integrations.framework_checks import Framework
from mithril_ckpt.integrations.megatron_copies import Copies
from mithril_ckpt.integrations.megatron_state import (
    SortedState,
    by_section,
    check_leaf,
    check_skipped,
    for_loading,
    has_distributed_optimizer,
    shards_for,
)
from mithril_ckpt.options import DEFAULT_TIMEOUT_S, wait_seconds
from mithril_ckpt.restore.planning.selection import OWN_OR_FIRST, RANK_0
from mithril_ckpt.restore.restorer import Restored
from mithril_ckpt.save.handle import SaveHandle
from mithril_ckpt.state.optimizers import unwrap
from mithril_ckpt.state.shards import Shards
from mithril_ckpt.world.agreement import Agreement

__all__ = ["Loaded", "load", "load_common", "load_into", "save"]

_MEGATRON = Framework(
    "megatron.core",
    tested=("0.21", "0.21"),
    uses={
        "megatron.core.dist_checkpointing.mapping:ShardedTensor": (
            ".key .data .global_shape .global_offset replica_id allow_shape_mismatch init_data"
        ),
        "megatron.core.dist_checkpointing.mapping:ShardedObject": "unique_key",
        "megatron.core.dist_checkpointing.mapping:ShardedTensorFactory": "build",
        "megatron.core.fp8_utils": "dequantize_fp8_tensor is_float8tensor",
        "megatron.core.optimizer:ChainedOptimizer": ".chained_optimizers",
    },
)
_check_release = cache(_MEGATRON.check)


class Loaded(dict[Any, Any]):
    """A state dict as Megatron's own load gives it. `restored` says which step it is, and from where."""

    def __init__(self, state: Mapping[Any, Any], restored: Restored) -> None:
        super().__init__(state)
        self.restored = restored


class _Choice(NamedTuple):
    step: int | str | None = None
    epoch: int | None = None
    healthy: bool = False


@dataclass
class _Notes:
    """What the calls with one Checkpointer leave for each other."""

    copies: Copies = field(default_factory=Copies)
    common: tuple[_Choice, Loaded] | None = None  # Of a `load_common` that no `load` has followed yet.


_notes: "weakref.WeakKeyDictionary[Checkpointer, _Notes]" = weakref.WeakKeyDictionary()


def save(
    ckpt: Checkpointer,
    step: int,
    sharded_state_dict: Mapping[Any, Any],
    *,
    optimizer: Any = None,
    content_metadata: Mapping[str, Any] | None = None,
    durable: bool = False,
    metrics: Mapping[str, Any] | None = None,
) -> SaveHandle:
    """`Checkpointer.save` for a sharded state dict, which is left as it is. Every rank calls it.

    >>> megatron.save(ckpt, iteration, {"model": model.sharded_state_dict()})

    Args:
        optimizer: The Megatron optimizer that trains this state, or a list of them. With it, its state is
            checked for NaN as the weights are, and `overlap=True` can copy both until its next step.
        content_metadata: As for Megatron's own save: it comes back in the common state, under that name.
    """
    notes, agreement = _notes_of(ckpt), world_of(ckpt).agreement
    notes.common = None

    def sort() -> SortedState:
        _check_is_dict(sharded_state_dict)
        return SortedState(sharded_state_dict, content_metadata, _torch_optimizers(optimizer))

    if notes.copies.are_due:
        found = agreement.all_or_none(sort, "call megatron.save", UnsupportedState)
        notes.copies.find(agreement, found.forms, found.not_trained)
    else:
        found = sort()
    state = by_section(found.shards(notes.copies), found.objects)
    if agreement.rank == 0:
        state["common"] = found.common
    return ckpt.save(step, state, durable=durable, metrics=metrics)


def load(
    ckpt: Checkpointer,
    sharded_state_dict: Mapping[Any, Any] | Callable[[Loaded], Mapping[Any, Any]],
    step: int | str | None = None,
    *,
    epoch: int | None = None,
    healthy: bool = False,
    strict: bool = True,
    cast: bool = False,
) -> Loaded | None:
    """The state dict that Megatron's own load would return, or None for a new run. Every rank calls it.

    The tensors are filled in place, in any layout. The keywords are those of `Checkpointer.restore`. After
    `load_common` it reads the same step, unless it is given another. In place of the dict, give a function
    that builds it from the saved common state: that is not called for a new run.

    >>> if loaded := megatron.load(ckpt, lambda common: {"model": model.sharded_state_dict()}):
    ...     model.load_state_dict(loaded["model"])
    """
    notes, choice, common = _notes_of(ckpt), _Choice(step, epoch, healthy), None
    if notes.common and _goes_on(*notes.common, choice):
        choice, common = notes.common
    if callable(sharded_state_dict) and not isinstance(sharded_state_dict, Module):
        if (seen := _read_common(ckpt, choice) if common is None else _copy_of(common)) is None:
            return None
        sharded_state_dict = sharded_state_dict(seen)

    def restore(state: dict[str, Any]) -> Restored | None:
        if common is not None:
            del state["common"]  # A restore of other keys stays with the last one's step.
        restored = ckpt.restore(state, **choice._asdict(), strict=strict, cast=cast)
        if common is not None:
            first = common.restored
            if not restored or (restored.step, restored.epoch) != (first.step, first.epoch):
                raise Damaged(
                    f"load_common read step {first.step} of epoch {first.epoch}, whose tensors cannot be "
                    "read. Give both calls an older step."
                )
            state["common"] = _copy_of(common)
        return restored

    loaded = _load(sharded_state_dict, restore, world_of(ckpt).agreement, strict)
    notes.common = None
    if loaded is None and has_distributed_optimizer(sharded_state_dict):
        warn(
            "the run is new, but a dict was built to load a distributed optimizer. With is_loading=True, "
            "Megatron leaves that optimizer's moments uninitialised, and training would start from those. "
            "Give megatron.load a function that builds the dict, or ask load_common first."
        )
    return loaded


def load_common(
    ckpt: Checkpointer, step: int | str | None = None, *, epoch: int | None = None, healthy: bool = False
) -> Loaded | None:
    """The common state alone, or None for a new run. Every rank calls it, and the next `load` takes its step.

    >>> metadata = megatron.load_common(ckpt)["content_metadata"]
    """
    notes, choice = _notes_of(ckpt), _Choice(step, epoch, healthy)
    notes.common = None
    if (common := _read_common(ckpt, choice)) is not None:
        notes.common = choice, _copy_of(common)
    return common


def load_into(
    sharded_state_dict: Mapping[Any, Any],
    root: str | os.PathLike[str],
    step: int | str | None = None,
    **options: Any,
) -> Loaded:
    """Like `load`, from another run's `root`, which stays as it is. `options` are those of `mc.load_into`.

    >>> loaded = megatron.load_into({"model": model.sharded_state_dict()}, "s3://bucket/pretrained")
    """
    _check_release()
    restore = partial(loading.load_into, root=root, step=step, **options)
    timeout_s = wait_seconds(options.get("timeout", DEFAULT_TIMEOUT_S), "timeout")
    with closing(Agreement.of(options.get("process_group"), timeout_s)) as agreement:
        loaded = _load(sharded_state_dict, restore, agreement, options.get("strict", True))
    assert loaded is not None
    return loaded


def _load(
    given: Any, restore: Callable[[dict[str, Any]], Restored | None], agreement: Agreement, strict: bool
) -> Loaded | None:
    def sort() -> tuple[Any, Any, Any, dict[str, Shards]]:
        _check_is_dict(given)
        wanted, local, factories = load_preprocess(dict_list_map_outplace(for_loading, given))
        wanted, rest = extract_sharded_base(wanted)
        for leaf in nested_values(rest):
            check_leaf(leaf)
        return wanted, local, factories, shards_for(nested_values(wanted))

    what = "load the sharded state dict"
    wanted, local, factories, tensors = agreement.all_or_none(sort, what, UnsupportedState)
    objects = {
        one.unique_key: OWN_OR_FIRST for one in nested_values(wanted) if isinstance(one, ShardedObject)
    }
    state = by_section(tensors, objects) | {"common": RANK_0}
    if (restored := restore(state)) is None:
        return None
    if not strict:
        agreement.all_or_none(partial(check_skipped, given, restored.skipped), what, StateMismatch)

    def value_of(leaf: Any) -> Any:
        if not isinstance(leaf, ShardedObject):
            return leaf.data.detach()
        return leaf.data if objects[leaf.unique_key] is OWN_OR_FIRST else objects[leaf.unique_key]

    loaded = {} if state["common"] is RANK_0 else state["common"]  # Left out by strict=False.
    merge(loaded, local)
    merge(loaded, dict_list_map_outplace(value_of, wanted))
    return Loaded(apply_factory_merges(loaded, factories), restored)


def _read_common(ckpt: Checkpointer, choice: _Choice) -> Loaded | None:
    state = {"common": RANK_0}
    restored = ckpt.restore(state, **choice._asdict())
    return Loaded(state["common"], restored) if restored else None


def _copy_of(common: Loaded) -> Loaded:
    return Loaded(copy.deepcopy(dict(common)), common.restored)


def _goes_on(first: _Choice, common: Loaded, then: _Choice) -> bool:
    """Whether `then` asks for nothing that the step of `load_common` is not."""
    read = common.restored
    same = then.step in (None, first.step, read.step) and then.epoch in (None, read.epoch)
    return same and (read.healthy or not then.healthy)


def _notes_of(ckpt: Checkpointer) -> _Notes:
    if not isinstance(ckpt, Checkpointer):
        raise InvalidArgument(f"the first argument must be an mc.Checkpointer, not a {type(ckpt).__name__}")
    ckpt._check_open()
    _check_release()
    return _notes.get(ckpt) or _notes.setdefault(ckpt, _Notes())


def _check_is_dict(given: object) -> None:
    if not isinstance(given, dict):
        raise InvalidArgument(
            "sharded_state_dict must be a dict, such as {'model': model.sharded_state_dict()}, not a "
            f"{type(given).__name__}"
        )


def _torch_optimizers(given: Any) -> list[Any]:
    """Those that do the stepping. A rank with nothing to train has a Megatron optimizer without one."""
    members = given if isinstance(given, list | tuple) else getattr(given, "chained_optimizers", None)
    if members is not None:
        return [real for member in members for real in _torch_optimizers(member)]
    if not (reals := unwrap(given)) and given is not None and not hasattr(given, "is_stub_optimizer"):
        raise InvalidArgument(f"optimizer must be a Megatron optimizer, not a {type(given).__name__}")
    return reals
