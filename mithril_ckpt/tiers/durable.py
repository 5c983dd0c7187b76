"""The local and remote tiers: pieces and commit records in a store, laid out as Zarr."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

from mithril_ckpt.errors import Damaged, StorageError
from mithril_ckpt.format import paths, records
from mithril_ckpt.format.marks import Marks
from mithril_ckpt.format.pieces import Receipt, SnapshotId, whole
from mithril_ckpt.format.records import Claim, Commit
from mithril_ckpt.storage.parallel import in_parallel
from mithril_ckpt.storage.retry import DiskFull
from mithril_ckpt.storage.store import Store, final_name, is_temporary, nothing_in
from mithril_ckpt.tiers.chunks import ChunkCopy, StoreReader
from mithril_ckpt.tiers.notices import Notices
from mithril_ckpt.tiers.part_sweeper import PartSweeper
from mithril_ckpt.tiers.stored_parts import StoredParts
from mithril_ckpt.tiers.tier import Reader, Tier, reading
from mithril_ckpt.wire.messages import Holdings

T = TypeVar("T")
U = TypeVar("U")

_UNFINISHED_REMEMBERED = 64


class DurableTier(Tier):
    """Pieces and commit records in a store. Threads may share one, as long as no two write one piece."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.where = store.url
        self.notices = Notices()
        self.parts = StoredParts(store, self.notices)
        self.sweeper = PartSweeper(store, self.notices)
        self._has_groups = False
        self._scheduled: set[SnapshotId] = set()  # Seen not to be extra, which then never changes.
        self._marks: dict[SnapshotId, Marks] = {}  # Of committed snapshots.
        self._claims: dict[int, Claim] = {}  # By epoch, as commit records have told.
        # By folder: the piece whose `put` failed there, and the chunks that it had staged.
        self._unfinished: dict[str, tuple[Receipt, set[int]]] = {}

    @property
    def read_threads(self) -> int:
        return self.store.concurrency

    def at_once(self, call: Callable[[U], T], items: Sequence[U]) -> list[T]:
        """The results in order, with several requests in flight."""
        return in_parallel(call, items, self.read_threads)

    def record(self, key: str, kind: type[T]) -> T | None:
        """A stored record, or None if there is none."""
        try:
            data = self.store.get(key, records.max_bytes(kind))
        except FileNotFoundError:
            return None
        return records.decode(data, kind, f"{self.where}/{key}")

    def intact_record(self, key: str, kind: type[T]) -> T | None:
        """None for a damaged record too."""
        with suppress(Damaged):
            return self.record(key, kind)
        return None

    def names(self, group: str, parse: Callable[[str], T | None]) -> list[T]:
        """The records in a group. A folder whose record was never finished is not one."""
        parts = (key.split("/") for key in self.store.walk(group))
        found = (parse(part[1]) for part in parts if part[2:] == [paths.NODE])
        return [name for name in found if name is not None]

    def committed(self) -> list[SnapshotId]:
        found = self.names(paths.COMMITS, paths.parse_snapshot)
        for gone in set(self._marks).difference(found):
            self._marks.pop(gone, None)
        return sorted(found)

    def is_committed(self, snapshot: SnapshotId) -> bool:
        return paths.NODE in self.store.children(paths.commit(snapshot).rpartition("/")[0])

    def started(self) -> list[SnapshotId]:
        """Snapshots with a folder, committed or not."""
        return sorted(filter(None, map(paths.parse_snapshot, self.store.children(paths.SNAPSHOTS))))

    def receipts(self, run: str, snapshot: SnapshotId) -> list[Receipt]:
        """The snapshot's pieces here: from its commit record, else from beside each image."""
        commit = self.intact_record(paths.commit(snapshot), Commit)
        listed = commit.receipts if commit else ()
        found = {r.rank: r for r in listed if (r.run, r.snapshot) == (run, snapshot)}
        if not whole(list(found.values())):
            ranks = [rank for rank in self._ranks(snapshot) if rank not in found]
            loose = self.at_once(lambda rank: self._receipt(run, snapshot, rank), ranks)
            found.update((receipt.rank, receipt) for receipt in loose if receipt)
        return [found[rank] for rank in sorted(found)]

    def holdings(self, run: str) -> Holdings:
        committed = self.committed()
        return Holdings([r for snapshot in self.started() for r in self.receipts(run, snapshot)], committed)

    def has(self, receipt: Receipt) -> bool:
        """False too if one of its shared parts is known to be damaged, or has lost the piece's use."""
        if not receipt.parts:
            return self._receipt(receipt.run, receipt.snapshot, receipt.rank) == receipt
        with suppress(Damaged):  # As for a record that is missing, or another piece's.
            return self.parts.are_kept(receipt, self.open(receipt).recorded_part_folders())
        return False

    def open(self, receipt: Receipt) -> StoreReader:
        return StoreReader(self.store, receipt)

    def put(
        self, receipt: Receipt, source: Reader, where: str, progress: Callable[[int], None] = lambda _: None
    ) -> None:
        """Writes the receipt last. After a failure, the next call goes on from the chunks staged so far."""
        copy = ChunkCopy(self.store, receipt, source, where, progress)
        if receipt.parts:
            self.sweeper.note_parts()
        with reading():
            names = source.part_names() if receipt.parts else []
        try:
            self._put(copy, names)
        except DiskFull:
            with suppress(StorageError):  # For the next try. A crash may have kept retention from it.
                self.sweep_parts()
            raise

    def _put(self, copy: ChunkCopy, names: list[str]) -> None:
        def share() -> list[str]:
            return [self.parts.share(copy, number, name) for number, name in enumerate(names)]

        receipt, shared = copy.receipt, share()
        folder, own = paths.piece_folder(receipt.snapshot, receipt.rank), receipt.areas[0]
        earlier, staged = self._unfinished.pop(folder, (receipt, set[int]()))
        if earlier != receipt:
            staged.clear()

        def stage(index: int) -> None:
            copy.stage(folder, own, index)
            staged.add(index)

        def stage_the_rest() -> None:
            self.at_once(stage, [index for index in range(receipt.geometry.chunks) if index not in staged])

        try:
            resumed = bool(staged)
            copy.count_earlier(len(staged))
            stage_the_rest()
            # A part can take so long that its step is taken for an abandoned one, and deleted.
            if not self.parts.are_kept(receipt, shared):
                shared, resumed = share(), True
            if resumed:  # Retention may have deleted the earlier chunks since.
                present = set(self.store.children(f"{folder}/c"))
                staged.difference_update([index for index in staged if str(index) not in present])
                stage_the_rest()
            # The kernel reports a lost write only once, so after a failed sync no chunk counts as staged.
            unsynced, staged = staged, set()
            self.store.sync(f"{folder}/c")
            staged = unsynced
            self.store.put(f"{folder}/manifest.json", copy.manifest)
            key, record = f"{folder}/{paths.NODE}", records.encode_array(receipt, shared)
            # A rival may have stored the parts in other folders, while ours were deleted.
            if not (shared and (self.store.create(key, record) or self.has(receipt))):
                self.store.put(key, record)
        except BaseException:
            self._unfinished[folder] = receipt, staged
            for abandoned in list(self._unfinished)[:-_UNFINISHED_REMEMBERED]:
                self._unfinished.pop(abandoned, None)
            raise

    def discard(self, receipt: Receipt) -> None:
        """Remove what a `put` that will not be repeated has left."""
        if self._receipt(receipt.run, receipt.snapshot, receipt.rank) != receipt:
            self.store.delete(self.store.walk(paths.piece_folder(receipt.snapshot, receipt.rank)))
            self.sweeper.forget(receipt.snapshot)
            self.sweep_parts()

    def sweep_parts(self) -> list[str]:
        """Delete the shared parts that no step needs, and return them. Safe beside any writer."""
        return self.sweeper.sweep() if self.sweeper.may_have_work else []

    def commit(
        self,
        receipts: Iterable[Receipt],
        *,
        extra: bool = False,
        not_finite: str = "",
        claim: Claim | None = None,
    ) -> None:
        """An `extra` record replaces no other: its writer may just not know the step's schedule."""
        ordered = sorted(receipts, key=lambda receipt: receipt.rank)
        snapshot = ordered[0].snapshot
        if any(receipt.parts for receipt in ordered):
            self.sweeper.note_parts()
        self.make_groups(ordered[0].run)
        self.store.put(f"{paths.snapshot_folder(snapshot)}/{paths.NODE}", records.EMPTY_GROUP)
        write = self.store.create if extra else self.store.put
        write(paths.commit(snapshot), records.encode_group(Commit(ordered, extra, not_finite, claim)))

    def is_extra(self, snapshot: SnapshotId) -> bool:
        """Whether the commit record says that no schedule asked for the step. A damaged one does not."""
        if snapshot in self._scheduled:
            return False
        try:
            commit = self._commit_of(snapshot)
        except Damaged:
            return False
        if commit and not commit.extra:
            self._scheduled.add(snapshot)
        return commit is None or commit.extra  # One that was deleted just now must take no step's place.

    def committed_marks(self, snapshot: SnapshotId) -> Marks | None:
        """From its commit record, which is read once. None if there is none."""
        try:
            if snapshot not in self._marks:
                self._commit_of(snapshot)
        except Damaged:
            return self._loose_marks(snapshot, sorted(self._ranks(snapshot)))
        return self._marks.get(snapshot)

    def marks(self, snapshot: SnapshotId) -> Marks | None:
        """Of an unfinished snapshot too, as far as rank 0's receipt tells."""
        return self.committed_marks(snapshot) or self._loose_marks(snapshot, [0])

    def claim_told_by(self, snapshot: SnapshotId) -> Claim | None:
        """That of a committed snapshot's epoch, if a commit record here has it."""
        self.committed_marks(snapshot)
        return self._claims.get(snapshot.epoch)

    def _loose_marks(self, snapshot: SnapshotId, ranks: list[int]) -> Marks | None:
        keys = [f"{paths.piece_folder(snapshot, rank)}/{paths.NODE}" for rank in ranks]
        loose = list(filter(None, self.at_once(lambda key: self.intact_record(key, Receipt), keys)))
        return Marks.of(loose) if loose else None

    def _commit_of(self, snapshot: SnapshotId) -> Commit | None:
        if commit := self.record(paths.commit(snapshot), Commit):
            marks = Marks.of(commit.receipts)
            self._marks[snapshot] = marks._replace(not_finite=marks.not_finite or commit.not_finite)
            self._claims.update({commit.claim.epoch: commit.claim} if commit.claim else {})
        return commit

    def has_group(self, snapshot: SnapshotId) -> bool:
        """A snapshot's Zarr group is written just before its commit record, and deleted after all else."""
        try:
            with suppress(Damaged):
                self.store.get(f"{paths.snapshot_folder(snapshot)}/{paths.NODE}", len(records.EMPTY_GROUP))
        except FileNotFoundError:
            return False
        return True

    def lacks(self, snapshot: SnapshotId, world: int) -> list[int]:
        """The ranks that have no folder here."""
        return sorted(set(range(world)).difference(self._ranks(snapshot)))

    def commit_if_whole(self, run: str, snapshot: SnapshotId, world: int, *, extra: bool = True) -> bool:
        """Commit without a coordinator. Rivals write the same receipts."""
        if self.lacks(snapshot, world) or not whole(receipts := self.receipts(run, snapshot)):
            return False
        self.commit(receipts, extra=extra)
        if not self.lacks(snapshot, len(receipts)):
            return True
        self.uncommit(snapshot)  # Retention took the pieces meanwhile.
        return False

    def make_groups(self, run: str) -> None:
        if self._has_groups:
            return
        if paths.NODE not in self.store.children(""):
            for group in paths.GROUPS:
                self.store.put(f"{group}/{paths.NODE}", records.EMPTY_GROUP)
            self.store.put(paths.NODE, records.encode_group(records.Run(run)))
        self._has_groups = True

    def uncommit(self, snapshot: SnapshotId) -> None:
        self._scheduled.discard(snapshot)
        key = paths.commit(snapshot)
        folder = key.rpartition("/")[0]
        self.store.delete(
            [k for k in self.store.walk(folder) if final_name(k) == key] or [nothing_in(folder)]
        )

    def delete(self, snapshot: SnapshotId, takes_down: Callable[[str], bool] = lambda _: True) -> None:
        """Remove a snapshot so that, cut short at any point, nothing vouches for missing bytes.

        The notices in its folder go last, and only those that `takes_down` accepts.
        """
        self.uncommit(snapshot)
        folder = paths.snapshot_folder(snapshot)
        keys = self._written_in(folder)
        pieces = [key for key in keys if paths.parse_rank(key.split("/")[2]) is not None]
        notices = list(filter(paths.is_notice_key, keys))
        self._delete_pieces(snapshot, pieces)
        self.uncommit(snapshot)  # Again, in case a rescue saw the pieces just before they went.
        self.store.delete([*sorted({*keys} - {*pieces, *notices}), *filter(takes_down, notices)])
        # A crash can leave folders that hold nothing, which no walk shows.
        left = self.store.children(folder)
        empty = [f"{folder}/{name}/c" for name in left if paths.parse_rank(name) is not None]
        empty += [f"{folder}/{name}" for name in left if paths.is_notice(name)]
        if empty or not keys:
            self.store.delete(map(nothing_in, [folder, *empty]))

    def _written_in(self, folder: str) -> list[str]:
        """The engine's keys below a snapshot's folder, or a piece's."""
        keys = self.store.walk(folder)
        return [key for key in keys if paths.written_by_engine(final_name(key).split("/", 2)[-1])]

    def _delete_pieces(self, snapshot: SnapshotId, keys: list[str]) -> None:
        if any(map(paths.parse_use, keys)):
            self.sweeper.note_parts()
        self.store.delete(key for key in keys if key.endswith(paths.NODE))
        self.store.delete(key for key in keys if not key.endswith(paths.NODE))
        self.sweeper.forget(snapshot)

    def tidy(self) -> None:
        """Remove what killed writers left outside steps and parts. A live writer that is hit starts again."""
        keys = self.store.unfinished("")
        keys += [f"{paths.SNAPSHOTS}/{name}" for name in self.store.unfinished(paths.SNAPSHOTS)]
        for group in paths.GROUPS:
            if group != paths.SNAPSHOTS:
                found = self.store.walk(group)
                empty = set(self.store.children(group)) - {key.split("/")[1] for key in found}
                keys += [*filter(is_temporary, found), *(nothing_in(f"{group}/{name}") for name in empty)]
        keys += self.sweeper.leftovers()
        ours = (paths.NODE, paths.PROBE)
        self.store.delete(key for key in keys if final_name(final_name(key)).rpartition("/")[2] in ours)

    def finish(self, receipt: Receipt) -> None:
        """For a stored piece that a killed writer may have begun: sync it, and remove its leftovers."""
        folder = paths.piece_folder(receipt.snapshot, receipt.rank)
        self.store.sync(folder)
        keys = list(filter(is_temporary, self.store.walk(folder)))
        if receipt.rank == 0:  # One rank is enough to look beside the pieces, for a commit that was begun.
            above = paths.snapshot_folder(receipt.snapshot)
            keys += [f"{above}/{name}" for name in self.store.unfinished(above)]
        self.store.delete(keys)

    def _ranks(self, snapshot: SnapshotId) -> list[int]:
        ranks = map(paths.parse_rank, self.store.children(paths.snapshot_folder(snapshot)))
        return [rank for rank in ranks if rank is not None]

    def _receipt(self, run: str, snapshot: SnapshotId, rank: int) -> Receipt | None:
        receipt = self.intact_record(f"{paths.piece_folder(snapshot, rank)}/{paths.NODE}", Receipt)
        fits = receipt and (receipt.run, receipt.snapshot, receipt.rank) == (run, snapshot, rank)
        return receipt if fits else None
