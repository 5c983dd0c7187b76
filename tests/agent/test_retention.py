"""A large job's agents delete an old step from a counting bucket together. Their links have no sockets."""

import threading
from collections import Counter
from contextlib import suppress
from itertools import count

import pytest
from msgspec.structs import replace

from mithril_ckpt.agent import coordinator_link
from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.coordinator_link import Downlink, Uplink
from mithril_ckpt.agent.retention import Retention
from mithril_ckpt.errors import StorageError
from mithril_ckpt.format import paths, records
from mithril_ckpt.format.records import Claim
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire.messages import Follow
from tests.faults.trainer import LONG, seeds
from tests.simulation.clock import Violation
from tests.simulation.shared_store import Schedule
from tests.support.counted_bucket import BucketDouble, bucket_of_a_run, store_pieces
from tests.support.rules import RUN, job, receipt, snap

RANKS_PER_NODE, CHUNKS = 8, 15
NODE_OBJECTS = RANKS_PER_NODE * (CHUNKS + 1)


class Node:
    def __init__(self, cluster, name):
        self.agent = agent = Agent("/nowhere", name)
        with agent.change():
            agent.begin(cluster.job)
        agent.root, agent.writers = Root(BucketDouble(cluster.objects)), lambda: self.trainers
        agent._follow_up = lambda: None  # Its trainer is only a name.
        self.store, self.retention, self.trainers = agent.root.store, Retention(agent, "remote"), ["one"]

    def follow(self, first):
        self.down = Downlink(first.agent, Follow(RUN, (1, 0), self.agent.node))
        self.up = Uplink(self.agent, self.agent.job)
        self.report()

    def hear(self):
        self.up.hear(self.down.news())

    def work(self, commits=0):
        while task := self.retention.pick(commits):
            task()

    def report(self):
        self.down.hear(self.up.news())

    def take_turn(self):
        self.hear(), self.work(), self.report()


class Cluster:
    """Step 1 has expired."""

    def __init__(self, nodes):
        self.job, self.objects = job(nodes, RANKS_PER_NODE, keep=1), bucket_of_a_run()
        self.root, self.world = Root(BucketDouble(self.objects)), nodes * RANKS_PER_NODE
        self.commit(1), self.commit(2, chunks=0)
        self.first, *self.others = (Node(self, node.name) for node in self.job.nodes)
        for node in self.others:
            node.follow(self.first)

    def commit(self, step, chunks=CHUNKS):
        store_pieces(self.objects, step, range(self.world), self.world, chunks)
        self.root.commit(receipt(step, rank, self.world) for rank in range(self.world))

    def prune(self, meanwhile, commits=1):
        """Calls `meanwhile` once the orders are out. The coordinator goes on only after that."""
        agent, called = self.first.agent, []

        def act():
            with agent.lock:
                assert agent.downlinks.woken.wait_for(lambda: agent.downlinks._deleting, 60)
                called.append(meanwhile())

        (others := threading.Thread(target=act)).start()
        wait = agent.downlinks._deleted.wait
        agent.downlinks._deleted.wait = lambda timeout_s: wait(timeout_s) or not called
        self.first.work(commits)
        others.join()
        assert called


@pytest.mark.parametrize("nodes", [5, 20])
def test_each_node_lists_and_deletes_only_its_share_of_the_objects(nodes):
    cluster = Cluster(nodes)
    cluster.prune(lambda: [node.take_turn() for node in cluster.others])
    assert cluster.root.started() == cluster.root.committed() == [snap(2)]
    for cost in (node.store.cost for node in cluster.others):
        assert min(cost["listed"], cost["deleted"]) >= NODE_OBJECTS and cost.total() < 2 * NODE_OBJECTS + 30
    assert cluster.first.store.cost["deleted"] < NODE_OBJECTS + 5
    assert cluster.first.store.cost["listed"] < cluster.world + NODE_OBJECTS + 50


