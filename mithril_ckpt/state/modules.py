"""Modules: canonical keys, whatever wrappers are around them, and what each key holds."""

import inspect
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import chain, repeat
from operator import attrgetter, contains, itemgetter, methodcaller
from typing import Any

import torch
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from mithril_ckpt.errors import UnsupportedState
from mithril_ckpt.format.tree import MAX_DEPTH, Path, show

_SELF_HIDING = frozenset({"_checkpoint_wrapped_module", "_fsdp_wrapped_module"})  # By hooks of their own.
WRAPPER_NAMES = _SELF_HIDING | {"_orig_mod"}


def without_wrappers(key: str) -> str:
    return ".".join(name for name in key.split(".") if name not in WRAPPER_NAMES)


def as_named_in(live: Mapping[Any, Any], keys: Iterable[Any]) -> list[Any]:
    """Keys of a module's `state_dict`, with the names that the live module's wrappers add, and no others."""
    keys = list(keys)
    if live.keys() >= set(keys):
        return keys
    own = {without_wrappers(key): key for key in live if type(key) is str}
    named = [k if k in live or type(k) is not str else own.get(without_wrappers(k), k) for k in keys]
    return named if len(set(named)) == len(keys) else keys


@cache
def _keeps_vars(kind: type[Module]) -> bool:
    parameters = inspect.signature(kind.state_dict).parameters.values()
    return any(p.name == "keep_vars" or p.kind is p.VAR_KEYWORD for p in parameters)


def state_dict_of(module: Module, path: Path) -> Mapping[Any, Any]:
    """With the parameters themselves where possible, so that they can be told by identity."""
    kind: Any = type(module)
    with torch.no_grad():
        state = module.state_dict(keep_vars=True) if _keeps_vars(kind) else module.state_dict()
    if not isinstance(state, Mapping):
        raise UnsupportedState(f"{show(path)}.state_dict() must return a dict, not a {type(state).__name__}")
    return state


def metadata_of(state: Mapping[Any, Any]) -> dict[Any, Any]:
    return getattr(state, "_metadata", None) or {}


_SAVERS = ("state_dict", "_save_to_state_dict", "get_extra_state")
_savers_of = attrgetter(*_SAVERS)
_STOCK_SAVERS = _savers_of(Module)
_values_of, _version_of = methodcaller("values"), attrgetter("_version")
_TABLES = ("_parameters", "_buffers", "_modules")
_fields_of = itemgetter(*_TABLES, "_non_persistent_buffers_set", "_state_dict_hooks", "_state_dict_pre_hooks")


def scan_modules(roots: list[Module]) -> tuple[list[Any], list[Any]] | None:
    """All that the stock `state_dict` depends on, read a level at a time in a fraction of its time.

    Gives the form of the tree and its tensors, or None if any hook or override has a say.
    """
    form: list[Any] = []
    tensors: list[Any] = []
    level = roots
    for _ in range(MAX_DEPTH):
        if not level:
            return form, tensors
        kinds, fields = list(map(type, level)), list(map(vars, level))
        if any(_savers_of(kind) != _STOCK_SAVERS for kind in set(kinds)):
            return None
        try:
            parameters, buffers, children, unsaved, *hooks = zip(*map(_fields_of, fields), strict=True)
        except KeyError:  # A ScriptModule of the old kind has handed these over.
            return None
        if any(map(any, hooks)) or any(any(map(contains, fields, repeat(name))) for name in _SAVERS[:2]):
            return None
        tables = (*parameters, *buffers, *children)
        if not set(map(type, tables)) <= {dict, OrderedDict}:  # A scripted module keeps these in C++.
            return None
        tensors += chain.from_iterable(map(_values_of, filter(None, parameters + buffers)))
        below = list(chain.from_iterable(map(_values_of, filter(None, children))))
        names, versions = list(chain.from_iterable(tables)), list(map(_version_of, level))
        unsaved_names = [set(one) for one in unsaved] if any(unsaved) else None
        form += (kinds, versions, list(map(len, tables)), names, unsaved_names, list(map(id, below)))
        level = [child for child in below if child is not None]
    return None


def _only_wraps(module: Module, child: str) -> bool:
    if child == "module":
        return isinstance(module, DistributedDataParallel | DataParallel)
    return child in WRAPPER_NAMES


def named_modules(module: Module, name: str, seen: set[int]) -> Iterator[tuple[str, Module]]:
    """Like the method, without the names that wrappers add."""
    seen.add(id(module))
    yield name, module
    for key, child in module._modules.items():
        if child is not None and id(child) not in seen:
            yield from named_modules(child, name if _only_wraps(module, key) else f"{name}.{key}", seen)


def _homes_of_loaders(module: Module) -> list[str]:
    """Where its load hooks and overrides are defined. Those of torch's wrappers change no key or shape."""
    loaders = [*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values()]
    for name in ("_load_from_state_dict", "set_extra_state"):
        if (method := getattr(type(module), name)) is not getattr(Module, name):
            loaders.append(method)
    homes = (getattr(getattr(one, "hook", one), "__module__", None) or "" for one in loaders)
    return [home for home in homes if not home.startswith(("torch.distributed.", "torch._dynamo."))]


