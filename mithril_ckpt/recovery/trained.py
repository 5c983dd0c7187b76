"""What a state trains: its optimizers, and the tensors that they or a backward pass may change."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from mithril_ckpt.state.walk import Walk


class Trained(NamedTuple):
    optimizers: list[torch.optim.Optimizer]
    # In the state's order. A plain tensor counts if an optimizer steps it.
    parameters: list[torch.Tensor]
    # Those of them that a snapshot takes to be equal on all replicas.
    shared: list[torch.Tensor]
    parameter_ids: frozenset[int]


def trained_in(state: Mapping[Any, Any]) -> Trained:
    walk = Walk(state, True, {})
    found = [
        (tensor, scope)
        for tensor, (_, scope) in zip(walk.tensors, walk.origins, strict=True)
        if isinstance(tensor, torch.nn.Parameter) or id(tensor) in walk.owned
    ]
    shared = [tensor for tensor, scope in found if scope.role != "per_rank"]
    parameters = [tensor for tensor, _ in found]
    return Trained(walk.optimizers, parameters, shared, frozenset(map(id, parameters)))
