"""The memory row: what the agent and the trainers hold, as the kernel counts it."""

import os
from contextlib import suppress
from pathlib import Path

from mithril_ckpt.bench.contenders import Mithril
from mithril_ckpt.bench.harness import Bench
from mithril_ckpt.bench.results import Comparison, Series
from mithril_ckpt.wire.local_agents import agents

_SLOTS = 3
_AGENT_BYTES = 150_000_000
# A leak grows with saves and tensors, not with their size, so the long run can afford a smaller state.
_LONG_RUN_SHRINKS_BY = 100
_FLAT_BYTES = 2_000_000
_DURABLE_EVERY = 10


def memory(bench: Bench) -> list[Comparison]:
    held = _held(bench)
    bench.cleanup.close()
    return [held, _growth(bench)]


def _held(bench: Bench) -> Comparison:
    work, before_bytes = bench.workload(), _resident_bytes("self", "RssAnon")
    ours = Mithril(bench, work, slots=_SLOTS)
    for step in range(_SLOTS + 1):
        ours.durable = step == _SLOTS
        bench.time(ours.store_trial())
    bench.time(ours.load_trial())
    pid = _agent_of(ours)
    grown_bytes = max(0, _resident_bytes("self", "RssAnon") - before_bytes)
    parts = {
        "slots": _slot_bytes(pid),
        "the agent's heap and code": _resident_bytes(pid, "RssAnon", "RssFile"),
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
            pid = _agent_of(ours)
            heaps, fds = bench.gather(_resident_bytes("self", "RssAnon"), len(os.listdir("/proc/self/fd")))
            nbytes = sum(heaps) + _resident_bytes(pid, "RssAnon") + _slot_bytes(pid)
            series.append(Series(f"after save {step:,}", "mithril", [nbytes]))
            files.append(sum(fds) + len(os.listdir(f"/proc/{pid}/fd")))
    grown_bytes = series[1].median - series[0].median
    found = Comparison("growth", f"Trainers and agent together over {saves:,} saves", series, "bytes")
    found.expect("growth", grown_bytes, _FLAT_BYTES * bench.config.world, "bytes", at_most=True)
    found.expect("more open descriptors", files[1] - files[0], 2, "", at_most=True)
    return found


def _agent_of(contender: Mithril) -> int:
    return next(agent.pid for agent in agents() if agent.root == contender.root)


def _resident_bytes(pid: int | str, *kinds: str) -> int:
    rows = (line.split() for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return sum(int(row[1]) * 1024 for row in rows if row[0].rstrip(":") in kinds)


def _slot_bytes(pid: int) -> int:
    slots = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if os.readlink(path).startswith("/memfd:"):
                status = path.stat()
                slots[status.st_ino] = status.st_blocks * 512
    return sum(slots.values())
