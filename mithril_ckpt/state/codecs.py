"""Codecs let the state hold a class of the user's, without pickle."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from mithril_ckpt.errors import InvalidArgument

_T = TypeVar("_T")


class Codec(NamedTuple):
    name: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


by_class: dict[type, Codec] = {}
by_name: dict[str, Codec] = {}


def register_codec(
    cls: type[_T], encode: Callable[[_T], Any], decode: Callable[[Any], _T], *, name: str | None = None
) -> None:
    """Save instances of exactly `cls` as `encode(value)`, which may be anything that a state can hold.

    The checkpoint records `name` (by default the class's qualified name), and a restore calls the `decode`
    that its own process registered under that name. Nothing is ever imported by name.

    >>> mc.register_codec(Config, dataclasses.asdict, lambda fields: Config(**fields))
    """
    if not isinstance(cls, type) or not callable(encode) or not callable(decode):
        raise InvalidArgument("register_codec takes a class, a function that encodes and one that decodes")
    if cls.__module__ == "builtins":
        raise InvalidArgument(f"{cls.__name__} is built in; register a codec for a class of your own")
    name = cls.__qualname__ if name is None else name
    if not isinstance(name, str) or not name or not name.isprintable():
        raise InvalidArgument(f"a codec's name must be printable text, not {name!r}")
    for other, codec in by_class.items():
        # A notebook cell that is run again makes a new class of the same name.
        is_remake = (other.__module__, other.__qualname__) == (cls.__module__, cls.__qualname__)
        if codec.name == name and not is_remake:
            raise InvalidArgument(f"the codec name {name!r} is taken by {other}; pass another name=")
    by_class[cls] = by_name[name] = Codec(name, encode, decode)
