"""Checks of the Accelerate adapter that test_accelerate.py runs each in a process of its own."""

import math
import warnings
from itertools import islice
from unittest.mock import patch

import pytest
import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin, skip_first_batches
from torch.utils.data import DataLoader

import mithril_ckpt as mc
from mithril_ckpt.integrations import accelerate as adapter
from mithril_ckpt.integrations.accelerate import MithrilCheckpoint
from tests.integrations.accelerate_runs import (
    CheckpointerDouble,
    Rows,
    build,
    new_accelerator,
    train,
    train_on,
    weights_of,
)

in_memory = patch.object(adapter, "Checkpointer", CheckpointerDouble)


def run(check, folder):
    warnings.simplefilter("error", mc.CheckpointWarning)
    globals()[check](folder)
    return {}


def _warns(words):
    return pytest.warns(mc.CheckpointWarning, match=words)


def _saved(features):
    train(steps := [None], features)
    return steps


@in_memory
def earlier_batches_are_not_loaded_again(_):
    # The five rows that were left, and the first two batches or the last one.
    for features, loads in ("", 9), ("stream state stateful", 9), ("one workers global", 7):
        steps, job = _saved(features), build(features.split())
        with MithrilCheckpoint(job.accelerator, steps, resume_from=8) as ckpt:
            for _ in ckpt.epochs(1):
                assert len(list(job.loader)) == 3
        assert job.loader.dataset.loads == loads


@in_memory
def a_script_without_a_seed_keeps_its_order(_):
    for features in ("unseeded", "unseeded seedable"):
        first = train(steps := [None], features)
        assert train(steps, features, resume_from=5)["end"] == first["end"]


@in_memory
def a_loop_without_epochs_resumes(_):
    def loop(steps, **options):
        def for_ever():
            while True:
                yield from job.loader

        job = build([])
        with MithrilCheckpoint(job.accelerator, steps, **options) as ckpt:
            for batch in islice(for_ever(), 30 - ckpt.step):
                train_on(job, batch)
                ckpt.save()
        return weights_of(job.model)

    whole = loop(steps := [None])
    assert all(loop(steps[:], resume_from=step) == whole for step in (3, 11, 25))


@in_memory
def what_may_not_be_exact_is_named(_):
    for features, step, cause in [
        ("stream by_torch", 6, "draws from the generator 'torch' as it goes"),
        ("unseeded workers stateful", 6, "began inside prepare"),
        ("workers persistent stream", 17, "its persistent workers"),
    ]:
        steps = _saved(features)
        with _warns(f"loader 0 may not resume exactly: .*{cause}"):
            train(steps, features, resume_from=step)
    with _warns("the state_dict of its StatefulStream is not used"):
        _saved("stream state")

    job, steps = build([]), _saved("")
    with MithrilCheckpoint(job.accelerator, steps, resume_from=3), _warns("training has begun before"):
        train_on(job, next(iter(job.loader)))

    job = build([])
    with MithrilCheckpoint(job.accelerator, [None]) as ckpt:
        epochs = ckpt.epochs(9)
        with _warns("before the next batch"):
            for _ in islice(job.loader, 2):
                ckpt.save()
                list(job.validation)
        next(epochs)
        list(job.validation)
        with _warns("has not trained yet"):
            ckpt.save()
        train_on(job, next(iter(job.loader)))
        ckpt.save()
        job.scheduler.step()
        with _warns("before the next epoch"):
            next(epochs)
        train_on(job, next(still_open := iter(job.loader)))
        ckpt.save()
        with _warns("was still open"):
            next(epochs)
        still_open.close()
        epochs.close()
        with _warns("remove skip_first_batches"):
            for _ in skip_first_batches(job.loader, 10):
                ckpt.save()

    job.accelerator.register_save_state_pre_hook(print)
    job.accelerator.prepare(DataLoader(Rows(), num_workers=1, in_order=False))
    with _warns("register_save_state_pre_hook"), _warns("loader 3 .* in_order=False"):
        MithrilCheckpoint(job.accelerator, [None]).close()


@in_memory
def what_cannot_be_saved_is_refused(_):
    def refused(words):
        return pytest.raises(mc.InvalidArgument, match=words)

    with refused("after prepare"):
        MithrilCheckpoint(new_accelerator([]), [None])
    job = build(["accumulate"])
    with refused("the Accelerator first"):
        MithrilCheckpoint("run", job.accelerator)
    with refused(r"saves \['optim'\] itself"):
        MithrilCheckpoint(job.accelerator, [None], extra_state={"optim": 1})
    with MithrilCheckpoint(job.accelerator, [None]) as ckpt:
        train_on(job, torch.ones(1, 4))
        job.accelerator.state.distributed_type = DistributedType.FSDP
        with refused("FSDP2 .* only `if accelerator.sync_gradients`"):
            ckpt.save()
        job.accelerator.register_for_checkpointing(torch.nn.Linear(1, 1))
        with refused("gained or lost an object"):
            ckpt.save()
    job.accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=1)
    with refused("cannot save FSDP1"):
        MithrilCheckpoint(job.accelerator, [None])


def options_reach_the_restore_and_closing_undoes_all(root):
    job, extra = build([]), {"best": 0.5}
    kind = type(job.loader)
    with MithrilCheckpoint(job.accelerator, root, extra_state=extra) as ckpt:
        ckpt.save(7, metrics={"loss": 2.0})
        extra["best"], job.model[0].bias.data[0] = 0.25, math.nan
        with _warns("NaN"):
            ckpt.save().wait()
            ckpt.close()
    assert ckpt.step == 8 and type(job.loader) is kind
    job, extra = build([]), {"best": math.inf, "new": 1}
    with _warns("new"):
        ckpt = MithrilCheckpoint(job.accelerator, root, extra_state=extra, healthy=True, strict=False)
    ckpt.close()
    assert (ckpt.step, ckpt.restored.metrics, extra) == (7, {"loss": 2.0}, {"best": 0.5, "new": 1})
    assert set(mc.load(root, 7)) == {"model", "optim", "sched", "custom", "accelerator", "data", "best"}
