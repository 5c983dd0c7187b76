"""The slots for copies and parity, when a job begins while a thread of the last is still at work."""

import pytest
from msgspec.structs import replace

from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.parity import PARITY
from mithril_ckpt.agent.replication import slot_of
from mithril_ckpt.agent.system import System
from mithril_ckpt.errors import Timeout
from mithril_ckpt.format.pieces import Geometry, SharedPart
from tests.support.rules import job, receipt

MIB = 1 << 20
OLD, NEW = (job(2, epoch=epoch, peers=1, parity_group=2) for epoch in (1, 2))
SMALL = replace(receipt(1), parts=(SharedPart(4096, 4096),))
LARGE = replace(receipt(2, epoch=2), geometry=Geometry(5 * MIB, 4096, 4096))


def begin(agent, spec):
    with agent.change() as ledger:
        ledger.begin(spec)


def test_an_earlier_jobs_thread_leaves_the_slots_of_the_next_alone(tmp_path):
    agent = Agent(str(tmp_path), "n0")
    begin(agent, NEW)
    slot_of(agent, NEW, PARITY, LARGE).mark_filling(False)
    slots = agent.ledger.pool.owned(PARITY)
    with pytest.raises(Timeout):
        slot_of(agent, OLD, PARITY, SMALL)
    assert agent.ledger.pool.owned(PARITY) == slots


def test_a_job_that_begins_during_an_allocation_does_not_get_that_slot(tmp_path):
    class OvertakenSystemDouble(System):
        def allocate_region(self, nbytes, numa_node=None):
            if agent.job is OLD:
                begin(agent, NEW)
            return super().allocate_region(nbytes, numa_node)

    agent = Agent(str(tmp_path), "n0", OvertakenSystemDouble())
    begin(agent, OLD)
    with pytest.raises(Timeout):
        slot_of(agent, OLD, PARITY, SMALL)
    assert agent.job is NEW and agent.ledger.pool.owned(PARITY) == []


def test_a_slot_that_is_too_small_is_never_granted(tmp_path):
    agent = Agent(str(tmp_path), "n0")
    begin(agent, NEW)
    for nbytes in (2 * MIB, 6 * MIB, 6 * MIB):
        agent.ledger.pool.add(agent.system.allocate_region(nbytes), PARITY)
    assert slot_of(agent, NEW, PARITY, LARGE).nbytes == 6 * MIB
