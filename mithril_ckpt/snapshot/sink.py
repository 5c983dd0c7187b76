"""Restores: windows of an image are checked and scattered into tensors in one pass."""

import queue
from collections.abc import Sequence
from contextlib import ExitStack
from operator import methodcaller

import numpy as np
import torch

from mithril_ckpt import _cuda, _native
from mithril_ckpt.errors import CheckpointError, InvalidArgument
from mithril_ckpt.format.byte_runs import Crcs, clip
from mithril_ckpt.snapshot.backends import Transfer, UploadPlan
from mithril_ckpt.snapshot.casting import Cast
from mithril_ckpt.snapshot.copy_plan import Table
from mithril_ckpt.snapshot.devices import Devices
from mithril_ckpt.tiers.shared_memory import Region

# Bytes for an accelerator are checked on their way into one of these pinned buffers, and go up from there
# while the next ones are being read. Pinning the window itself would cost more than this copy.
BOUNCE_BUFFERS = 8
BOUNCE_BYTES = 16 << 20
_CAST_BYTES = 2 << 20  # Converted at a time, so that they are still in the cache for their checksums.
_NO_CRC = np.zeros(1, np.uint32)
_ON_HOST = -1
_THREADS = 1  # For one window. A restore has several in hand, each on the thread that read it.


class _Bounce:
    def __init__(self) -> None:
        self.memory = memoryview(b"")
        self.pin: _cuda.Pin | None = None
        self.uploads: list[tuple[torch.device, Transfer]] = []


