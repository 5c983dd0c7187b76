"""Gets back what DCP takes out of a state before a reader or a writer sees it.

The load planner replaces every value of a type that it does not know with None, since it will unpickle a new
one. A restore needs those: markers, generators, and whatever has a class. The save planner turns keys into
text and flattens OmegaConf's containers. No call to an adapter carries the state as it was given, so it comes
from DCP's own frames.
"""

import sys
import traceback
from collections import deque
from types import ModuleType
from typing import Any

import numpy as np
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.stateful import Stateful

from mithril_ckpt.restore.planning.live_values import module_states
from mithril_ckpt.state.omega_conf import is_config

# These come back right without a live value, and their owners expect new ones.
_REPLACED = (deque, set, bytearray, np.ndarray)


def _states_in(module: ModuleType) -> list[Any]:
    """Of this thread's calls in that module, from the innermost to the user's."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_globals is vars(module))
    return [frame.f_locals["state_dict"] for frame in frames if "state_dict" in frame.f_locals]


def being_loaded() -> dict[Any, Any] | None:
    """A copy of the containers of the state that `dcp.load` is loading.

    Modules come first, then other objects, so that they keep their memory when another value views it.
    """
    if not (states := _states_in(state_dict_loader)):
        return None
    state, given = states[0], states[-1]
    keys = sorted(
        state, key=lambda key: (not module_states(state[key]), not isinstance(given.get(key), Stateful))
    )
    return {key: _copy(state[key]) for key in keys}


def as_given(state: dict[Any, Any]) -> dict[Any, Any]:
    """`state`, with the numbered keys and the OmegaConf containers that `dcp.save` was given."""
    for given in _states_in(state_dict_saver)[:1]:
        state |= {str(key): _mended(state[str(key)], one) for key, one in given.items() if str(key) in state}
    return state


def _mended(ours: Any, given: Any) -> Any:
    if ours is given or is_config(given):
        return given
    if type(ours) is list and isinstance(given, list):
        return [*map(_mended, ours, given), *ours[len(given) :]]
    if type(ours) is not dict or not isinstance(given, dict):
        return ours
    keys, mended = {str(key): key for key in given}, {}
    for name, member in ours.items():
        key = keys.get(str(name), name)
        is_number = {*map(type, key if type(key) is tuple else [key])} <= {int, float}
        mended[key if is_number else name] = _mended(member, given.get(key))
    return mended


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy(member) for key, member in value.items()}
    return list(map(_copy, value)) if isinstance(value, list | tuple) else value


def put_back(now: Any, before: Any) -> Any:
    """`now`, with its dicts changed in place."""
    if isinstance(now, dict):
        for key in now:
            now[key] = put_back(now[key], before[key])
    elif isinstance(now, list | tuple):
        return type(now)(map(put_back, now, before))
    return before if now is None and not isinstance(before, _REPLACED) else now
