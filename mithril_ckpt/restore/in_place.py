"""Plans a restore into live objects."""

from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

from mithril_ckpt.errors import InvalidArgument, StateMismatch
from mithril_ckpt.options import flag
from mithril_ckpt.restore.catalog import Choice
from mithril_ckpt.restore.planning.hyperparameters import Hyperparameters
from mithril_ckpt.restore.planning.plan import RestorePlan, plan_restore
from mithril_ckpt.restore.saved_state import SavedState
from mithril_ckpt.state.place import Place

Planner = Callable[[SavedState, Choice], RestorePlan]


def checked_hyperparameters(given: object) -> str:
    if not isinstance(given, str) or given not in ("saved", "live"):
        raise InvalidArgument(f'hyperparameters must be "saved" or "live", not {given!r}')
    return given


def in_place(
    state: MutableMapping[Any, Any],
    place: Place,
    *,
    replica: int | None = None,
    strict: bool = True,
    cast: bool = False,
    hyperparameters: str | None = None,
) -> Planner:
    """Plans a restore into live objects, from the saved rank that corresponds to this one if there is one.

    `hyperparameters` is None for a reader of another run: it takes the saved settings, with no warning.
    """
    flag(cast, "cast")
    chosen = Hyperparameters(
        is_live=hyperparameters == "live", strict=strict, warns=hyperparameters == "saved"
    )

    def planner(saved: SavedState, choice: Choice) -> RestorePlan:
        world, members, size = len(choice.receipts), choice.receipts[0].members, len(place.ranks)
        plan = partial(plan_restore, state, saved, place, strict=strict, cast=cast, hyperparameters=chosen)
        if replica is None and not place.joined:
            return plan(source_rank=place.local_rank if world == size else None)
        known = members or (0,)
        if replica not in known and not place.joined:
            raise StateMismatch(f"{choice.snapshot} has replicas {list(known)}, and not replica {replica}")
        if not members and world != size:  # A job without replicas is dealt out by rank.
            return plan(source_rank=None)
        saved_size = world // len(known)
        rank = (known.index(replica) if replica in known else 0) * saved_size + place.local_rank
        stand_in = replica not in known or place.local_rank >= saved_size
        return plan(source_rank=rank if saved_size == size else None, stand_in=stand_in, namesake=rank)

    return planner
