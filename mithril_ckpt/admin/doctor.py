"""Tries what a job will need of this machine and of its storage."""

import os
import resource
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mithril_ckpt import _native
from mithril_ckpt.admin.wording import size
from mithril_ckpt.agent.rules import memory_plan
from mithril_ckpt.errors import CheckpointError
from mithril_ckpt.options import log_interval_s
from mithril_ckpt.storage.locations import open_store
from mithril_ckpt.storage.probe import probe
from mithril_ckpt.tiers import shared_memory
from mithril_ckpt.wire import local_agents

Verdict = Literal["ok", "warning", "problem"]
_SMALLEST_SLOT_BYTES = 2 << 20
_NUMA_NODES = Path("/sys/devices/system/node")


@dataclass(frozen=True)
class Finding:
    """A problem stops a job or puts its checkpoints at risk. A warning only costs speed."""

    check: str
    verdict: Verdict
    detail: str


def check_machine() -> list[Finding]:
    checks = {"copy paths": _copy_paths, "memory": _memory, "agents": _agents, "settings": _settings}
    found: list[Finding] = []
    for name, check in checks.items():
        try:
            found.extend(check())
        except (CheckpointError, OSError, ImportError) as error:
            found.append(Finding(name, "problem", str(error)))
    return found


def check_storage(name: str, where: str, options: Mapping[str, Any] | None = None) -> list[Finding]:
    """`name` is "root" or "local_dir". Whatever it writes, it removes, folders too."""
    store = open_store(where, options)
    is_folder = store.url.startswith("/")
    folders = [Path(store.url), *Path(store.url).parents] if is_folder else []
    absent = [folder for folder in folders if not os.path.lexists(folder)]
    try:
        result = probe(store)
    finally:
        for folder in absent:
            with suppress(OSError):
                folder.rmdir()
    if not result.writable:
        return [Finding(name, "problem", str(result.error))]
    found = [Finding(name, "ok", f"{store.url} is writable")]
    if name == "root" and result.exclusive_create:
        found.append(Finding("root: exclusive create", "ok", "honoured, so a stale job is fenced"))
    elif name == "root":
        found.append(Finding("root: exclusive create", "problem", str(result.error)))
    if result.direct_io:
        found.append(Finding(f"{name}: direct I/O", "ok", "in use"))
    elif is_folder:
        detail = "not offered here, so checkpoints pass through the page cache"
        found.append(Finding(f"{name}: direct I/O", "warning", detail))
    return found


def _copy_paths() -> Iterator[Finding]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from mithril_ckpt.snapshot.copier import describe_copy_paths

    yield from judge_copy_paths(describe_copy_paths())


def judge_copy_paths(paths: Mapping[str, str]) -> Iterator[Finding]:
    for label, line in paths.items():
        verdict: Verdict = "ok"
        if line.startswith("unusable"):
            verdict = "problem"
        elif label.startswith("cuda") and not line.startswith("native"):
            verdict = "warning"
        yield Finding(label, verdict, line)


def _memory() -> Iterator[Finding]:
    available, limit = min(shared_memory.allowances())
    yield Finding("memory", "ok", f"{size(available)} free for slots, as {limit} allows")
    for settings in memory_plan.choices(nodes=memory_plan.USUAL_GROUP):
        most = size(int(shared_memory.spare_bytes() / settings.times_share))
        yield Finding(f"memory: {settings.spelled()}", "ok", f"fits if this node saves up to {most} a step")
    for name, kind in (("-v", resource.RLIMIT_AS), ("-f", resource.RLIMIT_FSIZE)):
        if (nbytes := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield Finding(f"ulimit {name}", "warning", f"{size(nbytes)}; a slot must fit in that")
    with closing(shared_memory.Region.allocate(_SMALLEST_SLOT_BYTES)) as slot:
        yield Finding("shared memory", "ok", "a slot can be allocated")
        yield _numa(slot)


def _numa(slot: shared_memory.Region) -> Finding:
    nodes = [int(path.name.removeprefix("node")) for path in _NUMA_NODES.glob("node[0-9]*")] or [0]
    # A node that has no memory, or that the job's cpuset leaves out, is refused too.
    if not min(errors := [_native.prefer_node(slot.view, node) for node in sorted(nodes)]):
        return Finding("NUMA", "ok", "mbind works, so a slot can go on its GPU's node")
    failed = f"mbind failed ({os.strerror(errors[0])})"
    if len(nodes) == 1:
        return Finding("NUMA", "ok", f"{failed}, which costs nothing with one NUMA node")
    detail = (
        f"{failed}, so a slot may lie on another of the {len(nodes)} NUMA nodes than its GPU, and copies "
        "be slower. A container needs the capability SYS_NICE."
    )
    return Finding("NUMA", "warning", detail)


def _agents() -> Iterator[Finding]:
    folder = local_agents.socket_folder()
    if not os.access(folder, os.W_OK | os.X_OK):
        yield Finding("agents", "problem", f"{folder} is not writable. Set MITHRIL_SOCKET_DIR.")
        return
    running = local_agents.agents()
    held = f", holding {size(sum(agent.held_bytes for agent in running))}" if running else ""
    yield Finding("agents", "ok", f"{len(running)} running{held}; sockets in {folder}")


def _settings() -> Iterator[Finding]:
    address, interval_s = local_agents.metrics_address(), log_interval_s()
    log = f"event log every {interval_s:g} s" if interval_s else "no event log"
    metrics = f"metrics on {address[0]} port {address[1]}" if address else "no metrics"
    starts = "" if local_agents.trainers_start_agents() else "; trainers wait for `mithril agent`"
    yield Finding("settings", "ok", f"agents linger {local_agents.linger_s():g} s; {log}; {metrics}{starts}")
