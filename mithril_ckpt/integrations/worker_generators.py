"""Keeps the global generators of a DataLoader's workers, so that a resume need not load an epoch again.

Workers run ahead of training, so asking them at a save would be too late. Each sends its generators' state
along with every batch, and the loader's iterator takes it off again.
"""

import copy
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.data import DataLoader, dataloader

from mithril_ckpt.integrations.framework_checks import TESTED_TORCH, Framework
from mithril_ckpt.state.markers import RNG

ITERATORS = Framework(
    "torch",
    TESTED_TORCH,
    uses={
        "torch.utils.data:DataLoader": "_get_iterator .in_order ._iterator",
        "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter": """_next_data _reset ._sampler_iter
            ._shutdown _try_put_index ._worker_queue_idx_cycle""",
    },
)
_States = list[dict[str, Any] | None]  # By worker. None is as it was seeded.
_KEPT = 3  # Before the last batch that was trained on, after it, and after the one that Accelerate holds.


def can_follow(loader: Any) -> bool:
    """Whether it has workers that take batches in turn, have not started, and are started by torch itself."""
    is_torchs = getattr(type(loader), "_get_iterator", None) is DataLoader._get_iterator
    return is_torchs and loader.num_workers > 0 and loader.in_order and loader._iterator is None


class WorkerGenerators:
    """Makes the iterators of one loader until `close`, on the thread that reads it."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._seeded_from = b""  # The generator that gave the running workers their seeds, as it was then.
        self._keeps_seed = False
        self._resumed: tuple[int, _States] | None = None  # Where the next iterator starts.
        self._unused: _States = [None] * loader.num_workers
        # Each is a number of this epoch's batches, and the states after them.
        self._first = 0, self._unused
        self._newest = deque([self._first], maxlen=_KEPT)
        self._iterators: WeakSet[_Iterator] = WeakSet()
        self._is_mixed = False  # A second iterator, such as a callback's, has upset the count.
        vars(loader)["_get_iterator"] = self._start

    def close(self) -> None:
        """Persistent workers that have started go on, as they would have."""
        vars(self._loader).pop("_get_iterator", None)

    def describe(self, batches: int | None) -> dict[str, Any]:
        """After that many of this epoch's batches if they are known, or else earlier. None is at its end."""
        if batches is None:
            done, states = 0, self._lasting()
        elif self._is_mixed:
            done, states = 0, self._unused
        else:
            done, states = next((each for each in self._newest if each[0] == batches), self._first)
        return {"batches": done, "states": states, "seeded_from": self._seeded_from}

    def resume(self, saved: dict[str, Any] | None, batches: int, *, is_first_epoch: bool) -> int:
        """Has the next iterator leave out up to `batches`, and gives how many it will."""
        if saved is None or len(saved["states"]) != len(self._unused):
            saved = {"batches": batches, "states": self._unused, "seeded_from": self._seeder_state()}
        self._resumed = min(batches, saved["batches"]), saved["states"]
        self._seeded_from = saved["seeded_from"]
        self._keeps_seed = self._loader.persistent_workers and not is_first_epoch
        return self._resumed[0]

    def begin_epoch(self) -> int:
        """For the iterator. Gives how many batches it is to leave out."""
        self._first, self._resumed = self._resumed or (0, self._lasting()), None
        self._newest = deque([self._first], maxlen=_KEPT)
        return self._first[0]

    def note(self, worker: int, state: dict[str, Any] | None) -> None:
        """For the iterator, as it hands out a batch."""
        done, states = self._newest[-1]
        self._newest.append((done + 1, [*states[:worker], state, *states[worker + 1 :]]))

    def _lasting(self) -> _States:
        return self._newest[-1][1] if self._loader.persistent_workers else self._unused

    def _seeder_state(self) -> bytes:
        return (self._loader.generator or torch.default_generator).get_state().numpy().tobytes()

    def _start(self) -> "_Iterator":
        self._loader.check_worker_number_rationality()
        loader = copy.copy(self._loader)
        states = self._resumed[1] if self._resumed else self._unused
        worker = _Worker(loader.worker_init_fn, loader.collate_fn, states)
        loader.worker_init_fn, loader.collate_fn = worker.start, worker.collate
        if self._keeps_seed:  # They drew it in an earlier epoch, so this one must not pay for it.
            state = torch.frombuffer(bytearray(self._seeded_from), dtype=torch.uint8)
            loader.generator = torch.Generator().set_state(state)
        else:
            self._seeded_from = self._seeder_state()
        self._is_mixed = any(not one._shutdown for one in self._iterators)
        self._iterators.add(iterator := _Iterator(loader, self))
        return iterator


@dataclass
class _Report:
    """Not a container, which the thread that pins memory would go through."""

    worker: int
    state: dict[str, Any] | None


class _Worker:
    """Runs in a worker, around the loader's own two functions."""

    def __init__(self, start: Callable[[int], None] | None, collate: Callable[[Any], Any], states: _States):
        self._start, self._collate, self._states = start, collate, states

    def start(self, worker: int) -> None:
        if self._start:
            self._start(worker)
        self._number, self._seeded = worker, RNG().state_dict()
        if state := self._states[worker]:
            RNG().load_state_dict(state)

    def collate(self, rows: Any) -> tuple[Any, _Report]:
        batch, state = self._collate(rows), RNG().state_dict()
        return batch, _Report(self._number, None if state == self._seeded else state)


class _Iterator(dataloader._MultiProcessingDataLoaderIter):
    def __init__(self, loader: DataLoader[Any], owner: WorkerGenerators) -> None:
        self._owner = owner
        super().__init__(loader)

    def _reset(self, *args: Any, **kwargs: Any) -> None:
        self._to_skip = self._owner.begin_epoch()
        super()._reset(*args, **kwargs)

    def _try_put_index(self) -> None:
        """A batch that is left out still uses up a worker's turn, so the others go where they went."""
        for _ in range(self._to_skip):
            next(self._sampler_iter, None)
            next(self._worker_queue_idx_cycle)
        self._to_skip = 0
        super()._try_put_index()

    def _next_data(self) -> Any:
        batch, report = super()._next_data()  # type: ignore[no-untyped-call]
        self._owner.note(report.worker, report.state)
        return batch
