from mithril_ckpt.agent.rules.slots import Piece, SlotPool
from mithril_ckpt.tiers.shared_memory import slot_bytes_for
from tests.simulation.doubles import RegionDouble
from tests.support.rules import receipt


class RulesDouble:
    def __init__(self, needed=(), protected=(), inherited=()):
        self.is_inherited = lambda piece: piece.snapshot.step in inherited
        self.is_protected = lambda piece: piece.snapshot.step in (*protected, *inherited)
        self.is_needed = lambda piece: piece.snapshot.step in (*needed, *protected, *inherited)


def pool_of(steps, owner=None, **rules):
    """A slot of 100 bytes for each step; None is an empty one."""
    pool = SlotPool(RulesDouble(**rules))
    for slot_id, step in enumerate(steps):
        slot = pool.add(RegionDouble(slot_id, 100), owner)
        if step:
            pool.fill(slot, Piece(receipt(step), b"", None, True), b"manifest")
    return pool


def test_an_empty_slot_is_granted_first_and_then_the_oldest_piece_goes():
    pool = pool_of([3, 1, None, 2], "a", protected=[3])
    oldest = pool.slots[1].piece
    assert [pool.grant("a").id for _ in range(3)] == [2, 1, 3]
    assert pool.grant("a") is None
    assert (oldest.slot, oldest.manifest) == (None, b"")


def test_a_leased_slot_is_neither_granted_nor_swept():
    pool = pool_of([1], "a")
    pool.slots[0].leases = 1
    assert pool.grant("a") is None
    pool.disown("a")
    assert pool.sweep() == []
    pool.slots[0].leases = 0
    assert pool.sweep() == [0]


def test_an_owner_always_gets_a_slot_that_can_come_free():
    pool = pool_of([1, 2], inherited=[1, 2])
    assert pool.reserve("a", 2, 100) == 1
    assert len(pool.owned("a")) == 1


def test_slots_with_unfinished_work_do_not_change_hands():
    pool = pool_of([1, None, 2], protected=[1], needed=[2])
    pool.slots[1].filling = True
    assert pool.reserve("a", 3, 100) == 2
    assert [slot.id for slot in pool.owned("a")] == [2]


def test_slots_of_the_wrong_size_are_given_up():
    pool = pool_of([None, None], "a")
    assert pool.reserve("a", 2, 101) == 2
    assert pool.reserve("b", 2, 49) == 2
    assert pool.sweep(100) == [0]


def test_a_fenced_writer_keeps_the_slot_that_it_may_be_writing():
    pool = pool_of([None, None], "a")
    granted = pool.grant("a")
    pool.disown("a", still_running=True)
    assert pool.owned("a") == [granted]
    assert pool.reserve("b", 2, 100) == 1


def test_a_slot_and_a_piece_point_only_at_each_other():
    pool = pool_of([1, 2])
    first, second = (slot.piece for slot in pool.slots.values())
    pool.fill(pool.slots[0], second, b"manifest")
    assert (first.slot, second.slot, pool.slots[1].piece) == (None, pool.slots[0], None)


def test_a_slot_has_room_for_a_state_that_grows_a_little():
    for image_bytes in (4096, 2 << 20, 7 << 30):
        assert image_bytes * 1.01 < slot_bytes_for(image_bytes) <= image_bytes * 1.02 + (2 << 20)


def test_each_rank_adopts_the_slots_that_it_then_reserves_in_whatever_order_they_ask():
    pool = pool_of([1, 2, 3] * 4, protected=[3])
    adopted = {rank: pool.adopt(rank, 3, 100, None) for rank in "abcd"}
    assert pool.owned(None) == [slot for slots in adopted.values() for slot in slots]
    pool._rules = RulesDouble(inherited=[3])
    assert [(pool.reserve(rank, 3, 100), pool.owned(rank)) for rank in "dbca"] == [
        (0, adopted[rank]) for rank in "dbca"
    ]


def test_a_reader_that_has_adopted_slots_keeps_none_from_a_trainer():
    pool = pool_of([1, 2, None])
    assert len(pool.adopt("reader", 3, 100, None)) == len(pool.adopt("trainer", 3, 100, None)) == 3
    assert pool.reserve("trainer", 3, 100) == 0


def test_a_restarted_rank_gets_slots_on_its_numa_node():
    pool = pool_of([])
    for slot_id in range(4):
        pool.add(RegionDouble(slot_id, 100), None, numa_node=slot_id // 2)
    assert [slot.id for slot in pool.adopt("a", 2, 100, 1)] == [2, 3]
    pool.disown("a")
    assert pool.reserve("b", 2, 100, 1) == 0 and [slot.id for slot in pool.owned("b")] == [2, 3]
