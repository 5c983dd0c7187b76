"""S3 through a faulty proxy, and the traps of the services and libraries."""

import logging
import mmap
import os
import socket
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from mithril_ckpt.errors import StorageError
from mithril_ckpt.storage import retry, s3_client
from mithril_ckpt.storage.bucket import BucketStore
from mithril_ckpt.storage.locations import open_store
from mithril_ckpt.storage.probe import probe
from tests.support.proxy import FaultyProxy
from tests.support.s3 import ACCESS_KEY, SECRET_KEY, https_moto_server, minio_binary, new_bucket
from tests.support.stores import read_range

CHUNK = os.urandom(1 << 20)
OPERATIONS = {
    "put": (lambda store: store.put("a/small", b"new"), None),
    "stage": (lambda store: store.stage("a/chunk", memoryview(CHUNK)), None),
    "create": (lambda store: store.create("claim", b"mine"), True),
    "get": (lambda store: store.get("a/chunk", len(CHUNK)), CHUNK),
    "read": (lambda store: read_range(store, "a/chunk", 9, memoryview(bytearray(len(CHUNK) - 9))), CHUNK[9:]),
    "children": (lambda store: store.children("a"), ["chunk", "small"]),
    "walk": (lambda store: store.walk("a"), ["a/chunk", "a/small"]),
    "delete": (lambda store: store.delete(["claim"]), None),
}


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(retry, "PAUSES_S", (0, 0, 0))
    monkeypatch.setattr(retry, "_FIRST_BACKOFF_S", 0.001)


@pytest.fixture(params=["s3", "minio"])
def bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def proxy(bucket):
    with FaultyProxy(bucket.endpoint) as proxy:
        yield proxy


def through(bucket, proxy, **options):
    return open_store(f"{bucket.url}/run", bucket.through(proxy).options | options)


@pytest.fixture
def store(bucket, proxy):
    return through(bucket, proxy)


on_moto = pytest.mark.parametrize("bucket", ["s3"], indirect=True)
on_minio = pytest.mark.parametrize("bucket", ["minio"], indirect=True)


def test_every_operation_rides_out_passing_faults(store, proxy):
    for kind in ("503", "500", "conflict", "reset", "lost_reply", "gateway_502"):
        for name, (operation, expected) in OPERATIONS.items():
            fault = proxy.inject(kind, 2)
            assert operation(store) == expected, (kind, name)
            assert fault.fired == 2
    for name in ("get", "read", "walk"):
        fault = proxy.inject("cut_body", 2)
        assert OPERATIONS[name][0](store) == OPERATIONS[name][1]
        assert fault.fired == 2


def test_a_stream_that_breaks_off_goes_on_after_its_last_window(store, proxy):
    data = os.urandom(15 << 20)
    store.put("a", data)
    fault = proxy.inject("cut_body", 2, method="GET")
    assert read_range(store, "a", 0, memoryview(bytearray(len(data)))) == data
    assert fault.fired == 2
    ranges = [seen.headers["range"] for seen in proxy.requests if seen.method == "GET"]
    starts = [int(span.removeprefix("bytes=").partition("-")[0]) for span in ranges]
    assert len(starts) == 3 and starts[-1] > 0


@on_moto
@pytest.mark.parametrize("kind", ["unavailable", "reset", "denied", "gateway_404"])
def test_an_outage_is_an_error_never_absence_and_its_end_is_noticed(store, proxy, kind):
    for operation, expected in OPERATIONS.values():
        with proxy.outage(kind) as outage, pytest.raises(StorageError, match=store.url) as caught:
            operation(store)
        assert caught.value.transient == (kind in ("unavailable", "reset"))
        assert outage.fired >= 4 if caught.value.transient else outage.fired == 1
        assert operation(store) == expected


@on_moto
def test_replies_that_are_not_what_was_asked_for_are_refused(store, proxy):
    store.put("a", b"0123456789")
    with proxy.outage("gateway_200"), pytest.raises(StorageError, match="not an S3 listing"):
        store.children("")
    with proxy.outage("ignore_range"), pytest.raises(StorageError, match="not the range"):
        read_range(store, "a", 5, memoryview(bytearray(2)))


