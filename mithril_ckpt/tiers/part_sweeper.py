"""Deletes the shared parts that no step needs. `stored_parts.py` says why that is safe beside a writer.

A full disk may have no room for a notice, and no other way to get any. There the deleter takes one file of
the part at a time, each straight after a look for uses and a refused notice, until its notice fits. To slip
in between, a writer needs room for its use just when there is none for an empty file. If one did, the look
that follows the notice sees it, and the part is marked as damaged.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress

from mithril_ckpt.errors import StorageError
from mithril_ckpt.format import paths
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.storage.parallel import in_parallel
from mithril_ckpt.storage.retry import DiskFull
from mithril_ckpt.storage.store import Store, final_name, nothing_in
from mithril_ckpt.tiers.notices import Notices
from mithril_ckpt.tiers.stored_parts import files_of, mark_damaged


class PartSweeper:
    """Owns the step in which each part was last seen to be used. Any thread may call it."""

    def __init__(self, store: Store, notices: Notices) -> None:
        self._store, self._notices = store, notices
        # Without it, a part that only an old step needs would cost a listing of every newer one at each pass.
        self._seen_in: dict[str, SnapshotId] = {}
        self._has_listed = self._has_seen_parts = False

    @property
    def may_have_work(self) -> bool:
        """False once a listing has shown no part, until this process meets one."""
        return self._has_seen_parts or not self._has_listed

    def note_parts(self) -> None:
        self._has_seen_parts = True

    def forget(self, snapshot: SnapshotId) -> None:
        """Some of its uses may be gone, even if its folder is not."""
        self._seen_in = {part: seen for part, seen in self._seen_in.copy().items() if seen != snapshot}

    def unused(self, parts: Collection[str], without: Collection[SnapshotId] = ()) -> set[str]:
        """Those that no step holds on to, if the steps `without` were gone."""
        steps = self._steps().difference(without) if parts else set()
        left = {part for part in parts if self._seen_in.get(part) not in steps}
        for snapshot, used in self._uses(steps) if left else ():
            self._seen_in.update(dict.fromkeys(used, snapshot))
            if not (left := left - used):
                break
        return left

    def users(self, parts: Collection[str]) -> dict[str, set[SnapshotId]]:
        """The steps that hold on to each."""
        uses = list(self._uses(self._steps())) if parts else []
        return {part: {snapshot for snapshot, used in uses if part in used} for part in parts}

    def sweep(self, only: Collection[str] | None = None) -> list[str]:
        """Returns the parts whose files it deleted. Where there is no part, this is one listing."""
        stored = set(filter(paths.is_part, self._store.children(paths.SHARED)))
        if stored:
            self.note_parts()
        self._has_listed = True
        self._seen_in = {part: seen for part, seen in self._seen_in.copy().items() if part in stored}
        if not (unused := sorted(self.unused(stored if only is None else stored.intersection(only)))):
            return []
        files = in_parallel(lambda part: files_of(self._store, part), unused, self._store.concurrency)
        doomed = [part for part, keys in zip(unused, files, strict=True) if keys]
        for part in set(unused).difference(doomed):  # Folders that a crash left empty, or a stranger's files.
            self._store.delete(self._empty_folders(part))
        with self._notices.of_a_delete(doomed) as notices:
            return self._delete_unless_used(notices) if notices else []

    def leftovers(self) -> list[str]:
        """The unfinished writes of the group's own record."""
        names = self._store.unfinished(paths.SHARED) if self._has_seen_parts else []
        return [f"{paths.SHARED}/{name}" for name in names if final_name(name) == paths.NODE]

    def _steps(self) -> set[SnapshotId]:
        return set(filter(None, map(paths.parse_snapshot, self._store.children(paths.SNAPSHOTS))))

    def _uses(self, steps: set[SnapshotId]) -> Iterator[tuple[SnapshotId, set[str]]]:
        """Newest first, and that one alone, since it usually needs every part."""

        def used_by(snapshot: SnapshotId) -> set[str]:
            return set(filter(None, map(paths.parse_use, self._store.walk(paths.snapshot_folder(snapshot)))))

        left, count = sorted(steps, reverse=True), 1
        while batch := left[:count]:
            yield from zip(batch, in_parallel(used_by, batch, count), strict=True)
            left, count = left[count:], self._store.concurrency

    def _delete_unless_used(self, notices: dict[str, str]) -> list[str]:
        parts, threads = list(notices), self._store.concurrency
        try:
            posted = in_parallel(self._post, list(notices.values()), threads)
            refused = [part for part, stands in zip(parts, posted, strict=True) if not stands]
            # One at most: deleting any part makes room for the other notices.
            begun = refused[:1] if len(refused) == len(parts) else []
            standing = set(parts).difference(refused)
            standing.update(part for part in begun if self._make_room(part, notices[part]))
            doomed = sorted(self.unused(standing))
        except StorageError:
            with suppress(StorageError):
                self._store.delete(notices.values())
            raise
        self._store.delete(notices[part] for part in standing.difference(doomed))
        in_parallel(self._delete, doomed, threads)
        self._store.delete(notices[part] for part in doomed)
        for part in set(begun).difference(doomed):
            if self.unused([part]):  # All of it went, and the disk is still full.
                doomed.append(part)
            else:
                mark_damaged(self._store, part)
        if doomed and (rest := {part: notices[part] for part in refused if part not in begun}):
            doomed += self._delete_unless_used(rest)
        return sorted(doomed)

    def _post(self, notice: str) -> bool:
        with suppress(DiskFull):
            self._store.put(notice, b"")
            return True
        return False

    def _make_room(self, part: str, notice: str) -> bool:
        """Whether the notice stands now. In reverse order, the record goes before the chunks."""
        for key in reversed([key for key in files_of(self._store, part) if not paths.is_notice_key(key)]):
            if not self.unused([part]):
                return False
            if self._post(notice):
                return True
            self._store.delete([key])
        self._store.delete([notice, *self._empty_folders(part)])
        return False

    def _delete(self, part: str) -> None:
        keys = files_of(self._store, part)
        notices = set(filter(paths.is_notice_key, keys))
        self._store.delete([f"{paths.part_folder(part)}/{paths.NODE}"])
        void = filter(self._notices.is_void, notices)
        self._store.delete([*sorted({*keys} - notices), *void, *self._empty_folders(part)])

    def _empty_folders(self, part: str) -> list[str]:
        """Keys to delete so that they go. A crash can leave some, which no walk shows."""
        folder = paths.part_folder(part)
        names = [name for name in self._store.children(folder) if name == "c" or paths.is_notice(name)]
        return [nothing_in(folder), *(nothing_in(f"{folder}/{name}") for name in names)]
