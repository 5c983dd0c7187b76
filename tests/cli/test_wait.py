"""`mithril wait` returns only when the root has what this machine's agents hold."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

import mithril_ckpt as mc
from mithril_ckpt.agent import registry
from tests.support.agents import agent_of, eventually, kill
from tests.support.proxy import FaultyProxy
from tests.support.runs import (
    NEVER,
    assert_holds,
    committed,
    damage_slots,
    open_run,
    save_and_wait,
    save_steps,
)


@contextmanager
def waiting(*args):
    command = [sys.executable, "-m", "mithril_ckpt", "wait", *map(str, args)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def wait(*args):
    with waiting(*args) as process:
        error = process.stderr.read()
        return process.wait(), error


@pytest.fixture
def proxy(s3):
    with FaultyProxy(s3.endpoint) as proxy:
        yield proxy


@pytest.fixture
def trainer(launch, s3, proxy):
    """It has saved three steps to memory alone."""
    trainer = launch.process()
    trainer.call(open_run, f"{s3.url}/run", remote_every=NEVER, storage_options=s3.through(proxy).options)
    trainer.call(save_and_wait, [1, 2, 3])
    return trainer


def test_with_no_agent_it_returns_at_once_and_starts_none(tmp_path, sockets):
    assert wait() == wait(tmp_path / "never-made") == (0, "")
    assert list(sockets.iterdir()) == []


@pytest.mark.parametrize("agent_is_signalled", [False, True])
def test_it_outlasts_signals_and_an_outage_until_a_dead_trainers_steps_are_stored(
    trainer, s3, proxy, agent_is_signalled
):
    with waiting() as process:
        process.send_signal(signal.SIGSTOP)
        with proxy.outage("503") as outage:
            trainer.kill()
            if agent_is_signalled:  # It then exits as soon as it has finished.
                os.kill(agent_of().pid, signal.SIGTERM)
            process.send_signal(signal.SIGCONT)
            assert "waiting for the agent" in process.stderr.readline()
            process.send_signal(signal.SIGTERM)
            process.send_signal(signal.SIGUSR1)
            eventually(lambda: outage.fired)
            assert process.poll() is None
        assert process.wait() == 0, process.stderr.read()
    assert committed(f"{s3.url}/run", s3.options)[-1] == 3


def test_it_has_a_running_trainers_steps_stored_and_only_for_the_root_given(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    with (
        mc.Checkpointer(first, remote_every=NEVER) as one,
        mc.Checkpointer(second, remote_every=NEVER) as other,
    ):
        for ckpt in (one, other):
            save_steps(ckpt, [1, 2]).wait()
        assert wait(f"{first}/")[0] == 0
        assert (committed(first), committed(second)) == ([1, 2], [])
        assert wait()[0] == 0
        assert_holds(mc.load(second), 2)
        save_steps(one, [3]).wait()
        assert one.stats()["agent_restarts"] == 0


def test_the_timeout_names_the_steps_and_the_cause(trainer, proxy):
    with proxy.outage("503"):
        trainer.kill()
        eventually(lambda: "remote tier" in registry.Address.of(agent_of().root, agent_of().node).log_tail())
        status, error = wait("--timeout", 1)
    assert status == 1 and "has not stored steps 2, 3" in error and "SlowDown" in error


def test_a_root_that_needs_a_person_fails_the_wait(tmp_path):
    root = tmp_path / "run"
    with mc.Checkpointer(root, remote_every=NEVER) as ckpt:
        save_steps(ckpt, [1]).wait()
        (root / "snapshots").rename(tmp_path / "aside")
        (root / "snapshots").touch()
        status, error = wait(root)
        assert (
            status == 1 and "cannot store step 1" in error and "A file stands where a folder belongs" in error
        )
        (root / "snapshots").unlink()
        assert wait(root)[0] == 0 and committed(root) == [1]


def test_an_agent_that_dies_meanwhile_fails_the_wait(trainer, proxy):
    with proxy.outage("503"):
        trainer.kill()
        with waiting() as process:
            assert "waiting for the agent" in process.stderr.readline()
            kill(agent_of().pid)
            assert process.wait() == 1 and "ended before it had stored" in process.stderr.read()


def test_a_stopped_agent_is_not_taken_for_one_that_has_finished(trainer):
    os.kill(pid := agent_of().pid, signal.SIGSTOP)
    status, error = wait("--timeout", 0.5)
    os.kill(pid, signal.SIGCONT)
    assert status == 1 and "does not answer" in error


def test_a_step_with_no_good_copy_fails_the_wait(trainer):
    assert damage_slots(agent_of().pid)
    trainer.kill()
    status, error = wait()
    assert status == 1 and "no good copy of step 3" in error


def test_a_wrong_timeout_is_named():
    status, error = wait("--timeout", "-1")
    assert status == 2 and "--timeout" in error
