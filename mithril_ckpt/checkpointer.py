"""The object that a training loop saves to and restores from."""

import atexit
import gc
import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, Self

import torch.distributed as dist

from mithril_ckpt.errors import Damaged, InvalidArgument, StepNotFound, UnsupportedState, warn
from mithril_ckpt.format import paths
from mithril_ckpt.format.metrics import Best
from mithril_ckpt.options import DEFAULT_TIMEOUT_S, Duration, Options, Schedule, count, seconds, wait_seconds
from mithril_ckpt.restore import pinning
from mithril_ckpt.restore.catalog import Catalog, Step
from mithril_ckpt.restore.in_place import checked_hyperparameters, in_place
from mithril_ckpt.restore.planning.live_values import part_for
from mithril_ckpt.restore.planning.scripts import first_settings, note_built
from mithril_ckpt.restore.pool import Pool
from mithril_ckpt.restore.restored_keys import RestoredKeys
from mithril_ckpt.restore.restorer import Among, Restored, Restorer
from mithril_ckpt.restore.sources import NodesOnDemand, Sources
from mithril_ckpt.save.agent_session import AgentSession
from mithril_ckpt.save.epochs import claim_without_restore
from mithril_ckpt.save.event_reporter import EventReporter
from mithril_ckpt.save.finalizer import Finalizer, await_releases
from mithril_ckpt.save.handle import SaveHandle
from mithril_ckpt.save.metrics import checked_metrics
from mithril_ckpt.save.models import ModelRecorder
from mithril_ckpt.save.writer import Writer
from mithril_ckpt.snapshot.copier import Copier
from mithril_ckpt.state.capture import Capturer
from mithril_ckpt.state.unchanged import Unchanged
from mithril_ckpt.state.unstored import Unstored
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire.local_agents import Address, node_name
from mithril_ckpt.world.agreement import Agreement
from mithril_ckpt.world.watch import Watch
from mithril_ckpt.world.world import World

