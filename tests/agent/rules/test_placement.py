from collections import Counter
from itertools import product

import pytest

from mithril_ckpt.agent.rules import placement
from mithril_ckpt.agent.rules.placement import parity_group_of, parity_groups, partners, rebuilds, repairs
from mithril_ckpt.format.parity import ParityGroup
from mithril_ckpt.wire.messages import AgentSettings, Node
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
            names = {peer.name for peer in partners(nodes, AgentSettings(peers=peers))[node.name]} - {
                node.name
            }
            assert len(names) == wanted
            load.update(names)
        assert all(load[node.name] == wanted for node in nodes)


def test_the_first_copy_leaves_the_rack_unless_one_rack_has_most_nodes():
    for sizes in product(range(1, 6), repeat=3):
        if 2 * max(sizes) <= sum(sizes):
            nodes = in_racks(sizes)
            peers = partners(nodes, AgentSettings(peers=1))
            assert all(peers[node.name][0].rack != node.rack for node in nodes)


def test_repairs_send_only_the_missing_copies():
    holders = {0: ["n0", "n1"], 1: ["n2"], 2: [], 3: ["n0"]}
    orders = [(rank, source, to.name) for rank, source, to in repairs(job(3).nodes, holders, 1)]
    assert orders == [(1, "n2", "n1"), (3, "n0", "n1")]


def test_repairs_place_the_ring_once_however_many_nodes_need_them(monkeypatch):
    calls, place = [], placement._placement
    monkeypatch.setattr(placement, "_placement", lambda *args: calls.append(1) or place(*args))
    orders = repairs(job(2048, 8).nodes, {rank: [f"n{rank // 8}"] for rank in range(16384)}, 2)
    assert (len(orders), len(calls)) == (2 * 16384, 1)


@pytest.mark.parametrize("size", [2, 3, 4, 8])
def test_every_node_is_in_one_parity_group_that_is_not_too_small_or_twice_too_large(size):
    for count in range(2, 34):
        nodes = job(count).nodes
        groups = parity_groups(nodes, size)
        assert Counter(node for group in groups for node in group) == Counter(nodes)
        assert all(min(size, count) <= len(group) < 2 * size for group in groups)


def test_a_parity_group_has_one_node_of_a_rack_unless_that_has_more_nodes_than_there_are_groups():
    for sizes in product(range(1, 5), repeat=4):
        groups = parity_groups(in_racks(sizes), 3)
        crowd = max(max(Counter(node.rack for node in group).values()) for group in groups)
        assert crowd == -(-max(sizes) // len(groups))


def test_the_nodes_of_a_parity_group_agree_on_it():
    spec = job(5, 2, peers=1, parity_group=2)
    found = {node.name: parity_group_of(spec, node.name)[1:] for node in spec.nodes}
    three, two = ParityGroup(((0, 1), (4, 5), (8, 9)), 1), ParityGroup(((2, 3), (6, 7)), 1)
    assert found == {"n0": (three, 0), "n1": (two, 0), "n2": (three, 1), "n3": (two, 1), "n4": (three, 2)}


@pytest.mark.parametrize(
    ("pieces", "keepers", "orders"),
    [
        ("n0 n1 n2 n3", "n0 n1 n2 n3", []),
        ("n0 - n2 -", "n0 - n2 -", [(1, "n1"), (3, "n3")]),
        ("n1 - n2 n3", "n1 - n2 n3", [(1, "n0")]),  # The lost rank's new node has another position.
        ("n0 n1 n2 n3", "n0 - n2 n3", [(1, "n1")]),  # A new agent got only the trainer's slots.
        ("n0 - n2 n3", "n0 n1 n2 n3", [(1, "n1")]),
        ("n0 n1 n2 -", "n0 n1 n2 -", [(3, "n3")]),
    ],
)
def test_what_was_lost_of_a_group_is_rebuilt_with_one_position_on_a_node(pieces, keepers, orders):
    group = ParityGroup(((0,), (1,), (2,), (3,)), 2)
    holders = {rank: [name] * (name != "-") for rank, name in enumerate(pieces.split())}
    names = [None if name == "-" else name for name in keepers.split()]
    found = rebuilds(job(4).nodes, holders, [(group, names)])
    assert [order[:3] for order in found] == [(group, *order) for order in orders]
    for _, _, name, helpers in found:
        assert {node.name for node in helpers} == {name, *pieces.split(), *keepers.split()} - {"-"}


def test_a_job_that_has_shrunk_rebuilds_no_second_position_on_a_node():
    keepers = [(ParityGroup(((0,), (1,), (2,)), 1), ["n0", "n1", None])]
    assert rebuilds(job(2).nodes, {0: ["n0"], 1: ["n1"], 2: []}, keepers) == []
