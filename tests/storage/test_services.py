"""The documented limits of S3 Express, R2, KMS and Google, played by a proxy; and Azure on its emulator."""

import base64
import os
import time
from collections import Counter
from contextlib import closing
from functools import partial
from http.client import HTTPConnection

import google_crc32c
import pytest

import mithril_ckpt as mc
from mithril_ckpt.errors import StorageError
from mithril_ckpt.storage import retry
from mithril_ckpt.storage.locations import open_store
from mithril_ckpt.storage.probe import probe
from tests.support.agents import eventually
from tests.support.azure import azure_options, azurite_server, new_container
from tests.support.proxy import FaultyProxy, refusal
from tests.support.runs import (
    assert_holds,
    close_run,
    committed,
    open_run,
    save_and_wait,
    save_steps,
    state_at,
)
from tests.support.stores import read_range

CHUNK = os.urandom(1 << 20)
TOO_SOON = refusal(429, "TooManyRequests")
SESSION = """<CreateSessionResult><Credentials><SessionToken>dummy-session</SessionToken>
<SecretAccessKey>dummy</SecretAccessKey><AccessKeyId>dummy</AccessKeyId>
<Expiration>2099-01-01T00:00:00Z</Expiration></Credentials></CreateSessionResult>"""


@pytest.fixture
def proxy(s3):
    with FaultyProxy(s3.endpoint) as proxy:
        yield proxy


def checksums(seen):
    return {
        name: value
        for name, value in seen.headers.items()
        if name.startswith(("content-md5", "x-amz-checksum-"))
    }


def test_s3_express_gets_a_crc32c_with_every_upload_and_never_an_md5(s3, proxy):
    name = f"{s3.name}--use1-az4--x-s3"
    with closing(HTTPConnection(proxy.upstream.netloc)) as moto:  # boto3 would ask it for a session.
        moto.request("PUT", f"/{name}")
        assert moto.getresponse().status == 200
    sessions = proxy.inject((200, SESSION.encode()), None, path="?session")
    refused = proxy.inject("unsupported", None, when=lambda seen: "content-md5" in seen.headers)
    store = open_store(f"s3://{name}/run", s3.through(proxy).options)
    store.put("record", b"record")
    store.stage("chunk", memoryview(CHUNK))
    sent = [checksums(seen) for seen in proxy.requests if seen.method == "PUT"]
    crcs = [base64.b64encode(google_crc32c.Checksum(data).digest()).decode() for data in (b"record", CHUNK)]
    assert sent == [{"x-amz-checksum-crc32c": crc} for crc in crcs]

    reader = open_store(store.url, s3.through(proxy).options)
    proxy.requests.clear()
    assert read_range(reader, "chunk", 0, memoryview(bytearray(len(CHUNK)))) == CHUNK
    assert [seen.headers.get("x-amz-s3session-token") for seen in proxy.requests] == [None, "dummy-session"]
    assert probe(store).exclusive_create
    assert all(len(checksums(seen)) == 1 for seen in proxy.requests if seen.method != "GET")
    assert (sessions.fired, refused.fired) == (2, 0)


@pytest.mark.parametrize("calculation", ["when_required", "when_supported"])
def test_each_record_and_bulk_delete_has_exactly_one_checksum(s3, proxy, calculation):
    options = s3.through(proxy).options | {"config_kwargs": {"request_checksum_calculation": calculation}}
    store = open_store(s3.url, options)
    store.put("a", b"record")
    store.delete(["a"])
    put, delete = proxy.requests
    assert list(checksums(put)) == [
        "content-md5" if calculation == "when_required" else "x-amz-checksum-crc32"
    ]
    assert list(checksums(delete)) == ["content-md5"] and "x-amz-sdk-checksum-algorithm" not in delete.headers


def pin(me):
    me.ckpt.pin(1, "best")


def test_ranks_do_not_queue_for_the_keys_that_they_share(s3, proxy, launch, monkeypatch):
    """R2 allows one write a second to a key. Here there is one for ever, so no wait can hide a second."""
    monkeypatch.setenv("MITHRIL_LOG_INTERVAL", "0")
    job = launch.job("aaa")
    job.call(open_run, s3.url, storage_options=s3.through(proxy).options, timeout=60)
    # All have seen the epoch free before any claims it.
    gate = proxy.inject("stall", 3, method="PUT", path="/epochs/1/")
    written = set()
    limit = proxy.inject(
        TOO_SOON, None, method="PUT", when=lambda seen: seen.path in written or written.add(seen.path)
    )
    for rank in job:
        rank.start(save_and_wait, [1], "remote")
    eventually(lambda: gate.fired == 3)
    gate.stop()
    for rank in job:
        rank.result()
    writes = Counter(seen.path for seen in proxy.requests if seen.method == "PUT")
    assert [path for path, count in writes.items() if count > 1 and "probe" not in path] == [
        f"/{s3.name}/epochs/1/zarr.json"
    ]
    job.call(pin)
    job.call(close_run)
    assert limit.fired >= 4 and committed(s3.url, s3.options) == [1]
    assert mc.load(s3.url, "best", storage_options=s3.options)["step"] == 1


