"""The view as it is stored, in a size that does not grow with the group. Pure.

A view has a few numbers that change at every step, and long lists that seldom do. The record has the numbers,
and how the lists differ from their *base*: the lists of an earlier version, stored under a key of their own.
Whoever has followed the view has seen those, and need not fetch them.
"""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import asdict, replace

from mithril_ckpt.errors import Damaged, UnsupportedFormat
from mithril_ckpt.recovery.rules import membership
from mithril_ckpt.recovery.rules.membership import Stage, View

_LISTS = ("seats", "spares", "due", "vacated", "faults", "newcomers", "inquiries", "healed")
_BULKY_BYTES = 2048
_REMEMBERED = 8
_NO_BASE = -1


class _Record(View, frozen=True):
    """Its lists hold what was added to the base. An earlier release's record is one without a base."""

    base: int = _NO_BASE
    removed: dict[str, list[int]] = field(default_factory=dict)  # Places in the base's lists.
    listed_at: int = _NO_BASE  # The version since which the lists have been as they are.


class _Format(Struct):
    format: int


def other_release(protocol: int) -> UnsupportedFormat:
    return UnsupportedFormat(f"The group uses protocol {protocol}. Run one release on all replicas.")


def encode_whole(view: View) -> bytes:
    return msgspec.json.encode(view)


def decode_whole(data: bytes) -> View:
    return _view(_parse(data), {})


class Records:
    """Owns the lists that one process has lately seen at one store. Any thread may call it."""

    def __init__(self) -> None:
        self._seen: dict[int, View] = {}  # By `listed_at`. It is replaced, and never changed.

    def decode(self, data: bytes, fetch: Callable[[int], bytes]) -> tuple[View, int | None]:
        """The view and the number of its base. `fetch` reads a base from the store."""
        record = _parse(data)
        if record.base == _NO_BASE:
            lists = {}
        elif known := self._seen.get(record.listed_at):
            lists = {name: getattr(known, name) for name in _LISTS}
        else:
            base = self.base(record.base, fetch)
            lists = {name: _patched(base, record, name) for name in _LISTS}
        view = _view(record, lists)
        if record.listed_at != _NO_BASE:
            self._remember(record.listed_at, view, record.base)
        return view, None if record.base == _NO_BASE else record.base

    def encode(
        self, new: View, standing: tuple[bytes, View] | None, fetch: Callable[[int], bytes]
    ) -> tuple[bytes, int | None]:
        """The record to follow `standing`. With a number, first store the standing view as that base."""
        if new.format != membership.FORMAT:  # Another release may have to read it.
            return encode_whole(new), None
        if standing is None or (last := _parse(standing[0])).listed_at == _NO_BASE:
            return msgspec.json.encode(_Record(**asdict(new), listed_at=new.version)), None
        data, old = standing
        is_same = all(getattr(new, name) == getattr(old, name) for name in _LISTS)
        moves = (is_same and new.stage is Stage.RUN) or len(data) > _BULKY_BYTES
        number = last.listed_at if moves else last.base
        fields: dict[str, Any] = asdict(new)
        fields.update(base=number, listed_at=last.listed_at if is_same else new.version)
        if number != _NO_BASE:
            base = old if number == last.listed_at else self.base(number, fetch)
            removed = fields["removed"] = {}
            for name in _LISTS:
                gone, fields[name] = _difference(getattr(base, name), getattr(new, name), name)
                removed |= {name: gone} if gone else {}
        return msgspec.json.encode(_Record(**fields)), None if number == last.base else number

    def base(self, number: int, fetch: Callable[[int], bytes]) -> View:
        if (base := self._seen.get(number)) is None:
            self._remember(number, base := decode_whole(fetch(number)), number)
        return base

    def _remember(self, number: int, view: View, in_use: int) -> None:
        if number not in (seen := self._seen):
            kept = {in_use, *sorted(seen)[-_REMEMBERED:]}
            self._seen = {at: one for at, one in seen.items() if at in kept} | {number: view}


def _parse(data: bytes) -> _Record:
    try:
        if (found := msgspec.json.decode(data, type=_Format).format) > membership.FORMAT:
            raise other_release(found)
        return msgspec.json.decode(data, type=_Record)
    except msgspec.DecodeError as error:
        raise Damaged(f"The group's record in the store is malformed ({error}). Restart the store.") from None


def _view(record: _Record, lists: dict[str, Any]) -> View:
    return replace(View(*(getattr(record, name) for name in View.__struct_fields__)), **lists)


def _patched(base: View, record: _Record, name: str) -> tuple[Any, ...]:
    return _joined(getattr(base, name), record.removed.get(name, []), getattr(record, name), name)


def _joined(old: tuple[Any, ...], gone: list[int], added: tuple[Any, ...], name: str) -> tuple[Any, ...]:
    if not gone and not added:
        return old
    places = set(gone)
    items = [item for place, item in enumerate(old) if place not in places] + list(added)
    return tuple(sorted(items) if name == "seats" else items)


def _difference(old: tuple[Any, ...], new: tuple[Any, ...], name: str) -> tuple[list[int], tuple[Any, ...]]:
    """The places to remove and the items to add. Any list but the seats is in order of arrival."""
    if old == new:
        return [], ()
    if name == "seats":
        before, after = set(old), set(new)
        gone = [place for place, item in enumerate(old) if item not in after]
        return gone, tuple(item for item in new if item not in before)
    gone, kept = [], 0
    for place, item in enumerate(old):
        if kept < len(new) and item == new[kept]:
            kept += 1
        else:
            gone.append(place)
    return gone, new[kept:]
