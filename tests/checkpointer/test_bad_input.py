"""Each mistake gets an error that names its cause, and loses nothing that was saved."""

import shutil
import subprocess
import warnings
from datetime import timedelta

import pytest
import torch

import mithril_ckpt as mc
from mithril_ckpt.tiers.shared_memory import available_bytes
from tests.support.agents import agent_of, eventually
from tests.support.proxy import FaultyProxy
from tests.support.runs import (
    assert_holds,
    committed,
    damage_slots,
    flip_bit,
    local_folder,
    piece_folder,
    restore_and_check,
    save_steps,
    state_at,
)
from tests.support.slow_disks import USUAL_LIMIT_S

pytestmark = pytest.mark.filterwarnings("ignore:the .* tier of node")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"local_every": 5}, "Give local_dir"),
        ({"remote_every": 0}, "remote_every must be an int, 1 or more"),
        ({"remote_every": 1.5}, "int .steps. or a timedelta"),
        ({"remote_every": timedelta(0)}, "more than zero"),
        ({"remote_every": 4, "keep_every": 6}, "divides keep_every"),
        ({"remote_every": timedelta(minutes=1), "keep_every": 6}, "divides keep_every"),
        ({"remote_every": timedelta(minutes=1), "slots": 2}, "slots=3"),
        ({"keep": 0}, "keep must be"),
        ({"slots": 0}, "slots must be"),
        ({"parity_group": 1}, "parity_group must be an int, from 2 to 128"),
        ({"parity_group": "8"}, "parity_group must be an int"),
        ({"parity_group": 4, "peers": 0}, "needs peers from 1 to 3"),
        ({"parity_group": 4, "peers": 4}, "needs peers from 1 to 3"),
        ({"peers": -1}, "peers must be"),
        ({"peer_bytes_per_s": 0}, "peer_bytes_per_s"),
        ({"overlap": "no"}, "overlap must be"),
        ({"timeout": None}, "timeout must be"),
        ({"max_outage": float("nan")}, "max_outage must be"),
        ({"local_dir": "s3://bucket"}, "folder on this node"),
        ({"local_dir": "run/cache"}, "inside the root"),
        ({"process_group": "world"}, "process_group must be"),
    ],
)
def test_bad_options(tmp_path, monkeypatch, sockets, options, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(mc.InvalidArgument, match=cause):
        mc.Checkpointer("run", **options)
    assert not list(tmp_path.iterdir()) and not list(sockets.iterdir())


def test_bad_calls_leave_the_checkpointer_usable(tmp_path):
    with mc.Checkpointer(tmp_path) as ckpt:
        handle = save_steps(ckpt, [5])
        for step in (5, 4):
            with pytest.raises(mc.InvalidArgument, match=f"step {step} does not come after step 5"):
                save_steps(ckpt, [step])
        for step in (-1, 6.0, "6", True, None):
            with pytest.raises(mc.InvalidArgument, match="step must be an int"):
                ckpt.save(step, state_at(6))
        with pytest.raises(mc.UnsupportedState, match=r"extra.*register_codec"):
            ckpt.save(6, {"extra": [object()]})
        with pytest.raises(mc.InvalidArgument, match="tier must be one of"):
            handle.wait("disk")
        with pytest.raises(mc.StepNotFound, match=r"step 4; its newest steps are \[5\]"):
            ckpt.restore(state_at(0), 4)
        for wrong, cause in [
            ({"weights": torch.zeros(3)}, "shape"),
            ({"weights": torch.zeros(50_000, dtype=torch.float64)}, "float64"),
            ({"weights": torch.zeros(50_000), "other": torch.zeros(1)}, "other"),
        ]:
            with pytest.raises(mc.StateMismatch, match=cause):
                ckpt.restore(wrong)
            assert not wrong["weights"].any()
        huge = torch.zeros(1, dtype=torch.uint8).expand(available_bytes())
        with pytest.raises(mc.OutOfMemory, match="3 slots"):
            ckpt.save(6, {"huge": huge})
        assert "memory" in ckpt.steps()[-1].tiers
        save_steps(ckpt, [6])
    assert committed(tmp_path) == [5, 6]


def test_a_root_that_cannot_be_used_is_never_a_new_run(tmp_path, s3):
    (tmp_path / "file").touch()
    for root, options, cause in [
        (tmp_path / "file" / "run", None, "file"),
        ("s3://no-such-bucket/run", s3.options, "no-such-bucket"),
    ]:
        with mc.Checkpointer(root, storage_options=options) as ckpt:
            with pytest.raises(mc.StorageError, match=cause):
                ckpt.restore(state_at(0))
            with pytest.raises(mc.StorageError, match=cause):
                save_steps(ckpt, [1])
    with pytest.raises(mc.StepNotFound, match="holds no checkpoint"):
        mc.load(tmp_path / "typo")


def test_a_full_disk_is_named_and_the_step_lands_once_there_is_room(small_disk):
    root = small_disk / "run"
    with mc.Checkpointer(root) as ckpt:
        save_steps(ckpt, [1]).wait()
        (small_disk / "ballast").write_bytes(bytes(shutil.disk_usage(small_disk).free - 100_000))
        handle = save_steps(ckpt, [2])
        with pytest.raises(mc.StorageError, match="No space left"):
            handle.wait()
        assert_holds(mc.load(root), 1)
        (small_disk / "ballast").unlink()
        handle.wait()
    assert committed(root) == [1, 2]


def test_a_read_only_root_is_named(small_disk):
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    with mc.Checkpointer(small_disk / "run") as ckpt, pytest.raises(mc.StorageError, match="Read-only"):
        save_steps(ckpt, [1])


def test_training_outlasts_an_outage_of_the_root_but_not_max_outage(tmp_path, s3):
    with FaultyProxy(s3.endpoint) as proxy:
        root, options = f"{s3.url}/run", s3.through(proxy).options
        with mc.Checkpointer(
            root, local_dir=tmp_path, storage_options=options, max_outage=None, keep=None
        ) as ckpt:
            save_steps(ckpt, [1]).wait()
            with proxy.outage("503") as outage:
                handle = save_steps(ckpt, range(2, 9))
                handle.wait("local")
                with pytest.raises(mc.Timeout, match="remote tier"):
                    handle.wait("remote", timeout=0.2)
                assert outage.fired
        assert committed(root, s3.options) == list(range(1, 9))
        with mc.Checkpointer(root, storage_options=options, max_outage=0.1) as ckpt:
            restore_and_check(ckpt)
            save_steps(ckpt, [9]).wait()
            with proxy.outage("503"), pytest.raises(mc.StorageError, match=r"max_outage=0\.1"):
                save_steps(ckpt, range(10, 20))
            with pytest.raises(mc.CheckpointError):
                ckpt.close()


def test_retention_that_keeps_failing_warns_and_does_not_stop_training(tmp_path):
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        mc.Checkpointer(tmp_path, keep=1, max_outage=0.001) as ckpt,
    ):
        save_steps(ckpt, [1]).wait()
        ckpt.pin(1, "first")
        (tmp_path / "pins" / "pin-first" / "zarr.json").write_text("{")
        save_steps(ckpt, [2, 3]).wait()
        eventually(lambda: any(fault.age_s > 0.001 for fault in ckpt._session.health.faults))
        save_steps(ckpt, [4]).wait()
    assert sum("old steps cannot be deleted" in str(warning.message) for warning in caught) == 1
    assert committed(tmp_path) == [1, 2, 3, 4]


