"""The object that a training loop saves to and restores from."""

import atexit
import os
import time
import weakref
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, Self

import torch.distributed as dist

from mithril_ckpt.agent.rules.placement import repairs
from mithril_ckpt.errors import Damaged, InvalidArgument, StepNotFound, warn
from mithril_ckpt.format import paths
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.format.records import Claim
from mithril_ckpt.options import DEFAULT_TIMEOUT_S, Duration, Options, Schedule, count, seconds, wait_seconds
from mithril_ckpt.restore import pinning
from mithril_ckpt.restore.catalog import Catalog, Choice, Step
from mithril_ckpt.restore.restored_keys import RestoredKeys
from mithril_ckpt.restore.restorer import Restored, Restorer, in_place
from mithril_ckpt.restore.sources import Sources
from mithril_ckpt.save import epochs
from mithril_ckpt.save.agent_session import AgentSession
from mithril_ckpt.save.event_reporter import EventReporter
from mithril_ckpt.save.finalizer import Finalizer, await_releases
from mithril_ckpt.save.handle import SaveHandle, dropped
from mithril_ckpt.save.writer import Writer
from mithril_ckpt.snapshot.copier import Copier
from mithril_ckpt.state.capture import Capturer
from mithril_ckpt.state.place import Place
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire.local_agents import Address, node_name
from mithril_ckpt.wire.messages import JobSpec, Repair
from mithril_ckpt.world.agreement import Agreement
from mithril_ckpt.world.preemption import Preemption
from mithril_ckpt.world.replicas import Replicas
from mithril_ckpt.world.roster import call_roll
from mithril_ckpt.world.watch import Watch

_PEER_SILENCE_S = 30.0
_opened: "weakref.WeakSet[Checkpointer]" = weakref.WeakSet()


@atexit.register
def _detach_all() -> None:
    with ExitStack() as each:
        each.callback(await_releases, DEFAULT_TIMEOUT_S)
        for ckpt in list(_opened):
            each.callback(ckpt._detach)


