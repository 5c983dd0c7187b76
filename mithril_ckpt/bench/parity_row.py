"""The row `parity`: RAM, and the time until a step is protected, with whole copies and with parity.

Every rank plays a node with an agent of its own. The four cases run one after the other, and do not take
turns, because two of them at once would leave room for too small a state.
"""

import os
from typing import NamedTuple

from mithril_ckpt.bench import counters
from mithril_ckpt.bench.contenders import Mithril, require_tier
from mithril_ckpt.bench.harness import Bench, Trial
from mithril_ckpt.bench.results import Comparison, Series
from mithril_ckpt.bench.settings import PARITY_NODES
from mithril_ckpt.bench.workloads import Workload

_MOST_STATES = {1: 2.35, 2: 2.75}
_MOST_TIMES = 1.5
_WATCHED_SAVES = 3  # More than the slots, so that one is used again.


class _Case(NamedTuple):
    seconds: Series
    shared: Series  # This and the next have a sample for each node.
    private: Series


def parity(bench: Bench) -> list[Comparison]:
    work = Workload(bench.settings.mix, bench.settings.node_bytes, bench.device, bench.rank)
    found = []
    for peers, word, losses in ((1, "one", "any one loss"), (2, "two", "any two losses")):
        copies = _measure(bench, work, "whole copies", peers, None)
        coded = _measure(bench, work, "parity", peers, PARITY_NODES)
        job = f"{PARITY_NODES} nodes of {work.nbytes / 1e6:.3g} MB, surviving {losses}"
        series = [copies.shared, coded.shared, copies.private, coded.private]
        title = f"Peak RAM of a node with 2 slots, {job}"
        held = Comparison(f"parity-memory-{word}", title, series, "bytes", state_bytes=work.nbytes)
        states = max(coded.shared.samples) / work.nbytes
        held.expect("shared memory of the fullest node", states, _MOST_STATES[peers], "S", at_most=True)
        title = f"From the call to save until the step is protected, {job}"
        timed = Comparison(f"parity-time-{word}", title, [copies.seconds, coded.seconds])
        times = coded.seconds.median / copies.seconds.median
        timed.expect("time of parity over that of whole copies", times, _MOST_TIMES, "x", at_most=True)
        found += [held, timed]
    return found


def _measure(bench: Bench, work: Workload, name: str, peers: int, group: int | None) -> _Case:
    os.environ["MITHRIL_NODE"] = f"node-{bench.rank}"
    earlier, root = counters.memory_files([os.getpid()]), str(bench.folder / f"{name} {peers}")
    ours = Mithril(bench, work, root, slots=2, peers=peers, parity_group=group)

    def protect() -> None:
        ours.save()
        ours.wait("peer")

    trial = Trial(name, "mithril", protect, ours.change_state)
    with counters.PeakMemory(ours.agent_pid(), [os.getpid()], earlier) as peak:
        for _ in range(_WATCHED_SAVES):
            bench.time(trial)
    (seconds,) = bench.take_turns([trial], bench.steady_rounds)
    peak.sample()  # What the timed saves have left.
    shared, private = bench.gather(peak.shared_bytes, peak.private_bytes)
    _prove_protection(bench, ours, peers)
    bench.cleanup.close()
    return _Case(
        seconds,
        Series(f"{name}: shared memory", "mithril", shared),
        Series(f"{name}: the agent's private memory", "mithril", private),
    )


def _prove_protection(bench: Bench, ours: Mithril, losses: int) -> None:
    """The first ranks come back on empty nodes. With peers=0 those are not refilled, which needs room."""
    if is_lost := bench.rank < losses:
        os.environ["MITHRIL_NODE"] = f"newcomer-{bench.rank}"
    reader = Mithril(bench, ours.work, ours.root, peers=0)
    ours.work.scramble()
    require_tier(reader.ckpt.restore(ours.work.state), "peer" if is_lost else "memory")
    ours.check()
