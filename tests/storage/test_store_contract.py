"""What every store promises, checked against every back end."""

import mmap
import os
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from mithril_ckpt.errors import Damaged, InvalidArgument
from mithril_ckpt.storage.bucket import BucketStore
from mithril_ckpt.storage.disk import DiskStore
from mithril_ckpt.storage.locations import open_store
from mithril_ckpt.storage.probe import probe
from mithril_ckpt.storage.store import final_name, is_temporary, temporary_key
from tests.support.agents import eventually
from tests.support.azure import azure_options, azurite_server, new_container
from tests.support.stores import read_range

BACK_ENDS = ["disk", "moto", "minio", "azurite", "fsspec-folders", "fsspec-objects"]


def server_name(endpoint):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(endpoint) as reply:
            return reply.headers["Server"]
    except urllib.error.HTTPError as refusal:
        with refusal:
            return refusal.headers["Server"]


@pytest.fixture(scope="module")
def azurite():
    with azurite_server() as endpoint:
        yield endpoint


@pytest.fixture(params=BACK_ENDS)
def open_at(request, tmp_path):
    """Opens stores side by side, and checks that they are of the back end that the test is named for."""
    kind = request.param
    if kind == "disk":
        assert isinstance(open_store(tmp_path), DiskStore)
        yield lambda name: open_store(tmp_path / name)
    elif kind == "fsspec-folders":
        yield lambda name: BucketStore(f"file://{tmp_path}/{name}")
    elif kind == "fsspec-objects":
        import fsspec

        memory, bucket = fsspec.filesystem("memory"), uuid.uuid4().hex
        memory.mkdir(bucket)
        yield lambda name: BucketStore(f"memory://{bucket}/{name}")
        memory.rm(bucket, recursive=True)
    elif kind == "azurite":
        endpoint = request.getfixturevalue("azurite")
        assert "Azurite" in server_name(endpoint)
        container = new_container(endpoint)
        yield lambda name: open_store(f"{container}/{name}", azure_options(endpoint))
    else:
        bucket = request.getfixturevalue({"moto": "s3", "minio": "minio"}[kind])
        assert {"moto": "Werkzeug", "minio": "MinIO"}[kind] in server_name(bucket.endpoint)
        yield lambda name: open_store(f"{bucket.url}/{name}", bucket.options)


@pytest.fixture
def store(open_at):
    return open_at("run")


def scratch(size_bytes):
    return memoryview(bytearray(size_bytes))


def test_objects_come_back_and_are_replaced_whole(store):
    for size_bytes in (300_001, 0, 1, 4096):
        data = os.urandom(size_bytes)
        store.put("a/b", data)
        assert store.get("a/b", size_bytes) == data
        assert store.get("a/b", 1 << 40) == data
    assert store.walk("") == ["a/b"]


def test_chunks_go_from_a_slot_and_back_into_one_and_let_go_of_it(store):
    data = os.urandom(3 << 20)
    with mmap.mmap(-1, len(data)) as slot, memoryview(slot) as view:
        view[:] = data
        with view.toreadonly() as chunk:
            store.stage("c/0", chunk)
        store.sync("c")
        view[:] = bytes(len(data))
        for offset, size_bytes in [(0, len(data)), (8192, 4096), (5, 1 << 20), (len(data) - 1, 1), (7, 0)]:
            with view[:size_bytes] as part:
                assert read_range(store, "c/0", offset, part) == data[offset : offset + size_bytes]


@pytest.mark.parametrize("block_bytes", [4096, 3 * 4096, (1 << 20) + 4096])
def test_a_stream_gives_whole_blocks_even_of_an_object_that_is_cut_short(store, block_bytes):
    blocks = (3 << 20) // block_bytes
    data = os.urandom((blocks + 1) * block_bytes)
    store.put("whole", data)
    windows = list(map(bytes, store.stream("whole", block_bytes, scratch(blocks * block_bytes), block_bytes)))
    assert b"".join(windows) == data[block_bytes:]
    assert all(len(window) % block_bytes == 0 for window in windows)

    for size_bytes in (len(windows[0]), len(data) - block_bytes, len(data) - 1):
        store.put("short", data[:size_bytes])
        with pytest.raises(Damaged, match="shorter"):
            for window in store.stream("short", 0, scratch(len(data)), block_bytes):
                assert len(window) % block_bytes == 0


