"""The engine's slot, commit, retention and epoch rules under seeded faults; see `referee` for the checks.

A failure names its seed, and `python -m tests.simulation.cluster SEED` replays it with a log.
"""

import multiprocessing
import os
from collections import Counter

import pytest

from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.rules.coordinator import Coordinator
from mithril_ckpt.agent.rules.ledger import Ledger
from mithril_ckpt.agent.rules.slots import SlotPool
from mithril_ckpt.format import history
from mithril_ckpt.tiers.notices import Notices
from mithril_ckpt.tiers.root import Root
from tests.simulation.clock import Violation
from tests.simulation.cluster import FIRST_INCIDENTS, INCIDENTS, simulate

LONG = os.environ.get("MITHRIL_LONG") == "1"
SCHEDULES = 100_000 if LONG else 400


def map_on_all_cores(function, items):
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        yield from pool.imap_unordered(function, items, 200)


@pytest.mark.long
@pytest.mark.timeout(7200 if LONG else 300)
def test_no_schedule_breaks_a_guarantee():
    seen = Counter()
    for counts in map_on_all_cores(simulate, range(SCHEDULES)) if LONG else map(simulate, range(SCHEDULES)):
        seen.update(counts)
    outcomes = ("fenced", "pinned", "repair", "older step restored", "new run", "complete in peer")
    outcomes += ("write to a full disk", "rolled back by command", "adopted slots")
    by_tier = [
        what.format(tier)
        for what in ("complete in {}", "{} delete", "failed {} call")
        for tier in ("local", "remote")
    ]
    assert [name for name in (*INCIDENTS, *outcomes, *by_tier) if seen[name] < SCHEDULES // 50] == []


@pytest.mark.parametrize("seed", [4182, 5488, 13312, 15394, 15580, 17416, 46858, 63937, 208028])
def test_rare_schedules(seed):
    """Late commits, copies and news, a disk that is long away, and a lost piece whose step completes."""
    assert simulate(seed, incidents=FIRST_INCIDENTS)["complete in memory"]


@pytest.mark.parametrize("seed", [29, 13577, 41187, 19635, 19929, 43266, 75946, 28848])
def test_rare_schedules_with_later_incidents(seed):
    """Two deletes of one step, a dead trainer's last step, a node that missed a job, a new agent's slots."""
    assert simulate(seed, incidents=INCIDENTS[:21])["complete in memory"]


def test_a_step_that_completes_after_a_rescue_has_replaced_it():
    assert simulate(28280, incidents=INCIDENTS[:22])["remote delete"]


def test_a_seed_replays_the_same_events():
    def events(seed):
        log = []
        simulate(seed, lambda *words: log.append(words))
        return log

    for seed in range(10):
        assert events(seed) == events(seed) != events(seed + 1)


def _miscounting(coordinator, receipt, tier, now_s, failing=(), arrive=Coordinator.arrive):
    if tier == "local" and receipt.rank == 0:
        coordinator.ready[receipt.snapshot, tier] = [receipt]
    arrive(coordinator, receipt, tier, now_s, failing)


def _floor_by_memory_alone(ledger, job, begin=Ledger.begin):
    begin(ledger, job)
    ledger._safest = "memory"


def _one_step_short(*args, keep, expired=history.expired, **options):
    return expired(*args, keep=max(1, keep - 1), **options)


def _counting_extras(*args, is_extra, expired=history.expired, **options):
    return expired(*args, **options)


def _nothing(*args, **options):
    return None


def _free_in_spite_of_leases(pool, slot):
    return not (slot.filling or (slot.piece and pool._rules.is_needed(slot.piece)))


def _wake_no_link(agent):
    agent.changed.notify_all()


# What is replaced, by what, the incident that shows it soonest, and what the referee says.
BROKEN_RULES = {
    "one rank completes a step": (Coordinator, "arrive", _miscounting, "outage", "never got there"),
    "a step goes before peers have the next": (Ledger, "begin", _floor_by_memory_alone, "outage", "in peer"),
    "a slot is reused before its upload": (Ledger, "is_needed", Ledger.is_protected, "outage", "no cause"),
    "leases are ignored": (SlotPool, "is_free", _free_in_spite_of_leases, "takeover", "a slot that is read"),
    "a new job drops the restored step": (Ledger, "is_inherited", _nothing, "trainer_crash", "let go of"),
    "retention keeps a step too few": (history, "expired", _one_step_short, "cut_link", "after it"),
    "rescued steps count for keep": (history, "expired", _counting_extras, "crash_loop", "after it"),
    "a rollback needs a step": (history, "rollback_target", _nothing, "lost_rollback", "had abandoned"),
    "retention ignores pins": (Root, "pins", lambda root: {}, "pin", "pinned"),
    "a pin does not wait for a delete": (Root, "is_retiring", _nothing, "pin", "pinned"),
    "a delete takes down all notices": (Notices, "is_void", lambda *_: True, "crash_loop", "no notice"),
    "nobody looks for a successor": (Root, "successor", _nothing, "takeover", "successor's claim"),
    "nothing is rescued after a crash": (Ledger, "rescue", _nothing, "preemption", "restore gave"),
    "a change wakes no link": (Agent, "wake", _wake_no_link, "outage", "stuck"),
}


@pytest.mark.parametrize("name", BROKEN_RULES)
def test_a_broken_rule_is_caught(name, monkeypatch):
    owner, attribute, broken, incident, complaint = BROKEN_RULES[name]
    monkeypatch.setattr(owner, attribute, broken)
    for seed in range(1000):
        try:
            simulate(seed, incidents=[incident])
        except Violation as violation:
            if complaint in str(violation):
                return
    pytest.fail("no schedule showed it")