@on_moto
@pytest.mark.parametrize("kind", ["stall", "stall_upload", "stall_body"])
def test_a_stall_ends_and_lets_go_of_the_slot(bucket, proxy, kind, monkeypatch):
    monkeypatch.setattr(retry, "PAUSES_S", ())
    through(bucket, proxy).put("c", CHUNK)
    store = through(bucket, proxy, config_kwargs={"connect_timeout": 0.2, "read_timeout": 0.3})
    with mmap.mmap(-1, 16 << 20) as slot, memoryview(slot) as view, proxy.outage(kind) as stall:
        with pytest.raises(StorageError) as caught:
            read_range(store, "c", 0, view) if kind == "stall_body" else store.stage("d", view)
        assert caught.value.transient and stall.fired == 1
        assert "timed out" in str(caught.value) or "timeout" in str(caught.value)
    assert bucket.keys() == ["run/c"]


@pytest.mark.parametrize(("name", "size"), [("b", 200 << 10), ("b", 4 << 20), ("b--use1-az4--x-s3", 4 << 20)])
def test_an_upload_may_pause_for_longer_than_the_connect_timeout(name, size):
    def serve():
        with listener.accept()[0] as connection, connection.makefile("rb") as request:
            while request.readline().strip():
                pass
            connection.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
            time.sleep(0.5)
            assert len(request.read(size)) == size
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        listener.settimeout(30)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)  # So buffers are as on a real link.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        served = pool.submit(serve)
        options = {"anon": True, "endpoint_url": f"http://127.0.0.1:{listener.getsockname()[1]}"}
        config = {"connect_timeout": 0.1, "read_timeout": 5}
        open_store(f"s3://{name}", options | {"config_kwargs": config}).put("a", bytes(size))
        served.result()


@on_moto
def test_old_connections_are_not_used_again(store, monkeypatch):
    opened, connect = [], socket.socket.connect
    monkeypatch.setattr(socket.socket, "connect", lambda *args: opened.append(args[1]) or connect(*args))
    store.children("")
    store.children("")
    monkeypatch.setattr(s3_client, "_RECONNECT_AFTER_S", 0)
    store.children("")
    assert opened.count(opened[0]) == 2  # The others are the proxy's own.


def test_nothing_listening_is_transient(s3):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(StorageError, match="endpoint_url") as caught:
            open_store(s3.url, replace(s3, endpoint=endpoint).options).children("")
    assert caught.value.transient


def test_a_lost_race_stays_lost_when_the_reply_is_lost_too(store, proxy):
    assert store.create("claim", b"theirs")
    fault = proxy.inject("lost_reply", method="PUT")
    assert not store.create("claim", b"mine")
    assert (fault.fired, store.get("claim", 9)) == (1, b"theirs")


def test_a_missing_bucket_is_named_and_never_made(bucket):
    store = open_store("s3://no-such-bucket/run", bucket.options)
    for operation, _ in OPERATIONS.values():
        with pytest.raises(StorageError, match="Create the bucket no-such-bucket") as caught:
            operation(store)
        assert not caught.value.transient
    assert "no-such-bucket" not in [found["Name"] for found in bucket.client.list_buckets()["Buckets"]]


@(on_minio if minio_binary() else on_moto)  # on one only: it is slow
def test_over_a_thousand_keys(bucket, proxy, store):
    keys = [f"many/{index:04}" for index in range(1003)]
    direct = open_store(f"{bucket.url}/run", bucket.options)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(direct.put, keys, [b""] * len(keys)))
    second_page = proxy.inject("500", None, path="continuation-token")
    with pytest.raises(StorageError, match="InternalError"):
        store.walk("many")
    second_page.stop()
    assert store.walk("") == keys
    assert len(store.children("many")) == len(keys)
    store.delete(keys)
    assert bucket.keys() == []


@on_moto
@pytest.mark.parametrize("code", ["InternalError", "AccessDenied"])
def test_a_key_that_a_bulk_delete_refuses_is_noticed(bucket, store, proxy, code):
    store.put("a", b"")
    reply = f"<DeleteResult><Error><Key>run/a</Key><Code>{code}</Code></Error></DeleteResult>"
    fault = proxy.inject((200, reply.encode()), method="POST")
    if code == "AccessDenied":
        with pytest.raises(StorageError, match="1 not deleted, such as run/a"):
            store.delete(["a"])
    else:
        store.delete(["a"])
        assert bucket.keys() == []
    assert fault.fired == 1


@on_moto
def test_a_chunk_is_one_plain_put_with_the_users_extra_arguments(bucket, proxy):
    store = through(bucket, proxy, s3_additional_kwargs={"StorageClass": "STANDARD_IA"})
    store.stage("c", memoryview(bytes(16 << 20)))
    store.sync("")
    [seen] = proxy.requests
    assert (seen.method, seen.path) == ("PUT", f"/{bucket.name}/run/c")
    assert seen.headers["content-length"] == str(16 << 20)
    assert seen.headers["x-amz-content-sha256"] == "UNSIGNED-PAYLOAD"
    assert seen.headers["x-amz-storage-class"] == "STANDARD_IA"
    assert store.children("") == ["c"]


