"""The engine's slot, commit, retention and epoch rules under seeded faults; see `referee` for the checks.

A failure names its seed, and `python -m tests.simulation.cluster SEED [FEATURE ...]` replays it with a log.
"""

import multiprocessing
import os
from collections import Counter
from functools import partial

import pytest
from msgspec.structs import replace

from mithril_ckpt.agent import replication
from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.flusher import Flusher
from mithril_ckpt.agent.rules.coordinator import Coordinator
from mithril_ckpt.agent.rules.ledger import Ledger
from mithril_ckpt.agent.rules.placement import parity_group_of
from mithril_ckpt.agent.rules.slots import SlotPool
from mithril_ckpt.format import history, paths
from mithril_ckpt.restore.catalog import Catalog
from mithril_ckpt.tiers.notices import Notices
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.tiers.stored_parts import StoredParts
from tests.faults.trainer import LONG, seeds
from tests.simulation import cluster, machines
from tests.simulation.clock import Violation
from tests.simulation.cluster import FIRST_INCIDENTS, INCIDENTS, LOSSES, simulate
from tests.simulation.shared_store import simulate_store

SCHEDULES = 100_000 if LONG else 400


def map_on_all_cores(function, items):
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        yield from pool.imap_unordered(function, items, 200)


def seen_in(schedules, run):
    seen = Counter()
    for counts in (map_on_all_cores if LONG else map)(run, seeds(schedules)):
        seen.update(counts)
    return seen


