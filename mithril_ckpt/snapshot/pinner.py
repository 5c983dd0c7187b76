"""Pins slots in the background, so that a save waits at most for the one that it writes.

Pinning takes about 0.1 s for each GB, and the driver may hold up the trainer's launches meanwhile. So a slot
is pinned in parts, and the thread rests after each for as long as that took.
"""

import threading
import time
from dataclasses import dataclass, field

import torch

from mithril_ckpt import _cuda, _native
from mithril_ckpt.snapshot import backends
from mithril_ckpt.snapshot.devices import Devices
from mithril_ckpt.threads import background


@dataclass
class _Slot:
    device: torch.device
    unpinned: list[memoryview]  # Its parts, in order.
    pins: list[_cuda.Pin] = field(default_factory=list)
    refused: bool = False  # The thread or `finish` failed, so the thread leaves it alone.
    given_up: bool = False  # `finish` failed.
    asked_again: int = 0


class Pinner:
    """Owns the slots' pins, and a thread while some are missing. One other thread at a time may call it."""

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._lock = threading.Lock()  # Held to change a slot, and while a part is being pinned.
        self._slots: dict[int, _Slot] = {}
        self._thread: threading.Thread | None = None
        self._working = False

    def add(self, memory: memoryview, device: torch.device) -> None:
        """Slots are pinned in the order in which they were added. One that failed gets ever rarer tries."""
        if slot := self._slots.get(address := _native.address(memory)):
            if slot.given_up:
                slot.asked_again += 1
                slot.given_up = slot.asked_again.bit_count() > 1
            return
        size = backends.PIN_BYTES
        parts = [memory[at : at + size] for at in range(0, len(memory), size)]
        with self._lock:
            self._slots[address] = _Slot(device, parts)
            if not self._working:
                self._thread, self._working = background("mithril pin", self._work), True

    def finish(self, memory: memoryview) -> None:
        """Pin what the thread has not, or warn. The slot's pins then stay the same until the next `add`."""
        slot = self._slots.get(_native.address(memory))
        if slot and slot.unpinned and not slot.given_up:
            with self._lock:
                slot.refused = slot.given_up = True
                while slot.unpinned and (pin := self._devices.pin(slot.unpinned[0], [slot.device])):
                    slot.pins.append(pin)
                    del slot.unpinned[0]
                slot.given_up = bool(slot.unpinned)

    def remove(self, memory: memoryview) -> None:
        with self._lock:
            self._slots.pop(_native.address(memory), None)

    def close(self) -> None:
        with self._lock:
            self._slots.clear()
        if self._thread:
            self._thread.join()

    def _work(self) -> None:
        while (took_s := self._pin_a_part()) is not None:
            time.sleep(took_s)

    def _pin_a_part(self) -> float | None:
        with self._lock:
            slot = next((slot for slot in self._slots.values() if slot.unpinned and not slot.refused), None)
            if slot is None:
                self._working = False
                return None
            started_s = time.monotonic()
            try:
                slot.pins.append(self._devices.driver(slot.device).pin(slot.unpinned[0]))
                del slot.unpinned[0]
            except _cuda.DriverError:
                slot.refused = True  # Only the training thread may empty torch's cache to make room.
            return time.monotonic() - started_s
