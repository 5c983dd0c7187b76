"""Copies tensors into an image, with a checksum per block.

Host tensors are copied and summed in one pass by the native threads. Accelerators write straight into the
image, and the same threads follow behind them, zeroing the padding and summing what has landed. The pass
that sums a tensor also tests it against its limit, if the batch has limits.
"""

import math
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from operator import methodcaller

import numpy as np
import torch

from mithril_ckpt import _cuda, _native
from mithril_ckpt.errors import CheckpointWarning, InvalidArgument, SnapshotDropped
from mithril_ckpt.format.byte_runs import Crcs
from mithril_ckpt.snapshot.backends import AT_ONCE, Transfer, hold_back
from mithril_ckpt.snapshot.copy_plan import NO_LAYOUTS, Batch, CopyPlan, Located, Table, make_plan
from mithril_ckpt.snapshot.devices import Devices
from mithril_ckpt.snapshot.pinner import Pinner
from mithril_ckpt.snapshot.runtime import Runtime
from mithril_ckpt.snapshot.sink import TensorSink

_MAX_DEFAULT_THREADS = 16  # About where a socket's memory bandwidth runs out.
_MAX_THREADS = 256


class Copy:
    """A batch on its way into an image. Every method may be called again, and from several threads."""

    def __init__(
        self,
        host: _native.Gather,
        threads: int,
        devices: Devices,
        transfers: dict[torch.device, Transfer],
        checksums: _native.Gather | Callable[[], _native.Gather],
    ) -> None:
        self._host, self._threads, self._devices, self._transfers = host, threads, devices, transfers
        self._checksums = checksums
        self.on_device = bool(transfers)  # Some of it comes from an accelerator.
        self._lock = threading.Lock()

    def done(self) -> bool:
        """Whether every source has been read, so that `guard` has nothing to wait for. It never blocks."""
        return self._host.done() and all(transfer.done() for transfer in self._transfers.values())

    def guard(self) -> None:
        """After this, writes by this thread and its current streams cannot reach the copy.

        It finishes the host tensors' copy, and enqueues the rest of an accelerator's, for which the stream
        waits and not the host.
        """
        self._host.wait(self._threads)
        for device, transfer in self._transfers.items():
            hold_back(self._devices.runtime.current_stream(device), transfer)

    def drain(self) -> None:
        """Wait for the parts that `torch.cuda.synchronize()` did not find enqueued. Safe during a capture."""
        for transfer in self._transfers.values():
            if isinstance(transfer, _cuda.Transfer):
                with suppress(RuntimeError):  # `wait` reports it.
                    transfer.wait()

    def wait(self) -> None:
        """Return when the bytes and checksums have landed. Even if it raises, nothing is still writing."""
        failure = self.wait_for_sources()
        with self._lock:
            if callable(self._checksums):
                self._checksums = self._checksums()
            checksums = self._checksums
        checksums.wait()
        if failure:
            raise SnapshotDropped(failure)

    def wait_for_sources(self) -> str | None:
        """Blocks until every tensor has been read. If a device failed, gives the message for that."""
        self._host.wait()
        failure = None
        for device, transfer in self._transfers.items():
            try:
                transfer.wait()
            except RuntimeError as error:
                failure = (
                    f"Copying the state from {device} failed: {error}. This step is not saved; earlier ones "
                    "are untouched. Check the device, then save again."
                )
                self._devices.distrust(device, error)
        return failure


