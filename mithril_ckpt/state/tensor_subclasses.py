"""Tensor subclasses that are made of other tensors, such as torchao's, saved as those parts."""

from math import prod
from typing import Any

from mithril_ckpt.format.tree import Node, Path
from mithril_ckpt.state.classes import is_wrapper_class
from mithril_ckpt.state.meshes import cuts_of, local_patches
from mithril_ckpt.state.tensors import DTYPE_NAMES, PLAIN, is_dtensor


def is_wrapper(tensor: Any, keep_class: bool = False) -> bool:
    """Whether its values are more than one plain tensor's; of a DTensor, whether its shard's are.

    One that merely wraps a tensor like itself is saved as that tensor, unless its class has to come back.
    """
    if is_dtensor(tensor):
        tensor = tensor._local_tensor
    kind = type(tensor)
    if kind in PLAIN or not is_wrapper_class(kind) or kind.__name__ == "AsyncCollectiveTensor":
        return False
    names, context = tensor.__tensor_flatten__()
    if len(names) != 1 or keep_class or _has_float(context):  # A float there is likely to be a scale.
        return True
    held = getattr(tensor, names[0])
    return (held.shape, held.dtype) != (tensor.shape, tensor.dtype) or is_wrapper(held)


def _has_float(context: Any) -> bool:
    if isinstance(context, dict | list | tuple):
        return any(map(_has_float, context.values() if isinstance(context, dict) else context))
    return isinstance(context, float)


def unwrap(tensor: Any) -> dict[str, Any]:
    names, context = tensor.__tensor_flatten__()
    return {
        "shape": tensor.shape,
        "dtype": tensor.dtype,
        "stride": tensor.stride(),
        "tensors": {name: getattr(tensor, name) for name in names},
        "context": context,
    }


def wrap(kind: Any, parts: dict[str, Any]) -> Any:
    return kind.__tensor_unflatten__(parts["tensors"], parts["context"], parts["shape"], parts["stride"])


def is_uneven(tensor: Any, path: Path) -> bool:
    """Whether a DTensor's shards differ in shape. All ranks give the same answer."""
    cuts, mesh = cuts_of(tensor._spec, path), tensor.device_mesh.shape
    shards = (prod(mesh[cut.axis] for cut in cuts if cut.dim == dim) for dim in range(tensor.ndim))
    return any(length % count for length, count in zip(tensor.shape, shards, strict=True))


def patches_of(tensor: Any, path: Path) -> list[list[list[int]]]:
    """The offset and shape of each part of the whole that a DTensor has on this rank."""
    patches = local_patches(tensor._spec, tuple(tensor._local_tensor.shape), path)
    return [[list(patch.offset), list(patch.shape)] for patch in patches]


def shard_node(tensor: Any, local: Node, path: Path) -> Node:
    mesh = int(tensor.device_mesh.mesh.min())
    return ["shard", local, DTYPE_NAMES[tensor.dtype], list(tensor.shape), patches_of(tensor, path), mesh]
