"""Replicas that resume together read the checkpoint once between them."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import mithril_ckpt as mc
from mithril_ckpt.format.boxes import Share
from mithril_ckpt.recovery import averaging
from mithril_ckpt.recovery.averaging import LinkFailed
from mithril_ckpt.recovery.replica_pool import loads_of
from mithril_ckpt.restore.pool import Common, pays
from mithril_ckpt.state.tensors import bytes_of
from tests.recipes.jobs import only_when_long
from tests.recovery.jobs import Job, until
from tests.recovery.trainer import Fault, Script
from tests.support.runs import committed, flip_bit, piece_folder
from tests.support.sameness import assert_same

pytestmark = pytest.mark.usefixtures("sockets")
SAVED = 4


def trained(folder, *, ranks=1):
    script = Script(folder, SAVED, options={"save_every": 2}, fsdp=ranks > 1, alike=True)
    job = Job(script, spares=0, ranks=ranks).run()
    assert job.code == 0
    return job


@pytest.fixture(scope="module")
def first(tmp_path_factory, sockets):
    return trained(tmp_path_factory.mktemp("first"))


def copy_of(first, folder, **changes):
    """A script that resumes from the root alone."""
    shutil.copytree(first.script.folder / "root", folder / "root")
    return replace(first.script, folder=folder, **changes)


def ranks_read(job, step=SAVED):
    return {(note["replica"], note["rank"]): note["ranks"] for note in job.notes("read", step=step)}


def shared(job):
    return {(rank, digests["shared"]) for (_, rank), digests in job.results().items()}


def test_each_replica_reads_only_its_own_pieces(tmp_path):
    """A rank reads its sibling's too, for the step counts that they have in common."""
    first = trained(tmp_path / "first", ranks=2)
    job = Job(copy_of(first, tmp_path), spares=0, ranks=2).run()
    assert job.code == 0 and job.results() == first.results() and not job.notes("warning")
    assert ranks_read(job) == {(at, rank): [2 * at, 2 * at + 1] for at, rank in first.results()}


def test_so_it_does_from_memory(first, tmp_path):
    with Job(replace(first.script, folder=tmp_path, gate_at=3), spares=0) as job:
        until(lambda: 2 in committed(tmp_path / "root"), "step 2 to be saved")
        for replica in job.launcher.running.copy().values():
            replica.kill()
        job.await_note("gathered", 3)
        job.open_gate()
    assert job.code == 0 and job.results() == first.results()
    assert ranks_read(job, 2) == {(replica, 0): [replica] for replica in range(3)}


@pytest.mark.parametrize(("replicas", "device"), [(2, "cpu"), (4, "double")])
def test_another_number_of_replicas_cuts_other_shares(first, tmp_path, monkeypatch, replicas, device):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(device == "double"))
    job = Job(copy_of(first, tmp_path, device=device), replicas=replicas, spares=0).run()
    assert job.code == 0 and shared(job) == shared(first) and len(job.notes("gathered")) == replicas


@pytest.mark.parametrize("phase", ["share", "gather"])
def test_a_replica_that_dies_in_the_pool_is_replaced(first, tmp_path, phase):
    job = Job(copy_of(first, tmp_path, faults=(Fault(1, -1, phase),))).run()
    job.check_every_fault_fired()
    assert job.code == 0 and job.results() == first.results() and not job.notes("error")


@pytest.mark.long
@only_when_long
@pytest.mark.parametrize(("action", "timeout"), [("freeze", 10), ("hang", 600)])
def test_a_rank_that_stands_still_in_the_pool_costs_only_its_replica(tmp_path, action, timeout):
    """The group takes longer to find a frozen one than the others' Checkpointers would wait."""
    first = trained(tmp_path / "first", ranks=2)
    faults, options = (
        (Fault(1, -1, "gather", action, rank=1),),
        {"stuck_after": 7 if action == "hang" else 60},
    )
    job = Job(
        copy_of(first, tmp_path, faults=faults, options=options, ckpt_options={"timeout": timeout}), ranks=2
    ).run()
    job.check_every_fault_fired()
    assert job.code == 0 and job.results() == first.results()
    assert {note["replica"] for note in job.notes("error") + job.notes("detected")} == {1}


def test_after_a_bit_flips_on_the_link_each_reads_alone(first, tmp_path):
    script = copy_of(first, tmp_path, faults=(Fault(2, -1, "gather", "flip word"),), options={"lease": 3})
    job = Job(script, spares=0).run()
    job.check_every_fault_fired()
    assert job.code == 0 and job.results() == first.results()
    assert job.notes("retrying") and ranks_read(job) == {(replica, 0): [0, 1, 2] for replica in range(3)}