class Copier:
    """Copies batches into slots, and makes sinks for the way back. Owns the slots' pins and the backends.

    `start` and `sink` order their work behind the caller's current streams, so the training thread calls
    them. Any thread may wait for a `Copy`.

    With `stream_ordered`, a foreground copy from an accelerator makes the current stream wait instead of the
    host, as `tensor.clone()` would: a write from another stream must first wait for that stream.
    """

    def __init__(
        self, threads: int | None = None, *, stream_ordered: bool = False, runtime: Runtime | None = None
    ) -> None:
        self.threads = default_threads() if threads is None else _checked_threads(str(threads), "threads")
        self._stream_ordered = stream_ordered
        self._devices = Devices(runtime or Runtime())
        self._pinner = Pinner(self._devices)
        self._bytes_per_s = _background_bytes_per_s()

    def pin(self, memory: memoryview, devices: Iterable[torch.device]) -> None:
        """Begin to let GPUs among `devices` write to a slot directly. `unpin` it before unmapping.

        Call it again, while no copy into the slot runs, to have a failure tried again.
        """
        if device := next(filter(self._devices.runtime.is_cuda, devices), None):
            self._pinner.add(memory, device)

    def unpin(self, memory: memoryview) -> None:
        self._pinner.remove(memory)

    def gpus_in_use(self) -> list[torch.device]:
        """Those that it has copied from or to."""
        return list(filter(self._devices.runtime.is_cuda, self._devices.in_use()))

    def numa_node(self, devices: Iterable[torch.device]) -> int | None:
        """The node that all the GPUs among `devices` are attached to, if there is one."""
        nodes = {self._devices.numa_node(device) for device in set(devices)} - {None}
        return nodes.pop() if len(nodes) == 1 else None

    def start(
        self, batch: Batch, memory: memoryview, block_bytes: int, crcs: Crcs, *, background: bool
    ) -> Copy:
        """Fill the batch's range of `memory`, and its blocks' entries in `crcs`, which covers the image.

        The tensors may change once this returns or, with `background`, once `guard` or `wait` has.
        """
        gather = partial(_native.gather, memory, batch.start, batch.stop, block_bytes)
        summing = partial(gather, limits=batch.limits, flags=batch.flags)
        located = self._devices.runtime.locate(batch.tensors, batch.rows)
        if not np.array_equal(located.sizes, batch.sizes):
            raise InvalidArgument("A tensor changed size while it was being saved. Resize it before save().")
        groups = self._devices.split(batch.tensors, located)
        # In the background, half the cores are left to training.
        workers = max(1, self.threads // 2) if background else self.threads
        if not groups:
            plan = make_plan(batch.tensors, located, batch.offsets)
            host = _copy_from_host(summing, plan, crcs, workers if background else 0)
            copy = Copy(host, self.threads, self._devices, {}, host)
        else:
            transfers = {}
            on_host = np.ones(len(batch.tensors), bool)
            rate = self._bytes_per_s if background else AT_ONCE
            self._pinner.finish(memory)
            for device, indexes in groups.items():
                on_host[indexes] = False
                self._devices.prepare(device)
                stream = self._devices.runtime.current_stream(device)
                download = methodcaller("download", _plan_for(batch, located, indexes), memory, stream, rate)
                transfers[device] = self._devices.start(device, download)
            plan = _plan_for(batch, located, np.flatnonzero(on_host))
            host = _copy_from_host(gather, plan, None, workers if background else 0)
            # Runs without a source address: their bytes are in the image already, and are only summed.
            landed = np.stack((0 * batch.sizes, batch.offsets, batch.sizes), axis=1, dtype=np.int64)
            checksum = partial(summing, crcs, landed, NO_LAYOUTS, workers, after=host)
            gates = tuple(transfer.gate() for transfer in transfers.values())
            checksums = checksum if None in gates else checksum(gates=gates)
            copy = Copy(host, self.threads, self._devices, transfers, checksums)
        if not background:
            copy.guard()
            if not self._stream_ordered and (failure := copy.wait_for_sources()):
                raise SnapshotDropped(failure)
        return copy

    def sink(self, targets: Sequence[torch.Tensor]) -> TensorSink:
        return TensorSink(targets, self._devices)

    def close(self) -> None:
        """Unpin every slot and free device memory. Wait for running copies first."""
        self._pinner.close()
        self._devices.close()


def _plan_for(batch: Batch, located: Located, indexes: Table) -> CopyPlan:
    tensors = [batch.tensors[index] for index in indexes.tolist()]
    return make_plan(tensors, located.select(indexes), batch.offsets[indexes])


def _copy_from_host(
    gather: Callable[..., _native.Gather], plan: CopyPlan, crcs: Crcs | None, workers: int
) -> _native.Gather:
    # Without workers the copy ends before `start` returns, so nothing can swap a storage under it.
    return gather(crcs, plan.runs, plan.layouts, workers, plan.storages() if workers else plan)


def default_threads() -> int:
    """MITHRIL_COPY_THREADS, or this rank's share of the cores that it may run on."""
    if setting := os.environ.get("MITHRIL_COPY_THREADS"):
        return _checked_threads(setting, "MITHRIL_COPY_THREADS")
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    share = len(os.sched_getaffinity(0)) // max(1, int(ranks) if ranks.isdecimal() else 1)
    return max(1, min(share, _MAX_DEFAULT_THREADS))


def _checked_threads(text: str, name: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _MAX_THREADS:
        raise InvalidArgument(f"{name} is {text!r}. Set it to a whole number from 1 to {_MAX_THREADS}.")
    return int(text)


def _background_bytes_per_s() -> float:
    setting = os.environ.get("MITHRIL_COPY_BYTES_PER_S", "").strip() or math.inf
    with suppress(ValueError):
        if float(setting) >= 1:
            return float(setting)
    raise InvalidArgument(
        f"MITHRIL_COPY_BYTES_PER_S is {setting!r}. Set it to a number such as 20e9, or unset it for no cap."
    )


def describe_copy_paths(runtime: Runtime | None = None) -> dict[str, str]:
    """A label and a line of text for the host and for each accelerator, whose self-check it runs."""
    runtime = runtime or Runtime()
    _background_bytes_per_s()  # A bad value would stop a job.
    report = {"host copy": f"{_native.kernel()} with CRC32C, threads: {default_threads()}"}
    visible = runtime.visible_devices()
    if not visible:
        report["accelerators"] = "none that torch can use"
    for device in visible:
        devices = Devices(runtime)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", CheckpointWarning)  # The description carries the reason.
                text = devices.backend(device).description
            node = devices.numa_node(device)
            report[str(device)] = text if node is None else f"{text}, NUMA node {node}"
        except RuntimeError as error:
            report[str(device)] = f"unusable: {error}"
        finally:
            devices.close()
    return report
