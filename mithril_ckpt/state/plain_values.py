"""Values that hold no tensor and have no members, to and from nodes. Encoding takes a copy."""

import base64
import datetime
import enum
import io
import math
import pathlib
import random
import struct
from array import array
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
import numpy as np
import torch
from numpy.lib import format as npy

from mithril_ckpt.errors import UnsupportedFormat, UnsupportedState
from mithril_ckpt.format.tree import MAX_DEPTH, Node, Path, malformed, show, tag_of
from mithril_ckpt.state import classes, omega_conf
from mithril_ckpt.state.tensors import DTYPE_NAMES, TORCH_DTYPES

PACK_FROM = 64
UNSAVED_SEED = 0x6D69746872696C  # Marks a NumPy generator that was saved without its seeds.
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
# Gives the class of a saved enum, or None for its plain value to stand in.
EnumFinder = Callable[[str], Any]
_find_enum: ContextVar[EnumFinder | None] = ContextVar("find_enum", default=None)


class NoEncoding(Exception):
    """Carries the value that has no encoding here."""


def _text(value: str) -> Node:
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            return ["str", value.encode(errors="surrogatepass")]
    return value


def _float(value: float) -> Node:
    return value if math.isfinite(value) else ["float", struct.pack(">d", value).hex()]


def pack(values: Sequence[Any], kind: str) -> Node | None:
    """A long list or tuple of only ints or only floats, as one block of bytes."""
    kinds = set(map(type, values))
    code = "q" if kinds == {int} else "d" if kinds == {float} else None
    try:
        return ["packed", kind, code, array(code, values).tobytes()] if code else None
    except OverflowError:
        return None


def _numpy_dtype(value: Any) -> Node:
    if value.dtype.hasobject or value.dtype.kind == "T":
        raise NoEncoding(value)
    descr = npy.dtype_to_descr(value.dtype)
    if npy.descr_to_dtype(descr) != value.dtype:  # Another library's dtype would come back as raw bytes.
        raise NoEncoding(value)
    return encode_whole(descr)


def _clock(value: datetime.datetime | datetime.time) -> Node:
    zone: Any = value.tzinfo
    if type(zone) is ZoneInfo and zone.key:
        zone = zone.key
    elif type(zone) is datetime.timezone:
        zone = zone.__getinitargs__()  # type: ignore[attr-defined]
    elif zone is not None:
        raise NoEncoding(zone)
    return [type(value).__name__, value.replace(tzinfo=None).isoformat(), value.fold, encode_whole(zone)]


def _enum(member: enum.Enum) -> Node:
    """By name, which outlasts a new member that shifts the values of `auto()`. Flags combine by value."""
    which = member.value if isinstance(member, enum.Flag) else member.name
    plain = member.value if isinstance(member, int | float | str) else which
    return ["enum", classes.name_of(type(member)), encode_whole(which), encode_whole(plain)]


def _buffer(value: io.BytesIO) -> Node:
    if value.closed:
        raise NoEncoding(value)
    return ["bytes_io", value.tell(), value.getvalue()]


def _config(config: Any) -> Node:
    try:
        return ["omegaconf", encode_whole(omega_conf.describe(config))]
    except ValueError as error:
        why = str(error).splitlines()[0]
        raise UnsupportedState(f"a config cannot be resolved ({why}); save the whole config") from None


def _bit_state(generator: Any, state: dict[str, Any]) -> Node:
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise NoEncoding(generator)
    return encode_whole(state)


def _numpy_generator(generator: Any) -> Node:
    node, seeds = _bit_state(generator, generator.bit_generator.state), generator.bit_generator.seed_seq
    has_seeds = type(seeds) is np.random.SeedSequence
    return ["numpy_generator", node, encode_whole(seeds.state)] if has_seeds else ["numpy_generator", node]


