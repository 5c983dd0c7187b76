"""The arithmetic, on logs whose right answers can be worked out by hand."""

import random
from dataclasses import astuple
from itertools import pairwise
from xml.etree import ElementTree

import msgspec
import pytest

from mithril_ckpt.admin.goodput import account
from mithril_ckpt.admin.timeline import draw
from mithril_ckpt.agent.rules import stragglers
from mithril_ckpt.fleet.simulation import Fault, Policy, Tier, simulate
from mithril_ckpt.format import records
from mithril_ckpt.format.events import Mark, Page, Recovery, ReplicaFault, Straggler, Trail
from tests.admin.pages import ZERO_S, page

LATER_S = ZERO_S + 1e8
CLOSED = ("closed", 0)


def spent(found):
    assert sum(found.seconds.values()) == pytest.approx(found.end_s - found.start_s)
    return pytest.approx({kind: seconds for kind, seconds in found.seconds.items() if seconds > 1e-6})


def causes(found):
    return [each.cause for each in found.interruptions]


def test_a_kill_costs_its_replay_restart_and_restore():
    first = page(1, 0, range(10, 101, 10), ("kill", 5), stall_s=1)  # Ends at 115 s.
    second = page(2, 140, range(90, 121, 10), CLOSED, resumed=(1, 80), restore_s=4, stall_s=1)
    found = account([second, first], LATER_S)
    assert spent(found) == {"training": 120, "stalls": 14, "replay": 25, "restart": 21, "restore": 4}
    assert (found.goodput, found.mtbi_s, found.replayed_steps) == (pytest.approx(120 / 184), 184, 20)
    (each,) = found.interruptions
    assert (each.cause, each.step, each.resumed_step, each.lost_s) == ("kill", 100, 80, 50)


def test_time_after_a_clean_close_is_no_loss():
    found = account([page(1, 0, [50], CLOSED), page(2, 9000, [100], CLOSED, resumed=(1, 50))], LATER_S)
    assert (found.goodput, found.mtbi_s, found.seconds["paused"]) == (1, None, 8950)


def test_work_between_the_last_save_and_a_clean_close_is_not_replayed():
    pages = [page(1, 0, [50], ("closed", 7)), page(2, 60, [100], CLOSED, resumed=(1, 50))]
    assert spent(account(pages, LATER_S)) == {"training": 107, "paused": 3}


def test_a_rollback_loses_every_epoch_that_it_passes_over():
    pages = [
        page(1, 0, [100], ("rollback", 0)),
        page(2, 100, [150], ("rollback", 0), resumed=(1, 100)),
        page(3, 150, [60], CLOSED, resumed=(1, 40)),
    ]
    found = account(pages, LATER_S)
    assert spent(found) == {"training": 60, "replay": 110}
    assert (causes(found), found.replayed_steps) == ([], 110)


def test_an_epoch_that_left_no_step_is_all_lost():
    found = account([page(1, 0, [10], ("kill", 0)), page(2, 20, [30], CLOSED)], LATER_S)
    assert spent(found) == {"training": 30, "replay": 10, "restart": 10}


def test_silence_is_a_running_job_at_first_and_then_a_lost_node():
    pages = [page(1, 0, [100])]
    assert account(pages, ZERO_S + 160).running
    assert causes(account(pages, ZERO_S + 200)) == ["node loss"]


@pytest.mark.parametrize("epoch", [1, 2], ids=["its own", "and an epoch that left no page"])
def test_steps_that_a_lost_node_never_logged_still_count(epoch):
    found = account([page(1, 0, [50, 100]), page(3, 200, [150], CLOSED, resumed=(epoch, 120))], LATER_S)
    assert spent(found) == {"training": 150, "restart": 80}


@pytest.mark.parametrize(
    ("ending", "signal_s", "cause"),
    [
        (("kill", 0), 70, "preemption"),
        (("kill", 0), 100.1, "preemption"),
        (("kill", 0), 102, "kill"),
        (("exception", 0), 100.1, "exception"),
        (("exception", 0), 99, "preemption"),
        (None, 100, "preemption"),
    ],
)
def test_sigterm_to_the_agent_is_a_preemption_unless_the_crash_came_first(ending, signal_s, cause):
    assert causes(account([page(1, 0, [100], ending, terminated_s=ZERO_S + signal_s)], LATER_S)) == [cause]


