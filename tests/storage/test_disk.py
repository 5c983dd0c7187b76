import errno
import fcntl
import mmap
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mithril_ckpt.errors import StorageError
from mithril_ckpt.storage import disk, retry
from mithril_ckpt.storage.disk import DiskStore
from mithril_ckpt.storage.probe import probe
from mithril_ckpt.storage.store import final_name, is_temporary
from mithril_ckpt.tiers.root import Root
from tests.support.stores import read_range

CALLS = {
    *("open", "close", "read", "pwrite", "preadv", "fsync", "rename", "link"),
    *("unlink", "mkdir", "rmdir", "scandir", "listdir", "stat", "fstat"),
}


class SpyingOs:
    """A double for the `os` that the disk store sees: it records the calls, and fails those chosen."""

    def __init__(self):
        self.calls = []
        self.fail = lambda name: None
        self.fired = 0

    def __getattr__(self, name):
        real = getattr(os, name)
        if name not in CALLS:
            return real

        def call(first, *rest):
            path = os.readlink(f"/proc/self/fd/{first}") if isinstance(first, int) else first
            direct = isinstance(first, int) and bool(fcntl.fcntl(first, fcntl.F_GETFL) & os.O_DIRECT)
            if code := self.fail(name):
                self.fired += 1
                if name == "close":
                    real(first)
                raise OSError(code, os.strerror(code))
            result = real(first, *rest)
            self.calls.append((name, path, direct))
            return result

        return call

    def paths(self, name):
        return [path for called, path, _ in self.calls if called == name]


@pytest.fixture
def spy(monkeypatch):
    monkeypatch.setattr(disk, "os", SpyingOs())
    monkeypatch.setattr(retry, "PAUSES_S", (0, 0))
    return disk.os


def page_aligned(data):
    view = memoryview(mmap.mmap(-1, len(data)))
    view[:] = data
    return view


def up_to_the_mount(folder):
    return [str(each) for each in (folder, *folder.parents) if each.stat().st_dev == folder.stat().st_dev]


def test_put_syncs_the_file_before_the_rename_and_every_new_folder(tmp_path, spy):
    root = tmp_path / "new" / "run"
    DiskStore(root).put("a/b/c", b"x")
    order = [(name, path) for name, path, _ in spy.calls if name in ("pwrite", "fsync", "rename")]
    at = [name for name, _ in order].index("rename")
    temporary = order[at][1]
    assert final_name(temporary) == f"{root}/a/b/c" != temporary
    assert order[at - 2 : at] == [("pwrite", temporary), ("fsync", temporary)]
    assert order[at + 1 :] == [("fsync", folder) for folder in up_to_the_mount(root / "a/b")]


def test_the_folders_above_the_root_are_synced_once_and_again_for_a_new_root(tmp_path, spy):
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "disk")
    store, root = DiskStore(tmp_path / "link/run"), tmp_path / "disk/run"

    def synced_by_a_put():
        spy.calls.clear()
        store.put("a", b"")
        return spy.paths("fsync")[1:]

    assert synced_by_a_put() == up_to_the_mount(root)
    assert synced_by_a_put() == [str(root)]
    shutil.rmtree(root)
    assert synced_by_a_put() == up_to_the_mount(root)


def test_sync_covers_folders_that_another_writer_made(tmp_path, spy):
    (tmp_path / "a/b").mkdir(parents=True)
    store = DiskStore(tmp_path)
    store.stage("a/b/0", page_aligned(bytes(4096)))
    store.sync("a/b")
    assert spy.paths("fsync")[1:] == up_to_the_mount(tmp_path / "a/b")


def test_delete_syncs_what_is_left_and_spares_the_root_and_strangers(tmp_path, spy):
    store = DiskStore(tmp_path / "run")
    for key in ("a/b/c/0", "a/notes"):
        store.put(key, b"")
    spy.calls.clear()
    store.delete(["a/b/c/0", "a"])
    assert f"{store.url}/a" in spy.paths("fsync")
    assert os.listdir(tmp_path / "run/a") == ["notes"]
    store.delete(["a/notes"])
    assert os.listdir(tmp_path / "run") == []


