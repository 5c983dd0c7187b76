"""Who is in a replica group, and which step is committed. Pure.

All that the group has agreed on is one record, the `View`. It changes only by compare-and-set, through the
functions here, so commits and changes of membership fall into one order that everyone obeys.

An *incarnation* is one launch of a replica's ranks. It is a spare until it gets a *seat*, a replica's index.
A *generation* is a stretch with the same seats, and goes through the stages below. A stage ends with a
*round*: each seated replica votes once all its ranks have, and the last applies `advance` (see ballots.py).

    Stage   What the seated ranks do                Next
    GATHER  Wait for replicas; there is no round    A new generation, at `arrive` or `expire`
    MEET    Join the generation, between steps      RESUME if there is no step yet; OFFER if a replica
                                                    lacks it; else RUN, or CLOSE if the job is ending
    RESUME  Restore the newest checkpoint           A new generation; ENDED if only some found one
    OFFER   Snapshot the committed step, if held    FETCH, or RUN if the others are catching up
    FETCH   Read that snapshot, if not              RUN, or CLOSE if the job is ending
    RUN     Take one training step, and commit it   RUN; a new generation if a spare has rehearsed
    CLOSE   Make the committed step durable         ENDED, after which the view never changes

A `fence` of a seated replica, or a `retry`, cuts a stage short with a new generation; `finish` and `halt` do
so to end the job. It opens in MEET, or in GATHER with too few replicas; if nobody is left with a trained
step, the group has ENDED. An *attempt* is one start of the whole job. One that fails, or is cut short before
its last step, leaves the store open for the next, which resumes from the newest checkpoint.

While the others can train, a spare does not hold them up. It gets a `Rehearsal`: it runs the loop's body for
a step that is yet to come, and waits in `commit`. It is seated as they begin that step, and *catches up*: it
reads their snapshot while they compute, adds no gradient, and applies theirs. If it was too late for that
step, it rehearses one that is twice as far ahead.

No round passes without the vote of every seated rank, so a rank that is still seated is never more than one
round behind. It may therefore skip any number of views and still tell from the newest whether its round
passed (`verdict`). That is why a rank whose all-reduce succeeded and one whose all-reduce failed cannot
part ways.
"""

from collections.abc import Collection, Iterable, Mapping
from enum import StrEnum
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

FORMAT = 3
MAX_RETRIES = 3
FAULTS_KEPT = 16
_FIRST_LEAD = 3
_FIRST_QUARANTINE_S, _LONGEST_QUARANTINE_S, _FORGIVEN_AFTER_S = 5.0, 300.0, 1800.0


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
    check_every: int | None = 100
    replace_slower_than: float | None = None


class Seat(Struct, frozen=True, order=True, array_like=True):
    replica: int
    name: str
    synced: bool = False  # Holds the committed step.


class Rehearsal(Struct, frozen=True, array_like=True):
    """It stands until all the spare's ranks are `done` with it, so none of them can miss it."""

    replica: int
    step: int
    lead: int  # How far that was ahead of the committed step.
    done: bool = False


class Spare(Struct, frozen=True, array_like=True):
    name: str
    wants: int | None
    rehearsal: Rehearsal | None = None


class GroupFault(Struct, frozen=True):
    name: str
    rank: int
    cause: str
    detected_at: float = 0.0
    replica: int | None = None


class Inquiry(Struct, frozen=True, array_like=True):
    """One incarnation hears nothing from another, and the `jury` is to say whom it can reach."""

    accuser: str
    fault: GroupFault
    jury: tuple[str, ...]


class Finding(Struct, frozen=True, omit_defaults=True):
    """Something that a round's ballots showed, to be told to the user."""

    kind: Literal["diverged", "healing", "drifting", "non-finite", "straggler"]
    step: int
    replica: int = 0
    name: str = ""
    since: int = 0  # The last step at which all was well.
    factor: float = 1.0
    lost_s: float = 0.0


class Slowness(Struct, frozen=True, array_like=True):
    name: str
    since: int
    untold_s: float  # Time lost that no finding has had yet.


