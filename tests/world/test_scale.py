"""What the ranks ask of their stores as a job grows. Each rank is a thread with a real `World`."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import msgspec
import pytest
import torch.distributed as dist

import mithril_ckpt as mc
from mithril_ckpt.agent.rules.placement import can_do_without_the_rest, parity_group_of, partners_of
from mithril_ckpt.format.records import Claim
from mithril_ckpt.options import Options
from mithril_ckpt.recovery.store import address_of, connect, serve
from mithril_ckpt.restore.catalog import Choice
from mithril_ckpt.restore.handout import Handout
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire.messages import ABILITY, SHARES_PARTS, AgentSettings, Node
from mithril_ckpt.world import waits, world
from mithril_ckpt.world.agreement import Agreement
from mithril_ckpt.world.bounded_store import BoundedStore
from tests.support.rules import receipt

CLAIM = Claim("0" * 32, 2, "token", None)


class AgentDouble:
    """Listens nowhere, and keeps the job that it is given."""

    def __init__(self, folder, node, ability):
        self.address = SimpleNamespace(node=node, root=str(folder), stem=folder / node)
        self.ability, self.job = ability, None

    def listen(self, host, secret):
        return 1

    def begin(self, job, rank):
        self.job = job

    def end_job(self, reason):
        self.job = None

    def check_not_abandoned(self):
        return False


@pytest.fixture
def traffic(monkeypatch):
    """The keys asked for and the bytes that come back, at all stores."""
    counts, call, lock = Counter(), BoundedStore._call, threading.Lock()

    def counted(self, method, keys, *args):
        result = call(self, method, keys, *args)
        values = result if isinstance(result, list) else [result]
        with lock:
            counts["keys"] += 1 if isinstance(keys, str) else len(keys)
            counts["bytes"] += sum(len(value) for value in values if isinstance(value, bytes))
        return result

    monkeypatch.setattr(BoundedStore, "_call", counted)
    return counts


@pytest.fixture
def launch_ranks(tmp_path, monkeypatch):
    """Opens the worlds of one job or replica, with a rank on each node that is named."""
    monkeypatch.setattr(world, "StuckExit", lambda *args: None)
    opened = []

    def launch(nodes, old=(), timeout_s=60, **settings):
        options = Options(str(tmp_path), AgentSettings(peers=1, **settings), {}, 3, False, timeout_s, None, 0)
        store = dist.HashStore()

        def open_rank(rank):
            agreement = Agreement(rank, tuple(range(len(nodes))), 60)
            if len(nodes) > 1:
                agreement._meet(BoundedStore(store, 60))
            agent = AgentDouble(tmp_path, nodes[rank], SHARES_PARTS if nodes[rank] in old else ABILITY)
            opened.append(one := world.World(agreement, agent, Root.at(tmp_path), options))
            agreement.timeout_s = timeout_s
            return one

        with ThreadPoolExecutor(len(nodes)) as pool:
            return list(pool.map(open_rank, range(len(nodes))))

    yield launch
    for one in opened:
        one.close()


def join_all(replicas, store, generation, members=None):
    for replica, ranks in enumerate(replicas):
        for one in ranks:
            one.join(store, replica, members or range(len(replicas)), generation, lambda: None)


def begin_all(ranks):
    """One after the other, the last first, so none may wait for another's save."""
    for one in reversed(ranks):
        one.begin(lambda: CLAIM)
    return {one._agent.address.node: one.job for one in ranks}


def test_a_generation_costs_each_rank_the_same_in_a_job_of_any_size(launch_ranks, traffic):
    costs = []
    for count in (4, 16):
        replicas = [launch_ranks([f"{r}a", f"{r}a", f"{r}b"]) for r in range(count)]
        ranks, store = [one for replica in replicas for one in replica], dist.HashStore()
        join_all(replicas, store, 0)
        begin_all(ranks)
        traffic.clear()
        join_all(replicas, store, 1)
        jobs = begin_all(ranks)
        costs.append({name: total / len(ranks) for name, total in traffic.items()})
        assert [node.ranks for node in jobs["0a"].nodes[-2:]] == [
            (3 * count - 3, 3 * count - 2),
            (3 * count - 1,),
        ]
        assert [node.name for node in jobs["1b"].nodes] == ["0a", "1b", "2a"]
    assert costs[1]["keys"] <= costs[0]["keys"] < 12
    assert costs[1]["bytes"] < 1.1 * costs[0]["bytes"]


@pytest.mark.parametrize("settings", [{}, {"parity_group": 3}])
def test_an_agent_that_knows_only_its_neighbours_has_the_same_partners(launch_ranks, settings):
    jobs = begin_all(launch_ranks("abcdefghh", old="c", **settings))
    whole = jobs["a"]
    assert [name for name, job in jobs.items() if not job.left_out] == ["a", "c"]
    for name, job in jobs.items():
        assert (job.nodes[0], job.node_count, job.peers) == (whole.nodes[0], 8, 1)
        assert list(partners_of(job, name)) == list(partners_of(whole, name))
        assert not settings or parity_group_of(job, name) == parity_group_of(whole, name)
    assert can_do_without_the_rest(jobs["d"], "d")
    for wrong in ({"partners": ()}, {"partners": ("d", "z")}, {"nodes": jobs["d"].nodes[1:]}):
        assert not can_do_without_the_rest(msgspec.structs.replace(jobs["d"], **wrong), "d")