def test_walk_and_delete_do_not_follow_a_link_out(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/precious").touch()
    store = DiskStore(tmp_path / "run")
    store.put("a/0", b"")
    (tmp_path / "run/a/link").symlink_to(tmp_path / "outside")
    store.delete(store.walk(""))
    assert (tmp_path / "outside/precious").exists()


def test_aligned_chunks_use_direct_io_and_others_fall_back(tmp_path, spy):
    store = DiskStore(tmp_path)
    if not probe(store).direct_io:
        pytest.skip("this file system has no direct I/O")
    data = os.urandom(3 * 4096)
    for start, size_bytes in [(0, 8192), (1, 8192), (0, 5000)]:
        spy.calls.clear()
        store.stage("c", page_aligned(data)[start : start + size_bytes])
        scratch = page_aligned(bytes(len(data)))[start : start + size_bytes]
        assert read_range(store, "c", 0, scratch) == data[start : start + size_bytes]
        modes = [direct for name, _, direct in spy.calls if name in ("pwrite", "preadv")]
        if start == 0:  # some file systems take any address
            assert modes == [size_bytes == 8192] * 2


def test_a_file_system_that_refuses_direct_writes_gets_buffered_ones(tmp_path, spy, monkeypatch):
    real, refusals = fcntl.fcntl, []

    def without_direct_io(fd, command, flags=0):
        if command == fcntl.F_SETFL and flags & os.O_DIRECT:
            refusals.append(fd)
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(fd, command, flags)

    monkeypatch.setattr(fcntl, "fcntl", without_direct_io)
    found = probe(DiskStore(tmp_path))
    assert found.writable and not found.direct_io and refusals


def test_short_writes_and_reads_are_continued(tmp_path, spy):
    spy.pwrite = lambda fd, data, offset: os.pwrite(fd, data[:1000], offset)
    spy.preadv = lambda fd, buffers, offset: os.preadv(fd, [buffers[0][:1000]], offset)
    data, store = os.urandom(8192), DiskStore(tmp_path)
    store.stage("c", page_aligned(data))
    assert read_range(store, "c", 0, page_aligned(bytes(8192))) == data


OPERATIONS = {
    "put": (lambda store: store.put("a/old", b"new"), None),
    "put in a new folder": (lambda store: store.put("b/c/d", b"new"), None),
    "stage": (lambda store: store.stage("a/old", memoryview(b"new")), None),
    "create": (lambda store: store.create("a/claim", b"new"), True),
    "create a taken key": (lambda store: store.create("a/old", b"new"), False),
    "get": (lambda store: store.get("a/old", 3), b"old"),
    "read": (lambda store: read_range(store, "a/old", 1, memoryview(bytearray(2))), b"ld"),
    "children": (lambda store: store.children("a"), ["old"]),
    "walk": (lambda store: store.walk(""), ["a/old"]),
    "delete": (lambda store: store.delete(["a/old"]), None),
}


@pytest.mark.parametrize("for_good", [False, True])
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_system_call_fails_in_turn(tmp_path, spy, name, for_good):
    operation, expected = OPERATIONS[name]
    descriptors = len(os.listdir("/proc/self/fd"))
    for spared in range(100):
        root = tmp_path / str(spared)
        (root / "a").mkdir(parents=True)
        (root / "a/old").write_bytes(b"old")
        turns = iter([None] * spared + [errno.EIO] * (1000 if for_good else 1))
        spy.fired, spy.fail = 0, lambda _, turns=turns: next(turns, None)
        try:
            assert operation(DiskStore(root)) == expected
        except StorageError as error:
            assert for_good and error.transient and str(root) in str(error)
        for path in filter(lambda path: path.is_file(), root.rglob("*")):
            assert for_good if is_temporary(path.name) else path.read_bytes() in (b"old", b"new")
        if not spy.fired:
            break
    assert 0 < spared < 99
    assert len(os.listdir("/proc/self/fd")) <= descriptors


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS])
def test_a_fault_that_needs_a_person_is_not_retried_and_loses_nothing(tmp_path, spy, code):
    store = DiskStore(tmp_path)
    store.put("a", b"old")
    spy.fail = lambda name: code if name == "pwrite" else None
    with mmap.mmap(-1, 4096) as slot, memoryview(slot) as view, pytest.raises(StorageError) as caught:
        store.stage("a", view)
    assert os.strerror(code) in str(caught.value) and not caught.value.transient
    assert (spy.fired, store.walk(""), store.get("a", 3)) == (1, ["a"], b"old")


