"""What only a new process can show: its first save, and its first restore.

Rank 0 launches a whole new set of ranks for each sample. They run `save_anew` or `restore_anew` as their row.
"""

from collections.abc import Callable
from contextlib import closing
from functools import partial

from msgspec.structs import replace

from mithril_ckpt.bench.competitors import AsyncDcp, Dcp, TorchCheckpointing
from mithril_ckpt.bench.contenders import DEFAULT_OPTIONS, Contender, Mithril
from mithril_ckpt.bench.harness import Bench, Trial
from mithril_ckpt.bench.launch import launch
from mithril_ckpt.bench.results import Comparison, Series
from mithril_ckpt.bench.settings import WorkerConfig
from mithril_ckpt.bench.workloads import Workload

_PREPARED, _UNPREPARED = "Mithril", "Mithril, with no restore before"
_ours = partial(Mithril, slots=DEFAULT_OPTIONS["slots"])
_SAVERS: dict[str, Callable[[Bench, Workload], Contender]] = {
    _PREPARED: _ours,
    _UNPREPARED: _ours,
    "DCP": partial(AsyncDcp, stager="reused"),
    "torch_checkpointing": partial(TorchCheckpointing, staging="blocking", fsync=False),
}
_STEADY_AFTER = 3  # Saves, by when every slot has been written.


def first(bench: Bench) -> list[Comparison]:
    """The row. Each contender has its own processes, so that none finds anything warm."""
    names = [name for name in _SAVERS if name != "torch_checkpointing" or bench.is_installed(name)]
    configs = [replace(bench.config, rows=("save_anew",), contender=name) for name in names]
    if not (found := _sampled(bench, configs)):
        return []
    saves, with_step = ([one[index] for one in found] for index in (0, 1))
    steady = found[0][2]
    alone = Comparison("first-save", "A new run's first blocking save", [*saves, steady])
    alone.expect("times a steady save", saves[0].median / steady.median, 2, "x", at_most=True)
    theirs = alone.best("peer")
    alone.expect(f"{_UNPREPARED} against {theirs.name}", theirs.median / saves[1].median, 1, "x")
    return [
        alone,
        Comparison("first-step", "A new run, from before its first step to the end of that save", with_step),
    ]


def save_anew(bench: Bench) -> list[Comparison]:
    name, work = bench.config.contender, bench.new_workload("gpt2", bench.settings.size_bytes)
    work.forget_moments()
    one = _SAVERS[name](bench, work)

    def first_step() -> None:
        if name != _UNPREPARED:
            one.prepare()
        work.train()

    step_s = bench.time(Trial(name, one.role, first_step))
    save_s = bench.time(Trial(name, one.role, one.save, after=one.wait))
    series = [Series(name, one.role, [seconds]) for seconds in (save_s, step_s + save_s)]
    if name == _PREPARED:
        one.delete_old_steps()
        *_, steady_s = (bench.time(one.save_trial()) for _ in range(_STEADY_AFTER))
        series.append(Series("Mithril, a steady save", one.role, [steady_s]))
    return [Comparison("first-save", "", series)]


def first_restores(bench: Bench, fingerprint: int) -> list[Series]:
    fingerprints = [int(one) for one in bench.gather(fingerprint)[0]]
    config = replace(bench.config, rows=("restore_anew",), fingerprints=fingerprints)
    return next(iter(_sampled(bench, [config])), [])


def restore_anew(bench: Bench) -> list[Comparison]:
    """Like a model just built, the state is allocated and has been written to."""
    work = bench.new_workload(bench.settings.mix, bench.settings.size_bytes, blank=True)
    bench.folder = bench.folder.with_name("restore")  # Where the launching ranks saved step 1.
    ours, dcp, series = Mithril(bench, work), Dcp(bench, work), []
    dcp.step = 1
    for one in (ours, dcp):
        one.fingerprint = bench.config.fingerprints[bench.rank]
        series.append(Series(one.name, one.role, [bench.time(one.load_trial())]))
    return [Comparison("restore-anew", "", series)]


def _sampled(bench: Bench, configs: list[WorkerConfig]) -> list[list[Series]]:
    """For each of the launches, which take turns, the series that it reports. Empty except on rank 0."""
    found: dict[int, list[Series]] = {}
    for _ in range(bench.rounds):
        for index, config in enumerate(configs if bench.rank == 0 else []):
            with closing(launch(config, own_sessions=False)) as results:
                (reported,) = (result.comparisons[0].series for result in results)
            known = found.setdefault(index, [Series(one.name, one.role) for one in reported])
            for series, one in zip(known, reported, strict=True):
                series.samples += one.samples
        bench.barrier()
    return list(found.values())
