"""The tensors that a restore's bytes land in: live memory wherever it is contiguous, else fresh."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from msgspec import Struct, json

from mithril_ckpt.errors import OutOfMemory, UnsupportedFormat, UnsupportedState, warn
from mithril_ckpt.format.boxes import Patch, Shape, Share, span_length
from mithril_ckpt.format.byte_runs import Reads
from mithril_ckpt.format.manifest import ITEM_BYTES, Entry
from mithril_ckpt.format.tree import Path, malformed, show
from mithril_ckpt.restore.planning.live_base import LiveBase
from mithril_ckpt.restore.planning.planned import AfterRead
from mithril_ckpt.restore.planning.saved_items import Item
from mithril_ckpt.restore.pool import Common
from mithril_ckpt.restore.saved_state import SavedState
from mithril_ckpt.snapshot.casting import FLOATS, Cast
from mithril_ckpt.state import tensors
from mithril_ckpt.state.meshes import cuts_of, local_patches, spans_at
from mithril_ckpt.state.tensor_subclasses import is_wrapper
from mithril_ckpt.state.tensors import DTYPE_NAMES, PLAIN, TORCH_DTYPES, is_dtensor, local_tensor, order_of

_RAW = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COUNTERS = ("mu_product", "mu", "eta")  # In torch.optim, beside "step".
CASTABLE = " (cast=True converts it)"


def can_cast(dtype: torch.dtype, entry: Entry) -> bool:
    return dtype in FLOATS and TORCH_DTYPES.get(entry.dtype) in FLOATS


def difference(live: torch.Tensor, entry: Entry, cast: bool | None = None) -> str | None:
    """`cast` is the restore's, or None where no cast is possible."""
    if live.layout is not torch.strided:
        return f"has the layout {live.layout}, but a dense tensor was saved"
    if type(live) not in PLAIN and is_wrapper(live) and not _holds_one(live):
        return f"is a {type(live).__name__} of several parts, but a plain tensor was saved"
    if live.shape != entry.shape:
        return f"has the shape {tuple(live.shape)}, but {entry.shape} was saved"
    return dtype_difference(live.dtype, entry, cast)


def dtype_difference(dtype: torch.dtype, entry: Entry, cast: bool | None) -> str | None:
    if DTYPE_NAMES[dtype] == entry.dtype or (cast and can_cast(dtype, entry)):
        return None
    why = f"is {DTYPE_NAMES[dtype]}, but {entry.dtype} was saved"
    if cast:
        return f"{why} (cast=True converts only between floating dtypes)"
    return why + CASTABLE if cast is False and can_cast(dtype, entry) else why


def _holds_one(wrapper: Any) -> bool:
    try:
        local_tensor(wrapper, ())
    except UnsupportedState:
        return False
    return True


def _whole(shape: Shape) -> Patch:
    return Patch((0,) * len(shape), shape, (0,) * len(shape))


def _empty(
    shape: Shape, dtype: torch.dtype, device: torch.device, path: Path, order: Shape = ()
) -> torch.Tensor:
    try:
        if order:
            return torch.empty_permuted(shape, order, dtype=dtype, device=device)
        return torch.empty(shape, dtype=dtype, device=device)
    except RuntimeError as error:
        why = f"there is no room on {device} for {show(path)}, of shape {shape}: {error}"
        raise OutOfMemory(why) from None


def _scratch(like: torch.Tensor, path: Path) -> torch.Tensor:
    """A restore holds all of these at once, and a GPU may have no room for a second copy of its state."""
    return _empty(tuple(like.shape), like.dtype, torch.device("cpu") if like.is_cuda else like.device, path)


def _copy(target: torch.Tensor, scratch: torch.Tensor) -> None:
    if any(size > 1 and not stride for size, stride in zip(target.shape, target.stride(), strict=True)):
        target.data = scratch.to(target.device)  # An expanded view has no room for different values.
        return
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        raw = _RAW.get(target.element_size())
        if raw is None or target.is_conj() or target.is_neg():
            target.copy_(scratch)
        else:  # As integers, because some dtypes have no copy kernel.
            target.detach().view(raw).copy_(scratch.view(raw))


class _FilledMemory(Struct, gc=False):
    address: int
    stop: int
    tensor: torch.Tensor
    path: Path | None  # None for a module's, which never gives way.


def _memory_of(tensor: torch.Tensor, path: Path | None = None) -> _FilledMemory:
    address = tensor.data_ptr()
    return _FilledMemory(address, address + tensors.extent_of(tensor), tensor, path)


