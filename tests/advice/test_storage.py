"""Advice about roots, disks, buckets and damage."""

import os
import resource
import shutil
import signal
import subprocess
import tempfile
import warnings
from datetime import timedelta
from pathlib import Path

import psutil
import pytest

import mithril_ckpt as mc
from mithril_ckpt.save import trainer_slots
from mithril_ckpt.state import capture
from tests.advice.following import refused, stores
from tests.support.agents import in_agents, kill
from tests.support.commands import mithril, mithril_json
from tests.support.proxy import FaultyProxy, refusal
from tests.support.runs import (
    assert_holds,
    committed,
    piece_folder,
    restore_and_check,
    save_steps,
    state_at,
)
from tests.support.s3 import new_bucket

MEMORY_LIMIT_DOUBLE = """
from mithril_ckpt.tiers import shared_memory
shared_memory.allowances = lambda: [(shared_memory._HEADROOM_BYTES + (30 << 20), "a made-up limit")]
"""
pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture(scope="module")
def run(tmp_path_factory, moto_endpoint):
    """Step 4 in a folder and in a bucket, to be left unchanged."""
    folder, bucket = tmp_path_factory.mktemp("roots") / "run", new_bucket(moto_endpoint)
    stores(folder)
    for path in filter(Path.is_file, folder.rglob("*")):
        bucket.client.upload_file(path, bucket.name, f"run/{path.relative_to(folder)}")
    return folder, bucket


@pytest.mark.parametrize(
    ("wrong", "advice", "right"),
    [
        ("", "Give a folder or a URL", "{folder}"),
        ("", "Give a folder or a URL", "{url}"),
        ("simplecache::{url}", "Give the URL of the storage itself", "{url}"),
        ("memory://run", "Use a folder or a bucket", "{url}"),
        ("{endpoint}/{bucket}/run", "write s3://bucket/run.*endpoint_url", "{url}"),
        ("s3://127.0.0.1:9/{bucket}/run", "Write s3://bucket/run.*endpoint_url", "{url}"),
        ("s3://me:secret@{bucket}/run", "Put credentials in storage_options", "{url}"),
        ("s4://{bucket}/run", "Check its spelling", "{url}"),
        ("s3:/{bucket}/run", "Write a URL as protocol://bucket/run", "{url}"),
        ("s3://{bucket}/{url}", "Give one URL", "{url}"),
        ("{url}'", "Remove it", "{url}"),
        ("{url}\n", "Strip it", "{url}"),
        ("{folder} ", "Strip it", "{folder}"),
        ("'{folder}'", "Remove them", "{folder}"),
        ("~no-such-user/run", "Give the full path", "{folder}"),
        ("file://", "Give a folder", "file://{folder}"),
        ("s3://no-such-bucket/run", "or fix the root", "{url}"),
        ("{folder}/typo", "Check the path", "{folder}"),
    ],
)
def test_a_root_is_spelt_again(run, wrong, advice, right):
    folder, bucket = run
    names = {"folder": folder, "url": f"{bucket.url}/run", "bucket": bucket.name, "endpoint": bucket.endpoint}
    with refused(advice):
        mc.load(wrong.format(**names), storage_options=bucket.options)
    assert_holds(mc.load(right.format(**names), storage_options=bucket.options), 4)


def link_to_itself(path):
    os.symlink(path, path)


@pytest.mark.parametrize(
    ("block", "root", "advice", "follow", "then"),
    [
        (Path.touch, "a/run", "A file stands.*move it", lambda: os.rename("a", "b"), "a/run"),
        (Path.touch, "a/run", "A file stands.*choose another folder", None, "b/run"),
        (link_to_itself, "a/run", "Repair the symbolic links", lambda: os.unlink("a"), "a/run"),
        (Path.mkdir, f"a/{'n' * 300}", "Choose a shorter path", None, "a/n"),
    ],
)
def test_a_folder_is_made_usable(block, root, advice, follow, then):
    block(Path("a"))
    with mc.Checkpointer(root) as ckpt:
        with refused(advice):
            save_steps(ckpt, [4])
        if not follow:
            return stores(then)
        follow()
        save_steps(ckpt, [4])
    assert_holds(mc.load(then), 4)


def test_a_folder_is_moved_from_where_a_file_belongs():
    with mc.Checkpointer("run") as ckpt:
        save_steps(ckpt, [1]).wait()
        os.makedirs("run/pins/pin-best/zarr.json")
        with refused("A folder stands where a file belongs: move it"):
            ckpt.pin(1, "best")
        os.rename("run/pins/pin-best/zarr.json", "elsewhere")
        ckpt.pin(1, "best")
    assert_holds(mc.load("run", "best"), 1)


def test_a_broken_link_is_given_its_folder():
    os.mkdir("run")
    os.symlink("../elsewhere", "run/epochs")
    with mc.Checkpointer("run") as ckpt:
        with refused("Check the path for a broken link"):
            save_steps(ckpt, [1])
        os.mkdir("elsewhere")
        save_steps(ckpt, [1])
    assert_holds(mc.load("run"), 1)


