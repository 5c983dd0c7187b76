"""The commands, and how their errors reach the terminal."""

import sys
import warnings
from typing import Annotated

import typer

from mithril_ckpt.cli import agents, bench, convert, demo, health, maintenance, plan, reading, replicas
from mithril_ckpt.errors import CheckpointError, InvalidArgument

app = typer.Typer(
    help="Checkpoints in host memory, peer RAM, NVMe and object storage.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"mithril {version('mithril-ckpt')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Typer takes the program's own options from a callback."""


app.command()(demo.demo)
app.command()(health.doctor)
app.command()(health.status)
app.command()(health.report)
app.command()(reading.ls)
app.command()(reading.inspect)
app.command()(reading.verify)
app.command()(maintenance.pin)
app.command()(maintenance.unpin)
app.command()(maintenance.flush)
app.command()(maintenance.rollback)
app.command()(maintenance.gc)
app.command()(convert.export)
app.command("import")(convert.import_)
app.command(context_settings=replicas.RUN_SETTINGS)(replicas.run)
app.command()(replicas.store)
app.command()(agents.agents)
app.command()(agents.agent)
app.command()(agents.wait)
app.command()(plan.plan)
app.command()(bench.bench)


def main() -> None:
    """Exits with 0 on success, 2 when the command line is wrong, and 1 on any other failure."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="mithril")
    except CheckpointError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidArgument) else 1)
