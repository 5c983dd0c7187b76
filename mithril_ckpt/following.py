"""Read each new step of a run while its job goes on, without an agent and without claiming it.

Rank 0 finds the step (restore/step_finder.py), and all ranks read it on the one restore path. The job waits
for no follower, so a read may fail halfway. The ranks then read a newer step over it, until one is whole.
"""

import os
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch.distributed as dist
from msgspec import Struct

from mithril_ckpt.errors import CheckpointError, Damaged, StorageError, Timeout
from mithril_ckpt.format.marks import Marks
from mithril_ckpt.options import DEFAULT_TIMEOUT_S, Duration, flag, seconds
from mithril_ckpt.restore.catalog import Choice
from mithril_ckpt.restore.handout import Handout
from mithril_ckpt.restore.in_place import Planner, in_place
from mithril_ckpt.restore.outside import outside_sources
from mithril_ckpt.restore.restorer import Restored, Restorer
from mithril_ckpt.restore.sources import Sources
from mithril_ckpt.restore.step_finder import StepFinder
from mithril_ckpt.snapshot.copier import Copier
from mithril_ckpt.state.place import Place
from mithril_ckpt.state.walk import check_is_dict
from mithril_ckpt.storage.retry import while_backing_off
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.world.agreement import Agreement

_MIXED = "A read was cut short, so the state holds parts of several steps: fill it again before you use it."


def follow(
    state: MutableMapping[Any, Any],
    root: str | os.PathLike[str],
    *,
    timeout: Duration | None = None,
    cast: bool = False,
    strict: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    process_group: "dist.ProcessGroup | None" = None,
) -> "Follower":
    """Fill `state` in place from each newer step of the run at `root`, and yield its `Restored`.

    It takes the newest complete step in any tier, so it skips steps when it falls behind. It waits for a run
    to begin, follows restarts and rollbacks, and ends after the last step of a job that closed. Every rank
    calls it, and gets the same steps. `cast` and `strict` are as in `load_into`.

    `timeout` is the longest wait for a newer step. A `Timeout` leaves the state as it was, and the iterator
    can be asked again.

    >>> for restored in mc.follow({"model": model}, "s3://bucket/run-7"):
    ...     print(restored.step, evaluate(model))
    """
    check_is_dict(state, MutableMapping)
    timeout_s = None if timeout is None else seconds(timeout, "timeout", zero=True)
    planner = partial(in_place, strict=flag(strict, "strict"), cast=flag(cast, "cast"))
    source = Root.at(root, storage_options, timeout_s=min(timeout_s or DEFAULT_TIMEOUT_S, DEFAULT_TIMEOUT_S))
    # How long a rank waits for the others, which may still be at work on the last step.
    agreement = Agreement.of(process_group, max(DEFAULT_TIMEOUT_S, timeout_s or 0))
    place = Place(agreement.ranks, agreement.rank)
    return Follower(state, lambda target: planner(target, place), source, agreement, timeout_s)


class _Offer(Struct, frozen=True):
    """Rank 0's word on what to read next."""

    handout: Handout | None  # None for a rank that is alone.
    is_healthy: bool
    has_surveyed: bool


class Follower(Iterator[Restored]):
    """What `follow` returns, for one thread of each rank. Between two steps it holds nothing of the job's."""

    def __init__(
        self,
        state: MutableMapping[Any, Any],
        planner_for: Callable[[MutableMapping[Any, Any]], Planner],
        root: Root,
        agreement: Agreement,
        timeout_s: float | None,
    ) -> None:
        self._state, self._planner_for, self._agreement = state, planner_for, agreement
        self._finder = StepFinder(root, timeout_s, agreement.beat)
        self._sources, self._copier = Sources(root), Copier()
        self._restorer = self._new_restorer()  # It lasts until a step is whole, and knows if it has written.
        self._given: dict[Any, Any] = {}  # What the last step put in place of the state's Nones.
        self._release = weakref.finalize(self, _release, self._copier, agreement)
        self._release.atexit = False

    def __next__(self) -> Restored:
        if not self._release.alive:
            raise StopIteration
        try:
            # A rank that waits for a throttling root is not stuck.
            with while_backing_off(self._agreement.beat):
                restored = self._read_next()
        except BaseException as error:
            if not self._restorer.wrote:
                raise
            if isinstance(error, Timeout):  # Whoever catches that goes on with the state.
                raise Damaged(f"{error} {_MIXED}") from None
            if isinstance(error, CheckpointError):
                error.args = (f"{error} {_MIXED}",)
            else:
                error.add_note(_MIXED)
            raise
        if restored is None:
            self.close()
            raise StopIteration
        self._restorer = self._new_restorer()
        return restored

    def close(self) -> None:
        """Stop following. Dropping the iterator does the same."""
        self._release()

    def _new_restorer(self) -> Restorer:
        return Restorer(self._sources, self._agreement, self._copier, None, None)

    def _read_next(self) -> Restored | None:
        finder, is_first_rank = self._finder, self._agreement.rank == 0
        finder.start_clock()
        miss: Callable[[], None] | None = None
        while found := self._agree_on_next(miss):
            choice, offer = found
            try:
                restored = self._read(choice, offer)
            except (Damaged, StorageError) as error:
                miss = partial(finder.missed, choice.snapshot, error.with_traceback(None))
                continue
            if is_first_rank:
                finder.took(choice.snapshot)
            return restored
        if self._restorer.wrote:
            raise Damaged(f"{self._sources.root.where} has ended, and has no newer step to read.")
        return None

    def _agree_on_next(self, miss: Callable[[], None] | None) -> tuple[Choice, _Offer] | None:
        """`miss` tells the finder of the last read, here so that all ranks hear if it raises."""
        agreement, finder, choice = self._agreement, self._finder, None

        def decide(_: list[None]) -> _Offer | None:
            nonlocal choice
            if miss:
                miss()
            if not (choice := finder.find()):
                return None
            self._sources = finder.sources
            handout = Handout.of(choice, {}, agreement) if agreement.size > 1 else None
            return _Offer(handout, not Marks.of(choice.receipts).not_finite, finder.has_surveyed)

        offer = agreement.agree(None, decide, (None, _Offer | None), "ask for the next step")
        if offer is None:
            return None
        if choice:
            return choice, offer
        if offer.has_surveyed:
            self._sources = outside_sources(self._sources.root)
        assert offer.handout
        return offer.handout.choice({}, agreement), offer

    def _read(self, choice: Choice, offer: _Offer) -> Restored:
        state, given, handout = self._state, self._given, offer.handout
        # A None takes whatever was saved, at every step: the next value may have another shape.
        blanks = [key for key, value in state.items() if value is None or value is given.get(key)]
        target = {**state, **dict.fromkeys(blanks)} if blanks else state
        representatives = partial(handout.representatives, self._agreement) if handout else None
        planner = self._planner_for(target)
        restored = self._restorer.read(self._sources, choice, representatives, planner, offer.is_healthy)
        if blanks:
            state.update(target)
        self._given = {key: state[key] for key in blanks}
        return restored


def _release(copier: Copier, agreement: Agreement) -> None:
    copier.close()
    agreement.close()
