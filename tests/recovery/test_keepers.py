"""A rank's private state at real agents."""

import os
import signal
from collections import Counter

import pytest
import torch.distributed as dist
from msgspec import structs

import mithril_ckpt as mc
from mithril_ckpt.checkpointer import world_of
from mithril_ckpt.recovery import keepers
from mithril_ckpt.recovery.rules.membership import Seat
from tests.recovery.jobs import Job, until
from tests.recovery.trainer import Fault, Script
from tests.support.runs import committed

pytestmark = pytest.mark.usefixtures("sockets")
OWNER = ("owner", 0)


def test_an_agent_gives_back_the_committed_step_whatever_was_proposed_after_it(tmp_path):
    with mc.Checkpointer(tmp_path) as ckpt:
        ckpt.join(dist.HashStore(), replica=0, members=[0], generation=0)
        replicas = world_of(ckpt).replicas
        own = keepers.Keepers(OWNER, replicas.secret, 60)
        own.choose({"keeper": replicas.node})

        def kept(step):
            answer = keepers.ask(replicas.node, replicas.secret, OWNER, step, 60)
            return answer.units, answer.ended

        for step, ended, units in [
            (1, False, {"a": b"1", "b": b"1"}),
            (1, True, {"a": b"2", "b": b"1"}),
            (2, False, {"a": b"aborted", "c": b"1"}),
            (2, False, {"a": b"3", "b": b"1"}),
        ]:
            assert own.send(0, step, units, ended=ended).result() is None
        own.close()
        for number in range(8):  # Others come and go, one of them with a keeper that is not there.
            other = keepers.Keepers((f"other {number}", 0), replicas.secret, 60)
            other.choose({"keeper": replicas.node, "stranger": structs.replace(replicas.node, port=0)})
            assert other.send(0, 2, {}, ended=False).result() is None
            other.close()
        assert kept(1) == ({"a": b"2", "b": b"1"}, True) and kept(2) == ({"a": b"3", "b": b"1"}, False)
        assert kept(3) == (None, False)


def test_each_replica_keeps_two_others_and_a_loss_changes_few():
    seats = [Seat(replica, str(replica)) for replica in range(64)]
    before, after = (
        {seat: keepers.keepers_of(seat.replica, present, 64) for seat in present}
        for present in (seats, seats[:9] + seats[10:])
    )
    assert set(Counter(keeper for pair in before.values() for keeper in pair).values()) == {2}
    assert [seat.replica for seat in after if after[seat] != before[seat]] == [8, 41]


def test_a_replica_that_is_lost_with_both_its_keepers_is_named_and_training_goes_on(tmp_path):
    faults = tuple(Fault(replica, 3, "start", "kill node") for replica in (1, 2, 3))
    script = Script(tmp_path, 4, faults, {"on_fault": "shrink"}, gate_at=3, alike=True)
    with Job(script, replicas=4, spares=0, refill=False) as job:
        ranks = [note["pid"] for note in (job.await_note("commit", replica=r, step=2) for r in range(4))]
        os.kill(ranks[0], signal.SIGSTOP)  # Or it might fetch the state between two deaths.
        job.open_gate()
        until(lambda: all(one.poll() is not None for one in job.processes[1:]), "the three to die")
        os.kill(ranks[0], signal.SIGCONT)
    job.check_every_fault_fired()
    (warning,) = {note["message"] for note in job.notes("warning") if "together" in note["message"]}
    assert job.code == 0 and warning.startswith("Replica 1 was lost together with the nodes")


def test_a_rank_that_reaches_no_keeper_does_not_keep_the_group_from_saving(tmp_path):
    script = Script(tmp_path, 9, (Fault(0, 5, "start", "lose keepers"),), {"lease": 2})
    job = Job(script, spares=0).run()
    job.check_every_fault_fired()
    assert job.code == 1 and committed(tmp_path / "root")[-1] == 4
    assert "did not take a rank's private state" in job.launcher.view.failure
