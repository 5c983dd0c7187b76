"""The receiving end of a peer copy.

One TCP connection is limited by one core, so a large image comes in *stripes*, each on a connection and a
thread of its own. The first comes on the connection that offered the copy, and that one gives the answer.
"""

import secrets
import threading
import time
from collections.abc import Sequence

from mithril_ckpt.errors import Damaged
from mithril_ckpt.format.pieces import Receipt
from mithril_ckpt.tiers.tier import check_window, window_bytes
from mithril_ckpt.wire import messages as m
from mithril_ckpt.wire.bulk import carrier_for
from mithril_ckpt.wire.channel import Channel, ProtocolError

# Long enough for a peer to allocate its slots; a vanished node shows sooner, by keep-alive.
PUSH_TIMEOUT_S = 120.0
LEAST_STRIPE_BYTES = 16 << 20
_WINDOW_BYTES = 1 << 20  # Small enough that received bytes are still in a cache when they are verified.
_LOOK_EVERY_S = 0.1

_Stripe = dict[int, memoryview]  # Windows to fill, by their position in the image.


class Landings:
    """The copies that are arriving at one agent. Any thread may call it."""

    def __init__(self) -> None:
        self._open: dict[str, _Landing] = {}

    def receive(
        self, channel: Channel, offer: m.Push, rooms: Sequence[memoryview | None], crcs: bytes, where: str
    ) -> None:
        """`rooms` has memory for each area, or None for a part that is held. None is written after this."""
        stripes, ticket = _stripes(offer.receipt, rooms, offer.connections), secrets.token_hex(16)
        landing = self._open[ticket] = _Landing(stripes, offer.receipt, crcs, where)
        try:
            held = [number for number, room in enumerate(rooms[1:]) if room is None]
            channel.send(m.Ready(held, [min(stripe) for stripe in stripes[1:]], ticket))
            landing.fill(channel, 0)
            landing.await_others(channel)
        finally:
            del self._open[ticket]
            landing.close()

    def receive_stripe(self, channel: Channel, stripe: m.Stripe) -> None:
        if not (landing := self._open.get(stripe.ticket)):
            raise ProtocolError("a stripe came for a copy that has ended")
        landing.fill(channel, stripe.number)


class _Landing:
    def __init__(self, stripes: list[_Stripe], receipt: Receipt, crcs: bytes, where: str) -> None:
        self._receipt, self._crcs, self._where = receipt, crcs, where
        self._changed = threading.Condition()  # For the fields below.
        self._unclaimed = dict(enumerate(stripes))
        self._filling: set[Channel] = set()
        self._is_cut_short = False
        self._damage = ""

    def fill(self, channel: Channel, number: int) -> None:
        """All is read even after damage, so that the sender gets to hear of that."""
        with self._changed:
            if (stripe := self._unclaimed.pop(number, None)) is None:
                raise ProtocolError(f"stripe {number} is not due")
            self._filling.add(channel)
        is_whole, damage = False, ""
        try:
            windows = carrier_for(channel).receive(stripe.values(), PUSH_TIMEOUT_S)
            for start, window in zip(stripe, windows, strict=True):
                try:
                    check_window(window, start, self._crcs, self._receipt, self._where)
                except Damaged as error:
                    damage = damage or str(error)
            is_whole = True
        finally:
            with self._changed:
                self._filling.remove(channel)
                self._is_cut_short, self._damage = self._is_cut_short or not is_whole, self._damage or damage
                self._changed.notify_all()

    def await_others(self, first: Channel) -> None:
        deadline_s = time.monotonic() + PUSH_TIMEOUT_S
        with self._changed:
            while not self._is_cut_short and (self._filling or self._unclaimed):
                if first.has_hung_up() or (self._unclaimed and time.monotonic() > deadline_s):
                    raise ConnectionResetError("the sender of a copy has gone")
                self._changed.wait(_LOOK_EVERY_S)
            if self._is_cut_short:
                raise ConnectionResetError("a stripe of a copy broke off")
            if self._damage:
                raise Damaged(self._damage)

    def close(self) -> None:
        with self._changed:
            self._unclaimed.clear()
            for channel in self._filling:
                channel.interrupt()
            self._changed.wait_for(lambda: not self._filling)


def _stripes(receipt: Receipt, rooms: Sequence[memoryview | None], most: int) -> list[_Stripe]:
    size = window_bytes(receipt, _WINDOW_BYTES)
    windows = [
        (area.start + at, room[at : min(at + size, area.nbytes)])
        for area, room in zip(receipt.areas, rooms, strict=True)
        if room is not None
        for at in range(0, area.nbytes, size)
    ]
    count = max(1, min(most, len(windows), len(windows) * size // LEAST_STRIPE_BYTES))
    return [dict(windows[len(windows) * n // count : len(windows) * (n + 1) // count]) for n in range(count)]