def test_a_create_is_settled_though_every_write_breaks_the_next_request(store, proxy):
    assert store.create("claim", b"first")
    fault = proxy.inject("reset", None, method="GET", when=lambda _: proxy.requests[-2].method == "PUT")
    assert not store.create("claim", b"late") and store.create("other", b"new")
    assert fault.fired == 2


@on_moto
def test_options_mean_what_they_do_to_s3fs(bucket, proxy):
    through(bucket, proxy, key=None, username="other", requester_pays=True).put("a", b"")
    through(bucket, proxy, anon=True, default_block_size=1, config_kwargs={"connector_args": {}}).children("")
    paid, anonymous = (seen.headers for seen in proxy.requests)
    assert paid["x-amz-request-payer"] == "requester" and "Credential=other/" in paid["authorization"]
    assert "authorization" not in anonymous
    for harmless in [
        {"username": "", "password": ""},
        {"key": "", "username": "other"},
        {"anon": True, "client_kwargs": {"aws_access_key_id": "other"}},
        {"config_kwargs": {"client_cert": [], "max_pool_connections": None}},
    ]:
        assert through(bucket, proxy, **harmless).children("") == ["a"]


@on_minio
def test_the_service_checks_records_and_on_request_chunks(bucket, proxy):
    for data, config in [(b"record", {}), (CHUNK, {"request_checksum_calculation": "when_supported"})]:
        store = through(bucket, proxy, config_kwargs=config)
        fault = proxy.inject("flip_upload")
        store.put("a", data)
        assert fault.fired == 1 and store.get("a", len(data)) == data


@on_moto
def test_folder_markers_are_not_objects(bucket, store):
    for key in ("run/", "run/a/", "run/a/b"):
        bucket.client.put_object(Bucket=bucket.name, Key=key)
    assert (store.children(""), store.children("a"), store.walk("")) == (["a"], ["b"], ["a/b"])


@on_moto
@pytest.mark.parametrize("kind", ["ignore_condition", "unsupported"])
def test_probe_finds_out_a_service_without_conditional_writes(bucket, store, proxy, kind):
    fault = proxy.inject(kind, None, when=lambda seen: "if-none-match" in seen.headers)
    found = probe(store)
    assert fault.fired and found.writable and not found.exclusive_create
    assert "If-None-Match" in str(found.error)
    assert bucket.keys() == []


@on_moto
def test_expired_credentials_are_read_again(bucket, proxy, tmp_path, monkeypatch):
    def issue(token):
        keys = f"aws_access_key_id={ACCESS_KEY}\naws_secret_access_key={SECRET_KEY}"
        (tmp_path / "credentials").write_text(f"[job]\n{keys}\naws_session_token={token}\n")

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    issue("old")
    store = open_store(bucket.url, {"profile": "job", "endpoint_url": proxy.endpoint})
    store.put("a", b"x")
    fault = proxy.inject("expired", None, when=lambda seen: seen.headers["x-amz-security-token"] == "old")
    with pytest.raises(StorageError, match="ExpiredToken") as caught:
        store.get("a", 1)
    assert caught.value.transient and fault.fired
    issue("new")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(store.get, "aaaa", [1] * 4)) == [b"x"] * 4


@on_moto
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("credential_process=sleep 600", r"no progress for 0\.5 s"),
        ("credential_process=/no/helper", "custom-process: .*No such file.*/no/helper|no progress"),
        ("role_arn=arn:aws:iam::123456789012:role/r\nweb_identity_token_file=config", "timeout|no progress"),
    ],
)
def test_a_source_of_credentials_that_fails_is_given_up(bucket, proxy, tmp_path, monkeypatch, source, cause):
    monkeypatch.setattr(retry, "PAUSES_S", ())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config").write_text(f"[profile job]\n{source}")
    monkeypatch.setenv("AWS_CONFIG_FILE", "config")
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)  # For STS too.
    timeouts = {"connect_timeout": 0.2, "read_timeout": 0.3}
    store = open_store(bucket.url, {"profile": "job", "config_kwargs": timeouts})

    def fail(_):
        with pytest.raises(StorageError, match=cause) as caught:
            store.children("")
        assert caught.value.transient

    with proxy.outage("stall"), ThreadPoolExecutor(32) as pool:
        fail(None)
        started_s = time.monotonic()
        list(pool.map(fail, range(32)))
        assert time.monotonic() - started_s < 8  # They do not wait it out one after another.


