"""Lets load hooks reshape a module or an optimizer before its keys are checked.

A hook may rename old keys, grow a table, or add a parameter group. Only running it tells, and a restore that
ends in a mismatch must have changed nothing. So the load is rehearsed on the live object, the plan is made
for the object as that left it, and then the rehearsal is undone. The hooks run again in the real load.
"""

import copy
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from mithril_ckpt.state.markers import RNG
from mithril_ckpt.state.tensors import PLAIN, is_dtensor
from mithril_ckpt.state.wrappers import is_wrapper, unwrap


def keep_attributes(undo: ExitStack, objects: Iterable[Any]) -> None:
    """`undo` will put back their classes, their attributes, and the members of those that are containers."""
    undo.callback(RNG().load_state_dict, RNG().state_dict())
    for one in objects:
        undo.callback(object.__setattr__, one, "__class__", type(one))
        for container in (vars(one), *vars(one).values()):
            if isinstance(container, dict | list | set):
                undo.callback(_refill, container, copy.copy(container))


def _refill(container: Any, members: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(members)


def keep_module(undo: ExitStack, root: Module, exposed: set[int]) -> None:
    """Also the values of the tensors with the ids in `exposed`, in host memory."""
    modules = list(root.modules())
    keep_attributes(undo, modules)
    for module in modules:
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None and id(tensor) in exposed and not is_lazy(tensor):
                _keep_values(undo, tensor)


def _keep_values(undo: ExitStack, tensor: Any) -> None:
    if is_dtensor(tensor):
        _keep_values(undo, tensor._local_tensor)
    elif is_wrapper(tensor, keep_class=True):
        for inner in unwrap(tensor)["tensors"].values():
            _keep_values(undo, inner)
    elif not tensor.is_meta:
        data = tensor.data if type(tensor) in PLAIN else tensor.data.as_subclass(torch.Tensor)
        undo.callback(_put_back, tensor, data, data.to("cpu", copy=True))


def _put_back(tensor: torch.Tensor, data: torch.Tensor, values: torch.Tensor) -> None:
    data.copy_(values)
    tensor.data = data
