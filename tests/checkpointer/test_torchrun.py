"""The FSDP2 example, and a preemption, under a real torchrun."""

import re
import sys
from pathlib import Path

import mithril_ckpt as mc
from mithril_ckpt.wire import local_agents
from tests.support.netns import loopback_only
from tests.support.processes import started
from tests.support.runs import committed
from tests.support.sameness import assert_same
from tests.test_docs import examples

EXAMPLE = Path(__file__).parents[2] / "examples" / "fsdp2.py"
GUIDE = Path(__file__).parents[2] / "docs" / "guides" / "many-gpus.md"


def start(*arguments):
    options = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1"]
    command = loopback_only([sys.executable, "-m", "torch.distributed.run", *options, *arguments])
    return started(command, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")


def torchrun(root, *arguments):
    with start(EXAMPLE, root, "--steps=8", *arguments) as run:
        output = run.stdout.read()
        assert run.wait() == 0, output
    return output


def test_a_restart_by_torchrun_resumes_from_memory_bit_identically(tmp_path):
    assert "resumed" not in torchrun(tmp_path / "whole")
    assert "resumed at step 5 from memory\nstep 6" in torchrun(tmp_path / "crashed", "--crash-at=5")
    assert_same(*(mc.load(tmp_path / name, keys=["model", "optim"]) for name in ("crashed", "whole")))
    assert local_agents.agents() == []


CRASH_ONCE = """
import os, signal, mithril_ckpt as mc
def save(ckpt, step, state, real=mc.Checkpointer.save):
    real(ckpt, step, state).wait("memory")
    if step == 60 and (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
        os.kill(os.getpid(), signal.SIGKILL)
mc.Checkpointer.save = save
"""


def test_the_guides_script_survives_a_restart_with_the_variable_that_it_advises(tmp_path, monkeypatch):
    script = examples("many-gpus")[0]
    (tmp_path / "train.py").write_text(f"{CRASH_ONCE}{script}print(restored)")
    monkeypatch.setenv(*re.search(r"`(TORCH_\w+)=(\w+)`", GUIDE.read_text()).groups())
    monkeypatch.chdir(tmp_path)
    with start("--standalone", "--local-addr=127.0.0.1", "train.py") as run:
        output = run.stdout.read()
        assert run.wait() == 0 and output.count("step=60") == 2, output
    assert committed(tmp_path / "runs" / "ddp")[-1] == 100


PREEMPTED = """
import os, sys, torch, torch.distributed as dist, mithril_ckpt as mc
dist.init_process_group("gloo")
loader = torch.utils.data.DataLoader(
    range(1 << 40), num_workers=1, multiprocessing_context="fork", worker_init_fn=lambda _: os.setpgrp()
)
with mc.Checkpointer(sys.argv[1], remote_every=1 << 40) as ckpt:
    for step, batch in enumerate(loader, 1):
        dist.barrier()
        ckpt.save(step, {"batch": batch})
        if ckpt.should_stop(step):
            break
        if step == 5:
            os.write(1, b"training\\n")
os.write(1, b"stopped at %d\\n" % step)
"""


def test_sigterm_to_torchrun_stops_all_ranks_at_one_durable_step_despite_loader_workers(tmp_path):
    (tmp_path / "script.py").write_text(PREEMPTED)
    with start(tmp_path / "script.py", tmp_path / "run") as run:
        assert "training\n" in run.stdout
        run.terminate()
        output = run.stdout.read()
    (step,) = committed(tmp_path / "run")
    assert output.count(f"stopped at {step}\n") == 2, output
    assert local_agents.agents() == []
