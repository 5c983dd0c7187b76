"""Turns containers and plain values into a frozen tree, and lists the tensors met on the way.

This runs in every `save`, so a long run of tensors is compared with what the last pass saw, in C loops,
and its description is reused.
"""

import copy
import enum
import keyword
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from operator import is_
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from mithril_ckpt.errors import UnsupportedState, warn
from mithril_ckpt.format.boxes import Shape
from mithril_ckpt.format.manifest import Role
from mithril_ckpt.format.tree import MAX_DEPTH, PAYLOADS, TENSOR, Node, Path, part_of, show
from mithril_ckpt.state import classes, codecs, tensor_subclasses
from mithril_ckpt.state.meshes import NOBODY, Holders
from mithril_ckpt.state.plain_values import PACK_FROM, NoEncoding, encode_value, encode_whole, pack
from mithril_ckpt.state.shards import ShardPart, Shards
from mithril_ckpt.state.sparse_and_quantized import fault_in, is_composite, take_apart
from mithril_ckpt.state.tensors import NUMPY_DTYPES, PLAIN, is_dtensor, numbers_in

FACTORIES = {kind.__name__: kind for kind in (bool, dict, float, int, list, set, str, tuple)}
INLINE_BYTES = 64 << 10
_RUN_FROM = 8
_NO_PART = torch.empty(0, 0, device="cpu")  # Not of the shape (0,), which is that of a ZeRO-3 parameter.
DICT_CLASSES = {"dict": dict, "ordered": OrderedDict, "defaultdict": defaultdict, "counter": Counter}
_DICT_TAGS: dict[Any, str] = {kind: tag for tag, kind in DICT_CLASSES.items()}


class Scope(NamedTuple):
    """What the markers, wrappers and owners around a tensor say about it."""

    role: Role = "plain"
    holders: Holders = NOBODY
    optimizer_state: bool = False
    payload: bool = False
    # The optimizer state of a DTensor parameter.
    of_dtensor: bool = False
    # For optimizer state, its parameter's order in memory.
    parameter_order: Shape = ()
    # Other ranks' shards of a DTensor may be tensor subclasses, so all ranks save theirs apart.
    shards_apart: bool = False
    # Inside a tensor subclass's settings, where a function is left to the live tensor.
    context: bool = False
    part: ShardPart | None = None  # Of a `Shards`.


Origin = tuple[Path, Scope]  # Where in the state a tensor was found.
# What lies under a path. The "_dict" kinds are state_dicts, told by their form.
Content = Literal["module", "module_dict", "optimizer", "optimizer_dict", "gradients"]


class Memo(NamedTuple):
    """A run of tensors from the last pass. It holds none of them, so it keeps none alive."""

    signature: Any
    origins: list[Origin]
    node: Node
    notes: Any = None


def only_tensors(values: Sequence[Any]) -> bool:
    kinds = set(map(type, values))
    return kinds <= PLAIN or (len(kinds - PLAIN) == 1 and any(map(is_dtensor, values)))


def _is_named_tuple(value: Any) -> bool:
    fields = getattr(type(value), "_fields", None)
    if not isinstance(value, tuple) or not isinstance(fields, tuple) or isinstance(value, enum.Enum):
        return False
    return len(fields) == len(value) and set(map(type, fields)) <= {str}


def _too_deep(path: Path) -> UnsupportedState:
    return UnsupportedState(f"{show(path[:4])} holds itself, or nests more than {MAX_DEPTH} deep; flatten it")


def _view_of(payload: bytes) -> torch.Tensor:
    """Without a copy, and without torch's warning about read-only memory, which is only ever read."""
    interface = dict(np.frombuffer(payload, np.uint8).__array_interface__)
    interface["data"] = (interface["data"][0], False)
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, keep=payload)))