@on_moto
def test_credentials_reach_no_message_or_log(bucket, proxy, caplog):
    secrets = (ACCESS_KEY, SECRET_KEY, "dummy-session-token")
    store = through(bucket, proxy, token=secrets[2])
    echo = f"<Error><Code>InvalidAccessKeyId</Code><Message>{' '.join(secrets)}</Message></Error>"
    with caplog.at_level(logging.DEBUG):
        store.put("a", b"")
        proxy.inject((403, echo.encode()))
        with pytest.raises(StorageError, match="InvalidAccessKeyId") as caught:
            store.put("a", b"")
        with pytest.raises(StorageError, match="line break") as malformed:
            through(bucket, proxy, token=f"{secrets[2]}\n").put("a", b"")
    assert caught.value.__context__ is None
    said = caplog.text + "".join(traceback.format_exception(caught.value)) + f"{store!r} {malformed.value}"
    assert [secret for secret in secrets if secret in said] == []


@on_minio
def test_a_wrong_secret_is_not_retried(bucket, proxy):
    with pytest.raises(StorageError, match="Check the credentials") as caught:
        through(bucket, proxy, secret="not-the-secret").stage("a", memoryview(CHUNK))
    assert not caught.value.transient and len(proxy.requests) == 1


def test_bad_options_and_no_credentials_are_explained(s3, monkeypatch):
    with pytest.raises(StorageError, match=r"endpont_url.*storage_options") as caught:
        open_store(s3.url, s3.options | {"endpont_url": "x"}).children("")
    assert not caught.value.transient
    tls = {"endpoint_url": s3.endpoint.replace("http:", "https:")}
    for bad, cause in [
        ({"username": "other"}, "either key or username"),
        ({"client_kwargs": {"aws_access_key_id": "other"}}, "key contradicts client_kwargs"),
        (tls | {"config_kwargs": {"client_cert": ["/no/certificate"]}}, "No such file.*client_cert"),
    ]:
        with pytest.raises(StorageError, match=cause):
            open_store(s3.url, s3.options | bad).children("")
    for name in [name for name in os.environ if name.startswith("AWS_") and "METADATA" not in name]:
        monkeypatch.delenv(name)
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, os.devnull)
    with pytest.raises(StorageError, match="Check the credentials"):
        open_store(s3.url, {"endpoint_url": s3.endpoint}).children("")


FORK = """
import os, sys
from mithril_ckpt.storage.locations import open_store
store = open_store(sys.argv[1])
store.put("before", b"")
if os.fork() == 0:
    store.put("child", b"")
    sys.exit()
assert os.wait()[1] == 0
print(*store.children(""))
"""


def test_a_store_crosses_a_fork_and_exits_quietly(s3):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORK, s3.url]
    done = subprocess.run(command, env=os.environ | s3.env, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("before child\n", "")


def test_other_file_systems_do_not_pass_failure_off_as_absence(tmp_path, monkeypatch):
    from fsspec.implementations.local import LocalFileSystem

    with pytest.raises(StorageError, match="the bucket nowhere does not exist"):
        BucketStore("memory://nowhere/run").children("")
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="root is a file"):
        BucketStore(f"file://{tmp_path}/file").children("")

    def failing_ls(*_, **__):
        raise ConnectionError("lost sftp://me:hunter2@127.0.0.1/x?sig=hunter3")

    monkeypatch.setattr(LocalFileSystem, "ls", failing_ls)
    with pytest.raises(StorageError, match="lost sftp") as caught:
        BucketStore(f"file://{tmp_path}").walk("")
    assert caught.value.transient and "hunter" not in str(caught.value)


def test_chunks_are_read_over_tls_with_the_users_authority_alone(tmp_path, monkeypatch):
    with https_moto_server(tmp_path) as (endpoint, authority):
        monkeypatch.setenv("AWS_CA_BUNDLE", authority)
        bucket = new_bucket(endpoint)
        store, scratch = BucketStore(f"{bucket.url}/run", bucket.options), memoryview(bytearray(len(CHUNK)))
        store.put("chunk", CHUNK)
        assert read_range(store, "chunk", 0, scratch) == CHUNK
        with pytest.raises(FileNotFoundError):
            read_range(store, "absent", 0, scratch)
        monkeypatch.delenv("AWS_CA_BUNDLE")
        with pytest.raises(StorageError, match=r"CERTIFICATE_VERIFY_FAILED.*AWS_CA_BUNDLE"):
            read_range(BucketStore(f"{bucket.url}/run", bucket.options), "chunk", 0, scratch)
