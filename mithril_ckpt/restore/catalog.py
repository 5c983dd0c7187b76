"""What all tiers together hold of a run, and which snapshot a request means. No torch."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain

from msgspec import Struct

from mithril_ckpt.errors import CheckpointError, Damaged, StepNotFound, StorageError, name_ranks, warn
from mithril_ckpt.format import history
from mithril_ckpt.format.marks import Marks
from mithril_ckpt.format.metrics import Metric, metrics_in
from mithril_ckpt.format.parity import MAX_NODES, Parity, ParityGroup
from mithril_ckpt.format.pieces import Receipt, SnapshotId, whole
from mithril_ckpt.format.records import Claim
from mithril_ckpt.restore.sources import Holder, Sources
from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.wire.messages import TIERS, Holdings, Node, Survey, Surveyed, TierName

_SURVEY_THREADS = 32
_STRAGGLERS_S = 0.02
_COORDINATOR_PATIENCE_S = 2.0


@dataclass(frozen=True)
class Step:
    """A step that can be restored. `tiers` each hold all of it; if none does, they hold it between them.

    It is `healthy` unless its trained parameters or optimizer state have NaN or infinity.
    """

    step: int
    epoch: int
    tiers: tuple[str, ...]
    healthy: bool = True
    metrics: dict[str, Metric] = field(default_factory=dict, hash=False)


class Choice(Struct, frozen=True):
    """A whole snapshot: each rank's receipt, and the nodes that hold its piece."""

    receipts: Sequence[Receipt]
    holders: Sequence[list[Holder]]
    keepers: list[tuple[ParityGroup, list[str | None]]] = []  # The node with each position's parity.

    @property
    def snapshot(self) -> SnapshotId:
        return self.receipts[0].snapshot


def choice_where_saved(receipts: Iterable[Receipt], nodes: Iterable[Node]) -> Choice | None:
    """From a coordinator's answer: each piece in the memory of its rank's node. None unless it is whole."""
    homes = {rank: node.name for node in nodes for rank in node.ranks}
    ordered = sorted(receipts, key=lambda receipt: receipt.rank)
    if not whole(ordered) or homes.keys() != set(range(len(ordered))):
        return None
    return Choice(ordered, [[("memory", homes[receipt.rank])] for receipt in ordered])


def ask_coordinator(
    node: Node, secret: str, claim: Claim, step: int
) -> tuple[Choice, tuple[Node, ...]] | None:
    """A running job's newest step, on the nodes that saved it, if it is that one. This takes one request."""
    with (
        suppress(OSError, CheckpointError),
        closing(Channel.dial(node, secret, _COORDINATOR_PATIENCE_S)) as channel,
    ):
        held = channel.call(Survey(claim.run, "memory", of_job=True), Surveyed).holdings
        choice = choice_where_saved(held.receipts, held.nodes)
        if choice and (choice.snapshot.epoch, choice.snapshot.step) == (claim.epoch, step):
            return choice, held.nodes
    return None


def _copies_in_ram(holders: Iterable[Holder]) -> int:
    """Parity counts as one."""
    tiers = [tier for tier, _ in holders]
    return tiers.count("memory") + ("parity" in tiers)


