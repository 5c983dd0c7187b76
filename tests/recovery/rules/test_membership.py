from collections import Counter

import pytest
from msgspec.structs import replace

from mithril_ckpt.recovery.rules import ballots, silence
from mithril_ckpt.recovery.rules import membership as rules
from mithril_ckpt.recovery.rules.membership import GroupEnding, GroupFault, GroupPolicy, Spare, Stage
from tests.faults.trainer import LONG, seeds
from tests.recovery.rules.simulation import World

SCHEDULES = 100_000 if LONG else 1_500


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_no_schedule_of_crashes_delays_and_zombies_breaks_the_rules():
    seen = Counter()
    for seed in seeds(SCHEDULES):
        try:
            seen += World(seed).run()
        except AssertionError as error:
            pytest.fail(f"World({seed}).run(): {error}")
    faults = ("crash", "zombie", "split all-reduce", "cut", "inquiry", "healing", "diverged", "non-finite")
    assert all(seen[what] > 5 for what in (*faults, "caught up", "evicted", "failed", "finished")), seen


def test_the_ranks_of_a_seat_that_is_given_up_agree_on_their_last_round():
    offering = commit(lose(running(spares=["s"]), "b"))
    view = settled(rules.halt(commit(offering), offering.generation, "torn"))
    assert [rules.verdict(view, "s", offering.generation, offering.round + n) for n in (0, 1)] == [
        True,
        False,
    ]


def abort_on_any_new_generation(view, name, generation, round):
    return False if view.generation != generation else rules.verdict(view, name, generation, round)


def commit_though_fenced(view, name, generation, round):
    return view.round > round or rules.verdict(view, name, generation, round)


def count_votes_of_an_old_generation(view, generation, round, cast):
    return view if view.stage is Stage.GATHER else ballots.decide(view, view.generation, round, cast)


def ignore_checksums(view, generation, round, cast):
    blind = cast if view.stage is Stage.RESUME else [replace(ballot, checksum=0) for ballot in cast]
    return ballots.decide(view, generation, round, blind)


def commit_any_gradient(view, generation, round, cast):
    return ballots.decide(view, generation, round, [replace(ballot, finite=True) for ballot in cast])


def believe_any_accuser(view, inquiry, answers):
    return silence.close_inquiry(view, inquiry, [])


def believe_zombies(view, accuser, fault):
    return rules.fence(view, fault.name, fault)


def skip_doomed_steps_in_any_replica(view, generation, round):
    return view.generation != generation


def ignore_the_minimum(view, accuser, fault):
    lax = rules.fence(replace(view, policy=replace(view.policy, minimum=1)), accuser, fault)
    return replace(lax, policy=view.policy)


@pytest.mark.parametrize(
    ("rule", "broken"),
    [
        ("verdict", abort_on_any_new_generation),
        ("verdict", commit_though_fenced),
        ("decide", count_votes_of_an_old_generation),
        ("decide", ignore_checksums),
        ("decide", commit_any_gradient),
        ("close_inquiry", believe_any_accuser),
        ("fence", believe_zombies),
        ("fence", ignore_the_minimum),
        ("must_meet", skip_doomed_steps_in_any_replica),
    ],
)
def test_the_simulation_catches_a_broken_rule(rule, broken):
    with pytest.raises(AssertionError):
        for seed in range(1_500):
            World(seed, **{rule: broken}).run()


def settled(view):
    while view.stage not in (Stage.RUN, Stage.GATHER, Stage.ENDED):
        view = rules.advance(view, [None])
    return view


def running(minimum=3, spares=()):
    view = rules.begin(None, GroupPolicy(replicas=3, minimum=minimum, ranks=1, save_every=1))
    for name, wants in [*((spare, None) for spare in spares), ("a", 0), ("b", 1), ("c", 2)]:
        view = arrive(view, name, wants)
    return commit(settled(view))


def arrive(view, name, wants):
    return rules.arrive(view, [Spare(name, wants)])


def commit(view):
    return rules.advance(view)


def lose(view, name):
    return rules.fence(view, name, GroupFault(name, 0, "exited"))


def test_an_early_spare_leaves_the_seats_to_the_replicas_that_are_starting():
    view = running(spares=["s"])
    assert [seat.name for seat in view.seats] == ["a", "b", "c"]
    assert view.step == 1


def test_a_spare_inherits_the_index_at_once_under_replace():
    view = lose(running(spares=["s"]), "b")
    assert (view.seat_of("s").replica, view.donors, view.step) == (1, [0, 2], 1)
    assert rules.agenda(view) == (Stage.MEET, Stage.OFFER, Stage.FETCH, Stage.RUN)


