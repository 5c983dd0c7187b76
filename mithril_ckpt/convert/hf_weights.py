"""A model's weights by their live names, each read when it is asked for."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from mithril_ckpt.convert.extras import require
from mithril_ckpt.convert.hf_description import cause_of
from mithril_ckpt.convert.selection import ExportSelection
from mithril_ckpt.errors import InvalidArgument, StateMismatch, UnsupportedState
from mithril_ckpt.format.boxes import Patch
from mithril_ckpt.format.models import ModelDescription
from mithril_ckpt.format.tree import Path
from mithril_ckpt.state.fingerprints import Sums, fingerprint
from mithril_ckpt.state.modules import without_wrappers
from mithril_ckpt.state.tensors import TORCH_DTYPES

_SHOWN = 5


class Weight(NamedTuple):
    form: torch.Tensor  # On the meta device.
    read: Callable[[], torch.Tensor]
    owner: object  # Equal for weights that are tied.
    sums: Callable[[], Sums] | None = None  # If the step has only this fingerprint, and it cannot be read.


Weights = dict[str, Weight]


def form_of(shape: Iterable[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(map(repr, list(names)[:_SHOWN])) + more


def saved_weights(selection: ExportSelection, model: ModelDescription) -> tuple[Weights, list[Path]]:
    """Also gives the other tensors under its key: those of a module that holds it."""
    saved, depth = selection.step.saved, len(model.path)
    stored = {tensor.path: tensor for tensor in selection.tensors}
    weights, others = Weights(), list[Path]()

    def sums(rank: int, path: Path) -> Sums:
        entry = saved.stored(rank, saved.entry(rank, path))
        whole = Patch(origin := (0,) * len(entry.shape), entry.shape, origin)
        return Sums.total(Sums.parse(one.sums) for one in saved.fingerprints(rank, entry, whole))

    for rank in saved.representatives:
        manifest = saved.manifest(rank)
        for entry in manifest.entries:
            path = entry.path
            if path[:depth] != model.path or len(path) == depth or entry.dtype == "bytes":
                continue
            key = without_wrappers(str(path[depth]))
            if not key.startswith(model.prefix):
                others.append(path)
                continue
            form, name = form_of(entry.shape, TORCH_DTYPES[entry.dtype]), key.removeprefix(model.prefix)
            read = partial(selection.whole, stored[path]) if path in stored else partial(_lacking, name)
            if len(path) > depth + 1:
                weights.setdefault(name, Weight(form, partial(_in_parts, name), path))
            else:
                unstored = partial(sums, rank, path) if path in manifest.unstored else None
                weights.setdefault(name, Weight(form, read, saved.stored(rank, entry).path, unstored))
    return weights, others


def _lacking(name: str) -> torch.Tensor:
    raise UnsupportedState(f"the step does not hold the values of {name!r}")


def _in_parts(name: str) -> torch.Tensor:
    raise UnsupportedState(
        f"{name!r} is made of several tensors, as torchao's are, which this format cannot write. Restore "
        "the step and call save_pretrained."
    )


def with_base(
    weights: Weights, kind: Any, config: dict[str, Any], name: str, base_name: Callable[[str], str]
) -> Weights:
    """What `FrozenBase(store=False)` left out comes from the model `name`, and must match its fingerprint."""
    if not any(weight.sums for weight in weights.values()):
        return weights
    if not name or kind is None:
        raise InvalidArgument(
            "the step has only fingerprints of the frozen base, from FrozenBase(store=False). Name the "
            "base's folder or hub id with --model."
        )

    base = cache(partial(load_base, kind, config, name))

    def read(key: str) -> torch.Tensor:
        weight, found = weights[key], base().get(base_name(key))
        if found is not None and found.shape == weight.form.shape and weight.sums:
            found = found.to("cpu", weight.form.dtype)
            if fingerprint(found, (0,) * found.ndim, tuple(found.shape)) == weight.sums():
                return found
        raise StateMismatch(
            f"{base_name(key)!r} of {name} is not what the run was trained on, and the step has only its "
            "fingerprint. If the script changed the base, save that with save_pretrained and name it with "
            "--model."
        )

    return {k: Weight(w.form, partial(read, k), w.owner) if w.sums else w for k, w in weights.items()}


def load_base(
    kind: Any, config: dict[str, Any], name: str, revision: str | None = None
) -> dict[str, torch.Tensor]:
    """Without the weights that it lacks, and `from_pretrained` makes up."""
    options: dict[str, Any] = {"dtype": config.get("dtype") or "auto", "revision": revision or "main"}
    options |= {"attn_implementation": "eager", "experts_implementation": "eager"}
    if quantization := config.get("quantization_config"):
        _check_is_bitsandbytes(quantization)
        from transformers import BitsAndBytesConfig

        options["quantization_config"] = BitsAndBytesConfig.from_dict(quantization)
    try:
        model, report = kind.from_pretrained(name, output_loading_info=True, **options)
    except (OSError, ValueError, RuntimeError) as error:
        raise InvalidArgument(
            f"the step does not hold its base, and {name} cannot be loaded ({cause_of(error)}). Name the "
            "base's folder or hub id with --model."
        ) from None
    return {key: one for key, one in model.state_dict().items() if key not in report["missing_keys"]}


def _check_is_bitsandbytes(quantization: Mapping[str, Any]) -> None:
    if (method := quantization.get("quant_method")) != "bitsandbytes":
        raise UnsupportedState(
            f"the base is quantized with {method}, and only bitsandbytes' can be merged or loaded here"
        )
    require("bitsandbytes", "a quantized base", is_extra=False)


def dequantized(weights: Weights, model: Any, quantization: Mapping[str, Any], dtype: torch.dtype) -> Weights:
    """`model` has the same names, and is not quantized."""
    _check_is_bitsandbytes(quantization)
    from bitsandbytes import functional
    from transformers.pytorch_utils import Conv1D

    def read(name: str, scales: list[str]) -> torch.Tensor:
        packed, parts = weights[name].read(), {key: weights[key].read() for key in scales}
        if packed.dtype == torch.int8:
            whole = functional.int8_vectorwise_dequant(packed, parts[name.removesuffix("weight") + "SCB"])
        else:
            whole = functional.dequantize_4bit(packed, functional.QuantState.from_dict(parts, packed.device))
        was_turned = isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D)
        return (whole.T if was_turned else whole).to(dtype)  # type: ignore[no-any-return]

    forms, scales_of = model.state_dict(), dict[str, list[str]]()
    for key in weights.keys() - forms.keys():
        for mark in (".weight.", ".weight_format", ".SCB"):
            if mark in key:
                scales_of.setdefault(key.rpartition(mark)[0] + ".weight", []).append(key)
    spent = {key for scales in scales_of.values() for key in scales}
    return {key: weight for key, weight in weights.items() if key not in spent} | {
        name: Weight(form_of(forms[name].shape, dtype), partial(read, name, scales), name)
        for name, scales in scales_of.items()
    }


def check_fit(weights: Weights, forms: Mapping[str, torch.Tensor], what: str) -> None:
    """Or `from_pretrained` would fill the gaps with random numbers."""
    if missing := [name for name in forms if name not in weights]:
        unknown = [name for name in weights if name not in forms]
        has = f"has {listed(unknown)}" if unknown else "has no other weights"
        raise StateMismatch(
            f"the step lacks {listed(missing)} of {what}, and {has}. Check --model and --architecture. For "
            "a model inside another module, add its attribute, as in --key model/backbone."
        )
    for name, form in forms.items():
        if (shape := weights[name].form.shape) != form.shape:
            raise StateMismatch(
                f"{name!r} is {tuple(shape)} in the step, but {tuple(form.shape)} in {what}, so the config "
                "is not that of these weights"
            )
