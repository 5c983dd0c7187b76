"""Recovery written by hand on `join`, `fence` and `restore(replica=)`, with three replicas in one process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

import mithril_ckpt as mc
from mithril_ckpt.checkpointer import world_of
from mithril_ckpt.restore import pieces
from mithril_ckpt.tiers import peer
from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.wire.messages import Survey
from mithril_ckpt.world import waits
from tests.support.agents import agent_of, freeze, kill
from tests.support.runs import NEVER, committed


def replica_state(replica, step):
    torch.manual_seed(step)
    return {"model": torch.nn.Linear(300, 300), "cursor": 100 * replica + step}


def test_a_spare_takes_a_fenced_replicas_place(tmp_path, monkeypatch):
    store, ckpts = dist.HashStore(), []
    for name in ("a", "b", "c", "spare"):
        monkeypatch.setenv("MITHRIL_NODE", name)
        ckpts.append(mc.Checkpointer(tmp_path, remote_every=NEVER))
    a, b, c, spare = ckpts
    with pytest.raises(mc.InvalidArgument, match="call join"):
        a.fence(1)
    with pytest.raises(mc.InvalidArgument, match="not among the members"):
        a.join(store, replica=3, members=[0, 1, 2], generation=0)
    spare.join(store, replica=None, members=[0, 1, 2], generation=0)
    with pytest.raises(mc.InvalidArgument, match="a spare has nothing to save"):
        spare.save(1, {})
    for replica, ckpt in enumerate((a, b, c)):
        ckpt.join(store, replica=replica, members=[0, 1, 2], generation=0)
        assert ckpt.restore(replica_state(replica, 0)) is None
    for handle in [ckpt.save(1, replica_state(replica, 1)) for replica, ckpt in enumerate((a, b, c))]:
        handle.wait("peer")
    assert a.stats()["bytes_saved"] == pytest.approx(301 * 300 * 4 / 3, rel=0.05)

    unfinished = [a.save(2, replica_state(0, 2)), c.save(2, replica_state(2, 2))]
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(unfinished[0].wait)
        a.fence(1)
        with pytest.raises(mc.SnapshotDropped, match="replica 1 was fenced"):
            waiting.result()
    with pytest.raises(mc.Fenced, match="replica 1 was fenced"):
        b.save(2, replica_state(1, 2))

    spare.join(store, replica=1, members=[0, 1, 2], generation=1)
    state = replica_state(0, 0)
    restored = spare.restore(state, step=1, replica=1)
    assert (state["cursor"], set(restored.bytes_by_tier)) == (101, {"peer"})
    assert torch.equal(state["model"].weight, replica_state(1, 1)["model"].weight)

    a.join(store, replica=0, members=[0, 1, 2], generation=1)
    c.join(store, replica=2, members=[0, 1, 2], generation=1)
    for handle in [ckpt.save(2, replica_state(replica, 2)) for replica, ckpt in enumerate((a, spare, c))]:
        handle.wait()
    with pytest.raises(mc.Fenced):
        b.close()
    with ThreadPoolExecutor() as pool:
        list(pool.map(mc.Checkpointer.close, (a, spare, c)))
    assert committed(tmp_path)[-1] == 2
    assert torch.equal(mc.load(tmp_path)["model"]["weight"], replica_state(0, 2)["model"].weight)


def test_replicas_that_move_to_an_empty_store_keep_their_epoch(tmp_path, monkeypatch):
    store, other, ckpts = dist.HashStore(), dist.HashStore(), []
    for name in ("a", "b", "spare"):
        monkeypatch.setenv("MITHRIL_NODE", name)
        ckpts.append(mc.Checkpointer(tmp_path, remote_every=NEVER))
    a, b, spare = ckpts
    for replica, ckpt in enumerate((a, b)):
        ckpt.join(store, replica=replica, members=[0, 1], generation=0)
    for handle in [ckpt.save(1, replica_state(replica, 1)) for replica, ckpt in enumerate((a, b))]:
        handle.wait("peer")
    a.fence(1)
    b.__exit__(KeyError, KeyError(), None)
    spare.join(store, replica=1, members=[0, 1], generation=1)
    spare.restore(replica_state(0, 0), step=1)

    # The spare has never saved, and it is the first to propose a claim.
    for replica, ckpt in enumerate((spare, a)):
        ckpt.join(other, replica=replica, members=[0, 1], generation=2)
    world_of(spare).go_on_under(world_of(a).written_claim)
    for handle in [ckpt.save(2, replica_state(r, 2), durable=True) for r, ckpt in enumerate((spare, a))]:
        handle.wait()
    assert [(step.epoch, step.step) for step in a.steps()][-1] == (1, 2)
    with ThreadPoolExecutor() as pool:
        list(pool.map(mc.Checkpointer.close, (a, spare)))


@pytest.fixture
def on_node(tmp_path, monkeypatch):
    with ExitStack() as stack:

        def open_on(name):
            monkeypatch.setenv("MITHRIL_NODE", name)
            ckpt = mc.Checkpointer(tmp_path, remote_every=NEVER)
            stack.callback(ckpt.__exit__, KeyError, KeyError(), None)
            return ckpt

        yield open_on


def test_a_reader_that_moves_to_another_store_cannot_write_in_the_groups_epoch(on_node):
    store, writer, reader = dist.HashStore(), on_node("a"), on_node("b")
    writer.join(store, replica=0, members=[0], generation=0)
    reader.join(store, replica=None, members=[0], generation=0)
    writer.save(1, replica_state(0, 1), durable=True).wait()
    reader.restore(replica_state(0, 0), 1, replica=0)
    reader.join(dist.HashStore(), replica=0, members=[0], generation=0)
    with pytest.raises(mc.InvalidArgument, match="already holds checkpoints"):
        reader.save(2, replica_state(7, 7))


def test_a_newcomer_reads_a_peer_copy_when_the_coordinators_answer_leads_nowhere(on_node, monkeypatch):
    store, (a, b, newcomer) = dist.HashStore(), map(on_node, "abn")
    for replica, ckpt in ((0, a), (1, b), (None, newcomer)):
        ckpt.join(store, replica=replica, members=[0, 1], generation=0)
    for handle in [ckpt.save(1, replica_state(replica, 1)) for replica, ckpt in enumerate((a, b))]:
        handle.wait("peer")
    freeze(pid := agent_of("b").pid)  # Or it would store its piece.
    b.__exit__(KeyError, KeyError(), None)
    kill(pid)
    monkeypatch.setattr(
        newcomer._root, "open", refusal := Mock(side_effect=mc.StorageError("the root is down"))
    )
    assert set(newcomer.restore(replica_state(0, 0), 1, replica=2).bytes_by_tier) == {"peer"}
    assert refusal.called


def test_one_nodes_broken_mount_does_not_fail_the_others_first_save(on_node, monkeypatch):
    store, ckpts = dist.HashStore(), [on_node("a"), on_node("b")]
    for replica, ckpt in enumerate(ckpts):
        ckpt.join(store, replica=replica, members=[0, 1], generation=0)
        ckpt.restore(replica_state(replica, 0))
    claiming, waiting, poll = threading.Event(), threading.Event(), waits.poll

    def stale_mount(_):
        claiming.set()
        waiting.wait()
        raise mc.StorageError("a stale mount")

    monkeypatch.setattr(ckpts[1]._root, "claim", stale_mount)
    monkeypatch.setattr(waits, "poll", lambda *args, **kwargs: waiting.set() or poll(*args, **kwargs))
    with ThreadPoolExecutor() as pool:
        sick = pool.submit(ckpts[1].save, 1, replica_state(1, 1))
        claiming.wait()
        assert ckpts[0].save(1, replica_state(0, 1)).step == 1
        assert "stale mount" in str(sick.exception())


def test_one_replica_surveys_for_all_at_a_start_and_a_newcomer_asks_only_the_coordinator(
    tmp_path, monkeypatch
):
    asked, call = [], Channel.call

    def counted(channel, message, kind):
        if isinstance(message, Survey) and not channel.is_local:
            asked.append("coordinator" if message.of_job else message.tier)
        return call(channel, message, kind)

    def start(stack):
        store, ckpts = dist.HashStore(), []
        for replica, name in enumerate("abc"):
            monkeypatch.setenv("MITHRIL_NODE", name)
            ckpts.append(mc.Checkpointer(tmp_path, remote_every=NEVER))
            stack.callback(ckpts[-1].__exit__, KeyError, KeyError(), None)
            ckpts[-1].join(store, replica=replica if replica < 2 else None, members=[0, 1], generation=0)
        return ckpts

    def restore(ckpt, step, replica):
        asked.clear()
        restored = ckpt.restore(state := replica_state(9, 0), step, replica=replica)
        assert torch.equal(state["model"].weight, replica_state(0, restored.step)["model"].weight)
        return state["cursor"], sorted(asked)

    monkeypatch.setattr(Channel, "call", counted)
    with ExitStack() as stack:
        a, b, spare = start(stack)
        for step in (1, 2):
            for handle in [ckpt.save(step, replica_state(r, step)) for r, ckpt in enumerate((a, b))]:
                handle.wait("memory")
        assert restore(spare, 2, replica=2) == (2, ["coordinator"])
        assert "coordinator" not in restore(spare, 2, replica=1)[1]  # Whose node may be what was lost.
        a.fence(1)
        assert "coordinator" not in restore(spare, 2, replica=2)[1]
    with ExitStack() as stack:
        a, b, _ = start(stack)
        assert restore(b, None, replica=1) == (102, ["local", "local", "memory", "memory"])
        assert restore(a, None, replica=0) == (2, [])


def test_a_group_answers_for_fences_and_signals_in_place_of_the_store(tmp_path):
    store, said = dist.HashStore(), {"fenced": False, "stop": False}
    with mc.Checkpointer(tmp_path) as ckpt:
        ckpt.join(store, replica=0, members=[0], generation=1)
        world_of(ckpt).obey(lambda: said["fenced"], lambda: said["stop"])
        ckpt.save(1, {"n": 1})
        assert not world_of(ckpt).replicas.has_recorded_fence()
        store.set("mithril/ckpt/fenced/0", "1")
        keys = store.num_keys()
        ckpt.save(2, {"n": 2})
        assert world_of(ckpt).replicas.has_recorded_fence() and not ckpt.should_stop(2)
        said.update(fenced=True, stop=True)
        assert ckpt.should_stop(3) and store.num_keys() == keys
        with pytest.raises(mc.Fenced):
            ckpt.save(3, {"n": 3})


def test_one_reader_of_many_pieces_holds_few_connections_and_decodes_little(tmp_path, monkeypatch):
    monkeypatch.setattr(peer, "_IDLE_CONNECTIONS", 2)
    store, members, state = dist.HashStore(), range(12), {"shared": mc.Replicated(torch.ones(12 << 18))}
    state["small"] = mc.Replicated({str(number): torch.ones(4) for number in range(20)})
    with ExitStack() as stack:
        ckpts = []
        for replica in members:
            monkeypatch.setenv("MITHRIL_NODE", "b" if replica else "a")
            ckpts.append(mc.Checkpointer(tmp_path, remote_every=NEVER, peers=0, slots=2))
            stack.callback(ckpts[-1].__exit__, KeyError, KeyError(), None)
            ckpts[-1].join(store, replica=replica, members=members, generation=0)
        for handle in [ckpt.save(1, state) for ckpt in ckpts]:
            handle.wait("memory")
        dial, dialled, most = Channel.dial, [], []

        def counted(*args):
            dialled.append(channel := dial(*args))
            most.append(sum(each.socket.fileno() >= 0 for each in dialled))
            return channel

        monkeypatch.setattr(Channel, "dial", counted)
        fitting, decoded = pieces.fitting_manifest, []
        monkeypatch.setattr(
            pieces, "fitting_manifest", lambda *args: decoded.append(fitting(*args)) or decoded[-1]
        )
        state["shared"].value.zero_()
        assert ckpts[0].restore(state, 1).bytes_by_tier["peer"] >= 11 << 20 and state["shared"].value.all()
    assert max(most) <= 2 + 4 < len(members) <= len(dialled)
    # Its own manifest in full, and of each other only the entries that it has bytes of.
    assert len(decoded) == len(members) and sum(len(manifest.entries) for manifest in decoded) <= 21 + 11 + 20
