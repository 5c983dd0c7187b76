"""Where a loader that Accelerate prepared stands in its data, and how to get back there.

A *pass* is one iteration over the loader. A resume begins the pass again, with the generators as they were
then, so that it has the same order. It then jumps ahead by index or by the dataset's state where it can, and
loads batches where it cannot. Accelerate loads one batch ahead of the one that it yields, so the last fetch
is repeated with the generators as they were before it: that gives the waiting batch the same random numbers.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, SeedableRandomSampler
from torch.utils.data import IterableDataset

from mithril_ckpt.errors import InvalidArgument, warn
from mithril_ckpt.integrations.loader_generators import Generators, own_generators, parts_of
from mithril_ckpt.integrations.loader_workers import has_started, start_persistent
from mithril_ckpt.integrations.worker_generators import WorkerGenerators, can_follow
from mithril_ckpt.state.walk import is_stateful

Place = dict[str, Any]
# Of a place, what is the same on all ranks, and so still means something on another number of them.
SHARED = ("size", "iteration", "next_iteration", "seeds", "done", "is_at_end")
_set_class = vars(object)["__class__"].__set__  # Accelerate's loaders have a property of that name.


@dataclass(eq=False)
class Pass:
    batches: Iterator[Any]
    place: Place  # The loader's before the pass, with `done`, and with the generators at `start` and `fetch`.


class _Replaceable:
    """Stands between Accelerate and the iterator of the loader that it wraps."""

    inner: Any

    def __next__(self) -> Any:
        return next(self.inner)


class PreparedLoader:
    def __init__(self, loader: Any, name: str) -> None:
        if not isinstance(loader, DataLoaderShard | DataLoaderDispatcher):
            raise InvalidArgument(f"MithrilCheckpoint cannot resume {name}, a {type(loader).__name__}")
        self.loader, self.name, self._stock_iter = loader, name, type(loader).__iter__
        self._base = base = loader.base_dataloader
        self.parts = {f"{name}.{type(part).__name__}": part for part in parts_of(base)}
        self._seedable = [part for part in self.parts.values() if isinstance(part, SeedableRandomSampler)]
        self._is_dispatcher = isinstance(loader, DataLoaderDispatcher)
        # How many of the inner loader's batches make one of Accelerate's.
        gathers = self._is_dispatcher and not loader.split_batches and not loader.submesh_tp
        self._group = loader.state.num_processes if gathers else 1
        is_stream = isinstance(base.dataset, IterableDataset)
        self._by_state = is_stream and loader.use_stateful_dataloader and is_stateful(base.dataset)
        self._by_index = not is_stream and not base.num_workers
        # Workers report only their global generators. To move others on, they must load the batches again.
        in_workers = [*parts_of(base.dataset), base.collate_fn]
        has_others = bool(own_generators({str(id(part)): part for part in in_workers}))
        self._follows_workers = can_follow(base) and not (is_stream or self._is_dispatcher or has_others)
        self._workers: WorkerGenerators | None = None
        self._unstarted: Place = {}  # What was restored of persistent workers, until they start.
        self.size = {"samples_per_step": self._samples_per_step(), "batches": _length(loader)}
        self._warn_of_limits()

    @contextmanager
    def iterating_by(self, batches: Callable[[], Iterator[Any]]) -> Iterator[None]:
        """Inside this block, `batches` takes the place of the loader's `__iter__`."""
        kind = type(self.loader)
        _set_class(self.loader, type(kind.__name__, (kind,), {"__iter__": lambda _: batches()}))
        self._workers = WorkerGenerators(self._base) if self._follows_workers else None
        try:
            yield
        finally:
            _set_class(self.loader, kind)
            if self._workers:
                self._workers.close()

    def between_passes(self) -> Place:
        """All that the next pass depends on, but for the generators."""
        base, early = self._base, self._early_iterator()
        has_state = self._by_state and base._iterator is not None and early is None
        return {
            "size": self.size,
            "iteration": self.loader.iteration,
            "seeds": [[sampler.initial_seed, sampler.epoch] for sampler in self._seedable],
            "done": None,
            "is_at_end": self.loader.end_of_dataloader,  # A `break` leaves it, and accumulation looks at it.
            "early_seed": None if early is None else early._base_seed,
            "has_workers": early is None and has_started(base),
            "state": copy.deepcopy(base.state_dict()) if has_state else None,
            "workers": self._workers and self._workers.describe(None),
        } | self._unstarted

    def in_pass(self, current: Pass) -> Place:
        workers = self._workers and self._workers.describe(max(current.place["done"] - 1, 0))
        return current.place | {"next_iteration": self.loader.iteration, "workers": workers}

    def go_between_passes(self, place: Place) -> None:
        """This draws from the generators."""
        base, early = self._base, self._early_iterator()
        if place.get("early_seed") is None:
            if self.loader.use_stateful_dataloader:
                base.load_state_dict({})
            base._iterator = None
        elif base.num_workers and (early is None or early._base_seed != place["early_seed"]):
            self._inexact("its workers began inside prepare(), with another seed. Call set_seed before that")
        if self._by_state and place.get("state"):
            base.load_state_dict(copy.deepcopy(place["state"]))
            iter(base)  # Takes the state up, so that the next iterator is the next pass's.
        if place.get("has_workers") and self._workers:
            self._workers.resume(place["workers"], 0, is_first_epoch=False)
            self._unstarted = {key: place[key] for key in ("has_workers", "workers")}
        elif place.get("has_workers"):
            start_persistent(base)
            self._inexact("if its persistent workers draw random numbers, those start over")
        self.loader.iteration, self.loader.end_of_dataloader = place["iteration"], place["is_at_end"]
        for sampler, (seed, epoch) in zip(self._seedable, place["seeds"], strict=False):
            sampler.initial_seed, sampler.epoch = seed, epoch

    def begin(self, generators: Generators) -> Pass:
        place = self.between_passes() | {"done": 0, "start": generators.states()}
        self._unstarted = {}
        return Pass(self._stock_iter(self.loader), place)

    def before_fetch(self, current: Pass, states: dict[str, Any]) -> None:
        current.place["fetch"] = states
        if self._by_state and current.place["done"]:
            current.place["fetch_state"] = copy.deepcopy(self._base.state_dict())

    def resume(self, place: Place, generators: Generators) -> Pass:
        """The pass that `place` was in. After a resize it has only what is `SHARED`, and perhaps `start`."""
        done = place["done"]
        self.go_between_passes(place)
        place.setdefault("start", generators.states())
        generators.set(place["start"])
        batches, self._unstarted = self._stock_iter(self.loader), {}
        if self._workers:
            is_first = not place.get("has_workers")
            skipped = self._workers.resume(place.get("workers"), max(done - 1, 0), is_first_epoch=is_first)
            for _ in range(done - skipped):
                next(batches, None)
        elif done:
            self._repeat(batches, place, generators)
        self.loader.iteration = place["next_iteration"]
        return Pass(batches, place)

    def _repeat(self, batches: Iterator[Any], place: Place, generators: Generators) -> None:
        self._fetch_first(batches, source := _Replaceable())
        if place["done"] == 1:
            return
        before = generators.states()
        for _ in range(self._jump(place, source, generators) - 1):
            next(batches, None)
        if "fetch" in place:
            self._check_draws(before, generators.states(), place["fetch"])
            generators.set(place["fetch"])
        next(batches, None)

    def _fetch_first(self, batches: Iterator[Any], source: _Replaceable) -> None:
        """The first batch is always loaded, since a short last one is filled up from it."""

        def inner_iterator() -> _Replaceable:
            del self._base.__iter__  # Before a worker is sent the loader's parts.
            source.inner = iter(self._base)
            return source

        self._base.__iter__ = inner_iterator  # Accelerate calls it by name.
        next(batches, None)

    def _jump(self, place: Place, source: _Replaceable, generators: Generators) -> int:
        """From the first batch. Gives the number of fetches that are left to repeat."""
        base, left = self._base, int(place["done"]) - 1
        if self._by_state and "fetch_state" in place and left > 1:
            with generators.kept():
                base.load_state_dict(copy.deepcopy(place["fetch_state"]))
                source.inner = base._iterator = base._get_iterator()
            if base.num_workers:
                self._inexact("if its workers draw random numbers outside the dataset's state, those differ")
            return 1
        if not self._by_index:
            return left
        if not self._is_dispatcher or self.loader.state.process_index == 0:
            with suppress(StopIteration):
                for _ in range((left - 1) * self._group):
                    source.inner._next_index()
        return 1

    def _check_draws(self, before: Place, after: Place, saved: Place) -> None:
        if shared := [name for name, state in after.items() if before[name] != state != saved.get(name)]:
            self._inexact(
                f"it draws from the generator {shared[0]!r} as it goes, and so does the training loop. If "
                "that decides the order of the data, give the sampler or the dataset a generator of its own"
            )

    def _early_iterator(self) -> Any:
        """With use_stateful_dataloader, `prepare` makes the first pass's iterator, and its workers start."""
        return self._base._iterator if getattr(self._base, "_initial_iter_for_state_dict", False) else None

    def _samples_per_step(self) -> int:
        """On all ranks together. A sampler that has no `batch_size` counts in batches."""
        parts = self.parts.values()
        sizes = (getattr(part, "batch_size", None) for part in reversed(parts))
        shares = (
            getattr(part, "num_processes", 1) for part in parts if not getattr(part, "split_batches", 0)
        )
        return int(next(filter(None, sizes), 1) * max(self._group, *shares))

    def _warn_of_limits(self) -> None:
        if self._base.num_workers and not self._base.in_order:
            self._inexact("it has in_order=False")
        stateful = (part for part in self.parts.values() if part is not self._base and is_stateful(part))
        if not self._by_state and (part := next(stateful, None)) is not None:
            self._inexact(
                f"the state_dict of its {type(part).__name__} is not used, and a resume repeats the epoch's "
                "order from the generators and set_epoch. Only an IterableDataset's is used, with "
                "use_stateful_dataloader=True and unless Accelerate shards it by sample"
            )

    def _inexact(self, cause: str) -> None:
        warn(f"the Accelerator's {self.name} may not resume exactly: {cause}.")


def _length(loader: Any) -> int | None:
    """Not a stream's: asking would make its loader warn if it then gives more."""
    with suppress(TypeError):
        return None if isinstance(loader.dataset, IterableDataset) else len(loader)
    return None
