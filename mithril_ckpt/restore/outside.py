"""The places that a process outside the job reads a run from. It starts no agent and claims nothing."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial

from mithril_ckpt.errors import CheckpointError
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.restore.catalog import Choice, choice_where_saved
from mithril_ckpt.restore.served_job import PATIENCE_S, ServedJob
from mithril_ckpt.restore.sources import Holder, Sources
from mithril_ckpt.tiers.memory import MemoryTier
from mithril_ckpt.tiers.peer import AgentTier
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.tiers.tier import ReadableTier
from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.wire.local_agents import Address, agents, node_name
from mithril_ckpt.wire.messages import LONGEST_POLL_S, AwaitStep, NewestStep, TierName

_PAUSE_S = 0.1


@dataclass(frozen=True)
class OutsideSources(Sources):
    """Where the job was when first needed. After a restart or a new generation, make another.

    The root and the other machines are asked only as far as a call needs them, which on most ranks is little.
    """

    agents: Mapping[str, Address] = field(default_factory=dict)  # MITHRIL_NODE can give a machine several.

    @cached_property
    def served(self) -> ServedJob | None:
        return ServedJob.of(self.root)

    @cached_property
    def far_nodes(self) -> list[str]:
        """Those of the served job that have no agent on this machine, and answer."""
        return list(self.served.ask_each(lambda _: None, but=self.agents)) if self.served else []

    @cached_property
    def run(self) -> str | None:
        return self.root.run_id(self.root.epochs(), [])

    def silent_nodes(self) -> list[str]:
        heard = {*self.agents, *self.far_nodes}
        return [name for name in self.served.nodes if name not in heard] if self.served else []

    def holders(self) -> list[Holder]:
        memories, disks = [*self.agents, *self.far_nodes], dict.fromkeys([self.node, *self.far_nodes])
        return [*(("memory", node) for node in memories), *(("local", node) for node in disks)]

    def tiers(self, holder: Holder, run: str) -> list[tuple[TierName, ReadableTier]]:
        tier, name = holder
        assert tier != "parity"
        is_own_disk = holder == ("local", self.node)  # A node on another machine may have this one's name.
        found = super().tiers(holder, run) if is_own_disk else []
        if name in self.agents:
            if tier == "memory":
                found.append((tier, self._memory_of(name)))
        elif self.served and name in self.served.nodes and (not is_own_disk or name in self.far_nodes):
            dial = partial(self.served.dial, name, self.timeout_s)
            far = AgentTier(name, dial, tier, self.idle, guest=True)
            found.append(("peer" if tier == "memory" else tier, far))
        return found

    def _memory_of(self, name: str) -> ReadableTier:
        """On this machine."""
        if self.guest:
            return AgentTier(name, self.agents[name].connect, "memory", self.idle, guest=True)
        mapped = MemoryTier(self.agents[name].connect)
        mapped.where = f"the memory of node {name}"
        return mapped

    def coordinators(self) -> Iterator[Callable[[], Channel]]:
        """A way to each agent that may be the job's."""
        yield from (partial(address.connect, PATIENCE_S) for address in self.agents.values())
        if self.served and self.served.coordinator not in self.agents:
            yield partial(self.served.try_to_dial, self.served.coordinator)

    def choice_of(self, newest: NewestStep) -> Choice | None:
        """None unless these sources reach every piece."""
        if not (choice := choice_where_saved(newest.receipts, newest.nodes)):
            return None
        if far := {name for held in choice.holders for _, name in held}.difference(self.agents):
            term = choice.snapshot.epoch, choice.snapshot.generation
            if not (self.served and self.served.term == term and far <= self.served.nodes.keys()):
                return None
        return choice


def outside_sources(root: Root, local_dirs: Sequence[str] = ()) -> OutsideSources:
    """The root, these canonical folders, and the tiers of this machine's agents and of a served job's."""
    running = [agent for agent in agents() if agent.root == root.where]
    folders = list(dict.fromkeys([*local_dirs, *(folder for one in running for folder in one.local_dirs)]))
    addresses = {agent.node: Address.of(agent.root, agent.node) for agent in running}
    return OutsideSources(
        root, node_name(), local_dirs=folders, others_may_be_dead=True, guest=True, agents=addresses
    )


def await_step(sources: Sources, after: SnapshotId | None, timeout_s: float) -> Choice | None:
    """The running job's newest step in memory, once that is newer than `after`.

    None at the timeout, or after a short pause if the job is not where `sources` have it. Then make new ones,
    and survey the tiers.
    """
    assert isinstance(sources, OutsideSources)
    deadline_s = time.monotonic() + timeout_s
    with suppress(CheckpointError):  # The survey says what is wrong with the root.
        for connect in sources.coordinators():
            newest = _poll(connect, sources.run, after, deadline_s) if sources.run else None
            if newest and (choice := sources.choice_of(newest)):
                return choice
            if newest:
                break
    time.sleep(max(0.0, min(_PAUSE_S, deadline_s - time.monotonic())))
    return None


def _poll(
    connect: Callable[[], Channel], run: str, after: SnapshotId | None, deadline_s: float
) -> NewestStep | None:
    """None if that agent does not coordinate the run, has gone, or is of a release that cannot be asked."""
    with suppress(OSError, CheckpointError), closing(connect()) as channel:
        while True:
            left_s = max(0.0, deadline_s - time.monotonic())
            channel.socket.settimeout((wait_s := min(left_s, LONGEST_POLL_S)) + PATIENCE_S)
            if not (newest := channel.call(AwaitStep(run, after, wait_s), NewestStep)).coordinates:
                break
            if newest.receipts or wait_s == left_s:
                return newest
    return None
