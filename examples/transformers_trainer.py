"""A Transformers Trainer that saves every step, and resumes in the middle of an epoch. It downloads nothing.

python examples/transformers_trainer.py runs/trainer --crash-at 12   # Killed.
python examples/transformers_trainer.py runs/trainer                 # Resumes from memory.
"""

import argparse
import os
import signal

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments, set_seed

import mithril_ckpt as mc
from mithril_ckpt.integrations.transformers import MithrilTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("root")
parser.add_argument("--crash-at", type=int, help="SIGKILL the trainer after this step")
args = parser.parse_args()


class Crash(TrainerCallback):
    def on_save(self, _, state, control, **kwargs):
        if state.global_step == args.crash_at:
            os.kill(os.getpid(), signal.SIGKILL)


set_seed(0)
config = GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (64, 16))]
training = TrainingArguments(
    max_steps=20, save_steps=1, report_to="none", use_cpu=not torch.accelerator.is_available()
)

with mc.Checkpointer(args.root, remote_every=10) as ckpt:
    trainer = MithrilTrainer(model, training, train_dataset=rows, callbacks=[Crash], checkpointer=ckpt)
    trainer.train()
if trainer.restored:
    print(f"resumed from step {trainer.restored.step}")
print(f"done at step {trainer.state.global_step}")
