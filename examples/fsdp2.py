"""FSDP2 with a snapshot at every step. After a crash, torchrun restarts the ranks and they resume from RAM.

torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/fsdp2.py runs/fsdp2 --crash-at 12
"""

import argparse
import os
import signal
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import mithril_ckpt as mc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("root", help="a folder or URL that all nodes can reach")
parser.add_argument("--local-dir", help="a folder on each node's own disk")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--crash-at", type=int, help="kill the last rank after this step, unless it has resumed")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
# torchrun's store outlives a restart, and the last attempt's addresses in it would mislead this one.
store, rank, world = next(dist.rendezvous("env://"))
store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
dist.init_process_group("nccl" if device == "cuda" else "gloo", store=store, rank=rank, world_size=world)

torch.manual_seed(0)
model = nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(2))).to(
    device
)
mesh = init_device_mesh(device, (world,))
for module in (*model, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
torch.manual_seed(1 + rank)

state = {"model": model, "optim": optimizer, "rng": mc.RNG()}
stopped = False
with mc.Checkpointer(args.root, local_dir=args.local_dir, remote_every=timedelta(minutes=10)) as ckpt:
    restored = ckpt.restore(state)
    if restored and rank == 0:
        print(f"resumed at step {restored.step} from {', '.join(restored.bytes_by_tier)}", flush=True)
    for step in range(restored.step + 1 if restored else 1, args.steps + 1):
        batch = torch.randn(4, 16, 64, device=device)
        loss = nn.functional.mse_loss(model(batch), batch.roll(1, 1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        handle = ckpt.save(step, state)
        if rank == 0:
            print(f"step {step}: loss {loss.item():.9f}", flush=True)
        if step == args.crash_at and not restored and rank == world - 1:
            handle.wait("memory")
            os.kill(os.getpid(), signal.SIGKILL)
        if stopped := ckpt.should_stop(step):
            break
dist.destroy_process_group()
if stopped:
    sys.exit(143)  # So that a scheduler does not take the job for finished.
