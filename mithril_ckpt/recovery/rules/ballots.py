"""What ranks say with their votes, and what follows from it: the faults that do not crash. Pure.

Most votes are bare. A `Ballot` goes along when there is more to say, and a replica's ranks merge theirs.

    The ballots show                           Outcome
    Checksums differ, and most agree           The round fails. Each odd replica is fenced if a spare can take
                                               its place or it has been odd before; else it is healed in place
    Checksums differ, with no majority         The group ends without saving, so the last checkpoint stays
      ... from the start, or so do the         The script makes them differ: a warning, and no more comparing
      optimizers' settings
    A few replicas' gradients are not finite   The step is taken again, with checksums. Whoever is finite then
                                               is named; what repeats is committed
    A replica is slow, two windows in a row    It is named, and replaced if the policy says so
"""

from collections import Counter
from collections.abc import Sequence
from statistics import median_low

from msgspec import Struct
from msgspec.structs import replace

from mithril_ckpt.recovery.rules import membership
from mithril_ckpt.recovery.rules.membership import Finding, GroupFault, Slowness, Stage, View

WINDOW_STEPS = 10
SLOW_FACTOR, _SLOW_BY_S = 1.25, 0.01
_MOST_NAMED = 4  # So that the view stays small.
_MOST_TRIES = 3


class Ballot(Struct, frozen=True, omit_defaults=True):
    replica: int = 0
    found: tuple[int | None, ...] = ()  # The steps that its ranks resumed from.
    checksum: int | None = None  # Of the shared state.
    settings: int = 0  # With it, a digest of the optimizers' learning rates and the like.
    only_compares: bool = False  # The round comes before a snapshot, and commits no step.
    finite: bool = True
    busy_s: float | None = None  # In a usual step of this window, without waits for other replicas.
    stop: bool = False

    @property
    def is_bare(self) -> bool:
        return self == Ballot(self.replica)


def merge(ballots: Sequence[Ballot], replica: int) -> Ballot:
    """Those of one replica's ranks as one. Each rank has mixed its number into its checksum."""
    checksums = [ballot.checksum for ballot in ballots if ballot.checksum is not None]
    return Ballot(
        replica,
        tuple({step for ballot in ballots for step in ballot.found}),
        sum(checksums) % (1 << 64) if checksums else None,
        sum(ballot.settings for ballot in ballots) % (1 << 64),
        any(ballot.only_compares for ballot in ballots),
        all(ballot.finite for ballot in ballots),
        max((ballot.busy_s for ballot in ballots if ballot.busy_s is not None), default=None),
        any(ballot.stop for ballot in ballots),
    )


def compares(view: View) -> bool:
    return bool(view.policy.check_every) and view.compared_at is not None


def compares_at_commit(view: View) -> bool:
    """Whether the votes for the next step carry checksums. Early on that is often, to show up a script."""
    every, step = view.policy.check_every, view.step or 0
    if not every or view.compared_at is None:
        return False
    taken, unchecked = step - view.began_at, step - view.compared_at
    is_early = unchecked > 0 and taken < every and taken.bit_count() == 1
    return every == 1 or unchecked >= every or is_early or bool(view.doubted)


def decide(view: View, generation: int, round: int, ballots: Sequence[Ballot], now_s: float = 0.0) -> View:
    """End a round that has all its votes. It passes, unless the ballots show a fault."""
    if (view.generation, view.round) != (generation, round):
        return view
    view = replace(view, findings=(), found_in=(-1, -1))
    decided = _decide(view, ballots, now_s)
    return replace(decided, found_in=(generation, round)) if decided.findings else decided


def _decide(view: View, ballots: Sequence[Ballot], now_s: float) -> View:
    checksums = {ballot.replica: ballot.checksum for ballot in ballots if ballot.checksum is not None}
    alike = len(set(checksums.values())) <= 1
    if view.stage is Stage.RESUME:
        return membership.advance(view, [step for ballot in ballots for step in ballot.found], alike=alike)
    if (comparing := sum(ballot.only_compares for ballot in ballots)) not in (0, len(view.seats)):
        cause = f"only some replicas saved step {view.step}. Call save() on all of them, or on none"
        return membership.halt(view, view.generation, cause)
    if not alike:
        are_set_alike = len({ballot.settings for ballot in ballots if ballot.checksum is not None}) == 1
        if (judged := _after_difference(view, checksums, are_set_alike, now_s)).generation != view.generation:
            return judged
        view = judged
    elif checksums:
        view = replace(view, compared_at=view.step)
    if view.stage is Stage.MEET and (fault := view.evicting):
        view = replace(view, evicting=None)
        if view.seat_of(fault.name) and view.spares and len(view.donors) > 1 and not view.closing:
            return membership.fence(view, fault.name, fault)
    if view.stage is not Stage.RUN:
        return membership.advance(view)
    if comparing:
        return membership.stay(view)
    view = _doubt(view, {ballot.replica for ballot in ballots if not ballot.finite})
    if view.doubted:
        return membership.stay(view)
    if times := {ballot.replica: ballot.busy_s for ballot in ballots if ballot.busy_s is not None}:
        view = _time(view, times, now_s)
    return membership.advance(replace(view, stopping=view.stopping or any(one.stop for one in ballots)))


