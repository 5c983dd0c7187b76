"""`mithril demo`."""

import typer

from mithril_ckpt.demo import restarts


def demo() -> None:
    """Kill a small training run and resume it: from memory, from storage, and on a warm spare."""
    if not restarts.show_all():
        raise typer.Exit(1)
