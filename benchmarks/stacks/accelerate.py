"""How long a save blocks an Accelerate loop: python -m benchmarks.stacks.accelerate [--layouts DDP FSDP2]

Two ranks train on the CPU. `save_state` writes to the temporary folder, with no fsync; Accelerate has no
asynchronous save.
"""

import argparse
import os
import shutil
import socket
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.stacks.turns import report, take_turns
from mithril_ckpt.integrations.accelerate import MithrilCheckpoint

WIDTH, LAYERS, TOKENS, RANKS = 384, 16, 8, 2


def run_rank(rank, layout, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    accelerator = Accelerator(cpu=True)
    if layout == "FSDP2":  # Without GPUs, Accelerate would fall back on DDP.
        PartialState().distributed_type = accelerator.state.distributed_type = DistributedType.FSDP
        accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
    torch.manual_seed(0)
    model = nn.Sequential()
    for _ in range(LAYERS):
        model.extend(
            [nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)]
        )
    nbytes = 3 * sum(parameter.nbytes for parameter in model.parameters())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    loader = DataLoader(torch.randn(4096, WIDTH), TOKENS, shuffle=True)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)

    def train():
        accelerator.backward(model(next(batches)).square().mean())
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    def remove():
        dist.barrier()
        if rank == 0:
            shutil.rmtree(folder / "own")

    def own(**options):
        return lambda step: accelerator.save_state(folder / "own", **options) and remove

    with MithrilCheckpoint(accelerator, folder / "run", keep=1) as ckpt:
        batches = iter(loader)
        contenders = {"Mithril": lambda step: ckpt.save(step).wait, "save_state": own()}
        if layout == "DDP":
            contenders["save_state, safe_serialization=False"] = own(safe_serialization=False)
        seconds = take_turns(contenders, train)
    report(f"Accelerate with {layout}, {RANKS} ranks, {nbytes / 1e6:.0f} MB", seconds)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=["DDP", "FSDP2"], default=["DDP", "FSDP2"])
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    os.environ.update(WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    for layout in parser.parse_args().layouts:
        with socket.create_server(("127.0.0.1", 0)) as free:
            os.environ["MASTER_PORT"] = str(free.getsockname()[1])
        with tempfile.TemporaryDirectory() as folder:
            mp.spawn(run_rank, (layout, Path(folder)), RANKS)
