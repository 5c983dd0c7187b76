"""A parameter group's settings as plain values, which can be compared, recorded and put back."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from mithril_ckpt.state.tensors import PLAIN

Settings = dict[str, Any]
# What torch's schedulers add to a group.
SCHEDULED = frozenset({"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"})
NOT_PLAIN: Any = object()


def plain(value: Any, depth: int = 2) -> Any:
    """What JSON can hold, with a number for a tensor such as a capturable rate; or `NOT_PLAIN`."""
    if isinstance(value, list | tuple) and depth:
        members = [plain(one, depth - 1) for one in value]
        return NOT_PLAIN if any(one is NOT_PLAIN for one in members) else members
    if isinstance(value, np.generic) or (type(value) in PLAIN and value.numel() == 1 and not value.is_meta):
        value = value.item()
    if type(value) in (int, float):
        return value if abs(value) < 2**63 else NOT_PLAIN  # Nor is NaN.
    is_plain = value is None or type(value) is bool or (type(value) is str and value.isascii())
    return value if is_plain else NOT_PLAIN


def base_settings(group: Mapping[Any, Any]) -> Settings:
    """With what a scheduler started from in place of what it has made of that."""
    found = {key: plain(value) for key, value in group.items() if type(key) is str and key != "params"}
    found.pop("param_names", None)
    if "initial_lr" in found:
        found["lr"] = found.pop("initial_lr")
    if "max_momentum" in found:
        if isinstance(found.get("betas"), list):
            found["betas"] = [found["max_momentum"], *found["betas"][1:]]
        elif "momentum" in found:
            found["momentum"] = found["max_momentum"]
    return {key: value for key, value in found.items() if value is not NOT_PLAIN}


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def are_same(one: Any, other: Any) -> bool:
    """Of plain values. A rate is the same in a float32 tensor."""
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(are_same, one, other))
    if is_number(one) and is_number(other):
        return one in (other, _in_float32(other)) or other in (one, _in_float32(one))
    return bool(one == other)


def _in_float32(number: float) -> float:
    return ctypes.c_float(number).value


def in_form_of(model: Any, value: Any) -> Any:
    """A plain value in the form of `model`. A tensor is filled, since a captured graph may read it."""
    if isinstance(value, list):
        models = (
            model if isinstance(model, list | tuple) and len(model) == len(value) else [None] * len(value)
        )
        return (list if isinstance(model, list) else tuple)(map(in_form_of, models, value))
    if torch.is_tensor(model) and is_number(value):
        with torch.no_grad():
            return model.fill_(value)
    return value
