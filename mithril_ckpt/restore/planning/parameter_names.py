"""Finds an optimizer's parameters among the saved ones after the script has added or removed some."""

from collections.abc import Sequence
from typing import Any

from torch.nn import Module

from mithril_ckpt.format.tree import Part, Path, show
from mithril_ckpt.restore.planning.live_values import part_for
from mithril_ckpt.restore.planning.planner import BasePlanner
from mithril_ckpt.state.markers import undeclared
from mithril_ckpt.state.modules import ModuleSurvey
from mithril_ckpt.state.optimizers import OTHER_PARAMS, name_parameters

_NO_ID = 0


def note_new_modules(planner: BasePlanner, live: Any, path: Path) -> None:
    """Of a value that was not saved. Its parameters need names too, or they would go by position."""
    if isinstance(module := undeclared(live), Module):
        planner.parameter_names.append((path, ModuleSurvey(module).parameter_names))


def as_saved(
    planner: BasePlanner, path: Path, ids: list[int], names: list[Part], saved: Sequence[Part]
) -> list[Part]:
    """`names`, in the form that finds the most of `saved`.

    Names have their module's path only if there are several modules, so one more or fewer changes them all.
    """
    modules, known = planner.parameter_names, set(saved)
    with_paths = name_parameters([*ids, _NO_ID], modules)[:-1]
    bare = (
        [own.get(one, name) for one, name in zip(ids, with_paths, strict=True)]
        for place, own in modules
        if place not in planner.mismatches
    )
    forms = [
        [part_for(name, path) for name in form] for form in (with_paths, *bare) if len(set(form)) == len(ids)
    ]
    names = max([names, *forms], key=lambda form: sum(type(one) is not int and one in known for one in form))
    # Those that are in no module go by position, which the others have shifted.
    own, theirs = ([name for name in some if type(name) is int] for some in (names, saved))
    if len(own) == len(theirs):
        moved: dict[Part, Part] = dict(zip(own, theirs, strict=True))
        return [moved.get(name, name) for name in names]
    if own and theirs:
        planner.warnings.append(
            f"{show(path)} has {len(own)} parameters that are in no module of the state, and {len(theirs)} "
            "were saved. They were matched by position, which is right only if the change is at their end."
        )
    return names


def left_out(planner: BasePlanner, path: Path, parameters: dict[Part, Any]) -> set[int]:
    """The ids of the parameters that strict=False leaves alone. Their saved state would not suit them."""
    if planner.strict or not (skipped := planner.mismatches):
        return set()
    found = {
        one
        for place, own in planner.parameter_names
        for one, name in own.items()
        if (*place, name) in skipped
    }
    return found | {id(one) for name, one in parameters.items() if (*path, OTHER_PARAMS, name) in skipped}
