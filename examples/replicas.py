"""Replicas that survive a fault without losing a step. Kill any of the pids that it prints.

mithril run --replicas 3 --spares 1 examples/replicas.py /tmp/replicas-run
mithril run --replicas 2 --spares 1 --ranks-per-replica 2 examples/replicas.py /tmp/replicas-fsdp

It trains on GPUs if there are any. One is enough, since the ranks can share it.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import mithril_ckpt as mc

parser = argparse.ArgumentParser()
parser.add_argument("root")
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--on-fault", choices=["replace", "shrink"], default="replace")
args = parser.parse_args()

rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    torch.cuda.set_device(device)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 64))
model.to(device)
if ranks > 1:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")  # This replica's ranks only.
    fully_shard(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
state = {"model": model, "optim": optimizer, "sched": scheduler, "rng": mc.RNG()}

with mc.Checkpointer(args.root) as ckpt, mc.ReplicaGroup(ckpt, state, on_fault=args.on_fault) as job:
    print(
        f"pid {os.getpid()} is rank {rank} of", "a spare" if job.replica is None else f"replica {job.replica}"
    )
    if job.replica is not None:
        torch.manual_seed(job.replica * ranks + rank)  # A spare inherits the generators with the index.
    for step in job.steps(args.steps):
        optimizer.zero_grad()
        inputs = torch.randn(32, 64, device=device)
        loss = nn.functional.mse_loss(model(inputs), inputs.sin())
        job.backward(loss)
        if job.commit(model):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            if (step % 100 == 0 or step == args.steps) and job.replica == job.members[0] and rank == 0:
                print(f"step {step}: loss {loss.item():.4f} with replicas {job.members}")

if ranks > 1:
    dist.destroy_process_group()
