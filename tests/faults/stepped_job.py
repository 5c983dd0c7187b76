"""Two ranks in this process. The agent's real workers take turns, so every run makes the same calls."""

import warnings
from functools import cache
from unittest import mock

import msgspec
import numpy as np
import pytest
import torch

import mithril_ckpt as mc
from mithril_ckpt._native import crc32c
from mithril_ckpt.admin.rollback import roll_back
from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.workers import activities
from mithril_ckpt.format import pieces
from mithril_ckpt.format.pieces import Receipt, SnapshotId
from mithril_ckpt.restore import pinning
from mithril_ckpt.restore.catalog import Catalog
from mithril_ckpt.restore.planning.plan import plan_load
from mithril_ckpt.restore.restorer import Restorer
from mithril_ckpt.restore.sources import Sources
from mithril_ckpt.snapshot.copier import Copier
from mithril_ckpt.state import layout
from mithril_ckpt.state.capture import Capturer
from mithril_ckpt.state.unchanged import Unchanged
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.tiers.shared_memory import Region
from mithril_ckpt.wire.messages import DURABLE, AgentSettings, JobSpec, Node, SnapshotStatus
from mithril_ckpt.world.agreement import Agreement
from tests.support.saved_images import piece, place_of

WORLD = 2
_TRIES = 3


@cache
def _weights(step):
    """Two tensors, so that each rank stores one of them, in two chunks."""
    return {name: torch.arange(2000.0) + 10_000 * step + ord(name) for name in "ab"}


@cache
def _piece(step, rank):
    state = {"weights": mc.Replicated(_weights(step)), "step": step}
    with mock.patch.object(pieces, "MAX_CHUNK_BYTES", pieces.PAGE_BYTES):
        receipt, image, manifest = piece(state, place_of(rank, WORLD))
    assert receipt.geometry.chunks == 2
    region = Region.allocate(2 << 20)
    region.view[: len(image)] = image.data
    return receipt, manifest, region


@cache
def _base(step):
    """It gives each rank a shared part of two chunks. Rank 0's is new at steps 2 and 3; rank 1's never."""
    values = {"a": torch.arange(70_000.0) + 100_000 * min(step, 3), "b": -torch.arange(70_000.0)}
    return {name: torch.nn.Parameter(tensor, False) for name, tensor in values.items()}


