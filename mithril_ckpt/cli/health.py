"""`mithril doctor`, `status` and `report`: how a machine and a run are doing."""

import time
from collections import Counter
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from mithril_ckpt.admin.doctor import check_machine, check_storage
from mithril_ckpt.admin.evidence import gather
from mithril_ckpt.admin.goodput import GoodputAccount, SlowReplica, account
from mithril_ckpt.admin.sources import command_sources
from mithril_ckpt.admin.status import NodeStatus, RunStatus, survey
from mithril_ckpt.admin.timeline import draw, headline
from mithril_ckpt.admin.wording import LABELS, counted, duration, moment
from mithril_ckpt.cli import arguments
from mithril_ckpt.cli.output import print_json, print_table, say
from mithril_ckpt.errors import CheckpointError, InvalidArgument
from mithril_ckpt.storage.locations import canonical

_LOSSES = {"process": "a process", "node": "a node", "cluster": "the cluster"}
_INTERRUPTIONS_SHOWN = 20
_STRAGGLERS_SHOWN = 10
_NODES_SHOWN = 32


def doctor(
    root: Annotated[str | None, typer.Argument(metavar="[ROOT]", help="A folder or URL to try.")] = None,
    local_dir: Annotated[str | None, typer.Option(metavar="FOLDER", help="A local_dir to try.")] = None,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.JsonOption = False,
) -> None:
    """Check this machine's copy paths and memory, and a root. Exits with 1 on a real problem."""
    options = arguments.parse_storage_options(storage_option)
    if local_dir is not None and not (local_dir.strip() and canonical(local_dir).startswith("/")):
        raise InvalidArgument("--local-dir must be a folder on this machine")
    storage = [] if root is None else check_storage("root", root, options)
    storage += [] if local_dir is None else check_storage("local_dir", local_dir)
    findings = check_machine() + storage
    healthy = all(finding.verdict != "problem" for finding in findings)
    if as_json:
        print_json({"healthy": healthy, "findings": [asdict(each) for each in findings]})
    else:
        print_table(("check", "verdict", "detail"), map(astuple, findings))
    raise typer.Exit(0 if healthy else 1)


def status(
    root: arguments.RootArgument,
    local_dir: arguments.LocalDirs = None,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.JsonOption = False,
) -> None:
    """Show each tier's newest step, and the work at risk if a process, a node or the cluster is lost now."""
    options = arguments.parse_storage_options(storage_option)
    sources = command_sources(root, options, local_dir or (), must_exist=False)
    found = survey(sources.root, sources.local_dirs)
    if as_json:
        print_json(msgspec.to_builtins(found))
    else:
        _show_status(found)


def _show_status(found: RunStatus) -> None:
    at = "" if found.step is None else f" at step {found.step:,}"
    state = "in an unknown state" if found.state == "unknown" else found.state
    say(f"{found.root}: {state}{at}" + (f" ({found.detail})" if found.detail else ""))
    tiers, risks = [], []
    for name, tier in found.tiers.items():
        step = "none" if tier.step is None else f"{tier.step:,}"
        age = "-" if tier.step is None else "unknown" if tier.age_s is None else duration(tier.age_s)
        backlog = "-" if tier.backlog_steps is None else counted(tier.backlog_steps, "step")
        tiers.append((name, step, age, backlog, tier.source))
    for loss, risk in found.at_risk.items():
        back_to = "the beginning" if risk.step is None else f"step {risk.step:,} ({risk.tier})"
        work = counted(risk.steps, "step") + (f", {duration(risk.seconds)}" if risk.seconds else "")
        risks.append((_LOSSES[loss], back_to, work))
    print()
    print_table(("tier", "newest step", "age", "backlog", "seen in"), tiers)
    print()
    print_table(("losing", "goes back to", "work at risk"), risks)
    print()
    _show_nodes(found.nodes)
    _show_stragglers(found.stragglers)
    if error := found.last_error:
        ago = duration(max(0.0, time.time() - error.at_s))
        when = f"failing for {ago}" if error.ongoing else f"{ago} ago"
        say(f"Last error ({error.tier}, node {error.node}, {when}): {error.message}")
    else:
        say("Last error: none")
    for line in found.unseen:
        say(f"Not seen: {line}")


