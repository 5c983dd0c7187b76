"""The rows that store a step and read it back."""

from contextlib import ExitStack, closing
from pathlib import Path

from msgspec.structs import replace

from mithril_ckpt.bench.competitors import (
    AsyncDcp,
    Dcp,
    RemoteDcp,
    TorchCheckpointing,
    TorchSave,
    is_installed,
)
from mithril_ckpt.bench.contenders import Contender, Mithril
from mithril_ckpt.bench.harness import Bench
from mithril_ckpt.bench.launch import launch
from mithril_ckpt.bench.limits import DirectFile
from mithril_ckpt.bench.results import Comparison, Series
from mithril_ckpt.bench.stalls import describe, total_bytes
from mithril_ckpt.bench.workloads import SMALL_BYTES, Workload

_SMALL_TENSORS = 20_000


def disk(bench: Bench) -> list[Comparison]:
    work, path = bench.workload(), bench.folder / f"direct-{bench.rank}"
    bare = [DirectFile(path, work)] if DirectFile.is_possible(path) else []
    if not bare:
        bench.skipped.append("bare direct I/O: this file system does not take it")
    with ExitStack() as stack:
        ours, competitors = stack.enter_context(Mithril(bench, work)), _competitors(bench, work, stack)
        ours.durable = True
        counts = bench.slow_rounds, bench.slowest_rounds, bench.slowest_rounds  # A target is set on DCP.
        trials = [ours.store_trial(), *(file.writing() for file in bare)]
        trials += [
            competitor.store_trial().only(rounds)
            for competitor, rounds in zip(competitors, counts, strict=False)
        ]
        writes = bench.take_turns(trials, bench.rounds)
        trials = [ours.load_stored_trial(cold=True), *(file.reading() for file in bare)]
        trials += [
            competitor.load_trial(cold=True).only(rounds)
            for competitor, rounds in zip(competitors, counts, strict=False)
        ]
        reads = bench.take_turns(trials, bench.rounds)
    nbytes = total_bytes(bench, work)
    stored = Comparison("durable", "Durable on disk, from the call to save", writes, nbytes=nbytes)
    loaded = Comparison("cold", "Verified restore from disk, cold cache", reads, nbytes=nbytes)
    if bare:
        stored.expect_share(writes[0], writes[1], "the direct write rate", 80)
        loaded.expect_share(reads[0], reads[1], "the direct read rate", 70)
    stored.expect_faster(writes[0], stored.best("peer", "DCP"), 4)
    return [stored, loaded]


def restore(bench: Bench) -> list[Comparison]:
    work = bench.workload()
    with ExitStack() as stack:
        contenders = [stack.enter_context(Mithril(bench, work)), *_competitors(bench, work, stack)]
        contenders[0].change_state()
        for contender in contenders:
            contender.fingerprint = contenders[0].fingerprint
            contender.save()
            contender.wait()
        trials = [contender.load_trial() for contender in contenders]
        for trial in trials[1:]:
            trial.rounds = bench.slow_rounds
        warm = bench.take_turns(trials, bench.quick_rounds)
        anew = _in_new_processes(bench, contenders[0].fingerprint)
    titles = {
        "restore": "Verified restore from memory; the peers read the page cache",
        "restore-anew": "Verified restore from memory, as the first of a new process",
    }
    found = []
    for (key, title), series in zip(titles.items(), (warm, anew), strict=True):
        found.append(Comparison(key, title, series, nbytes=total_bytes(bench, work)))
        if series:
            found[-1].expect_faster(series[0], series[1], 6)
    return found


