"""Picks who commits a rescued step, with no coordinator and without every agent reading every receipt.

The ranks form a tree of *spans*: all of them at the top, each span split into `_FAN_OUT`, and single ranks at
the bottom. A rank is stored if its receipt is there. A span is stored if its parts are, and whoever finds
that out leaves a *mark*, which saves the others the look.

An agent asks about the top span once it has stored its own pieces, and stops at the first rank that is
missing. So the last to finish always finds the step whole, whichever nodes are gone. Each takes the parts in
an order that its own rank decides, so that agents which finish together share the work.

Many may find it whole. Those that win one of a few *seats* read all the receipts, and commit. A mark never
stands in for a receipt, so a wrong one can cost a commit record but cannot cause one.
"""

from mithril_ckpt.errors import Damaged
from mithril_ckpt.format import paths
from mithril_ckpt.format.pieces import Receipt
from mithril_ckpt.tiers.durable import DurableTier

_FEW_RANKS = 32  # Every agent may read this many receipts.
_FAN_OUT = 8
_SEATS = 2  # So that one winner may die.
_MAX_SEAT_BYTES = 4096


def is_to_commit(tier: DurableTier, receipt: Receipt, node: str, *, extra: bool) -> bool:
    """Whether `node`, which has stored `receipt`'s piece, should try to commit the step. It may ask again."""
    if receipt.world <= _FEW_RANKS:
        return True
    size = _FAN_OUT
    while size < receipt.world:
        size *= _FAN_OUT
    # Those that know the step's schedule have their own seats, since their record replaces an extra one.
    seats = (paths.seat(receipt.snapshot, number + _SEATS * extra) for number in range(_SEATS))
    return _is_stored(tier, receipt, 0, size) and any(_take(tier, seat, node) for seat in seats)


def _is_stored(tier: DurableTier, own: Receipt, first: int, size: int) -> bool:
    if size == 1:
        key = f"{paths.piece_folder(own.snapshot, first)}/{paths.NODE}"
        return tier.intact_record(key, Receipt) is not None
    if _read(tier, mark := paths.stored_mark(own.snapshot, first, size)) is not None:
        return True
    part = size // _FAN_OUT
    starts = range(first, min(first + size, own.world), part)
    turn = own.rank // part % _FAN_OUT
    if not all(_is_stored(tier, own, start, part) for start in [*starts[turn:], *starts[:turn]]):
        return False
    tier.store.put(mark, b"{}")
    return True


def _take(tier: DurableTier, seat: str, node: str) -> bool:
    name = node.encode(errors="replace")[:_MAX_SEAT_BYTES]
    holder = _read(tier, seat)
    return tier.store.create(seat, name) if holder is None else holder == name


def _read(tier: DurableTier, key: str) -> bytes | None:
    try:
        return tier.store.get(key, _MAX_SEAT_BYTES)
    except (FileNotFoundError, Damaged):
        return None
