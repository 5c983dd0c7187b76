"""One number for all of a rank's state that a snapshot takes to be equal on every replica.

Each tensor and each plain value has a sum of its own, which is multiplied by an odd number that its path
decides. The products are added up, so the order of the state plays no part, and a change to one sum always
shows. Strides, devices, kinds of container and empty members play none either: a restore may change them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from mithril_ckpt.format.tree import Node, Path, digest, to_agree_on
from mithril_ckpt.state.fingerprints import checksum, slabs
from mithril_ckpt.state.tensors import DTYPE_NAMES, bytes_of, check_storable, local_tensor
from mithril_ckpt.state.tree import Scope
from mithril_ckpt.state.walk import Walk

_ROW_BYTES = 16 << 10  # A device sends the host eight bytes for each row.
_BATCH_BYTES = 32 << 20  # It needs three times as much for a moment, and four times for strided tensors.


def shared_checksum(state: Mapping[Any, Any]) -> int:
    """From 0 to 2**64 - 1. It waits once for each device that holds any of the state."""
    walk = _SharedWalk(state)
    tensors, counts = walk.shared_tensors()
    if _all_on_host(tensors.values()):
        sums = [checksum(tensor.resolve_conj().resolve_neg()) for tensor in tensors.values()]
        numbers = [float(count) for count in counts.values()]
    else:
        sums, numbers = _on_devices(list(tensors.values()), list(counts.values()))
    total = sum(map(_digest, (*walk.plain, *zip(counts, map(float.hex, numbers), strict=True))))
    for (path, tensor), one in zip(tensors.items(), sums, strict=True):
        total += (_digest((path, DTYPE_NAMES[tensor.dtype], tuple(tensor.shape))) | 1) * (one + 1)
    return total % (1 << 64)


def _all_on_host(tensors: Iterable[torch.Tensor]) -> bool:
    """All are summed in one way, since a restore may put on the device what an optimizer had on the host."""
    return all(tensor.is_cpu for tensor in tensors)


def _digest(value: Any) -> int:
    return digest(msgspec.json.encode(value))


def _is_step_count(path: Path, scope: Scope) -> bool:
    """These count by value: an optimizer's load may make a tensor of a number, or change its dtype."""
    return scope.optimizer_state and path[-1] == "step"


class _SharedWalk(Walk):
    """Also lists the plain values that replicas share."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        self.plain: list[tuple[Path, Node]] = []
        super().__init__(state, True, {})

    def shared_tensors(self) -> tuple[dict[Path, torch.Tensor], dict[Path, torch.Tensor]]:
        """This rank's part of each, with the step counts apart."""
        tensors, counts = {}, {}
        for tensor, (path, scope) in zip(self.tensors, self.origins, strict=True):
            is_parameter = isinstance(tensor, torch.nn.Parameter) or id(tensor) in self.owned
            if scope.holders.replicas or (scope.role == "plain" and is_parameter):
                check_storable(local := local_tensor(tensor, path), path)
                if _is_step_count(path, scope) and not local.ndim:
                    counts[path] = local.detach()
                else:
                    tensors[path] = local.detach()
        return tensors, counts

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


def _on_devices(
    tensors: Sequence[torch.Tensor], counts: Sequence[torch.Tensor]
) -> tuple[list[int], list[float]]:
    """The sum of each tensor, and the value of each count.

    A tensor is cut into rows of 32-bit words. Each word is multiplied by odd 64-bit numbers for its column
    and its row, so no flipped bit is lost. Integer sums are exact in whatever order a device takes them.
    """
    by_device: dict[torch.device, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        by_device[tensor.device].append(index)
    by_kind: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for index, count in enumerate(counts):
        by_kind[count.device, count.dtype].append(index)
    rows = {device: _row_sums([tensors[at] for at in own], device) for device, own in by_device.items()}
    stacks = [torch.stack([counts[at] for at in own]).double().view(torch.int64) for own in by_kind.values()]
    fetched = _fetch([*(sums for sums, _ in rows.values()), *stacks])
    sums, numbers = [0] * len(tensors), [0.0] * len(counts)
    for own, (_, lengths), words in zip(by_device.values(), rows.values(), fetched, strict=False):
        factors = _odd_numbers(max(lengths), seed=1)
        for at, part in zip(own, np.split(words, np.cumsum(lengths[:-1], dtype=int)), strict=True):
            sums[at] = int(part @ factors[: len(part)])
    for own, words in zip(by_kind.values(), fetched[len(rows) :], strict=True):
        for at, number in zip(own, words.view(np.float64).tolist(), strict=True):
            numbers[at] = number
    return sums, numbers


def _row_sums(tensors: list[torch.Tensor], device: torch.device) -> tuple[torch.Tensor, list[int]]:
    """Of all their rows, and how many rows each has. A batch takes three kernels."""
    factors, zeros = _constants(device)
    sums, lengths = [factors[:0]], [0] * len(tensors)
    batch: list[torch.Tensor] = []
    filled = 0

    def flush() -> None:
        words = torch.cat(batch).view(torch.int32).view(-1, len(factors))
        batch.clear()
        sums.append((words * factors).sum(dim=1))

    for index, tensor in enumerate(tensors):
        for piece in _pieces(tensor):
            rows, padding = -(-len(piece) // _ROW_BYTES), -len(piece) % _ROW_BYTES
            if (filled := filled + rows) * _ROW_BYTES > _BATCH_BYTES:
                flush()
                filled = rows
            batch += (piece, zeros[:padding]) if padding else (piece,)
            lengths[index] += rows
    if batch:
        flush()
    return torch.cat(sums), lengths


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Where it is cut depends on its shape alone."""
    if tensor.numel():
        for slab, _ in slabs(tensor, (0,) * tensor.ndim, _BATCH_BYTES // 2 // tensor.element_size()):
            yield bytes_of(slab)


def _odd_numbers(count: int, seed: int) -> NDArray[np.int64]:
    return (np.random.PCG64(seed).random_raw(count) | np.uint64(1)).view(np.int64)


@cache
def _constants(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The factors of the columns, and a row of zeros to pad with."""
    factors = torch.from_numpy(_odd_numbers(_ROW_BYTES // 4, seed=0)).to(device)
    return factors, torch.zeros(_ROW_BYTES, dtype=torch.uint8, device=device)


def _fetch(parts: list[torch.Tensor]) -> list[NDArray[np.int64]]:
    """In one transfer from each device."""
    fetched = {}
    for device in {part.device for part in parts}:
        own = [part for part in parts if part.device == device]
        fetched[device] = iter(torch.cat(own).cpu().split(list(map(len, own))))
    return [next(fetched[part.device]).numpy() for part in parts]
