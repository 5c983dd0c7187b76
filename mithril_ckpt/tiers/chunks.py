"""An image's bytes to and from the chunks of its Zarr arrays: its own, and one for each shared part."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress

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
        return _is_stored(self._store, folder, area, start, stop, self._crcs, self.receipt)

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
        self._damage = ""  # Why its parts cannot be found.
        self._finding = threading.Lock()

    def manifest(self) -> bytes:
        return self._get("manifest.json", self._receipt.manifest_bytes)

    def part_folders(self) -> tuple[str, ...]:
        """Their names in the group of shared parts."""
        with self._finding:
            if self._receipt.parts and not (self._shared or self._damage):
                try:
                    self._shared = self.recorded_part_folders()
                except Damaged as error:
                    self._shared = self._search_for_parts()
                    self._damage = "" if self._shared else str(error)
        if self._damage:
            raise Damaged(self._damage)
        return self._shared

    def recorded_part_folders(self) -> tuple[str, ...]:
        """As the record beside the piece has them. A commit record does not."""
        where = f"{self._store.url}/{self._folder}/{paths.NODE}"
        data = self._get(paths.NODE, records.max_bytes(Receipt))
        if records.decode(data, Receipt, where) != self._receipt:
            raise Damaged(f"{where} is the record of another piece")
        shared = records.decode(data, records.PartsUsed, where).shared
        if len(shared) != len(self._receipt.parts):
            raise Damaged(f"{where} does not name each of its shared parts")
        return shared

    def part_names(self) -> list[str]:
        return list(map(paths.name_in, self.part_folders()))

    def stream(self, start: int, stop: int) -> Iterator[memoryview]:
        for number, area in enumerate(self._areas):
            if (low := max(start, area.start)) < (high := min(stop, area.stop)):
                folder = paths.part_folder(self.part_folders()[number - 1]) if number else self._folder
                yield from _stream(self._store, folder, area, low, high, self._receipt.geometry.block_bytes)

    def close(self) -> None:
        pass

    def _search_for_parts(self) -> tuple[str, ...]:
        """Among those that the piece holds on to, by their checksums. So a lost record loses no step."""
        store, receipt, found = self._store, self._receipt, list[str]()
        with suppress(Damaged):
            crcs, used = checked_crcs(self.manifest(), receipt, store.url), parts_used_by(store, receipt)
            for area in self._areas[1:]:
                for part in used:
                    if _is_stored(store, paths.part_folder(part), area, area.start, area.stop, crcs, receipt):
                        found.append(part)
                        break
        return tuple(found) if len(found) == len(receipt.parts) else ()

    def _get(self, name: str, max_bytes: int) -> bytes:
        try:
            return self._store.get(f"{self._folder}/{name}", max_bytes)
        except FileNotFoundError:
            raise Damaged(f"{self._store.url}/{self._folder}/{name} is missing") from None


def parts_used_by(store: Store, receipt: Receipt) -> list[str]:
    """The folders of shared parts that a piece holds on to, which may be more than its record names."""
    folder = paths.piece_folder(receipt.snapshot, receipt.rank)
    return list(filter(None, (paths.parse_use(f"{folder}/{name}") for name in store.children(folder))))


def _is_stored(
    store: Store, folder: str, area: Area, start: int, stop: int, crcs: bytes, receipt: Receipt
) -> bool:
    try:
        for window in _stream(store, folder, area, start, stop, receipt.geometry.block_bytes):
            check_window(window, start, crcs, receipt, folder)
            start += len(window)
    except Damaged:
        return False
    return True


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
