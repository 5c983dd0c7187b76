"""The part of a step that an export takes, read a tensor or a slab at a time in the dtype asked for."""

import argparse
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from math import prod
from types import SimpleNamespace
from typing import Any

import torch

from mithril_ckpt.convert.contents import Contents, is_under, is_under_any, overlaps, warn_of
from mithril_ckpt.convert.open_step import ByteArray, OpenStep, nbytes_of, slab_shape, slabs
from mithril_ckpt.errors import InvalidArgument, OutOfMemory, UnsupportedFormat, warn
from mithril_ckpt.format.boxes import Shape
from mithril_ckpt.format.byte_runs import Runs
from mithril_ckpt.format.manifest import ITEM_BYTES
from mithril_ckpt.format.tree import TENSOR, WRAPPERS, Path, show, tag_of
from mithril_ckpt.restore.planning.live_values import key_for
from mithril_ckpt.restore.planning.plan import RestorePlan
from mithril_ckpt.restore.planning.planned import Mode, resolve
from mithril_ckpt.restore.planning.saved_items import Item, Items
from mithril_ckpt.restore.planning.values import ValuePlanner
from mithril_ckpt.restore.saved_state import SavedState, SavedTensor
from mithril_ckpt.restore.transfer import transfer
from mithril_ckpt.snapshot.copier import Copier
from mithril_ckpt.state.classes import Classes, has_fields, is_torchao, name_of
from mithril_ckpt.state.tensors import TORCH_DTYPES

StandIn = Callable[[SavedTensor], Any]
_CASTABLE = frozenset({"float16", "bfloat16", "float32", "float64"})
_SLAB_BYTES = 64 << 20
_NAMESPACES = {name_of(kind): kind for kind in (argparse.Namespace, SimpleNamespace)}


