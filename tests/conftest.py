"""Every test gets its own socket folder, and must leave no agent running in it."""

import gc
import logging
import os
import signal
import subprocess

import pytest

from tests.support import slow_disks
from tests.support.agents import kill_agents

pytest_plugins = ["tests.support.processes", "tests.support.frameworks", "tests.support.s3"]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes looks for kernels there when it is imported.
# A shell starts a background job with SIGINT ignored, and the tests and their processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
slow_disks.never_warn_of_them()


def pytest_collection_finish():
    gc.freeze()  # Or each collection of garbage would walk through every framework that the tests import.


@pytest.fixture(scope="session", autouse=True)
def _sockets_of_wider_fixtures(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("sockets")
        patch.setenv("MITHRIL_SOCKET_DIR", str(folder))
        yield
        kill_agents(folder)


@pytest.fixture(autouse=True)
def sockets(tmp_path_factory, monkeypatch):
    """Agents that outlive a crashed trainer on purpose are ended here."""
    folder = tmp_path_factory.mktemp("sockets")
    monkeypatch.setenv("MITHRIL_SOCKET_DIR", str(folder))
    yield folder
    kill_agents(folder)


@pytest.fixture(autouse=True)
def _sigterm_is_not_left_ignored():
    """Later tests' processes would inherit that, and hang far from the cause."""
    yield
    if signal.getsignal(signal.SIGTERM) == signal.SIG_IGN:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        pytest.fail("the test left SIGTERM ignored")


@pytest.fixture(autouse=True)
def _our_loggers_are_not_left_quiet():
    """A later test that reads the log would fail, but only if it ran in the same process."""
    yield
    ours = [logging.getLogger(name) for name in logging.root.manager.loggerDict if "mithril_ckpt" in name]
    quiet = [logger for logger in ours if not logger.isEnabledFor(logging.WARNING)]
    for logger in quiet:
        logger.setLevel(logging.NOTSET)
    assert not quiet, "the test left these loggers quiet"


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 3 MiB."""
    folder = tmp_path / "disk"
    folder.mkdir()
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", folder]).returncode:
        pytest.skip("mounting a small file system needs root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)
