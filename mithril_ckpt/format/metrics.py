"""The numbers and text that a step is saved with, and the rule that picks a run's best steps by them."""

import math
import numbers
from dataclasses import dataclass
from typing import Literal

from mithril_ckpt.errors import InvalidArgument

Metric = bool | int | float | str
_NOT_FINITE = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}
# Pairs, because receipts are hashed. JSON has no NaN or infinity, so those are their names in a list of one.
StoredMetrics = tuple[tuple[str, Metric | tuple[Literal["nan", "inf", "-inf"]]], ...]


def metrics_in(stored: StoredMetrics) -> dict[str, Metric]:
    return {name: _NOT_FINITE[value[0]] if isinstance(value, tuple) else value for name, value in stored}


@dataclass(frozen=True)
class Best:
    """For `keep_best`: the `count` steps with the lowest `metric`, or with `mode="max"` the highest.

    >>> ckpt = mc.Checkpointer(root, keep_best=mc.Best("val_loss", count=2))
    >>> ckpt.save(step, state, metrics={"val_loss": val_loss})
    """

    metric: str
    mode: Literal["min", "max"] = "min"
    count: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str) or not self.metric:
            raise InvalidArgument(f"Best needs the name of a metric, such as 'val_loss', not {self.metric!r}")
        if self.mode not in ("min", "max"):
            raise InvalidArgument(f"Best's mode must be 'min' or 'max', not {self.mode!r}")
        is_int = isinstance(self.count, numbers.Integral) and not isinstance(self.count, bool)
        if not is_int or not 1 <= self.count < 1 << 63:
            raise InvalidArgument(f"Best's count must be an int, 1 or more, not {self.count!r}")
        object.__setattr__(self, "count", int(self.count))


def score(best: Best, stored: StoredMetrics) -> float | None:
    """Lower is better. None unless the metric is a finite number."""
    value = dict(stored).get(best.metric)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if best.mode == "min" else -value
