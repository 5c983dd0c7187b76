"""Starting, finding, waiting for and ending the agents of a test."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from mithril_ckpt.wire import local_agents


def eventually(condition, timeout_s=60):
    """The first true value of `condition`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s"
        time.sleep(0.01)
    return value


def is_running(pid):
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def send(pids, number):
    """Signal those of this test's processes that are still there."""
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def kill(pid, number=signal.SIGKILL):
    """Signal a process that this test started, and wait until it is gone."""
    send([pid], number)
    eventually(lambda: not is_running(pid))


def freeze(pid):
    """SIGSTOP a process that this test started. Its threads run on for a moment, so wait for them all."""

    def is_still():
        with suppress(OSError):  # A thread has just ended.
            states = (
                path.read_bytes().rpartition(b") ")[2] for path in Path(f"/proc/{pid}/task").glob("*/stat")
            )
            return all(state.startswith(b"T") for state in states)

    os.kill(pid, signal.SIGSTOP)
    eventually(is_still)


def agent_of(node=None):
    """The one agent in this test's socket folder, or that of the named node."""
    (agent,) = eventually(lambda: [a for a in local_agents.agents() if node in (None, a.node)])
    return agent


@contextmanager
def sidecar(root):
    """`mithril agent ROOT`, killed at the end of the block."""
    command = [sys.executable, "-m", "mithril_ckpt", "agent", str(root)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def kill_agents(folder=None):
    """Those in the test's own socket folder."""
    for agent in local_agents.agents(folder):
        kill(agent.pid)


def in_agents(monkeypatch, folder, code):
    """Have agents that this process starts run `code` first. They take our `sys.path`."""
    (folder / "site").mkdir()
    (folder / "site" / "sitecustomize.py").write_text(code)
    monkeypatch.syspath_prepend(folder / "site")


_STALLED_ROOT_DOUBLE = """
import sys
if "mithril_ckpt.agent" in sys.orig_argv:
    import os, pathlib, time
    from mithril_ckpt.format import paths
    from mithril_ckpt.storage.disk import DiskStore

    def stage(store, key, data, real=DiskStore.stage, gates=pathlib.Path({gates!r})):
        gate = gates / str(paths.parse_rank(key.split("/")[2]))
        while store.url == {root!r} and gate.exists():
            (gates / f"{{gate.name}}-{{os.getpid()}}").touch()
            time.sleep(0.01)
        real(store, key, data)

    DiskStore.stage = stage
"""


class StalledRootDouble:
    """Has the agents that start from now on stand still when they upload a chunk of certain ranks.

    They run the code in `also` as well.
    """

    def __init__(self, monkeypatch, folder, root, also=""):
        self._gates = folder / "gates"
        self._gates.mkdir()
        code = _STALLED_ROOT_DOUBLE.format(gates=str(self._gates), root=str(root))
        in_agents(monkeypatch, folder, code + also)

    def stall(self, *ranks):
        for rank in ranks:
            (self._gates / str(rank)).touch()

    def resume(self, *ranks):
        for rank in ranks:
            (self._gates / str(rank)).unlink()

    def has_stalled(self, rank, node=None):
        return (self._gates / f"{rank}-{agent_of(node).pid}").exists()
