"""The one restore path.

Rank 0 surveys the tiers and gives all ranks a `Decision`. Each rank then plans, reads and loads, and waits
for the others after each phase. If any rank finds damage, all go back for rank 0's next decision.

Among replicas, rank 0 first tries to do without a survey of its own. A newcomer asks the running job's
coordinator, and at a start one replica surveys for all. There they may also read in a pool (pool.py).
"""

import gc
import secrets
import time
import zlib
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from msgspec import Struct, msgpack, structs

from mithril_ckpt.errors import CheckpointError, Damaged, InvalidArgument, StorageError, warn
from mithril_ckpt.format.marks import Marks
from mithril_ckpt.format.metrics import Metric, metrics_in
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.format.records import Claim
from mithril_ckpt.format.tree import Path
from mithril_ckpt.options import count, flag
from mithril_ckpt.restore.catalog import Catalog, Choice, ask_coordinator
from mithril_ckpt.restore.handout import Handout
from mithril_ckpt.restore.in_place import Planner
from mithril_ckpt.restore.pieces import Pieces
from mithril_ckpt.restore.planning.live_base import Residue, settle
from mithril_ckpt.restore.planning.plan import RestorePlan
from mithril_ckpt.restore.pool import Pool, complete, pays
from mithril_ckpt.restore.saved_state import SavedState
from mithril_ckpt.restore.sources import Sources
from mithril_ckpt.restore.transfer import transfer
from mithril_ckpt.restore.unhealthy_steps import UnhealthySteps
from mithril_ckpt.snapshot.copier import Copier
from mithril_ckpt.state.layout import BoxKey
from mithril_ckpt.storage.retry import while_backing_off
from mithril_ckpt.wire.messages import Node
from mithril_ckpt.world.agreement import Agreement
from mithril_ckpt.world.replicas import Replicas

_UNSETTLED = "residues"  # A key in the store, while some rank has any.


@dataclass(frozen=True)
class Restored:
    """`bytes_by_tier` counts what this rank read, and gives 0 for a tier that it did not use.

    `healthy` and `metrics` are the step's, as in `Checkpointer.steps`.
    """

    step: int
    epoch: int
    bytes_by_tier: dict[str, int]
    seconds: float
    skipped: list[str]
    healthy: bool = True
    metrics: dict[str, Metric] = field(default_factory=dict)


class _BytesByTier(dict[str, int]):
    """Not a Counter, which `dataclasses.asdict` would rebuild by counting its items."""

    def __missing__(self, tier: str) -> int:
        return 0


_Outcome = tuple[_BytesByTier, list[str]]  # With what was skipped.


class Decision(Struct, frozen=True):
    """Rank 0's word on what to try next. No `choice` means a new run; it travels as a `handout`."""

    choice: Choice | None
    claim: Claim
    # Snapshots that must stay in RAM until the resumed job has a complete one.
    inherited: tuple[SnapshotId, ...] = ()
    passed_over: tuple[str, ...] = ()
    repeated: str = ""  # The warning for a job that would make the same rollback as an earlier one.
    is_short_cut: bool = False  # It lists only some holders, so a survey follows if a read fails.
    handout: Handout | None = None
    survey: str = ""  # The name of the handout's pages, if they are in the replicas' store.
    is_pooled: bool = False
    is_healthy: bool = True  # Filled in from the choice, before that is replaced by its handout.
    caution: str = ""  # The warning about steps with NaN or infinity.

    def without_choice(self, **changes: Any) -> "Decision":
        is_healthy = not Marks.of(self.choice.receipts).not_finite if self.choice else self.is_healthy
        return structs.replace(self, choice=None, is_healthy=is_healthy, **changes)


@dataclass(frozen=True)
class Among:
    """The other replicas, for a restore of `replica`'s state."""

    replicas: Replicas
    replica: int | None
    running: Claim | None  # Theirs, once one has restored or saved.
    is_first: bool  # This replica has neither restored nor saved yet.
    pool: Pool | None = None


