"""One contract for every tier: what it lists, gives back, takes in and deletes."""

import itertools
from contextlib import closing
from functools import partial

import msgspec
import pytest

import mithril_ckpt as mc
from mithril_ckpt.format.manifest import block_crcs
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.tiers.held_parts import name_of
from mithril_ckpt.tiers.memory import MemoryTier
from mithril_ckpt.tiers.peer import AgentTier, PeerTier
from mithril_ckpt.tiers.root import Root, local_tier
from mithril_ckpt.tiers.tier import Unreadable, check_window, checked_manifest
from mithril_ckpt.wire.bulk import Pacer
from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.wire.messages import Node
from tests.faults.trainer import LONG
from tests.support.frozen import FineTune
from tests.support.runs import state_at

SIZE = 5_000_000  # Two chunks.
BACK_ENDS = {
    "memory": "MemoryTier",
    "peer": "PeerTier",
    "peer's disk": "AgentTier",
    "local": "DiskStore",
    "folder": "DiskStore",
    "s3": "BucketStore",
}
SOME_PAIRS = [("memory", "peer"), ("peer", "s3"), ("peer's disk", "local"), ("folder", "peer")]


def dialer(session):
    return partial(Channel.dial, Node("n", "", "127.0.0.1", session.listen("127.0.0.1", "s")), "s", 30)


@pytest.fixture
def state():
    return state_at(1, SIZE)


def with_two_parts():
    """One that lies in the slot, and a declared one."""
    return FineTune(declared=True, rows=256).state | {"teacher": FineTune(rows=256, salt=1).model}


@pytest.fixture(params=BACK_ENDS)
def held(request, tmp_path, state):
    """A tier that holds step 1 of a run, and that run's id."""
    root, options = tmp_path / "run", None
    if request.param == "s3":
        bucket = request.getfixturevalue("s3")
        root, options = f"{bucket.url}/run", bucket.options
    with mc.Checkpointer(root, local_dir=tmp_path / "local", storage_options=options) as ckpt:
        ckpt.save(1, state).wait()
        remote, session = Root.at(root, options), ckpt._session
        run = remote.claim_of(1).run
        dial = dialer(session)
        tier = {
            "memory": MemoryTier(session.address.connect),
            "peer": PeerTier("n", dial, Pacer(None)),
            "peer's disk": AgentTier("n", dial, "local"),
            "local": local_tier(str(tmp_path / "local"), remote.where, run),
        }.get(request.param, remote)
        assert type(getattr(tier, "store", tier)).__name__ == BACK_ENDS[request.param]
        yield tier, run


@pytest.fixture(params=["peer", "local", "s3"])
def empty(request, tmp_path):
    """A tier that can be written, and holds nothing."""
    if request.param == "peer":
        with (
            mc.Checkpointer(tmp_path / "elsewhere") as ckpt,
            closing(PeerTier("n", dialer(ckpt._session), Pacer(None), repair=True)) as tier,
        ):
            yield tier
    elif request.param == "local":
        yield local_tier(str(tmp_path / "other"), "a root", "0" * 32)
    else:
        bucket = request.getfixturevalue("s3")
        yield Root.at(f"{bucket.url}/other", bucket.options)


class FaultyReader:
    """Gives each window of `reader` to `fault` first."""

    def __init__(self, reader, fault):
        self.manifest, self.part_names = reader.manifest, reader.part_names
        self._reader, self._fault = reader, fault

    def stream(self, start, stop):
        return map(self._fault, self._reader.stream(start, stop))


def flip_a_bit(window):
    return memoryview(bytes([window[0] ^ 1]) + window[1:])


def fail(window):
    raise mc.StorageError("a bad sector")


def read(reader, start, stop):
    return b"".join(bytes(window) for window in reader.stream(start, stop))


