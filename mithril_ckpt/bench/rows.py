"""The rows in which every byte changes: a function for each name in `--rows`. Every rank runs it.

A row sets up its contenders, lets their trials take turns, and returns what it compared.
"""

import os
import time
from contextlib import closing, nullcontext
from functools import partial

import torch
from msgspec.structs import replace

from mithril_ckpt.bench import limits
from mithril_ckpt.bench.competitors import (
    AsyncDcp,
    Dcp,
    RemoteDcp,
    TorchCheckpointing,
    TorchSave,
    torchft_transfer,
)
from mithril_ckpt.bench.contenders import Contender, Mithril, require_tier
from mithril_ckpt.bench.counters import memory_files, resident_bytes
from mithril_ckpt.bench.harness import Bench, Trial
from mithril_ckpt.bench.launch import launch
from mithril_ckpt.bench.results import Comparison, Series
from mithril_ckpt.bench.workloads import SMALL_BYTES, Workload

_SMALL_TENSORS = 20_000
_TRAINING_STEPS = 3
_TRAINING_TOKENS = {"cpu": 64, "cuda": 8192}
_SLOTS = 3
_AGENT_BYTES = 150_000_000
# A leak grows with saves and tensors, not with their size, so the long run can afford a smaller state.
_LONG_RUN_SHRINKS_BY = 100
_FLAT_BYTES = 2_000_000
_DURABLE_EVERY = 10


def snapshot(bench: Bench) -> list[Comparison]:
    work = bench.workload()
    ours, reused = Mithril(bench, work), AsyncDcp(bench, work, "reused")
    slow = [AsyncDcp(bench, work, "default"), *_torch_checkpointing(bench, work, "blocking", fsync=False)]
    series = _time_saves(bench, ours, [*limits.copies(work, bench.threads), reused.save_trial()], slow)
    title = f"Blocking snapshot with checksums, {_describe(bench, work)}"
    found = Comparison("snapshot", title, series, nbytes=bench.total_bytes(work))
    found.expect_share(found.best("limit"), "the bare copy rate", 90)
    found.expect_faster(found.best("peer", "DCP"), 2)
    return [found]


def overlap(bench: Bench) -> list[Comparison]:
    work = bench.workload("gpt2")
    ours = Mithril(bench, work, overlap=True)
    quick = [AsyncDcp(bench, work, stager).save_trial() for stager in ("reused", "background")]
    series = _time_saves(bench, ours, quick, _torch_checkpointing(bench, work, "background", fsync=False))
    return [_against_dcp("overlap", "Time in save with overlap=True, live model and optimizer", series, 50)]


def _time_saves(bench: Bench, ours: Mithril, quick: list[Trial], slow: list[Contender]) -> list[Series]:
    """The time in `save` alone. A restore then proves that Mithril did save the state."""
    trials = [ours.save_trial(), *quick, *(one.save_trial(bench.slow_rounds) for one in slow)]
    series = bench.take_turns(trials, bench.quick_rounds)
    bench.time(ours.store_trial())
    bench.time(ours.load_trial())
    return series


def small(bench: Bench) -> list[Comparison]:
    work = bench.new_workload("small", min(bench.settings.size_bytes, _SMALL_TENSORS * SMALL_BYTES))
    ours, staged, dcp = Mithril(bench, work), AsyncDcp(bench, work, "reused"), Dcp(bench, work)
    stalls = bench.take_turns([ours.save_trial(), staged.save_trial(bench.slow_rounds)], bench.quick_rounds)
    ours.durable, few = True, bench.slowest_rounds
    writes = bench.take_turns([ours.store_trial(), dcp.store_trial().only(few)], bench.rounds)
    trials = [ours.load_trial(), ours.load_stored_trial(cold=True), dcp.load_trial().only(few)]
    for trial, source in zip(trials, ("memory", "cold disk", "the page cache"), strict=True):
        trial.name += f" from {source}"
    reads, state = bench.take_turns(trials, bench.rounds), f"{_describe(bench, work)} of 4 KiB"
    return [
        _against_dcp("small-snapshot", f"Blocking snapshot, {state}", stalls, 15),
        _against_dcp("small-durable", f"Durable on disk, {state}", writes, 20),
        _against_dcp("small-restore", f"Verified restore, {state}", reads, 20),
    ]


