"""Verified access to one snapshot's pieces: what one source cannot give, the next is asked for. No torch."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from msgspec import Raw, json

from mithril_ckpt.errors import Damaged, StorageError
from mithril_ckpt.format.boxes import Span
from mithril_ckpt.format.manifest import Manifest
from mithril_ckpt.restore.catalog import Choice
from mithril_ckpt.restore.sources import Sources
from mithril_ckpt.tiers.tier import (
    ReadableTier,
    Reader,
    RootFailed,
    Unreachable,
    checked_manifest,
    fitting_manifest,
)
from mithril_ckpt.wire.messages import TierName

T = TypeVar("T")
Consume = Callable[[memoryview, int], list[int]]
"""Takes a window and its position in the image; returns the blocks in it that failed their checksum."""


@dataclass
class _Source:
    name: TierName
    tier: ReadableTier
    reader: Reader | None = None
    unusable: Exception | None = None


_Faults = list[tuple[_Source, Exception]]


class Pieces:
    """Owns the open readers and the decoded manifests of one snapshot. Thread-safe, except for `close`.

    `shared` may supply a rank's manifest without a read from any tier.
    """

    def __init__(
        self, sources: Sources, choice: Choice, shared: Callable[[int], bytes | None] = lambda rank: None
    ) -> None:
        self.choice = choice
        self.bytes_by_tier: Counter[str] = Counter()
        self.detours: dict[str, str] = {}  # By place, the first fault that another source made up for.
        self._all, self._shared = sources, shared
        self._sources: dict[int, list[_Source]] = {}
        self._locks: dict[int, threading.Lock] = {}
        self._manifest_bytes: dict[int, bytes] = {}
        self._manifests: dict[int, Manifest] = {}
        self._excerpts: dict[int, Manifest] = {}
        self._counting = threading.Lock()

    def manifest(self, rank: int) -> Manifest:
        if rank not in self._manifests:
            self._manifests[rank] = fitting_manifest(self.manifest_bytes(rank), self.choice.receipts[rank])
        return self._manifests[rank]

    def excerpt(self, rank: int) -> Manifest:
        """The manifest, perhaps without the entries that have no boxes. One writer of many has few others."""
        if rank not in self._manifests and rank not in self._excerpts:
            data = self.manifest_bytes(rank)
            try:
                self._excerpts[rank] = fitting_manifest(_with_boxes_only(data), self.choice.receipts[rank])
            except (Damaged, KeyError, ValueError, RecursionError):
                return self.manifest(rank)  # Which says what is wrong.
        return self._manifests.get(rank) or self._excerpts[rank]

    def manifest_bytes(self, rank: int) -> bytes:
        if rank not in self._manifest_bytes:
            if data := self._shared(rank):
                checked_manifest(data, self.choice.receipts[rank], "the store")
            else:
                data = self._retrying(rank, partial(self._fetch_manifest, rank))
            self._manifest_bytes[rank] = data
        return self._manifest_bytes[rank]

    def read_threads(self, rank: int) -> int:
        return self._sources_of(rank)[0].tier.read_threads

    def read(self, rank: int, span: Span, consume: Consume) -> None:
        """Pass every block of the span to `consume` until it has accepted each one."""
        self._retrying(rank, partial(self._read, rank, [span], consume))

    def _read(self, rank: int, wanted: list[Span], consume: Consume) -> None:
        """Leaves in `wanted` what no source gave."""
        block_bytes = self.choice.receipts[rank].geometry.block_bytes
        faults: _Faults = []
        for source, reader in self._readers(rank, faults):
            left: list[Span] = []
            for start, stop in wanted:
                try:
                    for window in reader.stream(start, stop):
                        bad = consume(window, start)
                        left += [(block * block_bytes, (block + 1) * block_bytes) for block in bad]
                        if bad:
                            faults.append((source, Damaged(f"block {bad[0]} does not match its checksum")))
                        with self._counting:
                            self.bytes_by_tier[source.name] += len(window) - len(bad) * block_bytes
                        start += len(window)
                except (Damaged, StorageError) as error:
                    left.append((start, stop))
                    faults.append((source, error))
                    if isinstance(error, StorageError):
                        source.unusable = error
            wanted[:] = _joined(left)
            if not wanted:
                return self._note_detours(rank, faults)
        raise self._exhausted(rank, faults)

    def open(self, rank: int) -> Iterator[tuple[Reader, str]]:
        """Each usable source of a piece in turn, unverified, with its place; then an outage's error."""
        faults: _Faults = []
        yield from ((reader, source.tier.where) for source, reader in self._readers(rank, faults))
        for _, error in faults:
            silent = isinstance(error, Unreachable) and not self._all.others_may_be_dead
            if silent or isinstance(error, RootFailed):
                raise error

    def close(self) -> None:
        for sources in self._sources.values():
            for source in sources:
                if source.reader:
                    source.reader.close()
        self._sources = {}

    def _fetch_manifest(self, rank: int) -> bytes:
        faults: _Faults = []
        for source, reader in self._readers(rank, faults):
            try:
                data = checked_manifest(reader.manifest(), self.choice.receipts[rank], source.tier.where)
            except (Damaged, StorageError) as error:
                faults.append((source, error))
            else:
                self._note_detours(rank, faults)
                return data
        raise self._exhausted(rank, faults)

    def _retrying(self, rank: int, attempt: Callable[[], T]) -> T:
        def afresh() -> T:
            try:
                return attempt()
            except Unreachable:
                for source in self._sources_of(rank):
                    if isinstance(source.unusable, Unreachable):
                        source.unusable = None
                raise

        try:
            return self._all.insist(afresh)
        except Unreachable as error:
            if self._all.others_may_be_dead:
                raise Damaged(f"no good copy of {self.choice.receipts[rank]}: {error}") from None
            raise

    def _sources_of(self, rank: int) -> list[_Source]:
        if rank not in self._sources:
            tiers = self._all.cheapest_first(self.choice.holders[rank], self.choice.receipts[rank].run)
            self._sources.setdefault(rank, [_Source(name, tier) for name, tier in tiers])
        return self._sources[rank]

    def _readers(self, rank: int, faults: _Faults) -> Iterator[tuple[_Source, Reader]]:
        for source in self._sources_of(rank):
            with self._locks.setdefault(rank, threading.Lock()):
                fault = source.unusable
                if not source.reader and not fault:
                    try:
                        source.reader = source.tier.open(self.choice.receipts[rank])
                    except (Damaged, StorageError) as error:
                        fault = source.unusable = error
            if fault:
                faults.append((source, fault))
            elif source.reader:
                yield source, source.reader

    def _note_detours(self, rank: int, faults: _Faults) -> None:
        for source, error in faults:
            if self._all.guest and source.name != "remote":
                continue  # The job has moved on, and reused the slot or deleted the step.
            where = source.tier.where
            self.detours.setdefault(where, f"{self.choice.receipts[rank]} in {where}: {error}")

    def _exhausted(self, rank: int, faults: _Faults) -> Exception:
        # Behind a silent agent or a failing root the step may be intact: going back would lose work.
        for source, error in reversed(faults):
            if isinstance(error, StorageError if source.name == "remote" else (Unreachable, RootFailed)):
                return error
        causes = {source.tier.where: error for source, error in reversed(faults)}
        told = "; ".join(f"in {where}, {error}" for where, error in reversed(causes.items()))
        return Damaged(f"no good copy of {self.choice.receipts[rank]}: {told}")


def _with_boxes_only(manifest: bytes) -> bytes:
    fields = json.decode(manifest, type=dict[str, Raw])
    entries = json.decode(fields["entries"], type=list[Raw])
    entries = [entry for entry in entries if b'"boxes":[[' in bytes(entry)]
    return json.encode({**fields, "entries": entries, "contents": []})


def _joined(spans: list[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, stop in spans:
        if joined and joined[-1][1] == start:
            start = joined.pop()[0]
        joined.append((start, stop))
    return joined
