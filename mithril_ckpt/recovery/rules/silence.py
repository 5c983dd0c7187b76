"""Whom to fence when one incarnation hears nothing from another. Pure.

Silence does not say which end is cut off. So the accuser opens an `Inquiry` in the view. Each juror, the two
parties among them, tries to reach both parties' nodes, and says in the store which it could.

    The answers                           Outcome
    The accuser reaches the accused       Dismissed
    Nobody reaches the accused            It is fenced
    Otherwise                             The jurors fall into two sides; the weaker side's party is fenced

The stronger side is the one that can go on training; then that with more replicas that hold the step; then
the larger; then that with the lowest replica. So all inquiries across one cut agree. A juror that reaches
both parties sides with the accused, whose silence it cannot confirm, or with a replica against a spare.
"""

from collections.abc import Collection, Sequence

from msgspec import Struct
from msgspec.structs import replace

from mithril_ckpt.recovery.rules import membership
from mithril_ckpt.recovery.rules.membership import GroupFault, Inquiry, Stage, View

_SEATED_JURORS, _SPARE_JURORS = 15, 4
_MOST_INQUIRIES = 8


class Answer(Struct, frozen=True, array_like=True):
    juror: str
    reaches_accuser: bool
    reaches_accused: bool


def open_inquiry(view: View, accuser: str, fault: GroupFault) -> View:
    """Nothing changes if there is one about the accused already, or too many; the accuser may try again."""
    names = view.names
    if view.stage is Stage.ENDED or accuser not in names or fault.name not in names:
        return view
    if len(view.inquiries) >= _MOST_INQUIRIES or any(one.fault.name == fault.name for one in view.inquiries):
        return view
    seats = view.seats[:: len(view.seats) // (_SEATED_JURORS + 1) + 1]
    jury = (accuser, fault.name, *(seat.name for seat in seats), *names[len(view.seats) :][:_SPARE_JURORS])
    return replace(view, inquiries=(*view.inquiries, Inquiry(accuser, fault, tuple(dict.fromkeys(jury)))))


def has_heard_enough(view: View, inquiry: Inquiry, answers: Sequence[Answer]) -> bool:
    """An accused that is dead never answers, so it is not waited for if the others speak with one voice."""
    heard = {answer.juror for answer in answers}
    missing = set(inquiry.jury).intersection(view.names) - heard
    if missing != {inquiry.fault.name}:
        return not missing
    agree = all(answer.reaches_accuser and not answer.reaches_accused for answer in answers)
    return agree and len(heard) > 1 and any(seat.synced and seat.name in heard for seat in view.seats)


def close_inquiry(view: View, inquiry: Inquiry, answers: Sequence[Answer]) -> View:
    if inquiry not in view.inquiries or view.stage is Stage.ENDED:
        return view
    view = replace(view, inquiries=tuple(one for one in view.inquiries if one != inquiry))
    accuser, fault = inquiry.accuser, inquiry.fault
    ours = {accuser} | {answer.juror for answer in answers if answer.reaches_accuser}
    theirs = {answer.juror for answer in answers if answer.reaches_accused}
    if accuser in theirs:
        return view
    if not theirs:
        return membership.fence(view, accuser, fault)
    if view.seat_of(accuser) and not view.seat_of(fault.name):
        theirs -= ours
    theirs.add(fault.name)
    if _strength(view, ours - theirs) > _strength(view, theirs):
        return membership.fence(view, accuser, fault)
    cause = f"cannot reach node {membership.node_of(fault.name)}, and is on the weaker side of the cut"
    return membership.fence(view, accuser, replace(fault, name=accuser, cause=cause))


def _strength(view: View, side: Collection[str]) -> tuple[bool, int, int, int]:
    places = [place for place, name in enumerate(view.names) if name in side]
    donors = sum(seat.name in side for seat in view.seats if seat.synced or view.step is None)
    return donors > 0 and len(places) >= view.policy.minimum, donors, len(places), -min(places)
