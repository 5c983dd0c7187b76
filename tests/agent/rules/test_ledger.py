import pytest

from mithril_ckpt.agent.rules.ledger import MIN_BACKLOG_STEPS, Ledger
from mithril_ckpt.agent.rules.slots import Guard
from mithril_ckpt.format.parity import Parity, ParityGroup
from mithril_ckpt.wire.messages import TIERS, Begin, HeldPiece, StatusChanged
from tests.simulation.doubles import RegionDouble
from tests.support.rules import job, receipt, snap, status


def ledger_of(**settings):
    ledger = Ledger()
    ledger.begin(job(**settings))
    return ledger


def save(ledger, step, bound="memory"):
    slot = ledger.pool.add(RegionDouble(len(ledger.pool.slots) + 1, 100), "trainer")
    epoch = ledger.job.claim.epoch
    ledger.statuses.merge(status(step, bound=bound, epoch=epoch))
    return ledger.hold(receipt(step, epoch=epoch), b"manifest", slot, own=True)


def hear(ledger, step, **news):
    ledger.statuses.merge(status(step, **news))
    ledger.settle()


def needed(ledger):
    return [piece.snapshot.step for piece in ledger.pieces.values() if ledger.is_needed(piece)]


def test_with_peers_a_step_stays_until_a_newer_one_is_with_the_peers():
    ledger = ledger_of(nodes=2, peers=1)
    for step in (1, 2, 3):
        save(ledger, step, "memory peer")
        hear(ledger, step, complete="memory")
    hear(ledger, 1, complete="peer")
    assert needed(ledger) == [1, 2, 3]
    hear(ledger, 3, complete="peer")
    assert needed(ledger) == [3]
    assert ledger.statuses[snap(2)].failed == {"peer"}


def test_after_a_crash_the_step_that_a_restore_has_listed_as_safest_stays():
    ledger = ledger_of(nodes=2, peers=1)
    for step in (1, 2):
        save(ledger, step, "memory peer")
    hear(ledger, 1, complete="memory peer")
    ledger.hold_floor(True)
    hear(ledger, 2, complete="memory peer")
    assert needed(ledger) == [1, 2]
    ledger.hold_floor(False)
    ledger.settle()
    assert needed(ledger) == [2]


def test_a_peer_is_sent_no_more_than_it_has_room_for():
    ledger = ledger_of(nodes=2, peers=1)
    pieces = [save(ledger, step, "memory peer") for step in (1, 2, 3)]
    for piece in pieces[:2]:
        assert ledger.next_copy(0, "n1") is piece
        ledger.copied(piece, "n1")
    assert ledger.next_copy(0, "n1") is None
    ledger.doubt_copies(0, "n1")
    assert ledger.next_copy(0, "n1") is pieces[0]


def test_an_upload_goes_by_way_of_the_disk_and_frees_its_slot():
    ledger = ledger_of(local_dir="/nvme")
    piece, _ = save(ledger, 1, "memory remote"), save(ledger, 2)
    hear(ledger, 2, complete="memory")
    assert (ledger.next_write("local"), ledger.next_write("remote")) == (piece, None)
    assert ledger.next_write("remote", local_failing=True) is piece
    ledger.stored(piece, "local")
    assert ledger.next_write("remote") is piece
    assert ledger.pool.grant("trainer").id == 1
    ledger.stored(piece, "remote")
    hear(ledger, 1, complete="memory remote")
    assert (ledger.staged, len(ledger.pieces)) == ({snap(1)}, 1)


def test_the_backlog_on_disk_is_bounded_and_the_root_gets_the_blame():
    ledger = ledger_of(local_dir="/nvme")
    for step in range(1, MIN_BACKLOG_STEPS + 3):
        save(ledger, step, "memory remote")
        hear(ledger, step, complete="memory")
    while piece := ledger.next_write("local"):
        ledger.stored(piece, "local")
    assert len(ledger.backlog()) == MIN_BACKLOG_STEPS
    assert ledger.blocker(ledger.pool.slots.values())[1] == "remote"


