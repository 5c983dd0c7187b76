"""Where the Trainer stands in its data, and how to get back there.

The Trainer works out its place from the step, which is wrong once a stream has run out or an epoch was cut
short. It also draws the epoch's order and its workers' seeds from generators that have moved on since.
"""

from collections.abc import Callable, Iterator
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher
from torch.utils.data import IterableDataset
from transformers.trainer_utils import has_length

from mithril_ckpt.errors import warn
from mithril_ckpt.integrations.loader_generators import Generators, parts_of
from mithril_ckpt.integrations.loader_workers import has_started, start_persistent
from mithril_ckpt.integrations.worker_generators import WorkerGenerators, can_follow
from mithril_ckpt.state.walk import is_stateful


class DataPosition:
    """Follows the training loader through one call of `train`, on its thread.

    A stateful loader gives its own state. Any other starts the epoch again with the generators as they were
    then, and leaves out the batches that were trained on. A stream has to read those again.

    Args:
        steps: How many an epoch has, or None for a stream.
        place: What `place` gave for the step that is being resumed.
    """

    def __init__(self, trainer: Any, steps: int | None, place: dict[str, Any] | None) -> None:
        args = trainer.args
        self._trainer, self._place = trainer, None if args.ignore_data_skip else place
        # A place means nothing once any of these has changed.
        self._layout = [args.world_size, trainer._train_batch_size, args.gradient_accumulation_steps, steps]
        self._saved: dict[str, Any] | None = None  # Restored, and not yet applied.
        self._loader: Any = None
        self._reading: Any = None  # The loader, or the copy of it that skips batches.
        self._workers: WorkerGenerators | None = None
        self._generators = Generators({})
        self._epoch = self._fetched = self._trained = self._to_replay = 0
        self._starts_after = 0  # Batches of the first epoch.
        self._is_exhausted = self._is_over = False
        self._at_start: dict[str, Any] = {}
        self._at_fetch: dict[str, Any] | None = None
        self._held: dict[str, Any] | None = None

    def find_start(self, from_step: tuple[int, int]) -> tuple[int, int]:
        """The epoch and its batches that are done. `from_step` is what the Trainer has worked out."""
        if self._place and self._place["layout"] != self._layout:
            self._place, step = None, self._trainer.state.global_step
            warn(
                f"step {step} was saved with another number of ranks, batch size or length of the data. So "
                f"the Trainer goes on after {from_step[1]} batches of epoch {from_step[0]}, which it works "
                "out from the step, and may repeat some rows or leave some out."
            )
        epoch, batches = (self._place["epoch"], self._place["batches"]) if self._place else from_step
        self._starts_after = batches
        return epoch, batches

    def follow(self, loader: Any, *, workers: bool) -> None:
        self._loader = loader
        parts = [] if _keeps_place(loader) else parts_of(loader)  # A stateful one sees to its own.
        self._generators = Generators({type(part).__name__: part for part in parts})
        if workers and can_follow(_inner(loader)):
            self._workers = WorkerGenerators(_inner(loader))

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def place(self) -> dict[str, Any]:
        """The same on all ranks."""
        epoch, batches = (self._epoch + 1, 0) if self._is_over else (self._epoch, self._trained)
        return {"epoch": epoch, "batches": batches, "layout": self._layout}

    def describe(self) -> dict[str, Any]:
        """This rank's."""
        if self._held:
            return self._held
        evaluated = getattr(self._trainer, "_eval_dataloaders", {})  # Those with persistent workers.
        started = [name for name, loader in evaluated.items() if has_started(_inner(loader))]
        position = {
            "rng": self._generators.states(),
            "fetch_rng": self._at_fetch,
            "evaluation_workers": started,
        }
        if _keeps_place(self._loader):
            return position | {"loader": self._loader.state_dict()}
        if not self._is_over:
            position["epoch_start"] = self._at_start
        if self._workers:
            position["workers"] = self._workers.describe(None if self._is_over else self._skippable())
        return position

    def resume(self, saved: dict[str, Any]) -> None:
        """Takes what `describe` gave, for the first epoch to seek."""
        self._saved = saved
        for name in saved.get("evaluation_workers", ()):
            start_persistent(_inner(_evaluation_loader(self._trainer, name)))

    def hold(self) -> None:
        """A longer run goes on with an epoch that is cut short, as if it had not been evaluated here."""
        self._held = self.describe()

    def has_run_out(self) -> bool:
        """Accelerate's loaders know it at their last batch."""
        return self._is_exhausted or bool(self._fetched and getattr(self._reading, "end_of_dataloader", 0))

    def begin_epoch(self, epoch: int, *, is_resumed: bool) -> None:
        self._epoch, self._reading, self._at_start = epoch, self._loader, self._generators.states()
        if self._starts_after and self._saved and "epoch_start" in self._saved:
            self._at_start = self._saved["epoch_start"]
            self._generators.set(self._at_start)
        # Persistent workers had drawn their seed before. Part of an epoch is read from a copy of the loader.
        if is_resumed and not (self._starts_after or self._workers or _keeps_place(self._loader)):
            start_persistent(_inner(self._loader))
            self._generators.set(self._at_start)
        self._fetched = self._trained = self._starts_after
        self._starts_after, self._is_exhausted, self._is_over = 0, False, False

    def end_step(self) -> None:
        self._trained, self._held = self._fetched, None

    def end_epoch(self, *, was_stopped: bool) -> None:
        is_whole = has_length(self._loader) and self._trained == len(self._loader)
        self._is_over = was_stopped or is_whole or (self.has_run_out() and self._trained == self._fetched)
        self._held = None if self._is_over else self._held

    def seek_start(self) -> None:
        """Of an epoch. Does nothing once a batch has been fetched."""
        if self._fetched:
            return
        saved, self._saved = self._saved or {}, None
        if "loader" in saved and _keeps_place(self._loader):
            self._loader.load_state_dict(saved["loader"])
            iter(self._loader)  # Takes the state up, so that the next iterator is the next epoch's.
        if saved:
            self._generators.set(saved["rng"])
        self._at_start = self._generators.states()
        self._resume_workers(saved)

    def seek(self, loader: Any, batches: int, skip: Callable[[Any, int], Any]) -> Any:
        """To the middle of an epoch. Gives the loader to read, and leaves the rest to `fetching`."""
        saved = self._saved or {}
        if "loader" in saved and _keeps_place(loader):
            loader.load_state_dict(saved["loader"])
            return loader
        if self._workers:
            self._to_replay = batches - self._resume_workers(saved)
            return loader
        if saved.get("fetch_rng"):
            # Accelerate collates one batch ahead. Repeating the last fetch gives that batch the same
            # random numbers as before, and the fetch before it only fills the look-ahead.
            self._to_replay = batches if _dispatches(loader) and not _is_stream(loader) else min(batches, 2)
        self._reading = skip(loader, batches - self._to_replay)
        return self._reading

    def fetching(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Goes around the epoch's iterator for one step."""
        saved, self._saved = self._saved or {}, None
        for left in reversed(range(self._to_replay)):
            if not left and not self._workers:
                self._generators.set(saved["fetch_rng"])
            next(batches, None)
        if saved:  # With no fetch so far, the epoch's order is yet to be drawn from the loader's own.
            (self._generators if self._to_replay else Generators({})).set(saved["rng"])
        self._to_replay = 0
        while not self._is_exhausted:
            before = self._generators.states()
            try:
                batch = next(batches)
            except StopIteration:
                self._is_exhausted = True
            else:
                self._at_fetch, self._fetched = before, self._fetched + 1
                yield batch

    def _skippable(self) -> int:
        """For workers. The last batch is read again, since Accelerate starts them only at a fetch."""
        return 0 if _is_stream(self._loader) or _dispatches(self._loader) else max(self._trained - 1, 0)

    def _resume_workers(self, saved: dict[str, Any]) -> int:
        if not self._workers:
            return 0
        states = saved.get("workers") if self._place else None
        return self._workers.resume(states, self._skippable(), is_first_epoch=not self._epoch)


def _evaluation_loader(trainer: Any, name: str) -> Any:
    """None if this script has no such data, as when it was only ever passed to `evaluate`."""
    if name in getattr(trainer, "_eval_dataloaders", {}):
        return trainer._eval_dataloaders[name]
    if isinstance(trainer.eval_dataset, dict):
        return trainer.get_eval_dataloader(name) if name in trainer.eval_dataset else None
    return trainer.get_eval_dataloader() if name == "eval" and trainer.eval_dataset is not None else None


def _inner(loader: Any) -> Any:
    """The loader that Accelerate wraps."""
    return getattr(loader, "base_dataloader", loader)


def _dispatches(loader: Any) -> bool:
    """Then rank 0 makes each batch from several of the inner loader's, so those cannot be counted off."""
    return isinstance(loader, DataLoaderDispatcher)


def _is_stream(loader: Any) -> bool:
    return isinstance(getattr(loader, "dataset", None), IterableDataset)


def _keeps_place(loader: Any) -> bool:
    """Accelerate's loaders all have a `state_dict`, which works only around a stateful one."""
    return is_stateful(loader) and bool(getattr(loader, "use_stateful_dataloader", True))
