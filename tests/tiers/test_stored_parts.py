"""Shared parts in a store: their writer and their deleter, alone, against each other and against damage."""

import os
from collections import Counter
from contextlib import suppress
from itertools import count

import msgspec
import pytest

import mithril_ckpt as mc
from mithril_ckpt.format import paths
from mithril_ckpt.format.manifest import block_crcs
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.storage.disk import DiskStore
from mithril_ckpt.storage.locations import open_store
from mithril_ckpt.storage.retry import DiskFull
from mithril_ckpt.tiers.durable import DurableTier
from mithril_ckpt.tiers.held_parts import HeldPart, name_of
from mithril_ckpt.tiers.tier import SlotReader, check_window
from tests.faults.stepped_job import piece_with_a_part
from tests.faults.trainer import LONG

CHUNK_BYTES = 256 << 10


class WatchedStore:
    """Tells `before` of each call on `store`, on one thread."""

    concurrency = 1

    def __init__(self, store):
        self.url, self._store, self.calls, self.before = store.url, store, [], lambda *_: None

    def __getattr__(self, name):
        def call(key, *args):
            self.calls.append((name, key := list(key) if name == "delete" else key))
            self.before(name, key)
            return getattr(self._store, name)(key, *args)

        return call

    def on_parts(self, call):
        """The chunks that have met that call since the last time."""
        calls, self.calls = self.calls, []
        return [key[-1] for name, key in calls if name == call and key.startswith("shared/")]


@pytest.fixture
def store(request, tmp_path):
    if getattr(request, "param", "disk") == "disk":
        return DiskStore(tmp_path / "run")
    bucket = request.getfixturevalue("s3")
    return open_store(f"{bucket.url}/run", bucket.options)


def watched(store):
    return DurableTier(WatchedStore(store))


def put(tier, step, epoch=1, base=1):
    """`base` is 1, 2 or 3, and chooses the part."""
    receipt, manifest, region = piece_with_a_part(base, 0)
    receipt = msgspec.structs.replace(receipt, snapshot=SnapshotId(epoch, 0, step))
    own, area = receipt.areas
    part = HeldPart(region, area.start, area.nbytes)
    names = [name_of(part.view, area.chunk_bytes)]
    tier.put(receipt, SlotReader(region, manifest, lambda: None, own.stop, [part], lambda: names), "memory")
    return receipt


def part_of(store, receipt):
    (part,) = DurableTier(store).open(receipt).part_folders()
    return part


def assert_whole(store, *receipts):
    tier = DurableTier(store)
    for receipt in receipts:
        reader = tier.open(receipt)
        image = b"".join(map(bytes, reader.stream(0, receipt.nbytes)))
        check_window(memoryview(image), 0, block_crcs(reader.manifest()), receipt, "here")
        assert tier.has(receipt)


def in_shared(store):
    return [key for key in store.walk("shared") if key != "shared/zarr.json"]


def test_a_part_is_written_once_and_read_through_once_in_each_epoch(store):
    tier = watched(store)
    first = put(tier, 1)
    assert tier.store.on_parts("stage") == ["0", "1"]
    later = [put(tier, 2), put(tier, 3, epoch=2), put(restarted := watched(store), 4, epoch=3)]
    assert sum(name == "stream" for name, _ in restarted.store.calls) == 2
    assert tier.store.on_parts("stage") == restarted.store.on_parts("stage") == []
    assert_whole(store, first, *later)
    for receipt in (first, *later):
        assert tier.sweep_parts() == []
        part = part_of(store, receipt)
        tier.delete(receipt.snapshot)
    assert tier.sweep_parts() == [part] and store.walk("") == ["shared/zarr.json"]


@pytest.mark.parametrize("passes", [1, 20])
def test_a_tier_that_has_seen_no_part_looks_for_them_once_and_again_when_it_meets_one(store, passes):
    deleter, writer = watched(store), watched(store)
    for _ in range(passes):
        assert deleter.sweep_parts() == []
    assert deleter.store.calls == [("children", "shared")]
    part = part_of(store, receipt := put(writer, 1))
    deleter.delete(receipt.snapshot)
    assert deleter.sweep_parts() == [part]


DAMAGES = {
    "flipped": lambda store, key, data: store.put(key, data[:-1] + bytes([data[-1] ^ 1])),
    "truncated": lambda store, key, data: store.put(key, data[:-1]),
    "deleted": lambda store, key, data: store.delete([key]),
}