_ENCODERS: dict[type, Callable[[Any], Node]] = {
    type(None): lambda value: None,
    bool: lambda value: value,
    int: lambda value: value if -(1 << 63) <= value < 1 << 63 else ["int", format(value, "x")],
    float: _float,
    str: _text,
    complex: lambda value: ["complex", _float(value.real), _float(value.imag)],
    bytes: lambda value: ["bytes", value],
    bytearray: lambda value: ["bytearray", bytes(value)],
    range: lambda value: ["range", *map(encode_whole, (value.start, value.stop, value.step))],
    pathlib.PosixPath: lambda value: ["path", _text(str(value))],
    pathlib.PurePosixPath: lambda value: ["pure_path", _text(str(value))],
    datetime.date: lambda value: ["date", value.isoformat()],
    datetime.datetime: _clock,
    datetime.time: _clock,
    datetime.timedelta: lambda value: ["timedelta", value.days, value.seconds, value.microseconds],
    io.BytesIO: _buffer,
    torch.dtype: lambda value: ["dtype", DTYPE_NAMES[value]],
    torch.device: lambda value: ["device", str(value)],
    torch.Size: lambda value: ["size", list(value)],
    torch.Generator: lambda value: ["generator", value.device.type, value.get_state().numpy().tobytes()],
    random.Random: lambda value: ["random", encode_whole(value.getstate())],
    np.random.Generator: _numpy_generator,
    np.random.RandomState: lambda value: ["numpy_random", _bit_state(value, value.get_state(legacy=False))],
    np.ndarray: lambda value: ["ndarray", _numpy_dtype(value), list(value.shape), value.tobytes()],
}


def encode_value(value: Any, depth: int = 0) -> Node:
    kind = type(value)
    if encoder := _ENCODERS.get(kind):
        return encoder(value)
    if kind is set or kind is frozenset:
        # Sorted, so that equal sets give equal bytes on every rank whatever the hash seed.
        members = (encode_whole(member, depth + 1) for member in value)
        return [kind.__name__, sorted(members, key=msgspec.json.encode)]
    if isinstance(value, np.generic):
        held = np.asarray(value)
        return ["numpy_scalar", _numpy_dtype(held), held.tobytes()]
    if isinstance(value, np.dtype) and value.subdtype is None:
        return ["numpy_dtype", _numpy_dtype(np.empty(0, value))]
    if isinstance(value, enum.Enum):
        return _enum(value)
    if omega_conf.is_config(value):
        return _config(value)
    raise NoEncoding(value)


def encode_whole(value: Any, depth: int = 0) -> Node:
    """For what is never restored in place: keys, set members, a generator's state, module metadata."""
    if depth > MAX_DEPTH:
        raise NoEncoding(value)
    if isinstance(value, enum.Enum):  # It may be a tuple as well.
        return _enum(value)
    if type(value) is list or (isinstance(value, tuple) and type(value) is not torch.Size):
        kind = "list" if type(value) is list else "tuple"
        packed = pack(value, kind) if len(value) >= PACK_FROM else None
        return packed or [kind, [encode_whole(member, depth + 1) for member in value]]
    if isinstance(value, dict) and type(value).__hash__ is None:  # As a key, it would come back unhashable.
        return ["dict", *([encode_whole(x, depth + 1) for x in side] for side in (value, value.values()))]
    return encode_value(value, depth)


def _bytes(payload: Any) -> Any:
    return base64.b64decode(payload, validate=True) if isinstance(payload, str) else memoryview(payload)


def _unpack(kind: str, code: str, payload: Any) -> Any:
    values = array({"q": "q", "d": "d"}[code])
    values.frombytes(_bytes(payload))
    return {"list": list, "tuple": tuple}[kind](values.tolist())


def _dtype(descr: Node) -> Any:
    dtype = npy.descr_to_dtype(_decode(descr))
    if dtype.hasobject or dtype.kind == "T":
        raise ValueError("an array of objects")
    return dtype


def _ndarray(descr: Node, shape: list[int], payload: Any) -> Any:
    dtype, data = _dtype(descr), bytearray(_bytes(payload))
    if math.prod(shape) * dtype.itemsize != len(data) or min(shape, default=0) < 0:
        raise ValueError("the bytes do not fill the shape")
    return np.ndarray(shape, dtype, data)


def _generator(device: str, payload: Any) -> torch.Generator:
    if device == "cuda" and not torch.cuda.is_available():
        raise UnsupportedState(
            "the checkpoint holds a CUDA generator and there is no CUDA here; leave its key out"
        )
    generator = torch.Generator(device)
    generator.set_state(torch.frombuffer(bytearray(_bytes(payload)), dtype=torch.uint8))
    return generator


def _random(state: Node) -> random.Random:
    generator = random.Random()
    generator.setstate(_decode(state))
    return generator


def _bits(state: dict[str, Any], seeds: Any = None) -> Any:
    kind = getattr(np.random, _BIT_GENERATORS[_BIT_GENERATORS.index(state["bit_generator"])])
    bits = kind(0)
    bits.state = state
    # Two generators without saved seeds must not spawn the same streams.
    seeds = seeds or {"entropy": UNSAVED_SEED, "spawn_key": bits.random_raw(2).tolist()}
    if seeds.get("pool_size", 4) > 1 << 16:
        raise ValueError("its pool of seeds is too large")
    bits = kind(np.random.SeedSequence(**seeds))
    bits.state = state
    return bits


