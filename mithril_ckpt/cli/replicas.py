"""`mithril run` and `store`: the processes around a replica group."""

import logging
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from mithril_ckpt.wire.channel import raise_descriptor_limit


def run(
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="The training script.")],
    args: Annotated[list[str] | None, typer.Argument(help="Its arguments.")] = None,
    replicas: Annotated[int, typer.Option(min=1, help="Replicas that train.")] = 2,
    spares: Annotated[int, typer.Option(min=0, help="Warm spares that wait to replace one.")] = 0,
    ranks_per_replica: Annotated[int, typer.Option(min=1, help="Processes in each replica and spare.")] = 1,
    refill: Annotated[bool, typer.Option(help="Start a new spare for each replica or spare lost.")] = True,
    max_restarts: Annotated[
        int, typer.Option(min=0, help="Restarts of the whole job, without progress, before giving up.")
    ] = 3,
) -> None:
    """Run a script that uses ReplicaGroup, with each replica and spare as a node of its own."""
    from mithril_ckpt.recovery.launcher import GroupShape, Launcher, spawner

    logging.basicConfig(format="mithril run: %(message)s")
    raise_descriptor_limit()  # This process serves the store.
    spawn = spawner([sys.executable, "-u", "--", str(script), *(args or [])])
    layout = GroupShape(replicas, spares, ranks_per_replica)
    launcher = Launcher(spawn, layout, refill=refill, max_restarts=max_restarts)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: launcher.stop())
    signal.signal(signal.SIGUSR1, lambda *_: launcher.preempt())
    raise typer.Exit(launcher.run())


def store(
    host: Annotated[
        str, typer.Option(help="The address to listen on; replicas must reach it.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 picks a free one.")] = 29600,
) -> None:
    """Serve the store of one replica group until interrupted.

    It has no authentication, like torchrun's, so keep it on a network that only the job can reach.
    """
    endings = {signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, endings)  # Before any thread starts, so that all inherit it.
    from mithril_ckpt.recovery.store import address_of, serve

    raise_descriptor_limit()  # Each rank holds four connections.
    server = serve(host, port)
    print(f"MITHRIL_STORE={address_of(server)}", flush=True)
    signal.sigwait(endings)
