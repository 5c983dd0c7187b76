"""The rows that time `save` itself. Slower tiers are scheduled off, so nothing else is running."""

from contextlib import ExitStack

from mithril_ckpt.bench import limits
from mithril_ckpt.bench.competitors import AsyncDcp, TorchCheckpointing, is_installed
from mithril_ckpt.bench.contenders import Contender, Mithril
from mithril_ckpt.bench.harness import Bench, Trial
from mithril_ckpt.bench.results import Comparison, Series
from mithril_ckpt.bench.workloads import Workload


def total_bytes(bench: Bench, work: Workload) -> int:
    return work.nbytes * bench.config.world


def describe(bench: Bench, work: Workload) -> str:
    nbytes = total_bytes(bench, work)
    size = f"{nbytes / 1e9:.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.3g} MB"
    return f"{size} in {len(work.tensors) * bench.config.world:,} tensors"


def snapshot(bench: Bench) -> list[Comparison]:
    work = bench.workload()
    with ExitStack() as stack:
        ours = stack.enter_context(Mithril(bench, work))
        competitors: list[Contender] = [AsyncDcp(bench, work, "reused"), AsyncDcp(bench, work, "default")]
        if is_installed(bench, "torch_checkpointing"):
            competitors.append(TorchCheckpointing(bench, work, "blocking", fsync=False))
        trials = [stack.enter_context(competitor).save_trial() for competitor in competitors]
        for trial in trials[1:]:
            trial.rounds = bench.slow_rounds
        series = _race_and_check(bench, ours, [*limits.copies(work, bench.threads), *trials])
    title = f"Blocking snapshot with checksums, {describe(bench, work)}"
    found = Comparison("snapshot", title, series, nbytes=total_bytes(bench, work))
    found.expect_share(series[0], found.best("limit"), "the bare copy rate", 90)
    found.expect_faster(series[0], found.best("peer", "DCP"), 2)
    return [found]


def overlap(bench: Bench) -> list[Comparison]:
    work = bench.workload("gpt2")
    with ExitStack() as stack:
        ours = stack.enter_context(Mithril(bench, work, overlap=True))
        competitors: list[Contender] = [AsyncDcp(bench, work, "reused"), AsyncDcp(bench, work, "background")]
        if is_installed(bench, "torch_checkpointing"):
            competitors.append(TorchCheckpointing(bench, work, "background", fsync=False))
        trials = [stack.enter_context(competitor).save_trial() for competitor in competitors]
        for trial in trials[2:]:
            trial.rounds = bench.slow_rounds
        series = _race_and_check(bench, ours, trials)
    found = Comparison("overlap", "Time in save with overlap=True, live model and optimizer", series)
    found.expect_faster(series[0], series[1], 50)
    return [found]


def _race_and_check(bench: Bench, ours: Mithril, others: list[Trial]) -> list[Series]:
    series = bench.take_turns([ours.save_trial(), *others], bench.quick_rounds)
    bench.time(ours.store_trial())
    bench.time(ours.load_trial())
    return series
