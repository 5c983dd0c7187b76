"""What a reader from outside a job may do at its agents, and what it costs them."""

import os
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from unittest import mock

import msgspec
import pytest
import torch.distributed as dist
import zarr

import mithril_ckpt as mc
from mithril_ckpt.agent import readers
from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.step_news import StepNews
from mithril_ckpt.checkpointer import world_of
from mithril_ckpt.restore.served_job import ServedJob
from mithril_ckpt.tiers import serving
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire import messages as m
from mithril_ckpt.wire.channel import Channel
from tests.support import rules
from tests.support.agents import agent_of, eventually, is_running, kill
from tests.support.commands import files_in, mithril_json
from tests.support.runs import NEVER, flip_bit, open_run, restore_and_check, save_and_wait, save_steps
from tests.support.s3 import SECRET_KEY
from tests.support.serving import elsewhere, records_in, served

RECEIPT = rules.receipt(1)
READS = {m.Survey, m.Open, m.Release, m.ReadManifest, m.NameParts, m.Read, m.AwaitStep, m.GetEvents}


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("MITHRIL_HOST", "127.0.0.1")
    monkeypatch.setenv("MITHRIL_NODE", "a")


def steps_from_elsewhere(root):
    with elsewhere():
        return [step["step"] for step in mithril_json("ls", root) if "memory" in step["tiers"]]


@pytest.mark.parametrize("kind", m.Message.__subclasses__(), ids=lambda kind: kind.__name__)
def test_only_reads_get_past_the_door(kind):
    request = mock.Mock(spec=kind)
    if kind is m.Survey:
        assert readers.as_guest(m.Survey(RECEIPT.run, "memory"), RECEIPT.run).by_agent
    elif kind is m.Open:
        assert readers.as_guest(m.Open(RECEIPT, "memory"), RECEIPT.run).guest
    elif kind in READS:
        assert readers.as_guest(request, RECEIPT.run) is request
    else:
        with pytest.raises(mc.InvalidArgument, match="may only read its run"):
            readers.as_guest(request, RECEIPT.run)


def test_the_token_opens_only_the_readers_port_and_only_for_reading(tmp_path, launch):
    job = launch.job("ab")
    job.call(open_run, tmp_path, serve=True)
    job.call(save_and_wait, [1], "remote")
    spec, far = job[0].call(job_spec), served(tmp_path)
    run, token = spec.claim.run, serving.current(Root.at(tmp_path)).token
    for node, secret in [(spec.nodes[0], token), (far.nodes["a"], spec.secret), (far.nodes["a"], "a guess")]:
        with pytest.raises(ConnectionError):
            Channel.dial(node, secret, 60)

    with closing(far.dial("a", 60)) as channel:
        held = channel.call(m.Survey(run, "memory", of_job=True), m.Surveyed)
        answers = [held, channel.call(m.GetEvents(), m.AgentEvents)]
        answers.append(channel.call(m.AwaitStep(run, None, 0), m.NewestStep))
    assert spec.secret.encode() not in msgspec.json.encode(answers) + b"".join(files_in(tmp_path).values())

    piece = held.holdings.receipts[0]
    for request in [
        m.Fence(0, (0, 1), "a reader says so"),
        m.Push(piece, b""),
        m.Follow(run, (1, 0), "b"),
        m.KeepPrivate(("a", 0), 0, 1, True, {}, []),
        m.Survey("f" * 32, "local"),
        m.Open(msgspec.structs.replace(piece, run="f" * 32), "local"),
    ]:
        with closing(far.dial("a", 60)) as channel:
            with pytest.raises(mc.InvalidArgument, match=f"this {type(request).__name__} is refused"):
                channel.call(request, m.Done)
            with pytest.raises(ConnectionError):
                channel.receive()
    job.call(save_and_wait, [2], "remote")


def job_spec(me):
    return world_of(me.ckpt).job


