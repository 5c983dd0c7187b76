"""What each tier holds now, and the work that a loss would cost.

A tier's newest step comes from the best witness at hand: its own commit records if they can be listed from
here ("storage"), else an agent within reach ("agent"), else what the job last wrote to the root ("log").
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Literal

from mithril_ckpt.admin.evidence import Evidence, ask_agents, gather
from mithril_ckpt.admin.goodput import GoodputAccount, SlowReplica, account
from mithril_ckpt.admin.sources import not_answering, require_run
from mithril_ckpt.errors import StorageError
from mithril_ckpt.format import history
from mithril_ckpt.format.events import Mark, Page, Saved, Trouble, Vitals
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.tiers.root import Root, local_tier
from mithril_ckpt.wire.messages import TIERS

Source = Literal["agent", "storage", "log"]
# A node takes its own disk with it.
_SURVIVORS = {"process": TIERS, "node": ("peer", "remote"), "cluster": ("remote",)}
_EPOCHS_READ = 8


@dataclass(frozen=True)
class TierStatus:
    step: int | None  # The newest that is complete there.
    epoch: int | None
    age_s: float | None  # Since it was saved.
    backlog_steps: int | None
    source: Source


@dataclass(frozen=True)
class Risk:
    tier: str | None  # Where the run would resume from. None: from its beginning.
    step: int | None
    steps: int  # Saved steps that would be lost.
    seconds: float | None  # Training that would be lost, unsaved steps included.


@dataclass(frozen=True)
class NodeStatus:
    writers: int
    step: int | None  # The last one that it knows to be saved.
    backlog_steps: dict[str, int]  # By tier.
    error: str | None  # Of its own, that goes on.

    @classmethod
    def of(cls, name: str, vitals: Vitals) -> "NodeStatus":
        step, error = vitals.latest.snapshot.step if vitals.latest else None, vitals.last_error
        own = f"{error.tier}: {error.message}" if error and error.ongoing and error.node == name else None
        return cls(vitals.writers, step, vitals.backlog_steps, own)


@dataclass(frozen=True)
class RunStatus:
    root: str
    state: str  # One of running, closed, interrupted and unknown.
    detail: str
    step: int | None  # The last one known to be saved.
    agents: list[str]
    tiers: dict[str, TierStatus]
    at_risk: dict[str, Risk]
    last_error: Trouble | None
    unseen: list[str]
    stragglers: list[SlowReplica]  # Of the last epoch.
    nodes: dict[str, NodeStatus | None]  # None for one of a served job that does not answer.


def survey(root: Root, local_dirs: Sequence[str] = ()) -> RunStatus:
    """If the root is down, this machine's agents can still say what is at risk; without any, it raises."""
    try:
        evidence = gather(root, last_epochs=_EPOCHS_READ)
        claim_of, epochs = cache(root.claim_of), root.epochs()
        stored = {"remote": max(history.lineage(root.committed(), claim_of, epochs), default=None)}
    except StorageError as error:
        live = {node: found for node, found in ask_agents(root.where).items() if found.term}
        if not live:
            raise
        pages = [page for found in live.values() for page in found.pages if page.run == found.run]
        now_s = max(found.vitals.at_s for found in live.values())
        evidence, stored = Evidence(now_s, pages, live, [f"The root cannot be read: {error}"]), {}
    else:
        if epochs and (last := claim_of(epochs[-1])) and last.by_command:
            evidence.gaps.append(
                f"The run was rolled back to {last.resumed_from}, where its next start resumes. Later steps "
                "that are shown here are superseded."
            )
        vitals, _ = _freshest(evidence)
        run = root.run_id(epochs, root.committed())
        folders = {*local_dirs, *([vitals.local_dir] if vitals and vitals.local_dir else [])}
        for folder in folders:
            if run and os.path.isdir((local := local_tier(folder, root.where, run)).where):
                with suppress(StorageError):
                    found = [*history.lineage(local.committed(), claim_of, epochs), stored.get("local")]
                    stored["local"] = max(filter(None, found), default=None)
    if not evidence.agents:
        require_run(root)
    return assess(root.where, evidence, stored)


