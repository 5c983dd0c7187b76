"""Calls a `load_state_dict` whose state has been read into the very tensors that it loads.

That saves a copy of the state, and loading a tensor onto itself is harmless. But a loader may also clear its
tensors first, or swap or transpose them. So it runs under a guard: just before such a write, the value in
the state that it was given moves to memory of its own, and so do the views that it took of that value.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mithril_ckpt.format.tree import Path, show
from mithril_ckpt.state.tensors import PLAIN

_WRITING_OPERATORS = frozenset(
    f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ipow", "iand", "ior")
)


def loading(path: Path, load: Callable[[Any], Any], state: Any, filled: Collection[int] = ()) -> Any:
    """`filled` has the ids of the live tensors that need the guard."""
    guard = _Guard(filled)
    state = guard.lend(state) if filled else state
    try:
        with torch.no_grad(), guard if guard.lent else nullcontext():
            return load(state)
    except Exception as error:
        error.add_note(
            f"This came from {show(path)}.load_state_dict, during a restore that is now incomplete."
        )
        raise


@cache
def _writes(name: str) -> bool:
    in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    return in_place or name in _WRITING_OPERATORS


def _memory(value: Any) -> int | None:
    if type(value) not in PLAIN or value.layout is not torch.strided:
        return None
    return int(value.untyped_storage().data_ptr())


class _Guard(TorchFunctionMode):
    def __init__(self, filled: Collection[int]) -> None:
        super().__init__()
        self._filled = filled
        self._handles: dict[int, torch.Tensor] = {}  # By id of the live tensor.
        # By address and id, the handles that still view live memory, and the loader's views of them.
        self.lent: dict[int | None, dict[int, torch.Tensor]] = defaultdict(dict)

    def lend(self, value: Any) -> Any:
        """With a second handle on each live tensor. One that learns stays itself: its owner may keep it."""
        if isinstance(value, dict | list):
            for key, member in list(value.items() if isinstance(value, dict) else enumerate(value)):
                value[key] = self.lend(member)
        elif type(value) is tuple:
            return tuple(map(self.lend, value))
        elif id(value) in self._filled and type(value) is torch.Tensor and not value.requires_grad:
            handle = self._handles.setdefault(id(value), value.detach())
            return self.lent[_memory(value)].setdefault(id(handle), handle)
        return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if _writes(name):
            args = self._before_writing(args[0] if args else kwargs.get("tensor"), name, args)
        elif "out" in kwargs:
            self._before_writing(kwargs["out"], name, args)
        result = func(*args, **kwargs)
        views = result if type(result) in (list, tuple) else [result]
        if views and type(views[0]) is torch.Tensor and args:
            own = self.lent.get(memory := _memory(args[0]), {})
            if id(args[0]) in own:
                own.update((id(view), view) for view in views if _memory(view) == memory)
        return result

    def _before_writing(self, written: Any, name: str, args: Any) -> Any:
        """The arguments to go on with. A write through a handle is meant for the state, and moves nothing."""
        for target in written if isinstance(written, list | tuple) else [written]:
            if (memory := _memory(target)) not in self.lent or id(target) in self.lent[memory]:
                continue
            if name == "copy_" and len(args) > 1 and _memory(args[1]) == memory:
                if target.is_set_to(args[1]):
                    continue
                args = (target, args[1].clone(), *args[2:])
            for handle in self.lent.pop(memory).values():
                handle.data = handle.clone()
        return args