def test_stopped_readers_keep_out_no_peer_and_no_other_reader_and_hold_no_agent(tmp_path):
    with ExitStack() as stack:
        ckpt = stack.enter_context(mc.Checkpointer(tmp_path, serve=True, slots=2, remote_every=NEVER))
        ckpt.join(dist.HashStore(), replica=0, members=[0], generation=0)  # Which opens the peers' port.
        save_steps(ckpt, [1], size=4_000_000).wait()
        far, spec, pid = served(tmp_path), world_of(ckpt).job, agent_of().pid
        address = far.nodes["a"].host, far.nodes["a"].port
        quietest = stack.enter_context(closing(far.dial("a", 60)))
        for _ in range(readers.MAX_CONNECTIONS):  # Each stops in the middle of its handshake.
            assert stack.enter_context(socket.create_connection(address, 60)).recv(1)
        with pytest.raises(ConnectionError):
            quietest.receive()
        Channel.dial(spec.nodes[0], spec.secret, 60).close()

        reader = stack.enter_context(closing(far.dial("a", 60)))
        (piece,) = reader.call(m.Survey(spec.claim.run, "memory"), m.Surveyed).holdings.receipts
        reader.call(m.Open(piece, "memory"), m.Opened)
        reader.call(m.Read(0, piece.nbytes), m.Bytes)  # And it takes none of them.
        save_steps(ckpt, range(2, 6), size=4_000_000).wait()
        ckpt.close()
        assert not is_running(pid)


def test_a_new_agent_serves_where_the_last_did(tmp_path):
    with mc.Checkpointer(tmp_path, serve=True, remote_every=NEVER) as ckpt:
        save_steps(ckpt, [1]).wait()
        before = served(tmp_path)
        kill(agent_of().pid)
        save_steps(ckpt, [2]).wait()
        before.dial("a", 60).close()
        assert served(tmp_path).nodes == before.nodes and steps_from_elsewhere(tmp_path)[-1] == 2


def test_a_restart_replaces_the_record_and_ends_the_token(tmp_path, launch):
    trainer = launch.process("a")
    trainer.call(open_run, tmp_path, serve=True)
    trainer.call(save_and_wait, [1])
    first = served(tmp_path)
    assert zarr.open_group(tmp_path, mode="r")["epochs/1/serving-0"].attrs["mithril"]["record"]["epoch"] == 1
    trainer.kill()
    assert steps_from_elsewhere(tmp_path) == [1]

    trainer = launch.process("a")
    trainer.call(open_run, tmp_path, serve=True)
    trainer.call(resume_and_save, 2)
    second = served(tmp_path, (2, 0))
    eventually(lambda: records_in(tmp_path) == ["2/serving-0"])
    with pytest.raises(ConnectionError):
        first.dial("a", 60)
    trainer.kill()

    with closing(second.dial("a", 60)) as lingering, mc.Checkpointer(tmp_path) as ckpt:
        restore_and_check(ckpt)
        save_steps(ckpt, [3]).wait()
        with pytest.raises(ConnectionError):
            lingering.call(m.GetEvents(), m.AgentEvents)
        with pytest.raises(ConnectionError):
            second.dial("a", 60)
        eventually(lambda: not records_in(tmp_path))


def resume_and_save(me, step):
    restore_and_check(me.ckpt)
    save_and_wait(me, [step])


def test_the_record_follows_a_replica_group_to_its_next_coordinator(tmp_path, monkeypatch):
    store, ckpts = dist.HashStore(), []
    with ExitStack() as stack:
        for replica, name in enumerate("ab"):
            monkeypatch.setenv("MITHRIL_NODE", name)
            ckpts.append(stack.enter_context(mc.Checkpointer(tmp_path, serve=True, remote_every=NEVER)))
            ckpts[-1].join(store, replica=replica, members=[0, 1], generation=0)
        for handle in [save_steps(ckpt, [1]) for ckpt in ckpts]:
            handle.wait()
        assert list(served(tmp_path).nodes) == ["a", "b"]
        ckpts[0].join(store, replica=None, members=[1], generation=1)
        ckpts[1].join(store, replica=1, members=[1], generation=1)
        save_steps(ckpts[1], [2]).wait()
        assert list(served(tmp_path, (1, 1)).nodes) == ["b"] and steps_from_elsewhere(tmp_path)[-1] == 2
        eventually(lambda: records_in(tmp_path) == ["1/serving-1"])
    assert not records_in(tmp_path)


