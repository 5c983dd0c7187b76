"""The engine stores unchanged bytes once. Only the frozen rows may gain by that."""

from functools import partial

import pytest
import torch

import mithril_ckpt as mc
from benchmarks import goodput, gpu, recovery
from mithril_ckpt.bench.contenders import Mithril
from mithril_ckpt.bench.harness import Bench
from mithril_ckpt.bench.settings import MIXES, BenchSettings, WorkerConfig
from mithril_ckpt.bench.workloads import FineTune, Workload

CPU = torch.device("cpu")


def shared_parts(root, state, change, saves=5):
    """How many the root has after enough saves for the engine to make each of its kinds of guess."""
    with mc.Checkpointer(root, keep=None) as ckpt:
        for step in range(saves):
            change()
            ckpt.save(step, state).wait()
    return len(list(root.glob("shared/*/c")))


@pytest.mark.parametrize("mix", MIXES)
def test_no_mix_shares_a_byte_between_steps(tmp_path, mix):
    work = Workload(mix, 2_000_000, CPU, 0)
    assert not shared_parts(tmp_path, work.state, work.change)


def test_a_state_that_stays_the_same_would_be_noticed(tmp_path):
    assert shared_parts(tmp_path, Workload("large", 2_000_000, CPU, 0).state, lambda: None)


def test_a_row_that_saves_the_same_state_twice_fails(tmp_path):
    bench = Bench(WorkerConfig(BenchSettings(size_bytes=100_000), (), 1, str(tmp_path)), 0)
    with bench.cleanup:
        ours = Mithril(bench, bench.workload("large"))
        bench.time(ours.store_trial())
        with pytest.raises(mc.CheckpointError, match="saved twice"):
            ours.save()


def test_the_goodput_job_shares_nothing(tmp_path):
    state = goodput.new_state()
    assert not shared_parts(tmp_path, state, partial(goodput.update, state), saves=2)


def test_the_gpu_benchmark_shares_nothing(tmp_path):
    training = gpu.Training(gpu.Shape(64, 1, context=8, vocabulary=512), CPU, microbatches=1)
    assert not shared_parts(tmp_path, training.state, training.optimizer.step)


def test_no_parameter_that_a_spare_restores_is_as_it_was_in_the_seed():
    model = torch.nn.ParameterList([torch.full((8,), 0.5)]).requires_grad_(False)
    recovery.fill_moments(model, torch.optim.AdamW(model.parameters()))
    assert (model[0] != 0.5).all()


@pytest.mark.parametrize("nbytes", [10**6, 10**9])
def test_a_fine_tune_has_the_size_asked_for_and_a_hundredth_of_it_trains(nbytes):
    work = FineTune(nbytes, torch.device("meta"), 0)
    assert work.nbytes == pytest.approx(nbytes, rel=0.001)
    assert sum(tensor.nbytes for tensor in work.trained) == pytest.approx(nbytes / 100, rel=0.02)