def load_as_another_user(me, root):
    mc.load(root)  # Imports what that user may be unable to read.
    os.seteuid(12345)
    try:
        return mc.load(root)
    finally:
        os.seteuid(0)


@pytest.mark.skipif(os.geteuid(), reason="only root can act as another user")
def test_a_user_is_given_access(run, launch):
    reader = launch.process()
    with tempfile.TemporaryDirectory() as private:
        root = shutil.copytree(run[0], f"{private}/run")
        with refused("Give this user access"):
            reader.call(load_as_another_user, root)
        os.chmod(private, 0o755)
        assert_holds(reader.call(load_as_another_user, root), 4)


def test_a_disk_is_mounted_writable(small_disk):
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    with mc.Checkpointer(small_disk / "run") as ckpt:
        with refused("Mount it writable"):
            save_steps(ckpt, [1])
        subprocess.run(["mount", "-o", "remount,rw", small_disk], check=True)
        save_steps(ckpt, [1])
    assert_holds(mc.load(small_disk / "run"), 1)


@pytest.mark.filterwarnings("ignore:the remote tier")
def test_a_full_root_loses_its_older_steps(small_disk):
    root, size = small_disk / "run", 200_000
    with mc.Checkpointer(root, keep=5) as ckpt:
        with refused("`mithril gc ROOT --keep N --delete`"):
            for step in range(1, 6):
                (handle := save_steps(ckpt, [step], size)).wait()
        mithril("gc", root, "--keep", 1, "--delete", "--grace", 0)
        handle.wait()
    assert committed(root) == [step - 1, step]
    assert_holds(mc.load(root), step)


@pytest.mark.filterwarnings("ignore:the remote tier")
def test_a_root_that_went_away_is_brought_back():
    with mc.Checkpointer("run") as ckpt:
        save_steps(ckpt, [1]).wait()
        os.rename("run", "away")
        handle = save_steps(ckpt, [2])
        with refused("Bring it back"):
            handle.wait()
        os.rename("away", "run")
        handle.wait()
    assert committed("run") == [1, 2]


def test_a_ruined_root_comes_from_a_backup_or_is_left(run):
    shutil.copytree(run[0], "run")
    for record in Path("run").rglob("zarr.json"):
        record.write_text("{")
    with mc.Checkpointer("run") as ckpt:
        with refused("from a backup, or choose a new root"):
            ckpt.restore(state_at(0))
        stores("new")
        shutil.copytree(run[0], "run", dirs_exist_ok=True)
        assert restore_and_check(ckpt).step == 4


@pytest.mark.parametrize("follow", ["another copy", "another step"])
def test_a_cut_file_is_passed_over(follow):
    with mc.Checkpointer("run") as ckpt:
        save_steps(ckpt, [1, 2])
    shutil.copytree("run", "copy")
    os.truncate(piece_folder("run", 2) / "c" / "0", 1000)
    with refused("Use another copy or step"):
        mc.load("run", 2)
    assert_holds(*((mc.load("copy", 2), 2) if follow == "another copy" else (mc.load("run", 1), 1)))


def test_the_bucket_is_created(s3):
    s3.client.delete_bucket(Bucket=s3.name)
    with mc.Checkpointer(f"{s3.url}/run", storage_options=s3.options) as ckpt:
        with refused(f"Create the bucket {s3.name}"):
            save_steps(ckpt, [1])
        s3.client.create_bucket(Bucket=s3.name)
        save_steps(ckpt, [1])
    assert_holds(mc.load(f"{s3.url}/run", storage_options=s3.options), 1)


@pytest.mark.filterwarnings("ignore:the remote tier")
def test_a_job_goes_on_once_the_service_stops_refusing(s3):
    """The proxy stands in for the person who puts each cause right."""
    refusals = {
        "Allow s3:GetObject": refusal(403, "AccessDenied"),
        "Allow kms:GenerateDataKey": refusal(400, "KMS.DisabledException"),
        "Set this machine's clock": refusal(403, "RequestTimeTooSkewed"),
        "Raise the quota": refusal(400, "QuotaExceeded"),
    }
    root = f"{s3.url}/run"
    with (
        FaultyProxy(s3.endpoint) as proxy,
        mc.Checkpointer(root, storage_options=s3.through(proxy).options, keep=None) as ckpt,
    ):
        save_steps(ckpt, [0]).wait()
        for step, (advice, reply) in enumerate(refusals.items(), 1):
            with proxy.outage(reply), refused(advice):
                (handle := save_steps(ckpt, [step])).wait()
            handle.wait()
            assert_holds(mc.load(root, storage_options=s3.options), step)


@pytest.mark.parametrize("where", ["storage_options", "AWS environment variables"])
def test_credentials_are_given(run, monkeypatch, where):
    bucket = run[1]
    for name in [name for name in os.environ if name.startswith("AWS_") and "METADATA" not in name]:
        monkeypatch.delenv(name)
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, os.devnull)
    options = {"endpoint_url": bucket.endpoint}
    with refused(f"Check the credentials.*{where}"):
        mc.load(f"{bucket.url}/run", storage_options=options)
    if where == "storage_options":
        options = bucket.options
    else:
        for name, value in bucket.env.items():
            monkeypatch.setenv(name, value)
    assert_holds(mc.load(f"{bucket.url}/run", storage_options=options), 4)


