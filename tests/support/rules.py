"""Short ways to build what the agent's rules take."""

from mithril_ckpt.format.pieces import Geometry, Receipt, SnapshotId
from mithril_ckpt.format.records import Claim
from mithril_ckpt.wire.messages import AgentSettings, JobSpec, Node, SnapshotStatus

RUN = "a" * 32
_GEOMETRY = Geometry(4096, 4096, 4096)


def snap(step, epoch=1, generation=0):
    return SnapshotId(epoch, generation, step)


def status(step, bound="", complete="", failed="", epoch=1):
    return SnapshotStatus(
        snap(step, epoch), *(frozenset(tiers.split()) for tiers in (bound, complete, failed))
    )


def receipt(step, rank=0, world=1, epoch=1, balance=0):
    return Receipt(RUN, snap(step, epoch), rank, world, _GEOMETRY, 1, 0, 0, balance)


def job(nodes=1, ranks_per_node=1, epoch=1, generation=0, inherited=(), run=RUN, **settings):
    ranks = (tuple(range(n * ranks_per_node, (n + 1) * ranks_per_node)) for n in range(nodes))
    members = tuple(Node(f"n{n}", ranks=own) for n, own in enumerate(ranks))
    return JobSpec(
        Claim(run, epoch, "token", None), generation, members, "", AgentSettings(**settings), inherited
    )