def _after_difference(view: View, checksums: dict[int, int], are_set_alike: bool, now_s: float) -> View:
    step, since = view.step or 0, view.compared_at or 0
    common, count = Counter(checksums.values()).most_common(1)[0]
    has_majority = 2 * count > len(checksums)
    if not are_set_alike or (not has_majority and since == view.began_at):
        first = checksums[min(checksums)]
        seat = next(seat for seat in view.seats if checksums.get(seat.replica, first) != first)
        return _noting(replace(view, compared_at=None), Finding("drifting", step, seat.replica, seat.name))
    if not has_majority:
        return membership.end(
            view,
            f"after step {step} the replicas' parameters or optimizer state differ, and there is no majority "
            f"to say which are right. They were last equal after step {since}, and no later step is saved. "
            "If the script updates them in different ways on purpose, give it check_every=None",
        )
    odd = [seat for seat in view.seats if checksums.get(seat.replica, common) != common]
    spares = len(view.spares) - (view.policy.replicas - len(view.seats))
    for number, seat in enumerate(odd):
        if number < spares or seat.name in view.healed:
            cause = f"is in a replica whose shared state differs from the others' after step {step}"
            view = membership.fence(view, seat.name, GroupFault(seat.name, 0, cause, now_s))
            view = _noting(view, Finding("diverged", step, seat.replica, seat.name, since))
        else:
            view = membership.heal(view, seat.name)
            view = _noting(view, Finding("healing", step, seat.replica, seat.name, since))
    return replace(view, doubted=(), tries=0)


def _doubt(view: View, not_finite: set[int]) -> View:
    """Leaves someone `doubted` if the step is to be taken again. An overflow on most is nobody's fault."""
    if not not_finite and not view.doubted:
        return view
    names = tuple(seat.name for seat in view.seats if seat.replica in not_finite)
    for seat in view.seats:
        if seat.name in view.doubted and seat.replica not in not_finite:
            view = _noting(view, Finding("non-finite", (view.step or 0) + 1, seat.replica, seat.name))
    are_few = len(names) <= min(_MOST_NAMED, max(1, len(view.donors) // 2))
    if are_few and set(names) - set(view.doubted) and view.tries < _MOST_TRIES:
        return replace(view, doubted=names, tries=view.tries + 1)
    return replace(view, doubted=(), tries=0)


def _time(view: View, busy_s: dict[int, float], now_s: float) -> View:
    """The job goes at the pace of its slowest, so each is charged with its lag behind the next."""
    step, usual_s = (view.step or 0) + 1, max(1e-6, median_low(busy_s.values()))
    limit_s = max(usual_s * SLOW_FACTOR, usual_s + _SLOW_BY_S)
    seats = [seat for seat in view.seats if busy_s.get(seat.replica, 0) >= limit_s]
    seats = sorted(seats, key=lambda seat: busy_s[seat.replica])[-_MOST_NAMED:]
    before, slow, next_s = {one.name: one for one in view.slow}, [], usual_s
    for seat in seats:
        factor, lost_s = busy_s[seat.replica] / usual_s, (busy_s[seat.replica] - next_s) * WINDOW_STEPS
        next_s = busy_s[seat.replica]
        if (earlier := before.get(seat.name)) is None:
            slow.append(Slowness(seat.name, max(0, step - WINDOW_STEPS), round(lost_s, 6)))
            continue
        slow.append(replace(earlier, untold_s=0.0))
        numbers = round(factor, 2), round(earlier.untold_s + lost_s, 6)
        view = _noting(view, Finding("straggler", step, seat.replica, seat.name, earlier.since, *numbers))
        if view.spares and factor >= (view.policy.replace_slower_than or float("inf")):
            cause = f"is in a replica that is {factor:.1f} times as slow as the others"
            view = replace(view, evicting=GroupFault(seat.name, 0, cause, now_s))
    return replace(view, slow=tuple(slow))


def _noting(view: View, finding: Finding) -> View:
    return replace(view, findings=(*view.findings, finding)[-2 * _MOST_NAMED :])
