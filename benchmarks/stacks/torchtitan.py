"""How long a save blocks torchtitan's Trainer: ours, and each of its own that runs here.

python -m benchmarks.stacks.torchtitan [fsdp|tp|pp]

It trains the debug Llama with 36 layers on two ranks, which makes 380 MB of weights and optimizer state.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.stacks.turns import report, take_turns
from tests.stacks.torchtitan import job, stand_ins

LAYERS = 36


def rank_main(layout, folder):
    config = job.small(job.llama(), layout, steps=1000, layers=LAYERS)
    job.enter(folder)
    modes = ["disabled", "async", *(["async_with_pinned_mem"] if torch.cuda.is_available() else [])]
    settings = {f"torchtitan, async_mode={mode}": job.stock_config(async_mode=mode) for mode in modes}
    settings["Mithril"] = ours = job.MithrilCheckpointManager.Config()
    config.dump_folder, given = str(folder), {}
    build = type(ours).build
    with mock.patch.object(type(ours), "build", lambda _, **parts: given.update(parts)):
        trainer = job.with_manager(config, ours).build()
    managers = {}
    for number, (name, one) in enumerate(settings.items()):
        one.folder, one.interval, one.keep_latest_k = str(number), 1, 2
        managers[name] = build(one, **given)
        managers[name].load()
    job.engine_of(trainer).checkpointer = managers["Mithril"]

    def contender(manager):
        def save(step):
            manager.save(step)
            saved = getattr(manager, "_copying", None)
            manager.maybe_wait_for_staging()
            return saved.wait if saved else manager.maybe_wait_for_saving

        return save

    batches = (trainer.batch_generator if job.IS_0_3 else trainer.microbatch_generator)(trainer.dataloader)
    seconds = take_turns({k: contender(v) for k, v in managers.items()}, lambda: trainer.train_step(batches))
    report(f"torchtitan {stand_ins.torchtitan.__version__}, {layout}", seconds)
    for manager in managers.values():
        manager.close()
    trainer.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    chosen = sys.argv[1] if sys.argv[1:] else "fsdp"
    if "RANK" in os.environ:
        rank_main(chosen, Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            stand_ins.write_assets(Path(scratch))
            torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            command = [sys.executable, *torchrun, "--nproc-per-node=2", "-m", __spec__.name, chosen, scratch]
            environment = os.environ | {"PYTHONPATH": os.getcwd(), "HF_HUB_OFFLINE": "1"}
            sys.exit(subprocess.run(command, env=environment).returncode)
