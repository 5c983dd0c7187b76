"""An agent refuses what is not its job's, and goes on serving."""

import socket
import struct
from contextlib import ExitStack, closing

import msgspec
import psutil
import pytest

import mithril_ckpt as mc
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire import messages as m
from mithril_ckpt.wire.channel import Channel
from tests.support.agents import agent_of
from tests.support.rank_calls import restore_own, save_own
from tests.support.runs import NEVER, close_run, open_run, restore_and_check, save_steps


def roster(me):
    return me.ckpt._world._roster


def hangs_up(sock):
    try:
        while sock.recv(4096):
            pass
    except ConnectionResetError:
        pass
    return True


def test_strangers_other_runs_older_epochs_and_malformed_frames(tmp_path, launch):
    job = launch.job("ab")
    job.call(open_run, tmp_path)
    job.call(save_own, [1], "peer")
    job.call(restore_own)
    job.call(save_own, [2], "peer")
    known = job[0].call(roster)
    node, before = known.nodes[0], agent_of("a")
    listening = [c.laddr for c in psutil.Process(before.pid).net_connections("inet") if c.status == "LISTEN"]
    assert listening == [("127.0.0.1", node.port)]

    with pytest.raises(ConnectionError):
        Channel.dial(node, "a guess", 10)
    for junk in (b"GET / HTTP/1.1\r\n\r\n", struct.pack("<4sHI", b"MTHR", 1, 1 << 30)):
        with socket.create_connection((node.host, node.port), 10) as sock:
            sock.sendall(junk)
            assert hangs_up(sock)
    for frame in (struct.pack("<4sHI", b"MTHR", 1, 3) + b"\xc1\xc1\xc1", None):
        with closing(Channel.dial(node, known.secret, 10)) as channel:
            channel.socket.sendall(frame) if frame else channel.send(m.Attach(None))
            assert hangs_up(channel.socket)

    run = Root.at(tmp_path).claim_of(2).run
    with closing(Channel.dial(node, known.secret, 10)) as channel:
        receipt = max(
            channel.call(m.Survey(run, "memory"), m.Surveyed).holdings.receipts, key=lambda r: r.snapshot
        )
        channel.call(m.Open(receipt, "memory"), m.Opened)
        manifest = channel.call(m.ReadManifest(), m.ManifestBytes).data
        with pytest.raises(mc.InvalidArgument, match="not inside the image"):
            channel.call(m.Read(0, 1 << 40), m.Bytes)
        older = msgspec.structs.replace(receipt, snapshot=SnapshotId(1, 0, 9))
        foreign = msgspec.structs.replace(receipt, run="0" * 32)
        for request, error, cause in [
            (m.Push(older, manifest), mc.Fenced, "newer epoch"),
            (m.Follow(run, (1, 0), "b"), mc.Fenced, "newer epoch"),
            (m.Push(foreign, manifest), mc.Timeout, "not part of this job"),
            (m.Push(foreign, manifest, repair=True), mc.Fenced, "another run"),
            (m.Push(receipt, manifest + b" "), mc.Damaged, "checksum"),
        ]:
            with pytest.raises(error, match=cause):
                channel.call(request, m.Ready)

    job.call(save_own, [3], "peer")
    assert [restored.step for restored in job.call(restore_own)] == [3, 3]
    assert agent_of("a").pid == before.pid
    job.call(close_run)


def test_an_agent_that_is_out_of_threads_turns_callers_away_and_keeps_its_slots(tmp_path):
    with mc.Checkpointer(tmp_path, remote_every=NEVER) as ckpt, ExitStack() as callers:
        save_steps(ckpt, [1]).wait()
        address, agent = ckpt._session.address, psutil.Process(agent_of().pid)

        def call():
            callers.enter_context(closing(address.connect())).call(m.Survey("0" * 32, "memory"), m.Surveyed)

        for _ in range(20):  # These use up the stacks of threads that have ended.
            call()
        limits = agent.rlimit(psutil.RLIMIT_AS)
        agent.rlimit(psutil.RLIMIT_AS, (agent.memory_info().vms + (1 << 20), limits[1]))  # Less than a stack.
        with pytest.raises(ConnectionError):
            call()
        agent.rlimit(psutil.RLIMIT_AS, limits)
        assert "cannot serve a connection" in address.log_tail()
        assert restore_and_check(ckpt).bytes_by_tier.keys() == {"memory"} and agent_of().pid == agent.pid

        agent.kill()
        save_steps(ckpt, [2]).wait()
        assert agent_of().pid != agent.pid and "cannot serve a connection" in address.log_tail()
