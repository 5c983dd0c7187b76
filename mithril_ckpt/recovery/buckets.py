"""Gradients on their way into and out of the flat buffers that the replicas sum."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch.distributed.tensor import DTensor, Partial

from mithril_ckpt.errors import UnsupportedState
from mithril_ckpt.state.tensors import extent_of

_SMALLEST_BYTES = 1 << 20
_PARTIALS = (Partial("sum"), Partial("avg"))


class Bucket:
    """Parameters whose gradients have one dtype and are summed together."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self.parameters = parameters
        self._sizes = [local(parameter).numel() for parameter in parameters]
        self.dtype, self.count = _dtype_for(parameters[0]), sum(self._sizes)

    @torch.no_grad()
    def pack(self, buffer: torch.Tensor, divisor: int) -> None:
        """Dividing first keeps a sum of half-precision gradients in range."""
        for parameter, span in zip(self.parameters, buffer.split(self._sizes), strict=True):
            if (gradient := gradient_of(parameter)) is None:
                span.zero_()
            elif gradient.layout is not torch.strided:
                raise UnsupportedState(
                    f"The parameter of shape {tuple(parameter.shape)} has a sparse gradient, which replicas "
                    "cannot average. Build its module with sparse=False."
                )
            elif gradient.numel() != span.numel():
                raise UnsupportedState(
                    f"The parameter of shape {tuple(parameter.shape)} is sharded in another way than its "
                    "gradient, which replicas cannot average. Redistribute the gradient in a register_hook."
                )
            elif gradient.device == span.device:
                torch.div(gradient, divisor, out=span.view(gradient.shape))
            else:  # On its own device, since a CPU rounds a quotient in another way than a GPU.
                step = _SMALLEST_BYTES // gradient.itemsize  # That device may be all but full.
                for part, into in zip(gradient.reshape(-1).split(step), span.split(step), strict=True):
                    into.copy_(part / divisor)

    @torch.no_grad()
    def unpack(self, buffer: torch.Tensor, had: Mapping[int, int]) -> None:
        """`had` has, by their parameters' ids, the `partial_axes` of the gradients that any replica had."""
        for parameter, span in zip(self.parameters, buffer.split(self._sizes), strict=True):
            if id(parameter) not in had:
                parameter.grad = None
                continue
            if parameter.grad is None:
                parameter.grad = _as_partial(
                    torch.empty_like(parameter, dtype=self.dtype), had[id(parameter)]
                )
            gradient = local(parameter.grad)
            gradient.copy_(span.view(gradient.shape))


def partial_axes(gradient: torch.Tensor) -> int:
    """Two bits for each axis of its mesh, which say whether the ranks along it have yet to add it up.

    Sequence parallelism leaves such gradients. A replica that has none must label the mean as the others do.
    """
    placements = gradient.placements if isinstance(gradient, DTensor) else ()
    return sum(
        1 + _PARTIALS.index(one) << 2 * axis for axis, one in enumerate(placements) if one in _PARTIALS
    )


def _as_partial(gradient: torch.Tensor, axes: int) -> torch.Tensor:
    if not axes or not isinstance(gradient, DTensor):
        return gradient
    placements = [(own, *_PARTIALS)[axes >> 2 * axis & 3] for axis, own in enumerate(gradient.placements)]
    mesh, shape, stride = gradient.device_mesh, gradient.shape, gradient.stride()
    return DTensor.from_local(local(gradient), mesh, placements, shape=shape, stride=stride)


def lay_out(parameters: Sequence[torch.Tensor], most_bytes: int) -> list[Bucket]:
    """From the last parameter to the first, as a backward pass tends to go.

    The order of a sum depends on where a value lies in its bucket, so nothing but the parameters' dtypes and
    sizes may decide this. Buckets are small at both ends: the first leaves early, and the last is soon back.
    """
    groups: list[list[torch.Tensor]] = []
    filling: dict[torch.dtype, tuple[list[torch.Tensor], int]] = {}
    done, left = 0, sum(map(_bytes_for, parameters))
    for parameter in reversed(parameters):
        dtype, nbytes = _dtype_for(parameter), _bytes_for(parameter)
        members, held = filling.get(dtype, ([], 0))
        if not members or held + nbytes > most_bytes or held >= max(_SMALLEST_BYTES, min(done - held, left)):
            groups.append(members := [])
            held = 0
        members.append(parameter)
        filling[dtype] = (members, held + nbytes)
        done, left = done + nbytes, left - nbytes
    return [Bucket(members) for members in groups]


def _dtype_for(parameter: torch.Tensor) -> torch.dtype:
    """That of its gradient, whether or not this replica has one."""
    return parameter.grad_dtype or parameter.dtype


def _bytes_for(parameter: torch.Tensor) -> int:
    return local(parameter).numel() * _dtype_for(parameter).itemsize


@torch.no_grad()
def separate_gradients(parameters: Sequence[torch.Tensor]) -> None:
    """Copies those that share bytes, where one's mean would overwrite another. Call before any `unpack`.

    Autograd leaves them so after `a.view(...) + b.view(...)`. Neighbours in a flat buffer stay in it.
    """
    spans: dict[torch.UntypedStorage, list[tuple[int, int, int]]] = {}
    for at, parameter in enumerate(parameters):
        if (gradient := gradient_of(parameter)) is None or gradient.layout is not torch.strided:
            continue
        # One with gaps may interleave with another, and is not of autograd's making.
        if 0 < extent_of(gradient) <= gradient.nbytes:
            start = int(gradient.storage_offset()) * gradient.itemsize  # An address would clear its mark.
            spans.setdefault(gradient.untyped_storage(), []).append((start, start + gradient.nbytes, at))
    for within in spans.values():
        taken = 0
        for start, stop, at in sorted(within):
            if start >= taken:
                taken = stop
            elif (shared := parameters[at].grad) is not None:
                parameters[at].grad = shared.clone()


@torch.no_grad()
def all_finite(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    """Whether their gradients are, without waiting for the device. Extremes cannot overflow as a sum can."""
    by_kind: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for parameter in parameters:
        if (gradient := gradient_of(parameter)) is not None:
            values = as_real(gradient._values() if gradient.is_sparse else gradient)
            if values.numel():
                by_kind.setdefault((values.device, values.dtype), []).append(values)
    finite = torch.tensor(True, device="cpu")
    for tensors in by_kind.values():  # A scalar on the CPU goes with a tensor on any device.
        verdict = torch.stack(_extremes(tensors)).isfinite().all()
        finite = verdict & (finite.to(verdict.device) if finite.is_cuda and verdict.is_cuda else finite)
    return finite


def _extremes(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    if tensors[0].is_cuda:
        return list(torch._foreach_norm(tensors, math.inf))  # Few kernels. On a CPU it is slow.
    return [extreme for tensor in tensors for extreme in tensor.aminmax()]


def gradient_of(parameter: torch.Tensor) -> torch.Tensor | None:
    return None if (gradient := parameter.grad) is None else local(gradient)


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
