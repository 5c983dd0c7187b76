"""A store whose process is stopped holds nobody past the timeout, and nobody who was told to end."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import mithril_ckpt as mc
from mithril_ckpt.recovery import store as group_store
from mithril_ckpt.world import bounded_store as bounded
from tests.support.agents import eventually, freeze
from tests.support.processes import Job, _init_group
from tests.support.rank_calls import restore_own
from tests.support.runs import NEVER, committed, open_run, save_and_wait, state_at

FOR_EVER = 3600


def host_store(me):
    me.server = group_store.serve()
    return me.server.port


@pytest.fixture
def server(launch):
    process = launch.process()
    process.port = process.call(host_store)
    return process


def be_hasty(me):
    bounded._LEAST_PATIENCE_S, bounded._AFTER_SIGTERM_S, bounded._AFTER_SILENCE_S = 0.5, 0.5, 0.2
    group_store.LEAST_SILENCE_S = 0.5


def join(me, port, generation=0):
    me.store = getattr(me, "store", None) or dist.TCPStore("127.0.0.1", port)
    me.ckpt.join(me.store, replica=0, members=[0], generation=generation)


def should_stop(me, step):
    return me.ckpt.should_stop(step)


def fence(me):
    me.ckpt.fence(1)


def load_into(me, root):
    mc.load_into(state_at(0), root, timeout=0.5)


def assert_gave_up(outcome):
    assert isinstance(outcome, mc.Timeout) and "c10d store (no answer" in str(outcome), outcome


def test_a_replicas_calls_time_out_and_work_again_when_the_store_does(tmp_path, launch, server):
    process = launch.process()
    process.call(open_run, tmp_path, timeout=2, remote_every=NEVER)
    process.call(join, server.port)
    process.call(save_and_wait, [1], None)
    process.call(be_hasty)
    freeze(server.pid)
    for call in [(should_stop, 1), (save_and_wait, [2]), (fence,), (join, server.port, 1)]:
        process.start(*call)
        assert_gave_up(process.outcome())
    os.kill(server.pid, signal.SIGCONT)
    eventually(lambda: process.start(should_stop, 2) or process.outcome() is False)
    process.call(save_and_wait, [2], None, durable=True)
    eventually(lambda: committed(tmp_path) == [2])


def test_the_calls_of_a_process_group_time_out(tmp_path, launch, server):
    job = Job(launch.process("a") for _ in range(2))
    for rank, process in enumerate(job):
        process.start(_init_group, server.port, "job", rank, 2)
    for process in job:
        process.result()
    job.call(open_run, tmp_path, timeout=3)
    job.call(be_hasty)
    freeze(server.pid)
    for call in [(should_stop, 1), (restore_own,), (load_into, tmp_path)]:
        for outcome in job.outcomes(*call):
            assert_gave_up(outcome)
    for outcome in job.outcomes(open_run, tmp_path, timeout=0.5):
        assert_gave_up(outcome)


def connect(me, port):
    group_store.connect(f"127.0.0.1:{port}", 0.1)


def test_connecting_times_out(launch, server):
    process = launch.process()
    process.call(be_hasty)
    freeze(server.pid)
    with pytest.raises(mc.Timeout, match=r"No store answered.*no answer"):
        process.call(connect, server.port)
    server.kill()
    with pytest.raises(mc.Timeout, match="No store answered"):
        process.call(connect, server.port)


def signal_once_it_waits(me):
    """The program's own handler, which only takes note, as a framework's does."""
    me.signals = []
    signal.signal(signal.SIGTERM, own := lambda *_: me.signals.append(1))

    def send():
        while True:
            time.sleep(0.05)
            if me.frozen.is_set() and signal.getsignal(signal.SIGTERM) is not own:
                os.kill(os.getpid(), signal.SIGTERM)

    me.frozen = threading.Event()
    threading.Thread(target=send, daemon=True).start()


def train_in_a_group(me, root, server_pid, port, timeout, ask):
    os.environ.update(MITHRIL_STORE=f"127.0.0.1:{port}", MITHRIL_REPLICAS="1", MITHRIL_REPLICA="0")
    model = torch.nn.Linear(1, 1)
    with (
        mc.Checkpointer(root, timeout=timeout, remote_every=NEVER) as ckpt,
        mc.ReplicaGroup(ckpt, {"model": model}, stuck_after=FOR_EVER, save_every=1) as job,
    ):
        for step in job.steps(1000):
            job.commit(model)
            if step == 3:
                bounded._AFTER_SIGTERM_S = 0.5
                freeze(server_pid)
                getattr(me, "frozen", threading.Event()).set()
            if ask:
                ckpt.should_stop(step)


@pytest.mark.parametrize("signalled", [False, True])
def test_a_group_ends_at_the_checkpointers_timeout_or_at_sigterm(tmp_path, launch, server, signalled):
    process = launch.process()
    if signalled:
        process.call(signal_once_it_waits)
    with pytest.raises(mc.GroupStopped, match="told to end" if signalled else r"no answer for \d+ s\)"):
        timeout = FOR_EVER if signalled else 3
        process.call(train_in_a_group, tmp_path, server.pid, server.port, timeout, ask=not signalled)
    assert committed(tmp_path)[-1] == 3


SCRIPT = """
import itertools, sys, torch, torch.distributed as dist, mithril_ckpt as mc
with mc.Checkpointer(sys.argv[1], remote_every=10**9) as ckpt:
    ckpt.join(dist.TCPStore("127.0.0.1", int(sys.argv[2])), replica=0, members=[0], generation=0)
    ckpt.save(1, {"x": torch.ones(1)})
    ckpt.should_stop(1)
    print(flush=True), input()
    ckpt.should_stop(2)
"""


def test_after_sigterm_a_script_exits_and_its_agent_stores_the_step(tmp_path, server):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", SCRIPT, str(tmp_path), str(server.port)]
    with subprocess.Popen(command, text=True, **pipes) as script:
        try:
            script.stdout.readline()
            freeze(server.pid)
            script.terminate()
            errors = script.communicate("\n", timeout=120)[1]
        finally:
            script.kill()
    assert script.returncode == 1 and "told to end" in errors, errors
    eventually(lambda: committed(tmp_path) == [1])


def test_a_signal_handler_may_make_a_call_in_the_middle_of_another():
    store, answers = bounded.BoundedStore(dist.HashStore(), 60), []
    before = signal.signal(signal.SIGUSR2, lambda *_: answers.append(store.add("key", 1)))
    try:
        with store.caller._lock:  # Where the call that it interrupts may be.
            signal.raise_signal(signal.SIGUSR2)
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert answers == [1]
