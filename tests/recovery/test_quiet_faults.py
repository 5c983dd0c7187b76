"""Faults that crash nothing: flipped bits, gradients that are not finite, and slow replicas."""

import os

import pytest

import mithril_ckpt as mc
from tests.recovery.jobs import Job, until
from tests.recovery.trainer import Fault, Script
from tests.support.commands import mithril_json
from tests.support.runs import committed

pytestmark = pytest.mark.usefixtures("sockets")
TOTAL = 8


@pytest.fixture(scope="module")
def reference(tmp_path_factory, sockets):
    return Job(Script(tmp_path_factory.mktemp("reference"), TOTAL), spares=0).run()


def named(job, kind):
    return [(note["replica"], note["step"]) for note in job.notes(kind)]


def test_a_replica_with_a_flipped_bit_is_healed_and_the_second_time_fenced(tmp_path, reference):
    faults = (Fault(0, 3, "start", "flip weight"), Fault(0, 6, "start", "flip moment"))
    job = Job(Script(tmp_path, TOTAL, faults, {"check_every": 1}), spares=0).run()
    job.check_every_fault_fired()
    job.check_no_step_repeated()
    assert named(job, "diverged") == [(0, 2), (0, 5)] and named(job, "fenced") == [(0, 5)]
    assert job.code == 0 and job.results() == reference.results()


@pytest.mark.parametrize("step", [6, TOTAL])
def test_a_flipped_bit_reaches_no_snapshot(tmp_path, reference, step):
    script = Script(
        tmp_path, TOTAL, (Fault(1, step, "optimizer", "flip weight"),), {"save_every": 6}, gate_at=2
    )
    with Job(script) as job:
        job.await_note("started", 4)
        job.open_gate()
    job.check_every_fault_fired()
    assert named(job, "diverged") == named(job, "fenced") == [(1, step)]
    assert job.code == 0 and job.results() == reference.results()
    if step == TOTAL:
        ours, theirs = (mc.load(one.script.folder / "root", keys=["model"]) for one in (job, reference))
        assert ours["model"]["4.weight"].equal(theirs["model"]["4.weight"])


def test_the_loops_own_save_is_dropped_and_the_replica_healed(tmp_path, reference):
    job = Job(
        Script(tmp_path, TOTAL, (Fault(1, 6, "optimizer", "flip weight"),), own_saves=3), spares=0
    ).run()
    job.check_every_fault_fired()
    assert named(job, "diverged") == [(1, 6)] and sorted(named(job, "dropped")) == [(0, 6), (1, 6), (2, 6)]
    assert job.code == 0 and job.results() == reference.results() and not job.notes("fenced")


def test_two_replicas_that_differ_stop_at_the_last_step_that_they_agreed_on(tmp_path, caplog):
    script = Script(tmp_path, TOTAL, (Fault(1, 6, "start", "flip weight"),), {"save_every": 3}, gate_at=5)
    with Job(script, replicas=2, spares=0, max_restarts=0) as job:
        until(lambda: 3 in committed(tmp_path / "root"), "step 3 to be saved")
        job.open_gate()
    job.check_every_fault_fired()
    assert job.code == 1 and committed(tmp_path / "root")[-1] == 3
    assert "after step 6 the replicas'" in caplog.text and "were last equal after step 4" in caplog.text


def test_a_nan_that_passes_is_blamed_on_its_replica_and_changes_nothing(tmp_path, reference):
    job = Job(Script(tmp_path, TOTAL, (Fault(2, 4, "start", "nan"),), overlap=True), spares=0).run()
    job.check_every_fault_fired()
    assert named(job, "non-finite") == [(2, 4)] and sorted(named(job, "retry")) == [(0, 4), (1, 4), (2, 4)]
    assert job.results() == reference.results() and len(job.notes("continuing")) <= 1


def test_a_nan_that_repeats_is_passed_on_to_all(tmp_path):
    job = Job(Script(tmp_path, TOTAL, (Fault(2, 4, "start", "overflow"),)), spares=0).run()
    job.check_every_fault_fired()
    assert [note["step"] for note in job.notes("commit", finite=False)] == [4, 4, 4]
    assert job.code == 0 and len(job.notes("retry")) == 3 and not job.notes("non-finite")


def test_a_straggler_is_named_and_replaced_on_request(tmp_path):
    slow = Fault(1, 1, "start", "slow down", seconds=0.25)
    script = Script(tmp_path, 23, (slow,), {"replace_slower_than": 2}, gate_at=2, late_counter=True)
    with Job(script) as job:
        job.await_note("started", 4)
        job.open_gate()
    job.check_every_fault_fired()
    job.check_no_step_repeated()
    (note,) = job.notes("straggler", replica=1)
    assert note["factor"] > 2 and note["seconds"] > 1 and named(job, "fenced") == [(1, 20)]
    assert job.code == 0 and job.notes("finished", replica=1)[0]["counter"] == 2 * 23
    assert 1 in [one["replica"] for one in mithril_json("report", tmp_path / "root")["stragglers"]]


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_healthy_replicas_raise_no_alarm(tmp_path):
    total = 10_000 if os.environ.get("MITHRIL_LONG") == "1" else 30
    script = Script(tmp_path, total, options={"check_every": 1}, overlap=True, alike=True, early_changes=True)
    with Job(script, spares=0) as job:
        for step in range(10, total, 500):
            job.await_note("commit", step=step)
    assert job.code == 0 and job.launcher.view.compared_at == total
    assert not [note for kind in ("diverged", "non-finite", "retry", "warning") for note in job.notes(kind)]
