"""Copies between a GPU and host memory, through a CUDA driver that is loaded at run time.

Streams are raw handles. Tables are as in `_native`. No call holds the GIL while it is in the driver.
"""

from typing import final

import numpy as np
from numpy.typing import NDArray

class DriverError(RuntimeError): ...

class DeviceFull(DriverError):
    """The driver is out of memory."""

@final
class Pin:
    """Keeps memory mapped and page-locked, for all devices, until it is dropped."""

@final
class Transfer:
    """Work on a device's side stream, and the thread that feeds it there. Dropping it waits for it."""

    def done(self) -> bool: ...
    def gate(self) -> object:
        """What `_native.gather` needs to follow a download as it lands."""

    def guard(self, stream: int, /) -> None:
        """Enqueue whatever is left, and order later work on `stream` after it."""

    def wait(self) -> None:
        """Enqueue whatever is left and wait, then let go of the memory and of `keep`."""

@final
class Device:
    def __new__(cls, library: str, ordinal: int, /) -> Device: ...
    def bus_id(self) -> str: ...
    def can_batch(self) -> bool: ...
    def pin(self, memory: memoryview, /) -> Pin: ...
    def prepare(self, ptx: bytes, staging_bytes: int, /) -> None:
        """Create the side stream and the staging buffer, and load the kernel. Transfers need this."""

    def transfer(
        self,
        memory: memoryview,
        runs: NDArray[np.int64],
        layouts: NDArray[np.int64],
        after: int,
        upload: bool,
        batched: bool,
        pin_bytes: int,
        bytes_per_s: float,
        keep: object,
    ) -> Transfer:
        """Copy `runs` (address, position, nbytes) behind the stream `after`. On error, nothing runs on.

        With `bytes_per_s` 0 everything is enqueued at once; otherwise a part at a time, no faster than that.
        No copy crosses a multiple of `pin_bytes` in `memory`. A download may overwrite the padding between
        runs that are less than 64 bytes apart.
        """