def test_a_failed_sync_is_reported_since_a_second_would_falsely_succeed(tmp_path, spy):
    spy.fail = lambda name: errno.EIO if name == "fsync" and not spy.fired else None
    with pytest.raises(StorageError, match="Cannot sync"):
        DiskStore(tmp_path).sync("")


@pytest.mark.parametrize("below", ["", "run"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_root_that_is_a_file_is_an_error_not_absence(tmp_path, name, below):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="A file stands where a folder belongs") as caught:
        OPERATIONS[name][0](DiskStore(tmp_path / "file" / below))
    assert not caught.value.transient


def test_an_unreadable_root_is_an_error_not_absence(tmp_path, spy):
    spy.fail = lambda _: errno.EACCES
    for name in ("get", "children", "walk"):
        with pytest.raises(StorageError, match="Permission denied"):
            OPERATIONS[name][0](DiskStore(tmp_path))
    found = probe(DiskStore(tmp_path))
    assert not found.writable and "Permission denied" in str(found.error)


def test_odd_files_do_not_hang(tmp_path):
    store = DiskStore(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileNotFoundError):
        store.get("pipe", 10)
    (tmp_path / "broken").symlink_to(tmp_path / "nowhere")
    with pytest.raises(StorageError, match="broken link"):
        store.put("broken/a", b"")


def test_create_is_exclusive_without_links(tmp_path, monkeypatch):
    refused = []

    def no_links(*paths):
        refused.append(paths)
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", no_links)
    store = DiskStore(tmp_path)
    with ThreadPoolExecutor(6) as pool:
        for key in map(str, range(30)):
            won = list(pool.map(store.create, [key] * 6, [bytes([racer]) for racer in range(6)]))
            assert won.count(True) == 1
            assert store.get(key, 1) == bytes([won.index(True)])
    assert len(refused) >= 180
    assert sorted(os.listdir(tmp_path)) == sorted(map(str, range(30)))

    gate = tmp_path / f".claim.{'0' * 16}.partial"
    gate.mkdir()
    (gate / "candidate").write_bytes(b"of a writer that died in the gate")
    assert not store.create("claim", b"late")
    assert store.get("claim", 99) == b"of a writer that died in the gate"


CHURN = """
import contextlib, sys
from mithril_ckpt.storage.disk import DiskStore
store, data = DiskStore(sys.argv[1]), b"x" * 8192
print(flush=True)
sys.stdin.readline()
won = [key for key in map(str, range(20)) if store.create("claims/" + key, sys.argv[2].encode())]
for _ in range(40):
    store.stage("a/b/c/0", memoryview(data))
    store.sync("a/b/c")
    assert store.create("a/b/commit", data)
    for key in ("a/b/c/0", "a/b/commit"):
        with contextlib.suppress(FileNotFoundError):
            assert store.get(key, 8192) == data
    store.delete(store.walk("a"))
print(*won)
"""


def test_processes_write_and_delete_the_same_keys(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([sys.executable, "-c", CHURN, tmp_path, name], **pipes) for name in "abcd"]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        print(file=worker.stdin, flush=True)
    won = [int(key) for worker in workers for key in worker.communicate()[0].split()]
    assert [worker.returncode for worker in workers] == [0] * 4
    assert sorted(won) == list(range(20))
    assert DiskStore(tmp_path).walk("a") == []


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EROFS])
def test_a_full_disk_has_an_error_of_its_own(tmp_path, spy, code):
    spy.fail = {"fsync": code}.get
    store = DiskStore(tmp_path)
    for call in (lambda: store.put("a", b""), lambda: store.sync("")):
        with pytest.raises(StorageError) as caught:
            call()
        assert isinstance(caught.value, retry.DiskFull) == (code != errno.EROFS)
        assert not caught.value.transient
    assert spy.fired == 2


@pytest.mark.parametrize("before", ["get", "takes_direct_io", "create"])
def test_an_agent_that_tidies_during_a_probe_causes_no_alarm(tmp_path, monkeypatch, before):
    store, swept = DiskStore(tmp_path), []
    real = getattr(store, before)

    def after_tidying(*args):
        if not swept:
            swept.extend(store.unfinished(""))
            Root.at(tmp_path).tidy()
            assert not store.unfinished("")
        return real(*args)

    monkeypatch.setattr(store, before, after_tidying)
    assert probe(store).error is None and swept
