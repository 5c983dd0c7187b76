"""Saving and restoring in one process: exactness, schedules, retention and history."""

import dataclasses
import json
import shutil
import time
from datetime import timedelta
from itertools import islice

import psutil
import pytest
import torch
import zarr
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import mithril_ckpt as mc
from mithril_ckpt.format.manifest import decode_manifest
from mithril_ckpt.restore.catalog import Catalog
from mithril_ckpt.wire import local_agents
from tests.support.agents import agent_of, eventually, is_running
from tests.support.runs import (
    NEVER,
    Training,
    assert_holds,
    committed,
    local_folder,
    piece_folder,
    restore_and_check,
    save_steps,
    state_at,
)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_resumed_run_is_bit_identical_and_saving_changes_nothing(tmp_path, overlap):
    reference = Training()
    for _ in range(8):
        reference.step()
    for seed, last in [(0, 0), (1, 3), (2, 8)]:
        run = Training(seed)
        with mc.Checkpointer(tmp_path, overlap=overlap) as ckpt:
            restored = ckpt.restore(run.state)
            if restored is None:
                ckpt.save(0, run.state)  # Before the optimizer has any state.
            for step in range(restored.step + 1 if restored else 1, last + 1):
                run.step()
                ckpt.save(step, run.state)
    assert (restored.step, restored.epoch) == (3, 2)
    assert run.digest() == reference.digest()
    assert committed(tmp_path) == [6, 7, 8]


def test_a_clean_run_leaves_no_agent_and_no_file_but_its_own(tmp_path, sockets):
    with mc.Checkpointer(tmp_path / "run") as ckpt:
        ckpt.reserve(state_at(0))
        save_steps(ckpt, [1])
        agent = agent_of()
        assert (agent.root, agent.held_bytes) == (str(tmp_path / "run"), ckpt.stats()["slot_bytes"])
        assert "libtorch" not in " ".join(m.path for m in psutil.Process(agent.pid).memory_maps())
        assert not psutil.Process(agent.pid).net_connections("inet")
    assert not is_running(agent.pid)
    assert not list(sockets.iterdir())


def test_reading_claims_nothing(tmp_path):
    with mc.Checkpointer(tmp_path / "run", local_dir=tmp_path / "local") as ckpt:
        assert ckpt.restore(state_at(0)) is None
        assert ckpt.steps() == []
    assert not list(tmp_path.iterdir())


def test_int_schedules_store_exactly_their_steps(tmp_path):
    root, local = tmp_path / "run", tmp_path / "local"
    with mc.Checkpointer(root, local_dir=local, local_every=2, remote_every=5, keep=None) as ckpt:
        handles = {step: ckpt.save(step, state_at(step), durable=step == 3) for step in range(1, 12)}
        handles[10].wait()
        assert handles[10].done("remote") and handles[10].done("local") and not handles[9].done("remote")
        for step, tier in [(9, "remote"), (5, "local"), (10, "peer")]:
            with pytest.raises(mc.InvalidArgument, match=f"step {step} is not bound for the {tier}"):
                handles[step].wait(tier)
        assert {step.step: step.tiers for step in ckpt.steps()}[10] == ("memory", "local", "remote")
    assert committed(root) == [3, 5, 10, 11]
    assert committed(local_folder(local)) == [2, 3, 4, 6, 8, 10, 11]
    assert len(list((local_folder(local) / "snapshots").glob("e*"))) == 7  # Step 5 only passed through.


@pytest.mark.parametrize("with_local", [False, True])
def test_a_timed_schedule_stores_some_steps(tmp_path, with_local):
    local = {"local_dir": tmp_path / "local", "local_every": timedelta(seconds=0.02)} if with_local else {}
    root, step = tmp_path / "run", 0
    with mc.Checkpointer(root, remote_every=timedelta(seconds=0.1), keep=None, **local) as ckpt:
        deadline = time.monotonic() + 60
        while len(committed(root)) < 3 and time.monotonic() < deadline:
            step += 1
            handle = ckpt.save(step, state_at(step))
        handle.wait()
        assert 3 <= len(committed(root)) < step
    for stored in committed(root):
        assert_holds(mc.load(root, stored), stored)


def test_retention_spares_pins_milestones_and_strangers(tmp_path):
    root = tmp_path / "run"
    with mc.Checkpointer(root, local_dir=tmp_path / "local", keep=2, keep_every=4) as ckpt:
        save_steps(ckpt, [1]).wait()
        note = piece_folder(root, 1) / "notes.txt"
        note.write_text("mine")
        save_steps(ckpt, [2, 3])
        ckpt.pin(3, "best [so far]/é")
        save_steps(ckpt, range(4, 11))
    assert committed(root) == [3, 4, 8, 9, 10]
    assert committed(local_folder(tmp_path / "local")) == [9, 10]
    assert [path for path in note.parents[1].rglob("*") if path.is_file()] == [note]
    with mc.Checkpointer(root, keep=2, keep_every=4) as ckpt:
        assert restore_and_check(ckpt, "best [so far]/é").step == 3
        with pytest.raises(mc.InvalidArgument, match="already names step 3"):
            ckpt.pin(4, "best [so far]/é")
        ckpt.unpin("best [so far]/é")
        with pytest.raises(mc.StepNotFound, match="no pin named"):
            ckpt.unpin("best [so far]/é")
        restore_and_check(ckpt)
        save_steps(ckpt, [11])
    assert committed(root) == [4, 8, 10, 11]


