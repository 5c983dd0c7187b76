"""The time that a replica group's own votes, rosters and restores take, carried to a job of any size.

The rig in `benchmarks/rig` measures the CPU time of the busiest process of each role, and fits it to the
terms here. A phase is then modelled as a row of queues, one for each role: all its work arrives at once,
and the next role starts only when the last request is served. The network's latency is left out.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from mithril_ckpt.fleet.protocol_costs import CPU_SECONDS

# These do the same work at the same time, so only the slowest counts.
_SIDE_BY_SIDE = ("first rank", "replica's rank 0", "other rank")


@dataclass(frozen=True)
class ProtocolTimes:
    step_s: float = 0.0
    recovery_s: float = 0.0


def terms(ranks: float, replicas: float) -> dict[str, float]:
    """The ways in which a cost may grow. Nodes go with ranks, eight to one."""
    return {
        "1": 1,
        "replicas": replicas,
        "replica_ranks": ranks / replicas,
        "ranks": ranks,
        "replicas^2": replicas**2,
        "ranks*log(ranks)": ranks * math.log2(ranks),
        "ranks*replicas": ranks * replicas,
        "ranks^2": ranks**2,
    }


def predict(coefficients: Mapping[str, float], ranks: float, replicas: float) -> float:
    values = terms(ranks, replicas)
    return sum(coefficient * values[term] for term, coefficient in coefficients.items())


def queued_s(cpu_s: Mapping[str, float]) -> float:
    """How long a phase takes, from the CPU time of each role's busiest process."""
    in_turn_s = sum(seconds for role, seconds in cpu_s.items() if role not in _SIDE_BY_SIDE)
    return in_turn_s + max(cpu_s.get(role, 0.0) for role in _SIDE_BY_SIDE)


def protocol_times(ranks: int, replica_ranks: int) -> ProtocolTimes:
    def phase_s(phase: str) -> float:
        roles = CPU_SECONDS[phase].items()
        return queued_s({role: predict(fit, ranks, ranks / replica_ranks) for role, fit in roles})

    return ProtocolTimes(phase_s("step"), phase_s("recovery"))
