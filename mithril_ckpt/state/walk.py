"""One pass over a live state: its markers, modules, optimizers and other objects with a `state_dict`.

tree.py visits containers, tensors and plain values, and calls `Walk._object` for all else. Optimizers come
last, because they take their parameters' names and holders from the modules. A module or an optimizer that
looks as it did in the last pass is not visited again: its `Memo` stands in.
"""

import copy
import weakref
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple

from torch.nn import Module, Parameter
from torch.optim import Optimizer

from mithril_ckpt.errors import InvalidArgument, UnsupportedState, warn
from mithril_ckpt.format.tree import MAPPINGS, TENSOR, Node, Path, part_of, show, tag_of
from mithril_ckpt.state import deepspeed_engine as engines
from mithril_ckpt.state import optimizers
from mithril_ckpt.state.classes import has_fields, is_torchao
from mithril_ckpt.state.deepspeed_engine import EngineParts, WeightsOnly
from mithril_ckpt.state.flat_optimizer import FlatOptimizer
from mithril_ckpt.state.markers import RNG, FrozenBase, Gradients, Merged, PerRank, Replicated
from mithril_ckpt.state.meshes import EVERYONE, Holders
from mithril_ckpt.state.modules import ModuleSurvey, metadata_of, parameters_of, scan_modules, state_dict_of
from mithril_ckpt.state.optimizers import OTHER_PARAMS, frozen, unheld
from mithril_ckpt.state.plain_values import encode_whole
from mithril_ckpt.state.shards import Shards
from mithril_ckpt.state.tensors import is_dtensor, order_of
from mithril_ckpt.state.tree import Memo, Scope, TreeBuilder, only_tensors


class Hidden:
    """A node that ranks may differ in. It is in the manifest, but not in the outline."""

    __slots__ = ("node",)

    def __init__(self, node: Node) -> None:
        self.node = node


class _Parameters(NamedTuple):
    """By id, what an optimizer needs to know about a module's parameters."""

    names: dict[int, str]
    scopes: dict[int, Scope]
    # Where each value of the state_dict is among the tensors that `scan_modules` lists.
    order: list[int]
    # Those that the state_dict leaves out.
    unsaved: set[int]
    # The keys of its buffers.
    buffers: set[Any]
    # Where it has those that ZeRO-3 has partitioned.
    partitioned: list[tuple[int, Path, Scope]]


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


def _is_frozen(tensor: Any) -> bool:
    return isinstance(tensor, Parameter) and not tensor.requires_grad


def _state_of(value: Any, path: Path) -> Any:
    try:
        return value.state_dict()
    except Exception as error:
        raise UnsupportedState(f"the state_dict of {show(path)} failed: {error!r}") from error


def _union(stages: list[dict[Any, Any]], path: Path) -> dict[Any, Any]:
    union: dict[Any, Any] = {}
    for key, value in chain.from_iterable(map(dict.items, stages)):
        if union.setdefault(key, value) is not value:
            raise UnsupportedState(f"{show(path)} has two values named {key!r}; rename one")
    return union


