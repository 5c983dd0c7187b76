"""The step that `load_best_model_at_end` loads. A pin keeps it, in place of the Trainer's folder."""

from contextlib import suppress
from typing import Any

from mithril_ckpt.checkpointer import Checkpointer
from mithril_ckpt.errors import StepNotFound, warn
from mithril_ckpt.restore.restorer import Restored


class BestStep:
    """Owns the pin `best-N`. All ranks make the same calls, and the one that `pins` acts."""

    def __init__(self, checkpointer: Checkpointer, *, pins: bool) -> None:
        self._checkpointer, self._pins = checkpointer, pins
        self.pinned: int | None = None

    def move_to(self, step: int) -> None:
        """Once it is saved. The new pin comes first, so that a crash never leaves the run without one."""
        previous, self.pinned = self.pinned, step
        if self._pins:
            self._unpin(step)  # Left by a line of steps that was rolled back.
            self._checkpointer.pin(step, f"best-{step}")
            if previous not in (None, step):
                self._unpin(previous)

    def resume(self, restored: Restored, step: int | None, state: Any) -> None:
        """`step` is the best one that `restored` knew of, and `state` the `TrainerState`."""
        self.pinned = step
        if step == restored.step:  # The job may have died between the save and the pin.
            self.move_to(step)
        if step is not None and any(key.startswith("model[") for key in restored.skipped):
            warn(
                "the model has changed, so load_best_model_at_end considers only the steps from here on. The "
                f"best one so far stays under the pin 'best-{step}'."
            )
            self.pinned = state.best_global_step = state.best_metric = None

    def load(self, model: Any) -> None:
        """It may be from before the run went on with another dtype."""
        if self.pinned is not None:
            self._checkpointer.restore({"model": model}, f"best-{self.pinned}", cast=True)

    def _unpin(self, step: int | None) -> None:
        with suppress(StepNotFound):
            self._checkpointer.unpin(f"best-{step}")