def test_a_job_that_ran_on_after_its_successor_began_is_cut_off_there():
    pages = [page(1, 0, [50, 100, 300], ("exception", 0)), page(2, 110, [200], CLOSED, resumed=(1, 100))]
    found = account(pages, LATER_S)
    assert (causes(found), spent(found)) == (["takeover"], {"training": 200, "replay": 10})


def test_a_replica_that_is_replaced_costs_only_the_pause():
    faults = [ReplicaFault(0, ZERO_S + 41, "exited"), ReplicaFault(2, ZERO_S + 42, "exited")]
    pages = [
        page(1, 0, [40], ("kill", 1)),
        page(1, 0, [], faults=faults, recoveries=[Recovery(ZERO_S + 44, 1.0)], seen_s=ZERO_S + 44),
        page(1, 3, [100], CLOSED),
    ]
    found = account(pages, LATER_S)
    assert spent(found) == {"training": 100, "replica_recovery": 3}
    assert [(i.cause, i.lost_s) for i in found.interruptions] == [
        ("fenced replica", 3),
        ("fenced replica", 0),
    ]


def test_a_shrunken_group_loses_the_absent_replicas_share_until_they_return():
    faults = [ReplicaFault(3, ZERO_S + 20, "exited")]
    recoveries = [Recovery(ZERO_S + 22, 0.75), Recovery(ZERO_S + 62, 1.0)]
    found = account([page(1, 0, [100], CLOSED, faults=faults, recoveries=recoveries)], LATER_S)
    assert spent(found) == {"training": 88, "replica_recovery": 2, "absent_replicas": 10}
    assert found.goodput == pytest.approx(0.88) and "Absent replicas" in draw(found, "run")


def slow(replica, node, times_s, factor=5.0, lost_s=8.0, totals=()):
    """By default each report is of 10 s."""
    for at_s in times_s:
        totals = stragglers.added(totals, Straggler(replica, node, ZERO_S + at_s, factor, lost_s))
    return totals


def test_a_stragglers_time_is_taken_from_the_steps_that_were_kept():
    first = page(1, 0, [50, 100], ("kill", 0), stragglers=slow(2, "c", range(40, 71, 10)))
    totals = slow(2, "c", [150], factor=2.0, totals=slow(2, "d", [130]))
    found = account([first, page(2, 110, [100], CLOSED, resumed=(1, 50), stragglers=totals)], LATER_S)
    assert spent(found) == {"training": 68, "stragglers": 32, "replay": 50, "restart": 10}
    assert [astuple(each) for each in found.stragglers] == [
        (2, "c", ZERO_S + 30, ZERO_S + 150, 2.0, 40, False),
        (2, "d", ZERO_S + 120, ZERO_S + 130, 5.0, 8, False),
    ]
    assert "Stragglers" in draw(found, "run")


def test_stragglers_and_absent_replicas_take_no_more_than_there_is():
    for lost_s, expected in (
        (20.0, {"training": 40, "stragglers": 20, "absent_replicas": 40}),
        (1e11, {"stragglers": 100}),
    ):
        totals = slow(0, "a", [50, 100], float("inf"), lost_s / 2)
        only = page(1, 0, [100], CLOSED, recoveries=[Recovery(ZERO_S, 0.5)], stragglers=totals)
        assert spent(account([records.decode(records.encode_group(only), Page, "page")], LATER_S)) == expected


def test_a_straggler_is_still_slow_until_its_reports_are_overdue():
    def still_slow(totals, seen_s, ending=None):
        found = account([page(1, 0, [seen_s], ending, stragglers=totals)], ZERO_S + seen_s + 20)
        return [each.replica for each in found.stragglers if each.still_slow]

    totals = slow(1, "b", [100], lost_s=80.0, totals=slow(0, "a", [90], lost_s=0.1))
    totals = slow(2, "c", [100], lost_s=0.0, totals=totals)  # As slow as replica 1, which bears the cost.
    assert [still_slow(totals, seen_s) for seen_s in (119, 121, 399, 401)] == [[1, 0, 2], [1, 2], [1, 2], []]
    assert still_slow(stragglers.ended(totals, 1), 101) == [0, 2] and still_slow(totals, 101, CLOSED) == []
    pages = [page(1, 0, [101], stragglers=totals), page(2, 102, [102], resumed=(1, 101))]
    assert [each.still_slow for each in account(pages, ZERO_S + 104).stragglers] == [False] * 3