def disk(bench: Bench) -> list[Comparison]:
    work, path = bench.workload(), bench.folder / f"direct-{bench.rank}"
    bare = [limits.DirectFile(path, work)] if limits.DirectFile.is_possible(path) else []
    if not bare:
        bench.skipped.append("bare direct I/O: this file system does not take it")
    ours, nbytes = Mithril(bench, work), bench.total_bytes(work)
    ours.durable = True
    theirs = _file_writers(bench, work)
    rounds = {one: bench.slow_rounds if isinstance(one, Dcp) else bench.slowest_rounds for one in theirs}
    writes = [ours.store_trial(), *(file.write_trial() for file in bare)]
    writes += [one.store_trial().only(rounds[one]) for one in theirs]
    reads = [ours.load_stored_trial(cold=True), *(file.read_trial() for file in bare)]
    reads += [one.load_trial(cold=True).only(rounds[one]) for one in theirs]
    written, read = bench.take_turns(writes, bench.rounds), bench.take_turns(reads, bench.rounds)
    stored = Comparison("durable", "Durable on disk, from the call to save", written, nbytes=nbytes)
    loaded = Comparison("cold", "Verified restore from disk, cold cache", read, nbytes=nbytes)
    if bare:
        stored.expect_share(stored.best("limit"), "the direct write rate", 80)
        loaded.expect_share(loaded.best("limit"), "the direct read rate", 70)
    stored.expect_faster(stored.best("peer", "DCP"), 4)
    return [stored, loaded]


def restore(bench: Bench) -> list[Comparison]:
    work = bench.workload()
    ours, nbytes = Mithril(bench, work), bench.total_bytes(work)
    theirs = _file_writers(bench, work)
    ours.change_state()
    for one in (ours, *theirs):
        one.fingerprint = ours.fingerprint
        one.save_and_wait()
    trials = [ours.load_trial(), *(one.load_trial().only(bench.slow_rounds, warms_up=True) for one in theirs)]
    warm, anew = bench.take_turns(trials, bench.quick_rounds), _in_new_processes(bench, ours.fingerprint)
    title = "Verified restore from memory"
    return [
        _against_dcp("restore", f"{title}; the peers read the page cache", warm, 6, nbytes),
        _against_dcp("restore-anew", f"{title}, as the first of a new process", anew, 6, nbytes),
    ]


def _in_new_processes(bench: Bench, fingerprint: int) -> list[Series]:
    """Empty except on rank 0, which launches a whole new set of ranks for each sample."""
    fingerprints = [int(one) for one in bench.gather(fingerprint)[0]]
    config = replace(bench.config, rows=("restore_anew",), fingerprints=fingerprints)
    runs = []
    for _ in range(bench.slow_rounds):
        if bench.rank == 0:
            with closing(launch(config, own_sessions=False)) as results:
                runs += [result.comparisons[0].series for result in results]
        bench.barrier()
    return [replace(same[0], samples=[one.samples[0] for one in same]) for same in zip(*runs, strict=True)]


def restore_anew(bench: Bench) -> list[Comparison]:
    """Runs in the new processes. Like a model just built, the state is allocated and has been written to."""
    work = bench.new_workload(bench.settings.mix, bench.settings.size_bytes, blank=True)
    bench.folder = bench.folder.with_name("restore")  # Where the launching ranks saved step 1.
    ours, dcp, series = Mithril(bench, work), Dcp(bench, work), []
    dcp.step = 1
    for one in (ours, dcp):
        one.fingerprint = bench.config.fingerprints[bench.rank]
        series.append(Series(one.name, one.role, [bench.time(one.load_trial())]))
    return [Comparison("restore-anew", "", series)]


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
        for limit in others[:2]:
            found[-1].expect_share(limit, limit.name, 85)
    return found


def remote(bench: Bench) -> list[Comparison]:
    if (url := bench.config.remote) is None:
        bench.skipped.append("no --remote was given")
        return []
    work, few = bench.workload(), bench.slowest_rounds
    ours = Mithril(bench, work, f"{url}/mithril", storage_options=bench.config.storage_options)
    ours.durable, dcp, nbytes = True, RemoteDcp(bench, work), bench.total_bytes(work)
    writes = bench.take_turns([ours.store_trial(), dcp.store_trial().only(few)], bench.slow_rounds)
    reads = bench.take_turns([ours.load_stored_trial(), dcp.load_trial().only(few)], bench.slow_rounds)
    return [
        _against_dcp("remote-save", "Durable in the object store, from the call to save", writes, 2, nbytes),
        _against_dcp("remote-restore", "Verified restore from the object store", reads, 3, nbytes),
    ]


