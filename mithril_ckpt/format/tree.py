"""The JSON tree that holds a state's structure and plain values, and the paths into it.

A node is a JSON scalar or an array that starts with a tag; docs/reference/manifest.md lists them.
"""

import hashlib
from typing import Any

import msgspec

from mithril_ckpt.errors import Damaged

MAX_DEPTH = 100

Node = Any
# A key that is neither text nor an integer is the JSON text of its node, in a tuple of one.
Part = str | int | tuple[str]
Path = tuple[Part, ...]

TENSOR = ["tensor"]
MAPPINGS = frozenset({"dict", "ordered", "defaultdict", "counter"})
SEQUENCES = frozenset({"list", "tuple", "deque", "namedtuple"})
# These say what kind of object gave the node that they wrap. They add nothing to a path.
WRAPPERS = frozenset(
    {"object", "optimizer", "merged", "replicated", "per_rank", "rng"}
    | {"codec", "composite", "instance", "subclass", "shard"}
)
ARRAYS = frozenset({"tensor", "numpy"})
# The last element of these is their bytes in base64, or null when the bytes are in the image.
PAYLOADS = frozenset({"bytes", "bytearray", "bytes_io", "packed", "ndarray"})


def part_of(key: Node) -> Part:
    return key if type(key) is str or type(key) is int else (msgspec.json.encode(key).decode(),)


def show(path: Path) -> str:
    """A path as the Python expression that reaches it."""
    return "state" + "".join(f"[{part[0] if isinstance(part, tuple) else repr(part)}]" for part in path)


def label(path: Path) -> str:
    """A path for lists that programs read: a top-level key is itself, and the rest are subscripts."""
    return str(path[0][0] if isinstance(path[0], tuple) else path[0]) + show(path[1:]).removeprefix("state")


def malformed(path: Path, why: object) -> Damaged:
    return Damaged(f"the manifest's value for {show(path)} is malformed ({why}); use another step")


def tag_of(node: Node) -> str:
    """A node's tag; empty for a JSON scalar, and "?" for what is no node."""
    if type(node) is not list:
        return "?" if type(node) is dict else ""
    return node[0] if node and type(node[0]) is str else "?"


def to_agree_on(node: Node) -> Node:
    """Ranks whose NumPy generators have one stream may still differ in what those would spawn."""
    return node[:2] if tag_of(node) == "numpy_generator" else node


def inner(node: Node, path: Path) -> Node:
    if len(node) < 2:
        raise malformed(path, f"{node[0]} wraps nothing")
    return node[1]


def children(node: Node, path: Path) -> dict[Part, Node]:
    """The members of a mapping or sequence, by the part that each adds to the path."""
    if len(path) > MAX_DEPTH:
        raise malformed(path[:3], f"it nests more than {MAX_DEPTH} deep")
    if len(node) < 2 or type(node[1]) is not list:
        raise malformed(path, "it has no members")
    if node[0] in SEQUENCES:
        return dict(enumerate(node[1]))
    if len(node) < 3 or type(node[2]) is not list or len(node[1]) != len(node[2]):
        raise malformed(path, "its keys and values do not pair up")
    parts = node[1] if set(map(type, node[1])) <= {str, int} else map(part_of, node[1])
    members = dict(zip(parts, node[2], strict=True))
    if len(members) < len(node[1]):
        raise malformed(path, "it has a key twice")
    return members


def digest(data: bytes) -> int:
    """63 bits that stand for some bytes when ranks compare what they saved."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little") >> 1
