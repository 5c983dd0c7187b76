"""Plans the restore of tensors and NumPy arrays: in place where that is safe, and otherwise anew."""

from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from mithril_ckpt.format.manifest import Entry
from mithril_ckpt.format.tree import malformed
from mithril_ckpt.restore.planning.live_values import holds, is_data, is_in_use
from mithril_ckpt.restore.planning.planned import ABSENT, HINT, AfterRead, Mode, resolve
from mithril_ckpt.restore.planning.planner import NO_EXAMPLE, BasePlanner
from mithril_ckpt.restore.planning.saved_items import Item
from mithril_ckpt.restore.planning.targets import CASTABLE, can_cast, difference
from mithril_ckpt.snapshot.casting import FLOATS
from mithril_ckpt.state.plain_values import decode_whole
from mithril_ckpt.state.sparse_and_quantized import put_together
from mithril_ckpt.state.tensors import NUMPY_DTYPES, TORCH_DTYPES, is_dtensor

CPU = torch.device("cpu")
_NUMPY_NAMES = {dtype.name for dtype in NUMPY_DTYPES}


def plan_tensor(planner: BasePlanner, live: Any, item: Item, mode: Mode) -> Any:
    targets = planner.targets
    entry, is_loose = targets.entry(item), mode.hint and not mode.module
    cast = targets.cast
    if cast and mode.make:  # Optimizer state follows its parameter, whatever the optimizer holds now.
        cast = targets.state_dtype(mode.parameter, item, entry) == live.dtype
        if not cast and targets.state_dtype(mode.parameter, item, entry):
            return mode.make(item, entry)
    if why := difference(live, entry, cast):
        if not mode.hint or (is_dtensor(live) and mode.make is None):
            return planner.mismatch(item.path, why + advice(live, mode), live)
    elif is_loose and (home := targets.home_of(item, entry)) is not None and home.dtype == live.dtype:
        if not isinstance(live, torch.nn.Parameter) and not is_dtensor(live):
            return home
        targets.fill(live, item, entry)
        return live
    elif is_loose and _is_unfit(planner, live, item, entry, mode):
        pass
    elif targets.shared and item.path in targets.shared:
        if entry.overlaps or not targets.knows_order(item):
            return targets.fill_if_harmless(live, item, entry)
        return targets.make(item, entry, live.device, dtype=live.dtype)
    elif targets.fill(live, item, entry, tied=mode.module):
        return live
    elif mode.make is None:
        return targets.make(
            item, entry, live.device, live, saved_order=targets.knows_order(item), dtype=live.dtype
        )
    return mode.make(item, entry) if mode.make else targets.make(item, entry, live.device, dtype=live.dtype)


def _is_unfit(planner: BasePlanner, hint: Any, item: Item, entry: Entry, mode: Mode) -> bool:
    """Whether a hint of the right shape still has to give way to a new tensor."""
    if planner.targets.is_reordered(hint, item, entry):  # Kernels round, and fused ones index, by the order.
        return not hint.requires_grad
    # An object's view into something larger, such as its data set, is not ours to write through.
    if mode.make is not None or type(hint) is not torch.Tensor or hint.requires_grad:
        return False
    storage = hint.untyped_storage()
    return storage.nbytes() > hint.nbytes and storage.data_ptr() not in planner.flat_buffers


