"""Which of a Lightning fit's logged metrics belong to a step, and when `keep_best` needs that step saved.

Lightning keeps a metric until it is logged again. A step gets only those that were logged since the start of
the batch that made it: in that batch, in the validation after it, and at the end of its epoch.
"""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer

from mithril_ckpt.errors import warn
from mithril_ckpt.format.metrics import Metric
from mithril_ckpt.integrations.logged_metrics import MetricFilter
from mithril_ckpt.options import Options
from mithril_ckpt.state.tensors import is_dtensor


class FitMetrics:
    """Owns what was logged before the last batch. All ranks make the same calls."""

    def __init__(self, trainer: Trainer, options: Options) -> None:
        self._trainer, self._filter, self._overlap = trainer, MetricFilter(options.keep_best), options.overlap
        self._before: dict[str, Any] = {}
        self._step_before = 0
        self._has_summed_up = False  # Whether a validation or the end of an epoch has followed that batch.
        self._validation_is_held = False
        self._told: set[str] = set()

    def begin_batch(self) -> None:
        self._before, self._step_before = self._logged(), self._trainer.global_step
        self._has_summed_up = False

    def end_epoch(self) -> None:
        self._has_summed_up = True

    def validation_is_due(self, original: Callable[[Any], bool], fetcher: Any) -> bool:
        """With `keep_best`, it waits for an optimizer step: no save in between could be resumed exactly."""
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop
        due = original(fetcher) or self._validation_is_held
        goes_on = not (loop.restarting or loop._num_ready_batches_reached() or trainer.should_stop)
        self._validation_is_held = bool(due and self._filter.wanted and goes_on and not self._has_stepped())
        if self._validation_is_held:
            self._warn_once(
                "a validation that falls between two optimizer steps waits for the second, so that keep_best "
                "can keep the weights that it saw. To avoid that, make val_check_interval a multiple of "
                "accumulate_grad_batches."
            )
            return False
        self._has_summed_up |= due
        return due

    def needs_save(self) -> bool:
        """Whether `keep_best` has its metric from a validation or from the end of an epoch."""
        trainer, wanted = self._trainer, self._filter.wanted
        if not wanted or not self._has_summed_up:
            return False
        # It may be logged on rank 0 alone.
        if not trainer.strategy.reduce_boolean_decision(wanted in self._fresh(), all=False):
            return False
        if not self._has_stepped():
            self._warn_once(
                f"keep_best passes over a {wanted!r} that was logged between two optimizer steps. Step the "
                "optimizer at the last batch of each epoch."
            )
        return self._has_stepped()

    def of_step(self) -> dict[str, Metric]:
        if not self._trainer.is_global_zero:
            return {}
        fresh = self._fresh()
        if self._overlap and not self._has_summed_up:  # Such a save does not wait for the GPU.
            fresh = {k: v for k, v in fresh.items() if k == self._filter.wanted or getattr(v, "is_cpu", True)}
        return self._filter.storable(fresh)

    def _has_stepped(self) -> bool:
        return bool(self._trainer.global_step != self._step_before)

    def _logged(self) -> dict[str, Any]:
        """Not `trainer.callback_metrics`, which may compute them, with collectives."""
        return dict(self._trainer._logger_connector._callback_metrics)

    def _fresh(self) -> dict[str, Any]:
        return {name: now for name, now in self._logged().items() if not _same(now, self._before.get(name))}

    def _warn_once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            warn(message)


def _same(now: Any, before: Any) -> bool:
    """Each `self.log` makes a new tensor, and Lightning a new view of the last one after every batch."""
    if now is before or not (torch.is_tensor(now) and torch.is_tensor(before)):
        return now is before
    pair: list[Any] = [now, before]
    now, before = (one.to_local() if is_dtensor(one) else one for one in pair)
    return bool(now.data_ptr() == before.data_ptr())
