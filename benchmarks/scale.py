"""Growth at ten times the tensors, ranks and kept steps, and a job of 16,384 simulated ranks.

python benchmarks/scale.py [ROOT] [--ranks 16384] [--json FILE]

The ranks are played in one process, through the agent's own links and coordinator and the real restore
planner. Times are this process's CPU time, so they leave out sockets and storage.
Each case is a context manager that yields `prepare`, which returns the function to time.
"""

import argparse
import gc
import tempfile
import time
import tracemalloc
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import msgspec
import numpy as np
import torch
from msgspec.structs import replace
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

import mithril_ckpt as mc
from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.coordinator_link import Downlink
from mithril_ckpt.bench.results import Comparison, RowResult, Series
from mithril_ckpt.cli.bench import print_outcome
from mithril_ckpt.format import records
from mithril_ckpt.format.manifest import decode_manifest
from mithril_ckpt.format.pieces import MAX_STEP, Receipt, SnapshotId, geometry_for
from mithril_ckpt.format.records import Claim, Commit
from mithril_ckpt.restore.catalog import Choice
from mithril_ckpt.restore.handout import Handout
from mithril_ckpt.restore.in_place import in_place
from mithril_ckpt.restore.saved_state import SavedState
from mithril_ckpt.state.capture import Capturer
from mithril_ckpt.state.place import Place
from mithril_ckpt.wire.channel import decode
from mithril_ckpt.wire.messages import TIERS, AgentSettings, Follow, JobSpec, Node, Report, SnapshotStatus
from mithril_ckpt.world.agreement import Agreement
from mithril_ckpt.world.bounded_store import BoundedStore

RUN = "0" * 32
CLAIM = Claim(RUN, 1, "token", None)
NODE_RANKS = 8
TENSORS = 592
SAMPLES = 9
# Ten times the input may take this much more: linear, with room for caches that it no longer fits.
LINEAR = 12.5


@contextmanager
def coordination(world):
    """One step in all four tiers: a frame from each node per tier, the announcements, and the commit."""
    nodes = tuple(
        Node(f"node-{first}", ranks=tuple(range(first, min(world, first + NODE_RANKS))))
        for first in range(0, world, NODE_RANKS)
    )
    agent, geometry = Agent("/simulated", nodes[0].name), geometry_for(1 << 30, 256 << 10)
    job = JobSpec(CLAIM, 0, nodes, "", AgentSettings(peers=1))
    with agent.change():
        agent.begin(job)
    links = [Downlink(agent, Follow(RUN, job.term, node.name)) for node in nodes]
    steps = iter(range(1, MAX_STEP))

    def prepare():
        snapshot = SnapshotId(*job.term, next(steps))
        receipts = [
            Receipt(RUN, snapshot, rank, world, geometry, 99_999, rank, 1, 0) for rank in range(world)
        ]
        statuses = [SnapshotStatus(snapshot, frozenset(TIERS))]
        frames = {
            tier: [
                msgspec.msgpack.encode(Report(statuses, [(receipts[r], tier) for r in n.ranks]))
                for n in nodes
            ]
            for tier in TIERS
        }
        return partial(coordinate, snapshot, frames)

    def coordinate(snapshot, frames):
        for tier in TIERS:
            for link, frame in zip(links, frames[tier], strict=True):
                link.hear(decode(frame))
            with agent.change():
                if receipts := agent.coordinator.ready.get((snapshot, tier)):
                    if tier == "remote":
                        records.encode_group(Commit(receipts))
                    agent.coordinator.acknowledge(snapshot, tier)
                agent.health.refresh()
            for link in links:
                msgspec.msgpack.encode(link.news())
        assert agent.ledger.statuses[snapshot].complete == frozenset(TIERS)

    yield prepare


