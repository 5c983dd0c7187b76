"""The rows that time a steady save or restore: a function for each name in `--rows`. Every rank runs it.

A row sets up its contenders, lets their trials take turns, and returns what it compared.
"""

import os
import time
from dataclasses import replace

import torch

from mithril_ckpt.bench import limits
from mithril_ckpt.bench.competitors import (
    AsyncDcp,
    Dcp,
    RemoteDcp,
    TorchSave,
    torch_checkpointing,
    torchft_transfer,
)
from mithril_ckpt.bench.contenders import Contender, Mithril, require_tier
from mithril_ckpt.bench.harness import Bench, Trial
from mithril_ckpt.bench.new_processes import first_restores
from mithril_ckpt.bench.results import Comparison, Series
from mithril_ckpt.bench.workloads import SMALL_BYTES, Workload

_SMALL_TENSORS = 20_000


def snapshot(bench: Bench) -> list[Comparison]:
    work = bench.workload()
    ours, reused = Mithril(bench, work), AsyncDcp(bench, work, "reused")
    slow = [AsyncDcp(bench, work, "default"), *torch_checkpointing(bench, work, "blocking", fsync=False)]
    series = _time_saves(bench, ours, [*limits.copies(work, bench.threads), reused.save_trial()], slow)
    title = f"Blocking snapshot with checksums, {_describe(bench, work)}"
    found = Comparison("snapshot", title, series, nbytes=bench.total_bytes(work))
    found.expect_share(found.best("limit"), "the bare copy rate", 95)
    found.expect_faster(found.best("peer", "DCP"), 2)
    return [found]


def overlap(bench: Bench) -> list[Comparison]:
    work = bench.workload("gpt2")
    ours = Mithril(bench, work, overlap=True)
    quick = [AsyncDcp(bench, work, stager).save_trial() for stager in ("reused", "background")]
    series = _time_saves(bench, ours, quick, torch_checkpointing(bench, work, "background", fsync=False))
    found = _against_dcp("overlap", "Time in save with overlap=True, live model and optimizer", series, 50)
    found.expect_faster(found.best("peer"), 1)
    return [found]


def _time_saves(bench: Bench, ours: Mithril, quick: list[Trial], slow: list[Contender]) -> list[Series]:
    """The time in `save` alone. A restore then proves that Mithril did save the state."""
    trials = [ours.save_trial(), *quick, *(one.save_trial(bench.rounds) for one in slow)]
    series = bench.take_turns(trials, bench.quick_rounds)
    bench.time(ours.store_trial())
    bench.time(ours.load_trial())
    return series


def small(bench: Bench) -> list[Comparison]:
    work = bench.new_workload("small", min(bench.settings.size_bytes, _SMALL_TENSORS * SMALL_BYTES))
    ours, staged, dcp = Mithril(bench, work), AsyncDcp(bench, work, "reused"), Dcp(bench, work)
    stalls = bench.take_turns([ours.save_trial(), staged.save_trial(bench.rounds)], bench.quick_rounds)
    ours.durable = True
    writes = bench.take_turns([ours.store_trial(), dcp.store_trial()], bench.rounds)
    trials = [ours.load_trial(), ours.load_stored_trial(cold=True), dcp.load_trial()]
    for trial, source in zip(trials, ("memory", "cold disk", "the page cache"), strict=True):
        trial.name += f" from {source}"
    reads, state = bench.take_turns(trials, bench.rounds), f"{_describe(bench, work)} of 4 KiB"
    restored = _against_dcp("small-restore", f"Verified restore, {state}", reads, 20)
    restored.expect("times the snapshot's time", reads[0].median / stalls[0].median, 3, "x", at_most=True)
    return [
        _against_dcp("small-snapshot", f"Blocking snapshot, {state}", stalls, 15),
        _against_dcp("small-durable", f"Durable on disk, {state}", writes, 20),
        restored,
    ]


def disk(bench: Bench) -> list[Comparison]:
    work, path = bench.workload(), bench.folder / f"direct-{bench.rank}"
    bare = [limits.DirectFile(path, work)] if limits.DirectFile.is_possible(path) else []
    if not bare:
        bench.skipped.append("bare direct I/O: this file system does not take it")
    ours, nbytes = Mithril(bench, work), bench.total_bytes(work)
    ours.durable = True
    theirs = _file_writers(bench, work)
    writes = [ours.store_trial(), *(file.write_trial() for file in bare)]
    writes += [one.store_trial() for one in theirs]
    reads = [ours.load_stored_trial(cold=True), *(file.read_trial() for file in bare)]
    reads += [one.load_trial(cold=True) for one in theirs]
    written, read = bench.take_turns(writes, bench.rounds), bench.take_turns(reads, bench.rounds)
    stored = Comparison("durable", "Durable on disk, from the call to save", written, nbytes=nbytes)
    loaded = Comparison("cold", "Verified restore from disk, cold cache", read, nbytes=nbytes)
    if bare:
        stored.expect_share(stored.best("limit"), "the direct write rate", 85)
        loaded.expect_share(loaded.best("limit"), "the direct read rate", 90)
    return [stored, loaded]


