"""Keeps with each step what `mithril export --format hf` needs to know of its models. Only rank 0 does."""

import os
import tempfile
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path as FilePath
from typing import Any

from msgspec import structs

from mithril_ckpt.errors import warn
from mithril_ckpt.format.models import ModelDescription, pack_tokenizer, tokenizer_name
from mithril_ckpt.format.tree import Path
from mithril_ckpt.state.capture import Capture
from mithril_ckpt.state.hf_models import LiveModel, find_models, without_hub_tokens
from mithril_ckpt.threads import background
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.tiers.tokenizers import write_tokenizer


class ModelRecorder:
    """Owns where the state's models are, and which tokenizers the root has. It is the training thread's."""

    def __init__(self, root: Root) -> None:
        self.tokenizers: dict[Path, Any] = {}  # From an adapter, by the module's path.
        self._root, self._run, self._searched = root, "", list[Any]()
        self._models: list[LiveModel] = []
        self._packed: dict[Path, _PackedTokenizer] = {}
        self._uploads: dict[str, _Upload] = {}  # By the tokenizer's name.

    def describe(self, capture: Capture, run: str) -> list[ModelDescription]:
        """Call it once the root holds the claim. It never waits for the root."""
        modules = capture.modules
        searched = [capture.parameter_names, *map(weakref.ref, modules.values())]
        if searched != self._searched:
            self._models = [model for path, module in modules.items() for model in find_models(module, path)]
            self._searched = searched
        if run != self._run:
            self._run, self._packed, self._uploads = run, {}, {}
        described = []
        for model in self._models:
            description, tokenizer = model.describe(), self.tokenizers.get(model.path, model.tokenizer)
            if tokenizer is not None:
                packed = self._packed.setdefault((*model.path, description.prefix), _PackedTokenizer())
                if (fresh := packed.if_changed(tokenizer)) and packed.name:
                    self._uploads.setdefault(packed.name, _Upload(self._root, fresh))
                description = structs.replace(description, tokenizer=packed.name)
            described.append(description)
        for upload in self._uploads.values():
            upload.go_on()
        return described

    def finish(self, timeout_s: float) -> None:
        """A last try for the tokenizers that the root lacks."""
        deadline_s, uploads, self._uploads = time.monotonic() + timeout_s, self._uploads, {}
        for upload in uploads.values():
            upload.finish(deadline_s)


class _PackedTokenizer:
    def __init__(self) -> None:
        self.name: str | None = None
        self._outline: object = None
        self._failures = 0

    def if_changed(self, tokenizer: Any) -> bytes | None:
        """Its bytes, when it is new or has changed. After a failure, the tries get rarer."""
        try:
            if (outline := _outline_of(tokenizer)) == self._outline:
                return None
            if self._failures.bit_count() > 1:
                self._failures += 1
                return None
            files = {name: without_hub_tokens(data) for name, data in files_of(tokenizer).items()}
            packed = pack_tokenizer(files)
        except Exception as error:
            self.name, self._outline, self._failures = None, None, self._failures + 1
            if self._failures == 1:
                warn(f"steps are saved without their tokenizer, which cannot be written: {error!r}")
            return None
        self.name, self._outline, self._failures = tokenizer_name(packed), outline, 0
        return packed


class _Upload:
    """Brings one tokenizer to the root, on a thread of its own, since the root may be slow or down."""

    def __init__(self, root: Root, packed: bytes) -> None:
        self._root, self._packed = root, packed  # The bytes go once they are stored.
        self._thread: threading.Thread | None = None
        self._error = ""

    def go_on(self) -> None:
        if not (self._thread and self._thread.is_alive()) and self._packed:
            with suppress(RuntimeError):  # Python starts no thread while it exits.
                self._thread = background("mithril tokenizer", self._write)

    def finish(self, deadline_s: float) -> None:
        for _ in range(2):  # The first try may have begun during an outage.
            self.go_on()
            if self._thread:
                self._thread.join(max(deadline_s - time.monotonic(), 0))
        if self._packed:
            warn(
                f"the root lacks the tokenizer of its steps ({self._error or 'it did not answer in time'}). "
                "Until a restart stores it, `mithril export --format hf` needs --tokenizer."
            )

    def _write(self) -> None:
        try:
            write_tokenizer(self._root.store, self._packed)
            self._packed = b""
        except Exception as error:  # The next save tries again.
            self._error = str(error)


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
