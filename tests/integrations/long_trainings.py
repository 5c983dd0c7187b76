"""The Trainer's runs that test_metrics.py and test_resume_options.py start in other processes."""

import os
from contextlib import nullcontext

import torch
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed

import mithril_ckpt as mc
from mithril_ckpt.integrations.transformers import MithrilTrainer

BATCHES = 6  # In an epoch, on each rank.
SCORES = {2: 0.5, 4: 0.25, 6: 0.75, 8: 0.125}  # What an evaluation finds at a step; otherwise 1.
TOTAL = 20  # The steps of the linear schedule.


class Model(nn.Module):
    def __init__(self, nan_at=None, new_layer=False):
        super().__init__()
        self.nan_at, self.step = nan_at, 0
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 4))
        self.extra = nn.Linear(4, 4) if new_layer else nn.Identity()

    def weights(self):
        return {key: value.double().tolist() for key, value in self.net.state_dict().items()}

    def forward(self, rows, labels):
        guess = self.extra(self.net(rows.to(self.net[0].weight.dtype)))
        loss = (guess - labels).square().mean().float()
        if not self.training:
            return {"loss": torch.tensor(SCORES.get(self.step, 1.0)), "guess": guess}
        return {"loss": loss * (float("nan") if self.step == self.nan_at else 1)}


class Notes(TrainerCallback):
    def __init__(self, model, stop_after):
        self.model, self.stop_after, self.settings, self.first_weights = model, stop_after, {}, None

    def on_train_begin(self, args, state, control, **_):
        self.weights_at_begin = self.model.weights()

    def on_step_begin(self, args, state, control, optimizer, **_):
        self.model.step, (group, *_) = state.global_step + 1, optimizer.param_groups
        self.settings[self.model.step] = group["lr"], group["weight_decay"]
        self.first_weights = self.first_weights or self.model.weights()

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.stop_after:
            control.should_training_stop = control.should_save = True


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def _odd_metrics(prediction):
    return {"per_class": [0.5, 0.25], "essay": "x" * 70_000, "verdict": "fine"}


def train(folder, steps, *, model=None, dtype=None, args=None, adapter=None, features=(), **options):
    """`options` are the Checkpointer's, and `adapter` is for MithrilTrainer."""
    world = int(os.environ.get("WORLD_SIZE", 1))
    set_seed(0)
    module = Model(**(model or {})).to(dtype)
    rows = [{"rows": row, "labels": row} for row in torch.arange(8.0 * BATCHES * world).view(-1, 4).sin()]
    usual = {"learning_rate": 0.01, "weight_decay": 0.1, "save_steps": 1, "logging_steps": 1}
    arguments = TrainingArguments(
        str(folder / "out"),
        use_cpu=True,
        ddp_backend="gloo" if world > 1 else None,
        per_device_train_batch_size=2,
        max_steps=TOTAL,
        disable_tqdm=True,
        report_to="none",
        **(usual | (args or {})),
    )
    notes, stock = Notes(module, steps), "stock" in features
    with nullcontext() if stock else mc.Checkpointer(folder / "run", **options) as ckpt:
        trainer = (Trainer if stock else MithrilTrainer)(
            module,
            arguments,
            train_dataset=Stream(rows) if "stream" in features else rows,
            eval_dataset=rows[: 2 * world],
            callbacks=[] if "late stop" in features else [notes],
            compute_metrics=_odd_metrics if "odd metrics" in features else None,
            **({} if stock else {"checkpointer": ckpt, **(adapter or {})}),
        )
        if "late stop" in features:
            trainer.add_callback(notes)
        trainer.train()
    return {
        "restored": getattr(trainer, "restored", None),
        "first_weights": notes.first_weights,
        "weights_at_begin": notes.weights_at_begin,
        "weights": module.weights(),
        "settings": notes.settings,
        "best": trainer.state.best_global_step,
    }