def test_a_tier_gives_back_exactly_the_piece_that_it_lists(held, tmp_path):
    tier, run = held
    assert tier.holdings("0" * 32).receipts == []
    (receipt,) = tier.holdings(run).receipts
    geometry = receipt.geometry
    assert (receipt.snapshot, geometry.chunks) == (SnapshotId(1, 0, 1), 2)

    with closing(tier.open(receipt)) as reader:
        crcs = block_crcs(checked_manifest(reader.manifest(), receipt, tier.where))
        image = read(reader, 0, geometry.image_bytes)
        check_window(memoryview(image), 0, crcs, receipt, tier.where)
        assert image.startswith(state_at(1, SIZE)["weights"].numpy().tobytes())
        start, stop = geometry.chunk_bytes - geometry.block_bytes, geometry.chunk_bytes + geometry.block_bytes
        assert read(reader, start, stop) == image[start:stop]

        copy = Root.at(tmp_path / "copy")
        copy.put(receipt, reader, tier.where)
    assert copy.commit_if_whole(run, receipt.snapshot, 1)
    assert mc.load(tmp_path / "copy")["step"] == 1

    absent = msgspec.structs.replace(receipt, snapshot=SnapshotId(1, 0, 2))
    with pytest.raises(mc.Damaged), closing(tier.open(absent)) as reader:
        reader.manifest()


@pytest.mark.parametrize("held", ["memory", "folder"], indirect=True)
def test_a_tier_lists_a_written_piece_only_once_it_is_whole_and_verified(held, empty):
    source, run = held
    (receipt,) = source.holdings(run).receipts
    image_bytes, counts = receipt.geometry.image_bytes, []
    with closing(source.open(receipt)) as reader:
        for fault, error in [(flip_a_bit, mc.Damaged), (fail, Unreadable)]:
            with pytest.raises(error):
                empty.put(receipt, FaultyReader(reader, fault), source.where)
            assert empty.holdings(run).receipts == []

        empty.put(receipt, reader, source.where, counts.append)
        assert counts and counts == list(range(1, len(counts) + 1))
        empty.put(receipt, reader, source.where)
        assert empty.holdings(run).receipts == [receipt]
        with closing(empty.open(receipt)) as copy:
            assert copy.manifest() == reader.manifest()
            assert read(copy, 0, image_bytes) == read(reader, 0, image_bytes)


@pytest.mark.long
@pytest.mark.parametrize("state", [with_two_parts()], ids=["two parts"])
@pytest.mark.parametrize(
    ("held", "empty"),
    list(itertools.product(BACK_ENDS, ["peer", "local", "s3"])) if LONG else SOME_PAIRS,
    indirect=True,
)
def test_shared_parts_go_from_any_tier_to_any_other_under_their_names(held, empty):
    source, run = held
    (receipt,) = source.holdings(run).receipts
    assert [part.declared for part in receipt.parts] == [False, True]
    with closing(source.open(receipt)) as reader:
        image = read(reader, 0, receipt.nbytes)
        check_window(memoryview(image), 0, block_crcs(reader.manifest()), receipt, source.where)
        names = [name_of(memoryview(image)[a.start : a.stop], a.chunk_bytes) for a in receipt.areas[1:]]
        assert reader.part_names() == names

        def spoil_the_parts(window):
            return flip_a_bit(window) if len(window) > receipt.geometry.image_bytes else window

        with pytest.raises(mc.Damaged):
            empty.put(receipt, FaultyReader(reader, spoil_the_parts), source.where)
        assert empty.holdings(run).receipts == []
        empty.put(receipt, reader, source.where)
    assert empty.holdings(run).receipts == [receipt]
    with closing(empty.open(receipt)) as copy:
        assert (read(copy, 0, receipt.nbytes), copy.part_names()) == (image, names)
        start, stop = (receipt.areas[2].start + side * receipt.geometry.block_bytes for side in (-1, 1))
        assert read(copy, start, stop) == image[start:stop]


@pytest.mark.parametrize("held", ["local", "folder", "s3"], indirect=True)
def test_a_durable_tier_neither_lists_nor_gives_back_what_it_has_deleted(held):
    tier, run = held
    (receipt,) = tier.holdings(run).receipts
    tier.delete(receipt.snapshot)
    assert tier.holdings(run).receipts == []
    with pytest.raises(mc.Damaged), closing(tier.open(receipt)) as reader:
        reader.manifest()
