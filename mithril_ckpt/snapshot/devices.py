"""Chooses the backend for each accelerator, falls back when the native one fails, and pins memory."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from mithril_ckpt import _cuda
from mithril_ckpt.errors import CheckpointError, InvalidArgument, warn
from mithril_ckpt.snapshot.backends import CopyBackend, NativeBackend, TorchBackend, Transfer
from mithril_ckpt.snapshot.copy_plan import HOST, Located, Table
from mithril_ckpt.snapshot.runtime import Runtime
from mithril_ckpt.snapshot.self_check import self_check

T = TypeVar("T")

# Device memory per GPU. It is also how much of an overlapped copy is on the stream at a time.
STAGING_BYTES = 32 << 20
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_FULL = (_cuda.DeviceFull, torch.OutOfMemoryError)


class Devices:
    """Owns each device's driver and backend. Thread-safe. No driver is touched until a tensor needs it."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._lock = threading.RLock()
        self._drivers: dict[torch.device, _cuda.Device] = {}
        self._backends: dict[torch.device, CopyBackend] = {}
        self._uses_while_full: dict[torch.device, int] = {}
        self._warned_of_pinning = False

    def split(self, tensors: Sequence[torch.Tensor], located: Located) -> dict[torch.device, Table]:
        """The indexes of the tensors on each accelerator. The rest are in host memory, or empty."""
        places = np.where(located.sizes > 0, located.places, HOST)
        groups = (np.flatnonzero(places == place) for place in set(places[places != HOST].tolist()))
        return {self.runtime.device_of(tensors[int(group[0])]): group for group in groups}

    def backend(self, device: torch.device) -> CopyBackend:
        with self._lock:
            if device not in self._backends:
                self._backends[device] = self._choose_backend(device)
            return self._backends[device]

    def in_use(self) -> list[torch.device]:
        with self._lock:
            return list(self._backends)

    def prepare(self, device: torch.device) -> None:
        """Before a save or a restore, on its thread: run the self-check, or see if a full card has room."""
        with self._lock:
            if device in self._uses_while_full:
                uses = self._uses_while_full[device] = self._uses_while_full[device] + 1
                if uses.bit_count() == 1:  # Ever more rarely, since a try empties torch's cache.
                    del self._backends[device]
            self.backend(device)

    def start(self, device: torch.device, enqueue: Callable[[CopyBackend], Transfer]) -> Transfer:
        """Enqueue on the device's backend; if the driver refuses, enqueue it all again through torch."""
        try:
            try:
                return enqueue(self.backend(device))
            except _cuda.DriverError as error:
                self.distrust(device, error)
                return enqueue(self.backend(device))
        except RuntimeError as error:
            raise CheckpointError(
                f"Cannot copy between {device} and host memory: {error}. Earlier checkpoints are untouched. "
                "Check the device, then restart the process."
            ) from error

    def distrust(self, device: torch.device, error: Exception) -> None:
        """Stop using the native backend on this device."""
        with self._lock:
            if isinstance(self._backends.get(device), NativeBackend):
                self._backends[device] = self._fall_back(device, error)

    def pin(self, memory: memoryview, devices: Iterable[torch.device]) -> _cuda.Pin | None:
        """One registration serves all GPUs. It lasts until the result is dropped."""
        device = next(filter(self.runtime.is_cuda, devices), None)
        if device is None or not memory.nbytes:
            return None
        try:
            return self._with_room(lambda: self.driver(device).pin(memory))
        except _cuda.DriverError as error:
            if not self._warned_of_pinning:
                self._warned_of_pinning = True
                warn(
                    f"Cannot pin host memory for {device}: {error}. Copies stay correct, but are slower and "
                    "block training. Check the free memory of the node and the card, and the kernel's log."
                )
            return None

    def numa_node(self, device: torch.device) -> int | None:
        if not self.runtime.is_cuda(device):
            return None
        try:
            node = int((_PCI_DEVICES / self.driver(device).bus_id().lower() / "numa_node").read_text())
        except (OSError, ValueError, _cuda.DriverError):
            return None
        return node if node >= 0 else None

    def close(self) -> None:
        """A device's stream and staging buffer go once its last transfer and pin have."""
        with self._lock:
            self._backends.clear()
            self._drivers.clear()
            self._uses_while_full.clear()

    def driver(self, device: torch.device) -> _cuda.Device:
        with self._lock:
            if device not in self._drivers:
                self._drivers[device] = _cuda.Device(self.runtime.driver_library, device.index or 0)
            return self._drivers[device]

    def _with_room(self, allocate: Callable[[], T]) -> T:
        """After a training step, torch's cache often holds all of the card that tensors do not."""
        try:
            return allocate()
        except _cuda.DeviceFull:
            self.runtime.release_cache()
        return allocate()

    def _choose_backend(self, device: torch.device) -> CopyBackend:
        if not self.runtime.is_cuda(device):
            return TorchBackend(self.runtime, device, "not an NVIDIA GPU")
        if not _native_path_is_wanted():
            return TorchBackend(self.runtime, device, "MITHRIL_CUDA=0")
        try:
            backend = self._with_room(lambda: self._native_backend(device))
        except RuntimeError as error:
            return self._fall_back(device, error)
        self._uses_while_full.pop(device, None)
        return backend

    def _native_backend(self, device: torch.device) -> CopyBackend:
        # Not the driver that pins: if this one fails, its memory is freed at once.
        driver = _cuda.Device(self.runtime.driver_library, device.index or 0)
        driver.prepare(self.runtime.kernel_ptx(), STAGING_BYTES)

        def checked(*, batched: bool) -> CopyBackend:
            backend = NativeBackend(driver, batched=batched)
            self_check(backend, driver, self.runtime, device)
            return backend

        if not driver.can_batch():
            return checked(batched=False)
        try:
            return checked(batched=True)
        except _FULL:
            raise
        except RuntimeError as error:
            backend = checked(batched=False)
            warn(f"Batched copies failed on {device}: {error}. Using single copies instead.")
            return backend

    def _fall_back(self, device: torch.device, error: Exception) -> CopyBackend:
        if isinstance(error, _FULL):
            if device not in self._uses_while_full:
                self._uses_while_full[device] = 1
                warn(
                    f"{device} is full, so it is copied through torch, which is slower, until there is room. "
                    "The native CUDA path needs about 64 MiB of it."
                )
            return TorchBackend(self.runtime, device, "the card is full")
        self._uses_while_full.pop(device, None)
        warn(
            f"The native CUDA path failed on {device}: {error}. Using torch's copies instead, which are "
            "slower for small tensors. Please report this with the output of `mithril doctor`."
        )
        return TorchBackend(self.runtime, device, str(error))


def _native_path_is_wanted() -> bool:
    setting = os.environ.get("MITHRIL_CUDA", "").strip() or "1"
    if setting not in ("0", "1"):
        raise InvalidArgument(f"MITHRIL_CUDA is {setting!r}. Set it to 0 for torch's copies, or unset it.")
    return setting == "1"
