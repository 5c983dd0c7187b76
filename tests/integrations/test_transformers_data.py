"""A resumed Trainer meets the very batches that it would have, whatever its data draws and wherever."""

import os
import random
import shutil
import signal
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

import mithril_ckpt as mc
from tests.recipes.jobs import only_when_long
from tests.support.frameworks import die

ROWS = 10  # On each rank, so an epoch has 5 batches.


def _noisy(index):
    return {"rows": torch.tensor([index, random.random(), np.random.rand(), torch.rand(()).item()]).float()}


class Rows(torch.utils.data.Dataset):
    def __init__(self, folder, count):
        self.folder, self.count = folder, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        with open(self.folder / "read", "a") as file:
            file.write(".")
        return _noisy(index)


class Stream(torch.utils.data.IterableDataset):
    """Shuffles each pass by the global generator, and by its number."""

    def __init__(self, count):
        self.count, self.epoch = count, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        order = torch.randperm(self.count)  # `set_epoch` does not reach a persistent worker's copy.
        order = order[worker.id :: worker.num_workers] if worker else order + 100 * self.epoch
        return map(_noisy, order.tolist())


class OwnOrder(torch.utils.data.Sampler):
    """Shuffles each epoch by a generator that lives as long as it does, as TRL's samplers do."""

    def __init__(self, dataset):
        self.dataset, self.generator = dataset, torch.Generator().manual_seed(1)
        dataset.sampler = self  # A cycle, for whatever looks through the loader's parts.

    def __len__(self):
        return len(self.dataset)

    def __iter__(self):
        yield from torch.randperm(len(self), generator=self.generator).tolist()


def _subclass(kind, features):
    """With methods that take the place of the Trainer's, and do not call them."""
    from accelerate import skip_first_batches

    methods = {
        "sampler": {"_get_train_sampler": lambda _, dataset: OwnOrder(dataset)},
        "fetch": {"get_batch_samples": lambda _, batches, count, __: ([*islice(batches, count)], None)},
        "skip": {"get_resumed_dataloader": lambda _, loader, count: skip_first_batches(loader, count)},
    }
    return type("Mine", (kind,), {k: one for name in features for k, one in methods.get(name, {}).items()})


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.seen = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(4, 1)), []

    def forward(self, rows, return_loss=True):
        if self.training:
            self.seen.append(rows.tolist())
        return {"loss": self.net(rows).square().mean()}


