"""A real DeepSpeed engine in the state, on two and three ranks."""

import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import mithril_ckpt as mc
from mithril_ckpt.integrations.deepspeed import WeightsOnly, check
from tests.stacks.deepspeed import runs
from tests.stacks.deepspeed.runs import (
    WARM_UP,
    build,
    close,
    contents,
    open_run,
    restore,
    save,
    train,
    weights,
)
from tests.stacks.deepspeed.stand_ins import SMALL_BUCKETS, use_cpu
from tests.support.commands import mithril
from tests.support.processes import Launcher
from tests.support.sameness import assert_same

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
KILLED = {
    "ZeRO-0 fp16": {"stage": 0, "precision": "fp16"},
    "ZeRO-1 bf16": {"stage": 1, "scheduler": WARM_UP},
    "ZeRO-2 fp16": {"stage": 2, "precision": "fp16", "gradient_accumulation_steps": 2},
    "ZeRO-3 bf16": {"stage": 3, "gradient_accumulation_steps": 2},
    "ZeRO-3 fp16": {"stage": 3, "precision": "fp16", "scheduler": WARM_UP},
    "ZeRO-3 fp32": {"stage": 3, "precision": "fp32"},
}
ROLLED_BACK = {
    "ZeRO-0 fp32": {"stage": 0, "precision": "fp32", "kind": "Adafactor"},
    "ZeRO-0 flat": {"stage": 0, "kind": "FusedAdamDouble"},
    "ZeRO-1 fp32 gradients": {"stage": 1, "data_types": {"grad_accum_dtype": "fp32"}},
    "ZeRO-2 reordered": {
        "stage": 2,
        "precision": "fp32",
        "kind": "Adagrad",
        "zero": {"round_robin_gradients": True, "parameter_alignment": True},
    },
    "ZeRO-2 offload": {"stage": 2, "zero": OFFLOAD},
    "ZeRO-3 offload": {"stage": 3, "zero": OFFLOAD | {"offload_param": {"device": "cpu"}}},
    "ZeRO-3 secondary partitions": {"stage": 3, "zero": {"zero_hpz_partition_size": 2}},
}


@pytest.fixture(scope="module")
def launcher():
    """Starting ranks takes longer than any test, so they are shared."""
    launcher = Launcher()
    yield launcher
    launcher.close()


@pytest.fixture(scope="module")
def _pair(launcher):
    return launcher.job("aa")


@pytest.fixture(scope="module")
def trio(launcher):
    return launcher.job("aaa")


@pytest.fixture
def pair(_pair):
    """A test must take the warnings that it expects."""
    yield _pair
    _pair.call(close)
    assert not warnings_of(_pair)


def warnings_of(job):
    found = "\n".join(dict.fromkeys(warning for process in job for warning in process.warnings))
    for process in job:
        process.warnings.clear()
    return found


def trained_and_saved(job, root, *args, steps=3, **options):
    job.call(build, *args, **options)
    job.call(open_run, root)
    job.call(restore)
    job.call(train, steps)
    job.call(save, steps)
    job.call(close)
    return job.call(contents)[0]


def resumed(job, root, *args, how=(), **options):
    job.call(build, *args, seed=1, **options)
    job.call(open_run, root)
    return job.call(restore, **dict(how))[0]


@pytest.fixture(scope="module")
def killed(launcher, _pair, tmp_path_factory):
    """One job saves a run of each kind, and is killed."""
    folder, job = tmp_path_factory.mktemp("killed"), launcher.job("aa")
    for name, options in KILLED.items():
        job.call(build, **options)
        job.call(open_run, folder / name, remote_every=1000)
        for step in range(1, 8):
            job.call(train, 1)
            job.call(save, step)
        job.call(train, 1)
        job.call(runs.leave_open)
    job.kill()
    assert not warnings_of(job)
    return folder


