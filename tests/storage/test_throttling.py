"""A service that asks for patience is waited for, and what was stored before a failure is not sent again."""

import errno
import os
import signal
import threading
import time
from collections import Counter
from contextlib import closing

import pytest
import torch.distributed as dist

import mithril_ckpt as mc
from mithril_ckpt.errors import StorageError
from mithril_ckpt.storage import bucket, disk, retry
from mithril_ckpt.tiers.root import Root
from tests.support.agents import eventually
from tests.support.commands import mithril
from tests.support.proxy import FaultyProxy, refusal
from tests.support.runs import assert_holds, restore_and_check, save_steps, state_at
from tests.support.stores import read_range

SIZE = 9_000_000  # Three chunks.
MORE_THAN_THE_QUICK_TRIES = len(retry.PAUSES_S) + 3


@pytest.fixture
def proxy(s3, monkeypatch):
    monkeypatch.setenv("MITHRIL_LOG_INTERVAL", "0")
    monkeypatch.setattr(retry, "PAUSES_S", (0, 0, 0, 0))
    monkeypatch.setattr(retry, "_LONGEST_BACKOFF_S", 0.02)
    monkeypatch.setattr(retry, "BRIEF_TIMEOUT_S", 0)  # So only a timeout that was passed on can help.
    with FaultyProxy(s3.endpoint) as proxy:
        yield proxy


