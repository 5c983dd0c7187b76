"""Overlapped saves under the ways in which people train. Each check has its own process and CUDA context."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from mithril_ckpt.recovery.gpu_shares import GpuShares, visible_gpus
from tests.gpu.jobs import CapturableJob, CompiledJob, GraphedJob, Job, ShardedJob, check_saves_and_resume
from tests.support.agents import eventually
from tests.support.processes import Process

OPTIMIZERS = {"fused": partial(Job, fused=True), "capturable": CapturableJob, "graphed": GraphedJob}


def _check(me, kind, device, root):
    check_saves_and_resume(partial(kind, device), root)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_optimizer(launch, device, tmp_path, optimizer):
    launch.process().call(_check, OPTIMIZERS[optimizer], device, tmp_path)


def _check_sharded(me, device, root, port, rank, world):
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = dist.TCPStore("127.0.0.1", port)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world)
    check_saves_and_resume(partial(ShardedJob, device), root)


@pytest.mark.parametrize("world", [1, 2], ids=["one rank", "two ranks"])
def test_fsdp2(launch, device, tmp_path, world):
    shares = GpuShares(visible_gpus(), nodes=world, ranks=1)  # Each sees one card, perhaps the same one.
    ranks = [launch.process(NCCL_SOCKET_IFNAME="lo", **shares.environment(n, 0)) for n in range(world)]
    for rank, process in enumerate(ranks):
        process.start(_check_sharded, device, tmp_path, launch.store.port, rank, world)
    while ranks:  # Whichever fails first has the cause, and the other waits for it.
        process = eventually(lambda: next(filter(Process.has_replied, ranks), None), 120)
        process.result()
        ranks.remove(process)


def _check_allocator(me, device, root, setting):
    check_saves_and_resume(partial(Job, device), root)
    if device.type == "cuda" and setting.startswith("expandable"):
        assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot()), "it was not in use"
    elif device.type == "cuda":
        assert torch.cuda.get_allocator_backend() == "cudaMallocAsync", "it was not in use"


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_an_allocator(launch, device, tmp_path, monkeypatch, setting):
    monkeypatch.delenv("PYTORCH_ALLOC_CONF", raising=False)
    process = launch.process(fresh=True, PYTORCH_CUDA_ALLOC_CONF=setting)
    process.call(_check_allocator, device, tmp_path, setting)


def _check_compiled(me, device, root):
    check_saves_and_resume(partial(CompiledJob, device), root)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 2, "not both were compiled"


def test_a_compiled_model_and_optimizer(launch, device, tmp_path):
    # A pool of compilers takes longer to start than these few kernels take to compile.
    process = launch.process(fresh=device.type == "cuda", TORCHINDUCTOR_COMPILE_THREADS="1")
    process.call(_check_compiled, device, tmp_path)
