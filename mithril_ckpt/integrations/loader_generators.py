"""The random generators that decide what loaders give: the global ones, and those of their parts."""

import json
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from mithril_ckpt.state.markers import RNG

_KINDS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_PARTS = ("base_dataloader", "batch_sampler", "sampler", "dataset", "collate_fn", "data_collator")


class Generators:
    """`owners` are samplers, datasets and the like, by a name that is the same after a restart."""

    def __init__(self, owners: Mapping[str, Any]) -> None:
        self._own = own_generators(owners)

    def states(self) -> dict[str, Any]:
        return RNG().state_dict() | {name: _state_of(generator) for name, generator in self._own.items()}

    def set(self, states: dict[str, Any]) -> None:
        RNG().load_state_dict(states)
        for name in self._own.keys() & states.keys():
            _set_state(self._own[name], states[name])

    @contextmanager
    def kept(self) -> Iterator[None]:
        before = self.states()
        yield
        self.set(before)


def parts_of(owner: Any, *outer: Any) -> list[Any]:
    """It, and the samplers, datasets and collators inside, outermost first."""
    if owner is None or any(owner is one for one in outer):
        return []
    attributes = getattr(owner, "__dict__", {})
    return [owner, *(one for name in _PARTS for one in parts_of(attributes.get(name), owner, *outer))]


def own_generators(owners: Mapping[str, Any]) -> dict[str, Any]:
    return {
        f"{name}.{attribute}": value
        for name, owner in owners.items()
        for attribute, value in getattr(owner, "__dict__", {}).items()
        if isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom)
    }


def _state_of(generator: Any) -> Any:
    """Plain data, which `==` compares."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    return json.dumps(state, default=np.ndarray.tolist)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(json.loads(state))
    else:
        generator.bit_generator.state = json.loads(state)