class View(Struct, frozen=True, omit_defaults=True):
    """The group's store holds the one that counts. Any thread may read a copy, since none ever changes."""

    policy: GroupPolicy
    format: int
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
    # Whose private state the first synced replica must take into keeping when they next meet.
    vacated: tuple[Seat, ...] = ()
    # The round whose commit also opened a generation.
    paused_at: int = -1
    # The open round when the group gave up, and the seats that lacked the step became spares.
    unseated_in: int = -1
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
    # How many of the attempt's arrivals have been dealt with.
    admitted: int = 0
    # The seats that lack the step fetch it while the others take the next.
    catching_up: bool = False
    inquiries: tuple[Inquiry, ...] = ()

    # What follows is kept by ballots.py.
    began_at: int = 0  # The step that this attempt resumed from.
    compared_at: int | None = 0  # When the shared state was last equal. None once it is no longer compared.
    healed: tuple[str, ...] = ()
    doubted: tuple[str, ...] = ()  # Whose gradients were not finite at the last try of this step.
    tries: int = 0
    slow: tuple[Slowness, ...] = ()
    evicting: GroupFault | None = None  # To be fenced once it has finished its step.
    stopping: bool = False  # Some rank has had a signal.
    findings: tuple[Finding, ...] = ()
    found_in: tuple[int, int] = (-1, -1)  # Their generation and round.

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
    def first_donor(self) -> str | None:
        """It speaks for the group, and holds the private state of absent replicas."""
        return next((seat.name for seat in self.seats if seat.synced), None)

    def seat_of(self, name: str) -> Seat | None:
        return next((seat for seat in self.seats if seat.name == name), None)

    def index_of(self, name: str) -> int:
        """The place of a seated incarnation among the seats."""
        return [seat.name for seat in self.seats].index(name)

    def rehearsal_of(self, name: str) -> Rehearsal | None:
        return next((spare.rehearsal for spare in self.spares if spare.name == name), None)


def node_of(name: str) -> str:
    """That of the incarnation's rank 0."""
    return name.rsplit(":", 2)[0]


def agenda(view: View) -> tuple[Stage, ...]:
    """The stages of the generation that `view` opens."""
    if view.step is None:
        return (Stage.MEET, Stage.RESUME)
    if view.catching_up:
        return (Stage.MEET, Stage.OFFER, Stage.RUN)
    transfer = (Stage.OFFER, Stage.FETCH) if view.donors != view.members else ()
    return (Stage.MEET, *transfer, Stage.CLOSE if view.closing else Stage.RUN)


def verdict(view: View, name: str, generation: int, round: int) -> bool | None:
    """Whether the round that `name` voted in passed; None while it is open. Never true once fenced."""
    if view.seat_of(name) is None:
        return round < view.unseated_in and name in view.names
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
    first = View(policy, FORMAT, due=tuple(range(policy.replicas)), requeues=requeues)
    if view is None or not is_unfinished(view):
        return view or first
    needs_all = view.needs_all if view.step is None else view.ending is GroupEnding.BREAK and not view.failure
    only_spares = view.only_spares if view.step is None else not view.failure
    return replace(first, attempt=view.attempt + 1, needs_all=needs_all, only_spares=only_spares)


def belongs_to_next_attempt(view: View, name: str) -> bool:
    """Whether `name` came to an attempt that was over already, as a requeued job does if all were killed."""
    if any((spare.name, spare.wants) == (name, None) for spare in view.spares) and not view.failure:
        return False  # It ends with the job that it found, like that job's other spares.
    never_in = name not in view.names and all(fault.name != name for fault in view.faults)
    return is_unfinished(view) and (never_in or (name in view.newcomers and view.step is not None))


def has_gone_on_without(view: View, name: str) -> bool:
    """False of the last replica to leave, which may still save what it has."""
    return name not in view.names and bool(view.seats or not view.faults or view.faults[-1].name != name)


def quarantine_s(view: View, name: str, now_s: float) -> float:
    """How long an incarnation stays away, if the group can train without it. It doubles with each fault."""
    times = {
        int(fault.detected_at)  # Replicas that share a node are lost with it, at one stroke.
        for fault in view.faults
        if node_of(fault.name) == node_of(name) and now_s - fault.detected_at < _FORGIVEN_AFTER_S
    }
    if len(times) < 2:
        return 0.0
    whole_s = min(_LONGEST_QUARANTINE_S, _FIRST_QUARANTINE_S * 2.0 ** (len(times) - 2))
    return max(0.0, whole_s - max(0.0, now_s - max(times)))


def arrive(view: View, arrivals: Iterable[Spare]) -> View:
    """Add warm incarnations. They take seats now if the group is waiting."""
    known = set(view.names)
    spares = tuple(spare for spare in arrivals if spare.name not in known)
    if not spares or view.stage is Stage.ENDED:
        return view
    view = replace(
        view,
        spares=view.spares + spares,
        newcomers=(*view.newcomers, *(spare.name for spare in spares)),
        only_spares=view.only_spares and all(spare.wants is None for spare in spares),
    )
    return _regroup(view) if view.stage is Stage.GATHER else view


