import pytest

from mithril_ckpt.recovery.rules import silence
from mithril_ckpt.recovery.rules.membership import GroupFault
from mithril_ckpt.recovery.rules.silence import Answer
from tests.recovery.rules.test_membership import running


def loser(accuser, accused, reaches, spares=()):
    view = silence.open_inquiry(running(spares=spares), accuser, GroupFault(accused, 0, "silent"))
    (inquiry,) = view.inquiries
    answers = [Answer(juror, reaches(juror, accuser), reaches(juror, accused)) for juror in inquiry.jury]
    after = silence.close_inquiry(view, inquiry, answers)
    assert not after.inquiries
    return "".join(set(view.names) - set(after.names))


@pytest.mark.parametrize(
    ("side", "spares", "pair", "fenced"),
    [("a", "", "ab", "a"), ("st", "st", "sa", "s"), ("cst", "st", "ca", "a"), ("cs", "s", "ca", "c")],
)
def test_both_ends_of_a_cut_come_to_the_same_verdict(side, spares, pair, fenced):
    for accuser, accused in (pair, pair[::-1]):
        assert loser(accuser, accused, lambda one, other: (one in side) == (other in side), spares) == fenced


@pytest.mark.parametrize(("pair", "fenced"), [("ab", "a"), ("ba", "b"), ("as", "s"), ("sa", "s")])
def test_one_broken_link_costs_a_spare_or_else_the_accuser(pair, fenced):
    assert loser(*pair, lambda *ends: set(ends) != set(pair), "s") == fenced


def test_a_silence_that_has_passed_costs_nobody():
    assert loser("a", "b", lambda *_: True) == ""