def test_a_wrong_size_is_damage(store):
    store.put("a", bytes(5000))
    store.put("empty", b"")
    with pytest.raises(Damaged, match="larger than the 4999"):
        store.get("a", 4999)
    for key, offset, size_bytes in [("a", 0, 8192), ("a", 4999, 2), ("a", 5000, 1), ("a", 9999, 0)]:
        with pytest.raises(Damaged, match="shorter"):
            read_range(store, key, offset, scratch(size_bytes))
    with pytest.raises(Damaged, match="shorter"):
        read_range(store, "empty", 0, scratch(1))


def test_absence(store):
    assert store.children("") == store.walk("") == store.children("a/b") == store.walk("a") == []
    store.delete([])
    store.delete(["never/written"])
    store.put("a/b", b"x")
    for key in ("missing", "a", "a/b/c"):
        with pytest.raises(FileNotFoundError):
            store.get(key, 10)
        with pytest.raises(FileNotFoundError):
            read_range(store, key, 0, scratch(1))
    assert store.children("a/b") == store.walk("a/b") == []


def test_listings_are_fresh_and_stop_at_name_boundaries(open_at):
    store, other = open_at("run"), open_at("run")
    open_at("run2").put("x", b"")
    assert store.children("") == []
    unfinished = temporary_key("a/3")
    for key in ("a/1", "a/b/2", "ab/1", "top", unfinished):
        other.put(key, b"")
    assert store.children("") == ["a", "ab", "top"]
    assert store.children("a") == ["1", "b"]
    assert store.walk("a") == [unfinished, "a/1", "a/b/2"]
    other.delete(["a/b/2", "ab/1"])
    assert store.children("") == ["a", "top"]
    assert store.children("a") == ["1"]


def test_a_stamp_changes_with_an_object_and_not_otherwise(store):
    assert store.stamps("c") == {}
    for key in ("c/same", "c/shorter", "c/other", "c/folder/x", temporary_key("c/late")):
        store.put(key, b"good")
    before = store.stamps("c")
    assert sorted(before) == store.children("c") == ["folder", "other", "same", "shorter"]
    store.get("c/same", 4), store.sync("c")
    store.put("c/shorter", b"goo")
    # Some clocks are coarse.
    eventually(lambda: store.put("c/other", b"evil") or store.stamps("c")["other"] != before["other"], 5)
    after = store.stamps("c")
    assert after["same"] == before["same"] and after["shorter"] != before["shorter"]


def test_keys_are_text_not_patterns(open_at):
    store = open_at("r[u]n é*#1")
    odd = ["a*", "a?", "a[b]", "a b+c", "a%41", "é中", "a#b", "a&<b>", "a?versionId=1"]
    for name in [*odd, "ab"]:
        store.put(f"[d]/{name}", name.encode())
    assert store.children("[d]") == sorted([*odd, "ab"])
    assert [store.get(f"[d]/{name}", 99).decode() for name in odd] == odd
    store.delete(f"[d]/{name}" for name in odd)
    assert store.walk("") == ["[d]/ab"]
    assert open_at("r[u]n é*#2").walk("") == []


def test_keys_cannot_leave_the_root(store):
    for key in ("../x", "/x", "a/../../x", "a//b", "a/", ".", "a\0"):
        for call in (
            lambda key: store.put(key, b""),
            lambda key: store.stage(key, scratch(1)),
            lambda key: store.create(key, b""),
            lambda key: store.get(key, 1),
            lambda key: read_range(store, key, 0, scratch(1)),
            lambda key: store.delete([key]),
            store.sync,
            store.children,
            store.stamps,
            store.walk,
        ):
            with pytest.raises(InvalidArgument, match="not a storage key"):
                call(key)


def test_create_keeps_the_first(store):
    assert store.create("claims/1", b"first")
    for late in (b"other", b"firs", b""):
        assert not store.create("claims/1", late)
    assert store.create("claims/1", b"first")
    assert store.get("claims/1", 5) == b"first"
    assert store.walk("") == ["claims/1"]


def test_one_racer_wins_a_create(store):
    with ThreadPoolExecutor(6) as pool:
        for round_ in range(4):
            key = f"claims/{round_}"
            won = list(pool.map(store.create, [key] * 6, [bytes([racer]) for racer in range(6)]))
            assert won.count(True) == 1
            assert store.get(key, 1) == bytes([won.index(True)])


def test_probe_passes_and_leaves_nothing(store):
    found = probe(store)
    assert (found.writable, found.exclusive_create, found.error) == (True, True, None)
    assert store.walk("") == []


def test_temporary_names_tell_their_final_name():
    for key in ("a", "a/b/zarr.json", "a/.hidden", "a/x.partial"):
        assert not is_temporary(key)
        assert is_temporary(temporary_key(key))
        assert final_name(temporary_key(key)) == final_name(key) == key
        assert final_name(temporary_key(key) + "/candidate") == key
