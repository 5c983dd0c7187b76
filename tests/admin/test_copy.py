"""`mithril cp`. tests/faults/test_sweep.py fails each of its storage calls."""

import json
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from msgspec import structs
from torch.utils.data import TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import mithril_ckpt as mc
from mithril_ckpt.admin import copy
from mithril_ckpt.format import paths
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.format.records import Commit
from mithril_ckpt.storage.disk import DiskStore
from mithril_ckpt.tiers.root import Root
from tests.admin.test_other_machines import command, two_nodes
from tests.admin.test_other_machines import machines as machines
from tests.recovery.jobs import Job, until
from tests.recovery.trainer import Script
from tests.support import frozen
from tests.support.commands import attempt, files_in, make_run, mithril, mithril_json, save_once, state_at
from tests.support.runs import (
    NEVER,
    Training,
    assert_holds,
    committed,
    flip_bit,
    local_folder,
    piece_folder,
    save_and_wait,
)
from tests.support.s3 import moto_server

FIXTURES = Path(__file__).parents[1] / "fixtures"


def receipts_in(root, snapshot):
    listed = Root.at(root).record(paths.commit(snapshot), Commit).receipts
    return [structs.replace(one, run="0" * 32, snapshot=SnapshotId(1, 0, snapshot.step)) for one in listed]


def run_of(root):
    return Root.at(root).claim_of(1).run


def images_in(folder):
    return {name: data for name, data in files_in(folder).items() if not name.endswith("zarr.json")}


def assert_no_job_starts(root):
    assert mithril_json("ls", root) == []
    with mc.Checkpointer(root) as ckpt:
        with pytest.raises(mc.Damaged, match="`mithril cp` has not finished it"):
            ckpt.restore(state_at(0))
        with pytest.raises(mc.InvalidArgument, match="already holds"):
            ckpt.save(1, state_at(1))


@pytest.fixture
def before_reading(monkeypatch):
    """Has a call made once, when the copy has begun and has yet to read a piece."""
    calls, begin = [], copy._GoodBlocks.__init__

    def interrupted(*args):
        if calls:
            calls.pop()()
        begin(*args)

    monkeypatch.setattr(copy._GoodBlocks, "__init__", interrupted)
    yield calls.append
    assert not calls


@pytest.mark.parametrize("source", sorted(FIXTURES.glob("v*/*")), ids=lambda path: "/".join(path.parts[-2:]))
def test_each_stored_format_goes_over_byte_for_byte(tmp_path, source):
    before = files_in(source)
    for snapshot in Root.at(source).committed():
        target = tmp_path / f"{snapshot.epoch}-{snapshot.step}"
        report = mithril_json("cp", source, target, "--step", snapshot.step, "--epoch", snapshot.epoch)
        assert (report["step"], report["epoch"], report["source"]["epoch"]) == (
            snapshot.step,
            1,
            snapshot.epoch,
        )
        (made,) = Root.at(target).committed()
        assert receipts_in(target, made) == receipts_in(source, snapshot) and run_of(target) != run_of(source)
        assert images_in(target / paths.snapshot_folder(made)) == images_in(
            source / paths.snapshot_folder(snapshot)
        )
        assert images_in(target / "shared").items() <= images_in(source / "shared").items()
        assert mithril_json("verify", target)["ok"] and Root.at(target).closed_at(1) == made
        assert mithril_json("status", target)["state"] == "closed" and mithril("report", target)
    assert list(tmp_path.iterdir()) and files_in(source) == before


def _train(me, root, seed, total):
    rank = torch.distributed.get_rank()
    run = Training(seed, torch.nn.parallel.DistributedDataParallel, data_seed=10 * seed + rank)
    order = torch.Generator().manual_seed(rank)
    loader = StatefulDataLoader(TensorDataset(torch.arange(100) + 100 * rank), 2, True, generator=order)
    state, seen = run.state | {"loader": mc.PerRank(loader), "mine": mc.PerRank(torch.randn(3))}, []
    with mc.Checkpointer(root, keep=None, remote_every=3) as ckpt:
        restored = ckpt.restore(state)
        for step, (batch,) in zip(
            range(restored.step + 1 if restored else 1, total + 1), loader, strict=False
        ):
            run.step()
            seen.append((batch.tolist(), torch.rand(1).item()))
            ckpt.save(step, state, metrics={"loss": 1 / step})
    return seen[-2:], run.digest(), state["mine"].value.tolist(), restored and restored.metrics


