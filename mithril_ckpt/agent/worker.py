"""A thread that takes one kind of task from the ledger, and retries with backoff for as long as it fails."""

import random
import time
from collections.abc import Callable

from mithril_ckpt.agent.agent import Agent, log
from mithril_ckpt.agent.threads import needing_threads
from mithril_ckpt.errors import CheckpointError
from mithril_ckpt.threads import background
from mithril_ckpt.wire.messages import TierName

Task = Callable[[], None]
_FIRST_DELAY_S = 0.02
_LONGEST_DELAY_S = 2.0


def back_off(failures: int) -> None:
    delay_s = min(_LONGEST_DELAY_S, _FIRST_DELAY_S * 2 ** min(failures - 1, 16))
    time.sleep(delay_s * random.uniform(0.5, 1))


class Worker:
    """`pick` runs under the agent's lock and changes nothing; the task that it returns runs without."""

    def __init__(self, agent: Agent, tier: TierName, activity: str, pick: Callable[[], Task | None]) -> None:
        self._agent, self._tier, self._activity, self._pick = agent, tier, activity, pick
        self._running = False
        background(f"{tier} {activity}", self._run)

    def is_idle(self) -> bool:
        return not self._running and self._pick() is None

    def _run(self) -> None:
        agent = self._agent
        while True:
            with agent.changed:
                while (task := self._pick()) is None:
                    agent.changed.wait()
                self._running = True
            failure = None
            try:
                with needing_threads():
                    task()
            except Exception as error:
                if not isinstance(error, CheckpointError):
                    log.exception("unexpected failure")
                failure = error
            with agent.change():
                self._running = False
                failures = agent.report(self._tier, self._activity, failure)
            if failures:
                back_off(failures)
