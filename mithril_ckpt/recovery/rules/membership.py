"""Who is in a replica group, and which step is committed. Pure.

All that the group has agreed on is one record, the `View`. It changes only by compare-and-set, through the
functions here, so commits and changes of membership fall into one order that everyone obeys.

An *incarnation* is one launch of a replica's ranks. It is a spare until it gets a *seat*, a replica's index.
A *generation* is a stretch with the same seats, and goes through the stages below. A stage ends with a
*round*: each seated rank votes, and the last voter applies `advance`.

    Stage   What the seated ranks do                Next
    GATHER  Wait for replicas; there is no round    A new generation, at `arrive` or `expire`
    MEET    Join the generation, between steps      RESUME if there is no step yet; OFFER if a replica
                                                    lacks it; else RUN, or CLOSE if the job is ending
    RESUME  Restore the newest checkpoint           A new generation; ENDED if only some found one
    OFFER   Snapshot the committed step, if held    FETCH
    FETCH   Read that snapshot, if not              RUN, or CLOSE if the job is ending
    RUN     Take one training step, and commit it   RUN; a new generation if a spare can take a seat
    CLOSE   Make the committed step durable         ENDED, after which the view never changes

A `fence` of a seated replica, or a `retry`, cuts a stage short with a new generation; `finish` and `halt` do
so to end the job. It opens in MEET, or in GATHER with too few replicas; if nobody is left with a trained
step, the group has ENDED. An *attempt* is one start of the whole job. One that fails, or is cut short before
its last step, leaves the store open for the next, which resumes from the newest checkpoint.

No round passes without the vote of every seated rank, so a rank that is still seated is never more than one
round behind. It may therefore skip any number of views and still tell from the newest whether its round
passed (`verdict`). That is why a rank whose all-reduce succeeded and one whose all-reduce failed cannot
part ways.
"""

from collections.abc import Collection
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

FORMAT = 2
MAX_RETRIES = 3
FAULTS_KEPT = 16


class Stage(StrEnum):
    GATHER = "gather"
    MEET = "meet"
    RESUME = "resume"
    OFFER = "offer"
    FETCH = "fetch"
    RUN = "run"
    CLOSE = "close"
    ENDED = "ended"


class GroupEnding(StrEnum):
    """Why a replica ends the job. If they differ, the one that is further down here counts."""

    BREAK = "break"
    SIGNAL = "signal"
    TOTAL = "total"


class GroupPolicy(Struct, frozen=True):
    """What all incarnations must have in common. Replacing is shrinking with `minimum == replicas`."""

    replicas: int
    minimum: int
    ranks: int
    save_every: int


class Seat(Struct, frozen=True, order=True, array_like=True):
    replica: int
    name: str
    synced: bool = False  # Holds the committed step.


class Spare(Struct, frozen=True, array_like=True):
    name: str
    wants: int | None


class GroupFault(Struct, frozen=True):
    name: str
    rank: int
    cause: str
    detected_at: float = 0.0
    replica: int | None = None


class View(Struct, frozen=True):
    """The group's store holds the one that counts. Any thread may read a copy, since none ever changes."""

    policy: GroupPolicy
    format: int = FORMAT
    version: int = 0
    # Counts the restarts of the whole job that this store has seen.
    attempt: int = 0
    generation: int = 0
    round: int = 0
    stage: Stage = Stage.GATHER
    # The last committed step; None until the replicas have agreed where to resume.
    step: int | None = None
    # The step to resume from, once replicas have disagreed about the newest.
    resume_at: int | None = None
    seats: tuple[Seat, ...] = ()
    spares: tuple[Spare, ...] = ()
    # Replicas that have yet to start. Spares leave their seats alone.
    due: tuple[int, ...] = ()
    # Whose private state the synced replicas must take into keeping when they next meet.
    vacated: tuple[Seat, ...] = ()
    # The round whose commit also let replicas in.
    paused_at: int = -1
    retries: int = 0
    faults: tuple[GroupFault, ...] = ()
    closing: bool = False
    failure: str | None = None
    # The group ended with its committed step durable.
    saved: bool = False
    ending: GroupEnding | None = None
    # Whether a job that was cut short may come back to this store.
    requeues: bool = True
    # The loop was left on purpose, so a replica that is merely late must not go on by itself.
    needs_all: bool = False
    # The job was told to stop, and so far only spares have come since. They may be the old job's.
    only_spares: bool = False
    # Who has not seen the group at work: no round has passed since they came, but for those that close it.
    newcomers: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        return [seat.name for seat in self.seats] + [spare.name for spare in self.spares]

    @property
    def members(self) -> list[int]:
        return [seat.replica for seat in self.seats]

    @property
    def donors(self) -> list[int]:
        return [seat.replica for seat in self.seats if seat.synced]

    @property
    def donors_generation(self) -> int:
        """Saving as the donors alone is a membership of its own, so it has the number before this one."""
        return self.generation if self.donors == self.members else self.generation - 1

    @property
    def voters(self) -> int:
        return len(self.seats) * self.policy.ranks

    def seat_of(self, name: str) -> Seat | None:
        return next((seat for seat in self.seats if seat.name == name), None)


