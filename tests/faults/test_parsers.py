"""Any record or frame gives a value or a named refusal, quickly and inside the engine's folders."""

import math
import os
import random
import re
import resource
import socket
import struct
from collections import Counter
from contextlib import closing

import msgspec
import psutil
import pytest

import mithril_ckpt as mc
from mithril_ckpt._native import crc32c
from mithril_ckpt.admin.verify import verify_run
from mithril_ckpt.format import events, paths, records
from mithril_ckpt.format.pieces import Geometry, Receipt, SharedPart, SnapshotId
from mithril_ckpt.restore.catalog import Catalog
from mithril_ckpt.storage import disk
from mithril_ckpt.wire import channel
from mithril_ckpt.wire import messages as m
from mithril_ckpt.wire.channel import Channel, ProtocolError
from tests.faults.failing_disk import FailingDiskDouble, lay_out
from tests.faults.mutations import with_bytes_changed, with_one_field_changed
from tests.faults.stepped_job import SteppedJob, restore, sources
from tests.faults.trainer import LONG, SEED

pytestmark = pytest.mark.long
TRIES, ROUNDS = 10_000, 50 if LONG else 1
SNAPSHOT = SnapshotId(1, 0, 5)
RECEIPT = Receipt("a" * 32, SNAPSHOT, 0, 1, Geometry(8192, 4096, 4096), 100, 7, 8, 0, (0,))
CLAIM = records.Claim("a" * 32, 2, "token", SNAPSHOT)
PAGE = events.Page("a" * 32, 1, "0" * 16, "node", events.Start(1.0), 2.0, 30.0, [events.Mark(1, 1.0, 0.0)])
RECORDS = [records.Run("a" * 32), CLAIM, records.Commit([RECEIPT]), records.Pin(SNAPSHOT, "x"), RECEIPT, PAGE]
SHARING = msgspec.structs.replace(
    RECEIPT, parts=(SharedPart(1 << 19, 1 << 18), SharedPart.holding(1, declared=True))
)
RECORDS += [SHARING, records.Commit([SHARING]), records.PartsUsed(("b" * 64, "c" * 64 + "-1"))]
RECORDS += [records.StoredPart("b" * 64)]
FATE = m.SnapshotStatus(SNAPSHOT, frozenset({"memory"}), reason="why")
JOB = m.JobSpec(
    CLAIM, 0, (m.Node("a", "", "127.0.0.1", 1, (0,)),), "secret", m.AgentSettings({"a": [{"b": 1}]}, "/x")
)
MESSAGES = [
    m.Begin(JOB, 0, [FATE], [m.HeldPiece(RECEIPT, b"{}", 3)], 4),
    m.Report([FATE], [(RECEIPT, "local")], m.JobHealth(1, (), (m.Lag(SNAPSHOT, "peer", (1,), 1),), CLAIM)),
    m.Surveyed(m.Holdings([RECEIPT], [SNAPSHOT])),
    m.AgentEvents(None, (1, 0), events.Vitals(1.0), [PAGE], None),
    m.Failure("Damaged", "text"),
    m.Proof(b"n" * 16, b"m" * 32),
    m.Read(0, 4096),
    m.PartNames(["b" * 64]),
    m.Push(SHARING, b"{}", False, frozenset(), ["b" * 64, "c" * 64]),
]


def sealed(body):
    """With a right checksum, so that the parser goes on to the fields."""
    return b'{"attributes":{"mithril":{"crc32c":%d,"record":%s}}}' % (crc32c(body), body)


def body_of(stored):
    return msgspec.json.decode(stored)["attributes"]["mithril"]["record"]


def frame(body, version=channel.VERSION, length=None):
    return struct.pack("<4sHI", b"MTHR", version, len(body) if length is None else length) + body


def receive(data):
    ours, theirs = socket.socketpair()
    with closing(Channel(ours)) as receiver, theirs:
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        return receiver.receive()


