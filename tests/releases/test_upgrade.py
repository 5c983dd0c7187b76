"""The last release's programs, checkpoints and running agents, with this release."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

import mithril_ckpt as mc
from tests.support.agents import agent_of, kill
from tests.support.processes import started
from tests.support.runs import NEVER, open_run, restore_and_check, restore_there, save_and_wait, save_steps
from tests.support.sameness import assert_same

MIB = 1 << 20
# Saves what `state_at` gives, at a size that grows, and is then killed.
SAVES_AND_DIES = """
import os, sys, torch, mithril_ckpt as mc
ckpt = mc.Checkpointer(sys.argv[1], remote_every=10**9)
for step in (1, 2, 3):
    weights = torch.randn(step << 20, generator=torch.Generator().manual_seed(step))
    ckpt.save(step, {"weights": weights, "step": step}).wait()
print(mc.__file__, flush=True)
os.kill(os.getpid(), 9)
"""


@pytest.fixture(autouse=True)
def _outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def python(*arguments, release=None, status=0):
    environment = os.environ | ({"PYTHONPATH": str(release)} if release else {})
    ran = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert ran.returncode == status, ran.stdout + ran.stderr
    return ran.stdout


def crash(release, root):
    """Returns the agent, which alone has step 3 at first."""
    assert str(release) in python("-c", SAVES_AND_DIES, root, release=release, status=-signal.SIGKILL)
    return agent_of().pid


def is_of(release, pid):
    return any(str(release) in mapped.path for mapped in psutil.Process(pid).memory_maps())


@pytest.mark.parametrize("name", ["dcp_loop", "lightning_fit", "transformers_trainer"])
@pytest.mark.parametrize("agent", ["running", "ended"])
def test_an_example_crashes_under_the_last_release_and_ends_under_this_one(release, name, agent):
    example = release / "examples" / f"{name}.py"
    python(example, "run", "--crash-at", "12", release=release, status=-signal.SIGKILL)
    pid = agent_of().pid
    assert is_of(release, pid)
    if agent == "ended":
        kill(pid, signal.SIGTERM)
    said = python(example, "run")
    assert "resumed from step 12" in said and "done at step 20" in said
    python("-m", "mithril_ckpt", "verify", "run")
    if agent == "running":
        python(example, "uninterrupted", release=release)
        assert_same(mc.load("run", keys=["model"]), mc.load("uninterrupted", keys=["model"]))


def test_its_sharded_and_replica_examples_run_under_this_release(release):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    said = python(*torchrun, "--max-restarts=1", release / "examples/fsdp2.py", "sharded", "--crash-at=12")
    assert "resumed at step 12 from memory" in said and "step 20:" in said
    run = ["-m", "mithril_ckpt", "run", "--replicas=2", "--spares=1"]
    assert "step 30:" in python(*run, release / "examples/replicas.py", "replicas", "--steps=30")


def test_a_new_trainer_takes_over_an_old_agent_and_its_steps(release, tmp_path):
    pid = crash(release, tmp_path / "run")
    with mc.Checkpointer(tmp_path / "run", remote_every=NEVER) as ckpt:
        restored = restore_and_check(ckpt, size=3 * MIB)
        assert (restored.step, list(restored.bytes_by_tier)) == (3, ["memory"])
        for step in (4, 5):
            save_steps(ckpt, [step], size=step * MIB).wait()
        assert agent_of().pid == pid and is_of(release, pid)
        kill(pid)  # The next agent is of this release, and gets slots that cannot grow.
        assert restore_and_check(ckpt, size=5 * MIB).step == 5
        for step in (6, 7, 8):
            save_steps(ckpt, [step], size=step * MIB).wait()
        assert not is_of(release, agent_of().pid)
    assert len(mc.load(tmp_path / "run")["weights"]) == 8 * MIB


@pytest.mark.parametrize(
    "options", [{"slots": 1}, {"keep_local": 2, "local_dir": "local"}, {"serve": True}], ids=str
)
def test_an_option_that_an_old_agent_lacks_says_what_to_do(release, tmp_path, monkeypatch, options):
    monkeypatch.setenv("MITHRIL_HOST", "127.0.0.1")
    pid = crash(release, tmp_path / "run")

    def resume():
        with mc.Checkpointer(tmp_path / "run", **options) as ckpt:
            assert restore_and_check(ckpt, size=3 * MIB).step == 3
            save_steps(ckpt, [4])

    with pytest.raises(mc.InvalidArgument, match=r"needs a newer agent.*Send it SIGTERM"):
        resume()
    kill(pid, signal.SIGTERM)
    resume()
    assert mc.load(tmp_path / "run")["step"] == 4


def test_an_old_trainer_works_with_a_new_agent(release, tmp_path):
    with started([sys.executable, "-m", "mithril_ckpt", "agent", tmp_path / "run"]) as sidecar:
        assert agent_of().pid == sidecar.pid == crash(release, tmp_path / "run")
        with mc.Checkpointer(tmp_path / "run") as ckpt:
            assert restore_and_check(ckpt, size=3 * MIB).step == 3


@pytest.mark.parametrize("lost", ["old", "new"])
def test_an_old_agent_and_a_new_one_hold_each_others_copies(release, tmp_path, launch, lost):
    command, size = [sys.executable, "-m", "mithril_ckpt", "agent", tmp_path / "run"], 10 * MIB
    with started(command, PYTHONPATH=str(release), MITHRIL_NODE="old"):
        assert is_of(release, agent_of("old").pid)
        job = launch.job(names := ["old", "new"])
        job.call(open_run, tmp_path / "run", remote_every=NEVER)
        job.call(save_and_wait, [1, 2], "peer", size=size)
        job.pop(names.index(lost)).kill_node()
        job.kill()
        job = launch.job(["empty" if name == lost else name for name in names])
        job.call(open_run, tmp_path / "run")
        assert [one.step for one in job.call(restore_there, size=size)] == [2, 2]
        job.kill()
