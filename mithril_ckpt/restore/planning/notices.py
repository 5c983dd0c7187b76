"""What a restore or a load tells its caller: why it refused, or what it left out."""

from collections.abc import Collection

from mithril_ckpt.errors import StateMismatch
from mithril_ckpt.format.tree import Path, show
from mithril_ckpt.restore.planning.values import ValuePlanner
from mithril_ckpt.state.classes import cure_for, short_name
from mithril_ckpt.state.place import Place

_SHOWN = 8


def _some(lines: Collection[str], separator: str = ", ") -> str:
    more = [f"and {len(lines) - _SHOWN} more"] if len(lines) > _SHOWN else []
    return separator.join([*list(lines)[:_SHOWN], *more])


def _paths(paths: Collection[Path]) -> str:
    return _some(dict.fromkeys(map(show, paths)))


def _mismatches(values: ValuePlanner) -> str:
    return _some([f"{show(path)} {why}" for path, why in values.mismatches.items()], "; ")


def refusal(values: ValuePlanner) -> StateMismatch:
    return StateMismatch(
        f"the state does not match the checkpoint, and nothing was written: {_mismatches(values)}. Build the "
        "state as it was saved, or give restore or load_into strict=False to leave those values as they are"
    )


def of_restore(values: ValuePlanner, place: Place) -> list[str]:
    notices, saved = [], values.items.saved.world
    if values.mismatches:
        none = "" if values.targets.tensors else ", and loaded no tensor"
        notices.append(f"strict=False left out what does not match{none}: {_mismatches(values)}")
    if values.others_left:
        notices.append(
            f"{saved} ranks saved {_paths(values.others_left)}, and there are now {place.world}: the values "
            "of the ranks that are gone were left out"
        )
    if values.unsaved:
        notices.append(f"rank {place.rank} saved no {_paths(values.unsaved)}, and keeps what it has")
    if values.spread_out:
        notices.append(
            f"{_paths(values.spread_out)} is private to each rank here, but the checkpoint has one value, as "
            f"an imported one does: all {place.world} ranks got it. Leave its key out to keep their own."
        )
    return notices


def of_load(values: ValuePlanner) -> list[str]:
    notices = []
    if values.clashes:
        notices.append(
            f"stages of mc.Merged saved different values as {show(values.clashes[0])} and under "
            f"{len(values.clashes) - 1} more names. Only the lowest rank's are loaded; stages must keep the "
            "whole model's names."
        )
    if values.others_left:
        notices.append(
            f"ranks saved values of their own as {_paths(values.others_left)}. Only the lowest rank's are "
            "loaded; keys= can leave them out."
        )
    if values.unjoined:
        notices.append(
            f"the shards of {_paths(values.unjoined)} cannot be joined, so each is loaded as a list of shards"
        )
    for name in dict.fromkeys(values.classless.values()):
        paths = [path for path, own in values.classless.items() if own == name]
        notices.append(
            f"{_paths(paths)} is loaded as plain data. For the {short_name(name)} that was saved, "
            f"{cure_for(name)}."
        )
    return notices
