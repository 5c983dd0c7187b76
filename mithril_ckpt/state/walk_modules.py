"""The part of a walk that visits modules, and notes what optimizers need to know of their parameters."""

import copy
import weakref
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

from torch.nn import Module, Parameter

from mithril_ckpt.errors import UnsupportedState
from mithril_ckpt.format.tree import TENSOR, Node, Path, part_of, show, tag_of
from mithril_ckpt.state.deepspeed_engine import EngineParts
from mithril_ckpt.state.meshes import Holders
from mithril_ckpt.state.modules import ModuleSurvey, metadata_of, scan_modules, state_dict_of
from mithril_ckpt.state.plain_values import encode_whole
from mithril_ckpt.state.shards import Shards
from mithril_ckpt.state.tree import Memo, Scope, TreeBuilder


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


def _is_frozen(tensor: Any) -> bool:
    return isinstance(tensor, Parameter) and not tensor.requires_grad


class ModuleWalk(TreeBuilder):
    def __init__(self, memos: dict[Path, Memo], joined: bool) -> None:
        super().__init__(memos)
        self._joined = joined
        self.buffers: dict[Path, set[Any]] = {}  # Each module's, by key.
        self._frozen_parts: set[int] = set()  # The indexes of what frozen quantized parameters are made of.
        self._names: list[tuple[Path, dict[int, str]]] = []
        self.modules, self.parameter_names = dict[Path, Module](), self._names  # Of stages, the first.
        self._scopes: dict[int, Scope] = {}
        self._unsaved: set[int] = set()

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
