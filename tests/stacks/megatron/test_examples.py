"""The example and the guide's code run, with the stand-ins for CUDA."""

import contextlib
import io
import os
import runpy
import signal
import sys

import mithril_ckpt as mc
from tests.stacks.megatron import calls, stand_ins
from tests.stacks.megatron.gpt import Setup
from tests.test_docs import PROJECT, examples, run_code


def run_example(*arguments):
    stand_ins.install()
    sys.argv = [str(PROJECT / "examples/megatron_gpt.py"), *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(sys.argv[0])
    words = [line.split() for line in printed.getvalue().splitlines() if line.startswith("step ")]
    return {"losses": {int(step[:-1]): float(loss) for _, step, _, loss in words}}


def test_the_example_is_killed_under_tp2_and_resumes_under_pp2(zygote, tmp_path):
    launch = zygote.launcher(__name__, "run_example")
    whole = launch(2, tmp_path / "whole", "--tp", 2)[-1]["losses"]
    assert launch(2, tmp_path / "run", "--tp", 2, "--crash-at", 4) == [-signal.SIGKILL] * 2
    resumed = launch(2, tmp_path / "run", "--pp", 2)[-1]
    assert list(resumed["losses"]) == [5, 6] and not resumed["warnings"]
    assert all(abs(loss - whole[step]) < 2e-4 for step, loss in resumed["losses"].items())


def run_guide(me, folder):
    os.chdir(folder)
    gpt = me.gpt
    run_code(*examples("megatron"), model=gpt.module, optimizer=gpt.optimizer, train_one_step=gpt.train)
    return gpt.iteration


def test_the_guide_saves_and_resumes(launch, tmp_path):
    job = launch.job("a")
    for steps_trained in (3, 0):
        job.call(calls.build, Setup(sharding="dp_reshardable"))
        assert job.call(run_guide, tmp_path) == [steps_trained]
    assert not job[0].warnings
    assert list(mc.load(tmp_path / "runs/gpt", 3)) == ["model", "optimizer", "objects", "common"]
