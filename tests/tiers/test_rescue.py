"""Agents of a crashed job commit a step in a counting bucket, in every order and with some of them gone."""

import math
import random
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest

from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.committer import Committer
from mithril_ckpt.errors import StorageError
from mithril_ckpt.format import paths
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire.messages import SnapshotStatus
from tests.faults.trainer import LONG, seeds
from tests.support.counted_bucket import BucketDouble, Turns, bucket_of_a_run, store_pieces
from tests.support.rules import job, receipt, snap

REMOTE = frozenset({"remote"})
ORDERS = {
    "in step": lambda waiting: 0,
    "one by one": lambda waiting: waiting - 1,
    "at random": random.Random(0).randrange,
}


class Died(BaseException):
    pass


class Crash:
    """The agents that are left have each stored their own ranks, or will at their first turn."""

    def __init__(self, nodes, ranks_per_node, pick):
        self.job, self.world = job(nodes, ranks_per_node), nodes * ranks_per_node
        self.objects, self.turns, self.cost = bucket_of_a_run(), Turns(pick), Counter()
        self.root = Root(BucketDouble(self.objects))

    def store(self, nodes):
        store_pieces(self.objects, 1, [rank for node in nodes for rank in node.ranks], self.world)

    def rescue(self, nodes, fault=lambda node, kind, key: None, scheduled=()):
        self.turns.run([partial(self._rescue, node, fault, node in scheduled) for node in nodes])

    def _rescue(self, node, fault, is_scheduled):
        agent = Agent("/nowhere", node.name)
        with agent.change() as ledger:
            agent.begin(self.job)
            ledger.statuses.merge(
                SnapshotStatus(snap(1), REMOTE, scheduled=REMOTE if is_scheduled else frozenset())
            )
            pieces = [ledger.hold(receipt(1, rank, self.world), b"", None, own=True) for rank in node.ranks]
            ledger.rescue(everything=False)
            self.store([node])
            for piece in pieces:
                ledger.stored(piece, "remote")
        agent.root = Root(BucketDouble(self.objects, lambda *call: (self.turns.pause(), fault(node, *call))))
        committer = Committer(agent, "remote", None)
        with suppress(Died):
            while task := committer.pick():
                with suppress(StorageError):
                    task()
        self.cost += agent.root.store.cost


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("nodes", [8, 64])
def test_requests_and_listed_entries_grow_as_n_log_n(nodes, whole, order):
    crash = Crash(nodes, 8, ORDERS[order])
    crash.store(crash.job.nodes[1:])  # The worst case: every agent could read every receipt.
    crash.store(crash.job.nodes[:whole])
    crash.rescue(crash.job.nodes[1:])
    assert crash.root.committed() == [snap(1)] * whole
    assert crash.cost.total() < 3 * crash.world * math.log2(crash.world)


@pytest.mark.long
def test_a_whole_step_is_committed_whichever_nodes_are_gone_and_no_other_is():
    seen = Counter()

    def fault(node, kind, key):
        if rng.random() < 0.03 or kind not in seen:
            seen[kind] += 1
            raise StorageError("injected", transient=True)

    for seed in seeds(2000 if LONG else 8):
        rng = random.Random(seed)
        crash = Crash(rng.randint(11, 30), 3, rng.randrange)
        nodes = rng.sample(crash.job.nodes, len(crash.job.nodes))
        left, whole = rng.randint(1, len(nodes) - 1), rng.random() < 0.7
        crash.store(nodes[left + (not whole) :])  # What the others stored before they went.
        crash.rescue(nodes[:left], fault)
        assert crash.root.committed() == [snap(1)] * whole, seed
        crash.root.retire([snap(1)])
        assert crash.root.started() == []
    assert seen.keys() >= {"get", "put", "create"}


def test_the_first_agent_to_win_a_seat_may_die():
    crash, dead = Crash(8, 8, ORDERS["in step"]), []

    def fault(node, kind, key):
        if key == paths.commit(snap(1)) and not dead:
            dead.append(node)
            raise Died

    crash.rescue(crash.job.nodes, fault)
    assert dead and crash.root.committed() == [snap(1)]


def test_the_last_agent_may_be_the_only_one_that_knows_the_steps_schedule():
    crash = Crash(8, 8, ORDERS["in step"])
    crash.store(crash.job.nodes)
    crash.rescue(crash.job.nodes[1:])
    assert crash.root.committed() and crash.root.is_extra(snap(1))
    crash.rescue(crash.job.nodes[:1], scheduled=crash.job.nodes)
    assert not crash.root.is_extra(snap(1))


def test_marks_do_not_vouch_for_a_piece_that_has_gone_since():
    crash = Crash(8, 8, ORDERS["in step"])
    crash.rescue(crash.job.nodes[1:])
    assert paths.stored_mark(snap(1), 8, 8) in crash.objects
    del crash.objects[f"{paths.piece_folder(snap(1), 9)}/{paths.NODE}"]
    crash.rescue(crash.job.nodes[:1])
    assert crash.root.committed() == []
