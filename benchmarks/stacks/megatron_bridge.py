"""How long Megatron-Bridge's loop waits for its checkpoint manager: Mithril's, and its own.

Run `python -m benchmarks.stacks.megatron_bridge` from the checkout, in that stack's environment. Bridge's
asynchronous save takes part if nvidia-resiliency-ext is installed, which it needs.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from importlib import import_module

import torch

from benchmarks.stacks.turns import report, take_turns

MODEL = {"num_layers": 8, "hidden_size": 512, "num_attention_heads": 8}  # 350 MB with Adam's state.


def measure(folder):
    import_module("tests.stacks.megatron_bridge.stand_ins").install()  # Before Bridge is imported.
    from megatron.bridge.training import checkpointing, state
    from megatron.bridge.training.callbacks import CallbackManager
    from megatron.bridge.training.gpt_step import forward_step
    from megatron.bridge.training.pretrain import pretrain

    from mithril_ckpt.integrations.megatron_bridge import use_mithril
    from tests.stacks.megatron_bridge.job import tiny_gpt

    fastest = {"ckpt_assume_constant_structure": True}
    variants = {"Mithril": {}, "Bridge": {}, "Bridge, constant structure": fastest}
    if state.HAVE_NVRX:
        worker = {"use_persistent_ckpt_worker": torch.cuda.is_available()}  # The lasting one needs a GPU.
        variants["Bridge, async, constant structure"] = fastest | worker | {"async_save": True}

    def save(context, config, manager, step):
        run = context.state
        run.cfg.checkpoint, run.train_state.step = config, step
        run.initialize_async_checkpoint_worker()
        parts = run, context.model, context.optimizer, context.scheduler
        manager.save(checkpointing.CheckpointSaveContext(*parts, 0), None)

        def finish():
            manager.finalize_async_saves(run, blocking=True)
            checkpointing.cleanup_old_non_persistent_checkpoint(config.save)  # Bridge's, and not timed.

        return finish

    def compare(context):
        contenders, managers = {}, []
        for number, (name, changes) in enumerate(variants.items()):
            config = replace(context.state.cfg.checkpoint, save=f"{folder}/{number}", **changes)
            if name == "Mithril":
                use_mithril(config, keep=1)
            managers.append(checkpointing.create_checkpoint_manager(config))
            contenders[name] = partial(save, context, config, managers[-1])
        seconds = take_turns(contenders, between=context.optimizer.step)
        for manager in managers:
            manager.finalize_async_saves(context.state, blocking=True, terminate=True)
        with redirect_stdout(sys.__stdout__):
            report("Megatron-Bridge, GPT of 25 million parameters, two ranks", seconds)

    callbacks = CallbackManager()
    callbacks.register("on_train_end", compare)
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        pretrain(tiny_gpt(2, MODEL), forward_step, callbacks=callbacks)


if __name__ == "__main__":
    if "RANK" in os.environ:
        measure(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as temporary:
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
            loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
            subprocess.run([*torchrun, *loopback, "-m", __spec__.name, temporary], check=True)