def agenda(view: View) -> tuple[Stage, ...]:
    """The stages of the generation that `view` opens."""
    if view.step is None:
        return (Stage.MEET, Stage.RESUME)
    transfer = (Stage.OFFER, Stage.FETCH) if view.donors != view.members else ()
    return (Stage.MEET, *transfer, Stage.CLOSE if view.closing else Stage.RUN)


def verdict(view: View, name: str, generation: int, round: int) -> bool | None:
    """Whether the round that `name` voted in passed; None while it is open. Never true once fenced."""
    if view.seat_of(name) is None:
        return False
    if view.round > round:
        return True
    return None if view.generation == generation else False


def must_meet(view: View, generation: int, round: int) -> bool:
    """Whether a rank that has just passed `round` goes to the next generation before it takes a step.

    The ranks of one replica run collectives of their own in a step, so they must all answer alike, whichever
    view each has seen. Only a replica of one rank may spare itself a step that it knows to be doomed.
    """
    return view.paused_at == round or (view.policy.ranks == 1 and view.generation != generation)


def is_unfinished(view: View) -> bool:
    """Whether this attempt is over, and another may follow it."""
    cut_short = view.requeues and view.ending in (GroupEnding.BREAK, GroupEnding.SIGNAL)
    return view.stage is Stage.ENDED and (cut_short or view.failure is not None)


def begin(view: View | None, policy: GroupPolicy, *, requeues: bool = True) -> View:
    """The view that a starting incarnation joins. After an unfinished attempt, that is a new one."""
    first = View(policy, due=tuple(range(policy.replicas)), requeues=requeues)
    if view is None or not is_unfinished(view):
        return view or first
    needs_all = view.needs_all if view.step is None else view.ending is GroupEnding.BREAK and not view.failure
    only_spares = view.only_spares if view.step is None else not view.failure
    return replace(first, attempt=view.attempt + 1, needs_all=needs_all, only_spares=only_spares)


def belongs_to_next_attempt(view: View, name: str) -> bool:
    """Whether `name` came to an attempt that was over already, as a requeued job does if all were killed."""
    if Spare(name, None) in view.spares and not view.failure:
        return False  # It ends with the job that it found, like that job's other spares.
    never_in = name not in view.names and all(fault.name != name for fault in view.faults)
    return is_unfinished(view) and (never_in or (name in view.newcomers and view.step is not None))


def arrive(view: View, name: str, wants: int | None) -> View:
    """Add a warm incarnation. It takes a seat now if the group is waiting, else at a commit."""
    if name in view.names or view.stage is Stage.ENDED:
        return view
    view = replace(view, spares=(*view.spares, Spare(name, wants)), newcomers=(*view.newcomers, name))
    view = replace(view, only_spares=view.only_spares and wants is None)
    return _regroup(view) if view.stage is Stage.GATHER else view


def fence(view: View, accuser: str, fault: GroupFault) -> View:
    """Remove an incarnation. The word of one that has itself been removed counts for nothing."""
    names = view.names
    if view.stage is Stage.ENDED or accuser not in names or fault.name not in names:
        return view
    seat = view.seat_of(fault.name)
    fault = replace(fault, replica=seat.replica if seat else None)
    newcomers = tuple(name for name in view.newcomers if name != fault.name)
    view = replace(view, faults=(*view.faults, fault)[-FAULTS_KEPT:], newcomers=newcomers)
    if seat is None:
        return replace(view, spares=tuple(spare for spare in view.spares if spare.name != fault.name))
    seats = tuple(other for other in view.seats if other != seat)
    vacated = (*view.vacated, seat) if seat.synced else view.vacated
    return _regroup(replace(view, seats=seats, vacated=vacated, retries=0))


def retry(view: View, generation: int, cause: str) -> View:
    """Start over with the same seats, after a failure that is nobody's fault."""
    if _is_under_way(view, generation) and view.retries < MAX_RETRIES:
        return _regroup(replace(view, retries=view.retries + 1))
    failure = f"{MAX_RETRIES + 1} tries in a row failed with every replica alive: {cause}"
    return halt(view, generation, failure)


def halt(view: View, generation: int, cause: str) -> View:
    """Save and stop, unless a new generation has begun, whose fault may explain the `cause`."""
    return _give_up(view, cause) if _is_under_way(view, generation) else view


def expire(view: View, round: int) -> View:
    """Stop waiting for the replicas that have been missing since `round`."""
    if view.stage is not Stage.GATHER or view.round != round:
        return view
    view = _regroup(replace(view, due=()))
    if view.stage is not Stage.GATHER:
        return view
    missing = [replica for replica in range(view.policy.replicas) if replica not in view.members]
    return _give_up(view, f"no spare came in time for replicas {missing}")


