"""The commands, and how their errors reach the terminal."""

import sys
import warnings
from typing import Annotated

import typer

from mithril_ckpt.cli import agents, bench, convert, health, maintenance, plan, reading, replicas
from mithril_ckpt.demo import restarts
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


_VERSION = typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")


@app.callback()
def _options(version: Annotated[bool, _VERSION] = False) -> None:
    """Typer takes the program's own options from a callback."""


def demo() -> None:
    """Kill a small training run and resume it: from memory, from storage, and on a warm spare."""
    raise typer.Exit(0 if restarts.show_all() else 1)


for _command in (  # In the order of --help.
    *(demo, health.doctor, health.status, health.report, reading.ls, reading.inspect, reading.verify),
    *(maintenance.pin, maintenance.unpin, maintenance.flush, maintenance.rollback, maintenance.gc),
    *(convert.cp, convert.export, convert.import_, replicas.run, replicas.store),
    *(agents.agents, agents.agent, agents.wait, plan.plan, bench.bench),
):
    # Everything after the name of `run`'s script is the script's, even what looks like one of our options.
    _settings = {"allow_interspersed_args": _command is not replicas.run}
    app.command(_command.__name__.rstrip("_"), context_settings=_settings)(_command)


def main() -> None:
    """Exits with 0 on success, 2 when the command line is wrong, and 1 on any other failure."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="mithril")
    except CheckpointError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidArgument) else 1)
