"""Chooses the backend for each accelerator, falls back when the native one fails, and pins memory."""

import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch

from mithril_ckpt import _cuda
from mithril_ckpt.errors import CheckpointError, warn
from mithril_ckpt.snapshot.backends import CopyBackend, NativeBackend, TorchBackend, Transfer, self_check
from mithril_ckpt.snapshot.copy_plan import HOST, Located, Table
from mithril_ckpt.snapshot.runtime import Runtime

# Device memory per GPU. It is also the longest copy, and how often the checksum threads hear of progress.
STAGING_BYTES = 32 << 20
_PCI_DEVICES = Path("/sys/bus/pci/devices")


class Devices:
    """Owns each device's driver and backend. Thread-safe. No driver is touched until a tensor needs it."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._lock = threading.RLock()
        self._drivers: dict[torch.device, _cuda.Device] = {}
        self._backends: dict[torch.device, CopyBackend] = {}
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
            return self._driver(device).pin(memory)
        except _cuda.DriverError as error:
            if not self._warned_of_pinning:
                self._warned_of_pinning = True
                warn(
                    f"Cannot pin {memory.nbytes >> 20} MiB for {device}: {error}. Copies stay correct, but "
                    "are slower and block training. Check `ulimit -l` and the node's free memory."
                )
            return None

    def numa_node(self, device: torch.device) -> int | None:
        if not self.runtime.is_cuda(device):
            return None
        try:
            node = int((_PCI_DEVICES / self._driver(device).bus_id().lower() / "numa_node").read_text())
        except (OSError, ValueError, _cuda.DriverError):
            return None
        return node if node >= 0 else None

    def close(self) -> None:
        """A device's stream and staging buffer go once its last transfer and pin have."""
        with self._lock:
            self._backends.clear()
            self._drivers.clear()

    def _driver(self, device: torch.device) -> _cuda.Device:
        with self._lock:
            if device not in self._drivers:
                self._drivers[device] = _cuda.Device(self.runtime.driver_library, device.index or 0)
            return self._drivers[device]

    def _choose_backend(self, device: torch.device) -> CopyBackend:
        if not self.runtime.is_cuda(device):
            return TorchBackend(self.runtime, device, "not an NVIDIA GPU")
        if not (image := self.runtime.kernel_image()):
            warn(
                f"This build has no CUDA kernel, so {device} is copied through torch, which is slower for "
                "small tensors. Reinstall with nvcc on PATH."
            )
            return TorchBackend(self.runtime, device, "the package was built without nvcc")
        try:
            driver = self._driver(device)
            driver.prepare(image, STAGING_BYTES)
            if driver.can_batch():
                try:
                    return self._checked_backend(driver, device, batched=True)
                except RuntimeError as error:
                    backend = self._checked_backend(driver, device, batched=False)
                    warn(f"Batched copies failed on {device}: {error}. Using single copies instead.")
                    return backend
            return self._checked_backend(driver, device, batched=False)
        except RuntimeError as error:
            return self._fall_back(device, error)

    def _checked_backend(self, driver: _cuda.Device, device: torch.device, *, batched: bool) -> CopyBackend:
        backend = NativeBackend(driver, batched=batched)
        self_check(backend, driver, self.runtime, device)
        return backend

    def _fall_back(self, device: torch.device, error: Exception) -> CopyBackend:
        self._drivers.pop(device, None)
        warn(
            f"The native CUDA path failed on {device}: {error}. Using torch's copies instead, which are "
            "slower for small tensors. Please report this with the output of `mithril doctor`."
        )
        return TorchBackend(self.runtime, device, str(error))
