import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.recipes.jobs import PROJECT, SlowRoot
from tests.support.proxy import FaultyProxy
from tests.support.s3 import moto_server, new_bucket

_CLONE_NEWNET = 0x40000000


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    """The recipes call `torchrun` and `mithril` by name."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(PROJECT))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="module")
def endpoint():
    """An S3 server in a network of loopback only, which this thread and all that it starts are moved to."""
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as home:
        if libc.unshare(_CLONE_NEWNET):
            pytest.skip("this user may not make a network namespace")
        try:
            subprocess.run([sys.executable, "-P", PROJECT / "tests/support/netns.py", "true"], check=True)
            with moto_server() as url:
                yield url
        finally:
            assert libc.setns(home.fileno(), _CLONE_NEWNET) == 0


@pytest.fixture
def root(endpoint, monkeypatch):
    bucket = new_bucket(endpoint)
    with FaultyProxy(endpoint) as proxy:
        for name, value in bucket.through(proxy).env.items():
            monkeypatch.setenv(name, value)
        yield SlowRoot(bucket, proxy)
