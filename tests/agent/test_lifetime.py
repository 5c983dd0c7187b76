"""An agent that keeps dying, a sidecar that comes back, a cleaned folder, and a machine short of threads."""

import os
import shutil
import signal
import stat
import subprocess
import sys

import pytest

import mithril_ckpt as mc
from mithril_ckpt.wire import local_agents
from tests.support.agents import agent_of, eventually, in_agents, is_running, kill, sidecar
from tests.support.frozen import FineTune
from tests.support.runs import (
    NEVER,
    assert_holds,
    close_run,
    committed,
    open_run,
    restore_and_check,
    restore_there,
    save_and_wait,
    save_steps,
    state_at,
)


def serves(process):
    assert process.stdout.readline().startswith("agent of node"), process.stderr.read()
    return agent_of().pid == process.pid


def test_a_python_without_linuxs_optional_calls_saves_and_passes_the_doctor(tmp_path, monkeypatch):
    """A double of conda-forge's and uv's builds. CI also runs the demo under the real one."""
    (tmp_path / "sitecustomize.py").write_text(
        "import fcntl, os, signal\n"
        "for module in (fcntl, os, signal):\n"
        "    for name in dir(module):\n"
        "        if name.startswith(('memfd_', 'MFD_', 'pidfd_')) or '_SEAL' in name:\n"
        "            delattr(module, name)\n"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    script = (
        "import os, sys, mithril_ckpt as mc\n"
        "from mithril_ckpt.cli.main import main\n"
        "assert not hasattr(os, 'memfd_create')\n"
        "with mc.Checkpointer(sys.argv.pop()) as ckpt:\n"
        "    ckpt.save(1, {'step': 1})\n"
        "main()\n"
    )
    subprocess.run([sys.executable, "-c", script, "doctor", tmp_path / "run"], check=True)
    assert mc.load(tmp_path / "run") == {"step": 1}


BREAKS = {
    "at its start": ("raise SystemExit('no such library')", "does not start: .*no such library"),
    "when it allocates": (
        "import os\ndel os.posix_fallocate",
        "8 times in a row.*has no attribute 'posix_fallocate'",
    ),
    "when it allocates, and is slow to say why": (
        "import os, time, traceback\n"
        "del os.posix_fallocate\n"
        "def slow_double(error, real=traceback.format_exception):\n"
        "    time.sleep(0.3)\n"
        "    return real(error)\n"
        "traceback.format_exception = slow_double",
        "8 times in a row.*has no attribute 'posix_fallocate'",
    ),
    "when it writes": (
        "import os\nos.pwrite = lambda *_: os.kill(os.getpid(), 9)",
        "8 times in a row.*OOM killer",
    ),
}


@pytest.mark.parametrize("when", BREAKS)
def test_an_agent_that_keeps_dying_raises_with_its_own_error(tmp_path, monkeypatch, when):
    code, cause = BREAKS[when]
    in_agents(monkeypatch, tmp_path, code)
    with pytest.raises(mc.CheckpointError, match=f"(?s){cause}"), mc.Checkpointer(tmp_path / "run") as ckpt:
        save_steps(ckpt, range(1, 10))


def test_an_agent_that_dies_often_but_gets_further_is_always_replaced(tmp_path):
    with mc.Checkpointer(tmp_path) as ckpt:
        for step in range(1, 11):
            save_steps(ckpt, [step]).wait()
            kill(agent_of().pid)
    assert_holds(mc.load(tmp_path), 10)


def test_a_restarted_sidecar_takes_over_from_the_trainers_agent(tmp_path):
    with sidecar(tmp_path) as first:
        assert serves(first)
        with mc.Checkpointer(tmp_path, remote_every=NEVER) as ckpt:
            save_steps(ckpt, [1]).wait()
            kill(first.pid)
            save_steps(ckpt, [2]).wait()
            stand_in = agent_of().pid
            with sidecar(tmp_path) as second:
                assert serves(second)
                eventually(lambda: not is_running(stand_in))
                assert 2 in committed(tmp_path)
                save_steps(ckpt, [3]).wait()
                assert restore_and_check(ckpt, 3).bytes_by_tier.keys() == {"memory"}
                ckpt.close()
                assert agent_of().pid == second.pid


def test_a_sidecar_stores_what_a_dead_trainers_agent_holds_before_it_takes_over(tmp_path, launch):
    root, aside = tmp_path / "run", tmp_path / "aside"
    trainer = launch.process()
    trainer.call(open_run, root, remote_every=NEVER)
    trainer.call(save_and_wait, [1])
    root.rename(aside)
    root.touch()
    trainer.kill()
    orphan = agent_of().pid
    with sidecar(root) as impatient:
        assert "waiting for the running agent" in impatient.stderr.readline()
        impatient.terminate()
        assert impatient.wait() == 0
    with sidecar(root) as heir:
        assert "waiting for the running agent" in heir.stderr.readline()
        assert agent_of().pid == orphan
        os.symlink(aside, tmp_path / "link")
        os.rename(tmp_path / "link", root)  # In one step, or the agent would make the folder itself.
        assert serves(heir)
    assert_holds(mc.load(root), 1)


def test_a_sidecar_takes_over_from_an_agent_whose_run_was_deleted(tmp_path, launch, monkeypatch):
    in_agents(
        monkeypatch,
        tmp_path,
        "from mithril_ckpt.agent import successor_check\nsuccessor_check._INTERVAL_S = 0.1",
    )
    root, trainer = tmp_path / "run", launch.process()
    trainer.call(put_on_path, sys.path[0])
    trainer.call(open_run, root, remote_every=NEVER)
    trainer.call(save_and_wait, [1])
    root.rename(tmp_path / "deleted")
    with sidecar(root) as heir:
        assert "waiting for the running agent" in heir.stderr.readline()
        trainer.kill()
        assert serves(heir)


def test_trainers_that_may_start_no_agent_wait_for_the_sidecar(tmp_path, launch, monkeypatch):
    monkeypatch.setenv("MITHRIL_START_AGENT", "0")
    with pytest.raises(mc.Timeout, match="MITHRIL_START_AGENT=0 keeps this trainer from starting one"):
        mc.Checkpointer(tmp_path, timeout=0.2)
    trainer = launch.process()
    trainer.start(open_run, tmp_path, remote_every=NEVER)
    with sidecar(tmp_path) as first:
        assert serves(first)
        trainer.result()
        trainer.call(save_and_wait, [1])
    trainer.start(save_and_wait, [2])
    with sidecar(tmp_path) as second:
        assert serves(second)
        trainer.result()
        # A pod's containers may all get SIGTERM at once. The trainer still needs this agent.
        second.terminate()
        eventually(lambda: 2 in committed(tmp_path))
        trainer.call(save_and_wait, [3])
        trainer.call(close_run)
        assert second.wait() == 0
    assert_holds(mc.load(tmp_path), 3)


def test_a_trainer_leaves_at_once_though_its_sidecar_is_gone(tmp_path, monkeypatch):
    monkeypatch.setenv("MITHRIL_START_AGENT", "false")
    with sidecar(tmp_path) as process:
        assert serves(process)
        with pytest.raises(ZeroDivisionError), mc.Checkpointer(tmp_path, timeout=3600) as ckpt:
            save_steps(ckpt, [1]).wait()
            kill(process.pid)
            raise ZeroDivisionError
    assert local_agents.agents() == []


def test_a_wrong_setting_for_starting_agents_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("MITHRIL_START_AGENT", "never")
    with pytest.raises(mc.InvalidArgument, match="MITHRIL_START_AGENT must be 0"):
        mc.Checkpointer(tmp_path)


def test_slurms_warning_signal_does_not_end_an_agent(tmp_path):
    with mc.Checkpointer(tmp_path) as ckpt:
        save_steps(ckpt, [1]).wait()
        os.kill(agent_of().pid, signal.SIGUSR1)
        save_steps(ckpt, [2]).wait()
        assert ckpt.stats()["agent_restarts"] == 0


@pytest.mark.parametrize("removed", ["*.sock", "*.lock", "*", "the folder"])
def test_an_agent_stays_reachable_when_its_folder_is_cleaned(tmp_path, sockets, removed):
    with mc.Checkpointer(tmp_path, remote_every=NEVER) as ckpt:
        save_steps(ckpt, [1]).wait()
        pid = agent_of().pid
        assert all(path.stat().st_mode & stat.S_ISVTX for path in sockets.glob("*.[ls]ock"))
        for _ in range(2):
            for path in list(sockets.glob(removed)):
                path.unlink()
            if removed == "the folder":
                shutil.rmtree(sockets, ignore_errors=True)  # The agent may be putting its files back already.
            assert [(step.step, *step.tiers) for step in ckpt.steps()] == [(1, "memory")]
            assert agent_of().pid == pid
        ckpt.pin(1, "first")
    assert not is_running(pid) and list(sockets.iterdir()) == []
    assert_holds(mc.load(tmp_path, "first"), 1)


def test_an_agent_without_trainers_puts_its_socket_back_too(tmp_path, sockets, launch):
    trainer = launch.process()
    trainer.call(open_run, tmp_path, remote_every=NEVER)
    trainer.call(save_and_wait, [1])
    pid = agent_of().pid
    trainer.kill()
    shutil.rmtree(sockets, ignore_errors=True)
    assert agent_of().pid == pid


def test_an_agent_has_its_trainers_working_directory_and_outlives_it(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.chdir(scratch)
    with mc.Checkpointer(tmp_path / "run", local_dir=tmp_path / "local") as ckpt:
        assert os.readlink(f"/proc/{agent_of().pid}/cwd") == str(scratch)
        scratch.rmdir()
        save_steps(ckpt, [1]).wait()
    assert committed(tmp_path / "run") == [1]


HUNG_MOUNT_DOUBLE = """
import os, time

def hanging(call):
    def wrapper(path, *args, **kwargs):
        while str(path).startswith({mount!r}) and os.access({flag!r}, os.F_OK):
            os.close(real_open({fired!r}, os.O_CREAT))
            time.sleep(0.01)
        return call(path, *args, **kwargs)
    return wrapper

real_open = os.open
for name in ("lstat", "stat", "readlink", "open", "mkdir", "scandir"):
    setattr(os, name, hanging(getattr(os, name)))
"""


@pytest.mark.parametrize("hung", ["run", "local"])
def test_a_hung_mount_does_not_freeze_the_memory_tier(tmp_path, monkeypatch, hung):
    flag, fired = tmp_path / "hangs", tmp_path / "fired"
    names = {"mount": str(tmp_path / hung), "flag": str(flag), "fired": str(fired)}
    in_agents(monkeypatch, tmp_path, HUNG_MOUNT_DOUBLE.format(**names))
    flag.touch()
    options = {"local_dir": tmp_path / "local", "local_every": NEVER, "remote_every": NEVER}
    with mc.Checkpointer(tmp_path / "run", **options) as ckpt:
        ckpt.save(1, state_at(1), durable=True)
        eventually(fired.exists)
        save_steps(ckpt, range(2, 9)).wait("memory")
        flag.unlink()
    assert committed(tmp_path / "run") == [1, 8]


THREAD_LIMIT_DOUBLE = """
import os, threading

def start(thread, real_start=threading.Thread.start):
    kind = thread.name.split()[0].split("_")[0].split("-")[0]
    if os.path.exists(f"{folder}/refuse-{{kind}}"):
        open(f"{folder}/refused-{{kind}}", "w").close()
        raise RuntimeError("can't start new thread")
    real_start(thread)

threading.Thread.start = start
"""


@pytest.mark.parametrize("kind", ["rank", "coordinator", "link", "slots", "mithril"])
def test_a_thread_that_cannot_start_only_delays_a_step(tmp_path, launch, monkeypatch, kind):
    in_agents(monkeypatch, tmp_path, THREAD_LIMIT_DOUBLE.format(folder=tmp_path))
    job = launch.job("ab")
    job.call(put_on_path, sys.path[0])
    job.call(open_run, tmp_path / "run")
    pids = {agent.pid for agent in local_agents.agents()}
    (tmp_path / f"refuse-{kind}").touch()
    for rank in job:
        rank.start(save_and_wait, [1], "remote" if kind == "mithril" else "peer", size=10_000_000)
    eventually((tmp_path / f"refused-{kind}").exists)
    (tmp_path / f"refuse-{kind}").unlink()
    for rank in job:
        rank.result()
    assert [restored.step for restored in job.call(restore_there, size=10_000_000)] == [1, 1]
    assert {agent.pid for agent in local_agents.agents()} == pids


def save_a_base(me):
    FineTune(rows=8192).train(me.ckpt, [1], "peer")


def test_a_shared_part_waits_for_the_threads_that_hash_it(tmp_path, launch, monkeypatch):
    in_agents(monkeypatch, tmp_path, THREAD_LIMIT_DOUBLE.format(folder=tmp_path))
    job = launch.job("ab")
    job.call(put_on_path, sys.path[0])
    job.call(open_run, tmp_path / "run", remote_every=1000)
    pids = {agent.pid for agent in local_agents.agents()}
    (tmp_path / "refuse-mithril").touch()
    for rank in job:
        rank.start(save_a_base)
    eventually((tmp_path / "refused-mithril").exists)
    (tmp_path / "refuse-mithril").unlink()
    for rank in job:
        rank.result()
    assert {agent.pid for agent in local_agents.agents()} == pids


def test_s3_works_once_its_thread_can_start(tmp_path, s3, monkeypatch):
    """The step has several chunks, which go up on several threads."""
    in_agents(monkeypatch, tmp_path, THREAD_LIMIT_DOUBLE.format(folder=tmp_path))
    (tmp_path / "refuse-mithril").touch()
    with mc.Checkpointer(f"{s3.url}/run", storage_options=s3.options) as ckpt:
        save_steps(ckpt, [1], size=10_000_000)
        eventually((tmp_path / "refused-mithril").exists)
        (tmp_path / "refuse-mithril").unlink()
    assert committed(f"{s3.url}/run", s3.options) == [1]


def put_on_path(me, folder):
    sys.path.insert(0, folder)


def test_a_trainer_that_gets_no_thread_hears_why_and_the_agent_keeps_its_slots(tmp_path, monkeypatch):
    in_agents(monkeypatch, tmp_path, THREAD_LIMIT_DOUBLE.format(folder=tmp_path))
    with mc.Checkpointer(tmp_path / "run", remote_every=NEVER) as ckpt:
        save_steps(ckpt, [1]).wait()
        (tmp_path / "refuse-trainer").touch()
        with pytest.raises(mc.CheckpointError, match="cannot start a thread"):
            mc.Checkpointer(tmp_path / "run")
        assert restore_and_check(ckpt).bytes_by_tier.keys() == {"memory"}
        assert (agent_of().trainers, ckpt.stats()["agent_restarts"]) == (1, 0)
