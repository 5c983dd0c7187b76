"""The log that real jobs leave, as `mithril report` reads it."""

import os
import shutil
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest
import torch.distributed as dist
import zarr

import mithril_ckpt as mc
from mithril_ckpt.format import paths
from mithril_ckpt.format.events import Page
from mithril_ckpt.format.records import Claim
from mithril_ckpt.tiers.root import Root
from tests.admin.pages import page
from tests.recovery.jobs import Job
from tests.recovery.trainer import Fault, Script
from tests.support import runs
from tests.support.agents import agent_of, eventually, kill
from tests.support.commands import attempt, mithril, mithril_json
from tests.support.proxy import FaultyProxy
from tests.support.runs import NEVER, restore_and_check, save_steps
from tests.support.s3 import ACCESS_KEY, SECRET_KEY


def stored(root, options=None):
    store = Root.at(root, options)
    return [store.record(paths.page(*name), Page) for name in store.names(paths.EVENTS, paths.parse_page)]


def endings(root):
    return [each.ending.cause for each in stored(root) if each and each.ending]


def causes(root):
    return [(each["cause"], each["detail"]) for each in mithril_json("report", root)["interruptions"]]


def start(process, root, steps):
    process.call(runs.open_run, root, remote_every=NEVER)
    if steps[0] > 1:
        process.call(runs.restore_there)
    process.call(runs.save_and_wait, steps)
    return process


def fail(me):
    with pytest.raises(ZeroDivisionError), me.ckpt:
        raise ZeroDivisionError("password=hunter2")


def preempt(me, step):
    assert not me.ckpt.should_stop(step)
    os.kill(os.getpid(), signal.SIGTERM)
    assert me.ckpt.should_stop(step + 1)
    me.ckpt.close()


def test_each_way_of_going_is_named(launch, tmp_path, monkeypatch):
    monkeypatch.setenv("MITHRIL_LOG_INTERVAL", "0.2")
    root, began_s = tmp_path / "run", time.time()
    start(launch.process(), root, [1, 2]).kill()
    eventually(lambda: endings(root) == ["kill"])
    start(launch.process(), root, [3, 4]).call(fail)
    start(launch.process(), root, [5, 6]).call(preempt, 6)
    doomed = start(launch.process(), root, [7, 8])
    eventually(lambda: any(each.marks[-1].step == 8 for each in stored(root) if each.marks))
    doomed.kill_node()
    with mc.Checkpointer(root) as ckpt:
        assert restore_and_check(ckpt).step == 6
        save_steps(ckpt, [7, 8, 9])

    found = mithril_json("report", root, "--svg", tmp_path / "timeline.svg")
    rows = [(each["cause"], each["step"], each["resumed_step"]) for each in found["interruptions"]]
    assert rows == [("kill", 2, 2), ("exception", 4, 4), ("preemption", 6, 6), ("node loss", 8, 6)]
    assert found["interruptions"][1]["detail"].startswith("ZeroDivisionError at test_event_log.py:")
    assert (found["running"], found["replayed_steps"], found["unseen"]) == (False, 2, [])
    assert began_s < found["start_s"] < found["end_s"] < time.time()
    assert sum(found["seconds"].values()) == pytest.approx(4 * found["mtbi_s"])
    assert all(found["seconds"][kind] > 0 for kind in ("stalls", "replay", "restart", "restore"))
    assert "node loss" in "".join(ElementTree.parse(tmp_path / "timeline.svg").getroot().itertext())
    assert "4 interruptions" in mithril("report", root)
    records = [
        group.attrs["mithril"]["record"] for _, group in zarr.open_group(root, mode="r")["events"].groups()
    ]
    assert sorted(record["epoch"] for record in records) == [1, 2, 3, 4, 5]
    assert "hunter2" not in str(records)


@pytest.mark.parametrize(
    ("strike", "expected"),
    [("kill", ("kill", "rank 1 on node b")), ("kill_node", ("node loss", "node b did not answer"))],
)
def test_the_first_cause_is_named_rather_than_rank_0s_error(launch, tmp_path, strike, expected):
    job = start(launch.job("ab"), tmp_path, [1])
    getattr(job[1], strike)()
    if strike == "kill":
        eventually(lambda: not agent_of("b").trainers)
    job[0].call(fail)
    eventually(lambda: endings(tmp_path) == [expected[0]])
    assert causes(tmp_path) == [expected] and len(stored(tmp_path)) == 1


