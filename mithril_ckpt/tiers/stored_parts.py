"""Shared parts in a store: written once, checked before each use, and deleted with their last step.

Any number of writers and deleters (`part_sweeper.py`) may work at once, on any machines, with no lock
between them:

    A writer                                      A deleter
    puts a *use* in its piece's folder            posts a notice in the part's folder
    then looks for a notice                       then looks for uses
    and with none, writes what the part lacks     and with none, deletes the part, and its notice last

So at least one of the two sees the other. A writer that sees a notice does not wait, for that deleter may
have died: it stores the part in a second folder. Its first use stays, since a rival writer of the same piece
may have seen no notice. A use goes only with its piece, and after the piece's receipt.

One bad chunk would spoil every step that needs it, so a writer reads a part back, and replaces what is wrong
or cannot be read:

    When                                                          It reads
    At its first use in an epoch, or after `mark_damaged`         All of it
    A chunk has been written to since it was last read            That chunk
    At every other use                                            The next of its `slices_of`

The mark goes last, so it outlasts a writer that dies or has no good copy.
"""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from mithril_ckpt.errors import Damaged, StorageError
from mithril_ckpt.format import paths, records
from mithril_ckpt.format.pieces import Area, Receipt
from mithril_ckpt.storage.parallel import in_parallel
from mithril_ckpt.storage.retry import Throttled
from mithril_ckpt.storage.store import Store, final_name, is_temporary, nothing_in
from mithril_ckpt.tiers.chunks import ChunkCopy, parts_used_by
from mithril_ckpt.tiers.held_parts import slices_of
from mithril_ckpt.tiers.notices import Notices

_FOLDERS_PER_PART = 100
_REMEMBERED = 256
_JUST_WRITTEN = object()  # In place of a stamp.


def files_of(store: Store, part: str) -> list[str]:
    """The keys that the engine wrote in a part's folder, or was writing. Sorted."""
    folder = paths.part_folder(part)
    return [key for key in store.walk(folder) if paths.written_in_part(final_name(key)[len(folder) + 1 :])]


def mark_damaged(store: Store, part: str) -> bool:
    """Have the next writer that needs it read all of it back. False if this process may not write there."""
    with suppress(StorageError):
        if store.children(paths.part_folder(part)):  # A writer notices by itself that all of it is gone.
            store.put(f"{paths.part_folder(part)}/{paths.DAMAGE_MARK}", b"{}")
        return True
    return False


@dataclass
class _Known:
    """What this writer knows of one stored part."""

    part: str  # Its folder's name.
    epoch: int
    good: dict[int, object] = field(default_factory=dict)  # Chunks, with their stamps.
    bad: set[int] = field(default_factory=set)  # To be written again, however they read.
    unsynced: set[int] = field(default_factory=set)
    finished: bool = False  # This writer has synced it and written its record since it last changed.
    mark: tuple[object, ...] = ()  # The stamp of the mark of damage that it is working off.
    uses: int = 0  # Since it was last read through.


