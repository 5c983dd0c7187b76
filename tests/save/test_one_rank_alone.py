"""With `overlap=True`, one rank waits for a step while the other waits for that rank."""

import os

import pytest
import torch
import torch.distributed as dist

import mithril_ckpt as mc
from tests.support.agents import eventually
from tests.support.rank_calls import build, digest, resume, train
from tests.support.runs import NEVER, close_run, committed, open_run


def barrier(me):
    dist.barrier()


def pin(me, root):
    me.ckpt.pin(2, "best")
    return committed(root) == [2]


def wait(me, root):
    me.handle.wait()
    return me.handle.done("memory")


def list_steps(me, root):
    return [step.step for step in me.ckpt.steps()][-1] == 2


def close(me, root):
    me.ckpt.close()
    return committed(root) == [2]


@pytest.mark.parametrize(("call", "nodes"), [(pin, "ab"), (wait, "aa"), (list_steps, "ab"), (close, "aa")])
def test_rank_0_gets_the_step_that_rank_1_has_saved(tmp_path, launch, call, nodes):
    job = launch.job(nodes)
    job.call(open_run, tmp_path, overlap=True, remote_every=NEVER, timeout=60)
    job.call(build, "ddp")
    job.call(train, [1, 2])
    saved = job.call(digest)
    job[1].start(barrier)
    assert job[0].call(call, tmp_path)
    job[0].call(barrier)
    job[1].result()
    if call is pin:
        job.call(train, [3])
        job.call(restore_pin)
    else:
        job.call(close_run)
        job.call(open_run, tmp_path)
        job.call(build, "ddp", 1)
        job.call(resume)
    assert job.call(digest) == saved


def restore_pin(me):
    me.ckpt.restore(me.run.state, "best")


def save_and_write_slowly(me, begun):
    """One native call, which is counted only when it ends. Another rank's wait falls in the middle of it."""
    model = torch.nn.Linear(1500, 1500)
    state = {"optim": torch.optim.SGD(model.parameters()), "model": model}
    left, right = torch.ones(1500, 15_000), torch.ones(15_000, 1500)
    me.handle = me.ckpt.save(1, state)
    if dist.get_rank() == 1:
        os.mkdir(begun)
        model.weight.detach().addmm_(left, right)
        dist.barrier()


def test_a_write_that_is_still_running_is_not_missed(tmp_path, launch):
    job = launch.job("aa")
    job.call(open_run, tmp_path / "run", overlap=True)
    job[0].call(save_and_write_slowly, None)
    job[1].start(save_and_write_slowly, tmp_path / "begun")
    eventually((tmp_path / "begun").exists)
    with pytest.raises(mc.SnapshotDropped, match="changed in place"):
        job[0].call(wait, None)
    assert committed(tmp_path / "run") == []
