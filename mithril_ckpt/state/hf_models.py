"""Finds the Transformers and PEFT models in a module, and describes them. It loads neither library."""

import json
import os
import re
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any

import msgspec
from torch.nn import Module

from mithril_ckpt.errors import warn
from mithril_ckpt.format.models import ModelDescription
from mithril_ckpt.format.tree import Path, show
from mithril_ckpt.state.modules import named_modules

_WRAPPERS = ("peft.peft_model.PeftModel", "peft.mixed_model.PeftMixedModel")
_PRETRAINED = "transformers.modeling_utils.PreTrainedModel"
_TOKENIZERS = (
    "transformers.tokenization_utils_base.PreTrainedTokenizerBase",
    "transformers.processing_utils.ProcessorMixin",
)
# Transformers keeps a keyword that it does not know, such as `use_auth_token`, and writes it out again.
_HUB_TOKEN = re.compile(rb"(hf_|api_org_)[A-Za-z0-9]{34,}")
_SECRET_NAMES = r"token|\w*(?:auth|access|hub|hf)_token|\w*(?:api_key|password|secret|secret_key)"
_SECRET = re.compile(rf'("(?:{_SECRET_NAMES})": )"(?:[^"\\]|\\.)+"', re.IGNORECASE)


def _imported(*names: str) -> tuple[type, ...]:
    """Those of these classes that a state could hold an instance of."""
    found = (
        getattr(sys.modules.get(home), name, None) for home, _, name in (n.rpartition(".") for n in names)
    )
    return tuple(kind for kind in found if isinstance(kind, type))


def find_models(module: Module, path: Path) -> Iterator["LiveModel"]:
    """The outermost ones."""
    if not (kinds := _imported(*_WRAPPERS, _PRETRAINED)):
        return
    inside, holders = None, dict[str, Module]()
    for name, one in named_modules(module, "", set()):
        prefix = f"{name}.".removeprefix(".")
        if inside is not None and prefix.startswith(inside):
            continue
        if isinstance(one, kinds):
            inside, around = prefix, [held for at, held in holders.items() if prefix.startswith(at)]
            yield LiveModel(one, path, prefix, _tokenizer_in(reversed(around)))
        else:
            holders[prefix] = one


def _tokenizer_in(holders: Iterable[Module]) -> Any:
    """As a Lightning module often has one. Of several, nothing says which is the model's."""
    kinds = _imported(*_TOKENIZERS)
    for holder in holders:
        # `isinstance` would ask a proxy for its class, which may raise.
        found = {id(one): one for one in vars(holder).values() if issubclass(type(one), kinds)}
        inner = {id(vars(one).get("tokenizer")) for one in found.values()}  # A processor's.
        if outer := [one for key, one in found.items() if key not in inner]:
            return outer[0] if len(outer) == 1 else None
    return None


def without_hub_tokens(data: bytes) -> bytes:
    """They are blanked in place, since one may have become a word of a vocabulary."""
    clean, count = _HUB_TOKEN.subn(lambda token: token[1].ljust(len(token[0]), b"*"), data)
    if count:
        warn("a model's config or tokenizer holds a hub token, which is blanked in what the steps keep")
    return clean


def _without_secrets(config: str) -> str:
    def drop(field: re.Match[str]) -> str:
        warn(f"{field[1][:-2]} in a model's config may be a secret, so the steps do not keep its value")
        return f"{field[1]}null"

    return without_hub_tokens(_SECRET.sub(drop, config).encode()).decode()


