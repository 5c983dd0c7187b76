"""Markdown tables of what the rig measured and of what is modelled from that, and a verdict on each target.

A run is a job's `size`, its `link` and its `phases`, as the JSON file holds them.
"""

import math
from itertools import combinations
from statistics import median, mode

from benchmarks.rig import fitting
from benchmarks.rig.job import Size
from mithril_ckpt.fleet.protocol import predict, queued_s

MODELLED = (16_384, 131_072)
_COUNTS = (
    *("store requests", "store bytes", "replica store requests", "launcher store requests", "agent messages"),
    *("agent bytes", "own agent requests", "connections", "root requests"),
)
_ROLES = (
    *("store", "coordinator's agent", "other agent", "first rank", "replica's rank 0", "other rank"),
    *("spare's rank", "replica's stores"),
)
_COORDINATOR = "coordinator's agent"
_NAMES = {"idle": "idle, a second"}
_STEP_REQUESTS, _STEP_BYTES, _BUSIEST_S = 4, 1024, {"step": 0.1, "recovery": 2.0}
_GROWTH_SLACK = 1.25


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def label(size):
    return f"{size.replicas} x {size.replica_nodes} nodes, {size.ranks:,} ranks"


def measured(runs):
    phases = [
        ([_NAMES.get(phase, phase), label(Size(*run["size"]))], run["phases"][phase])
        for phase in max((run["phases"] for run in runs), key=len)
        for run in runs
        if phase in run["phases"]
    ]
    counts = [
        [*name, *(_number(cost["counts"].get(what, 0)) for what in _COUNTS), _number(cost["threads"])]
        for name, cost in phases
    ]
    times = [
        [
            *name,
            *(_ms(cost["cpu_s"].get(role, 0)) for role in _ROLES),
            _ms(cost["all_cpu_s"]),
            f"{cost['yardstick_s'] * 1000:.2f}",
        ]
        for name, cost in phases
    ]
    links = " and ".join(sorted({run["link"] for run in runs}))
    return [
        f"Measured: counts in all. Between replicas: {links}.",
        table(["Phase", "Replicas", *_COUNTS, "threads"], counts),
        "Measured: CPU milliseconds of the busiest process in each role.",
        table(["Phase", "Replicas", *_ROLES, "all processes", "yardstick"], times),
    ]


def details(run, most=4):
    """The commonest requests of each kind: where to look for a hot spot."""
    rows = [
        [phase, what, ", ".join(f"{_number(count)} {name}" for name, count in list(found.items())[:most])]
        for phase, cost in run["phases"].items()
        for what, found in cost["details"].items()
    ]
    return [f"Measured at {label(Size(*run['size']))}.", table(["Phase", "Count", "Mostly"], rows)]