def plan_array(planner: BasePlanner, live: Any, item: Item, mode: Mode) -> Any:
    if isinstance(live, torch.Tensor) and not is_lazy(live):
        return plan_tensor(planner, live, item, mode)
    entry = planner.targets.entry(item)
    if not mode.hint and not isinstance(live, torch.Tensor) and holds(live, is_data):
        return planner.mismatch(item.path, f"is a {type(live).__name__}, but a tensor was saved", live)
    if isinstance(live, np.ndarray) and not mode.hint:  # No guard sees an object write to its array.
        dtype = TORCH_DTYPES.get(live.dtype.name)
        is_castable = live.shape == entry.shape and dtype is not None and can_cast(dtype, entry)
        if (live.shape, live.dtype.name) != (entry.shape, entry.dtype) and not (
            is_castable and planner.targets.cast
        ):
            why = f"is {live.dtype} of shape {live.shape}, but {entry.dtype} of {entry.shape} was saved"
            why += CASTABLE * is_castable
            return planner.mismatch(item.path, why + advice(live, mode), live)
        if (planned := _into_array(planner, live, item, entry)) is not None:
            return planned
    if item.node[0] == "numpy":
        if entry.dtype not in _NUMPY_NAMES:
            raise malformed(item.path, f"NumPy has no {entry.dtype}")
        dtype = TORCH_DTYPES.get(live.dtype.name) if isinstance(live, np.ndarray) else None
        return planner.targets.make(item, entry, CPU, dtype=dtype).numpy()
    return mode.make(item, entry) if mode.make else _new_tensor(planner, live, item, entry, mode)


def _into_array(planner: BasePlanner, live: Any, item: Item, entry: Entry) -> Any:
    """None when the array cannot take the values in place."""
    if not live.flags.writeable or live.dtype not in NUMPY_DTYPES:
        return None
    if live.flags.aligned and all(stride > 0 and not stride % live.itemsize for stride in live.strides):
        return live if planner.targets.fill(torch.from_numpy(live), item, entry, tied=False) else None
    scratch = planner.targets.make(item, entry, CPU, dtype=TORCH_DTYPES[live.dtype.name])

    def copy() -> Any:
        np.copyto(live, scratch.numpy())
        return live

    return AfterRead(copy)


def _new_tensor(planner: BasePlanner, live: Any, item: Item, entry: Entry, mode: Mode) -> Any:
    targets = planner.targets
    if planner.place is None:
        return targets.make(item, entry, CPU)
    if entry.dtensor and mode.hint:
        if (like := targets.example(entry.shape, item.path)) is not None:
            return targets.make(item, entry, like.device, like, saved_order=targets.knows_order(item))
        if len(planner.place.ranks) > 1:
            return planner.mismatch(item.path, NO_EXAMPLE, live)
    if isinstance(live, torch.Tensor):
        return targets.make(item, entry, live.device, dtype=live.dtype)
    on_gpu = entry.device == "cuda" and torch.cuda.is_available()
    return targets.make(item, entry, torch.device("cuda", torch.cuda.current_device()) if on_gpu else CPU)


def plan_composite(planner: BasePlanner, live: Any, item: Item, mode: Mode) -> Any:
    """A sparse or quantized tensor."""
    inside, known = planner.items.inner(item), len(planner.mismatches)
    fields = planner.items.members(inside)
    if not fields.keys() >= {"shape", "dtype", "kind"}:
        raise malformed(item.path, "it lacks a field")
    saved = [decode_whole(fields[name].node, item.path) for name in ("kind", "dtype", "shape")]
    in_place = isinstance(live, torch.Tensor) and not mode.hint
    if in_place:
        kind = "quantized" if live.is_quantized else str(live.layout).removeprefix("torch.")
        is_castable = [kind, live.shape] == saved[::2] and live.dtype in FLOATS and saved[1] in tuple(FLOATS)
        if (own := [kind, live.dtype, live.shape]) != saved and not (is_castable and planner.targets.cast):
            return planner.mismatch(
                item.path, f"is {own}, but {saved} was saved{CASTABLE * is_castable}", live
            )
    planned = planner.plan(ABSENT, inside, HINT)
    if len(planner.mismatches) > known:
        return live

    def build() -> Any:
        try:
            tensor = put_together(resolve(planned))
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise malformed(item.path, error) from None
        if not in_place:
            return tensor
        if tensor.dtype != live.dtype:
            tensor = tensor.to(live.dtype)
        with torch.no_grad():
            if live.layout not in (torch.strided, torch.sparse_coo):
                live.resize_as_sparse_(tensor.to(live.device))
            return live.copy_(tensor)

    return AfterRead(build)


def advice(live: Any, mode: Mode) -> str:
    can_drop = not (mode.hint or mode.module or holds(live, is_in_use))
    return " (None in its place takes what was saved)" if can_drop else ""
