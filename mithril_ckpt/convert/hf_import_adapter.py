"""Gives a PEFT adapter's weights the names that they have in its live `PeftModel`, by asking PEFT."""

from pathlib import Path
from typing import Any
from unittest import mock

from mithril_ckpt.convert.extras import require
from mithril_ckpt.convert.hf_description import local_code_only, parsed
from mithril_ckpt.convert.hf_import import Model, Weights, unconverted
from mithril_ckpt.convert.hf_weights import listed
from mithril_ckpt.convert.mapped_files import MappedFiles
from mithril_ckpt.errors import InvalidArgument, warn
from mithril_ckpt.format.models import ModelDescription


def weights_in(folder: Path) -> Path | None:
    """The adapter's file, unless the folder has a whole model too."""
    own = [file for kind in ("safetensors", "bin") if (file := folder / f"adapter_model.{kind}").is_file()]
    if not (own and (folder / "adapter_config.json").is_file()):
        return None
    if any(folder.glob("model.safetensors*")) or any(folder.glob("pytorch_model.bin*")):
        warn(f"{own[0]} is left out, since its folder has a whole model too")
        return None
    return own[0]


def converted(folder: Path, stored: Weights, architecture: str | None, files: MappedFiles) -> Model:
    try:
        require("peft", "converting it")
        with local_code_only():
            from mithril_ckpt.convert.hf_skeleton import add_adapters, stock_model

            description = _describe(folder, architecture)
            model = add_adapters(stock_model(description), description)
            return Model(_for_model(model, stored, files), description)
    except Exception as error:  # A config can make PEFT raise anything.
        return unconverted(folder, stored, architecture, error)


def _describe(folder: Path, architecture: str | None) -> ModelDescription:
    import peft
    from transformers import AutoConfig

    adapter = parsed(text := (folder / "adapter_config.json").read_text("utf-8"))
    if issubclass(peft.PEFT_TYPE_TO_CONFIG_MAPPING[adapter["peft_type"]], peft.PromptLearningConfig):
        raise InvalidArgument("it holds a prompt, and not the weights that made it")
    base, task = adapter.get("base_model_name_or_path") or "", adapter.get("task_type")
    try:
        config = AutoConfig.from_pretrained(
            base or folder, revision=adapter.get("revision"), trust_remote_code=False
        )
    except (OSError, ValueError):
        raise InvalidArgument(
            f"the config.json of its base, {base!r}, is neither in such a folder nor in Hugging Face's "
            "cache, or is of a model that Transformers lacks"
        ) from None
    if task and not architecture:
        auto = getattr(peft, f"Auto{peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING[task].__name__}")
        architecture = auto._target_class._model_mapping[type(config)].__name__
    named = architecture or (adapter.get("auto_mapping") or {}).get("base_model_class")
    return ModelDescription(
        ("model",),
        stock_class=named or config.architectures[0],
        name_or_path=base,
        config=config.to_json_string(),
        adapters={"default": text},
        active_adapters=["default"],
    )


def _for_model(model: Any, stored: Weights, files: MappedFiles) -> Weights:
    from peft import set_peft_model_state_dict

    live = model.state_dict(keep_vars=True)
    with mock.patch.object(model, "load_state_dict") as load:  # PEFT has no call that only renames.
        set_peft_model_state_dict(model, {key: files.copy_of(tensor) for key, tensor in stored.items()})
    given = load.call_args.args[0]
    if not (found := {key: given[key] for key in live if key in given}):
        raise InvalidArgument(f"its base has no place for {listed(given)}")
    if dropped := [key for key in given if key not in live]:
        warn(f"the PeftModel has no place for these, so they are left out: {listed(dropped)}")
    held = {id(live[key]) for key in found}
    if lacking := [key for key, one in live.items() if one.requires_grad and id(one) not in held]:
        warn(f"the adapter lacks these weights of its PeftModel: {listed(lacking)}")
    warn(
        "the step has the adapter's weights and not its base's. Load it with strict=False, into a PeftModel "
        "that has its base already. To keep the stored names, pass --as-stored."
    )
    return found
