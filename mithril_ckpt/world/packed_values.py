"""Values of any size in a c10d store."""

import zlib
from collections.abc import Mapping
from typing import Any

_PART_BYTES = 4 << 20  # TCPStore refuses values over 8 MiB.
_KEYS_AT_ONCE = 4096


class PackedValues:
    """Each is compressed, and split among several keys if it is still too large."""

    def __init__(self, store: Any) -> None:
        self.store = store

    def put(self, key: str, data: bytes) -> None:
        self.put_all({key: data})

    def put_all(self, values: Mapping[str, bytes]) -> None:
        heads = []
        for key, data in values.items():
            packed = zlib.compress(data, 1)
            parts = [packed[start : start + _PART_BYTES] for start in range(0, len(packed), _PART_BYTES)]
            for index, part in enumerate(parts[1:], 1):
                self.store.set(f"{key}+{index}", part)
            heads.append((key, len(parts).to_bytes(2, "little") + parts[0]))
        for first in range(0, len(heads), _KEYS_AT_ONCE):
            self.store.multi_set(*map(list, zip(*heads[first : first + _KEYS_AT_ONCE], strict=True)))

    def peek(self, key: str) -> bytes | None:
        head = self.store.peek(key)
        return None if head is None else self._whole(key, head)

    def has(self, key: str) -> bool:
        return bool(self.store.check([key]))

    def get(self, key: str) -> bytes:
        return self._whole(key, self.store.get(key))

    def delete(self, key: str) -> None:
        index = 1
        while self.has(f"{key}+{index}"):  # A FileStore claims to have deleted keys that it never had.
            self.store.delete_key(f"{key}+{index}")
            index += 1
        self.store.delete_key(key)

    def _whole(self, key: str, head: bytes) -> bytes:
        rest = (self.store.get(f"{key}+{index}") for index in range(1, int.from_bytes(head[:2], "little")))
        return zlib.decompress(b"".join([head[2:], *rest]))
