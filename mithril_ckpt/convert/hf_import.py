"""Gives a Hugging Face folder's weights the names and shapes that they have in its live model.

The rules are those of `from_pretrained`, asked of a model on the meta device. A renamed weight stays in its
file. One that is computed, as fused experts are, is computed when the import gets to it.
"""

import json
import os
from collections import defaultdict
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from mithril_ckpt.convert.hf_description import cause_of, local_code_only, parsed
from mithril_ckpt.convert.hf_tokenizer import load_tokenizer
from mithril_ckpt.convert.hf_weights import listed
from mithril_ckpt.convert.mapped_files import MappedFiles
from mithril_ckpt.errors import InvalidArgument, warn
from mithril_ckpt.format.models import ModelDescription, pack_tokenizer
from mithril_ckpt.save.models import files_of
from mithril_ckpt.state.hf_models import is_renamed

Weights = dict[str, Any]
_ROWS_COMPARED = 1024


class Model(NamedTuple):
    weights: Weights
    description: ModelDescription | None  # For an export, if the weights are those of the live model.


class _Converted(NamedTuple):
    weights: Weights
    changed: list[str]  # The stored names that are gone, since their weights have others now.
    dropped: list[str]


def is_model(folder: Path) -> bool:
    """Other programs call a file config.json too."""
    try:
        return not {"model_type", "architectures"}.isdisjoint(
            json.loads((folder / "config.json").read_bytes())
        )
    except (OSError, ValueError, TypeError):
        return False


def converted(folder: Path, stored: Weights, architecture: str | None, files: MappedFiles) -> Model:
    """With `stored` itself if it loads as it is, or if it cannot be converted and no class was asked for."""
    try:
        with local_code_only():
            from mithril_ckpt.convert.hf_skeleton import stock_model

            description = _describe(folder, architecture)
            model = stock_model(description)
            description.renamed = is_renamed(model)
            return Model(_for_model(model, description, stored, files), description)
    except Exception as error:  # A config can make Transformers raise anything.
        return unconverted(folder, stored, architecture, error)


def unconverted(folder: Path, stored: Weights, architecture: str | None, error: Exception) -> Model:
    if architecture:
        raise InvalidArgument(f"{folder} cannot be imported for {architecture}: {cause_of(error)}") from None
    warn(
        f"the weights of {folder} keep their stored names, which may not be those of the live model: "
        f"{cause_of(error)}"
    )
    return Model(stored, None)


def tokenizer_in(folder: Path) -> bytes | None:
    """As a run stores it."""
    try:
        with local_code_only():
            return pack_tokenizer(files_of(load_tokenizer(str(folder), trust=False)))
    except Exception as error:
        if any(folder.glob("*tokenizer*")) or any(folder.glob("*processor*")):
            warn(f"the tokenizer of {folder} is left out, since it cannot be loaded ({cause_of(error)})")
        return None


def _describe(folder: Path, architecture: str | None) -> ModelDescription:
    fields = parsed(config := (folder / "config.json").read_text("utf-8"))
    if fields.get("quantization_config") or (fields.get("text_config") or {}).get("quantization_config"):
        raise InvalidArgument("the model is quantized")
    if not (architecture or fields.get("architectures")):
        raise InvalidArgument("config.json names no class. Name one with --architecture.")
    generation = folder / "generation_config.json"
    return ModelDescription(
        ("model",),
        stock_class=architecture or fields["architectures"][0],
        name_or_path=os.fsencode(folder.absolute()).decode(errors="replace"),
        config=config,
        generation_config=generation.read_text("utf-8") if generation.is_file() else "",
    )


