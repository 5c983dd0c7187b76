"""Checks that the installed release of a framework has what an adapter overrides, wraps or calls.

Overriding a method that a release lacks is no error in Python: the override is just never called, and the
run ends with the wrong state. So every method of an adapter's class counts as an override unless it is marked
`@own`, and a new one is checked without being listed. What an adapter wraps or calls is listed in `uses`.
"""

import dis
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module, metadata
from pkgutil import resolve_name
from typing import Any, TypeVar

from mithril_ckpt.errors import InvalidArgument, warn

TESTED_TORCH = ("2.11", "2.14")
_Method = TypeVar("_Method", bound=Callable[..., Any])


def own(method: _Method) -> _Method:
    """Marks a method that overrides nothing."""
    vars(method)["is_own"] = True
    return method


@dataclass(frozen=True)
class Framework:
    """What an adapter needs of one package.

    Args:
        package: Its name, for `import` and for pip.
        tested: The oldest and the newest minor release that the adapter was tested with.
        uses: For each "module" or "module:Class", the names that the adapter uses, with spaces between.
            A field, which only instances have, starts with a dot.
    """

    package: str
    tested: tuple[str, str]
    uses: Mapping[str, str]

    def check(self, *adapters: type) -> None:
        """Raises if a hook is missing, and warns of an untested release. `adapters` are our subclasses."""
        module, (oldest, newest) = import_module(self.package), self.tested
        release = str(getattr(module, "__version__", None) or metadata.version(self.package))
        tested = oldest if oldest == newest else f"{oldest} to {newest}"
        cure = f"pip install '{self.package}=={newest}.*'"
        is_tested = _minor(oldest) <= _minor(release) <= _minor(newest)
        if missing := sorted({*_unmatched_overrides(adapters), *self._missing_uses(is_tested)}):
            raise InvalidArgument(
                f"{self.package} {release} lacks {', '.join(missing)}, which Mithril's adapter needs to save "
                f"and resume correctly. It is tested with {self.package} {tested}: {cure}"
            )
        if not is_tested:
            warn(
                f"Mithril's adapter is tested with {self.package} {tested}, and this is {release}. Its hooks "
                f"are there, but may behave differently. Check that a resume is exact, or: {cure}"
            )

    def _missing_uses(self, is_tested: bool) -> Iterator[str]:
        """A tested release has its fields, though `has` misses them once `__init__` has been wrapped."""
        for path, names in self.uses.items():
            label = path.rpartition(":")[2]
            try:
                owner = resolve_name(path)
            except (ImportError, AttributeError):
                yield label
            else:
                sought = [name.lstrip(".") for name in names.split() if not (is_tested and name[0] == ".")]
                yield from (f"{label}.{name}" for name in sought if not has(owner, name))


def has(owner: Any, name: str) -> bool:
    """Whether a module, or the instances of a class, have this attribute."""
    return hasattr(owner, name) or any(name in _fields(kind) for kind in getattr(owner, "__mro__", ()))


def _unmatched_overrides(adapters: tuple[type, ...]) -> Iterator[str]:
    for adapter in adapters:
        ours = [kind for kind in adapter.__mro__ if kind.__module__ == adapter.__module__]
        theirs = [kind for kind in adapter.__bases__ if kind not in ours]
        for name, member in (item for kind in ours for item in vars(kind).items()):
            is_override = hasattr(member, "__get__") and not name.startswith("__")
            if is_override and not hasattr(member, "is_own") and not hasattr(super(ours[-1], adapter), name):
                yield f"{theirs[0].__name__}.{name}"


@cache
def _fields(kind: type) -> frozenset[str]:
    """The attributes that a class's methods assign."""
    return frozenset(
        instruction.argval
        for member in vars(kind).values()
        if inspect.isfunction(member)
        for instruction in dis.get_instructions(inspect.unwrap(member))
        if instruction.opname == "STORE_ATTR"
    )


def _minor(release: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", release)[:2]]
