"""The fits that test_lightning.py runs in other processes."""

import hashlib
import logging
import multiprocessing.heap
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, Timer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from mithril_ckpt.integrations.lightning import MithrilCheckpoint
from tests.support.frameworks import die, stored_before_exit

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
BATCHES = 4  # In an epoch, on each rank.


class Noisy(Dataset):
    def __init__(self, rows, noise):
        self.rows, self.noise = rows, noise

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        return torch.arange(4.0).add(index).sin() + self.noise * torch.rand(4)


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.arange(4.0).add(index).sin() for index in range(2 * BATCHES))


class Model(pl.LightningModule):
    def __init__(self, features, anything=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.features, self.batches_ended, self.trained = features, 0, 0
        self.net = nn.Sequential(nn.Linear(4, 9), nn.Dropout(0.3), nn.LayerNorm(9), nn.Linear(9, 4))
        if "compile" in features:
            self.net = torch.compile(self.net, backend="eager")

    def training_step(self, batch):
        self.trained += 1
        return (self.net(batch).float() - batch).square().mean() * (1 + self.batches_ended / 10)

    def validation_step(self, batch):
        self.log("val", -(self.net(batch).float() - batch).square().mean(), sync_dist=True)

    def on_train_batch_end(self, *_):
        self.batches_ended += 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["batches_ended"] = self.batches_ended

    def on_load_checkpoint(self, checkpoint):
        assert checkpoint["state_dict"] and checkpoint["hyper_parameters"]
        self.batches_ended = checkpoint["batches_ended"]

    def configure_optimizers(self):
        optimizer, schedulers = torch.optim.AdamW(self.parameters(), lr=0.01), torch.optim.lr_scheduler
        plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return [optimizer], [
            {"scheduler": schedulers.StepLR(optimizer, 2, 0.9), "interval": "step"},
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.8), "interval": "epoch"},
            {"scheduler": plateau, "monitor": "val"},
        ]


class Sharded(Model):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


class Killer(pl.Callback):
    def __init__(self, after_step, gently):
        self.after_step, self.gently = after_step, gently

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.after_step:
            trainer.strategy.barrier()
            if self.gently:  # As a timer does.
                trainer.should_stop = True
            else:
                die()


def _preempter(preempt):
    def hook(self, trainer, *_):
        preempt.at(preempt.hook, trainer.global_step)

    return type("Preempter", (pl.Callback,), {preempt.hook: hook})()


def _slurm(folder, world, requeue_signal):
    """With a double for `scontrol`, which notes its arguments and the steps that the root holds by then."""
    scontrol = folder / "scontrol"
    with open(scontrol, "a", opener=lambda path, flags: os.open(path, flags, 0o755)) as script:
        script.write(
            '#!/bin/sh\ncd "$(dirname "$0")"; echo "$@" $(ls run/commits | grep e1) >>requeued; exit\n'
        )
    rank = os.environ.get("RANK", "0")
    os.environ.update(
        SLURM_JOB_ID="42", SLURM_NODEID="0", SLURM_NTASKS=str(world), SLURM_NTASKS_PER_NODE=str(world)
    )
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, PATH=f"{folder}:{os.environ['PATH']}")
    return SLURMEnvironment(requeue_signal=requeue_signal)


def _loader(features, world):
    data = Noisy(2 * BATCHES * world, 0.0 if "workers" in features else 0.1)
    kind = StatefulDataLoader if "stateful" in features else DataLoader
    if "stream" in features:
        return kind(Stream(), 2)
    generator = torch.Generator().manual_seed(5) if "generator" in features else None
    workers = (
        {"num_workers": 1, "persistent_workers": "persistent" in features} if "workers" in features else {}
    )
    return kind(data, 2, shuffle=True, generator=generator, **workers)


