"""`mithril store`: the meeting place of a cluster's replicas."""

import signal
from typing import Annotated

import typer

from mithril_ckpt.wire.descriptor_limit import raise_descriptor_limit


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