def assess(where: str, evidence: Evidence, stored: dict[str, SnapshotId | None]) -> RunStatus:
    """Pure. `stored` is the newest commit record of each durable tier that could be listed."""
    now_s, pages, unseen = evidence.now_s, evidence.pages, list(evidence.gaps)
    vitals, live = _freshest(evidence)
    last = account((page for page in pages if page.epoch == evidence.epoch), now_s)
    state, detail = _state(evidence, live, last)
    running = state == "running"
    is_current = live or running

    newest: dict[str, Saved | None] = {}
    tiers: dict[str, TierStatus] = {}
    for tier in TIERS:
        saved = vitals.newest.get(tier) if vitals else None
        source: Source = "storage" if tier in stored else "agent" if live else "log"
        if tier in stored:
            if not (saved and saved.snapshot == stored[tier]):
                saved = Saved(snapshot, None) if (snapshot := stored[tier]) else None
        elif not (vitals and tier in vitals.backlog_steps and (is_current or tier == "local")):
            continue
        newest[tier] = saved = saved and _dated(saved, pages)
        step, epoch = (saved.snapshot.step, saved.snapshot.epoch) if saved else (None, None)
        age_s = saved.at_s and max(0.0, now_s - saved.at_s) if saved else None
        backlog = vitals.backlog_steps.get(tier) if vitals and is_current else None
        tiers[tier] = TierStatus(step, epoch, age_s, backlog, source)
    logged = [Saved(SnapshotId(p.epoch, 0, p.marks[-1].step), None) for p in pages if p.marks]
    known = [*logged, *filter(None, (vitals.latest if vitals else None, *newest.values()))]
    latest = max(known, key=lambda saved: (saved.snapshot.epoch, saved.snapshot.step), default=None)
    latest = latest and _dated(latest, pages)

    if evidence.silent:
        unseen.append(not_answering(evidence.silent))
    elif not live and running and vitals:
        unseen.append(
            "This machine has no agent of the running job, so what is marked 'log' is as the job wrote "
            f"it {now_s - vitals.at_s:.0f} s ago. For the present, run this on one of its nodes, or give the "
            "job serve=True."
        )
    elif not live and state != "closed":
        unseen.append(
            "This machine has no agent of the run, so it cannot see what other nodes still hold in "
            "memory or on their disks. Less may be at risk than is shown."
        )
    elif live and not running and "peer" in newest:
        unseen.append(
            "Memory and peer are as the job last reported them. `mithril ls` asks what is held now."
        )

    def risk(survivors: Sequence[str]) -> Risk:
        held = [(tier, saved) for tier in survivors if (saved := newest.get(tier))]
        tier, saved = max(held, key=lambda pair: pair[1].snapshot, default=(None, None))
        began_s = min((page.start.at_s for page in pages), default=None)
        since_s, step = (saved.at_s, saved.snapshot.step) if saved else (began_s, None)
        until_s = latest.at_s if latest else None
        if running:  # What the log says of a tier is set against the time when it said so.
            until_s = vitals.at_s if vitals and tier and tiers[tier].source == "log" else now_s
        steps = max(0, latest.snapshot.step - (step or 0)) if latest else 0
        seconds = max(0.0, until_s - since_s) if until_s and since_s else None
        return Risk(tier, step, steps, seconds if steps or running else 0.0)

    reporters = [*(found.vitals for found in evidence.agents.values()), *([vitals] if vitals else [])]
    errors = [each.last_error for each in reporters if each.last_error]
    error = max(errors, key=lambda error: (error.ongoing, error.at_s), default=None)
    if error and not is_current:
        error = Trouble(error.at_s, error.node, error.tier, error.message)
    step = latest.snapshot.step if latest else None
    at_risk = {loss: risk(survivors) for loss, survivors in _SURVIVORS.items()}
    agents, slow = sorted(evidence.agents), last.stragglers if last else []
    nodes = {name: NodeStatus.of(name, evidence.agents[name].vitals) for name in agents}
    return RunStatus(
        where,
        state,
        detail,
        step,
        agents,
        tiers,
        at_risk,
        error,
        unseen,
        slow,
        {**nodes, **dict.fromkeys(evidence.silent)},
    )


def _freshest(evidence: Evidence) -> tuple[Vitals | None, bool]:
    """The best account of the tiers, and whether an agent gave it just now."""
    current = [f for f in evidence.agents.values() if f.term and f.term[0] >= evidence.epoch]
    if current:
        best = max(current, key=lambda found: (found.term, found.vitals.writers > 0, _reach(found.vitals)))
        return best.vitals, True
    logged = [page.vitals for page in evidence.pages if page.vitals and page.epoch == evidence.epoch]
    return max(logged, key=lambda vitals: (_reach(vitals), vitals.at_s), default=None), False


def _reach(vitals: Vitals) -> SnapshotId:
    return vitals.latest.snapshot if vitals.latest else SnapshotId(0, 0, 0)


def _state(evidence: Evidence, live: bool, last: GoodputAccount | None) -> tuple[str, str]:
    if live and any(found.vitals.writers for found in evidence.agents.values()):
        return "running", ""
    if last is None:
        return "unknown", ""
    if last.interrupted:
        return "interrupted", f"{last.interruptions[-1].cause}: {last.interruptions[-1].detail}"
    return "running" if last.running else "closed", ""


def _dated(saved: Saved, pages: Sequence[Page]) -> Saved:
    """With the time of its save, from the marks around it if need be."""
    epoch, step = saved.snapshot.epoch, saved.snapshot.step
    if saved.at_s is not None:
        return saved
    own = [page for page in pages if page.epoch == epoch]
    marks = [mark for page in own for mark in page.marks]
    if own:
        start = own[0].start
        marks.append(Mark(start.resumed_from.step if start.resumed_from else -1, start.at_s, 0))
    for before, after in pairwise(sorted(marks, key=lambda mark: mark.step)):
        if before.step < step <= after.step:
            share = (step - before.step) / (after.step - before.step)
            return Saved(saved.snapshot, before.at_s + share * (after.at_s - before.at_s))
    return saved
