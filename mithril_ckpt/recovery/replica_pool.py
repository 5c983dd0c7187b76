"""The pool (restore/pool.py) in which a group's replicas read the checkpoint that they resume from.

Their first ranks settle at the store whether all planned alike. The shares then travel as sums over a link
like that for gradients: every byte is zero on all replicas but one, so the sum is exact.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from typing import Any

import torch

from mithril_ckpt.errors import SnapshotDropped
from mithril_ckpt.format.boxes import Share
from mithril_ckpt.recovery import averaging
from mithril_ckpt.recovery.averaging import Interrupted, LinkFailed, Load
from mithril_ckpt.recovery.incarnation import Incarnation
from mithril_ckpt.recovery.links import Links
from mithril_ckpt.recovery.rules.membership import View
from mithril_ckpt.recovery.rules.progress import Activity
from mithril_ckpt.restore.pool import Common
from mithril_ckpt.state.tensors import bytes_of
from mithril_ckpt.world.waits import poll

_YES, _NO = b"yes", b"no"
_WORD_BYTES = 8
_NAP_S = 0.1
_Stretch = tuple[torch.Tensor, slice]  # Bytes of a target, and those of them that this replica has read.
_CUT_SHORT = "the generation ended while the replicas were reading their checkpoint"


class ReplicaPool:
    """For one generation's resume. It belongs to the training thread."""

    def __init__(
        self, incarnation: Incarnation, opening: View, links: Links, beat: Callable[[], None]
    ) -> None:
        """`beat` tells the replica's other ranks that this one is getting somewhere."""
        self._incarnation, self._opening, self._links, self._beat = incarnation, opening, links, beat
        self._store = incarnation.ckpt_store.under(f"pool/{opening.generation}")
        self.share = Share(opening.index_of(incarnation.name), len(opening.seats))
        # After a failure that was nobody's fault, the pool itself may be the cause.
        self.is_open = self.share.of > 1 and not opening.retries
        self.is_on_device = links.device.type == "cuda"

    @contextmanager
    def meeting(self) -> Iterator[None]:
        self.is_open = False
        with self._incarnation.doing(Activity.WAITING):
            yield

    def agree(self, plans: int) -> bool:
        store, offer = self._store, str(plans).encode()
        if store.compare_set("plans", "", offer) != offer:
            store.set("verdict", _NO)
        elif store.add("alike", 1) == self.share.of:
            store.set("verdict", _YES)
        poll(lambda: store.check(["verdict"]), math.inf, self.share.of, check=self._check_generation)
        return store.get("verdict") == _YES

    def decline(self) -> None:
        """Call after the restore, so that nobody waits for a replica that did without the pool."""
        if self.is_open and self._incarnation.me[1] == 0:
            self._store.set("verdict", _NO)

    def gather(self, targets: Sequence[Common]) -> None:
        """On success the link stays, since others may still be receiving. Abandon it after the next vote."""
        if not targets:
            return
        exchange = self._links.open(self._incarnation, self._opening, self._beat_until)
        try:
            with self._incarnation.doing(Activity.WORKING):
                exchange.sum_words(loads_of(targets, self.share.of))
            return
        except Interrupted:
            cause = _CUT_SHORT
        except (LinkFailed, torch.OutOfMemoryError) as error:
            cause = f"the replicas could not send each other their checkpoint: {error}".partition("\n")[0]
        exchange.abandon()
        raise SnapshotDropped(cause)

    def _beat_until(self, future: futures.Future[Any]) -> None:
        """Or a rank that has finished would give up on this one before the group finds the fault."""
        monitor = self._incarnation.monitor
        with self._incarnation.doing(Activity.WAITING):
            while not monitor.has_left(self._opening.generation):
                self._beat()
                if futures.wait([future], _NAP_S).done:
                    return

    def _check_generation(self) -> None:
        self._beat()
        if self._incarnation.monitor.has_left(self._opening.generation):
            raise SnapshotDropped(_CUT_SHORT)


def loads_of(targets: Sequence[Common], senders: int) -> Iterator[Load]:
    """The targets' bytes end to end, a bucket at a time."""
    stretches: list[_Stretch] = []
    room = averaging.BUCKET_BYTES
    for target in targets:
        memory, (start, stop) = bytes_of(target.tensor), target.own
        while len(memory):
            part, memory = memory[:room], memory[room:]
            stretches.append((part, slice(max(start, 0), max(stop, 0))))
            start, stop, room = start - len(part), stop - len(part), room - len(part)
            if not room:
                yield _CheckedLoad(stretches, senders)
                stretches, room = [], averaging.BUCKET_BYTES
    if stretches:
        yield _CheckedLoad(stretches, senders)


class _CheckedLoad:
    """One buffer: a table of words, the sums of its rows and of its columns, and a count of the senders.

    The sums add up as the words do, so they check the bytes all the way from the replica that read them.
    """

    def __init__(self, stretches: list[_Stretch], senders: int) -> None:
        self._stretches, self._senders = stretches, senders
        self._sizes = [len(memory) for memory, _ in stretches]
        words = -(-sum(self._sizes) // _WORD_BYTES)
        self._columns = math.isqrt(words)
        self._rows = -(-words // self._columns)
        self.count = self._rows * self._columns + self._rows + self._columns + 1

    def pack(self, words: torch.Tensor) -> None:
        table, checks, parts = self._split(words.zero_())
        owned = [(part[own], memory[own]) for part, (memory, own) in zip(parts, self._stretches, strict=True)]
        if owned := [(part, memory) for part, memory in owned if len(memory)]:
            for part, memory in owned:
                part.copy_(memory)
            checks[:-1] = _sums(table)
        checks[-1] = 1

    def unpack(self, words: torch.Tensor) -> None:
        table, checks, parts = self._split(words)
        if not ((checks[:-1] == _sums(table)).all() & (checks[-1] == self._senders)):
            raise LinkFailed("some bytes changed on their way")
        with torch.inference_mode():  # A target may have been made in it.
            for part, (memory, _) in zip(parts, self._stretches, strict=True):
                memory.copy_(part)

    def _split(self, words: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, Sequence[torch.Tensor]]:
        table, checks = words.split([self._rows * self._columns, self._rows + self._columns + 1])
        parts = table.view(torch.uint8)[: sum(self._sizes)].split(self._sizes)
        return table.view(self._rows, self._columns), checks, parts


def _sums(table: torch.Tensor) -> torch.Tensor:
    return torch.cat((table.sum(1), table.sum(0)))
