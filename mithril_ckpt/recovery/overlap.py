"""Following a backward pass: when a bucket's gradients are ready, and whether they have changed since.

Autograd calls a parameter's hook when it has added to the gradient. FSDP2 calls a sharded parameter's after
the reduce-scatter, on that one's stream. Neither says whether more is to come, so readiness is a guess from
earlier steps. A wrong guess costs time only: a bucket that has changed is summed again.

Version counters miss writes through `.data` and by fused kernels. So a gradient that is ready is marked
copy-on-write. With no second owner that copies nothing, and any write to its memory clears the mark.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import torch

from mithril_ckpt.recovery.buckets import Bucket, gradient_of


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
        self._sent: dict[int, torch.Tensor | None] = {}  # Gradients by their parameter's id.
        self._lock = threading.Lock()
        self._streams: set[torch.cuda.Stream] = set()

    @contextmanager
    def following(self, parameters: Sequence[torch.Tensor], send: Callable[[Bucket], bool]) -> Iterator[None]:
        """Calls `send` with each bucket that is ready, until it returns false."""

        def note(parameter: torch.Tensor) -> None:
            with self._lock:
                _mark(parameter)
                self._note(id(parameter))
                while self._next < len(self._buckets) and not self._awaited:
                    self._send_next(send)

        watched = [parameter for parameter in parameters if parameter.requires_grad]
        self._note_stream()
        with ExitStack() as hooks:
            for parameter in watched:  # Anew in each step, so that the user's hooks run first.
                _mark(parameter)  # This pass may add nothing to it.
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(note))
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
            and (gradient := gradient_of(parameter)) is self._sent[id(parameter)]
            and (gradient is None or _is_marked(gradient))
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
        self._sent |= {id(parameter): gradient_of(parameter) for parameter in bucket.parameters}
        self._next += 1
        self._awaited = self._await_next()

    def _await_next(self) -> set[int]:
        keys = (id(p) for bucket in self._buckets[self._next : self._next + 1] for p in bucket.parameters)
        return {key for key in keys if self._calls[key] < self._usual_calls.get(key, 1)}


def _mark(parameter: torch.Tensor) -> None:
    """Not later, when it is sent: a DDP inside the replica may be writing through a pointer by then."""
    if (gradient := gradient_of(parameter)) is not None and gradient.numel():
        with suppress(RuntimeError):  # Pinned or shared memory cannot be marked, and so counts as changed.
            torch._lazy_clone(gradient)


def _is_marked(gradient: torch.Tensor) -> bool:
    return not gradient.numel() or torch._C._is_cow_tensor(gradient)  # type: ignore[attr-defined]