def test_one_rank_writes_the_claim_and_one_of_each_node_reads_it(launch_ranks, monkeypatch):
    ranks, claim, proposed, claimed = launch_ranks("aaabbb"), Root.claim, [], []
    monkeypatch.setattr(waits, "_LEAST_PATIENCE_S", 60)
    monkeypatch.setattr(Root, "claim", lambda *args: claimed.append(1) or claim(*args))

    def first_save(one):
        one.begin(lambda: proposed.append(1) or CLAIM)
        return one._root.claim_of(CLAIM.epoch), one.job.claim

    with ThreadPoolExecutor(len(ranks)) as pool:
        assert set(pool.map(first_save, ranks)) == {(CLAIM, CLAIM)}
    assert (len(proposed), len(claimed)) == (1, 2)


def test_a_rank_still_saves_and_lists_when_rank_0_has_left_with_the_store(launch_ranks, monkeypatch):
    *_, last = launch_ranks("abcde")
    server = serve()
    last.agreement.store = BoundedStore(connect(address_of(server), 60), 60)
    del server
    with pytest.raises(mc.CheckpointError, match="lost the c10d store"):
        last.readable()
    assert begin_all([last])["e"].claim == last._root.claim_of(CLAIM.epoch) == CLAIM
    monkeypatch.setattr(Root, "committed", lambda root: [receipt(1).snapshot])
    assert [node.name for node in last.readable()] == ["a", "e"]


def test_absent_replicas_and_other_members_are_named_to_every_rank(launch_ranks):
    replicas, store = [launch_ranks([name] * 2, timeout_s=0.2) for name in "ab"], dist.HashStore()
    join_all(replicas, store, 0, [0, 1, 2, 5])
    for one in (*replicas[0], *replicas[1]):
        with pytest.raises(mc.Timeout, match=r"replicas \[2, 5\] did not join generation 0"):
            one.begin(lambda: CLAIM)
    join_all(replicas[:1], store, 1, [0, 1])
    for one in replicas[1]:
        one.join(store, 1, [0, 1, 3], 1, lambda: None)
    for one in replicas[0]:
        with pytest.raises(
            mc.InvalidArgument, match=r"\[0, 1\] of 2 ranks here, but \[0, 1, 3\] of 2 elsewhere"
        ):
            one.begin(lambda: CLAIM)


def test_a_fence_ends_the_wait_of_the_rank_that_builds_the_roster_and_of_those_behind_it(launch_ranks):
    replicas, store = [launch_ranks([name] * 2) for name in "ab"], dist.HashStore()
    join_all(replicas, store, 0, [0, 1, 2])
    ranks, looks = [*replicas[0], *replicas[1]], Counter()

    def fenced_once_all_wait(one):
        looks[one] += 1
        if all(looks[other] > 1 for other in ranks):
            raise mc.SnapshotDropped("replica 2 was fenced")

    for one in ranks:
        one._agent.check_not_abandoned = partial(fenced_once_all_wait, one)
    with ThreadPoolExecutor(len(ranks)) as pool:
        saves = [pool.submit(one.begin, lambda: CLAIM) for one in ranks]
    assert [type(save.exception()) for save in saves] == [mc.SnapshotDropped] * 4


def test_a_job_that_uses_a_generation_again_gets_its_own_roster(launch_ranks):
    store = dist.HashStore()
    for names in ("ab", "cd"):
        replicas = [launch_ranks(name) for name in names]
        join_all(replicas, store, 0)
        assert [node.name for node in begin_all(replicas[1])[names[1]].nodes] == list(names)


def test_a_rank_fetches_only_the_part_of_a_choice_that_it_looks_at(launch_ranks, traffic):
    first, other = (one.agreement for one in launch_ranks("aa"))
    costs = []
    for size in (64, 4096):
        nodes = {f"n{n}": Node(f"n{n}", port=n) for n in range(size // 8)}
        receipts = [
            msgspec.structs.replace(receipt(1), rank=r, world=size, outline=r // 40 % 2) for r in range(size)
        ]
        handout = Handout.of(
            Choice(receipts, [[("memory", f"n{r // 8}")] for r in range(size)]), nodes, first
        )
        traffic.clear()
        choice = handout.choice(addresses := {}, other)
        assert (choice.receipts[-1], choice.holders[-1]) == (receipts[-1], [("memory", f"n{size // 8 - 1}")])
        assert addresses.items() <= nodes.items() and f"n{size // 8 - 1}" in addresses
        assert handout.representatives(other) == [0, 40]
        costs.append((traffic["keys"], traffic["bytes"] + len(msgspec.msgpack.encode(handout))))
        assert list(choice.receipts) == receipts
    assert costs[0][0] == costs[1][0] == 2 and costs[1][1] < 1.1 * costs[0][1]
