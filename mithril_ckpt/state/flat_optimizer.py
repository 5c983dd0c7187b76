"""An optimizer that steps flat rows of many parameters, seen as if it stepped those parameters by name.

    parameters, flattened     | a         | b    | c              |
    rank 0's master           |---------------|                        and likewise each of its moments
    rank 1's master                           |------------------...|  which ends in padding

Each stretch of a row is a part of that parameter's `Shards`, so what is saved does not depend on the cuts.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from mithril_ckpt.state.optimizers import NAME_KEYS, OTHER_PARAMS
from mithril_ckpt.state.shards import Shards
from mithril_ckpt.state.tensors import PLAIN


class Stretch(NamedTuple):
    """The elements of one parameter that this rank has in a row. There may be none."""

    name: str
    parameter: Any
    shape: torch.Size
    start: int  # In the flattened parameter.
    span: slice  # In the row.


class Row(NamedTuple):
    master: torch.Tensor  # What the optimizer steps.
    group: int
    stretches: list[Stretch]
    is_weights: bool = False  # The master is the weights' own memory, so it is saved with them.


class FlatOptimizer:
    """It keeps its `Shards` from save to save. `holders` are the ranks that have the same rows, if any."""

    def __init__(self, real: Optimizer, rows: list[Row], holders: tuple[int, ...] | None = None) -> None:
        self.real, self.rows, self._holders = real, rows, holders
        self.masters: dict[str, Shards] = {}
        self.names: list[list[str]] = [[] for _ in real.param_groups]
        for row in rows:
            self.names[row.group] += (one.name for one in row.stretches)
            self.masters |= {} if row.is_weights else self.cut(row, row.master)
        self._kept: dict[Any, tuple[torch.Tensor, dict[str, Any]]] = {}

    def cut(self, row: Row, tensor: torch.Tensor) -> dict[str, Shards]:
        """By parameter, the parts of a tensor that is laid out as the row's master is."""
        return {
            one.name: Shards(one.shape, tensor.dtype, stepped_by=self.real).add_flat(
                tensor.detach()[one.span], one.start, holders=self._holders
            )
            for one in row.stretches
        }

    def odd_state(self) -> str | None:
        """A key of the state that has neither a value for each element nor one for the whole row."""
        states: dict[Any, Any] = dict(self.real.state)
        for row in self.rows:
            for key, value in states.pop(row.master, {}).items():
                shape = value.shape if type(value) in PLAIN else None  # A subclass may be quantized.
                if shape not in ((), row.master.shape) and not isinstance(value, int | float | str | None):
                    return str(key)
        return next((key for key in states if isinstance(key, str)), None)

    def by_name(self) -> dict[str, Any]:
        """In the form that any optimizer is saved in. Each parameter has its row's step count."""
        state: dict[str, dict[Any, Any]] = defaultdict(dict)
        last, self._kept = self._kept, {}
        for number, row in enumerate(self.rows):
            for key, value in self.real.state.get(row.master, {}).items():
                if not torch.is_tensor(value):
                    values = {one.name: value for one in row.stretches}
                else:
                    form = (number, key, value.dtype, value.data_ptr() if value.ndim else value.device)
                    whole, values = self._kept[form] = last.get(form) or self._spread(row, value)
                    if not value.ndim:
                        whole.fill_(value)
                for name, own in values.items():
                    state[name][key] = own
        groups = [
            {key: value for key, value in group.items() if key not in NAME_KEYS} | {"params": names}
            for group, names in zip(self.real.param_groups, self.names, strict=True)
        ]
        masters = {OTHER_PARAMS: self.masters} if self.masters else {}
        return {"state": dict(state), "param_groups": groups, **masters}

    def forget_state(self) -> None:
        """Lets go of the tensors that a restore has replaced."""
        self._kept = {}

    def _spread(self, row: Row, value: torch.Tensor) -> tuple[torch.Tensor, dict[str, Any]]:
        if value.ndim:
            return value, self.cut(row, value)
        # Copies, since a torch optimizer that was given one tensor many times would add to it many times.
        copies = value.new_empty(len(row.stretches))
        return copies, {one.name: copy for one, copy in zip(row.stretches, copies, strict=True)}
