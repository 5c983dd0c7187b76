"""The manifest: what one rank's image holds, and where. docs/reference/manifest.md is its specification."""

import sys
from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from mithril_ckpt.errors import Damaged, UnsupportedFormat
from mithril_ckpt.format.boxes import Spread, StoredShape
from mithril_ckpt.format.models import ModelDescription
from mithril_ckpt.format.pieces import MAX_MANIFEST_BYTES, MAX_STEP, Count, Geometry, SharedParts, check_parts
from mithril_ckpt.format.tree import MAX_DEPTH, Node, Part, Path, children, label, show, tag_of

# Only a manifest with shared parts, fingerprints or shards has version 2, so older releases read all others.
VERSION = 2
_SHARDS = "shards"  # In `required`.
# Counts the additions to a version that an older reader may ignore.
REVISION = 1
MAX_ENTRIES = 1 << 22

# "bytes" is no tensor: it holds the payload of a large plain value.
_DTYPES = {
    1: "bytes bool uint8 int8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu "
    "float4_e2m1fn_x2 bits1x8 bits2x4 bits4x2 bits8 "
    + " ".join(f"int{bits} uint{bits}" for bits in range(1, 8)),
    2: "int16 uint16 float16 bfloat16 bits16",
    4: "int32 uint32 float32 complex32 bcomplex32",
    8: "int64 uint64 float64 complex64",
    16: "complex128",
}
ITEM_BYTES = {name: size for size, names in _DTYPES.items() for name in names.split()}

Role = Literal["plain", "buffer", "per_rank", "replicated"]


class Box(Struct, array_like=True, gc=False):
    """A part of a tensor, stored in C order from `position` in the image."""

    offset: StoredShape
    shape: StoredShape
    position: Count


class Fingerprint(Struct, array_like=True, gc=False):
    """Stands for a part of a tensor whose bytes are not stored."""

    offset: StoredShape
    shape: StoredShape
    sums: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]


class Entry(Struct, omit_defaults=True, gc=False):
    """One tensor. Without a `spread` or `shards` it is private to the rank, which stores all of it."""

    path: Annotated[Path, Meta(min_length=1, max_length=MAX_DEPTH + 1)]
    dtype: str
    shape: StoredShape
    boxes: tuple[Box, ...] = ()
    role: Role = "plain"
    device: str = "cpu"
    dtensor: bool = False
    # Optimizer state that was a plain tensor although its parameter was a DTensor.
    local: bool = False
    # An earlier entry with the same memory. An alias has no boxes of its own.
    alias: Count | None = None
    spread: Count | None = None
    # Ranks that hold copies lay their shared entries end to end: this one's start, and the total bytes.
    line: tuple[Count, Count] = (0, 0)
    # The live tensor's dimensions from outermost to innermost, unless it was row-major as its boxes are.
    order: StoredShape = ()
    # Optimizer state whose order was not its parameter's.
    own_order: bool = False
    # Its memory overlapped another entry's, which equal values alone cannot tell.
    overlaps: bool = False
    # In place of boxes, under `FrozenBase(store=False)`: of all that this rank held, shared or not.
    fingerprints: tuple[Fingerprint, ...] | None = None
    # Its boxes were given by offset. Any rank's entry with this path may have more of them.
    shards: bool = False
    # The other ranks that stored some of the shards that this rank held.
    writers: tuple[Count, ...] = ()

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def is_private(self) -> bool:
        return self.spread is None and not self.shards


class Versioned(Struct):
    """The two fields that every release can read in any manifest or record."""

    version: Count
    required: list[str]


class _Blocks(Versioned):
    geometry: Geometry
    crcs: bytes


class _Checksums(_Blocks, kw_only=True):
    parts: SharedParts = ()

    @property
    def nbytes(self) -> int:
        """Of the whole image."""
        return self.geometry.image_bytes + sum(part.nbytes for part in self.parts)


