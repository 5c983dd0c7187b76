"""A run's root: the remote tier, plus the claims and pins that only it holds."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, count, takewhile
from typing import Any

from mithril_ckpt.errors import CheckpointError, Damaged, Fenced, StepNotFound, StorageError
from mithril_ckpt.format import history, paths, records
from mithril_ckpt.format.events import Page
from mithril_ckpt.format.pieces import Receipt, SnapshotId
from mithril_ckpt.format.records import Claim, Closing, Commit, Pin, Run
from mithril_ckpt.storage.locations import open_store, store_at
from mithril_ckpt.storage.store import Store
from mithril_ckpt.tiers.durable import DurableTier

_RETIRED_AT_ONCE = 64
Share = list[tuple[SnapshotId, list[int]]]
"""The ranks whose pieces one node is to delete."""


def local_tier(local_dir: str, url: str, run: str) -> DurableTier:
    """A run's folder in a canonical `local_dir`. This makes no file-system call.

    Ranks have their own folders and records are deterministic, so nodes can share `local_dir`.
    """
    return DurableTier(store_at(os.path.join(local_dir, f"{run}-{_place(url)}")))


def _place(url: str) -> str:
    """A copy of a root has the same run id, and a future of its own."""
    return hashlib.sha256(os.fsencode(url)).hexdigest()[:12]


class Root(DurableTier):
    """A job owns the run by the claim of its newest epoch. A pin keeps a step from retention."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._left_standing: list[str] = []  # The notices of a `retire_share` that failed.

    @classmethod
    def at(
        cls,
        root: "str | os.PathLike[str]",
        storage_options: Mapping[str, Any] | None = None,
        *,
        timeout_s: float | None = None,
    ) -> "Root":
        """`timeout_s` is how long a throttled request is tried again; by default, for a moment."""
        return cls(open_store(root, storage_options, timeout_s))

    @classmethod
    def at_canonical(cls, url: str, storage_options: Mapping[str, Any] | None = None) -> "Root":
        """For a `url` that `canonical` gave. It makes no call on that place, so it is safe under a lock."""
        return cls(store_at(url, storage_options))

    def epochs(self) -> list[int]:
        return sorted(self.names(paths.EPOCHS, paths.parse_epoch))

    def claim_of(self, epoch: int) -> Claim | None:
        claim = self.intact_record(paths.claim(epoch), Claim)
        return claim if claim and claim.epoch == epoch else None

    def run_id(self, epochs: list[int], committed: list[SnapshotId]) -> str | None:
        """The id from the first record that is intact. None only if there are no records."""
        for epoch in reversed(epochs):
            if claim := self.claim_of(epoch):
                return claim.run
        if run := self.intact_record(paths.NODE, Run):
            return run.run
        for snapshot in reversed(committed):
            if commit := self.intact_record(paths.commit(snapshot), Commit):
                return commit.receipts[0].run
        # Not any piece: one that was on its way when the root was deleted must not bring the run back.
        once_committed = [snapshot for snapshot in self.started() if self.has_group(snapshot)]
        for snapshot in reversed(once_committed):
            for rank in self._ranks(snapshot):
                key = f"{paths.piece_folder(snapshot, rank)}/{paths.NODE}"
                if receipt := self.intact_record(key, Receipt):
                    return receipt.run
        if once_committed and not epochs and (claimed := self.epochs()):
            return self.run_id(claimed, committed)  # The run began after the caller's listing.
        if epochs or committed or once_committed:
            raise Damaged(
                f"{self.where} holds a run, but all of its claims and commit records are damaged. "
                "Restore it from a backup, or choose a new root."
            )
        return None

    def claim(self, claim: Claim) -> None:
        """Every rank of a job makes the same claim, so finding it there already is success."""
        if self.claim_of(claim.epoch) == claim:
            # Whoever wrote it may have failed before syncing it.
            return self.store.sync(paths.claim(claim.epoch).rpartition("/")[0])
        if not self.store.create(paths.claim(claim.epoch), records.encode_group(claim)):
            if (first := self.claim_of(claim.epoch)) and first.by_command:
                raise Fenced(
                    f"`mithril rollback` has set {self.where} back to {first.resumed_from} since this job "
                    "restored. Start this job again, or call restore(), to go on from there."
                )
            raise Fenced(
                f"another job claimed epoch {claim.epoch} of {self.where} first. Stop this job, or "
                "call restore() again to take the run over."
            )

    def check_run(self, run: str, epoch: int) -> None:
        """Refuse to write into a root that was deleted, or that now holds another run."""
        try:
            claim = self.record(paths.claim(epoch), Claim)
        except Damaged:
            return
        if claim is None:
            raise StorageError(
                f"the claim of epoch {epoch} is gone from {self.where}: the root was deleted or is not "
                "mounted. Bring it back, or start a new run."
            )
        if claim.run != run:
            raise Fenced(f"{self.where} was deleted and now holds another run. Stop this job.")

    def successor(self, claim: Claim) -> Claim | None:
        """The claim that has displaced this one, if any."""
        try:
            self.check_run(claim.run, claim.epoch)
            return self.record(paths.claim(claim.epoch + 1), Claim)
        except (Damaged, Fenced):
            return Claim(claim.run, claim.epoch + 1, "unknown", None)

    def note_closed(self, claim: Claim, snapshot: SnapshotId) -> None:
        self.check_run(claim.run, claim.epoch)
        self.store.put(paths.closing(claim.epoch), records.encode_group(Closing(snapshot)))

    def closed_at(self, epoch: int) -> SnapshotId | None:
        """The last snapshot of that epoch's job, if it closed for good, and was not told to stop."""
        closing = self.intact_record(paths.closing(epoch), Closing)
        return closing.snapshot if closing else None

    def write_page(self, page: Page) -> None:
        """Store a page of the event log, unless its run is not there or is being deleted."""

        def is_claimed() -> bool:
            claim = self.claim_of(page.epoch)
            return claim is not None and claim.run == page.run

        if not is_claimed():
            raise StorageError(f"{self.where} holds no claim of epoch {page.epoch} of this run")
        key = paths.page(page.epoch, page.token)
        self.store.put(key, records.encode_group(page))
        if not is_claimed():
            self.store.delete([key])

    def pins(self) -> dict[str, SnapshotId]:
        """Raises on a damaged pin: retention must not guess what it protected."""
        names = self.names(paths.PINS, paths.parse_pin)
        found = zip(names, self.at_once(self.pinned, names), strict=True)
        return {name: snapshot for name, snapshot in found if snapshot}

    def pinned(self, name: str) -> SnapshotId | None:
        try:
            pin = self.record(paths.pin(name), Pin)
            if pin and pin.name not in (None, name):
                raise Damaged(f"{self.where}/{paths.pin(name)} holds the record of the pin {pin.name!r}")
        except Damaged as error:
            raise Damaged(f"{error}. Remove or replace the pin {name!r}.") from None
        return pin.snapshot if pin else None

    def pin(self, name: str, snapshot: SnapshotId) -> None:
        self.store.put(paths.pin(name), records.encode_group(Pin(snapshot, name)))

    def unpin(self, name: str, *, missing_ok: bool = False) -> None:
        key = paths.pin(name)
        if not missing_ok and key not in self.store.walk(key.rpartition("/")[0]):
            raise StepNotFound(f"{self.where} has no pin named {name!r}")
        self.store.delete([key])

    def expired(
        self, keep: int | None, keep_every: int | None, epoch: int, *, is_final: Callable[[SnapshotId], bool]
    ) -> list[SnapshotId]:
        """What retention may delete. Snapshots of epochs after `epoch` are not ours to count or touch."""
        committed = [snapshot for snapshot in self.committed() if snapshot.epoch <= epoch]
        if keep is None or len(committed) < keep:
            return []
        started = [snapshot for snapshot in self.started() if snapshot.epoch <= epoch]
        stepless = self.epochs() if committed[-1].epoch < epoch else []
        return history.expired(
            committed,
            started,
            self.claim_of,
            keep=keep,
            keep_every=keep_every,
            exempt=set(self.pins().values()),
            epochs=[claimed for claimed in stepless if claimed <= epoch],
            is_extra=self.is_extra,
            is_final=is_final,
            marks_of=self.marks,
            keeps_best=True,
        )

    def resumed_after(self, epoch: int) -> set[SnapshotId]:
        """The snapshots that later epochs rest on."""
        claims = takewhile(bool, map(self.claim_of, count(epoch + 1)))
        return {claim.resumed_from for claim in claims if claim and claim.resumed_from}

    def is_retiring(self, snapshot: SnapshotId) -> bool:
        """Whether a delete may be under way that no pin can stop."""
        return any(map(paths.is_notice, self.store.children(paths.snapshot_folder(snapshot))))

    def retire(
        self,
        snapshots: Sequence[SnapshotId],
        progress: Callable[[], None] = lambda: None,
        *,
        epoch: int | None = None,
        hand_out: Callable[[list[SnapshotId]], None] = lambda _: None,
    ) -> None:
        """Delete snapshots, unless a pin turns up, or a claim after `epoch` that resumes from one.

        A pinner writes its pin and then looks for a notice; this posts one and then looks for pins. So at
        least one of the two sees the other. A missing commit record would not do as the notice, because
        any agent may write that again. Claims are read after pins, since a rollback claims before it unpins.

        `hand_out` may have other nodes `retire_share` first. This deletes whatever they leave.
        """

        def delete(snapshot: SnapshotId) -> None:
            self.delete(snapshot, lambda key: key == notices[snapshot] or self.notices.is_void(key))
            progress()

        # Many at once: a delete takes more requests than a commit, and must keep up with the commits.
        for first in range(0, len(snapshots), _RETIRED_AT_ONCE):
            with self.notices.of_a_delete(snapshots[first : first + _RETIRED_AT_ONCE]) as notices:
                hand_out(doomed := self._doom(notices, epoch))
                self.at_once(delete, doomed)

    def shares(self, snapshots: Sequence[SnapshotId], count: int) -> list[Share]:
        """The pieces that are here, dealt out evenly."""
        ranks = list(zip(snapshots, self.at_once(self._ranks, snapshots), strict=True))
        return [[(s, found[at::count]) for s, found in ranks if at < len(found)] for at in range(count)]

    def retire_share(self, share: Share, *, epoch: int) -> None:
        """Delete some of the pieces of snapshots that another node is retiring. One thread may call it.

        That node may have finished or died by now, so this posts its own notices and looks for pins itself.
        It never lists a whole snapshot.
        """
        ranks = dict(share)
        with self.notices.of_a_delete(ranks) as notices:
            self.store.delete(self._left_standing)
            self._left_standing = list(notices.values())
            for snapshot in self._doom(notices, epoch):
                self.uncommit(snapshot)
                folders = [paths.piece_folder(snapshot, rank) for rank in ranks[snapshot]]
                self._delete_pieces(snapshot, [*chain(*self.at_once(self._written_in, folders))])
                self.uncommit(snapshot)  # Again, as in `delete`.
            self.store.delete(self._left_standing)
            self._left_standing = []

    def _doom(self, notices: Mapping[SnapshotId, str], epoch: int | None) -> list[SnapshotId]:
        """Post the notices. Returns the snapshots that may go; only theirs still stand."""
        try:
            self.at_once(self._post, list(notices.values()))
            pinned = set(self.pins().values())
            pinned |= self.resumed_after(epoch) if epoch else set()
        except CheckpointError:
            with suppress(StorageError):
                self.store.delete(notices.values())
            raise
        if spared := [key for snapshot, key in notices.items() if snapshot in pinned]:
            self.store.delete(spared)
        return [snapshot for snapshot in notices if snapshot not in pinned]

    def _post(self, notice: str) -> None:
        try:
            self.store.put(notice, b"{}")
        except StorageError as error:
            if error.transient:  # Otherwise it may be a full disk, which the delete would free.
                raise
