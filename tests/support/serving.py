"""Jobs with `serve=True` on loopback, and readers that have none of their Unix sockets."""

import os
import tempfile
from contextlib import contextmanager
from unittest import mock

from mithril_ckpt.restore.served_job import ServedJob
from mithril_ckpt.tiers.root import Root
from tests.support.agents import eventually

ON_LOOPBACK = {"MITHRIL_HOST": "127.0.0.1"}


@contextmanager
def elsewhere():
    """As on another machine, where no agent runs."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, MITHRIL_SOCKET_DIR=folder):
        yield


def served(root, term=(1, 0)):
    """Waits for the record of that epoch and generation, which the agent writes in the background."""
    return eventually(lambda: (job := ServedJob.of(Root.at(root))) and job.term == term and job)


def records_in(root):
    return sorted(str(path.relative_to(root / "epochs")) for path in root.glob("epochs/*/serving-*"))
