"""Starting threads in a process that may be at its limit of them. An agent must outlast that."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mithril_ckpt.agent.agent import log
from mithril_ckpt.errors import CheckpointError
from mithril_ckpt.threads import background

_PAUSE_S = 0.1


class OutOfThreads(CheckpointError):
    pass


@contextmanager
def needing_threads() -> Iterator[None]:
    """Gives a thread that cannot start, a library's too, an error that the agent's callers handle."""
    try:
        yield
    except RuntimeError as error:
        if "can't start new thread" not in str(error):
            raise
        raise OutOfThreads(
            "the agent cannot start a thread. Raise `ulimit -u` and `ulimit -v`, or the container's limit "
            "on processes."
        ) from None


def background_when_possible(name: str, target: Callable[..., object], *args: object) -> None:
    """For a thread that nobody would ask for again. This may block, so call it without any lock."""
    said = False
    while True:
        try:
            with needing_threads():
                background(name, target, *args)
            return
        except OutOfThreads as error:
            if not said:
                log.warning("%s: %s", name, error)
            said = True
            time.sleep(_PAUSE_S)
