"""Takes rank 0's `Choice` to the other ranks, each of which fetches only the pages that it looks at.

A page stays in the store until the next choice replaces it, which is when all ranks have asked for that. A
choice that serves all replicas has its pages in their store, under a name of its own.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, Generic, TypeVar

import msgspec

from mithril_ckpt.format.pieces import Receipt
from mithril_ckpt.restore.catalog import Choice
from mithril_ckpt.restore.saved_state import representatives_of
from mithril_ckpt.restore.sources import Holder
from mithril_ckpt.wire.messages import Node
from mithril_ckpt.world.packed_values import PackedValues

T = TypeVar("T")
_PAGE_RANKS = 16
_REPRESENTATIVES = "choice/representatives"


class _Page(msgspec.Struct):
    receipts: list[Receipt]
    holders: list[list[Holder]]
    nodes: list[Node]  # Their addresses.


class Handout(msgspec.Struct):
    """What every rank is sent."""

    world: int
    first: _Page

    @classmethod
    def of(cls, choice: Choice, addresses: Mapping[str, Node], pages: PackedValues) -> "Handout":
        """On rank 0."""

        def page(start: int) -> _Page:
            span = slice(start, start + _PAGE_RANKS)
            holders = list(choice.holders[span])
            return _Page(list(choice.receipts[span]), holders, _addresses_of(holders, addresses))

        first, *rest = map(page, range(0, len(choice.receipts), _PAGE_RANKS))
        if rest:
            values: dict[str, Any] = {f"choice/{number}": one for number, one in enumerate(rest, 1)}
            values[_REPRESENTATIVES] = representatives_of(choice.receipts)
            pages.put_all({key: msgspec.msgpack.encode(value) for key, value in values.items()})
        return cls(len(choice.receipts), first)

    def choice(self, addresses: dict[str, Node], pages: PackedValues) -> Choice:
        """On another rank. The holders that it looks at are added to `addresses`. It has no `keepers`."""

        @cache
        def page(number: int) -> _Page:
            key = f"choice/{number}"
            found = msgspec.msgpack.decode(pages.get(key), type=_Page) if number else self.first
            addresses.update((node.name, node) for node in found.nodes)
            return found

        return Choice(
            _Paged(self.world, lambda number: page(number).receipts),
            _Paged(self.world, lambda number: page(number).holders),
        )

    def representatives(self, pages: PackedValues) -> list[int]:
        if self.world <= _PAGE_RANKS:
            return representatives_of(self.first.receipts)
        return msgspec.msgpack.decode(pages.get(_REPRESENTATIVES), type=list[int])


def _addresses_of(holders: Iterable[Sequence[Holder]], addresses: Mapping[str, Node]) -> list[Node]:
    names = dict.fromkeys(name for held in holders for _, name in held)
    return [addresses[name] for name in names if name in addresses]


class _Paged(Sequence[T], Generic[T]):
    """One item for each saved rank."""

    def __init__(self, world: int, page: Callable[[int], list[T]]) -> None:
        self._ranks, self._page = range(world), page

    def __len__(self) -> int:
        return len(self._ranks)

    def __getitem__(self, rank: Any) -> Any:
        number, index = divmod(self._ranks[rank], _PAGE_RANKS)
        return self._page(number)[index]
