"""The rows `frozen` and `frozen-peer`: what a save costs when 1% of the state trains.

Each compares three cases of one size: everything trains, the base is frozen, and `FrozenBase` declares so.
"""

import os
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import torch

from mithril_ckpt.bench import counters
from mithril_ckpt.bench.contenders import DEFAULT_OPTIONS, Mithril, require_tier
from mithril_ckpt.bench.harness import Bench
from mithril_ckpt.bench.results import Comparison, Series
from mithril_ckpt.bench.workloads import SMALL_BYTES, FineTune, Workload
from mithril_ckpt.errors import CheckpointError

_NAMES = ("everything trains", "not declared", "declared")
_RECORDS_BYTES = 64 << 10  # Beside images, the agents write the run's records and their logs.
_MOST_BYTES_PERCENT, _MOST_TIME_PERCENT, _MOST_STATES = 2, 5, 1.1
_UNAWAITED_SAVES = 4  # More than the slots, so that all are in use at once.


def frozen(bench: Bench) -> list[Comparison]:
    """On one node."""
    cases = _cases(bench.workload("gpt2"), bench.rank)
    state_bytes = bench.total_bytes(cases["declared"])
    blocking = _blocking(bench, cases)
    stored, shared, private = zip(*(_with_defaults(bench, *case) for case in cases.items()), strict=True)
    title = "Peak RAM of one node with default options, 1% of the state trainable"
    held = Comparison("frozen-memory", title, [*shared, *private], "bytes", state_bytes=state_bytes)
    held.expect("shared memory, declared", shared[-1].median / state_bytes, _MOST_STATES, "S", at_most=True)
    return [_per_save("stored", list(stored), state_bytes), blocking, held]


def frozen_peer(bench: Bench) -> list[Comparison]:
    """Rank 0 holds the state. Rank 1 plays the other node, and has next to no state of its own."""
    try:
        counters.received_bytes([os.getpid()])
    except OSError as error:
        bench.skipped.append(f"this kernel does not tell what a TCP connection has carried: {error}")
        return []
    cpu, series = torch.device("cpu"), []
    if bench.rank:
        cases = dict.fromkeys(_NAMES, Workload("small", SMALL_BYTES, cpu, bench.rank))
    else:
        cases = _cases(Workload("gpt2", bench.settings.size_bytes, cpu, 0), 0)
    for name, work in cases.items():
        os.environ["MITHRIL_NODE"] = ("owner", "peer")[bench.rank]
        ours = Mithril(bench, work, name=name)
        agents = bench.gather_pids(ours.agent_pid())
        series.append(_count_saves(bench, ours, partial(next, _traffic(agents))))
        os.environ["MITHRIL_NODE"] = ("newcomer", "peer")[bench.rank]
        reader = Mithril(bench, work, ours.root, peers=0)
        work.scramble()
        require_tier(reader.ckpt.restore(work.state), "memory" if bench.rank else "peer")
        ours.check()
        bench.cleanup.close()
    return [_per_save("sent", series, cases["declared"].nbytes)]


def _cases(full: Workload, rank: int) -> dict[str, Workload]:
    tuned = FineTune(full.nbytes, full.device, rank)
    return dict(zip(_NAMES, (full, tuned, tuned.declared()), strict=True))


def _blocking(bench: Bench, cases: dict[str, Workload]) -> Comparison:
    contenders = [Mithril(bench, work, name=name) for name, work in cases.items()]
    rounds = max(bench.steady_rounds, bench.quick_rounds)
    series = bench.take_turns([one.save_trial() for one in contenders], rounds)
    bench.cleanup.close()
    found = Comparison("frozen-snapshot", "Blocking snapshot, 1% of the state trainable", series)
    percent = 100 * series[-1].median / series[0].median
    found.expect("time of a full save, declared", percent, _MOST_TIME_PERCENT, "%", at_most=True)
    return found


def _with_defaults(bench: Bench, name: str, work: Workload) -> tuple[Series, Series, Series]:
    """The bytes that each save stores, the peak of the shared memory, and that of the agent's own."""
    trainers = bench.gather_pids(os.getpid())
    earlier = counters.memory_files(trainers)
    bench.barrier()
    ours = Mithril(bench, work, str(bench.folder / f"{name} with defaults"), name=name, **DEFAULT_OPTIONS)
    agent = ours.agent_pid()
    with counters.PeakMemory(agent, trainers, earlier) as peak:
        stored = _count_saves(bench, ours, partial(counters.written_bytes, [agent, *trainers]))
        for _ in range(_UNAWAITED_SAVES):
            ours.change_state()
            ours.save()
        ours.wait()
    work.scramble()
    ours.load_stored()
    ours.check()
    bench.cleanup.close()
    bench.remove(ours.root)
    return (
        stored,
        Series(f"{name}: shared memory", "mithril", [peak.shared_bytes]),
        Series(f"{name}: the agent's private memory", "mithril", [peak.private_bytes]),
    )


def _count_saves(bench: Bench, ours: Mithril, counter: Callable[[], int]) -> Series:
    """What each save adds to `counter`. The counts leave no gap, so late work falls to the next save."""
    totals = [counter()]
    for _ in range(1 + bench.steady_rounds):
        bench.time(ours.store_trial())
        totals.append(counter())
    first, *steady = (after - before for before, after in pairwise(totals))
    return Series(ours.name, ours.role, list(map(float, steady)), first)


def _traffic(agents: list[int]) -> Iterator[int]:
    """The running total of what the agents have received, from each other.

    A connection's count ends with it. Images go by `sendfile`, so its count shows if one was missed.
    """
    connections: dict[int, int] = {}
    before_bytes = counters.written_bytes(agents)
    while True:
        sent_bytes = counters.written_bytes(agents) - before_bytes
        connections |= counters.received_bytes(agents)
        if sent_bytes > sum(connections.values()) + _RECORDS_BYTES:
            raise CheckpointError("the agents sent bytes over a connection that closed before it was counted")
        yield sum(connections.values())


def _per_save(verb: str, series: list[Series], state_bytes: int) -> Comparison:
    """Shares are of means, since a median would hide a save that now and then moves everything."""
    title = f"Bytes {'sent to a peer' if verb == 'sent' else verb} per save, 1% of the state trainable"
    found = Comparison(f"frozen-{verb}", title, series, "bytes", state_bytes=state_bytes, quantity="Bytes")
    for one in series[1:]:
        percent = 100 * statistics.mean(one.samples) / statistics.mean(series[0].samples)
        found.expect(f"bytes of a full save, {one.name}", percent, _MOST_BYTES_PERCENT, "%", at_most=True)
    return found
