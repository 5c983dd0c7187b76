"""A real GPTModel, trained by Megatron's own schedules: exact resumes, and new layouts."""

from dataclasses import replace

import pytest
import torch
from megatron.core import dist_checkpointing

import mithril_ckpt as mc
from tests.stacks.megatron import calls
from tests.stacks.megatron.gpt import Setup
from tests.support.sameness import assert_same

BUCKETS, WHOLE = Setup(sharding="dp_reshardable"), Setup(sharding="fully_reshardable")
SCATTERED = Setup(sharding="dp_zero_gather_scatter")
EXPERTS = replace(BUCKETS, ep=2, experts=4)


@pytest.mark.parametrize(
    ("nodes", "setup", "overlap"),
    [("aa", BUCKETS, True), ("aa", EXPERTS, False), ("aabb", replace(WHOLE, pp=2), False)],
    ids=["dp2", "ep2", "pp2-dp2"],
)
def test_a_killed_job_resumes_from_memory_as_if_it_had_run_alone(launch, tmp_path, nodes, setup, overlap):
    job = launch.job(nodes)
    job.call(calls.build, setup)
    losses, tensors = job.call(calls.train, 5), job.call(calls.tensors)

    job.call(calls.build, setup)
    job.call(calls.open_run, tmp_path, remote_every=100, overlap=overlap)
    job.call(calls.train, 3, saving=True)
    job.kill()

    job = launch.job(nodes)
    job.call(calls.build, replace(setup, seed=2))
    job.call(calls.open_run, tmp_path, remote_every=100, overlap=overlap)
    for restored in job.call(calls.resume):
        assert (restored.step, restored.healthy) == (3, True)
        assert restored.bytes_by_tier["memory"] and set(restored.bytes_by_tier) <= {"memory", "peer"}
    assert job.call(calls.train, 2, saving=True) == [one[3:] for one in losses]
    assert_same(job.call(calls.tensors), tensors)
    job.call(calls.close)
    assert not [message for rank in job for message in rank.warnings]


LAYOUTS = {
    "tp2-to-pp2": (replace(WHOLE, tp=2), 2, replace(WHOLE, pp=2)),
    "float16-tp2-to-pp2": (Setup(tp=2), 2, Setup(pp=2)),
    "fp32-pp2-to-tp2": (Setup(pp=2, bf16=False), 2, Setup(tp=2, bf16=False)),
    "dp2-to-dp3": (BUCKETS, 3, BUCKETS),
    "gathered-dp2-to-dp1": (replace(WHOLE, gathers_on_one=True), 1, WHOLE),
    "scattered-dp2-to-dp1": (SCATTERED, 1, SCATTERED),
    "ep2-to-ep4": (replace(WHOLE, ep=2, experts=4), 4, replace(WHOLE, ep=4, experts=4)),
    "longer-vocabulary": (Setup(), 2, Setup(tp=2, vocabulary=128)),
}


@pytest.mark.parametrize(("before", "ranks", "after"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_new_layout_gets_what_megatrons_own_load_gives(launch, tmp_path, before, ranks, after):
    (theirs := tmp_path / "theirs").mkdir()
    job = launch.job("aa")
    job.call(calls.build, before)
    job.call(calls.open_run, tmp_path / "ours")
    job.call(calls.train, 2)
    job.call(calls.save_both_ways, theirs)

    job = job if ranks == 2 else launch.job("a" * ranks)
    job.call(calls.open_run, tmp_path / "ours")
    assert job.call(calls.load_both_ways, replace(after, seed=2), theirs, rng=ranks == 2) == [3] * ranks
    job.call(calls.close)
    assert not [message for rank in job for message in rank.warnings]


def compare_whole_tensors(me, ours, theirs):
    loaded = mc.load(ours)
    want = {
        key: one for key, one in dist_checkpointing.load_plain_tensors(theirs).items() if torch.is_tensor(one)
    }
    assert_same(calls.in_order(loaded["model"] | loaded["optimizer"]), calls.in_order(want))
    return {key: tuple(tensor.shape) for key, tensor in loaded["model"].items()}


def test_mc_load_gives_whole_weights_under_megatrons_names(launch, tmp_path):
    (theirs := tmp_path / "theirs").mkdir()
    job = launch.job("aa")
    job.call(calls.build, Setup(tp=2))
    job.call(calls.open_run, tmp_path / "ours")
    job.call(calls.train, 1)
    job.call(calls.save_both_ways, theirs)

    shapes, _ = job.call(compare_whole_tensors, tmp_path / "ours", theirs)
    assert shapes["embedding.word_embeddings.weight"] == (96, 40)
    assert shapes["decoder.layers.mlp.linear_fc1.weight"] == (2, 320, 40)
    assert not [key for key in shapes if "optimizer" in key]
    assert not [message for rank in job for message in rank.warnings]
