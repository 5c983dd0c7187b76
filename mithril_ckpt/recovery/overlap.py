"""Following a backward pass: when a bucket's gradients are ready, and whether they have changed since.

Autograd calls a parameter's hook when it has added to the gradient. FSDP2 calls a sharded parameter's after
the reduce-scatter, on that one's stream. Neither says whether more is to come, so readiness is a guess from
earlier steps. A wrong guess costs time only: a bucket that has changed is summed again.

Version counters miss writes through `.data` and by fused kernels. So a gradient that is ready is marked
copy-on-write. With no second owner that copies nothing, and any write to its memory clears the mark.
So does taking a pointer to write through later. The mark belongs to a storage, which gradients may share.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from mithril_ckpt.recovery.buckets import Bucket, gradient_of


class _Place(NamedTuple):
    """Where a gradient's values lie. Assigning to `.data` changes this, and writes to no memory."""

    storage: torch.UntypedStorage
    offset: int
    strides: tuple[int, ...]


class Overlap:
    """One step's last backward pass. Autograd's threads call its hooks, and the training thread all else."""

    def __init__(self, buckets: Sequence[Bucket], usual_calls: dict[int, int], device: torch.device) -> None:
        """`buckets` may leave in that order only.

        `usual_calls` has, by a parameter's id, the most calls of its hook in one pass. This adds to it.
        """
        self._buckets, self._usual_calls, self._device = buckets, usual_calls, device
        self._calls: Counter[int] = Counter()
        self._called_at: dict[int, int] = {}
        self._clock = self._next = 0
        self._awaited = self._await_next()
        self._sent: dict[int, _Place | None] = {}  # By the parameter's id.
        self._marks = _Marks()
        self._lock = threading.Lock()
        self._streams: set[torch.cuda.Stream] = set()

    @contextmanager
    def following(self, parameters: Sequence[torch.Tensor], send: Callable[[Bucket], bool]) -> Iterator[None]:
        """Calls `send` with each bucket that is ready, until it returns false."""

        def note(parameter: torch.Tensor) -> None:
            with self._lock:
                self._note(id(parameter))
                while self._next < len(self._buckets) and not self._awaited:
                    self._send_next(send)

        watched = [parameter for parameter in parameters if parameter.requires_grad]
        self._note_stream()
        with ExitStack() as hooks:
            for hook in self._marks.keep(watched, note):  # Anew in each step, to run after the user's hooks.
                hooks.enter_context(hook)
            yield
        for parameter in watched:
            key = id(parameter)
            self._usual_calls[key] = max(self._usual_calls.get(key, 0), self._calls[key])

    def ready_at(self, bucket: Bucket) -> int:
        """How many calls of hooks it took to finish its gradients."""
        return max(self._called_at.get(id(parameter), 0) for parameter in bucket.parameters)

    def unchanged(self, bucket: Bucket) -> bool:
        """Whether its gradients were sent, and are as they were then."""
        return all(
            id(parameter) in self._sent
            and self._sent[id(parameter)] == _place_of(parameter)
            and self._marks.intact(parameter)
            for parameter in bucket.parameters
        )

    def _note(self, key: int) -> None:
        self._clock += 1
        self._called_at[key] = self._clock
        self._calls[key] += 1
        self._sent.pop(key, None)
        if self._calls[key] >= self._usual_calls.get(key, 1):
            self._awaited.discard(key)
        self._note_stream()

    def _note_stream(self) -> None:
        if self._device.type == "cuda":
            self._streams.add(torch.cuda.current_stream(self._device))

    def _send_next(self, send: Callable[[Bucket], bool]) -> None:
        if len(self._streams) > 1:
            current = torch.cuda.current_stream(self._device)
            for stream in self._streams - {current}:
                current.wait_stream(stream)
        if not send(bucket := self._buckets[self._next]):
            self._next = len(self._buckets)
            return
        self._sent |= {id(parameter): _place_of(parameter) for parameter in bucket.parameters}
        self._next += 1
        self._awaited = self._await_next()

    def _await_next(self) -> set[int]:
        keys = (id(p) for bucket in self._buckets[self._next : self._next + 1] for p in bucket.parameters)
        return {key for key in keys if self._calls[key] < self._usual_calls.get(key, 1)}


class _Marks:
    """Renews a mark only after autograd's own addition, since that would hide any other write."""

    def __init__(self) -> None:
        self._owners: dict[torch.UntypedStorage, set[int]] = defaultdict(set)  # The ids of parameters.
        self._checked_first: set[int] = set()  # Those whose marks are checked before autograd adds.
        self._spoilt: set[torch.UntypedStorage] = set()

    def keep(
        self, parameters: Sequence[torch.Tensor], then: Callable[[torch.Tensor], None]
    ) -> Iterator[RemovableHandle]:
        """Registers the hooks that do so. They call `then` with a parameter after its other hooks."""
        for parameter in parameters:
            self._renew(parameter)  # This pass may add nothing to it.
        for parameter in parameters:
            yield from self._hooks_for(parameter, then)

    def intact(self, parameter: torch.Tensor) -> bool:
        if (gradient := gradient_of(parameter)) is None or not gradient.numel():
            return True
        place = _place_of(parameter)
        return place is not None and place.storage not in self._spoilt and _is_marked(gradient)

    def _hooks_for(
        self, parameter: torch.Tensor, then: Callable[[torch.Tensor], None]
    ) -> Iterator[RemovableHandle]:
        def last(_: torch.Tensor) -> None:
            # One of the others may have begun a write that is still to land, such as an all-reduce.
            (self._check if others else self._renew)(parameter)
            then(parameter)

        if (place := _place_of(parameter)) and len(self._owners[place.storage]) > 1:
            self._checked_first.add(id(parameter))
            yield parameter.register_hook(lambda _: self._check(parameter))
        hooks = parameter._post_accumulate_grad_hooks or {}
        if others := list(hooks):
            yield parameter.register_post_accumulate_grad_hook(self._renew)
            for key in others:  # Autograd does not heed `move_to_end`.
                hooks[key] = hooks.pop(key)
        yield parameter.register_post_accumulate_grad_hook(last)

    def _renew(self, parameter: torch.Tensor) -> None:
        """Not later, when it is sent: a DDP inside the replica may be writing through a pointer by then."""
        if (gradient := gradient_of(parameter)) is not None and (place := _place_of(parameter)):
            key, owners = id(parameter), self._owners[place.storage]
            if key not in self._checked_first and len(owners) > (key in owners):
                self._check(parameter)
            owners.add(key)
            with suppress(RuntimeError):  # Pinned or shared memory cannot be marked, and counts as changed.
                torch._lazy_clone(gradient)

    def _check(self, parameter: torch.Tensor) -> None:
        if (place := _place_of(parameter)) and not self.intact(parameter):
            self._spoilt.add(place.storage)


def _place_of(parameter: torch.Tensor) -> _Place | None:
    gradient = gradient_of(parameter)
    if gradient is None or gradient.layout is not torch.strided or not gradient.numel():
        return None
    return _Place(gradient.untyped_storage(), int(gradient.storage_offset()), gradient.stride())


def _is_marked(gradient: torch.Tensor) -> bool:
    return bool(torch._C._is_cow_tensor(gradient))  # type: ignore[attr-defined]