def test_pinning_brings_a_step_to_the_root_from_any_tier(tmp_path):
    root = tmp_path / "run"
    with mc.Checkpointer(root, local_dir=tmp_path / "local", local_every=2, remote_every=NEVER) as ckpt:
        save_steps(ckpt, range(1, 6))
        ckpt.pin(2, "from disk")
        ckpt.pin(5, "from memory")
        with pytest.raises(mc.StepNotFound, match="step 1"):
            ckpt.pin(1, "gone")
        assert committed(root) == [2, 5]
        assert_holds(mc.load(root, "from disk"), 2)


def test_after_a_rollback_the_new_line_wins(tmp_path):
    with mc.Checkpointer(tmp_path, keep=3) as ckpt:
        save_steps(ckpt, [10, 20, 30])
    with mc.Checkpointer(tmp_path, keep=3) as ckpt:
        assert restore_and_check(ckpt, 10).epoch == 1
        save_steps(ckpt, [20], salt=1).wait()
        assert [(step.step, step.epoch) for step in ckpt.steps()] == [(10, 1), (20, 2)]
    assert_holds(mc.load(tmp_path), 20, salt=1)
    assert_holds(mc.load(tmp_path, 20, epoch=1), 20)
    with pytest.raises(mc.StepNotFound, match=r"epochs \[1\]"):
        mc.load(tmp_path, 30)
    with mc.Checkpointer(tmp_path, keep=3) as ckpt:
        restore_and_check(ckpt, salt=1)
        save_steps(ckpt, [21], salt=1).wait()
        assert_holds(mc.load(tmp_path, 30, epoch=1), 30)
        save_steps(ckpt, [22], salt=1)
    assert committed(tmp_path) == [20, 21, 22]


def test_a_running_job_can_roll_back(tmp_path):
    with mc.Checkpointer(tmp_path, slots=2) as ckpt:
        save_steps(ckpt, [1, 2, 3])
        for salt in (1, 2):
            restore_and_check(ckpt, 2)
            save_steps(ckpt, [3], salt=salt)
        assert restore_and_check(ckpt, salt=2).epoch == 3


def test_restore_reads_only_the_keys_given(tmp_path):
    with mc.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"big": torch.ones(4_000_000), "small": torch.ones(10), "epoch": [1, "a"]})
        few = {"small": torch.zeros(10), "epoch": None}
        assert ckpt.restore(few).bytes_by_tier["memory"] < 100_000
        assert few["epoch"] == [1, "a"] and few["small"].sum() == 10
        rest = {"big": None}
        assert ckpt.restore(rest).bytes_by_tier.keys() == {"memory"}
        assert rest["big"].sum() == 4_000_000


def test_a_state_that_grows_and_shrinks_leaves_no_slot_behind(tmp_path):
    with mc.Checkpointer(tmp_path) as ckpt:
        for step, size in enumerate([10, 3_000_000, 9_000_000, 5, 5, 5], 1):
            ckpt.save(step, state_at(step, size)).wait()
            assert_holds(mc.load(tmp_path), step)
        eventually(lambda: agent_of().held_bytes == ckpt.stats()["slot_bytes"])


def test_hundreds_of_saves_leave_descriptors_threads_and_memory_flat(tmp_path):
    state = {f"t{i}": torch.zeros(16) for i in range(1000)}
    with mc.Checkpointer(tmp_path, remote_every=100) as ckpt:
        usage = []
        for first in (1, 101, 201, 301):
            for step in range(first, first + 100):
                handle = ckpt.save(step, state)
            handle.wait()
            agent = agent_of()
            usage.append(
                [
                    (p.num_fds(), p.num_threads(), p.memory_info().rss)
                    for p in map(psutil.Process, (None, agent.pid))
                ]
            )
    for (fds, threads, rss), (later_fds, later_threads, later_rss) in zip(usage[1], usage[-1], strict=True):
        assert later_fds <= fds + 4 and later_threads <= threads + 4 and later_rss < rss + 10e6


@pytest.mark.parametrize("tier", ["local", "remote", "s3"])
@pytest.mark.filterwarnings("error")
def test_stock_zarr_reads_every_durable_tier(tmp_path, request, tier):
    root, options, state = tmp_path / "run", None, state_at(7, 5_000_000)
    if tier == "s3":
        bucket = request.getfixturevalue("s3")
        root, options = f"{bucket.url}/run", bucket.options
    with mc.Checkpointer(root, local_dir=tmp_path / "local", storage_options=options) as ckpt:
        ckpt.save(7, state)
        ckpt.pin(7, "..")
    local = local_folder(tmp_path / "local")
    group = zarr.open_group(str(local if tier == "local" else root), mode="r", storage_options=options)
    arrays = [node for _, node in group.members(max_depth=None) if isinstance(node, zarr.Array)]
    assert [array.path for array in arrays] == ["snapshots/e1-g0-s7/rank-0"]
    assert arrays[0].nchunks > 1
    (entry,) = decode_manifest((piece_folder(local, 7) / "manifest.json").read_bytes()).entries
    start = entry.boxes[0].position
    assert arrays[0][start : start + entry.nbytes].tobytes() == state["weights"].numpy().tobytes()


