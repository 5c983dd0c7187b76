"""The training row: what saving at every step adds to a real run, until its last byte is stored."""

import time
from contextlib import ExitStack, nullcontext
from functools import partial

import torch

from mithril_ckpt.bench.competitors import AsyncDcp, TorchCheckpointing, is_installed
from mithril_ckpt.bench.results import Comparison
from mithril_ckpt.bench.savers import Mithril, Saver
from mithril_ckpt.bench.timing import Lap, Timer
from mithril_ckpt.bench.workloads import Workload

_STEPS = 3
_TOKENS = {"cpu": 64, "cuda": 8192}


def training(track: Timer) -> list[Comparison]:
    work = track.workload("gpt2")
    with ExitStack() as stack:
        ours = stack.enter_context(Mithril(track, work, overlap=True, slots=3))
        peers: list[Saver] = [AsyncDcp(track, work, "background", writes=True)]
        if is_installed(track, "torch_checkpointing"):
            peers.append(TorchCheckpointing(track, work, "background"))
        for saver in (ours, *map(stack.enter_context, peers)):
            saver.save()  # Buffers and helper processes are set up once, in a run of any length.
            saver.wait()
        work.train(_TOKENS[work.device.type], nullcontext)
        laps = [Lap("no checkpoints", "limit", partial(_run, work, None))]
        for name, durable in (("Mithril, to memory", False), ("Mithril, to disk", True)):
            choose = partial(setattr, ours, "durable", durable)
            laps.append(Lap(name, "mithril", partial(_run, work, ours), choose, ours.tidy))
        laps += [Lap(peer.name, "peer", partial(_run, work, peer), after=peer.tidy) for peer in peers]
        laps = [
            lap.only(track.slow_rounds if at < 2 else track.slowest_rounds) for at, lap in enumerate(laps)
        ]
        series = track.race(laps, track.slow_rounds)
    work.optimizer.zero_grad()
    found = Comparison("training", f"A training step, saving at every step, over runs of {_STEPS}", series)
    idle_s, best = series[0].median, found.best("peer")
    for one in series[1:3]:
        label = f"time added by {one.name}; the least of any peer is the target"
        found.expect(label, one.median - idle_s, best.median - idle_s, "s", at_most=True)
    return [found]


def _run(work: Workload, saver: Saver | None) -> float:
    started_s = time.perf_counter()
    for _ in range(_STEPS):
        work.train(_TOKENS[work.device.type], saver.guard if saver else nullcontext)
        if saver:
            saver.save()
    if saver:
        saver.wait()
    if work.device.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - started_s) / _STEPS
