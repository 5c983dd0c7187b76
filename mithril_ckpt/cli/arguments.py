"""The arguments that commands on a run share, and the places that they read it from. No torch."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import typer

from mithril_ckpt.errors import InvalidArgument, StepNotFound
from mithril_ckpt.format import paths
from mithril_ckpt.options import DEFAULT_TIMEOUT_S
from mithril_ckpt.restore.sources import Holder, Sources
from mithril_ckpt.storage.locations import local_folder
from mithril_ckpt.tiers.memory import MemoryTier
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.tiers.tier import ReadableTier
from mithril_ckpt.wire.local_agents import Address, agents, node_name
from mithril_ckpt.wire.messages import TierName

RootArgument = Annotated[str, typer.Argument(metavar="ROOT", help="The run's folder or URL.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
StorageOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-option",
        metavar="KEY=VALUE",
        help="An fsspec option, such as endpoint_url=URL; may be repeated. Secrets belong in the "
        "environment (AWS_SECRET_ACCESS_KEY), since other users can read a command line.",
    ),
]
LocalDirs = Annotated[
    list[str] | None,
    typer.Option(
        "--local-dir",
        metavar="FOLDER",
        help="A trainer's local_dir; may be repeated. Those of this machine's running agents are found.",
    ),
]


@dataclass(frozen=True)
class _MachineSources(Sources):
    """A machine has several agents for one run when MITHRIL_NODE splits it into nodes."""

    agents: Mapping[str, Address] = field(default_factory=dict)

    def holders(self) -> list[Holder]:
        return [*(("memory", node) for node in self.agents), ("local", self.node)]

    def tiers(self, holder: Holder, run: str) -> list[tuple[TierName, ReadableTier]]:
        if holder[0] == "local":
            return super().tiers(holder, run)
        tier = MemoryTier(self.agents[holder[1]].connect)
        tier.where = f"the memory of node {holder[1]}"
        return [("memory", tier)]


def parse_storage_options(pairs: Sequence[str] | None) -> dict[str, Any]:
    """A value is read as JSON if it can be, else as text. A dotted key nests: `config_kwargs.region_name`."""
    options: dict[str, Any] = {}
    for number, pair in enumerate(pairs or (), 1):
        key, equals, text = pair.partition("=")
        if not equals or "" in key.split("."):
            # Not quoted: it may be a secret.
            raise InvalidArgument(f"--storage-option number {number} is not of the form KEY=VALUE")
        *outer, last = key.split(".")
        level = options
        for name in outer:
            level = level.setdefault(name, {})
            if not isinstance(level, dict):
                raise InvalidArgument(f"--storage-option gives {name} both a value and keys of its own")
        try:
            level[last] = json.loads(text)
        except ValueError:
            level[last] = text
    return options


def parse_size(text: str, option: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if match:
        power = " kmgt".index(match[2] or " ")
        if nbytes := round(float(match[1]) * (1024 if match[3] else 1000) ** power):
            return int(nbytes)
    raise InvalidArgument(f"{option} {text!r} is not a size. Write it like 500MB, 1.5GB or 2GiB.")


def open_sources(
    root: str,
    storage_options: Sequence[str] | None = None,
    local_dirs: Sequence[str] | None = None,
    *,
    must_exist: bool = True,
) -> Sources:
    """The root, the given local folders, and the memory and local folders of this machine's agents for it.

    It starts no agent and claims nothing. Unless `must_exist` is false, a root with no run in it is an error.
    """
    store = Root.at(root, parse_storage_options(storage_options), timeout_s=DEFAULT_TIMEOUT_S)
    folders = [_local_dir(given) for given in local_dirs or ()]
    if must_exist:
        require_run(store)
    running = [agent for agent in agents() if agent.root == store.where]
    folders += [folder for agent in running for folder in agent.local_dirs]
    addresses = {agent.node: Address.of(agent.root, agent.node) for agent in running}
    return _MachineSources(store, node_name(), local_dirs=list(dict.fromkeys(folders)), agents=addresses)


def _local_dir(given: str) -> str:
    folder = local_folder(given, "--local-dir") if given.strip() else ""
    if not os.path.isdir(folder):
        raise InvalidArgument(f"--local-dir {given} is not a folder on this machine")
    return folder


def require_run(root: Root) -> None:
    where = root.where
    if where.startswith("/") and not os.path.isdir(where):
        fault = "is a file, not a run's folder" if os.path.exists(where) else "does not exist"
        raise StepNotFound(f"{where} {fault}. Give the root that the Checkpointer was given.")
    if not root.epochs() and not root.committed():
        names = [name for name in root.store.children("") if name not in (paths.NODE, *paths.GROUPS)]
        holds = (
            f"it holds {', '.join(names[:5])}{', ...' * (len(names) > 5)}" if names else "nothing is there"
        )
        raise StepNotFound(f"{where} is not a run: {holds}. Give the root that the Checkpointer was given.")
