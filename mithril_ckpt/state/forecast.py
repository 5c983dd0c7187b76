"""About how large a rank's first image will be, before any optimizer has stepped."""

from collections.abc import Sequence

from torch.optim import Adam, AdamW, Optimizer

from mithril_ckpt.state.tensors import PLAIN, is_dtensor


def forecast_bytes(optimizers: Sequence[Optimizer], world: int) -> int:
    """The parameters that train, and their optimizer state. In doubt it is too low, which wastes nothing.

    It calls no `state_dict`, since one may run a collective or start a loader's workers.
    """
    total = 0
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            momentum = isinstance(group.get("momentum"), float) and group["momentum"] > 0
            moments = 2 if isinstance(optimizer, Adam | AdamW) else int(momentum)
            for parameter in group["params"]:
                if parameter.requires_grad and (type(parameter) in PLAIN or is_dtensor(parameter)):
                    # Whether it is sharded or replicated, the ranks share the storing.
                    total += (1 + moments) * parameter.numel() * parameter.element_size()
    return total // world