@cache
def piece_with_a_part(step, rank):
    state = {"weights": mc.Replicated(_weights(step)), "step": step, "base": mc.Replicated(_base(step))}
    with (
        mock.patch.object(pieces, "MAX_CHUNK_BYTES", pieces.MAX_BLOCK_BYTES),
        mock.patch.object(layout, "_LEAST_PART_BYTES", 0),
    ):
        capture = Capturer(place_of(rank, WORLD), False, Unchanged()).capture(state)
    geometry, region = capture.geometry, Region.allocate(2 << 20)
    crcs = np.zeros(capture.nbytes // geometry.block_bytes, np.uint32)
    for batch in (capture.eager, capture.unchanged):
        _copier().start(batch, region.view, geometry.block_bytes, crcs, background=False).wait()
    manifest, outline, balance, _ = capture.describe(region.view, crcs)
    fields = geometry, len(manifest), crc32c(manifest), outline, balance
    receipt = Receipt("0" * 32, SnapshotId(1, 0, step), rank, WORLD, *fields, parts=capture.parts)
    assert [len(area.chunk_starts) for area in receipt.areas] == [1, 2]
    return receipt, manifest, region


_copier = cache(Copier)


@pytest.fixture(scope="module")
def movable():
    """Lets a root and its local tier be laid out in another folder, and still belong together."""
    with mock.patch("mithril_ckpt.tiers.root._place", lambda url: "anywhere"):
        yield


class _SuccessorCheckDouble:
    def check_now(self):
        """No rival ever claims the run here."""


def sources(top, local=True):
    return Sources(Root.at(f"{top}/run"), "node", None, [f"{top}/local"] if local else [])


def restore(where, step=None):
    """The offer, the step (0 for a new run) and the warnings. Checks every value."""
    restorer = Restorer(where, Agreement.alone(), _copier(), step, None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        offer, restored = restorer.run(lambda saved, _: plan_load(saved, None))
    if restored:
        assert restorer.value["step"] == restored.step
        for name, tensor in _weights(restored.step).items():
            assert torch.equal(restorer.value["weights"][name], tensor)
        for name, tensor in restorer.value.get("base", {}).items():
            assert torch.equal(tensor, _base(restored.step)[name])
    return offer, restored.step if restored else 0, [str(warning.message) for warning in caught]


def _persistently(call):
    """As a user would, or the agent's own backoff."""
    for _ in range(_TRIES - 1):
        try:
            return call()
        except mc.StorageError:
            continue
    return call()


class SteppedJob:
    """`promised` holds the newest step that was acknowledged in each tier, and the steps of pins.

    While `shares` is true, its steps have shared parts.
    """

    def __init__(self, top, promised, keep=1, on_promise=lambda: None, shares=False):
        self.shares = shares
        self.top, self.promised, self._keep, self._on_promise = str(top), promised, keep, on_promise

    def start(self):
        """Restore, and claim the next epoch."""
        where = sources(self.top)
        offer, step, warned = _persistently(lambda: restore(where))
        assert step >= self.promised.get("remote", 0)
        assert step >= self.promised.get("local", 0) or warned
        _persistently(lambda: where.root.claim(offer.claim))
        settings = AgentSettings(local_dir=f"{self.top}/local", keep=self._keep)
        self._job = JobSpec(offer.claim, 0, (Node("node", ranks=tuple(range(WORLD))),), "", settings)
        self.start_agent()
        return step

    def start_agent(self):
        self._agent = agent = Agent(f"{self.top}/run", "node")
        with agent.change():
            agent.use_local_dir(f"{self.top}/local")
            agent.begin(self._job)
        check = _SuccessorCheckDouble()
        self._picks = [pick for tier in DURABLE for pick in activities(agent, tier, check).values()]

    def save(self, step, tiers=DURABLE, *, crash=False, replayed=False):
        """With `crash`, the trainers die at once and the agent rescues the step."""
        agent, snapshot = self._agent, SnapshotId(*self._job.term, step)
        with agent.change() as ledger:
            ledger.statuses.merge(
                SnapshotStatus(snapshot, frozenset({"memory", *tiers}), scheduled=frozenset(tiers))
            )
            for rank in range(WORLD):
                receipt, manifest, region = (piece_with_a_part if self.shares else _piece)(step, rank)
                receipt = msgspec.structs.replace(receipt, run=self._job.claim.run, snapshot=snapshot)
                ledger.hold(receipt, manifest, ledger.pool.add(region, self), own=True).replayed = replayed
            if crash:
                ledger.rescue(everything=True)
        while any([self._take_turn(pick, snapshot) for pick in self._picks]):  # noqa: C419
            pass

    def pin(self, step, name):
        def attempt():
            catalog = Catalog.survey(sources(self.top))
            pinning.pin(catalog, catalog.candidates(step, None)[0], name)

        _persistently(attempt)
        self._promise(name, step)

    def roll_back(self, step):
        def attempt():
            catalog = Catalog.survey(sources(self.top))
            roll_back(catalog, catalog.candidates(step, None)[0])

        _persistently(attempt)
        self._promise("rollback", step)

    def _take_turn(self, pick, snapshot):
        def attempt():
            with self._agent.lock:
                task = pick()
            if task:
                task()
            return bool(task)

        worked = _persistently(attempt)
        with self._agent.change() as ledger:
            complete = ledger.for_trainer(ledger.statuses[snapshot], 0).complete
        for tier in complete.intersection(DURABLE):
            self._promise(tier, snapshot.step)
        return worked

    def _promise(self, name, step):
        if self.promised.get(name) != step:
            self.promised[name] = step
            self._on_promise()
