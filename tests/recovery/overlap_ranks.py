"""Overlapped averaging between replicas that are processes, with FSDP2 or DDP inside each."""

from concurrent import futures
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from mithril_ckpt.recovery import averaging
from mithril_ckpt.recovery.averaging import Exchange
from mithril_ckpt.recovery.buckets import local
from tests.support.nccl_double import NcclDouble

BLOCKS, WIDTH, STEPS = 4, 9, 3


def compare(launch, replicas, inside, device="cpu", folder=None):
    """Checks that overlap changes no bit, and that the mean is right.

    Returns for each rank how many buckets left in the last backward pass, and how many were summed again.
    """
    for index, ranks in enumerate(replicas):
        for rank in ranks:
            rank.start(_train, launch.store.port, index, len(replicas), inside, device, folder)
    results = [[rank.result() for rank in ranks] for ranks in replicas]
    for across in zip(*results, strict=True):
        mean = sum(torch.tensor(own) for own, *_ in across) / len(replicas)
        for _, at_commit, overlapped, *_ in across:
            assert overlapped == at_commit == across[0][1]
            torch.testing.assert_close(torch.tensor(overlapped), mean)
    return [result[3:] for ranks in results for result in ranks]


def _build(inside, device):
    """The first and the last layer are the root's, whose gradients FSDP2 finishes last of all."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(BLOCKS)]
    if "checkpointing" in inside:
        blocks = [checkpoint_wrapper(block, CheckpointImpl.REENTRANT) for block in blocks]
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), *blocks, nn.Linear(WIDTH, WIDTH)).to(device)
    if "FSDP2" in inside:
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        policy = MixedPrecisionPolicy(*(torch.bfloat16, torch.float32) if "mixed" in inside else ())
        for module in [model] if "one group" in inside else [*blocks, model]:  # A group shares a buffer.
            fully_shard(module, mesh=mesh, mp_policy=policy)
    if "DDP" in inside:
        views = "views" in inside
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4, gradient_as_bucket_view=views)
    return model


@contextmanager
def _no_wait_for(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    yield
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("default")


def _train(me, port, index, size, inside, device, folder):
    def gradients():
        return torch.cat([local(each.grad).flatten() for each in parameters]).tolist()

    def backward(around):
        model.zero_grad()
        for last, batch in enumerate(batches):
            if "without sync" in inside:
                model.set_requires_gradient_sync(bool(last))
            loss = model(batch).square().sum()
            with around() if last else nullcontext(), _no_wait_for(device):
                loss.backward()

    link = torch.device("cpu") if device == "cpu" else torch.device("cuda", 0)
    if device == "double":
        me.nccl = getattr(me, "nccl", None) or NcclDouble(folder, pytest.MonkeyPatch())
        device = "cpu"
    model = _build(inside, device)
    parameters = list(model.parameters())
    averaging.BUCKET_BYTES = sum(local(each).nbytes for each in parameters[:2])  # One layer.
    torch.manual_seed(10 * index + dist.get_rank())
    batches = torch.randn(2, 4, WIDTH).to(device)
    keys = dist.PrefixStore(f"{inside}/{dist.get_rank()}", dist.TCPStore("127.0.0.1", port))
    exchange = Exchange(
        lambda: keys, index, size, link, lambda f: futures.wait([f]).done, bool, (), parameters
    )
    exchange.make_way()
    backward(nullcontext)
    own = gradients()
    exchange.average(parameters)
    at_commit = gradients()
    for _ in range(STEPS):
        backward(exchange.overlapping)
        early, again = len(exchange._sent), len(exchange._changed())
        assert exchange.average(parameters)
    exchange.close()
    return own, at_commit, gradients(), early, again
