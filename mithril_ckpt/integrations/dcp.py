"""A writer and a reader that give `dcp.save`, `dcp.async_save` and `dcp.load` the tiers.

DCP's planners are only the way in: the adapters take the caller's own objects from them, hand those to the
Checkpointer, and leave DCP an empty plan. So no value is pickled, and no tensor is copied twice.
"""

import io
import os
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

from torch.distributed.checkpoint import (
    BytesStorageMetadata,
    DefaultLoadPlanner,
    DefaultSavePlanner,
    LoadPlan,
    LoadPlanner,
    Metadata,
    SavePlan,
    SavePlanner,
    StorageReader,
    StorageWriter,
)
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from mithril_ckpt.checkpointer import Checkpointer
from mithril_ckpt.convert.dcp_keys import nested
from mithril_ckpt.errors import InvalidArgument, StepNotFound
from mithril_ckpt.integrations.dcp_caller_state import as_given, being_loaded, put_back
from mithril_ckpt.integrations.framework_checks import TESTED_TORCH, Framework, own
from mithril_ckpt.options import count
from mithril_ckpt.restore.planning.selection import Selection
from mithril_ckpt.restore.restorer import Restored
from mithril_ckpt.save.handle import SaveHandle
from mithril_ckpt.state import codecs
from mithril_ckpt.wire.messages import TIERS

__all__ = ["MithrilReader", "MithrilWriter"]

_T = TypeVar("_T")
_SAVE_HOOKS = "create_local_plan resolve_data lookup_object transform_object"
_LOAD_HOOKS = "create_local_plan load_bytes resolve_tensor commit_tensor lookup_tensor transform_tensor"
_TORCH = Framework(
    "torch",
    TESTED_TORCH,
    uses={
        "torch.distributed.checkpoint:DefaultSavePlanner": f"""{_SAVE_HOOKS} set_up_planner
            .flatten_state_dict .mappings .state_dict""",
        "torch.distributed.checkpoint:DefaultLoadPlanner": f"""{_LOAD_HOOKS} .allow_partial_load
            .original_state_dict""",
        "torch.distributed.checkpoint.default_planner": "_EmptyStateDictLoadPlanner",
        "torch.distributed.checkpoint.staging:AsyncStager": "_synchronize_after_execute",
    },
)

# Only for reading: some stored steps hold a BytesIO under this codec.
codecs.by_name["io.BytesIO"] = codecs.Codec("io.BytesIO", io.BytesIO.getvalue, io.BytesIO)


class _Adapter:
    """The hooks that a writer and a reader have in common. The caller owns the Checkpointer."""

    def __init__(self, checkpointer: Checkpointer) -> None:
        if not isinstance(checkpointer, Checkpointer):
            raise InvalidArgument(
                f"{type(self).__name__} takes a Checkpointer, not {checkpointer!r}. Open one for the whole "
                "run with mc.Checkpointer(root)."
            )
        self._checkpointer = checkpointer

    def prepare_global_plan(self, plans: list[_T]) -> list[_T]:
        return plans

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            raise InvalidArgument(
                f"checkpoint_id={checkpoint_id!r} would be ignored: the Checkpointer names the run, and the "
                "adapter's step names the checkpoint. Leave it out."
            )

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False


