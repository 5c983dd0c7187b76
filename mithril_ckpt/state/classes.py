"""Finds the class of a saved dataclass, enum or tensor subclass, without importing it by name.

A checkpoint has only the class's name. The class itself must be one that the live state leads to, or one
that `torch.load` would trust: those given to `torch.serialization.add_safe_globals`.
"""

import argparse
import dataclasses
import enum
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from itertools import islice
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, cast, get_args

import torch

_BUILT_IN = (argparse.Namespace, SimpleNamespace)
# A state can lead to a whole data set, so the search stops at these.
_MAX_MEMBERS, _MAX_OBJECTS = 256, 50_000
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "mithril_ckpt"}
_OPAQUE = frozenset({type(None), bool, int, float, str, bytes, torch.Tensor, torch.nn.Parameter})


def has_fields(kind: type) -> bool:
    """Whether its instances are saved as their attributes."""
    if kind is SimpleNamespace:
        return True
    new: object = kind.__new__  # A dataclass that is also a dict, say, has more to it than attributes.
    return (dataclasses.is_dataclass(kind) or issubclass(kind, argparse.Namespace)) and new is object.__new__


def fields_of(instance: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(instance)
    own, slots = state if isinstance(state, tuple) else (state, None)
    fields = {**(own or {}), **(slots or {})}
    fields.pop("__orig_class__", None)  # What `Box[int](...)` notes on its result.
    for field in dataclasses.fields(instance) if dataclasses.is_dataclass(instance) else ():
        if not field.init and field.default is not dataclasses.MISSING:  # On the class, until it is set.
            fields.setdefault(field.name, field.default)
    return fields


def is_wrapper_class(kind: type) -> bool:
    """Whether it is a tensor that is made of other tensors."""
    flattens = issubclass(kind, torch.Tensor) and hasattr(kind, "__tensor_unflatten__")
    return flattens and cast(Any, kind).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def short_name(name: str) -> str:
    """A class keeps this when it moves to another module, as a script's does when it is imported."""
    return name.rpartition(":")[2].rpartition(".")[2]


def _listed() -> list[type]:
    trusted = (one[0] if isinstance(one, tuple) else one for one in torch.serialization.get_safe_globals())
    return [*_BUILT_IN, *(one for one in trusted if isinstance(one, type) and _is_named(one))]


def is_listed(kind: type) -> bool:
    return kind in _listed()


def import_torchao() -> None:
    """If it is installed. That lists its tensor subclasses among torch's safe globals."""
    with suppress(ImportError):
        import_module("torchao.quantization")
        import_module("torchao.optim")


def is_torchao(name: str) -> bool:
    return name.startswith("torchao.")


def _is_named(kind: type) -> bool:
    return issubclass(kind, enum.Enum) or has_fields(kind) or is_wrapper_class(kind)


def reachable(state: Any) -> list[type]:
    """The classes in a state, in its objects' attributes and annotations, and beside its objects' classes."""
    found: list[type] = []
    seen: dict[int, Any] = {}
    waiting = deque([state])
    while waiting and len(seen) < _MAX_OBJECTS:
        value = waiting.popleft()
        if id(value) not in seen:
            seen[id(value)] = value
            if issubclass(type(value), type) and _is_named(value):
                found.append(value)
            with suppress(Exception):  # It may be any object at all, or one that a thread is changing.
                waiting.extend(one for one in _leads_from(value) if type(one) not in _OPAQUE)
    return found


def _leads_from(value: Any) -> Iterator[Any]:
    kind = type(value)  # Not isinstance, which a lazy proxy would answer by loading what it stands for.
    if issubclass(kind, type):
        yield from (field.type for field in getattr(value, "__dataclass_fields__", {}).values())
        yield from _classes_in(vars(value).values())
        if value.__module__.partition(".")[0] not in _LIBRARIES:
            yield from _classes_in(getattr(sys.modules.get(value.__module__), "__dict__", {}).values())
    elif kind.__module__ in ("types", "typing") and not has_fields(kind):
        yield from get_args(value)
    elif kind is not ModuleType and kind is not FunctionType:
        yield kind
        for base in (dict, list, tuple, set, frozenset, deque):
            if issubclass(kind, base):
                members: Any = dict.items(value) if base is dict else base.__iter__(value)
                yield from islice(members, _MAX_MEMBERS)
        if has_fields(kind):
            yield from fields_of(value).values()
        elif kind.__dictoffset__ and not issubclass(kind, ModuleType):
            attributes = object.__getattribute__(value, "__dict__")
            yield from (one for one in attributes.values() if type(one) is not OrderedDict or one)


def _classes_in(values: Iterable[Any]) -> list[type]:
    return [one for one in list(values) if issubclass(type(one), type) and _is_named(one)]


class Classes:
    """Those that one restore may use. The state is searched only if a live value does not settle it."""

    def __init__(self, state: Any = None) -> None:
        self._state = state

    @cached_property
    def _known(self) -> list[type]:
        return [*reachable(self._state), *_listed()]

    @cached_property
    def _with_torchao(self) -> list[type]:
        """A script may import it only after the restore, when it builds its optimizer."""
        import_torchao()
        return [*self._known, *_listed()]

    def find(self, name: str, live: Any = None) -> Any:
        """None if there is no such class."""
        if type(live).__name__ == short_name(name) and _is_named(type(live)):
            return type(live)
        known = self._with_torchao if is_torchao(name) else self._known
        alike = [kind for kind in known if kind.__name__ == short_name(name)]
        return next((kind for kind in alike if name_of(kind) == name), alike[0] if alike else None)


def cure_for(name: str) -> str:
    return f"call torch.serialization.add_safe_globals([{short_name(name)}]) first"
