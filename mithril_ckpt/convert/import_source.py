"""Reads the source of `mithril import`: as it is stored, or as Hugging Face's loaders would read it."""

from pathlib import Path

from msgspec import structs

from mithril_ckpt.convert import hf_import, hf_import_adapter, hf_import_trainer
from mithril_ckpt.convert.importing import Source, read_foreign
from mithril_ckpt.convert.mapped_files import MappedFiles
from mithril_ckpt.errors import InvalidArgument, warn
from mithril_ckpt.format.models import tokenizer_name


def read_source(
    source: Path,
    files: MappedFiles,
    step: int | None,
    key: str | None,
    strip_prefix: str,
    architecture: str | None,
    as_stored: bool,
    trust_pickle: bool,
) -> Source:
    """The arguments are the command's. Whoever gives `strip_prefix` has seen to the names already."""
    is_folder = source.is_dir() and not (source / ".metadata").is_file()
    is_model = is_folder and hf_import.is_model(source)
    adapter = hf_import_adapter.weights_in(source) if is_folder else None
    is_trainers = is_folder and hf_import_trainer.is_trainers(source)
    converts = not (as_stored or strip_prefix)
    if architecture and not (converts and (is_model or adapter)):
        raise InvalidArgument(
            "--architecture needs a folder with a Transformers config.json or a PEFT adapter, and goes with "
            "neither --as-stored nor --strip-prefix"
        )
    if is_trainers:
        hf_import_trainer.check_has_weights(source)
    kind, state = read_foreign(
        adapter or source, key=key, strip_prefix=strip_prefix, trust_pickle=trust_pickle, files=files
    )
    found = Source(kind, [state], step or 0)
    if converts and (adapter or is_model) and (top := "model" if key is None else key) in state:
        convert = hf_import_adapter.converted if adapter else hf_import.converted
        state[top], description = convert(source, state[top], architecture, files)
        if description:
            found.tokenizers = [packed] if (packed := hf_import.tokenizer_in(source)) else []
            name = tokenizer_name(packed) if packed else None
            found.models = [structs.replace(description, path=(top,), tokenizer=name)]
    if is_trainers:
        counters = hf_import_trainer.counters_in(source) if converts and key is None else None
        if counters and step in (None, counters["global_step"]):
            found.states = hf_import_trainer.states_of(source, state, counters, files)
            found.step = counters["global_step"]
        else:
            warn(
                f"only the weights of {source} are imported, and not its optimizer, scheduler, counters or "
                "random generators. To resume it, leave out --step, --key, --strip-prefix and --as-stored."
            )
    return found
