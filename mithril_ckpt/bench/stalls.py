"""The rows that time `save` itself. Slower tiers are scheduled off, so nothing else is running."""

from contextlib import ExitStack

from mithril_ckpt.bench import limits
from mithril_ckpt.bench.competitors import AsyncDcp, TorchCheckpointing, is_installed
from mithril_ckpt.bench.results import Comparison, Series
from mithril_ckpt.bench.savers import Mithril, Saver
from mithril_ckpt.bench.timing import Lap, Timer
from mithril_ckpt.bench.workloads import Workload


def total_bytes(track: Timer, work: Workload) -> int:
    return work.nbytes * track.order.world


def describe(track: Timer, work: Workload) -> str:
    nbytes = total_bytes(track, work)
    size = f"{nbytes / 1e9:.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.3g} MB"
    return f"{size} in {len(work.tensors) * track.order.world:,} tensors"


def snapshot(track: Timer) -> list[Comparison]:
    work = track.workload()
    with ExitStack() as stack:
        ours = stack.enter_context(Mithril(track, work))
        peers: list[Saver] = [AsyncDcp(track, work, "reused"), AsyncDcp(track, work, "default")]
        if is_installed(track, "torch_checkpointing"):
            peers.append(TorchCheckpointing(track, work, "blocking", fsync=False))
        laps = [stack.enter_context(peer).stalling() for peer in peers]
        for lap in laps[1:]:
            lap.rounds = track.slow_rounds
        series = _race_and_check(track, ours, [*limits.copies(work, track.threads), *laps])
    title = f"Blocking snapshot with checksums, {describe(track, work)}"
    found = Comparison("snapshot", title, series, nbytes=total_bytes(track, work))
    found.expect_share(series[0], found.best("limit"), "the bare copy rate", 90)
    found.expect_faster(series[0], found.best("peer", "DCP"), 2)
    return [found]


def overlap(track: Timer) -> list[Comparison]:
    work = track.workload("gpt2")
    with ExitStack() as stack:
        ours = stack.enter_context(Mithril(track, work, overlap=True))
        peers: list[Saver] = [AsyncDcp(track, work, "reused"), AsyncDcp(track, work, "background")]
        if is_installed(track, "torch_checkpointing"):
            peers.append(TorchCheckpointing(track, work, "background", fsync=False))
        laps = [stack.enter_context(peer).stalling() for peer in peers]
        for lap in laps[2:]:
            lap.rounds = track.slow_rounds
        series = _race_and_check(track, ours, laps)
    found = Comparison("overlap", "Time in save with overlap=True, live model and optimizer", series)
    found.expect_faster(series[0], series[1], 50)
    return [found]


def _race_and_check(track: Timer, ours: Mithril, others: list[Lap]) -> list[Series]:
    series = track.race([ours.stalling(), *others], track.quick_rounds)
    track.time(ours.storing())
    track.time(ours.loading())
    return series
