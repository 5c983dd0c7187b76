"""The tokenizers in a root. Each is stored once, named by its content, and nothing ever deletes one."""

from mithril_ckpt.errors import Damaged
from mithril_ckpt.format import paths, records
from mithril_ckpt.format.models import MAX_TOKENIZER_BYTES, tokenizer_name
from mithril_ckpt.storage.store import Store, is_temporary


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
    """Its bytes are sent only if they are missing or damaged. Returns its name."""
    folder = paths.tokenizer_folder(name := tokenizer_name(packed))
    store.put(f"{paths.TOKENIZERS}/{paths.NODE}", records.EMPTY_GROUP)
    store.put(f"{folder}/{paths.NODE}", records.encode_bytes(len(packed)))
    try:
        read_tokenizer(store, name)
    except Damaged:
        store.put(f"{folder}/c/0", packed)
    else:
        store.sync(f"{folder}/c")  # Its writer may have died before that.
    store.delete(filter(is_temporary, store.walk(paths.TOKENIZERS)))  # A live writer retries.
    return name
