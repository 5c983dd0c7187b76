"""How commands name a step, and what each tier holds of one. No torch."""

from typing import Annotated

import typer

from mithril_ckpt.errors import InvalidArgument
from mithril_ckpt.format.pieces import MAX_STEP, SnapshotId
from mithril_ckpt.restore.sources import Sources
from mithril_ckpt.tiers.tier import ReadableTier
from mithril_ckpt.wire.messages import TierName

StepOption = Annotated[
    str | None, typer.Option(metavar="N|PIN", help="A step's number or a pin's name; by default the newest.")
]
EpochOption = Annotated[int | None, typer.Option(min=1, help="The epoch, to reach a superseded step.")]


def parse_step(text: str | None) -> int | str | None:
    """A pin's name is never a number, so the two cannot be confused."""
    if text is None or not text.isdecimal():
        return text
    if len(text) > len(str(MAX_STEP)):
        raise InvalidArgument(f"{text[:40]} is too large to be a step")
    return int(text)


def identity(snapshot: SnapshotId) -> dict[str, int]:
    return {"step": snapshot.step, "epoch": snapshot.epoch, "generation": snapshot.generation}


def node_tiers(sources: Sources, run: str) -> list[tuple[TierName, ReadableTier]]:
    """Every memory and local tier within reach, cheapest first."""
    return [pair for holder in sources.holders() for pair in sources.tiers(holder, run)]
