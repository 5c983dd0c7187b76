"""A LoRA fine-tune of distilgpt2 that survives a kill, and says what it stored. It needs PEFT.

python examples/lora_distilgpt2.py runs/lora --base fingerprint --crash-at 4   # Killed.
python examples/lora_distilgpt2.py runs/lora --base fingerprint                # Resumes.
python examples/lora_distilgpt2.py runs/stock --stock                          # Ends with the same digest.

mithril export runs/lora adapter --format hf          # For PeftModel.from_pretrained(base, "adapter").
mithril export runs/lora merged --format hf --merge   # For AutoModelForCausalLM.from_pretrained("merged").
"""

import argparse
import hashlib
import os
import signal
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

import mithril_ckpt as mc
from mithril_ckpt.integrations.transformers import MithrilTrainer

BASES = {"undeclared": False, "declared": True, "fingerprint": "fingerprint"}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("root", type=Path, help="the run: a folder")
parser.add_argument("--base", choices=BASES, default="declared")
parser.add_argument("--stock", action="store_true", help="use the stock Trainer and its folders")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--crash-at", type=int, help="SIGKILL the trainer after this step")
args = parser.parse_args()


class Crash(TrainerCallback):
    def on_save(self, _, state, control, **kwargs):
        if state.global_step == args.crash_at:
            os.kill(os.getpid(), signal.SIGKILL)


def megabytes(pattern):
    return sum(path.stat().st_size for path in args.root.glob(pattern) if path.is_file()) / 1e6


tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
set_seed(0)
lora = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["c_attn"], fan_in_fan_out=True)
model = get_peft_model(model, lora)
tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, 32, 32)]
training = TrainingArguments(
    str(args.root) if args.stock else None,
    max_steps=args.steps,
    per_device_train_batch_size=1,
    learning_rate=1e-3,
    save_steps=1,
    report_to="none",
    use_cpu=not torch.accelerator.is_available(),
)
common = {"train_dataset": rows, "processing_class": tokenizer, "callbacks": [Crash]}

if args.stock:
    Trainer(model, training, **common).train()
    print(f"{megabytes(f'checkpoint-{args.steps}/*'):.2f} MB per save")
else:
    with mc.Checkpointer(args.root) as ckpt:
        trainer = MithrilTrainer(model, training, checkpointer=ckpt, frozen_base=BASES[args.base], **common)
        trainer.train()
    if trainer.restored:
        print(f"resumed from step {trainer.restored.step}")
    own, shared = (
        megabytes(f"snapshots/*-s{args.steps}/**/*"),
        megabytes("**/*") - megabytes("snapshots/**/*"),
    )
    print(f"{own:.2f} MB per save, and {shared:.0f} MB once")

digest = hashlib.sha256()
for parameter in model.parameters():
    digest.update(parameter.detach().cpu().numpy())
print(f"the weights' digest is {digest.hexdigest()[:16]}")
