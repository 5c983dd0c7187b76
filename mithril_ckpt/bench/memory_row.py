"""The row `memory`: what the agent and the trainers hold, as the kernel counts it."""

import os

from mithril_ckpt.bench.contenders import DEFAULT_OPTIONS, Mithril
from mithril_ckpt.bench.counters import PeakMemory, memory_files, resident_bytes
from mithril_ckpt.bench.harness import Bench
from mithril_ckpt.bench.results import Comparison, Series
from mithril_ckpt.bench.workloads import Growing

_SLOTS = 3
_AGENT_BYTES = 150_000_000
# A leak grows with saves and tensors, not with their size, so the long run can afford a smaller state.
_LONG_RUN_SHRINKS_BY = 100
_FLAT_BYTES = 2_000_000
_DURABLE_EVERY = 10
_GROWING_SHRINKS_BY = 4
_GROWING_SAVES = 16


def memory(bench: Bench) -> list[Comparison]:
    held = _held(bench)
    bench.cleanup.close()
    return [held, _growing_state(bench), _growth(bench)]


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


def _growing_state(bench: Bench) -> Comparison:
    """With default options, and no wait for the disk but that in `save`."""
    series, trainers = [], bench.gather_pids(os.getpid())
    for name, saves in (("a steady state", 0), ("a state that grows at every step", _GROWING_SAVES)):
        nbytes = bench.settings.size_bytes // _GROWING_SHRINKS_BY // bench.config.world
        work, earlier = Growing(nbytes, saves, bench.device, bench.rank), memory_files(trainers)
        bench.barrier()
        ours = Mithril(bench, work, name=name, **DEFAULT_OPTIONS)
        with PeakMemory(ours.agent_pid(), trainers, earlier) as peak:
            for _ in range(_GROWING_SAVES):
                ours.change_state()
                ours.save()
            ours.wait()
        work.scramble()
        ours.load()
        ours.check()
        bench.cleanup.close()
        bench.remove(ours.root)
        series.append(Series(name, "mithril", [peak.shared_bytes]))
    title = f"Peak of the slots over {_GROWING_SAVES} saves, each to disk"
    found = Comparison("growing", title, series, "bytes", state_bytes=bench.total_bytes(work))
    percent = 100 * series[1].median / series[0].median
    found.expect("share of a steady state's", percent, 125, "%", at_most=True)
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
