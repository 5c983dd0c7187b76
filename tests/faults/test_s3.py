"""The whole engine on moto and MinIO, through a proxy that fails."""

import itertools
import os
import subprocess
import sys
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import mithril_ckpt as mc
from mithril_ckpt.admin.evidence import ask_agents
from mithril_ckpt.format import paths, records
from mithril_ckpt.storage import retry
from mithril_ckpt.tiers.root import Root
from tests.faults.trainer import LONG
from tests.support.agents import agent_of, eventually
from tests.support.frozen import FineTune
from tests.support.proxy import FaultyProxy
from tests.support.runs import (
    assert_holds,
    close_run,
    committed,
    open_run,
    restore_and_check,
    save_and_wait,
    save_steps,
    state_at,
)
from tests.support.s3 import ACCESS_KEY, SECRET_KEY

pytestmark = pytest.mark.filterwarnings("ignore::mithril_ckpt.CheckpointWarning")
IMPATIENT = {"config_kwargs": {"connect_timeout": 0.5, "read_timeout": 1}}
on_minio = pytest.mark.parametrize("bucket", ["minio"], indirect=True)
on_moto = pytest.mark.parametrize("bucket", ["s3"], indirect=True)


@pytest.fixture(params=["s3", "minio"])
def bucket(request, monkeypatch):
    monkeypatch.setattr(retry, "PAUSES_S", (0, 0, 0, 0))  # In the trainer only.
    monkeypatch.setenv("MITHRIL_LOG_INTERVAL", "0")  # Or the event log's requests would draw the faults.
    return request.getfixturevalue(request.param)


@pytest.fixture
def proxy(bucket):
    with FaultyProxy(bucket.endpoint) as proxy:
        yield proxy


@pytest.fixture
def root(bucket):
    return f"{bucket.url}/run"


@pytest.fixture
def options(bucket, proxy):
    return bucket.through(proxy).options


def test_every_kind_of_request_rides_out_every_passing_fault(bucket, proxy, root, options):
    requests = [("PUT", "/c/0"), ("PUT", "manifest"), ("PUT", "rank-0/zarr"), ("PUT", "/commits/e")]
    requests += [("GET", "prefix=run/commits"), ("GET", "/epochs/"), ("POST", "delete")]
    with mc.Checkpointer(root, storage_options=options | IMPATIENT, keep=1) as ckpt:
        for step, kind in enumerate(["stall", "lost_reply", "503", "reset"], 1):
            ckpt.restore(state_at(0))  # So that each round makes a claim.
            kinds = [("PUT", f"/epochs/{step}/"), *requests]
            kinds = kinds[:2] if kind == "stall" else kinds  # Each stall takes a second.
            faults = [proxy.inject(kind, method=method, path=path) for method, path in kinds]
            save_steps(ckpt, [step]).wait()
            eventually(lambda faults=faults: all(fault.fired for fault in faults))
            eventually(lambda step=step: [s.step for s in Root.at(root, bucket.options).started()] == [step])
            reads = [proxy.inject(k, method="GET", path="/c/0") for k in (kind, "cut_body")]
            assert_holds(mc.load(root, storage_options=options | IMPATIENT), step)
            assert all(fault.fired for fault in reads)
    assert Root.at(root, bucket.options).epochs() == [1, 2, 3, 4]
    assert committed(root, bucket.options) == [4]


@on_moto
def test_a_long_chunk_is_restored_across_a_break_and_checked_to_its_end(bucket, proxy, root, options):
    weights = torch.rand(15 << 18)
    with mc.Checkpointer(root, storage_options=options) as ckpt:
        ckpt.save(1, {"weights": weights})
    cut = proxy.inject("cut_body", method="GET", path="/c/0")
    assert torch.equal(mc.load(root, storage_options=options)["weights"], weights)
    assert cut.fired == 1

    key = "run/snapshots/e1-g0-s1/rank-0/c/0"
    chunk = bytearray(bucket.client.get_object(Bucket=bucket.name, Key=key)["Body"].read())
    chunk[weights.nbytes - 1] ^= 1
    bucket.client.put_object(Bucket=bucket.name, Key=key, Body=bytes(chunk))
    with pytest.raises(mc.CheckpointError, match="does not match its checksum"):
        mc.load(root, storage_options=options)


