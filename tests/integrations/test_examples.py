"""Each example meets a fault, and goes on."""

import io
import os
import re
import runpy
import signal
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import huggingface_hub
import pytest

import mithril_ckpt as mc
from tests.support.commands import mithril, mithril_json
from tests.support.netns import loopback_only

EXAMPLES = Path(__file__).parents[2] / "examples"


def _run(folder, name, *arguments):
    os.chdir(folder)
    huggingface_hub.constants.HF_HUB_OFFLINE = name != "finetune_distilgpt2.py"  # It downloads its model.
    sys.argv = [name, *arguments]
    with redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return {"printed": printed.getvalue()}


@pytest.fixture
def example(zygote):
    zygote.load(*(f"mithril_ckpt.integrations.{name}" for name in ("dcp", "lightning", "transformers")))
    zygote.load("transformers.models.gpt2.modeling_gpt2")
    return zygote.launcher(__name__, "_run")


@pytest.mark.parametrize("name", ["dcp_loop.py", "lightning_fit.py", "transformers_trainer.py"])
def test_resumes_after_a_kill(example, tmp_path, name):
    assert example(1, tmp_path, name, "run", "--crash-at", "12") == [-signal.SIGKILL]
    (second,) = example(1, tmp_path, name, "run")
    assert "resumed from step 12\ndone at step 20\n" in second["printed"]
    assert mc.load(tmp_path / "run", 20, keys=["model"])["model"]


def test_distilgpt2_is_killed_resumes_and_exports(example, tmp_path):
    command = tmp_path, "finetune_distilgpt2.py", "run", "tuned", "--steps", "2", "--tokens", "16"
    assert example(1, *command, "--crash-at", "1") == [-signal.SIGKILL]
    (second,) = example(1, *command)
    assert "resumed from step 1, read from memory\n" in second["printed"]
    assert "tuned loads with from_pretrained, and holds the weights of step 2\n" in second["printed"]
    assert (tmp_path / "tuned/tokenizer.json").exists()


# The evaluator has a socket folder of its own, as on another machine. The trainer starts once it is waiting.
LONG_RUN = """
MITHRIL_SOCKET_DIR=elsewhere "$0" "$1/long_run_evaluator.py" run --timeout 120 2>&1 | {
    read -r following
    "$0" -m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 \\
        "$1/long_run.py" run --node-per-rank >trainer.log 2>&1 </dev/null && cat
}
"""


def test_the_long_run_is_followed_rolls_back_from_a_nan_and_keeps_its_best_steps(tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MITHRIL_HOST": "127.0.0.1", "CUDA_VISIBLE_DEVICES": ""}
    command = loopback_only(["sh", "-c", LONG_RUN, sys.executable, str(EXAMPLES)])
    ran = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    trainer = (tmp_path / "trainer.log").read_text()
    assert ran.returncode == 0 and ran.stdout.endswith("the run has ended\n"), trainer + ran.stdout

    before, after = trainer.split("rolled back to step 24, and skipped batch 25\n")
    assert "step 25: val_loss nan" in before and "went back to step 24" in trainer
    losses = {
        (epoch, int(step)): float(loss)
        for epoch, log in enumerate((before, after), 1)
        for step, loss in re.findall(r"step (\d+): val_loss ([\d.]+)", log)
    }
    assert list(losses) == [(1 if step < 25 else 2, step) for step in range(1, 41)]
    assert mc.load(tmp_path / "run", keys=["batches"]) == {"batches": 41}

    seen = re.findall(r"step (\d+) of epoch (\d+) from ([a-z ]+): (.*)", ran.stdout)
    order = [(int(epoch), int(step)) for step, epoch, _, _ in seen]
    assert order == sorted(set(order)) and order[-1] == (2, 40) and "peer" in {one[2] for one in seen}
    for snapshot, (*_, verdict) in zip(order, seen, strict=True):
        if snapshot == (1, 25):
            assert verdict == "not healthy"
        else:
            assert float(verdict.split()[1]) == pytest.approx(losses[snapshot], rel=1e-4)

    best = {step: losses[epoch, step] for epoch, step in sorted(losses, key=losses.get)[:2]}
    listed = mithril_json("ls", tmp_path / "run")
    assert max(best) < 24 and {step["step"] for step in listed} == {*best, 40}
    assert all(step["ranks"] == 2 for step in listed)
    assert {s["step"]: s["metrics"]["val_loss"] for s in listed if s["best"]} == pytest.approx(best, abs=1e-6)
    table = mithril("ls", tmp_path / "run")
    assert "val_loss" in table and table.count(", best") == 2
