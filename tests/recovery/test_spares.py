"""A spare's trouble, and a replica's return, hold nobody up."""

import itertools
import os
import signal
from dataclasses import replace

import pytest

from mithril_ckpt.recovery import launcher
from tests.recovery.jobs import Job, until
from tests.recovery.trainer import Fault, Script
from tests.support.runs import committed

pytestmark = pytest.mark.usefixtures("sockets")
SHRINK = {"on_fault": "shrink", "check_every": 1}


def test_a_spare_that_fails_again_and_again_does_not_stop_training(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(launcher, "_FIRST_PAUSE_S", 0.001)
    with Job(Script(tmp_path, 6, gate_at=4, broken_node=2), replicas=2) as job:
        job.await_note("error", 8, message="scripted")
        job.open_gate()
    job.check_no_step_repeated()
    assert job.code == 0 and len(job.notes("started")) == 2 and "spare there in 0.032 s" in caplog.text


def test_a_rank_can_look_at_its_rank_0_before_that_is_ready(tmp_path):
    script = Script(tmp_path, 1, (Fault(None, 0, "enrol", "hold"),), {"stuck_after": 5}, fsdp=True)
    with Job(script, replicas=1, spares=0, ranks=2) as job:
        job.await_note("looked at rank 0")
        (tmp_path / "let go").touch()
    job.check_every_fault_fired()
    assert job.code == 0 and not job.notes("fenced")


def test_when_every_successor_fails_the_survivors_save_their_step(tmp_path):
    faults = (Fault(1, 4, "start"), *4 * [Fault(1, 3, "restore")])
    job = Job(Script(tmp_path, 6, faults), replicas=2, spares=0).run()
    job.check_every_fault_fired()
    assert job.code == 1 and committed(tmp_path / "root")[-1] == 3


def test_a_node_that_keeps_failing_is_kept_out_until_it_is_needed(tmp_path):
    with Job(Script(tmp_path, 6, (Fault(1, 5, "start"),), gate_at=4), replicas=2) as job:
        job.await_note("commit", step=3)
        for count in itertools.count(1):  # Two faults within a second count as one.
            until(
                lambda n=count: len(job.notes("started", replica=None)) == n or job.notes("quarantined"), "it"
            )
            if job.notes("quarantined"):
                break
            os.kill(job.notes("started", replica=None)[-1]["pid"], signal.SIGKILL)
        job.open_gate()
    job.check_every_fault_fired()
    assert job.notes("quarantined")[0]["node"].endswith("-2") and job.code == 0


def test_a_returning_replica_reads_while_the_others_compute(tmp_path):
    """Its restore is held until they have come to the end of the next step's backward pass."""
    faults = (Fault(1, 3, "start", rank=1), Fault(1, 5, "restore", "hold"), Fault(0, 6, "forward", "sleep"))
    script = Script(
        tmp_path, 8, faults, SHRINK, fsdp=True, overlap=True, awaits_spare=True, early_changes=True
    )
    with Job(replace(script, gate_at=2), replicas=2, ranks=2, refill=False) as job:
        job.await_note("started", 6)
        job.open_gate()
        job.await_note("fault", 3)
        assert not job.notes("restored", step=5)
        (tmp_path / "let go").touch()
    job.check_no_step_repeated()
    assert [note["step"] for note in job.notes("commit", replica=1, rank=0)] == [1, 2, 6, 7, 8]
    assert [note["members"] for note in job.notes("commit", step=6)] == 4 * [[0]]
    results = job.results()
    assert all(results[0, rank]["shared"] == results[1, rank]["shared"] for rank in (0, 1))
    assert job.code == 0 and not job.notes("warning")


def test_a_spare_that_hangs_in_its_rehearsal_makes_room_for_another(tmp_path):
    faults = (Fault(1, 3, "start"), Fault(1, 6, "start", "hang"))
    script = Script(tmp_path, 12, faults, {**SHRINK, "stuck_after": 2}, gate_at=2, awaits_spare=True)
    with Job(script, replicas=2, spares=2, refill=False) as job:
        job.await_note("started", 4)
        job.open_gate()
    job.check_every_fault_fired()
    assert job.code == 0 and "in its rehearsal" in job.notes("detected")[1]["cause"]
    assert job.notes("commit", replica=1, step=12)