@on_moto
@pytest.mark.long
@pytest.mark.parametrize("declared", [False, True] if LONG else [False])
def test_a_shared_part_is_uploaded_once_and_again_only_after_damage(bucket, proxy, root, options, declared):
    def is_chunk(path):
        return "/shared/" in path and "/c/" in path

    def chunks():
        return list(filter(is_chunk, bucket.keys()))

    def damage(change):
        chunk = {"Bucket": bucket.name, "Key": chunks()[0]}
        data = change(bucket.client.get_object(**chunk)["Body"].read())
        bucket.client.put_object(**chunk, Body=data) if data else bucket.client.delete_object(**chunk)

    def uploads_for_a_step(ckpt):
        del proxy.requests[:]
        run.train(ckpt, [next(steps)], "remote")
        run.assert_equals(mc.load(root, storage_options=bucket.options)["model"])
        return sum(one.method == "PUT" and is_chunk(one.path) for one in proxy.requests)

    damages = [lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: data[:-1], lambda data: None]
    run, steps = FineTune(declared=declared, rows=256), itertools.count(1)
    requests = [("PUT", "/uses-"), ("GET", "prefix=run/shared"), ("PUT", "shared/zarr.json")]
    faults = [proxy.inject("lost_reply", method=method, path=path) for method, path in requests]
    with mc.Checkpointer(root, storage_options=options, keep=1) as ckpt:
        assert [uploads_for_a_step(ckpt), uploads_for_a_step(ckpt)] == [1, 0]
    assert all(fault.fired for fault in faults)
    for change in damages if LONG else damages[:1]:
        with mc.Checkpointer(root, storage_options=options, keep=1) as ckpt:
            ckpt.restore(run.state)
            assert uploads_for_a_step(ckpt) == 0
            damage(change)
            assert uploads_for_a_step(ckpt) == 1
            ckpt.restore(run.state)  # From memory. The next step begins an epoch.
            damage(change)
            assert uploads_for_a_step(ckpt) == 1
    before = chunks()
    with mc.Checkpointer(root, storage_options=options, keep=1) as ckpt:
        ckpt.restore({"model": run.state["model"], "optim": run.optimizer})
        run = FineTune(declared=declared, rows=256, salt=1)
        assert uploads_for_a_step(ckpt) == 1
    assert len(before) == len(chunks()) == 1 and chunks() != before


@on_minio
def test_no_failed_request_passes_for_a_new_run_or_an_older_step(bucket, proxy, root, options):
    with mc.Checkpointer(root, storage_options=options) as ckpt:
        save_steps(ckpt, [1, 2])
    with mc.Checkpointer(root, storage_options=options) as ckpt:
        del proxy.requests[:]
        restore_and_check(ckpt)
        requests = {seen.path for seen in proxy.requests}
        assert sum("prefix=" in path for path in requests) >= 3
        for path in sorted(requests):
            for kind in ("unavailable", "gateway_404"):
                fault = proxy.inject(kind, None, when=lambda seen, path=path: seen.path == path)
                with pytest.raises(mc.StorageError):
                    ckpt.restore(state_at(0))
                fault.stop()
        assert restore_and_check(ckpt).step == 2


@on_moto
def test_a_claim_that_lands_unheard_just_before_an_outage_is_still_ours(bucket, proxy, root, options):
    with mc.Checkpointer(root, storage_options=options) as ckpt:
        assert ckpt.restore(state_at(0)) is None
        lost = proxy.inject("lost_reply", method="PUT", path="/epochs/1/")
        outage = proxy.inject("unavailable", None, when=lambda _: lost.fired)
        with pytest.raises(mc.StorageError, match="ServiceUnavailable"):
            save_steps(ckpt, [1])
        assert bucket.keys() == ["run/epochs/1/zarr.json"]
        outage.stop()
        save_steps(ckpt, [1]).wait()

        with proxy.outage("reset") as outage:
            handle = save_steps(ckpt, [2, 3])
            eventually(lambda: outage.fired > 3 and handle.done("memory"))
            assert not handle.done("remote")
    assert committed(root, bucket.options) == [1, 2, 3]
    assert Root.at(root, bucket.options).record(paths.NODE, records.Run)


@pytest.mark.long
@pytest.mark.skipif(not LONG, reason="slow; the store's own tests page through listings in the short run")
def test_the_newest_step_is_found_on_the_second_page_of_a_listing(bucket, proxy, root, options):
    store = Root.at(root, bucket.options).store
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda index: store.put(f"commits/a-{index}", b""), range(1001)))
    with mc.Checkpointer(root, storage_options=options, keep=1) as ckpt:
        save_steps(ckpt, [1, 2])
    assert committed(root, options) == [2] and len(store.walk("commits")) == 1003
    assert_holds(mc.load(root, storage_options=options), 2)
    fault = proxy.inject("unavailable", None, path="continuation-token")
    with pytest.raises(mc.StorageError, match="Cannot list"):
        mc.load(root, storage_options=options)
    assert fault.fired