class TreeBuilder(ABC):
    """The half of a `Walk` that knows no modules, optimizers or markers."""

    def __init__(self, memos: dict[Path, Memo]) -> None:
        self.tensors: list[Any] = []
        self.origins: list[Origin] = []
        self.memos: dict[Path, Memo] = {}
        # The classes that a restore will have to find, each with the first path that needs it.
        self.classes: dict[type, Path] = {}
        self.taken_apart: list[Any] = []  # Tensors that are saved as their parts.
        self.wholes: dict[Path, Any] = {}  # The outermost of those at each path.
        self.contents: dict[Path, Content] = {}
        self._shards: list[tuple[Shards, Path, Scope]] = []
        self._last = memos

    @abstractmethod
    def _object(self, value: Any, path: Path, scope: Scope) -> Node | None:
        """The node of a marker or of an object with a `state_dict`."""

    def _visit(self, value: Any, path: Path, scope: Scope) -> Node:
        kind = type(value)
        if kind in PLAIN:
            return (self._composite if is_composite(value) else self._tensor)(value, path, scope)
        if kind is Shards:
            self._shards.append((value, path, scope))
            return TENSOR
        if value is None or kind is bool:
            return value
        if kind is int or kind is float or kind is str:
            return encode_value(value)
        if len(path) >= MAX_DEPTH:
            raise _too_deep(path)
        try:
            return self._compound(value, kind, path, scope)
        except RecursionError:  # Markers, codecs and state_dict calls nest without making the path longer.
            raise _too_deep(path) from None

    def _compound(self, value: Any, kind: Any, path: Path, scope: Scope) -> Node:
        if codec := codecs.by_class.get(kind):
            return ["codec", self._visit(codec.encode(value), path, scope), codec.name]
        if kind in _DICT_TAGS:
            return self._mapping(value, path, scope)
        if kind is list or kind is tuple:
            if len(value) >= PACK_FROM and (packed := pack(value, kind.__name__)):
                return self._payload(packed, path, scope)
            return [kind.__name__, self._items(value, path, scope)]
        if isinstance(value, torch.Tensor):
            return ["lazy"] if is_lazy(value) else self._subclass(value, path, scope)
        if kind is np.ndarray or kind is np.memmap:
            if value.dtype in NUMPY_DTYPES:
                order: Any = "F" if np.isfortran(value) else "C"
                view = torch.from_numpy(np.require(value, requirements=[order, "A", "W", "E"]))
                self._tensor(view, path, scope._replace(optimizer_state=False))
                return ["numpy"]
            value = np.asarray(value)
        if kind is deque:
            return ["deque", self._items(list(value), path, scope), value.maxlen]
        if _is_named_tuple(value):
            is_legal = kind.__name__.isidentifier() and not keyword.iskeyword(kind.__name__)
            name = kind.__name__ if is_legal else "_"
            return ["namedtuple", self._items(value, path, scope), name, list(kind._fields)]
        if node := self._object(value, path, scope):
            return node
        if classes.has_fields(kind):
            self.classes.setdefault(kind, path)
            return ["instance", self._mapping(classes.fields_of(value), path, scope), classes.name_of(kind)]
        if scope.context and callable(value):
            return ["code"]
        return self._payload(self._encode(encode_value, value, path), path, scope)

    def _composite(self, tensor: torch.Tensor, path: Path, scope: Scope) -> Node:
        parts = take_apart(tensor)
        if fault := fault_in(parts):
            raise UnsupportedState(
                f"{show(path)} is a sparse tensor with bad indices ({fault}); build it anew"
            )
        self._note_whole(tensor, path)
        return ["composite", self._mapping(parts, path, scope._replace(optimizer_state=False))]

    def _subclass(self, tensor: Any, path: Path, scope: Scope) -> Node:
        sharded = is_dtensor(tensor)
        # A fresh optimizer has no state whose class could be kept.
        wraps = tensor_subclasses.is_wrapper(tensor, keep_class=scope.optimizer_state and not sharded)
        if not wraps and not (sharded and scope.shards_apart and tensor_subclasses.is_uneven(tensor, path)):
            # A parameter's attributes are its module's to save.
            is_bare = not isinstance(tensor, torch.nn.Parameter) and not hasattr(tensor, "__tensor_flatten__")
            if not sharded and is_bare and (lost := numbers_in(tensor)):
                warn(f"{show(path)} is saved without its attributes {lost}; keep any that change elsewhere")
            return self._tensor(tensor, path, scope)
        self._note_whole(tensor, path)
        if sharded:
            own = scope._replace(holders=Holders(None, scope.holders.replicas))
            if scope.role == "replicated":
                own = own._replace(role="plain")
            return tensor_subclasses.shard_node(tensor, self._visit(tensor._local_tensor, path, own), path)
        self.classes.setdefault(type(tensor), path)
        inside = scope._replace(context=not scope.optimizer_state)
        parts = self._mapping(tensor_subclasses.unwrap(tensor), path, inside)
        return ["subclass", parts, classes.name_of(type(tensor))]

    def _list_parts(self, joined: bool) -> None:
        """Of every `Shards`. They come last, so the other tensors' indexes are those of their entries."""
        firsts: dict[int, Path] = {}
        for shards, path, scope in self._shards:
            if scope.role == "per_rank":
                raise UnsupportedState(
                    f"{show(path)} is a Shards, which all ranks have a part in; take it out of mc.PerRank"
                )
            # One that is empty here may stand for tensors that differ where they are held.
            first = firsts.setdefault(id(shards), path) if shards._boxes else path
            tied_to = None if first is path else first
            boxes, is_stepped = [] if tied_to else shards._boxes, bool(shards._optimizers)
            tensors = shards._tensors if boxes else [_NO_PART]
            signature = (shards.shape, shards.dtype, boxes[:], is_stepped, tied_to, scope)
            if not self._recall(path, signature, tensors):
                holders = Holders(None, scope.holders.replicas or (joined and is_stepped))
                own, mark = Scope(scope.role, holders, is_stepped), len(self.origins)
                for tensor, box in zip_longest(tensors, boxes):
                    self._tensor(
                        tensor, path, own._replace(part=ShardPart(shards.shape, shards.dtype, box, tied_to))
                    )
                self._remember(path, signature, tensors, mark, TENSOR)

    def _note_whole(self, tensor: Any, path: Path) -> None:
        self.taken_apart.append(tensor)
        self.wholes.setdefault(path, tensor)

    def _encode(self, encode: Any, value: Any, path: Path, what: str = "holds") -> Node:
        for one in value if isinstance(value, set | frozenset | tuple) else (value,):
            if isinstance(one, enum.Enum):
                self.classes.setdefault(type(one), path)
        try:
            return encode(value)
        except UnsupportedState as error:
            raise UnsupportedState(f"{show(path)}: {error}") from None
        except NoEncoding as error:
            kind = type(error.args[0])
            of = f" of {error.args[0].dtype}" if kind is np.ndarray else ""
            curable = error.args[0] is value and encode is encode_value and kind is not np.ndarray
            cure = "give its class state_dict and load_state_dict, or call mc.register_codec"
            if not curable or kind.__module__ == "builtins":
                cure = "or keep it in a class of your own that you give to mc.register_codec"
            raise UnsupportedState(
                f"{show(path)} {what} a {kind.__module__}.{kind.__qualname__}{of}, which cannot be saved "
                f"without pickle; use plain data, {cure}"
            ) from None

    def _tensor(self, tensor: Any, path: Path, scope: Scope) -> Node:
        self.tensors.append(tensor)
        self.origins.append((path, scope))
        return TENSOR

    def _payload(self, node: Node, path: Path, scope: Scope) -> Node:
        if node[0] in PAYLOADS and len(node[-1]) >= INLINE_BYTES:
            self._tensor(_view_of(node[-1]), path, scope._replace(payload=True))
            node[-1] = None
        return node

    def _recall(self, path: Path, signature: Any, tensors: Sequence[Any]) -> Memo | None:
        memo = self._last.get(path)
        if memo is None or memo.signature != signature:
            return None
        self._reuse(path, memo, tensors)
        return memo

    def _reuse(self, path: Path, memo: Memo, tensors: Sequence[Any]) -> None:
        self.memos[path] = memo
        self.tensors += tensors
        self.origins += memo.origins

    def _remember(self, path: Path, signature: Any, tensors: Sequence[Any], mark: int, node: Node) -> None:
        """Keeps a memo if the visits since `mark` listed these tensors as they are, and no others."""
        if len(self.tensors) == mark + len(tensors) and all(map(is_, self.tensors[mark:], tensors)):
            self.memos[path] = Memo(signature, self.origins[mark:], node)

    def _items(self, values: Sequence[Any], path: Path, scope: Scope) -> list[Node]:
        run = len(values) >= _RUN_FROM and only_tensors(values)
        signature, mark = ("items", len(values), scope), len(self.origins)
        if run and (memo := self._recall(path, signature, values)):
            return memo.node  # type: ignore[no-any-return]
        nodes = [self._visit(value, (*path, index), scope) for index, value in enumerate(values)]
        if run:
            self._remember(path, signature, values, mark, nodes)
        return nodes

    def _key(self, key: Any, path: Path) -> Node:
        if type(key) is str and key.isascii():
            return key
        if type(key) is int:
            return encode_value(key)
        return self._encode(encode_whole, key, path, "has as a key")

    def _keys(self, keys: list[Any], path: Path) -> list[Node]:
        """The same list if all are ASCII text, as nearly always."""
        is_ascii = set(map(type, keys)) == {str} and "".join(keys).isascii()
        return keys if is_ascii else [self._key(key, path) for key in keys]

    def _members(self, mapping: Mapping[Any, Any], path: Path, scope: Scope) -> list[Node]:
        if len(path) >= MAX_DEPTH:
            raise _too_deep(path)
        keys, values = list(mapping), list(mapping.values())
        if "param_groups" in mapping and "state" in mapping:
            self.contents[(*path, "state")] = "optimizer_dict"
        elif type(mapping) is OrderedDict and hasattr(mapping, "_metadata"):
            self.contents.setdefault(path, "module_dict")
        # 1 == 1.0 == True, so a list of other keys could compare equal after a change.
        run = len(keys) >= _RUN_FROM and only_tensors(values) and set(map(type, keys)) <= {str, int}
        signature, mark = ("members", keys, scope), len(self.origins)
        if run and (memo := self._recall(path, signature, values)):
            return memo.node  # type: ignore[no-any-return]
        nodes = parts = self._keys(keys, path)
        if nodes is not keys and len(set(parts := list(map(part_of, nodes)))) < len(parts):
            raise UnsupportedState(f"{show(path)} has several keys that cannot be told apart, such as NaN")
        pair = [nodes, [self._visit(v, (*path, part), scope) for part, v in zip(parts, values, strict=True)]]
        if run:
            self._remember(path, signature, values, mark, pair)
        return pair

    def _mapping(self, mapping: Any, path: Path, scope: Scope) -> Node:
        node = [_DICT_TAGS[type(mapping)], *self._members(mapping, path, scope)]
        if node[0] == "defaultdict":
            names = (name for name, kind in FACTORIES.items() if kind is mapping.default_factory)
            node.append(next(names, None))
        elif hasattr(mapping, "_metadata"):
            node.append(self._metadata(mapping._metadata, path))
        return node

    def _metadata(self, metadata: Any, path: Path) -> Node:
        """That of a module's `state_dict`: a dict for each layer, which seldom holds more than a version."""
        own = (*path, ("_metadata",))
        if type(metadata) is OrderedDict and (memo := self._recall(own, metadata, ())):
            return memo.node
        node = self._encode(encode_whole, metadata, path)
        if type(metadata) is OrderedDict and all(
            type(one) is dict and set(map(type, one.values())) <= {int} for one in metadata.values()
        ):
            self.memos[own] = Memo(copy.deepcopy(metadata), [], node)
        return node