def finish(view: View, name: str, ending: GroupEnding = GroupEnding.TOTAL) -> View:
    """End the job at the committed step, at the wish of a replica that holds it."""
    seat = view.seat_of(name)
    if seat is None or not seat.synced or view.stage is Stage.ENDED:
        return view
    view = replace(view, ending=max(ending, view.ending or ending, key=list(GroupEnding).index))
    return view if view.closing else _regroup(replace(view, closing=True))


def advance(view: View, generation: int, round: int, found: Collection[int | None] = ()) -> View:
    """Pass a round that has all its votes. `found` holds the steps that the ranks resumed from."""
    if (view.generation, view.round) != (generation, round):
        return view
    # A requeued job may start while the old one is still closing.
    waiting = view.newcomers if view.closing and view.requeues else ()
    view = replace(view, round=round + 1, newcomers=tuple(name for name in waiting if not view.seat_of(name)))
    match view.stage:
        case Stage.MEET:
            return replace(view, stage=agenda(view)[1], vacated=())
        case Stage.RESUME:  # An older release may have begun the record. From here on it is ours.
            return _resumed(replace(view, format=FORMAT), set(found))
        case Stage.OFFER:
            return replace(view, stage=Stage.FETCH)
        case Stage.FETCH:
            return replace(view, stage=agenda(view)[-1], seats=_synced(view.seats))
        case Stage.CLOSE:
            return _end(replace(view, saved=True), view.failure)
    assert view.stage is Stage.RUN and view.step is not None
    view = replace(view, step=view.step + 1, retries=0)
    if view.spares and len(view.seats) < view.policy.replicas:
        return _regroup(_fill(replace(view, paused_at=round)))
    return view


def _is_under_way(view: View, generation: int) -> bool:
    return view.generation == generation and view.stage not in (Stage.GATHER, Stage.ENDED)


def _synced(seats: tuple[Seat, ...]) -> tuple[Seat, ...]:
    return tuple(replace(seat, synced=True) for seat in seats)


def _resumed(view: View, found: set[int | None]) -> View:
    if found == {None}:
        # A new run is seeded like any other restore: the first replica offers step 0 to the rest.
        first, rest = view.seats[:1], view.seats[1:]
        return _regroup(replace(view, step=0, seats=_synced(first) + rest, vacated=rest))
    steps = [step for step in found if step is not None]
    if len(steps) < len(found):
        return _end(view, f"some replicas found step {max(steps)} and others no checkpoint; check `root`")
    if len(steps) > 1:
        return _regroup(replace(view, resume_at=min(steps)))
    return _regroup(replace(view, step=steps[0], seats=_synced(view.seats)))


def _fill(view: View) -> View:
    """Seat spares: those that were started for a vacant seat first, then any, oldest first."""
    seats, spares = {seat.replica: seat for seat in view.seats}, list(view.spares)
    for anyone in (False, True):
        for replica in range(view.policy.replicas):
            if replica in seats or (anyone and replica in view.due):
                continue
            spare = next((spare for spare in spares if anyone or spare.wants == replica), None)
            if spare is not None:
                spares.remove(spare)
                seats[replica] = Seat(replica, spare.name)
    due = tuple(replica for replica in view.due if replica not in seats)
    return replace(view, seats=tuple(sorted(seats.values())), spares=tuple(spares), due=due)


def _regroup(view: View) -> View:
    """Open the next generation."""
    if view.step is not None and not view.donors:
        if view.step > 0 or view.closing:
            return _end(view, f"every replica that held step {view.step} is gone")
        view = replace(view, step=None, vacated=())  # Nothing was trained yet, so another can seed.
    # Enough survivors go on at once; a spare would hold them up, so it waits for their next commit.
    if not view.failure and (view.step is None or view.closing or len(view.seats) < view.policy.minimum):
        view = _fill(view)
    doubtful = (view.needs_all or view.only_spares) and view.step is None
    least = view.policy.replicas if doubtful else view.policy.minimum
    enough = view.closing or (not view.due and len(view.seats) >= least)
    has_transfer = view.step is not None and view.donors != view.members
    generation = view.generation + (2 if has_transfer else 1)  # See `donors_generation`.
    return replace(view, generation=generation, stage=Stage.MEET if enough else Stage.GATHER)


def _give_up(view: View, failure: str) -> View:
    """Have those who hold the committed step save it, unless there is none or they were at it already."""
    if view.step is None or view.closing:
        return _end(view, view.failure or failure)
    seats = tuple(seat for seat in view.seats if seat.synced)
    spares = tuple(Spare(seat.name, None) for seat in view.seats if not seat.synced)
    view = replace(view, seats=seats, spares=view.spares + spares)
    return _regroup(replace(view, closing=True, failure=failure, retries=0))


def _end(view: View, failure: str | None) -> View:
    return replace(view, generation=view.generation + 1, stage=Stage.ENDED, failure=failure)