@pytest.mark.parametrize("name", KILLED)
def test_a_killed_job_resumes_from_memory_exactly(killed, pair, name):
    pair.call(build, **KILLED[name])
    losses, alone = [ours[-5:] for ours in pair.call(train, 14)], pair.call(contents)
    assert (0 < alone[0]["counters"][1] < 14) == (name in ("ZeRO-2 fp16", "ZeRO-3 fp16")), "skipped steps"
    restored = resumed(pair, killed / name, **KILLED[name])
    assert (restored.step, list(restored.bytes_by_tier)) == (7, ["memory"])
    assert [ours[-5:] for ours in pair.call(train, 7)] == losses
    assert_same(pair.call(contents), alone)


@pytest.mark.parametrize("name", ROLLED_BACK)
def test_a_running_job_goes_back_exactly_even_to_before_its_first_step(pair, tmp_path, name):
    pair.call(build, **ROLLED_BACK[name])
    pair.call(open_run, tmp_path, overlap=True)
    losses = []
    for step in 0, 3:
        pair.call(save, step, wait=False)
        losses.append(pair.call(train, 3))
    last = pair.call(contents)
    pair.call(restore, 3)
    assert pair.call(train, 3) == losses[1]
    assert_same(pair.call(contents), last)
    pair.call(restore, 0)
    assert [pair.call(train, 3) for _ in losses] == losses
    assert_same(pair.call(contents), last)


@pytest.mark.parametrize("before, after", [(3, 3), (2, 2), (1, 3), (3, 1)])
def test_two_ranks_become_three_at_any_stage(pair, trio, tmp_path, before, after):
    saved = trained_and_saved(pair, tmp_path, before, gradient_accumulation_steps=3)
    assert all(moment.any() for moment in saved["exp_avg_sq"].values())
    resumed(trio, tmp_path, after, gradient_accumulation_steps=2)
    for found in trio.call(contents):
        assert_same(found, saved)
    trio.call(train, 0, passes=1)
    assert trio[0].call(runs.evaluate, "engine.global_steps") == 3
    trio.call(train, 0, passes=1)
    trio.call(save, 4)
    trio.call(close)
    counts = {
        float(one["step"])
        for one in mc.load(tmp_path, keys=["model.deepspeed"])["model.deepspeed"]["optimizer"][
            "state"
        ].values()
    }
    assert counts == {4} and warnings_of(trio).count("\n") == 0  # The one is for the new rank's generators.


@pytest.mark.parametrize("before, after", [(0, 3), (2, 0)])
def test_zero_is_turned_on_or_off(pair, tmp_path, before, after):
    trained_and_saved(pair, tmp_path, before)
    saved = mc.load(tmp_path, keys=["model", "model.deepspeed"])
    resumed(pair, tmp_path, after)
    pair.call(save, 4)
    pair.call(close)
    again = mc.load(tmp_path, keys=["model", "model.deepspeed"])
    assert_same(again["model"], saved["model"])
    for key in "state", "other_params":
        one, other = (each["model.deepspeed"]["optimizer"][key] for each in (again, saved))
        assert_same(one, other)


def _consolidated(me, folder):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    me.engine.save_checkpoint(folder)
    dist.barrier()
    return get_fp32_state_dict_from_zero_checkpoint(folder)


@pytest.mark.parametrize("stage", [2, 3])
def test_load_and_export_give_what_deepspeed_consolidates(pair, tmp_path, stage):
    saved = trained_and_saved(pair, tmp_path / "run", stage)
    theirs = pair.call(_consolidated, tmp_path / "own")[0]
    loaded = mc.load(tmp_path / "run", keys=["model", "model.deepspeed"])
    assert_same(dict(loaded["model"]), saved["weights"])
    assert loaded["model"].keys() == theirs.keys()
    for name, weight in loaded["model"].items():
        assert_same(weight, theirs[name].to(weight.dtype))
    optimizer = loaded["model.deepspeed"]["optimizer"]
    assert optimizer["other_params"].keys() == saved["masters"].keys()
    for name, master in optimizer["other_params"].items():
        assert_same(master, theirs[name])
        assert_same(optimizer["state"][name]["exp_avg"], saved["exp_avg"][name])
    runs.Model(1).load_state_dict(loaded["model"])
    mithril("export", tmp_path / "run", tmp_path / "model.safetensors")
    exported = load_file(tmp_path / "model.safetensors")
    assert len(exported) >= len(theirs) - 1  # The tie may be there once.
    assert_same(exported, {name: saved["weights"][name] for name in exported})


