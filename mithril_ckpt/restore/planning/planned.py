"""What a planner is given and gives back: no value, a value that is due later, and how strict to be."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from msgspec import Struct

from mithril_ckpt.format.manifest import Entry
from mithril_ckpt.restore.planning.saved_items import Item

ABSENT: Any = object()


class AfterRead(Struct):
    """A value that can only be made, or a change that may only be made, once the bytes have landed."""

    get: Callable[[], Any]


def resolve(planned: Any) -> Any:
    return planned.get() if type(planned) is AfterRead else planned


def resolve_all(planned: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, one in planned.items() if (value := resolve(one)) is not ABSENT}


class Mode(NamedTuple):
    # The live value is a hint from a `state_dict`: its containers stay as they are, and where it does not
    # fit, the checkpoint wins and `load_state_dict` is the judge.
    hint: bool = False
    # The tensors belong to a module, which has tied them on purpose.
    module: bool = False
    # The object whose `state_dict` gave the hint.
    owner: Any = None
    # Makes a new tensor of optimizer state.
    make: Callable[[Item, Entry], torch.Tensor] | None = None
    # The parameter whose optimizer state this is.
    parameter: Any = None


HINT = Mode(hint=True)
FIXED = Mode(module=True)  # Filled in place, or else a mismatch.
