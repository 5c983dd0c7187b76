"""Writes a step's model as the folder that `save_pretrained` would, without ever building it in memory."""

import json
import re
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from mithril_ckpt.convert import hf_adapters
from mithril_ckpt.convert.atomic_output import publishing
from mithril_ckpt.convert.contents import warn_of
from mithril_ckpt.convert.export import is_peft, save_safetensors, shard_name, write_index
from mithril_ckpt.convert.extras import require
from mithril_ckpt.convert.hf_description import describe, key_of, local_code_only, parsed
from mithril_ckpt.convert.hf_tokenizer import tokenizer_files, write_files
from mithril_ckpt.convert.hf_weights import (
    Weights,
    check_fit,
    dequantized,
    listed,
    saved_weights,
    with_base,
)
from mithril_ckpt.convert.open_step import Advance, OpenStep
from mithril_ckpt.convert.selection import ExportSelection, has_overflowed
from mithril_ckpt.errors import CheckpointError, InvalidArgument, UnsupportedState, warn
from mithril_ckpt.state.hf_models import reverse_conversions

_BATCH_BYTES = 64 << 20  # Of weights that are converted in one call.
_CASTABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class HfOptions:
    merge: bool = False
    model: str | None = None
    architecture: str | None = None
    tokenizer: str | None = None
    trust_remote_code: bool = False


def export_hf(
    step: OpenStep,
    out: Path,
    key: str | None,
    dtype: str | None,
    max_shard_bytes: int,
    options: HfOptions,
    advance: Advance,
) -> tuple[str | None, int, int]:
    """Returns the key that it took, and the counts of tensors and of bytes."""
    require("transformers", "an export to hf")
    if int((release := metadata.version("transformers")).partition(".")[0]) < 5:
        raise InvalidArgument(f"an export to hf needs Transformers 5, and this is {release}. Upgrade it.")
    with publishing(out, folder=True) as draft:
        folder = _Folder(step, key, dtype, options, advance)
        folder.write(draft, max_shard_bytes)
    folder.warn()
    if caution := step.caution():
        warn(caution)
    return key_of(folder.description), folder.tensors, folder.nbytes


