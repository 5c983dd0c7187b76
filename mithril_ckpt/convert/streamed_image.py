"""A state's image that is never in memory as a whole. The save path makes each window of it on demand."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, cast

import numpy as np

from mithril_ckpt._native import crc32c
from mithril_ckpt.convert.mapped_files import MappedFiles
from mithril_ckpt.convert.open_step import Advance
from mithril_ckpt.format.byte_runs import Crcs
from mithril_ckpt.format.manifest import Box
from mithril_ckpt.format.models import ModelDescription
from mithril_ckpt.format.pieces import Receipt, SnapshotId
from mithril_ckpt.snapshot.copier import Copier
from mithril_ckpt.state.batches import BatchLayout, Stored
from mithril_ckpt.state.capture import Capturer
from mithril_ckpt.state.place import Place
from mithril_ckpt.tiers.tier import Scratch


class StreamedImage:
    """A `Reader` of one rank's piece, once `describe` has given its `manifest`. Any thread may read."""

    def __init__(
        self,
        state: Mapping[Any, Any],
        files: MappedFiles,
        rank: int = 0,
        ranks: int = 1,
        manifest: bytes = b"",
    ) -> None:
        self._rank, self._ranks = rank, ranks
        self._capture = Capturer(Place(tuple(range(ranks)), rank), overlap=False).capture(state)
        self._batch = batch = self._capture.eager  # Without overlap and guesses, that is all of the image.
        places = enumerate(zip(batch.offsets.tolist(), batch.sizes.tolist(), strict=True))
        stored = [Stored(index, None, Box((), (), offset), nbytes) for index, (offset, nbytes) in places]
        self._layout = BatchLayout(stored, batch.start, batch.stop)
        self._files, self._copier, self._scratch, self._manifest = files, Copier(), Scratch(), manifest

    def describe(self, step: int, advance: Advance, models: Sequence[ModelDescription] = ()) -> Receipt:
        """The first pass, for the checksums. The receipt names no run yet."""
        geometry, crcs = self._capture.geometry, list[Crcs]()
        for start in range(0, geometry.image_bytes, geometry.chunk_bytes):
            crcs.append(self._fill(self._scratch.take(geometry.chunk_bytes), start))
            advance(geometry.chunk_bytes, geometry.image_bytes)
        self._capture.models = list(models)
        described = self._capture.describe(cast(memoryview, self), np.concatenate(crcs))
        self._manifest = manifest = described.manifest
        fields = geometry, len(manifest), crc32c(manifest), described.outline, described.balance
        snapshot = SnapshotId(1, 0, step)
        return Receipt("0" * 32, snapshot, self._rank, self._ranks, *fields, not_finite=described.not_finite)

    def manifest(self) -> bytes:
        return self._manifest

    def stream(self, start: int, stop: int) -> Iterator[memoryview]:
        self._fill(memory := self._scratch.take(stop - start), start)
        yield memory

    def part_names(self) -> list[str]:
        return []

    def close(self) -> None:
        self._copier.close()

    def __getitem__(self, span: slice) -> memoryview:
        """For `Capture.describe`, which looks again at optimizer state that may have begun at infinity."""
        block_bytes = self._capture.geometry.block_bytes
        start, stop = span.start - span.start % block_bytes, span.stop + -span.stop % block_bytes
        return next(self.stream(start, stop))[span.start - start : span.stop - start]

    def _fill(self, memory: memoryview, start: int) -> Crcs:
        """With the image's whole blocks from `start` on. Returns their checksums."""
        batch, stop, block_bytes = self._batch, start + len(memory), self._capture.geometry.block_bytes
        crcs, rows = np.empty(len(memory) // block_bytes, np.uint32), self._layout.touching(start, stop)
        with self._files.lock, ExitStack() as reads:
            for row in rows:
                one = self._layout.stored[row]
                low, high = max(start - one.box.position, 0), min(stop - one.box.position, one.nbytes)
                reads.enter_context(self._files.reading(batch.tensors[row], low, high))
            window = self._layout.window(batch.tensors, start, stop)
            if batch.limits is not None and batch.flags is not None:
                window.limits = batch.limits[rows.start : rows.stop]
                window.flags = batch.flags[rows.start : rows.stop]
            self._copier.start(window, memory, block_bytes, crcs, background=False).wait()
        return crcs
