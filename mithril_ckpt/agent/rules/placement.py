"""Which nodes hold whose peer copies. Pure and without state, so whoever works it out gets the same answer.

Nodes stand in a ring, rack by rack, and copies go the largest rack's length further on, but at most half
way round. So the first copy leaves its rack whenever no rack has more than half of the nodes.

    Nodes                   Places further on, for the first copy, the second, ...
    Four, with no racks     1, 2, 3
    Three racks of two      2, 4, 1, 3, 5
    Racks of three and one  2, 1, 3

After a restore, `repairs` replaces the copies that were lost with a node: a node that still has the piece
sends it to its rank's node first, and then to that node's peers.

With parity, the nodes are dealt from the same ring into groups, like cards, so those of one rack go to
different groups while there are enough. Nodes that are left over make some groups larger, which takes less
memory.

A node's *partners* are its peers, or its parity group. Most agents are told only of those, by `partners`.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from mithril_ckpt.format.parity import ParityGroup
from mithril_ckpt.wire.messages import AgentSettings, JobSpec, Node


def partners(nodes: Sequence[Node], settings: AgentSettings) -> Mapping[str, Sequence[Node]]:
    """By node. Without parity, every node holds copies for as many others as hold its own."""
    if settings.parity_group and settings.peers:
        return {node.name: group for group in parity_groups(nodes, settings.parity_group) for node in group}
    return _placement(nodes, settings.peers)


def partners_of(job: JobSpec, name: str) -> Sequence[Node]:
    if not job.left_out:
        return partners(job.nodes, job.settings)[name]
    listed = {node.name: node for node in job.nodes}
    return [listed[partner] for partner in job.partners]


def neighbours(first: Node, node: Node, its_partners: Sequence[Node]) -> tuple[Node, ...]:
    """All that a node which does not coordinate needs to know of."""
    return tuple({one.name: one for one in (first, node, *its_partners)}.values())


def can_do_without_the_rest(job: JobSpec, name: str) -> bool:
    """Whether a job that leaves some nodes out has told this one enough."""
    named = set(job.partners)
    enough = name in named and len(named) > job.peers if job.has_parity else len(named - {name}) == job.peers
    return enough and job.nodes[0].name != name and named <= {node.name for node in job.nodes}


def racks_of(nodes: Sequence[Node]) -> list[list[Node]]:
    racks: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        racks[node.rack or f"\0{node.name}"].append(node)
    return list(racks.values())


def _placement(nodes: Sequence[Node], peers: int) -> dict[str, list[Node]]:
    racks = racks_of(nodes)
    ring = [node for rack in racks for node in rack]
    stride = max(map(len, racks))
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


def parity_groups(nodes: Sequence[Node], size: int) -> list[tuple[Node, ...]]:
    ring, count = [node for rack in racks_of(nodes) for node in rack], max(1, len(nodes) // size)
    return [tuple(ring[first::count]) for first in range(count)]


def parity_group_of(job: JobSpec, name: str) -> tuple[tuple[Node, ...], ParityGroup, int]:
    """The nodes of `name`'s group, their layout, and its position among them."""
    nodes = tuple(partners_of(job, name))
    position = [node.name for node in nodes].index(name)
    return nodes, ParityGroup(tuple(node.ranks for node in nodes), job.peers), position


def rebuilds(
    nodes: Sequence[Node],
    holders: Mapping[int, Sequence[str]],
    keepers: Sequence[tuple[ParityGroup, Sequence[str | None]]],
) -> list[tuple[ParityGroup, int, str, tuple[Node, ...]]]:
    """Who takes which position (group, position, node, nodes to read from), where pieces or parity were lost.

    `keepers` has the node with each position's parity. A position stays with a node that has some of it.
    Any other goes to a node that holds nothing, since one loss must not cost two positions.
    """
    busy = {name for names in (*holders.values(), *(names for _, names in keepers)) for name in names}
    free = {node.name: node for node in nodes if node.name not in busy}
    home = {rank: node.name for node in free.values() for rank in node.ranks}
    orders = []
    for group, names in keepers:
        involved = {*names, *(name for ranks in group.ranks for r in ranks for name in holders.get(r, ()))}
        for position, (ranks, keeper) in enumerate(zip(group.ranks, names, strict=True)):
            if keeper and all(holders.get(rank) for rank in ranks):
                continue
            name = keeper or next((name for rank in ranks for name in holders.get(rank, ())), None)
            if not name and free:
                name = free.pop(home[ranks[0]] if home.get(ranks[0]) in free else next(iter(free))).name
            if name:
                helpers = tuple(node for node in nodes if node.name == name or node.name in involved)
                orders.append((group, position, name, helpers))
    return orders