class _Folder:
    """The constructor checks all that it can before any weight is read."""

    def __init__(
        self, step: OpenStep, key: str | None, dtype: str | None, options: HfOptions, advance: Advance
    ) -> None:
        self._step, self._options, self._advance = step, options, advance
        self.description = description = describe(step, key, options.model)
        if options.architecture:
            description.stock_class, description.own_class = options.architecture, ""
        self._selection = ExportSelection(step, description.path, None, quiet=True)
        self._weights, self._others = saved_weights(self._selection, description)
        self._dtype: torch.dtype | None = getattr(torch, dtype) if dtype else None
        self._config = parsed(description.config)
        self._overflowed: list[str] = []
        self.tensors = self.nbytes = self._total_bytes = 0
        if not description.adapters and is_peft(self._weights):
            raise InvalidArgument(
                f"{step.snapshot} is of a PEFT run, but has no config of its adapter. Write that with "
                "model.peft_config['default'].save_pretrained(FOLDER), and pass --model FOLDER."
            )
        if options.merge and not description.adapters:
            raise InvalidArgument(f"{step.snapshot} has no adapter to merge. Leave out --merge.")
        try:
            with nullcontext() if options.trust_remote_code else local_code_only():
                self._build()
        except CheckpointError:
            raise
        except Exception as error:
            raise UnsupportedState(f"the model cannot be built from its config: {error!r}") from error

    def _build(self) -> None:
        from mithril_ckpt.convert.hf_skeleton import add_adapters, build_model, class_name, model_class

        description = self.description
        self._name = class_name(description)
        self._kind = model_class(description, self._options.trust_remote_code)
        self._model: Any = None  # Without its weights, and without adapters.
        self._wrapped: Any = None  # Likewise, but with them.
        if self._kind is None:
            if description.adapters:
                raise UnsupportedState(
                    f"PEFT needs the class {self._name} to write its adapter, and no class of yours is "
                    "imported. Restore the step and call save_pretrained."
                )
            return
        self._model = build_model(self._kind, self._config, description.name_or_path)
        self._follow_resized_embeddings()
        if description.adapters:
            weights = hf_adapters.as_wrapped(self._weights)
            description, self._weights = hf_adapters.without_unstored(description, weights)
            base = build_model(self._kind, self._config, description.name_or_path)
            forms = base.state_dict(keep_vars=True)
            self._wrapped = add_adapters(base, description)
            self._own = hf_adapters.own_forms(self._wrapped, forms, self._weights)

    def _follow_resized_embeddings(self) -> None:
        """The config that `--model` or an imported adapter names is from before the script added tokens."""
        text = self._config.get("text_config") or self._config
        if not (self._options.model or self.description.adapters) or "vocab_size" not in text:
            return
        names = {id(weight): name for name, weight in self._model.named_parameters()}
        try:
            table = self._model.get_input_embeddings().weight
        except (NotImplementedError, AttributeError):  # As in a model of speech.
            return
        saved = {hf_adapters.base_name(name): weight for name, weight in self._weights.items()}
        shape = saved[name].form.shape if (name := names[id(table)]) in saved else table.shape
        if shape != table.shape and shape[1:] == table.shape[1:]:
            warn(f"the step's embeddings have {shape[0]} rows and not {len(table)}, so vocab_size is changed")
            self._model.resize_token_embeddings(shape[0], mean_resizing=False)
            text["vocab_size"] = shape[0]

    def write(self, draft: Path, max_shard_bytes: int) -> None:
        description, options = self.description, self._options
        homes = list(dict.fromkeys(filter(None, (options.model, description.name_or_path))))
        vocabulary = (self._config.get("text_config") or self._config).get("vocab_size", 0)
        trust = options.trust_remote_code
        tokenizer = tokenizer_files(self._step, description, options.tokenizer, homes, vocabulary, trust)
        if self._wrapped is not None and not options.merge:
            self._write_adapters(draft)
        else:
            self._write_model(self._whole_weights(), draft, max_shard_bytes)
        write_files(tokenizer, draft)

    def warn(self) -> None:
        warn_of(self._others, f"are left out, since they are not in {key_of(self.description)!r}")
        if self._overflowed:
            warn(f"{listed(self._overflowed)} had values too large for the new dtype, which became infinite")
        if self.description.own_class and "auto_map" not in self._config:
            warn(f"{self._name} is a class of your own, so load the folder with its from_pretrained")
        self._selection.warn("hf")

    def _write_adapters(self, draft: Path) -> None:
        from safetensors import safe_open

        def read(name: str) -> torch.Tensor:
            return self._cast(name, self._weights[name].read())

        # PEFT looks there to tell whether the embeddings were resized, so a relative path will not do.
        for config in self._wrapped.peft_config.values():
            config.base_model_name_or_path = self.description.name_or_path or config.base_model_name_or_path
        stepped = {str(t.path[-2]) for t in self._step.tensors if t.path[-3:-2] == ("state",)}
        trained = [name for name in self._weights if self.description.prefix + name in stepped]
        hf_adapters.write_adapters(self._wrapped, self._weights, self._own, trained, read, draft)
        for file in draft.rglob("*.safetensors"):
            with safe_open(file, "pt") as written:
                self.tensors += len(written.keys())
            self.nbytes += file.stat().st_size

    def _whole_weights(self) -> Weights:
        model, wrapped, description = self._model, self._wrapped, self.description
        weights, base = self._weights, (self._kind, self._config, description.name_or_path)
        if wrapped is not None:
            hf_adapters.check_can_merge(wrapped)
            weights = hf_adapters.with_named_base(wrapped, weights, *base)
        in_base = str if wrapped is None else hf_adapters.base_name
        weights = with_base(weights, *base, in_base)
        quantization = self._config.get("quantization_config")
        if wrapped is not None:
            if quantization:
                self._config = {k: v for k, v in self._config.items() if k != "quantization_config"}
                weights = dequantized(weights, wrapped, quantization, self._main_dtype(weights))
            weights = hf_adapters.merged(wrapped, weights, model.state_dict(), description.active_adapters)
        elif quantization and self._dtype:
            raise InvalidArgument("the model is quantized, so it cannot be cast. Leave out --dtype.")
        if model is None:
            return weights
        unsaved = set(model._keys_to_ignore_on_save or ())
        weights = self._without_ties({name: one for name, one in weights.items() if name not in unsaved})
        forms = model.state_dict()
        if "quantization_config" not in self._config and not description.own_class:
            optional = unsaved | model.all_tied_weights_keys.keys() - weights.keys()
            check_fit(weights, {name: one for name, one in forms.items() if name not in optional}, self._name)
            if unknown := [name for name in weights if name not in forms]:
                warn(f"{listed(unknown)} are exported, but {self._name} has no such weights")
        return weights

    def _without_ties(self, weights: Weights) -> Weights:
        """The ties that `from_pretrained` makes again. Any other tied weight is written under each name."""
        tied, parted = list[str](), list[str]()
        for name, source in self._model.all_tied_weights_keys.items():
            if name in weights and source not in weights:
                weights[source] = weights[name]  # An imported file may have had either name.
            if name in weights:
                one, other = weights[name], weights[source]
                is_tied = one.owner == other.owner or torch.equal(one.read(), other.read())
                (tied if is_tied else parted).append(name)
        if parted and self._unties():
            warn(f"{listed(parted)} differ from what the config ties them to, so tie_word_embeddings is off")
            return weights
        return {name: weight for name, weight in weights.items() if name not in tied}

    def _unties(self) -> bool:
        """Unless the config reads that setting in another way, as T5's does."""
        untied = json.loads(json.dumps(self._config))
        for fields in (untied, untied.get("text_config") or {}):
            fields["tie_word_embeddings"] = False
        kind = self._kind.config_class
        if kind.from_dict(kind._decode_special_floats(untied)).tie_word_embeddings:
            return False
        self._config = untied
        return True

    def _main_dtype(self, weights: Weights) -> torch.dtype:
        dtypes = (weight.form.dtype for weight in weights.values() if weight.form.dtype in _CASTABLE)
        return self._dtype or next(dtypes, torch.float32)

    def _cast(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if self._dtype is None or tensor.dtype not in _CASTABLE:
            return tensor
        in_float32 = self._model._get_dtype_plan(self._dtype) if self._model else ()
        if any(re.search(pattern.replace("*", ".*"), name) for pattern in in_float32):
            return tensor  # `from_pretrained` would not cast it either.
        if has_overflowed(cast := tensor.to(self._dtype), tensor):
            self._overflowed.append(name)
        return cast

    def _write_model(self, weights: Weights, draft: Path, max_shard_bytes: int) -> None:
        self._total_bytes = sum(weight.form.nbytes for weight in weights.values())
        shards: list[list[str]] = []  # The names in each.
        shard, places, used_bytes = dict[str, torch.Tensor](), set[int](), 0

        def flush() -> None:
            save_safetensors(shard, draft / f"{len(shards)}.safetensors", {"format": "pt"})
            shards.append(list(shard))
            shard.clear()
            places.clear()

        for name, tensor in self._published(weights):
            if shard and used_bytes + tensor.nbytes > max_shard_bytes:
                flush()
            used_bytes = tensor.nbytes + (used_bytes if shard else 0)
            # A view would keep all of a fused weight in memory, and safetensors refuses one twice.
            is_own = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
            if not is_own or tensor.data_ptr() in places:
                tensor = tensor.clone(memory_format=torch.contiguous_format)
            shard[name] = tensor
            places.add(tensor.data_ptr())
            self.tensors, self.nbytes = self.tensors + 1, self.nbytes + tensor.nbytes
        flush()
        for number in range(len(shards)):
            (draft / f"{number}.safetensors").rename(draft / shard_name(number, len(shards)))
        write_index(draft, shards, self.nbytes)
        self._write_configs(draft, str(self._main_dtype(weights)).removeprefix("torch."))

    def _published(self, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
        """A few at a time, but those that Transformers converts together stay together."""
        from transformers.core_model_loading import (
            WeightConverter,
            apply_converters,
            revert_weight_conversion,
        )

        conversions = reverse_conversions(self._model) if self._model else []
        converters = [one for one in conversions if isinstance(one, WeightConverter)]
        groups: dict[str, list[str]] = {}
        for name in weights:
            groups.setdefault(apply_converters(name, converters)[0], []).append(name)
        batch: dict[str, torch.Tensor] = {}
        for number, names in enumerate(groups.values(), 1):
            for name in names:
                batch[name] = self._cast(name, weights[name].read())
                self._advance(weights[name].form.nbytes, self._total_bytes)
            if number == len(groups) or sum(tensor.nbytes for tensor in batch.values()) >= _BATCH_BYTES:
                yield from (revert_weight_conversion(self._model, batch) if conversions else batch).items()
                batch = {}

    def _write_configs(self, draft: Path, dtype: str) -> None:
        config = self._config | {"architectures": [self._name], "dtype": dtype}
        config.pop("torch_dtype", None)
        config.pop("transformers_weights", None)  # The name of another file of weights.
        for inner in config.values() if self._dtype else ():
            if isinstance(inner, dict) and "model_type" in inner and "dtype" in inner:
                inner["dtype"] = dtype
        (draft / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
        if text := self.description.generation_config:
            (draft / "generation_config.json").write_text(text)
        elif self._model and self._model.can_generate():
            self._model.generation_config.to_json_file(draft / "generation_config.json")
        if self._kind and self._kind.__module__.startswith("transformers_modules."):
            from transformers.dynamic_module_utils import custom_object_save

            for remote in (self._model, self._model.config):
                custom_object_save(remote, str(draft))
