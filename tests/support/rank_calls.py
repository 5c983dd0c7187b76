"""What the ranks of the distributed tests run."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.support.runs import Training, restore_and_check, save_steps


def _tensor_parallel(model, mesh):
    return parallelize_module(
        model,
        mesh,
        {"0": ColwiseParallel(output_layouts=_replicate()), "4": RowwiseParallel(input_layouts=_replicate())},
    )


def _replicate():
    return torch.distributed.tensor.Replicate()


def _wrap(layout, model):
    world = dist.get_world_size()
    if layout == "ddp":
        # Otherwise DDP reorders its buckets after its first step, and so sums in another order.
        return DistributedDataParallel(model, find_unused_parameters=True)
    if layout == "fsdp":
        return fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
    if layout == "tp":
        return _tensor_parallel(model, init_device_mesh("cpu", (world,)))
    mesh = init_device_mesh("cpu", (2, world // 2), mesh_dim_names=("outer", "inner"))
    if layout == "hsdp":
        return fully_shard(model, mesh=mesh)
    assert layout == "fsdp over tp"
    return fully_shard(_tensor_parallel(model, mesh["inner"]), mesh=mesh["outer"])


def build(me, layout, seed=0):
    data_seed = 0 if "tp" in layout else dist.get_rank()
    me.run = Training(seed, lambda model: _wrap(layout, model), data_seed)


def train(me, steps, save=True, wait=None):
    for step in steps:
        me.run.step()
        if save:
            me.handle = me.ckpt.save(step, me.run.state)
    if wait:
        me.handle.wait(wait)


def resume(me):
    return me.ckpt.restore(me.run.state)


def digest(me, buffers=True):
    return me.run.digest(buffers)


def save_own(me, steps, tier=None, size=50_000):
    """Each rank saves different values under the same key."""
    me.handle = save_steps(me.ckpt, steps, size, salt=dist.get_rank())
    if tier:
        me.handle.wait(tier)


def restore_own(me, step=None, size=50_000):
    return restore_and_check(me.ckpt, step, size, salt=dist.get_rank())


def tiers_of(me, step):
    return next((found.tiers for found in me.ckpt.steps() if found.step == step), ())


def fewest_copies_in_ram(me):
    catalog = me.ckpt._catalog()
    holders = catalog.choose(catalog.restorable()[0]).holders
    return min(sum(tier == "memory" for tier, _ in held) for held in holders)
