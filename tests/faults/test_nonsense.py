"""Well-formed messages that make no sense: an agent refuses them, and goes on serving."""

import os
import random
import secrets
import socket
import struct
from contextlib import closing, suppress

import msgspec
import psutil
import pytest
from msgspec.structs import replace

import mithril_ckpt as mc
from mithril_ckpt._native import memory_file
from mithril_ckpt.format import events, paths, records
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.save.agent_session import AgentSession
from mithril_ckpt.wire import messages as m
from mithril_ckpt.wire.channel import VERSION
from mithril_ckpt.wire.local_agents import Address
from tests.faults.mutations import with_one_field_changed
from tests.faults.trainer import LONG, SEED
from tests.support.agents import agent_of, eventually
from tests.support.runs import assert_holds, save_steps
from tests.support.saved_images import piece, place_of

pytestmark = pytest.mark.long
LOOPBACK = "127.0.0.1"


class Target:
    """An agent that this test started. Every address and path in a message is one that the test owns."""

    def __init__(self, folder, closed_port):
        self.folder, self.root, self.closed_port = folder, folder / "run", closed_port
        self.address = Address.of(str(self.root), "a")
        self.keeper = AgentSession.open(self.address, None, 60)
        self.process = psutil.Process(agent_of().pid)
        self.piece = piece({"x": 1}, place_of(0, 2))
        self.choices = {
            "host": [LOOPBACK, "é..b"],  # The second cannot be encoded, so nothing looks it up.
            "port": [closed_port],
            "nbytes": [-1, 0, 1, 1 << 62, (1 << 64) - 1],  # No large size that it could really grant.
            "local_dir": [None, f"{folder}/local/\0", f"{folder}/local/{'x' * 300}"],
            "storage_options": [{"client_kwargs": 5}, {"x": b"bytes"}],
        }

    def conversations(self):
        """Right ones, about a new run. The first is a trainer's; the others happen while it is attached."""
        run, snapshot = secrets.token_hex(16), SnapshotId(1, 0, 1)
        claim = records.Claim(run, 1, "token", SnapshotId(0, 0, 0))
        receipt, manifest = replace(self.piece[0], run=run), self.piece[2]
        theirs = replace(receipt, rank=1)
        nodes = tuple(m.Node(name, "", LOOPBACK, self.closed_port, (rank,)) for rank, name in enumerate("ab"))
        settings = m.AgentSettings({}, f"{self.folder}/local", 1, 2, 1, 1e9, 5.0, 5.0)
        status = m.SnapshotStatus(
            snapshot, frozenset(m.TIERS), frozenset({"memory"}), frozenset({"peer"}), "why"
        )
        fault, lag = m.TierFault("local", "b", "text", True, 1, 1.0), m.Lag(snapshot, "peer", (1,), 1)
        held = m.HeldPiece(receipt, manifest, 1)
        mark, lost = events.Mark(1, 1.0, 0.5), events.ReplicaFault(1, 1.0, "why")
        return claim, [
            [
                m.Attach(settings.local_dir),
                m.Listen(LOOPBACK, 0, "secret"),
                m.Begin(
                    m.JobSpec(claim, 0, nodes, "secret", settings, (snapshot,)), 0, [status], [held], 1, []
                ),
                m.Reserve(2, 2 << 20, 0),
                m.Filled(m.SnapshotStatus(snapshot, frozenset(m.TIERS)), held),
                m.StatusChanged(status),
                m.Repair([(receipt, nodes[1])], "secret", 1e9),
                m.OpenLog(claim, events.Start(1.0, 1.0, snapshot), 30.0, {}),
                m.LogEntry(mark, lost, 2.0),
                m.LogExit("closed", "detail", 1.0),
                m.Ping(),
            ],
            [m.Survey(run, "local"), m.Open(receipt, "memory"), m.ReadManifest(), m.Read(0, 4096)],
            [m.Describe(), m.GetEvents((1, 0)), m.WatchTrainer("token", 0.5), m.Fence(0, (0,), "why")],
            [m.Push(theirs, manifest)],
            [m.Push(theirs, manifest, True)],
            [
                m.Follow(run, (1, 0), "b"),
                m.Report([status], [(theirs, "memory")], m.JobHealth(1, (fault,), (lag,), claim), 1),
            ],
        ]

    def say(self, messages, descriptors=()):
        """Send plain data, then read until the agent hangs up. Returns its refusals."""
        refusals = []
        with closing(self.address.connect(20)) as channel, suppress(ConnectionError):
            for message in messages:
                body = msgspec.msgpack.encode(message)
                frame = struct.pack("<4sHI", b"MTHR", VERSION, len(body)) + body
                socket.send_fds(channel.socket, [frame], descriptors, socket.MSG_NOSIGNAL)
            channel.socket.shutdown(socket.SHUT_WR)
            while True:
                refusals += [reply] if isinstance(reply := channel.receive(), m.Failure) else []
        return refusals

    def play(self, which, index, change):
        """One conversation, with `change` applied to one of its messages."""
        claim, conversations = self.conversations()
        path = self.root / paths.claim(1)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(records.encode_group(claim))
        messages = list(map(plain, conversations[which]))
        messages[index] = change(messages[index])
        with closing(self.address.connect(20)) as trainer:
            if which:
                for message in conversations[0][:4]:
                    trainer.send(message)
                while getattr(trainer.receive(), "granted", None) is None:
                    continue
                trainer.send(conversations[0][4])
                trainer.send(m.Ping())
                while not isinstance(trainer.receive(), m.Done):
                    continue
            self.say(messages)

    def assert_well(self):
        self.keeper.ping()
        assert self.keeper.restarts == 0, "the agent died"
        assert "Traceback" not in self.address.stem.with_suffix(".log").read_text()

    def assert_serves_a_real_job(self):
        self.assert_well()
        eventually(lambda: agent_of().trainers == 1)
        self.root.mkdir(exist_ok=True)
        self.root.rename(self.folder / "old")
        with mc.Checkpointer(self.root, timeout=60) as ckpt:
            save_steps(ckpt, [1, 2, 3, 4]).wait()
            assert agent_of().pid == self.process.pid and agent_of().held_bytes < 64 << 20
        assert_holds(mc.load(self.root), 4)
        eventually(lambda: self.process.num_fds() < 40 and self.process.num_threads() < 40)
        assert {path.name for path in self.folder.iterdir()} <= {"run", "old", "local"}