class MithrilWriter(_Adapter, StorageWriter, AsyncStager):
    """Saves one step. Under `dcp.async_save` it is also the stager, so the state is copied once.

    `dcp.save` returns, or the future of `dcp.async_save` completes, once the step is complete in `tier`.
    `"local"` and `"remote"` send the step to every tier, whatever the schedule.

    >>> dcp.save(state, storage_writer=MithrilWriter(ckpt, step))
    """

    _synchronize_after_execute = False

    def __init__(self, checkpointer: Checkpointer, step: int, *, tier: str = "memory") -> None:
        _TORCH.check(MithrilWriter)
        if tier not in TIERS:
            raise InvalidArgument(f"tier must be one of {', '.join(map(repr, TIERS))}, not {tier!r}")
        super().__init__(checkpointer)
        self._step, self._tier = count(step, "step", 0), tier
        self._staged: SaveHandle | None = None

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        self._staged = self._save(state_dict)
        return {}

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        handle, self._staged = self._staged, None
        if handle:
            _default_planner(planner, DefaultSavePlanner, f"set_up_planner {_SAVE_HOOKS}")
        else:
            handle = self._save(_state_of(_default_planner(planner, DefaultSavePlanner, _SAVE_HOOKS)))
        handle.wait(self._tier)
        return _completed([])

    @own
    def _save(self, state: Mapping[str, Any]) -> SaveHandle:
        handle = self._checkpointer.save(self._step, state, durable=self._tier in ("local", "remote"))
        handle.wait_copied()  # DCP's callers may change anything next, even with overlap=True.
        return handle

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return SavePlan([], planner_data={})

    def set_up_storage_writer(self, *args: Any, **kwargs: Any) -> None:
        """The Checkpointer knows its ranks."""

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """The agents commit."""

    def __reduce__(self) -> NoReturn:
        raise InvalidArgument(
            "a MithrilWriter cannot move to another process, and the agent is one already. Leave out "
            "async_checkpointer_type."
        )


class MithrilReader(_Adapter, StorageReader):
    """Fills what `dcp.load` is given from the newest whole step, or from `step` (a number or a pin's name).

    Afterwards `restored` says which step that was. As with any reader, it is an error if there is none.

    >>> if ckpt.steps():
    ...     dcp.load(state, storage_reader=MithrilReader(ckpt))
    """

    def __init__(
        self, checkpointer: Checkpointer, step: int | str | None = None, *, epoch: int | None = None
    ) -> None:
        _TORCH.check(MithrilReader)
        super().__init__(checkpointer)
        self._step, self._epoch = step, epoch
        self._given: dict[Any, Any] | None = None
        self.restored: Restored | None = None

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        stock = _default_planner(planner, DefaultLoadPlanner, _LOAD_HOOKS)
        if type(planner).__name__ == "_EmptyStateDictLoadPlanner":
            raise InvalidArgument("MithrilReader needs a state to fill. To read without one, call mc.load.")
        given, self._given = self._given, None
        if given is None:
            raise InvalidArgument("MithrilReader works only inside dcp.load. Call that, or ckpt.restore.")
        whole = put_back(stock.original_state_dict, given)
        state = Selection({key: whole[key] for key in given}, partial=stock.allow_partial_load)
        self.restored = self._checkpointer.restore(state, self._step, epoch=self._epoch)
        if self.restored is None:
            raise StepNotFound(
                "this run has no checkpoint to load. Check the Checkpointer's root, or call dcp.load only "
                "`if ckpt.steps()`."
            )
        stock.original_state_dict.update(state)
        return _completed(None)

    def read_metadata(self) -> Metadata:
        self._given = being_loaded()
        return Metadata(_AnyKey())

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return LoadPlan([])

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        """The Checkpointer knows its ranks."""


class _AnyKey(dict[str, Any]):
    """Lets DCP's planner pass. The restore checks keys and shapes, once it knows which step is readable."""

    def __contains__(self, key: object) -> bool:
        return True

    def __missing__(self, key: str) -> BytesStorageMetadata:
        return BytesStorageMetadata()


def _state_of(planner: DefaultSavePlanner) -> dict[str, Any]:
    if not planner.flatten_state_dict:
        return planner.state_dict
    return as_given(nested(planner.state_dict, planner.mappings))


def _default_planner(planner: object, kind: type[_T], hooks: str) -> _T:
    """Hooks that would never take effect are refused, so that nothing is silently saved in another form."""
    own = [name for name in hooks.split() if getattr(type(planner), name, None) is not getattr(kind, name)]
    if own or not isinstance(planner, kind):
        raise InvalidArgument(
            f"{type(planner).__name__} has its own {', '.join(own) or 'plans'}, which this adapter would "
            f"bypass. Use {kind.__name__}, and transform the state before or after the call."
        )
    return planner


def _completed(value: _T) -> Future[_T]:
    future: Future[_T] = Future()
    future.set_result(value)
    return future
