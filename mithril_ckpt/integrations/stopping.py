"""Ends a framework's training loop on SIGTERM or SIGUSR1: at one step on all ranks, with that step stored.

The loop is left by SystemExit and not through the framework's own stop flag, after which the framework would
load the best weights, the script would publish them, and the scheduler would see a success.
"""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from mithril_ckpt.checkpointer import Checkpointer, world_of
from mithril_ckpt.errors import warn
from mithril_ckpt.integrations.loader_workers import workers_ignoring

EXIT_STATUS = 128 + signal.SIGTERM


class Stopper(ExitStack):
    """Owns the preemption signals from `listen` until it is closed. All ranks make the same calls.

    Args:
        any_rank: The framework's collective for "is this true on any rank?".
        extra_signal: One more signal to stop on.
    """

    def __init__(
        self, checkpointer: Checkpointer, any_rank: Callable[[bool], bool], extra_signal: int | None = None
    ) -> None:
        super().__init__()
        self._checkpointer, self._any_rank, self._pid = checkpointer, any_rank, os.getpid()
        self._preemption = world_of(checkpointer).preemption
        self._signals = {signal.SIGTERM, signal.SIGUSR1, extra_signal or signal.SIGTERM}
        self._set_aside: dict[int, Any] = {}
        self._asked_step = 0
        self._received: set[int] = set()
        self._on_main_thread = threading.current_thread() is threading.main_thread()
        if self._on_main_thread:
            self.enter_context(workers_ignoring(self._signals))
        else:
            warn(
                "Python delivers signals only to the main thread, and training runs on another. So SIGTERM "
                "will not save the step in progress, and a restart will resume from the last saved step."
            )

    def listen(self, step: int) -> None:
        """Call this once `step` is restored. Until then there is nothing to lose, so a signal may kill."""
        if self._set_aside or not self._on_main_thread:
            return
        self._preemption.release()  # So that `should_stop` puts its handlers in front of ours.
        # The script's handlers wait until the step is stored, because many of them exit.
        self._set_aside = {number: signal.signal(number, self._note) for number in self._signals}
        self.push(self._hand_back)
        self._asked_step = step
        self._checkpointer.should_stop(step)  # If this is true, it is true at the next step as well.

    def is_due(self, step: int) -> bool:
        """Whether to save `step` and call `finish`. Ask wherever the loop could be resumed from."""
        if not self._set_aside or step == self._asked_step:
            return False
        self._asked_step = step
        # `should_stop` misses the extra signal, and one that came just before its first call.
        if self._received and not self._checkpointer.stats()["stop_signals"]:
            received = set(self._received)
            signal.raise_signal(signal.SIGUSR1)
            self._received = received
        return self._checkpointer.should_stop(step)

    def was_signalled(self, number: int | None = None) -> bool:
        """On any rank. For the end of training, where no next step is left for the ranks to agree on."""
        received = bool(self._received) if number is None else number in self._received
        return bool(self._set_aside) and self._any_rank(received)

    def earlier_handler(self, number: int) -> Any:
        """What `listen` set aside."""
        return self._set_aside[number]

    def forget(self, number: int) -> None:
        """This signal has been acted on, so its earlier handler is not to be called."""
        self._received.discard(number)

    def finish(self, step: int) -> None:
        """Returns once the newest saved step is durable. The caller then exits with `EXIT_STATUS`."""
        self._checkpointer.close()
        self._any_rank(True)  # A launcher kills the other ranks when the first one exits.
        if self._received:
            names = " and ".join(signal.Signals(number).name for number in sorted(self._received))
            warn(f"{names}: training stopped at step {step}, which is stored. Start the job again to go on.")

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A forked child, such as a pool's, which its parent ends this way.
            self._restore_handlers()
            signal.raise_signal(number)
        else:
            self._received.add(number)

    def _hand_back(self, kind: type[BaseException] | None, *_: object) -> None:
        self._preemption.release()  # Or its handlers would swallow a signal that comes after training.
        for number, handler in self._restore_handlers().items():
            if number in self._received and callable(handler):
                handler(number, None)
        if self._received and kind is None:  # It came after the ranks last asked, and must not be lost.
            raise SystemExit(EXIT_STATUS)

    def _restore_handlers(self) -> dict[int, Any]:
        handlers, self._set_aside = self._set_aside, {}
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        return handlers