def _load_into(me, root, is_bare):
    mc.load_into({"model": me.engine if is_bare else WeightsOnly(me.engine)}, root, cast=True)


@pytest.mark.parametrize("stage, is_bare", [(0, False), (2, True), (3, False)])
def test_a_step_with_only_weights_sets_the_masters(pair, tmp_path, stage, is_bare):
    with mc.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"model": runs.Model(5)})
    pair.call(build, stage, seed=5)
    pair.call(runs.evaluate, "engine.optimizer.refresh_fp32_params()")  # Without ZeRO they start decayed.
    losses = pair.call(train, 3)
    pair.call(build, stage, seed=1)
    pair.call(_load_into, tmp_path, is_bare)
    assert pair.call(train, 3) == losses
    assert ("its master weights were set to them" in warnings_of(pair)) == is_bare


def _follow(me, root):
    return [one.step for one in mc.follow({"model": me.engine}, root, timeout=60)]


def test_an_engine_without_an_optimizer_follows_a_run(pair, tmp_path):
    saved = trained_and_saved(pair, tmp_path, 2)
    pair.call(build, 3, seed=1, kind=None)
    assert pair.call(_follow, tmp_path) == [[3], [3]]
    assert_same(pair.call(weights)[1], saved["weights"])


def _add(me, **expressions):
    me.state |= {key: runs.evaluate(me, expression) for key, expression in expressions.items()}


@pytest.mark.parametrize(
    "stage, optimizer",
    [(0, "basic_optimizer"), (2, "basic_optimizer"), (2, "optimizer"), (3, "basic_optimizer")],
)
def test_its_optimizer_and_scheduler_may_be_in_the_state_too(pair, tmp_path, stage, optimizer):
    results = []
    for seed in 0, 1:
        pair.call(build, stage, seed=seed)
        pair.call(_add, optim=f"engine.{optimizer}", sched="engine.lr_scheduler")
        pair.call(open_run, tmp_path)
        if not pair.call(restore)[0]:
            pair.call(train, 3)
            pair.call(save, 3)
        results.append((pair.call(train, 3), pair.call(contents)))
        pair.call(close)
    assert_same(*results)


def _save_as_a_mere_module(me):
    """As the releases that did not know engines did. A module that has the same child stands in for it."""
    me.state["model"] = torch.nn.ModuleDict({"module": me.engine.module})
    save(me, 3)


@pytest.mark.parametrize(
    "stage, precision, has_optimizer", [(0, "fp32", True), (2, "bf16", True), (2, "bf16", False)]
)
def test_steps_that_have_it_as_a_mere_module_restore(pair, tmp_path, stage, precision, has_optimizer):
    beside = {"optim": "engine.basic_optimizer", "sched": "engine.lr_scheduler"} if has_optimizer else {}
    pair.call(build, stage, precision)
    pair.call(_add, **beside)
    pair.call(open_run, tmp_path)
    pair.call(train, 3)
    pair.call(_save_as_a_mere_module)
    saved, losses = pair.call(weights)[0], pair.call(train, 3)
    pair.call(build, stage, precision, seed=1)
    pair.call(_add, **beside)
    pair.call(restore)
    found = pair.call(contents)[0]
    assert_same(found["weights"], saved)
    if has_optimizer:
        assert pair.call(train, 3) == losses
    else:
        assert "Its optimizer stays as it is" in warnings_of(pair)
        assert_same(found["masters"], {name: saved[name].float() for name in found["masters"]})


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_new_rate_is_named_or_taken(pair, tmp_path, stage):
    saved = trained_and_saved(pair, tmp_path, stage)
    resumed(pair, tmp_path, stage, lr=0.04)
    assert "lr=0.04 where the run was started with 0.01" in warnings_of(pair)
    assert pair.call(contents)[0]["groups"] == saved["groups"]
    resumed(pair, tmp_path, stage, lr=0.04, how={"hyperparameters": "live"})
    pair.call(train, 1)
    assert [one["lr"] for one in pair.call(contents)[0]["groups"]] == pytest.approx([0.04 * 0.9**4] * 2)


