"""All ranks stop at one step, soon after the signal, whatever the store has seen before."""

import os
import random
import signal

import pytest
import torch.distributed as dist

import mithril_ckpt as mc
from mithril_ckpt.world.bounded_store import BoundedStore
from mithril_ckpt.world.preemption import _StopKey
from tests.support.agents import eventually, is_running
from tests.support.rank_calls import restore_own, save_own
from tests.support.runs import NEVER, close_run, open_run


def ask(me, steps, signal_at=None):
    """The step at which this rank was told to stop."""
    for step in steps:
        if step == signal_at:
            os.kill(os.getpid(), signal.SIGTERM)
        if me.ckpt.should_stop(step):
            return step
        if dist.is_initialized():
            dist.barrier()
    return None


def be_signalled(me):
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("when", ["after", "before"])
def test_a_signal_near_a_rollback_stops_the_new_steps(tmp_path, launch, when):
    job = launch.job("aa")
    job.call(open_run, tmp_path, remote_every=NEVER)
    job.call(save_own, [100], "memory")
    assert job.call(ask, range(290, 300)) == [None, None]
    if when == "before":  # Rank 0 is past step 300, so rank 1 names 301, which will not come for long.
        assert not job[0].call(should_stop, 300)
        job[1].call(be_signalled)
        assert not job[1].call(should_stop, 300)
    job.call(restore_own, 100)
    job[0].start(ask, range(101, 400))
    job[1].start(ask, range(101, 400), 105)
    (stopped,) = {process.result() for process in job}
    assert stopped in ({105, 106} if when == "after" else {101})

    job.call(close_run)
    job.call(open_run, tmp_path)
    assert job.call(ask, range(100, 110)) == [None, None]


def should_stop(me, step):
    return me.ckpt.should_stop(step)


def join(me, port, replica, generation):
    me.store = getattr(me, "store", None) or dist.TCPStore("127.0.0.1", port)
    me.ckpt.join(me.store, replica=replica, members=[0, 1], generation=generation)


@pytest.fixture
def replicas(tmp_path, launch):
    def start(generation, which=(0, 1)):
        processes = [launch.process("a") for _ in which]
        for replica, process in zip(which, processes, strict=True):
            process.call(open_run, tmp_path)
            process.call(join, launch.store.port, replica, generation)
        return processes

    return start


def in_turn(processes, step):
    return [process.call(should_stop, step) for process in processes]


@pytest.mark.parametrize("requeued_as", [1, 2])
def test_replicas_stop_after_a_rollback_and_their_requeued_job_does_not(launch, replicas, requeued_as):
    group = replicas(0)
    assert in_turn(group, 300) == [False, False]
    for replica, process in enumerate(group):
        process.call(join, launch.store.port, replica, 1)
    assert in_turn(group, 104) == [False, False]
    group[1].call(be_signalled)
    assert (in_turn(group, 105), in_turn(group, 106)) == ([False, False], [True, True])

    group = replicas(requeued_as)
    assert in_turn(group, 107) == [False, False]
    group[0].call(be_signalled)
    assert in_turn(group, 108) == [True, True]


def test_a_stop_outlives_the_replica_that_asked_for_it(launch, replicas):
    survivor, signalled = replicas(0)
    assert in_turn([survivor, signalled], 9) + in_turn([survivor], 10) == 3 * [False]
    signalled.call(be_signalled)
    assert not signalled.call(should_stop, 10)
    signalled.kill()
    group = [*replicas(1, [1]), survivor]
    survivor.call(join, launch.store.port, 0, 1)
    assert (in_turn(group, 11), in_turn(group, 12)) == ([False, False], [True, True])


@pytest.mark.parametrize("seed", range(4))
def test_ranks_agree_in_any_order_of_calls_and_rollbacks(seed):
    dice, store = random.Random(seed), BoundedStore(dist.HashStore(), 60)
    for trial in range(50):
        steps = [9]
        for _ in range(60):
            steps.append(dice.randrange(steps[-1]) if steps[-1] and dice.random() < 0.2 else steps[-1] + 1)
        ranks = {rank: _StopKey(store, str(trial)) for rank in range(3)}
        calls, signal_at, furthest = [0, 0, 0], dice.randrange(10), None
        while ranks:
            rank = dice.choice(list(ranks))
            wanted = rank == 0 and calls[0] >= signal_at
            furthest = max(calls) if wanted and furthest is None else furthest
            if ranks[rank].stops_at(steps[calls[rank]], wanted=wanted):
                del ranks[rank]
            else:
                calls[rank] += 1
        assert calls == 3 * [furthest]


def overlap_two(me, root):
    first, second = mc.Checkpointer(root), mc.Checkpointer(root)
    assert not first.should_stop(1) and not second.should_stop(1)
    first.close()
    os.kill(os.getpid(), signal.SIGTERM)
    stopped = second.should_stop(2)
    second.close()
    return stopped


def test_sigterm_kills_again_once_two_checkpointers_have_closed_in_the_order_that_they_opened(
    tmp_path, launch
):
    process = launch.process()
    assert process.call(overlap_two, tmp_path)
    os.kill(process.pid, signal.SIGTERM)
    eventually(lambda: not is_running(process.pid))
