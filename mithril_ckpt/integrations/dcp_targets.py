"""Gets back the objects that `dcp.load` was given to fill.

Before a reader sees the state, DCP's planner replaces every value of a type that it does not know with None,
since it will unpickle a new one. A restore needs those: markers, generators, and whatever has a class. The
only call to a reader before that is `read_metadata`, so they are taken from its caller's frame.
"""

import sys
import traceback
from collections import deque
from typing import Any

import numpy as np
from torch.distributed.checkpoint import state_dict_loader

# These come back right without a live value, and their owners expect new ones.
_REPLACED = (deque, set, bytearray, np.ndarray)


def being_loaded() -> dict[Any, Any] | None:
    """A copy of the containers of the state that `dcp.load` is loading on this thread."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals is vars(state_dict_loader) and "state_dict" in frame.f_locals:
            copied: dict[Any, Any] = _copy(frame.f_locals["state_dict"])
            return copied
    return None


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
