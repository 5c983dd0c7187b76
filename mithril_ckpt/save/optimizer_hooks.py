"""Makes optimizers wait for an overlapped copy before they write, and knows when that cannot be done."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class _Hooked:
    optimizer: Optimizer
    handle: RemovableHandle
    ran: bool = False
    captured: bool = False


class StepHooks:
    """Owns the hooks on the optimizers. It belongs to the training thread, but for `abandon`."""

    def __init__(self, guard: Callable[[], None], before_capture: Callable[[], None]) -> None:
        self._guard, self._before_capture = guard, before_capture
        self._hooked: dict[int, _Hooked] = {}
        self._all_hooked = True

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        """To these, and no others."""
        wanted = {id(optimizer): optimizer for optimizer in optimizers if _takes_hooks(optimizer)}
        self._all_hooked = len(wanted) == len(optimizers)
        for key in self._hooked.keys() - wanted.keys():
            self._hooked.pop(key).handle.remove()
        for key in wanted.keys() - self._hooked.keys():
            hook = torch.compiler.disable(self._before_step)  # A compiled step must still run it.
            self._hooked[key] = _Hooked(wanted[key], wanted[key].register_step_pre_hook(hook))

    def close(self) -> None:
        self.attach([])
        # Or a cycle would keep a closed Checkpointer's store alive.
        self._guard = self._before_capture = lambda: None

    def abandon(self) -> None:
        """Detach, from a thread that cannot tell whether an optimizer is going through its hooks."""
        hooked, self._hooked = self._hooked, {}
        for each in hooked.values():
            hooks = each.optimizer._optimizer_step_pre_hooks
            if len(hooks) == 1:
                each.handle.remove()
            else:  # The loop over them would raise if one went away.
                hooks[each.handle.id] = _do_nothing

    def cover_every_step(self, on_device: bool) -> bool:
        """False if an optimizer may write without running its hook."""
        return self._all_hooked and not (on_device and any(map(_may_be_replayed, self._hooked.values())))

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call | None:
        if hooked := self._hooked.get(id(optimizer)):
            hooked.ran = True
            if _is_capturing():  # Nothing is written now, and waiting for our event would end the capture.
                hooked.captured = True
                self._before_capture()
                return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure) or not type(optimizer).step.__module__.startswith("torch.optim."):
            self._guard()
            return None
        # Lightning's forward and backward run in the closure, and torch's optimizers call that first.
        guard = torch.compiler.disable(self._guard)

        def guarded() -> Any:
            loss = closure()
            guard()
            return loss

        if len(args) > 1:
            return (args[0], guarded, *args[2:]), kwargs
        return args, kwargs | {"closure": guarded}


def _do_nothing(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    return None


def _is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _takes_hooks(optimizer: Optimizer) -> bool:
    """A wrapper that never ran `Optimizer.__init__` may refuse a hook, or take it and never call it."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks") and hasattr(type(optimizer).step, "hooked")


def _may_be_replayed(hooked: _Hooked) -> bool:
    """A step that a CUDA graph replays runs no hook and moves no version counter."""
    capturable = any(group.get("capturable") for group in hooked.optimizer.param_groups)
    return capturable or hooked.captured or not hooked.ran