def _train(folder, features, *, stock=False, kill_after=None, steps=13, **arguments):
    from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed

    from mithril_ckpt.integrations.transformers import MithrilTrainer

    class Hooks(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == kill_after:
                if world > 1:
                    torch.distributed.barrier()
                die()

        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = "cut" in features and state.global_step == 3

    set_seed(0)
    world, model = int(os.environ.get("WORLD_SIZE", 1)), Model()
    args = TrainingArguments(
        str(folder / "out"),
        use_cpu=True,
        ddp_backend="gloo" if world > 1 else None,
        per_device_train_batch_size=2,
        max_steps=steps,
        lr_scheduler_type="constant",
        save_strategy="no" if stock else "steps",
        save_steps=1,
        logging_steps=4,
        disable_tqdm=True,
        report_to="none",
        **arguments,
    )
    data = Stream(ROWS * world) if "stream" in features else Rows(folder, ROWS * world)
    (folder / "read").write_text("")
    with nullcontext() if stock else mc.Checkpointer(folder / "run") as ckpt:
        kind, ours = (Trainer, {}) if stock else (MithrilTrainer, {"checkpointer": ckpt})
        evaluated = [_noisy(0)] * 2 * world
        trainer = _subclass(kind, features)(model, args, None, data, evaluated, callbacks=[Hooks], **ours)
        trainer.train()
    assert "get_batch_samples" not in vars(trainer)
    assert "_get_iterator" not in vars(trainer.callback_handler.train_dataloader.base_dataloader)
    logs = [entry for entry in trainer.state.log_history if "train_loss" not in entry]
    return {
        "seen": model.seen,
        "weights": model.net[1].weight.tolist(),
        "logs": [[entry.get(key) for key in ("step", "epoch", "loss", "eval_loss")] for entry in logs],
        "read": len((folder / "read").read_text()),
        "restored": getattr(trainer, "restored", None),
    }


@pytest.fixture
def train(zygote):
    zygote.load("mithril_ckpt.integrations.transformers")
    return zygote.launcher(__name__, "_train")


LONG = [pytest.mark.long, only_when_long]
WORKERS = {"dataloader_num_workers": 2}
PERSISTENT = WORKERS | {"dataloader_persistent_workers": True}


@pytest.mark.parametrize(
    ("world", "features", "arguments", "kills"),
    [
        pytest.param(1, ["stream"], {"eval_strategy": "epoch"}, (5, 8), id="stream"),
        pytest.param(
            2, ["stream"], {"gradient_accumulation_steps": 2}, (4,), id="dispatched-stream", marks=LONG
        ),
        pytest.param(1, ["stream"], PERSISTENT, (8,), id="stream-in-workers", marks=LONG),
        pytest.param(1, ["sampler", "fetch"], {}, (8,), id="own-sampler-and-fetch"),
        pytest.param(1, ["sampler"], WORKERS, (5, 7), id="own-sampler-and-workers", marks=LONG),
        pytest.param(2, [], WORKERS, (8,), id="workers"),
        pytest.param(1, [], PERSISTENT, (9,), id="persistent-workers"),
        pytest.param(1, [], PERSISTENT, (1, 5, 9), id="persistent-workers-thrice", marks=LONG),
        pytest.param(
            1, ["cut"], {"accelerator_config": {"use_seedable_sampler": False}}, (3, 6), id="cut", marks=LONG
        ),
    ],
)
def test_a_killed_run_meets_the_batches_of_the_stock_trainer(
    train, tmp_path, world, features, arguments, kills
):
    reference = train(world, tmp_path, features, stock=True, **arguments)
    for step in kills:
        assert train(world, tmp_path, features, kill_after=step, **arguments) == [-signal.SIGKILL] * world
    for resumed, whole in zip(train(world, tmp_path, features, **arguments), reference, strict=True):
        assert (resumed["restored"].step, resumed["warnings"]) == (kills[-1], [])
        assert resumed["seen"] == whole["seen"][-len(resumed["seen"]) :]
        assert (resumed["weights"], resumed["logs"]) == (whole["weights"], whole["logs"])


def test_a_longer_run_goes_on_where_the_workers_were_and_reads_one_batch_again(train, tmp_path):
    (whole,) = train(1, tmp_path, [], stock=True, steps=5, **WORKERS)
    train(1, tmp_path, [], steps=3, **WORKERS)
    (resumed,) = train(1, tmp_path, [], steps=5, **WORKERS)
    assert (resumed["seen"], resumed["read"]) == (whole["seen"][3:], 6)


def test_a_subclass_that_skips_in_its_own_way_gets_each_row_once_over_two_resumes(train, tmp_path):
    features = ["sampler", "skip"]
    (whole,) = train(1, tmp_path, features, stock=True)
    for steps in (7, 8, 13):
        (resumed,) = train(1, tmp_path, features, steps=steps)
    rows, wanted = ([[row[0] for row in batch] for batch in run["seen"]] for run in (resumed, whole))
    assert rows == wanted[8:]


def test_a_step_from_before_the_place_was_saved_goes_on_as_it_did(train, tmp_path):
    """That release wrote the fixture by `_train(folder, [], steps=8)`. It is never written again."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures/trainer", tmp_path / "run")
    (whole,), (resumed,) = train(1, tmp_path, [], stock=True), train(1, tmp_path, [])
    assert (resumed["restored"].step, resumed["warnings"], resumed["seen"]) == (8, [], whole["seen"][8:])
    assert resumed["weights"][0] == pytest.approx(whole["weights"][0], abs=1e-6)  # From another processor.
