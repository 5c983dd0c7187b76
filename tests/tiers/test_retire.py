"""Retention in a real folder, against a pin or a rescue that lands in the middle of it."""

import os
import re
import shutil
import threading
from pathlib import Path

import psutil
import pytest

import mithril_ckpt as mc
from mithril_ckpt.errors import Damaged, StepNotFound, StorageError
from mithril_ckpt.format import paths, records
from mithril_ckpt.restore import pinning
from mithril_ckpt.restore.catalog import Catalog
from mithril_ckpt.restore.sources import Sources
from mithril_ckpt.tiers import notices
from mithril_ckpt.tiers.root import Root
from tests.support.agents import kill
from tests.support.rules import RUN, receipt, snap
from tests.support.runs import assert_holds, piece_folder, save_steps


def store_piece(root, step):
    folder = paths.piece_folder(snap(step), 0)
    root.store.put(f"{folder}/c/0", bytes(4096))
    root.store.put(f"{folder}/{paths.NODE}", records.encode_array(receipt(step)))


@pytest.fixture
def root(tmp_path):
    root = Root.at(tmp_path / "run")
    for step in (1, 2):
        store_piece(root, step)
    root.commit([receipt(2)])
    return root


@pytest.mark.parametrize("committed", [True, False])
def test_a_pinner_sees_a_delete_from_the_last_look_at_pins_until_the_pieces_are_gone(root, committed):
    if committed:
        root.commit([receipt(1)])
    assert not root.is_retiring(snap(1))
    seen, pins, delete = [], root.pins, root.store.delete

    def look():
        if root.store.walk(paths.piece_folder(snap(1), 0)):
            seen.append(root.is_retiring(snap(1)))

    def last_look_at_pins():
        root.commit([receipt(1)])  # As a crashed job's agent may, at any moment.
        look()
        root.store.delete = lambda keys: (delete(keys), look())
        return pins()

    root.pins = last_look_at_pins
    root.retire([snap(1)])
    assert len(seen) > 2 and all(seen)
    assert root.started() == [snap(2)]


def test_a_pin_is_not_promised_between_two_deletes_of_its_step(tmp_path, monkeypatch):
    monkeypatch.setattr(pinning, "_RETENTION_WAIT_S", 0)
    with mc.Checkpointer(tmp_path / "run") as ckpt:
        save_steps(ckpt, [1]).wait("remote")
        slow, quick = Root.at(tmp_path / "run"), Root.at(tmp_path / "run")
        delete = slow.delete

        def overtaken(*args):
            quick.retire([snap(1)])
            assert quick.lacks(snap(1), 1) == [0]
            with pytest.raises(StepNotFound, match="retention is deleting"):
                ckpt.pin(1, "best")  # It would copy the step back from memory.
            delete(*args)

        slow.delete = overtaken
        slow.retire([snap(1)])
        assert slow.started() == []
        ckpt.pin(1, "best")
    assert_holds(mc.load(tmp_path / "run", step="best"), 1)


def _stall_before_deleting(me, where):
    root, stalled = Root.at(where), threading.Event()
    root.delete = lambda *_: (stalled.set(), threading.Event().wait())
    threading.Thread(target=root.retire, args=([snap(1)],), daemon=True).start()
    assert stalled.wait(60)


@pytest.mark.parametrize("reaped", [True, False])
def test_the_notice_of_another_process_stands_until_that_is_gone(root, launch, reaped):
    """In a container with no init, nobody reaps a killed agent."""
    other = launch.process(fresh=True)  # Not from the fork server, which would reap it.
    other.call(_stall_before_deleting, root.where)
    root.retire([snap(1)])
    assert root.is_retiring(snap(1)) and root.lacks(snap(1), 1) == [0]
    if reaped:
        other.kill()
    else:
        kill(other.pid)
    assert psutil.pid_exists(other.pid) != reaped
    root.retire([snap(1)])
    assert root.started() == [snap(2)]


@pytest.mark.parametrize("poster", [("f" * 16, os.getpid()), None], ids=["another machine", "an old release"])
def test_a_notice_whose_process_is_out_of_sight_stands_for_an_hour(root, poster):
    root.store.put(paths.notice(snap(1), "0" * 16, poster), b"{}")
    now_s = 0.0
    root.notices = notices.Notices(lambda: now_s)
    for now_s in (5.0, 4 + notices.LIFE_S, 5 + notices.LIFE_S):
        root.retire([snap(1)])
        assert root.is_retiring(snap(1)) == (now_s < 5 + notices.LIFE_S)
    assert root.started() == [snap(2)]


