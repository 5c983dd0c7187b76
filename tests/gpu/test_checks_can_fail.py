"""The checks can fail: they notice wrong bytes and a fall-back."""

from contextlib import closing
from functools import partial

import pytest
import torch

from mithril_ckpt.errors import warn
from mithril_ckpt.snapshot.copier import Copier
from tests.gpu.card import watch_engine
from tests.gpu.jobs import Job, check_saves_and_resume
from tests.gpu.test_sizes import LargeState, in_memory
from tests.support.cuda_double import GPU, RuntimeDouble, build_driver_double
from tests.support.images import Image, noise

CPU = torch.device("cpu")


class TornJob(Job):
    def snapshot(self):
        tensors = super().snapshot()
        self.model[0].weight.data.view(torch.int32)[0, 0] ^= 1
        return tensors


def test_one_wrong_bit_fails_a_training_check(tmp_path):
    with pytest.raises(AssertionError, match=r"step 1\['0.weight'\]"):
        check_saves_and_resume(partial(TornJob, CPU), tmp_path)


def test_one_wrong_number_fails_a_large_state(tmp_path):
    large = LargeState(CPU, 10**9)
    with in_memory(tmp_path) as ckpt:
        step = large.warm_up(ckpt)
        large.weights[3].data[-1] += 1
        large.finish(ckpt.save(step, large.state))
        with pytest.raises(AssertionError, match="tensor 3 is wrong"):
            large.assert_restores(ckpt, step)
        assert not [path for path in tmp_path.glob("snapshots/*") if path.is_dir()], "it reached the disk"


def test_a_large_state_says_why_it_is_smaller(monkeypatch):
    monkeypatch.setattr("tests.gpu.test_sizes.free_bytes", lambda device: 10 * 4096)
    facts = LargeState(CPU, 30 * 10**9).facts
    assert facts["state_bytes"] == 8 * 4096 and facts["scaled_down"].startswith("the card's free memory")


def test_only_native_copies_pass_a_check(tmp_path, monkeypatch):
    gpu = RuntimeDouble(build_driver_double(tmp_path, 13000))

    def copy(setting):
        monkeypatch.setenv("MITHRIL_CUDA", setting)
        image = Image([gpu.to_device(noise(1000))])
        with closing(Copier(2, runtime=gpu)) as copier:
            image.start(copier).wait()

    with watch_engine() as watched:
        with pytest.raises(AssertionError, match="copied by set"):
            watched.assert_native(GPU)
        copy("1")
        watched.assert_native(GPU)
        assert watched.background_copies[-1].done()
        copy("0")
        with pytest.raises(AssertionError, match="torch copies"):
            watched.assert_native(GPU)
    watched.background_copies.clear()


def test_a_warning_fails_a_check():
    with watch_engine() as watched:
        warn("Cannot pin")
    with pytest.raises(AssertionError, match="Cannot pin"):
        watched.assert_native(CPU)
