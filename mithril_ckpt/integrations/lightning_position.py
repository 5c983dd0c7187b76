"""Where a Lightning fit stands in its epoch's data, and how to get back there.

Lightning's own resume starts a plain loader over, makes the iterator before the sampler knows its epoch,
and keeps only rank 0's loader state. This replaces that part of it.
"""

from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from lightning.fabric.utilities import distributed
from lightning.pytorch import Trainer
from lightning.pytorch.loops import fetchers

from mithril_ckpt.integrations.loader_workers import has_started, start_persistent
from mithril_ckpt.state.markers import RNG
from mithril_ckpt.state.walk import is_stateful


class DataPosition:
    """A stateful loader gives its own state. Any other is replayed from the start of the epoch, with the
    generators as they were when its iterator was made and when its first batch was drawn.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._loop: Any = trainer.fit_loop
        self._marks: dict[str, Any] = {}

    def mark(self, moment: str) -> None:
        self._marks[moment] = self._generator_states()

    def describe(self) -> dict[str, Any]:
        loaders, started = self._loaders(), any(map(has_started, self._validation_loaders()))
        position = {"now": self._generator_states(), "marks": self._marks, "validation_workers": started}
        if not all(map(is_stateful, loaders)):
            return position
        # From a loader without a length, Lightning fetches one batch ahead.
        ahead = getattr(self._loop._data_fetcher, "batches", [])
        return position | {"loaders": [loader.state_dict() for loader in loaders], "ahead": ahead}

    def seek(self, saved: dict[str, Any], fetcher: Any) -> None:
        """To the middle of an epoch."""
        done, self._marks = self._loop.epoch_loop.batch_progress.current.ready, saved["marks"]
        self._start_validation_workers(saved)
        if "loaders" in saved:
            if self._orders():
                self._begin_again(fetcher)
            self._load(saved, fetcher)
            fetcher.batches = saved["ahead"]
            fetcher.fetched = done + len(saved["ahead"])
        else:
            self._begin_again(fetcher)
            # When `training_step` takes `dataloader_iter`, the fetcher hands out an iterator, not batches.
            for _ in range(done):
                next(getattr(fetcher, "iterator_wrapper", fetcher), None)
        self._set_generators(saved["now"])

    def seek_end(self, saved: dict[str, Any], fetcher: Any) -> None:
        """To the end of an epoch, so that the next one is shuffled as it would have been."""
        self._start_validation_workers(saved)
        if "loaders" in saved:
            self._load(saved, fetcher)
        self._set_generators(saved["now"])

    def _start_validation_workers(self, saved: dict[str, Any]) -> None:
        if saved.get("validation_workers"):
            self._loop.trainer.validating = True
            self._loop.epoch_loop.val_loop.setup_data()
            self._loop.trainer.training = True
            for loader in self._validation_loaders():
                start_persistent(loader)

    def _validation_loaders(self) -> list[Any]:
        combined = self._loop.epoch_loop.val_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    def _begin_again(self, fetcher: Any) -> None:
        self._set_generators(self._marks["iterator"])
        for loader in self._loaders():
            # Persistent workers draw their seed only when they start, which was in the first epoch.
            if getattr(loader, "persistent_workers", False) and not self._loop.trainer.current_epoch:
                loader._iterator = None
        iter(fetcher)
        self._set_generators(self._marks["first_batch"])

    def _load(self, saved: dict[str, Any], fetcher: Any) -> None:
        with ExitStack() as stack:
            for order in self._orders():
                stack.enter_context(patch.object(order, "reset", lambda: None))
            for loader, state in zip(self._loaders(), saved["loaders"], strict=True):
                loader.load_state_dict(state)
            fetchers._DataFetcher.__iter__(fetcher)  # Without fetching ahead.

    def _orders(self) -> list[Any]:
        """Lightning shards a sampler that it does not know by listing it anew for every iterator.

        That hides the sampler from its stateful loader, and torchdata's own shuffling is such a sampler.
        """
        wrapper = distributed.DistributedSamplerWrapper
        return [one.dataset for one in self._samplers() if isinstance(one, wrapper)]

    def _samplers(self) -> list[Any]:
        owners = ((getattr(loader, "batch_sampler", None), loader) for loader in self._loaders())
        return [getattr(loader if batch is None else batch, "sampler", None) for batch, loader in owners]

    def _loaders(self) -> list[Any]:
        return list(self._loop._combined_loader.flattened)

    def _generators(self) -> list[torch.Generator]:
        owners = [*self._loaders(), *self._samplers(), *(order._sampler for order in self._orders())]
        found = (getattr(owner, "generator", None) for owner in owners)
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _generator_states(self) -> dict[str, Any]:
        own = [generator.get_state().numpy().tobytes() for generator in self._generators()]
        return {"global": RNG().state_dict(), "loaders": own}

    def _set_generators(self, states: dict[str, Any]) -> None:
        RNG().load_state_dict(states["global"])
        for generator, state in zip(self._generators(), states["loaders"], strict=False):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
