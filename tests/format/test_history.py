from msgspec.structs import replace

from mithril_ckpt.format.history import expired, has_gone_back_to, lineage
from mithril_ckpt.format.marks import Marks
from mithril_ckpt.format.metrics import Best
from mithril_ckpt.format.records import Claim
from tests.support.rules import RUN, snap


def claims(**parents):
    """`e2=snap(3)`: epoch 2 resumed from step 3 of epoch 1."""
    return {int(e[1:]): Claim(RUN, int(e[1:]), "token", parent) for e, parent in parents.items()}.get


def asking(claim_of, *epochs):
    """The jobs of these epochs named the step that they resumed from."""
    return lambda e: replace(claim_of(e), rollback=True, asked=True) if e in epochs else claim_of(e)


def steps(*numbers, epoch=1, generation=0):
    return [snap(number, epoch, generation) for number in numbers]


def test_a_plain_resume_supersedes_later_steps_only_once_it_has_a_step():
    old, claim_of = steps(1, 2, 3, 4), claims(e2=snap(2))
    assert lineage(old, claim_of) == steps(4, 3, 2, 1)
    assert lineage([*old, snap(5, 2)], claim_of) == [snap(5, 2), *steps(2, 1)]


def test_a_rollback_supersedes_later_steps_at_once_and_the_last_one_counts():
    old, claim_of = steps(1, 2, 3, 4), claims(e2=snap(2), e3=snap(5, 2), e4=snap(3))
    assert lineage(old, asking(claim_of, 2), [1, 2, 3]) == steps(2, 1)
    assert lineage(old, asking(claim_of, 3), [1, 2, 3]) == steps(2, 1)
    assert lineage(old, asking(claim_of, 2, 4), [1, 2, 3, 4]) == steps(3, 2, 1)
    assert lineage(steps(3, 4), asking(claim_of, 2), [1, 2]) == []
    assert expired(old, [], asking(claim_of, 2), keep=1, epochs=[1, 2]) == steps(1)


def test_a_rollback_is_repeated_only_if_an_ancestor_asked_for_that_step():
    claim_of = claims(e2=snap(2), e3=snap(5, 2), e4=snap(1))
    assert has_gone_back_to(2, snap(9, 3), asking(claim_of, 2))
    assert not has_gone_back_to(2, snap(9, 3), claim_of)
    assert not has_gone_back_to(1, snap(9, 3), asking(claim_of, 2))
    assert not has_gone_back_to(2, snap(9, 4), asking(claim_of, 2))


def test_extra_steps_take_no_scheduled_steps_place():
    def gone(committed, unfinished=(), **options):
        found = expired(
            steps(*committed), steps(*unfinished), claims(), is_extra=lambda s: s.step % 50, **options
        )
        return [snapshot.step for snapshot in found]

    assert gone([50, 100, 150, 197, 198, 200], keep=3) == [50, 197, 198]
    assert gone([50, 100, 150, 197, 198], keep=3) == []
    assert gone([50, 100, 150, 195, 196, 197, 198], keep=3) == [195]
    assert gone([50, 100, 150, 197, 198], keep=3, is_final=lambda s: s.step == 198) == [50]
    assert gone([50, 61, 62, 63, 64], keep=3) == [61]
    assert gone([52], [50], keep=1) == []  # A rescue stores its newest step first.


def test_what_crash_after_crash_leaves_unfinished_does_not_pile_up():
    unfinished = [snap(50 + epoch, epoch) for epoch in range(1, 5)]
    gone = expired([snap(50), snap(60, 5)], unfinished, claims(e5=snap(50)), keep=2)
    assert gone == unfinished[:2]


def test_the_line_passes_through_epochs_that_stored_nothing_and_skips_side_branches():
    claim_of = claims(e2=snap(3), e3=snap(1), e4=snap(2, 3))
    found = lineage([*steps(1, 2, 3), snap(4, 2), snap(9, 4)], claim_of)
    assert found == [snap(9, 4), snap(1)]


def test_an_epoch_that_began_afresh_has_no_ancestors():
    assert lineage([snap(1), snap(7, 2)], claims(e2=None)) == [snap(7, 2)]


def test_without_a_sound_claim_step_numbers_decide():
    snapshots = [*steps(1, 2, 3), snap(3, 2)]
    for claim_of in (claims(), claims(e2=snap(1, 2))):
        assert lineage(snapshots, claim_of) == [snap(3, 2), *steps(2, 1)]


def test_a_later_generation_replaces_the_steps_that_it_saves_again():
    again = steps(2, generation=1)
    assert lineage([*steps(1, 2, 3), *again], claims()) == [*again, snap(1)]


def test_keep_counts_only_committed_steps():
    assert expired(steps(1, 2, 4), steps(3, 5, 6), claims(), keep=2) == steps(1)
    assert expired(steps(1, 2, 4), steps(3, 5, 6), claims(), keep=1) == steps(1, 2, 3)
    assert expired(steps(1, 2), [], claims(), keep=3) == []
    assert expired(steps(1, 2), [], claims(), keep=None) == []


def test_superseded_steps_stay_until_the_new_line_has_keep_steps():
    old, claim_of = steps(1, 2, 3), claims(e2=snap(1))
    assert expired([*old, snap(2, 2)], [], claim_of, keep=2) == []
    assert expired([*old, *steps(2, 3, epoch=2)], [], claim_of, keep=2) == old


def test_keep_every_and_pins_hold_steps_but_not_superseded_ones():
    committed = [*steps(2, 3, 4), *steps(4, 5, epoch=2)]
    gone = expired(committed, [], claims(e2=snap(3)), keep=1, keep_every=2, exempt=[snap(3)])
    assert gone == [snap(4)]


def test_an_unfinished_step_does_not_cost_a_committed_one_its_place():
    unfinished = steps(2, generation=1)
    assert expired([snap(2), snap(3, generation=1)], unfinished, claims(), keep=1, keep_every=2) == []


def test_unfinished_steps_stay_while_one_may_be_the_last_healthy_one():
    def gone(healthy):
        def marks_of(snapshot):
            return Marks("" if snapshot.step in healthy else "w on rank 0")

        found = expired(steps(2, 3, 6, 7), steps(1, 4), claims(), keep=1, marks_of=marks_of)
        return [snapshot.step for snapshot in found]

    assert gone({2, 3, 6, 7}) == [1, 2, 3, 4, 6]
    assert gone({2, 3}) == [1, 2, 6]
    assert gone(set()) == [2, 3, 6]


def test_an_unfinished_step_that_may_be_the_best_stays_for_as_many_restarts_as_keep():
    losses = {1: 5.0, 2: 1.0, 3: 6.0, 9: 7.0}  # Rank 0 has yet to store step 4.

    def marks_of(snapshot):
        return (
            Marks("", (("loss", losses[snapshot.step]),), Best("loss")) if snapshot.step in losses else None
        )

    def gone(epoch):
        committed = [snap(1), snap(9, epoch)]
        found = expired(committed, steps(2, 3, 4), claims(), keep=1, marks_of=marks_of, keeps_best=True)
        return [snapshot.step for snapshot in found]

    assert (gone(2), gone(3)) == ([3], [2, 3, 4])
