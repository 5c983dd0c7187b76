"""The tokenizers in a root. Each is stored once, named by its content, and nothing ever deletes one."""

from contextlib import suppress

from mithril_ckpt.errors import Damaged
from mithril_ckpt.format import paths, records
from mithril_ckpt.format.models import MAX_TOKENIZER_BYTES, tokenizer_name
from mithril_ckpt.storage.store import Store


def tokenizer_names(store: Store) -> list[str]:
    return list(filter(paths.is_tokenizer, store.children(paths.TOKENIZERS)))


def read_tokenizer(store: Store, name: str) -> bytes:
    key = f"{paths.tokenizer_folder(name)}/c/0"
    try:
        packed = store.get(key, MAX_TOKENIZER_BYTES)
    except FileNotFoundError:
        raise Damaged(f"{store.url}/{key} is missing") from None
    if tokenizer_name(packed) != name:
        raise Damaged(f"{store.url}/{key} does not match its checksum")
    return packed


def write_tokenizer(store: Store, packed: bytes) -> str:
    """Unless it is there and whole. Returns its name."""
    folder = paths.tokenizer_folder(name := tokenizer_name(packed))
    with suppress(Damaged):
        read_tokenizer(store, name)
        return name
    store.put(f"{paths.TOKENIZERS}/{paths.NODE}", records.EMPTY_GROUP)
    store.put(f"{folder}/{paths.NODE}", records.encode_bytes(len(packed)))
    store.put(f"{folder}/c/0", packed)
    return name
