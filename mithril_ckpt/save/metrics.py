"""Checks what `save(metrics=...)` is given, and turns it into what a receipt holds."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import msgspec

from mithril_ckpt.errors import InvalidArgument
from mithril_ckpt.format.metrics import StoredMetrics

MAX_METRICS_BYTES = 64 << 10  # A receipt travels with every message about its piece.


def checked_metrics(given: object) -> StoredMetrics:
    """A value of None counts as missing."""
    if given is None:
        return ()
    if not isinstance(given, Mapping):
        raise InvalidArgument(
            f"metrics must be a dict, such as {{'loss': 0.5}}, not a {type(given).__name__}"
        )
    for name in given:
        if not isinstance(name, str) or not name:
            raise InvalidArgument(f"a metric's name must be text that is not empty, not {name!r}")
    stored = tuple((_text(name), _plain(name, value)) for name, value in given.items() if value is not None)
    try:
        nbytes = len(msgspec.json.encode(stored))
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"the metrics have text that is not valid Unicode: {error.object!r}") from None
    if nbytes > MAX_METRICS_BYTES:
        raise InvalidArgument(
            f"the metrics take {nbytes} bytes, and {MAX_METRICS_BYTES} is the most. Put more in the state."
        )
    return stored


def _text(value: str) -> str:
    """Of a subclass, such as an enum's member or NumPy's."""
    return str.__str__(value)


def _plain(name: str, value: Any) -> Any:
    if (shape := getattr(value, "shape", None)) is not None and hasattr(value, "item"):
        if math.prod(shape) != 1:
            raise InvalidArgument(
                f"the metric {name!r} has shape {tuple(shape)}. Give one number, such as its mean."
            )
        value = value.item()
    if isinstance(value, str):
        return _text(value)
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value) if abs(int(value)) < 1 << 63 else _plain(name, float(str(int(value))))
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else (str(float(value)),)
    cure = (
        f"Give each of its items a name, such as '{name}/top1'"
        if isinstance(value, Mapping)
        else "Convert it"
    )
    raise InvalidArgument(f"the metric {name!r} is a {type(value).__name__}, not a number or text. {cure}.")
