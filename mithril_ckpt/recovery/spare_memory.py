"""Getting a spare's memory ready, so that a restore only has to fill it.

An optimizer makes its state at its first step, which a spare has not taken. So a replica that has describes
that state, and the spare allocates the like. A restore replaces all of it, and drops what was not saved.
"""

import torch
from msgspec import msgpack

from mithril_ckpt.recovery.private_state import State
from mithril_ckpt.recovery.trained import trained_in
from mithril_ckpt.state.optimizers import parameters_in
from mithril_ckpt.state.tensors import DTYPE_NAMES, TORCH_DTYPES

Allocated = list[tuple[torch.optim.Optimizer, torch.Tensor, str]]


def describe_moments(state: State) -> bytes:
    """For each optimized parameter, the names and dtypes of the state that has its shape."""
    return msgpack.encode(
        [
            {
                key: DTYPE_NAMES[value.dtype]
                for key, value in optimizer.state.get(parameter, {}).items()
                if type(key) is str
                and torch.is_tensor(value)
                and value.ndim
                and value.shape == parameter.shape
            }
            for optimizer, parameter in _optimized(state)
        ]
    )


def allocate_moments(state: State, description: bytes) -> Allocated:
    allocated: Allocated = []
    described = msgpack.decode(description, type=list[dict[str, str]])
    # If the optimizers differ, the restore will say how.
    for (optimizer, parameter), dtypes in zip(_optimized(state), described, strict=False):
        for key in dtypes.keys() - optimizer.state.get(parameter, {}).keys():
            optimizer.state[parameter][key] = torch.zeros_like(parameter, dtype=TORCH_DTYPES[dtypes[key]])
            allocated.append((optimizer, parameter, key))
    return allocated


def free_moments(allocated: Allocated) -> None:
    """If no restore follows, the optimizer must make its own state."""
    for optimizer, parameter, key in allocated:
        del optimizer.state[parameter][key]
        if not optimizer.state[parameter]:
            del optimizer.state[parameter]


def _optimized(state: State) -> list[tuple[torch.optim.Optimizer, torch.Tensor]]:
    return [
        (optimizer, parameter)
        for optimizer in trained_in(state).optimizers
        for parameter in parameters_in([optimizer])
    ]
