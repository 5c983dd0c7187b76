"""The row `training`: what saving at every step adds to real training, until the last byte is stored."""

import math
import statistics
import time
from contextlib import nullcontext
from functools import partial
from operator import sub

import torch

from mithril_ckpt.bench.competitors import AsyncDcp, torch_checkpointing
from mithril_ckpt.bench.contenders import Contender, Mithril
from mithril_ckpt.bench.harness import Bench, Trial
from mithril_ckpt.bench.results import Comparison, Series
from mithril_ckpt.bench.workloads import Workload

_STEPS = 3
_RESOLUTION_PERCENT = 1
# In --repeats. With fewer runs than the least, their spread could be small by chance.
_LEAST_RUNS, _MOST_RUNS = 4, 80


def training(bench: Bench) -> list[Comparison]:
    work = bench.workload("gpt2")
    ours, dcp = Mithril(bench, work, overlap=True, slots=3), AsyncDcp(bench, work, "background", writes=True)
    theirs = [dcp, *torch_checkpointing(bench, work, "background")]
    trials = [Trial("no checkpoints", "limit", partial(_train, work, None))]
    for name, durable in (("Mithril, to memory", False), ("Mithril, to disk", True)):
        choose = partial(setattr, ours, "durable", durable)
        trials.append(Trial(name, "mithril", partial(_train, work, ours), choose, ours.delete_old_steps))
    for one in theirs:
        trials.append(Trial(one.name, one.role, partial(_train, work, one), after=one.delete_old_steps))
    idle, to_memory, *to_disk = bench.take_turns(trials, bench.rounds)
    while len(idle.samples) < _MOST_RUNS * bench.rounds and (
        len(idle.samples) < _LEAST_RUNS * bench.rounds or _margin(idle, to_memory) > _RESOLUTION_PERCENT
    ):
        for trial, series in zip(trials, (idle, to_memory), strict=False):
            series.samples.append(bench.time(trial))
    work.optimizer.zero_grad()
    title = f"A training step, saving at every step, over runs of {_STEPS}"
    found = Comparison("training", title, [idle, to_memory, *to_disk])
    best_s = found.best("peer").median - idle.median
    for series in found.series[1:3]:
        label = f"time added by {series.name}; the least of any peer is the target"
        found.expect(label, statistics.mean(_added(idle, series)), best_s, "s", at_most=True)
    label = "margin of the time added to memory; its 95% interval, as a share of a step"
    found.expect(label, _margin(idle, to_memory), _RESOLUTION_PERCENT, "%", at_most=True)
    return [found]


def _added(idle: Series, saving: Series) -> list[float]:
    """By each run, to the idle one of its round."""
    return list(map(sub, saving.samples, idle.samples))


def _margin(idle: Series, saving: Series) -> float:
    added = _added(idle, saving)
    return 100 * 2 * statistics.stdev(added) / math.sqrt(len(added)) / idle.median


def _train(work: Workload, contender: Contender | None) -> float:
    started_s = time.perf_counter()
    for _ in range(_STEPS):
        work.train(contender.guard if contender else nullcontext)
        if contender:
            contender.save()
    if contender:
        contender.wait()
    if work.device.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - started_s) / _STEPS