class ExportSelection:
    """`tensors` have the dtypes that they are exported in. It notes what its reads lose, for `warn`."""

    def __init__(self, step: OpenStep, prefix: Path, dtype: str | None, *, quiet: bool = False) -> None:
        self.step, self.prefix = step, prefix
        self.progress: Callable[[int], None] = lambda nbytes: None  # Told of each read's bytes.
        self._stored = {tensor.path: tensor for tensor in step.tensors}
        self._overflowed: dict[Path, None] = {}
        self._contents = Contents(step.saved, prefix, quiet=quiet)
        self.private = self._contents.private()
        self._split, self._classes = self._contents.split, self._contents.classes()
        if is_under_any(prefix[:-1], self._split):
            raise InvalidArgument(f"{show(prefix)} is a part of one rank's shard. Export the key above it.")
        # A tensor subclass's scales must keep the dtype that its code expects.
        self._subclasses = {path: None for path, (tag, _) in self._classes.items() if tag == "subclass"}
        self._unjoined: list[Path] = []
        self._classless: list[Path] = []
        self.tensors = [
            tensor._replace(dtype=dtype)
            if dtype and _is_castable(tensor) and not is_under_any(tensor.path, self._subclasses)
            else tensor
            for tensor in self._contents.whole_tensors(step.tensors)
        ]

    def relative(self, tensor: SavedTensor) -> Path:
        return tensor.path[len(self.prefix) :] or tensor.path[-1:]

    def private_keys(self) -> list[list[Any]]:
        """The keys that lead to each value of `tree` that is one rank's own."""
        paths = (path[len(self.prefix) :] for path in self.private.values())
        return [[key_for(part, ()) for part in path] for path in paths]

    def owners(self) -> dict[Path, Path]:
        """For each tensor, the first one in the selection that is tied to it: usually itself."""
        firsts: dict[tuple[Path, str], Path] = {}
        return {t.path: firsts.setdefault((t.alias_of or t.path, t.dtype), t.path) for t in self.tensors}

    def distinct(self) -> list[SavedTensor]:
        owners = self.owners()
        return [tensor for tensor in self.tensors if owners[tensor.path] == tensor.path]

    def box(self, tensor: SavedTensor, offset: Shape, shape: Shape) -> ByteArray:
        data = _allocate(prod(shape) * ITEM_BYTES[tensor.dtype], tensor)
        self._fill(data, tensor, offset, shape)
        return data.numpy()

    def whole(self, tensor: SavedTensor) -> torch.Tensor:
        if tensor.dtype not in TORCH_DTYPES:
            raise UnsupportedFormat(f"{show(tensor.path)} is {tensor.dtype}, which this torch lacks")
        dtype, item_bytes = TORCH_DTYPES[tensor.dtype], ITEM_BYTES[tensor.dtype]
        if not nbytes_of(tensor):
            return torch.empty(tensor.shape, dtype=dtype)
        data, start = _allocate(nbytes_of(tensor), tensor), 0
        slab = slab_shape(tensor.shape, ITEM_BYTES[self._stored[tensor.path].dtype], _SLAB_BYTES)
        for offset, shape in slabs(tensor.shape, slab):
            stop = start + prod(shape) * item_bytes
            self._fill(data[start:stop], tensor, offset, shape)
            start = stop
        return data.view(dtype).view(tensor.shape)

    def strided(self, tensor: SavedTensor) -> torch.Tensor:
        """Whole, and in the order in memory that it was saved from."""
        return in_order(self.whole(tensor), self.step.saved.order_of(tensor.path))

    def tree(self, stand_in: StandIn, *, keep_torchao: bool = False) -> Any:
        """The selection as `mc.load` gives it, but with `stand_in(tensor)` in the place of each tensor."""
        saved = self.step.saved
        items = Items(SavedState(saved.receipts, saved.manifest, self._read), None)
        values = _StandInPlanner(items, self, stand_in)
        values.classes = _PortableClasses(keep_torchao)
        planned = {
            values.key_for(part, (), None): values.plan(None, item, Mode())
            for part in self.prefix[:1] or items.all_keys()
            if (item := items.top(part))
        }
        plan = RestorePlan(values, lambda: {key: resolve(value) for key, value in planned.items()})
        self._read(plan.targets, plan.reads)
        tree = plan.finish()
        codecs = [path for path, (tag, _) in self._classes.items() if tag == "codec"]
        self._classless = [path for path in (*values.classless, *codecs) if is_under(path, self.prefix)]
        self._unjoined = values.unjoined
        for part in self.prefix:
            tree = tree[key_for(part, ())]
        return picklable(tree)

    def warn(self, kind: str) -> None:
        """Say where the output is not simply what was saved."""
        if self.step.saved.world > 1:
            what = "differed between ranks or are per rank, and only the lowest rank's is exported"
            warn_of(self.private, what)
        if kind in ("safetensors", "zarr"):
            cure, told_apart = "--format torch keeps them.", self._subclasses | self._split
            left = [leaf.path for leaf in self._contents.leaves() if not is_under_any(leaf.path, told_apart)]
            warn_of(left, f"are left out, since this format holds only tensors. {cure}")
            warn_of(self._split, f"are left out, since their shards were saved apart. {cure}")
            parts = (path for path in self._subclasses if not is_under_any(path, self._split))
            warn_of(parts, "are tensor subclasses, and only their inner tensors are exported, uncast")
        if kind == "dcp":
            configs = (leaf.path for leaf in self._contents.leaves() if tag_of(leaf.node) == "omegaconf")
            warn_of(configs, "are OmegaConf's, whose dicts DCP resolves and stores as plain ones")
        warn_of(
            self._classless,
            "are exported as plain data, without their classes, and an import leaves them so. A dataclass or "
            "a tensor subclass is a dict of its parts, and an enum its value or its name.",
        )
        warn_of(self._unjoined, "are exported as lists of shards, which only their class could join")
        warn_of(self._overflowed, "had values too large for the new dtype, which became infinite")
        for detour in self.step.pieces.detours.values():
            warn(f"read from another copy instead of {detour}")

    def _read(self, targets: Sequence[Any], reads: dict[int, Runs]) -> None:
        with closing(Copier()) as copier:
            sink = copier.sink(list(targets))
            try:
                transfer(self.step.pieces, reads, sink)
            finally:
                sink.finish()

    def _fill(self, data: torch.Tensor, tensor: SavedTensor, offset: Shape, shape: Shape) -> None:
        stored = self._stored[tensor.path]
        if stored.dtype == tensor.dtype:
            self.step.read(stored, offset, shape, out=data.numpy())
        else:
            source = torch.from_numpy(self.step.read(stored, offset, shape)).view(TORCH_DTYPES[stored.dtype])
            if has_overflowed(data.view(TORCH_DTYPES[tensor.dtype]).copy_(source), source):
                self._overflowed[tensor.path] = None
        self.progress(data.nbytes)