def test_an_earlier_release_waits_for_a_notice_and_does_not_take_it_for_its_own(root):
    folder, seen = Path(root.where, paths.snapshot_folder(snap(1))), []
    root.delete = lambda *_: seen.extend(folder.glob("retiring-*/*"))
    root.retire([snap(1)])
    (notice,) = seen
    assert re.fullmatch("retiring-[0-9a-f]{16}", notice.parent.name) and notice.name != "zarr.json"


def test_the_notice_of_a_delete_that_failed_goes_with_the_next(root):
    broken = Root.at(root.where)
    broken.store.delete = failing(transient=True)
    with pytest.raises(StorageError, match="injected"):
        broken.retire([snap(1)])
    assert root.is_retiring(snap(1))
    root.retire([snap(1)])
    assert root.started() == [snap(2)]


def test_a_rescue_that_loses_to_retention_leaves_no_record(root):
    commit = root.commit
    root.commit = lambda receipts, extra: (root.retire([snap(1)]), commit(receipts, extra=extra))
    assert not root.commit_if_whole(RUN, snap(1), 1)
    assert root.committed() == [snap(2)]


def test_a_pin_fails_if_all_that_is_left_is_a_late_commit_record(root):
    catalog = Catalog.survey(Sources(root))
    assert snap(1) in catalog.restorable()
    root.retire([snap(1)])
    root.commit([receipt(1)], extra=True)  # By a rescue, which has yet to take it back.
    with pytest.raises(Damaged, match="no tier holds a good copy"):
        pinning.pin(catalog, snap(1), "best")
    assert root.pins() == {}


def test_a_pin_copies_the_pieces_that_a_committed_step_has_lost(tmp_path):
    with mc.Checkpointer(tmp_path / "run") as ckpt:
        save_steps(ckpt, [1]).wait()
        shutil.rmtree(piece_folder(tmp_path / "run", 1))
        ckpt.pin(1, "best")
    assert_holds(mc.load(tmp_path / "run", step="best"), 1)


def test_a_pin_that_turns_up_stops_the_delete(root):
    root.commit([receipt(1)])
    root.pin("late", snap(1))
    root.retire([snap(1)])
    assert root.committed() == [snap(1), snap(2)] and not root.is_retiring(snap(1))


def failing(*, transient):
    def call(*_):
        raise StorageError("injected", transient=transient)

    return call


def test_nothing_is_deleted_without_a_notice_unless_the_disk_may_be_full(root):
    root.store.put = failing(transient=True)
    with pytest.raises(StorageError, match="injected"):
        root.retire([snap(1)])
    assert root.started() == [snap(1), snap(2)]
    root.store.put = failing(transient=False)
    root.retire([snap(1)])
    assert root.started() == [snap(2)]


def test_a_delete_that_never_began_does_not_stand_in_the_way_of_a_pin(root):
    root.pins = failing(transient=True)
    with pytest.raises(StorageError, match="injected"):
        root.retire([snap(1)])
    assert not root.is_retiring(snap(1))


def test_a_rank_whose_pin_fails_leaves_the_pin_that_another_was_promised(root):
    unlucky, lucky = (Catalog.survey(Sources(Root.at(root.where))) for _ in range(2))
    unlucky.root.is_retiring = lambda _: (pinning.pin(lucky, snap(2), "best"), failing(transient=True)())
    with pytest.raises(StorageError, match="injected"):
        pinning.pin(unlucky, snap(2), "best")
    assert root.pins() == {"best": snap(2)}


def test_a_backlog_is_deleted_side_by_side_after_one_look_at_the_pins(root):
    steps = range(3, 3 + 2 * root.read_threads)
    for step in steps:
        store_piece(root, step)
    together = threading.Barrier(root.read_threads, timeout=60)
    delete, look, calls = root.delete, root.pins, []
    root.delete = lambda *args: (together.wait(), delete(*args))
    root.pins = lambda: calls.append("look") or look()
    root.retire(list(map(snap, steps)), lambda: calls.append("progress"))
    assert root.started() == [snap(1), snap(2)] and calls == ["look"] + ["progress"] * len(steps)