class Model:
    """Every count and every role's CPU time, fitted to the runs with the commonest nodes and link."""

    def __init__(self, runs):
        self.coordinating_s = None  # Per rank, in a recovery. It is measured apart, since noise hides it.
        runs = [run for run in runs if "recovery" in run["phases"]]
        kinds = [(Size(*run["size"]).node_ranks, run["link"]) for run in runs]
        alike = [run for run, kind in zip(runs, kinds, strict=True) if kind == mode(kinds)]
        self.runs = sorted(alike, key=lambda run: Size(*run["size"]).ranks)
        self.sizes = [Size(*run["size"]) for run in self.runs]
        self.phases = list(min((run["phases"] for run in self.runs), key=len, default=()))
        self.is_possible = len(self.runs) >= fitting.LEAST_SIZES

    def points(self, phase, kind, name):
        """(ranks, replicas, cost) by run. CPU times are as if the machine had kept its median speed."""
        costs = [run["phases"][phase] for run in self.runs]
        laps_s = [cost["yardstick_s"] if kind == "cpu_s" else 1 for cost in costs]
        return [
            (size.ranks, size.replicas, cost[kind].get(name, 0) * median(laps_s) / lap_s)
            for size, cost, lap_s in zip(self.sizes, costs, laps_s, strict=True)
        ]

    def cpu_fits(self, phase):
        fits = {role: fitting.fit(self.points(phase, "cpu_s", role), _terms(phase, role)) for role in _ROLES}
        if self._is_given(phase, _COORDINATOR):
            own_s = median(spent_s for *_, spent_s in self.points(phase, "cpu_s", "other agent"))
            fits[_COORDINATOR] = {"1": float(f"{own_s:.3g}"), "ranks": float(f"{self.coordinating_s:.3g}")}
        return {role: found for role, found in fits.items() if found}

    def _is_given(self, phase, role):
        return (phase, role) == ("recovery", _COORDINATOR) and self.coordinating_s

    def cpu_s(self, phase, ranks, replica_ranks):
        return {
            role: predict(found, ranks, ranks / replica_ranks) for role, found in self.cpu_fits(phase).items()
        }

    def tables(self, replica_ranks):
        rows, checks = [], []
        for phase in self.phases:
            fits = [fitting.fit(self.points(phase, "counts", what)) for what in _COUNTS]
            for ranks in MODELLED:
                counts = [_number(predict(found, ranks, ranks / replica_ranks), 2) for found in fits]
                cpu_s = self.cpu_s(phase, ranks, replica_ranks)
                role = max(cpu_s, key=cpu_s.get)
                times = f"{_ms(cpu_s[role], 2)} ({role})", _ms(queued_s(cpu_s), 2)
                rows.append([_NAMES.get(phase, phase), f"{ranks:,}", *counts, *times])
        for phase in _BUSIEST_S:
            for role, found in self.cpu_fits(phase).items():
                actual_s, predicted_s = fitting.held_out(
                    self.points(phase, "cpu_s", role), _terms(phase, role)
                )
                if self._is_given(phase, role):
                    predicted_s = predict(found, self.sizes[-1].ranks, self.sizes[-1].replicas)
                times = actual_s, predicted_s, *(predict(found, n, n / replica_ranks) for n in MODELLED)
                checks.append([phase, role, f"`{' + '.join(found)}`", *(_ms(time, 2) for time in times)])
        columns = ["Measured", "Predicted", *(f"Modelled at {ranks:,}" for ranks in MODELLED)]
        return [
            f"Modelled, not measured: replicas of {replica_ranks:,} ranks.",
            table(["Phase", "Ranks", *_COUNTS, "busiest process, ms", "roles in turn, ms"], rows),
            f"CPU milliseconds. The run of {label(self.sizes[-1])} is predicted from the others.",
            table(["Phase", "Role", "Terms", *columns], checks),
        ]

    def targets(self, replica_ranks):
        """Each as (target, what was found, whether it holds). None stands for too few runs to say."""
        found = [self._growth()]
        for what, most in (("store requests", _STEP_REQUESTS), ("store bytes", _STEP_BYTES)):
            each, idle = (
                max(
                    (count / (replicas + 1) for _, replicas, count in self.points(phase, "counts", what)),
                    default=0,
                )
                for phase in ("step", "idle")
            )
            text = f"{each:,.1f}, and {idle:,.1f} a second by the clock (measured)"
            found.append(
                (
                    f"At most {most:,} {what} per step for each replica or spare",
                    text,
                    each <= most if self.runs else None,
                )
            )
        for phase, most_s in _BUSIEST_S.items():
            target = f"The busiest process needs under {most_s:g} s for a {phase} at {MODELLED[0]:,} ranks"
            if self.is_possible:
                role, spent_s = max(
                    self.cpu_s(phase, MODELLED[0], replica_ranks).items(), key=lambda item: item[1]
                )
                found.append((target, f"{spent_s:.2g} s, {role} (modelled)", spent_s < most_s))
            else:
                found.append((target, f"needs {fitting.LEAST_SIZES} sizes", None))
        return found

    def _growth(self):
        target = "No count grows faster than N log N"
        if len({size.ranks for size in self.sizes}) < 2:
            return target, "needs two sizes", None
        # A job grows by replicas. Between sizes with unlike replicas, a count per replica would seem to leap.
        pairs = [
            pair for pair in combinations(self.sizes, 2) if pair[0].replica_nodes == pair[1].replica_nodes
        ]
        few, many = max(pairs, key=lambda pair: pair[1].replicas, default=(self.sizes[0], self.sizes[-1]))
        first, last = self.sizes.index(few), self.sizes.index(many)
        allowed = many.ranks * math.log(many.ranks) / (few.ranks * math.log(few.ranks))

        def noise(what):
            return few.nodes * (100 if what.endswith("bytes") else 1)

        growth = {
            f"{what} in {phase}": points[last][2] / max(points[first][2], noise(what))
            for phase in self.phases
            for what in _COUNTS
            if (points := self.points(phase, "counts", what))
        }
        ranked = sorted(growth, key=growth.get, reverse=True)
        over = [name for name in ranked if growth[name] > allowed * _GROWTH_SLACK]
        worst = "; ".join(f"{name} {growth[name]:.1f}x" for name in over or ranked[:1])
        return (
            target,
            f"{few.ranks:,} to {many.ranks:,} ranks allows {allowed:.1f}x: {worst} (measured)",
            not over,
        )


def _terms(phase, role):
    """In a step, a process within a replica handles nothing for each rank of the job.

    Its time does rise with their number here, but only since all of them share the machine's few cores.
    """
    is_within = phase == "step" and role in (
        "first rank",
        "replica's rank 0",
        "other rank",
        "replica's stores",
    )
    return ("replica_ranks", "replicas", "replicas^2") if is_within else fitting.TERMS


def verdicts(targets):
    words = {True: "met", False: "**missed**", None: "not judged"}
    return table(["Target", "Found", "Verdict"], [[name, found, words[met]] for name, found, met in targets])


def _number(value, digits=15):
    value = float(f"{value:.{digits}g}")
    return f"{value:,.0f}" if value >= 10 else f"{round(value, 1):g}"


def _ms(seconds, digits=15):
    return _number(seconds * 1000, digits)
