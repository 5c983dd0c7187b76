"""Undoes DCP's flattening of a state, which turns every key of a dict into text."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from mithril_ckpt.restore.planning.live_values import holds

_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,18}")


class _Level(dict[Any, Any]):
    """A container that DCP flattened: a list if its keys are integers."""


def nested(flat: Mapping[str, Any], paths: Mapping[str, Sequence[str | int]]) -> dict[Any, Any]:
    state: dict[Any, Any] = {}
    for name, value in flat.items():
        *outer, last = paths.get(name, (name,))
        level = state
        for key in outer:
            level = level.setdefault(key, _Level())
        level[last] = value
    return {key: _rebuilt(value) for key, value in state.items()}


def _rebuilt(value: Any) -> Any:
    if not isinstance(value, _Level):
        return value
    if all(isinstance(key, int) for key in value):
        return [_rebuilt(value[index]) if index in value else {} for index in range(max(value) + 1)]
    members = {key: _rebuilt(member) for key, member in value.items()}
    groups = members.get("param_groups")
    if isinstance(groups, list) and all(isinstance(group, dict) and "params" in group for group in groups):
        # An optimizer. DCP drops an empty state, and its groups say what the parameters' keys were.
        names = {str(name): name for group in groups for name in group["params"]}
        states = members.get("state", {})
        if isinstance(states, dict):
            members["state"] = {names.get(str(key), key): state for key, state in states.items()}
    # Such as a scheduler's milestones. Where there are tensors, numerals are more likely names.
    if all(map(_NUMBER.fullmatch, members)) and not holds(members, torch.is_tensor):
        return {int(key): member for key, member in members.items()}
    return members