def test_the_coordinator_sweeps_up_after_nodes_that_are_gone_leaving_stopped_or_older(monkeypatch):
    monkeypatch.setattr(coordinator_link, "_DELETE_PATIENCE_S", 0.01)
    cluster = Cluster(6)
    gone, leaving, stopped, older, healthy = cluster.others
    older.down.hear(replace(Uplink(older.agent, older.agent.job).news(), deleted=None))
    leaving.trainers = []
    cluster.prune(lambda: (gone.down.close(), leaving.take_turn(), healthy.take_turn()))
    assert cluster.root.started() == [snap(2)] and not older.down.news().delete
    assert [bool(node.store.cost) for node in cluster.others] == [False] * 4 + [True]
    assert set(cluster.first.agent.downlinks.free_to_delete()) == {leaving.down, healthy.down}
    stopped.take_turn()
    assert stopped.down.is_free_to_delete and cluster.root.started() == [snap(2)]


@pytest.mark.parametrize("why", ["pin", "successor"])
def test_a_late_order_spares_a_step_that_has_come_back(monkeypatch, why):
    monkeypatch.setattr(coordinator_link, "_DELETE_PATIENCE_S", 0.01)
    cluster = Cluster(5)
    cluster.prune(lambda: None)
    assert cluster.root.started() == [snap(2)]
    if why == "pin":
        cluster.root.pin("best", snap(1))
    else:
        cluster.objects[paths.claim(2)] = records.encode_group(Claim(RUN, 2, "next", snap(1)))
    cluster.commit(1)
    before = dict(cluster.objects)
    for node in cluster.others:
        node.take_turn()
        assert node.store.cost["get"]
    assert cluster.objects == before


def test_a_share_may_fail_at_any_request_and_vouches_for_nothing_that_is_gone():
    def fail(kind, key):
        keys = [f"{paths.piece_folder(snap(1), rank)}/" for rank in range(cluster.world)]
        torn = [key for key in keys if f"{key}c/0" not in cluster.objects]
        assert not any(key + paths.NODE in cluster.objects for key in torn)
        assert not torn or paths.commit(snap(1)) not in cluster.objects
        if kind == "delete" and "/rank-" in key:
            assert cluster.root.is_retiring(snap(1))
        if not next(countdown):
            raise StorageError("injected", transient=True)

    for failing in count():
        cluster, countdown = Cluster(2), count(failing, -1)
        (node,) = cluster.others
        node.store.before_request, node.agent.ledger.to_delete = fail, [(snap(1), [3, 11])]
        with suppress(StorageError):
            node.work()
            break
        node.work()
        assert cluster.root.lacks(snap(1), cluster.world) == [3, 11] and not cluster.root.is_retiring(snap(1))
    assert failing > 10


class ScheduleWithShares(Schedule):
    """Its deleters act on orders that may be of any age, beside writers and a pinner."""

    _promised = frozenset()

    def _delete_steps(self, root):
        for _ in range(4):
            with suppress(StorageError):
                share = [(snapshot, [self.rng.randrange(2)]) for snapshot in root.started()]
                self.pause(1)
                root.retire_share(share, epoch=2)
                root.sweep_parts()

    def _pinned(self, folder):
        super()._pinned(folder)
        self._promised |= {folder}

    def change(self, key, data):
        if data is None and key in self.objects and "/rank-" in key:
            self.seen["deleted"] += 1
            if "/".join(key.split("/")[:3]) in self._promised:
                raise Violation(f"the pinned {key} is deleted")
        super().change(key, data)


@pytest.mark.long
def test_no_schedule_of_shares_takes_a_pinned_piece_or_a_part_in_use(monkeypatch):
    def run(chosen):
        seen = Counter()
        for seed in chosen:
            (schedule := ScheduleWithShares(seed, None)).run()
            seen += schedule.seen
        return seen

    assert run(seeds(20_000 if LONG else 100)).keys() >= {"deleted", "pinned", "death", "failed call"}
    monkeypatch.setattr(Root, "pins", lambda root: {})
    with pytest.raises(Violation, match="the pinned"):
        run(range(100))