@pytest.mark.long
@pytest.mark.parametrize(
    ("store", "restart"),
    [("disk", False), ("disk", True), ("s3", False), *[("s3", True)] * LONG],
    indirect=["store"],
)
def test_damage_is_mended_before_a_step_refers_to_it(store, restart, monkeypatch):
    # So that only the stamps can show it during a run, as in a large part.
    monkeypatch.setattr("mithril_ckpt.tiers.stored_parts.slices_of", lambda _: [(0, 4096)])
    tier, steps = watched(store), count(2)
    first = put(tier, 1)
    folder = paths.part_folder(part_of(store, first))
    for name, rewritten in (("c/1", ["1"]), ("zarr.json", [])):
        good = store.get(key := f"{folder}/{name}", CHUNK_BYTES)
        for damage in DAMAGES.values():
            damage(store, key, good)
            if isinstance(store, DiskStore):  # A file's time has a coarse clock.
                with suppress(FileNotFoundError):
                    os.utime(f"{store.url}/{key}", (1, 1))
            tier = watched(store) if restart else tier
            tier.store.calls.clear()
            assert_whole(store, put(tier, next(steps)))
            assert tier.store.on_parts("stage") == rewritten and store.get(key, CHUNK_BYTES) == good
    assert_whole(store, first)


def rot(store, key):
    """Without a trace in a listing."""
    before = os.stat(path := f"{store.url}/{key}")
    with open(path, "r+b") as file:
        file.write(b"rot")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_silent_damage_is_found_by_its_slice_or_at_once_after_a_mark(store, monkeypatch):
    slices = [(0, 4096), (4096, 8192), (8192, CHUNK_BYTES), (CHUNK_BYTES, 2 * CHUNK_BYTES)]
    monkeypatch.setattr("mithril_ckpt.tiers.stored_parts.slices_of", lambda _: slices)
    tier = watched(store)
    part = part_of(store, first := put(tier, 1))
    tier.store.calls.clear()
    rot(store, f"shared/{part}/c/1")
    assert [(put(tier, step), tier.store.on_parts("stage"))[1] for step in (2, 3, 4)] == [[], [], ["1"]]
    for step in (5, 6):
        rot(store, f"shared/{part}/c/1")
        assert DurableTier(store).parts.mark_damaged(part) and not tier.has(first)
        assert_whole(store, put(tier, step), first)


@pytest.mark.parametrize("restart", [False, True])
def test_a_chunk_that_cannot_be_read_is_written_again(store, restart):
    tier = watched(store)
    bad = {f"shared/{part_of(store, put(tier, 1))}/c/1"}

    def bad_sector(name, key):
        if name == "stream" and key in bad:
            raise mc.StorageError("Input/output error", transient=True)
        if name == "stage":
            bad.discard(key)

    tier = watched(store) if restart else tier
    tier.store.calls, tier.store.before = [], bad_sector
    assert_whole(store, put(tier, 2))
    assert tier.store.on_parts("stage") == ["1"]


def test_a_marked_part_costs_no_piece_its_place(store):
    tier = DurableTier(store)
    receipt = put(tier, 1)
    tier.parts.mark_damaged(part_of(store, receipt))
    before = store.walk("")
    tier.discard(receipt)
    assert store.walk("") == before


def at_call(tier, number, act):
    """Returns a list that is empty until it has acted."""
    fired, calls = [], count()
    tier.store.before = lambda *_: next(calls) == number and fired.append(act())
    return fired


