"""Shared parts in a store: written once, checked before each use, and deleted with their last step.

Any number of writers and deleters may work at once, on any machines, with no lock between them:

    A writer                                      A deleter
    puts a *use* in its piece's folder            posts a notice in the part's folder
    then looks for a notice                       then looks for uses
    and with none, writes what the part lacks     and with none, deletes the part, and its notice last

So at least one of the two sees the other. A writer that sees a notice does not wait, for that deleter may
have died: it stores the part in a second folder. A use goes only with its step, and after the step's receipt.

One bad chunk would spoil every step that needs it, so a writer reads a part back, and replaces what is wrong:

    When                                                          It reads
    At its first use in an epoch, or after `mark_damaged`         All of it
    A chunk's file has been written to since it was last read     That chunk
    At every other use                                            The next of its `slices_of`
"""

from contextlib import suppress
from dataclasses import dataclass, field

from mithril_ckpt.errors import StorageError
from mithril_ckpt.format import paths, records
from mithril_ckpt.format.pieces import Area, SnapshotId
from mithril_ckpt.storage.parallel import in_parallel
from mithril_ckpt.storage.retry import DiskFull
from mithril_ckpt.storage.store import Store, final_name, is_temporary, nothing_in
from mithril_ckpt.tiers.chunks import ChunkCopy
from mithril_ckpt.tiers.held_parts import slices_of
from mithril_ckpt.tiers.notices import Notices

_FOLDERS_PER_PART = 100
_REMEMBERED = 256
_JUST_WRITTEN = object()  # In place of a stamp.


@dataclass
class _Known:
    """What this writer knows of one stored part."""

    part: str  # Its folder's name.
    epoch: int
    good: dict[int, object] = field(default_factory=dict)  # Chunks, with their stamps.
    bad: set[int] = field(default_factory=set)
    unsynced: set[int] = field(default_factory=set)
    finished: bool = False  # This writer has synced it and written its record since it last changed.
    uses: int = 0


