"""bitsandbytes' 4-bit layers put their weight's scales in their `state_dict`, but cannot load them."""

from typing import Any

from torch.nn import Module

from mithril_ckpt.state.modules import named_modules

# Its value is JSON in a tensor, whose length depends on the weights.
SETTINGS = ".weight.quant_state.bitsandbytes__"


def load_scales(root: Module, state: dict[Any, Any]) -> set[str]:
    """Gives each such layer its saved scales, and returns their keys. `state` has canonical keys."""
    owners = {key.partition(SETTINGS)[0] for key in (f".{key}" for key in state) if SETTINGS in key}
    taken: set[str] = set()
    for name, module in named_modules(root, "", set()) if owners else ():
        weight: Any = module._parameters.get("weight") if name in owners else None
        if getattr(weight, "quant_state", None) is not None:
            prefix = f"{name}.weight."[1:]
            scales = {key: value for key, value in state.items() if str(key).startswith(prefix)}
            taken.update(scales)
            weight.quant_state = type(weight.quant_state).from_dict(scales, device=weight.device)
            module.quant_state = weight.quant_state
    return taken
