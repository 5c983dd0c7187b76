"""Gives `mithril plan` the fitted coefficients, and brings the page that quotes it up to date."""

import json
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.rig import report

REPOSITORY = Path(__file__).parents[2]
COSTS, PAGE = "mithril_ckpt/fleet/protocol_costs.py", "docs/reference/fleet-model.md"
_STRATEGIES = {
    "storage": "Rollback from storage",
    "memory": "Restart from memory",
    "fencing": "Replica fencing",
}


def costs_source(model):
    lines = [
        '"""CPU seconds of each role, by term. `python -m benchmarks.rig --write` writes this file."""',
        "",
        f"MOST_RANKS_MEASURED = {model.sizes[-1].ranks}",
        "CPU_SECONDS: dict[str, dict[str, dict[str, float]]] = {",
    ]
    for phase in ("step", "recovery"):
        roles = [f'        "{role}": {json.dumps(found)},' for role, found in model.cpu_fits(phase).items()]
        lines += [f'    "{phase}": {{', *roles, "    },"]
    return "\n".join([*lines, "}", ""])


def publish(model, replica_ranks, machine):
    (REPOSITORY / COSTS).write_text(costs_source(model))
    page = (REPOSITORY / PAGE).read_text()
    rows = [row for line in re.findall(r"^mithril plan (.*--repair-s.*)$", page, re.M) for row in _rows(line)]
    page = re.sub(r"(^\| \d.*\n)+", "".join(rows), page, count=1, flags=re.M)
    sizes = "; ".join(map(report.label, model.sizes))
    parts = [
        f"Fitted to runs of {sizes}. Between replicas: {model.runs[0]['link']}. Machine: {machine}.",
        report.verdicts(model.targets(replica_ranks)),
        *model.tables(replica_ranks),
    ]
    block = "\n\n".join(["<!-- rig -->", *parts, "<!-- end -->"])
    (REPOSITORY / PAGE).write_text(re.sub(r"<!-- rig -->.*<!-- end -->", lambda _: block, page, flags=re.S))


def _rows(options):
    command = [sys.executable, "-m", "mithril_ckpt", "plan", *options.split(), "--json"]
    found = json.loads(subprocess.run(command, cwd=REPOSITORY, check=True, stdout=subprocess.PIPE).stdout)
    gpus = found["fleet"]["gpus"]
    return [
        f"| {gpus:,} | {_STRATEGIES[outcome['strategy']]} | {outcome['shares']['goodput']:.1%} "
        f"| {outcome['goodput_with_spares']:.1%} | {outcome['gpu_hours_lost'] / 1e6:,.2f} "
        f"| {outcome['save_every_steps']} | {outcome['storage_every_steps']} |\n"
        for outcome in found["outcomes"]
    ]
