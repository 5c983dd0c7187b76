"""A full local disk makes room from its own older steps, or counts as an outage. The root gets its steps."""

import shutil
import warnings

import pytest

import mithril_ckpt as mc
from tests.support.agents import eventually
from tests.support.proxy import FaultyProxy
from tests.support.runs import (
    NEVER,
    assert_holds,
    close_run,
    committed,
    local_folder,
    restore_and_check,
    restore_there,
    save_and_wait,
    save_steps,
)

THIRD = 225_000  # Three such steps fit on the disk, and four do not.


@pytest.fixture
def warned():
    """What has been said of the local tier."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield lambda: [str(w.message) for w in caught if "local tier" in str(w.message)]


def fill(disk):
    (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free))


def test_older_steps_make_room(tmp_path, small_disk, warned):
    (small_disk / "theirs").write_text("not ours")
    with mc.Checkpointer(tmp_path / "run", local_dir=small_disk / "ckpt", remote_every=NEVER, keep=5) as ckpt:
        for step in range(1, 9):
            save_steps(ckpt, [step], THIRD).wait("local")
        assert committed(local_folder(small_disk / "ckpt")) == [6, 7, 8]
    (warning,) = warned()
    assert "older ones are deleted early" in warning and (small_disk / "theirs").exists()


def test_superseded_steps_make_room_before_the_one_that_a_rollback_went_to(tmp_path, small_disk, warned):
    with mc.Checkpointer(
        tmp_path / "run", local_dir=small_disk / "ckpt", remote_every=NEVER, keep_local=9
    ) as ckpt:
        save_steps(ckpt, [1], THIRD).wait("local")
        for _ in range(4):
            save_steps(ckpt, [2], THIRD).wait("local")
            assert restore_and_check(ckpt, 1, size=THIRD).step == 1
        assert committed(local_folder(small_disk / "ckpt")) == [1, 2, 2]


@pytest.mark.parametrize("local_every", [1, NEVER])
def test_with_no_room_training_goes_on_and_the_root_gets_every_step(
    tmp_path, small_disk, warned, local_every
):
    root = tmp_path / "run"
    for job in range(2):  # The second starts on the full disk.
        with mc.Checkpointer(root, local_dir=small_disk / "ckpt", local_every=local_every, keep=None) as ckpt:
            if job:
                restore_and_check(ckpt, size=THIRD)
            else:
                fill(small_disk)
            for step in range(10 * job + 1, 10 * job + 11):
                handle = save_steps(ckpt, [step], THIRD)
                if step % 5 == 0:
                    handle.wait()
    assert committed(root) == list(range(1, 21))
    assert_holds(mc.load(root), 20)
    # Each job hears once of the disk, and once of the first step that its schedule lost.
    assert len(warned()) == (4 if local_every == 1 else 2)
    assert all("No space left" in warning for warning in warned())


def test_the_newest_step_stays_and_the_tier_comes_back_with_the_room(tmp_path, small_disk, warned):
    with mc.Checkpointer(tmp_path / "run", local_dir=small_disk / "ckpt", remote_every=NEVER) as ckpt:
        save_steps(ckpt, [1], THIRD).wait()
        (small_disk / "ballast").write_bytes(bytes(shutil.disk_usage(small_disk).free - 400_000))
        for step in range(2, 8):
            with pytest.raises(mc.SnapshotDropped, match=r"local tier.*No space left"):
                save_steps(ckpt, [step], THIRD).wait()
        assert committed(local_folder(small_disk / "ckpt")) == [1]
        assert shutil.disk_usage(small_disk).free == 400_000 // 4096 * 4096
        (small_disk / "ballast").unlink()
        save_steps(ckpt, [8], THIRD).wait()
        assert committed(local_folder(small_disk / "ckpt")) == [1, 8]
        eventually(lambda: not ckpt._session.health.faults)


def test_a_full_disk_is_held_to_max_outage(tmp_path, small_disk, warned):
    fill(small_disk)
    with (
        pytest.raises(mc.StorageError, match=r"No space left.*max_outage=0\.1"),
        mc.Checkpointer(tmp_path / "run", local_dir=small_disk / "ckpt", max_outage=0.1) as ckpt,
    ):
        save_steps(ckpt, range(1, 10_000))


def test_steps_that_await_upload_are_not_deleted_for_room(small_disk, s3, warned):
    root = f"{s3.url}/run"
    with FaultyProxy(s3.endpoint) as proxy:
        options = s3.through(proxy).options
        with mc.Checkpointer(root, local_dir=small_disk, storage_options=options, keep=None) as ckpt:
            save_steps(ckpt, [1], THIRD).wait()
            with proxy.outage("503") as outage:
                for step in (2, 3, 4):
                    save_steps(ckpt, [step], THIRD).wait("local")
                with pytest.raises(mc.SnapshotDropped, match="No space left"):
                    save_steps(ckpt, [5], THIRD).wait("local")
                assert outage.fired
    assert committed(root, s3.options) == [1, 2, 3, 4, 5]


def open_with_disk(me, root, local_dir):
    me.ckpt = mc.Checkpointer(root, local_dir=local_dir, remote_every=4, keep=None)


def test_one_full_node_neither_stops_the_job_nor_fills_the_others(tmp_path, small_disk, launch):
    root, healthy = tmp_path / "run", tmp_path / "healthy"
    fill(small_disk)
    job = launch.job("aab")
    for rank, local_dir in zip(job, (healthy, healthy, small_disk / "ckpt"), strict=True):
        rank.start(open_with_disk, root, local_dir)
    for rank in job:
        rank.result()
    job.call(save_and_wait, range(1, 25), "remote")
    eventually(lambda: len(list(healthy.glob("*/snapshots/*/"))) <= 3)  # Those that are still in slots.
    assert [restored.step for restored in job.call(restore_there)] == [24] * 3
    job.call(close_run)
    assert committed(root) == [4, 8, 12, 16, 20, 24]
    assert any("local tier of node b" in warning for warning in job[0].warnings)