@pytest.mark.long
@pytest.mark.timeout(7200 if LONG else 300)
def test_no_schedule_breaks_a_guarantee():
    seen = seen_in(SCHEDULES, simulate)
    outcomes = ("fenced", "pinned", "repair", "older step restored", "new run", "complete in peer")
    outcomes += ("write to a full disk", "rolled back by command", "adopted slots")
    by_tier = [
        what.format(tier)
        for what in ("complete in {}", "{} delete", "failed {} call")
        for tier in ("local", "remote")
    ]
    assert [name for name in (*INCIDENTS, *outcomes, *by_tier) if seen[name] < SCHEDULES // 50] == []


_OF_PARITY = (*LOSSES, "restored from parity", "rescued from parity", "uneven groups")
_OF_ONE_SLOT = ("only slot reused", "agent_crash", "generation", "growth", "write to a full disk")
_OF_PARTS = ("part sent", "part left out", "base found again")
_OF_MARKS = ("last healthy step stored", "last healthy step rescued", "best step kept")
_OF_GUESTS = ("guest evicted", "guest finished", "guest stopped")
_OF_LATE_SLOTS = ("prepared slots", "began with some of its slots", "slot grew")
# What has to happen with these features.
OUTCOMES = {
    "parity": (*_OF_PARITY, "loss in mid-encoding", "protected again"),
    "parity parts": (*_OF_PARITY, *_OF_PARTS),
    "one_slot parts": (*_OF_ONE_SLOT, *_OF_PARTS),
    "parity one_slot": (*_OF_PARITY, *_OF_ONE_SLOT, "restorable after its slot was reused"),
    "marks guests": (*_OF_MARKS, *_OF_GUESTS),
    "marks guests one_slot": (*_OF_MARKS, *_OF_GUESTS),
    "late_slots": _OF_LATE_SLOTS,
    "late_slots many_slots": ("generation", "prepared slots", "slot grew"),
    "late_slots one_slot": ("prepared slots", "slot grew"),
    "late_slots parity parts marks guests": (
        *_OF_LATE_SLOTS,
        *_OF_PARTS,
        *_OF_GUESTS,
        "restored from parity",
    ),
}


@pytest.mark.long
@pytest.mark.timeout(7200 if LONG else 300)
@pytest.mark.parametrize("features", OUTCOMES)
def test_no_schedule_with_these_features_breaks_a_guarantee(features):
    schedules = SCHEDULES // (4 if "parity" in features else 2)
    seen = seen_in(schedules, partial(simulate, features=features.split()))
    assert [name for name in OUTCOMES[features] if seen[name] < schedules // 100] == []


@pytest.mark.long
@pytest.mark.timeout(7200 if LONG else 300)
def test_no_schedule_loses_a_stored_part_or_keeps_one_for_ever():
    seen = seen_in(SCHEDULES // 2, simulate_store)
    outcomes = ("stored", "stored beside a notice", "pinned", "part deleted", "death", "failed call")
    assert [name for name in outcomes if seen[name] < SCHEDULES // 50] == []


@pytest.mark.parametrize("seed", [4182, 5488, 13312, 15394, 15580, 17416, 46858, 63937, 208028])
def test_rare_schedules(seed):
    """Late commits, copies and news, a disk that is long away, and a lost piece whose step completes."""
    assert simulate(seed, incidents=FIRST_INCIDENTS)["complete in memory"]


@pytest.mark.parametrize("seed", [29, 13577, 41187, 19635, 19929, 43266, 75946, 28848])
def test_rare_schedules_with_later_incidents(seed):
    """Two deletes of one step, a dead trainer's last step, a node that missed a job, a new agent's slots."""
    assert simulate(seed, incidents=INCIDENTS[:21])["complete in memory"]


def test_rare_schedules_with_features():
    """Parity that is only partly made is not the safest, and a delete that hits a writer before a pin."""
    assert simulate(1514, features=["parity"])["complete in peer"]
    assert simulate_store(3658)["pinned"]
    for seed in (
        *(18171, 19856),  # A crashed job protects another step after the next job's survey.
        *(11922, 15064),  # A node is lost with its piece of a restored step that was only in memory.
    ):
        assert simulate(seed, features=["parity", "parts"])["complete in peer"]


def test_a_best_step_that_a_node_hears_of_in_the_next_generation_is_committed():
    assert simulate(7621, features=["marks", "guests"])["best step kept"]


def test_a_write_whose_slot_a_rollback_has_freed_is_not_reported_as_a_loss():
    assert simulate(340115902, incidents=INCIDENTS[:22])["rolled back by command"]


def test_a_new_generation_keeps_a_complete_step_that_a_node_has_not_heard_of():
    assert simulate(340208833, incidents=INCIDENTS[:22])["generation"]


def test_a_restore_may_follow_a_rollback_that_was_claimed_during_its_survey():
    assert simulate(87525608, features=["parity", "one_slot"])["rollback taken back"]


@pytest.mark.parametrize(
    ("seed", "features"),
    [
        (85053798, "late_slots parity parts marks guests"),
        (175051918, "marks guests one_slot"),
        (175056777, "marks guests one_slot"),
    ],
)
def test_the_known_gaps_of_the_last_healthy_step(seed, features):
    assert simulate(seed, features=features.split())["last healthy step was on its way out"]


@pytest.mark.parametrize(("seed", "more"), [(175053927, []), (175066935, ["one_slot"])])
def test_a_node_leaves_its_group_before_a_bad_step_is_known(seed, more):
    assert simulate(seed, features=["marks", "guests", *more])["last healthy step went with a node"]


@pytest.mark.parametrize(("seed", "more"), [(175071932, ""), (87535053, "late_slots parity parts")])
def test_a_node_leaves_its_group_before_a_best_step_is_known(seed, more):
    assert simulate(seed, features=["marks", "guests", *more.split()])["best step went with a node"]


def test_a_disk_drops_its_piece_of_a_step_that_retention_took_from_another():
    assert simulate(175072463, features=["marks", "guests"])["deleted step taken for lost"]


@pytest.mark.parametrize(("seed", "features"), [(350193750, ""), (175096105, "late_slots many_slots")])
def test_a_new_agent_gives_up_on_a_failing_disk_that_has_no_record_of_a_step(seed, features):
    assert simulate(seed, incidents=INCIDENTS[:22], features=features.split())["deleted step taken for lost"]


def test_a_trainer_dies_before_its_job_with_its_only_slot_prepared():
    assert simulate(175098768, features=["late_slots", "one_slot"])["slot prepared for a dead trainer"]


def test_a_full_disk_drops_a_step_that_a_repeated_rollback_has_superseded():
    assert simulate(175075973, features=["marks", "guests"])["takeover"]


def test_the_known_gap_of_a_copy_that_is_rescued_before_its_schedule_is_heard():
    assert simulate(350157461, incidents=INCIDENTS[:22])["stored with no schedule"]


def test_a_rank_that_a_new_agent_has_refused_joins_the_next_generation():
    assert simulate(350168341, incidents=INCIDENTS[:22])["generation"]


@pytest.mark.parametrize(("seed", "feature"), [(175054881, "late_slots"), (175056184, "parts")])
def test_a_new_agent_binds_no_step_for_the_root_that_retention_has_deleted(seed, feature):
    """With one slot. The first would wait at `close` for ever."""
    assert simulate(seed, features=["one_slot", feature])["agent_sigterm"]


def test_a_pin_whose_lease_ends_with_its_agent_stores_no_other_step():
    assert simulate(350127505, incidents=INCIDENTS[:22])["agent_sigterm"]


def test_the_known_gap_of_a_rollback_to_a_step_that_has_left_the_root():
    assert simulate(87529814, features=["late_slots", "parity", "parts", "marks", "guests"])["preemption"]


def test_a_step_that_completes_after_a_rescue_has_replaced_it():
    assert simulate(28280, incidents=INCIDENTS[:22])["remote delete"]


@pytest.mark.parametrize(
    "run",
    [simulate, partial(simulate, features=("parity", "parts")), simulate_store],
    ids=["plain", "parity", "store"],
)
def test_a_seed_replays_the_same_events(run):
    def events(seed):
        log = []
        run(seed, lambda *words: log.append(words))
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


def _own_word_for_parity(ledger, receipt, *args, own, hold=Ledger.hold):
    piece = hold(ledger, receipt, *args, own=own)
    piece.done.update(["peer"] * (receipt.rank == 1))
    return piece


def _in_smallest_groups(job, name):
    return parity_group_of(replace(job, settings=replace(job.settings, parity_group=job.peers + 1)), name)


def _without_the_root(catalog, snapshot, in_root=(), note=Catalog._note_rebuildable):
    return note(catalog, snapshot)


def _inheriting_the_only_slot(ledger, piece):
    return piece.snapshot in ledger.kept and not ledger.floor and not piece.released


def _in_use_by_writes(ledger):
    return {p.snapshot for p in ledger.pieces.values() if ledger.owed(p) or ledger.is_awaited(p)}


def _parts_by_size_alone(agent, receipt, names, parts_for=replication.parts_for):
    return parts_for(agent, receipt, ["0" * 64] * len(names))


def _replay_without_bases(ledger, begin, slots, bases, replay=Ledger.replay):
    replay(ledger, begin, slots, {})


def _keeping_every_part(pool, slot, piece, *args, fill=SlotPool.fill):
    fill(pool, slot, piece, *args)
    vars(pool).setdefault("leaked", []).extend(piece.parts)


def _completing_only(coordinator, news):
    coordinator.statuses.merge(news)


def _without_marks(*args, marks_of, expired=history.expired, **options):
    def all_healthy(snapshot):
        return (marks := marks_of(snapshot)) and marks._replace(not_finite="")

    return expired(*args, marks_of=all_healthy, **options)


def _never_evicting(pool, *args, grant=SlotPool.grant, **options):
    return grant(pool, *args, evicts=False)


# What is replaced, by what, the incident that shows it soonest, what the referee says, and any features.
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
    "a node need not encode": (Ledger, "hold", _own_word_for_parity, "outage", "'s parity", "parity"),
    "groups are too small": (
        machines,
        "parity_group_of",
        _in_smallest_groups,
        "pin",
        "wrong pieces",
        "parity",
    ),
    "a step goes before the next's parity": (
        Ledger,
        "begin",
        _floor_by_memory_alone,
        "pin",
        "in peer",
        "parity",
    ),
    "a restore ignores parity": (
        Catalog,
        "_note_rebuildable",
        _nothing,
        "group_loss",
        "restore gave",
        "parity",
    ),
    "parity ignores the root": (
        Catalog,
        "_note_rebuildable",
        _without_the_root,
        "loss_before_upload",
        "cannot be restored",
        "parity",
        "one_slot",
    ),
    "nothing is rebuilt": (cluster, "rebuilds", lambda *_: [], "group_loss", "protected again", "parity"),
    "a rescue skips wards": (Flusher, "_rebuild", _nothing, "loss_and_preemption", "restore gave", "parity"),
    "the only slot is free at once": (Ledger, "is_needed", _nothing, "pin", "no durable tier", "one_slot"),
    "a full disk holds the only slot": (
        Ledger,
        "_pass_full_disk",
        _nothing,
        "full_disk",
        "stuck",
        "one_slot",
    ),
    "a restart keeps the only slot": (
        Ledger,
        "is_inherited",
        _inheriting_the_only_slot,
        "trainer_crash",
        "second slot",
        "one_slot",
    ),
    "a disk drops the protected step": (
        Ledger,
        "in_use",
        _in_use_by_writes,
        "cut_link",
        "do without",
        "one_slot",
    ),
    "a peer takes any part": (
        replication,
        "parts_for",
        _parts_by_size_alone,
        "pin",
        "another step's",
        "parts",
    ),
    "a new agent gets no base": (Ledger, "replay", _replay_without_bases, "agent_crash", "no cause", "parts"),
    "parts are never freed": (SlotPool, "fill", _keeping_every_part, "pin", "never frees", "parts"),
    "a bad step binds nothing": (
        Coordinator,
        "_complete",
        _completing_only,
        "cut_link",
        "last healthy",
        "marks",
    ),
    "a first bad step rescues nothing": (
        Ledger,
        "_rescue_last_healthy",
        _nothing,
        "generation",
        "last healthy",
        "marks",
    ),
    "retention ignores health": (history, "expired", _without_marks, "cut_link", "newest healthy", "marks"),
    "retention ignores metrics": (history, "best_steps", lambda *_: set(), "cut_link", "the best", "marks"),
    "a guest holds its slot": (SlotPool, "grant", _never_evicting, "cut_link", "stuck", "guests"),
}
BROKEN_STORE_RULES = {
    "a writer ignores notices": (StoredParts, "_take_down_notices", lambda *_: True, "has lost"),
    "a deleter ignores uses": (paths, "parse_use", _nothing, "has lost"),
    "notices are void at once": (Notices, "is_void", lambda *_: True, "has lost"),
    "notices never age": (Notices, "is_void", _nothing, "it stays"),
}


def is_caught(run, complaint):
    for seed in range(1000):
        try:
            run(seed)
        except Violation as violation:
            if complaint in str(violation):
                return True
    return False


@pytest.mark.parametrize("name", BROKEN_RULES)
def test_a_broken_rule_is_caught(name, monkeypatch):
    owner, attribute, broken, incident, complaint, *features = BROKEN_RULES[name]
    monkeypatch.setattr(owner, attribute, broken)
    assert is_caught(partial(simulate, incidents=[incident], features=features), complaint)


@pytest.mark.parametrize("name", BROKEN_STORE_RULES)
def test_a_broken_rule_of_the_store_is_caught(name, monkeypatch):
    owner, attribute, broken, complaint = BROKEN_STORE_RULES[name]
    monkeypatch.setattr(owner, attribute, broken)
    assert is_caught(simulate_store, complaint)
