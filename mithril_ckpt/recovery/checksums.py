"""One number for all of a rank's state that a snapshot takes to be equal on every replica.

Each tensor and each plain value has a sum of its own, which is multiplied by an odd number that its path
decides. The products are added up, so the order of the state plays no part, and a change to one sum always
shows. Strides, devices, kinds of container and empty members play none either: a restore may change them.

An optimizer's tensors outside torch's layout, such as Lookahead's slow weights, count too. They go by the
optimizer's path, since their own may hold an `id`.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import torch

from mithril_ckpt.format.tree import Node, Path, digest, to_agree_on
from mithril_ckpt.state import host_bytes
from mithril_ckpt.state.fingerprints import checksum
from mithril_ckpt.state.optimizers import parameters_in, unwrap
from mithril_ckpt.state.row_sums import odd_numbers, row_sums
from mithril_ckpt.state.tensors import DTYPE_NAMES, check_storable, local_tensor
from mithril_ckpt.state.tree import Scope
from mithril_ckpt.state.walk import Walk


def shared_checksum(state: Mapping[Any, Any]) -> int:
    """From 0 to 2**64 - 1. It waits once for each device that holds any of the state."""
    walk = _SharedWalk(state)
    tensors, counts = walk.shared_tensors()
    # All are summed in one way, since a restore may put on the device what an optimizer had on the host.
    on_host = all(map(host_bytes.is_on_host, tensors.values()))
    fetched = host_bytes.fetch([*counts.values(), *([] if on_host else row_sums(list(tensors.values())))])
    sums = map(checksum, tensors.values()) if on_host else _fold(fetched[len(counts) :])
    total = sum(map(_digest, walk.plain))
    for (path, count), memory in zip(counts.items(), fetched, strict=False):
        total += _digest((path, float(torch.frombuffer(memory, dtype=count.dtype)).hex()))
    for (path, tensor), one in zip(tensors.items(), sums, strict=True):
        form = walk.named_as.get(path, path), DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)
        total += (_digest(form) | 1) * (one + 1)
    return total % (1 << 64)


def _fold(sums_of_rows: list[memoryview]) -> list[int]:
    """One sum for each tensor, in which the place of each row counts."""
    tensors = [np.frombuffer(memory, np.int64) for memory in sums_of_rows]
    factors = odd_numbers(max(map(len, tensors)), seed=1)
    return [int(rows @ factors[: len(rows)]) for rows in tensors]


def _digest(value: Any) -> int:
    return digest(msgspec.json.encode(value))


def _is_step_count(path: Path, scope: Scope) -> bool:
    """These count by value: an optimizer's load may make a tensor of a number, or change its dtype."""
    return scope.optimizer_state and path[-1] == "step"


class _SharedWalk(Walk):
    """Also lists the plain values that replicas share."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        self.plain: list[tuple[Path, Node]] = []
        self.named_as: dict[Path, Path] = {}  # For an optimizer's tensors outside torch's layout.
        super().__init__(state, True, {})

    def shared_tensors(self) -> tuple[dict[Path, torch.Tensor], dict[Path, torch.Tensor]]:
        """This rank's part of each, with the step counts apart."""
        tensors: dict[Path, torch.Tensor] = {}
        counts: dict[Path, torch.Tensor] = {}
        for tensor, (path, scope) in zip(self.tensors, self.origins, strict=True):
            is_parameter = isinstance(tensor, torch.nn.Parameter) or id(tensor) in self.owned
            if scope.holders.replicas or path in self.named_as or (scope.role == "plain" and is_parameter):
                check_storable(local := local_tensor(tensor, path), path)
                (counts if _is_step_count(path, scope) and not local.ndim else tensors)[path] = local.detach()
        return tensors, counts

    def _optimizers(self, parts: list[Any], merged: bool, path: Path, scope: Scope) -> Node:
        first, node = len(self.origins), super()._optimizers(parts, merged, path, scope)
        stepped = parameters_in([real for part in parts for real in unwrap(part)])
        if all(self._scope_of(self._scopes.get(id(one)), scope).holders.replicas for one in stepped):
            for own, inside in self.origins[first:]:
                # Settings are private, and a load may turn a step count from a number into a tensor.
                varies = inside.payload or own[-1] == "step" or "param_groups" in own[len(path) :]
                if inside.role == "plain" and not inside.holders.replicas and not varies:
                    self.named_as[own] = path
        return node

    def _visit(self, value: Any, path: Path, scope: Scope) -> Node:
        node = super()._visit(value, path, scope)
        if type(value) in (int, float) and _is_step_count(path, scope):
            self._note(float(value).hex(), path, scope)
        # Of a parameter's subclass only a float, such as a scale: the rest is the script's configuration.
        elif type(value) is float or (type(value) in (bool, int, str) and not scope.context):
            self._note(node, path, scope)
        return node

    def _payload(self, node: Node, path: Path, scope: Scope) -> Node:
        node = super()._payload(node, path, scope)
        if node[0] != "device" and not scope.context:
            self._note(node[2:] if node[0] == "packed" else to_agree_on(node), path, scope)
        return node

    def _subclass(self, tensor: Any, path: Path, scope: Scope) -> Node:
        first, node = len(self.plain), super()._subclass(tensor, path, scope)
        self.plain[first:] = [one for one in self.plain[first:] if one[0][len(path) :][:1] != ("stride",)]
        return node

    def _note(self, node: Node, path: Path, scope: Scope) -> None:
        if scope.holders.replicas:
            self.plain.append((path, node))