def test_deepspeeds_own_schedule_takes_a_new_rate_at_once(pair, tmp_path):
    saved = trained_and_saved(pair, tmp_path, 3, scheduler=WARM_UP)
    doubled = WARM_UP | {"params": WARM_UP["params"] | {"warmup_max_lr": 0.04}}
    resumed(pair, tmp_path, 3, scheduler=doubled, how={"hyperparameters": "live"})
    assert pair.call(contents)[0]["groups"][0]["lr"] == 2 * saved["groups"][0]["lr"] > 0


@pytest.mark.parametrize("stage", [2, 3])
def test_a_wider_layer_is_refused_or_left_alone(pair, tmp_path, stage):
    saved = trained_and_saved(pair, tmp_path, stage)
    with pytest.raises(mc.StateMismatch, match=r"\['up.weight'\] has the shape \(17, 7\)"):
        resumed(pair, tmp_path, stage, width=17)
    fresh = pair.call(contents)[0]
    assert "model['up.weight']" in pair.call(restore, strict=False)[0].skipped
    assert "strict=False left out" in warnings_of(pair)
    found = pair.call(contents)[0]
    for key in "weights", "masters":
        assert_same(found[key]["up.weight"], fresh[key]["up.weight"])
        assert_same(found[key]["embed.weight"], saved[key]["embed.weight"])
    assert_same(found["exp_avg"]["down.bias"], saved["exp_avg"]["down.bias"])
    assert not found["exp_avg"].get("up.weight", torch.zeros(1)).any()
    pair.call(train, 1)


def test_a_cast_keeps_the_masters(pair, tmp_path):
    saved = trained_and_saved(pair, tmp_path, 3, "fp16", steps=8)
    with pytest.raises(mc.StateMismatch, match="cast=True converts"):
        resumed(pair, tmp_path, 3, "bf16")
    pair.call(restore, cast=True)
    found = pair.call(contents)[0]
    assert_same((found["masters"], found["exp_avg"]), (saved["masters"], saved["exp_avg"]))
    assert_same(found["weights"]["up.weight"], saved["weights"]["up.weight"].bfloat16())


def test_nan_in_one_ranks_moments_is_found(pair, tmp_path):
    trained_and_saved(pair, tmp_path, 3)
    resumed(pair, tmp_path, 3)
    pair[1].call(
        runs.evaluate, "list(engine.optimizer.optimizer.state.values())[0]['exp_avg'][0].fill_(float('nan'))"
    )
    pair.call(save, 4)
    assert pair.call(restore, healthy=True)[0].step == 3
    assert "['embed.weight']['exp_avg']" in warnings_of(pair)


def test_the_middle_of_an_accumulation_is_named(pair, tmp_path):
    pair.call(build, 2, gradient_accumulation_steps=2)
    pair.call(open_run, tmp_path)
    pair.call(train, 0, passes=3)
    pair.call(save, 3)
    assert "its gradients are not saved" in warnings_of(pair)
    resumed(pair, tmp_path, 2, gradient_accumulation_steps=2)
    assert "lacks the gradients" in warnings_of(pair)
    pair.call(train, 0, passes=1)
    assert pair[0].call(runs.evaluate, "engine.global_steps") == 2


def _freeze(me, store):
    me.state["model"] = mc.FrozenBase(me.engine, store=store)


