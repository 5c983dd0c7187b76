"""The processes that need no torch: the real agent, and the wiretap."""

import os
from contextlib import suppress

from benchmarks.rig.wiretap import Wiretap
from mithril_ckpt.agent import daemon  # noqa: F401  Before the fork, so that all agents share it.
from mithril_ckpt.cli import agents

# Below the ports that the kernel hands out, so that any other store is one that a replica serves itself.
STORE_PORTS, LAUNCHER_PORTS = range(1024, 2000), range(2000, 32768)


def warm_up():
    pass


def agent(line, root):
    line.count_root_requests()
    line.tell("ready")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    agents.agent(root)


def wiretap(line, blocks):
    def name_store(port):
        return (
            "store"
            if port in STORE_PORTS
            else "launcher store"
            if port in LAUNCHER_PORTS
            else "replica store"
        )

    with suppress(PermissionError):  # It must keep up with thousands of threads.
        os.nice(-20)
    tap = Wiretap(name_store, blocks)
    line.read_counts = tap.read
    line.tell("ready")
    tap.run()
