"""Sparse and quantized tensors, saved as the plain tensors that they are made of."""

from typing import Any

import torch

_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}
_LAYOUTS = {str(layout).removeprefix("torch."): layout for layout in _SPARSE_PARTS}
_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32)


def is_composite(tensor: torch.Tensor) -> bool:
    return tensor.layout in _SPARSE_PARTS or tensor.dtype in _QUANTIZED


def take_apart(tensor: Any) -> dict[str, Any]:
    tensor = tensor.detach()
    kind, detail = "quantized", None
    if not tensor.is_quantized:
        kind = str(tensor.layout).removeprefix("torch.")
        parts = [getattr(tensor, name)() for name in _SPARSE_PARTS[tensor.layout]]
        # Coalescing would change the order of later sums, so an uncoalesced tensor is kept as it is.
        detail = tensor.is_coalesced() if tensor.is_sparse else None
    elif tensor.qscheme() == torch.per_tensor_affine:
        scale = torch.tensor(tensor.q_scale(), dtype=torch.float64)
        parts = [tensor.int_repr(), scale, torch.tensor(tensor.q_zero_point())]
    else:
        parts = [tensor.int_repr(), tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()]
        detail = tensor.q_per_channel_axis()
    return {"shape": tensor.shape, "dtype": tensor.dtype, "kind": kind, "parts": parts, "detail": detail}


def fault_in(fields: dict[str, Any]) -> str | None:
    """Why a reader would refuse these parts of a sparse tensor."""
    try:
        if fields["kind"] != "quantized":
            put_together(fields)
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None


def put_together(fields: dict[str, Any]) -> torch.Tensor:
    kind, parts, detail = fields["kind"], fields["parts"], fields["detail"]
    if kind == "quantized":
        values, scale, zero = parts
        if detail is None:
            return torch._make_per_tensor_quantized_tensor(values, scale.item(), zero.item())
        return torch._make_per_channel_quantized_tensor(values, scale, zero, detail)
    options = {"size": fields["shape"], "check_invariants": True}
    if kind == "sparse_coo":
        return torch.sparse_coo_tensor(*parts, is_coalesced=detail, **options)
    return torch.sparse_compressed_tensor(*parts, layout=_LAYOUTS[kind], **options)
