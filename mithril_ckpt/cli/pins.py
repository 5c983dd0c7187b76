"""`mithril pin`, `unpin` and `flush`."""

from typing import Annotated

import typer

from mithril_ckpt.admin.flush import flush_step, hint, pin_step
from mithril_ckpt.admin.listing import identity
from mithril_ckpt.cli import output
from mithril_ckpt.cli.arguments import (
    EpochOption,
    JsonOption,
    LocalDirs,
    RootArgument,
    StepOption,
    StorageOptions,
    open_sources,
    parse_step,
)
from mithril_ckpt.format import paths

NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The pin's name: any text but a number.")]


def pin(
    root: RootArgument,
    step: Annotated[str, typer.Argument(metavar="STEP", help="A step's number, or another pin's name.")],
    name: NameArgument,
    epoch: EpochOption = None,
    local_dir: LocalDirs = None,
    storage_option: StorageOptions = None,
    as_json: JsonOption = False,
) -> None:
    """Name a step, copy it to the root if it is not there, and exempt it from retention."""
    paths.pin(name)
    with output.progress_bar("pinning") as advance:
        sources = open_sources(root, storage_option, local_dir)
        snapshot = pin_step(sources, parse_step(step), epoch, name, advance)
    if as_json:
        output.print_json({"name": name, **identity(snapshot)})
    else:
        output.say(f"Pinned {snapshot} as {name}")


def unpin(
    root: RootArgument, name: NameArgument, storage_option: StorageOptions = None, as_json: JsonOption = False
) -> None:
    """Remove a pin, which leaves its step to retention again."""
    open_sources(root, storage_option).root.unpin(name)
    if as_json:
        output.print_json({"name": name})
    else:
        output.say(f"Removed the pin {name}")


def flush(
    root: RootArgument,
    step: StepOption = None,
    epoch: EpochOption = None,
    local_dir: LocalDirs = None,
    storage_option: StorageOptions = None,
    as_json: JsonOption = False,
) -> None:
    """Copy a step from this machine's memory or local tier to the root.

    For a step that is spread over several machines, run it on each of them with the same --step.
    """
    sources, wanted = open_sources(root, storage_option, local_dir), parse_step(step)
    with output.progress_bar("flushing") as advance:
        snapshot, copied, newer = flush_step(sources, wanted, epoch, advance)
    if as_json:
        return output.print_json({**identity(snapshot), "copied": copied, "newer_partial_steps": newer})
    where = sources.root.where
    output.say(f"Copied {snapshot} to {where}" if copied else f"{where} has {snapshot} already")
    if newer:
        output.say(hint(newer[-1]))