_PEER_SILENCE_S = 30.0
_TOKENIZER_GRACE_S = 2.0  # After a crash, or where the root has failed.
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
        keep_local: `keep` for the local tier alone: a window of steps to go back to.
        keep_best: The steps with the best of a metric go to the root and stay, across restarts.
        peers: How many other nodes hold a copy of each rank's snapshot in RAM.
        parity_group: In place of copies, groups of this many nodes hold parity. Each may lose `peers` nodes.
        slots: Snapshots that each rank holds in host memory, the one being written included. With 1, every
            step goes to a durable tier, and the next `save` waits for that.
        overlap: Copy parameters and optimizer state during the next forward and backward.
        timeout: The longest wait without progress.
        max_outage: How long a tier may fail before calls raise; None only warns.
        storage_options: Passed to fsspec.
        process_group: The ranks that save together; by default all.
        peer_bytes_per_s: A cap on each node's traffic to its peers.
        serve: Let `follow` and the commands read this job's agents from other machines.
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
        parity_group: int | None = None,
        keep_local: int | None = None,
        keep_best: Best | None = None,
        serve: bool = False,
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
            parity_group=parity_group,
            keep_local=keep_local,
            keep_best=keep_best,
            serve=serve,
        )
        self._root = Root.at(options.url, options.settings.storage_options, timeout_s=options.timeout_s)
        await_releases(options.timeout_s)
        self._copier = Copier(stream_ordered=options.overlap)
        agreement = Agreement.of(process_group, options.timeout_s)
        address = Address.of(options.url, node_name())
        self._session = session = AgentSession.open(
            address, options.settings.local_dir, options.timeout_s, agreement.member
        )
        try:
            self._world = world = World(agreement, session, self._root, options)
        except BaseException:
            session.detach()
            raise
        self._writer = Writer(session, world, self._root, self._copier, options)
        self._guesses, self._unstored = Unchanged(), Unstored()
        self._capturer = Capturer(world.place, options.overlap, self._guesses, self._unstored)
        self._restored_keys, self._models = RestoredKeys(), ModelRecorder(self._root)
        self._pool: Pool | None = None
        self._restores, self._seconds = 0, {"save": 0.0, "last_save": 0.0, "restore": 0.0}
        self._reporter = EventReporter(session, world, self._writer, options)
        self._finalizer = Finalizer()
        self._owner_pid = os.getpid()
        _opened.add(self)

    def save(
        self,
        step: int,
        state: Mapping[Any, Any],
        *,
        durable: bool = False,
        metrics: Mapping[str, Any] | None = None,
    ) -> SaveHandle:
        """Snapshot `state` into host memory; the agent takes it from there. Steps must increase.

        The state may change as soon as this returns, unless `overlap=True`: then only the optimizers in
        `state` may write to their parameters and state before `handle.wait_copied()`.
        `durable=True` sends the step to every tier whatever the schedule. Rank 0's `metrics`, numbers and
        text by name, are kept with the step. A step with NaN or infinity is saved, marked and warned of.
        """
        started_s, world, writer = time.perf_counter(), self._world, self._writer
        self._check_open()
        step = count(step, "step", 0)
        stored_metrics = checked_metrics(metrics)
        self._restored_keys.saving(state)
        world.check_may_save(step)
        if objection := world.replicas and world.replicas.objection():
            return writer.skip(step, objection)
        writer.hand_over()
        if world.job:
            writer.alerts.check()
        writer.alerts.review()
        self._guesses.count_save()
        self._capturer.first_settings = settings = first_settings(state)
        capture = self._capturer.capture(state)
        if not world.job:
            world.begin(lambda: claim_without_restore(self._sources(), world.agreement.token))
        if capture.has_shards and world.dated:
            raise UnsupportedState(f"a state with shards that are given by offset {world.needs_upgrade()}")
        if capture.is_format_2 and world.dated:
            warn(f"every step is saved in full, since sharing unchanged bytes {world.needs_upgrade()}")
            self._capturer = Capturer(world.place, self._options.overlap)
            self._capturer.first_settings = settings
            capture = self._capturer.capture(state)
        if world.place.rank == 0 and world.job:
            capture.models = self._models.describe(capture, world.job.claim.run)
        writer.slots.reserve(capture)
        handle = writer.save(step, capture, stored_metrics, durable=durable)
        self._seconds["last_save"] = time.perf_counter() - started_s
        self._seconds["save"] += self._seconds["last_save"]
        self._reporter.saved(step, self._seconds["last_save"])
        writer.alerts.review_health()
        return handle

    def restore(
        self,
        state: MutableMapping[Any, Any],
        step: int | str | None = None,
        *,
        epoch: int | None = None,
        replica: int | None = None,
        strict: bool = True,
        healthy: bool = False,
        cast: bool = False,
        hyperparameters: str = "saved",
    ) -> Restored | None:
        """Fill `state` in place from the newest whole step, or from `step` (a number or a pin's name).

        Returns None only for a new run. Only the keys in `state` are read; plain values are replaced in
        it, and a None takes whatever was saved. `epoch` reaches steps that a rollback superseded. After
        `join`, `replica` says whose private state to take; by default this one's. With `strict=False`,
        whatever does not match is left alone, named in a warning, and listed in the result's `skipped`.
        `healthy=True` passes over steps that have NaN or infinity. `cast=True` converts floating-point
        tensors to the dtypes of the live ones. `hyperparameters="live"` keeps the script's optimizer
        settings, and a schedule goes on from its saved position with the new base rate.
        """
        self._check_open()
        started_s, world, replicas = time.perf_counter(), self._world, self._world.replicas
        if replica is None and replicas:
            replica = replicas.replica
        self._writer.hand_over()
        if world.job and not replicas and not self._session.error:
            self._writer.waiter.drain()
            self._writer.alerts.review_health()
        if self._restored_keys.has_failed:
            gc.collect()  # That restore's new tensors, as between the attempts of one.
        replica = None if replica is None else count(replica, "replica", 0)
        hyperparameters = checked_hyperparameters(hyperparameters)
        optimizers = note_built(state)
        planner = in_place(
            state, world.place, replica=replica, strict=strict, cast=cast, hyperparameters=hyperparameters
        )
        alike = {"cast": cast, "hyperparameters": hyperparameters}  # Or ranks would train with other rates.
        restorer = Restorer(self._sources(), world.agreement, self._copier, step, epoch, healthy, alike)
        newest = step is None and epoch is None
        begun = self._restored_keys.begun(state) if newest else None
        among = None
        if replicas:
            among = Among(replicas, replica, world.replicas_claim(), not world.has_begun, self._pool)
        try:
            offer, restored = restorer.run(planner, among, begun)
        except BaseException:
            if restorer.wrote:
                self._restored_keys.failed_midway(state)
            raise
        finally:
            if restorer.wrote:
                keys = {part_for(key, ()) for key in state}
                self._writer.bases.note_restore(keys, restorer.fingerprints)
                self._unstored.note_restore(keys, restorer.unstored_paths)
        self._guesses.follow(restorer.shared_paths)
        if offer.choice:
            self._restored_keys.restored(state, offer.choice.snapshot, newest=newest)
        else:
            self._capturer.expect(state)
        if offer.repeated and not world.written_claim:  # A job that has saved goes back on purpose.
            warn(offer.repeated)
        best = offer.choice and not world.has_begun and offer.choice.receipts[0].best
        if best and not self._options.keep_best:
            warn(f"the run was saved with keep_best={best}. Saving without it lets the best steps go.")
        world.resume(offer.claim, restored.step if restored else -1, offer.inherited)
        if offer.choice and not replicas:
            world.repair(offer.choice.receipts, offer.choice.holders, offer.choice.keepers)
        if not replicas:
            self._writer.slots.anticipate(offer.choice.receipts if offer.choice else (), optimizers)
        if restored:
            self._restores += 1
            self._seconds["restore"] += restored.seconds
        self._reporter.restored(started_s)
        return restored

    def reserve(self, state: Mapping[Any, Any]) -> None:
        """Allocate the slots that `state` needs ahead of the first `save`. A thread then pins them."""
        self._check_open()
        self._writer.hand_over()
        capture = self._capturer.capture(state)
        self._writer.slots.reserve(capture, ahead=True)
        self._writer.bases.prepare(capture.declared)

    def steps(self) -> list[Step]:
        """The steps that `restore` can reach without `epoch`, oldest first. Any one rank may ask."""
        catalog = self._catalog()
        return catalog.steps(catalog.restorable())

    def stats(self) -> dict[str, float]:
        """This rank's counters since construction. Times are totals, except `last_save_seconds`."""
        writer = self._writer
        return {
            "saves": writer.saves,
            "dropped": writer.alerts.dropped_steps,
            "bytes_saved": writer.bytes_saved,
            "restores": self._restores,
            **{f"{name}_seconds": value for name, value in self._seconds.items()},
            "slot_wait_seconds": writer.slots.wait_s,
            "copy_wait_seconds": writer.copy_wait_s,
            "slot_bytes": sum(region.nbytes for region in self._session.regions.values()),
            "agent_restarts": self._session.restarts,
            "stop_signals": self._world.preemption.signals,
        }

    def should_stop(self, step: int) -> bool:
        """After SIGTERM or SIGUSR1 to any rank, true on all ranks at the same step. Call it at every step.

        The first call installs the signal handlers, so it must come from the main thread.
        """
        self._check_open()
        step = count(step, "step", 0)
        if stops := self._world.should_stop(step):
            self._session.hurry(step)
        return stops

    def pin(self, step: int, name: str) -> None:
        """Make a step durable and exempt from retention; `step=name` then finds it. One rank is enough."""
        paths.pin(name)
        step = count(step, "step", 0)
        self._check_open()
        latest = self._session.latest()
        if latest and latest.status.snapshot.step == step:
            self._writer.make_durable()
        elif latest and not self._session.error:
            self._writer.hand_over()
            self._writer.waiter.drain(("memory",))
        try:
            self._pin(step, name)
        except (Damaged, StepNotFound):
            self._pin(step, name)  # It may have been on its way from a slot to the disk.

    def unpin(self, name: str) -> None:
        """Leave the step to retention again. Under torch.distributed, a name that is gone is no error."""
        self._check_open()
        self._root.unpin(name, missing_ok=self._world.place.world > 1)

    def join(
        self, store: "dist.Store", *, replica: int | None, members: Sequence[int], generation: int
    ) -> None:
        """Save from now on as `replica` among `members`, who meet at `store`. None is an idle spare.

        This waits for nobody; the next `save` waits until all members have joined this generation.
        Parameters, optimizer state and `Replicated` values are then stored once, split among the members.
        """
        self._check_open()
        self._world.join(store, replica, members, generation, before_change=self._writer.hand_over)
        if self._world.place != self._capturer.place:
            self._capturer = Capturer(self._world.place, self._options.overlap, self._guesses, self._unstored)

    def fence(self, replica: int) -> None:
        """Stop whoever is `replica` in this generation from saving. Its agent still serves reads.

        Safe from any thread. Waits for this generation's unfinished steps raise `SnapshotDropped`.
        """
        self._world.fence(replica, record=True)

    def watch(self, on_fault: Callable[[str, str], object], *, lease: Duration = 3.0) -> Watch:
        """Let other ranks watch this one, and watch them. Close the result when done.

        `on_fault(name, cause)` is called on another thread, once, when a followed rank exits, or for
        `lease` stays stopped by a signal or its node stays silent.

        >>> watch = ckpt.watch(lambda name, cause: ckpt.fence(int(name)))
        >>> store.set(f"watch/{replica}", watch.address)
        >>> watch.follow({"1": store.get("watch/1")})
        """
        self._check_open()
        replicas, lease_s = self._world.joined("watch"), wait_seconds(lease, "lease")
        return Watch(self._session.address.connect(), replicas.node, replicas.secret, on_fault, lease_s)

    def log_fault(self, replica: int, cause: str, *, at: float | None = None) -> None:
        """Tell `mithril report` that a replica was lost, now or at the `time.time()` given.

        One rank is enough, on any thread. The time until some rank calls `log_recovery` counts as lost.
        """
        at_s = time.time() if at is None else seconds(at, "at")
        self._reporter.fault(count(replica, "replica", 0), str(cause), at_s)

    def log_recovery(self, *, share: float = 1.0) -> None:
        """Tell `mithril report` that this share of the job's replicas is training, from now on."""
        self._reporter.recovered(share)

    def close(self) -> None:
        """Send the newest step to every tier, wait for it, and release the agent and its memory."""
        if self._owner_pid != os.getpid():
            return
        started_s = time.perf_counter()
        try:
            rescue, loss = self._writer.finish()
            self._reporter.leaving(started_s)
            self._session.leave(rescue=rescue)
            self._writer.note_closed()
            if loss:
                raise loss
            if not rescue:
                self._models.finish(self._options.timeout_s)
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
            self._world.preemption.close()
            self._writer.note_quiet()
            self._finalizer.start(partial(self._let_go, elsewhere=True), self._writer.waiter, self._session)
            warn(
                f"the Checkpointer of {self._options.url} was dropped without close(). Its agent stores what "
                "was saved, as after a crash. Use `with`, or call close()."
            )

    def _detach(self) -> None:
        if self._owner_pid != os.getpid():
            return
        self._owner_pid = None
        with ExitStack() as last:
            last.callback(self._world.preemption.close)
            last.callback(self._models.finish, _TOKENIZER_GRACE_S)
            last.callback(self._session.detach)
            self._finalizer.cancel()
            self._let_go(elsewhere=False)

    def _let_go(self, *, elsewhere: bool) -> None:
        """Of everything but the session."""
        try:
            self._reporter.leaving()
            self._writer.close(elsewhere=elsewhere)
        finally:
            self._copier.close()
            self._world.close()

    def _check_open(self) -> None:
        if self._owner_pid is None:
            raise InvalidArgument("this Checkpointer is closed. Open a new one.")
        if self._owner_pid != os.getpid():
            raise InvalidArgument("this Checkpointer belongs to the process that this one was forked from")

    def _sources(self) -> Sources:
        session, local_dir = self._session, self._options.settings.local_dir
        await_releases(self._options.timeout_s)
        session.ping()
        return Sources(
            self._root,
            session.address.node,
            session.address,
            [local_dir] if local_dir else [],
            session.regions,
            NodesOnDemand(self._world.readable),
            self._world.secret,
            others_may_be_dead=self._world.replicas is not None,
            timeout_s=min(self._options.timeout_s, _PEER_SILENCE_S),
        )

    def _pin(self, step: int, name: str) -> None:
        catalog = self._catalog()
        pinning.pin(catalog, catalog.candidates(step, None)[0], name, self._world.agreement.rank)

    def _catalog(self) -> Catalog:
        self._check_open()
        self._writer.hand_over_everywhere()
        sources = self._sources()
        # One rank may ask after the others have closed, which leaves the newest step in the root.
        if len(sources.others) > 1 and self._root.committed():
            sources = replace(sources, others_may_be_dead=True)
        return Catalog.survey(sources)


def world_of(ckpt: Checkpointer) -> World:
    """For replica groups and the adapters. It is a function, so that it is no part of the public class."""
    return ckpt._world


def options_of(ckpt: Checkpointer) -> Options:
    """For the adapters."""
    return ckpt._options


def keep_tokenizer(ckpt: Checkpointer, key: str, tokenizer: Any) -> None:
    """For the adapters: the run keeps this tokenizer or processor, as that of the model under `key`."""
    if hasattr(tokenizer, "save_pretrained"):
        ckpt._models.tokenizers[key,] = tokenizer


def reporter_of(ckpt: Checkpointer) -> EventReporter:
    """For replica groups."""
    return ckpt._reporter


@contextmanager
def reading_in(ckpt: Checkpointer, pool: Pool) -> Iterator[None]:
    """For replica groups, around a restore that all replicas make."""
    ckpt._pool = pool
    try:
        yield
    finally:
        ckpt._pool = None