def training(bench: Bench) -> list[Comparison]:
    """What saving at every step adds to real training, until the last byte is stored."""
    work = bench.workload("gpt2")
    ours, dcp = Mithril(bench, work, overlap=True, slots=3), AsyncDcp(bench, work, "background", writes=True)
    theirs = [dcp, *_torch_checkpointing(bench, work, "background")]
    for one in (ours, *theirs):
        one.save_and_wait()  # Buffers and helper processes are set up once, in a run of any length.
    work.train(_TRAINING_TOKENS[work.device.type], nullcontext)
    trials = [Trial("no checkpoints", "limit", partial(_train, work, None))]
    for name, durable in (("Mithril, to memory", False), ("Mithril, to disk", True)):
        choose = partial(setattr, ours, "durable", durable)
        trials.append(Trial(name, "mithril", partial(_train, work, ours), choose, ours.delete_old_steps))
    for one in theirs:
        trials.append(Trial(one.name, one.role, partial(_train, work, one), after=one.delete_old_steps))
    for at, trial in enumerate(trials):  # From the third on they write every step to disk.
        trials[at] = trial.only(bench.slow_rounds if at < 2 else bench.slowest_rounds)
    title = f"A training step, saving at every step, over runs of {_TRAINING_STEPS}"
    found = Comparison("training", title, bench.take_turns(trials, bench.slow_rounds))
    work.optimizer.zero_grad()
    idle_s, best_s = found.best("limit").median, found.best("peer").median
    for series in found.series[1:3]:
        label = f"time added by {series.name}; the least of any peer is the target"
        found.expect(label, series.median - idle_s, best_s - idle_s, "s", at_most=True)
    return [found]


def _train(work: Workload, contender: Contender | None) -> float:
    started_s = time.perf_counter()
    for _ in range(_TRAINING_STEPS):
        work.train(_TRAINING_TOKENS[work.device.type], contender.guard if contender else nullcontext)
        if contender:
            contender.save()
    if contender:
        contender.wait()
    if work.device.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - started_s) / _TRAINING_STEPS


def _file_writers(bench: Bench, work: Workload) -> list[Contender]:
    return [Dcp(bench, work), TorchSave(bench, work), *_torch_checkpointing(bench, work, None)]


def _torch_checkpointing(
    bench: Bench, work: Workload, staging: str | None, *, fsync: bool = True
) -> list[Contender]:
    """That contender, or none if it is not installed."""
    installed = bench.is_installed("torch_checkpointing")
    return [TorchCheckpointing(bench, work, staging, fsync=fsync)] if installed else []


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


def memory(bench: Bench) -> list[Comparison]:
    """What the agent and the trainers hold, as the kernel counts it."""
    held = _held(bench)
    bench.cleanup.close()
    return [held, _growth(bench)]


def _held(bench: Bench) -> Comparison:
    work, before_bytes = bench.workload(), resident_bytes("self", "RssAnon")
    ours = Mithril(bench, work, slots=_SLOTS)
    for step in range(_SLOTS + 1):
        ours.durable = step == _SLOTS
        bench.time(ours.store_trial())
    bench.time(ours.load_trial())
    pid = ours.agent_pid()
    grown_bytes = max(0, resident_bytes("self", "RssAnon") - before_bytes)
    parts = {
        "slots": sum(memory_files([pid]).values()),
        "the agent's heap and code": resident_bytes(pid, "RssAnon", "RssFile"),
        "growth of the trainers": sum(bench.gather(grown_bytes)[0]),
    }
    series = [Series(name, "mithril", [nbytes]) for name, nbytes in parts.items()]
    found = Comparison("memory", f"Host memory with {_SLOTS} slots", series, "bytes")
    allowed_bytes = 1.05 * _SLOTS * bench.total_bytes(work) + _AGENT_BYTES
    label = f"in all; the target is {_SLOTS} states + 5% + 150 MB"
    found.expect(label, sum(parts.values()), allowed_bytes, "bytes", at_most=True)
    return found


def _growth(bench: Bench) -> Comparison:
    saves, settled = bench.settings.saves, bench.settings.saves // 5
    work = bench.new_workload(bench.settings.mix, bench.settings.size_bytes // _LONG_RUN_SHRINKS_BY)
    ours = Mithril(bench, work, str(bench.folder / "long"), slots=_SLOTS, overlap=True)
    series, files = [], []
    for step in range(1, saves + 1):
        work.change()
        ours.durable = step % _DURABLE_EVERY == 0 or step in (settled, saves)
        ours.save_and_wait()
        if step in (settled, saves):
            ours.delete_old_steps()
            pid = ours.agent_pid()
            heaps, fds = bench.gather(resident_bytes("self", "RssAnon"), len(os.listdir("/proc/self/fd")))
            nbytes = sum(heaps) + resident_bytes(pid, "RssAnon") + sum(memory_files([pid]).values())
            series.append(Series(f"after save {step:,}", "mithril", [nbytes]))
            files.append(sum(fds) + len(os.listdir(f"/proc/{pid}/fd")))
    grown_bytes = series[1].median - series[0].median
    found = Comparison("growth", f"Trainers and agent together over {saves:,} saves", series, "bytes")
    found.expect("growth", grown_bytes, _FLAT_BYTES * bench.config.world, "bytes", at_most=True)
    found.expect("more open descriptors", files[1] - files[0], 2, "", at_most=True)
    return found