class Restorer:
    """One call's restore, on the calling thread of each rank. It owns the faults met so far."""

    def __init__(
        self,
        sources: Sources,
        agreement: Agreement,
        copier: Copier,
        step: object,
        epoch: object,
        healthy: object = False,
        alike: Mapping[str, object] = {},
    ) -> None:
        """`alike` are the planner's options that all ranks must have in common."""
        self._addresses: dict[str, Node] = {}  # Those that came with a choice, which spare a look at all.
        listed: Any = sources.others
        self._sources = replace(sources, others=ChainMap(self._addresses, listed))
        self._agreement, self._copier = agreement, copier
        self._namesake = agreement.rank  # The saved rank whose place this one has now.
        self._heard_all = False  # In the last survey.
        self._step = step if step is None or isinstance(step, str) else count(step, "step", 0)
        self._epoch = None if epoch is None else count(epoch, "epoch", 1)
        self._healthy = flag(healthy, "healthy")
        asked = {"step": self._step, "epoch": self._epoch, "healthy": healthy, **alike}
        self._request = ", ".join(f"{name}={value!r}" for name, value in asked.items())
        self._faults: list[str] = []
        self.wrote = False  # Whether the state has been touched.
        self._untouched: set[str] = set()  # What the last attempt that wrote left alone.
        self.value: Any = None  # What the plan's `finish` returned.
        self.shared_paths: set[Path] = set()  # The tensors that this rank's namesake had in shared parts.
        self.fingerprints: dict[BoxKey, str] = {}  # Of the live tensors that were checked, and not filled.
        self.unstored_paths: set[Path] = set()  # Those of which the step has only fingerprints.

    def run(
        self, planner: Planner, among: Among | None = None, begun: SnapshotId | None = None
    ) -> tuple[Decision, Restored | None]:
        """`begun` is the snapshot that other keys of the state came from, so that no other will do."""
        started_s, agreement = time.perf_counter(), self._agreement
        decisions = self._decisions_among(among, begun) if among else self._decisions(None, begun)
        if among:
            self._namesake = among.replicas.place.rank
        while True:
            # A rank that waits for a throttling root is not stuck, and will say why if it gives up.
            with while_backing_off(agreement.beat):
                decision, representatives = self._agree_on_next(decisions, among)
            if decision.choice is None:
                return decision, None
            attempt = partial(self._attempt, decision.choice, representatives, planner)
            pool = among.pool if among and decision.is_pooled else None
            try:
                with while_backing_off(agreement.beat):
                    while not (outcome := attempt(pool)):
                        pool = None
            except (Damaged, StorageError) as error:
                if not (isinstance(error, Damaged) or decision.is_short_cut):
                    raise
                self._faults.append(str(error))
                continue
            if decision.passed_over:
                because = "; and ".join(decision.passed_over)
                warn(f"restored the older {decision.choice.snapshot}, because {because}")
            if decision.caution:
                warn(decision.caution)
            return decision, _restored(decision.choice, decision.is_healthy, outcome, started_s)

    def read(
        self,
        sources: Sources,
        choice: Choice,
        representatives: Callable[[], list[int]] | None,
        planner: Planner,
        is_healthy: bool,
    ) -> Restored:
        """One attempt at a choice that the ranks have agreed on, for a caller with its own way to choose."""
        started_s, self._sources = time.perf_counter(), sources
        outcome = self._attempt(choice, representatives, planner, None)
        assert outcome
        return _restored(choice, is_healthy, outcome, started_s)

    def _agree_on_next(
        self, decisions: Iterator[Decision], among: Among | None
    ) -> tuple[Decision, Callable[[], list[int]] | None]:
        """With a way to the choice's representatives, on a rank that does not have all of it."""
        agreement, choice = self._agreement, None

        def decide(requests: list[str]) -> Decision:
            nonlocal choice
            if len(asked := list(dict.fromkeys(requests))) > 1:
                told = "; ".join(
                    f"rank {agreement.ranks[requests.index(one)]} has {one}" for one in asked[:4]
                )
                raise InvalidArgument(f"the ranks asked for different restores: {told}")
            choice, handout = (decision := next(decisions)).choice, decision.handout
            if choice and not handout and agreement.size > 1:
                handout = Handout.of(choice, self._sources.others, agreement)
            if among and among.pool and (known := handout.first if handout else choice):
                is_pooled = pays(among.pool, known.receipts[0], known.holders[0])
                decision = structs.replace(decision, is_pooled=is_pooled)
            return decision.without_choice(handout=handout)

        decision = agreement.agree(self._request, decide, (str, Decision), "call restore")
        if choice or not (handout := decision.handout):
            return structs.replace(decision, choice=choice), None
        pages = among.replicas.survey_pages(decision.survey) if among and decision.survey else agreement
        choice = handout.choice(self._addresses, pages)
        return structs.replace(decision, choice=choice), partial(handout.representatives, pages)

    # On rank 0. Each is asked for its next decision only after the last one turned out damaged.

    def _decisions_among(self, among: Among, begun: SnapshotId | None) -> Iterator[Decision]:
        replicas, running, step = among.replicas, among.running, self._step
        decisions = self._decisions(running, begun)
        has_saved = replicas.has_saved()
        if among.is_first and not has_saved:
            decision, is_own = self._survey_once(replicas, decisions)
            yield decision
            if not is_own:
                self._forget_attempt()
        elif (
            has_saved
            and running
            and isinstance(step, int)
            and self._epoch in (None, running.epoch)
            and not self._healthy
        ):
            node = None if among.replica is None else replicas.coordinator_for(among.replica)
            if found := node and ask_coordinator(node, replicas.secret, running, step):
                self._addresses.update((home.name, home) for home in found[1])
                yield Decision(found[0], running, is_short_cut=True)
                self._forget_attempt()
            if choice := Catalog.of_running_job(self._sources, running, step):
                yield Decision(choice, running)
                self._forget_attempt()
        yield from decisions

    def _survey_once(self, replicas: Replicas, decisions: Iterator[Decision]) -> tuple[Decision, bool]:
        """And whether it came from our own `decisions`. A survey that missed anything is not shared."""
        own: Decision | CheckpointError | None = None

        def survey() -> bytes:
            nonlocal own
            try:
                own = next(decisions)
            except CheckpointError as error:
                own = error
                return b""
            if not self._heard_all:
                return b""
            if own.choice:
                name = secrets.token_hex(8)
                handout = Handout.of(own.choice, self._sources.others, replicas.survey_pages(name))
                own = structs.replace(own, handout=handout, survey=name)
            return zlib.compress(msgpack.encode(own.without_choice()), 1)

        packed = replicas.survey_once(self._request, survey, self._agreement.beat)
        if isinstance(own, CheckpointError):
            raise own
        if own or not packed:
            return own or next(decisions), True
        return msgpack.decode(zlib.decompress(packed), type=Decision), False

    def _forget_attempt(self) -> None:
        """Of a short cut. The survey that follows will meet its faults again, if they matter."""
        self._faults.clear()
        self._addresses.clear()

    def _decisions(self, running: Claim | None, begun: SnapshotId | None) -> Iterator[Decision]:
        token, sources, where = secrets.token_hex(16), self._sources, self._sources.root.where
        tried: set[SnapshotId] = set()
        unhealthy = UnhealthySteps(insists=self._healthy)
        while True:
            # Surveyed again after each failed read: a newer step may have taken that one's place.
            catalog = Catalog.survey(sources)
            self._heard_all = catalog.heard_all
            self._agreement.beat()
            claim = partial(catalog.next_claim, token, asked=(self._step, self._epoch) != (None, None))
            candidates = [s for s in catalog.candidates(self._step, self._epoch) if s not in tried]
            if not candidates and not tried:
                yield Decision(None, claim(None))
            if unhealthy.passed_over and not self._faults and (begun or not candidates):
                raise unhealthy.error(catalog)
            if begun and tried:
                raise Damaged(
                    f"the last restore read other keys from {begun}, but these cannot be read from it: "
                    f"{self._faults[0]}. Restore all keys in one call, or give each call an older step."
                )
            if not candidates or len(tried) > 1000:
                every = "every healthy checkpoint" if unhealthy.passed_over else "every checkpoint"
                asked = every if self._step is None else f"step {self._step}"
                raise Damaged(f"{asked} of {where} is damaged: {'; and '.join(self._faults[:3])}")
            for snapshot in [begun] if begun else candidates:
                tried.add(snapshot)
                try:
                    choice = catalog.choose(snapshot)
                except Damaged as error:
                    self._faults.append(str(error))
                    continue
                if unhealthy.refuses(choice):
                    continue
                passed_over = tuple(self._faults[:3]) if snapshot < max(tried) else ()
                own = claim(snapshot, back=bool(unhealthy.passed_over))
                caution = unhealthy.caution(catalog, choice)
                repeated = catalog.repeated_rollback(running or own)
                yield Decision(
                    choice, own, catalog.inherited(snapshot), passed_over, repeated, caution=caution
                )
                break

    def _attempt(
        self,
        choice: Choice,
        representatives: Callable[[], list[int]] | None,
        planner: Planner,
        pool: Pool | None,
    ) -> _Outcome | None:
        """None if the replicas will not complete each other's reads."""
        # A guest's step may leave memory meanwhile, so it pays for this only where it may have to.
        if self.wrote and (not self._sources.guest or self._copier.gpus_in_use()):
            gc.collect()  # The last plan's new tensors, of which a GPU may have no room for two sets.
        agreement = self._agreement
        shares = len(choice.receipts) == agreement.size > 1
        shared_manifest = self._shared_manifest if shares else lambda rank: None
        with closing(Pieces(self._sources, choice, shared_manifest)) as pieces:

            def manifest(rank: int) -> Any:
                agreement.beat()
                return pieces.manifest(rank)

            def excerpt(rank: int) -> Any:
                agreement.beat()
                return pieces.excerpt(rank)

            def make_plan() -> RestorePlan:
                plan = planner(saved, choice)
                if self.wrote and (spoilt := sorted(set(plan.skipped) - self._untouched)):
                    raise Damaged(f"{choice.snapshot} cannot replace what a damaged step left in {spoilt[0]}")
                if plan.base.residues and agreement.size > 1:
                    undo.callback(agreement.delete, _UNSETTLED)
                    agreement.put(_UNSETTLED, b"")
                return plan

            def read() -> None:
                self.wrote, self._untouched = True, set(plan.skipped)
                self.fingerprints, self.unstored_paths = plan.base.fingerprints, saved.unstored()
                read_into(plan.targets, plan.reads)

            def read_into(targets: Any, reads: Any) -> None:
                sink = self._copier.sink(targets)
                try:
                    transfer(pieces, reads, sink, agreement.beat, agreement.rank)
                finally:
                    sink.finish()

            with ExitStack() as undo:
                if shares:
                    undo.callback(agreement.delete, f"manifest/{agreement.rank}")
                    agreement.all_or_none(partial(self._share_manifest, pieces), "read its manifest", Damaged)
                share = pool.share if pool else None
                saved = SavedState(
                    choice.receipts, manifest, read_into, agreement.beat, representatives, excerpt, share
                )
                plan = agreement.all_or_none(make_plan, "plan its restore", Damaged)
                residues = plan.base.residues
                if residues or (agreement.size > 1 and agreement.has(_UNSETTLED)):
                    kinds = list[Residue], list[tuple[Path, str]]
                    plan.note_faults(dict(agreement.agree(residues, settle, kinds, "check its base")))
            agreement.all_or_none(read, "read its state", Damaged)
            if pool and not complete(pool, choice.snapshot, plan.common, agreement):
                return None
            self.shared_paths = saved.in_shared_parts(self._namesake)
        self.value = agreement.all_or_none(partial(_finish, plan), "load its state", Damaged)
        for detour in pieces.detours.values():
            warn(f"read from another copy instead of {detour}")
        return _BytesByTier(+pieces.bytes_by_tier), plan.skipped

    def _share_manifest(self, pieces: Pieces) -> None:
        """Holders of replicated data need each other's manifests; this way each is read from storage once."""
        agreement = self._agreement
        own = pieces.manifest(agreement.rank)
        if any(spread.holders > 1 for spread in own.spreads) or any(entry.writers for entry in own.entries):
            agreement.put(f"manifest/{agreement.rank}", pieces.manifest_bytes(agreement.rank))

    def _shared_manifest(self, rank: int) -> bytes | None:
        agreement = self._agreement
        return agreement.peek(f"manifest/{rank}") if rank != agreement.rank else None


def _restored(choice: Choice, is_healthy: bool, outcome: _Outcome, started_s: float) -> Restored:
    snapshot, (bytes_by_tier, skipped) = choice.snapshot, outcome
    seconds, metrics = time.perf_counter() - started_s, metrics_in(choice.receipts[0].metrics)
    return Restored(snapshot.step, snapshot.epoch, bytes_by_tier, seconds, skipped, is_healthy, metrics)


def _finish(plan: RestorePlan) -> Any:
    try:
        return plan.finish()
    except CheckpointError:
        raise
    except Exception as error:
        told = [f"an object refused its restored state: {error!r}", *getattr(error, "__notes__", ())]
        raise CheckpointError(" ".join(told)) from error
