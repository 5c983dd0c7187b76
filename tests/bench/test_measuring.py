"""The parts that keep the benchmark honest."""

import pytest
import torch

from benchmarks import scale
from mithril_ckpt.bench.competitors import TorchSave
from mithril_ckpt.bench.harness import Bench, Trial
from mithril_ckpt.bench.settings import GPT2_BYTES, BenchSettings, WorkerConfig
from mithril_ckpt.bench.workloads import Workload
from mithril_ckpt.errors import Damaged


@pytest.fixture
def bench(tmp_path):
    return Bench(WorkerConfig(BenchSettings(size_bytes=100_000), (), 1, str(tmp_path)), 0)


def test_the_default_state_is_gpt2_small_with_adamw():
    work = Workload("gpt2", GPT2_BYTES, torch.device("meta"), 0)
    assert (len(work.tensors), work.nbytes) == (592, GPT2_BYTES)


def test_every_number_changes_between_saves_and_the_model_still_trains(bench):
    work = bench.workload("gpt2")
    before = [tensor.clone() for tensor in work.tensors]
    work.change()
    assert all((old != new).all() for old, new in zip(before, work.tensors, strict=True))
    fingerprint = work.fingerprint()
    work.train()
    assert work.fingerprint() != fingerprint and all(tensor.isfinite().all() for tensor in work.tensors)


def test_a_restore_that_misses_one_tensor_is_not_timed(bench):
    class ForgetfulDouble(TorchSave):
        def load(self):
            stale = self.work.tensors[3].clone()
            super().load()
            self.work.tensors[3].copy_(stale)

    honest, forgetful = (kind(bench, bench.workload("large")) for kind in (TorchSave, ForgetfulDouble))
    bench.time(honest.store_trial())
    bench.time(honest.load_trial(cold=True))
    bench.time(forgetful.store_trial())
    with pytest.raises(Damaged, match="other values"):
        bench.time(forgetful.load_trial())


def test_contenders_take_turns_and_the_cold_try_is_kept_apart(bench):
    order = []

    def trial(name, **options):
        return Trial(name, "peer", lambda: order.append(name) or float(len(order)), **options)

    often, seldom = bench.take_turns([trial("a"), trial("b", rounds=2)], 4)
    assert "".join(order) == "ababaaba"
    assert (often.first, often.samples, seldom.first, seldom.samples) == (1, [3, 5, 6, 8], 2, [4, 7])


def test_the_simulated_ranks_complete_a_step_and_plan_a_restore(tmp_path, monkeypatch):
    monkeypatch.setattr(scale, "SAMPLES", 1)
    monkeypatch.setattr(scale, "TENSORS", 20)
    for case in (scale.coordination(20), scale.planning(4, 2), scale.listing(tmp_path, 2)):
        series, peak_bytes = scale.measure("ranks", case)
        assert len(series.samples) == scale.SAMPLES and peak_bytes > 0
