"""The CPU time that one recovery of a replica group costs the agent that coordinates it, at full size.

    python benchmarks/coordinator.py [--ranks 2048 16384] [--samples 5]

The agent is the real one, with a folder as its root. Another process plays stand-ins for all other nodes,
each over a TCP connection of its own. A recovery is a new generation: every node dials again and reports the
survivors' snapshot in three tiers, a spare asks where that is, and the snapshot before it is deleted.
"""

import argparse
import multiprocessing
import os
import select
import shutil
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from msgspec import msgpack

from mithril_ckpt.agent.daemon import Daemon
from mithril_ckpt.format import paths
from mithril_ckpt.format.pieces import Receipt, SnapshotId, geometry_for
from mithril_ckpt.format.records import Claim
from mithril_ckpt.restore.catalog import ask_coordinator
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire import messages as m
from mithril_ckpt.wire.agent_listener import Listener
from mithril_ckpt.wire.channel import Channel, raise_descriptor_limit
from mithril_ckpt.wire.local_agents import Address

CLAIM, SECRET = Claim("0" * 32, 1, "token", None), "secret"
NODE_RANKS, REPORTS_A_TIER = 8, 2  # With its answers, a node sends as many reports as in the rig.
TIERS = ("memory", "peer", "remote")
PATIENCE_S = 120


def arrivals(snapshot, ranks, world, tier):
    geometry = geometry_for(1 << 30, 256 << 10)
    return [(Receipt(CLAIM.run, snapshot, rank, world, geometry, 99_999, rank, 1, 0), tier) for rank in ranks]


class StandInNode:
    def __init__(self, job, node, root):
        self._job, self._node, self._root = job, node, root
        self._seen, self._deleted, self._complete = 0, 0, set()
        self.channel = Channel.dial(job.nodes[0], SECRET, PATIENCE_S)
        self.channel.call(m.Follow(CLAIM.run, job.term, node.name), m.Done)

    def report(self, snapshot, tier, turn):
        world, status = len(self._job.nodes) * NODE_RANKS, m.SnapshotStatus(snapshot, frozenset({"remote"}))
        new = arrivals(snapshot, self._node.ranks[turn::REPORTS_A_TIER], world, tier)
        self.channel.send(m.Report([status], new, seen=self._seen, deleted=self._deleted))

    def await_complete(self, snapshot, tier):
        while (snapshot, tier) not in self._complete:
            self.hear()

    def hear(self):
        news = self.channel.expect(m.Announce)
        self._complete |= {(status.snapshot, tier) for status in news.statuses for tier in status.complete}
        for snapshot, ranks in news.delete:
            for rank in ranks:
                shutil.rmtree(Path(self._root, paths.piece_folder(snapshot, rank)))
        self._seen, self._deleted = news.version, self._deleted + bool(news.delete)
        self.channel.send(m.Report(seen=self._seen, deleted=self._deleted))


def play_nodes(line, root):
    """Each generation as the agent's process announces it, until that has gone."""
    nodes = []
    with suppress(EOFError):
        while job := msgpack.decode(line.recv_bytes(), type=m.JobSpec):
            snapshot = SnapshotId(*job.term, job.generation)
            for node in nodes:
                node.channel.close()
            nodes = [StandInNode(job, node, root) for node in job.nodes[1:]]
            for rank in range(len(job.nodes) * NODE_RANKS):
                (folder := Path(root, paths.piece_folder(snapshot, rank))).mkdir(parents=True)
                (folder / paths.NODE).write_text("{}")
            for tier in TIERS:
                for turn in range(REPORTS_A_TIER):
                    for node in nodes:
                        node.report(snapshot, tier, turn)
                for node in nodes:
                    node.await_complete(snapshot, tier)
            assert ask_coordinator(job.nodes[0], SECRET, CLAIM, snapshot.step)
            await_pruning(nodes, Root.at(root), snapshot)
            line.send_bytes(b"")


def await_pruning(nodes, root, kept):
    ready, by_descriptor = select.poll(), {node.channel.socket.fileno(): node for node in nodes}
    for descriptor in by_descriptor:
        ready.register(descriptor, select.POLLIN)
    while list(root.started()) != [kept]:
        for descriptor, _ in ready.poll(10):
            by_descriptor[descriptor].hear()


def _coordinate(world, samples, folder):
    """CPU seconds of each recovery but the first, which has no links to close and no step to delete."""
    raise_descriptor_limit()
    os.environ["MITHRIL_SOCKET_DIR"] = f"{folder}/sockets"
    root = Root.at(url := f"{folder}/root")
    root.claim(CLAIM)
    line, theirs = multiprocessing.Pipe()
    if not os.fork():
        line.close()
        play_nodes(theirs, url)
        os._exit(0)
    theirs.close()
    daemon = Daemon(Listener.take(Address.of(url, "node-0")), resident=True)
    agent, port = daemon.agent, daemon.listeners.listen(m.Listen("127.0.0.1", 0, SECRET))
    nodes = tuple(
        m.Node(f"node-{first}", host="127.0.0.1", port=port, ranks=tuple(range(first, first + NODE_RANKS)))
        for first in range(0, world, NODE_RANKS)
    )
    spent_s = []
    for generation in range(1, samples + 2):
        sent = msgpack.encode(m.JobSpec(CLAIM, generation, nodes, SECRET, m.AgentSettings(keep=1, peers=1)))
        started_s = time.process_time()
        with agent.change():
            agent.begin(job := msgpack.decode(sent, type=m.JobSpec))
            for tier in TIERS:
                agent.tally(arrivals(SnapshotId(*job.term, generation), nodes[0].ranks, world, tier))
        line.send_bytes(sent)
        line.recv_bytes()
        spent_s.append(time.process_time() - started_s)
    line.close()
    os.wait()
    return spent_s[1:]


def measure(world, samples=5):
    """In a process of its own, since an agent's threads end only with that."""
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_coordinate, (world, samples, folder))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--ranks", type=int, nargs="+", default=[2048, 16_384], help="multiples of 8, from 16"
    )
    parser.add_argument("--samples", type=int, default=5)
    arguments = parser.parse_args()
    print(f"{'ranks':>8}{'median':>9}{'least':>9}{'most':>9}  CPU ms")
    for world in arguments.ranks:
        spent_s = measure(world, arguments.samples)
        figures = statistics.median(spent_s), min(spent_s), max(spent_s)
        print(f"{world:8,}" + "".join(f"{1000 * figure:9.0f}" for figure in figures))


if __name__ == "__main__":
    main()