def test_a_restored_step_stays_until_the_new_job_has_its_own():
    ledger = ledger_of()
    save(ledger, 1), save(ledger, 2)
    ledger.begin(job(epoch=2, inherited=(snap(1),)))
    save(ledger, 5)
    assert needed(ledger) == [1, 5]
    hear(ledger, 5, complete="memory", epoch=2)
    assert needed(ledger) == [5]


def replay(ledger, rank, steps, kept):
    """A trainer of the ledger's job, with one step of the generation before in each of its slots."""
    slots = {10 * rank + step: ledger.pool.add(RegionDouble(10 * rank + step, 100), rank) for step in steps}
    held = [HeldPiece(receipt(step, rank, 2), b"", 10 * rank + step) for step in steps]
    ledger.replay(Begin(ledger.job, rank, [], held, None, kept), slots)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_rank_that_had_yet_to_reserve_does_not_tie_up_anothers_slots_in_a_new_agent(order):
    ledger = ledger_of(ranks_per_node=2, generation=1)
    for rank in order:
        replay(ledger, rank, [2, 3], None if rank else [snap(3)])
    assert ledger.pool.grant(0).id == 2 and needed(ledger).count(3) == 2


def test_a_late_repair_leaves_a_trainer_a_slot_to_write_and_the_next_job_may_keep_its_step():
    ledger = ledger_of()
    save(ledger, 1), save(ledger, 2)
    ledger.pool.disown("trainer")
    ledger.begin(job(epoch=2, inherited=(snap(2),)))
    assert ledger.pool.reserve("next", 2, 100) == 0
    ledger.keep(snap(1))
    assert needed(ledger) == [2]
    ledger.begin(job(epoch=3, inherited=(snap(1),)))
    assert needed(ledger) == [1]


def test_a_rescue_writes_the_newest_first_and_a_successor_waives_later_steps():
    ledger = ledger_of()
    pieces = [save(ledger, step) for step in (1, 2, 3)]
    ledger.rescue(everything=True)
    assert ledger.next_write("remote") is pieces[2]
    ledger.displace(snap(2))
    assert ledger.next_write("remote") is pieces[1]
    ledger.stored(pieces[1], "remote")
    assert ledger.next_rescue_commit("remote") == snap(2)


def test_a_rescue_to_a_broken_disk_does_not_hold_up_the_next_job():
    for local_dir in ("/nvme", None):
        ledger = ledger_of(local_dir="/nvme")
        piece = save(ledger, 1)
        ledger.rescue(everything=True)
        ledger.begin(job(epoch=2, local_dir=local_dir))
        assert ledger.next_write("remote", local_failing=bool(local_dir)) is piece
        assert needed(ledger) == [1]
        ledger.stored(piece, "remote")
        assert needed(ledger) == []


def test_a_write_that_outlives_its_run_says_nothing_about_the_next():
    ledger = ledger_of()
    old = save(ledger, 1, "memory remote")
    ledger.rescue(everything=True)
    ledger.begin(job(run="b" * 32))
    hear(ledger, 1, bound="memory remote")
    ledger.lose(old, "remote", "the root holds another run")
    ledger.stored(old, "remote")
    assert not ledger.statuses[snap(1)].failed
    assert not ledger.rescuing()


def test_a_replayed_step_whose_slot_is_gone_is_not_reported_as_in_memory():
    ledger = ledger_of()
    ledger.replay(Begin(ledger.job, 0, [status(1, bound="memory")], [HeldPiece(receipt(1), b"", None)]), {})
    assert ledger.arrivals(set()) == []
    assert ledger.statuses[snap(1)].failed == set(TIERS)


def test_a_trainer_hears_of_the_disk_after_the_record_and_a_replay_writes_no_second_one():
    ledger = ledger_of(local_dir="/nvme")
    piece = save(ledger, 1, "memory local")
    hear(ledger, 1, complete="memory local")
    assert ledger.next_seal() == [piece]
    assert ledger.for_trainer(ledger.statuses[snap(1)], 0).complete == {"memory"}
    ledger.sealed([piece])
    told = ledger.for_trainer(ledger.statuses[snap(1)], 0)
    assert told.complete == {"memory", "local"}
    fresh = ledger_of(local_dir="/nvme")
    fresh.replay(
        Begin(fresh.job, 0, [told], [HeldPiece(receipt(1), b"", 1)]),
        {1: fresh.pool.add(RegionDouble(1, 100), None)},
    )
    assert fresh.pieces and fresh.next_seal() == []


