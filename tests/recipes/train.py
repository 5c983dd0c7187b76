"""What the recipes launch. A new run trains until it is stopped, and a resumed one for three steps."""

import argparse
import itertools
import os
import sys
import time

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import mithril_ckpt as mc
from tests.support.runs import NEVER, Training

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("root")
parser.add_argument("--should-stop", action="store_true")
parser.add_argument("--uninterrupted", type=int, help="train to this step, and save nothing")
args = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
run = Training(wrap=DistributedDataParallel, data_seed=1 + rank)


def say(*words):
    os.write(1, f"rank {rank} {' '.join(map(str, words))}\n".encode())


if args.uninterrupted:
    for _ in range(args.uninterrupted):
        run.step()
    last = step = args.uninterrupted
else:
    with mc.Checkpointer(args.root, remote_every=NEVER) as ckpt:
        first, last = 1, None
        if restored := ckpt.restore(run.state):
            first, last = restored.step + 1, restored.step + 3
            say("resumed", restored.step, *restored.bytes_by_tier)
        for step in itertools.count(first):
            run.step()
            ckpt.save(step, run.state)
            say("saved", step)
            if step == last or (args.should_stop and ckpt.should_stop(step)):
                break
            time.sleep(0.05)
dist.destroy_process_group()
if step != last:
    say("stopped", step)
    sys.exit(143)
say("finished", step, run.digest(buffers=False))