def restore(bench: Bench) -> list[Comparison]:
    work = bench.workload()
    ours, nbytes = Mithril(bench, work), bench.total_bytes(work)
    theirs = _file_writers(bench, work)
    ours.change_state()
    for one in (ours, *theirs):
        one.fingerprint = ours.fingerprint
        one.save_and_wait()
    trials = [ours.load_trial(), *limits.copies(work, bench.threads)]
    trials += [replace(one.load_trial(), rounds=bench.rounds) for one in theirs]
    warm, anew = bench.take_turns(trials, bench.quick_rounds), first_restores(bench, ours.fingerprint)
    title = "Verified restore from memory"
    found = _against_dcp("restore", f"{title}; the competitors read the page cache", warm, 6, nbytes)
    found.expect_share(found.best("limit"), "the bare copy rate", 85)
    return [found, _against_dcp("restore-anew", f"{title}, as the first of a new process", anew, 6, nbytes)]


def peer(bench: Bench) -> list[Comparison]:
    """Rank 0 holds the state. Rank 1 plays the other node, and has next to no state of its own."""
    rank, cpu = bench.rank, torch.device("cpu")
    whole = Workload(bench.settings.mix, bench.settings.size_bytes, cpu, 0, blank=rank == 1)
    work = Workload("small", SMALL_BYTES, cpu, rank) if rank else whole
    os.environ["MITHRIL_NODE"] = ("owner", "peer")[rank]
    writer = Mithril(bench, work)
    # Rank 0 comes back on an empty node. With peers=0 that node is not refilled between the samples.
    os.environ["MITHRIL_NODE"] = ("newcomer", "peer")[rank]
    reader = Mithril(bench, work, peers=0)

    def copy() -> float:
        writer.save()
        started_s = time.perf_counter()
        writer.wait()
        return 0.0 if rank else time.perf_counter() - started_s

    def fetch() -> None:
        require_tier(reader.ckpt.restore(work.state), "memory" if rank else "peer")

    def check_torchft() -> None:
        whole.check(int(bench.gather(whole.fingerprint())[0][0]), "torchft")

    trials = [
        Trial("Mithril", "mithril", copy, writer.change_state),
        Trial("Mithril", "mithril", fetch, work.change, writer.check),
        *limits.transfers(bench, whole, (1, 2)),
    ]
    if bench.is_installed("torchft"):
        send = torchft_transfer(bench, whole.plain)
        trials.append(Trial("torchft, PGTransport", "peer", send, work.change, check_torchft, bench.rounds))
    copied, fetched, *others = bench.take_turns(trials, 2 * bench.rounds)
    found = []
    for key, title, ours in (
        ("peer-copy", "Verified copy to a peer's memory, from the return of save", copied),
        ("peer-restore", "Verified restore from a peer's memory", fetched),
    ):
        found.append(Comparison(key, title, [ours, *others], nbytes=whole.nbytes))
        found[-1].expect_share(others[1], others[1].name, 90)
    return found


def remote(bench: Bench) -> list[Comparison]:
    if (url := bench.config.remote) is None:
        bench.skipped.append("no --remote was given")
        return []
    work = bench.workload()
    ours = Mithril(bench, work, f"{url}/mithril", storage_options=bench.config.storage_options)
    ours.durable, dcp, nbytes = True, RemoteDcp(bench, work), bench.total_bytes(work)
    bare = [limits.BareObjects(bench, work)] if url.startswith("s3://") else []
    if not bare:
        bench.skipped.append("bare PUTs and GETs: --remote is not on S3")
    writes = [ours.store_trial(), *(one.put_trial() for one in bare), dcp.store_trial()]
    reads = [ours.load_stored_trial(), *(one.get_trial() for one in bare), dcp.load_trial()]
    found = []
    for key, title, trials, times in (
        ("remote-save", "Durable in the object store, from the call to save", writes, 2),
        ("remote-restore", "Verified restore from the object store", reads, 3),
    ):
        found.append(_against_dcp(key, title, bench.take_turns(trials, bench.rounds), times, nbytes))
        if bare:
            found[-1].expect_share(found[-1].best("limit"), "the bare requests' rate", 90)
    return found


def _file_writers(bench: Bench, work: Workload) -> list[Contender]:
    return [Dcp(bench, work), TorchSave(bench, work), *torch_checkpointing(bench, work, None)]


def _against_dcp(key: str, title: str, series: list[Series], times: float, nbytes: int = 0) -> Comparison:
    """With the target that the first series is `times` as fast as the first of DCP's."""
    found = Comparison(key, title, series, nbytes=nbytes)
    if dcp := next((one for one in series if one.name.startswith("DCP")), None):
        found.expect_faster(dcp, times)
    return found


def _describe(bench: Bench, work: Workload) -> str:
    nbytes = bench.total_bytes(work)
    size = f"{nbytes / 1e9:.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.3g} MB"
    return f"{size} in {len(work.tensors) * bench.config.world:,} tensors"
