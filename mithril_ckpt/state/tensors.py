"""From a live tensor of any class to the plain tensor that holds this rank's bytes."""

import sys
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from mithril_ckpt.errors import UnsupportedState
from mithril_ckpt.format.boxes import MAX_DIMS, Shape
from mithril_ckpt.format.manifest import ITEM_BYTES
from mithril_ckpt.format.pieces import MAX_STEP
from mithril_ckpt.format.tree import Path, show

TORCH_DTYPES = {str(d).removeprefix("torch."): d for d in vars(torch).values() if isinstance(d, torch.dtype)}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
# Arrays of these are entries like any tensor; other arrays are stored as bytes.
NUMPY_DTYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()))  # noqa: SIM905


def is_dtensor(value: object) -> bool:
    # Importing DTensor takes most of a second, and none can exist before someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_tensor(tensor: Any, path: Path) -> torch.Tensor:
    """Shares memory with `tensor`."""
    if type(tensor) in PLAIN:
        return tensor  # type: ignore[no-any-return]
    if is_dtensor(tensor):
        return local_tensor(tensor._local_tensor, path)
    kind = type(tensor)
    if kind.__name__ == "AsyncCollectiveTensor":
        return local_tensor(tensor.trigger_wait(), path)
    if kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        with torch._C.DisableTorchFunctionSubclass():
            return tensor.detach().as_subclass(torch.Tensor)  # type: ignore[no-any-return]
    names: Any = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    if len(names) == 1:
        held = getattr(tensor, names[0])
        if (held.shape, held.dtype) == (tensor.shape, tensor.dtype):
            return local_tensor(held, path)
    raise UnsupportedState(
        f"{show(path)} is a {kind.__name__}, a tensor subclass with no storage of its own and no "
        "__tensor_unflatten__; put its inner tensors in the state, or teach the engine with mc.register_codec"
    )


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its memory holds its values in C order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor's values in C order, as a row of bytes: a view if it is dense, and else a copy."""
    values = tensor.detach().resolve_conj().resolve_neg()
    # torch cannot copy the dtypes of less than a byte.
    dense = (values.view(torch.uint8) if values.element_size() == 1 else values).contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)  # One element may have any stride.


def numbers_in(value: Any) -> list[str]:
    """The names of its attributes that look like state."""
    return [name for name, one in vars(value).items() if type(one) in (int, float) or torch.is_tensor(one)]


def order_of(tensor: Any) -> Shape:
    """Its dimensions from outermost to innermost in memory, or () if row-major. A DTensor's shard's."""
    local = tensor._local_tensor if is_dtensor(tensor) else tensor
    if local.layout is not torch.strided or is_lazy(local):
        return ()
    return _order(local.shape, local.stride())


@lru_cache(maxsize=4096)
def _order(shape: Shape, strides: Shape) -> Shape:
    if not all(shape) or not all(strides):  # Empty or expanded.
        return ()
    # A dimension of length 1 has the stride of the one outside it. Its place tells channels_last apart.
    order = sorted(range(len(shape)), key=lambda dim: (-strides[dim], shape[dim] == 1))
    return () if order == sorted(order) else tuple(order)


def extent_of(tensor: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def overlaps_among(starts: Any, stops: Any) -> set[int]:
    """The indexes of the ranges of addresses that overlap another."""
    order = np.argsort(starts)
    starts, stops = starts[order], stops[order]
    inside, around = starts[1:] < np.maximum.accumulate(stops)[:-1], stops[:-1] > starts[1:]
    return {*order[1:][inside].tolist(), *order[:-1][around].tolist()}


def check_storable(tensor: torch.Tensor, path: Path) -> None:
    if tensor.is_meta:
        problem = (
            "is on the meta device, which has no data; materialise it first, for example with to_empty()"
        )
    elif tensor.is_nested:
        problem = "is a nested tensor; use unbind()"
    elif tensor.layout is not torch.strided:
        problem = f"has the layout {tensor.layout}; use to_dense()"
    elif DTYPE_NAMES.get(tensor.dtype) not in ITEM_BYTES:
        problem = f"has the dtype {tensor.dtype}; use int_repr() with its scale and zero point"
    elif _is_partitioned(tensor, path):
        problem = (
            "is empty, because DeepSpeed's ZeRO-3 keeps its values elsewhere; put the engine itself in "
            "the state, in place of its module"
        )
    elif tensor.ndim > MAX_DIMS:
        problem = f"has {tensor.ndim} dimensions, and at most {MAX_DIMS} can be stored; reshape it"
    elif prod(filter(None, tensor.shape)) * tensor.element_size() > MAX_STEP:
        problem = f"has the shape {tuple(tensor.shape)}, which is too large to store; reshape it"
    elif tensor.numel() and not _has_data(tensor):
        problem = "has no data, because its storage was freed; put it back first"
    else:
        return
    raise UnsupportedState(f"{show(path)} {problem}")


def _is_partitioned(tensor: torch.Tensor, path: Path) -> bool:
    if tensor.shape != (0,) or "deepspeed" not in sys.modules:
        return False
    if type(tensor) is torch.nn.Parameter:
        return bool(getattr(tensor, "ds_numel", 0))
    # A `state_dict` has detached it, and only its name is left to tell by.
    return isinstance(path[-1], str) and path[-1].rpartition(".")[2] == "weight"


def _has_data(tensor: torch.Tensor) -> bool:
    try:
        return tensor.untyped_storage().nbytes() > 0
    except RuntimeError:
        return False
