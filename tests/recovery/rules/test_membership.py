import os
from collections import Counter

import pytest
from msgspec.structs import replace

from mithril_ckpt.recovery.rules import membership as rules
from mithril_ckpt.recovery.rules.membership import GroupEnding, GroupFault, GroupPolicy, Stage
from tests.recovery.rules.simulation import World

SCHEDULES = 100_000 if os.environ.get("MITHRIL_LONG") == "1" else 1_500


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_no_schedule_of_crashes_delays_and_zombies_breaks_the_rules():
    seen = Counter()
    for seed in range(SCHEDULES):
        try:
            seen += World(seed).run()
        except AssertionError as error:
            pytest.fail(f"World({seed}).run(): {error}")
    assert all(seen[what] > 10 for what in ("crash", "zombie", "split all-reduce", "failed", "finished")), (
        seen
    )


def abort_on_any_new_generation(view, name, generation, round):
    return False if view.generation != generation else rules.verdict(view, name, generation, round)


def commit_though_fenced(view, name, generation, round):
    return view.round > round or rules.verdict(view, name, generation, round)


def count_votes_of_an_old_generation(view, generation, round, found):
    return view if view.stage is Stage.GATHER else rules.advance(view, view.generation, round, found)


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
        ("advance", count_votes_of_an_old_generation),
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
        view = rules.advance(view, view.generation, view.round, [None])
    return view


def running(minimum=3, spares=()):
    view = rules.begin(None, GroupPolicy(replicas=3, minimum=minimum, ranks=1, save_every=1))
    for name, wants in [*((spare, None) for spare in spares), ("a", 0), ("b", 1), ("c", 2)]:
        view = rules.arrive(view, name, wants)
    return commit(settled(view))


def commit(view):
    return rules.advance(view, view.generation, view.round)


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


def test_under_shrink_a_spare_waits_for_the_next_commit():
    view = settled(lose(running(minimum=2, spares=["s"]), "b"))
    assert view.members == [0, 2]
    view = commit(view)
    assert (view.members, view.donors, view.step) == ([0, 1, 2], [0, 2], 2)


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
        view = rules.arrive(rules.begin(view, view.policy), "late", 0)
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
    view = rules.arrive(running(spares=["s"]), "new", 0)
    view = lose(lose(lose(view, "a"), "b"), "c")
    assert [name for name in ("a", "s", "new") if rules.belongs_to_next_attempt(view, name)] == ["new"]


def test_a_replica_that_comes_while_a_preempted_job_closes_belongs_to_the_next():
    view = settled(rules.arrive(rules.finish(running(spares=["s"]), "a", GroupEnding.SIGNAL), "new", 0))
    assert [name for name in view.names if rules.belongs_to_next_attempt(view, name)] == ["new"]


def test_a_spare_alone_does_not_start_a_preempted_job_again():
    view = settled(rules.arrive(rules.finish(running(minimum=1), "a", GroupEnding.SIGNAL), "early", None))
    assert not rules.belongs_to_next_attempt(view, "early")
    view = rules.arrive(rules.begin(view, view.policy), "late", None)
    assert settled(rules.expire(view, view.round)).stage is Stage.ENDED
    view = rules.arrive(view, "requeued", 1)
    assert settled(rules.expire(view, view.round)).stage is Stage.RUN


def test_retries_are_bounded():
    view = running()
    for _ in range(rules.MAX_RETRIES + 1):
        assert not view.closing
        view = settled(rules.retry(view, view.generation, "link down"))
    assert view.saved and "link down" in view.failure


def test_replicas_that_disagree_whether_the_run_is_new_do_not_train():
    view = rules.begin(None, GroupPolicy(replicas=2, minimum=2, ranks=1, save_every=1))
    view = commit(rules.arrive(rules.arrive(view, "a", 0), "b", 1))
    assert "root" in rules.advance(view, view.generation, view.round, [None, 7]).failure
