"""A PEFT run's weights: written as adapters, or merged into their base. PEFT does both, a layer at a time."""

import copy
import re
import warnings
from collections.abc import Callable, Collection
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from msgspec import structs

from mithril_ckpt.convert.hf_weights import Weight, Weights, check_fit, form_of, listed, load_base
from mithril_ckpt.errors import InvalidArgument, StateMismatch, UnsupportedState, warn
from mithril_ckpt.format.models import ModelDescription

_AROUND_BASE = "base_model.model."
_PLAIN_STARTS = (True, False, None, "gaussian", "orthogonal", "eva")  # The others, as PiSSA, change the base.
_KEEPERS = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|original_module|token_adapter)\.")


def base_name(name: str) -> str:
    """What the base model calls a weight of a PeftModel."""
    return _KEEPERS.sub("", name)


def as_wrapped(weights: Weights) -> Weights:
    """A model that was given its adapter by `add_adapter` has no PeftModel around it."""
    if any(name.startswith("base_model.") for name in weights):
        return weights
    return {_AROUND_BASE + name: weight for name, weight in weights.items()}


def without_unstored(model: ModelDescription, weights: Weights) -> tuple[ModelDescription, Weights]:
    """An adapter that is frozen counts as a part of the base, so `store=False` has left it out."""
    unstored = {part for key, weight in weights.items() if weight.sums for part in key.split(".")[-2:]}
    lost = unstored.intersection(model.adapters)
    for name in lost:
        why = "since it was frozen, and FrozenBase(store=False) kept only its fingerprints"
        if name in model.active_adapters:
            raise UnsupportedState(f"the adapter {name!r} cannot be exported, {why}")
        warn(f"the adapter {name!r} is left out, {why}")
    adapters = {name: config for name, config in model.adapters.items() if name not in lost}
    kept = {key: weight for key, weight in weights.items() if lost.isdisjoint(key.split(".")[-2:])}
    return structs.replace(model, adapters=adapters), kept


def own_forms(wrapped: Any, base: dict[str, torch.Tensor], weights: Weights) -> dict[str, torch.Tensor]:
    """The adapters' own tensors, checked against the step's. `base` is from before they were added."""
    forms, of_base = wrapped.state_dict(keep_vars=True), set(map(id, base.values()))
    own = {name: one for name, one in forms.items() if id(one) not in of_base and base_name(name) not in base}
    check_fit(weights, own, "the adapter")
    names = set(wrapped.peft_config)
    if unknown := [key for key in weights if key not in forms and names.intersection(key.split("."))]:
        raise StateMismatch(f"the step has {listed(unknown)}, which the adapter's config has no place for")
    return own


def write_adapters(
    wrapped: Any,
    weights: Weights,
    own: Collection[str],
    trained: Collection[str],
    read: Callable[[str], torch.Tensor],
    draft: Path,
) -> None:
    """`trained` are the weights that an optimizer has state for."""
    from peft import get_peft_model_state_dict

    for name in wrapped.peft_config:
        if name in ("", ".", "..") or "/" in name or "\0" in name:
            raise UnsupportedState(f"an adapter is named {name!r}, which cannot be a folder's name")
    state = {name: read(name) for name in own}
    wrapped.load_state_dict(state, strict=False, assign=True)  # A prompt is what its encoder computes.
    wrapped.eval()
    # A dry run shows which of the base's weights PEFT wants too, such as embeddings that were resized.
    forms = {name: weight.form for name, weight in weights.items() if name not in own}
    with warnings.catch_warnings(action="ignore"):
        picked = [get_peft_model_state_dict(wrapped, state | forms, name) for name in wrapped.peft_config]
    ids = {id(tensor) for tensors in picked for tensor in tensors.values()}
    wanted = [name for name, form in forms.items() if id(form) in ids]
    state |= {name: read(name) for name in wanted if not weights[name].sums}
    if lacking := [base_name(name) for name in wanted if name not in state]:
        warn(
            f"PEFT would put {listed(lacking)} into the adapter, but FrozenBase(store=False) kept only their "
            "fingerprints. If the script resized them, load the adapter onto a base with the same new rows."
        )
    owners = {weights[name].owner for name in state}
    if lost := [base_name(name) for name in trained if weights[name].owner not in owners]:
        warn(f"{listed(lost)} were trained, but are no part of the adapter. Only --merge keeps them.")
    with torch.no_grad():
        wrapped.save_pretrained(str(draft), state_dict=state)
    if len(names := list(wrapped.peft_config)) == 1 and names != ["default"]:
        for file in list((draft / names[0]).iterdir()):  # So that loading it needs no subfolder.
            file.rename(draft / file.name)
        (draft / names[0]).rmdir()


