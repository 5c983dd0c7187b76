"""What an agent takes from the machine: time, memory, storage, and threads, of which it may run out."""

import random
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

from mithril_ckpt.agent import log
from mithril_ckpt.agent.rules.ledger import MIN_BACKLOG_STEPS
from mithril_ckpt.errors import CheckpointError
from mithril_ckpt.threads import background
from mithril_ckpt.tiers.parity import ParityTier
from mithril_ckpt.tiers.root import Root, local_tier
from mithril_ckpt.tiers.shared_memory import Region, require_memory
from mithril_ckpt.wire.local_agents import peer_process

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
    for attempt in count():
        try:
            start_thread(name, target, *args)
            return
        except OutOfThreads as error:
            if not attempt:
                log.warning("%s: %s", name, error)
            time.sleep(_PAUSE_S)


def back_off(failures: int) -> None:
    delay_s = min(_LONGEST_DELAY_S, _FIRST_DELAY_S * 2 ** min(failures - 1, 16))
    time.sleep(delay_s * random.uniform(0.5, 1))


class System:
    """The simulation hands in a subclass."""

    log = log
    min_backlog_steps = MIN_BACKLOG_STEPS
    monotonic = staticmethod(time.monotonic)
    lock = staticmethod(threading.RLock)
    condition = threading.Condition
    start_thread = staticmethod(start_thread)
    start_when_possible = staticmethod(start_when_possible)
    peer_process = staticmethod(peer_process)
    require_memory = staticmethod(require_memory)
    allocate_region = Region.allocate
    grow_region = staticmethod(Region.grown)
    map_region = Region
    root = Root.at_canonical
    parity_tier = ParityTier.among
    local_tier = staticmethod(local_tier)
    disk_usage = staticmethod(shutil.disk_usage)
