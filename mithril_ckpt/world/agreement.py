"""Agreement among ranks through the c10d store.

A collective would do the same, but it needs a device, and when it times out it cannot say who was absent.
"""

import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import GenericAlias
from typing import Any, TypeVar

import msgspec
import torch.distributed as dist

from mithril_ckpt.errors import CheckpointError, InvalidArgument, Timeout, name_ranks
from mithril_ckpt.wire.messages import Failure, Member
from mithril_ckpt.world.bounded_store import BoundedStore
from mithril_ckpt.world.packed_values import PackedValues
from mithril_ckpt.world.waits import once, poll

T = TypeVar("T")
U = TypeVar("U")
_BEAT_S = 0.2


class Agreement(PackedValues):
    """All ranks of the group make the same calls in the same order. One rank alone needs no store."""

    def __init__(self, rank: int, ranks: tuple[int, ...], timeout_s: float) -> None:
        super().__init__(None)
        self.rank, self.ranks, self.timeout_s = rank, ranks, timeout_s
        self.token = secrets.token_hex(16)  # The same on all ranks once they have met.
        self._round = 0
        self._beat_at_s = 0.0

    @classmethod
    def alone(cls, timeout_s: float = 0) -> "Agreement":
        return cls(0, (0,), timeout_s)

    @classmethod
    def of(cls, group: "dist.ProcessGroup | None", timeout_s: float) -> "Agreement":
        """Meet the other ranks of `group`; by default all of them, if torch.distributed is in use."""
        if group is None and not (dist.is_available() and dist.is_initialized()):
            return cls.alone(timeout_s)
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise InvalidArgument(
                f"process_group must be a process group that this rank is in, not {group!r}"
            )
        agreement = cls(group.rank(), tuple(dist.get_process_group_ranks(group)), timeout_s)
        if agreement.size > 1:
            agreement._meet(BoundedStore(group.get_group_store(), timeout_s).under("mithril/board"))
        return agreement

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def member(self) -> Member:
        return Member(self.token, self.ranks[self.rank])

    def close(self) -> None:
        if self.store:
            self.store.caller.close()

    def _meet(self, store: BoundedStore) -> None:
        """Find a prefix of our own. The store outlives restarts, so any key in it may be an earlier job's."""
        what = "open the checkpoint"
        if self.rank == 0:
            self.store = store.under(self.token)
            store.set("token", self.token)
            keys = self._await_ranks("hello", what)
            nonces = self.store.multi_get(keys)
            self.store.multi_set([f"welcome/{nonce.decode()}" for nonce in nonces], ["" for _ in nonces])
            return
        nonce = self.token

        def welcomed() -> bool:
            if (token := (store.peek("token") or b"").decode()) not in ("", self.token):
                self.token, self.store = token, store.under(token)
                self.store.set(f"hello/{self.rank}", nonce)
            return self.store is not None and bool(self.store.check([f"welcome/{nonce}"]))

        if not poll(welcomed, self.timeout_s, self.size):
            raise self._absent("hello", what)

    def agree(self, value: T, decide: Callable[[list[T]], U], kinds: tuple[Any, Any], what: str) -> U:
        """Rank 0 decides from every rank's value. All get its answer, or all raise its error."""
        return self._ask(value, lambda values: [decide(values)], kinds, what, apart=False)

    def deal(self, value: T, decide: Callable[[list[T]], list[U]], kinds: tuple[Any, Any], what: str) -> U:
        """Like `agree`, with an answer for each rank."""
        return self._ask(value, decide, kinds, what, apart=True)

    def _ask(
        self,
        value: T,
        decide: Callable[[list[T]], list[U]],
        kinds: tuple[Any, Any],
        what: str,
        *,
        apart: bool,
    ) -> U:
        if self.size == 1:
            return decide([value])[0]
        self._round += 1
        name, (value_kind, answer_kind) = str(self._round), kinds
        if self.rank:
            reply_kind: Any = GenericAlias(tuple, (Failure | None, answer_kind | None))
            data = self._await_answer(name, msgspec.msgpack.encode(value), what, apart=apart)
            failure, answer = msgspec.msgpack.decode(data, type=reply_kind)
            if failure:
                raise failure.error()
            return answer  # type: ignore[no-any-return]
        ranks = range(1, self.size)
        to = {f"{name}/to/{rank}": rank for rank in ranks} if apart else {name: 0}
        keys: list[str] = []
        try:
            keys = self._await_ranks(name, what)
            others = [
                self._whole(key, head) for key, head in zip(keys, self.store.multi_get(keys), strict=True)
            ]
            answers = decide([value, *(msgspec.msgpack.decode(data, type=value_kind) for data in others)])
        except Exception as error:
            self._answer(name, dict.fromkeys(to, (Failure.of(error), None)), wait=bool(keys))
            raise
        self._answer(name, {key: (None, answers[rank]) for key, rank in to.items()}, wait=True)
        return answers[0]

    def all_or_none(self, work: Callable[[], T], what: str, last: type[CheckpointError]) -> T:
        """Run `work` on every rank; if it fails on one, all raise. Errors of kind `last` yield to others."""
        own: Exception | None = None
        try:
            result = work()
        except Exception as error:
            own = error

        def worst(failures: list[Failure | None]) -> tuple[int, Failure] | None:
            failed = [(rank, failure) for rank, failure in enumerate(failures) if failure]
            return min(failed, key=lambda item: item[1].kind == last.__name__, default=None)

        kinds = Failure | None, tuple[int, Failure] | None
        try:
            verdict = self.agree(Failure.of(own) if own else None, worst, kinds, what)
            if verdict is None:
                return result
            rank, failure = verdict
            if rank == self.rank and own:
                raise own
        finally:
            own = None  # With this frame it makes a cycle, which would keep all of the work's tensors alive.
        raise Failure(
            failure.kind, f"on rank {self.ranks[rank]}: {failure.message}", failure.transient
        ).error()

    def beat(self) -> None:
        """Tell ranks that wait for this one that it is getting somewhere."""
        interval_s = max(_BEAT_S, min(self.size * _BEAT_S / 32, self.timeout_s / 10))
        if self.size > 1 and time.monotonic() - self._beat_at_s > interval_s:
            self._beat_at_s = time.monotonic()
            self.store.add("beats", 1)

    def _await_answer(self, name: str, question: bytes, what: str, *, apart: bool) -> bytes:
        asked, key = f"{name}/{self.rank}", f"{name}/to/{self.rank}" if apart else name
        answer: bytes | None = None

        def answered() -> bool:
            nonlocal answer
            return (answer := self.peek(key)) is not None

        self.put(asked, question)
        if not poll(answered, self.timeout_s, self.size, progress=self._beats):
            raise self._absent(name, what)
        assert answer is not None
        with suppress(CheckpointError):  # Rank 0 may leave, with the store, before it answers these.
            self.store.delete_key(asked)
            if apart:
                self.delete(key)
            self.store.add(f"{name}/read", 1)
        return answer

    def _answer(self, name: str, replies: Mapping[str, object], *, wait: bool) -> None:
        def all_have_read() -> bool:
            return bool(self.store.add(f"{name}/read", 0) >= self.size - 1)

        self.put_all({key: msgspec.msgpack.encode(reply) for key, reply in replies.items()})
        # This process may host the store, so it must not run on and exit before the others have read.
        if wait and poll(all_have_read, self.timeout_s, self.size):
            self.delete(name)
            self.store.delete_key(f"{name}/read")

    def _beats(self) -> int:
        return int(self.store.add("beats", 0))

    def _await_ranks(self, name: str, what: str) -> list[str]:
        keys = [f"{name}/{rank}" for rank in range(1, self.size)]
        if not poll(lambda: bool(self.store.check(keys)), self.timeout_s, self.size, progress=self._beats):
            raise self._absent(name, what)
        return keys

    def _absent(self, name: str, what: str) -> Timeout:
        def look() -> bytes:
            others = range(1, self.size) if self.store else ()
            missing = [rank for rank in others if not self.has(f"{name}/{rank}")] or [0]
            return name_ranks([self.ranks[rank] for rank in missing]).encode()

        return Timeout(
            f"{once(self.store, f'{name}/absent', look, self.size).decode()} did not {what} within "
            f"{self.timeout_s:g} s. Every rank must make this call; if they all do, one is dead or stuck."
        )