def test_under_shrink_a_spare_rehearses_until_it_is_in_time_and_then_catches_up():
    view = commit(settled(lose(running(minimum=2, spares=["s"]), "b")))
    assert (view.members, view.rehearsal_of("s").step) == ([0, 2], 5)
    view = commit(rules.rehearsed(commit(commit(view)), "s"))
    assert (view.step, view.members, view.rehearsal_of("s").step) == (5, [0, 2], 11)
    view = rules.rehearsed(view, "s")
    while view.stage is Stage.RUN:
        view = commit(view)
    assert (view.members, view.donors, view.step) == ([0, 1, 2], [0, 2], 10)
    assert rules.agenda(view) == (Stage.MEET, Stage.OFFER, Stage.RUN)
    assert commit(settled(view)).donors == [0, 1, 2]


def test_a_node_that_keeps_failing_stays_out_for_longer_each_time_and_is_forgiven():
    def wait_s(faults, now_s, node="bad"):
        view = replace(running(), faults=tuple(GroupFault(f"bad:{at}:x", 0, "", at) for at in faults))
        return rules.quarantine_s(view, f"{node}:9:y", now_s)

    assert [wait_s(range(10, 10 * n + 1, 10), 10 * n) for n in (1, 2, 3, 4, 12)] == [0, 5, 10, 20, 300]
    assert [wait_s([10, 20], 22), wait_s([10, 20], 20, "good"), wait_s([10, 4000], 4000)] == [3, 0, 0]
    assert wait_s([10.1, 10.2, 10.3], 11) == 0  # Several replicas of one node, lost together.


def test_losing_an_idle_spare_disturbs_nobody():
    before = running(spares=["s"])
    after = lose(before, "s")
    assert (after.generation, after.spares) == (before.generation, ())


def test_with_no_spare_the_group_saves_and_then_fails():
    view = lose(running(), "b")
    assert view.stage is Stage.GATHER
    view = settled(rules.expire(view, view.round))
    assert view.saved and "replicas [1]" in view.failure
    assert rules.begin(view, view.policy).attempt == 1


def test_a_spare_alone_cannot_go_on():
    view = lose(lose(lose(running(spares=["s"]), "a"), "b"), "c")
    assert view.stage is Stage.ENDED and not view.saved and "step 1" in view.failure


def alone_after(*endings):
    """What becomes of one replica that comes to a store whose job has ended, and is joined by nobody."""
    view = running(minimum=1)
    for name, ending in zip("abc", endings, strict=False):
        view = rules.finish(view, name, ending)
    view = settled(view)
    for _ in range(2):
        view = arrive(rules.begin(view, view.policy), "late", 0)
        view = settled(rules.expire(view, view.round))
    return view.attempt, view.stage


def test_only_a_preempted_job_goes_on_without_all_its_replicas():
    assert alone_after(GroupEnding.BREAK, GroupEnding.SIGNAL, GroupEnding.BREAK) == (1, Stage.RUN)
    assert alone_after(GroupEnding.BREAK) == (2, Stage.ENDED)
    assert alone_after(GroupEnding.TOTAL, GroupEnding.SIGNAL) == (0, Stage.ENDED)


def test_a_store_that_serves_one_job_is_not_reopened_by_a_late_spare():
    view = settled(rules.finish(replace(running(), requeues=False), "a", GroupEnding.SIGNAL))
    assert rules.begin(view, view.policy) is view and not rules.belongs_to_next_attempt(view, "late")


def test_only_those_who_never_saw_the_group_alive_start_it_again():
    view = arrive(running(spares=["s"]), "new", 0)
    view = lose(lose(lose(view, "a"), "b"), "c")
    assert [name for name in ("a", "s", "new") if rules.belongs_to_next_attempt(view, name)] == ["new"]


def test_a_replica_that_comes_while_a_preempted_job_closes_belongs_to_the_next():
    view = settled(arrive(rules.finish(running(spares=["s"]), "a", GroupEnding.SIGNAL), "new", 0))
    assert [name for name in view.names if rules.belongs_to_next_attempt(view, name)] == ["new"]


def test_a_spare_alone_does_not_start_a_preempted_job_again():
    view = settled(arrive(rules.finish(running(minimum=1), "a", GroupEnding.SIGNAL), "early", None))
    assert not rules.belongs_to_next_attempt(view, "early")
    view = arrive(rules.begin(view, view.policy), "late", None)
    assert settled(rules.expire(view, view.round)).stage is Stage.ENDED
    view = arrive(view, "requeued", 1)
    assert settled(rules.expire(view, view.round)).stage is Stage.RUN


def test_retries_are_bounded():
    view = running()
    for _ in range(rules.MAX_RETRIES + 1):
        assert not view.closing
        view = settled(rules.retry(view, view.generation, "link down"))
    assert view.saved and "link down" in view.failure


def test_replicas_that_disagree_whether_the_run_is_new_do_not_train():
    view = rules.begin(None, GroupPolicy(replicas=2, minimum=2, ranks=1, save_every=1))
    view = commit(arrive(arrive(view, "a", 0), "b", 1))
    assert "root" in rules.advance(view, [None, 7]).failure
