"""Which nodes hold whose peer copies. Pure and without state, so every node works out the same answer.

Nodes stand in a ring, rack by rack, and copies go the largest rack's length further on, but at most half
way round. So the first copy leaves its rack whenever no rack has more than half of the nodes.

    Nodes                   Places further on, for the first copy, the second, ...
    Four, with no racks     1, 2, 3
    Three racks of two      2, 4, 1, 3, 5
    Racks of three and one  2, 1, 3

After a restore, `repairs` replaces the copies that were lost with a node: a node that still has the piece
sends it to its rank's node first, and then to that node's peers.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from mithril_ckpt.wire.messages import Node


def peers_of(nodes: Sequence[Node], name: str, peers: int) -> list[Node]:
    """The nodes that hold copies of `name`'s pieces; every node holds copies for as many others."""
    return _placement(nodes, peers)[name]


def _placement(nodes: Sequence[Node], peers: int) -> dict[str, list[Node]]:
    racks: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        racks[node.rack or f"\0{node.name}"].append(node)
    ring = [node for rack in racks.values() for node in rack]
    stride = max(map(len, racks.values()))
    if 2 * stride > len(ring):
        stride = max(1, len(ring) // 2)
    distances = list(dict.fromkeys([*range(stride, len(ring), stride), *range(1, len(ring))]))[:peers]
    return {
        node.name: [ring[(index + distance) % len(ring)] for distance in distances]
        for index, node in enumerate(ring)
    }


def repairs(
    nodes: Sequence[Node], holders: Mapping[int, Sequence[str]], peers: int
) -> list[tuple[int, str, Node]]:
    """The copies (saved rank, from, to) that put every piece still in RAM back on `peers + 1` nodes."""
    home = {rank: node for node in nodes for rank in node.ranks}
    placement = _placement(nodes, peers)
    orders = []
    for rank, names in sorted(holders.items()):
        missing = min(peers + 1, len(nodes)) - len(set(names))
        if names and missing > 0:
            node = home[rank % len(home)]
            targets = [target for target in (node, *placement[node.name]) if target.name not in names]
            orders += [(rank, names[0], target) for target in targets[:missing]]
    return orders