def test_sigterm_to_trainer_and_agent_is_a_preemption(launch, tmp_path):
    process, agent = start(launch.process(), tmp_path, [1]), agent_of().pid
    process.freeze()
    kill(agent, signal.SIGTERM)
    process.kill()
    assert stored(tmp_path)[0].terminated_s
    with mc.Checkpointer(tmp_path) as ckpt:
        save_steps(ckpt, [restore_and_check(ckpt).step + 1])
    assert [cause for cause, _ in causes(tmp_path)] == ["preemption"]


def test_neither_a_new_agent_nor_a_rollback_is_an_interruption(tmp_path):
    with mc.Checkpointer(tmp_path) as ckpt:
        save_steps(ckpt, [1, 2]).wait()
        kill(agent_of().pid)
        eventually(lambda: ckpt.stats()["agent_restarts"])
        assert mithril_json("status", tmp_path)["state"] == "running"
        save_steps(ckpt, [3]).wait()
        restore_and_check(ckpt, 2)
        save_steps(ckpt, [3, 4])
    found = mithril_json("report", tmp_path)
    assert (found["interruptions"], found["replayed_steps"], found["running"]) == ([], 1, False)
    assert found["seconds"]["stalls"] > ckpt.stats()["last_save_seconds"]


def test_a_fenced_replica_is_reported_with_its_pause(tmp_path):
    job = Job(Script(tmp_path, 8, (Fault(0, 4, "forward"),)), replicas=2, refill=False).run()
    job.check_every_fault_fired()
    found = mithril_json("report", tmp_path / "root")
    (each,) = found["interruptions"]
    assert (each["cause"], each["step"]) == ("fenced replica", 3) and each["detail"].startswith("replica 0: ")
    pause_s = job.notes("continuing")[-1]["at"] - job.notes("detected")[0]["at"]
    assert (
        each["lost_s"]
        == pytest.approx(found["seconds"]["replica_recovery"])
        == pytest.approx(pause_s, abs=0.5)
    )
    assert not found["running"] and not found["replayed_steps"] and not found["seconds"]["absent_replicas"]


def test_a_group_that_shrinks_to_half_is_credited_with_half(tmp_path):
    script = Script(tmp_path, 8, (Fault(0, 4, "forward"),), {"on_fault": "shrink"})
    Job(script, replicas=2, spares=0, refill=False).run().check_every_fault_fired()
    found = mithril_json("report", tmp_path / "root")
    alone, seconds = found["spans"][-1], found["seconds"]
    assert alone["kind"] == "training"
    assert 0 < seconds["absent_replicas"] <= (alone["end_s"] - alone["start_s"]) / 2 + 1e-6
    assert sum(seconds.values()) == pytest.approx(found["wall_s"])


def test_many_faults_go_on_to_further_pages(tmp_path):
    with mc.Checkpointer(tmp_path) as ckpt:
        with pytest.raises(mc.InvalidArgument, match="join"):
            ckpt.log_recovery()
        ckpt.join(dist.HashStore(), replica=0, members=[0], generation=0)
        save_steps(ckpt, [1])
        with pytest.raises(mc.InvalidArgument, match="future"):
            ckpt.log_fault(1, "in milliseconds", at=time.time() * 1000)
        with pytest.raises(mc.InvalidArgument, match="at most 1, not 75"):
            ckpt.log_recovery(share=75)
        for replica in range(300):
            ckpt.log_fault(replica, "lost https://user:hunter2@store/" + "x" * 1000)
            ckpt.log_recovery()
        save_steps(ckpt, [2])
    assert [cause for cause, _ in causes(tmp_path)] == ["fenced replica"] * 300
    pages = [path.read_bytes() for path in tmp_path.glob("events/*/zarr.json")]
    assert len(pages) == 3 and all(len(data) < 64_000 and b"hunter2" not in data for data in pages)


def test_an_uncaught_error_is_noted_without_a_with_block(tmp_path):
    script = "import sys, mithril_ckpt as mc; c = mc.Checkpointer(sys.argv[1]); c.save(1, {'a': 1}); {}['x']"
    assert subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True).returncode == 1
    assert eventually(lambda: endings(tmp_path)) == ["exception"]
    assert causes(tmp_path)[0][1].startswith("KeyError at <string>:1")


