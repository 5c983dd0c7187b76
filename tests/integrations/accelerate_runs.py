"""A training script for Accelerate, with or without Mithril. `features` are words that vary it."""

import copy
import gc
import random
from contextlib import nullcontext
from itertools import islice
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from accelerate import Accelerator, DataLoaderConfiguration, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import DistributedType, set_seed
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, get_worker_info

from mithril_ckpt.integrations import accelerate as adapter
from tests.support.frameworks import die

EPOCHS, ROWS, BATCH = 2, 21, 2  # The last batch is short, and has to be filled up on two ranks.


class Rows(Dataset):
    """A row is its index and noise from each of the generators that an augmentation might use."""

    def __init__(self, rows=ROWS, has_own=True):
        self.rows, self.own = rows, np.random.default_rng(1) if has_own else np.random
        self.loads = torch.zeros((), dtype=torch.int64).share_memory_()

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        self.loads += 1
        noise = [torch.rand(()), random.random(), self.own.random()]
        return torch.tensor([index, *noise], dtype=torch.float32)


class Stream(IterableDataset):
    """It shuffles as it goes, by a generator that the loop does not use unless `by_torch`."""

    def __init__(self, by_torch=False):
        self.draw = (lambda n: int(torch.randint(n, ()))) if by_torch else np.random.randint

    def __iter__(self):
        worker = get_worker_info()
        left = list(range(ROWS))[worker.id :: worker.num_workers] if worker else list(range(ROWS))
        while left:
            yield torch.tensor([left.pop(self.draw(len(left))), 0.0, 1.0, 2.0])


class StatefulStream(IterableDataset):
    """Each pass goes on to new rows."""

    def __init__(self):
        self.at, self.loads = 0, 0

    def __iter__(self):
        for _ in range(ROWS - self.at % ROWS):
            self.at, self.loads = self.at + 1, self.loads + 1
            yield torch.tensor([self.at - 1, 0.0, 1.0, 2.0])

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Tally:
    def __init__(self):
        self.batches = 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def forget_accelerators():
    AcceleratorState._reset_state()
    GradientState._reset_state()


def new_accelerator(features):
    forget_accelerators()
    loading = DataLoaderConfiguration(
        use_stateful_dataloader="stateful" in features,
        use_seedable_sampler="seedable" in features,
        split_batches="split" in features,
        dispatch_batches=True if "dispatch" in features else False if "sharded" in features else None,
    )
    every = 3 if "accumulate" in features else 1
    accelerator = Accelerator(cpu=True, dataloader_config=loading, gradient_accumulation_steps=every)
    if "fsdp" in features:  # A stand-in for GPUs, without which Accelerate falls back on DDP.
        PartialState().distributed_type = accelerator.state.distributed_type = DistributedType.FSDP
        accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
    if "scaler" in features:  # A stand-in for the one that it makes for fp16 on a GPU.
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=3)
    return accelerator


def _training_loader(features):
    count = 1 if "one" in features else 2
    workers = {"num_workers": count, "prefetch_factor": 1} if "workers" in features else {}
    workers |= {"persistent_workers": "persistent" in features}
    if "stream" in features:
        data = StatefulStream() if "state" in features else Stream("by_torch" in features)
        return DataLoader(data, BATCH, **workers)
    rows = Rows(has_own="global" not in features)
    if "replacement" in features:
        sampler = RandomSampler(rows, replacement=True, num_samples=70, generator=torch.Generator())
        return DataLoader(rows, 8, sampler=sampler)
    return DataLoader(rows, BATCH, shuffle=True, **workers)


def build(features, accelerator=None):
    accelerator = accelerator or new_accelerator(features)
    if "unseeded" in features:
        torch.seed()
    else:
        set_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler, tally = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98), Tally()
    loaders = _training_loader(features), *(DataLoader(Rows(7), BATCH, shuffle=True) for _ in range(2))
    names = "model", "optimizer", "scheduler", "loader", "other", "validation"
    prepared = accelerator.prepare(model, optimizer, scheduler, *loaders)
    assert isinstance(next(model.parameters()), DTensor) == ("fsdp" in features)
    accelerator.register_for_checkpointing(tally, scheduler)
    set_seed(1, device_specific=True)
    return SimpleNamespace(**dict(zip(names, prepared, strict=True)), accelerator=accelerator, tally=tally)


def train_on(job, batch):
    with job.accelerator.accumulate(job.model):
        job.accelerator.backward(job.model(batch.to(next(job.model.parameters()).dtype)).square().mean())
        job.optimizer.step()
        job.scheduler.step()
        job.optimizer.zero_grad()
    job.tally.batches += 1


