"""Replica groups under real NCCL, with all ranks on one card.

Each is rehearsed on the CPU against the double of NCCL, which says nothing about a GPU.
"""

import shutil

import pytest
import torch
from torch import nn

import mithril_ckpt as mc
from tests.gpu.card import ON_GPU
from tests.recovery import overlap_ranks
from tests.recovery.jobs import Job
from tests.recovery.test_replace import check_exact
from tests.recovery.trainer import Fault, Script
from tests.support.agents import kill_agents

TOTAL = 8


@pytest.fixture(
    scope="module",
    params=[pytest.param("cuda", id="gpu", marks=ON_GPU), pytest.param("double", id="rehearsal")],
)
def train(request, tmp_path_factory):
    def train(*faults, spares=1, folder=None, **options):
        script = Script(
            folder or tmp_path_factory.mktemp("job"), TOTAL, faults, options, device=request.param
        )
        try:
            return Job(script, spares=spares, refill=False, max_restarts=0, most_gpus=1).run()
        finally:
            print((script.folder / "log").read_text())

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MITHRIL_SOCKET_DIR", str(tmp_path_factory.mktemp("sockets")))
        patch.setenv("NCCL_DEBUG", "WARN")
        if request.param == "double":
            patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
            patch.setattr(torch.cuda, "device_count", lambda: 1)
        yield train
        kill_agents()


@pytest.fixture(scope="module")
def reference(train):
    return train(spares=0)


def test_three_replicas_share_one_card(reference):
    assert reference.code == 0 and len(reference.notes("nccl", size=3)) == 3
    assert not reference.notes("fenced") and not reference.notes("retrying")
    results = reference.results().values()
    assert len({result["shared"] for result in results}) == 1
    assert len({result["data"] for result in results}) == 3


def test_a_restart_sends_the_shares_from_card_to_card(train, reference, tmp_path):
    shutil.copytree(reference.script.folder / "root", tmp_path / "root")
    job = train(spares=0, folder=tmp_path)
    assert job.code == 0 and job.results() == reference.results() and len(job.notes("gathered")) == 3


def test_a_replica_is_killed_between_two_buckets(train, reference):
    check_exact(train(Fault(1, 4, "all-reduce")), reference, [1])


def test_replicas_are_killed_while_connecting_in_the_first_collective_and_in_the_first_step(train, reference):
    faults = Fault(1, 0, "connect"), Fault(1, 0, "NCCL call"), Fault(0, 1, "all-reduce")
    check_exact(train(*faults, spares=3), reference, [0, 1, 1])


def test_a_replica_is_stopped_by_a_signal_while_the_others_kernels_wait_for_it(train, reference):
    job = train(Fault(2, 4, "forward", "freeze"), lease=3)
    check_exact(job, reference, [2])
    assert "frozen" in job.notes("detected")[0]["cause"]


def test_a_survivor_without_room_for_its_buckets_averages_through_host_memory(train, reference):
    job = train(Fault(0, 3, "optimizer", "no room"), Fault(1, 4, "forward"))
    check_exact(job, reference, [1])
    assert any("no room for a bucket" in note["message"] for note in job.notes("warning", replica=0))


@pytest.mark.parametrize(
    "device", [pytest.param("cuda", id="gpu", marks=ON_GPU), pytest.param("double", id="rehearsal")]
)
def test_overlap_gives_the_same_bits_and_never_waits_for_the_device(launch, tmp_path, device):
    replicas = [
        launch.job([node], NCCL_HOSTID=node, NCCL_SOCKET_IFNAME="lo", fresh=device == "cuda")
        for node in "abc"
    ]
    for inside in ("nothing", "FSDP2"):
        for early, again in overlap_ranks.compare(launch, replicas, inside, device, tmp_path):
            assert early >= overlap_ranks.BLOCKS and not again


@pytest.mark.parametrize("device", [pytest.param("cuda", id="gpu", marks=ON_GPU)])
def test_a_restore_needs_no_second_copy_of_a_channels_last_model_on_the_card(tmp_path, device):
    def build():
        layers = nn.Sequential(*(nn.Conv2d(512, 512, 3) for _ in range(64)))
        return layers.to(device, memory_format=torch.channels_last)

    saved, live = build(), build()
    with mc.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"model": saved})
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        ckpt.restore({"model": live})
        extra = torch.cuda.max_memory_allocated() - before
    assert all(map(torch.equal, saved.parameters(), live.parameters()))
    assert extra < sum(parameter.nbytes for parameter in live.parameters()) / 2
