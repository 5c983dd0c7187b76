"""All that this machine can see of a run: the root's event log, and what agents say. Reads only."""

import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property

from mithril_ckpt.errors import CheckpointError, Damaged
from mithril_ckpt.format import paths
from mithril_ckpt.format.events import Page
from mithril_ckpt.restore.served_job import ServedJob
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire.local_agents import Address, agents
from mithril_ckpt.wire.messages import AgentEvents, GetEvents

_AGENT_PATIENCE_S = 5.0


@dataclass(frozen=True)
class Evidence:
    now_s: float
    pages: list[Page]
    agents: dict[str, AgentEvents]  # By node.
    gaps: list[str]  # What could not be seen, in words.
    silent: list[str] = field(default_factory=list)  # Nodes of a served job.

    @cached_property
    def epoch(self) -> int:
        """The last that has a page."""
        return max((page.epoch for page in self.pages), default=0)


def ask_agents(url: str) -> dict[str, AgentEvents]:
    found = {}
    for agent in agents():
        if agent.root == url:
            with (
                suppress(OSError, CheckpointError),  # It has just left.
                closing(Address.of(url, agent.node).connect(_AGENT_PATIENCE_S)) as channel,
            ):
                found[agent.node] = channel.call(GetEvents(), AgentEvents)
    return found


def gather(root: Root, *, last_epochs: int | None = None) -> Evidence:
    """Leftovers of a deleted run, in the root or in an agent, are left out."""
    live = ask_agents(root.where)
    if served := ServedJob.of(root):
        live |= served.ask_each(lambda channel: channel.call(GetEvents(), AgentEvents), but=live)
    epochs = root.epochs()
    run = root.run_id(epochs, root.committed())
    wanted = set(epochs[-last_epochs:] if last_epochs else epochs)
    names = [name for name in root.names(paths.EVENTS, paths.parse_page) if name[0] in wanted]
    gaps = []

    def read(name: tuple[int, str]) -> Page | None:
        try:
            return root.record(paths.page(*name), Page)
        except Damaged as error:
            gaps.append(f"{error}. Its time is left out or counted as a restart.")
            return None

    stored = filter(None, root.at_once(read, names))
    fresh = [page for found in live.values() for page in found.pages if page.epoch in wanted]
    versions = sorted((page for page in (*stored, *fresh) if page.run == run), key=lambda page: page.seen_s)
    pages = list({page.token: page for page in versions}.values())  # The newest version of each.
    unlogged = sorted(wanted - {page.epoch for page in pages})
    claims = zip(unlogged, root.at_once(root.claim_of, unlogged), strict=True)
    if missing := [epoch for epoch, claim in claims if not (claim and claim.by_command)]:
        listed = ", ".join(map(str, missing[:10])) + ", ..." * (len(missing) > 10)
        gaps.append(
            f"The event log has nothing on epoch{'s' * (len(missing) > 1)} {listed}: it was off, the root "
            "was failing, or the node was lost within a second."
        )
    silent = [name for name in served.nodes if name not in live] if served else []
    return Evidence(
        time.time(), pages, {n: found for n, found in live.items() if found.run == run}, gaps, silent
    )
