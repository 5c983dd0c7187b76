"""Starting threads in a process that may be at its limit of them, and pausing them between attempts."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mithril_ckpt.agent import log
from mithril_ckpt.errors import CheckpointError
from mithril_ckpt.threads import background

Task = Callable[[], None]
_PAUSE_S = 0.1
_FIRST_DELAY_S = 0.02
_LONGEST_DELAY_S = 2.0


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


start_thread = needing_threads()(background)


def start_when_possible(name: str, target: Callable[..., object], *args: object) -> None:
    """For a thread that nobody would ask for again. This may block, so call it without any lock."""
    said = False
    while True:
        try:
            start_thread(name, target, *args)
            return
        except OutOfThreads as error:
            if not said:
                log.warning("%s: %s", name, error)
            said = True
            time.sleep(_PAUSE_S)


def back_off(failures: int) -> None:
    delay_s = min(_LONGEST_DELAY_S, _FIRST_DELAY_S * 2 ** min(failures - 1, 16))
    time.sleep(delay_s * random.uniform(0.5, 1))