class Targets:
    """Owns a plan's `reads`, and the `tensors` that they fill, so that no memory is written twice."""

    def __init__(self, saved: SavedState) -> None:
        self.tensors: list[Any] = []  # With `cast`, a `Cast` stands for each that was saved in another dtype.
        self.cast = False
        self._saved_dtypes: dict[int, str] = {}  # With `cast`, by id of the live tensors that are filled.
        self._casts: list[tuple[Path, Cast]] = []
        self.reads = Reads()
        # With a share, the reads bring only that much of the `common` tensors.
        self.share: Share | None = None
        self.common: list[Common] = []
        # The live DTensors by shape, as models for those that have to be made.
        self.examples: dict[Shape, list[tuple[Path, Any]]] = {}
        # Values that took a module's memory before the module could. In the next plan they must yield it.
        self.usurpers: set[Path] = set()
        self.yielding: set[Path] = set()
        # Values that the last plan found to share part of their memory with another.
        self.shared: set[Path] = set()
        self.stepped: list[torch.Tensor] = []  # What the state's optimizers step.
        self.bases: list[LiveBase] = []  # They are checked, and not filled.
        self._left: list[torch.Tensor] = []  # The live tensors of those.
        self._filled: list[_FilledMemory] = []
        self._trials: list[Callable[[], None]] = []
        self._homes: dict[int, Any] = {}  # By id of a saved entry, the tensor outside modules that takes it.
        self._saved = saved
        self._written: list[torch.Tensor] = []
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._twins: list[tuple[Path, torch.Tensor, torch.Tensor]] = []
        self._claims: dict[int, tuple[torch.Tensor, Entry, Path | None]] = {}
        self._made: dict[Any, torch.Tensor] = {}

    def entry(self, item: Item, payload: bool = False) -> Entry:
        entry = self._saved.entry(item.rank, item.path)
        if (entry.dtype == "bytes") != payload or (payload and len(entry.shape) != 1):
            raise malformed(item.path, f"its entry is {entry.dtype}")
        return entry

    def state_dtype(self, parameter: Any, item: Item, entry: Entry) -> torch.dtype | None:
        """For a tensor of optimizer state: its parameter's, if it is to be cast along with that.

        Counters are not, nor is state that had another dtype than its parameter, such as fp32 moments.
        """
        is_counter = not entry.shape and (item.path[-1] in _COUNTERS or parameter.ndim > 0)
        followed = self._saved_dtypes.get(id(parameter), entry.dtype) == entry.dtype
        follows = self.cast and followed and not is_counter and item.path[-1] != "step"
        return parameter.dtype if follows and can_cast(parameter.dtype, entry) else None

    def overflowed(self) -> list[Path]:
        """After the bytes have landed, the tensors that had values too large for their new dtype."""
        return [path for path, cast in self._casts if cast.overflowed]

    def knows_order(self, item: Item) -> bool:
        """Before revision 1, an entry without an order may have had any."""
        return self._saved.manifest(item.rank).revision > 0

    def is_reordered(self, live: Any, item: Item, entry: Entry) -> bool:
        """Whether `live` lies in memory in another way than the tensor that was saved."""
        if type(live) not in PLAIN or (not entry.order and live.is_contiguous()):
            return False
        return order_of(live) != entry.order and self.knows_order(item)

    def add_example(self, path: Path, dtensor: Any) -> None:
        self.examples.setdefault(tuple(dtensor.shape), []).append((path, dtensor))

    def example(self, shape: Shape, path: Path) -> Any:
        """An optimizer's state has its parameter's name in its path, or else its shape will do."""
        if not (examples := self.examples.get(shape)):
            return None
        return next((live for own, live in reversed(examples) if own[-1] in path), examples[0][1])

    def fills(self, live: Any) -> bool:
        """Whether the plan so far writes to this tensor, or to one that starts where it does."""
        try:
            local = local_tensor(live, ())
            return not local.numel() or local.data_ptr() in self._claims
        except (UnsupportedState, RuntimeError, ValueError):  # Made of several tensors, sparse, or lazy.
            return False

    def fill(
        self, live: Any, item: Item, entry: Entry, *, tied: bool = True, patches: list[Patch] | None = None
    ) -> bool:
        """Read into `live`, in which `difference` finds none, or which is to have only these `patches`.

        False, and nothing planned, if its memory already takes another saved tensor and it is not `tied`.
        """
        path, local = item.path, live
        if self.yielding and not tied and path in self.yielding:
            return False
        if self.cast:
            self._saved_dtypes[id(live)] = entry.dtype
        if type(live) not in PLAIN:
            local = local_tensor(live, path)
            if is_dtensor(live):
                patches = local_patches(live._spec, tuple(local.shape), path)
                self.add_example(path, live)
        try:
            address = local.data_ptr()
        except RuntimeError:
            address = 0
        if not address or local.is_nested:
            tensors.check_storable(local, path)
            return True
        if entry.alias is not None:
            entry = self._saved.stored(item.rank, entry)
        twin = False
        claim = self._claims.get(address)
        if claim is None:
            self._claims[address] = (local, entry, None if tied else path)
        elif claim[0] is local or _view_of(claim[0]) == _view_of(local):
            if claim[1] is entry:
                self._written.append(live)
                return True
            if not tied:
                return False
            if claim[2] is not None:
                self.usurpers.add(claim[2])
            twin = True
        target = local
        if twin or not local.is_contiguous() or local.is_conj() or local.is_neg():
            target = _scratch(local, path)
            if twin:
                self._twins.append((path, local, target))
            else:
                self._copies.append((local, target))
        if not twin:
            self._filled.append(_memory_of(local, None if tied or local is not live else path))
        if not tied:
            self._homes.setdefault(id(entry), live)
        self._written.append(live)
        if local is not live:
            self._written.append(local)
        self._read(target, item.rank, entry, patches)
        return True

    def leave(self, live: Any, item: Item, entry: Entry) -> None:
        """Have `live` checked against its fingerprints, and keep other values out of its memory."""
        path, entry = item.path, self._saved.stored(item.rank, entry)
        local, patches, spec = local_tensor(live, path), [_whole(entry.shape)], None
        tensors.check_storable(local, path)
        if is_dtensor(live):
            patches, spec = local_patches(live._spec, tuple(local.shape), path), live._spec
            self.add_example(path, live)
        self._left += (live, local)
        if not local.numel():
            return
        claim = self._claims.get(local.data_ptr())
        if claim is None:
            self._claims[local.data_ptr()] = (local, entry, None)
        elif claim[1] is entry and _view_of(claim[0]) == _view_of(local):
            return
        elif claim[2] is not None:
            self.usurpers.add(claim[2])
        self._filled.append(_memory_of(local))
        self.bases.append(LiveBase(path, local, patches, spec, item.rank, entry))

    def home_of(self, item: Item, entry: Entry) -> Any:
        """The tensor that already takes the one of which this is an alias, unless that is a module's."""
        return None if entry.alias is None else self._homes.get(id(self._saved.stored(item.rank, entry)))

    def overlapping(self) -> set[Path]:
        """The paths that share memory with a module's tensor, or with one that was planned before them."""
        filled = self._filled
        starts, stops = np.array([one.address for one in filled]), np.array([one.stop for one in filled])
        if not tensors.overlaps_among(starts, stops):
            return set()
        firm, found = np.array([one.path is None for one in filled]), set()
        for at, one in enumerate(filled):
            if one.path is not None and (firm & (starts < stops[at]) & (stops > starts[at])).any():
                found.add(one.path)
            else:
                firm[at] = True
        return found

    def fill_if_harmless(self, live: torch.Tensor, item: Item, entry: Entry) -> AfterRead:
        """`live`, if the saved values agree with those of the tensors that share part of its memory.

        Take a parameter and a flat view of it. If they shared memory when they were saved, both can be
        filled. If not, filling one would spoil the other, which then gets a tensor of its own. An entry says
        only that it overlapped some other, and an old one not even that, so the values settle it on landing.
        """
        saved, result = self.make(item, entry, torch.device("cpu"), dtype=live.dtype), [live]

        def trial() -> None:
            own = _memory_of(live)
            others = [one.tensor for one in self._filled if one.address < own.stop and one.stop > own.address]
            before = [one.detach().to("cpu", copy=True) for one in others]
            _copy(live, saved)
            if all(_same_bytes(one.cpu(), old) for one, old in zip(others, before, strict=True)):
                self._filled.append(own)
                self._written.append(live)
                return
            for one, old in zip(others, before, strict=True):
                _copy(one, old)
            result[0] = saved.to(live.device)

        self._trials.append(trial)
        return AfterRead(lambda: result[0])

    @cached_property
    def guarded(self) -> set[int]:
        """Once the plan is whole, the ids of the live tensors that it fills, and a loader gets a handle on.

        A loader may keep what it is given, so master weights must reach it as themselves.
        """
        masters = {id(one) for one in self.stepped if type(one) is torch.Tensor}
        return set(map(id, self._written + self._left)) - masters

    def _read(self, target: torch.Tensor, rank: int, entry: Entry, patches: list[Patch] | None) -> None:
        number, item_bytes = len(self.tensors), ITEM_BYTES[entry.dtype]
        self.tensors.append(target)
        if self.cast and can_cast(target.dtype, entry) and DTYPE_NAMES[target.dtype] != entry.dtype:
            self.tensors[-1] = Cast(target, TORCH_DTYPES[entry.dtype])
            self._casts.append((entry.path, self.tensors[-1]))
        if patches is None and entry.is_private and entry.boxes:
            self.reads.single[rank] += (number, 0, entry.boxes[0].position, target.numel() * item_bytes)
            return
        shape = tuple(target.shape)
        patches = [_whole(shape)] if patches is None else patches
        if self.share and target.numel() and self._saved.is_common(rank, entry):
            form = entry.path, DTYPE_NAMES[target.dtype], shape, patches, self._saved.spread(rank, entry)
            (start, stop), patches = self.share.clip(entry.shape, entry.line, entry.nbytes, shape, patches)
            own = start * target.element_size(), stop * target.element_size()
            self.common.append(Common((entry.line, json.encode(form)), target, own))
        for patch in patches:
            for holder, box in self._saved.boxes(rank, entry, patch):
                self.reads.add(holder, box, number, shape, patch, item_bytes)

    def make(
        self,
        item: Item,
        entry: Entry,
        device: torch.device,
        like: Any = None,
        *,
        saved_order: bool = False,
        dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        """A new tensor, whole and in its saved order; or with the shards and the order of `like`.

        Tensors that were saved as aliases of each other come back as one object. `dtype` is a wish, which
        counts only if the entry may be cast to it.
        """
        stored = self._saved.stored(item.rank, entry)
        if not (dtype and self.cast and can_cast(dtype, entry)):
            dtype = torch.uint8 if entry.dtype == "bytes" else TORCH_DTYPES.get(entry.dtype)
        key = (id(stored), device, dtype, like._spec.placements if is_dtensor(like) else None)
        if key in self._made:
            return self._made[key]
        if dtype is None:
            raise UnsupportedFormat(
                f"{show(item.path)} is {entry.dtype}, which this torch lacks; upgrade torch"
            )
        if like is None:
            # Before allocating: a manifest may claim any shape, but only so much is stored.
            if not stored.is_private and not (self.share and self._saved.is_common(item.rank, stored)):
                self._saved.boxes(item.rank, stored, _whole(entry.shape))
            tensor = target = _empty(entry.shape, dtype, device, item.path, entry.order)
            if not tensor.is_contiguous():
                target = _scratch(tensor, item.path)
                self._copies.append((tensor, target))
            if tensor.numel():
                self._read(target, item.rank, stored, None)
        else:
            tensor = _like(like, entry.shape, dtype, item.path, entry.order if saved_order else None)
            self.fill(tensor, item, entry)
        self._made[key] = tensor
        return tensor

    def settle(self) -> None:
        """After the bytes have landed."""
        for target, scratch in self._copies:
            _copy(target, scratch)
        for path, live, scratch in self._twins:
            if not _same_bytes(live.to(scratch.device), scratch):
                warn(
                    f"{show(path)} is tied to an earlier tensor here, but was saved apart with other values; "
                    "it now has the earlier one's"
                )
        for trial in self._trials:
            trial()
        self._copies, self._twins, self._trials = [], [], []
        torch.autograd.graph.increment_version(self._written)


def _same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    flat = (t.detach().resolve_conj().resolve_neg().flatten().contiguous() for t in (one, other))
    return torch.equal(*(t.as_strided(t.shape, (1,)).view(torch.uint8) for t in flat))


def _view_of(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device, tensor.stride(), tensor.is_conj()


def _like(like: Any, shape: Shape, dtype: torch.dtype, path: Path, order: Shape | None) -> torch.Tensor:
    """Sharded along the dimensions in which `shape` agrees with `like`; Adafactor's moments have fewer."""
    if order is None:
        order = order_of(like) if like.shape == shape else ()
    if not is_dtensor(like):
        return _empty(shape, dtype, like.device, path, order)
    from torch.distributed.tensor import DTensor, Replicate

    placements, stride, local_shape = list(like.placements), like.stride(), like._local_tensor.shape
    if like.shape != shape:
        cuts = cuts_of(like._spec, path)
        for cut in cuts:
            if cut.dim >= len(shape) or shape[cut.dim] != like.shape[cut.dim]:
                placements[cut.axis] = Replicate()
        cuts = tuple(cut for cut in cuts if not placements[cut.axis].is_replicate())
        coordinate = like.device_mesh.get_coordinate()
        spans = [[]] if coordinate is None else spans_at(like.device_mesh, cuts, coordinate, shape)
        local_shape = tuple(map(span_length, spans))
    if like.shape != shape or order != order_of(like):
        stride = _empty(shape, dtype, torch.device("meta"), path, order).stride()
    # A rank outside the mesh has an empty shard of one dimension.
    local = _empty(local_shape, dtype, like.device, path, order if len(local_shape) == len(shape) else ())
    return DTensor.from_local(local, like.device_mesh, placements, shape=torch.Size(shape), stride=stride)