class StoredParts:
    """Owns what is known of a store's parts. One thread at a time may `share`, and any may do the rest."""

    def __init__(self, store: Store, notices: Notices) -> None:
        self._store, self._notices = store, notices
        self._known: dict[str, _Known] = {}  # By name, the last used last.

    def share(self, copy: ChunkCopy, number: int, name: str) -> str:
        """Make a piece's part durable, for as long as the piece is here. Returns its folder's name."""
        receipt, known = copy.receipt, self._known.get(name)
        others = (f"{name}-{count}" if count else name for count in range(_FOLDERS_PER_PART))
        for part in dict.fromkeys([known.part if known else name, *others]):
            self._store.put(paths.use(receipt.snapshot, receipt.rank, part), part.encode())
            names = self._store.children(paths.part_folder(part))
            if not any(map(paths.is_notice, names)) or self._take_down_notices(part):
                break
        else:
            raise StorageError(f"every copy of a shared part in {self._store.url} is being deleted")
        if (
            not known
            or known.part != part
            or known.epoch < receipt.snapshot.epoch
            or paths.DAMAGE_MARK in names
        ):
            known = _Known(part, receipt.snapshot.epoch)
        self._remember(name, known)
        folder = paths.part_folder(part)
        if paths.DAMAGE_MARK in names:
            self._store.delete([f"{folder}/{paths.DAMAGE_MARK}"])
        # A delete whose notice has become void may have taken the record since that listing.
        known.finished &= paths.NODE in names and not any(map(paths.is_notice, names))
        self._mend(copy, receipt.areas[1 + number], known)
        if not known.finished:
            self._finish(known, records.encode_part(receipt.parts[number], name))
        known.uses += 1
        return part

    def seems_whole(self, part: str) -> bool:
        """Without reading it."""
        names = self._store.children(paths.part_folder(part))
        return paths.NODE in names and paths.DAMAGE_MARK not in names

    def mark_damaged(self, part: str) -> None:
        """Have the next writer that needs it read all of it back. A reader may lack the right to."""
        with suppress(StorageError):
            if self._store.children(paths.part_folder(part)):
                self._store.put(f"{paths.part_folder(part)}/{paths.DAMAGE_MARK}", b"{}")

    def stored(self) -> set[str]:
        return set(filter(paths.is_part, self._store.children(paths.SHARED)))

    def unused(self, parts: set[str]) -> set[str]:
        """Those that no step holds on to. Newest first, since that usually needs them all."""
        names = self._store.children(paths.SNAPSHOTS) if parts else []
        for snapshot in sorted(filter(None, map(paths.parse_snapshot, names)), reverse=True):
            if not (parts := parts.difference(map(paths.parse_use, self._walk_step(snapshot)))):
                break
        return parts

    def sweep(self) -> list[str]:
        if not (doomed := self.unused(self.stored())):
            return []
        with self._notices.of_a_delete(sorted(doomed)) as notices:
            try:
                posted = in_parallel(self._post, list(notices.values()), self._store.concurrency)
                doomed = self.unused({part for part, stands in zip(notices, posted, strict=True) if stands})
            except StorageError:
                with suppress(StorageError):
                    self._store.delete(notices.values())
                raise
            if spared := [notice for part, notice in notices.items() if part not in doomed]:
                self._store.delete(spared)
            in_parallel(self._delete, sorted(doomed), self._store.concurrency)
            self._store.delete(notices[part] for part in doomed)
        return sorted(doomed)

    def _walk_step(self, snapshot: SnapshotId) -> list[str]:
        return self._store.walk(paths.snapshot_folder(snapshot))

    def _remember(self, name: str, known: _Known) -> None:
        self._known.pop(name, None)
        self._known[name] = known
        for old in list(self._known)[:-_REMEMBERED]:
            del self._known[old]

    def _take_down_notices(self, part: str) -> bool:
        """Those of deletes that are over. False if one still stands."""
        notices = list(filter(paths.is_notice_key, self._store.walk(paths.part_folder(part))))
        self._store.delete(void := list(filter(self._notices.is_void, notices)))
        return len(void) == len(notices)

    def _mend(self, copy: ChunkCopy, area: Area, known: _Known) -> None:
        """Write the chunks that are missing or wrong. After a failure, the next call goes on from there."""
        folder, starts = paths.part_folder(known.part), area.chunk_starts
        stamps = self._store.stamps(f"{folder}/c")
        known.good = {
            index: stamps[str(index)]
            for index, stamp in known.good.items()
            if str(index) in stamps and stamp in (_JUST_WRITTEN, stamps[str(index)])
        }
        if known.uses:
            slices = slices_of(area.nbytes)
            start, stop = (area.start + at for at in slices[known.uses % len(slices)])
            if not copy.is_stored(folder, area, start, stop):
                known.good.clear()  # Damage seldom comes alone.

        def settle(index: int) -> None:
            start, is_there = starts[index], str(index) in stamps and index not in known.bad
            if is_there and copy.is_stored(folder, area, start, start + area.chunk_bytes):
                known.good[index] = stamps[str(index)]
                return copy.count()
            known.finished = False
            copy.stage(folder, area, index)
            known.good[index] = _JUST_WRITTEN
            known.unsynced.add(index)
            known.bad.discard(index)

        copy.count_earlier(len(known.good))
        in_parallel(
            settle, [at for at in range(len(starts)) if at not in known.good], self._store.concurrency
        )

    def _finish(self, known: _Known, record: bytes) -> None:
        folder = paths.part_folder(known.part)
        try:
            self._store.sync(f"{folder}/c")
        except StorageError:  # The kernel reports a lost write only once.
            known.bad |= known.unsynced
            known.good = {index: stamp for index, stamp in known.good.items() if index not in known.bad}
            raise
        known.unsynced.clear()
        stamps = self._store.stamps(f"{folder}/c")
        known.good = {i: stamps.get(str(i)) if s is _JUST_WRITTEN else s for i, s in known.good.items()}
        self._store.create(f"{paths.SHARED}/{paths.NODE}", records.EMPTY_GROUP)
        self._store.put(f"{folder}/{paths.NODE}", record)
        self._store.delete(filter(is_temporary, self._store.walk(folder)))  # A live writer starts again.
        known.finished = True

    def _post(self, notice: str) -> bool:
        with suppress(DiskFull):  # A later sweep will find room.
            self._store.put(notice, b"{}")
            return True
        return False

    def _delete(self, part: str) -> None:
        folder = paths.part_folder(part)
        keys = [
            k for k in self._store.walk(folder) if paths.written_in_part(final_name(k)[len(folder) + 1 :])
        ]
        notices = set(filter(paths.is_notice_key, keys))
        self._store.delete([f"{folder}/{paths.NODE}"])
        # A crash can leave folders that hold nothing, which no walk shows.
        empty = [nothing_in(f"{folder}/{name}") for name in self._store.children(folder) if _is_ours(name)]
        self._store.delete([*sorted({*keys} - notices), *filter(self._notices.is_void, notices), *empty])


def _is_ours(folder_in_part: str) -> bool:
    return folder_in_part == "c" or paths.is_notice(folder_in_part)
