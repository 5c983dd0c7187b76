"""A job with `serve=True`, as a process outside it reaches it: by the record in its root. No torch."""

import time
from collections.abc import Callable, Collection
from contextlib import closing, suppress
from typing import TypeVar

from mithril_ckpt.errors import CheckpointError, Damaged, UnsupportedFormat, warn
from mithril_ckpt.format.records import Serving
from mithril_ckpt.storage.parallel import in_parallel
from mithril_ckpt.tiers import serving
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.wire.messages import Node

T = TypeVar("T")
PATIENCE_S = 3.0
# For an address at which this process has lately waited in vain. A follower looks again and again.
_BRIEF_PATIENCE_S = 0.25
_LATELY_S = 60.0
_CALLS_AT_ONCE = 128
_waited_at_s: dict[Node, float] = {}


class ServedJob:
    """Any thread may use it."""

    def __init__(self, record: Serving) -> None:
        self.term, self._token = record.term, record.token
        self.nodes = {name: Node(name, host=host, port=port) for name, host, port in record.nodes}
        self.coordinator = record.nodes[0][0]

    @classmethod
    def of(cls, root: Root) -> "ServedJob | None":
        try:
            if not (record := serving.current(root)):
                return None
        except (Damaged, UnsupportedFormat) as error:
            cause = str(error)
        else:
            if set(record.root).intersection(serving.identity(root, record.epoch)):
                return cls(record)
            cause = (
                f"{root.where} looks like a copy of its root. If it is not, give the job's own path or URL."
            )
        warn(f"what the job holds on other machines is left out, since {cause}")
        return None

    def dial(self, name: str, timeout_s: float) -> Channel:
        return Channel.dial(self.nodes[name], self._token, timeout_s)

    def try_to_dial(self, name: str) -> Channel:
        """For a node that may be gone. It gets only a short time to answer."""
        node, now_s = self.nodes[name], time.monotonic()
        is_suspect = now_s < _waited_at_s.get(node, -_LATELY_S) + _LATELY_S
        try:
            channel = self.dial(name, _BRIEF_PATIENCE_S if is_suspect else PATIENCE_S)
        except OSError:
            if not is_suspect and time.monotonic() - now_s > _BRIEF_PATIENCE_S:
                _waited_at_s[node] = now_s
            raise
        _waited_at_s.pop(node, None)
        channel.socket.settimeout(PATIENCE_S)
        return channel

    def ask_each(self, ask: Callable[[Channel], T], *, but: Collection[str]) -> dict[str, T]:
        """By node. If none of a sample from all over the job answers, the rest are not waited for."""
        answers: dict[str, T] = {}

        def call(name: str) -> None:
            with suppress(OSError, CheckpointError), closing(self.try_to_dial(name)) as channel:
                answers[name] = ask(channel)

        names = [name for name in self.nodes if name not in but]
        in_parallel(call, sample := names[:: len(names) // _CALLS_AT_ONCE + 1], _CALLS_AT_ONCE)
        if answers:
            in_parallel(call, sorted({*names} - {*sample}), _CALLS_AT_ONCE)
        return {name: answers[name] for name in names if name in answers}
