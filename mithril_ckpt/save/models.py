"""Keeps with each step what `mithril export --format hf` needs to know of its models. Only rank 0 does."""

import os
import tempfile
import weakref
from pathlib import Path as FilePath
from typing import Any

from msgspec import structs

from mithril_ckpt.errors import warn
from mithril_ckpt.format.models import ModelDescription, pack_tokenizer
from mithril_ckpt.format.tree import Path
from mithril_ckpt.state.capture import Capture
from mithril_ckpt.state.hf_models import LiveModel, find_models
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.tiers.tokenizers import write_tokenizer


class ModelRecorder:
    """Owns where the state's models are, and which tokenizers the root has. It is the training thread's."""

    def __init__(self, root: Root) -> None:
        self.tokenizers: dict[Path, Any] = {}  # From an adapter, by the module's path.
        self._root, self._run, self._searched = root, "", list[Any]()
        self._models: list[LiveModel] = []
        self._stored: dict[Path, _StoredTokenizer] = {}

    def describe(self, capture: Capture, run: str) -> list[ModelDescription]:
        """Call it once the root holds the claim."""
        modules = capture.modules
        searched = [capture.parameter_names, *map(weakref.ref, modules.values())]
        if searched != self._searched:
            self._models = [model for path, module in modules.items() for model in find_models(module, path)]
            self._searched = searched
        if run != self._run:
            self._run, self._stored = run, {}
        described = []
        for model in self._models:
            description, tokenizer = model.describe(), self.tokenizers.get(model.path, model.tokenizer)
            if tokenizer is not None:
                stored = self._stored.setdefault((*model.path, description.prefix), _StoredTokenizer())
                description = structs.replace(description, tokenizer=stored.name_of(tokenizer, self._root))
            described.append(description)
        return described


class _StoredTokenizer:
    def __init__(self) -> None:
        self._name: str | None = None
        self._outline: object = None
        self._misses = 0

    def name_of(self, tokenizer: Any, root: Root) -> str | None:
        """Stores it when it is new or has changed. After a failure, the tries get rarer."""
        try:
            if (outline := _outline_of(tokenizer)) != self._outline:
                self._name, self._misses = None, self._misses + 1
                if self._misses.bit_count() == 1:
                    self._name = write_tokenizer(root.store, pack_tokenizer(files_of(tokenizer)))
                    self._outline, self._misses = outline, 0
        except Exception as error:
            self._outline = None
            if self._misses <= 1:
                warn(f"steps are saved without their tokenizer until it can be stored: {error}")
        return self._name


def _outline_of(processor: Any) -> list[Any]:
    """What a script changes, and is quick to read. A tokenizer's other attributes include its caches."""
    tokenizer = getattr(processor, "tokenizer", processor)
    settings = ("chat_template", "padding_side", "model_max_length", "special_tokens_map")
    sizes = len(tokenizer) if hasattr(tokenizer, "__len__") else 0
    template = getattr(processor, "chat_template", None)
    return [id(processor), sizes, template, *(getattr(tokenizer, name, None) for name in settings)]


def files_of(tokenizer: Any) -> dict[str, bytes]:
    """What its `save_pretrained` writes."""
    with tempfile.TemporaryDirectory(prefix="mithril-") as folder:
        tokenizer.save_pretrained(folder)
        files = filter(FilePath.is_file, FilePath(folder).rglob("*"))
        return {os.path.relpath(file, folder): file.read_bytes() for file in files}