@pytest.mark.parametrize("writer_knows_it", [False, True])
@pytest.mark.parametrize("interrupted", ["writer", "deleter"])
def test_a_writer_and_a_deleter_meet_at_every_call(tmp_path, interrupted, writer_knows_it, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    folders = Counter()
    for number in count():
        store = DiskStore(tmp_path / str(number))
        writer, deleter = watched(store), watched(store)
        deleter.delete(put(writer if writer_knows_it else deleter, 1).snapshot)
        if interrupted == "writer":
            fired = at_call(writer, number, deleter.sweep_parts)
            receipt = put(writer, 2)
        else:
            fired = at_call(deleter, number, lambda writer=writer: put(writer, 2))
            deleter.sweep_parts()
        if not fired:
            break
        receipt = receipt if interrupted == "writer" else fired[0]
        assert_whole(store, receipt)
        folders[part_of(store, receipt)[64:]] += 1
        deleter.delete(receipt.snapshot)
        deleter.sweep_parts()
        assert store.children("shared") == ["zarr.json"]
    assert number > 10 and set(folders) == ({""} if interrupted == "writer" else {"", "-1"})


def test_a_step_that_is_deleted_while_its_part_is_written_gets_it_back(store):
    writer, deleter, fired = watched(store), DurableTier(store), []

    def take_for_abandoned(name, key):
        if name == "stage" and key.endswith("c/1") and not fired:
            deleter.delete(SnapshotId(1, 0, 1))
            fired.extend(deleter.sweep_parts())

    writer.store.before = take_for_abandoned
    receipt = put(writer, 1)
    assert fired and deleter.sweep_parts() == []
    assert_whole(store, receipt)


def test_a_part_beside_a_dead_deleters_notice_is_stored_a_second_time_and_mended_there(store):
    part = part_of(store, first := put(DurableTier(store), 1))
    store.put(notice := paths.notice(part, "0" * 16, ("f" * 16, 1)), b"")
    second = put(tier := DurableTier(store), 2)
    assert part_of(store, second) == part_of(store, put(tier, 3)) == f"{part}-1"
    store.delete([notice, f"shared/{part}-1/c/0"])
    assert_whole(store, first, put(DurableTier(store), 2))
    assert part_of(store, second) == f"{part}-1"


def test_a_piece_without_its_record_finds_its_parts_by_their_checksums(store):
    tier = DurableTier(store)
    receipt, other = put(tier, 1), part_of(store, put(tier, 2, base=2))
    part = part_of(store, receipt)
    store.put(paths.use(receipt.snapshot, 0, other), other.encode())
    store.delete(["snapshots/e1-g0-s1/rank-0/zarr.json"])
    assert part_of(store, receipt) == part and not tier.has(receipt)
    store.delete([paths.use(receipt.snapshot, 0, part)])
    with pytest.raises(mc.Damaged, match=r"zarr\.json is missing"):
        part_of(store, receipt)


def test_a_pass_costs_the_same_however_many_steps_are_kept(store):
    tier = watched(store)
    tier.sweep_parts(), tier.tidy()
    assert [call for call in tier.store.calls if "shared" in call[1]] == [("children", "shared")]
    first = put(tier, 1)
    for step in range(2, 8):
        put(tier, step, base=2)
        tier.store.calls.clear()
        assert tier.sweep_parts() == []
    assert tier.store.calls == [("children", "shared"), ("children", "snapshots")]

    part = part_of(store, first)
    store.put("snapshots/e1-g0-s1/notes.txt", b""), store.put(f"shared/{part}/notes.txt", b"")
    store.put(f"shared/{'a' * 64}", b"a stranger's file")
    tier.delete(first.snapshot)
    assert tier.sweep_parts() == [part] and store.walk(f"shared/{part}") == [f"shared/{part}/notes.txt"]
    assert tier.sweep_parts() == [] and store.get(f"shared/{'a' * 64}", 99)


@pytest.mark.parametrize("files_to_free", [1, 2, 99])
def test_parts_go_from_a_disk_that_has_no_room_for_a_notice(store, files_to_free):
    tier, refusals = watched(store), []
    kept = put(tier, 3, base=3)
    needed = in_shared(store)
    for base in (1, 2):
        tier.delete(put(tier, base, base=base).snapshot)
    files = len(store.walk(""))

    def full(name, key):
        if name == "put" and len(store.walk("")) > files - files_to_free:
            refusals.append(key)
            raise DiskFull("No space left on device")

    tier.store.before = full
    assert len(tier.sweep_parts()) == 2 and refusals and in_shared(store) == needed
    assert_whole(store, kept)


def test_a_write_that_finds_the_disk_full_of_a_part_that_nothing_needs_frees_it(small_disk):
    store = DiskStore(small_disk / "run")
    DurableTier(store).delete(put(DurableTier(store), 1).snapshot)
    put(tier := DurableTier(store), 2, base=2)
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(4 << 20))
    with pytest.raises(DiskFull):
        put(tier, 3, base=2)
    assert_whole(store, put(tier, 3, base=2))
    assert len(store.children("shared")) == 2