def fit(
    folder,
    features,
    *,
    kill_after=None,
    gently=False,
    preempt=None,
    requeue_on=None,
    requeue_handler=None,
    epochs=3,
    steps=-1,
    ckpt_path=None,
    **options,
):
    """Without a folder, there is no MithrilCheckpoint."""
    world = int(os.environ.get("WORLD_SIZE", 1))
    pl.seed_everything(0, verbose=False)
    model = (Sharded if "fsdp" in features else Model)(
        features, None if "stock file" in features else object()
    )
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    ours = MithrilCheckpoint(folder / "run", **options) if folder else None
    ema = EMAWeightAveraging(decay=0.5) if "ema" in features else None
    scaler = torch.amp.GradScaler("cpu", 2.0**18, growth_interval=2) if "scaler" in features else None
    early = EarlyStopping("val", 99, 1) if "early" in features else EarlyStopping("val", patience=99)
    callbacks = [ours, ema, early, Timer(), Killer(kill_after, gently), preempt and _preempter(preempt)]
    plugins = [
        scaler and MixedPrecision("16-mixed", "cpu", scaler),
        requeue_on and _slurm(folder, world, requeue_on),
    ]
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=world,
        strategy=ModelParallelStrategy(world, 1) if "fsdp" in features else "ddp" if world > 1 else "auto",
        plugins=[plugin for plugin in plugins if plugin],
        default_root_dir=folder,
        callbacks=[callback for callback in callbacks if callback],
        max_epochs=epochs,
        max_steps=steps,
        accumulate_grad_batches=2 if "accumulate" in features else 1,
        val_check_interval=2 if "often" in features else 1.0,
        enable_checkpointing=bool(ours),
        logger=False,
        enable_progress_bar="bar" in features,
        enable_model_summary=False,
    )
    if requeue_handler == "script":
        signal.signal(requeue_on, lambda *_: (folder / "handled").touch())
    elif requeue_handler == "ignored":
        signal.signal(requeue_on, signal.SIG_IGN)
    elif requeue_handler == "lightning":
        trainer._signal_connector.register_signal_handlers()
    if "no-shm" in features:
        multiprocessing.heap.Arena._dir_candidates = [str(folder / "missing")]
    validation = (
        DataLoader(Noisy(4, 0.0), 2, num_workers=1, persistent_workers=True)
        if "validation-workers" in features
        else None
    )
    arguments = model, _loader(features, world), validation or DataLoader(Noisy(4, 0.1), 2)
    with stored_before_exit(folder and folder / "run", lambda: trainer.global_step):
        if "thread" in features:
            ThreadPoolExecutor().submit(trainer.fit, *arguments).result()
        else:
            trainer.fit(*arguments, ckpt_path=ckpt_path)
    if "fsdp" in features:
        model.net.reshard()  # Validation leaves the parameters gathered.
    (optimizer,) = trainer.optimizers
    tensors = [*model.parameters(), *(v for p in model.parameters() for v in optimizer.state[p].values())]
    local = [(t.to_local() if isinstance(t, DTensor) else t).detach().numpy().tobytes() for t in tensors]
    if "stock file" in features:
        trainer.save_checkpoint(features["stock file"])
    return {
        "end": {
            "tensors": hashlib.sha256(b"".join(local)).hexdigest(),
            "schedulers": repr([config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]),
            "counts": (trainer.global_step, trainer.current_epoch, model.batches_ended),
            "scale": scaler and scaler.get_scale(),
        },
        "restored": ours and ours.restored,
        "trained": model.trained,
    }


class Tunable(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.lr, self.batch_size, self.rates = nn.Linear(4, 1), 0.01, 2, []

    def training_step(self, batch):
        self.rates.append(self.optimizers().param_groups[0]["lr"])
        return self.net(batch).square().mean()

    def train_dataloader(self):
        return DataLoader(Noisy(64, 0.1), self.batch_size)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def tune_and_fit(folder):
    model, ours = Tunable(), MithrilCheckpoint(folder / "run")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(accelerator="cpu", callbacks=[ours], max_epochs=1, default_root_dir=folder, **quiet)
    Tuner(trainer).scale_batch_size(model, max_trials=2)
    Tuner(trainer).lr_find(model, num_training=20, early_stop_threshold=None)
    trials, model.rates = len(model.rates), []
    trainer.fit(model)
    return {"trials": trials, "restored": ours.restored, "rates": model.rates, "lr": model.lr}


class Failing(Tunable):
    def __init__(self, hook):
        super().__init__()
        self.hook = hook

    def train_dataloader(self):
        return DataLoader(Noisy(8, 0.0), 2, num_workers=1, persistent_workers=True)

    def on_train_batch_start(self, *_):
        self.fail_in("on_train_batch_start")

    def on_fit_start(self):
        if self.hook == "on_fit_start":
            self.batches = iter(self.train_dataloader())
            next(self.batches)  # Until its worker has started, SIGTERM would end it in any case.
            self.fail_in("on_fit_start")

    def fail_in(self, hook):
        if hook == self.hook:
            assert multiprocessing.active_children(), "there is no worker to wait for"
            raise RuntimeError(f"failed in {hook}")


def fit_in_a_fork(folder, *, fail_in=None, preempt=None, handler=False):
    if handler:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    callbacks = [MithrilCheckpoint(folder / "run"), *([_preempter(preempt)] if preempt else [])]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(
        accelerator="cpu", devices=1, strategy="ddp_fork", callbacks=callbacks, max_epochs=1, **quiet
    )
    trainer.fit(Failing(fail_in))
    return {}


def set_up_under(folder, kind):
    """A real Trainer takes these strategies only on a GPU, so a double holds one that is not initialised."""
    trainer_double = SimpleNamespace(strategy=object.__new__(getattr(pl.strategies, kind)))
    MithrilCheckpoint(folder / "run").setup(trainer_double, Tunable(), "fit")
