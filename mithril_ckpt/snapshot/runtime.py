"""Every question that the copy code asks torch about accelerators. Tests put a double in its place."""

from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any

import torch

from mithril_ckpt.snapshot.copy_plan import Located, Table, locate

# Streams and events are classes of each accelerator's own torch module.
Stream = Any
Event = Any
Pairs = Iterable[tuple[torch.Tensor, torch.Tensor]]


class Runtime:
    driver_library = "libcuda.so.1"

    def kernel_ptx(self) -> bytes:
        return resources.files(__package__).joinpath("pack.ptx").read_bytes()

    def visible_devices(self) -> list[torch.device]:
        kind = torch.accelerator.current_accelerator(check_available=True)
        return [torch.device(kind.type, i) for i in range(torch.accelerator.device_count())] if kind else []

    def locate(self, tensors: Sequence[torch.Tensor], rows: Table | None = None) -> Located:
        return locate(tensors, rows)

    def device_of(self, tensor: torch.Tensor) -> torch.device:
        return tensor.device

    def is_cuda(self, device: torch.device) -> bool:
        """ROCm builds call their devices "cuda" too."""
        return device.type == "cuda" and torch.version.hip is None

    def current_stream(self, device: torch.device) -> Stream:
        """None for a device without streams, whose copies then block."""
        module = torch.get_device_module(device)
        return module.current_stream(device) if hasattr(module, "stream") else None

    def new_stream(self, device: torch.device) -> Stream:
        module = torch.get_device_module(device)
        return module.Stream(device) if hasattr(module, "stream") else None

    def copy(self, device: torch.device, pairs: Pairs, stream: Stream) -> None:
        """Enqueue each (target, source) on `stream`."""
        if stream is None:
            for target, source in pairs:
                target.copy_(source)
            return
        with torch.get_device_module(device).stream(stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)

    def record(self, device: torch.device, stream: Stream) -> Event:
        module = torch.get_device_module(device)
        # A blocking event sleeps where the default one spins.
        event = module.Event(blocking=True) if device.type == "cuda" else module.Event()
        event.record(stream)
        return event

    def contiguous(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.contiguous()

    def release_cache(self) -> None:
        """Give the driver back the memory that torch holds and no tensor uses."""
        torch.cuda.empty_cache()

    def to_device(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        return tensor.to(device, copy=True)

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.cpu()
