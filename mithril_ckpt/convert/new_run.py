"""Writes one step as a new run, without an agent, for `mithril cp` and `mithril import`. No torch.

A job that is started on the root must never take a write that was cut short for a checkpoint, nor for a new
run. So the order is:

    Written                     From then on a restore
    the snapshot's Zarr group   raises Damaged, since the group says that there should be a step
    the claim                   does the same. Its token names the content, so a repeated write goes on
    each piece, receipt last    finds the step once all ranks' are there. Every byte has been read back
    the commit record           finds it with one read

Other content takes the next epoch, so two writers never mix their pieces in one snapshot.
"""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, cast

from msgspec import structs

from mithril_ckpt._native import are_equal
from mithril_ckpt.convert.open_step import Advance
from mithril_ckpt.errors import CheckpointError, Damaged, Fenced, InvalidArgument, StorageError
from mithril_ckpt.format import paths, records
from mithril_ckpt.format.events import Ending, Mark, Page, Start
from mithril_ckpt.format.pieces import PAGE_BYTES, Receipt, SnapshotId
from mithril_ckpt.format.records import Claim, Run
from mithril_ckpt.options import log_interval_s
from mithril_ckpt.storage.parallel import in_parallel
from mithril_ckpt.storage.store import Store
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.tiers.tier import Reader, Scratch
from mithril_ckpt.tiers.tokenizers import write_tokenizer
from mithril_ckpt.wire.local_agents import node_name


