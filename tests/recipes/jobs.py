"""Containers made of namespaces, and what `train.py` did in them."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.support.agents import eventually

PROJECT = Path(__file__).parents[2]
RECIPES = PROJECT / "examples" / "schedulers"
TRAIN = Path(__file__).with_name("train.py")
PATIENCE_S = 240
_LAG_S = 3
_COMMITTED = """
import sys
from mithril_ckpt.tiers.root import Root
print([snapshot.step for snapshot in Root.at(sys.argv[1]).committed()])
"""

only_when_long = pytest.mark.skipif(os.environ.get("MITHRIL_LONG") != "1", reason="slow: set MITHRIL_LONG=1")


class Container:
    def __init__(self, process):
        self._process = process

    @property
    def init(self):
        """Its PID 1. When that ends, the kernel kills every other process."""
        (init,) = eventually(psutil.Process(self._process.pid).children)
        return init

    def status(self):
        return self._process.wait(PATIENCE_S)


@contextmanager
def container(command, log):
    unshare = "unshare", "--pid", "--fork", "--mount-proc", "--uts", "--kill-child"
    with open(log, "ab") as output:
        process = subprocess.Popen([*unshare, *map(str, command)], stdout=output, stderr=output)
    try:
        yield Container(process)
    finally:
        if process.poll() is None:
            for init in psutil.Process(process.pid).children():
                init.kill()
        process.wait()
        print(f"--- {log}\n{Path(log).read_text()}")


class Log:
    """The output of two ranks of `train.py`."""

    def __init__(self, path):
        self.path = path

    def said(self, verb):
        """For each rank, what followed the verb each time."""
        text = self.path.read_text() if self.path.exists() else ""
        return [re.findall(rf"rank {rank} {verb} (.*)\n", text) for rank in range(2)]

    def snapshotted(self):
        """The newest step that `save` has returned from on both ranks."""
        return min(max(map(int, steps), default=0) for steps in self.said("saved"))

    def waits(self):
        """How many times `mithril wait` has found something to wait for."""
        return self.path.read_text().count("waiting for the agent")

    def await_training(self):
        eventually(lambda: self.snapshotted() >= 5, PATIENCE_S)


class SlowRoot:
    """A run on S3 that takes none of rank 1's data until `catch_up`, however fast the machine is."""

    def __init__(self, bucket, proxy):
        self.url = f"{bucket.url}/run"
        self.stall = proxy.inject("stall", None, method="PUT", path="/rank-1/")

    def catch_up(self, when=lambda: True):
        """Some seconds after `when` turns true, so that whatever would not wait has gone."""
        eventually(lambda: self.stall.fired and when(), PATIENCE_S)
        time.sleep(_LAG_S)
        self.stall.stop()

    def committed(self):
        # From another process: the S3 client's thread would stay in this test's network.
        listing = subprocess.run([sys.executable, "-c", _COMMITTED, self.url], stdout=subprocess.PIPE)
        return json.loads(listing.stdout)


def assert_lost_nothing(log, tiers):
    """One resume, from the newest snapshot in each rank's tier, to the end of an uninterrupted run."""
    ((first,), (second,)), finished = log.said("resumed"), log.said("finished")
    step = int(first.split()[0])
    assert [first, second] == [f"{step} {tier}" for tier in tiers]
    assert step >= min(int(saved[-4]) for saved in log.said("saved"))  # The last three came after it.
    reference = Log(log.path.with_name("uninterrupted.log"))
    command = "torchrun", "--nproc-per-node=2", TRAIN, "no-root", f"--uninterrupted={step + 3}"
    with container(command, reference.path) as running:
        assert running.status() == 0
    assert finished == reference.said("finished")
