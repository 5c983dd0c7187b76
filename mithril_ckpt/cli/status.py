"""`mithril status`."""

import time
from typing import TYPE_CHECKING

import msgspec

from mithril_ckpt.admin.sources import machine_sources, require_run
from mithril_ckpt.admin.wording import duration
from mithril_ckpt.cli.arguments import (
    JsonOption,
    LocalDirs,
    RootArgument,
    StorageOptions,
    parse_storage_options,
)
from mithril_ckpt.cli.output import counted, print_json, print_table, say

if TYPE_CHECKING:
    from mithril_ckpt.admin.status import RunStatus

_LOSSES = {"process": "a process", "node": "a node", "cluster": "the cluster"}


def status(
    root: RootArgument,
    local_dir: LocalDirs = None,
    storage_option: StorageOptions = None,
    as_json: JsonOption = False,
) -> None:
    """Show each tier's newest step, and the work at risk if a process, a node or the cluster is lost now."""
    from mithril_ckpt.admin.status import survey

    sources = machine_sources(root, parse_storage_options(storage_option), local_dir or (), must_exist=False)
    found = survey(sources.root, sources.local_dirs)
    if not found.agents:
        require_run(sources.root)
    if as_json:
        print_json(msgspec.to_builtins(found))
    else:
        _show(found)


def _show(found: "RunStatus") -> None:
    at = "" if found.step is None else f" at step {found.step:,}"
    state = "in an unknown state" if found.state == "unknown" else found.state
    say(f"{found.root}: {state}{at}" + (f" ({found.detail})" if found.detail else ""))
    tiers = [
        (
            name,
            "none" if tier.step is None else f"{tier.step:,}",
            "-" if tier.step is None else "unknown" if tier.age_s is None else duration(tier.age_s),
            "-" if tier.backlog_steps is None else counted(tier.backlog_steps, "step"),
            tier.source,
        )
        for name, tier in found.tiers.items()
    ]
    risks = [
        (
            _LOSSES[loss],
            "the beginning" if risk.step is None else f"step {risk.step:,} ({risk.tier})",
            counted(risk.steps, "step") + (f", {duration(risk.seconds)}" if risk.seconds else ""),
        )
        for loss, risk in found.at_risk.items()
    ]
    print()
    print_table(("tier", "newest step", "age", "backlog", "seen in"), tiers)
    print()
    print_table(("losing", "goes back to", "work at risk"), risks)
    print()
    if error := found.last_error:
        ago = duration(max(0.0, time.time() - error.at_s))
        when = f"failing for {ago}" if error.ongoing else f"{ago} ago"
        say(f"Last error ({error.tier}, node {error.node}, {when}): {error.message}")
    else:
        say("Last error: none")
    for line in found.unseen:
        say(f"Not seen: {line}")
