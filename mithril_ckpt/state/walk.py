"""One pass over a live state: its markers, modules, optimizers and other objects with a `state_dict`.

tree.py visits containers, tensors and plain values, and calls `Walk._object` for all else. That hands modules
to walk_modules.py, and optimizers to walk_optimizers.py. A module or an optimizer that looks as it did in the
last pass is not visited again: its `Memo` stands in.
"""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from torch.nn import Module, Parameter

from mithril_ckpt.errors import InvalidArgument, UnsupportedState, warn
from mithril_ckpt.format.tree import Node, Path, part_of, show
from mithril_ckpt.state import deepspeed_engine as engines
from mithril_ckpt.state import optimizers
from mithril_ckpt.state.classes import has_fields
from mithril_ckpt.state.deepspeed_engine import EngineParts, WeightsOnly
from mithril_ckpt.state.flat_optimizer import FlatOptimizer
from mithril_ckpt.state.markers import RNG, FrozenBase, Gradients, Merged, PerRank, Replicated
from mithril_ckpt.state.meshes import EVERYONE, Holders
from mithril_ckpt.state.modules import parameters_of
from mithril_ckpt.state.plain_values import encode_whole
from mithril_ckpt.state.tree import Memo, Scope
from mithril_ckpt.state.walk_optimizers import OptimizerWalk, state_of


class Hidden:
    """A node that ranks may differ in. It is in the manifest, but not in the outline."""

    __slots__ = ("node",)

    def __init__(self, node: Node) -> None:
        self.node = node


def check_is_dict(state: object, kind: type) -> None:
    if not isinstance(state, kind):
        given = type(state).__name__
        raise InvalidArgument(f"the state must be a dict, such as {{'model': model}}, not a {given}")


def is_stateful(value: Any) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    try:
        return not isinstance(value, type) and all(map(callable, methods))
    except KeyError:  # From a dict whose keys are its attributes.
        return False


def is_instance(value: Any) -> bool:
    """Whether it is saved as its attributes."""
    is_marker = isinstance(value, PerRank | Replicated | WeightsOnly)
    return has_fields(type(value)) and not is_marker and not is_stateful(value)


def _union(stages: list[dict[Any, Any]], path: Path) -> dict[Any, Any]:
    union: dict[Any, Any] = {}
    for key, value in chain.from_iterable(map(dict.items, stages)):
        if union.setdefault(key, value) is not value:
            raise UnsupportedState(f"{show(path)} has two values named {key!r}; rename one")
    return union