class LiveModel:
    """Owns one model's description, and makes it again when a config has changed. It holds no tensor."""

    def __init__(self, model: Module, path: Path, prefix: str, tokenizer: Any) -> None:
        self.path, self.tokenizer = path, tokenizer
        self._model, self._prefix = weakref.ref(model), prefix
        self._description = ModelDescription(path, prefix)
        self._seen: list[tuple[Any, Any]] = []  # Dicts that the description came from, each with a copy.
        self._outline: list[Any] | None = None
        self._is_renamed: bool | None = None
        self._has_warned = False

    def describe(self) -> ModelDescription:
        """The same object for as long as nothing changes. A model that cannot be described is still saved."""
        try:
            model: Any = self._model()
            is_wrapped = isinstance(model, _imported(*_WRAPPERS))
            base = model.base_model if is_wrapped else model
            if is_wrapped and not isinstance(base, _imported(_PRETRAINED)):
                base = base._modules.get("model", base)  # Prompt learning has no tuner in between.
            adapters = dict(getattr(model, "peft_config", None) or {})
            active = getattr(model, "active_adapters", []) if adapters else []
            active = list(active() if callable(active) else active)
            configs = [vars(base).get(name) for name in ("config", "generation_config")]
            configs += adapters.values()
            # `_seen` keeps these dicts, so no other takes their ids.
            outline = [[id(vars(one)) for one in configs if one is not None], list(adapters), active]
            if outline != self._outline or not self._is_as_seen():
                self._outline, self._seen = outline, []
                self._note(configs, set())
                description = ModelDescription(self.path, self._prefix, active_adapters=active)
                description.adapters = {name: _adapter_json(one) for name, one in adapters.items()}
                if isinstance(base, _imported(_PRETRAINED)):
                    self._fill(description, base)
                # What a manifest cannot hold must fail here, and not in the save.
                self._description = msgspec.json.decode(
                    msgspec.json.encode(description), type=ModelDescription
                )
        except Exception as error:
            self._description = ModelDescription(self.path, self._prefix)
            if not self._has_warned:
                self._has_warned = True
                warn(
                    f"the config of {show(self.path)} is not kept with its steps ({error!r}). "
                    "`mithril export --format hf` will need --model."
                )
        return self._description

    def _fill(self, description: ModelDescription, model: Any) -> None:
        kinds = [kind for kind in type(model).__mro__ if issubclass(kind, _imported(_PRETRAINED))]
        own = next(kind for kind in kinds if not kind.__module__.startswith("torch."))  # FSDP2 adds one.
        stock = next(kind for kind in kinds if kind.__module__.startswith("transformers."))
        description.stock_class = "" if stock.__name__.endswith("PreTrainedModel") else stock.__name__
        description.own_class = "" if own is stock else own.__name__
        name = str(model.name_or_path or "")
        home = os.path.abspath(name) if os.path.isdir(name) else name
        description.name_or_path = os.fsencode(home).decode(errors="replace")
        description.config = _without_secrets(model.config.to_json_string())
        if model.can_generate() and (generation := vars(model).get("generation_config")):
            fields = json.loads(generation.to_json_string())
            fields.pop("compile_config", None)
            description.generation_config = _without_secrets(json.dumps(fields, indent=2) + "\n")
        if self._is_renamed is None:
            self._is_renamed = False
            with suppress(Exception):  # It only decides a warning, and asks what releases move about.
                self._is_renamed = is_renamed(model)
        description.renamed = bool(self._is_renamed)

    def _is_as_seen(self) -> bool:
        try:
            return all(live == copy for live, copy in self._seen)
        except Exception:  # An array, say, has taken a value's place.
            return False

    def _note(self, value: Any, met: set[int]) -> Any:
        """A copy of its containers. A config in it stays itself, and has its attributes noted in turn."""
        if isinstance(value, dict):
            return {key: self._note(one, met) for key, one in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(self._note(one, met) for one in value)
        if (is_dataclass(value) or hasattr(value, "to_dict")) and id(value) not in met:
            met.add(id(value))
            if type(fields := getattr(value, "__dict__", None)) is dict:
                self._seen.append((fields, self._note(fields, met)))
        return set(value) if isinstance(value, set) else value


def _adapter_json(config: Any) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, set):
            return sorted(value)
        raise TypeError(f"a {type(value).__name__} in a PEFT config is not JSON")

    return _without_secrets(json.dumps(config.to_dict(), default=plain))


def reverse_conversions(model: Any) -> list[Any]:
    """What `save_pretrained` does to the weights of a model that was built from its config."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange

    forward = get_model_conversion_mapping(model, add_legacy=False)
    return [one.reverse_transform() for one in reversed(forward) if not isinstance(one, PrefixChange)]


def is_renamed(model: Any) -> bool:
    if "transformers.core_model_loading" not in sys.modules:  # Transformers 4 converts nothing.
        return False
    conversions = reverse_conversions(model)
    names = (name for name, _ in model.named_parameters()) if conversions else ()
    return any(one.rename_source_key(name)[1] is not None for name in names for one in conversions)