def test_a_job_resumes_from_the_copy_bit_for_bit(tmp_path, launch):
    job = launch.job("aa")
    first = job.call(_train, tmp_path / "run", 0, 5)
    assert "Copied step 3 (epoch 1) (2 ranks" in mithril(
        "cp", tmp_path / "run", tmp_path / "copy", "--step", 3
    )
    shutil.rmtree(tmp_path / "run")
    second = job.call(_train, tmp_path / "copy", 1, 5)
    assert [one[:3] for one in second] == [one[:3] for one in first] and first[0][0] != first[1][0]
    assert second[0][3] == {"loss": 1 / 3} and not any(process.warnings for process in job)
    assert committed(tmp_path / "copy") == [3, 5]


@pytest.mark.long
def test_a_replica_group_resumes_from_the_copy_bit_for_bit(tmp_path):
    script = Script(tmp_path / "first", 4, options={"save_every": 2})
    first = Job(script, replicas=2, spares=0).run()
    mithril("cp", tmp_path / "first/root", tmp_path / "second/root", "--step", 2)
    second = Job(replace(script, folder=tmp_path / "second"), replicas=2, spares=0).run()
    assert (first.code, second.code) == (0, 0) and second.results() == first.results()
    assert {note["step"] for note in second.notes("commit")} == {3, 4} and not second.notes("warning")


@pytest.mark.parametrize("declared", [False, True])
def test_a_step_and_its_shared_part_come_from_memory(tmp_path, declared):
    root, target, run = tmp_path / "run", tmp_path / "copy", frozen.FineTune(declared=declared)
    with mc.Checkpointer(root, remote_every=NEVER) as ckpt:
        run.train(ckpt, [1, 2], "memory")
        assert mithril_json("cp", root, target)["step"] == 2 and committed(root) == []
    parts = frozen.shared_parts(target)
    assert parts.keys() == frozen.shared_parts(root).keys() and len(parts) == 1
    resumed = frozen.FineTune(declared=declared, blank=True)
    with mc.Checkpointer(target) as ckpt:
        assert ckpt.restore(resumed.state).step == 2
        resumed.train(ckpt, [3])
    frozen.after(3).assert_equals(mc.load(target)["model"])
    assert frozen.shared_parts(target) == parts


@pytest.mark.long
def test_a_step_comes_from_the_memory_of_other_machines(tmp_path, machines):
    root, target = tmp_path / "run", tmp_path / "copy"
    two_nodes(machines, root, peers=0).call(save_and_wait, [1])
    assert machines("c").call(command, "cp", root, target)["ranks"] == 2 and committed(root) == []
    assert_holds(mc.load(target), 1)


def test_each_block_comes_from_a_tier_in_which_it_is_good(tmp_path):
    root, local = make_run(tmp_path / "run", local_dir=tmp_path / "nvme"), tmp_path / "nvme"
    flip_bit(piece_folder(root, 3) / "c/0", 0)
    flip_bit(piece_folder(local_folder(local), 3) / "c/0", 5000)
    outcome = attempt("cp", root, tmp_path / "copy")
    assert outcome.status == 1 and "checksum" in outcome.err and "is unfinished" in outcome.err
    assert_no_job_starts(tmp_path / "copy")
    mithril("cp", root, tmp_path / "copy", "--local-dir", local)
    assert torch.equal(mc.load(tmp_path / "copy")["model"]["w"], state_at(3)["model"]["w"])


def test_a_target_that_stores_other_bytes_gets_no_step(tmp_path, monkeypatch):
    root, stage = make_run(tmp_path / "run"), DiskStore.stage
    with monkeypatch.context() as patch:
        patch.setattr(DiskStore, "stage", lambda self, key, data: stage(self, key, bytes(data[:-1]) + b"?"))
        assert "does not read back" in attempt("cp", root, tmp_path / "copy").err
    assert_no_job_starts(tmp_path / "copy")
    mithril("cp", root, tmp_path / "copy")
    assert mithril_json("verify", tmp_path / "copy")["ok"] and committed(tmp_path / "copy") == [3]


def _copy_and_stop_at_the_third_chunk(me, source, target):
    stage = DiskStore.stage

    def stopping(self, key, data):
        if key.endswith("/c/2"):
            os.kill(os.getpid(), signal.SIGSTOP)
        stage(self, key, data)

    DiskStore.concurrency, DiskStore.stage = 1, stopping
    mithril("cp", source, target)


def test_a_killed_copy_goes_on_from_its_good_chunks(tmp_path, launch):
    state = {"w": torch.arange(10_000_000, dtype=torch.int32)}
    root, target, process = save_once(tmp_path / "run", state), tmp_path / "copy", launch.process()
    chunks = target / "snapshots/e1-g0-s1/rank-0/c"
    process.start(_copy_and_stop_at_the_third_chunk, root, target)
    until((chunks / "1").exists, "the second chunk")
    process.kill()
    assert_no_job_starts(target)
    flip_bit(chunks / "1")
    written = (chunks / "0").stat()
    mithril("cp", root, target)
    assert (chunks / "0").stat().st_mtime_ns == written.st_mtime_ns
    assert torch.equal(mc.load(target)["w"], state["w"])
    finished = files_in(target)
    mithril("cp", root, target)
    assert files_in(target) == finished