class Manifest(_Checksums, dict=True):
    byte_order: Literal["little", "big"]
    spreads: list[Spread]
    entries: Annotated[list[Entry], Meta(max_length=MAX_ENTRIES)]
    # Parsed on demand: a rank that only supplies boxes is never asked for its values.
    values: Raw
    # With several ranks: a digest per top-level key, and a CRC32C per entry (0 unless it is unmarked).
    outlines: list[Count] = []
    contents: list[Count] = []
    revision: Count = 0
    first_settings: Raw = Raw(b"null")  # The optimizers' settings that the run's script built them with.
    models: Raw = Raw(b"[]")  # In rank 0's: see models.py.

    @cached_property
    def index(self) -> dict[Path, int]:
        return {entry.path: number for number, entry in enumerate(self.entries)}

    @cached_property
    def unstored(self) -> set[Path]:
        """The paths of the tensors that have only fingerprints, and every path that leads to one."""
        entries = self.entries
        found = (
            e.path for e in entries if (e if e.alias is None else entries[e.alias]).fingerprints is not None
        )
        return {path[:depth] for path in found for depth in range(1, len(path) + 1)}

    @cached_property
    def top(self) -> dict[Part, Node]:
        """The node of each top-level key."""
        try:
            tree = msgspec.json.decode(self.values)
        except (ValueError, RecursionError) as error:
            raise _damaged(f"its values cannot be read: {error}") from None
        if tag_of(tree) != "dict":
            raise _damaged("its values are not a dict")
        top = children(tree, ())
        if self.outlines and len(self.outlines) != len(top):
            raise _damaged("it does not have one outline per key")
        return top

    def first_settings_of(self, path: Path, group: int) -> dict[str, Any] | None:
        """Of one parameter group of the optimizer at `path`, if they are on record."""
        groups = self._first_settings.get(label(path), [])
        return groups[group] if group < len(groups) else None

    @cached_property
    def _first_settings(self) -> dict[str, list[dict[str, Any]]]:
        try:
            return msgspec.json.decode(self.first_settings, type=dict[str, list[dict[str, Any]]])
        except (ValueError, RecursionError):  # The state is whole without them.
            return {}

    @cached_property
    def outline_of(self) -> dict[Part, int]:
        return dict(zip(self.top, self.outlines, strict=False))


def _damaged(why: object) -> Damaged:
    return Damaged(f"a manifest is malformed ({why}); use another copy or another step")


def encode_manifest(
    geometry: Geometry,
    crcs: bytes,
    spreads: list[Spread],
    entries: bytes,
    values: bytes,
    outlines: list[int],
    contents: list[int],
    parts: SharedParts = (),
    *,
    has_fingerprints: bool = False,
    has_shards: bool = False,
    first_settings: object = None,
    models: Sequence[ModelDescription] = (),
) -> bytes:
    """`entries` and `values` are JSON already, because the first rarely changes between steps."""
    fields = {
        "version": VERSION if parts or has_fingerprints or has_shards else 1,
        "required": [_SHARDS] if has_shards else [],
        "byte_order": sys.byteorder,
        "geometry": geometry,
        "crcs": crcs,
        "spreads": spreads,
        "entries": Raw(entries),
        "values": Raw(values),
        "outlines": outlines,
        "contents": contents,
        "revision": REVISION,
    }
    optional = {"parts": parts, "first_settings": first_settings, "models": models}
    return msgspec.json.encode(fields | {name: value for name, value in optional.items() if value})


_Record = TypeVar("_Record", bound=_Checksums)


def _check_version(header: Versioned) -> None:
    unknown = [name for name in header.required if name != _SHARDS]
    if header.version > VERSION or unknown:
        needs = f" and needs {unknown[:8]}" if unknown else ""
        raise UnsupportedFormat(
            f"a manifest has format version {header.version}{needs}, and this release reads plain "
            f"versions up to {VERSION}; upgrade mithril-ckpt"
        )
    if header.version < 1:
        raise _damaged("there is no version 0")