def _for_model(model: Any, description: ModelDescription, stored: Weights, files: MappedFiles) -> Weights:
    """It notes in `description` which weights are not tied after all."""
    live, name = model.state_dict(keep_vars=True), type(model).__name__
    found, changed, dropped = _convert(model, live, stored, files)
    # Of the names that are tied together, the one that the others follow.
    leads = {
        id(live[key]): key for key in sorted(found, key=lambda key: key not in model.all_tied_weights_keys)
    }
    missing = [key for key, tensor in live.items() if id(tensor) not in leads]
    if len(missing) > len(found):
        raise InvalidArgument(f"they are not those of a {name}, which would lack {listed(missing)}")
    for key, tensor in found.items():
        if tensor.shape != live[key].shape:
            shapes = f"{tuple(tensor.shape)}, but config.json makes it {tuple(live[key].shape)}"
            raise InvalidArgument(f"{key} has the shape {shapes}")
    made = _defaults(model, missing)
    if changed:
        warn(
            f"{len(changed)} of the weights changed names or shapes for {name}, such as {changed[0]}. To "
            "keep them as they are, pass --as-stored."
        )
    if dropped:
        warn(
            f"{name} has no place for these, so they are left out, as by from_pretrained: {listed(dropped)}. "
            "To keep them, pass another class as --architecture, or --as-stored."
        )
    if made:
        warn(f"the folder lacks these, which {name} has initialized, as in from_pretrained: {listed(made)}")
    if lacking := [key for key in missing if key not in made]:
        warn(f"the folder lacks these weights of {name}, so load it with strict=False: {listed(lacking)}")
    if model.config.dtype and (other := [key for key in found if found[key].dtype != live[key].dtype]):
        warn(
            f"these keep their stored dtype, where from_pretrained follows config.json: {listed(other)}. "
            "Load with cast=True to convert them."
        )
    tied = {key: found[leads[id(tensor)]] for key, tensor in live.items() if id(tensor) in leads}
    if apart := {key: one for key, one in found.items() if not _are_equal(one, tied[key], files)}:
        description.untied = list(apart)
        warn(
            f"{name} ties these to other weights, but the folder has other values for them: {listed(apart)}. "
            "from_pretrained unties them. Do so too before a load: give each a Parameter of its own."
        )
    if not (changed or dropped or made) and all(found[key] is stored.get(key) for key in found):
        return stored
    whole = tied | apart | made
    return {key: whole[key] for key in live if key in whole}


def _convert(model: Any, live: Weights, stored: Weights, files: MappedFiles) -> _Converted:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    rules, prefix = get_model_conversion_mapping(model), model.base_model_prefix
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    done, inputs = _Converted({}, [], []), defaultdict(list)
    for key in sorted(stored, key=dot_natural_key):  # That is the order in which experts are stacked.
        name, pattern = rename_source_key(key, renamings, converters, prefix, live)
        if name not in live and key in live:
            name, pattern = rename_source_key(key, [], [], prefix, live)
        if name not in live or name in done.weights:
            done.dropped.append(key)
            continue
        if name != key:
            done.changed.append(key)
        if pattern is None:
            done.weights[name] = _like(stored[key], live[name])
        else:
            inputs[name].append((key, pattern, stored[key]))
    for name, parts in inputs.items():
        run = partial(_run, model, by_pattern[parts[0][1]], name, parts)
        compute = partial(run, files.copy_of)
        for key, like in run(partial(torch.empty_like, device="meta")).items():
            if key in live:
                done.weights[key] = files.derive(like, compute, key)
            else:
                done.dropped.append(key)
    return done


def _run(model: Any, rule: Any, name: str, parts: list[tuple[str, str, Any]], read: Any) -> Weights:
    """One conversion, on what `read` makes of the stored tensors."""
    rule = deepcopy(rule)
    for key, pattern, tensor in parts:
        rule.add_tensor(name, key, pattern, partial(read, tensor))
    results = rule.convert(name, model=model, config=model.config)
    return {key: one[0] if isinstance(one, list) else one for key, one in results.items()}


def _like(tensor: torch.Tensor, live: torch.Tensor) -> torch.Tensor:
    """Floats are left to `cast=True`, which cannot mend a mask or a counter of another dtype."""
    return tensor if live.is_floating_point() else tensor.to(live.dtype)


def _are_equal(one: torch.Tensor, other: torch.Tensor, files: MappedFiles) -> bool:
    if one is other or not one.ndim:
        return one is other or torch.equal(one, other)
    pairs = zip(one.split(_ROWS_COMPARED), other.split(_ROWS_COMPARED), strict=True)
    return all(torch.equal(*map(files.copy_of, pair)) for pair in pairs)


def _defaults(model: Any, missing: list[str]) -> Weights:
    """The values of those that the model does not expect in a folder, such as a table of sines."""
    report = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set())
    model._adjust_missing_and_unexpected_keys(report)
    if not (excused := set(missing) - report.missing_keys):
        return {}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # An import that is repeated must write the same bytes.
        model._move_missing_keys_from_meta_to_device(excused, None, None, None)
        model.initialize_weights()
    return {key: one for key, one in model.state_dict().items() if key in excused and not one.is_meta}