def test_a_step_in_this_machines_memory_outlasts_a_fast_job(tmp_path, before_reading):
    with mc.Checkpointer(tmp_path / "run", remote_every=NEVER) as ckpt:
        ckpt.save(1, state_at(1)).wait("memory")
        before_reading(lambda: [ckpt.save(step, state_at(step)).wait("memory") for step in range(2, 8)])
        assert mithril_json("cp", tmp_path / "run", tmp_path / "copy")["step"] == 1
    assert torch.equal(mc.load(tmp_path / "copy")["model"]["w"], state_at(1)["model"]["w"])


def test_a_step_that_a_running_job_drops_is_never_copied_short(tmp_path, before_reading):
    root, target = tmp_path / "run", tmp_path / "copy"

    def train(*steps):
        for step in steps:
            ckpt.save(step, state_at(step)).wait("remote")
        until(lambda: all(s.step == steps[-1] for s in Root.at(root).started()), "retention")

    with mc.Checkpointer(root, keep=1, slots=2) as ckpt:
        train(1)
        before_reading(lambda: train(2, 3, 4, 5))
        outcome = attempt("cp", root, target, "--step", 1)
        assert outcome.status == 1 and "was dropped" in outcome.err and "mithril pin" in outcome.err
        assert_no_job_starts(target)
        before_reading(lambda: train(9, 10, 11, 12))
        with pytest.warns(mc.CheckpointWarning, match=r"step 5 .* dropped .* step 12 .* is copied instead"):
            assert mithril_json("cp", root, target)["step"] == 12
    assert [snapshot.step for snapshot in Root.at(target).started()] == [12]
    assert mc.load(target)["step"] == 12 and mithril_json("verify", target)["ok"]


def test_of_two_copies_to_one_root_the_later_wins(tmp_path, before_reading):
    root, target = make_run(tmp_path / "run"), tmp_path / "copy"
    before_reading(lambda: mithril("cp", root, target, "--step", 1))
    assert "has begun to write" in attempt("cp", root, target).err
    assert committed(target) == [1] and mc.load(target)["step"] == 1


def test_a_target_that_is_taken_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root, _ = make_run(tmp_path / "runs/7"), make_run(tmp_path / "other")
    (tmp_path / "link").symlink_to(root)
    (tmp_path / "file").write_text("x")
    for name in ("older", "resumed", "headless"):
        mithril("cp", root, name, "--step", 2 if name == "older" else 3)
    shutil.rmtree("headless/epochs")
    shutil.rmtree("headless/commits")
    with mc.Checkpointer("resumed") as ckpt:
        ckpt.restore(state_at(0))
        ckpt.save(4, state_at(4))
    before = files_in(tmp_path)
    for target, cause in {
        "runs/7/": "is the run",
        f"file://{root}": "is the run",
        "link": "is the run",
        "link/copy": "lies inside",
        "runs": "holds the run",
        **dict.fromkeys(["other", "older", "resumed", "headless"], "already holds a run"),
    }.items():
        outcome = attempt("cp", "runs/7", target)
        assert outcome.status == 2 and cause in outcome.err, (target, outcome)
    assert attempt("cp", root, "file").status == attempt("cp", root, "new", "--step", 9).status == 1
    assert files_in(tmp_path) == before and not Path("new").exists()
    with mc.Checkpointer("live", remote_every=NEVER) as ckpt:
        ckpt.save(1, state_at(1)).wait()
        assert "already holds a run" in attempt("cp", root, "live").err
    mithril("pin", root, 1, "first")
    assert mithril_json("cp", root, "runs/70", "--step", "first")["step"] == 1


def test_a_step_goes_to_a_bucket_on_to_another_service_and_back(tmp_path, s3):
    def options(flag, bucket):
        return [
            part for key, value in bucket.options.items() for part in (flag, f"{key}={json.dumps(value)}")
        ]

    root, url = make_run(tmp_path / "run"), f"{s3.url}/run"
    mithril("cp", root, url, *options("--storage-option", s3))
    assert "lies inside" in attempt("cp", url, f"{url}/copy", *options("--storage-option", s3)).err
    with moto_server() as endpoint:
        other = replace(s3, endpoint=endpoint)
        other.client.create_bucket(Bucket=s3.name)
        mithril("cp", url, url, *options("--storage-option", s3), *options("--dst-storage-option", other))
        mithril("cp", url, tmp_path / "back", *options("--src-storage-option", other))
    assert images_in(piece_folder(tmp_path / "back", 3)) == images_in(piece_folder(root, 3))
    assert mc.load(tmp_path / "back")["step"] == 3
