"""`mithril ls`."""

from typing import Annotated, Any

import typer

from mithril_ckpt.admin.listing import list_steps
from mithril_ckpt.cli import output
from mithril_ckpt.cli.arguments import JsonOption, LocalDirs, RootArgument, StorageOptions, open_sources
from mithril_ckpt.restore.catalog import Catalog


def ls(
    root: RootArgument,
    show_all: Annotated[bool, typer.Option("--all", help="Also list steps that are not whole.")] = False,
    local_dir: LocalDirs = None,
    storage_option: StorageOptions = None,
    as_json: JsonOption = False,
) -> None:
    """List a run's steps, oldest first, with their tiers and pins."""
    catalog = Catalog.survey(open_sources(root, storage_option, local_dir))
    steps = list_steps(catalog, show_all=show_all)
    if as_json:
        output.print_json(steps)
    elif not steps:
        output.say(
            f"{catalog.root.where} is a run with no whole step within reach; try --local-dir or --all."
        )
    else:
        output.print_table(("step", "epoch", "status", "tiers", "ranks", "size", "pins"), map(_row, steps))


def _row(step: dict[str, Any]) -> list[object]:
    epoch = f"{step['epoch']} (generation {step['generation']})" if step["generation"] else step["epoch"]
    size = output.size(step["bytes"]) if step["bytes"] else ""
    tiers, pins = ", ".join(step["tiers"]), ", ".join(step["pins"])
    return [step["step"], epoch, step["status"], tiers, step["ranks"] or "", size, pins]
