"""Counts what a replica group asks of its store, its agents and its root, and carries that to larger jobs.

A size is REPLICASxNODES, the nodes being those of one replica; add xRANKS for other than 8 ranks a node.
Each job also has a spare. It needs the right to make network and process namespaces.
"""

import argparse
import json
import os
import re
import signal
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks import coordinator
from benchmarks.rig import fitting, publishing, report, sandbox
from benchmarks.rig.job import Size

# Replicas and their size vary apart, or a fit could not tell which a cost follows.
_LADDER = ["4x8", "16x2", "32x1", "4x16", "8x8", "32x2", "16x8", "16x16"]
# In a ring of Gloo's, each rank sends several messages for every replica, at every step.
_MOST_RANKS_TIMES_REPLICAS = 1024


def size(text):
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){1,2}", text) or text.startswith("1x"):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 4x8, with two replicas or more")
    return Size(*map(int, text.split("x")))


def parse(argv):
    parser = argparse.ArgumentParser("python -m benchmarks.rig", description=__doc__)
    add = parser.add_argument
    add("sizes", nargs="*", type=size, help=f"by default {' '.join(_LADDER)}; with --resume, none")
    add("--json", type=Path, default=Path("build/rig.json"), help="written after each size")
    add("--resume", action="store_true", help="keep the runs that the JSON file holds, and add to them")
    add("--link", choices=["gloo", "stand-in"], help="between replicas; by default Gloo if it fits all sizes")
    add("--steps", type=int, default=3, help="steps to average over, 2 or more")
    add("--idle-s", type=float, default=4, help="how long to measure what goes by the clock")
    add("--timeout-s", type=float, default=600, help="the longest wait in a phase")
    add("--replica-ranks", type=int, default=1024, help="of the modelled jobs")
    add("--details", action="store_true", help="name the commonest requests of the largest run")
    add("--write", action="store_true", help=f"refit {publishing.COSTS}, and refresh {publishing.PAGE}")
    arguments = parser.parse_args(argv)
    if arguments.steps < 2 or not 0 < arguments.replica_ranks <= report.MODELLED[0] // 2:
        parser.error(f"give --steps of 2 or more, and --replica-ranks from 1 to {report.MODELLED[0] // 2}")
    return arguments


def _threads_for(size, runs):
    def with_spare(size):
        return size.ranks + size.replica_ranks

    seen = [(Size(*run["size"]), cost["threads"]) for run in runs for cost in run["phases"].values()]
    return max(
        (n / with_spare(s) for s, n in seen if s.node_ranks == size.node_ranks), default=0
    ) * with_spare(size)


def main(argv=None):
    arguments = parse(argv)
    if arguments.resume and not arguments.json.exists():
        sys.exit(f"--resume needs the results in {arguments.json}.")
    runs = json.loads(arguments.json.read_text()) if arguments.resume else []
    sizes = arguments.sizes or ([] if arguments.resume else list(map(size, _LADDER)))
    fits = all(each.ranks * each.replicas <= _MOST_RANKS_TIMES_REPLICAS for each in sizes)
    link = arguments.link or (runs[0]["link"] if runs else "gloo" if fits else "stand-in")
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    for each in sizes:
        print(f"{report.label(each)}:", file=sys.stderr, flush=True)
        if (threads := _threads_for(each, runs)) > sandbox.most_threads():
            cure = "Raise kernel.pid_max, or give the nodes fewer ranks."
            print(f"  left out: it needs about {threads:,.0f} threads. {cure}", file=sys.stderr)
            continue
        options = {name: getattr(arguments, name) for name in ("steps", "idle_s", "timeout_s")}
        started_s, found = time.monotonic(), sandbox.measure(each, real_gloo=link == "gloo", **options)
        run = {"size": list(each), "link": link, "seconds": time.monotonic() - started_s, **found}
        runs = [*(other for other in runs if other["size"] != run["size"]), run]
        arguments.json.write_text(json.dumps(runs, indent=1))
        if run["failure"]:
            break

    runs.sort(key=lambda run: Size(*run["size"]).ranks)
    model, replica_ranks = report.Model(runs), arguments.replica_ranks
    if model.is_possible:
        model.coordinating_s = median(coordinator.measure(report.MODELLED[0])) / report.MODELLED[0]
    parts = report.measured(runs) + (report.details(runs[-1]) if arguments.details else [])
    parts += model.tables(replica_ranks) if model.is_possible else []
    print(*parts, report.verdicts(model.targets(replica_ranks)), sep="\n\n")
    if arguments.write:
        if not model.is_possible:
            sys.exit(f"--write needs {fitting.LEAST_SIZES} sizes with equal nodes.")
        publishing.publish(model, replica_ranks, f"{os.cpu_count()} cores")
    if failures := [f"{report.label(Size(*r['size']))}: {r['failure']}" for r in runs if r["failure"]]:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the job's folder is removed.
    main()