def test_a_key_that_changes_is_written_once_its_second_is_over(s3, proxy, monkeypatch):
    """As the agent rewrites a page of the event log: with no timeout of its own."""
    monkeypatch.setattr(retry, "PAUSES_S", ())
    store = open_store(s3.url, s3.through(proxy).options)
    store.put("page", b"old")
    since_s = []

    def within_a_second(_):
        since_s.append(time.monotonic())
        return since_s[-1] - since_s[0] < 1

    limit = proxy.inject(TOO_SOON, None, method="PUT", when=within_a_second)
    assert not store.create("page", b"new")
    store.put("page", b"new")
    assert limit.fired and store.get("page", 3) == b"new"


def test_a_refusal_that_is_slow_to_arrive_is_not_the_last_try(s3, proxy):
    """It tells of the moment when the request was made, at which the key's second may not have been over."""
    store = open_store(s3.url, s3.through(proxy).options, timeout_s=1)
    first = proxy.inject(TOO_SOON, method="PUT")
    slow = proxy.inject(TOO_SOON, method="PUT", when=lambda _: not time.sleep(1))
    store.put("page", b"new")
    assert first.fired and slow.fired and store.get("page", 3) == b"new"


@pytest.mark.parametrize(
    "reply",
    [(403, "AccessDenied", "not authorized to perform: kms:GenerateDataKey"), (400, "KMS.DisabledException")],
)
def test_a_refusal_by_kms_names_its_permissions(s3, proxy, reply):
    with proxy.outage(refusal(*reply)), pytest.raises(StorageError, match="and kms:Decrypt") as caught:
        open_store(s3.url, s3.through(proxy).options).put("a", b"")
    assert not caught.value.transient


@pytest.mark.parametrize("status", [401, 403, 400, 410, 429, 499])
def test_refusals_through_gcsfs_are_told_apart(proxy, monkeypatch, status):
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # It would call Google's gRPC service.
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    import gcsfs

    assert gcsfs.GCSFileSystem is gcsfs.core.GCSFileSystem
    monkeypatch.setattr(gcsfs.retry, "is_retriable", lambda _: False)  # Its own tries take half a minute.
    monkeypatch.setattr(retry, "BRIEF_TIMEOUT_S", 0)
    monkeypatch.setattr(retry, "PAUSES_S", (0,))
    store = open_store("gs://bucket/run", {"token": "anon", "endpoint_url": proxy.endpoint})
    body = b'{"error": {"code": %d, "message": "Refused by the proxy."}}' % status
    reply = 400 if status == 499 else status, body  # gcsfs raises a 499 only if it reads it in the body.
    for call in (
        lambda: store.put("a", b"x"),
        lambda: store.create("a", b"x"),
        lambda: store.get("a", 1),
        lambda: store.children(""),
        lambda: store.delete(["a"]),
    ):
        with proxy.outage(reply) as outage, pytest.raises(StorageError, match="by the proxy") as caught:
            call()
        assert outage.fired
        assert caught.value.transient == (status in (410, 429, 499))
        assert isinstance(caught.value, retry.Throttled) == (status == 429)
        assert ("Check the credentials" in str(caught.value)) == (status in (401, 403))


@pytest.fixture
def azurite():
    with azurite_server() as endpoint:
        yield endpoint


def test_a_run_on_azure_and_its_refusals(azurite):
    root, options = f"{new_container(azurite)}/run", azure_options(azurite)
    for step in (1, 2):
        with mc.Checkpointer(root, storage_options=options, keep=1) as ckpt:
            assert (ckpt.restore(state_at(0)) is None) == (step == 1)
            save_steps(ckpt, [step])
    assert committed(root, options) == [2]
    assert_holds(mc.load(root, storage_options=options), 2)
    for url, given, cause in [
        (root, azure_options(azurite, key="d3Jvbmc="), "Check the credentials"),
        ("az://no-such-container/run", options, "container does not exist"),
    ]:
        store = open_store(url, given)
        for call in (partial(store.children, ""), partial(store.get, "a", 1), partial(store.put, "a", b"")):
            with pytest.raises(StorageError, match=cause) as caught:
                call()
            assert not caught.value.transient