def test_an_error_from_before_the_checkpointer_is_not_its_ending(tmp_path):
    try:
        raise MemoryError
    except MemoryError:
        with mc.Checkpointer(tmp_path) as ckpt:
            save_steps(ckpt, [1])
    assert endings(tmp_path) == ["closed"]


def test_readers_write_nothing(tmp_path):
    root = tmp_path / "run"
    with mc.Checkpointer(root) as ckpt:
        assert ckpt.restore({}) is None
        assert not root.exists()
        save_steps(ckpt, [1])
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    with pytest.raises(ZeroDivisionError), mc.Checkpointer(root) as ckpt:
        restore_and_check(ckpt)
        raise ZeroDivisionError
    mc.load(root), mithril("status", root), mithril("report", root)
    kill(agent_of().pid, signal.SIGTERM)
    assert {path: path.stat().st_mtime_ns for path in root.rglob("*")} == before


def test_a_deleted_root_stays_deleted(launch, tmp_path):
    root, process = tmp_path / "run", launch.process()
    process.call(runs.open_run, root)
    process.call(runs.save_and_wait, [1], "remote")
    eventually(lambda: stored(root))
    shutil.rmtree(root)
    process.kill()
    eventually(lambda: not agent_of().trainers)
    kill(agent_of().pid, signal.SIGTERM)
    assert not root.exists()


def test_a_page_is_taken_back_if_its_root_goes_during_the_write(tmp_path, monkeypatch):
    root = Root.at(tmp_path / "run")
    root.claim(Claim("0" * 32, 1, "token", None))
    put = root.store.put
    monkeypatch.setattr(root.store, "put", lambda *args: (shutil.rmtree(root.where), put(*args)))
    root.write_page(page(1, 0, [1]))
    assert root.store.children("") == []


@pytest.mark.parametrize("kind", ["denied", "stall"])
def test_a_log_that_cannot_be_written_holds_nothing_up(s3, kind, monkeypatch):
    monkeypatch.setenv("MITHRIL_LOG_INTERVAL", "0.05")
    with FaultyProxy(s3.endpoint) as proxy:
        fault = proxy.inject(kind, None, method="PUT", path="/events/e1-")
        with mc.Checkpointer(f"{s3.url}/run", storage_options=s3.through(proxy).options) as ckpt:
            save_steps(ckpt, [1])
            eventually(lambda: fault.fired)
            save_steps(ckpt, [2]).wait("remote")
            if kind == "denied":
                fault.stop()
        assert runs.committed(f"{s3.url}/run", s3.options) == [1, 2]
    pages = stored(f"{s3.url}/run", s3.options)
    assert [each.ending.cause for each in pages] == ["closed"] * (kind == "denied")
    assert SECRET_KEY not in repr(pages) and ACCESS_KEY not in repr(pages)


def test_missing_and_damaged_pages_are_owned_up_to(tmp_path, monkeypatch):
    monkeypatch.setenv("MITHRIL_LOG_INTERVAL", "0")
    with mc.Checkpointer(tmp_path) as ckpt:
        save_steps(ckpt, [1])
    assert "MITHRIL_LOG_INTERVAL" in attempt("report", tmp_path).err
    assert mithril_json("status", tmp_path)["tiers"]["remote"]["step"] == 1
    monkeypatch.delenv("MITHRIL_LOG_INTERVAL")
    with mc.Checkpointer(tmp_path) as ckpt:
        for _ in range(2):
            save_steps(ckpt, [restore_and_check(ckpt).step + 1])
    runs.flip_bit(next(tmp_path.glob("events/e2-*/zarr.json")), 200)
    damaged, missing = mithril_json("report", tmp_path)["unseen"]
    assert "is damaged" in damaged and "epochs 1, 2" in missing
    assert attempt("report", tmp_path, "--svg", tmp_path / "absent" / "timeline.svg").status == 2


@pytest.mark.parametrize("value", ["soon", "-1", "nan", "inf"])
def test_a_bad_interval_is_refused(tmp_path, monkeypatch, value):
    monkeypatch.setenv("MITHRIL_LOG_INTERVAL", value)
    with pytest.raises(mc.InvalidArgument, match="MITHRIL_LOG_INTERVAL"):
        mc.Checkpointer(tmp_path)
