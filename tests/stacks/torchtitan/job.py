"""One rank of torchtitan's debug Llama, started through torchtitan's own `main`."""

import copy
import hashlib
import os
import signal
import sys
from types import SimpleNamespace
from unittest import mock

import datasets
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from tests.stacks.torchtitan import stand_ins
from tests.stacks.torchtitan.stand_ins import IS_0_3
from tests.support.sameness import bits

# isort: split
from torchtitan import train, trainer
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.models import llama3

from examples.torchtitan_llama import llama
from mithril_ckpt.integrations.torchtitan import MithrilCheckpointManager
from mithril_ckpt.state.modules import without_wrappers

LAYOUTS = {
    "one": {},
    "fsdp": {"data_parallel_shard_degree": 2},
    "tp": {"tensor_parallel_degree": 2},
    "pp": {"pipeline_parallel_degree": 2},  # Interleaved: two stages and two optimizers on each rank.
}
STEPS = 6
AS_IN_THE_EXAMPLE = "example"


def small(config, layout, *, steps=STEPS, layers=2):
    """Makes a config of the debug Llama cheap to train."""
    for name, degree in LAYOUTS[layout].items():
        setattr(config.parallelism, name, degree)
    config.training.steps, config.training.disable_cuda_graphs = steps, True
    config.training.mixed_precision_param = "float32"
    config.debug.seed, config.debug.enable_structured_logging = 0, False
    if IS_0_3:
        model = config.model_spec.model
        config.training.local_batch_size, config.training.seq_len = 2, 16
        if torch.__version__ < "2.14":
            config.parallelism.spmd_backend = "partial_dtensor"  # The default needs a newer FSDP.
    else:
        sizes = {"seq_len": 16, "parallelism": config.parallelism}
        config.model = model = llama3.build_model_config("debugmodel", attn_backend="flex", **sizes)
        config.parallelism.num_pp_microbatches = 2 if layout == "pp" else 1
        config.training.num_tokens_per_microbatch_per_dp_rank = config.training.max_context_length = 16
    model.layers = [copy.deepcopy(model.layers[number % 6]) for number in range(layers)]
    stand_ins.use_sdpa(model)
    return config


def stock_config(**settings):
    return CheckpointManager.Config(**settings, **({"enable": True} if IS_0_3 else {}))


def enter(assets):
    """As torchrun would leave a rank, in a folder that has the debug tokenizer and data."""
    os.chdir(assets)
    datasets.config.HF_DATASETS_CACHE = assets / "cache"
    alone = {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
    }
    os.environ.update(alone | dict(os.environ), GLOO_SOCKET_IFNAME="lo")


def with_manager(config, manager):
    setattr(config, "checkpoint" if IS_0_3 else "checkpointer", manager)
    return config


def engine_of(running):
    return running if IS_0_3 else running.engine


def _optim_of(running):
    return running if IS_0_3 else running.engine.optim


def digest(tensor):
    whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return hashlib.sha256(bits(whole.contiguous().cpu())).hexdigest()


def _rate_of(optimizer):
    rate = optimizer.param_groups[0]["lr"]
    return ("tensor", float(rate)) if torch.is_tensor(rate) else rate


def moments_in(optimizer):
    return {name: one for name, one in optimizer.items() if name.startswith("state.")}


def _contents(running):
    """Whole tensors by name, as torchtitan itself lists them, for the stages of this rank."""
    engine = engine_of(running)
    optim = _optim_of(running)
    weights = {name: one for part in engine.model_parts for name, one in part.state_dict().items()}
    parameters = {without_wrappers(k): v for part in engine.model_parts for k, v in part.named_parameters()}
    moments = optim.optimizers.state_dict() if any(one.state for one in optim.optimizers) else {}
    averages = optim.ema.state_dict() if getattr(optim, "ema", None) else {}
    return {
        "model": {name: digest(one) for name, one in weights.items()},
        "parameters": {name: digest(one) for name, one in parameters.items()},
        "optimizer": {name: digest(one) if torch.is_tensor(one) else one for name, one in moments.items()},
        "ema": {name: digest(one) for name, one in moments_in(averages).items()},
        "schedule": optim.lr_schedulers.state_dict(),
        "train_state": engine.state_dict(),
        "rng": digest(torch.get_rng_state()),
    }