def _decode(data: bytes, kind: type[_Record]) -> _Record:
    if len(data) > MAX_MANIFEST_BYTES:
        raise _damaged(f"it is larger than {MAX_MANIFEST_BYTES} bytes")
    try:
        try:
            record = msgspec.json.decode(data, type=kind)
        except msgspec.ValidationError:
            # A newer release may have changed any field but these two.
            _check_version(msgspec.json.decode(data, type=Versioned))
            raise
    except (ValueError, RecursionError) as error:
        raise _damaged(error) from None
    _check_version(record)
    check_parts(record.geometry, record.parts)
    if len(record.crcs) != 4 * (blocks := record.nbytes // record.geometry.block_bytes):
        raise _damaged(f"it has {len(record.crcs)} bytes of checksums for {blocks} blocks")
    return record


def block_crcs(data: bytes) -> bytes:
    """The image's CRC32C values as little-endian uint32, without building the entries."""
    return _decode(data, _Checksums).crcs


def decode_manifest(data: bytes) -> Manifest:
    # Counted first, because building that many entries only to refuse them would take gigabytes.
    if len(data) > 32 * MAX_ENTRIES and data.count(b'"dtype":') > MAX_ENTRIES:
        raise _damaged(f"it has more than {MAX_ENTRIES} entries")
    manifest = _decode(data, Manifest)
    if manifest.byte_order != sys.byteorder:
        raise UnsupportedFormat(f"the checkpoint is {manifest.byte_order}-endian; read it on such a machine")
    if len(manifest.index) < len(manifest.entries):
        raise _damaged("two entries have one path")
    if manifest.contents and len(manifest.contents) != len(manifest.entries):
        raise _damaged("it does not have one content checksum per entry")
    image_bytes = manifest.nbytes
    for number, entry in enumerate(manifest.entries):
        if entry.dtype not in ITEM_BYTES:
            raise UnsupportedFormat(
                f"{show(entry.path)} has the dtype {entry.dtype[:40]!r}, which this release does not know; "
                "upgrade mithril-ckpt"
            )
        if fault := _fault(manifest, number, entry, image_bytes):
            raise _damaged(f"{show(entry.path)} {fault}")
    return manifest


def _fault(manifest: Manifest, number: int, entry: Entry, image_bytes: int) -> str | None:
    shape, item_bytes = entry.shape, ITEM_BYTES[entry.dtype]
    nbytes = prod(shape) * item_bytes
    if (nbytes or prod(filter(None, shape)) * item_bytes) > MAX_STEP:
        return "is too large"
    if entry.order and sorted(entry.order) != list(range(len(shape))):
        return "has an order that does not list its dimensions"
    if entry.alias is not None:
        first = manifest.entries[entry.alias] if entry.alias < number else None
        if first is None or first.alias is not None or entry.boxes or entry.fingerprints is not None:
            return "is not the alias of an earlier entry"
        return None if (first.shape, first.dtype) == (shape, entry.dtype) else "differs from its alias"
    is_stored = entry.fingerprints is None
    if not is_stored and entry.boxes:
        return "has both boxes and fingerprints"
    held: Sequence[Box | Fingerprint] = entry.fingerprints or entry.boxes
    if entry.is_private:
        if len(held) != (nbytes > 0):
            return "is private, but not in one box"
        for one in held:
            if one.shape != shape or len(one.offset) != len(shape) or any(one.offset):
                return "is private, but not whole"
        for box in entry.boxes:
            if box.position + nbytes > image_bytes:
                return "has a box outside the image"
        return None
    if entry.shards and not (is_stored and entry.spread is None):
        return "has shards, and also a spread or fingerprints"
    if entry.spread is not None:
        if entry.spread >= len(manifest.spreads):
            return "names a spread that is not there"
        for cut in manifest.spreads[entry.spread].cuts:
            if cut.dim >= len(shape):
                return "is cut along a dimension that it lacks"
        if is_stored and entry.line[0] + nbytes > entry.line[1]:
            return "lies outside its line"
    for one in held:
        if not len(one.offset) == len(one.shape) == len(shape):
            return "has a box with other dimensions"
        for start, size, length in zip(one.offset, one.shape, shape, strict=True):
            if not size or start + size > length:
                return "has a box outside its shape"
    for box in entry.boxes:
        if box.position + prod(box.shape) * item_bytes > image_bytes:
            return "has a box outside the image"
    return None
