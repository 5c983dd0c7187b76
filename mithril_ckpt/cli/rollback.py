"""`mithril rollback`."""

from typing import Annotated

import typer

from mithril_ckpt.admin.listing import identity
from mithril_ckpt.admin.rollback import roll_back
from mithril_ckpt.cli import output
from mithril_ckpt.cli.arguments import (
    EpochOption,
    JsonOption,
    LocalDirs,
    RootArgument,
    StorageOptions,
    open_sources,
    parse_step,
)
from mithril_ckpt.restore.catalog import Catalog

_STEPS_NAMED = 10


def rollback(
    root: RootArgument,
    step: Annotated[str, typer.Option(metavar="N|PIN", help="The step to resume from, or a pin's name.")],
    epoch: EpochOption = None,
    local_dir: LocalDirs = None,
    storage_option: StorageOptions = None,
    as_json: JsonOption = False,
) -> None:
    """Have the next start resume from an older step, once. A job that is running stops with Fenced."""
    wanted = parse_step(step)
    catalog = Catalog.survey(open_sources(root, storage_option, local_dir))
    snapshot = catalog.candidates(wanted, epoch)[0]
    total_bytes = sum(receipt.geometry.image_bytes for receipt in catalog.choose(snapshot).receipts)
    with output.progress_bar("storing") as advance:
        superseded = roll_back(catalog, snapshot, lambda nbytes: advance(nbytes, total_bytes))
    if as_json:
        return output.print_json({**identity(snapshot), "superseded": list(map(identity, superseded))})
    output.say(f"The next start resumes from {snapshot}. A job that is still running stops with Fenced.")
    if superseded:
        steps = [str(other.step) for other in superseded]
        listed = ", ".join(steps if len(steps) <= _STEPS_NAMED else ["...", *steps[-_STEPS_NAMED:]])
        output.say(f"Superseded: {listed}. To undo this: {catalog.rollback_command(superseded[-1])}")