def _numpy_random(node: Node) -> np.random.RandomState:
    state = _decode(node)
    generator = np.random.RandomState(_bits(state))
    generator.set_state(state)
    return generator


def _read_clock(kind: Any, text: str, fold: int, node: Node) -> Any:
    zone = _decode(node)
    zone = ZoneInfo(zone) if isinstance(zone, str) else zone and datetime.timezone(*zone)
    return kind.fromisoformat(text).replace(tzinfo=zone, fold=fold)


def _read_enum(name: str, which: Node, plain: Node) -> Any:
    find = _find_enum.get()
    kind = find(name) if find else None
    if kind is None:
        return _decode(plain)
    member = _decode(which)
    try:
        return kind[member] if isinstance(member, str) else kind(member)
    except (KeyError, ValueError):
        raise UnsupportedState(f"{kind.__name__} has no member {member!r}; put it back") from None


def _read_buffer(position: int, payload: Any) -> io.BytesIO:
    buffer = io.BytesIO(_bytes(payload))
    buffer.seek(position)
    return buffer


def _read_config(node: Node) -> Any:
    if find_spec("omegaconf") is None:
        raise UnsupportedState("it is an OmegaConf config; run pip install omegaconf, or leave its key out")
    return omega_conf.create(_decode(node))


_DECODERS: dict[str, Callable[..., Any]] = {
    "int": lambda digits: int(digits, 16),
    "float": lambda bits: struct.unpack(">d", bytes.fromhex(bits))[0],
    "str": lambda payload: bytes(_bytes(payload)).decode(errors="surrogatepass"),
    "complex": lambda real, imag: complex(_decode(real), _decode(imag)),
    "bytes": lambda payload: bytes(_bytes(payload)),
    "bytearray": lambda payload: bytearray(_bytes(payload)),
    "packed": _unpack,
    "range": lambda start, stop, step: range(_decode(start), _decode(stop), _decode(step)),
    "path": lambda text: pathlib.Path(_decode(text)),
    "pure_path": lambda text: pathlib.PurePosixPath(_decode(text)),
    "date": datetime.date.fromisoformat,
    "datetime": lambda *details: _read_clock(datetime.datetime, *details),
    "time": lambda *details: _read_clock(datetime.time, *details),
    "timedelta": datetime.timedelta,
    "bytes_io": _read_buffer,
    "enum": _read_enum,
    "omegaconf": _read_config,
    "dtype": lambda name: TORCH_DTYPES[name],
    "device": lambda name: torch.device(str(name)),
    "size": torch.Size,
    "generator": _generator,
    "random": _random,
    "numpy_generator": lambda state, seeds=None: np.random.Generator(_bits(_decode(state), _decode(seeds))),
    "numpy_random": _numpy_random,
    "ndarray": _ndarray,
    "numpy_scalar": lambda descr, payload: _ndarray(descr, [], payload)[()],
    "numpy_dtype": _dtype,
    "set": lambda members: set(map(_decode, members)),
    "frozenset": lambda members: frozenset(map(_decode, members)),
    "list": lambda members: list(map(_decode, members)),
    "tuple": lambda members: tuple(map(_decode, members)),
    "dict": lambda keys, values: dict(zip(map(_decode, keys), map(_decode, values), strict=True)),
}


def _decode(node: Node) -> Any:
    tag = tag_of(node)
    if tag not in _DECODERS and tag not in ("", "?"):
        raise UnsupportedFormat(f"has a {tag[:40]!r}, which this release lacks; upgrade mithril-ckpt")
    return _DECODERS[tag](*node[1:]) if tag else node


def decode_whole(node: Node, path: Path, find_enum: EnumFinder | None = None) -> Any:
    """The reverse of `encode_value` and `encode_whole`."""
    token = _find_enum.set(find_enum)
    try:
        return _decode(node)
    except UnsupportedFormat as error:
        raise UnsupportedFormat(f"{show(path)} {error}") from None
    except UnsupportedState as error:
        raise UnsupportedState(f"{show(path)}: {error}") from None
    except Exception as error:  # NumPy, torch and random each have their own way to refuse bad arguments.
        raise malformed(path, f"{type(error).__name__}: {error}"[:200]) from None
    finally:
        _find_enum.reset(token)
