"""Wrappers that say what a value in the state means across ranks."""

import random
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from mithril_ckpt.errors import InvalidArgument

_T = TypeVar("_T")


@dataclass
class Replicated(Generic[_T]):
    """A value that is equal on all ranks. It is stored once, and restores at any world size.

    >>> state = {"tokens_seen": mc.Replicated(0)}
    >>> state["tokens_seen"].value += 4096
    """

    value: _T


@dataclass
class PerRank(Generic[_T]):
    """A value that is private to a rank. After a resize, a rank that saved none keeps what it has.

    >>> state = {"data": mc.PerRank(loader)}
    """

    value: _T


class RNG:
    """This rank's global generators: Python's, NumPy's, torch's CPU one and the current CUDA device's.

    They are restored after everything else, so a `load_state_dict` that draws numbers does no harm.
    """

    def state_dict(self) -> dict[str, Any]:
        numpy: Any = np.random.get_state(legacy=False)
        if numpy["bit_generator"] == "MT19937":  # An array would keep `torch.load` from reading an export.
            numpy["state"]["key"] = numpy["state"]["key"].astype("<u4").tobytes()
        cpu = torch.get_rng_state().numpy().tobytes()
        state = {"python": random.getstate(), "numpy": numpy, "torch": cpu}
        # Asking would start CUDA in a process that has not used it.
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state().numpy().tobytes()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        numpy = state["numpy"]
        if numpy["bit_generator"] == "MT19937":
            numpy = numpy | {"state": numpy["state"] | {"key": np.frombuffer(numpy["state"]["key"], "<u4")}}
        np.random.set_state(numpy)
        torch.set_rng_state(torch.frombuffer(bytearray(state["torch"]), dtype=torch.uint8))
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.init()  # Until then both are only queued, and an earlier `manual_seed` runs last.
            torch.cuda.set_rng_state(torch.frombuffer(bytearray(state["cuda"]), dtype=torch.uint8))

    def __repr__(self) -> str:
        return "RNG()"


class Gradients:
    """The `.grad` of each of a module's parameters, for a save in the middle of an accumulation."""

    def __init__(self, model: torch.nn.Module) -> None:
        if not isinstance(model, torch.nn.Module):
            raise InvalidArgument(f"Gradients takes a torch.nn.Module, not a {type(model).__name__}")
        self.model = model


class Merged:
    """Several modules, or several optimizers, saved as one and keyed by parameter name.

    Each rank gives its own pipeline stages; a restore may split the model in another way. A stage may also
    be a dict, of which a restore fills just the keys that it has.

    >>> state = {"model": mc.Merged(stages), "optim": mc.Merged(optimizers)}
    """

    def __init__(self, parts: Iterable[Any]) -> None:
        self.parts = list(parts) if isinstance(parts, Iterable) else []
        modules = sum(isinstance(part, torch.nn.Module) for part in self.parts)
        stateful = all(hasattr(part, "state_dict") for part in self.parts)
        dicts = all(isinstance(part, dict) for part in self.parts)
        mixed = 0 < modules < len(self.parts)
        if isinstance(parts, torch.nn.Module) or not self.parts or not (stateful or dicts) or mixed:
            raise InvalidArgument(
                "Merged takes a list of modules, of optimizers or of dicts, with at least one"
            )


class FrozenBase:
    """A module whose parameters that need no gradient never change, so they are copied and stored once.

    It takes the place of the module, or of its `Merged` stages, under the same keys. `save` raises if the
    promise is broken. With `store=False` a step has only their fingerprints: the script loads the base
    itself, and a restore refuses one that differs.

    >>> state = {"model": mc.FrozenBase(lora_model), "optim": optimizer}
    """

    def __init__(self, model: torch.nn.Module | Merged, store: bool = True) -> None:
        first = model.parts[0] if isinstance(model, Merged) else model
        if not isinstance(first, torch.nn.Module):
            raise InvalidArgument(
                f"FrozenBase takes a torch.nn.Module, or several in mc.Merged, not a {type(first).__name__}"
            )
        if not isinstance(store, bool):
            raise InvalidArgument(f"store must be True or False, not {store!r}")
        self.model, self.store = model, store


def undeclared(value: Any) -> Any:
    """What a `FrozenBase` stands for. Any other value is itself."""
    return value.model if isinstance(value, FrozenBase) else value
