"""The places that a command reads a run from. It starts no agent and claims nothing. No torch."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mithril_ckpt.errors import InvalidArgument, StepNotFound, warn
from mithril_ckpt.format import paths
from mithril_ckpt.options import DEFAULT_TIMEOUT_S
from mithril_ckpt.restore.outside import outside_sources
from mithril_ckpt.restore.sources import Sources
from mithril_ckpt.storage.locations import local_folder
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.tiers.tier import ReadableTier
from mithril_ckpt.wire.messages import TierName

_NODES_NAMED = 16


def command_sources(
    root: str, options: Mapping[str, Any], local_dirs: Sequence[str], *, must_exist: bool = True
) -> Sources:
    """The root, the given local folders, and the tiers of this machine's agents and of a served job's."""
    store = Root.at(root, options, timeout_s=DEFAULT_TIMEOUT_S)
    folders = [_local_dir(given) for given in local_dirs]
    if must_exist:  # First, so that a mistyped root waits for no agent.
        require_run(store)
    # Nodes that are gone are named here. One that fails later must not be left out without a word.
    # On the job's own machine a command holds its slot, so that it can save a step from a fast job.
    sources = replace(outside_sources(store, folders), others_may_be_dead=False, guest=False)
    if must_exist and (silent := sources.silent_nodes()):
        warn(not_answering(silent))
    return sources


def not_answering(nodes: Sequence[str]) -> str:
    more = len(nodes) - _NODES_NAMED
    named = ", ".join(nodes[:_NODES_NAMED]) + f" and {more} more" * (more > 0)
    return (
        f"The job's node{'s' * (len(nodes) > 1)} {named} did not answer, so whatever is only in memory or on "
        "a local disk there is left out. The job may have ended, or be cut off from this machine."
    )


def existing_root(root: str, options: Mapping[str, Any]) -> Root:
    require_run(store := Root.at(root, options, timeout_s=DEFAULT_TIMEOUT_S))
    return store


def _local_dir(given: str) -> str:
    folder = local_folder(given, "--local-dir") if given.strip() else ""
    if not os.path.isdir(folder):
        raise InvalidArgument(f"--local-dir {given} is not a folder on this machine")
    return folder


def require_run(root: Root) -> None:
    where, cure = root.where, "Give the root that the Checkpointer was given."
    if where.startswith("/") and not os.path.isdir(where):
        fault = "is a file, not a run's folder" if os.path.exists(where) else "does not exist"
        raise StepNotFound(f"{where} {fault}. {cure}")
    if not root.epochs() and not root.committed():
        names = [name for name in root.store.children("") if name not in (paths.NODE, *paths.GROUPS)]
        listed = ", ".join(names[:5]) + ", ..." * (len(names) > 5)
        holds = f"it holds {listed}" if names else "nothing is there"
        raise StepNotFound(f"{where} is not a run: {holds}. {cure}")


def node_tiers(sources: Sources, run: str) -> list[tuple[TierName, ReadableTier]]:
    """Every memory and local tier within reach, cheapest first. Another machine's memory is "memory" too."""
    return [
        ("local" if holder[0] == "local" else "memory", tier)
        for holder in sources.holders()
        for _, tier in sources.tiers(holder, run)
    ]
