"""Any value as a flat dict of facts that compare exactly: types, bits and the order of dimensions."""

import argparse
import dataclasses
import io
from collections import deque
from collections.abc import Mapping

import numpy as np
import torch
from omegaconf import OmegaConf
from torch.nn.parameter import is_lazy

from tests.support.sameness import bits


def facts_of(value, path=()):
    return dict(_facts(value, path))


def _facts(value, path):
    if isinstance(value, torch.Tensor):
        yield from _tensor_facts(value, path)
    elif isinstance(value, np.ndarray | np.generic):
        yield path, (type(value), value.dtype, value.shape, value.tobytes())
    elif OmegaConf.is_config(value):
        yield path, (type(value), OmegaConf.to_container(value))
    elif isinstance(value, io.BytesIO):
        yield path, (value.getvalue(), value.tell())
    elif isinstance(value, Mapping):
        for place, (key, member) in enumerate(value.items()):
            yield from _facts(member, (*path, place if isinstance(key, torch.Tensor) else key))
    elif isinstance(value, list | tuple | deque):
        yield path, (type(value), len(value), getattr(value, "maxlen", None))
        if set(map(type, value)) == {int}:
            yield (*path, "<members>"), list(value)
        else:
            yield from _facts(dict(enumerate(value)), path)
    elif isinstance(value, argparse.Namespace) or dataclasses.is_dataclass(value):
        yield path, type(value)
        yield from _facts(vars(value), path)
    else:
        yield path, (type(value), repr(value))


def _tensor_facts(tensor, path):
    if is_lazy(tensor):
        yield path, "lazy"
    elif hasattr(tensor, "__tensor_flatten__"):
        yield path, (type(tensor), tensor.dtype, tensor.shape)
        yield from _facts({name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}, path)
    elif tensor.is_quantized:
        yield from _facts([tensor.int_repr(), tensor.dequantize()], path)
    elif tensor.is_sparse:
        yield from _facts([tensor._indices(), tensor._values()], path)
    else:
        yield path, (tensor.dtype, tuple(tensor.shape), bits(tensor))
        long = [dim for dim, size in enumerate(tensor.shape) if size > 1]
        yield (*path, "<order>"), sorted(long, key=tensor.stride, reverse=True)
