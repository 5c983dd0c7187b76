"""Evaluates each step of long_run.py that it can keep up with, on a plain model in a process of its own.

python examples/long_run_evaluator.py runs/long
"""

import argparse

from long_run_task import build_model, validation_loss

import mithril_ckpt as mc

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("root", help="the trainer's; it need not exist yet")
parser.add_argument("--timeout", type=float, default=600, help="the longest wait for a step, in seconds")
args = parser.parse_args()

model = build_model()
steps = mc.follow({"model": model}, args.root, timeout=args.timeout)
print(f"evaluator: following {args.root}", flush=True)
for restored in steps:
    verdict = f"val_loss {validation_loss(model):.6f}" if restored.healthy else "not healthy"
    where = " and ".join(restored.bytes_by_tier)
    print(f"evaluator: step {restored.step} of epoch {restored.epoch} from {where}: {verdict}", flush=True)
print("evaluator: the run has ended")
