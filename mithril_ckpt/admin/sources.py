"""The places that a command reads a run from. It starts no agent and claims nothing. No torch."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from mithril_ckpt.errors import InvalidArgument, StepNotFound
from mithril_ckpt.format import paths
from mithril_ckpt.options import DEFAULT_TIMEOUT_S
from mithril_ckpt.restore.outside import outside_sources
from mithril_ckpt.restore.sources import Sources
from mithril_ckpt.storage.locations import local_folder
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.tiers.tier import ReadableTier
from mithril_ckpt.wire.messages import TierName


def machine_sources(
    root: str, options: Mapping[str, Any], local_dirs: Sequence[str], *, must_exist: bool = True
) -> Sources:
    """The root, the given local folders, and the memory and local folders of this machine's agents."""
    store = Root.at(root, options, timeout_s=DEFAULT_TIMEOUT_S)
    folders = [_local_dir(given) for given in local_dirs]
    if must_exist:  # First, so that a mistyped root waits for no agent.
        require_run(store)
    return outside_sources(store, folders)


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
    """Every memory and local tier within reach, cheapest first."""
    return [pair for holder in sources.holders() for pair in sources.tiers(holder, run)]


def vacant_root(root: str, options: Mapping[str, Any]) -> Root:
    target = Root.at(root, options, timeout_s=DEFAULT_TIMEOUT_S)
    # A claim is enough: its job may be training on other machines, and saving here would fence it.
    if target.epochs() or target.committed() or target.started():
        raise InvalidArgument(f"{target.where} already holds a run. Import into a new root.")
    return target
