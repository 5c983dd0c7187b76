"""Losing whole nodes of a job, and seeing where its restore came from."""

import os
import shutil
import signal

from tests.support.agents import agent_of, kill


def lose_nodes(job, names, local_dir=None):
    """The nodes vanish; then the other trainers are killed, as torchrun would."""
    for process in job:
        process.freeze()
    for name in names:
        pid = agent_of(name).pid
        os.kill(pid, signal.SIGSTOP)
        for process in job:
            if process.node == name:
                process.kill()
        kill(pid)
        if local_dir:
            shutil.rmtree(local_dir / name, ignore_errors=True)
    for process in job:
        process.kill()


def from_ram(results, step):
    assert [restored.step for restored in results] == [step] * len(results)
    assert all(restored.bytes_by_tier.keys() <= {"memory", "peer"} for restored in results)
    return [set(restored.bytes_by_tier) for restored in results]
