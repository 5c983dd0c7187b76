"""The processes that need no torch: the real agent, the wiretap and the yardstick."""

import json
import os
import time
from collections import Counter
from contextlib import suppress

from benchmarks.rig.wiretap import Wiretap
from mithril_ckpt.agent import daemon  # noqa: F401  Before the fork, so that all agents share it.
from mithril_ckpt.cli import agents

# Below the ports that the kernel hands out, so that any other store is one that a replica serves itself.
STORE_PORTS, LAUNCHER_PORTS = range(1024, 2000), range(2000, 4000)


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


def yardstick(line):
    """Does the same small job again and again. Its CPU time shows how slow the machine is just then."""
    laps = Counter()
    line.read_counts = lambda: dict(laps)
    line.tell("ready")
    while True:
        time.sleep(0.02)
        started_ns = time.thread_time_ns()
        for number in range(8):
            json.loads(json.dumps({str(key): [number, os.stat("/").st_size] for key in range(4)}))
        laps.update({"ns": time.thread_time_ns() - started_ns, "laps": 1})
