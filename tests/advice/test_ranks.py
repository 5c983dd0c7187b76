"""Advice to a job of several ranks, which are real processes."""

import ctypes
import os
import subprocess
from contextlib import closing

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

import mithril_ckpt as mc
from tests.advice.following import refused, stores
from tests.support.agents import eventually, kill_agents
from tests.support.processes import Launcher
from tests.support.runs import assert_holds, committed, open_run, save_and_wait, save_steps
from tests.support.sameness import assert_same

WHOLE = torch.arange(5.0)
CLONE_NEWNS = 0x20000


@pytest.fixture(scope="module")
def _two_ranks():
    with closing(Launcher()) as launcher:
        yield launcher.job("aa")


def _enter(me, folder, environment):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment, MITHRIL_NODE="a", GLOO_SOCKET_IFNAME="lo")


@pytest.fixture
def job(_two_ranks, tmp_path, sockets):
    _two_ranks.call(_enter, tmp_path, dict(os.environ))
    yield _two_ranks
    for folder in filter(os.path.isdir, sockets.iterdir()):
        kill_agents(folder)


def dtensors_are_mended(me):
    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
    partial = DTensor.from_local(WHOLE * (1 + rank), mesh, [Partial()])

    def sharded(cuts, **layout):
        return DTensor.from_local(WHOLE.split(cuts)[rank], mesh, [Shard(0)], **layout)

    with mc.Checkpointer("run") as ckpt:
        with refused(r"redistribute it to Replicate or Shard first, or save PerRank\(tensor.to_local\(\)\)"):
            ckpt.save(1, {"w": partial})
        with refused("pass shape= and stride=.*as torch.chunk does"):
            ckpt.save(1, {"w": sharded([2, 3], shape=(5,), stride=(1,))})
        cured = {
            "replicate": partial.redistribute(mesh, [Replicate()]),
            "shard": partial.redistribute(mesh, [Shard(0)]),
            "own": mc.PerRank(partial.to_local()),
            "chunks": sharded([3, 2], shape=(5,), stride=(1,)),
        }
        ckpt.save(1, cured)
        ckpt.restore(live := dict.fromkeys(cured))
    live["own"] = live["own"].value
    assert_same(
        live, {"replicate": 3 * WHOLE, "shard": 3 * WHOLE, "own": WHOLE * (1 + rank), "chunks": WHOLE}
    )


def a_group_holds_the_whole_mesh(me):
    state = {"w": distribute_tensor(WHOLE, init_device_mesh("cpu", (2,)), [Shard(0)])}
    alone, _ = dist.new_subgroups(1)
    with (
        mc.Checkpointer("run", process_group=alone) as ckpt,
        refused("process_group that holds its whole mesh"),
    ):
        ckpt.save(1, state)
    with mc.Checkpointer("run", process_group=state["w"].device_mesh.get_group()) as ckpt:
        ckpt.save(1, state)
    assert_same(mc.load("run")["w"], WHOLE)


class Average:
    """Makes its tensors at the first update, so a new one has none to restore into."""

    def __init__(self, **tensors):
        self.tensors = tensors

    def state_dict(self):
        return self.tensors

    def load_state_dict(self, saved):
        self.tensors = saved


def a_dtensor_is_restored_beside_its_owner(me):
    weight = distribute_tensor(WHOLE, init_device_mesh("cpu", (2,)), [Shard(0)])
    owners = {"module": nn.ParameterDict({"w": weight}), "plain": {"w": weight}}
    with mc.Checkpointer("run") as ckpt:
        ckpt.save(1, {"ema": Average(w=2 * weight), **owners})
        for key, owner in owners.items():
            with refused("put its owner in the state"):
                ckpt.restore(live := {"ema": Average()})
            ckpt.restore(live | {key: owner})
            assert_same(live["ema"].tensors["w"].full_tensor(), 2 * WHOLE)


def an_optimizer_that_splits_its_state_is_per_rank(me):
    def build():
        model = nn.parallel.DistributedDataParallel(nn.Linear(3, 3))
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.randn(3)).sum().backward()
        own, other = list(model.parameters())[:: 1 - 2 * dist.get_rank()]
        other.grad = None
        optimizer.step()
        for owner, parameter in enumerate(model.parameters()):
            dist.broadcast(parameter.detach(), owner)
        return model, optimizer, own

    (model, optimizer, own), (live_model, live, live_own) = build(), build()
    with mc.Checkpointer("run") as ckpt:
        with refused("wrap it in mc.PerRank"):
            ckpt.save(1, {"model": model, "optim": optimizer}).wait()
        ckpt.save(2, {"model": model, "optim": mc.PerRank(optimizer)}).wait()
        ckpt.restore({"model": live_model, "optim": mc.PerRank(live)})
    assert_same([live_model.state_dict(), live.state[live_own]], [model.state_dict(), optimizer.state[own]])


