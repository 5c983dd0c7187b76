"""The fits that test_metrics.py and test_resume_options.py run in other processes."""

import logging
import os

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from mithril_ckpt.integrations.lightning import MithrilCheckpoint

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
BATCHES = 6  # In an epoch, on each rank.
SCORES = {2: 0.5, 3: 0.5, 4: 0.25, 6: 0.75, 8: 0.125}  # What a validation finds at a step; otherwise 1.


class Model(pl.LightningModule):
    def __init__(self, nan_at=None, lr=0.01, decay=0.1, new_layer=False):
        super().__init__()
        self.nan_at, self.lr, self.decay = nan_at, lr, decay
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 4))
        self.extra = nn.Linear(4, 4) if new_layer else nn.Identity()
        self.settings, self.validated, self.first_weights = {}, {}, None

    def on_train_start(self):
        self.first_weights = self.weights()

    def weights(self):
        return {key: value.double().tolist() for key, value in self.net.state_dict().items()}

    def training_step(self, batch):
        step, (group, *_) = self.global_step + 1, self.optimizers().param_groups
        self.settings[step] = group["lr"], group["weight_decay"]
        loss = (self.extra(self.net(batch)) - batch).square().mean()
        self.log("loss", loss)
        if step == 3:
            self.log("seldom", 3.0)
            self.trainer.callback_metrics["histogram"] = torch.zeros(4)
        return loss * (float("nan") if step == self.nan_at else 1)

    def validation_step(self, batch):
        score = 0.0 if self.trainer.sanity_checking else SCORES.get(self.global_step, 1.0)
        if self.trainer.is_global_zero:
            self.log("val_loss", score, rank_zero_only=True)
        self.validated[self.global_step] = self.weights()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.net.parameters(), lr=self.lr, weight_decay=self.decay)
        if isinstance(self.extra, nn.Linear):
            optimizer.add_param_group({"params": self.extra.parameters()})
        halving = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
        return [optimizer], [{"scheduler": halving, "interval": "step"}]


class WithLoadHook(Model):
    """Any load hook makes the resume hand Lightning the weights in its first stage."""

    def on_load_checkpoint(self, checkpoint):
        self.hook_saw = checkpoint["global_step"]


class Averaged(Model):
    def configure_callbacks(self):
        return pl.callbacks.EMAWeightAveraging()


class Editing(Model):
    """Its hook edits the weights and the optimizer's state, so Lightning loads both."""

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["net.0.bias"].zero_()
        if not isinstance(self.extra, nn.Linear):
            checkpoint["optimizer_states"][0]["state"][0]["exp_avg"].zero_()


def fit(root, steps, *, kind="Model", model=None, trainer=None, **options):
    """Without a root, there is no MithrilCheckpoint."""
    world = int(os.environ.get("WORLD_SIZE", 1))
    pl.seed_everything(0, verbose=False)
    module = globals()[kind](**(model or {}))
    ours = root and MithrilCheckpoint(root, **options)
    rows = torch.arange(8.0 * BATCHES * world).view(-1, 4).sin()
    pl.Trainer(
        accelerator="cpu",
        devices=world,
        strategy="ddp" if world > 1 else "auto",
        callbacks=[ours] if ours else [],
        max_steps=steps,
        enable_checkpointing=bool(ours),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **(trainer or {}),
    ).fit(module, DataLoader(rows, 2, shuffle=True), DataLoader(rows[: 2 * world], 2))
    return {
        "restored": ours and ours.restored,
        "first_weights": module.first_weights,
        "weights": module.weights(),
        "settings": module.settings,
        "validated": module.validated,
        "hook_saw": getattr(module, "hook_saw", None),
    }
