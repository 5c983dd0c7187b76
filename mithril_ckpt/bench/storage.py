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
from mithril_ckpt.bench.launch import launch
from mithril_ckpt.bench.limits import DirectFile
from mithril_ckpt.bench.results import Comparison, Series
from mithril_ckpt.bench.savers import Mithril, Saver
from mithril_ckpt.bench.stalls import describe, total_bytes
from mithril_ckpt.bench.timing import Timer
from mithril_ckpt.bench.workloads import SMALL_BYTES, Workload

_SMALL_TENSORS = 20_000


def disk(track: Timer) -> list[Comparison]:
    work, path = track.workload(), track.folder / f"direct-{track.rank}"
    bare = [DirectFile(path, work)] if DirectFile.is_possible(path) else []
    if not bare:
        track.skipped.append("bare direct I/O: this file system does not take it")
    with ExitStack() as stack:
        ours, peers = stack.enter_context(Mithril(track, work)), _peers(track, work, stack)
        ours.durable = True
        counts = track.slow_rounds, track.slowest_rounds, track.slowest_rounds  # A target is set on DCP.
        laps = [ours.storing(), *(file.writing() for file in bare)]
        laps += [peer.storing().only(rounds) for peer, rounds in zip(peers, counts, strict=False)]
        writes = track.race(laps, track.rounds)
        laps = [ours.loading_stored(cold=True), *(file.reading() for file in bare)]
        laps += [peer.loading(cold=True).only(rounds) for peer, rounds in zip(peers, counts, strict=False)]
        reads = track.race(laps, track.rounds)
    nbytes = total_bytes(track, work)
    stored = Comparison("durable", "Durable on disk, from the call to save", writes, nbytes=nbytes)
    loaded = Comparison("cold", "Verified restore from disk, cold cache", reads, nbytes=nbytes)
    if bare:
        stored.expect_share(writes[0], writes[1], "the direct write rate", 80)
        loaded.expect_share(reads[0], reads[1], "the direct read rate", 70)
    stored.expect_faster(writes[0], stored.best("peer", "DCP"), 4)
    return [stored, loaded]


def restore(track: Timer) -> list[Comparison]:
    work = track.workload()
    with ExitStack() as stack:
        savers = [stack.enter_context(Mithril(track, work)), *_peers(track, work, stack)]
        savers[0].renew()
        for saver in savers:
            saver.fingerprint = savers[0].fingerprint
            saver.save()
            saver.wait()
        laps = [saver.loading() for saver in savers]
        for lap in laps[1:]:
            lap.rounds = track.slow_rounds
        warm = track.race(laps, track.quick_rounds)
        anew = _in_new_processes(track, savers[0].fingerprint)
    titles = {
        "restore": "Verified restore from memory; the peers read the page cache",
        "restore-anew": "Verified restore from memory, as the first of a new process",
    }
    found = []
    for (key, title), series in zip(titles.items(), (warm, anew), strict=True):
        found.append(Comparison(key, title, series, nbytes=total_bytes(track, work)))
        if series:
            found[-1].expect_faster(series[0], series[1], 6)
    return found


def _in_new_processes(track: Timer, fingerprint: int) -> list[Series]:
    """Empty except on rank 0, which launches a whole new set of ranks."""
    details = {"folder": str(track.folder), "fingerprints": track.gather(fingerprint)[0]}
    order = replace(track.order, tasks=("restore anew",), details=details)
    runs = []
    for _ in range(track.slow_rounds):
        if track.rank == 0:
            with closing(launch(order, own_sessions=False)) as outcomes:
                runs += [outcome.comparisons[0].series for outcome in outcomes]
        track.meet()
    return [
        Series(same[0].name, same[0].role, [one.samples[0] for one in same])
        for same in zip(*runs, strict=True)
    ]


def restore_anew(track: Timer) -> list[Comparison]:
    """Runs in the new processes. Like a model just built, the state is allocated and has been written to."""
    work = track.new_workload(track.settings.mix, track.settings.size_bytes, blank=True)
    own_folder, track.folder = track.folder, Path(track.order.details["folder"])
    ours, theirs = Mithril(track, work), Dcp(track, work)
    track.folder, theirs.step = own_folder, 1
    series = []
    with ours:
        for saver in (ours, theirs):
            saver.fingerprint = int(track.order.details["fingerprints"][track.rank])
            series.append(Series(saver.name, saver.role, [track.time(saver.loading())]))
    return [Comparison("restore-anew", "", series)]


def small(track: Timer) -> list[Comparison]:
    work = track.new_workload("small", min(track.settings.size_bytes, _SMALL_TENSORS * SMALL_BYTES))
    with Mithril(track, work) as ours, AsyncDcp(track, work, "reused") as staged, Dcp(track, work) as theirs:
        lap = staged.stalling()
        lap.rounds = track.slow_rounds
        stalls = track.race([ours.stalling(), lap], track.quick_rounds)
        ours.durable = True
        writes = track.race([ours.storing(), theirs.storing().only(track.slowest_rounds)], track.rounds)
        laps = [ours.loading(), ours.loading_stored(cold=True), theirs.loading().only(track.slowest_rounds)]
        for lap, source in zip(laps, ("memory", "cold disk", "the page cache"), strict=True):
            lap.name += f" from {source}"
        reads = track.race(laps, track.rounds)
    found = []
    for key, title, series, times in (
        ("small-snapshot", "Blocking snapshot", stalls, 15),
        ("small-durable", "Durable on disk", writes, 20),
        ("small-restore", "Verified restore", reads, 20),
    ):
        found.append(Comparison(key, f"{title}, {describe(track, work)} of 4 KiB", series))
        found[-1].expect_faster(series[0], series[-1], times)
    return found


def remote(track: Timer) -> list[Comparison]:
    order = track.order
    if order.remote is None:
        track.skipped.append("no --remote was given")
        return []
    work = track.workload()
    ours = Mithril(track, work, f"{order.remote}/mithril", storage_options=order.storage_options)
    with ours, RemoteDcp(track, work) as theirs:
        ours.durable = True
        writes = track.race([ours.storing(), theirs.storing().only(track.slowest_rounds)], track.slow_rounds)
        reads = track.race(
            [ours.loading_stored(), theirs.loading().only(track.slowest_rounds)], track.slow_rounds
        )
    found = []
    for key, title, series, times in (
        ("remote-save", "Durable in the object store, from the call to save", writes, 2),
        ("remote-restore", "Verified restore from the object store", reads, 3),
    ):
        found.append(Comparison(key, title, series, nbytes=total_bytes(track, work)))
        found[-1].expect_faster(series[0], series[1], times)
    return found


def _peers(track: Timer, work: Workload, stack: ExitStack) -> list[Saver]:
    peers = [Dcp(track, work), TorchSave(track, work)]
    if is_installed(track, "torch_checkpointing"):
        peers.append(TorchCheckpointing(track, work, None))
    return [stack.enter_context(peer) for peer in peers]