class Walk(TreeBuilder):
    """Runs in its constructor, on the training thread. `tree` is a frozen copy, and `tensors` are live.

    `ranks` is how many of this torch world save together, if that is known.
    """

    def __init__(
        self, state: Mapping[Any, Any], joined: bool, memos: dict[Path, Memo], ranks: int | None = None
    ) -> None:
        check_is_dict(state, Mapping)
        super().__init__(memos)
        self.optimizers: list[Optimizer] = []
        self.owned: set[int] = set()  # The ids of the tensors that those step.
        self.held_optimizers: list[Optimizer] = []  # By objects that save them in their own way.
        self.buffers: dict[Path, set[Any]] = {}  # Each module's, by key.
        self.declared: list[int] = []  # The indexes of the tensors that a `FrozenBase` says never change.
        self.unstored: list[int] = []  # Those of them that it says to keep only a fingerprint of.
        self._frozen_parts: set[int] = set()  # The indexes of what frozen quantized parameters are made of.
        self.replicated: list[tuple[Path, Node]] = []
        self._joined, self._ranks = joined, ranks
        self._names: list[tuple[Path, dict[int, str]]] = []
        self.modules, self.parameter_names = dict[Path, Module](), self._names  # Of stages, the first.
        self._scopes: dict[int, Scope] = {}
        self._unsaved: set[int] = set()
        self._waiting: list[tuple[list[Node], list[Any], bool, Path, Scope]] = []
        self._optimizer_owners: list[tuple[list[Node], Any, Path, Scope]] = []
        self._engines: list[tuple[Any, EngineParts, Path]] = []
        self._mere_modules: list[tuple[Any, Path, str]] = []  # Engines, with why they are no more.
        self.tree: list[Any] = ["dict", *self._members(state, (), Scope())]
        for engine, parts, path in self._engines:
            self._add_rest_of_engine(engine, parts, path)
        for node, held, merged, path, scope in self._waiting:
            node[:] = self._optimizers(held, merged, path, scope)
        for node, holder, path, scope in self._optimizer_owners:
            self._add_other_params(node, holder, path, scope)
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

    def shows_what_is_stepped(self) -> bool:
        """Whether there are optimizers, and all that they step is the state's modules' own parameters."""
        return bool(self.owned) and self.owned <= self._scopes.keys() and not self._optimizer_owners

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

    def _note_frozen_parts(self, key: Any, values: dict[Any, Any], node: Node, first: int) -> None:
        """Of the value of a module's key, whose tensors begin at the index `first`."""
        if node is TENSOR:
            # Not bitsandbytes' other scales: they are small, and some are made anew for each state_dict.
            if (
                type(key) is str
                and key.endswith(".absmax")
                and _is_frozen(values.get(key[: -len(".absmax")]))
            ):
                self._frozen_parts.add(first)
        elif tag_of(node) in ("subclass", "shard") and _is_frozen(values[key]):
            inner = enumerate(self.origins[first:], first)
            self._frozen_parts.update(index for index, (path, _) in inner if path[-2] == "tensors")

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
            state = _state_of(value, path)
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

    def _modules(
        self, modules: list[Module], path: Path, scope: Scope, engine: EngineParts | None = None
    ) -> Node:
        """With `engine`, these are its modules."""
        self.modules[path] = modules[0]
        refs: list[Any] = [*map(weakref.ref, modules), engine and engine.group]
        last, partitions = self._last.get(path), engine.partitions if engine else {}
        if seen := scan_modules(modules):
            form, held = seen
            signature: Any = (refs, form, list(map(id, held)), scope)
            if last is not None and last.signature == signature:
                self._reuse(path, last, list(map(held.__getitem__, last.notes.order)))
                return self._note_parameters(path, last, partitions)
        states = [state_dict_of(module, path) for module in modules]
        values = list(chain.from_iterable(state.values() for state in states))
        whole = [value for value in values if id(value) not in partitions] if partitions else values
        if not seen:
            metadata = list(map(metadata_of, states))
            signature = (refs, list(map(list, states)), list(map(id, values)), scope, metadata)
            if memo := self._recall(path, signature, whole):
                return self._note_parameters(path, memo, partitions)
            signature = (*signature[:-1], copy.deepcopy(metadata))
        memo, reusable = self._survey(modules, states, path, scope, engine)
        if reusable:
            if seen:
                places = {id(tensor): at for at, tensor in enumerate(held)}
                memo.notes.order.extend(places[id(value)] for value in whole)
            self.memos[path] = memo._replace(signature=signature)
        return self._note_parameters(path, memo, partitions)

    def _note_parameters(self, path: Path, memo: Memo, partitions: dict[int, Shards]) -> Node:
        self._shards += [(partitions[one], at, scope) for one, at, scope in memo.notes.partitioned]
        self._names.append((path, memo.notes.names))
        self._scopes.update(memo.notes.scopes)
        self._unsaved |= memo.notes.unsaved
        self.contents[path], self.buffers[path] = "module", memo.notes.buffers
        return memo.node

    def _survey(
        self,
        modules: list[Module],
        states: list[Mapping[Any, Any]],
        path: Path,
        scope: Scope,
        engine: EngineParts | None,
    ) -> tuple[Memo, bool]:
        mark, parameters = len(self.origins), _Parameters({}, {}, [], set(), set(), [])
        values: dict[Any, Any] = {}
        metadata: dict[Any, Any] = {}
        keys, nodes = [], []
        # An id only stands for a tensor while that tensor lives, and those that hooks make do not.
        reusable = True
        buffer = scope._replace(role="buffer") if scope.role == "plain" else scope
        for module, state in zip(modules, states, strict=True):
            survey = ModuleSurvey(module, engine and engine.group)
            for member in survey.members.values():
                if member.is_parameter and member.tensor_id not in parameters.names:
                    parameters.names[member.tensor_id] = survey.parameter_names[member.tensor_id]
                    parameters.scopes[member.tensor_id] = self._shared(scope, member.group)
            for raw, value in state.items():
                key = survey.canonical(raw)
                if key in values:
                    if values[key] is not value:
                        raise UnsupportedState(f"{show(path)} has two values named {key!r}; rename one")
                    reusable = False
                    continue
                values[key], found, own = value, survey.member(key, value), scope
                if found is not None:
                    own = self._shared(scope, found.group) if found.is_parameter else buffer
                keys.append(self._key(key, path))
                first, at = len(self.tensors), (*path, part_of(keys[-1]))
                if engine and (held := survey.tensor_id(key, value)) in engine.partitions:
                    parameters.partitioned.append((held, at, own))
                    nodes.append(TENSOR)
                else:
                    nodes.append(self._visit(value, at, own))
                if found is not None and found.is_parameter:
                    self._note_frozen_parts(key, values, nodes[-1], first)
                elif found is not None:
                    parameters.buffers.add(key)
                reusable &= nodes[-1] is TENSOR and found is not None and found.tensor_id == id(value)
            reusable &= survey.parameter_names.keys() <= set(map(id, state.values()))
            parameters.unsaved.update(i for i, name in survey.parameter_names.items() if name not in values)
            for name, one in metadata_of(state).items():
                metadata.update(dict.fromkeys(survey.metadata_keys(name), one))
        if not all(isinstance(one, dict) for one in metadata.values()):
            raise UnsupportedState(f"the _metadata of {show(path)}'s state_dict must hold only dicts")
        node = ["ordered", keys, nodes, self._encode(encode_whole, metadata, path)]
        return Memo(None, self.origins[mark:], node, parameters), reusable

    def _shared(self, scope: Scope, group: Any) -> Scope:
        if scope.role != "plain":
            return scope
        return Scope("plain", Holders(group, self._joined), scope.optimizer_state)

    def _scope_of(self, in_module: Scope | None, scope: Scope) -> Scope:
        """For a parameter and its optimizer state: a marker around the optimizer outranks the module."""
        return scope if scope.role != "plain" else in_module or self._shared(scope, None)

    def _postpone(self, parts: list[Any], merged: bool, path: Path, scope: Scope) -> Node:
        node: list[Node] = ["optimizer"]
        self.contents[path] = "optimizer"
        self._waiting.append((node, optimizers.all_parts(parts), merged, path, scope))
        return node

    def _optimizers(self, parts: list[Any], merged: bool, path: Path, scope: Scope) -> Node:
        stepped: list[int] = []
        reals: list[Optimizer] = []
        parameters: list[Any] = []
        owners: list[Scope | None] = []
        states, groups, rest = [], [], {}
        for part in parts:
            real, share = optimizers.unwrap(part), optimizers.share_of(part)
            own, state = optimizers.parameters_in(real), _state_of(share, path)
            self.optimizers += [one for one in real if one not in self.optimizers]
            ids = list(map(id, own))
            stepped += ids
            reals += real
            self.owned.update(ids)
            if share is part:
                owners += map(self._scopes.get, ids)
                if optimizers.lets_ranks_drift(part) and any(one and one.holders.group for one in owners):
                    raise UnsupportedState(
                        f"{show(path)} lets DDP's parameters differ between ranks; wrap it and the model in "
                        "mc.PerRank"
                    )
            else:  # Its parameters may be DDP's, but no other rank has their state.
                own = optimizers.parameters_in([share])
                owners += [None] * len(own)
            if not real or not optimizers.is_standard(state, len(own)):
                if merged:
                    kind = type(part).__name__
                    raise UnsupportedState(f"{show(path)} merges a {kind}, which is no torch optimizer")
                node = ["object", self._visit(state, path, scope)]
                self._add_other_params(node, part, path, scope)
                return node
            parameters += own
            loose = dict(state["state"])
            for group in state["param_groups"]:
                states += [loose.pop(number, None) for number in group["params"]]
                groups.append(group)
            extra = {k: v for k, v in state.items() if k not in ("state", "param_groups")}
            if taken := extra.keys() & {"other_state", OTHER_PARAMS}:
                raise UnsupportedState(f"{show(path)} has the key {taken.pop()!r}, which is ours; rename it")
            if loose:
                extra["other_state"] = loose
            if extra and merged:
                raise UnsupportedState(
                    f"{show(path)} cannot merge state that is no parameter's: {list(extra)}"
                )
            rest.update(extra)
        names = optimizers.name_parameters(stepped, self._names)
        if merged and (int in set(map(type, names)) or len(set(names)) < len(names)):
            raise UnsupportedState(
                f"{show(path)} merges optimizers by parameter name, so each parameter must be in one of them "
                "only, and in a module of the state; add the model, for example as mc.Merged(stages)"
            )
        other_keys, other_nodes = self._other_params(self._unheld(names, reals, stepped), path, scope)
        if merged:
            name_of = dict(zip(stepped, names, strict=True))
            names = [name_of[id(parameter)] for parameter in parameters]
        # torchao quantises a shard or not by its size.
        inside = scope._replace(shards_apart=any(is_torchao(type(one).__module__) for one in reals))
        by_name = self._parameter_states(names, parameters, owners, states, (*path, "state"), inside)
        group_nodes, start = [], 0
        for index, group in enumerate(groups):
            settings = {key: value for key, value in group.items() if key not in optimizers.NAME_KEYS}
            keys, nodes = self._members(settings, (*path, "param_groups", index), scope)
            own = names[start : start + len(group["params"])]
            start += len(own)
            keys, nodes = [*keys, "params"], [*nodes, ["list", self._keys(own, path)]]
            if not merged and type(group.get("param_names")) is list:
                keys.append("param_names")
                nodes.append(["list", self._keys(group["param_names"][:], path)])
            group_nodes.append(["dict", keys, nodes])
        keys, nodes = self._members(rest, path, scope)
        keys = ["state", "param_groups", *keys, *other_keys]
        return ["optimizer", ["dict", keys, [by_name, ["list", group_nodes], *nodes, *other_nodes]]]

    def _add_other_params(self, node: list[Node], holder: Any, path: Path, scope: Scope) -> None:
        """To the node of an object that saves optimizers in its own way."""
        reals, state = optimizers.held_by(holder), node[1]
        self.held_optimizers += reals
        ids = list(map(id, optimizers.parameters_in(reals)))
        loose = self._unheld(range(len(ids)), reals, ids)
        # The object saves its own modules, perhaps as copies.
        modules = [one for one in vars(holder).values() if isinstance(one, Module)] if loose else []
        loose = unheld(loose, [parameter for module in modules for parameter in module.parameters()])
        if loose and (tag_of(state) not in MAPPINGS or OTHER_PARAMS in state[1]):
            warn(
                f"{show(path)} steps tensors that are nowhere in the state, and its state_dict has no place "
                "for them. Unless the state has copies of them, add their module, or a list of them."
            )
        elif loose:
            keys, nodes = self._other_params(loose, path, scope)
            node[1] = [state[0], state[1] + keys, state[2] + nodes, *state[3:]]
            node.append(OTHER_PARAMS)

    def _unheld(self, names: Iterable[Any], reals: list[Optimizer], ids: list[int]) -> dict[Any, Any]:
        """By name, what these optimizers step and nothing else in the state holds."""
        if not self._unsaved and all(map(self._scopes.__contains__, ids)):
            return {}
        loose = {
            name: parameter
            for name, parameter, one in zip(names, optimizers.parameters_in(reals), ids, strict=True)
            if one not in self._scopes or one in self._unsaved
        }
        if not all(map(optimizers.learns, loose.values())):
            idle = frozen(reals)
            loose = {name: parameter for name, parameter in loose.items() if id(parameter) not in idle}
        return unheld(loose, self.tensors + self.taken_apart)

    def _other_params(self, loose: dict[Any, Any], path: Path, scope: Scope) -> tuple[list[Node], list[Node]]:
        """The key and the node, if any, that save them with their optimizer."""
        keys, nodes = [], []
        for name, parameter in loose.items():
            own = self._scope_of(self._scopes.get(id(parameter)), scope)
            keys.append(self._key(name, path))
            nodes.append(self._visit(parameter, (*path, OTHER_PARAMS, part_of(keys[-1])), own))
        return ([OTHER_PARAMS], [["dict", keys, nodes]]) if keys else ([], [])

    def _parameter_states(
        self,
        names: list[Any],
        parameters: list[Any],
        owners: list[Scope | None],
        states: list[Any],
        path: Path,
        scope: Scope,
    ) -> Node:
        ids = list(map(id, parameters))
        signature, mark = None, len(self.origins)
        present = [state for state in states if state is not None]
        if set(map(type, present)) <= {dict}:
            values = list(chain.from_iterable(map(dict.values, present)))
            if only_tensors(values):
                signature = (names, ids, owners, [state and tuple(state) for state in states], scope)
                if memo := self._recall(path, signature, values):
                    return memo.node
        keys, nodes = [], []
        for name, parameter, state, owner in zip(names, parameters, states, owners, strict=True):
            if state is None:
                continue
            own = self._scope_of(owner, scope)
            keys.append(self._key(name, path))
            first = len(self.origins)
            own = own._replace(
                optimizer_state=True,
                of_dtensor=is_dtensor(parameter),
                parameter_order=order_of(parameter),
                shards_apart=scope.shards_apart,
            )
            nodes.append(self._visit(state, (*path, part_of(keys[-1])), own))
            if own.of_dtensor and own.holders == Holders(None, True):
                # Stored once per shard, the step count would tie the checkpoint to this mesh.
                counter = own._replace(holders=Holders(parameter.device_mesh, True))
                origins = self.origins[first:]
                self.origins[first:] = [(p, counter if p[-1] == "step" else s) for p, s in origins]
        node = ["dict", keys, nodes]
        if signature is not None:
            self._remember(path, signature, values, mark, node)
        return node
