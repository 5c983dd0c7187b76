"""`mithril bench`: measure the engine on this machine, beside its peers and the bare limits."""

import os
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from mithril_ckpt.bench import chart, runner, tables
from mithril_ckpt.bench.results import BenchReport, RowResult
from mithril_ckpt.bench.settings import DEFAULT_ROWS, GPT2_BYTES, BenchSettings
from mithril_ckpt.cli.arguments import StorageOptions, parse_size, parse_storage_options
from mithril_ckpt.cli.output import print_table, say
from mithril_ckpt.cli.signals import stopping_cleanly
from mithril_ckpt.errors import InvalidArgument


def bench(
    root: Annotated[
        str, typer.Argument(metavar="ROOT", help="A folder on the disk to measure; a new subfolder is used.")
    ] = ".",
    size: Annotated[
        str | None,
        typer.Option(help="The state of all ranks, such as 500MB; by default GPT-2 small's 1.49GB."),
    ] = None,
    mix: Annotated[
        str,
        typer.Option(help="gpt2 (a model and AdamW, 592 tensors), small (4 KiB each) or large (8 tensors)."),
    ] = "gpt2",
    ranks: Annotated[int, typer.Option(help="Processes that share the state and this machine.")] = 1,
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    rows: Annotated[
        str, typer.Option(help="What to measure, with commas between. parity runs only if it is named.")
    ] = ", ".join(DEFAULT_ROWS),
    repeats: Annotated[int, typer.Option(help="Samples of each figure; quick ones get more.")] = 5,
    saves: Annotated[int, typer.Option(help="Saves over which memory must stay flat.")] = 1000,
    remote: Annotated[
        str | None, typer.Option(metavar="URL", help="For the remote row, such as s3://bucket/scratch.")
    ] = None,
    storage_options: StorageOptions = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write every sample to this file.")] = None,
    chart_file: Annotated[Path | None, typer.Option("--chart", help="Draw a .png, .svg or .pdf.")] = None,
) -> None:
    """Time saves and restores beside other checkpointers and this machine's bare limits."""
    chosen = tuple(row.strip() for row in rows.split(","))
    size_bytes = GPT2_BYTES if size is None else parse_size(size, "--size")
    settings = BenchSettings(size_bytes, mix, ranks, device, chosen, repeats, saves)
    for path in filter(None, (json_file, chart_file)):
        if path.is_dir() or not os.access(path if path.exists() else f"{path.parent}/", os.W_OK):
            raise InvalidArgument(
                f"cannot write {path}. Name a file in a folder that exists and is writable."
            )
    if chart_file:
        chart.check_possible(chart_file)
    options = parse_storage_options(storage_options)
    report, started_s = BenchReport(settings, runner.describe_machine()), time.monotonic()
    say(", ".join(f"{name}: {value}" for name, value in report.machine.items()))
    with stopping_cleanly(), closing(runner.run(settings, root, remote, options)) as outcomes:
        for outcome in outcomes:
            report.outcomes.append(outcome)
            report.seconds = time.monotonic() - started_s
            print_outcome(outcome)
            if json_file:  # After every row, so that a later failure loses nothing.
                json_file.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    if chart_file:
        chart.draw(report, chart_file)
    checks = [check for comparison in report.comparisons() for check in comparison.checks]
    print(f"\n{sum(check.met for check in checks)} of {len(checks)} targets met, in {report.seconds:.0f} s.")


def print_outcome(outcome: RowResult) -> None:
    for comparison in outcome.comparisons:
        print(f"\n{comparison.title}")
        headings, *rows = tables.table(comparison)
        print_table(headings, rows)
        for check in comparison.checks:
            say(f"  {tables.verdict(check)}")
    for reason in outcome.skipped:
        say(f"  skipped in the {outcome.row} row: {reason}")
    sys.stdout.flush()
