"""Leaving a rank's private state with the agents of two other replicas, and getting a lost rank's back."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager

from mithril_ckpt.errors import CheckpointError
from mithril_ckpt.recovery import private_state
from mithril_ckpt.recovery.private_state import Units
from mithril_ckpt.recovery.rules.membership import Seat
from mithril_ckpt.recovery.rules.progress import RankId
from mithril_ckpt.recovery.worker import Worker
from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.wire.messages import AskPrivate, Done, KeepPrivate, KeptPrivate, Node


def keepers_of(replica: int, seats: Iterable[Seat], replicas: int) -> list[Seat]:
    """The next replica, and the one half way round, which is likely in another rack."""
    others = sorted(seat for seat in seats if seat.replica != replica)
    if len(others) <= 2:
        return others
    near, far = (
        bisect_left(others, (replica + offset) % replicas, key=lambda seat: seat.replica) % len(others)
        for offset in (1, replicas // 2)
    )
    return [others[near], others[far if far != near else (near + 1) % len(others)]]


def ask(node: Node, secret: str, owner: RankId, step: int, timeout_s: float) -> KeptPrivate:
    with closing(Channel.dial(node, secret, timeout_s)) as channel:
        return channel.call(AskPrivate(owner, step), KeptPrivate)


class _Link:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.channel: Channel | None = None
        self.sent: Units = {}
        self.failure: Exception | None = None  # What that keeper has is then no longer known.

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, CheckpointError) as error:
            self.failure = error


class Keepers:
    """Owns the connections, and the thread that uses them. The training thread calls it."""

    def __init__(self, me: RankId, secret: str, timeout_s: float) -> None:
        self._me, self._secret, self._timeout_s = me, secret, timeout_s
        self._links: dict[str, _Link] = {}
        self._worker = Worker("mithril-keepers")
        self._last: Future[str | None] | None = None

    def choose(self, nodes: Mapping[str, Node]) -> None:
        """A keeper that stays goes on getting only what changed, unless a sending to it went wrong."""
        if self._last and not self._last.done():
            self.close(wait_s=0)
            self._worker, self._last = Worker("mithril-keepers"), None
        kept = {name: link for name, link in self._links.items() if name in nodes and not link.failure}
        gone = [link for name, link in self._links.items() if name not in kept]
        self._worker.submit(lambda: _hang_up(gone))
        self._links = {name: kept.get(name) or _Link(node) for name, node in nodes.items()}

    def send(self, generation: int, step: int, units: Units, *, ended: bool) -> Future[str | None]:
        """The future holds None once each keeper has it or has failed, or why none has it."""
        links = list(self._links.values())

        def send_to_all() -> None:
            for link in (link for link in links if not link.failure):
                with link.noting_failure():
                    link.channel = link.channel or Channel.dial(link.node, self._secret, self._timeout_s)
                    changed, dropped = private_state.changes(units, link.sent), list(link.sent.keys() - units)
                    link.channel.send(KeepPrivate(self._me, generation, step, ended, changed, dropped))
                    link.sent = units
            for link in links:
                if link.channel and not link.failure:
                    with link.noting_failure():
                        link.channel.expect(Done)
            if all(link.failure for link in links):
                raise ConnectionError(str(links[0].failure))

        self._last = self._worker.submit(send_to_all)
        return self._last

    def close(self, wait_s: float = 1.0) -> None:
        links, self._links = list(self._links.values()), {}
        for link in links:
            if link.channel:
                link.channel.interrupt()
        self._worker.submit(lambda: _hang_up(links))
        self._worker.end()
        self._worker.ended(wait_s)


def _hang_up(links: Sequence[_Link]) -> None:
    for link in links:
        if link.channel:
            link.channel.close()
