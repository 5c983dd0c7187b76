"""`mithril agents`, `mithril agent` and `mithril wait`."""

import signal
import sys
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mithril_ckpt.admin.wait import wait_until_stored
from mithril_ckpt.admin.wording import size
from mithril_ckpt.cli.arguments import JsonOption
from mithril_ckpt.cli.output import print_json
from mithril_ckpt.errors import warn
from mithril_ckpt.options import seconds
from mithril_ckpt.storage import locations, mistyped_roots
from mithril_ckpt.wire import local_agents
from mithril_ckpt.wire.agent_start import take_over


def agents(as_json: JsonOption = False) -> None:
    """List this machine's agents."""
    found = local_agents.agents()
    if as_json:
        fields = ("pid", "node", "root", "held_bytes", "trainers")
        print_json([{field: getattr(agent, field) for field in fields} for agent in found])
    elif not found:
        print("No agent is running.")
    else:
        table = Table("pid", "node", "root", "memory", "trainers", box=None)
        for agent in found:
            cells = agent.pid, agent.node, agent.root, size(agent.held_bytes), agent.trainers
            table.add_row(*(Text(str(cell), overflow="fold") for cell in cells))
        Console().print(table)


def agent(root: Annotated[str, typer.Argument(help="The run's root, as the trainers give it.")]) -> None:
    """Run this node's agent in the foreground, as a sidecar or a service.

    It stays when trainers close, and takes over from an agent that a trainer has started. On SIGTERM it
    pushes what it holds to the durable tiers, and exits.
    """
    # Until it serves, it holds nothing. Without a handler, a container's first process would get no signal.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    from mithril_ckpt.agent.daemon import serve

    address = local_agents.Address.of(_checked_url(root), local_agents.node_name())
    listener = take_over(address, lambda: _tell("waiting for the running agent to store what it holds"))
    print(f"agent of node {address.node} for {address.root}", flush=True)
    serve(listener, resident=True)


def wait(
    root: Annotated[
        str | None, typer.Argument(metavar="[ROOT]", help="The run's root; by default every run.")
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="The longest wait; by default 600 s without progress."),
    ] = None,
) -> None:
    """Return when this machine's agents have stored what they hold in the root.

    Run it after the trainers, before the container or the job step ends. It ignores SIGTERM and SIGUSR1.
    """
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    timeout_s = None if timeout is None else seconds(timeout, "--timeout")
    wait_until_stored(None if root is None else _checked_url(root), timeout_s, _tell)


def _checked_url(root: str) -> str:
    """These commands have no credentials with which to see if a URL that looks wrong holds a run."""
    url = locations.canonical(root)
    if not url.startswith("/") and (flaw := mistyped_roots.in_url(url)):
        warn(f"The root {flaw}")
    return url


def _tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