def _in_new_processes(bench: Bench, fingerprint: int) -> list[Series]:
    """Empty except on rank 0, which launches a whole new set of ranks."""
    details = {"folder": str(bench.folder), "fingerprints": bench.gather(fingerprint)[0]}
    config = replace(bench.config, rows=("restore anew",), details=details)
    runs = []
    for _ in range(bench.slow_rounds):
        if bench.rank == 0:
            with closing(launch(config, own_sessions=False)) as outcomes:
                runs += [outcome.comparisons[0].series for outcome in outcomes]
        bench.barrier()
    return [
        Series(same[0].name, same[0].role, [one.samples[0] for one in same])
        for same in zip(*runs, strict=True)
    ]


def restore_anew(bench: Bench) -> list[Comparison]:
    """Runs in the new processes. Like a model just built, the state is allocated and has been written to."""
    work = bench.new_workload(bench.settings.mix, bench.settings.size_bytes, blank=True)
    own_folder, bench.folder = bench.folder, Path(bench.config.details["folder"])
    ours, theirs = Mithril(bench, work), Dcp(bench, work)
    bench.folder, theirs.step = own_folder, 1
    series = []
    with ours:
        for contender in (ours, theirs):
            contender.fingerprint = int(bench.config.details["fingerprints"][bench.rank])
            series.append(Series(contender.name, contender.role, [bench.time(contender.load_trial())]))
    return [Comparison("restore-anew", "", series)]


def small(bench: Bench) -> list[Comparison]:
    work = bench.new_workload("small", min(bench.settings.size_bytes, _SMALL_TENSORS * SMALL_BYTES))
    with Mithril(bench, work) as ours, AsyncDcp(bench, work, "reused") as staged, Dcp(bench, work) as theirs:
        trial = staged.save_trial()
        trial.rounds = bench.slow_rounds
        stalls = bench.take_turns([ours.save_trial(), trial], bench.quick_rounds)
        ours.durable = True
        writes = bench.take_turns(
            [ours.store_trial(), theirs.store_trial().only(bench.slowest_rounds)], bench.rounds
        )
        trials = [
            ours.load_trial(),
            ours.load_stored_trial(cold=True),
            theirs.load_trial().only(bench.slowest_rounds),
        ]
        for trial, source in zip(trials, ("memory", "cold disk", "the page cache"), strict=True):
            trial.name += f" from {source}"
        reads = bench.take_turns(trials, bench.rounds)
    found = []
    for key, title, series, times in (
        ("small-snapshot", "Blocking snapshot", stalls, 15),
        ("small-durable", "Durable on disk", writes, 20),
        ("small-restore", "Verified restore", reads, 20),
    ):
        found.append(Comparison(key, f"{title}, {describe(bench, work)} of 4 KiB", series))
        found[-1].expect_faster(series[0], series[-1], times)
    return found


def remote(bench: Bench) -> list[Comparison]:
    config = bench.config
    if config.remote is None:
        bench.skipped.append("no --remote was given")
        return []
    work = bench.workload()
    ours = Mithril(bench, work, f"{config.remote}/mithril", storage_options=config.storage_options)
    with ours, RemoteDcp(bench, work) as theirs:
        ours.durable = True
        writes = bench.take_turns(
            [ours.store_trial(), theirs.store_trial().only(bench.slowest_rounds)], bench.slow_rounds
        )
        reads = bench.take_turns(
            [ours.load_stored_trial(), theirs.load_trial().only(bench.slowest_rounds)], bench.slow_rounds
        )
    found = []
    for key, title, series, times in (
        ("remote-save", "Durable in the object store, from the call to save", writes, 2),
        ("remote-restore", "Verified restore from the object store", reads, 3),
    ):
        found.append(Comparison(key, title, series, nbytes=total_bytes(bench, work)))
        found[-1].expect_faster(series[0], series[1], times)
    return found


def _competitors(bench: Bench, work: Workload, stack: ExitStack) -> list[Contender]:
    competitors = [Dcp(bench, work), TorchSave(bench, work)]
    if is_installed(bench, "torch_checkpointing"):
        competitors.append(TorchCheckpointing(bench, work, None))
    return [stack.enter_context(competitor) for competitor in competitors]
