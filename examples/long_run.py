"""FSDP2 on two nodes, with an evaluator that follows. It meets a NaN, rolls back, and keeps its best steps.

python examples/long_run_evaluator.py runs/long &
torchrun --standalone --nproc-per-node 2 examples/long_run.py runs/long --node-per-rank
mithril ls runs/long
"""

import argparse
import math
import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from long_run_task import build_model, loss_of, training_batch, validation_loss
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import mithril_ckpt as mc

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("root", help="a folder or URL that all nodes can reach")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--bad-batch", type=int, default=25, help="the batch that has a NaN among its inputs")
parser.add_argument("--pause", type=float, default=0.1, help="seconds added to a step, as a real one takes")
parser.add_argument("--node-per-rank", action="store_true", help="play several nodes on one machine")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
rank = dist.get_rank()
if args.node_per_rank:
    os.environ["MITHRIL_NODE"] = f"node-{rank}"


def say(text):
    if rank == 0:
        print(text, flush=True)


model = build_model().to(device)
fully_shard(model, mesh=init_device_mesh(device, (dist.get_world_size(),)), reshard_after_forward=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
state = {"model": model, "optim": optimizer, "batches": 0}

best = mc.Best("val_loss", count=2)
with mc.Checkpointer(
    args.root, remote_every=timedelta(minutes=10), keep=1, keep_best=best, serve=True
) as ckpt:
    restored = ckpt.restore(state, healthy=True)
    step = restored.step if restored else 0
    while step < args.steps:
        step, state["batches"] = step + 1, state["batches"] + 1
        inputs, targets = training_batch(state["batches"], rank)
        if state["batches"] == args.bad_batch and rank == 0:
            inputs[0, 0] = math.nan
        optimizer.zero_grad()
        loss_of(model, inputs, targets).backward()
        optimizer.step()
        time.sleep(args.pause)

        val_loss = validation_loss(model)  # The same on all ranks, so they roll back together.
        ckpt.save(step, state, metrics={"val_loss": val_loss})
        say(f"step {step}: val_loss {val_loss:.6f}")
        if not math.isfinite(val_loss):
            bad_batch = state["batches"]
            step = ckpt.restore(state, healthy=True).step
            state["batches"] = bad_batch  # The restore rewound the data too. Go on after the bad batch.
            say(f"rolled back to step {step}, and skipped batch {bad_batch}")
dist.destroy_process_group()
