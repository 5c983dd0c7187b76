"""An Accelerate loop that saves every step, and resumes in the middle of a shuffled epoch.

python examples/accelerate_loop.py runs/accelerate --crash-at 12   # Killed.
python examples/accelerate_loop.py runs/accelerate                 # Resumes from memory.
"""

import argparse
import os
import signal

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from mithril_ckpt.integrations.accelerate import MithrilCheckpoint

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("root")
parser.add_argument("--crash-at", type=int, help="SIGKILL the trainer after this step")
args = parser.parse_args()

accelerator = Accelerator(gradient_accumulation_steps=2)
set_seed(0)
inputs = torch.randn(320, 16)
loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=16, shuffle=True)
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01), loader)

with MithrilCheckpoint(accelerator, args.root, remote_every=10) as ckpt:
    if ckpt.restored:
        accelerator.print(f"resumed from step {ckpt.step}")
    for _ in ckpt.epochs(2):
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.mse_loss(model(x), y))
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                ckpt.save()
                if ckpt.step == args.crash_at:
                    os.kill(os.getpid(), signal.SIGKILL)
accelerator.print(f"done at step {ckpt.step}")