def _loop(job, features, epochs, seen, save):
    def evaluate(batches=None):
        seen.append([None, [batch.tolist() for batch in islice(job.validation, batches)]])

    def batches():
        if "phases" in features:
            yield from job.other
        if "zip" in features:
            yield from map(torch.cat, zip(job.loader, job.other, strict=False))
        else:
            yield from job.loader

    next(iter(job.validation))  # The setup, and the top of each epoch, run again after a restart.
    for epoch in epochs:
        shift = torch.rand(1)
        for batch in batches():
            seen.append([epoch, batch.tolist()])
            train_on(job, batch + shift.to(batch))
            if job.tally.batches % 4 == 0:
                evaluate(2)
            if job.accelerator.sync_gradients or not {"fsdp", "deepspeed"} & {*features}:
                save()
        evaluate()
        save()


def weights_of(model):
    named = getattr(model, "module", model).named_parameters()
    return {name: (one.full_tensor() if isinstance(one, DTensor) else one).tolist() for name, one in named}


def train(root, features, kill_after=None, job=None, weights_of=weights_of, **options):
    """With no `root`, Mithril has no part in it. `marks` has the length of `seen` at each step."""
    seen, marks, job = [], [0], job or build(features.split())

    def save():
        marks.append(len(seen))
        handle = ckpt and ckpt.save()
        if ckpt and ckpt.step == kill_after:
            handle.wait("memory")
            job.accelerator.wait_for_everyone()
            die()

    with adapter.MithrilCheckpoint(job.accelerator, root, **options) if root else nullcontext() as ckpt:
        first_weights = weights_of(job.model)
        _loop(job, features.split(), ckpt.epochs(EPOCHS) if ckpt else range(EPOCHS), seen, save)
    job.loader.base_dataloader._iterator = None  # Left to the collector, each worker takes 5 s to end.
    scale = job.accelerator.scaler and job.accelerator.scaler.state_dict()
    return {
        "features": features,
        "restored": ckpt and ckpt.restored,
        "first_weights": first_weights,
        "seen": seen,
        "marks": marks,
        "rows": [(epoch, [int(row[0]) for row in batch]) for epoch, batch in seen if epoch is not None],
        "end": [
            weights_of(job.model),
            job.scheduler.get_last_lr(),
            job.tally.batches,
            scale,
            torch.rand(1).item(),
        ],
    }


def assert_goes_on(resumed, alone, step):
    where = f"after step {step} of {alone['features']!r}"
    assert resumed["restored"].step == step
    assert resumed["seen"] == alone["seen"][alone["marks"][step] :], f"the batches {where}"
    assert resumed["end"] == alone["end"], f"the end {where}"


def resume(root, features, step):
    resumed, alone = train(root, features, keep=None), train(None, features)
    assert_goes_on(resumed, alone, step)
    return resumed | {"all_rows": alone["rows"]}


class CheckpointerDouble(nullcontext):
    """Keeps its steps in the list that it gets as its root, so that a test can resume hundreds of times."""

    def __init__(self, steps):
        super().__init__(self)
        self.steps = steps

    def save(self, step, state, **_):
        plain = {key: one.state_dict() if hasattr(one, "state_dict") else one for key, one in state.items()}
        self.steps.append(copy.deepcopy(plain))

    def restore(self, state, step, **_):
        for key, saved in copy.deepcopy(self.steps[step] if step else {}).items():
            if hasattr(state[key], "load_state_dict"):
                state[key].load_state_dict(saved)
            else:
                state[key] = saved
        return step and SimpleNamespace(step=step)


def resume_each(cases):
    """For each of the features, from each of its steps. None is all, and also steps that a resume saved."""
    gc.freeze()  # Each resume looks through the objects for DDP's wrapper.
    with patch.object(adapter, "Checkpointer", CheckpointerDouble):
        for features, steps in cases.items():
            alone, saved = train(None, features), [None]
            assert train(saved, features)["end"] == alone["end"], features
            for step in steps or range(1, len(saved)):
                again = saved[: step + 1]
                assert_goes_on(train(again, features, resume_from=step), alone, step)
                if not steps and step % 5 == 0 and step + 1 < len(again):
                    assert_goes_on(train(again, features, resume_from=step + 1), alone, step + 1)
    return {}


def save_a_large_model(root):
    accelerator = new_accelerator([])
    model = accelerator.prepare(nn.Linear(1024, 1024, bias=False))
    with adapter.MithrilCheckpoint(accelerator, root) as ckpt:
        ckpt.save()
        return {"bytes": ckpt.checkpointer.stats()["bytes_saved"], "model_bytes": model.module.weight.nbytes}
