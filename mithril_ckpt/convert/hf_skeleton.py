"""Builds a described model without its weights, so that Transformers and PEFT can say how to write them.

A description is data. It chooses among the classes that those libraries have, and runs no other code.
"""

import warnings
from typing import Any

import torch
import transformers
from transformers.initialization import meta_device_safe_creation_ops

from mithril_ckpt.convert.extras import require
from mithril_ckpt.convert.hf_description import parsed
from mithril_ckpt.errors import InvalidArgument, UnsupportedState
from mithril_ckpt.format.models import ModelDescription

# What would have PEFT import a module, load a tokenizer, or read the base's values as it builds an adapter.
_INERT = {"megatron_config": None, "prompt_tuning_init": "RANDOM", "init_lora_weights": False}


def class_name(description: ModelDescription) -> str:
    named = parsed(description.config).get("architectures")
    return description.own_class or description.stock_class or str(named[0] if named else "")


def model_class(description: ModelDescription, trust_remote_code: bool) -> Any:
    """None for a class of the user's own that derives from no model of Transformers."""
    name, fields = class_name(description), parsed(description.config)
    stock = description.stock_class or ("" if description.own_class else name)
    kind = _stock_class(stock)
    references = fields.get("auto_map") or {}
    remote = [one for one in references.values() if isinstance(one, str) and one.endswith(f".{name}")]
    if remote and (description.own_class or not kind):
        if not trust_remote_code:
            raise InvalidArgument(
                f"{name} is defined by code in {description.name_or_path}, and a step is never a reason to "
                "run code. If you trust it, pass --trust-remote-code."
            )
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        return get_class_from_dynamic_module(remote[0], description.name_or_path)
    if kind is None and (stock or not name):
        raise InvalidArgument(
            f"Transformers {transformers.__version__} has no model {stock!r}. Install the release that "
            "trained it, or name the class with --architecture."
        )
    return kind


def stock_model(description: ModelDescription) -> Any:
    """For an import, which runs no code but Transformers' own."""
    if (kind := _stock_class(description.stock_class)) is None:
        raise InvalidArgument(
            f"Transformers {transformers.__version__} has no model {description.stock_class!r}, and a "
            "folder's own code is never run. Name one of its classes with --architecture."
        )
    return build_model(kind, parsed(description.config), description.name_or_path)


def _stock_class(name: str) -> Any:
    kind = getattr(transformers, name, None) if name.isidentifier() else None
    return kind if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel) else None


def build_model(kind: Any, fields: dict[str, Any], name_or_path: str) -> Any:
    """On the meta device, and unquantized."""
    fields = {key: value for key, value in fields.items() if key != "quantization_config"}
    config = kind.config_class.from_dict(kind.config_class._decode_special_floats(fields))
    config.name_or_path = name_or_path
    # Either setting may name a kernel on the hub.
    with torch.device("meta"), meta_device_safe_creation_ops():
        return kind._from_config(config, attn_implementation="eager", experts_implementation="eager")


def add_adapters(model: Any, description: ModelDescription) -> Any:
    """Changes `model`, and returns the PeftModel around it."""
    require("peft", "an export of a PEFT run")
    import peft

    wrapped = None
    for name, text in description.adapters.items():
        config, inert = (peft.PeftConfig.from_peft_type(**parsed(text)) for _ in range(2))
        if config.peft_type == "XLORA":
            raise UnsupportedState("an X-LoRA run cannot be exported, since its config loads other adapters")
        vars(inert).update({key: value for key, value in _INERT.items() if hasattr(inert, key)})
        inert.inference_mode = False  # Or a prompt's encoder would be left out.
        with warnings.catch_warnings(action="ignore"):
            if wrapped is None:
                wrapped = peft.get_peft_model(model, inert, adapter_name=name, low_cpu_mem_usage=True)
            else:
                wrapped.add_adapter(name, inert, low_cpu_mem_usage=True)
        vars(wrapped.peft_config[name]).update(vars(config))
    return wrapped
