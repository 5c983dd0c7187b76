"""The training row: what saving at every step adds to a real run, until its last byte is stored."""

import time
from contextlib import ExitStack, nullcontext
from functools import partial

import torch

from mithril_ckpt.bench.competitors import AsyncDcp, TorchCheckpointing, is_installed
from mithril_ckpt.bench.contenders import Contender, Mithril
from mithril_ckpt.bench.harness import Bench, Trial
from mithril_ckpt.bench.results import Comparison
from mithril_ckpt.bench.workloads import Workload

_STEPS = 3
_TOKENS = {"cpu": 64, "cuda": 8192}


def training(bench: Bench) -> list[Comparison]:
    work = bench.workload("gpt2")
    with ExitStack() as stack:
        ours = stack.enter_context(Mithril(bench, work, overlap=True, slots=3))
        competitors: list[Contender] = [AsyncDcp(bench, work, "background", writes=True)]
        if is_installed(bench, "torch_checkpointing"):
            competitors.append(TorchCheckpointing(bench, work, "background"))
        for contender in (ours, *map(stack.enter_context, competitors)):
            contender.save()  # Buffers and helper processes are set up once, in a run of any length.
            contender.wait()
        work.train(_TOKENS[work.device.type], nullcontext)
        trials = [Trial("no checkpoints", "limit", partial(_run, work, None))]
        for name, durable in (("Mithril, to memory", False), ("Mithril, to disk", True)):
            choose = partial(setattr, ours, "durable", durable)
            trials.append(Trial(name, "mithril", partial(_run, work, ours), choose, ours.delete_old_steps))
        trials += [
            Trial(competitor.name, "peer", partial(_run, work, competitor), after=competitor.delete_old_steps)
            for competitor in competitors
        ]
        trials = [
            trial.only(bench.slow_rounds if at < 2 else bench.slowest_rounds)
            for at, trial in enumerate(trials)
        ]
        series = bench.take_turns(trials, bench.slow_rounds)
    work.optimizer.zero_grad()
    found = Comparison("training", f"A training step, saving at every step, over runs of {_STEPS}", series)
    idle_s, best = series[0].median, found.best("peer")
    for one in series[1:3]:
        label = f"time added by {one.name}; the least of any peer is the target"
        found.expect(label, one.median - idle_s, best.median - idle_s, "s", at_most=True)
    return [found]


def _run(work: Workload, contender: Contender | None) -> float:
    started_s = time.perf_counter()
    for _ in range(_STEPS):
        work.train(_TOKENS[work.device.type], contender.guard if contender else nullcontext)
        if contender:
            contender.save()
    if contender:
        contender.wait()
    if work.device.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - started_s) / _STEPS
