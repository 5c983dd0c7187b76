"""How long a save blocks a Megatron-Core GPT on two data-parallel ranks: ours, and each of Megatron's own.

    build/stacks/megatron/bin/python -m benchmarks.stacks.megatron

Every sample includes building the sharded state dict. Megatron's async save needs nvidia-resiliency-ext,
and is left out without it. Its wheel asks for glibc 2.39, but the part in use here is plain Python:

    pip install --no-deps --platform manylinux_2_39_x86_64 --target build/nvrx nvidia-resiliency-ext==0.7.1

Then put build/nvrx on PYTHONPATH. Its persistent worker needs CUDA, so this times the one that forks. On a
CPU that one copies nothing: the next training step pays for the pages that it writes, and is not timed.
"""

import os
import shutil
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.strategies.fully_parallel import FullyParallelSaveStrategyWrapper
from megatron.core.dist_checkpointing.strategies.torch import HAVE_NVRX, TorchDistSaveShardedStrategy

import mithril_ckpt as mc
from benchmarks.stacks.turns import report, take_turns
from mithril_ckpt.integrations import megatron
from tests.stacks.megatron import stand_ins
from tests.stacks.megatron.gpt import Gpt, Setup

RANKS = 2
SETUP = Setup(sharding="dp_reshardable", hidden=512, layers=4, vocabulary=8192)


def ours(gpt, ckpt):
    def save(step):
        return megatron.save(ckpt, step, gpt.sharded_state_dict(), optimizer=gpt.optimizer).wait

    return save


def theirs(gpt, folder, *, parallel, queue=None):
    """With the caches and without the checks, as Megatron-LM's --ckpt-assume-constant-structure has it."""
    strategy = TorchDistSaveShardedStrategy(cached_metadata=True)
    if parallel:
        strategy = FullyParallelSaveStrategyWrapper(strategy, do_cache_distribution=True)

    def save(step):
        (path := folder / str(step)).mkdir(exist_ok=True)
        request = dist_checkpointing.save(
            gpt.sharded_state_dict(),
            path,
            strategy,
            validate_access_integrity=False,
            async_sharded_save=bool(queue),
        )
        if queue:
            queue.schedule_async_request(request)

        def finish():
            if queue:
                queue.maybe_finalize_async_calls(blocking=True)
            dist.barrier()
            if dist.get_rank() == 0:
                shutil.rmtree(path)

        return finish

    return save


def run(rank, folder):
    torch.set_num_threads(1)
    stand_ins.install()
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    gpt = Gpt(SETUP)
    with (
        mc.Checkpointer(folder / "blocking", keep=1) as blocking,
        mc.Checkpointer(folder / "overlap", keep=1, overlap=True) as overlapping,
    ):
        contenders = {
            "Mithril": ours(gpt, blocking),
            "Mithril, overlap=True": ours(gpt, overlapping),
            "Megatron": theirs(gpt, folder, parallel=False),
            "Megatron, fully parallel": theirs(gpt, folder, parallel=True),
        }
        if HAVE_NVRX:
            from nvidia_resiliency_ext.checkpointing.async_ckpt.core import AsyncCallsQueue

            queue = AsyncCallsQueue(persistent=False)
            contenders["Megatron, async"] = theirs(gpt, folder, parallel=False, queue=queue)
            contenders["Megatron, async and fully parallel"] = theirs(gpt, folder, parallel=True, queue=queue)
        seconds = take_turns(contenders, between=gpt.train)
    megabytes = sum(parameter.numel() for parameter in gpt.module.parameters()) * 14 / 1e6
    without = "" if HAVE_NVRX else ", no async save without nvidia-resiliency-ext"
    report(f"Megatron-Core, {RANKS} ranks, {megabytes:.0f} MB{without}", seconds)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as scratch:
        mp.start_processes(run, (Path(scratch),), RANKS, start_method="fork")
