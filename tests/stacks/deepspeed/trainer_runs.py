"""The Trainer's runs under DeepSpeed that test_trainer.py starts in other processes."""

import os
from contextlib import nullcontext

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, set_seed, training_args

import mithril_ckpt as mc
from mithril_ckpt.integrations.transformers import MithrilTrainer
from tests.integrations.exports import exported_model, tokenizer
from tests.stacks.deepspeed.stand_ins import SMALL_BUCKETS, use_cpu, use_cpu_in_accelerate
from tests.support.frameworks import die, stored_before_exit

deepspeed = use_cpu()
BATCHES = 5  # In an epoch, on each rank. With two to a step, its last step is a short one.


def masking(rows):
    tokens = torch.stack([row["input_ids"] for row in rows])
    return {"input_ids": tokens * (torch.rand(tokens.shape) > 0.2), "labels": tokens}


class Hooks(TrainerCallback):
    def __init__(self, kill_after, preempt):
        self.kill_after, self.preempt, self.rates = kill_after, preempt, []

    def on_step_begin(self, args, state, control, optimizer, **_):
        if state.global_step == self.kill_after:
            torch.distributed.barrier()
            die()
        if self.preempt:
            self.preempt.at("on_step_begin", state.global_step)
        self.rates.append(optimizer.param_groups[0]["lr"])

    def on_evaluate(self, args, state, control, metrics, **_):
        metrics["eval_age"] = state.global_step


def train(folder, stage, *, stock=False, kill_after=None, preempt=None, config=(), adapter=(), **arguments):
    use_cpu_in_accelerate()
    whole = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": stage, **SMALL_BUCKETS},
    }
    if stage == 3:
        whole["zero_optimization"]["stage3_param_persistence_threshold"] = 20
    usual = {"max_steps": 7, "learning_rate": 0.01, "weight_decay": 0.1, "bf16": True, "save_steps": 1}
    usual |= {"save_strategy": "no" if stock else "steps", "logging_steps": 2}
    args = training_args.TrainingArguments(
        str(folder / ("stock" if stock else "out")),
        deepspeed=whole | dict(config),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        disable_tqdm=True,
        report_to="none",
        **(usual | arguments),
    )
    set_seed(0)
    sizes = {"vocab_size": 31, "n_positions": 8, "n_embd": 14, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    rows = [{"input_ids": row} for row in torch.randint(31, (2 * BATCHES * int(os.environ["WORLD_SIZE"]), 8))]
    hooks = Hooks(kill_after, preempt)
    with nullcontext() if stock else mc.Checkpointer(folder / "run") as ckpt:
        kind, ours = (Trainer, {}) if stock else (MithrilTrainer, {"checkpointer": ckpt, **dict(adapter)})
        trainer = kind(model, args, masking, rows, rows[:4], tokenizer(), callbacks=[hooks], **ours)
        torch.rand(args.process_index)  # The ranks' generators must differ.
        with stored_before_exit(folder / "run", lambda: trainer.state.global_step):
            trainer.train()
    assert trainer.model_wrapped.zero_optimization_stage() == stage and args.world_size > 1
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        weights = {name: one.tolist() for name, one in model.named_parameters()}
    logs = [entry for entry in trainer.state.log_history if "train_loss" not in entry]
    return {
        "weights": weights,
        "logs": [[entry.get(key) for key in ("step", "loss", "grad_norm", "eval_loss")] for entry in logs],
        "best": trainer.state.best_global_step,
        "rates": hooks.rates,
        "restored": getattr(trainer, "restored", None),
    }


def export(folder):
    return {"weights": {name: one.tolist() for name, one in exported_model(folder).named_parameters()}}
