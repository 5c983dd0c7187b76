"""DeepSpeed's ZeRO with a snapshot at every step. After a crash it resumes from RAM, on any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/deepspeed_zero.py runs/zero --crash-at 12
torchrun --standalone --nproc-per-node 3 examples/deepspeed_zero.py runs/zero
"""

import argparse
import os
import signal
from datetime import timedelta

import deepspeed
import torch
from torch import nn

import mithril_ckpt as mc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("root", help="a folder or URL that all nodes can reach")
parser.add_argument("--stage", type=int, default=3, help="ZeRO's stage, which may change between runs")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--crash-at", type=int, help="kill the ranks after this step")
args = parser.parse_args()

config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 1e-3, "warmup_num_steps": 15}},
    "zero_optimization": {"stage": args.stage, "reduce_bucket_size": 1 << 20},
}
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
engine, *_ = deepspeed.initialize(model=model, config=config)
torch.manual_seed(1 + engine.global_rank)

state = {"model": engine, "rng": mc.RNG()}
with mc.Checkpointer(args.root, remote_every=timedelta(minutes=10)) as ckpt:
    restored = ckpt.restore(state)
    if restored and engine.global_rank == 0:
        print(f"resumed at step {restored.step} from {', '.join(restored.bytes_by_tier)}", flush=True)
    while engine.global_steps < args.steps:
        for _ in range(engine.gradient_accumulation_steps()):
            batch = torch.randn(4, 64, device=engine.device, dtype=torch.bfloat16)
            loss = nn.functional.mse_loss(engine(batch), batch.roll(1, 1))
            engine.backward(loss)
            engine.step()
        handle = ckpt.save(engine.global_steps, state)
        if engine.global_rank == 0:
            print(f"step {engine.global_steps}: loss {loss.item():.6f}", flush=True)
        if engine.global_steps == args.crash_at:
            handle.wait("memory")
            os.kill(os.getpid(), signal.SIGKILL)