def die_once_saved(manager):
    """Each rank, once the last save is complete in memory."""
    manager._copying.wait("memory")
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def terminate_rank_1(manager):
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGTERM)


def die_in_export(manager):
    manager.dcp_save = lambda *args, **kwargs: os.kill(os.getpid(), signal.SIGKILL)


def fail(manager):
    manager._copying.wait("memory")
    raise ZeroDivisionError("as if from the model")


def halve_the_rate(config):
    if IS_0_3:
        config.optimizer.param_groups[0].optimizer_kwargs["lr"] /= 2
    else:
        config.optim.optimizer.optimizers[0].lr /= 2


def only_seed(config):
    (config.checkpoint if IS_0_3 else config).create_seed_checkpoint = True


def average_the_weights(config):
    from torchtitan.components.optim import EMA

    config.optim.ema = EMA.Config(decays=[0.5])


def keep_rates_in_tensors(config):
    """A stand-in for `optim.enable_cuda_graph`, which does this on a GPU."""
    container = type(config.optim.optimizer)._owner
    finish = container._post_init

    def as_numbers(optimizer, state):
        for group in state["param_groups"]:
            group["lr"] = float(group["lr"])

    def with_tensors(optimizers, parameters):
        for optimizer in optimizers:
            optimizer.register_state_dict_post_hook(as_numbers)
            for group in optimizer.param_groups:
                group.update(initial_lr=group["lr"], lr=torch.tensor(group["lr"]))
        finish(optimizers, parameters)

    container._post_init = with_tensors


def exempt_even_steps(config):
    from torchtitan.config import Function

    config.checkpointer.purge_exempt = Function.Config(fn=lambda step: step % 2 == 0)


def add_to_the_optimizers_state(config):
    container = type((config if IS_0_3 else config.optim).optimizer)._owner
    stock = container.state_dict
    container.state_dict = lambda optimizers: stock(optimizers) | {"clipped": 0}


def be_deterministic(config):
    config.debug.deterministic = True


def use_workers(config):
    config.dataloader.num_workers = 2


def run(assets, out, layout, *, mithril=None, stock=None, at=None, edit=None, **sizes):
    """`mithril` or `stock` holds a manager's settings. `at` says what happens before which step."""
    seen = {"steps": [], "rates": {}, "exit": None}
    config = small(llama(), layout, **sizes)
    if stock is not None:
        with_manager(config, stock_config(**stock))
    elif mithril is None:
        with_manager(config, CheckpointManager.Config() if IS_0_3 else None)
    elif mithril != AS_IN_THE_EXAMPLE:
        with_manager(config, MithrilCheckpointManager.Config(**mithril))
    config.dump_folder = str(out)
    if edit:
        edit(config)
    train_step, loop = trainer.Trainer.train_step, trainer.Trainer.train

    def observed_step(running, batches):
        step = engine_of(running).state_dict()["step"] + (not IS_0_3)
        if not seen["steps"]:
            seen["first"] = _contents(running)
        seen["steps"].append(step)
        seen["rates"][step] = [_rate_of(one) for one in _optim_of(running).optimizers]
        if at and step in at:
            at[step](engine_of(running).checkpointer)
        torch.rand(1)  # As dropout would.
        train_step(running, batches)

    def observed_loop(running):
        try:
            loop(running)
        except SystemExit as stop:
            seen["exit"] = stop.code
        seen["last"] = _contents(running)
        seen["restored"] = getattr(getattr(engine_of(running), "checkpointer", None), "restored", None)

    enter(assets)
    with (
        mock.patch.object(sys.modules[__name__], "configured", lambda: config, create=True),
        mock.patch.object(sys, "argv", ["train", "--module", __name__, "--config", "configured"]),
        mock.patch.multiple(trainer.Trainer, train_step=observed_step, train=observed_loop),
        mock.patch.object(trainer, "time", SimpleNamespace(**vars(trainer.time) | {"sleep": lambda _: None})),
    ):
        train.main()
    return seen