def local_sgd_and_its_model_are_each_per_rank(me):
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    def build():
        model = nn.parallel.DistributedDataParallel(nn.Linear(3, 3))
        optimizer = PostLocalSGDOptimizer(torch.optim.Adam(model.parameters()), PeriodicModelAverager(4, 4))
        with model.no_sync():
            model(torch.randn(3) + dist.get_rank()).sum().backward()
        optimizer.step()
        return {"model": model, "optim": optimizer}

    state, live = build(), build()
    with mc.Checkpointer("run") as ckpt:
        with refused("wrap it and the model in mc.PerRank"):
            ckpt.save(1, state)
        ckpt.save(1, {key: mc.PerRank(value) for key, value in state.items()})
        ckpt.restore({key: mc.PerRank(value) for key, value in live.items()})
    assert_same(*([value.state_dict() for value in one.values()] for one in (live, state)))


def impatience(handle):
    with refused("is not complete") as caught:
        handle.wait(timeout=0.05)
    return str(caught.value)


def all_ranks_save_the_same_steps(me):
    with mc.Checkpointer("run") as ckpt:
        save_steps(ckpt, [1]).wait()
        if dist.get_rank() == 0:
            handle = save_steps(ckpt, [2])
            eventually(lambda: "Every rank must call save() with the same steps" in impatience(handle))
        dist.barrier()
        (handle if dist.get_rank() == 0 else save_steps(ckpt, [2])).wait()
        handle = save_steps(ckpt, [3 + dist.get_rank()])
        if dist.get_rank() == 0:
            with refused(r"Call save\(\) with the same steps"):
                handle.wait()
            handle = save_steps(ckpt, [4])
        handle.wait()
    assert committed("run") == [1, 2, 4]
    assert_holds(mc.load("run"), 4)


def all_ranks_get_the_same_options(me):
    with refused("Give every rank the same"):
        stores("run", keep=3 + dist.get_rank())
    stores("run", keep=3)


@pytest.mark.parametrize(
    "case",
    [
        dtensors_are_mended,
        a_group_holds_the_whole_mesh,
        a_dtensor_is_restored_beside_its_owner,
        an_optimizer_that_splits_its_state_is_per_rank,
        local_sgd_and_its_model_are_each_per_rank,
        all_ranks_save_the_same_steps,
        all_ranks_get_the_same_options,
    ],
)
def test_on_every_rank(job, case):
    job.call(case)


def variables_are_changed(me, wrong, advice, change):
    def put(variables):
        for name, value in variables.items():
            os.environ[name] = value.format(rank=dist.get_rank(), sockets=sockets)

    sockets = os.environ["MITHRIL_SOCKET_DIR"]
    put(wrong)
    with refused(advice):
        stores("run")
    put(change)
    stores("run")


APART = {"MITHRIL_NODE": "node{rank}"}


@pytest.mark.parametrize(
    ("wrong", "advice", "change"),
    [
        (
            {"MITHRIL_SOCKET_DIR": "{sockets}/{rank}"},
            "one MITHRIL_SOCKET_DIR",
            {"MITHRIL_SOCKET_DIR": "{sockets}"},
        ),
        ({"MITHRIL_SOCKET_DIR": "{sockets}/{rank}"}, "set MITHRIL_NODE apart", APART),
        (APART | {"MITHRIL_HOST": "0.0.0.0"}, "must be one address", {"MITHRIL_HOST": "127.0.0.1"}),
    ],
)
def test_variables_are_changed(job, wrong, advice, change):
    job.call(variables_are_changed, wrong, advice, change)


def mount_own_disk(me, folder):
    """Only this process and its agents see it."""
    if ctypes.CDLL(None).unshare(CLONE_NEWNS):
        return False
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", folder], check=True)
    return True


def store_there(me, root, **options):
    stores(root, timeout=30, **options)


def test_the_root_moves_to_a_place_that_the_nodes_share(launch, tmp_path):
    (own := tmp_path / "own").mkdir()
    job = launch.job("ab")
    if not all(job.call(mount_own_disk, own)):
        pytest.skip("a mount namespace needs root")
    job.call(open_run, own / "run", max_outage=0.1, timeout=30)
    for outcome in job.outcomes(save_and_wait, [1], "remote"):
        assert "all nodes share; a node's own disk is for local_dir" in str(outcome)
    job.kill()
    job = launch.job("ab")
    job.call(mount_own_disk, own)
    job.call(store_there, tmp_path / "shared", local_dir=own / "disk")