def test_a_schedule_that_stalls_save_is_said_once(s3, monkeypatch):
    monkeypatch.setattr("mithril_ckpt.save.trainer_slots._STALL_WORTH_SAYING_S", USUAL_LIMIT_S)
    ckpt = mc.Checkpointer(f"{s3.url}/run", storage_options=s3.options, slots=2)
    with ckpt, pytest.warns(mc.CheckpointWarning, match=r"remote_every=1.*timedelta") as caught:
        save_steps(ckpt, range(1, 7), size=2_000_000)
    assert sum("timedelta" in str(warning.message) for warning in caught) == 1


def test_damage_falls_back_to_the_next_tier_then_to_an_older_step(tmp_path):
    root, local = tmp_path / "run", tmp_path / "local"
    with mc.Checkpointer(root, local_dir=local) as ckpt:
        ckpt.reserve(state_at(0))
        save_steps(ckpt, [1, 2]).wait()
        assert damage_slots(agent_of().pid) == 3
        flip_bit(piece_folder(local_folder(local), 2) / "c" / "0")
        with pytest.warns(mc.CheckpointWarning, match="read from another copy"):
            restored = restore_and_check(ckpt)
        assert (restored.step, restored.bytes_by_tier.keys()) == (2, {"memory", "remote"})

        flip_bit(piece_folder(root, 2) / "c" / "0")
        with pytest.raises(mc.Damaged, match="step 2 of"):
            ckpt.restore(mixed := state_at(0), 2)
        with pytest.raises(mc.InvalidArgument, match="failed midway"):
            save_steps(ckpt, [3])
        ckpt.restore({"step": None}, 1)
        with pytest.raises(mc.InvalidArgument, match=r"Restore \['weights'\] again"):
            ckpt.save(3, mixed)
        with pytest.warns(mc.CheckpointWarning) as caught:
            assert restore_and_check(ckpt).step == 1
        assert "restored the older step 1" in str(caught[-1].message)
        save_steps(ckpt, [2], salt=1)
    assert_holds(mc.load(root), 2, salt=1)


