"""The one owner of who saves with this rank, under which claim, and up to which step.

A *claim* makes a job the only writer of a run, for one epoch. A restore works out which claim comes next,
but only the first save writes it to the root, so a process that merely reads fences nobody. That save also
tells the agent who takes part (a `JobSpec`), until the next restore or the next generation of replicas.

    Call     Alone                                     As a replica
    begin    Writes the claim, and sets `job`          The same, with the claim that the replicas share
    resume   Ends `job`; the next one has a new claim  Proposes the shared claim; `job` goes on
    join     Becomes a replica                         Ends `job`; the next one is in the same epoch

At another store, a replica proposes only a claim that it has saved under, or is told to `go_on_under`.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from mithril_ckpt.agent.rules.placement import parity_groups, racks_of, rebuilds, repairs
from mithril_ckpt.errors import CheckpointError, InvalidArgument, StorageError, warn
from mithril_ckpt.format.parity import ParityGroup
from mithril_ckpt.format.pieces import Receipt, SnapshotId
from mithril_ckpt.format.records import Claim
from mithril_ckpt.options import Options
from mithril_ckpt.state.place import Place
from mithril_ckpt.storage.probe import probe
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire.messages import JobSpec, Node, Rebuild, Repair
from mithril_ckpt.world.agreement import Agreement
from mithril_ckpt.world.preemption import Preemption
from mithril_ckpt.world.replicas import Replicas
from mithril_ckpt.world.roster import OwnAgent, call_roll, whole_roll
from mithril_ckpt.world.stuck_exit import StuckExit
from mithril_ckpt.world.waits import once


class World:
    """Only the training thread changes it. Any thread may read it, `fence` and `close`."""

    def __init__(self, agreement: Agreement, agent: OwnAgent, root: Root, options: Options) -> None:
        self.agreement, self._agent, self._root, self._settings = agreement, agent, root, options.settings
        self._recent_options = options.unknown_to_dated_agents()
        self._roster = call_roll(agreement, agent, options)
        self._here = self._roster.node(agent.address.node)
        self.place = Place(agreement.ranks, agreement.rank)
        self.replicas: Replicas | None = None
        self.job: JobSpec | None = None
        self.dated: str | None = None  # A node of the job whose agent an earlier release left running.
        self.last_step = -1
        self.preemption = Preemption()
        self._stuck_exit = StuckExit(agent, agreement.token) if agreement.size > 1 else None
        self.preempted = False  # What `should_stop` last said.
        self.ends_early = False  # So what the job stores off schedule is extra, and its last step not final.
        self.written_claim: Claim | None = None
        self._next_claim: Claim | None = None
        self._shared_claim: Claim | None = None  # At the replicas' store, where it never changes.
        self._inherited: tuple[SnapshotId, ...] = ()

    def check_may_save(self, step: int) -> None:
        if step <= self.last_step:
            raise InvalidArgument(
                f"step {step} does not come after step {self.last_step}. Steps must increase; to go back, "
                "call restore(step=...) first."
            )
        if self.replicas:
            self.replicas.check_may_save()

    def begin(self, claim_new_run: Callable[[], Claim]) -> None:
        """At an epoch's or generation's first save: write the claim, and tell the agent who takes part."""
        replicas, settings = self.replicas, self._settings
        check = self._agent.check_not_abandoned
        roster = replicas.roster(settings, check) if replicas else self._roster
        self.dated = roster.dated
        if self.dated and self._recent_options:
            raise InvalidArgument(f"{self._recent_options[0]} {self.needs_upgrade()}")
        known = self.replicas_claim() or self._next_claim
        claim = known and self._share(known)
        if not claim or claim != self.written_claim:
            claim = self._write(claim, claim_new_run)
            if self.place.rank == 0:
                self._set_up_root(claim)
                self._warn_of_weak_placement(roster.nodes)
        self._next_claim = self.written_claim = claim
        job = roster.job(claim, replicas.generation if replicas else 0, settings, self._inherited)
        self._agent.begin(job, self.place.rank)
        self.job = job

    @property
    def ranks_here(self) -> int:
        """On this node."""
        return len(self._here.ranks)

    @property
    def has_begun(self) -> bool:
        """Whether it has restored or saved."""
        return self._next_claim is not None

    def needs_upgrade(self) -> str:
        return (
            f"needs a newer agent than the one that an earlier release left running on node {self.dated}. "
            "Send it SIGTERM (see `mithril agents`), so that it stores what it holds, and start again."
        )

    def _warn_of_weak_placement(self, nodes: Sequence[Node]) -> None:
        peers, size = self._settings.peers, self._settings.parity_group
        if 1 < len(nodes) <= peers:
            warn(f"peers={peers}, but this job has only {len(nodes)} nodes")
        elif size and len(racks_of(nodes)) > 1:
            crowd = max((rack for group in parity_groups(nodes, size) for rack in racks_of(group)), key=len)
            if len(crowd) > peers:
                warn(
                    f"a parity group has {len(crowd)} nodes in rack {crowd[0].rack!r}, and peers={peers}, "
                    "so it would not survive the loss of that rack. Lower parity_group, or raise peers."
                )

    def advance_to(self, step: int) -> None:
        self.last_step = step

    def resume(self, claim: Claim, step: int, inherited: tuple[SnapshotId, ...]) -> None:
        """After a restore of `step` (-1 in a new run). `inherited` stays in RAM until we have a step."""
        self._inherited = inherited
        if self.replicas:
            # The group goes on in its epoch, where a step may be saved again only in a new generation.
            self._next_claim = self._share(claim)
        else:
            self._end_job("a restore began a new epoch")
            self._next_claim, self.last_step = claim, step

    def repair(
        self,
        receipts: Sequence[Receipt],
        holders: Sequence[Sequence[tuple[str, str]]],
        keepers: Sequence[tuple[ParityGroup, Sequence[str | None]]],
    ) -> None:
        """Have the agents put a restored step on the nodes that came back empty. Rank 0's arguments count."""
        roster, settings = self._roster, self._settings
        if len(roster.nodes) == 1 or not settings.peers or settings.one_slot:
            return  # One slot has no room, and its step is durable.

        def by_rank(_: list[None]) -> list[list[Repair | Rebuild]]:
            nodes, secret, rate = roster.nodes, roster.secret, settings.peer_bytes_per_s
            if roster.dated and (keepers or any(receipt.parts for receipt in receipts)):
                return [[]] * self.agreement.size
            in_ram = {r: [node for tier, node in held if tier == "memory"] for r, held in enumerate(holders)}
            run, snapshot = receipts[0].run, receipts[0].snapshot
            orders: dict[str, list[Repair | Rebuild]] = defaultdict(list)
            if settings.parity_group:
                for group, position, name, helpers in rebuilds(nodes, in_ram, keepers):
                    orders[name].append(Rebuild(run, snapshot, group, position, helpers, secret, rate))
            else:
                copies: dict[str, list[tuple[Receipt, Node]]] = defaultdict(list)
                for rank, name, to in repairs(nodes, in_ram, settings.peers):
                    copies[name].append((receipts[rank], to))
                orders.update({name: [Repair(some, secret, rate)] for name, some in copies.items()})
            speakers = {node.ranks[0]: orders[node.name] for node in nodes}
            return [speakers.get(rank, []) for rank in range(self.agreement.size)]

        for order in self.agreement.deal(None, by_rank, (None, list[Repair | Rebuild]), "finish its restore"):
            self._agent.tell(order)

    @property
    def secret(self) -> str:
        return (self.replicas or self._roster).secret

    def readable(self) -> Sequence[Node]:
        """The agents that may hold pieces of this run. The list grows with the job, so ask on one rank."""
        if self.replicas:
            return self.replicas.agents()
        try:
            return whole_roll(self.agreement).nodes if self._roster.left_out else self._roster.nodes
        except CheckpointError:
            if not self._root.committed():
                raise
            return self._roster.nodes  # Rank 0 may have closed and gone, which leaves the newest step there.

    def should_stop(self, step: int) -> bool:
        replicas = self.replicas
        if replicas and replicas.should_stop:
            self.preemption.install()
            stops = replicas.should_stop()
        else:
            store, key = (replicas.store, replicas.stop_key) if replicas else (self.agreement.store, "stop")
            stops = self.preemption.should_stop(step, store, key)
        self.preempted = self.ends_early = stops
        if self._stuck_exit:
            self._stuck_exit.note_call(stops=self.preempted)
        return self.preempted

    def note_ending(self, *, early: bool) -> None:
        """A replica group knows why it ends, whichever of its ranks asked `should_stop`."""
        self.ends_early = early

    def close(self) -> None:
        if self._stuck_exit:
            self._stuck_exit.close()
        self.agreement.close()
        if self.replicas:
            self.replicas.store.caller.close()

    # Replica groups.

    def join(
        self,
        store: Any,
        replica: int | None,
        members: Sequence[int],
        generation: int,
        before_change: Callable[[], None],
    ) -> None:
        known = self.replicas if self.replicas and self.replicas.given_store is store else None
        has_moved = self.replicas is not None and not known
        met = known or Replicas.meet(store, self.agreement, self._agent, self._here)
        joined = met.join(replica, members, generation)
        if joined != self.replicas:
            before_change()
            self._end_job(f"generation {generation} began first")
            self.replicas, self.place, self.last_step = joined, joined.place, -1
            if not known:
                self._shared_claim = None
            if has_moved:  # Those at the last store may be writing under the claim that it restored with.
                self._next_claim = self.written_claim

    def go_on_under(self, claim: Claim | None) -> None:
        """For a whole group that has moved to another store, so that nobody is left to write under it."""
        self._next_claim = claim

    def joined(self, call: str) -> Replicas:
        if (replicas := self.replicas) is None:
            raise InvalidArgument(f"{call}() needs a replica group: call join() first")
        return replicas

    def replicas_claim(self) -> Claim | None:
        if self.replicas and not self._shared_claim:
            self._shared_claim = self.replicas.shared_claim()
        return self._shared_claim

    def fence(self, replica: int, *, record: bool, notify: bool = True) -> None:
        """End our waits for a replica, and with `notify` its own. A `record` stops its next save."""
        replicas = self.joined("fence")
        is_other = replica in replicas.members and replica != replicas.replica
        if is_other:
            self._agent.abandon(f"replica {replica} was fenced")
        if record:
            replicas.record_fence(replica)
        if is_other and notify:
            replicas.notify_fenced(replica)

    def obey(
        self,
        is_fenced: Callable[[], bool],
        should_stop: Callable[[], bool],
        objection: Callable[[], str] = str,
    ) -> None:
        """For a group that knows of fences and signals: ask it, and not the store."""
        self.replicas = replace(
            self.joined("obey"), is_fenced=is_fenced, should_stop=should_stop, objection=objection
        )

    def _end_job(self, reason: str) -> None:
        self._agent.end_job(reason)
        self.job = None

    def _share(self, proposal: Claim) -> Claim:
        """The claim to write under: among replicas, the first that any has proposed."""
        if self.replicas and not self._shared_claim:
            self._shared_claim = self.replicas.shared_claim(proposal)
        return self._shared_claim or proposal

    def _write(self, known: Claim | None, claim_new_run: Callable[[], Claim]) -> Claim:
        """Returns once the claim is in the root. The job's first rank to come writes it.

        Each other node's first makes it too, which is one read unless a network file system hides it.
        """
        agreement, replicas, check = self.agreement, self.replicas, self._agent.check_not_abandoned
        tried = False

        def for_the_job() -> bytes:
            nonlocal tried
            tried = True
            self._root.claim(claim := known or self._share(claim_new_run()))
            return msgspec.json.encode(claim)

        def for_the_node() -> bytes:
            try:
                data = once(store, key, for_the_job, self.place.world // len(self._here.ranks), check)
            except StorageError:
                if tried:
                    raise
                return for_the_job()  # It may be only that node's way to the root that is broken.
            if not tried:
                self._root.claim(msgspec.json.decode(data, type=Claim))
            return data

        # The replicas at a store have one claim for good. A job alone has another after each restore.
        if replicas:
            store, key = replicas.store, f"claimed/{replicas.meeting}"
        else:
            store, key = agreement.store, f"claimed/{known.token if known else 'first'}"
        try:
            data = once(agreement.store, f"{key}/{self._here.ranks[0]}", for_the_node, agreement.size, check)
        except CheckpointError as error:
            if replicas or type(error) is not CheckpointError:
                raise
            data = for_the_job()  # The store is lost. Rank 0 may have saved this step, and left with it.
        return self._share(msgspec.json.decode(data, type=Claim))

    def _set_up_root(self, claim: Claim) -> None:
        self._root.make_groups(claim.run)
        if claim.epoch == 1 and (found := probe(self._root.store)).writable and not found.exclusive_create:
            warn(str(found.error))
