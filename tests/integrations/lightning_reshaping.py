"""Fits whose hooks reshape the module or the optimizers, or whose precision is unusual."""

import hashlib
import logging
import os
from dataclasses import dataclass
from enum import Enum

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import BackboneFinetuning, ModelCheckpoint, ModelPruning
from torch import nn
from torch.utils.data import DataLoader

from mithril_ckpt.integrations.lightning import MithrilCheckpoint
from tests.integrations.precisions import MasterWeights, eight_bit_adamw, with_qlora

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
BATCHES, EPOCHS = 2, 4


class Plain(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 800), nn.BatchNorm1d(800))
        self.head = nn.Linear(800, 4)

    def forward(self, batch):
        return self.head(self.backbone(batch))

    def training_step(self, batch):
        return (self(batch.to(self.dtype)) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=0.01)


class Finetuned(Plain):
    def configure_callbacks(self):
        return BackboneFinetuning(1)


class Pruned(Plain):
    permanent = True

    def configure_callbacks(self):
        options = {"make_pruning_permanent": self.permanent, "use_lottery_ticket_hypothesis": False}
        return ModelPruning("l1_unstructured", amount=0.2, **options)


class PrunedWithMasks(Pruned):
    permanent = False


class GroupPutBack(Plain):
    """Learns from the saved optimizer that it had a second group."""

    groups = 1

    def configure_optimizers(self):
        return torch.optim.AdamW(self.head.parameters(), lr=0.01)

    def add_group(self):
        self.zero_grad()
        self.trainer.optimizers[0].add_param_group({"params": list(self.backbone.parameters()), "lr": 0.1})

    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.add_group()

    def on_load_checkpoint(self, checkpoint):
        (saved,) = checkpoint["optimizer_states"]
        self.groups = len(saved["param_groups"])
        assert saved["param_groups"][0]["params"] == [0, 1] and saved["state"][0]["exp_avg"].shape == (4, 800)

    def on_fit_start(self):
        if self.groups == 2:
            self.add_group()


class Growing(Plain):
    """Gains a parameter after each epoch, and learns how many it had from the saved weights."""

    def __init__(self, grown=0):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.shifts = nn.ParameterList()

    def forward(self, batch):
        return super().forward(batch) + sum(self.shifts)

    def on_train_epoch_end(self):
        self.shifts.append(torch.zeros(4))
        self.hparams.grown += 1
        self.trainer.optimizers[0].param_groups[0]["params"].append(self.shifts[-1])

    def on_load_checkpoint(self, checkpoint):
        self.shifts.extend(torch.ones(4) for key in checkpoint["state_dict"] if key.startswith("shifts."))
        self.hparams.grown = checkpoint["hyper_parameters"]["grown"]
        assert self.hparams.grown == len(self.shifts)


class Renamed(Plain):
    """A later version of Plain."""

    def __init__(self):
        super().__init__()
        self.output = self.head
        del self.head

    def forward(self, batch):
        return self.output(self.backbone(batch))

    def on_load_checkpoint(self, checkpoint):
        weights = checkpoint["state_dict"]
        checkpoint["state_dict"] = {key.replace("head.", "output."): value for key, value in weights.items()}


class Halved(Plain):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["head.weight"].data.mul_(0.5)


class FreshHead(Plain):
    strict_loading = False

    def on_load_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["head.weight"]


class NewRate(Plain):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.5


class NewOptimizer(Plain):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["optimizer_states"] = []


class NewBuffer(Plain):
    strict_loading = False

    def __init__(self):
        super().__init__()
        self.register_buffer("added", torch.ones(1))


class Halving(Plain):
    """Its own files are lossy."""

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {key: value.half() for key, value in checkpoint["state_dict"].items()}

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {key: value.float() for key, value in checkpoint["state_dict"].items()}


class Hooked(Plain):
    def __init__(self):
        super().__init__()
        self.head = torch.compile(self.head, backend="eager")

    def on_load_checkpoint(self, checkpoint):
        assert list(checkpoint["state_dict"]) == list(self.state_dict())


class LateBuffer(Plain):
    def on_fit_start(self):
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, batch):
        return super().forward(batch) + self.seen.add_(0.1)


class Phase(Enum):
    LATE = 2


@dataclass
class Progress:
    phase: Phase
    batches: int


class Phased(Plain):
    """Has no instance of either class until it has trained."""

    progress = None

    def forward(self, batch):
        self.progress = Progress(Phase.LATE, self.progress.batches + 1 if self.progress else 1)
        return super().forward(batch) * self.progress.batches

    def on_save_checkpoint(self, checkpoint):
        checkpoint["progress"] = self.progress

    def on_load_checkpoint(self, checkpoint):
        self.progress = checkpoint["progress"]
        assert self.progress.phase is Phase.LATE


class Masters(Plain):
    def configure_optimizers(self):
        return MasterWeights(self.parameters())


class EightBit(Plain):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 1024), nn.Linear(1024, 800, bias=False))

    def configure_optimizers(self):
        return eight_bit_adamw(self.parameters())


class Qlora(Plain):
    def __init__(self):
        super().__init__()
        self.head = with_qlora(nn.Sequential(self.head), ["0"])


class WithLoadHook:
    def on_load_checkpoint(self, checkpoint):
        assert checkpoint["optimizer_states"][0]["state"][0]


def fit(kind, *, root=None, stock_file=None, steps=-1, ckpt_path=None, precision=None):
    """With Mithril if there is a `root`. Otherwise `stock_file` is where Lightning saves each epoch."""
    pl.seed_everything(0, verbose=False)
    model = type("Module", tuple(globals()[name] for name in kind.split()), {})()
    ours = root and MithrilCheckpoint(root, keep=None)
    saver = ours or (stock_file and ModelCheckpoint(stock_file.parent, stock_file.stem))

    class Crash(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == steps:
                raise InterruptedError

    trainer = pl.Trainer(
        accelerator="cpu",
        devices=(world := int(os.environ.get("WORLD_SIZE", 1))),
        strategy="ddp" if world > 1 else "auto",
        callbacks=[Crash(), *([saver] if saver else [])],
        max_epochs=EPOCHS,
        precision=precision,
        enable_checkpointing=bool(saver),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    try:
        trainer.fit(model, DataLoader(torch.arange(16.0 * BATCHES).view(-1, 4).sin(), 4), ckpt_path=ckpt_path)
    except InterruptedError:
        return {}
    weights = sorted(model.state_dict().items())
    data = b"".join(value.double().numpy().tobytes() for _, value in weights)
    return {
        "end": (trainer.global_step, hashlib.sha256(data).hexdigest()),
        "restored": ours and ours.restored,
    }
