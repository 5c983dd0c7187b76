import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from mithril_ckpt.cli.plan import plan
from mithril_ckpt.fleet.planning import Fleet, Job, policies
from mithril_ckpt.fleet.protocol import protocol_times

PAGE = Path(__file__).parents[2] / "docs/reference/fleet-model.md"
NAMES = {"storage": "Rollback from storage", "memory": "Restart from memory", "fencing": "Replica fencing"}


def run(arguments):
    app = typer.Typer()
    app.command()(plan)
    return CliRunner().invoke(app, shlex.split(arguments), env={"COLUMNS": "200"})


def rows(arguments):
    found = json.loads(run(f"{arguments} --json").stdout)
    return [
        f"| {found['fleet']['gpus']:,} | {NAMES[outcome['strategy']]} | {outcome['shares']['goodput']:.1%} "
        f"| {outcome['goodput_with_spares']:.1%} | {outcome['gpu_hours_lost'] / 1e6:,.2f} "
        f"| {outcome['save_every_steps']} | {outcome['storage_every_steps']} |"
        for outcome in found["outcomes"]
    ]


def test_the_table_in_the_docs_is_what_its_commands_give():
    page = PAGE.read_text()
    commands = re.findall(r"^mithril plan (.*--repair-s.*)$", page, re.MULTILINE)
    assert len(commands) == 3
    assert re.findall(r"^\| \d.*", page, re.MULTILINE) == [row for line in commands for row in rows(line)]


def test_the_defaults_in_the_docs_are_the_models():
    stated = dict(re.findall(r"^\| `--([\w-]+)` \| ([\d,.]+) \|", PAGE.read_text(), re.MULTILINE))
    found = json.loads(run("--json").stdout)
    used = found["fleet"] | found["job"]
    assert len(stated) > 10
    assert {name: float(value.replace(",", "")) for name, value in stated.items()} == {
        name: used[name.replace("-", "_")] for name in stated
    }


def test_a_tiny_fleet_is_repeatable_by_seed():
    tiny = "--gpus 1 --mtbi-s 20 --days 0.01 --state-gb 0.01 --step-s 0.05 --detect-s 0.2 --restart-s 3"
    first = run(tiny).stdout
    assert "A model, not a measurement" in first and "Restart from memory" in first
    assert "fencing" not in first and "Protocol" not in first
    assert run(tiny).stdout == first != run(f"{tiny} --seed 1").stdout


def test_the_protocols_times_are_shown_for_the_size_asked_for():
    times, options = protocol_times(4096, 64), "--gpus 4096 --replica-gpus 64"
    assert json.loads(run(f"{options} --json").stdout)["outcomes"][-1]["protocol"] == vars(times)
    assert re.search(rf"Protocol, per step\W+{times.step_s:.3g} s", run(options).stdout)


def test_suggested_intervals_follow_daly_and_the_bandwidth():
    fleet = Fleet(gpus=1000, mtbi_s=10_000, storage_gb_s=1, host_gb_s=1e9)
    blocking = Job(replica_gpus=100, state_gb=50, step_s=1, save_overhead_s=0, blocking_storage=True)
    assert policies(fleet, blocking)["storage"].storage.every_steps == 967
    background = policies(fleet, Job(replica_gpus=100, state_gb=500, step_s=1))
    assert background["storage"].storage.every_steps == 500
    assert background["memory"].memory.every_steps == 45
    assert background["memory"].storage.every_steps == 12 * 45


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("--gpus 0", "--gpus is 0"),
        ("--step-s nan", "--step-s is nan"),
        ("--days inf", "--days is inf"),
        ("--restart-s -1", "--restart-s is -1"),
        ("--interruptions 0", "--interruptions is 0"),
        ("--wide-share 2", "--wide-share is 2"),
        ("--gpus 8 --replica-gpus 16", "--replica-gpus is 16"),
        ("--interruptions 5 --mtbi-s 5", "only one of"),
    ],
)
def test_a_bad_option_is_named(arguments, named):
    result = run(arguments)
    assert result.exit_code == 2 and named in re.sub(r"\x1b\[[\d;]*m", "", result.output)


def test_the_command_imports_no_torch():
    code = "import sys, mithril_ckpt.cli.plan; assert not {'torch', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