class _PortableClasses(Classes):
    """An exported file needs none of the user's classes, whatever this process happens to have imported."""

    def __init__(self, keep_torchao: bool) -> None:
        super().__init__()
        self._keep_torchao = keep_torchao

    def find(self, name: str, live: Any = None) -> Any:
        if self._keep_torchao and is_torchao(name):
            return super().find(name)
        return _NAMESPACES.get(name)


class _StandInPlanner(ValuePlanner):
    """Plans `mc.load`, but leaves the tensors unread."""

    def __init__(self, items: Items, selection: ExportSelection, stand_in: StandIn) -> None:
        super().__init__(items, None)
        self._tensors = {tensor.path: tensor for tensor in selection.tensors}
        self._prefix, self._replace = selection.prefix, stand_in
        self._builds = False  # Inside a value that is built from its tensors' bytes, such as a sparse one.

    def plan(self, live: Any, item: Item, mode: Mode) -> Any:
        if self._builds:
            return super().plan(live, item, mode)
        if not overlaps(item.path, self._prefix):
            return None
        if len(item.path) < len(self._prefix) and tag_of(item.node) in WRAPPERS:
            return self.plan(live, self.items.inner(item), mode)
        if tag_of(item.node) in ("composite", "codec", "shard"):
            self._builds = True
            planned = super().plan(live, item, mode)
            self._builds = False
            return planned
        # Pooled pipeline stages can each have their own tensor at one path, such as a learning rate.
        shadowed = item.rank and item.path in self.items.saved.manifest(0).index
        if item.node == TENSOR and not shadowed and item.path in self._tensors:
            return self._replace(self._tensors[item.path])
        return super().plan(live, item, mode)


def in_order(tensor: torch.Tensor, order: Shape) -> torch.Tensor:
    """A row-major tensor's values, with the dimensions from outermost to innermost as given."""
    if not order:
        return tensor
    ordered = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype)
    # As bytes, because some dtypes have no copy kernel.
    ordered.unsqueeze(-1).view(torch.uint8).copy_(tensor.unsqueeze(-1).view(torch.uint8))
    return ordered


def has_overflowed(cast: torch.Tensor, source: torch.Tensor) -> bool:
    # The extremes are a cheap first look, which nearly every tensor passes.
    is_suspect = cast.numel() and not torch.stack(cast.aminmax()).isfinite().all()
    return bool(is_suspect and (cast.isinf() & source.isfinite()).any())


def _is_castable(tensor: SavedTensor) -> bool:
    # torch.optim counts steps in a float, and bfloat16 cannot count past 256.
    return tensor.dtype in _CASTABLE and not (tensor.path[-1] == "step" and not tensor.shape)


def _allocate(nbytes: int, tensor: SavedTensor) -> torch.Tensor:
    try:
        return torch.empty(nbytes, dtype=torch.uint8)
    except RuntimeError:
        raise OutOfMemory(
            f"there is no room for the {nbytes} bytes of {show(tensor.path)}; --format zarr needs less"
        ) from None


def picklable(value: Any, replace: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """Without the containers that pickle or a weights-only load refuses: named tuples and defaultdicts."""
    rebuilt = partial(picklable, replace=replace)
    if isinstance(value, dict):
        for key, member in value.items():
            value[key] = rebuilt(member)
        return value if type(value) in (dict, OrderedDict, Counter) else dict(value)
    if has_fields(type(value)):
        rebuilt(vars(value))
    if isinstance(value, deque):
        return deque(map(rebuilt, value), value.maxlen)
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return (list if isinstance(value, list) else tuple)(map(rebuilt, value))
    return replace(value)
