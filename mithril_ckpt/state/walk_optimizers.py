"""The part of a walk that visits optimizers.

They come last, because they take their parameters' names and holders from the modules.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from mithril_ckpt.errors import UnsupportedState, warn
from mithril_ckpt.format.tree import MAPPINGS, Node, Path, part_of, show, tag_of
from mithril_ckpt.state import optimizers
from mithril_ckpt.state.classes import is_torchao
from mithril_ckpt.state.meshes import Holders
from mithril_ckpt.state.optimizers import OTHER_PARAMS, frozen, unheld
from mithril_ckpt.state.tensors import is_dtensor, order_of
from mithril_ckpt.state.tree import Memo, Scope, only_tensors
from mithril_ckpt.state.walk_modules import ModuleWalk


def state_of(value: Any, path: Path) -> Any:
    try:
        return value.state_dict()
    except Exception as error:
        raise UnsupportedState(f"the state_dict of {show(path)} failed: {error!r}") from error


class OptimizerWalk(ModuleWalk):
    def __init__(self, memos: dict[Path, Memo], joined: bool) -> None:
        super().__init__(memos, joined)
        self.optimizers: list[Optimizer] = []
        self.owned: set[int] = set()  # The ids of the tensors that those step.
        self.held_optimizers: list[Optimizer] = []  # By objects that save them in their own way.
        self._waiting: list[tuple[list[Node], list[Any], bool, Path, Scope]] = []
        self._optimizer_owners: list[tuple[list[Node], Any, Path, Scope]] = []

    def shows_what_is_stepped(self) -> bool:
        """Whether there are optimizers, and all that they step is the state's modules' own parameters."""
        return bool(self.owned) and self.owned <= self._scopes.keys() and not self._optimizer_owners

    def _visit_optimizers(self) -> None:
        for node, held, merged, path, scope in self._waiting:
            node[:] = self._optimizers(held, merged, path, scope)
        for node, holder, path, scope in self._optimizer_owners:
            self._add_other_params(node, holder, path, scope)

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
            own, state = optimizers.parameters_in(real), state_of(share, path)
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