@on_moto
def test_the_agent_picks_up_credentials_that_replace_expired_ones(bucket, proxy, root, tmp_path, monkeypatch):
    def issue(token):
        keys = f"aws_access_key_id={ACCESS_KEY}\naws_secret_access_key={SECRET_KEY}"
        (tmp_path / "next").write_text(f"[job]\n{keys}\naws_session_token={token}\nregion=us-east-1\n")
        (tmp_path / "next").rename(tmp_path / "credentials")

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    issue("old")
    with mc.Checkpointer(root, storage_options={"profile": "job", "endpoint_url": proxy.endpoint}) as ckpt:
        save_steps(ckpt, [1]).wait()
        expiry = proxy.inject("expired", None, when=lambda seen: "old" in seen.headers.values())
        handle = save_steps(ckpt, [2])
        eventually(lambda: expiry.fired)
        assert not handle.done("remote")
        issue("new")
        handle.wait("remote")
        assert restore_and_check(ckpt).step == 2
    assert committed(root, bucket.options) == [1, 2]


def race(me, step, salt):
    save_and_wait(me, [step], "remote", salt=salt)
    return salt


def look(me):
    me.ckpt.restore(state_at(0))


def test_of_two_jobs_that_race_for_a_root_exactly_one_wins(bucket, proxy, root, options, launch):
    jobs = [launch.process(node) for node in "ab"]
    for job in jobs:
        job.start(open_run, root, storage_options=options)
    for job in jobs:
        job.result()
    for step in (1, 2):
        for job in jobs:
            job.start(look)
        for job in jobs:
            job.result()
        # Both have seen the epoch free before either claim reaches the service. One reply is then lost.
        claim = {"method": "PUT", "path": f"/epochs/{step}/"}
        gate, lost = proxy.inject("stall", 2, **claim), proxy.inject("lost_reply", after=step % 2, **claim)
        for salt, job in enumerate(jobs):
            job.start(race, step, salt)
        eventually(lambda gate=gate: gate.fired == 2)
        gate.stop()
        outcomes = [job.outcome() for job in jobs]
        (winner,) = [outcome for outcome in outcomes if not isinstance(outcome, mc.Fenced)]
        assert lost.fired and winner in (0, 1)
        assert_holds(mc.load(root, storage_options=bucket.options), step, salt=winner)
    jobs[winner].call(close_run)


@on_moto
@pytest.mark.parametrize("given_in", ["options", "environment"])
def test_credentials_show_nowhere(bucket, proxy, root, tmp_path, sockets, monkeypatch, given_in):
    secrets, options = (ACCESS_KEY, SECRET_KEY, "dummy-session-token"), None
    monkeypatch.delenv("MITHRIL_LOG_INTERVAL")
    if given_in == "options":
        options = bucket.through(proxy).options | {"token": secrets[2]}
    else:
        for name, value in (bucket.through(proxy).env | {"AWS_SESSION_TOKEN": secrets[2]}).items():
            monkeypatch.setenv(name, value)
    echo = f"<Error><Code>InvalidAccessKeyId</Code><Message>{' '.join(secrets)}</Message></Error>"
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        with mc.Checkpointer(root, local_dir=tmp_path, storage_options=options) as ckpt:
            save_steps(ckpt, [1]).wait()
            with proxy.outage((403, echo.encode())):
                handle = save_steps(ckpt, [2])
                errors = []
                for call in (handle.wait, ckpt.steps):
                    with pytest.raises(mc.StorageError, match="InvalidAccessKeyId") as caught:
                        call()
                    errors.append(caught.value)
                agent = agent_of()
                status = ask_agents(agent.root)
                shown = [repr([status, agent]), *psutil.Process(agent.pid).cmdline(), *os.listdir(sockets)]
                command = [sys.executable, "-m", "mithril_ckpt", "agents", "--json"]
                shown += [subprocess.check_output(command, text=True)] if options else []
                shown += [log.read_text() for log in sockets.glob("*.log")]
                assert "InvalidAccessKeyId" in shown[0] and "InvalidAccessKeyId" in shown[-1]
            shown += [repr(ckpt), repr(vars(ckpt)), repr(handle), repr(ckpt.stats())]
    shown += [str(warning.message) for warning in warned]
    shown += [line for error in errors for line in traceback.format_exception(error)]
    store = Root.at(root, bucket.options).store
    stored = [store.get(key, records.MAX_RECORD_BYTES) for key in store.walk("")]
    assert any(b"InvalidAccessKeyId" in data for data in stored), "the event log quotes the failure"
    stored += [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    shown += [data.decode("latin-1") for data in stored]
    assert [(secret, text[:200]) for secret in secrets for text in shown if secret in text] == []