def test_damage_in_one_share_takes_all_back_a_step(first, tmp_path):
    script = copy_of(first, tmp_path)
    flip_bit(next(piece_folder(tmp_path / "root", SAVED, rank=1).rglob("c/0")))
    job = Job(script, spares=0).run()
    assert job.code == 0 and job.results() == first.results()
    assert [note["step"] for note in job.notes("commit", replica=0)] == [3, 4]
    assert any("restored the older" in note["message"] for note in job.notes("warning"))


@pytest.mark.parametrize(
    ("replicas", "tier", "is_on_device", "piece_mib", "pooled"),
    [
        (2, "root", False, 64, True),
        (4, "memory", True, 1, False),
        (5, "memory", True, 64, True),
        (5, "local", False, 1, True),
        (5, "memory", False, 64, False),
    ],
)
def test_when_a_pool_pays(replicas, tier, is_on_device, piece_mib, pooled):
    pool_double = SimpleNamespace(is_open=True, is_on_device=is_on_device, share=Share(0, replicas))
    first = SimpleNamespace(members=range(replicas), nbytes=piece_mib << 20)
    assert pays(pool_double, first, [] if tier == "root" else [(tier, "a")]) == pooled


def odd_tensors():
    torch.manual_seed(0)
    dtypes = torch.bool, torch.bfloat16, torch.complex128, torch.float8_e4m3fn, torch.float32
    sizes = 3, 333, 17, 1, 1
    return [
        torch.randint(0, 2 if dtype is torch.bool else 256, (size * dtype.itemsize,), dtype=torch.uint8)
        .view(dtype)
        .squeeze()
        for dtype, size in zip(dtypes, sizes, strict=True)
    ]


def gathered_by_hand(spoil=lambda words: None):
    """What each of three replicas holds, after each began with a third of every tensor's bytes."""
    held, loads = [], []
    for replica in range(3):
        targets = []
        with torch.inference_mode(replica == 1):
            for tensor in odd_tensors():
                start, stop = (tensor.nbytes * edge // 3 for edge in (replica, replica + 1))
                bytes_of(tensor)[:start], bytes_of(tensor)[stop:] = 1, 1
                targets.append(Common(((0, 0), b""), tensor, (start, stop)))
        held.append([target.tensor for target in targets])
        loads.append(loads_of(targets, 3))
    for same in zip(*loads, strict=True):
        sent = [torch.full((load.count,), 7) for load in same]
        for load, words in zip(same, sent, strict=True):
            load.pack(words)
        spoil(total := sum(sent))
        for load in same:
            load.unpack(total)
    return held


@pytest.mark.parametrize("bucket_bytes", [5, 64, 1 << 20])
def test_any_bytes_come_through_the_sums(monkeypatch, bucket_bytes):
    monkeypatch.setattr(averaging, "BUCKET_BYTES", bucket_bytes)
    for tensors in gathered_by_hand():
        assert all(map(torch.equal, map(bytes_of, tensors), map(bytes_of, odd_tensors())))


@pytest.mark.parametrize(
    "spoil",
    [torch.Tensor.zero_, lambda words: words[:2].copy_(words[:2].flip(0)), lambda words: words[5].neg_()],
)
def test_words_that_are_lost_swapped_or_changed_are_noticed(spoil):
    with pytest.raises(LinkFailed, match="changed on their way"):
        gathered_by_hand(spoil)


@pytest.mark.filterwarnings("ignore:.*NaN or infinity")
def test_a_changed_script_resumes_from_the_last_healthy_step(first, tmp_path):
    options = {"save_every": 2, "healthy": True, "cast": True, "hyperparameters": "live"}
    script, root = copy_of(first, tmp_path, options=options, lr=0.02, dtype=torch.float64), tmp_path / "root"
    with mc.Checkpointer(root) as ckpt:
        ckpt.restore({})
        ckpt.save(SAVED + 1, {"model": torch.nn.Parameter(torch.tensor(torch.nan))})
    before, job = mc.load(root, SAVED, ["model"]), Job(script, spares=0).run()
    assert job.code == 0 and len(shared(job)) == 1 and len(job.notes("gathered")) == 3
    assert all("went back to step 4" in note["message"] for note in job.notes("warning"))
    after = mc.load(root, keys=["model", "optim"])
    assert_same(after["model"]["4.weight"], before["model"]["4.weight"].double())
    assert after["optim"]["param_groups"][0]["lr"] == pytest.approx(0.02 * 0.99**SAVED)