def test_an_older_step_is_refused_if_it_would_leave_a_damaged_steps_bytes_behind(tmp_path):
    with mc.Checkpointer(tmp_path) as ckpt:
        save_steps(ckpt, [1])
        ckpt.save(2, state_at(2) | {"head": torch.ones(9)})
    flip_bit(piece_folder(tmp_path, 2) / "c" / "0")
    with pytest.raises(mc.Damaged, match="cannot replace what a damaged step left in head"):
        mc.load_into(state_at(0) | {"head": torch.zeros(9)}, tmp_path, strict=False)
    with pytest.warns(mc.CheckpointWarning, match="older step 1"):
        assert mc.load_into(state_at(0) | {"new": torch.zeros(9)}, tmp_path, strict=False).skipped == ["new"]


def test_a_state_that_is_restored_in_parts_comes_from_one_step(tmp_path):
    def part(key, value=0):
        return {key: torch.full([1 << 20], value)}

    with mc.Checkpointer(tmp_path) as ckpt:
        for step in (1, 2):
            ckpt.save(step, part("damaged", step) | part("intact", step))
    flip_bit(piece_folder(tmp_path, 2) / "c" / "0")
    with mc.Checkpointer(tmp_path) as ckpt:
        assert ckpt.restore(part("intact")).step == 2
        with pytest.raises(mc.Damaged, match=r"read other keys from step 2.*all keys in one call"):
            ckpt.restore(part("damaged"))
    with mc.Checkpointer(tmp_path) as ckpt:
        with pytest.warns(mc.CheckpointWarning, match="older step 1"):
            assert ckpt.restore(part("damaged")).step == 1
        assert ckpt.restore(part("intact")).step == 1
        assert ckpt.restore(part("intact")).step == 2
        ckpt.restore(part("damaged"), 1)
        with pytest.warns(mc.CheckpointWarning, match="other keys from step 1.*step= missing"):
            assert ckpt.restore(part("intact")).step == 2
        with pytest.raises(mc.StateMismatch, match="not replica 9"):
            ckpt.restore(part("intact"), replica=9)


@pytest.mark.parametrize(("name", "in_memory"), [("chunk", True), ("chunk", False), ("record", True)])
def test_an_unreadable_file_on_the_local_disk_keeps_no_step_from_the_root(tmp_path, name, in_memory):
    root, local = tmp_path / "run", tmp_path / "local"
    with mc.Checkpointer(root, local_dir=local, keep=None, slots=3) as ckpt:
        save_steps(ckpt, [1]).wait()
        (root / "epochs").rename(root / "away")
        save_steps(ckpt, [2]).wait("local")
        inside = {"chunk": "snapshots/e1-g0-s2/rank-0/c/0", "record": "commits/e1-g0-s2/zarr.json"}[name]
        (file := local_folder(local) / inside).unlink()
        file.symlink_to(file)  # Every read fails, as on a bad sector.
        later = [] if in_memory else [3, 4, 5]
        for step in later:
            save_steps(ckpt, [step]).wait("local")
        (root / "away").rename(root / "epochs")
        eventually(lambda: committed(root) == ([1, 2] if in_memory else [1, *later]))
        if not in_memory:
            with pytest.warns(mc.CheckpointWarning, match="step 2.*symbolic links"):
                save_steps(ckpt, [6]).wait()


def test_a_run_that_is_all_damaged_raises(tmp_path):
    with mc.Checkpointer(tmp_path) as ckpt:
        save_steps(ckpt, [1, 2])
    shutil.rmtree(tmp_path / "snapshots")
    with mc.Checkpointer(tmp_path) as ckpt, pytest.raises(mc.Damaged, match="every checkpoint"):
        ckpt.restore(state_at(0))


def test_a_damaged_slot_never_reaches_storage(tmp_path):
    with mc.Checkpointer(tmp_path, remote_every=2, keep=1) as ckpt:
        save_steps(ckpt, [2]).wait()
        save_steps(ckpt, [3]).wait()
        damage_slots(agent_of().pid)
        with pytest.raises(mc.SnapshotDropped, match="checksum"):
            ckpt.close()
    assert_holds(mc.load(tmp_path), 2)
