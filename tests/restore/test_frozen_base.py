"""`FrozenBase` on real ranks: each layout takes the others' steps, and all ranks refuse a wrong base."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import mithril_ckpt as mc
from mithril_ckpt.save import frozen_base
from mithril_ckpt.world.agreement import Agreement
from tests.support.meshes import wrap
from tests.support.runs import close_run, open_run

LAYOUTS = ["plain", "ddp", "fsdp", "hsdp", "tp", "fsdp over tp"]


def model_of(base, seed):
    torch.manual_seed(base)
    # With one row, the third has empty shards.
    model = nn.Sequential(nn.Linear(7, 12), nn.Linear(12, 5), nn.Linear(5, 1)).requires_grad_(False)
    torch.manual_seed(seed)
    return model.append(nn.Linear(1, 6))


def build(me, layout, store, base=0, seed=0):
    me.model = model = model_of(base, seed)
    shape = (2, 2) if layout in ("hsdp", "fsdp over tp") else (dist.get_world_size(),)
    me.meshes = getattr(me, "meshes", {})
    if shape not in me.meshes:
        me.meshes[shape] = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[-len(shape) :])
    mesh = me.meshes[shape]
    if "tp" in layout:
        # Under FSDP, a layer that is left out would be on two meshes, and so be two layers.
        rest = {"2": RowwiseParallel(), "3": ColwiseParallel()} if "sdp" in layout else {}
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel(), **rest})
    if "sdp" in layout:
        fully_shard(model, mesh=mesh["dp"] if "tp" in layout else mesh)
    wrapped = nn.parallel.DistributedDataParallel(model) if layout == "ddp" else model
    me.state = {"model": mc.FrozenBase(wrapped, store)}


def save(me, *steps):
    for step in steps:
        me.ckpt.save(step, me.state).wait()


def whole(model):
    tensors = (p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters())
    return [tensor.tolist() for tensor in tensors]


def load(me, root, step, spoil=False, strict=True):
    """Gives the outcome, the weights, and whether the ranks had to add their sums up."""
    if spoil and dist.get_rank() == dist.get_world_size() - 1:
        weight = me.model[0].weight.data
        (weight.to_local() if isinstance(weight, DTensor) else weight)[-1, -1] += 1
    asked, real = [], Agreement.agree
    Agreement.agree = lambda *args: asked.append(args[-1]) or real(*args)
    try:
        outcome = mc.load_into(me.state, root, step, strict).skipped
    except mc.StateMismatch as error:
        outcome = str(error)
    finally:
        Agreement.agree = real
    return outcome, whole(me.model), "check its base" in asked


def test_every_layout_and_size_checks_or_fills_every_other(tmp_path, launch):
    four, three, saved = launch.job("aaaa"), launch.job("aaa"), whole(model_of(0, 0))
    four.call(open_run, tmp_path, keep=None, timeout=60)
    for step, layout in enumerate(LAYOUTS):
        for store in (False, True):
            four.call(build, layout, store)
            four.call(save, 2 * step + store)
    four.call(close_run)
    for step, source in enumerate(LAYOUTS):
        for job, target in [(four, source), (four, LAYOUTS[step - 1]), (three, LAYOUTS[(step + 2) % 3])]:
            job.call(build, target, True, base=1, seed=1)
            assert [one[:2] for one in job.call(load, tmp_path, 2 * step + 1)] == [([], saved)] * len(job)
            job.call(build, target, False, seed=1)
            for skipped, weights, together in job.call(load, tmp_path, 2 * step):
                assert (skipped, weights) == ([], saved), (source, target)
                assert not together or ((job is three or target != source) and target not in ("plain", "ddp"))
            job.call(build, target, False, seed=1)
            for message, weights, _ in job.call(load, tmp_path, 2 * step, spoil=True):
                assert "nothing was written: state['model']['0.weight'] differs" in message, (source, target)
                assert weights[-2:] == whole(model_of(0, 1))[-2:]
    three.call(build, "fsdp", False, seed=1)
    for skipped, weights, together in three.call(load, tmp_path, 4, spoil=True, strict=False):
        assert (skipped, weights[1:], together) == (["model['0.weight']"], saved[1:], True)
    mc.load_into({"model": (alone := model_of(0, 1))}, tmp_path, 10)
    assert whole(alone) == saved


def unfreeze_after_a_hidden_write(me):
    """Ranks share the copying by rows, and unfreezing the first layer moves the edge between their shares."""
    frozen_base._SECONDS_PER_SLICE = 1e9
    torch.manual_seed(0)
    model = nn.ParameterList(torch.rand(size) for size in (400, 1000))
    me.state = {"model": mc.Replicated(mc.FrozenBase(model.requires_grad_(False)))}
    save(me, 1, 2)
    model[1].data[500] += 1
    model[0].requires_grad_()
    me.ckpt.save(3, me.state)


def test_a_write_is_found_though_unfreezing_moves_the_ranks_shares(tmp_path, launch):
    job = launch.job("aa")
    job.call(open_run, tmp_path)
    first, second = job.outcomes(unfreeze_after_a_hidden_write)
    assert first is None and isinstance(second, mc.StateMismatch) and "['1'] has changed" in str(second)


def write_to_the_shard(me):
    frozen_base._SECONDS_PER_SLICE = 1e9
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(1024, 2048, bias=False) for _ in range(3))).requires_grad_(False)
    me.state = {"model": mc.FrozenBase(fully_shard(model))}
    save(me, 1)
    model[2].weight.to_local().add_(1)
    me.ckpt.save(2, me.state)


def test_a_write_to_a_local_shard_is_found_at_the_next_save(tmp_path, launch):
    job = launch.job("aa")
    job.call(open_run, tmp_path)
    for error in job.outcomes(write_to_the_shard):
        assert isinstance(error, mc.StateMismatch) and "['2.weight'] has changed" in str(error)
        assert "this rank's share: a save with durable=True" in str(error)


def build_quantized(me, base, ranks):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    me.model = model_of(base, base)
    quantize_(me.model[0], Int8WeightOnlyConfig())
    weight, mesh = me.model[0].weight, init_device_mesh("cpu", (2,))
    rows = weight[6 * dist.get_rank() :][:6] if ranks > 1 else weight
    shard = wrap(rows, mesh, [Shard(0) if ranks > 1 else Replicate()], weight.shape)
    me.model[0].weight = nn.Parameter(shard, requires_grad=False)
    me.state = {"model": mc.FrozenBase(me.model, store=False)}


def restore(me):
    return me.ckpt.restore(me.state).step


def test_quantized_shards_are_checked_in_the_layout_that_saved_them(tmp_path, launch):
    job = launch.job("aa")
    job.call(open_run, tmp_path)
    job.call(build_quantized, 0, 2)
    job.call(save, 1)
    assert job.call(restore) == [1, 1]
    for base, ranks, why in ((1, 2, r"['qdata'] differs"), (0, 1, "restore it at the layout that saved it")):
        job.call(build_quantized, base, ranks)
        assert all(isinstance(one, mc.StateMismatch) and why in str(one) for one in job.outcomes(restore))
    job.call(close_run)
    with pytest.warns(mc.CheckpointWarning, match="0.weight.* are left out"):
        assert mc.load(tmp_path)["model"].keys() == {"3.weight", "3.bias"}