class NewRun:
    """`origin` names the writer. It may replace what the same origin left unfinished, and nothing else."""

    def __init__(self, root: Root, origin: str, cure: str) -> None:
        self.where, self._origin, self._cure = root.where, origin, cure
        self._store = _ReadingBack(root.store)
        self._root = Root(cast(Store, self._store))
        self._is_unfinished = False
        self._start, self._log_interval_s = Start(time.time()), log_interval_s()

    def check_vacant(self, content: str | None = None) -> Claim | None:
        """Returns the last claim, if there is one. A finished run may only be given its `content` again."""
        root = self._root
        claims = list(map(root.claim_of, root.epochs()))
        # A claim is enough: its job may be training on other machines, and a write here would fence it.
        is_taken = not all(map(self._is_ours, claims))
        last = claims[-1] if claims else None
        if not (last and content and last.token == self._token(content)):
            is_taken |= bool(root.committed()) or (not claims and any(map(self._has_pieces, root.started())))
        if is_taken:
            raise InvalidArgument(f"{self.where} already holds a run. {self._cure}")
        return last

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            if self._is_unfinished and not isinstance(error, Fenced):
                advice = f"{self.where} is unfinished, and no job will start there: run this command again."
                error.args = (f"{str(error).rstrip('.')}. {advice}",)
            raise

    def write(
        self,
        content: str,
        receipts: Sequence[Receipt],
        open_piece: Callable[[int], AbstractContextManager[Reader]],
        where: str,
        advance: Advance,
        tokenizers: Iterable[bytes] = (),
    ) -> SnapshotId:
        """`receipts` lack only the new run's names. `open_piece` takes a rank, and reads from `where`."""
        root = self._root
        is_repeat = self._store.may_have_chunks = bool(root.started())
        claim, snapshot = self._begin(content, receipts[0].snapshot.step)
        for packed in tokenizers:
            write_tokenizer(root.store, packed)
        signed = [structs.replace(receipt, run=claim.run, snapshot=snapshot) for receipt in receipts]
        total_bytes = sum(receipt.nbytes for receipt in signed)

        def put(receipt: Receipt) -> None:
            share_bytes = receipt.nbytes // _chunks_of(receipt)
            with open_piece(receipt.rank) as reader:
                root.put(receipt, reader, where, lambda _: advance(share_bytes, total_bytes))
            if is_repeat:
                root.finish(receipt)

        # `put` fills the store's lanes with the chunks of one piece, if that has enough.
        in_parallel(put, signed, -(-root.store.concurrency // max(map(_chunks_of, signed))))
        if is_repeat:
            root.tidy()
            root.sweeper.sweep()
        self._check_claim(claim)
        if root.intact_record(paths.NODE, Run) not in (None, Run(claim.run)):  # Left by a deleted run.
            root.store.delete([paths.NODE])
        if self._is_unfinished:
            self._close(claim, snapshot)
        root.commit(signed)
        self._is_unfinished = False
        self._check_claim(claim)
        return snapshot

    def _begin(self, content: str, step: int) -> tuple[Claim, SnapshotId]:
        root, token = self._root, self._token(content)
        claim = self.check_vacant(content) or Claim(secrets.token_hex(16), 1, token, None)
        if claim.token != token:
            claim = Claim(claim.run, claim.epoch + 1, token, None)
        snapshot = SnapshotId(claim.epoch, 0, step)
        group = f"{paths.snapshot_folder(snapshot)}/{paths.NODE}"
        root.store.put(group, records.EMPTY_GROUP)
        self._is_unfinished = not root.is_committed(snapshot)
        try:
            root.claim(claim)
        except Fenced:
            if not self._has_pieces(snapshot):
                root.store.delete([group])
            raise self._overtaken() from None
        for other in {*root.started()} - {snapshot, *root.committed()}:
            if other.epoch <= claim.epoch:
                root.delete(other)
        return claim, snapshot

    def _close(self, claim: Claim, snapshot: SnapshotId) -> None:
        """As a job does, so that a follower waits for no other step and `mithril status` for no writer."""
        self._root.note_closed(claim, snapshot)
        if self._log_interval_s:
            now_s = max(time.time(), self._start.at_s)
            names = claim.run, claim.epoch, claim.run[:16], node_name()
            marks, ending = [Mark(snapshot.step, now_s, now_s - self._start.at_s)], Ending("closed", now_s)
            self._root.write_page(
                Page(*names, self._start, now_s, self._log_interval_s, marks, ending=ending)
            )

    def _check_claim(self, claim: Claim) -> None:
        if self._root.successor(claim):
            raise self._overtaken()

    def _overtaken(self) -> Fenced:
        return Fenced(f"another job or command has begun to write to {self.where}. {self._cure}")

    def _token(self, content: str) -> str:
        return f"{self._origin}: {content}"

    def _is_ours(self, claim: Claim | None) -> bool:
        return claim is not None and claim.token.startswith(self._token(""))

    def _has_pieces(self, snapshot: SnapshotId) -> bool:
        return bool({*self._store.children(paths.snapshot_folder(snapshot))} - {paths.NODE})


def _chunks_of(receipt: Receipt) -> int:
    return sum(len(area.chunk_starts) for area in receipt.areas)


class _ReadingBack:
    """A `Store` whose writes return only once their bytes have been read back. Any thread may call it."""

    def __init__(self, store: Store) -> None:
        self._store, self._scratch = store, Scratch()
        self.may_have_chunks = False  # Those that an earlier attempt staged are not written again.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def put(self, key: str, data: bytes) -> None:
        self._store.put(key, data)
        self._check(key, memoryview(data))

    def stage(self, key: str, data: memoryview) -> None:
        if not (self.may_have_chunks and self._holds(key, data)):
            self._store.stage(key, data)
            self._check(key, data)

    def _check(self, key: str, data: memoryview) -> None:
        if not self._holds(key, data):
            raise StorageError(
                f"{self._store.url}/{key} does not read back as it was written. Check that storage, and that "
                "nothing else writes or deletes there."
            )

    def _holds(self, key: str, data: memoryview) -> bool:
        with suppress(FileNotFoundError, Damaged):
            for window in self._store.stream(key, 0, self._scratch.take(len(data)), PAGE_BYTES):
                if not are_equal(window, data[: len(window)]):
                    return False
                data = data[len(window) :]
            return True
        return False