class Catalog:
    """What the tiers listed at one moment. It belongs to the thread that made it.

    Any listing that fails raises, so that an outage never looks like a new run.
    """

    def __init__(self, sources: Sources) -> None:
        self.sources, self.root = sources, sources.root
        self.claim_of = cache(self.root.claim_of)
        self.run: str | None = None
        self.epochs: set[int] = set()
        self.committed: set[SnapshotId] = set()  # In the root.
        self.heard_all = True  # No tier of any node was left out.
        self._started: set[SnapshotId] = set()  # In the root.
        self._vouched: set[SnapshotId] = set()  # Committed in some tier.
        self._receipts: dict[SnapshotId, dict[int, Receipt]] = defaultdict(dict)
        self._holders: dict[SnapshotId, dict[int, list[Holder]]] = defaultdict(dict)
        self._parity: dict[SnapshotId, dict[ParityGroup, dict[int, tuple[Parity, str]]]] = defaultdict(dict)
        self._stored = cache(lambda snapshot: self.root.receipts(self.run or "", snapshot))

    @classmethod
    def survey(cls, sources: Sources) -> "Catalog":
        self = cls(sources)
        self.committed = set(self.root.committed())
        epochs = self.root.epochs()
        self.run = self.root.run_id(epochs, sorted(self.committed))
        if self.run:
            self._vouched |= self.committed
            self._ask_nodes(self.run, lambda: False)
            # After the nodes: an agent that leaves meanwhile has moved its steps here.
            self._started = set(self.root.started())
            for snapshot in list(self._parity):
                if not self._note_rebuildable(snapshot) and snapshot in self._started - self.committed:
                    self._note_rebuildable(snapshot, {receipt.rank for receipt in self._stored(snapshot)})
            if not self.committed:  # If the records were lost, the groups show that this is no new run.
                self._vouched.update(filter(self.root.has_group, self._started))
            self.epochs = {*epochs, *(snapshot.epoch for snapshot in self._known())}
        return self

    @classmethod
    def of_running_job(cls, sources: Sources, claim: Claim, step: int) -> Choice | None:
        """A step of this epoch from the nodes alone, so that a spare waits for no root and no dead node."""
        self = cls(sources)

        def newest() -> SnapshotId | None:
            matches = (s for s in self._receipts if (s.epoch, s.step) == (claim.epoch, step))
            if snapshot := max(matches, default=None):
                self._note_rebuildable(snapshot)
            return snapshot if snapshot and self._is_whole(snapshot) else None

        self._ask_nodes(claim.run, lambda: newest() is not None)
        snapshot = newest()
        return self.choose(snapshot) if snapshot else None

    @property
    def highest_epoch(self) -> int:
        return max(self.epochs, default=0)

    def snapshots(self) -> list[SnapshotId]:
        """Those that are whole, or that some tier says once were. Oldest first."""
        return sorted(s for s in self._known() if s in self._vouched or self._is_whole(s))

    def restorable(self) -> list[SnapshotId]:
        """The snapshots that a restore can choose from, newest first. A rollback hides the later ones."""
        return history.lineage(self.snapshots(), self.claim_of, self.epochs)

    def next_claim(
        self, token: str, snapshot: SnapshotId | None, *, asked: bool, back: bool = False
    ) -> Claim:
        """It repeats the mark of a rollback that it resumes from, since local tiers read no other claim.

        A job goes `back` when it passes over steps that are not healthy.
        """
        rollback = snapshot is not None and (asked or back or snapshot == self._rollback_target())
        return Claim(self.run or token, self.highest_epoch + 1, token, snapshot, rollback, asked)

    def repeated_rollback(self, claim: Claim) -> str:
        """A warning if this claim would discard what was trained since a rollback to the same step."""
        if not claim.asked or not claim.resumed_from or claim.epoch <= self.highest_epoch:
            return ""
        if not (newest := self._progress_since(claim.resumed_from.step)):
            return ""
        return (
            f"this start rolls {self.root.where} back to step {claim.resumed_from.step} again: an earlier "
            f"one did, and trained on to step {newest.step}. The first save supersedes that progress, and "
            "retention then deletes it. If the job was only restarted, stop it and remove `resume_from` or "
            "`step=` from the script. If it has saved by then, get the progress back with "
            f"`{self.rollback_command(newest)}`. That command, unlike the option, acts only once."
        )

    def rollback_command(self, snapshot: SnapshotId) -> str:
        where = shlex.quote(self.root.where)
        return f"mithril rollback {where} --step {snapshot.step} --epoch {snapshot.epoch}"

    def candidates(self, step: int | str | None, epoch: int | None) -> list[SnapshotId]:
        """What to try, in order. Empty only for a new run when nothing in particular was asked for."""
        where = self.root.where
        if isinstance(step, str):
            pinned = self.root.pinned(step)
            if pinned is None or epoch not in (None, pinned.epoch):
                raise StepNotFound(f"{where} has no pin named {step!r}; it has {sorted(self.root.pins())}")
            return [pinned]
        snapshots = self.snapshots()
        within = [snapshot for snapshot in snapshots if snapshot.epoch == epoch]
        choices = self.restorable() if epoch is None else history.lineage(within, self.claim_of)
        found = [snapshot for snapshot in choices if step in (None, snapshot.step)]
        if not found and (step, epoch) != (None, None):
            asked = [f"{name} {n}" for name, n in (("step", step), ("epoch", epoch)) if n is not None]
            epochs = sorted({snapshot.epoch for snapshot in snapshots if snapshot.step == step})
            hint = ""
            if epochs:
                hint = f" Step {step} is in epochs {epochs}: pass epoch= or --epoch for a superseded step."
            elif step is not None and self._progress_since(step):
                hint = (
                    f" An earlier start already went back to step {step}: to go on from the newest, remove "
                    "`resume_from` or `step=` from the script."
                )
            steps = [snapshot.step for snapshot in reversed(self.restorable()[:10])]
            wanted = " of ".join(asked)
            raise StepNotFound(f"{where} does not have {wanted}; its newest steps are {steps}.{hint}")
        if snapshots and not found:
            raise StepNotFound(
                f"{where} was rolled back to {self._rollback_target()}, and no tier within reach has that "
                "step or one before it. Run `mithril flush ROOT --local-dir FOLDER` on the nodes that have, "
                f"or undo the rollback with `{self.rollback_command(snapshots[-1])}`."
            )
        return found

    def choose(self, snapshot: SnapshotId) -> Choice:
        receipts, holders = self._receipts[snapshot], self._holders[snapshot]
        if self._is_whole(snapshot):
            ranks = range(len(receipts))
            keepers = [
                (group, [held[at][1] if at in held else None for at in range(group.size)])
                for group, held in self._parity[snapshot].items()
            ]
            return Choice([receipts[r] for r in ranks], [holders.get(r, []) for r in ranks], keepers)
        claim = self.claim_of(snapshot.epoch) if snapshot not in self.committed else None
        if claim and claim.token.startswith("mithril "):  # A command's token names it.
            command = " ".join(claim.token.partition(":")[0].split()[:2])
            raise Damaged(f"{snapshot} is not whole: `{command}` has not finished it. Run that command again")
        world = max((receipt.world for receipt in receipts.values()), default=0)
        if missing := [rank for rank in range(world) if rank not in receipts]:
            raise Damaged(f"{snapshot} is not whole: no tier has a piece from {name_ranks(missing)}")
        raise Damaged(f"{snapshot} is not whole: its records are lost or damaged")

    def inherited(self, chosen: SnapshotId) -> tuple[SnapshotId, ...]:
        """What stays in RAM until a job that resumes from `chosen` has a complete step of its own.

        Besides that one: the run's newest step, and the newest of those that would survive the most losses.
        """

        def copies(snapshot: SnapshotId) -> tuple[int, int]:
            """And how little of its parity is missing."""
            holders = self._holders[snapshot]
            ranks = range(len(self._receipts[snapshot]))
            missing = max(
                (group.size - len(held) for group, held in self._parity[snapshot].items()), default=MAX_NODES
            )
            return min(_copies_in_ram(holders.get(rank, ())) for rank in ranks), -missing

        in_ram = [s for s in self.restorable() if self._holders[s] and self._is_whole(s) and copies(s)[0]]
        return tuple({chosen, *in_ram[:1], max(in_ram, key=copies, default=chosen)})

    def tiers(self, snapshot: SnapshotId) -> tuple[TierName, ...]:
        """Empty if the snapshot is not whole. Trusts the root's commit record without reading it."""
        holders = list(self._holders[snapshot].values())
        world = max((receipt.world for receipt in self._receipts[snapshot].values()), default=1)
        in_ram = list(map(_copies_in_ram, holders))
        ranks: dict[TierName, int] = {
            "memory": sum(copies > 0 for copies in in_ram),
            "peer": sum(copies > 1 for copies in in_ram),
            "local": sum(any(tier == "local" for tier, _ in held) for held in holders),
            "remote": world if snapshot in self.committed else 0,
        }
        if full := tuple(tier for tier in TIERS if ranks[tier] >= world):
            return full
        ranks.update({"peer": 0, "remote": snapshot in self._started})
        return tuple(tier for tier in TIERS if ranks[tier]) if self._is_whole(snapshot) else ()

    def steps(self, snapshots: Iterable[SnapshotId]) -> list[Step]:
        tiers = {snapshot: found for snapshot in sorted(snapshots) if (found := self.tiers(snapshot))}
        marked = zip(tiers, self.root.at_once(self.marks, list(tiers)), strict=True)
        known = ((snapshot, marks) for snapshot, marks in marked if marks)
        return [Step(s.step, s.epoch, tiers[s], not m.not_finite, metrics_in(m.metrics)) for s, m in known]

    def marks(self, snapshot: SnapshotId) -> Marks | None:
        """Of a snapshot that has `tiers`. None if retention has deleted it since the survey."""
        receipts = self._receipts.get(snapshot, {})
        ordered = [receipts[rank] for rank in sorted(receipts)]
        return Marks.of(ordered) if whole(ordered) else self.root.committed_marks(snapshot)

    def _rollback_target(self) -> SnapshotId | None:
        return history.rollback_target(self.snapshots(), self.claim_of, self.epochs)

    def _progress_since(self, step: int) -> SnapshotId | None:
        """The newest snapshot, if it comes from an earlier start that asked for this step."""
        newest = next(iter(self.restorable()), None)
        return newest if newest and history.has_gone_back_to(step, newest, self.claim_of) else None

    def _known(self) -> set[SnapshotId]:
        return self._vouched | self._started | {s for s, receipts in self._receipts.items() if receipts}

    def _is_whole(self, snapshot: SnapshotId) -> bool:
        receipts = self._receipts[snapshot]
        if not whole(list(receipts.values())) and (snapshot in self._started or snapshot in self.committed):
            for receipt in self._stored(snapshot):
                receipts.setdefault(receipt.rank, receipt)
        return whole(list(receipts.values()))

    def _ask_nodes(self, run: str, enough: Callable[[], bool]) -> None:
        sources = self.sources
        asked = [(holder, tier) for holder in sources.holders() for _, tier in sources.tiers(holder, run)]
        pool = ThreadPoolExecutor(_SURVEY_THREADS, "mithril survey")
        try:
            open_ = {pool.submit(sources.insist, partial(t.holdings, run)): holder for holder, t in asked}
            while open_:
                done, _ = wait(open_, _STRAGGLERS_S if enough() else None, FIRST_COMPLETED)
                if not done:
                    return
                for future in done:
                    holder = open_.pop(future)
                    try:
                        self._note(holder, future.result(), run)
                    except StorageError as error:
                        self._passed_over(holder, error)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _passed_over(self, holder: Holder, error: StorageError) -> None:
        """A broken disk does not stop a restore that the root can serve; a silent agent of this job does."""
        self.heard_all = False
        if self.sources.others_may_be_dead and holder[1] != self.sources.node:
            return
        if holder[0] == "memory" or not self.committed:
            raise error
        warn(f"left out the local tier of node {holder[1]}: {error}")

    def _note(self, holder: Holder, holdings: Holdings, run: str) -> None:
        self._vouched.update(holdings.committed)
        for receipt in holdings.receipts:
            if receipt.run == run:
                self._note_piece(receipt, [holder])
        for parity in holdings.parity:
            if parity.receipt.run == run:
                of_group = self._parity[parity.receipt.snapshot].setdefault(parity.group, {})
                of_group[parity.position] = parity, holder[1]

    def _note_piece(self, receipt: Receipt, holders: Iterable[Holder]) -> None:
        if self._receipts[receipt.snapshot].setdefault(receipt.rank, receipt) == receipt:
            held = self._holders[receipt.snapshot].setdefault(receipt.rank, [])
            held += [holder for holder in holders if holder not in held]

    def _note_rebuildable(self, snapshot: SnapshotId, in_root: Collection[int] = ()) -> bool:
        """Also the pieces that are still there, in case one of their blocks is bad.

        True if each piece of the groups that have parity is there or can be rebuilt.
        """
        holders, enough = self._holders[snapshot], True
        for group, held in self._parity[snapshot].items():
            places = {
                r: [n for t, n in holders.get(r, ()) if t != "parity"] for ranks in group.ranks for r in ranks
            }
            at_hand = {rank for rank, names in places.items() if names or rank in in_root}
            with_pieces = {at for at, ranks in enumerate(group.ranks) if at_hand.issuperset(ranks)}
            nodes = sorted({*chain(*places.values()), *(node for _, node in held.values())})
            possible = [group.can_rebuild(at, with_pieces, held) for at in range(group.size)]
            for receipt in {ward for parity, _ in held.values() for ward in parity.wards}:
                if possible[group.position_of(receipt.rank)]:
                    self._note_piece(receipt, [("parity", node) for node in nodes])
            enough &= all(map(holders.get, places))
        return enough
