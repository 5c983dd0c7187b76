"""The tokenizer of a Hugging Face folder: the one that was asked for, the run's, or the model's own."""

from pathlib import Path
from typing import Any

from mithril_ckpt.convert.hf_description import cause_of
from mithril_ckpt.convert.open_step import OpenStep
from mithril_ckpt.errors import Damaged, InvalidArgument, warn
from mithril_ckpt.format.models import ModelDescription, unpack_tokenizer
from mithril_ckpt.save.models import files_of
from mithril_ckpt.tiers.tokenizers import read_tokenizer, tokenizer_names

_FAST = "tokenizer.json"
_CURE = "Name its folder or hub id with --tokenizer."


def tokenizer_files(
    step: OpenStep, model: ModelDescription, asked: str | None, homes: list[str], vocabulary: int, trust: bool
) -> dict[str, bytes]:
    """`homes` are the folders or hub ids to look in last. `vocabulary` is the model's size, or 0."""
    if asked is not None:
        try:
            return files_of(load_tokenizer(str(Path(asked).expanduser()), trust))
        except Exception as error:
            raise InvalidArgument(f"--tokenizer {asked} cannot be loaded: {cause_of(error)}") from None
    if files := _of_run(step, model):
        return files
    reason = "the model has no name or path"
    for home in homes:
        try:
            files = files_of(load_tokenizer(home, trust))
        except Exception as error:
            reason = f"that of {home} cannot be loaded ({cause_of(error)})"
            continue
        if vocabulary and _published_vocabulary(home) not in (None, vocabulary):
            warn(
                f"the run has no tokenizer, so that of {home} is taken. The model's embeddings were resized, "
                f"so it may lack tokens that the script added. {_CURE}"
            )
        return files
    warn(f"the export has no tokenizer: the run has none, and {reason}. {_CURE}")
    return {}


def write_files(files: dict[str, bytes], draft: Path) -> None:
    """Beside what is there. The names are the run's, so none is trusted to stay inside the folder."""
    for name, data in files.items():
        parts = name.split("/")
        if "\0" in name or {"", ".", ".."}.intersection(parts):
            raise Damaged(f"the run's tokenizer has a file named {name!r}, which is not inside a folder")
        file = draft.joinpath(*parts)
        if file.exists() or parts[0] in ("config.json", "adapter_config.json", "model.safetensors"):
            raise Damaged(f"the run's tokenizer has a file named {name!r}, which is the model's. {_CURE}")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)


def _of_run(step: OpenStep, model: ModelDescription) -> dict[str, bytes]:
    name, store = model.tokenizer, step.root.store
    # A loop that goes on from an import or from a Trainer's step names none.
    if not any(one.tokenizer for one in step.models) and len(names := tokenizer_names(store)) == 1:
        name = names[0]
        warn(f"{step.snapshot} names no tokenizer, so the one of the run's other steps is taken")
    try:
        return unpack_tokenizer(read_tokenizer(store, name)) if name else {}
    except Damaged as error:
        raise Damaged(f"the run's tokenizer cannot be read: {error}. {_CURE}") from None


def load_tokenizer(name: str, trust: bool) -> Any:
    from transformers import AutoProcessor, AutoTokenizer
    from transformers.utils import cached_file

    try:
        found = AutoProcessor.from_pretrained(name, trust_remote_code=trust)
    except Exception:
        found = AutoTokenizer.from_pretrained(name, trust_remote_code=trust)
    # From a config alone, Transformers makes a tokenizer that knows no word.
    own = list(getattr(found, "vocab_files_names", {}).values())
    files = (cached_file(name, one, _raise_exceptions_for_missing_entries=False) for one in (*own, _FAST))
    if own and not any(files):
        raise ValueError("it has no tokenizer's files")
    return found


def _published_vocabulary(name: str) -> int | None:
    from transformers import PreTrainedConfig

    try:
        fields, _ = PreTrainedConfig.get_config_dict(name)
    except OSError:
        return None
    size: int | None = (fields.get("text_config") or fields).get("vocab_size")
    return size
