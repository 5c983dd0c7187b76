"""What a restore or a load tells its caller: why it refused, or what it left out."""

from collections.abc import Collection, Iterator
from itertools import islice

from mithril_ckpt.errors import StateMismatch
from mithril_ckpt.format.tree import Path, show
from mithril_ckpt.restore.planning.planner import MISSING, BasePlanner
from mithril_ckpt.restore.planning.saved_items import Items
from mithril_ckpt.state.classes import cure_for, short_name
from mithril_ckpt.state.place import Place

_SHOWN = 8


def _some(lines: Collection[str], separator: str = ", ") -> str:
    more = [f"and {len(lines) - _SHOWN} more"] if len(lines) > _SHOWN else []
    return separator.join([*list(lines)[:_SHOWN], *more])


def _paths(paths: Collection[Path]) -> str:
    return _some(dict.fromkeys(map(show, paths)))


def _mismatches(plan: BasePlanner) -> str:
    return _some([f"{show(path)} {why}" for path, why in plan.mismatches.items()], "; ")


def no_such_key(items: Items) -> str:
    keys = list(map(repr, islice(items.saved.manifest(items.source_rank or 0).top, _SHOWN + 1)))
    listed = ", ".join(keys if len(keys) <= _SHOWN else [*keys[:_SHOWN], "..."])
    return f"{MISSING}, which has {listed or 'no keys'}"


def refusal(plan: BasePlanner) -> StateMismatch:
    return StateMismatch(
        f"the state does not match the checkpoint, and nothing was written: {_mismatches(plan)}. Build the "
        "state as it was saved, or give restore or load_into strict=False to leave those values as they are"
    )


def of_restore(plan: BasePlanner, place: Place) -> Iterator[str]:
    saved = plan.items.saved.world
    if plan.mismatches:
        none = "" if plan.targets.tensors else ", and loaded no tensor"
        yield f"strict=False left out what does not match{none}: {_mismatches(plan)}"
    if plan.others_left:
        yield (
            f"{saved} ranks saved {_paths(plan.others_left)}, and there are now {place.world}: the values "
            "of the ranks that are gone were left out"
        )
    if plan.unsaved:
        yield f"rank {place.rank} saved no {_paths(plan.unsaved)}, and keeps what it has"
    if plan.spread_out:
        yield (
            f"{_paths(plan.spread_out)} is private to each rank here, but the checkpoint has one value, as "
            f"an imported one does: all {place.world} ranks got it. Leave its key out to keep their own."
        )


def of_load(plan: BasePlanner) -> Iterator[str]:
    if plan.clashes:
        yield (
            f"stages of mc.Merged saved different values as {show(plan.clashes[0])} and under "
            f"{len(plan.clashes) - 1} more names. Only the lowest rank's are loaded; stages must keep the "
            "whole model's names."
        )
    if plan.others_left:
        yield (
            f"ranks saved values of their own as {_paths(plan.others_left)}. Only the lowest rank's are "
            "loaded; keys= can leave them out."
        )
    if plan.unjoined:
        yield (
            f"the shards of {_paths(plan.unjoined)} cannot be joined, so each is loaded as a list of shards"
        )
    for name in dict.fromkeys(plan.classless.values()):
        paths = [path for path, own in plan.classless.items() if own == name]
        yield (
            f"{_paths(paths)} is loaded as plain data. For the {short_name(name)} that was saved, "
            f"{cure_for(name)}."
        )