def rehearsed(view: View, name: str) -> View:
    """All ranks of a spare are done with its rehearsal."""
    if (rehearsal := view.rehearsal_of(name)) is None or rehearsal.done or view.stage is Stage.ENDED:
        return view
    view = _with_rehearsals(view, {name: replace(rehearsal, done=True)})
    return _regroup(view) if view.stage is Stage.GATHER else view


def fence(view: View, accuser: str, fault: GroupFault) -> View:
    """Remove an incarnation. The word of one that has itself been removed counts for nothing."""
    names = view.names
    if view.stage is Stage.ENDED or accuser not in names or fault.name not in names:
        return view
    seat = view.seat_of(fault.name)
    fault = replace(fault, replica=seat.replica if seat else None)
    newcomers = tuple(name for name in view.newcomers if name != fault.name)
    inquiries = tuple(one for one in view.inquiries if fault.name not in (one.accuser, one.fault.name))
    faults = (*view.faults, fault)[-FAULTS_KEPT:]
    view = replace(view, faults=faults, newcomers=newcomers, inquiries=inquiries)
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


def stop(view: View, cause: str) -> View:
    """Save and stop, at the wish of whoever runs the job."""
    return view if view.closing or view.stage is Stage.ENDED else _give_up(view, cause)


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


def advance(view: View, found: Collection[int | None] = (), *, alike: bool = False) -> View:
    """Pass the open round. `found` holds the steps that ranks resumed from, in states that are `alike`."""
    before, view = view.round, stay(view)
    match view.stage:
        case Stage.MEET:
            return replace(view, stage=agenda(view)[1], vacated=())
        case Stage.RESUME:  # An older release may have begun the record. From here on it is ours.
            return _resumed(replace(view, format=FORMAT), set(found), alike)
        case Stage.OFFER:
            return replace(view, stage=agenda(view)[2])
        case Stage.FETCH:
            return replace(view, stage=agenda(view)[-1], seats=_synced(view.seats))
        case Stage.CLOSE:
            return end(replace(view, saved=True), view.failure)
    assert view.stage is Stage.RUN and view.step is not None
    view = replace(view, step=view.step + 1, retries=0)
    if view.evicting:
        return _regroup(replace(view, paused_at=before))
    if not view.spares or len(view.seats) == view.policy.replicas:
        return view
    seated = _seat_rehearsed(view)
    if seated.seats == view.seats:
        return _call_rehearsals(view)
    return replace(_regroup(replace(seated, paused_at=before)), catching_up=True)


def stay(view: View) -> View:
    """Pass the open round, and keep the stage and the step."""
    # A requeued job may start while the old one is still closing.
    waiting = view.newcomers if view.closing and view.requeues else ()
    view = replace(view, round=view.round + 1, newcomers=tuple(n for n in waiting if not view.seat_of(n)))
    if view.stage is Stage.RUN and view.catching_up:
        return replace(view, seats=_synced(view.seats), catching_up=False)
    return view


def heal(view: View, name: str) -> View:
    """Have a replica keep its seat, and read the committed step from the others."""
    seat = view.seat_of(name)
    assert seat is not None
    seats = tuple(replace(seat, synced=False) if other is seat else other for other in view.seats)
    healed = (*view.healed, name)[-FAULTS_KEPT:]
    return _regroup(replace(view, seats=seats, vacated=(*view.vacated, seat), healed=healed))


def end(view: View, failure: str | None) -> View:
    return replace(view, generation=view.generation + 1, stage=Stage.ENDED, failure=failure)


def _is_under_way(view: View, generation: int) -> bool:
    return view.generation == generation and view.stage not in (Stage.GATHER, Stage.ENDED)


def _synced(seats: tuple[Seat, ...]) -> tuple[Seat, ...]:
    return tuple(replace(seat, synced=True) for seat in seats)


def _resumed(view: View, found: set[int | None], alike: bool) -> View:
    if found == {None}:
        # Unless all were made alike, the first replica offers step 0 to the rest, as in any other recovery.
        first, rest = (view.seats, ()) if alike else (view.seats[:1], view.seats[1:])
        return _regroup(replace(view, step=0, seats=_synced(first) + rest, vacated=rest))
    steps = [step for step in found if step is not None]
    if len(steps) < len(found):
        return end(view, f"some replicas found step {max(steps)} and others no checkpoint; check `root`")
    if len(steps) > 1:
        return _regroup(replace(view, resume_at=min(steps)))
    step = steps[0]
    return _regroup(replace(view, step=step, began_at=step, compared_at=step, seats=_synced(view.seats)))


