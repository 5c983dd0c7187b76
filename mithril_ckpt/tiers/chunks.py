"""An image's bytes to and from the chunks of its Zarr arrays: its own, and one for each shared part."""

import threading
from collections.abc import Callable, Iterator

from mithril_ckpt.errors import Damaged
from mithril_ckpt.format import paths, records
from mithril_ckpt.format.pieces import Area, Receipt
from mithril_ckpt.storage.store import Store
from mithril_ckpt.tiers.tier import Reader, Scratch, check_window, checked_crcs, reading

_reading = Scratch()


class ChunkCopy:
    """One attempt to copy a piece from `source`, which lies in `where`. Several threads may work on it."""

    def __init__(
        self, store: Store, receipt: Receipt, source: Reader, where: str, progress: Callable[[int], None]
    ) -> None:
        self._store, self.receipt, self._source, self._where = store, receipt, source, where
        with reading():
            self.manifest = source.manifest()
        self._crcs, self._scratch = checked_crcs(self.manifest, receipt, where), Scratch()
        self._progress, self._done, self._counting = progress, 0, threading.Lock()

    def stage(self, folder: str, area: Area, index: int) -> None:
        start = area.chunk_starts[index]
        with reading():
            chunk = self._read_chunk(start, area.chunk_bytes)
        check_window(chunk, start, self._crcs, self.receipt, self._where)
        self._store.stage(f"{folder}/c/{index}", chunk)
        self.count()

    def is_stored(self, folder: str, area: Area, start: int, stop: int) -> bool:
        """Whether the array in `folder` holds these bytes of the image, by their checksums."""
        try:
            for window in _stream(self._store, folder, area, start, stop, self.receipt.geometry.block_bytes):
                check_window(window, start, self._crcs, self.receipt, folder)
                start += len(window)
        except Damaged:
            return False
        return True

    def count(self) -> None:
        """One more chunk is done."""
        with self._counting:
            self._done += 1
            self._progress(self._done)

    def count_earlier(self, chunks: int) -> None:
        """So that getting further than the last attempt shows as progress."""
        self._done += chunks

    def _read_chunk(self, start: int, nbytes: int) -> memoryview:
        """One chunk in one buffer; without a copy when the source has it in one window."""
        filled = 0
        for window in self._source.stream(start, start + nbytes):
            if len(window) == nbytes:
                return window
            self._scratch.take(nbytes)[filled : filled + len(window)] = window
            filled += len(window)
        return self._scratch.take(nbytes)


class StoreReader:
    """A piece in a store. Any thread may read it."""

    def __init__(self, store: Store, receipt: Receipt) -> None:
        self._store, self._receipt, self._areas = store, receipt, receipt.areas
        self._folder = paths.piece_folder(receipt.snapshot, receipt.rank)
        self._shared: tuple[str, ...] = ()

    def manifest(self) -> bytes:
        return self._get("manifest.json", self._receipt.manifest_bytes)

    def part_folders(self) -> tuple[str, ...]:
        """Their names in the group of shared parts. Only the record beside the piece has them."""
        if self._receipt.parts and not self._shared:
            where = f"{self._store.url}/{self._folder}/{paths.NODE}"
            data = self._get(paths.NODE, records.max_bytes(Receipt))
            if records.decode(data, Receipt, where) != self._receipt:
                raise Damaged(f"{where} is the record of another piece")
            if len(shared := records.decode(data, records.PartsUsed, where).shared) != len(
                self._receipt.parts
            ):
                raise Damaged(f"{where} does not name each of its shared parts")
            self._shared = shared
        return self._shared

    def part_names(self) -> list[str]:
        return list(map(paths.name_in, self.part_folders()))

    def stream(self, start: int, stop: int) -> Iterator[memoryview]:
        for number, area in enumerate(self._areas):
            if (low := max(start, area.start)) < (high := min(stop, area.stop)):
                folder = paths.part_folder(self.part_folders()[number - 1]) if number else self._folder
                yield from _stream(self._store, folder, area, low, high, self._receipt.geometry.block_bytes)

    def close(self) -> None:
        pass

    def _get(self, name: str, max_bytes: int) -> bytes:
        try:
            return self._store.get(f"{self._folder}/{name}", max_bytes)
        except FileNotFoundError:
            raise Damaged(f"{self._store.url}/{self._folder}/{name} is missing") from None


def _stream(
    store: Store, folder: str, area: Area, start: int, stop: int, block_bytes: int
) -> Iterator[memoryview]:
    while start < stop:
        index, offset = divmod(start - area.start, area.chunk_bytes)
        nbytes = min(stop - start, area.chunk_bytes - offset)
        key, scratch = f"{folder}/c/{index}", _reading.take(area.chunk_bytes)[:nbytes]
        try:
            yield from store.stream(key, offset, scratch, block_bytes)
        except FileNotFoundError:
            raise Damaged(f"{store.url}/{key} is missing") from None
        start += nbytes