class Walk(OptimizerWalk):
    """Runs in its constructor, on the training thread. `tree` is a frozen copy, and `tensors` are live.

    `ranks` is how many of this torch world save together, if that is known.
    """

    def __init__(
        self, state: Mapping[Any, Any], joined: bool, memos: dict[Path, Memo], ranks: int | None = None
    ) -> None:
        check_is_dict(state, Mapping)
        super().__init__(memos, joined)
        self.declared: list[int] = []  # The indexes of the tensors that a `FrozenBase` says never change.
        self.unstored: list[int] = []  # Those of them that it says to keep only a fingerprint of.
        self.replicated: list[tuple[Path, Node]] = []
        self._ranks = ranks
        self._engines: list[tuple[Any, EngineParts, Path]] = []
        self._mere_modules: list[tuple[Any, Path, str]] = []  # Engines, with why they are no more.
        self.tree: list[Any] = ["dict", *self._members(state, (), Scope())]
        for engine, parts, path in self._engines:
            self._add_rest_of_engine(engine, parts, path)
        self._visit_optimizers()
        self.first_part = len(self.tensors)
        self._list_parts(joined)
        stepping = {id(one): one for shards, _, _ in self._shards for one in shards._optimizers}
        self.optimizers += [one for one in stepping.values() if one not in self.optimizers]
        for engine, path, feature in self._mere_modules:
            if engines.optimizer_of(engine) not in self.optimizers + self.held_optimizers:
                warn(
                    f"{show(path)} is a DeepSpeed engine with {feature}, so only its weights are saved. "
                    "The first step after a restore may undo them. To resume, add the torch optimizer that "
                    "it was given."
                )

    def _frozen_base(self, base: FrozenBase, path: Path, scope: Scope) -> Node:
        if engines.is_engine(base.model) and engines.is_partitioned(base.model):
            raise UnsupportedState(f"{show(path)} is a FrozenBase under ZeRO-3; give the engine itself")
        first = len(self.tensors)
        node, parts = self._object(base.model, path, scope), self._frozen_parts
        declared = [
            index
            for index, one in enumerate(self.tensors[first:], first)
            if (not one.requires_grad and isinstance(one, Parameter)) or index in parts
        ]
        self.declared += declared
        self.unstored += () if base.store else declared
        return node

    def _object(self, value: Any, path: Path, scope: Scope) -> Node:
        if isinstance(value, PerRank):
            return ["per_rank", Hidden(self._visit(value.value, path, Scope("per_rank")))]
        if isinstance(value, Replicated):
            node = self._visit(value.value, path, Scope("replicated", Holders(EVERYONE, self._joined)))
            self.replicated.append((path, node))
            return ["replicated", node]
        if isinstance(value, RNG):
            return ["rng", Hidden(self._encode(encode_whole, value.state_dict(), path))]
        if isinstance(value, Gradients):
            self.contents[path] = "gradients"
            gradients = {name: parameter.grad for name, parameter in parameters_of(value.model).items()}
            return self._mapping(gradients, path, scope)
        if isinstance(value, FrozenBase):
            return self._frozen_base(value, path, scope)
        if isinstance(value, Merged):
            if isinstance(value.parts[0], Module):
                return ["merged", self._modules(value.parts, path, scope)]
            if isinstance(value.parts[0], dict):
                return ["merged", self._mapping(_union(value.parts, path), path, scope)]
            return ["merged", self._postpone(value.parts, True, path, scope)]
        if engines.is_engine(value) or isinstance(value, WeightsOnly):
            return self._engine(value, path, scope)
        if isinstance(value, FlatOptimizer):
            self.contents[path] = "optimizer"
            return ["optimizer", self._mapping(value.by_name(), path, scope)]
        if isinstance(value, Module):
            return self._modules([value], path, scope)
        if not is_stateful(value):
            return None
        if not optimizers.unwrap(value):
            state = state_of(value, path)
            node = ["object", self._visit(state, path, scope)]
            if optimizers.held_by(value) and optimizers.has_groups(state):
                self._optimizer_owners.append((node, value, path, scope))
            return node
        if optimizers.parts_of(value):
            if lost := optimizers.own_counters(value):
                warn(
                    f"{show(path)} is saved as the optimizers that it holds, without its own {lost}. If "
                    "training changes those, keep them elsewhere in the state."
                )
            return ["merged", self._postpone([value], True, path, scope)]
        return self._postpone([value], False, path, scope)

    def _engine(self, given: Any, path: Path, scope: Scope) -> Node:
        """Its weights. One that cannot be described is saved as a mere module, if that has them."""
        engine = given.engine if isinstance(given, WeightsOnly) else given
        feature = "mc.PerRank around it" if scope.role == "per_rank" else None
        if feature := feature or engines.unsupported(engine, self._ranks):
            if given is not engine or engines.lacks_whole_weights(engine):
                raise engines.refusal(path, feature)
            self._mere_modules += [] if vars(engine).get("optimizer") is None else [(engine, path, feature)]
            return self._modules([engine], path, scope)
        parts = EngineParts.of(engine)
        if given is engine and parts.real is not None:
            self._engines.append((engine, parts, path))
        return self._modules([engine.module], path, scope, parts)

    def _add_rest_of_engine(self, engine: Any, parts: EngineParts, path: Path) -> None:
        """Under a top-level key of its own. Its optimizer is left out if another key saves that."""
        key, rest = self._key(engines.key_of_rest(path), ()), engines.helpers_of(engine)
        if key in self.tree[1]:
            raise UnsupportedState(f"the key {key!r} is taken by the engine {show(path)}; rename yours")
        holders = [holder for _, holder, *_ in self._optimizer_owners]
        for waiting in self._waiting[:]:
            node, (first, *_), *_ = waiting
            if optimizers.unwrap(first) == [parts.real] and not parts.saves_itself(first):
                self._waiting = [one for one in self._waiting if one is not waiting]
                node[:] = engines.SAVED_WITH_ENGINE
            else:
                holders += waiting[1]
        if not any(parts.real in optimizers.held_by(one) for one in holders):
            rest["optimizer"] = parts.flat or parts.real
            self.owned.update(map(id, parts.copied))
            masters = {id(master): id(parameter) for parameter, master in parts.masters}
            self._names.append(((part_of(key),), {one: parts.names[of] for one, of in masters.items()}))
            self._scopes |= {one: self._scopes[of] for one, of in masters.items()}
            self._unsaved |= masters.keys()
        if unsaved := [one for one in parts.copied if id(one) in self._unsaved]:
            rest["other_weights"] = parts.weights(unsaved)
        rest["numbers"] = engines.numbers_of(
            engine, path, has_gradients="gradients" in self.contents.values()
        )
        self.tree[1:] = [*self.tree[1], key], [*self.tree[2], self._mapping(rest, (part_of(key),), Scope())]