def test_close_finds_a_newest_step_that_lost_its_slot_instead_of_waiting_for_it():
    ledger = ledger_of(nodes=2, peers=1)
    piece = save(ledger, 1, "memory peer")
    hear(ledger, 1, complete="memory", failed="peer")
    assert ledger.pool.grant("trainer")
    ledger.settle()
    hear(ledger, 1, bound="remote")
    assert ledger.next_write("remote") is piece


def test_each_arrival_is_reported_once_and_memory_first():
    ledger, sent = ledger_of(), set()
    ledger.stored(save(ledger, 1, "memory remote"), "remote")
    save(ledger, 2)
    arrivals = [(piece.snapshot.step, tier) for piece, tier in ledger.arrivals(sent)]
    assert arrivals == [(1, "memory"), (2, "memory"), (1, "remote")]
    assert ledger.arrivals(sent) == []


def test_a_preempted_jobs_last_step_goes_ahead_of_the_backlog():
    ledger = ledger_of(local_dir="/nvme")
    *backlog, last = [save(ledger, step, "memory remote") for step in range(1, MIN_BACKLOG_STEPS + 2)]
    for piece in backlog:
        ledger.stored(piece, "local")
    assert (ledger.next_write("local"), ledger.next_write("remote")) == (None, backlog[0])
    ledger.learn(StatusChanged(status(last.snapshot.step), last=True))
    assert (ledger.next_write("local"), ledger.next_write("remote")) == (last, last)
    ledger.stored(last, "remote")
    assert ledger.next_write("remote") is backlog[-1]


def test_a_step_that_was_whole_before_a_rank_lost_its_slot_is_rescued():
    ledger = ledger_of()
    once_whole, never_whole = save(ledger, 1), save(ledger, 2)
    hear(ledger, 1, complete="memory", failed="memory")
    hear(ledger, 2, failed="memory")
    ledger.rescue(everything=True)
    assert (ledger.owed(once_whole), ledger.owed(never_whole)) == ({"remote"}, set())


def encode(ledger, step):
    """As the first of two nodes."""
    group = ParityGroup(((0,), (1,)), 1)
    parity = Parity(receipt(step, group.parity_rank(0)), group, 0, [receipt(step, 1)])
    slot = ledger.pool.add(RegionDouble(len(ledger.pool.slots) + 1, 100), "parity")
    return ledger.hold_parity(Guard(parity, (), ""), b"manifest", slot, ())


def test_parity_is_made_of_whole_steps_in_order_and_of_no_more_than_there_is_room_for():
    ledger = ledger_of(nodes=2, peers=1, parity_group=2)
    pieces = [save(ledger, step, "memory peer") for step in (1, 2, 3)]
    assert ledger.next_encoding() is None
    for step in (1, 2, 3):
        hear(ledger, step, complete="memory")
    for piece in pieces[:2]:
        assert (ledger.next_encoding(), "peer" in piece.done) == (piece.snapshot, False)
        encode(ledger, piece.snapshot.step)
        assert "peer" in piece.done
    hear(ledger, 1, complete="peer")
    assert ledger.next_encoding() is None
    hear(ledger, 2, complete="peer")
    assert (ledger.next_encoding(), needed(ledger)) == (snap(3), [2, 3, 2])


def test_parity_that_was_lost_with_an_agent_is_made_again_after_the_next_steps():
    ledger = ledger_of(nodes=2, peers=1, parity_group=2)
    for step, complete in ((1, "memory peer"), (2, "memory")):
        save(ledger, step, "memory peer")
        hear(ledger, step, complete=complete)
    assert ledger.next_encoding() == snap(2)
    encode(ledger, 2)
    assert ledger.next_encoding() == snap(1)