def test_a_frozen_base_works_below_zero_3(pair, tmp_path):
    pair.call(build, 2)
    pair.call(_freeze, store=False)
    pair.call(open_run, tmp_path)
    pair.call(train, 2)
    pair.call(save, 2)
    losses = pair.call(train, 2)
    pair.call(restore)
    assert pair.call(train, 2) == losses
    pair.call(build, 2, seed=1)
    with pytest.raises(mc.StateMismatch, match=r"frozen\.weight"):
        pair.call(restore)
    pair.call(build, 3)
    pair.call(_freeze, store=True)
    with pytest.raises(mc.UnsupportedState, match="FrozenBase under ZeRO-3"):
        pair.call(save, 3)


def _hook_the_module(me):
    """Its state_dict has "down.weight" under another name, and lacks the trained "up.bias"."""

    def saving(module, state, *_):
        state["old_name"] = state.pop("down.weight")
        del state["up.bias"]

    def loading(module, state, *_):
        state["down.weight"] = state.pop("old_name")

    me.engine.module.register_state_dict_post_hook(saving)
    me.engine.module.register_load_state_dict_pre_hook(loading)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_module_that_renames_and_omits_weights_goes_back_exactly(pair, tmp_path, stage):
    pair.call(build, stage)
    pair.call(_hook_the_module)
    pair.call(open_run, tmp_path)
    for step in 1, 2:
        pair.call(train, 1)
        pair.call(save, step)
    losses = pair.call(train, 3)
    pair.call(restore)
    assert pair.call(train, 3) == losses


def _save_alone(me, root):
    own, _ = dist.new_subgroups(1)
    open_run(me, root / str(dist.get_rank()), process_group=own)
    save(me, 1)


def test_a_rank_that_saves_alone_is_told_what_it_lacks(pair, tmp_path):
    pair.call(build, 2)
    pair.call(_save_alone, tmp_path)
    assert "outside the Checkpointer's process_group, so only its weights" in warnings_of(pair)
    pair.call(build, 3)
    with pytest.raises(mc.UnsupportedState, match="outside the Checkpointer's process_group"):
        pair.call(save, 2)


def _build_a_pipeline(me):
    deepspeed = use_cpu()
    deepspeed.init_distributed()
    stages = deepspeed.PipelineModule([torch.nn.Linear(4, 4) for _ in range(2)], num_stages=1)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
    }
    me.engine = deepspeed.initialize(model=stages, model_parameters=stages.parameters(), config=config)[0]
    me.state = {"model": me.engine}


def test_a_pipeline_engine_is_saved_as_a_module(launch, tmp_path):
    job = launch.job("a")  # Its process groups would outlive it.
    job.call(_build_a_pipeline)
    job.call(open_run, tmp_path)
    job.call(save, 1)
    assert job.call(restore)[0].step == 1
    job.call(close)
    assert "pipeline parallelism, so only its weights are saved" in warnings_of(job)
    assert "module.0.weight" in mc.load(tmp_path)["model"]


def _check(me):
    check(me.engine)


def _keep_odd_state(me):
    """As an 8-bit optimizer keeps a scale for each block."""
    for state in me.engine.optimizer.optimizer.state.values():
        state["absmax"] = torch.ones(2, 2)


def test_what_cannot_be_resumed_is_named(pair, tmp_path):
    pair.call(open_run, tmp_path)
    for stage in 3, 2:
        pair.call(build, stage)
        pair.call(train, 1)
        pair.call(_check)
        pair.call(_keep_odd_state)
        with pytest.raises(mc.InvalidArgument, match="AdamW, whose 'absmax' cannot be split"):
            pair.call(_check)
        if stage == 3:
            with pytest.raises(mc.UnsupportedState, match="'absmax' cannot be split"):
                pair.call(save, 1)
    pair.call(save, 1)
    assert "cannot be split by parameter, so only its weights are saved" in warnings_of(pair)
    pair.call(build, 3)
    pair.call(_add, model="engine.module")
    with pytest.raises(mc.UnsupportedState, match="put the engine itself in the state"):
        pair.call(save, 2)


def _wrap(me, model, optimizer, stage):
    deepspeed = use_cpu()
    deepspeed.init_distributed()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, **SMALL_BUCKETS},
    }
    me.engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    me.state = {"model": me.engine}