def sharded_state(rank, world, rows):
    """What FSDP2 gives one rank: a slice of the rows of every tensor."""
    mesh = DeviceMesh("cpu", torch.arange(world), _init_backend=False, _rank=rank)
    spec = DTensorSpec(mesh, (Shard(0),), TensorMeta(torch.Size((rows, 8)), (8, 1), torch.float32))
    shards = {
        f"t{n}": DTensor(torch.zeros(rows // world, 8), spec, requires_grad=False) for n in range(TENSORS)
    }
    return {"model": shards, "lr": 0.1}


@contextmanager
def planning(saved_world, world):
    """One rank's plan, from rank 0's offer as it arrives. Manifests are made when first asked for."""
    rows, rank = 4 * saved_world, world // 3

    @cache
    def piece(rank):
        capturer = Capturer(Place(tuple(range(saved_world)), rank), False)
        capture = capturer.capture(sharded_state(rank, saved_world, rows))
        geometry = capture.geometry
        image, crcs = bytes(geometry.image_bytes), np.zeros(geometry.blocks, np.uint32)
        manifest, outline, balance, _ = capture.describe(memoryview(image), crcs)
        snapshot = SnapshotId(1, 0, 1)
        return manifest, Receipt(
            RUN, snapshot, rank, saved_world, geometry, len(manifest), 0, outline, balance
        )

    receipts = [replace(piece(0)[1], rank=other) for other in range(saved_world)]
    holders = [[("memory", f"node-{other // NODE_RANKS}")] for other in range(saved_world)]
    agreement = Agreement.alone()
    agreement.store = BoundedStore(torch.distributed.HashStore(), 60)
    offer = msgspec.msgpack.encode(Handout.of(Choice(receipts, holders), {}, agreement))
    state, place = sharded_state(rank, world, rows), Place(tuple(range(world)), rank)

    def plan():
        handout = msgspec.msgpack.decode(offer, type=Handout)
        choice, representatives = handout.choice({}, agreement), partial(handout.representatives, agreement)
        saved = SavedState(
            choice.receipts, lambda rank: decode_manifest(piece(rank)[0]), representatives=representatives
        )
        reads = in_place(state, place)(saved, choice).reads
        assert len(reads) == saved_world // world
        assert sum(int(runs[:, 3].sum()) for runs in reads.values()) == TENSORS * rows // world * 32

    yield lambda: plan


@contextmanager
def round_trip(folder, tensors):
    state = {"tensors": {f"t{n}": torch.rand(1024) for n in range(tensors)}}
    with mc.Checkpointer(tempfile.mkdtemp(dir=folder), remote_every=MAX_STEP) as ckpt:
        steps = iter(range(1, MAX_STEP))

        def save_and_restore():
            ckpt.save(next(steps), state).wait()
            assert ckpt.restore(state)

        def prepare():
            for tensor in state["tensors"].values():
                tensor.add_(1)
            return save_and_restore

        yield prepare


@contextmanager
def listing(folder, kept):
    state = {"tensor": torch.rand(1024)}
    with mc.Checkpointer(tempfile.mkdtemp(dir=folder), keep=None) as ckpt:
        for step in range(kept):
            state["tensor"].add_(1)
            ckpt.save(step, state).wait()

        def list_and_restore():
            assert len(ckpt.steps()) == kept
            assert ckpt.restore(state).step == kept - 1

        yield lambda: list_and_restore


def measure(name, case):
    """CPU seconds after a cold first try, and in a run of its own the peak of what Python allocates."""
    samples = []
    with case as prepare:
        for _ in range(SAMPLES + 1):
            work = prepare()
            gc.collect()
            started_s = time.process_time()
            work()
            samples.append(time.process_time() - started_s)
        work = prepare()
        tracemalloc.start()
        work()
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return Series(name, "mithril", samples[1:]), peak_bytes


def growth(key, title, noun, case, fewer, more=None):
    """Compares `case` at two sizes, the second by default ten times the first."""
    sizes = fewer, more or 10 * fewer
    (few, few_bytes), (many, many_bytes) = (measure(f"{size:,} {noun}", case(size)) for size in sizes)
    found = Comparison(f"scale-{key}", title, [few, many])
    found.expect("growth of the time", many.median / few.median, LINEAR, "x", at_most=True)
    found.expect("growth of the peak memory", many_bytes / few_bytes, LINEAR, "x", at_most=True)
    return found


def run(folder, world=16_384):
    """The other sizes follow `world`, so that a small one makes a quick trial."""
    started_s, tenth, gathered = time.monotonic(), world // 10, max(1, world // 4096)
    tensors, kept = 2000 * world // 16_384, max(1, 20 * world // 16_384)
    takeover = "One rank's plan when it takes over many ranks' shards"
    found = [
        growth("receipts", "Coordinator time for a step in four tiers", "ranks", coordination, tenth, world),
        growth("plan", "One rank's restore plan", "ranks", lambda n: planning(n, n), tenth, world),
        growth("manifests", takeover, "manifests", lambda n: planning(64 * n, 64), gathered),
        growth("tensors", "A save and a restore", "tensors", partial(round_trip, folder), tensors),
        growth("steps", "Listing the steps and restoring", "kept", partial(listing, folder), kept),
    ]
    found[1].series.append(measure(f"{world:,} ranks into {world // 2:,}", planning(world, world // 2))[0])
    for comparison in found[:2]:
        for series in comparison.series[1:]:
            comparison.expect(series.name, series.median, 1.0, "s", at_most=True)
    return RowResult("scale", found, seconds=time.monotonic() - started_s)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("root", nargs="?", default=".", help="a folder; only a new subfolder is written")
    parser.add_argument("--ranks", type=int, default=16_384, help="an even number, 20 or more")
    parser.add_argument("--json", type=Path, help="write every sample to this file")
    arguments = parser.parse_args()
    if arguments.ranks < 20 or arguments.ranks % 2:
        parser.error("--ranks must be an even number, 20 or more")
    gc.freeze()  # An agent has no torch for its collector to walk.
    with tempfile.TemporaryDirectory(prefix="mithril-bench-", dir=arguments.root) as folder:
        outcome = run(folder, arguments.ranks)
    print_outcome(outcome)
    if arguments.json:
        arguments.json.write_bytes(msgspec.json.encode(outcome))


if __name__ == "__main__":
    main()