class StoredParts:
    """Owns what a writer knows of a store's parts. Any thread may call it; those that `share` take turns."""

    def __init__(self, store: Store, notices: Notices) -> None:
        self._store, self._notices = store, notices
        self._known: dict[str, _Known] = {}  # By name, the last used last.
        self._sharing = threading.Lock()

    def share(self, copy: ChunkCopy, number: int, name: str) -> str:
        """Make a piece's part durable, for as long as the piece is here. Returns its folder's name."""
        receipt = copy.receipt
        with self._sharing:
            part, stamps = self._use(receipt, name)
            known, folder = self._recall(name, part, receipt.snapshot.epoch), paths.part_folder(part)
            mark = (stamps[paths.DAMAGE_MARK],) if paths.DAMAGE_MARK in stamps else ()
            if mark and mark != known.mark:
                known.good, known.uses = {}, 0
            known.mark, record = mark, records.encode_part(receipt.parts[number], name)
            self._mend(copy, receipt.areas[1 + number], known)
            if not (known.finished and self._holds(f"{folder}/{paths.NODE}", record)):
                self._finish(known, record)
            if mark:
                known.mark = ()  # First: the next mark may have the same stamp.
                self._store.delete([f"{folder}/{paths.DAMAGE_MARK}"])
            known.uses += 1
            return part

    def is_used(self, receipt: Receipt, part: str) -> bool:
        """Whether the piece holds on to it."""
        return self._holds(paths.use(receipt.snapshot, receipt.rank, part), part.encode())

    def are_kept(self, receipt: Receipt, parts: Sequence[str]) -> bool:
        """Whether a piece's parts have all their files, and will for as long as it is here. It reads none."""
        for part, area in zip(parts, receipt.areas[1:], strict=True):
            folder = paths.part_folder(part)
            # In the order of `share`. The use may be a rival's, put after a delete had begun.
            names = self._store.children(folder) if self.is_used(receipt, part) else []
            if paths.NODE not in names or paths.DAMAGE_MARK in names or any(map(paths.is_notice, names)):
                return False
            if not set(self._store.children(f"{folder}/c")) >= set(map(str, range(len(area.chunk_starts)))):
                return False
        return True

    def mark_damaged(self, part: str) -> bool:
        return mark_damaged(self._store, part)

    def _use(self, receipt: Receipt, name: str) -> tuple[str, dict[str, object]]:
        """Hold on to a folder that nobody is deleting. Returns its name, and the stamps of what is in it."""
        if name in self._known:
            first = [self._known[name].part]
        else:  # A piece that is copied again mends the folder that it has, which other steps may need too.
            used = (part for part in parts_used_by(self._store, receipt) if paths.name_in(part) == name)
            first = sorted(used, key=lambda part: (len(part), part), reverse=True)
        others = (f"{name}-{count}" if count else name for count in range(_FOLDERS_PER_PART))
        for part in dict.fromkeys([*first, *others]):
            self._store.put(paths.use(receipt.snapshot, receipt.rank, part), part.encode())
            stamps = self._store.stamps(paths.part_folder(part))
            if self._take_down_notices(part, list(filter(paths.is_notice, stamps))):
                return part, stamps
        raise StorageError(f"every copy of a shared part in {self._store.url} is being deleted")

    def _recall(self, name: str, part: str, epoch: int) -> _Known:
        known = self._known.pop(name, None)
        if not known or known.part != part:
            known = _Known(part, epoch)
        elif known.epoch < epoch:
            known.epoch, known.good, known.uses = epoch, {}, 0
        self._known[name] = known
        for old in list(self._known)[:-_REMEMBERED]:
            del self._known[old]
        return known

    def _holds(self, key: str, data: bytes) -> bool:
        with suppress(FileNotFoundError, Damaged):
            return self._store.get(key, len(data)) == data
        return False

    def _take_down_notices(self, part: str, folders: list[str]) -> bool:
        """Those of deletes that are over. False if one still stands."""
        if not folders:
            return True
        notices = list(filter(paths.is_notice_key, files_of(self._store, part)))
        void = list(filter(self._notices.is_void, notices))
        self._store.delete([*void, *(nothing_in(f"{paths.part_folder(part)}/{name}") for name in folders)])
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

        def reads_right(start: int, stop: int) -> bool | None:
            """None if it cannot be read: a bad sector must not fail every later step."""
            try:
                return copy.is_stored(folder, area, area.start + start, area.start + stop)
            except Throttled:
                raise
            except StorageError:
                return None

        if known.uses and len(known.good) == len(starts):
            slices = slices_of(area.nbytes)
            start, stop = slices[known.uses % len(slices)]
            if (is_right := reads_right(start, stop)) is None:  # Perhaps only an outage.
                for index in range(start // area.chunk_bytes, -(-stop // area.chunk_bytes)):
                    del known.good[index]
            elif not is_right:
                known.good.clear()  # Damage seldom comes alone.

        def settle(index: int) -> None:
            start, is_there = index * area.chunk_bytes, str(index) in stamps and index not in known.bad
            if is_there and reads_right(start, start + area.chunk_bytes):
                known.good[index] = stamps[str(index)]
                return copy.count()
            copy.stage(folder, area, index)
            known.good[index] = _JUST_WRITTEN
            known.unsynced.add(index)
            known.bad.discard(index)

        copy.count_earlier(len(known.good))
        if doubtful := [index for index in range(len(starts)) if index not in known.good]:
            known.finished = False  # Even if they all read right: their writer may have died before its sync.
            in_parallel(settle, doubtful, self._store.concurrency)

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
        if not self._holds(group := f"{paths.SHARED}/{paths.NODE}", records.EMPTY_GROUP):
            self._store.put(group, records.EMPTY_GROUP)
        self._store.put(f"{folder}/{paths.NODE}", record)  # Which syncs the group's name too.
        self._store.delete(filter(is_temporary, files_of(self._store, known.part)))  # A live writer retries.
        known.finished = True
