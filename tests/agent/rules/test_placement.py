from collections import Counter
from itertools import product

import pytest

from mithril_ckpt.agent.rules import placement
from mithril_ckpt.agent.rules.placement import peers_of, repairs
from mithril_ckpt.wire.messages import Node
from tests.support.rules import job


def in_racks(sizes):
    """Interleaved, as a scheduler may hand them out."""
    places = sorted((index, rack) for rack, size in enumerate(sizes) for index in range(size))
    return [Node(f"r{rack}n{index}", f"r{rack}") for index, rack in places]


@pytest.mark.parametrize("peers", [1, 2, 3])
def test_every_node_has_distinct_peers_and_an_equal_load(peers):
    for sizes in product(range(5), repeat=3):
        nodes = in_racks(sizes)
        wanted, load = min(peers, len(nodes) - 1), Counter()
        for node in nodes:
            names = {peer.name for peer in peers_of(nodes, node.name, peers)} - {node.name}
            assert len(names) == wanted
            load.update(names)
        assert all(load[node.name] == wanted for node in nodes)


def test_the_first_copy_leaves_the_rack_unless_one_rack_has_most_nodes():
    for sizes in product(range(1, 6), repeat=3):
        if 2 * max(sizes) <= sum(sizes):
            nodes = in_racks(sizes)
            assert all(peers_of(nodes, node.name, 1)[0].rack != node.rack for node in nodes)


def test_repairs_send_only_the_missing_copies():
    holders = {0: ["n0", "n1"], 1: ["n2"], 2: [], 3: ["n0"]}
    orders = [(rank, source, to.name) for rank, source, to in repairs(job(3).nodes, holders, 1)]
    assert orders == [(1, "n2", "n1"), (3, "n0", "n1")]


def test_repairs_place_the_ring_once_however_many_nodes_need_them(monkeypatch):
    calls, place = [], placement._placement
    monkeypatch.setattr(placement, "_placement", lambda *args: calls.append(1) or place(*args))
    orders = repairs(job(2048, 8).nodes, {rank: [f"n{rank // 8}"] for rank in range(16384)}, 2)
    assert (len(orders), len(calls)) == (2 * 16384, 1)
