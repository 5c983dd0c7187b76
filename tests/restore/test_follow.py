"""`mc.follow`, and `mc.load` of steps that only agents hold."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
from datetime import timedelta

import psutil
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import mithril_ckpt as mc
from mithril_ckpt.restore import step_finder
from mithril_ckpt.snapshot.sink import TensorSink
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire.local_agents import agents
from tests.support.agents import eventually
from tests.support.proxy import FaultyProxy
from tests.support.runs import (
    NEVER,
    assert_holds,
    close_run,
    committed,
    flip_bit,
    open_run,
    piece_folder,
    restore_there,
    save_and_wait,
    save_steps,
    state_at,
)
from tests.test_docs import examples

pytestmark = pytest.mark.filterwarnings("error::mithril_ckpt.CheckpointWarning")
LARGE = 5_000_000  # Numbers: an image of two chunks, which take a request each.
PATIENCE_S = 60


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MITHRIL_HOST", "127.0.0.1")
    return tmp_path / "run"


def follower(root, size=50_000, timeout=PATIENCE_S, **options):
    state = state_at(0, size)
    return state, mc.follow(state, root, timeout=timeout, **options)


def take(state, steps, salt=0):
    restored = next(steps)
    assert_holds(state, restored.step, salt)
    return restored


def in_mid_read(monkeypatch, act):
    """Has `act` called in each read of this process, once some of the step is in the state."""
    real = TensorSink.scatter

    def scatter(sink, window, start, *more):
        bad = real(sink, window, start, *more)
        if start == 0:
            act()
        return bad

    monkeypatch.setattr(TensorSink, "scatter", scatter)
    monkeypatch.setattr("mithril_ckpt.tiers.peer.AgentTier.read_threads", 1)


def test_it_takes_the_newest_step_from_memory_and_ends_with_the_run(root):
    state, steps = follower(root)
    with mc.Checkpointer(root, remote_every=NEVER) as ckpt:
        ckpt.save(1, state_at(1) | {"optim": torch.ones(10**6)}, metrics={"loss": 0.5}).wait("memory")
        first = take(state, steps)
        assert (first.step, first.epoch, first.healthy, first.metrics) == (1, 1, True, {"loss": 0.5})
        assert list(first.bytes_by_tier) == ["memory"] and first.bytes_by_tier["memory"] < 300_000
        save_steps(ckpt, [2, 3, 4]).wait("memory")
        assert take(state, steps).step == 4 and committed(root) == []
        save_steps(ckpt, [5])
    assert take(state, steps).step == 5
    assert list(steps) == list(steps) == []

    eventually(lambda: not agents())
    files = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    assert [restored.step for restored in mc.follow(state, root)] == [5]
    assert {path: path.stat().st_mtime_ns for path in root.rglob("*")} == files and not agents()


def _begin_follow(me, root, size=50_000, **options):
    me.state, me.steps = follower(root, size, **options)


def _take(me, salt=0):
    return take(me.state, me.steps, salt)


def _take_all(me):
    return [restored.step for restored in me.steps if not assert_holds(me.state, restored.step)]


def test_it_waits_for_a_run_to_begin(root, launch):
    reader = launch.process()
    reader.call(_begin_follow, root)
    reader.start(_take_all)
    with mc.Checkpointer(root, remote_every=NEVER) as ckpt:
        save_steps(ckpt, range(1, 41))
    taken = reader.result()
    assert taken == sorted(set(taken)) and taken[-1] == 40


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"state": nn.Linear(1, 1)}, "must be a dict"),
        ({"root": 7}, "root"),
        ({"timeout": -1}, "timeout must be"),
        ({"timeout": "10s"}, "timeout must be"),
        ({"cast": "yes"}, "cast must be"),
        ({"strict": None}, "strict must be"),
        ({"process_group": "world"}, "process_group must be"),
    ],
)
def test_bad_arguments_raise_at_the_call(root, arguments, words):
    with pytest.raises(mc.InvalidArgument, match=words):
        mc.follow(**{"state": {}, "root": root, **arguments})


def test_a_timeout_names_its_cause_and_can_be_tried_again(root, tmp_path, monkeypatch):
    state, steps = follower(root, timeout=timedelta(0))
    with pytest.raises(mc.Timeout, match="Check the path"):
        next(steps)
    assert not root.exists()
    with mc.Checkpointer(root, remote_every=NEVER) as ckpt:
        save_steps(ckpt, [1]).wait("memory")
        with monkeypatch.context() as elsewhere, pytest.raises(mc.Timeout, match=r"No agent .*serve=True"):
            elsewhere.setenv("MITHRIL_SOCKET_DIR", str(tmp_path / "another machine"))
            next(steps)
        assert take(state, steps).step == 1
        with pytest.raises(mc.Timeout, match=r"after step 1 .* saves less often") as raised:
            next(steps)
        assert "cut short" not in str(raised.value)
        save_steps(ckpt, [2]).wait("memory")
        assert take(state, steps).step == 2


def test_a_none_takes_each_steps_value_and_a_mismatch_is_named(root):
    state = {"seen": None}
    steps = mc.follow(state, root, timeout=PATIENCE_S)
    with mc.Checkpointer(root) as ckpt:
        for step in (1, 2):
            ckpt.save(step, {"seen": torch.arange(step)}).wait("memory")
            assert next(steps).step == step and torch.equal(state["seen"], torch.arange(step))
        with pytest.raises(mc.StateMismatch, match="absent"):
            next(mc.follow({"absent": 0}, root))
        with pytest.warns(mc.CheckpointWarning, match="absent"):
            assert next(mc.follow({"absent": 0}, root, strict=False)).skipped == ["absent"]


def test_it_casts_and_takes_a_step_that_is_not_healthy_without_a_warning(root):
    model, reader = nn.Linear(4, 4), nn.Linear(4, 4, dtype=torch.bfloat16)
    model.bias.data[0] = torch.inf
    with pytest.warns(mc.CheckpointWarning, match="NaN or infinity"), mc.Checkpointer(root) as ckpt:
        ckpt.save(1, {"model": model})
    with pytest.raises(mc.StateMismatch, match="bfloat16"):
        next(mc.follow({"model": reader}, root))
    assert [restored.healthy for restored in mc.follow({"model": reader}, root, cast=True)] == [False]
    assert torch.equal(reader.weight, model.weight.bfloat16())


def test_the_examples_of_the_guide_run(root, monkeypatch):
    root.mkdir(), monkeypatch.chdir(root)
    with mc.Checkpointer("runs/7") as ckpt:
        ckpt.save(1, {"model": _model(1)})
    used = []
    for code in examples("follow"):
        exec(code, {"mc": mc, "model": _model(), "evaluate": used.append, "roll_out": used.append})
    assert [torch.equal(model[0].weight, _model(1)[0].weight) for model in used] == [True, True]


def test_it_follows_a_crash_a_stop_and_a_restart(root, launch):
    state, steps = follower(root)
    first = launch.process("a")
    first.call(open_run, root, remote_every=2, serve=True)
    first.call(save_and_wait, [1, 2], "remote")
    first.call(save_and_wait, [3])
    assert take(state, steps).step == 3
    first.kill_node()

    second = launch.process("b")
    second.call(open_run, root, remote_every=NEVER, serve=True)
    assert second.call(restore_there).step == 2
    second.call(save_and_wait, [3], salt=1)
    again = take(state, steps, salt=1)
    assert (again.step, again.epoch) == (3, 2)
    second.call(_stop_on_a_signal, 4)
    assert take(state, steps).step == 4
    with pytest.raises(mc.Timeout):  # A job that was told to stop will be back.
        list(follower(root, timeout=0)[1])

    with mc.Checkpointer(root) as ckpt:
        ckpt.restore(state_at(0))
        save_steps(ckpt, [5])
    assert [(restored.step, restored.epoch) for restored in steps] == [(5, 3)]


def _stop_on_a_signal(me, step):
    me.ckpt.should_stop(step - 1)
    os.kill(os.getpid(), signal.SIGUSR1)
    save_steps(me.ckpt, [step])
    assert me.ckpt.should_stop(step)
    me.ckpt.close()


def test_another_machine_reads_a_lost_nodes_piece_from_its_peer(root, launch, tmp_path):
    trainers = launch.job("ab")
    trainers.call(open_run, root, remote_every=NEVER, serve=True)
    trainers.call(_save_model, 1)
    reader = launch.process(MITHRIL_SOCKET_DIR=str(tmp_path / "another machine"))
    reader.call(_follow_model, root, None)
    assert reader.call(_take_model) == (1, {"peer"})
    trainers.call(_save_model, 2, "peer")
    trainers[0].kill_node()  # The coordinator's.
    assert reader.call(_take_model) == (2, {"peer"})


def test_it_follows_a_rollback_in_the_job(root):
    state, steps = follower(root)
    with mc.Checkpointer(root, keep=None) as ckpt:
        save_steps(ckpt, range(1, 6)).wait()
        assert take(state, steps).step == 5
        save_steps(ckpt, [6]).wait()
        ckpt.restore(state_at(0), 2)
        save_steps(ckpt, [3], salt=1).wait("memory")
        back = take(state, steps, salt=1)
        assert (back.step, back.epoch) == (3, 2)
    assert list(steps) == []


def test_a_step_that_the_rollback_command_superseded_is_not_taken_from_memory(root, launch):
    (state, steps), trainer = follower(root, timeout=0), launch.process()
    trainer.call(open_run, root, remote_every=2)
    trainer.call(save_and_wait, [1])
    assert take(state, steps).step == 1
    trainer.call(save_and_wait, [2], "remote")
    trainer.call(save_and_wait, [3])
    subprocess.run([sys.executable, "-m", "mithril_ckpt", "rollback", root, "--step", "2"], check=True)
    assert take(state, steps).step == 2
    with pytest.raises(mc.Timeout):
        next(steps)


def test_it_follows_the_generations_of_replicas_and_takes_no_step_twice(root):
    state, steps = follower(root, timeout=0)
    store = torch.distributed.HashStore()
    with mc.Checkpointer(root, remote_every=NEVER) as ckpt:
        ckpt.join(store, replica=0, members=[0], generation=0)
        save_steps(ckpt, [1]).wait("memory")
        assert take(state, steps).step == 1
        ckpt.join(store, replica=0, members=[0], generation=1)
        save_steps(ckpt, [1]).wait("memory")
        with pytest.raises(mc.Timeout):
            next(steps)
        save_steps(ckpt, [2]).wait("memory")
        assert take(state, steps).step == 2


def _save_in_generation(me, root, port, generation, step):
    open_run(me, root, remote_every=NEVER, serve=True)
    store = torch.distributed.TCPStore("127.0.0.1", port)
    me.ckpt.join(store, replica=0, members=[0], generation=generation)
    save_and_wait(me, [step])


def test_a_coordinator_that_was_left_behind_hides_no_step(root, launch):
    state, steps = follower(root)
    for generation, node in enumerate("ab"):
        launch.process(node).call(_save_in_generation, root, launch.store.port, generation, generation + 1)
        assert take(state, steps).step == generation + 1


def test_a_new_run_in_the_same_place_is_followed_with_a_warning(root, launch):
    (state, steps), old = follower(root), launch.process("old")
    old.call(open_run, root)
    old.call(save_and_wait, [7], "remote")
    assert take(state, steps).step == 7
    old.kill_node()
    shutil.rmtree(root)
    with mc.Checkpointer(root) as ckpt:
        save_steps(ckpt, [1])
    with pytest.warns(mc.CheckpointWarning, match="another run"):
        assert take(state, steps).step == 1


def _stop_in_the_next_read(me):
    patch = pytest.MonkeyPatch()
    me.torn = []

    def stop():
        if not me.torn:
            me.torn.append(me.state["weights"][[0, -1]].tolist())
            os.kill(os.getpid(), signal.SIGSTOP)

    in_mid_read(patch, stop)


def _torn(me):
    return me.torn


def _await_stop(reader):
    eventually(lambda: psutil.Process(reader.pid).status() == psutil.STATUS_STOPPED)


def test_if_one_ranks_read_is_overtaken_all_take_the_newer_step(root, launch, tmp_path):
    readers = launch.job("xy", MITHRIL_SOCKET_DIR=str(tmp_path / "another machine"))
    readers.call(_begin_follow, root, LARGE)
    readers[1].call(_stop_in_the_next_read)
    with mc.Checkpointer(root, remote_every=NEVER, slots=2, serve=True) as ckpt:
        save_steps(ckpt, [1], LARGE).wait("memory")
        for reader in readers:
            reader.start(_take)
        _await_stop(readers[1])
        save_steps(ckpt, [2, 3], LARGE).wait("memory")
        os.kill(readers[1].pid, signal.SIGCONT)
        assert [(reader.result().step, reader.warnings) for reader in readers] == [(3, [])] * 2


def test_followers_that_stop_or_die_in_mid_read_stall_no_save_and_yield_no_mix(root, launch):
    stopped, killed = readers = launch.process(), launch.process()
    with mc.Checkpointer(root, remote_every=NEVER, slots=2, timeout=PATIENCE_S, serve=True) as ckpt:
        for step, reader in enumerate(readers, 1):  # Between them they have both slots open.
            save_steps(ckpt, [step], LARGE).wait("memory")
            reader.call(_begin_follow, root, LARGE)
            reader.call(_stop_in_the_next_read)
            reader.start(_take)
            _await_stop(reader)
        save_steps(ckpt, range(3, 7), LARGE).wait("memory")
        killed.kill()
        save_steps(ckpt, [7], LARGE).wait("memory")
        os.kill(stopped.pid, signal.SIGCONT)
        assert stopped.result().step == 7 and stopped.warnings == []
    ends = [state_at(1, LARGE)["weights"][0].item(), state_at(0, LARGE)["weights"][-1].item()]
    assert stopped.call(_torn) == [ends]


def test_a_follower_that_is_too_slow_takes_stored_steps_and_says_so_once(root, monkeypatch):
    state, steps = follower(root, LARGE)
    saved = []

    def overtake():
        saved.extend(more := [len(saved) + 1, len(saved) + 2])
        save_steps(ckpt, more, LARGE).wait("memory")

    with (
        mc.Checkpointer(root, remote_every=NEVER, slots=2, keep=None) as ckpt,
        monkeypatch.context() as patch,
    ):
        in_mid_read(patch, overtake)
        with pytest.warns(mc.CheckpointWarning, match="leave memory before") as caught:
            for _ in range(2):
                saved.append(stored := len(saved) + 1)
                save_steps(ckpt, [stored], LARGE, durable=True).wait()
                overtake()
                restored = take(state, steps)
                assert (restored.step, list(restored.bytes_by_tier)) == (stored, ["remote"])
        assert len(caught) == 1

        state, steps = follower(root, LARGE, timeout=0)
        shutil.rmtree(root / "commits"), shutil.rmtree(root / "snapshots")
        with pytest.warns(mc.CheckpointWarning), pytest.raises(mc.Damaged, match="parts of several steps"):
            next(steps)
        patch.undo()
        assert take(state, steps).step == saved[-1]


def test_ctrl_c_ends_a_wait_and_says_if_it_cut_a_read_short(root, monkeypatch):
    state, steps = follower(root, LARGE, timeout=None)
    with mc.Checkpointer(root, remote_every=NEVER) as ckpt:
        save_steps(ckpt, [1], LARGE).wait("memory")
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as raised:
            in_mid_read(patch, lambda: signal.raise_signal(signal.SIGINT))
            next(steps)
        assert "parts of several steps" in raised.value.__notes__[0]
        assert take(state, steps).step == 1

        timer = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt) as raised:
            timer.start()
            next(steps)
        assert not hasattr(raised.value, "__notes__")


def test_a_damaged_last_step_is_named_and_leaves_the_state_whole(root):
    with mc.Checkpointer(root) as ckpt:
        save_steps(ckpt, [1, 2])
    eventually(lambda: not agents())
    flip_bit(piece_folder(root, 2) / "c" / "0")
    state, steps = follower(root)
    with pytest.warns(mc.CheckpointWarning, match="passed over step 2 .* damaged"):
        assert take(state, steps).step == 1
    with pytest.raises(mc.Damaged, match="its last step cannot be read"):
        next(steps)
    assert_holds(state, 1)


def test_an_outage_of_the_root_is_waited_out(s3, monkeypatch):
    monkeypatch.setattr("mithril_ckpt.storage.retry.PAUSES_S", ())
    with mc.Checkpointer(s3.url, storage_options=s3.options) as ckpt:
        save_steps(ckpt, [1])
    eventually(lambda: not agents())
    with FaultyProxy(s3.endpoint) as proxy:
        state, steps = follower(s3.url, storage_options=s3.through(proxy).options)
        faults = proxy.inject("500", 1, path="commits"), proxy.inject("500", 2, path="/c/0")
        with pytest.warns(mc.CheckpointWarning, match="to come back"):
            assert take(state, steps).step == 1
        assert [fault.fired for fault in faults] == [1, 2] and list(steps) == []
        assert {seen.method for seen in proxy.requests} == {"GET"}

        proxy.inject("denied", None)
        with pytest.raises(mc.StorageError, match="AccessDenied"):
            next(follower(s3.url, storage_options=s3.through(proxy).options)[1])


def test_an_idle_follower_looks_at_the_root_less_and_less_often(root, monkeypatch):
    class ClockDouble:
        now_s = 0.0

        def monotonic(self):
            return self.now_s

        def sleep(self, seconds):
            self.now_s += seconds

    looks, real = [], Root.committed
    monkeypatch.setattr(step_finder, "time", ClockDouble())
    monkeypatch.setattr(Root, "committed", lambda root: looks.append(root) or real(root))
    with pytest.raises(mc.Timeout):
        next(follower(root, timeout=200)[1])
    assert 100 < len(looks) < 150


def _held(me):
    gc.collect()
    return len(os.listdir("/proc/self/fd")), threading.active_count(), len(gc.get_objects())


@pytest.mark.long
def test_nothing_is_held_between_steps_or_piles_up(root, launch, tmp_path):
    reader = launch.process(MITHRIL_SOCKET_DIR=str(tmp_path / "another machine"))
    reader.call(_begin_follow, root, 100)
    at_first = reader.call(_held)
    with mc.Checkpointer(root, remote_every=NEVER, serve=True) as ckpt:
        for step in range(1, 3000 if os.environ.get("MITHRIL_LONG") == "1" else 150):
            save_steps(ckpt, [step], 100)
            assert reader.call(_take).step == step
            if step == 20:
                *_, objects = reader.call(_held)
        eventually(lambda: reader.call(_held)[:2] == at_first[:2])  # The survey's threads end by themselves.
        assert reader.call(_held)[2] < objects + 100


def _model(step=0):
    torch.manual_seed(step)
    return nn.Sequential(nn.Linear(10, 18), nn.Linear(18, 6))


def _shard(model, how):
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    if how == "fsdp":
        return fully_shard(model, mesh=mesh)
    return parallelize_module(model, mesh, {"0": ColwiseParallel()})


def _save_model(me, step, tier="memory"):
    me.ckpt.save(step, {"model": _shard(_model(step), "fsdp")}).wait(tier)


def _follow_model(me, root, how):
    me.model = _shard(_model(), how) if how else _model()
    me.steps = mc.follow({"model": me.model}, root, timeout=PATIENCE_S)


def _take_model(me):
    if restored := next(me.steps, None):
        for live, saved in zip(me.model.parameters(), _model(restored.step).parameters(), strict=True):
            assert torch.equal(live.full_tensor() if hasattr(live, "full_tensor") else live, saved)
        return restored.step, set(restored.bytes_by_tier)


def test_ranks_on_other_machines_reshard_each_step_and_end_together(root, launch, tmp_path):
    trainers = launch.job("ab")
    readers = launch.job("xyz", MITHRIL_SOCKET_DIR=str(tmp_path / "another machine"))
    trainers.call(open_run, root, remote_every=NEVER, serve=True)
    plain = _model()
    steps = mc.follow({"model": plain}, root, timeout=PATIENCE_S)
    for step, how in enumerate(("tp", None, "fsdp", None), 1):
        if how:
            readers.call(_follow_model, root, how)
        trainers.call(_save_model, step)
        assert readers.call(_take_model) == [(step, {"peer"})] * 3
        assert next(steps).step == step and torch.equal(plain[1].weight, _model(step)[1].weight)
    trainers.call(close_run)
    assert readers.call(_take_model) == [None] * 3


def test_load_asks_the_agents_for_what_the_root_lacks(root):
    with mc.Checkpointer(root, remote_every=2) as ckpt:
        save_steps(ckpt, [1]).wait("memory")
        assert_holds(mc.load(root), 1)
        save_steps(ckpt, [2]).wait()
        save_steps(ckpt, [3]).wait("memory")
        assert_holds(mc.load(root), 2)
        state = state_at(0)
        assert list(mc.load_into(state, root, 3).bytes_by_tier) == ["memory"]
        assert_holds(state, 3)
        with pytest.raises(mc.StepNotFound, match=r"newest steps are \[.*3\]"):
            mc.load(root, 4)
