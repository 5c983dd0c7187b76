"""Which model of a step an export means, and what is known of it: from the step, or from `--model`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path as FilePath
from typing import Any
from unittest import mock

from msgspec import structs

from mithril_ckpt.convert.extras import require
from mithril_ckpt.convert.open_step import OpenStep, path_name
from mithril_ckpt.errors import CheckpointError, Damaged, InvalidArgument, StepNotFound
from mithril_ckpt.format.models import ModelDescription

_ADAPTER_CONFIG = "adapter_config.json"


def key_of(model: ModelDescription) -> str:
    """As `--key` takes it."""
    return f"{path_name(model.path)}/{model.prefix[:-1]}".removesuffix("/")


def parsed(text: str) -> dict[str, Any]:
    """One of a description's configs."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise Damaged(f"a config of the model is no JSON object: {text[:60]!r}")
    return fields


@contextmanager
def local_code_only() -> Iterator[None]:
    """A config can name other repositories. Transformers must not fetch them, or offer to run their code."""
    require("transformers", "converting them")
    with (
        mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
        mock.patch("transformers.dynamic_module_utils.TIME_OUT_REMOTE_CODE", 0),
    ):
        yield


def cause_of(error: Exception) -> str:
    """In one line."""
    text = str(error).strip().partition("\n")[0][:400]
    return text if isinstance(error, CheckpointError) else f"{type(error).__name__}: {text.rstrip('.')}"


def describe(step: OpenStep, key: str | None, name: str | None) -> ModelDescription:
    """`name` is a folder or a hub id. A step's own configs outrank those that are found there."""
    model = _choose(step, key)
    if name is None:
        if not model.config:
            what = (
                "a PEFT model whose base is not Transformers'" if model.adapters else "no Transformers model"
            )
            raise InvalidArgument(
                f"{step.snapshot} describes {what} at {key_of(model)!r}. Name the model's folder or hub id "
                "with --model; for a PEFT run, a folder with its adapter_config.json."
            )
        return model
    folder = FilePath(name).expanduser()
    name = str(folder.absolute()) if folder.is_dir() else name
    if model.config:
        return structs.replace(model, name_or_path=name)
    adapters = {file.parent.name: file.read_text() for file in sorted(folder.glob(f"*/{_ADAPTER_CONFIG}"))}
    config = _text_in(name, "config.json")
    if top := _text_in(name, _ADAPTER_CONFIG):
        adapters = {"default": top} | adapters
    elif config:  # Its subfolders are not its own, and may be a Trainer's checkpoints.
        adapters = {}
    base = next((parsed(text).get("base_model_name_or_path") for text in adapters.values()), None) or name
    home = name if config else base
    if not (config := config or _text_in(base, "config.json")):
        raise InvalidArgument(f"--model names {home}, which is no folder or hub id with a config.json")
    adapters = model.adapters or adapters
    return structs.replace(
        model,
        name_or_path=base,
        config=config,
        generation_config=_text_in(home, "generation_config.json"),
        adapters=adapters,
        active_adapters=model.active_adapters or list(adapters)[:1],
    )


def _choose(step: OpenStep, key: str | None) -> ModelDescription:
    models = step.models
    if key is not None or len(models) > 1:
        wanted = "model" if key is None else key
        exact = [one for one in models if key_of(one).replace("/", ".") == wanted.replace("/", ".")]
        models = exact or [one for one in models if path_name(one.path) == wanted]
    if len(models) == 1:
        return models[0]
    if models or (key is None and step.models):
        keys = ", ".join(repr(key_of(one)) for one in models or step.models)
        raise InvalidArgument(f"{step.snapshot} has several models. Pick one with --key: {keys}")
    key = "model" if key is None else key
    # A module's keys are flat, so what follows the module's own key is a prefix of theirs.
    for end in (len(key), *reversed([at for at, letter in enumerate(key) if letter in "/."])):
        try:
            path = step.resolve(key[:end])
        except StepNotFound:
            continue
        return ModelDescription(path, f"{key[end + 1 :].replace('/', '.')}.".removeprefix("."))
    return ModelDescription(step.resolve(key))


def _text_in(name: str, file: str) -> str:
    """Empty if there is no such file."""
    from transformers.utils import cached_file

    try:
        found = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError) as error:
        reason = cause_of(error)
        raise InvalidArgument(f"{name} is no folder, and cannot be read from the hub: {reason}") from None
    return FilePath(found).read_text() if found else ""
