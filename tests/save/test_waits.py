"""A wait that names no tier means every tier that the step is bound for."""

import itertools
import re
import signal
from datetime import timedelta

import pytest

import mithril_ckpt as mc
from mithril_ckpt.wire.messages import SnapshotStatus
from tests.support.agents import eventually
from tests.support.proxy import FaultyProxy
from tests.support.rank_calls import save_own
from tests.support.runs import close_run, committed, local_folder, open_run, save_steps

pytestmark = pytest.mark.filterwarnings("ignore:the local tier of node")


@pytest.fixture
def blocked(tmp_path):
    """A file where the local tier needs a folder."""
    (tmp_path / "disk").touch()
    return tmp_path / "disk"


def test_a_step_that_is_in_the_root_but_not_on_the_disk_is_not_done(tmp_path, blocked):
    with mc.Checkpointer(tmp_path / "run", local_dir=blocked / "local") as ckpt:
        handle = save_steps(ckpt, [1])
        handle.wait("remote")
        assert not handle.done()
        with pytest.raises((mc.Timeout, mc.StorageError), match="local tier"):
            handle.wait(timeout=0.05)
        blocked.unlink()
        handle.wait()
        assert handle.done() and committed(local_folder(blocked / "local")) == [1]


def test_a_timed_local_tier_may_give_a_steps_turn_to_a_newer_one(tmp_path, blocked):
    every = dict.fromkeys(("local_every", "remote_every"), timedelta(microseconds=1))
    with mc.Checkpointer(tmp_path / "run", local_dir=blocked / "local", **every) as ckpt:
        first, steps = save_steps(ckpt, [1]), itertools.count(2)
        first.wait("remote")
        assert not first.done()
        eventually(lambda: save_steps(ckpt, [next(steps)]) and first.done())
        first.wait()
        with pytest.raises(mc.SnapshotDropped, match="a newer step took its turn"):
            first.wait("local")
        blocked.unlink()
        # Reports of earlier attempts may still be on their way, and `close` would take them for new ones.
        eventually(lambda: not ckpt._session.health.faults)


def is_done(me):
    return me.handle.done()


def hear_that_the_copy_was_overtaken(me):
    """What an agent says when it finds a newer step on the peers, as it may after a restart."""
    snapshot = me.handle._tracked.status.snapshot
    me.ckpt._session.learn(SnapshotStatus(snapshot, failed=frozenset({"peer"}), reason="overtaken"))


def wait(me, tier=None):
    me.handle.wait(tier)


def test_the_peer_copy_is_awaited_unless_it_was_overtaken(tmp_path, launch):
    job = launch.job("ab")
    job.call(open_run, tmp_path, peer_bytes_per_s=1000)
    job.call(save_own, [1], "remote", 2_000_000)
    assert job.call(is_done) == [False, False]
    job[0].call(hear_that_the_copy_was_overtaken)
    job.call(wait)
    with pytest.raises(mc.SnapshotDropped, match="peer tier: overtaken"):
        job[1].call(wait, "peer")
    job.call(close_run)


def save_until_stopped(me, steps):
    for step in steps:
        if step == steps[-1]:
            signal.raise_signal(signal.SIGTERM)
        save_steps(me.ckpt, [step]).wait("memory")
        if me.ckpt.should_stop(step):
            me.ckpt._session.ping()  # The agent has heard.
            return step


def test_the_step_that_a_preempted_job_stops_at_is_uploaded_before_its_backlog(tmp_path, launch, s3):
    with FaultyProxy(s3.endpoint) as proxy:
        trainer, options = launch.process(), s3.through(proxy).options
        trainer.call(open_run, f"{s3.url}/run", local_dir=tmp_path, storage_options=options, keep=None)
        stall = proxy.inject("stall", None, method="PUT", path="/rank-0/")
        assert trainer.call(save_until_stopped, range(1, 5)) == 4
        eventually(lambda: stall.fired)
        stall.stop()
        trainer.call(close_run)
        receipts = [
            re.search(r"-s(\d+)/rank-0/zarr.json", r.path) for r in proxy.requests if r.method == "PUT"
        ]
    order = [int(found[1]) for found in receipts if found]
    assert [step for step in order if step != 1] == [4, 3, 2]  # The first was under way.
