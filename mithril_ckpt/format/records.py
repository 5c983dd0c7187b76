"""The small stored records. Each is the `mithril` attribute of a Zarr node, under its own checksum."""

from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from mithril_ckpt._native import crc32c
from mithril_ckpt.errors import Damaged, UnsupportedFormat
from mithril_ckpt.format.manifest import Versioned
from mithril_ckpt.format.pieces import Count, PartName, Receipt, RunId, SharedPart, SnapshotId

# Only the records of a step with shared parts have version 2, so older releases read all others.
VERSION = 2
MAX_RECORD_BYTES = 1 << 29
MAX_SMALL_RECORD_BYTES = 4 << 20
MAX_EPOCH = 1 << 62
EMPTY_GROUP = b'{"zarr_format":3,"node_type":"group"}'

R = TypeVar("R")


class Run(Struct, frozen=True):
    """The root group's record: a second copy of the id that every claim holds."""

    run: RunId


class Claim(Struct, frozen=True, omit_defaults=True):
    """One job's exclusive right to write under an epoch. `token` tells that job from its rivals."""

    run: RunId
    epoch: Annotated[int, Meta(ge=1, le=MAX_EPOCH)]
    token: str
    resumed_from: SnapshotId | None
    rollback: bool = False  # Whatever came after `resumed_from` is superseded from now on.
    asked: bool = False  # The job's script named that step.
    by_command: bool = False  # `mithril rollback` made this claim, and no job writes under it.


class Commit(Struct, frozen=True, omit_defaults=True):
    """A snapshot is complete in this tier. On the local tier it lists only that node's ranks."""

    receipts: Annotated[list[Receipt], Meta(min_length=1)]
    extra: bool = False  # No schedule asked this tier for it, so it takes no scheduled step's place.
    # On the local tier, which has neither the other nodes' receipts nor the root's claims.
    not_finite: str = ""
    claim: Claim | None = None


class Closing(Struct, frozen=True):
    """An epoch's job closed at this snapshot, and had not been told to stop."""

    snapshot: SnapshotId


class Serving(Struct, frozen=True):
    """Where readers from outside find the agents of one generation of a job, and what they prove there."""

    run: RunId
    epoch: Count
    generation: Count
    token: str
    root: list[str]  # What tells the job's root from a copy of it.
    # A name, a host and a port each, the coordinator's first. Only that one knows of all, and it may die.
    nodes: Annotated[list[tuple[str, str, Annotated[int, Meta(ge=0, le=65535)]]], Meta(min_length=1)]

    @property
    def term(self) -> tuple[int, int]:
        return self.epoch, self.generation


class Pin(Struct, frozen=True):
    snapshot: SnapshotId
    name: str | None = None  # So that a record in another pin's place is noticed.


class PartsUsed(Struct, frozen=True):
    """What a stored receipt has besides: the folder of each of its shared parts."""

    shared: tuple[Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}(-[1-9][0-9]?)?\Z")], ...] = ()


class StoredPart(Struct, frozen=True):
    """A shared part is whole."""

    sha256: PartName


class _Sealed(Struct):
    crc32c: int
    record: Raw


class _Attributes(Struct):
    mithril: _Sealed


class _Node(Struct):
    attributes: _Attributes


def max_bytes(kind: type) -> int:
    """Only commit records and receipts grow with the job."""
    return MAX_RECORD_BYTES if kind in (Commit, Receipt, PartsUsed) else MAX_SMALL_RECORD_BYTES


def _encode(node: dict[str, Any], fields: dict[str, Any], *, shares: bool) -> bytes:
    # The version is inside the checksum, so that a flipped bit cannot pass for a newer release.
    body = msgspec.json.encode({"version": VERSION if shares else 1, "required": [], **fields})
    sealed = _Sealed(crc32c(body), Raw(body))
    return msgspec.json.encode({"zarr_format": 3, **node, "attributes": _Attributes(sealed)})


def encode_group(record: Struct) -> bytes:
    shares = isinstance(record, Commit) and any(receipt.parts for receipt in record.receipts)
    return _encode({"node_type": "group"}, msgspec.to_builtins(record), shares=shares)


def encode_array(receipt: Receipt, shared: Sequence[str] = ()) -> bytes:
    """The metadata of a piece's own bytes. `shared` are the folders of its parts."""
    geometry, fields = receipt.geometry, msgspec.to_builtins(receipt) | ({"shared": shared} if shared else {})
    return _encode(_array(geometry.image_bytes, geometry.chunk_bytes), fields, shares=bool(receipt.parts))


def encode_part(part: SharedPart, name: str) -> bytes:
    return _encode(_array(part.nbytes, part.chunk_bytes), msgspec.to_builtins(StoredPart(name)), shares=True)


def encode_bytes(nbytes: int) -> bytes:
    """The metadata of an array of one chunk, which has no record."""
    return msgspec.json.encode({"zarr_format": 3, **_array(nbytes, nbytes)})


def _array(nbytes: int, chunk_bytes: int) -> dict[str, Any]:
    """Raw bytes in equal chunks."""
    return {
        "node_type": "array",
        "shape": [nbytes],
        "data_type": "uint8",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [chunk_bytes]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": 0,
        "codecs": [{"name": "bytes"}],
    }


def decode(data: bytes, kind: type[R], where: str) -> R:
    try:
        sealed = msgspec.json.decode(data, type=_Node).attributes.mithril
        body = bytes(sealed.record)
        if crc32c(body) != sealed.crc32c:
            raise Damaged("it does not match its checksum")
        header = msgspec.json.decode(body, type=Versioned)
        unknown = set(header.required) - {field.name for field in msgspec.structs.fields(kind)}  # type: ignore[arg-type]
        if header.version > VERSION or unknown:
            needs = f" and needs {sorted(unknown)}" if unknown else ""
            raise UnsupportedFormat(
                f"{where} has format version {header.version}{needs}; this release reads up to "
                f"version {VERSION}. Upgrade mithril-ckpt."
            )
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, Damaged) as error:
        raise Damaged(f"{where} is damaged: {error}") from None