def _show_nodes(nodes: dict[str, NodeStatus | None]) -> None:
    """Those in trouble first."""
    if len(nodes) < 2:
        return
    rows: list[tuple[object, ...]] = []
    for name, node in sorted(nodes.items(), key=lambda pair: (bool(pair[1]), pair[1] and not pair[1].error)):
        if node:
            backlog = ", ".join(f"{tier} {steps}" for tier, steps in node.backlog_steps.items() if steps)
            step = "none" if node.step is None else f"{node.step:,}"
            rows.append((name, node.writers, step, backlog or "none", node.error or ""))
        else:
            rows.append((name, "-", "-", "-", "it does not answer"))
    print_table(("node", "trainers", "last step", "backlog", "trouble"), rows[:_NODES_SHOWN])
    if len(rows) > _NODES_SHOWN:
        say(f"Those are {_NODES_SHOWN} of {len(rows):,} nodes; --json has all.")
    print()


def _show_stragglers(stragglers: list[SlowReplica]) -> None:
    if not stragglers:
        return
    rows = []
    for each in sorted(stragglers, key=lambda each: not each.still_slow)[:_STRAGGLERS_SHOWN]:
        when = moment(each.since_s), "still slow" if each.still_slow else moment(each.last_s)
        rows.append(
            (f"replica {each.replica}", each.node, f"{each.factor:.1f}x", duration(each.lost_s), *when)
        )
    print_table(("straggler", "node", "step time", "lost", "from (UTC)", "until"), rows)
    if len(stragglers) > len(rows):
        say(f"Those are {len(rows)} of {len(stragglers):,} stragglers; --json has all.")
    print()


def report(
    root: arguments.RootArgument,
    svg: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the timeline here.")] = None,
    storage_option: arguments.StorageOptions = None,
    as_json: arguments.JsonOption = False,
) -> None:
    """Show a run's goodput, its interruptions, and where the lost time went."""
    store = arguments.open_root(root, storage_option)
    evidence = gather(store)
    found = account(evidence.pages, evidence.now_s)
    if found is None:
        raise CheckpointError(
            f"{store.where} has no event log to report on. {' '.join(evidence.gaps)} "
            "Jobs keep one unless MITHRIL_LOG_INTERVAL is 0."
        )
    if svg:
        try:
            svg.expanduser().write_text(draw(found, store.where), encoding="utf-8")
        except OSError as error:
            raise InvalidArgument(f"cannot write --svg {svg}: {error.strerror}. Name another file.") from None
    if as_json:
        names = ("running", "start_s", "end_s", "wall_s", "goodput", "mtbi_s", "seconds", "replayed_steps")
        fields = {"root": store.where, **{name: getattr(found, name) for name in names}}
        listed = ("interruptions", "stragglers", "spans")
        lists = {name: [asdict(each) for each in getattr(found, name)] for name in listed}
        print_json(fields | lists | {"unseen": evidence.gaps})
    else:
        _show_goodput(found, store.where, evidence.gaps, svg)


def _show_goodput(found: GoodputAccount, where: str, gaps: list[str], svg: Path | None) -> None:
    say(f"{where}: {moment(found.start_s)} to {moment(found.end_s)} UTC{', running' * found.running}")
    say(headline(found))
    times = [
        (label, duration(found.seconds[name]), "-" if (part := found.share(name)) is None else f"{part:.1%}")
        for name, label in LABELS.items()
        if found.seconds[name] or name not in ("paused", "replica_recovery", "absent_replicas", "stragglers")
    ]
    print()
    print_table(("spent on", "time", "share"), times)
    print()
    rows = []
    for each in found.interruptions[-_INTERRUPTIONS_SHOWN:]:
        steps = ("-" if step is None else f"{step:,}" for step in (each.step, each.resumed_step))
        rows.append((moment(each.at_s), each.cause, *steps, duration(each.lost_s), each.detail))
    if rows:
        print_table(("when (UTC)", "cause", "last save", "resumed from", "lost", "detail"), rows)
        print()
    if len(found.interruptions) > _INTERRUPTIONS_SHOWN:
        causes = Counter(each.cause for each in found.interruptions).most_common()
        counts = ", ".join(f"{cause} {count:,}" for cause, count in causes)
        say(f"Those are the last {_INTERRUPTIONS_SHOWN}; --json has all. By cause: {counts}.")
    _show_stragglers(found.stragglers)
    for gap in gaps:
        say(f"Not seen: {gap}")
    say(f"The timeline is in {svg}." if svg else "Add --svg FILE for a timeline.")
