"""Lightning's fits under DeepSpeed that test_lightning.py starts in other processes."""

import logging
import os

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch import nn
from torch.utils.data import DataLoader

from mithril_ckpt.integrations.lightning import MithrilCheckpoint
from tests.stacks.deepspeed.stand_ins import SMALL_BUCKETS, use_cpu
from tests.support.frameworks import die, stored_before_exit

deepspeed = use_cpu()
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


class CpuDeepSpeedStrategy(DeepSpeedStrategy):
    """A stand-in: the real one refuses to start on anything but numbered CUDA devices."""

    setup_environment = DDPStrategy.setup_environment
    root_device = torch.device("cpu", 0)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


class Model(pl.LightningModule):
    def __init__(self, rate, kill_after, preempt):
        super().__init__()
        self.rate, self.kill_after, self.preempt, self.losses, self.rates = rate, kill_after, preempt, [], []

    def configure_model(self):
        """Under ZeRO-3, these are partitioned as they are made."""
        self.net = nn.Sequential(nn.Linear(4, 9), nn.Dropout(0.3), nn.LayerNorm(9), nn.Linear(9, 4))
        torch.rand(self.global_rank)  # The ranks' generators must differ.

    def on_train_batch_start(self, *_):
        if self.global_step == self.kill_after:
            self.trainer.strategy.barrier()
            die()
        if self.preempt:
            self.preempt.at("on_train_batch_start", self.global_step)

    def training_step(self, batch):
        loss = (self.net(batch).float() - batch).square().mean()
        self.losses.append(loss.item())
        self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        return loss

    def validation_step(self, batch):
        self.log("val", (self.net(batch).float() - batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.rate)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit(
    folder,
    stage,
    *,
    batches=4,
    epochs=3,
    rate=0.01,
    precision="bf16-true",
    kill_after=None,
    preempt=None,
    **options,
):
    """Without a folder, there is no MithrilCheckpoint. A step is two batches."""
    world = int(os.environ["WORLD_SIZE"])
    pl.seed_everything(0, verbose=False)
    model, ours = Model(rate, kill_after, preempt), folder and MithrilCheckpoint(folder / "run", **options)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=world,
        strategy=CpuDeepSpeedStrategy(stage=stage, logging_level=logging.ERROR, **SMALL_BUCKETS),
        precision=precision,
        callbacks=[ours] if ours else [],
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        enable_checkpointing=bool(ours),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    rows = torch.randn(2 * batches * world, 4)
    with stored_before_exit(folder and folder / "run", lambda: trainer.global_step):
        trainer.fit(model, DataLoader(rows, 2, shuffle=True), DataLoader(rows[:6], 2))
    assert trainer.model.zero_optimization_stage() == stage
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        weights = {name: one.tolist() for name, one in model.named_parameters()}
    return {
        "weights": weights,
        "losses": model.losses,
        "rates": model.rates,
        "restored": ours and ours.restored,
    }
