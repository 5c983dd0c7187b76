"""Which of the Trainer's metrics belong to a step, and the callbacks that have the step saved after them."""

import re
from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Any

from transformers import TrainerCallback

from mithril_ckpt.errors import warn
from mithril_ckpt.format.metrics import Best, Metric
from mithril_ckpt.integrations.framework_checks import own
from mithril_ckpt.integrations.logged_metrics import MetricFilter
from mithril_ckpt.integrations.transformers_position import DataPosition

_NOT_OF_THE_WEIGHTS = re.compile("step|.*_(runtime|per_second|model_preparation_time)")


class SaveAfterEpochEnd(TrainerCallback):
    """Holds the save of an epoch's last step until the epoch has ended, since a resume starts at the next.

    The last step of a run that stops mid-epoch waits too, if an evaluation of its weights is still to come.
    """

    position: DataPosition  # Which it tells where steps and epochs end.
    is_waiting = False
    _is_held = False

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.position.end_step()
        is_last = state.epoch % 1 == 0 or control.should_epoch_stop or self.position.has_run_out()
        self.is_waiting = is_last or (control.should_training_stop and args.eval_strategy == "epoch")
        self._is_held = control.should_save and self.is_waiting
        control.should_save = control.should_save and not self._is_held

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.position.end_epoch(was_stopped=control.should_epoch_stop)
        control.should_save = control.should_save or self._is_held
        self.is_waiting = self._is_held = False


class StepMetrics(TrainerCallback):
    """Owns the results of the newest step's evaluations. All ranks make the same calls."""

    def __init__(self, best: Best | None) -> None:
        self._best, self._filter = best, MetricFilter(best)
        self._evaluated: dict[int, dict[str, Any]] = {}
        self._saved_without: int | None = None  # The last saved step, if it lacked the metric of `keep_best`.

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._evaluated, self._saved_without = {}, None
        best, theirs = self._best, args.metric_for_best_model
        is_same = best and theirs and best.metric == f"eval_{theirs.removeprefix('eval_')}"
        if best and is_same and (best.mode == "max") != bool(args.greater_is_better):
            warn(
                f"keep_best has mode={best.mode!r} for {best.metric!r}, but the Trainer has "
                f"greater_is_better={args.greater_is_better}. One of them keeps the worst step."
            )

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.note(state.global_step, kwargs.get("metrics") or {})

    @own
    def note(self, step: int, results: Mapping[str, Any]) -> None:
        self._evaluated = {step: {**self._evaluated.get(step, {}), **results}}

    @own
    def needs_save(self, state: Any, any_rank: Callable[[bool], bool]) -> bool:
        """Whether an evaluation has given `keep_best` its metric, which it may do on rank 0 alone."""
        if not self._best or state.global_step not in self._evaluated:
            return False
        has_it = self._best.metric in self._logged(state)
        if has_it and state.global_step == self._saved_without:
            warn(
                f"keep_best passes over step {state.global_step}, which was saved before its epoch turned "
                "out to be over, and evaluated after. Use eval_strategy='steps'."
            )
        return any_rank(has_it)

    @own
    def of_step(self, state: Any) -> dict[str, Metric]:
        if not state.is_world_process_zero:
            return {}
        logged = self._logged(state)
        self._saved_without = None if self._filter.wanted in logged else state.global_step
        return self._filter.storable(logged)

    @own
    def _logged(self, state: Any) -> dict[str, Any]:
        step = state.global_step
        entries = list(takewhile(lambda entry: entry.get("step") == step, reversed(state.log_history)))
        logged = {name: value for entry in reversed(entries) for name, value in entry.items()}
        return {
            name: value
            for name, value in (logged | self._evaluated.get(step, {})).items()
            if name == self._filter.wanted or not _NOT_OF_THE_WEIGHTS.fullmatch(str(name))
        }
