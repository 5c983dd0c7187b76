"""`strict=False` for a run that goes on: it trains, saves, restarts and then restores strictly."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import mithril_ckpt as mc
from tests.support.sameness import assert_same
from tests.support.saved_images import save

BEFORE = {"a": 4, "b": 4, "c": 4}
# The layers' widths, and those that have a parameter group of their own.
CHANGES = {
    "added": ({"a": 4, "new": 4, "b": 4, "c": 4}, "c"),
    "added in a group": (BEFORE | {"d": 4}, "cd"),
    "removed": ({"a": 4, "c": 4}, "c"),
    "removed with its group": ({"a": 4, "b": 4}, ""),
    "resized": (BEFORE | {"b": 6}, "c"),
}


class Branches(nn.ModuleDict):
    def forward(self, batch):
        return sum(layer(batch).square().mean() for layer in self.values())


def built(widths, apart, layout="", dtype=torch.float32, lr=0.1):
    layers = model = Branches({name: nn.Linear(3, width, dtype=dtype) for name, width in widths.items()})
    if layout == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    elif layout:
        model = DistributedDataParallel(model)
    groups = [{"params": [p for name in widths if name not in set(apart) for p in layers[name].parameters()]}]
    groups += [{"params": list(layers[name].parameters()), "lr": lr / 2} for name in apart]
    if layout == "zero":
        optimizer = ZeroRedundancyOptimizer(groups, optim.AdamW, lr=lr)
    else:
        optimizer = optim.AdamW(groups, lr)
    return {"model": model, "optim": optimizer, "sched": optim.lr_scheduler.ExponentialLR(optimizer, 0.5)}


def train(state):
    state["optim"].zero_grad()
    state["model"](torch.ones(2, 3, dtype=next(state["model"].parameters()).dtype)).backward()
    state["optim"].step()
    state["sched"].step()


def values(state):
    """Each parameter with its optimizer state, whole. ZeRO's state moves between ranks, and is left out."""
    found = {}
    for name, parameter in state["model"].named_parameters():
        own = {"value": parameter, **state["optim"].state.get(parameter, {})}
        whole = {key: one.full_tensor() if hasattr(one, "full_tensor") else one for key, one in own.items()}
        found[name.removeprefix("module.")] = {key: one.detach().clone() for key, one in whole.items()}
    return found


def change_and_go_on(me, root, change, layout="", **options):
    """With `options`, the script also has another dtype and twice the rate."""
    first, scale = built(BEFORE, "c", layout), 2 if options else 1
    new = (*CHANGES[change], layout, torch.bfloat16 if options else torch.float32, 0.1 * scale)
    with mc.Checkpointer(root) as ckpt:
        ckpt.restore(first)
        train(first)
        ckpt.save(1, first)
    state, saved = built(*new), values(first)
    wanted = values(state)
    for name, fresh in wanted.items():
        if name in saved and saved[name]["value"].shape == fresh["value"].shape:
            wanted[name] = {k: v if k == "step" else v.to(new[3]) for k, v in saved[name].items()}
    with mc.Checkpointer(root) as ckpt:
        with pytest.raises(mc.StateMismatch, match="strict=False"):
            ckpt.restore(state, **options)
        with pytest.warns(mc.CheckpointWarning) as caught:
            assert ckpt.restore(state, strict=False, **options).skipped
        assert [str(one.message)[:21] for one in caught] == ["strict=False left out"]
        assert_same(values(state), wanted)
        train(state)
        rates = [group["lr"] for group in state["optim"].param_groups]
        assert rates == pytest.approx([0.025 * scale] + [0.0125 * scale] * len(new[1]))
        ckpt.save(2, state)
    with (
        mc.Checkpointer(root) as ckpt,
        warnings.catch_warnings(action="error", category=mc.CheckpointWarning),
    ):
        again = built(*new)
        assert ckpt.restore(again).step == 2
    train(state)
    train(again)
    assert_same(values(again), values(state))


@pytest.mark.parametrize("change", CHANGES)
def test_a_run_goes_on_with_other_layers(tmp_path, change):
    change_and_go_on(None, tmp_path, change)


def differ(me, root):
    with mc.Checkpointer(root) as ckpt:
        for options in ({"hyperparameters": "live"}, {"cast": True}, {"healthy": True}):
            with pytest.raises(mc.InvalidArgument, match=r"different restores: rank 0 has .*; rank 1 has"):
                ckpt.restore({}, **(options if dist.get_rank() else {}))


def test_so_it_does_on_several_ranks_which_must_agree_on_the_options(tmp_path, launch):
    job, everything = launch.job("aa"), {"cast": True, "hyperparameters": "live"}
    cases = [
        ("added", "ddp", {}),
        ("removed with its group", "ddp", everything),
        ("resized", "fsdp", {}),
        ("added in a group", "fsdp", everything),
        ("added in a group", "zero", everything),
    ]
    for number, (change, layout, options) in enumerate(cases):
        job.call(change_and_go_on, tmp_path / str(number), change, layout, **options)
    job.call(differ, tmp_path)


def stepped(modules, kind=optim.AdamW, loose=()):
    optimizer = kind([*(p for module in modules.values() for p in module.parameters()), *loose])
    return {**modules, "optim": optimizer}


def step(state):
    for parameter in state["optim"].param_groups[0]["params"]:
        parameter.grad = torch.randn_like(parameter)
    state["optim"].step()
    return state


@pytest.mark.parametrize(("before", "after"), [("a", "ba"), ("ab", "b"), ("ab", "cb"), ("a", "ab")])
def test_the_other_moments_survive_a_new_or_dropped_module_under_its_own_key(before, after):
    def make(keys):
        return stepped({key: nn.Linear(2, 2) for key in keys}, loose=[nn.Parameter(torch.randn(2))])

    saved, live = step(make(before)), make(after)
    with pytest.warns(mc.CheckpointWarning, match="strict=False left out"):
        save(saved).restore(live, strict=False)
    for key in after:
        moments = saved["optim"].state[saved[key].bias] if key in before else {}
        assert_same(live["optim"].state[live[key].bias], moments)
    old, new = (state["optim"].param_groups[0]["params"][-1] for state in (saved, live))
    assert_same([new, live["optim"].state[new]], [old, saved["optim"].state[old]])


@pytest.mark.parametrize("kind", [optim.AdamW, optim.Adafactor])
@pytest.mark.parametrize("changed", [nn.Linear(2, 3), nn.Linear(2, 2).double()], ids=["shape", "dtype"])
def test_a_parameter_that_is_left_out_starts_with_no_optimizer_state(kind, changed):
    live = stepped({"model": changed}, kind)
    with pytest.warns(mc.CheckpointWarning, match="strict=False left out"):
        skipped = save(step(stepped({"model": nn.Linear(2, 2)}, kind))).restore(live, strict=False)
    assert "optim['state']['weight']" in skipped and not live["optim"].state
    step(live)


def test_parameters_that_can_only_go_by_position_are_named():
    saved, live = (stepped({}, loose=[torch.zeros(2, requires_grad=True) for _ in range(n)]) for n in (1, 2))
    with pytest.warns(mc.CheckpointWarning) as caught:
        save(step(saved)).restore(live, strict=False)
    assert "right only if the change is at their end" in str(caught[0].message)
