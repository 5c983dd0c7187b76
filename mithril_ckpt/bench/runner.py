"""Runs the rows in a fresh subfolder, and leaves no file, process or agent behind. No torch."""

import os
import platform
import secrets
import shutil
import signal
import tempfile
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from mithril_ckpt import _native
from mithril_ckpt.bench.launch import launch
from mithril_ckpt.bench.results import RowResult
from mithril_ckpt.bench.settings import (
    LEAST_BYTES,
    NODES,
    PARITY_NODES,
    PARITY_SHRINKS_BY,
    ROWS,
    BenchSettings,
    WorkerConfig,
)
from mithril_ckpt.errors import InvalidArgument, OutOfMemory, StorageError
from mithril_ckpt.storage.locations import canonical, open_store
from mithril_ckpt.tiers.shared_memory import available_bytes
from mithril_ckpt.wire.local_agents import agents, await_exit

# In states: the contenders of a row all hold their buffers and checkpoints at once.
_MEMORY_STATES = 8
_DISK_STATES = 10
# Each node of the parity row: its state, two slots and four copies; and a trainer and an agent with nothing.
_NODE_STATES, _NODE_BYTES = 7.2, 300_000_000
_SUGGESTED_SHARE = 0.9  # Of what fits now: less may be free when the command is run again.
# Like a GPU's allocator, malloc then keeps what a step frees. Page faults make steps vary by a fifth.
_VARIABLES = {"training": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}}


def run(
    settings: BenchSettings,
    root: str,
    remote: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Generator[RowResult, None, None]:
    """Yields each row as it ends. `remote` is where the row of that name writes."""
    options, rows = dict(storage_options or {}), [row for row in ROWS if row in settings.rows]
    with ExitStack() as stack:
        folder = _make_folder(root)
        stack.callback(shutil.rmtree, folder)
        _check_room(settings, folder)
        if remote := remote if "remote" in rows else None:
            remote = f"{canonical(remote)}/mithril-bench-{secrets.token_hex(8)}"
            store = open_store(remote, options)
            store.children("")  # A wrong bucket or key should fail now, not minutes into the run.
            stack.callback(_remove_remote, remote, options)
        stack.callback(_end_agents, Path(folder, "sockets"))
        for chosen in _launches(rows):
            if chosen == ("parity",) and (reason := _no_room_for_parity(settings)):
                yield RowResult("parity", skipped=[reason])
            else:
                world = NODES.get(chosen[0], settings.ranks)
                config = WorkerConfig(settings, chosen, world, folder, remote, options)
                yield from stack.enter_context(closing(launch(config, _VARIABLES.get(chosen[0]))))


def _launches(rows: list[str]) -> list[tuple[str, ...]]:
    """Rows share their processes if they need as many, and no variables of their own."""
    groups: dict[object, list[str]] = {}
    for row in rows:
        groups.setdefault(row if row in _VARIABLES else NODES.get(row), []).append(row)
    return list(map(tuple, groups.values()))


def describe_machine() -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "")
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    facts = {
        "cpu": cpu or platform.machine(),
        "cores": str(len(os.sched_getaffinity(0))),
        "memory": f"{memory_bytes / 1e9:.0f} GB",
        "instructions": _native.kernel(),
        "load at the start": f"{os.getloadavg()[0]:.1f}",
        "linux": platform.release().partition("-")[0],
        "python": platform.python_version(),
    }
    with suppress(OSError):  # BBR paces loopback too, which can double the time of a transfer.
        facts["tcp"] = Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip()
    for package in ("torch", "torch_checkpointing", "torchft"):
        with suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts


def _make_folder(root: str) -> str:
    parent = canonical(root)
    if not parent.startswith("/"):
        raise InvalidArgument(
            f"the root must be a folder on this machine, not {parent}. Give a URL as --remote."
        )
    try:
        return tempfile.mkdtemp(prefix="mithril-bench-", dir=parent)
    except OSError as error:
        raise InvalidArgument(
            f"cannot make a folder in {parent}: {error.strerror}. Give a folder that exists and is writable."
        ) from None


def _check_room(settings: BenchSettings, folder: str) -> None:
    states, free_bytes, kind, what = min(
        (_MEMORY_STATES, available_bytes(), OutOfMemory, "memory"),
        (_DISK_STATES, shutil.disk_usage(folder).free, StorageError, f"space in {os.path.dirname(folder)}"),
        key=lambda room: room[1] / room[0],
    )
    if states * settings.size_bytes <= free_bytes:
        return
    fits_bytes = int(_SUGGESTED_SHARE * free_bytes / states)
    size = f"{fits_bytes // 10**6}MB" if fits_bytes >= 10**7 else f"{fits_bytes // 1000}kB"
    cure = f"Give --size {size} or less." if fits_bytes >= LEAST_BYTES * settings.ranks else "Free some."
    raise kind(
        f"the benchmark needs free {what} for {states} times --size, and there is "
        f"{free_bytes / 1e9:.1f} GB. {cure}"
    )


def _no_room_for_parity(settings: BenchSettings) -> str | None:
    needed_bytes = PARITY_NODES * (_NODE_STATES * settings.node_bytes + _NODE_BYTES)
    if needed_bytes <= (free_bytes := available_bytes()):
        return None
    node_bytes = (_SUGGESTED_SHARE * free_bytes / PARITY_NODES - _NODE_BYTES) / _NODE_STATES
    fits_mb = int(PARITY_SHRINKS_BY * node_bytes / 1e6)
    cure = f"Give --size {fits_mb}MB or less, at which rounding to 2 MiB weighs more."
    return (
        f"its {PARITY_NODES} nodes need {needed_bytes / 1e9:.1f} GB of free memory, and there is "
        f"{free_bytes / 1e9:.1f} GB. {cure if fits_mb > 0 else 'Free some.'}"
    )


def _end_agents(sockets: Path) -> None:
    """Only a run that was cut short has any. They would go on writing into the folder."""
    for agent in agents(sockets):
        with suppress(OSError):
            os.kill(agent.pid, signal.SIGKILL)
            await_exit(agent.pid, timeout_s=60)


def _remove_remote(url: str, options: Mapping[str, Any]) -> None:
    store = open_store(url, options)
    store.delete(store.walk(""))
    if url.startswith("/"):
        shutil.rmtree(url, ignore_errors=True)
