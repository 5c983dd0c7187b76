"""The Zarr store behind `mc.open_zarr`."""

import asyncio
import builtins
from collections.abc import AsyncIterator, Iterable
from typing import Any

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from mithril_ckpt.convert.zarr_layout import ZarrLayout
from mithril_ckpt.integrations.zarr_address import StepAddress


class StepStore(Store):
    """A damaged or missing chunk raises. Were it reported as absent, Zarr would read it as zeros.

    It pickles as its address, and the copy opens the step at its first read.
    """

    supports_writes = False
    supports_deletes = False
    supports_listing = True

    def __init__(self, address: StepAddress, layout: ZarrLayout | None = None) -> None:
        super().__init__(read_only=True)
        self._address, self._opened = address, layout

    def __repr__(self) -> str:
        return str(self._address)

    def __eq__(self, value: object) -> bool:
        return isinstance(value, StepStore) and value._address == self._address

    def __reduce__(self) -> tuple[Any, ...]:
        return StepStore, (self._address,)

    async def _layout(self) -> ZarrLayout:
        self._opened = self._opened or await asyncio.to_thread(self._address.layout)
        return self._opened

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        data = await asyncio.to_thread((await self._layout()).get, key)
        if data is None:
            return None
        if isinstance(byte_range, RangeByteRequest):
            data = data[byte_range.start : byte_range.end]
        elif isinstance(byte_range, OffsetByteRequest):
            data = data[byte_range.offset :]
        elif byte_range is not None:
            data = data[max(0, len(data) - byte_range.suffix) :]
        return prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> builtins.list[Buffer | None]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return (await self._layout()).has(key)

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in (await self._layout()).walk():
            if key.startswith(prefix):
                yield key

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in (await self._layout()).children(prefix):
            yield name
