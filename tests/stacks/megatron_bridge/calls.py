"""What the ranks run. Only they import Bridge, which takes many seconds."""

from tests.stacks.megatron_bridge import stand_ins  # isort: skip

import hashlib
import io
import os
import runpy
import signal
import sys
from contextlib import redirect_stdout, suppress
from functools import reduce
from unittest import mock

import torch
import torch.distributed as dist
from megatron.bridge.peft.lora import LoRA
from megatron.bridge.training import checkpointing, setup
from megatron.bridge.training.callbacks import Callback
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain
from megatron.core.rerun_state_machine import get_rerun_state_machine

from mithril_ckpt.errors import InvalidArgument
from mithril_ckpt.integrations.megatron_bridge import use_mithril
from tests.stacks.megatron_bridge.energon_data import EnergonData
from tests.stacks.megatron_bridge.energon_data import write as write_energon_data  # noqa: F401
from tests.stacks.megatron_bridge.job import tiny_gpt
from tests.support.frameworks import die


def _digest(tensors):
    flat = (tensor.detach().cpu().flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(b"".join(flat)).hexdigest()


class Witness(Callback):
    """Notes all that training changes, from the live objects, and makes the run's fault."""

    def __init__(self, faults):
        self.faults, self.seen = faults, {"steps": {}, "saves": []}

    def on_train_start(self, context):
        self.seen["start"] = context.state.train_state.step
        self.seen["first_weights"] = _digest(p for chunk in context.model for p in chunk.parameters())

    def on_train_step_end(self, context):
        counts, optimizer = context.state.train_state, context.optimizer
        step, stepped = counts.step + 1, []
        for member in optimizer.chained_optimizers:
            for parameter in member.get_parameters():
                stepped += [parameter, *member.optimizer.state[parameter].values()]
        self.seen["steps"][step] = {
            "weights": _digest(p for chunk in context.model for p in chunk.parameters()),
            "optimizer": _digest(stepped),
            "generator": _digest([torch.cuda.get_rng_state()]),
            "loss": {name: loss.item() for name, loss in context.loss_dict.items()},
            "schedule": context.scheduler.state_dict(),
            "counts": (counts.consumed_train_samples, counts.floating_point_operations_so_far),
        }
        if (fault := self.faults.get(step)) == "kill":
            dist.barrier()
            die()
        elif fault == "sigterm" and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        elif fault == "raise":
            self.faults = {}
            raise ZeroDivisionError

    def on_checkpoint_save(self, context):
        self.seen["saves"].append(context.state.train_state.step)

    def on_train_end(self, context):
        self.seen["last_weights"] = _digest(p for chunk in context.model for p in chunk.parameters())

    def forward_step(self, state, data_iterator, model):
        if self.faults.get(state.train_state.step + 1) == "suspect":
            machine = get_rerun_state_machine()
            self.seen["rerun"] = machine.state.name
            machine.validate_result(torch.ones(()), rejection_func=bool, message="suspect", fatal=True)
        return forward_step(state, data_iterator, model)


def _config(steps, model=(), lora=False, energon=None, changes=(), **checkpoint):
    config = tiny_gpt(steps, model, **checkpoint)
    if lora:
        config.peft = LoRA(target_modules=["linear_qkv", "linear_fc2"], dim=4)
    if energon:
        config.dataset = EnergonData(folder=energon)
    for path, value in dict(changes).items():
        *owners, name = path.split(".")
        setattr(reduce(getattr, owners, config), name, value)
    return config


def train(steps, mithril=None, faults=(), **settings):
    """`mithril` is the keywords of `use_mithril`. Without it, Bridge runs alone."""
    stand_ins.install()
    witness, managers = Witness(dict(faults)), []

    def create_manager(config):
        managers.append(checkpointing.create_checkpoint_manager(config))
        return managers[-1]

    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    with mock.patch.object(setup, "create_checkpoint_manager", create_manager):
        while "last_weights" not in witness.seen and "exit" not in witness.seen:
            config = _config(steps, **settings)
            if mithril is not None:
                use_mithril(config, **mithril)
            try:
                with suppress(ZeroDivisionError):  # Starts again in this process.
                    pretrain(config, witness.forward_step, callbacks=[witness])
            except SystemExit as leaving:
                witness.seen["exit"] = leaving.code
    assert setup.checkpoint_exists is checkpointing.checkpoint_exists, "Bridge's functions stay wrapped"
    restored = getattr(managers[-1], "restored", None)
    return witness.seen | {"tiers": restored and {tier for tier, n in restored.bytes_by_tier.items() if n}}


def refusals(root, cases):
    """The message for each case of `(options of use_mithril, changes to the configuration)`."""
    messages = {}
    for name, (options, changes) in cases.items():
        config = _config(1, save=root, changes=changes)
        try:
            use_mithril(config, **options)
            manager = checkpointing.create_checkpoint_manager(config.checkpoint)
            manager.finalize_async_saves(mock.Mock(cfg=config))
        except InvalidArgument as error:
            messages[name] = str(error)
    return messages


def run_script(path, *arguments):
    stand_ins.install()
    sys.argv = [path, *arguments]
    with redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(path, run_name="__main__")
    return {"printed": printed.getvalue()}