def test_load_and_load_into_start_no_agent(tmp_path):
    run = Training()
    run.step()
    with mc.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, run.state)
    other = Training(5)
    other.model.load_state_dict(mc.load(tmp_path, keys=["model"])["model"])
    assert torch.equal(other.model[0].weight, run.model[0].weight)
    other.model[4] = torch.nn.Linear(70, 9)
    with pytest.raises(mc.StateMismatch, match=r"4\.weight"):
        mc.load_into({"model": other.model}, tmp_path)
    assert len(mc.load_into({"model": other.model}, tmp_path, strict=False).skipped) == 2
    assert local_agents.agents() == []


def test_a_step_that_is_replaced_during_a_restore_gives_way_to_the_newer_one(tmp_path, monkeypatch):
    with mc.Checkpointer(tmp_path, remote_every=2) as writer, mc.Checkpointer(tmp_path) as reader:
        save_steps(writer, [2]).wait()
        save_steps(writer, [3]).wait()
        choose = Catalog.choose

        def overtaken(catalog, snapshot):
            if snapshot.step == 3:
                save_steps(writer, [5, 7, 9]).wait()
            return choose(catalog, snapshot)

        monkeypatch.setattr(Catalog, "choose", overtaken)
        assert restore_and_check(reader).step == 9


def test_a_copy_of_a_root_goes_its_own_way_in_a_shared_local_dir(tmp_path):
    first, branch, local = tmp_path / "first", tmp_path / "branch", tmp_path / "local"
    with mc.Checkpointer(first, local_dir=local) as ckpt:
        save_steps(ckpt, [1])
    shutil.copytree(first, branch)
    with mc.Checkpointer(branch, local_dir=local, keep=1) as ckpt:
        restore_and_check(ckpt)
        save_steps(ckpt, [2, 3], salt=1)
    with mc.Checkpointer(first, local_dir=local) as ckpt:
        restored = restore_and_check(ckpt)
        assert (restored.step, restored.bytes_by_tier.keys()) == (1, {"local"})


@pytest.mark.filterwarnings("ignore:'set_vital'", "ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("order", "workers"), [("plain", 0), ("shuffled", 0), ("by epoch", 0), ("by epoch", 1)]
)
def test_a_loop_over_a_stateful_loader_resumes_bit_identically(tmp_path, order, workers):
    def train(root, total):
        run, rows = Training(), torch.arange(12 * 24.0).sin().view(12, 24)
        sampler = DistributedSampler(rows, 1, 0) if order == "by epoch" else None
        loader = StatefulDataLoader(rows, 4, order == "shuffled", sampler, num_workers=workers)
        state = run.state | {"data": mc.PerRank(loader), "epoch": 0}
        with mc.Checkpointer(root, remote_every=NEVER) as ckpt:
            step = restored.step if (restored := ckpt.restore(state)) else 0
            while True:
                if sampler:
                    sampler.set_epoch(state["epoch"])
                for batch in loader:
                    run.optimizer.zero_grad()
                    run.model(batch).sum().backward()
                    run.optimizer.step()
                    ckpt.save(step := step + 1, state)
                    if step == total:
                        return run.digest()
                state["epoch"] += 1

    for stop in (2, 3, 5):  # An epoch has three steps.
        train(tmp_path / "resumed", stop)
    assert train(tmp_path / "resumed", 8) == train(tmp_path / "straight", 8)


@pytest.mark.filterwarnings("ignore:'set_vital'", "ignore:This DataLoader will create")
@pytest.mark.parametrize("workers", [0, 1])
def test_an_open_iterator_follows_its_loader_back(tmp_path, workers):
    def batches(loader):
        while True:
            yield from ((batch.item(), torch.rand(1).item()) for batch in loader)

    def fresh():
        torch.manual_seed(0)
        loader = StatefulDataLoader(range(3), shuffle=True, num_workers=workers)
        return {"data": loader, "rng": mc.RNG()}, batches(loader)

    expected, (state, stream) = list(islice(fresh()[1], 8)), fresh()
    with mc.Checkpointer(tmp_path, remote_every=NEVER) as ckpt:
        assert next(stream) == expected[0]
        for step, wanted in enumerate(expected[1:], 1):  # Each is taken twice, across the ends of epochs too.
            ckpt.save(step, state)
            assert next(stream) == wanted
            ckpt.restore(state)
            assert next(stream) == wanted


def test_what_restore_returns_can_be_logged_as_json(tmp_path):
    with mc.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"x": torch.ones(4)})
        restored = ckpt.restore({"x": None})
    logged = json.loads(json.dumps(dataclasses.asdict(restored)))
    assert logged["bytes_by_tier"] == {"memory": restored.bytes_by_tier["memory"]}
    assert restored.bytes_by_tier["remote"] == 0
