"""Which of a state's tensors training writes, and what is a fault in each.

    A tensor                                                                  Rule
    needs a gradient, or is stepped by an optimizer of the state              FINITE
    is optimizer state: a sum or an average, by its name                      FINITE
    is optimizer state: a minimum or a maximum, by its name                   NO_NAN
    is any other optimizer state                                              AS_FIRST_SAVED
    is a part of a Shards with `stepped_by`, and no minimum or maximum        FINITE
    is in a module's state_dict, and an optimizer's names it or steps it      FINITE
    is in a module's state_dict, where it may be a buffer                     NO_NAN
    is a buffer, a frozen parameter, a gradient or anything else              none

The parts of a tensor subclass or a sparse tensor have the rule of the whole.
"""

import re
from enum import IntEnum
from functools import cache
from typing import Any

from torch.nn import Parameter

from mithril_ckpt.format.tree import Part, Path
from mithril_ckpt.state import optimizers
from mithril_ckpt.state.walk import Walk

# Those of torch, Transformers and bitsandbytes that the words below would not tell.
_SUMS = {"max_exp_avg_sq", "exp_inf", "row_var", "col_var", "variance", "ax"}
_SUMS |= {"state1", "state2", "absmax1", "absmax2"}
_SUM_WORDS = {"avg", "average", "momentum", "moment", "sum", "sq", "square", "squared", "acc", "accumulator"}
_EXTREME_WORDS = {"min", "minimum", "max", "maximum", "best", "lowest", "highest", "smallest", "largest"}
# DCP, and many scripts, turn a module's state_dict into a plain dict, and keep it under one of these.
_MODULE_KEYS = {"model", "module", "state_dict", "model_state", "model_state_dict"}


class Rule(IntEnum):
    """From the mildest to the strictest."""

    NO_NAN = 1
    AS_FIRST_SAVED = 2  # NO_NAN if it was not finite when it was first saved, and otherwise FINITE.
    FINITE = 3


@cache
def _rule_for_state(name: Part) -> Rule:
    words = set(re.findall("[a-z]+", str(name).lower()))
    if name not in _SUMS and words & _EXTREME_WORDS:
        return Rule.NO_NAN
    return Rule.FINITE if name in _SUMS or words & _SUM_WORDS else Rule.AS_FIRST_SAVED


def _flattened(key: Part) -> tuple[str, str] | None:
    """The parameter and the name in a key of DCP's flattened optimizer state: "state.fc.bias.exp_avg"."""
    if type(key) is not str or not key.startswith("state."):
        return None
    parameter, _, name = key.removeprefix("state.").rpartition(".")
    return (parameter, name) if parameter and _rule_for_state(name) is Rule.FINITE else None


class Trained:
    """The `rules` of one walk's tensors, by index. It keeps no tensor.

    They hold for later walks with the same layout, as long as `signature` gives the same.
    """

    def __init__(self, walk: Walk) -> None:
        reals = walk.optimizers + walk.held_optimizers
        idle = optimizers.frozen(reals)
        stepped = {id(one): one for one in optimizers.parameters_in(reals) if id(one) not in idle}
        with_state = optimizers.with_state(reals)
        wholes = [_whole_of(walk, index) for index in range(len(walk.tensors))]
        # A state_dict has other tensors over the same memory.
        absent = stepped.keys() - {id(tensor) for _, tensor in wholes}
        memory = {one for key in absent if (one := optimizers.memory_of(stepped[key])) and one[0]}
        self._note_dicts(walk, [path for path, _ in wholes])
        self.rules: dict[int, Rule] = {}
        self._switchable: list[int] = []  # Those whose `requires_grad` decides.
        for index, (path, tensor) in enumerate(wholes):
            if "context" in walk.origins[index][0][len(path) :]:  # A subclass's settings.
                continue
            rule: Rule | None
            if index >= walk.first_part and walk.origins[index][1].optimizer_state:
                rule = Rule.NO_NAN if _rule_for_state(path[-1]) is Rule.NO_NAN else Rule.FINITE
            elif isinstance(tensor, Parameter) or (tensor.requires_grad and tensor.is_leaf):
                rule = Rule.FINITE if tensor.requires_grad or id(tensor) in stepped else None
                if id(tensor) not in with_state:
                    self._switchable.append(index)
            elif id(tensor) in stepped or (memory and optimizers.memory_of(tensor) in memory):
                rule = Rule.FINITE
            else:
                rule = self._rule_by_place(walk, path)
            if rule:
                self.rules[index] = rule

    def signature(self, walk: Walk) -> object:
        tensors = (*map(walk.tensors.__getitem__, self._switchable), *walk.wholes.values())
        return list(map(optimizers.learns, tensors)), len(walk.owned), walk.contents

    def _note_dicts(self, walk: Walk, paths: list[Path]) -> None:
        """Finds the parameters that optimizers' state_dicts name, and the plain dicts that are modules'."""
        self._names: set[Part] = set()
        for path in paths:
            if walk.contents.get(path[:-2]) == "optimizer_dict" and type(path[-2]) is str:
                self._names.add(path[-2])
            elif flattened := _flattened(path[-1]):
                self._names.add(flattened[0])
        self._plain_modules = {
            path[:-1]
            for path in paths
            if (path[-1] in self._names or (len(path) > 1 and str(path[-1]).endswith("weight")))
            and (len(path) == 1 or path[-2] in _MODULE_KEYS)
        }

    def _rule_by_place(self, walk: Walk, path: Path) -> Rule | None:
        parent, key = path[:-1], path[-1]
        content = walk.contents.get(parent)
        if content == "module":  # Its state_dict has made this tensor, unless it is a buffer.
            return None if key in walk.buffers[parent] or _is_extra(key) else Rule.NO_NAN
        if content == "module_dict" or (not content and parent in self._plain_modules):
            if key in self._names:
                return Rule.FINITE
            if content or parent:  # At the top, its keys lie among all the others.
                return None if _is_extra(key) else Rule.NO_NAN
        around = filter(None, (walk.contents.get(path[:depth]) for depth in range(len(parent), 0, -1)))
        if (content := next(around, None)) in ("optimizer", "optimizer_dict"):
            return _rule_for_state(key)
        return Rule.FINITE if not content and _flattened(key) else None


def _is_extra(key: Part) -> bool:
    return str(key).endswith("_extra_state")


def _whole_of(walk: Walk, index: int) -> tuple[Path, Any]:
    """The path and the tensor that the state has, of which this one may be a part."""
    path = walk.origins[index][0]
    for depth in range(1, len(path) + 1) if walk.wholes else ():
        if (whole := walk.wholes.get(path[:depth])) is not None:
            return path[:depth], whole
    return path, walk.tensors[index]