def under_caps(me, function, *args):
    """In a process of its own, which may take 200 MiB more memory, and 20 s of CPU time."""
    process = psutil.Process()
    resource.setrlimit(resource.RLIMIT_AS, (process.memory_info().vms + (200 << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (int(sum(process.cpu_times()[:2]) + 20),) * 2)
    return function(*args)


def fuzz_records(seed):
    chance, outcomes = random.Random(seed), Counter()
    for _ in range(TRIES):
        record = chance.choice(RECORDS)
        stored, is_resealed = records.encode_group(record), chance.random() < 0.5
        body = msgspec.json.encode(body_of(stored))
        data = sealed(with_bytes_changed(body, chance)) if is_resealed else with_bytes_changed(stored, chance)
        try:
            assert records.decode(data, type(record), "here") == record or is_resealed, data
            outcomes["read"] += 1
        except (mc.Damaged, mc.UnsupportedFormat) as error:
            assert isinstance(error, mc.Damaged) or is_resealed, data
            outcomes["refused"] += 1
    return outcomes


def fuzz_frames(seed):
    chance, outcomes = random.Random(seed), Counter()
    for _ in range(TRIES):
        body = msgspec.msgpack.encode(chance.choice(MESSAGES))
        is_reframed = chance.random() < 0.8
        data = (
            frame(with_bytes_changed(body, chance))
            if is_reframed
            else with_bytes_changed(frame(body), chance)
        )
        try:
            message = receive(data)
            assert not isinstance(message, m.Failure) or isinstance(message.error(), mc.CheckpointError)
            outcomes["read"] += 1
        except (ConnectionError, mc.UnsupportedFormat) as error:
            assert "Memory" not in str(error), data
            outcomes["refused"] += 1
    return outcomes


@pytest.mark.parametrize("fuzz", [fuzz_records, fuzz_frames])
def test_changed_bytes(launch, fuzz):
    for number in range(ROUNDS):
        process = launch.process()
        outcomes = process.call(under_caps, fuzz, f"{SEED} {number}")
        assert outcomes["read"] > TRIES / 200 and outcomes["refused"] > TRIES / 2
        process.kill()


def refuse_huge_input():
    with pytest.raises(ProtocolError, match="malformed frame"):
        receive(frame(b"", length=channel.MAX_FRAME_BYTES + 1))
    with pytest.raises(ConnectionResetError):
        receive(frame(b"x", length=channel.MAX_FRAME_BYTES))
    begin = msgspec.msgpack.encode(MESSAGES[0])
    for huge in (b"\x91" * 50_000 + b"\x01", b"\xdd\xff\xff\xff\xff", b"\xdb\xff\xff\xff\xff"):
        with pytest.raises(ProtocolError, match=r"malformed message: (?!Memory)"):
            receive(frame(begin.replace(b"\x91\x81\xa1b\x01", huge)))
    for body in (b'{"x":' + b"[" * 10**6 + b"]" * 10**6 + b"}", b'{"version":' + b"9" * 10**6 + b"}"):
        with pytest.raises(mc.Damaged):
            records.decode(sealed(body), records.Claim, "here")
    return True


def test_frames_past_the_limits(launch):
    assert launch.process().call(under_caps, refuse_huge_input)


@pytest.mark.parametrize(
    "message",
    [
        m.Listen("", 0, "secret"),
        m.Listen("127.0.0.1", 65536, "secret"),
        m.Attach("relative"),
        m.Attach("s3://bucket/folder"),
        m.Repair([(RECEIPT, m.Node("a", port=65536))], "secret", None),
        m.WatchTrainer("token", math.inf),
        m.Survey("../" * 10 + "aa", "local"),
        m.PartNames(["../" * 21 + "a"]),
        m.Push(SHARING, b"{}", False, frozenset(), ["../" * 21 + "a"]),
    ],
    ids=repr,
)
def test_what_would_reach_outside_never_gets_past_the_parser(message):
    with pytest.raises(ProtocolError):
        channel.decode(msgspec.msgpack.encode(message))


@pytest.fixture
def stored(tmp_path, monkeypatch, request):
    """A run with a pinned step 1 and a step 2. The double fails any call on a path outside its folder."""
    top = tmp_path / "top"
    top.mkdir()
    monkeypatch.setattr(disk, "os", FailingDiskDouble(top))
    job = SteppedJob(top, {}, keep=2, shares=getattr(request, "param", False))
    job.start()
    job.save(1)
    job.pin(1, "first")
    job.save(2)
    return top


def read_huge_objects(me, top, keys):
    """Sparse files of 8 GiB, and of 400 MiB where only a small record belongs."""

    def read():
        steps = []
        for key, size_bytes in keys:
            good = (top / key).read_bytes()
            os.truncate(top / key, size_bytes)
            steps.append(restore(sources(top, local=False))[1])
            (top / key).write_bytes(good)
        return steps

    restore(sources(top, local=False))  # Its threads and buffers are not part of the cap.
    return under_caps(me, read)


def test_objects_past_the_limits(stored, launch):
    piece = "run/snapshots/e1-g0-s2/rank-1"
    keys = ["run/commits/e1-g0-s2/zarr.json", f"{piece}/zarr.json", f"{piece}/c/1", f"{piece}/manifest.json"]
    sizes = [("run/epochs/1/zarr.json", 400 << 20), *((key, 8 << 30) for key in keys)]
    assert launch.process().call(read_huge_objects, stored, sizes) == [2, 2, 2, 2, 1]


def test_a_stored_record_with_one_wrong_field_and_a_right_checksum(stored, monkeypatch, record_property):
    """Restore and retention give right values or the engine's own error, and stay in their folders."""
    contents, outcomes = disk.os.after_power_cut(lambda: True), Counter()
    keys = ["run/epochs/1", "run/commits/e1-g0-s2", "run/pins/pin-first"]
    cases = [
        (f"{key}/zarr.json", told, body)
        for key in keys
        for told, body in with_one_field_changed(body_of(dict(contents)[f"{key}/zarr.json"]))
        if not told.startswith((".receipts[1]", ".receipts[0].world=21"))
    ]
    for key, told, body in cases if LONG else random.Random(SEED).sample(cases, 20):
        print(key, told)
        lay_out(stored, (dict(contents) | {key: sealed(msgspec.json.encode(body))}).items())
        monkeypatch.setattr(disk, "os", FailingDiskDouble(stored))
        try:
            job = SteppedJob(stored, {"remote": 1})
            job.start()
            job.save(3)
            outcomes["went on"] += 1
        except mc.CheckpointError:
            outcomes["refused"] += 1
    record_property("records", outcomes.total())
    assert outcomes["went on"]


@pytest.mark.parametrize("stored", [True], indirect=True)
def test_a_record_of_shared_parts_with_one_wrong_field_and_a_right_checksum(stored, monkeypatch):
    """Also for `verify`. Step 1 never suffers, though it shares a part with the step that was changed."""
    contents, outcomes = dict(disk.os.after_power_cut(lambda: True)), Counter()
    piece, commit = "run/snapshots/e1-g0-s2/rank-1/zarr.json", "run/commits/e1-g0-s2/zarr.json"
    (part,) = body_of(contents[piece])["shared"]
    others = [key.split("/")[2] for key in contents if re.fullmatch(r"run/shared/\w{64}", key)]
    cases = [
        (key, told, body)
        for key in (piece, commit, f"run/shared/{part}/zarr.json")
        for told, body in with_one_field_changed(body_of(contents[key]))
        if re.search(r"parts|shared|sha256", told)
    ]
    cases += [(piece, name, body_of(contents[piece]) | {"shared": [name]}) for name in (*others, f"{part}-1")]
    for key, told, body in cases if LONG else random.Random(SEED).sample(cases, 6):
        print(key, told)
        lay_out(stored, (contents | {key: sealed(msgspec.json.encode(body))}).items())
        monkeypatch.setattr(disk, "os", FailingDiskDouble(stored))
        try:
            verify_run(Catalog.survey(sources(stored)), None, None, lambda *_: None)
            job = SteppedJob(stored, {"remote": 1}, shares=True)
            job.start()
            job.save(3)
            outcomes["went on"] += 1
        except mc.CheckpointError:
            outcomes["refused"] += 1
        assert restore(sources(stored, local=False), "first")[1] == 1
    assert outcomes["went on"]


def test_keys_and_pin_names_stay_text(tmp_path):
    names = ["..", "../../x", f"{tmp_path}/outside", "a/b", "a%2Fb", "*", "zarr.json", " ", "é", "-r", "$(x)"]
    state = {name: {name: [name]} for name in [*names, "", "\0", "x" * 5000]}
    root = tmp_path / "a" / "b" / "run"
    with mc.Checkpointer(root, keep=1) as ckpt:
        ckpt.save(1, state)
        for name in names:
            ckpt.pin(1, name)
        for name in ("", "\0", "a\nb", "\ud800", "x" * 5000, "12", None):
            with pytest.raises(mc.InvalidArgument, match="pin"):
                ckpt.pin(1, name)
        ckpt.save(2, {})
    assert len(list(root.glob("pins/*/zarr.json"))) == len(names)
    assert all(mc.load(root, name) == state for name in names)
    assert {p for p in tmp_path.rglob("*") if root not in p.parents} == {
        root,
        root.parent,
        root.parent.parent,
    }


def test_every_name_has_one_spelling():
    chance, parsed = random.Random(SEED), 0
    for _ in range(TRIES * ROUNDS):
        good = chance.choice([b"e1-g0-s25", b"pin-a%2Fb", b"12"])
        name = with_bytes_changed(good, chance).decode(errors="surrogateescape")
        for parse, spell in [
            (paths.parse_snapshot, paths.commit),
            (paths.parse_pin, paths.pin),
            (paths.parse_epoch, paths.claim),
        ]:
            if (value := parse(name)) is not None:
                assert spell(value).split("/")[1:] == [name, paths.NODE]
                parsed += 1
    assert parsed > TRIES / 100


def test_a_use_has_one_spelling():
    chance, parsed, folder = random.Random(SEED), 0, paths.snapshot_folder(SNAPSHOT)
    for _ in range(TRIES * ROUNDS):
        name = with_bytes_changed(b"rank-10/uses-" + b"0" * 64 + b"-12", chance).decode(
            errors="surrogateescape"
        )
        if part := paths.parse_use(f"{folder}/{name}"):
            assert paths.use(SNAPSHOT, paths.parse_rank(name.split("/")[0]), part) == f"{folder}/{name}"
            assert paths.is_part(part) and paths.written_by_engine(name)
            parsed += 1
    assert parsed > TRIES / 200