def plain(message):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message))


@pytest.fixture
def target(tmp_path, monkeypatch):
    monkeypatch.setenv("MITHRIL_NODE", "a")
    with socket.socket() as closed:
        closed.bind((LOOPBACK, 0))
        target = Target(tmp_path, closed.getsockname()[1])
        yield target
        target.keeper.detach()


def cases(target):
    for which, conversation in enumerate(target.conversations()[1]):
        for index, message in enumerate(conversation):
            for number, (told, _) in enumerate(with_one_field_changed(plain(message), target.choices)):

                def change(fresh, number=number):
                    return list(with_one_field_changed(fresh, target.choices))[number][1]

                yield f"{type(message).__name__}{told}", (which, index, change)


# The short run always tries these: without their checks, they end the agent or have it allocate for ever.
ALWAYS = (
    *("Begin.job.nodes=[]", "Begin.job.nodes twice", "Begin.job.nodes[0].name='x'", "Listen.host='é..b'"),
    *("Repair.orders[0][1].host='é..b'", "Reserve.count=2147483648", "Reserve.nbytes=0"),
    "Filled.piece.receipt.geometry.image_bytes=2147483648",
)


def test_one_wrong_field_in_any_message(target, record_property):
    every = dict(cases(target))
    names = list(every) if LONG else [*ALWAYS, *random.Random(SEED).sample(list(every), 100)]
    for name in names:
        print(name)
        target.play(*every[name])
        target.assert_well()
    record_property("messages", len(names))
    target.assert_serves_a_real_job()


def test_messages_out_of_turn_and_wrong_descriptors(target):
    _, conversations = target.conversations()
    attach, _, begin, *_ = conversations[0]
    for message in (message for conversation in conversations[:3] for message in conversation):
        target.say([plain(message)])
        target.say([attach, plain(message), plain(message)])
        target.assert_well()
    read_end, write_end = os.pipe()
    empty = memory_file("empty", 0)
    for descriptors in ([], [read_end], [empty], [empty] * 100):
        assert target.say([m.ShareLifeline("token")], descriptors)
        target.say([attach, begin], descriptors)
        target.assert_well()
    for descriptor in (read_end, write_end, empty):
        os.close(descriptor)
    target.assert_serves_a_real_job()
