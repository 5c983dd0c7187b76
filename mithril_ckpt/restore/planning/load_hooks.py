"""Lets load hooks reshape a module or an optimizer before its keys are checked.

A hook may rename old keys, grow a table, or add a parameter group. Only running it tells, and a restore that
ends in a mismatch must have changed nothing. So the load is rehearsed on the live object, the plan is made
for the object as that left it, and then the rehearsal is undone. The hooks run again in the real load.
"""

import copy
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from mithril_ckpt.restore.planning.plain_values import GENERATOR_SETTERS
from mithril_ckpt.state.classes import has_fields
from mithril_ckpt.state.markers import RNG
from mithril_ckpt.state.modules import named_modules
from mithril_ckpt.state.tensor_subclasses import is_wrapper, unwrap
from mithril_ckpt.state.tensors import PLAIN, is_dtensor


def keep_attributes(undo: ExitStack, objects: Iterable[Any]) -> None:
    """`undo` will put back their classes, their attributes, and the members of those that are containers."""
    undo.callback(RNG().load_state_dict, RNG().state_dict())
    for one in objects:
        undo.callback(_reclass, one, type(one))
        for container in (vars(one), *vars(one).values()):
            if isinstance(container, dict | list | set):
                members = dict(container) if isinstance(container, dict) else list(container)
                undo.callback(_refill, container, members)


def _reclass(one: Any, kind: type) -> None:
    if type(one) is not kind:
        object.__setattr__(one, "__class__", kind)


def _flat(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, members: Any) -> None:
    if list(map(id, _flat(container))) == list(map(id, _flat(members))):
        return
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(members)


def keep_module(undo: ExitStack, root: Module, hooked: tuple[str, ...]) -> None:
    """Under the prefixes in `hooked`, also the layers' configs, generators and values, in host memory."""
    held, configs = {}, {}
    for name, module in named_modules(root, "", set()):
        if f"{name}.".lstrip(".").startswith(hooked):
            for key, one in (*vars(module).items(), *module._parameters.items(), *module._buffers.items()):
                held[id(one)] = one
                if type(one).__dictoffset__ and (key == "config" or has_fields(type(one))):
                    configs[id(one)] = one
    keep_attributes(undo, [*root.modules(), *configs.values()])
    for one in held.values():
        if isinstance(one, torch.Tensor) and not is_lazy(one):
            _keep_values(undo, one)
        elif type(one) is np.ndarray and one.flags.writeable:
            undo.callback(np.copyto, one, one.copy())
        elif type(one) in GENERATOR_SETTERS:
            undo.callback(GENERATOR_SETTERS[type(one)], one, copy.deepcopy(one))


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
    if data.layout is not torch.strided or all(data.stride()):  # Nothing can be written to an expanded one.
        with torch.inference_mode(data.is_inference()):
            data.copy_(values)
    tensor.data = data