class Checkpointer:
    """Saves a training state to memory, peers, `local_dir` and `root`, and restores it from the cheapest.

    Under torch.distributed every rank constructs it, and makes the same calls with the same steps.

    >>> state = {"model": model, "optim": optimizer, "rng": mc.RNG()}
    >>> with mc.Checkpointer("s3://bucket/run-7", local_dir="/nvme/ckpt", remote_every=500) as ckpt:
    ...     restored = ckpt.restore(state)
    ...     for step in range(restored.step + 1 if restored else 1, total + 1):
    ...         train_one_step()
    ...         ckpt.save(step, state)

    Args:
        root: A path or fsspec URL: the remote tier, and the run's name.
        local_dir: A folder on each node's own disk. Runs and nodes may share it.
        local_every, remote_every: An int stores every saved step that it divides, stalling `save` if it
            must. A timedelta stores a step about that often, and never stalls.
        keep: How many of the newest steps each durable tier keeps; None keeps all. Steps that are stored
            off schedule, as at a crash, take no scheduled step's place.
        keep_every: The root also keeps steps that this divides.
        peers: How many other nodes hold a copy of each rank's snapshot in RAM.
        slots: Snapshots that each rank holds in host memory, the one being written included.
        overlap: Copy parameters and optimizer state during the next forward and backward.
        timeout: The longest wait without progress.
        max_outage: How long a tier may fail before calls raise; None only warns.
        storage_options: Passed to fsspec.
        process_group: The ranks that save together; by default all.
        peer_bytes_per_s: A cap on each node's traffic to its peers.
    """

    _owner_pid: int | None = None  # None unless it is open.

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        local_dir: str | os.PathLike[str] | None = None,
        local_every: Schedule = 1,
        remote_every: Schedule = 1,
        keep: int | None = 3,
        keep_every: int | None = None,
        peers: int = 1,
        slots: int = 3,
        overlap: bool = False,
        timeout: Duration = DEFAULT_TIMEOUT_S,
        max_outage: Duration | None = 3600.0,
        storage_options: Mapping[str, Any] | None = None,
        process_group: "dist.ProcessGroup | None" = None,
        peer_bytes_per_s: float | None = None,
    ) -> None:
        self._options = options = Options.checked(
            root,
            local_dir=local_dir,
            local_every=local_every,
            remote_every=remote_every,
            keep=keep,
            keep_every=keep_every,
            peers=peers,
            slots=slots,
            overlap=overlap,
            timeout=timeout,
            max_outage=max_outage,
            storage_options=storage_options,
            peer_bytes_per_s=peer_bytes_per_s,
        )
        self._root = Root.at(options.url, options.settings.storage_options, timeout_s=options.timeout_s)
        await_releases(options.timeout_s)
        self._copier = Copier(stream_ordered=options.overlap)
        self._board = Agreement.of(process_group, options.timeout_s)
        self._session = AgentSession(
            Address.of(options.url, node_name()), options.settings.local_dir, options.timeout_s
        )
        try:
            self._roster = call_roll(self._board, self._session, options.shared())
        except BaseException:
            self._session.detach()
            raise
        self._writer = Writer(self._session, self._copier, options)
        self._capturer = Capturer(Place(self._board.ranks, self._board.rank), options.overlap)
        self._replicas: Replicas | None = None
        self._preemption = Preemption()
        self._claim: Claim | None = None  # Fixed by restore, or else by the first save.
        self._claimed: Claim | None = None
        self._inherited: tuple[SnapshotId, ...] = ()
        self._parts = RestoredKeys()
        self._seconds = {"save": 0.0, "last_save": 0.0, "restore": 0.0}
        self._reporter = EventReporter(self._session, options, self._writer)
        self._finalizer = Finalizer()
        self._owner_pid = os.getpid()
        _opened.add(self)

    def save(self, step: int, state: Mapping[Any, Any], *, durable: bool = False) -> SaveHandle:
        """Snapshot `state` into host memory; the agent takes it from there. Steps must increase.

        The state may change as soon as this returns, unless `overlap=True`: then only the optimizers in
        `state` may write to their parameters and state before `handle.wait_copied()`.
        `durable=True` sends the step to every tier whatever the schedule.
        """
        started_s, writer = time.perf_counter(), self._writer
        self._check_open()
        step = count(step, "step", 0)
        self._parts.saving(state)
        if step <= writer.last_step:
            raise InvalidArgument(
                f"step {step} does not come after step {writer.last_step}. Steps must increase; to go back, "
                "call restore(step=...) first."
            )
        if self._replicas:
            self._replicas.check_may_save()
        writer.land()
        if writer.job:
            writer.waiter.check()
        writer.review()
        capture = self._capturer.capture(state)
        if not writer.job:
            self._begin()
        writer.reserve(capture, self._capturer.place)
        handle = writer.save(step, capture, durable=durable)
        self._seconds["last_save"] = time.perf_counter() - started_s
        self._seconds["save"] += self._seconds["last_save"]
        self._reporter.saved(step, self._seconds["last_save"], first_rank=self._capturer.place.rank == 0)
        return handle

    def restore(
        self,
        state: MutableMapping[Any, Any],
        step: int | str | None = None,
        *,
        epoch: int | None = None,
        replica: int | None = None,
        strict: bool = True,
    ) -> Restored | None:
        """Fill `state` in place from the newest whole step, or from `step` (a number or a pin's name).

        Returns None only for a new run. Only the keys in `state` are read; plain values are replaced in
        it, and a None takes whatever was saved. `epoch` reaches steps that a rollback superseded. After
        `join`, `replica` says whose private state to take; by default this one's. With `strict=False`,
        whatever does not match is left alone, named in a warning, and listed in the result's `skipped`.
        """
        self._check_open()
        started_s, writer, replicas = time.perf_counter(), self._writer, self._replicas
        if replica is None and replicas:
            replica = replicas.replica
        writer.land()
        if writer.job and not replicas and not self._session.error:
            writer.drain()
        planner = in_place(
            state,
            self._capturer.place,
            replica=None if replica is None else count(replica, "replica", 0),
            strict=strict,
        )
        restorer = Restorer(self._sources(), self._board, self._copier, step, epoch)
        newest = step is None and epoch is None
        begun = self._parts.begun(state) if newest else None
        try:
            offer, restored = restorer.run(planner, replicas.shared_claim() if replicas else None, begun)
        except BaseException:
            if restorer.wrote:
                self._parts.failed_midway(state)
            raise
        if offer.choice:
            self._parts.restored(state, offer.choice.snapshot, newest=newest)
        else:
            self._capturer.expect(state)
        if offer.repeated and not self._claimed:  # A job that has saved goes back on purpose.
            warn(offer.repeated)
        self._inherited = offer.inherited
        if replicas:
            # The group goes on in its epoch, where a step may be saved again only in a new generation.
            replicas.shared_claim(offer.claim)
        else:
            writer.end_job("a restore began a new epoch")
            self._claim, writer.last_step = offer.claim, restored.step if restored else -1
            if offer.choice:
                self._repair(offer.choice)
        if restored:
            writer.counters["restores"] += 1
            self._seconds["restore"] += restored.seconds
        self._reporter.restored(started_s)
        return restored

    def reserve(self, state: Mapping[Any, Any]) -> None:
        """Allocate, fault in and pin the slots that `state` needs, ahead of the first `save`."""
        self._check_open()
        self._writer.land()
        self._writer.reserve(self._capturer.capture(state), self._capturer.place, ahead=True)

    def steps(self) -> list[Step]:
        """The steps that `restore` can reach without `epoch`, oldest first. Any one rank may ask."""
        catalog = self._catalog()
        return catalog.steps(catalog.restorable())

    def stats(self) -> dict[str, float]:
        """This rank's counters since construction. Times are totals, except `last_save_seconds`."""
        writer = self._writer
        return {
            **{name: writer.counters[name] for name in ("saves", "dropped", "bytes_saved", "restores")},
            **{f"{name}_seconds": value for name, value in (self._seconds | writer.seconds).items()},
            "slot_bytes": sum(region.nbytes for region in self._session.regions.values()),
            "agent_restarts": self._session.restarts,
            "stop_signals": self._preemption.signals,
        }

    def should_stop(self, step: int) -> bool:
        """After SIGTERM or SIGUSR1 to any rank, true on all ranks at the same step. Call it at every step.

        The first call installs the signal handlers, so it must come from the main thread.
        """
        self._check_open()
        replicas = self._replicas
        store, key = (replicas.store, replicas.stop_key) if replicas else (self._board.store, "stop")
        step = count(step, "step", 0)
        stops = self._reporter.preempted = self._preemption.should_stop(step, store, key)
        self._writer.stopping = stops
        if stops:
            self._session.hurry(step)
        return stops

    def pin(self, step: int, name: str) -> None:
        """Make a step durable and exempt from retention; `step=name` then finds it. One rank is enough."""
        paths.pin(name)
        step = count(step, "step", 0)
        self._check_open()
        latest = self._writer.latest()
        if latest and latest.status.snapshot.step == step:
            self._writer.make_durable()
        elif latest and not self._session.error:
            self._writer.drain(("memory",))
        try:
            self._pin(step, name)
        except (Damaged, StepNotFound):
            self._pin(step, name)  # It may have been on its way from a slot to the disk.

    def unpin(self, name: str) -> None:
        """Leave the step to retention again. Under torch.distributed, a name that is gone is no error."""
        self._check_open()
        self._root.unpin(name, missing_ok=self._capturer.place.world > 1)

    def join(
        self, store: "dist.Store", *, replica: int | None, members: Sequence[int], generation: int
    ) -> None:
        """Save from now on as `replica` among `members`, who meet at `store`. None is an idle spare.

        This waits for nobody; the next `save` waits until all members have joined this generation.
        Parameters, optimizer state and `Replicated` values are then stored once, split among the members.
        """
        self._check_open()
        known = self._replicas if self._replicas and self._replicas.given_store is store else None
        joined = (known or Replicas.meet(store, self._board, self._session)).join(
            replica, members, generation
        )
        if joined != self._replicas:
            self._writer.end_job(f"generation {generation} began first")
            self._replicas, self._writer.last_step = joined, -1
            if joined.place != self._capturer.place:
                self._capturer = Capturer(joined.place, self._options.overlap)

    def fence(self, replica: int) -> None:
        """Stop whoever is `replica` in this generation from saving. Its agent still serves reads.

        Safe from any thread. Waits for this generation's unfinished steps raise `SnapshotDropped`.
        """
        replicas = self._replicas
        if replicas is None:
            raise InvalidArgument("fence() needs a replica group: call join() first")
        if replica in replicas.members and replica != replicas.replica:
            self._writer.interrupt(f"replica {replica} was fenced")
        replicas.fence(replica)

    def watch(self, on_fault: Callable[[str, str], object], *, lease: Duration = 3.0) -> Watch:
        """Let other ranks watch this one, and watch them. Close the result when done.

        `on_fault(name, cause)` is called on another thread, once, when a followed rank exits, or for
        `lease` stays stopped by a signal or its node stays silent.

        >>> watch = ckpt.watch(lambda name, cause: ckpt.fence(int(name)))
        >>> store.set(f"watch/{replica}", watch.address)
        >>> watch.follow({"1": store.get("watch/1")})
        """
        self._check_open()
        if (replicas := self._replicas) is None:
            raise InvalidArgument("watch() needs a replica group: call join() first")
        lease_s = wait_seconds(lease, "lease")
        return Watch(self._session.address.connect(), replicas.node, replicas.secret, on_fault, lease_s)

    def log_fault(self, replica: int, cause: str, *, at: float | None = None) -> None:
        """Tell `mithril report` that a replica was lost, now or at the `time.time()` given.

        One rank is enough, on any thread. The time until some rank calls `log_recovery` counts as lost.
        """
        at_s = time.time() if at is None else seconds(at, "at")
        self._reporter.fault(self._replicas, count(replica, "replica", 0), str(cause), at_s)

    def log_recovery(self, *, share: float = 1.0) -> None:
        """Tell `mithril report` that this share of the job's replicas is training, from now on."""
        self._reporter.recovered(self._replicas, share)

    def close(self) -> None:
        """Send the newest step to every tier, wait for it, and release the agent and its memory."""
        if self._owner_pid != os.getpid():
            return
        started_s, writer = time.perf_counter(), self._writer
        try:
            newest = writer.make_durable(closing=True)
            latest = writer.latest()
            losses = [(latest, dropped(latest, "memory"))] if latest else []
            losses += [(newest, dropped(newest, "remote"))] if newest else []
            unfinished = any(tracked.abandoned for tracked, loss in losses if loss)
            for tracked, _ in losses:
                tracked.warned = True
            writer.review()
            writer.close()
            self._reporter.farewell(started_s)
            self._session.leave(rescue=unfinished)
            for tracked, loss in losses:
                if loss and not tracked.abandoned and not tracked.reported:
                    raise loss
        finally:
            self._detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """An exception detaches, as a crash does: the agent keeps the memory tier and flushes it."""
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._detach()

    def __del__(self) -> None:
        """Like a crash. This may run on any thread and under any lock, so it takes none."""
        if self._owner_pid == os.getpid():
            self._owner_pid = None
            self._preemption.close()
            self._writer.note_quiet()
            self._finalizer.start(partial(self._let_go, elsewhere=True), self._writer)
            warn(
                f"the Checkpointer of {self._options.url} was dropped without close(). Its agent stores what "
                "was saved, as after a crash. Use `with`, or call close()."
            )

    def _detach(self) -> None:
        if self._owner_pid != os.getpid():
            return
        self._owner_pid = None
        with ExitStack() as last:
            last.callback(self._preemption.close)
            last.callback(self._writer.hang_up)
            self._finalizer.cancel()
            self._let_go(elsewhere=False)

    def _let_go(self, *, elsewhere: bool) -> None:
        """Of everything but the session."""
        try:
            self._reporter.farewell()
            self._writer.close(elsewhere=elsewhere)
        finally:
            self._copier.close()
            self._board.close()
            if self._replicas:
                self._replicas.store.caller.close()

    def _check_open(self) -> None:
        if self._owner_pid is None:
            raise InvalidArgument("this Checkpointer is closed. Open a new one.")
        if self._owner_pid != os.getpid():
            raise InvalidArgument("this Checkpointer belongs to the process that this one was forked from")

    def _begin(self) -> None:
        """The first save of an epoch or generation: claim the epoch, and tell the agent who takes part."""
        replicas, place, settings = self._replicas, self._capturer.place, self._options.settings
        claim = (replicas and replicas.shared_claim()) or self._claim
        claim = claim or epochs.claim_without_restore(self._sources(), self._board.token)
        self._claim = claim = (replicas and replicas.shared_claim(claim)) or claim
        roster = replicas.roster(self._writer.check_interrupted) if replicas else self._roster
        if claim != self._claimed:
            epochs.take(self._root, claim, first_rank=place.rank == 0)
            self._claimed = claim
            if 1 < len(roster.nodes) <= settings.peers and place.rank == 0:
                warn(f"peers={settings.peers}, but this job has only {len(roster.nodes)} nodes")
        generation, members = (replicas.generation, replicas.members) if replicas else (0, ())
        job = JobSpec(claim, generation, roster.nodes, roster.secret, settings, self._inherited)
        self._writer.begin(job, place, members)

    def _sources(self) -> Sources:
        session, local_dir = self._session, self._options.settings.local_dir
        await_releases(self._options.timeout_s)
        session.ping()
        roster = self._replicas.agents() if self._replicas else self._roster
        return Sources(
            self._root,
            session.address.node,
            session.address,
            [local_dir] if local_dir else [],
            session.regions,
            {node.name: node for node in roster.nodes if node.name != session.address.node},
            roster.secret,
            others_may_be_dead=self._replicas is not None,
            timeout_s=min(self._options.timeout_s, _PEER_SILENCE_S),
        )

    def _pin(self, step: int, name: str) -> None:
        catalog = self._catalog()
        pinning.pin(catalog, catalog.candidates(step, None)[0], name, self._board.rank)

    def _catalog(self) -> Catalog:
        self._check_open()
        self._writer.land_everywhere()
        sources = self._sources()
        # One rank may ask after the others have closed, which leaves the newest step in the root.
        if sources.others and self._root.committed():
            sources = replace(sources, others_may_be_dead=True)
        return Catalog.survey(sources)

    def _repair(self, choice: Choice) -> None:
        """Have this node's agent copy the restored step to nodes that came back empty."""
        nodes, settings = self._roster.nodes, self._options.settings
        if len(nodes) > 1 and settings.peers and any(node.ranks[0] == self._board.rank for node in nodes):
            in_ram = {
                r: [node for tier, node in held if tier == "memory"] for r, held in enumerate(choice.holders)
            }
            own = self._session.address.node
            orders = [
                (choice.receipts[r], to) for r, by, to in repairs(nodes, in_ram, settings.peers) if by == own
            ]
            self._session.tell(Repair(orders, self._roster.secret, settings.peer_bytes_per_s))
