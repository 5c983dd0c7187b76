"""Tensors as a Zarr v3 hierarchy with one array each: its keys and their bytes. No torch, no zarr."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from mithril_ckpt.convert.open_step import ByteArray, slab_shape, slabs, text_of
from mithril_ckpt.format.boxes import Shape
from mithril_ckpt.format.manifest import ITEM_BYTES
from mithril_ckpt.format.paths import NODE
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.format.tree import Part, Path, show
from mithril_ckpt.restore.saved_state import SavedTensor

ReadBox = Callable[[SavedTensor, Shape, Shape], ByteArray]
CHUNK_BYTES = 4 << 20
_NATIVE = {
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}


@dataclass(frozen=True)
class _Array:
    tensor: SavedTensor
    chunk: Shape

    def metadata(self) -> dict[str, Any]:
        dtype = self.tensor.dtype
        stored = dtype if dtype in _NATIVE else f"uint{8 * ITEM_BYTES[dtype]}"
        return {
            "node_type": "array",
            "shape": self.tensor.shape,
            "data_type": stored,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.chunk}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": False if stored == "bool" else [0, 0] if stored.startswith("complex") else 0,
            "codecs": [{"name": "bytes", "configuration": {"endian": sys.byteorder}}],
            "attributes": {"dtype": dtype, "path": show(self.tensor.path)},
        }

    def chunk_keys(self) -> Iterator[str]:
        for offset, _ in slabs(self.tensor.shape, self.chunk):
            yield "/".join(["c", *(str(at // size) for at, size in zip(offset, self.chunk, strict=True))])

    def box(self, key: list[str]) -> tuple[Shape, Shape] | None:
        shape = self.tensor.shape
        if key[:1] != ["c"] or len(key) != 1 + len(shape) or not all(map(str.isdecimal, key[1:])):
            return None
        offset = tuple(int(index) * size for index, size in zip(key[1:], self.chunk, strict=True))
        sizes = tuple(min(size, n - at) for at, size, n in zip(offset, self.chunk, shape, strict=True))
        return (offset, sizes) if all(size > 0 for size in sizes) else None


_Group = dict[str, "_Group | _Array"]


def _escape(character: str) -> str:
    return "".join(f"%{byte:02X}" for byte in character.encode(errors="surrogatepass"))


def _names(parts: Iterable[Part]) -> dict[Part, str]:
    """A distinct, legal node name for each key of one container. Ordinary keys stay as they are."""
    names: dict[Part, str] = {}
    taken: set[str] = set()
    for part in sorted(parts, key=lambda part: not isinstance(part, int)):
        name = "".join(c if c.isprintable() and c not in "%/\\" else _escape(c) for c in text_of(part)) or "%"
        if name in taken or name == NODE or name.startswith("__") or not name.strip("."):
            name = _escape(name[0]) + name[1:]
        while name in taken:
            name += "%"
        names[part] = name
        taken.add(name)
    return names


def _group(members: list[tuple[Path, SavedTensor]]) -> _Group:
    below: dict[Part, list[tuple[Path, SavedTensor]]] = {}
    for path, tensor in members:
        below.setdefault(path[0], []).append((path[1:], tensor))
    group: _Group = {}
    for part, name in _names(below).items():
        # Where one rank has a tensor and another a container, the lowest rank's stands.
        rest, tensor = below[part][0]
        if rest:
            group[name] = _group([member for member in below[part] if member[0]])
        else:
            group[name] = _Array(tensor, slab_shape(tensor.shape, ITEM_BYTES[tensor.dtype], CHUNK_BYTES))
    return group


class ZarrLayout:
    """`members` gives each tensor's path in the hierarchy, and `read` the bytes of a box of it."""

    def __init__(self, snapshot: SnapshotId, members: list[tuple[Path, SavedTensor]], read: ReadBox) -> None:
        self._top, self._read = _group(members), read
        self._attributes = {"step": snapshot.step, "epoch": snapshot.epoch}

    def has(self, key: str) -> bool:
        node, rest = self._descend(key)
        return rest == [NODE] or (isinstance(node, _Array) and node.box(rest) is not None)

    def get(self, key: str) -> memoryview | None:
        node, rest = self._descend(key)
        if rest == [NODE]:
            group = {"node_type": "group", "attributes": self._attributes if node is self._top else {}}
            metadata = node.metadata() if isinstance(node, _Array) else group
            return memoryview(json.dumps({"zarr_format": 3, **metadata}).encode())
        if not isinstance(node, _Array) or not (box := node.box(rest)):
            return None
        data = self._read(node.tensor, *box)
        # Zarr stores edge chunks at full size. A slab is short only in its outermost cut dimension.
        missing_bytes = prod(node.chunk) * ITEM_BYTES[node.tensor.dtype] - data.nbytes
        return (np.pad(data, (0, missing_bytes)) if missing_bytes else data).data

    def children(self, folder: str) -> list[str]:
        node, rest = self._descend(folder)
        if not isinstance(node, _Array):
            return [] if rest else [NODE, *node]
        keys = (key.split("/") for key in (NODE, *node.chunk_keys()))
        depth = len(rest)
        return list(dict.fromkeys(key[depth] for key in keys if key[:depth] == rest and key[depth:]))

    def walk(self) -> Iterator[str]:
        pending: list[tuple[str, _Group | _Array]] = [("", self._top)]
        while pending:
            prefix, node = pending.pop()
            yield prefix + NODE
            if isinstance(node, _Array):
                yield from (prefix + key for key in node.chunk_keys())
            else:
                pending += [(f"{prefix}{name}/", child) for name, child in reversed(node.items())]

    def _descend(self, key: str) -> tuple[_Group | _Array, list[str]]:
        node: _Group | _Array = self._top
        rest = [name for name in key.split("/") if name]
        while rest and isinstance(node, dict) and rest[0] in node:
            node = node[rest.pop(0)]
        return node, rest