@pytest.fixture
def options(s3, proxy):
    return s3.through(proxy).options


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A folder with step 1, and the receipt of its piece."""
    folder = tmp_path_factory.mktemp("source")
    with mc.Checkpointer(folder) as ckpt:
        save_steps(ckpt, [1], SIZE)
    root = Root.at(folder)
    (receipt,) = root.holdings(root.claim_of(1).run).receipts
    assert receipt.geometry.chunks == 3
    return root, receipt


def copy(source, target):
    root, receipt = source
    with closing(root.open(receipt)) as reader:
        target.put(receipt, reader, root.where)
    target.claim(root.claim_of(1))
    target.commit([receipt])


@pytest.fixture
def run(source, s3):
    copy(source, Root.at(f"{s3.url}/run", s3.options))
    return f"{s3.url}/run"


def chunk_requests(proxy, method):
    return Counter(seen.path[-1] for seen in proxy.requests if seen.method == method and "/c/" in seen.path)


@pytest.mark.parametrize(
    "reply",
    [
        (503, "SlowDown"),
        (400, "ThrottlingException"),
        (400, "KMS.ThrottlingException"),
        (403, "RequestThrottled"),
        (509, "BandwidthLimitExceeded"),
        (429, "AnyCodeAtAll"),
    ],
    ids=lambda reply: reply[1],
)
def test_every_way_to_ask_for_patience_is_understood(s3, proxy, options, reply):
    store = Root.at(s3.url, options, timeout_s=120).store
    for method, call, expected in [
        ("PUT", lambda: store.put("a", b"x"), None),
        ("GET", lambda: read_range(store, "a", 0, memoryview(bytearray(1))), b"x"),
        ("POST", lambda: store.delete(["a"]), None),
    ]:
        fault = proxy.inject(refusal(*reply), 2 * MORE_THAN_THE_QUICK_TRIES, method=method)
        assert call() == expected
        assert fault.fired == 2 * MORE_THAN_THE_QUICK_TRIES


def test_only_throttling_is_waited_for_and_only_until_the_timeout(s3, proxy, options, monkeypatch):
    for kind in ("reset", "unavailable", "gateway_502"):
        with proxy.outage(kind) as outage, pytest.raises(StorageError):
            Root.at(s3.url, options, timeout_s=1e6).epochs()
        assert 5 <= outage.fired <= 10
    monkeypatch.setattr(bucket, "_WARN_AFTER_S", 0)
    started_s = time.monotonic()
    with (
        proxy.outage("503"),
        pytest.warns(mc.CheckpointWarning, match="is throttling requests"),
        pytest.raises(StorageError, match=r"SlowDown.*raise the timeout") as caught,
    ):
        mc.load(s3.url, storage_options=options, timeout=0.5)
    assert caught.value.transient and time.monotonic() - started_s >= 0.5


def test_every_reader_waits_for_a_throttled_chunk_and_reads_no_other_twice(run, proxy, options, tmp_path):
    def restore():
        with mc.Checkpointer(run, storage_options=options) as ckpt:
            restore_and_check(ckpt, size=SIZE)

    flags = [f"--storage-option={name}={options[name]}" for name in ("endpoint_url", "key", "secret")]
    for read in (
        restore,
        lambda: assert_holds(mc.load(run, storage_options=options), 1),
        lambda: mc.load_into(state_at(0, SIZE), run, storage_options=options),
        lambda: mc.open_zarr(run, storage_options=options)["weights"][SIZE // 2],
        lambda: mithril("verify", run, *flags),
    ):
        proxy.requests.clear()
        fault = proxy.inject("503", MORE_THAN_THE_QUICK_TRIES, path="/c/1")
        read()
        reads = chunk_requests(proxy, "GET")
        assert fault.fired == MORE_THAN_THE_QUICK_TRIES and reads["0"] <= 1 and reads["2"] <= 1


def test_ctrl_c_ends_the_wait_of_every_thread(run, proxy, options):
    proxy.inject("503", None, path="/c/")

    def interrupt():
        eventually(lambda: len(chunk_requests(proxy, "GET")) == 3)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        mc.load(run, storage_options=options, timeout=1e6)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("mithril storage")]


def test_damage_is_reported_without_waiting_for_a_chunk_that_is_throttled(run, s3, proxy, options):
    throttled = proxy.inject("503", None, path="/c/0")
    proxy.inject("503", None, path="/c/2", when=lambda _: not throttled.fired)
    Root.at(run, s3.options).store.delete(["snapshots/e1-g0-s1/rank-0/c/2"])
    with pytest.raises(mc.Damaged, match="c/2 is missing"):
        mc.load(run, storage_options=options, timeout=1e6)
    assert throttled.fired


def load_on_each_rank(me, run, options, timeouts):
    state = {"step": 0}
    mc.load_into(state, run, storage_options=options, timeout=timeouts[dist.get_rank()])
    return state["step"]


def test_ranks_do_not_blame_the_one_that_waits_for_the_root(run, proxy, options, launch):
    job, since_s = launch.job("aa"), []
    job.call(load_on_each_rank, run, options, [120, 120])  # Imports are slow, and are not progress.

    def for_five_seconds(_):
        since_s.append(time.monotonic())
        return since_s[-1] - since_s[0] < 5

    fault = proxy.inject("503", None, path="prefix=run/commits", when=for_five_seconds)
    assert job.call(load_on_each_rank, run, options, [120, 4]) == [1, 1] and fault.fired


@pytest.mark.filterwarnings("ignore::mithril_ckpt.CheckpointWarning")
def test_the_agent_reports_throttling_and_then_goes_on_from_the_chunks_it_has(s3, proxy, options):
    with mc.Checkpointer(s3.url, storage_options=options) as ckpt:
        fault = proxy.inject("503", None, method="PUT", path="/c/1")
        handle = save_steps(ckpt, [1], SIZE)
        eventually(lambda: any("SlowDown" in heard.message for heard in ckpt._session.health.faults))
        fault.stop()
        handle.wait("remote")
    assert chunk_requests(proxy, "PUT") == {"0": 1, "1": fault.fired + 1, "2": 1}
    assert_holds(mc.load(s3.url, storage_options=s3.options), 1)


@pytest.mark.parametrize(("fails_at", "pruned"), [("/c/2", True), ("manifest", False), ("rank-0/zarr", True)])
def test_an_upload_that_goes_on_replaces_what_retention_took(source, s3, proxy, options, fails_at, pruned):
    target = Root.at(s3.url, options)
    target.store.concurrency = 1
    proxy.inject("denied", path=fails_at)
    with pytest.raises(StorageError, match="AccessDenied"):
        copy(source, target)
    if pruned:
        Root.at(s3.url, s3.options).delete(source[1].snapshot)
    copy(source, target)
    assert chunk_requests(proxy, "PUT")["0"] == 1 + pruned
    assert_holds(mc.load(s3.url, storage_options=s3.options), 1)


@pytest.mark.parametrize(("unsynced", "written_again"), [("/c", 3), ("/c/.2.", 1), ("/.manifest", 0)])
def test_no_chunk_is_trusted_after_a_failed_sync_of_its_folder(
    source, tmp_path, monkeypatch, unsynced, written_again
):
    def is_chosen(path):
        return path.endswith(unsynced) if unsynced == "/c" else unsynced in path

    def failing_fsync(fd, fsync=os.fsync):
        if is_chosen(os.readlink(f"/proc/self/fd/{fd}")):
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(fd)

    def inodes():
        return {(path.stat().st_ino, path.stat().st_mtime_ns) for path in tmp_path.glob("snapshots/*/*/c/*")}

    monkeypatch.setattr(disk.DiskStore, "concurrency", 1)
    target = Root.at(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(retry.DiskFull):
        patch.setattr(os, "fsync", failing_fsync)
        copy(source, target)
    before = inodes()
    copy(source, target)
    assert len(inodes() - before) == written_again
    assert_holds(mc.load(tmp_path), 1)
