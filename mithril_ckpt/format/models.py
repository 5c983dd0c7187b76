"""What a step records of its Transformers and PEFT models. docs/reference/manifest.md specifies it."""

import hashlib
from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

from mithril_ckpt.errors import Damaged
from mithril_ckpt.format.pieces import PartName
from mithril_ckpt.format.tree import Path

MAX_TOKENIZER_BYTES = 1 << 30


class ModelDescription(Struct, omit_defaults=True):
    """Each config is the text of its JSON file. A name in here is data, and never something to import."""

    path: Annotated[Path, Meta(min_length=1)]  # Of the module in the state.
    prefix: str = ""  # What a module that holds the model adds to its keys, with the last dot.
    stock_class: str = ""  # The class of Transformers that it is, or derives from.
    own_class: str = ""  # Its class, if that is not Transformers'. Without either, the config names it.
    name_or_path: str = ""
    config: str = ""
    generation_config: str = ""
    adapters: dict[str, str] = {}  # PEFT's configs, by name.
    active_adapters: list[str] = []
    renamed: bool = False  # Transformers publishes some of the saved weights under other names.
    untied: list[str] = []  # Of an import: weights that differ from those that its class ties them to.
    tokenizer: PartName | None = None


def decode_models(data: Raw) -> list[ModelDescription]:
    try:
        return msgspec.json.decode(data, type=list[ModelDescription])
    except (ValueError, RecursionError):  # The state is whole without them.
        return []


def pack_tokenizer(files: Mapping[str, bytes]) -> bytes:
    """`files` are those that its `save_pretrained` writes, by their paths in the folder."""
    return msgspec.msgpack.encode(dict(files), order="sorted")


def tokenizer_name(packed: bytes) -> str:
    return hashlib.sha256(packed).hexdigest()


def unpack_tokenizer(packed: bytes) -> dict[str, bytes]:
    try:
        return msgspec.msgpack.decode(packed, type=dict[str, bytes])
    except ValueError as error:
        raise Damaged(f"the run's tokenizer is malformed ({error})") from None