def _match(view: View, spares: Iterable[Spare], taken: Collection[int]) -> dict[int, str]:
    """Spares for the other seats: those that were started for one first, then any, oldest first."""
    due, matched, others = set(view.due), dict[int, str](), []
    vacant = set(range(view.policy.replicas)).difference(taken)
    for spare in spares:
        if spare.wants in vacant and spare.wants not in matched:
            matched[spare.wants] = spare.name
        else:
            others.append(spare.name)
    return matched | dict(zip(sorted(vacant - due - matched.keys()), others, strict=False))


def _seat(view: View, matched: dict[int, str]) -> View:
    names = set(matched.values())
    return replace(
        view,
        seats=tuple(sorted([*view.seats, *(Seat(replica, name) for replica, name in matched.items())])),
        spares=tuple(spare for spare in view.spares if spare.name not in names),
        due=tuple(replica for replica in view.due if replica not in matched),
    )


def _fill(view: View) -> View:
    free = (spare for spare in view.spares if spare.rehearsal is None or spare.rehearsal.done)
    return _seat(view, _match(view, free, view.members))


def _seat_rehearsed(view: View) -> View:
    """Those that wait in the step after the committed one."""
    members = set(view.members)
    waiting = {
        rehearsal.replica: spare.name
        for spare in view.spares
        if (rehearsal := spare.rehearsal) and rehearsal.done and rehearsal.step - 1 == view.step
    }
    return _seat(view, {replica: name for replica, name in waiting.items() if replica not in members})


def _call_rehearsals(view: View) -> View:
    """One for each vacant seat that has none, or one that was too late."""
    step, members = view.step or 0, set(view.members)
    over = {
        spare.name: rehearsal.lead
        for spare in view.spares
        if (rehearsal := spare.rehearsal)
        and rehearsal.done
        and (rehearsal.step <= step + 1 or rehearsal.replica in members)
    }
    view = _with_rehearsals(view, dict.fromkeys(over))
    taken = members | {spare.rehearsal.replica for spare in view.spares if spare.rehearsal}
    matched = _match(view, (spare for spare in view.spares if spare.rehearsal is None), taken)
    leads = {name: 2 * over[name] if name in over else _FIRST_LEAD for name in matched.values()}
    return _with_rehearsals(view, {n: Rehearsal(r, step + leads[n], leads[n]) for r, n in matched.items()})


def _with_rehearsals(view: View, given: Mapping[str, Rehearsal | None]) -> View:
    spares = (replace(one, rehearsal=given[one.name]) if one.name in given else one for one in view.spares)
    return replace(view, spares=tuple(spares))


def _regroup(view: View) -> View:
    """Open the next generation."""
    if view.step is not None and not view.donors:
        if view.step > 0 or view.closing:
            return end(view, f"every replica that held step {view.step} is gone")
        view = replace(view, step=None, vacated=())  # Nothing was trained yet, so another can seed.
    # Enough survivors go on at once; a spare would hold them up, so it rehearses first.
    if not view.failure and (view.step is None or view.closing or len(view.seats) < view.policy.minimum):
        view = _fill(view)
    doubtful = (view.needs_all or view.only_spares) and view.step is None
    least = view.policy.replicas if doubtful else view.policy.minimum
    enough = view.closing or (not view.due and len(view.seats) >= least)
    has_transfer = view.step is not None and view.donors != view.members
    generation = view.generation + (2 if has_transfer else 1)  # See `donors_generation`.
    stage = Stage.MEET if enough else Stage.GATHER
    return replace(view, generation=generation, stage=stage, catching_up=False)


def _give_up(view: View, failure: str) -> View:
    """Have those who hold the committed step save it, unless there is none or they were at it already."""
    if view.step is None or view.closing:
        return end(view, view.failure or failure)
    seats = tuple(seat for seat in view.seats if seat.synced)
    spares = tuple(Spare(seat.name, None) for seat in view.seats if not seat.synced)
    view = replace(view, seats=seats, spares=view.spares + spares, unseated_in=view.round)
    return _regroup(replace(view, closing=True, failure=failure, retries=0))