def test_a_step_that_cannot_be_encoded_fails_at_the_peers():
    ledger = ledger_of(nodes=2, peers=1, parity_group=2)
    save(ledger, 1, "memory peer")
    hear(ledger, 1, complete="memory")
    ledger.give_up_encoding(snap(1), "a bad block")
    status = ledger.statuses[snap(1)]
    assert (ledger.next_encoding(), status.failed, status.reason) == (None, {"peer"}, "a bad block")


def test_a_rescue_stores_the_wards_of_parity_and_never_the_parity():
    ledger = ledger_of(nodes=2, peers=1, parity_group=2)
    parity = encode(ledger, 1)
    ledger.rescue(everything=True)
    ward = ledger.next_write("remote")
    assert (ward.receipt, ward.ward_of) == (receipt(1, 1), parity.guard)
    ledger.stored(ward, "remote")
    assert ledger.next_write("remote") is None


@pytest.mark.parametrize("rescued", [False, True])
def test_the_only_slot_stays_until_every_rank_has_stored_its_step(rescued):
    """Rescued by an agent that was told to go. The next would take an empty slot for a lost step."""
    ledger = ledger_of(one_slot=True)
    piece = save(ledger, 1, "memory remote")
    ledger.rescue(everything=rescued, only=[piece] * rescued)
    ledger.stored(piece, "remote")
    assert ledger.pool.grant("trainer") is None
    hear(ledger, 1, complete="memory remote")
    assert ledger.pool.grant("trainer").id == 1


def test_the_only_slot_waits_for_the_root_if_the_disk_is_full():
    ledger = ledger_of(one_slot=True, local_dir="/nvme")
    piece = save(ledger, 1, "memory local")
    ledger.lose(piece, "local", "the disk is full")
    hear(ledger, 1, complete="memory")
    assert (ledger.next_write("remote"), needed(ledger)) == (piece, [1])
    assert ledger.blocker(ledger.pool.slots.values()) == (snap(1), "remote")


def test_a_new_job_takes_over_the_only_slot_once_its_step_is_stored():
    ledger = ledger_of(one_slot=True)
    piece = save(ledger, 1, "memory remote")
    ledger.pool.disown("trainer")
    ledger.begin(job(epoch=2, inherited=(snap(1),), one_slot=True))
    assert (ledger.pool.reserve("next", 1, 100), ledger.pool.grant("next")) == (0, None)
    ledger.stored(piece, "remote")
    assert ledger.pool.grant("next").id == 1


@pytest.mark.parametrize("regrouped", [False, True])
def test_a_crash_while_the_only_slot_is_written_sends_the_step_before_from_the_disk(regrouped):
    ledger = ledger_of(one_slot=True, local_dir="/nvme")
    piece = save(ledger, 1, "memory local")
    ledger.stored(piece, "local")
    hear(ledger, 1, complete="memory local")
    ledger.sealed([piece])
    if regrouped:
        ledger.begin(job(generation=1, one_slot=True, local_dir="/nvme"))
    assert ledger.pool.grant("trainer")
    ledger.settle()
    assert ledger.next_write("remote") is None
    ledger.rescue(everything=True)
    assert ledger.next_write("remote") is piece


def test_with_one_slot_the_disk_keeps_a_step_until_the_peers_have_the_next():
    ledger = ledger_of(nodes=2, peers=1, one_slot=True, local_dir="/nvme")
    for step, complete in ((1, "memory peer local"), (2, "memory local")):
        ledger.stored(piece := save(ledger, step, "memory peer local"), "local")
        hear(ledger, step, complete=complete)
        ledger.sealed([piece])
    assert snap(1) in ledger.in_use()
    for epoch in (2, 3):
        ledger.begin(job(2, epoch=epoch, inherited=(snap(2),), peers=1, one_slot=True, local_dir="/nvme"))
        assert snap(1) in ledger.in_use()
    hear(ledger, 3, complete="memory peer", epoch=3)
    assert snap(1) not in ledger.in_use()
