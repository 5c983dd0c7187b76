"""Copies, checksums and parity on the host. Long calls release the GIL; a malformed plan raises ValueError.

Tables are C-contiguous int64 arrays. Addresses in them are trusted; everything else is checked.
"""

from typing import Any, TypeAlias, final

from _typeshed import ReadableBuffer, WriteableBuffer
from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any] | ReadableBuffer

LAYOUT_MAX_DIMS: int

@final
class Gather:
    """A running gather. Dropping it waits for it."""

    def done(self) -> bool: ...
    def wait(self, threads: int = 0, /) -> None:
        """Wait, then let go of the buffers. With `threads`, finish it on that many, this one included."""

@final
class Mapping:
    """A shared mapping, aligned for huge pages and hidden from forked children. Its last view ends it."""

    def __new__(cls, fd: int, nbytes: int, writable: bool, /) -> Mapping: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def advise(self, advice: int, start: int, stop: int, /) -> int:
        """Call madvise; return its errno, or 0."""

def crc32c(data: _Array, value: int = 0) -> int:
    """The CRC32C of `data`, continuing from `value`."""

def verify(window: _Array, block_bytes: int, crcs: _Array, /) -> list[int]:
    """The blocks of `window` that differ from `crcs` (little-endian uint32), found on the calling thread."""

def are_equal(one: _Array, other: _Array, /) -> bool:
    """Whether they have the same bytes. It stops at the first difference."""

def add_scaled(target: WriteableBuffer, source: _Array, factor: int, /) -> None:
    """target ^= factor * source, byte by byte in GF(2^8) with the polynomial 0x11d.

    Raises ValueError if the lengths differ, the buffers overlap or `factor` is not from 0 to 255.
    """

def gather(
    image: WriteableBuffer,
    start: int,
    stop: int,
    block_bytes: int,
    crcs: _Array | None,
    runs: _Array,
    layouts: _Array,
    workers: int,
    keep: object = None,
    after: Gather | None = None,
    gates: tuple[object, ...] = (),
    limits: _Array | None = None,
    flags: _Array | None = None,
) -> Gather:
    """Start filling image[start:stop] and its `crcs` on `workers` pool threads (0: when waited for).

    `runs` has rows (address, position, nbytes); address 0 marks bytes that `after` or a device behind one of
    the `gates` puts there. Other bytes become zero. With `crcs=None`, it only copies the runs.
    `layouts` has a `struct layout` per strided run. `keep` is held until the gather has ended.
    `limits` has a row (item_bytes, least) per run, as for `reaches`, and must not change meanwhile. A run's
    byte in `flags` is set to 1 if it reaches its limit, and is otherwise left alone.
    """

def reaches(data: _Array, item_bytes: int, least: int, /) -> bool:
    """Whether a float of that size has bits, less the sign, of at least `least`. Size 0 finds nothing.

    For one-byte floats, a `least` above 127 is the one byte to find.
    """

def scatter(
    window: _Array, start: int, block_bytes: int, crcs: _Array, runs: _Array, targets: _Array, threads: int, /
) -> list[int]:
    """Copy out of `window`, which begins at image position `start`; return the bad blocks that were read.

    `runs` has rows (target, offset, position, nbytes) and `targets` has rows (address, nbytes). Runs for a
    target at address 0 are only checked. `crcs` and the result count blocks from the start of the image.
    """

def describe(tensors: tuple[object, ...], kind: type, table: _Array, /) -> bytes | None:
    """Fill a row (address, nbytes, contiguous, DLPack device type << 32 | index) per tensor of type `kind`.

    The result is equal for equal dtypes, shapes and strides. It is None if `kind` has no DLPack exchange
    table, or that cannot describe one of the tensors.
    """

def kernels() -> list[str]:
    """The instruction sets that this CPU can use, best first."""

def kernel(name: str | None = None, /) -> str:
    """The instruction set in use, after switching to `name` if it is given."""

def address(memory: _Array, /) -> int: ...
def prefer_node(memory: _Array, node: int, /) -> int:
    """Ask for pages not yet allocated to come from a NUMA node. Returns 0, or the errno of `mbind`."""

def memory_file(name: str, nbytes: int, /) -> int:
    """The descriptor of a new memfd, whose size is sealed."""

def open_process(pid: int, /) -> int:
    """A pidfd, which becomes readable when the process has ended."""
