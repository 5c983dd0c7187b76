"""Replicas that restore one step at one time read it once between them.

Each reads its share of what they have in common. If the job has kept its shape, that lies in the rank's own
piece. Once all have their shares, and find that they planned alike, they send them to each other. If any did
not, each reads the whole for itself.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import NamedTuple, Protocol

import torch
from msgspec import msgpack

from mithril_ckpt.errors import SnapshotDropped
from mithril_ckpt.format.boxes import Share, Span
from mithril_ckpt.format.pieces import Receipt, SnapshotId
from mithril_ckpt.format.tree import digest
from mithril_ckpt.restore.sources import Holder
from mithril_ckpt.world.agreement import Agreement

FEW_REPLICAS = 4
_SMALL_PIECE_BYTES = 16 << 20


class Common(NamedTuple):
    """A contiguous target that the same rank of every replica fills with the same bytes."""

    name: tuple[Span, bytes]  # Its place on the line of shares, and all else that says which bytes those are.
    tensor: torch.Tensor
    own: Span  # The bytes that this replica reads.


class Pool(Protocol):
    """One rank's way to the other replicas, for one use. Its waits raise `SnapshotDropped` after a fault."""

    share: Share
    is_open: bool
    is_on_device: bool

    def meeting(self) -> AbstractContextManager[None]:
        """Around the wait for the others and the sending, on every rank. It leaves the pool closed."""

    def agree(self, plans: int) -> bool:
        """On rank 0: whether every replica comes with this digest."""

    def gather(self, targets: Sequence[Common]) -> None:
        """Fill in the other replicas' shares."""


def pays(pool: Pool, first: Receipt, holders: Sequence[Holder]) -> bool:
    """Judged by a snapshot's first piece, and the nodes that hold it.

    At the root, all replicas would queue for the same bytes. Reading from nodes only costs a connection to
    each, which matters little if they are few, or if each carries much and the link would be no faster.
    """
    if not pool.is_open or len(first.members) < 2:
        return False
    is_small = first.nbytes < _SMALL_PIECE_BYTES
    return not holders or (pool.share.of > FEW_REPLICAS and (pool.is_on_device or is_small))


def complete(pool: Pool, snapshot: SnapshotId, targets: list[Common], agreement: Agreement) -> bool:
    """All ranks call it once they have read their shares. False if the rest has to be read too."""
    targets = sorted(targets, key=attrgetter("name"))
    plan = digest(msgpack.encode((snapshot, [target.name for target in targets])))
    with pool.meeting():
        if not agreement.agree(
            plan, lambda plans: pool.agree(digest(msgpack.encode(plans))), (int, bool), "read its share"
        ):
            return False
        agreement.all_or_none(lambda: pool.gather(targets), "take the others' shares", SnapshotDropped)
    return True