def test_a_page_of_an_earlier_release_has_no_stragglers():
    fields = msgspec.to_builtins(page(1, 0, [10], CLOSED))
    del fields["stragglers"]
    assert account([msgspec.convert(fields, Page)], LATER_S).stragglers == []


def test_a_group_that_stops_for_want_of_a_spare_is_one_interruption():
    faults = [ReplicaFault(1, ZERO_S + 40, "exited")]
    first = page(1, 0, [40], ("exception", 300, "GroupStopped"), faults=faults)
    (each,) = account([first, page(2, 400, [50], CLOSED, resumed=(1, 40))], LATER_S).interruptions
    assert (each.cause, each.at_s - ZERO_S, each.lost_s, each.resumed_step) == ("fenced replica", 40, 360, 40)


def random_run(draw_, epochs, skew_s=0.0):
    """Pages, and the same run for the fleet model: a save every 10 steps, and 20 s to restart."""
    pages, kills, start_s, step = [], [], 0.0, 0
    for epoch in range(1, epochs + 1):
        saves, tail_s = draw_.randrange(1, 60), draw_.uniform(0.1, 9.9)
        steps = range(step + 10, step + 10 * saves + 1, 10)
        ending = CLOSED if epoch == epochs else ("kill", tail_s)
        own_s = start_s + draw_.uniform(0, skew_s)
        pages.append(
            page(epoch, own_s, steps, ending, resumed=(step and (epoch - 1, step)) or None, stall_s=0.5)
        )
        kills.append(Fault(start_s + 10.5 * saves + tail_s))
        start_s, step = kills[-1].at_s + 20, steps[-1]
    return pages, kills[:-1]


def test_it_agrees_with_the_fleet_model_on_the_same_faults():
    pages, kills = random_run(random.Random(0), 200)
    found = account(pages, LATER_S)
    shares = simulate(Policy(1.0, 0.5, Tier(10, 0.0, 20.0)), kills, found.wall_s + 1e-3)
    assert found.goodput == pytest.approx(shares.goodput)
    for ours, theirs in (("stalls", shares.stalls), ("replay", shares.replay), ("restart", shares.recovery)):
        assert found.seconds[ours] / found.wall_s == pytest.approx(theirs, abs=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_every_second_is_counted_once_whatever_the_clocks_say_and_pages_are_lost(seed):
    draw_ = random.Random(seed)
    found = account(draw_.sample(random_run(draw_, 50, skew_s=500)[0], 40), LATER_S)
    assert min(found.seconds.values()) >= 0 and spent(found) is not None
    assert all(a.end_s == pytest.approx(b.start_s) for a, b in pairwise(found.spans))


def test_a_million_steps_fit_one_small_page_and_keep_their_stalls():
    trail = Trail()
    for step in range(1, 1_000_001):
        trail.add(Mark(step, ZERO_S + 1.01 * step, 0.01))
    marks = trail.marks()
    assert [mark.step for mark in marks[-64:]] == list(range(999_937, 1_000_001))
    assert max(b.step - a.step for a, b in pairwise(marks)) <= 1_000_000 / 128
    first = page(1, 0, [], marks=marks, seen_s=marks[-1].at_s)
    assert len(records.encode_group(first)) < 16_000
    found = account([first, page(2, 1_010_000, [], CLOSED, resumed=(1, 654_321))], LATER_S)
    assert spent(found) == {"training": 654_321, "stalls": 10_000, "replay": 345_679}


def test_users_text_stays_text_in_the_picture():
    text = '</title><script>alert(1)</script>&"\x1b\udcff'
    svg = draw(account([page(1, 0, [10], ("exception", 1, text))], LATER_S), text)
    picture = ElementTree.fromstring(svg.encode())
    assert not [element for element in picture.iter() if element.tag.endswith("script")]
    assert "".join(picture.itertext()).count('<script>alert(1)</script>&"\\x1b\\udcff') == 3


@pytest.mark.parametrize("pages", [[page(1, 0, [], CLOSED)], random_run(random.Random(1), 600)[0]])
def test_the_picture_stays_small_and_on_its_page(pages):
    svg = draw(account(pages, LATER_S), "run")
    places = [float(e.get(x)) for e in ElementTree.fromstring(svg).iter() for x in ("x", "x1") if e.get(x)]
    assert len(svg) < 1_000_000 and min(places) >= 0 and max(places) <= 960
