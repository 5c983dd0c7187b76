"""Fine-tunes distilgpt2 with a snapshot at every step, survives a kill, and exports it for Transformers.

python examples/finetune_distilgpt2.py runs/distilgpt2 tuned --crash-at 12   # Killed.
python examples/finetune_distilgpt2.py runs/distilgpt2 tuned                 # Resumes, and exports to tuned/.

On SIGTERM it stores the step in progress and exits with status 143. The same command then goes on from there.
It needs about 5 GB of RAM: each of the three slots holds the weights and both Adam moments.
"""

# ruff: noqa: E402
import argparse
import os
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from pydoc_data.topics import topics

# A container's first process ignores a SIGTERM that it has no handler for, and these imports take a while.
# During training, the Trainer holds this handler back until the step is stored.
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, TrainingArguments

import mithril_ckpt as mc
from mithril_ckpt.integrations.transformers import MithrilTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("root", help="the run: a folder or URL")
parser.add_argument("out", type=Path, help="a new folder for the tuned model")
parser.add_argument("--text", type=Path, help="what to train on; by default the text of Python's help()")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--tokens", type=int, default=128, help="the length of a sequence")
parser.add_argument("--crash-at", type=int, help="SIGKILL the trainer after this step")
args = parser.parse_args()


class Crash(TrainerCallback):
    def on_save(self, _, state, control, **kwargs):
        if state.global_step == args.crash_at:
            os.kill(os.getpid(), signal.SIGKILL)


tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
text = args.text.read_text() if args.text else "\n".join(topics.values())
tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, args.tokens, args.tokens)]
training = TrainingArguments(
    max_steps=args.steps,
    per_device_train_batch_size=2,
    save_steps=1,
    logging_steps=1,
    report_to="none",
    use_cpu=not torch.accelerator.is_available(),  # Or torchrun's ranks would each train alone on a CPU.
)

# Every step goes to memory. The root gets one every five minutes, and the last.
with mc.Checkpointer(args.root, remote_every=timedelta(minutes=5)) as ckpt:
    trainer = MithrilTrainer(
        model, training, train_dataset=rows, processing_class=tokenizer, callbacks=[Crash], checkpointer=ckpt
    )
    trainer.train()
if restored := trainer.restored:
    print(f"resumed from step {restored.step}, read from {' and '.join(restored.bytes_by_tier)}")

if trainer.is_world_process_zero():
    if not args.out.exists() or not any(args.out.iterdir()):
        export = [sys.executable, "-m", "mithril_ckpt", "export", args.root, args.out, "--format", "hf"]
        subprocess.run(export, check=True)
    tuned = AutoModelForCausalLM.from_pretrained(args.out)
    trained = model.cpu().state_dict()
    if not all(torch.equal(weight, trained[name]) for name, weight in tuned.state_dict().items()):
        sys.exit(f"the weights in {args.out} differ from the trained ones")
    print(f"{args.out} loads with from_pretrained, and holds the weights of step {trainer.state.global_step}")
