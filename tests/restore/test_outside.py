"""A process outside the job waits for its steps, and reads them from its agents."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import psutil
import pytest

import mithril_ckpt as mc
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.restore import served_job
from mithril_ckpt.restore.catalog import Catalog
from mithril_ckpt.restore.outside import await_step, outside_sources
from mithril_ckpt.restore.pieces import Pieces
from mithril_ckpt.storage.disk import DiskStore
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire.channel import Channel
from tests.support.agents import agent_of, eventually, freeze, in_agents
from tests.support.rank_calls import save_own
from tests.support.runs import NEVER, close_run, open_run, save_steps
from tests.support.serving import ON_LOOPBACK, elsewhere, records_in, served

FOR_EVER_S = 1e6


def far_sources(root):
    with elsewhere():
        return outside_sources(Root.at(root))


def tiers_read(sources, choice):
    with closing(Pieces(sources, choice)) as pieces:
        for receipt in choice.receipts:
            pieces.read(receipt.rank, (0, receipt.nbytes), lambda window, start: [])
        return set(pieces.bytes_by_tier)


def test_on_the_jobs_machine_a_wait_needs_no_serving_and_asks_the_root_nothing(tmp_path):
    with mc.Checkpointer(tmp_path, remote_every=NEVER) as ckpt, ThreadPoolExecutor() as pool:
        save_steps(ckpt, [1]).wait()
        assert psutil.Process(agent_of().pid).net_connections("inet") == [] == records_in(tmp_path)
        sources = outside_sources(Root.at(tmp_path))
        first = await_step(sources, None, 0).snapshot
        assert first == SnapshotId(1, 0, 1) and await_step(sources, first, 0.01) is None
        with mock.patch.multiple(DiskStore, get=None, walk=None, children=None):
            waiting = pool.submit(await_step, sources, first, FOR_EVER_S)
            save_steps(ckpt, [2])
            assert waiting.result().snapshot.step == 2
            assert tiers_read(sources, waiting.result()) == {"memory"}
        waiting = pool.submit(await_step, sources, waiting.result().snapshot, FOR_EVER_S)
        ckpt.close()
        assert waiting.result() is None


def test_a_served_job_is_followed_from_elsewhere_through_a_rollback(tmp_path, launch):
    job = launch.job("abb", **ON_LOOPBACK)
    job.call(open_run, tmp_path, serve=True, remote_every=NEVER)
    job.call(save_own, [1], "peer")
    served(tmp_path)
    sources = far_sources(tmp_path)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(await_step, sources, SnapshotId(1, 0, 1), FOR_EVER_S)
        job.call(save_own, [2], "peer")
        choice = waiting.result()
    assert choice.holders == [[("memory", node)] for node in "abb"] and choice.snapshot.step == 2
    assert tiers_read(sources, choice) == {"peer"}

    job.call(go_back_to, 2)
    job.call(save_own, [3], "peer")
    served(tmp_path, (2, 0))
    assert await_step(sources, choice.snapshot, FOR_EVER_S) is None  # They know of the last epoch's nodes.
    assert await_step(far_sources(tmp_path), choice.snapshot, 0).snapshot == SnapshotId(2, 0, 3)
    eventually(lambda: records_in(tmp_path) == ["2/serving-0"])
    job.call(close_run)
    assert records_in(tmp_path) == [] and await_step(far_sources(tmp_path), None, FOR_EVER_S) is None


def go_back_to(me, step):
    me.ckpt.restore({"weights": None}, step)


def test_an_address_that_stays_silent_is_waited_for_once(tmp_path, monkeypatch):
    monkeypatch.setenv("MITHRIL_HOST", "127.0.0.1")
    with mc.Checkpointer(tmp_path, serve=True, remote_every=NEVER) as ckpt:
        save_steps(ckpt, [1]).wait()
        served(tmp_path)
        freeze(pid := agent_of().pid)
        try:
            with (
                mock.patch.object(served_job, "PATIENCE_S", 0.3),
                mock.patch.object(Channel, "dial", wraps=Channel.dial) as dial,
            ):
                assert Catalog.survey(far_sources(tmp_path)).restorable() == []
                assert await_step(far_sources(tmp_path), None, FOR_EVER_S) is None
        finally:
            os.kill(pid, signal.SIGCONT)
        assert [call.args[2] for call in dial.call_args_list] == [0.3, served_job._BRIEF_PATIENCE_S]
        eventually(lambda: Catalog.survey(far_sources(tmp_path)).restorable())


_EARLIER_RELEASE_DOUBLE = """
import sys
if "mithril_ckpt.agent" in sys.orig_argv:
    from typing import Union
    import msgspec
    from mithril_ckpt.wire import channel, messages
    messages.ABILITY = 1
    known = [kind for kind in messages.Message.__subclasses__() if kind is not messages.AwaitStep]
    channel._decoder = msgspec.msgpack.Decoder(Union[tuple(known)])
"""


def test_an_agent_of_an_earlier_release_is_surveyed_but_cannot_serve(tmp_path, monkeypatch):
    in_agents(monkeypatch, tmp_path, _EARLIER_RELEASE_DOUBLE)
    monkeypatch.setenv("MITHRIL_HOST", "127.0.0.1")
    with mc.Checkpointer(root := tmp_path / "run", remote_every=NEVER) as ckpt:
        save_steps(ckpt, [1]).wait()
        assert await_step(sources := outside_sources(Root.at(root)), None, FOR_EVER_S) is None
        assert Catalog.survey(sources).restorable() == [SnapshotId(1, 0, 1)]
        with (
            mc.Checkpointer(root, serve=True) as other,
            pytest.raises(mc.InvalidArgument, match="newer agent"),
        ):
            save_steps(other, [2])
