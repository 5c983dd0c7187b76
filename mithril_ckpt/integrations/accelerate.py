"""Saves all that an Accelerator has prepared, and resumes the script's own loop where it stopped."""

import os
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import ExitStack
from typing import Any, Self

from accelerate import Accelerator

from mithril_ckpt.checkpointer import Checkpointer
from mithril_ckpt.errors import InvalidArgument
from mithril_ckpt.integrations.accelerate_objects import PreparedObjects
from mithril_ckpt.integrations.accelerate_position import LoopPosition
from mithril_ckpt.integrations.framework_checks import TESTED_TORCH, Framework
from mithril_ckpt.integrations.frozen_base_option import FrozenBaseOption, checked_frozen_base
from mithril_ckpt.integrations.loader_workers import LOADERS
from mithril_ckpt.integrations.resume_options import ResumeOptions
from mithril_ckpt.integrations.worker_generators import ITERATORS
from mithril_ckpt.options import count
from mithril_ckpt.restore.planning.selection import OWN_OR_FIRST
from mithril_ckpt.save.handle import SaveHandle
from mithril_ckpt.state.markers import PerRank

__all__ = ["MithrilCheckpoint"]

_ACCELERATE = Framework(
    "accelerate",
    tested=("1.16", "1.16"),
    uses={
        "accelerate:Accelerator": """._custom_objects ._dataloaders ._models ._optimizers
            ._save_model_state_pre_hook ._schedulers backward distributed_type gradient_accumulation_steps
            .gradient_state is_fsdp2 num_processes .scaler .step sync_gradients""",
        "accelerate.data_loader:DataLoaderDispatcher": """.base_dataloader .iteration .split_batches
            .submesh_tp""",
        "accelerate.data_loader:DataLoaderShard": """.base_dataloader end_of_dataloader .iteration
            .use_stateful_dataloader""",
        "accelerate.data_loader:SeedableRandomSampler": ".epoch .initial_seed",
        "accelerate.state:GradientState": "_set_sync_gradients dataloader_references",
        "accelerate.utils.deepspeed": "DeepSpeedOptimizerWrapper DeepSpeedSchedulerWrapper",
    },
)
_TORCH = Framework(
    "torch", TESTED_TORCH, uses={"torch.utils.data.dataloader:_BaseDataLoaderIter": "._base_seed _next_index"}
)


class MithrilCheckpoint:
    """Restores the run's newest step, if it has one. Make it after the last `prepare`, just before the loop.

    >>> with MithrilCheckpoint(accelerator, "s3://bucket/run-7", remote_every=500) as ckpt:
    ...     for epoch in ckpt.epochs(3):
    ...         for batch in loader:  # After a resume, the rest of the epoch.
    ...             train_on(batch)
    ...             ckpt.save()

    Args:
        extra_state: More to save and restore in place, such as `{"best_loss": math.inf}`.
        resume_from: A step or a pin's name; by default the newest step.
        frozen_base: True promises that the parameters that need no gradient never change, as `FrozenBase`
            does. "fingerprint" also leaves them out of the steps, as its `store=False` does.
        healthy, strict, cast, hyperparameters: For the resume, as in `Checkpointer.restore`.
        options: For the `Checkpointer`.

    Attributes:
        step: The last one that was saved or restored; 0 in a new run.
        restored: The `Restored`, or None in a new run.
        checkpointer: For `should_stop`, `pin` and the like.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        root: str | os.PathLike[str],
        *,
        extra_state: MutableMapping[str, Any] | None = None,
        resume_from: int | str | None = None,
        frozen_base: FrozenBaseOption = False,
        healthy: bool = False,
        strict: bool = True,
        cast: bool = False,
        hyperparameters: str = "saved",
        **options: Any,
    ) -> None:
        for framework in (_ACCELERATE, _TORCH, ITERATORS, LOADERS):
            framework.check()
        if not isinstance(accelerator, Accelerator):
            raise InvalidArgument(f"give the Accelerator first, not a {type(accelerator).__name__}")
        resume = ResumeOptions(resume_from, healthy, strict, cast, hyperparameters)
        self._objects = PreparedObjects(accelerator, checked_frozen_base(frozen_base))
        self._position = LoopPosition(accelerator)
        self._extra_state = {} if extra_state is None else extra_state
        state = self._state(OWN_OR_FIRST, None)
        with ExitStack() as stack:
            self.checkpointer = stack.enter_context(Checkpointer(root, **options))
            self.restored = resume.restore(self.checkpointer, state)
            self.step = self.restored.step if self.restored else 0
            self._extra_state.update({key: state[key] for key in self._extra_state})
            stack.enter_context(self._position.watching())
            if state["accelerator"] is not OWN_OR_FIRST:
                self._position.resume(state["accelerator"], state["data"].value)
            self._open = stack.pop_all()

    def epochs(self, total: int) -> Iterator[int]:
        """In place of `range(total)`: it begins at the epoch that the restored step had not finished."""
        return self._position.epochs(count(total, "the number of epochs", 0))

    def save(
        self, step: int | None = None, *, durable: bool = False, metrics: Mapping[str, Any] | None = None
    ) -> SaveHandle:
        """As `Checkpointer.save`; `step` is by default one more than the last. Call it on all ranks.

        A resume goes on at the next batch or, if no loader is being read, at the next epoch. So make this the
        last thing that the loop does for a batch or an epoch.
        """
        step = self.step + 1 if step is None else step
        self._objects.check_unchanged()
        state = self._state(*self._position.describe())
        handle = self.checkpointer.save(step, state, durable=durable, metrics=metrics)
        self.step = int(step)
        return handle

    def close(self) -> None:
        """Waits until the newest step is in every tier, and leaves the loaders as Accelerate made them."""
        self._open.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._open.__exit__(*exception)

    def _state(self, shared: Any, private: Any) -> dict[str, Any]:
        state = {**self._objects.state, "accelerator": shared, "data": PerRank(private)}
        if taken := [key for key in self._extra_state if key in state]:
            raise InvalidArgument(f"MithrilCheckpoint saves {taken} itself. Rename them in extra_state.")
        return state | dict(self._extra_state)
