"""Each example is killed, and run again."""

import io
import os
import runpy
import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path

import huggingface_hub
import pytest

import mithril_ckpt as mc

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
