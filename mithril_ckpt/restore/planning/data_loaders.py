"""Makes torchdata's loader resume exactly. Its `load_state_dict` only notes a state for its next iterator."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader

from mithril_ckpt.state.markers import RNG
from mithril_ckpt.state.walk import is_stateful


@contextmanager
def resuming(live: Any, *, sets_rng: bool) -> Iterator[None]:
    """Around any object's `load_state_dict`.

    The iterator is not made here, since the caller may have yet to tell the sampler its epoch.
    """
    in_use = getattr(live, "_iterator", None) if isinstance(live, DataLoader) else None
    yield
    if isinstance(live, DataLoader) and getattr(live, "next_iter_state", None) is not None:
        # Without an RNG in the state, a dataset's own state may be what sets the generators.
        if sets_rng or not is_stateful(live.dataset):
            _undo_next_draws(live)
        if in_use is not None:
            _redirect(in_use, live)


def _undo_next_draws(loader: Any) -> None:
    """Making an iterator draws from torch's generator, and the run that was saved made none at this point."""

    def resumed_iterator() -> Any:
        del loader._get_iterator
        before = RNG().state_dict()
        try:
            return loader._get_iterator()
        finally:
            RNG().load_state_dict(before)

    loader._get_iterator = resumed_iterator


def _redirect(iterator: Any, loader: Any) -> None:
    """A loop that is in the middle of an epoch holds on to its iterator, as when a step is taken again."""

    def next_data() -> Any:
        if loader._iterator is None or loader._initial_iter_for_state_dict:
            iter(loader)
        return next(loader._iterator)

    iterator._next_data = next_data
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()
