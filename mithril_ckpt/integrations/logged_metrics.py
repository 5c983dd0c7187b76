"""Picks, from what a framework has logged, the metrics that `save` takes. The rest must not end a run."""

from collections.abc import Mapping
from typing import Any

import msgspec
import torch

from mithril_ckpt.errors import InvalidArgument, warn
from mithril_ckpt.format.metrics import Best, Metric, metrics_in
from mithril_ckpt.save.metrics import MAX_METRICS_BYTES, checked_metrics
from mithril_ckpt.state.tensors import is_dtensor

_NAMES_SHOWN = 8


class MetricFilter:
    """Owns the names that it has warned of. `wanted` is the metric of `keep_best`, which gets room first."""

    def __init__(self, best: Best | None) -> None:
        self.wanted = best.metric if best else None
        self._told: set[object] = set()

    def storable(self, logged: Mapping[Any, Any]) -> dict[str, Metric]:
        kept, left_out, room = {}, [], MAX_METRICS_BYTES
        for name in sorted(logged, key=lambda name: name != self.wanted):
            try:
                stored = checked_metrics({name: _readable(logged[name])})
            except InvalidArgument:
                stored = None
            if stored is not None and (nbytes := len(msgspec.json.encode(stored))) <= room:
                kept.update(metrics_in(stored))
                room -= nbytes
            elif name not in self._told:
                left_out.append(name)
        if left_out:
            self._told.update(left_out)
            more = f" and {len(left_out) - _NAMES_SHOWN} more" if left_out[_NAMES_SHOWN:] else ""
            warn(
                f"steps are saved without the metrics {left_out[:_NAMES_SHOWN]}{more}. A step keeps only "
                f"single numbers and text, and {MAX_METRICS_BYTES >> 10} KiB of them."
            )
        return kept


def _readable(value: Any) -> Any:
    """One rank reads the metrics, so a DTensor must not start a collective."""
    if not torch.is_tensor(value) or not is_dtensor(value):
        return value
    if not all(placement.is_replicate() for placement in value.placements):  # type: ignore[attr-defined]
        raise InvalidArgument("it is spread over the ranks")
    return value.to_local()  # type: ignore[attr-defined]
