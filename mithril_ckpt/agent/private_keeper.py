"""Keeps the private state of other replicas' ranks, for whoever takes their place."""

import threading

from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.wire.messages import AskPrivate, Done, KeepPrivate, KeptPrivate

_GONE_KEPT = 256  # Connections that have closed. Most go sooner, when training has moved on.

_Versions = dict[tuple[int, bool], KeptPrivate]  # By step, and by whether it had ended.


class PrivateKeeper:
    """Owns what has been left here, under a lock of its own. Each call runs on a connection's thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._present: dict[Channel, tuple[tuple[str, int], _Versions]] = {}
        self._gone: list[tuple[tuple[str, int], _Versions]] = []

    def keep(self, channel: Channel, news: KeepPrivate) -> None:
        """The step before stays too, since this one may never be committed."""
        with self._lock:
            _, versions = self._present.get(channel, (news.owner, {}))
            last = next(reversed(versions.values()), KeptPrivate())
            units = (last.units or {}) | news.changed
            for name in news.dropped:
                units.pop(name, None)
            key = news.step, news.ended
            versions = {at: kept for at, kept in versions.items() if (news.step - 1, False) <= at < key}
            versions[key] = KeptPrivate(units, news.ended, news.generation)
            self._present[channel] = news.owner, versions
            # A lost replica's state is fetched before the next step is committed.
            self._gone = [(owner, old) for owner, old in self._gone if max(old)[0] >= news.step - 2]
        channel.send(Done())

    def hung_up(self, channel: Channel) -> None:
        with self._lock:
            if held := self._present.pop(channel, None):
                self._gone = [*self._gone, held][-_GONE_KEPT:]

    def answer(self, request: AskPrivate) -> KeptPrivate:
        with self._lock:
            found = [
                kept
                for owner, versions in (*self._present.values(), *self._gone)
                for (step, _), kept in versions.items()
                if (owner, step) == (request.owner, request.step)
            ]
        return max(found, key=lambda kept: (kept.ended, kept.generation), default=KeptPrivate())