def merged(wrapped: Any, weights: Weights, base: Collection[str], active: list[str]) -> Weights:
    """The base's weights, with the active adapters in them."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    if idle := [name for name in wrapped.peft_config if name not in active]:
        warn(f"only what was active is merged: {listed(active)}, and not {listed(idle)}")
    layers: dict[str, Any] = {}
    for name, module in wrapped.named_modules(remove_duplicate=False):
        is_inner = bool(layers) and name.startswith(next(reversed(layers)))
        if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper) and not is_inner:
            layers[f"{name}."] = module

    @lru_cache(1)
    def merge(prefix: str) -> dict[str, torch.Tensor]:
        layer = copy.deepcopy(layers[prefix])
        # The original of a new head is random, and no base has it.
        is_replaced = any(name in getattr(layer, "modules_to_save", ()) for name in active)
        keys = [key for key in layer.state_dict() if not (is_replaced and key.startswith("original_module."))]
        state = {key: _roomy(weights[prefix + key].read()) for key in keys}
        layer.load_state_dict(state, strict=False, assign=True)
        try:
            if hasattr(layer, "unload_and_optionally_merge_module"):
                plain = layer.unload_and_optionally_merge_module(True, False, active)
            else:
                layer.merge(adapter_names=active)
                plain = layer.get_base_layer()
        except (NotImplementedError, RuntimeError, ValueError) as error:
            raise UnsupportedState(
                f"PEFT cannot merge {base_name(prefix)[:-1]!r} on its own ({error}). Export the adapter."
            ) from None
        return dict(plain.state_dict())

    def read(prefix: str, name: str) -> torch.Tensor:
        return merge(prefix)[base_name(name).removeprefix(base_name(prefix))].to(weights[name].form.dtype)

    result = Weights()
    for name, weight in weights.items():
        prefixes = (name[: at + 1] for at, letter in enumerate(name) if letter == ".")
        if (prefix := next(filter(layers.__contains__, prefixes), None)) is None:
            result[base_name(name)] = weight
        elif base_name(name) in base:
            form = form_of(weight.form.shape, weight.form.dtype)
            result[base_name(name)] = Weight(form, partial(read, prefix, name), name)
    return result


def check_can_merge(wrapped: Any) -> None:
    for config in wrapped.peft_config.values():
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise InvalidArgument(f"a {config.peft_type.value} adapter cannot be merged. Leave out --merge.")


def with_named_base(wrapped: Any, weights: Weights, kind: Any, config: dict[str, Any], name: str) -> Weights:
    """A step that has only the adapter, as an imported one, takes the rest from the model `name`."""
    forms = wrapped.state_dict(keep_vars=True)
    if all(key in weights for key in forms if ".base_layer." in key):
        return weights
    adapters = list(wrapped.peft_config.values())
    is_changed = any(getattr(one, "init_lora_weights", None) not in _PLAIN_STARTS for one in adapters)
    if is_changed or config.get("quantization_config"):
        why = "its adapter changes that when it is loaded" if is_changed else "that is quantized"
        raise InvalidArgument(
            f"the step has nothing to merge into: it lacks its base, and {why}. Leave out --merge, and call "
            "merge_and_unload on the loaded adapter."
        )
    warn(f"the step has only the adapter, so it is merged into {name}, which must be what it was trained on")
    base = cache(partial(load_base, kind, config, name, adapters[0].revision))

    def read(key: str) -> torch.Tensor:
        found = base().get(base_name(key))
        if found is None or found.shape != forms[key].shape:
            raise StateMismatch(
                f"neither the step nor {name} has {base_name(key)!r} in the shape {tuple(forms[key].shape)}"
            )
        return found.to(forms[key].dtype)

    held = {
        id(form): weights[key] for key, form in forms.items() if key in weights
    }  # For what is tied to them.
    return {
        key: held.get(id(form)) or Weight(form.detach(), partial(read, key), id(form))
        for key, form in forms.items()
    } | weights


def _roomy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy to merge into, in which the sum is rounded only once."""
    dtype = torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else tensor.dtype
    return tensor.to(dtype, copy=True)
