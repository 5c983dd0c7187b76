"""One rank's links to the same rank of the other replicas: at most one for each generation."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch

from mithril_ckpt.recovery.averaging import Exchange, device_for
from mithril_ckpt.recovery.incarnation import Incarnation
from mithril_ckpt.recovery.rules.membership import View


class Links:
    """Owns the newest exchange, and those that have yet to end. It belongs to the training thread."""

    def __init__(self, parameters: Callable[[], Sequence[torch.Tensor]]) -> None:
        self._parameters = parameters
        self._exchanges: list[Exchange] = []

    @property
    def newest(self) -> Exchange:
        return self._exchanges[-1]

    @property
    def device(self) -> torch.device:
        return device_for(self._parameters())

    def open(
        self,
        incarnation: Incarnation,
        opening: View,
        before_wait: Callable[[Future[Any]], None] = lambda _: None,
    ) -> Exchange:
        """Begin to connect. The last link must have been abandoned."""
        monitor = incarnation.monitor

        def wait(future: Future[Any]) -> bool:
            incarnation.mark()
            before_wait(future)
            return monitor.wait_for(future, opening.generation)

        earlier = [exchange for exchange in self._exchanges if not exchange.ended()]
        scope = f"exchange/{opening.generation}/{incarnation.me[1]}"
        exchange = Exchange(
            lambda: incarnation.open_store(scope, reuse=not earlier).raw,
            opening.index_of(incarnation.name),
            len(opening.seats),
            self.device,
            wait,
            partial(monitor.has_left, opening.generation),
            earlier,
            [parameter for parameter in self._parameters() if parameter.requires_grad],
        )
        self._exchanges = [*earlier, exchange]
        return exchange

    def abandon(self) -> None:
        for exchange in self._exchanges[-1:]:
            exchange.abandon()

    def close(self) -> None:
        for exchange in self._exchanges:
            exchange.close()