def test_a_copied_or_damaged_record_leads_nowhere_and_gc_takes_an_old_one(tmp_path):
    root, copy, mount = tmp_path / "run", tmp_path / "copy", tmp_path / "mount"
    with mc.Checkpointer(root, serve=True, remote_every=NEVER) as ckpt:
        save_steps(ckpt, [1]).wait()
        served(root)
        shutil.copytree(root / "epochs", copy / "epochs")
        shutil.copytree(root / "epochs", mount / "epochs", copy_function=os.link)  # As another mount has it.
        assert steps_from_elsewhere(mount) == [1]
        with pytest.warns(mc.CheckpointWarning, match="looks like a copy"):
            assert steps_from_elsewhere(copy) == []
    flip_bit(copy / "epochs/1/serving-0/zarr.json")
    with pytest.warns(mc.CheckpointWarning, match="serving-0/zarr.json is damaged"):
        assert ServedJob.of(Root.at(copy)) is None
    with pytest.warns(mc.CheckpointWarning):
        assert mithril_json("gc", copy)["temporary"] == []
    with mc.Checkpointer(copy) as ckpt:
        ckpt.restore({})
        save_steps(ckpt, [1])
    mithril_json("gc", copy, "--delete", "--grace", 0)
    assert not records_in(copy)


def test_a_record_that_cannot_be_written_holds_up_no_step_and_is_tried_again(tmp_path):
    (in_the_way := tmp_path / "epochs/1/serving-0").parent.mkdir(parents=True)
    in_the_way.touch()
    with mc.Checkpointer(tmp_path, serve=True) as ckpt:
        save_steps(ckpt, [1]).wait("remote")
        assert (
            "cannot find this job"
            in eventually(lambda: mithril_json("status", tmp_path)["last_error"])["message"]
        )
        in_the_way.unlink()
        served(tmp_path)


def test_a_job_on_a_bucket_is_found_and_gives_no_credential_away(s3):
    with mc.Checkpointer(s3.url, storage_options=s3.options, serve=True, remote_every=NEVER) as ckpt:
        save_steps(ckpt, [1]).wait()
        root, run = Root.at(s3.url, s3.options), world_of(ckpt).job.claim.run
        with closing(eventually(lambda: ServedJob.of(root)).dial("a", 60)) as channel:
            events = channel.call(m.GetEvents(), m.AgentEvents)
            newest = channel.call(m.AwaitStep(run, None, 0), m.NewestStep)
        assert events.pages and newest.receipts
        assert SECRET_KEY.encode() not in msgspec.json.encode([events, newest, serving.current(root)])


def test_waiting_followers_wake_only_for_a_step(tmp_path):
    agent = Agent(str(tmp_path), "n0")
    with agent.change():
        agent.begin(rules.job())
    news = StepNews(agent)
    with mock.patch.object(news, "_news", wraps=news._news) as looks, ThreadPoolExecutor() as pool:
        waiting = pool.submit(news.answer, m.AwaitStep(RECEIPT.run, None, 300))
        eventually(lambda: looks.call_count == 2)  # At once, and when the watching thread has begun.
        for step in range(2, 200):
            with agent.change() as ledger:
                ledger.statuses.merge(rules.status(step, "memory"))
        with agent.change():
            agent.tally([(RECEIPT, "memory")])
        assert waiting.result().receipts == [RECEIPT] and looks.call_count == 3
