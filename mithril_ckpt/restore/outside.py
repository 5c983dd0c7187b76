"""The places that a process outside the job reads a run from. It starts no agent and claims nothing."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.restore.catalog import Choice
from mithril_ckpt.restore.sources import Holder, Sources
from mithril_ckpt.tiers.peer import AgentTier
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.tiers.tier import ReadableTier
from mithril_ckpt.wire.local_agents import Address, agents, node_name
from mithril_ckpt.wire.messages import TierName


@dataclass(frozen=True)
class _MachineSources(Sources):
    """A machine has several agents for one run when MITHRIL_NODE splits it into nodes."""

    agents: Mapping[str, Address] = field(default_factory=dict)

    def holders(self) -> list[Holder]:
        return [*(("memory", node) for node in self.agents), ("local", self.node)]

    def tiers(self, holder: Holder, run: str) -> list[tuple[TierName, ReadableTier]]:
        if holder[0] == "local":
            return super().tiers(("local", self.node), run)
        if holder[1] not in self.agents:
            return []
        connect = self.agents[holder[1]].connect
        return [("memory", AgentTier(holder[1], connect, "memory", self.idle, guest=True))]


def outside_sources(root: Root, local_dirs: Sequence[str] = ()) -> Sources:
    """The root, these canonical local folders, and the memory and local folders of this machine's agents."""
    running = [agent for agent in agents() if agent.root == root.where]
    folders = list(dict.fromkeys([*local_dirs, *(folder for one in running for folder in one.local_dirs)]))
    addresses = {agent.node: Address.of(agent.root, agent.node) for agent in running}
    return _MachineSources(root, node_name(), local_dirs=folders, guest=True, agents=addresses)


def await_step(sources: Sources, after: SnapshotId | None, timeout_s: float) -> Choice | None:
    """The running job's newest step in memory, once that is newer than `after`. None: survey the tiers."""
    time.sleep(min(timeout_s, 0.1))
    return None