class TensorSink:
    """Writes into contiguous tensors on any devices, behind the work on the creator's current streams."""

    def __init__(self, given: Sequence[torch.Tensor | Cast], devices: Devices) -> None:
        self._casts = {number: one for number, one in enumerate(given) if isinstance(one, Cast)}
        targets = [one.tensor if isinstance(one, Cast) else one for one in given]
        located = devices.runtime.locate(targets)
        if not located.contiguous.all():
            raise InvalidArgument("A sink's targets must be contiguous.")
        self._targets, self._devices = list(targets), devices
        self._addresses = located.addresses
        self._table = np.stack((self._addresses, located.sizes), axis=1)
        self._as_saved = self._table.copy()  # With no address for a cast, whose runs are then only checked.
        self._is_cast = np.zeros(len(targets), bool)
        for number, cast in self._casts.items():
            self._as_saved[number] = 0, cast.tensor.numel() * cast.saved.itemsize
            self._is_cast[number] = True
        self._sizes = self._as_saved[:, 1]
        groups = devices.split(targets, located)
        self._streams = {device: devices.runtime.current_stream(device) for device in groups}
        self._places = np.full(len(targets), _ON_HOST)
        for place, (device, indexes) in enumerate(groups.items()):
            self._places[indexes] = place
            devices.prepare(device)
        self._failure: str | None = None
        self._bounces: queue.SimpleQueue[_Bounce] = queue.SimpleQueue()
        for _ in range(BOUNCE_BUFFERS):
            self._bounces.put(_Bounce())

    def scatter(
        self, window: memoryview, window_start: int, runs: Table, block_bytes: int, crcs: Crcs
    ) -> list[int]:
        """Copy `runs` out of `window`, and return the image's indexes of the bad blocks that they touch.

        `window` holds whole blocks from image position `window_start`, and may be reused on return. `runs`
        has rows (target, offset in it, image position, nbytes), sorted by position; they may overlap. `crcs`
        covers the whole image. The bytes of bad blocks are written too. Several threads may call at once.
        """
        runs, crcs = np.ascontiguousarray(runs, np.int64), np.ascontiguousarray(crcs, np.uint32)
        if not crcs.flags.aligned:
            crcs = crcs.copy()
        try:
            scatter = self._scatter_and_cast if self._casts else self._scatter
            return scatter(window, window_start, runs.reshape(-1, 4), block_bytes, crcs)
        except ValueError as error:
            raise InvalidArgument(
                f"Cannot restore from image bytes {window_start} to {window_start + window.nbytes}: {error}."
            ) from error

    def finish(self) -> None:
        """Wait until every byte is in its tensor, and free the pinned buffers."""
        with ExitStack() as stack:
            for _ in range(BOUNCE_BUFFERS):
                self._settle(self._bounces.get())
                stack.callback(self._bounces.put, _Bounce())
        if self._failure:
            raise CheckpointError(self._failure)

    def _scatter_and_cast(
        self, window: memoryview, window_start: int, runs: Table, block_bytes: int, crcs: Crcs
    ) -> list[int]:
        window = window.cast("B")
        self._check(runs, window_start, len(window), block_bytes)
        is_cast, bad = self._is_cast[runs[:, 0]], set()
        if not is_cast.all():
            bad.update(self._scatter(window, window_start, runs[~is_cast], block_bytes, crcs))
            runs = runs[is_cast]
        part_bytes = max(block_bytes, _CAST_BYTES - _CAST_BYTES % block_bytes)
        for at in range(0, len(window), part_bytes):
            bad.update(self._cast(window[at : at + part_bytes], window_start + at, runs, block_bytes, crcs))
        return sorted(bad)

    def _cast(self, part: memoryview, start: int, runs: Table, block_bytes: int, crcs: Crcs) -> list[int]:
        """The check comes last, so it also catches a slot that was reused while it was being converted."""
        runs, origin = clip(runs, start, start + len(part)), _native.address(part) - start
        numbers = set(runs[:, 0].tolist())
        overflowed = [
            number for number in numbers if self._convert(number, runs[runs[:, 0] == number], origin)
        ]
        bad = _native.scatter(part, start, block_bytes, crcs, runs, self._as_saved, _THREADS)
        if overflowed and bad:  # Only the good blocks count, and those will not come again.
            for at in range(0, len(part), block_bytes):
                if (start + at) // block_bytes not in bad:
                    bad += self._cast(part[at : at + block_bytes], start + at, runs, block_bytes, crcs)
        else:
            for number in overflowed:
                self._casts[number].overflowed = True
        return bad

    def _convert(self, number: int, runs: Table, origin: int) -> bool:
        """One target's runs, from an image that would begin at the address `origin`. True on an overflow."""
        cast, place = self._casts[number], self._places[number]
        old, new = cast.saved.itemsize, cast.tensor.element_size()
        if (runs[:, 1:] % old).any():
            raise ValueError("a run splits an element")
        _, offset, first, nbytes = runs[0].tolist()
        if len(runs) == 1 and place == _ON_HOST:
            destination = int(self._addresses[number]) + offset // old * new
            return cast.convert(origin + first, destination, nbytes // old)
        # A shard's rows are many and short, so all that they span is converted in one call, and then copied.
        count = (int((runs[:, 2] + runs[:, 3]).max()) - first) // old
        runs[:, 2] -= first
        runs[:, 1:] = runs[:, 1:] // old * new
        bounce = self._bounces.get()
        try:
            self._make_ready(bounce, count * new)
            converted = bounce.memory[: count * new]
            overflowed = cast.convert(origin + first, _native.address(converted), count)
            if place == _ON_HOST:
                _native.scatter(converted, 0, len(converted), _NO_CRC, runs, self._table, _THREADS)
            else:
                self._upload(list(self._streams)[place], runs, bounce)
        finally:
            self._bounces.put(bounce)
        return overflowed

    def _scatter(
        self, window: memoryview, window_start: int, runs: Table, block_bytes: int, crcs: Crcs
    ) -> list[int]:
        if not self._streams:
            return _native.scatter(window, window_start, block_bytes, crcs, runs, self._table, _THREADS)
        window = window.cast("B")
        self._check(runs, window_start, len(window), block_bytes)
        part_bytes = max(block_bytes, BOUNCE_BYTES - BOUNCE_BYTES % block_bytes)
        bad = []
        for at in range(0, len(window), part_bytes):
            part, start = window[at : at + part_bytes], window_start + at
            clipped = clip(runs, start, start + len(part))
            if not len(clipped):
                continue
            target, offset, position, nbytes = clipped.T
            places = self._places[target]
            bounce = self._bounces.get()
            try:
                self._make_ready(bounce, len(part))
                bounced = _native.address(bounce.memory) + position - start
                destinations = np.where(places == _ON_HOST, self._addresses[target] + offset, bounced)
                table = np.stack((destinations, nbytes), axis=1)
                direct = np.stack((np.arange(len(table)), 0 * offset, position, nbytes), axis=1)
                bad += _native.scatter(part, start, block_bytes, crcs, direct, table, _THREADS)
                position -= start
                for place, device in enumerate(self._streams):
                    if len(own := clipped[places == place]):
                        self._upload(device, own, bounce)
            finally:
                self._bounces.put(bounce)
        return bad

    def _check(self, runs: Table, start: int, window_bytes: int, block_bytes: int) -> None:
        target, offset, position, nbytes = runs.T
        if block_bytes < 1 or start % block_bytes or window_bytes % block_bytes:
            raise ValueError("the window is not a whole number of blocks")
        if ((target < 0) | (target >= len(self._sizes))).any():
            raise ValueError("a run names no target")
        if ((offset < 0) | (nbytes < 0) | (nbytes > self._sizes[target] - offset)).any():
            raise ValueError("a run lies outside its target")
        outside = (position < start) | (nbytes > start + window_bytes - position)
        if outside.any() or (np.diff(position, prepend=start) < 0).any():
            raise ValueError("a run is out of order or lies outside the window")

    def _make_ready(self, bounce: _Bounce, nbytes: int) -> None:
        self._settle(bounce)
        if len(bounce.memory) < nbytes:
            region = Region.allocate(nbytes + -nbytes % (2 << 20))
            bounce.memory = region.view
            region.close()
            bounce.pin = self._devices.pin(bounce.memory, self._streams)

    def _upload(self, device: torch.device, runs: Table, bounce: _Bounce) -> None:
        plan = UploadPlan(self._targets, self._addresses, runs)
        upload = methodcaller("upload", plan, bounce.memory, self._streams[device])
        bounce.uploads.append((device, self._devices.start(device, upload)))

    def _settle(self, bounce: _Bounce) -> None:
        while bounce.uploads:
            device, transfer = bounce.uploads.pop()
            try:
                transfer.wait()
            except RuntimeError as error:
                self._failure = (
                    f"Copying restored bytes to {device} failed: {error}. The state is partly written and "
                    "the checkpoint is untouched. Check the device, then restore again."
                )
                self._devices.distrust(device, error)