@pytest.mark.filterwarnings("ignore:.*is throttling")
def test_a_throttled_read_gets_a_longer_timeout(run):
    bucket = run[1]
    with FaultyProxy(bucket.endpoint) as proxy:
        root, options = f"{bucket.url}/run", bucket.through(proxy).options
        with proxy.outage("503"), refused("raise the timeout"):
            mc.load(root, storage_options=options, timeout=0.01)
        fault = proxy.inject("503", 6)
        assert_holds(mc.load(root, storage_options=options, timeout=60), 4)
        assert fault.fired == 6


def growing_job(me, root, most_bytes):
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, resource.RLIM_INFINITY))
    with mc.Checkpointer(root) as ckpt:
        if not ckpt.restore({}):
            save_steps(ckpt, [1]).wait()
        save_steps(ckpt, [2], size=2_000_000)


def test_the_file_size_limit_is_raised_for_the_agent_too(launch, tmp_path):
    with refused("`ulimit -f`. Raise it.*SIGTERM.*`mithril agents`"):
        launch.process().call(growing_job, tmp_path / "run", 4 << 20)
    (agent,) = mithril_json("agents")
    kill(agent["pid"], signal.SIGTERM)
    launch.process().call(growing_job, tmp_path / "run", resource.RLIM_INFINITY)
    assert_holds(mc.load("run"), 2)


@pytest.mark.parametrize(
    ("advice", "slots", "size"), [("fewer slots", 2, 2_000_000), ("save less state", 8, 50_000)]
)
def test_slots_are_made_to_fit_in_memory(tmp_path, monkeypatch, advice, slots, size):
    in_agents(monkeypatch, tmp_path, MEMORY_LIMIT_DOUBLE)
    with mc.Checkpointer("run", slots=8) as ckpt, refused(advice):
        save_steps(ckpt, [1], 2_000_000)
    with mc.Checkpointer("run", slots=slots) as ckpt:
        save_steps(ckpt, [1], size)
    assert_holds(mc.load("run"), 1)


def job_under_a_limit(me, root, limit, advice, slots, size):
    """The agent starts first, so the limit is the trainer's alone."""
    process, before = psutil.Process(), resource.getrlimit(limit)
    state = state_at(1, size)
    with refused(advice), mc.Checkpointer(root, slots=slots) as ckpt:
        ckpt.restore({})
        tight = (
            process.num_fds() + 10
            if limit == resource.RLIMIT_NOFILE
            else process.memory_info().vms + (60 << 20)
        )
        resource.setrlimit(limit, (tight, before[1]))
        ckpt.reserve(state)
    resource.setrlimit(limit, before)
    with mc.Checkpointer(root, slots=slots) as ckpt:
        ckpt.save(1, state)


@pytest.mark.parametrize(
    ("limit", "advice", "slots", "size"),
    [(resource.RLIMIT_NOFILE, "`ulimit -n`", 20, 1000), (resource.RLIMIT_AS, "`ulimit -v`", 2, 1 << 24)],
)
def test_a_trainers_limit_is_raised(launch, tmp_path, limit, advice, slots, size):
    launch.process().call(job_under_a_limit, tmp_path / "run", limit, advice, slots, size)
    assert_holds(mc.load("run"), 1)


def test_a_step_with_a_malformed_manifest_is_passed_over(monkeypatch):
    with mc.Checkpointer("run") as ckpt:
        save_steps(ckpt, [1]).wait()
        monkeypatch.setattr(capture, "_in_full", lambda tree: b'["dict", ["step"], [["no such node"], 2]]')
        save_steps(ckpt, [2])
    with refused("use another (copy or another )?step"):
        mc.load("run", 2)
    assert_holds(mc.load("run", 1), 1)


@pytest.mark.parametrize(
    ("advice", "change"),
    [
        ("Raise remote_every", {"remote_every": 6}),
        (
            "timedelta.*slots=3 or more and no keep_every",
            {"remote_every": timedelta(hours=1), "slots": 3, "keep_every": None},
        ),
    ],
)
def test_a_schedule_is_eased_until_save_no_longer_stalls(s3, monkeypatch, advice, change):
    def train(name, **options):
        with mc.Checkpointer(f"{s3.url}/{name}", storage_options=s3.options, **options) as ckpt:
            save_steps(ckpt, range(1, 7))
        assert committed(f"{s3.url}/{name}", s3.options)[-1] == 6

    monkeypatch.setattr(trainer_slots, "_STALL_WORTH_SAYING_S", 0)
    options = {"slots": 2, "keep_every": 6}
    with pytest.warns(mc.CheckpointWarning, match=advice):
        train("stalls", **options)
    with warnings.catch_warnings(action="error", category=mc.CheckpointWarning):
        train("eased", **options | change)