def _build_optimized_linear(me, shards, fill):
    use_cpu()
    from deepspeed.linear import LoRAConfig, OptimizedLinear

    lora = LoRAConfig(lora_r=2, base_weight_sharding=shards)
    layer = OptimizedLinear(8, 8, lora_config=lora, dtype=torch.float32)
    layer.weight.data.fill_(fill + dist.get_rank())
    trained = [one for one in layer.parameters() if one.requires_grad]
    _wrap(me, torch.nn.ModuleDict({"q_proj": layer}), torch.optim.AdamW(trained), 2)


def test_base_weights_that_differ_between_ranks_are_kept_or_refused(pair, tmp_path):
    pair.call(open_run, tmp_path)
    pair.call(_build_optimized_linear, 1, 1)
    pair.call(save, 1)
    pair.call(_build_optimized_linear, 1, 7)
    pair.call(restore)
    assert pair.call(runs.evaluate, "engine.module.q_proj.weight.unique().tolist()") == [[1], [2]]
    pair.call(_build_optimized_linear, 2, 1)
    with pytest.raises(mc.InvalidArgument, match="base_weight_sharding"):
        pair.call(_check)
    for call in (save, 2), (restore,):
        with pytest.raises(mc.UnsupportedState, match="base_weight_sharding"):
            pair.call(*call)


def _build_an_8_bit_double(me, name, bits):
    """Named as torchao's are, or with the `args` of bitsandbytes'."""
    model = runs.Model(0)
    optimizer = type(name, (torch.optim.SGD,), {"args": SimpleNamespace(optim_bits=bits)})(model.parameters())
    _wrap(me, model, optimizer, 2)


@pytest.mark.parametrize("name, bits", [("AdamW8bit", None), ("AdamW", 8)])
def test_an_8_bit_optimizer_is_named_before_its_first_step(pair, name, bits):
    pair.call(_build_an_8_bit_double, name, bits)
    with pytest.raises(mc.InvalidArgument, match=f"{name}, whose state is quantized"):
        pair.call(_check)


class CountingNAdam(torch.optim.NAdam):
    def step(self):
        super().step()
        for state in self.state.values():
            state["own_count"] = state["step"].clone()


def _build_with_a_group_of_scalars(me, stage):
    model = runs.Model(0)
    groups = [{"params": [model.gain]}, {"params": [one for one in model.parameters() if one.ndim]}]
    _wrap(me, model, CountingNAdam(groups), stage)


@pytest.mark.parametrize("before", [0, 2])
def test_a_group_of_scalars_keeps_its_counters_apart_from_its_moments(pair, tmp_path, before):
    pair.call(open_run, tmp_path)
    pair.call(_build_with_a_group_of_scalars, before)
    pair.call(train, 2)
    pair.call(save, 2)
    pair.call(_build_with_a_group_of_scalars, 2)
    pair.call(restore)
    dimensions = "[{k: v.ndim for k, v in one.items()} for one in engine.basic_optimizer.state.values()]"
    expected = {"step": 0, "mu_product": 0, "own_count": 0, "exp_avg": 1, "exp_avg_sq": 1}
    assert pair.call(runs.evaluate, dimensions) == [[expected] * 2] * 2
    pair.call(train, 1)


def _run_example(me, *arguments):
    use_cpu()
    sys.argv = ["deepspeed_zero.py", *map(os.fspath, arguments)]
    names = runpy.run_path(str(Path(__file__).parents[3] / "examples" / sys.argv[0]))
    return names["restored"].step, names["engine"].global_steps


def test_the_example_is_killed_and_resumes_on_three_ranks(launch, tmp_path):
    job = launch.job("aa")
    for process in job:
        process.start(_run_example, tmp_path, "--crash-at", "12")
    for process in job:
        with pytest.raises(EOFError):
            process.result()
    assert launch.job("aaa").call(_run_example, tmp_path) == [(12, 20)] * 3
