"""Runs a plan's reads: only the blocks that it needs, from all saved ranks at once. No torch."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, zip_longest
from typing import Protocol

import numpy as np

from mithril_ckpt.format.boxes import Span
from mithril_ckpt.format.byte_runs import Crcs, Runs, clip
from mithril_ckpt.format.pieces import Receipt
from mithril_ckpt.restore.pieces import Pieces
from mithril_ckpt.storage.parallel import in_parallel

_RANKS_AT_ONCE = 8


class Sink(Protocol):
    """A `TensorSink`, or a stand-in that fills an array without torch."""

    def scatter(
        self, window: memoryview, window_start: int, runs: Runs, block_bytes: int, crcs: Crcs
    ) -> list[int]: ...


def spans_for(runs: Runs, receipt: Receipt) -> list[Span]:
    """The blocks that the runs touch, as spans that stay inside one chunk."""
    block_bytes, areas = receipt.geometry.block_bytes, receipt.areas
    first = runs[:, 2] // block_bytes
    last = np.maximum.accumulate(-(-(runs[:, 2] + runs[:, 3]) // block_bytes))
    gaps = np.flatnonzero(first[1:] > last[:-1])
    starts, stops = first[np.r_[0, gaps + 1]] * block_bytes, last[np.r_[gaps, len(runs) - 1]] * block_bytes
    return [
        (max(start, edge), min(stop, edge + chunk_bytes))
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)
        for low, high, chunk_bytes in areas
        for edge in range(max(low, start - (start - low) % chunk_bytes), min(stop, high), chunk_bytes)
        if start < high
    ]


class _RankReads:
    def __init__(self, pieces: Pieces, rank: int, runs: Runs, sink: Sink) -> None:
        self.rank, self._runs, self._sink = rank, runs, sink
        self._geometry = pieces.choice.receipts[rank].geometry
        self._crcs = np.frombuffer(pieces.excerpt(rank).crcs, "<u4")
        # Searched for every window, which has just emptied the cache; NumPy's own search is then slow.
        self._starts = np.ascontiguousarray(runs[:, 2]).data
        self._reach = np.maximum.accumulate(runs[:, 2] + runs[:, 3]).data
        self.spans = spans_for(runs, pieces.choice.receipts[rank])

    def consume(self, window: memoryview, start: int) -> list[int]:
        runs = self._within(start, start + len(window))
        return self._sink.scatter(window, start, runs, self._geometry.block_bytes, self._crcs)

    def _within(self, start: int, stop: int) -> Runs:
        runs = self._runs[bisect_right(self._reach, start) : bisect_left(self._starts, stop)]
        if len(runs) == 1:  # Most windows lie inside one tensor, and arrays are slow at this size.
            target, offset, position, nbytes = runs[0].tolist()
            begin, end = max(position, start), min(position + nbytes, stop)
            return np.array([[target, offset + begin - position, begin, end - begin]])
        return clip(runs, start, stop)


def _in_turns(ranks: list[_RankReads]) -> Iterator[tuple[_RankReads, Span]]:
    """A few ranks at a time: several nodes are sending at once, and connections are used again."""
    for first in range(0, len(ranks), _RANKS_AT_ONCE):
        some = ranks[first : first + _RANKS_AT_ONCE]
        turns = zip_longest(*([(rank, span) for span in rank.spans] for rank in some))
        yield from filter(None, chain.from_iterable(turns))


def transfer(
    pieces: Pieces,
    reads: Mapping[int, Runs],
    sink: Sink,
    progress: Callable[[], None] = lambda: None,
    first_rank: int = 0,
) -> None:
    """Each rank's runs are sorted by position. When this raises, the targets hold old, new and bad bytes.

    Readers of the same pieces start at different ranks, so that they do not all ask one node.
    """
    order = sorted(reads, key=lambda rank: (rank < first_rank, rank))
    ranks = [_RankReads(pieces, rank, reads[rank], sink) for rank in order if len(reads[rank])]
    if not ranks:
        return

    def read(task: tuple[_RankReads, Span]) -> None:
        rank, span = task
        pieces.read(rank.rank, span, rank.consume)
        progress()

    in_parallel(read, list(_in_turns(ranks)), max(pieces.read_threads(rank.rank) for rank in ranks))