@dataclass(slots=True)
class Member:
    """A parameter or buffer. `group` is the process group of the DDP wrapper that keeps it equal."""

    tensor_id: int
    is_parameter: bool
    group: Any
    # Its module has its own way of loading, which may resize it, as quantization observers do.
    resizable: bool


class ModuleSurvey:
    """One walk over a module tree. It keeps no tensor alive. `group` keeps its parameters equal."""

    def __init__(self, root: Module, group: Any = None) -> None:
        self.members: dict[Any, Member] = {}
        self.parameter_names: dict[int, str] = {}
        self.overrides_load = type(root).load_state_dict is not Module.load_state_dict
        self.overrides_load |= "load_state_dict" in vars(root)
        # Whether load_state_dict would do nothing but copy tensors.
        self.loads_plainly = not self.overrides_load
        # The prefixes of the keys that a load hook or override may rename or reshape.
        self.hooked: set[str] = {""} if self.overrides_load else set()
        # Whether any of those is more than a stock layer's upgrade of its old keys.
        self.has_own_loader = self.overrides_load
        self._raw_prefixes: dict[str, str] = {}
        self._wrapped: set[str] = set()
        self._groups: dict[str, Any] = {} if group is None else {"": group}
        self._renames = False
        self._visit(root, "", "", group, frozenset())

    def _visit(self, module: Module, prefix: str, raw: str, group: Any, ignored: frozenset[str]) -> None:
        kind, self._raw_prefixes[prefix] = type(module), raw
        if homes := _homes_of_loaders(module):
            self.hooked.add(prefix)
            self.has_own_loader |= not all(home.startswith("torch.nn.modules.") for home in homes)
        custom = not kind._load_from_state_dict.__module__.startswith("torch.nn.modules.")
        custom |= bool(module._load_state_dict_pre_hooks)
        if custom or module._load_state_dict_post_hooks or kind.set_extra_state is not Module.set_extra_state:
            self.loads_plainly = False
        if isinstance(module, DistributedDataParallel):
            group = self._groups[prefix] = module.process_group
            ignored = frozenset(prefix + name for name in module.parameters_to_ignore)
        for name, parameter in module._parameters.items():
            if parameter is not None:
                key = prefix + name
                # DeepSpeed does not broadcast the base weights of its OptimizedLinear.
                is_own = key in ignored or hasattr(parameter, "ds_optim_param")
                self.members[key] = Member(id(parameter), True, None if is_own else group, False)
                self.parameter_names.setdefault(id(parameter), key)
        for name, buffer in module._buffers.items():
            if buffer is not None:
                self.members[prefix + name] = Member(id(buffer), False, None, custom)
        for name, child in module._modules.items():
            if child is None:
                continue
            hidden = _only_wraps(module, name)
            if hidden and name == "module":
                self._wrapped.add(prefix)
            self._renames |= hidden
            below = raw if name in _SELF_HIDING else f"{raw}{name}."
            self._visit(child, prefix if hidden else f"{prefix}{name}.", below, group, ignored)

    def raw(self, key: Any) -> Any:
        """The reverse of `canonical`, for a key that the module does not have yet."""
        if not self._renames or type(key) is not str:
            return key
        prefix = max((one for one in self._raw_prefixes if f"{key}.".startswith(one)), key=len)
        return (self._raw_prefixes[prefix] + key[len(prefix) :]).removesuffix(".")

    def metadata_keys(self, key: Any) -> list[Any]:
        """A wrapper that hides from a `state_dict`'s keys still looks for its own name in `_metadata`."""
        return [self.canonical(key), self.canonical(key, _SELF_HIDING)]

    def canonical(self, key: Any, but: frozenset[str] = frozenset()) -> Any:
        """A `state_dict` key, or a key of its `_metadata`, without the names that wrappers add."""
        if not self._renames or type(key) is not str:
            return key
        prefix, unwrapped, names = "", None, []
        for name in key.split("."):
            if name == "module" and prefix in self._wrapped and unwrapped != prefix:
                unwrapped = prefix
            elif name not in WRAPPER_NAMES:
                prefix += name + "."
                names.append(name)
            elif name in but:
                names.append(name)
        return ".".join(names)

    def tensor_id(self, key: Any, value: Any) -> int:
        """Of the parameter or buffer behind a value of the `state_dict`, which may have detached it."""
        return self.members[key].tensor_id if key in self.members else id(value)

    def member(self, key: Any, value: Any) -> Member | None:
        """A tensor that a hook made up is taken for a parameter of the DDP wrapper around it, if any."""
        member = self.members.get(key)
        is_made_up = member is None and isinstance(value, torch.Tensor) and isinstance(key, str)
        if not is_made_up or key.endswith("_extra_state"):
            return member
        group = next((group for prefix, group in self._groups.items() if key.startswith(prefix)), None)
        return Member(0, True, group, False)


def parameters_of(module: Module) -> dict[str, torch.nn.Parameter]:
    """By canonical name; a tied parameter has its first name only."""
    names = ModuleSurvey(module).parameter_names
    return {names[id(parameter)]: parameter for parameter in Module.parameters(module)}
