"""Saves to and restores from images in memory, with the real copier and no agent."""

import json

import numpy as np

from mithril_ckpt._native import crc32c
from mithril_ckpt.format.manifest import ITEM_BYTES, decode_manifest
from mithril_ckpt.format.pieces import Receipt, SnapshotId, balanced
from mithril_ckpt.restore.planning.plan import plan_load, plan_restore
from mithril_ckpt.restore.saved_state import SavedState
from mithril_ckpt.snapshot.copier import Copier
from mithril_ckpt.state.capture import Capturer
from mithril_ckpt.state.place import Place

ALONE = Place()


def place_of(rank, world):
    return Place(tuple(range(world)), rank)


def copy_out(capture):
    image = np.full(capture.geometry.image_bytes, 0xEE, np.uint8)
    crcs = np.zeros(capture.geometry.blocks, np.uint32)
    for batch in (capture.eager, capture.deferred):
        if batch.start < batch.stop:
            Copier().start(batch, image.data, capture.geometry.block_bytes, crcs, background=False).wait()
    return image, crcs


def judge(capture):
    """The path of its first trained tensor with NaN or infinity."""
    image = np.full(capture.slot_bytes, 0xFF, np.uint8)  # NaN in every dtype, wherever nothing is written.
    crcs = np.zeros(capture.nbytes // capture.geometry.block_bytes, np.uint32)
    for batch in filter(None, (capture.eager, capture.deferred, capture.unchanged)):
        Copier(1).start(batch, image.data, capture.geometry.block_bytes, crcs, background=False).wait()
    return capture.describe(image.data, crcs).not_finite


def piece_of(capture, place=ALONE):
    image, crcs = copy_out(capture)
    manifest, outline, balance, _ = capture.describe(image.data, crcs)
    receipt = Receipt(
        "0" * 32,
        SnapshotId(1, 0, 1),
        place.rank,
        place.world,
        capture.geometry,
        len(manifest),
        crc32c(manifest),
        outline,
        balance,
    )
    return receipt, image, manifest


def piece(state, place=ALONE, overlap=False):
    return piece_of(Capturer(place, overlap).capture(state), place)


class Images:
    """One snapshot: a (receipt, image, manifest) per rank. `fetched` lists the manifests last read."""

    def __init__(self, pieces):
        self.receipts, self.images, self.manifests = zip(*pieces, strict=True)
        self.fetched = []

    @property
    def balanced(self):
        return balanced(list(self.receipts))

    def manifest(self, rank):
        self.fetched.append(rank)
        return decode_manifest(self.manifests[rank])

    def saved(self):
        self.fetched = []
        return SavedState(self.receipts, self.manifest, self.read)

    def stored_bytes(self, rank):
        entries = decode_manifest(self.manifests[rank]).entries
        return sum(int(np.prod(box.shape)) * ITEM_BYTES[e.dtype] for e in entries for box in e.boxes)

    def read(self, targets, reads):
        sink = Copier().sink(targets)
        for rank, runs in reads.items():
            crcs = np.frombuffer(decode_manifest(self.manifests[rank]).crcs, "<u4")
            block_bytes = self.receipts[rank].geometry.block_bytes
            assert not sink.scatter(self.images[rank].data, 0, runs, block_bytes, crcs)
        sink.finish()

    def run(self, plan):
        self.read(plan.targets, plan.reads)
        return plan.finish()

    def plan(self, state, place=ALONE, **options):
        options.setdefault("source_rank", place.rank if place.world == len(self.receipts) else None)
        return plan_restore(state, self.saved(), place, **options)

    def restore(self, state, place=ALONE, **options):
        plan = self.plan(state, place, **options)
        self.run(plan)
        return plan.skipped

    def load(self, keys=None):
        return self.run(plan_load(self.saved(), keys))


def save(state, overlap=False):
    return Images([piece(state, overlap=overlap)])


def save_ranks(states):
    """As if each state were a rank's."""
    images = Images([piece(state, place_of(rank, len(states))) for rank, state in enumerate(states)])
    assert images.balanced
    return images


def as_revision_0(images):
    """The same snapshot without the fields that revision 1 added to a manifest."""
    manifests = list(map(json.loads, images.manifests))
    for manifest in manifests:
        del manifest["revision"]
        for entry in manifest["entries"]:
            entry.pop("order", None), entry.pop("own_order", None)
    return Images(
        zip(images.receipts, images.images, [json.dumps(m).encode() for m in manifests], strict=True)
    )
