"""A Checkpointer that is dropped without `close`, as when a notebook's cell is run again."""

import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist

import mithril_ckpt as mc
from mithril_ckpt.save import finalizer
from tests.support.agents import eventually, is_running
from tests.support.runs import NEVER, Training, assert_holds, committed, save_steps, state_at

pytestmark = pytest.mark.filterwarnings("ignore:the Checkpointer of", "ignore:the local tier of node")


def cell(me, root, overlap):
    """Returns the step that it resumed from, and whether it did so exactly."""
    me.ckpt = mc.Checkpointer(root, overlap=overlap, remote_every=NEVER)
    me.run = Training()
    restored, exact = me.ckpt.restore(me.run.state), me.run.digest() == getattr(me, "digest", None)
    me.run.step()
    me.handle = me.ckpt.save(restored.step + 1 if restored else 1, me.run.state)
    me.ckpt.should_stop(1)
    me.digest = me.run.digest()
    return restored and (restored.step, exact)


def usage(me):
    return psutil.Process().num_fds(), threading.active_count()


def drop(me):
    weight = weakref.ref(me.run.model[0].weight)
    del me.ckpt, me.run
    finalizer.await_releases(60)
    eventually(lambda: (gc.collect(), weight())[1] is None)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_cell_that_is_run_again_leaves_nothing_behind_and_loses_no_step(tmp_path, launch, overlap):
    process = launch.process()
    before = process.call(usage)
    assert [process.call(cell, tmp_path, overlap) for _ in range(3)] == [None, (1, True), (2, True)]
    process.call(drop)
    assert sum("dropped without close()" in warning for warning in process.warnings) == 3
    eventually(lambda: process.call(usage) == before and committed(tmp_path)[-1:] == [3])
    os.kill(process.pid, signal.SIGTERM)
    eventually(lambda: not is_running(process.pid))


def test_a_handle_that_outlives_its_checkpointer_still_works(tmp_path):
    with pytest.warns(mc.CheckpointWarning, match="dropped without close"):
        handle = mc.Checkpointer(tmp_path).save(1, state_at(1))
    handle.wait("remote")
    assert_holds(mc.load(tmp_path), 1)


def test_so_does_one_whose_checkpointer_was_collected_in_a_cycle(tmp_path):
    (tmp_path / "disk").touch()  # Holds the step back from the local tier.
    cycle = [mc.Checkpointer(tmp_path / "run", local_dir=tmp_path / "disk/local")]
    cycle.append(cycle)
    handle = cycle[0].save(1, state_at(1))
    with pytest.warns(mc.CheckpointWarning, match="dropped without close"):
        del cycle
        gc.collect()
    finalizer.await_releases(60)
    (tmp_path / "disk").unlink()
    handle.wait("local")


def test_a_handle_says_at_once_that_its_checkpointer_has_detached(tmp_path):
    (tmp_path / "disk").touch()
    with (
        pytest.raises(KeyError),
        mc.Checkpointer(tmp_path / "run", local_dir=tmp_path / "disk/local") as ckpt,
    ):
        handle = save_steps(ckpt, [1])
        handle.wait("remote")
        raise KeyError
    assert handle.done("remote")
    with pytest.raises(mc.CheckpointError, match="local tier when its Checkpointer went away"):
        handle.wait("local")


def collect_elsewhere_under_the_sessions_locks(me, root):
    gc.disable()
    threads, run = threading.active_count(), Training()
    run.optimizer.ckpt = ckpt = mc.Checkpointer(root, overlap=True)  # A cycle, through the hook.
    ckpt.join(dist.HashStore(), replica=0, members=[0], generation=0)
    ckpt.should_stop(1)
    ckpt.save(1, run.state)
    session = ckpt._session
    del ckpt, run

    def collect():
        with session._sending, session.changed:
            gc.collect()

    with ThreadPoolExecutor() as pool:
        pool.submit(collect).result()
    eventually(lambda: threading.active_count() == threads)


def test_it_may_be_collected_on_any_thread_and_sigterm_then_kills_again(tmp_path, launch):
    process = launch.process()
    process.call(collect_elsewhere_under_the_sessions_locks, tmp_path)
    assert "dropped without close()" in process.warnings[0]
    eventually(lambda: committed(tmp_path) == [1])
    os.kill(process.pid, signal.SIGTERM)
    eventually(lambda: not is_running(process.pid))


def test_it_may_be_dropped_while_an_optimizer_goes_through_its_hooks(tmp_path):
    run, held, calls = Training(), [mc.Checkpointer(tmp_path, overlap=True)], []
    saved = run.model[0].weight.detach().clone()

    def drop_it(*_):
        held.clear()
        eventually(lambda: committed(tmp_path) == [1])
        mc.Checkpointer(tmp_path).close()  # Waits for the release.

    run.optimizer.register_step_pre_hook(drop_it)
    held[0].save(1, run.state)
    run.optimizer.register_step_pre_hook(lambda *_: calls.append(1))
    run.step()
    assert calls == [1] and torch.equal(mc.load(tmp_path)["model"]["0.weight"], saved)


SCRIPT = """
import sys, torch, mithril_ckpt as mc
def main():
    model = torch.nn.Linear(9, 9)
    state = {"model": model, "optim": torch.optim.SGD(model.parameters())}
    mc.Checkpointer(sys.argv[1], overlap=True).save(1, state)
main()
"""


def test_a_script_that_ends_just_after_the_drop_keeps_its_overlapped_step(tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0 and "dropped without close()" in done.stderr, done.stderr
    eventually(lambda: committed(tmp_path) == [1])


def test_a_closed_checkpointer_lets_go_of_its_store_without_the_collector(tmp_path):
    gc.disable()
    try:
        store = torch.distributed.HashStore()
        with mc.Checkpointer(tmp_path) as ckpt:
            ckpt.join(store, replica=0, members=[0], generation=0)
            ckpt.save(1, {"weights": torch.ones(3)})
        held = weakref.ref(store)
        del ckpt, store
        assert held() is None
    finally:
        gc.enable()
