"""The entry point, as PID 1 of its own namespace."""

import os
import signal
import subprocess

import pytest

from tests.recipes.jobs import RECIPES, TRAIN, Log, container, only_when_long

ENTRYPOINT = RECIPES / "entrypoint.sh"
TORCHRUN = "torchrun", "--nproc-per-node=2"


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "log")


def test_torchrun_alone_loses_the_snapshot(root, log):
    with container([*TORCHRUN, TRAIN, root.url], log.path) as job:
        log.await_training()
        job.init.terminate()
        assert job.status() == 1
    assert "got signal: 15" in log.path.read_text()
    assert root.committed() == []


def test_a_loop_that_dies_of_sigterm_keeps_its_newest_snapshot(root, log):
    with container([ENTRYPOINT, *TORCHRUN, TRAIN, root.url], log.path) as job:
        log.await_training()
        job.init.terminate()
        root.catch_up(when=log.waits)
        assert job.status() == 143
    assert log.said("stopped") == [[], []]
    assert root.committed()[-1] >= log.snapshotted()


def test_a_loop_with_should_stop_keeps_the_step_that_it_stopped_at(root, log):
    with container([ENTRYPOINT, *TORCHRUN, TRAIN, root.url, "--should-stop"], log.path) as job:
        log.await_training()
        job.init.terminate()
        root.catch_up()
        assert job.status() == 143
    (step,) = root.committed()
    assert log.said("stopped") == [[str(step)]] * 2


@pytest.mark.long
@only_when_long
def test_a_rank_that_torchrun_kills_while_it_closes_keeps_its_step(root, log, monkeypatch):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1")
    with container([ENTRYPOINT, *TORCHRUN, TRAIN, root.url, "--should-stop"], log.path) as job:
        log.await_training()
        job.init.terminate()
        root.catch_up(when=log.waits)
        assert job.status() == 143
    assert "forcefully exiting" in log.path.read_text()
    assert root.committed()[-1] >= log.snapshotted()


@pytest.fixture
def mithril_double(tmp_path, monkeypatch):
    """Takes the place of `mithril`. It signals the entry point, and exits with $WAIT_STATUS."""
    double = tmp_path / "mithril"
    double.write_text('#!/bin/sh\nkill -TERM $PPID; echo "mithril $*"; exit ${WAIT_STATUS:-0}\n')
    double.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")


@pytest.mark.parametrize(("command", "wait", "status"), [(0, 0, 0), (7, 0, 7), (0, 1, 1), (7, 1, 7)])
def test_the_status_is_the_commands_unless_only_the_wait_failed(
    mithril_double, monkeypatch, command, wait, status
):
    monkeypatch.setenv("WAIT_STATUS", str(wait))
    script = 'echo "$1"; exit $0'
    done = subprocess.run([ENTRYPOINT, "sh", "-c", script, str(command), "a  $b *"], stdout=subprocess.PIPE)
    assert (done.returncode, done.stdout) == (status, b"a  $b *\nmithril wait\n")


COMPLIANT = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("ready", flush=True)
print(signal.sigwait([signal.SIGTERM]).name)
"""


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
def test_a_command_that_stops_with_0_is_not_taken_for_finished(mithril_double, name):
    command = [ENTRYPOINT, "python", "-c", COMPLIANT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0) as job:
        try:
            assert job.stdout.readline() == b"ready\n"
            job.send_signal(signal.Signals[name])
            assert job.stdout.read() == b"SIGTERM\nmithril wait\n"
            assert job.wait() == 143
        finally:
            if job.returncode is None:
                os.killpg(job.pid, signal.SIGKILL)  # The command too, which would wait for ever.
