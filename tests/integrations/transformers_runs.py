"""The training runs that test_transformers.py starts in other processes."""

import hashlib
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import torch
from accelerate import DistributedType, PartialState
from torch.distributed.tensor import DTensor
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import (
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

import mithril_ckpt as mc
from mithril_ckpt.integrations.loader_workers import has_started
from mithril_ckpt.integrations.transformers import MithrilTrainer
from tests.integrations.exports import exported_model, tokenizer
from tests.integrations.precisions import MasterWeights, eight_bit_adamw, with_qlora
from tests.support.frameworks import die, stored_before_exit

BATCHES = 4  # In an epoch, on each rank.


def masking(rows):
    """Draws from the global generator, as the collator for masked language models does."""
    tokens = torch.stack([row["input_ids"] for row in rows])
    return {"input_ids": tokens * (torch.rand(tokens.shape) > 0.2), "labels": tokens}


class Bigram(torch.nn.Module):
    """Far quicker to compile than GPT-2."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(32, 32)

    def forward(self, input_ids, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.table(input_ids).mT, labels)}


class Stateful(Trainer):
    def get_train_dataloader(self):
        rows = self.train_dataset[self.args.process_index :: self.args.world_size]
        return StatefulDataLoader(rows, 2, shuffle=True, collate_fn=masking)


class MithrilStateful(MithrilTrainer, Stateful):
    pass


class Hooks(TrainerCallback):
    def __init__(self, extra, kill_after):
        self.extra, self.kill_after, self.trained = extra, kill_after, 0

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.kill_after:
            if args.world_size > 1:
                torch.distributed.barrier()
            die()

    def on_step_end(self, args, state, control, model, **_):
        if not args.fsdp:
            self.extra["ema"].update_parameters(model)
        self.extra["steps"] = [*self.extra["steps"], state.global_step]
        self.trained += 1


def _preempter(preempt):
    def hook(name):
        return lambda self, args, state, control, **_: preempt.at(name, state.global_step)

    return type("Preempter", (TrainerCallback,), {preempt.hook: hook(preempt.hook)})


def _handlers():
    return [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)]


def _digest(tensors):
    tensors = (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for tensor in tensors)
    return hashlib.sha256(b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)).hexdigest()


def train(
    folder, features, *, stock=False, kill_after=None, preempt=None, resume=None, resume_from=None, **options
):
    set_seed(0)
    config = GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model = Bigram() if "compile" in features else GPT2LMHeadModel(config)
    world = int(os.environ.get("WORLD_SIZE", 1))
    rows = [{"input_ids": row} for row in torch.randint(32, (2 * BATCHES * world, 8))]
    best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    best |= {"metric_for_best_model": "loss", "greater_is_better": True}  # So that an early step wins.
    args = TrainingArguments(
        str(folder / ("stock" if stock else "out")),
        use_cpu=True,
        ddp_backend="gloo" if world > 1 else None,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2 if "accumulate" in features else 1,
        num_train_epochs=3,
        max_steps=6 if "short" in features else -1,
        learning_rate=0.01,
        max_grad_norm=0.0 if "scaler" in features else 1.0,
        save_strategy="epoch" if "epoch" in features else "no" if "never" in features else "steps",
        save_steps=4 if "seldom" in features else 1,
        dataloader_num_workers="workers" in features,
        dataloader_persistent_workers="persistent" in features,
        enable_jit_checkpoint="jit" in features,
        logging_steps=1,
        fsdp="fsdp" in features,
        disable_tqdm=True,
        report_to="none",
        torch_compile_backend="eager" if "compile" in features else None,
        **(best if "best" in features else {"eval_strategy": "epoch"} if "evaluate" in features else {}),
    )
    if "fsdp" in features:  # Accelerate shards only where it has found GPUs.
        PartialState().distributed_type = DistributedType.MULTI_GPU
    extra = {"ema": AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5)), "steps": []}
    hooks = Hooks(extra, kill_after)
    with nullcontext() if stock else mc.Checkpointer(folder / "run", **options) as ckpt:
        kinds = (Stateful, MithrilStateful) if "stateful" in features else (Trainer, MithrilTrainer)
        ours = {} if stock else {"checkpointer": ckpt, "extra_state": extra, "resume_from": resume_from}
        ours |= {"processing_class": tokenizer()} if "fsdp" in features else {}
        trainer = kinds[not stock](model, args, masking, rows, rows[:4], callbacks=[hooks], **ours)
        if "early" in features:
            trainer.add_callback(EarlyStoppingCallback(2, 99.0))
        if "scaler" in features:  # Accelerate makes one only for a GPU.
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        torch.manual_seed(torch.initial_seed())
        torch.rand(args.process_index)  # The ranks' generators must differ.
        if preempt:
            trainer.add_callback(_preempter(preempt))
        if "handler" in features:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        handlers = _handlers()
        with stored_before_exit(folder / "run", lambda: trainer.state.global_step):
            if "thread" in features:
                ThreadPoolExecutor().submit(trainer.train, resume).result()
            else:
                for _ in range(1 + ("twice" in features)):
                    trainer.train(resume)
                    args.num_train_epochs += 1
        assert "jit" in features or _handlers() == handlers
    if "fsdp" in features:
        assert all(isinstance(parameter, DTensor) for parameter in model.state_dict().values())
    moments = [value for p in model.parameters() for value in trainer.optimizer.state[p].values()]
    return {
        "end": {
            "model": _digest(model.parameters()),
            "optimizer": _digest(moments),
            "extra": (_digest(extra["ema"].state_dict().values()), extra["steps"]),
            "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
            "scale": "scaler" in features and trainer.accelerator.scaler.get_scale(),
            "evaluations": sum("eval_loss" in entry for entry in trainer.state.log_history),
            "best": trainer.state.best_global_step,
        },
        "restored": getattr(trainer, "restored", None),
        "trained": hooks.trained,
    }


def export(folder):
    return {"model": _digest(exported_model(folder).parameters())}


def evaluate_and_train(folder, steps, names, evaluated):
    """`names` are the keys of `eval_dataset`, and `evaluated` those to evaluate; None is other data."""
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (8, 8))]
    args = TrainingArguments(
        str(folder / "out"),
        use_cpu=True,
        max_steps=steps,
        dataloader_num_workers=1,
        dataloader_persistent_workers=True,
        disable_tqdm=True,
        report_to="none",
    )
    with mc.Checkpointer(folder / "run") as ckpt:
        datasets = names and dict.fromkeys(names, rows)
        trainer = MithrilTrainer(Bigram(), args, None, rows, datasets, checkpointer=ckpt)
        for name in evaluated:
            trainer.evaluate(name or rows)
        trainer.train()
    loaders = getattr(trainer, "_eval_dataloaders", {})
    started = [name for name, loader in loaders.items() if has_started(loader.base_dataloader)]
    return {"restored": trainer.restored, "step": trainer.state.global_step, "started": started}


class Growing(Bigram):
    """Its own loading adds the parameters that were saved."""

    def __init__(self):
        super().__init__()
        self.shifts = torch.nn.ParameterList()
        self.register_load_state_dict_pre_hook(Growing.grow)

    def grow(self, state, prefix, *_):
        while f"{prefix}shifts.{len(self.shifts)}" in state:
            self.shifts.append(torch.zeros(32))

    def forward(self, input_ids, labels):
        logits = self.table(input_ids) + sum(self.shifts)
        return {"loss": torch.nn.functional.cross_entropy(logits.mT, labels)}


class Wide(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(32, 128), torch.nn.Linear(128, 32)

    def forward(self, input_ids, labels):
        return {
            "loss": torch.nn.functional.cross_entropy(self.head(self.table(input_ids)).float().mT, labels)
        }


class PruneAtStart(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        prune.l1_unstructured(model.table, "weight", 0.3)


def train_special(folder, kind, *, stock=False, stop_after=None):
    """Six steps of a model or an optimizer that is unusual in the way that `kind` names."""
    set_seed(0)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (8, 8))]
    model, options = Bigram(), {}
    if kind == "growing":
        model = Growing()
        if stock or not (folder / "run").exists():
            model.shifts.append(torch.zeros(32))
    elif kind == "pruned":
        options["callbacks"] = [PruneAtStart()]
    elif kind == "qlora":
        model = with_qlora(Wide(), ["head"])
    elif kind == "masters":
        model = Wide().bfloat16()
        options["optimizers"] = MasterWeights(model.parameters()), None
    elif kind == "8bit":
        model = Wide()
        options["optimizers"] = eight_bit_adamw(model.parameters()), None
    args = TrainingArguments(
        str(folder / "out"),
        use_cpu=True,
        per_device_train_batch_size=2,
        max_steps=6,
        learning_rate=0.01,
        save_strategy="no" if stock else "steps",
        save_steps=1,
        disable_tqdm=True,
        report_to="none",
    )

    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == stop_after

    with nullcontext() if stock else mc.Checkpointer(folder / "run") as ckpt:
        options |= {} if stock else {"checkpointer": ckpt}
        trainer = (Trainer if stock else MithrilTrainer)(model, args, None, rows, **options)
        trainer.add_callback(Stop)
        trainer.train()
    trained = [p.float() for p in model.parameters() if p.requires_grad]
    return {"end": _digest(trained), "restored": getattr(trainer, "restored", None)}


def build_under_xla(folder):
    """XLA is not installed, so a double of the Trainer says that its FSDP is in use."""

    class XlaDouble(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.is_fsdp_xla_enabled = True

    class Mine(MithrilTrainer, XlaDouble):
        pass

    with mc.Checkpointer(folder / "run") as ckpt:
        Mine(Bigram(), TrainingArguments(str(folder / "out"), use_cpu=True), checkpointer=ckpt)


def follow_advice(folder):
    """Gives the errors, each of which is followed by what it advises."""
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (8, 8))]
    args = TrainingArguments(
        str(folder / "out"), use_cpu=True, max_steps=1, disable_tqdm=True, report_to="none"
    )

    def train(root, extra, **options):
        with mc.Checkpointer(folder / root) as ckpt:
            try:
                trainer = MithrilTrainer(Bigram(), args, None, rows, checkpointer=ckpt, extra_state=extra)
                return trainer.train(**options).global_step
            except mc.InvalidArgument as error:
                return str(error)

    return {
        "outcomes": [
            (train("a", {"data": 1}), train("a", {"my_data": 1})),
            (train("a", {}, resume_from_checkpoint=False), train("b", {}, resume_from_checkpoint=False)),
            (train("c", {}, trial={}), train("c", {})),
        ]
    }
