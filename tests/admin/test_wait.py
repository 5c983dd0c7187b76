"""`mithril wait` returns only when the root has what this machine's agents hold."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

import mithril_ckpt as mc
from mithril_ckpt.wire import local_agents
from tests.support.agents import agent_of, eventually, freeze, is_running, kill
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


def agents_log():
    agent = agent_of()
    return local_agents.Address.of(agent.root, agent.node).log_tail()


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
        eventually(lambda: "remote tier" in agents_log())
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


def test_an_agent_that_takes_a_dead_ones_place_does_not_pass_for_it(trainer, s3, proxy):
    with proxy.outage("503"):
        trainer.kill()
        with waiting() as process:
            assert "waiting for the agent" in process.stderr.readline()
            process.send_signal(signal.SIGSTOP)
            kill(agent_of().pid)
            with mc.Checkpointer(f"{s3.url}/run", storage_options=s3.options):
                process.send_signal(signal.SIGCONT)
                assert process.wait() == 1 and "ended before it had stored" in process.stderr.read()


def test_an_agent_that_was_killed_before_is_named_once(trainer):
    trainer.kill_node()
    status, error = wait()
    assert status == 0 and "was killed" in error
    assert wait() == (0, "")


def test_a_rank_that_dies_while_its_agent_is_leaving_keeps_its_piece(launch, s3, proxy):
    """As when Slurm signals every process, and one rank lives a little longer than the other."""
    job, root = launch.job("aa"), f"{s3.url}/run"
    job.call(open_run, root, remote_every=NEVER, storage_options=s3.through(proxy).options)
    job.call(save_and_wait, [1])
    with proxy.outage("503") as outage:
        os.kill(pid := agent_of().pid, signal.SIGTERM)
        eventually(lambda: outage.fired and "remote tier" in agents_log())
        job.call(save_and_wait, [2])
        job[1].kill()
        eventually(lambda: agent_of().trainers == 1)
    eventually(lambda: not is_running(pid))
    assert committed(root, s3.options) == [1, 2]


def test_a_stopped_agent_is_not_taken_for_one_that_has_finished(trainer):
    freeze(pid := agent_of().pid)
    status, error = wait("--timeout", 0.5)
    other_status, other_error = wait("/another/run", "--timeout", 0.5)
    os.kill(pid, signal.SIGCONT)
    assert status == 1 and "does not answer" in error
    assert other_status == 0 and "another run's" in other_error


def test_a_step_with_no_good_copy_fails_the_wait(trainer):
    assert damage_slots(agent_of().pid)
    trainer.kill()
    status, error = wait()
    assert status == 1 and "no good copy of step 3" in error


def test_a_wrong_timeout_is_named():
    status, error = wait("--timeout", "-1")
    assert status == 2 and "--timeout" in error


def test_a_root_that_was_read_from_a_file_with_its_newline_is_named():
    assert "ends with '\\n'" in wait("s3://bucket/run\n")[1]
