"""Going on with fewer replicas, and stopping when that cannot be done."""

import os
import signal
import subprocess
from contextlib import contextmanager

import pytest

import mithril_ckpt as mc
from mithril_ckpt.recovery import store
from tests.recovery import trainer
from tests.recovery.jobs import MITHRIL, Forked, Job, Record, until
from tests.recovery.trainer import Fault, Script
from tests.support.agents import kill_agents, send

pytestmark = pytest.mark.usefixtures("sockets")
TOTAL = 10
SHRINK = {"on_fault": "shrink", "min_replicas": 2}
CATCHING_UP = {"awaits_spare": True, "early_changes": True, "overlap": True}


@pytest.fixture(scope="module")
def reference(tmp_path_factory, sockets):
    return Job(Script(tmp_path_factory.mktemp("reference"), TOTAL), spares=0).run()


@contextmanager
def cluster(script, address, ranks=1):
    """Replicas that are started one by one, as a scheduler would, with no launcher."""
    processes, rendezvous = [], []

    def start(replica):
        variables = {"MITHRIL_STORE": address, "MITHRIL_REPLICAS": "3", "MITHRIL_REPLICA": str(replica)}
        variables |= {"MITHRIL_NODE": f"node-{replica}", "GLOO_SOCKET_IFNAME": "lo"}
        rendezvous.append(store.serve())
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(rendezvous[-1].port)}
        variables |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "WORLD_SIZE": str(ranks)}
        for rank in range(ranks):
            processes.append(Forked({**os.environ, **variables, "RANK": str(rank)}, script))
        return processes[-1]

    try:
        yield start
    finally:
        send([process.pid for process in processes if process.poll() is None], signal.SIGKILL)
        kill_agents()


def codes(processes):
    until(lambda: all(process.poll() is not None for process in processes), "the replicas to exit")
    return [process.poll() for process in processes]


def steps_of(job, replica):
    return [note["step"] for note in job.notes("commit", replica=replica)]


def test_a_restarted_replica_catches_up_with_its_own_private_state(tmp_path):
    server = store.serve()
    options = {**SHRINK, "check_every": 1}
    script = Script(tmp_path, 12, (Fault(0, 4, "forward"),), options, gate_at=7, **CATCHING_UP)
    job = Record(script)
    with cluster(script, store.address_of(server)) as start:
        processes = [start(replica) for replica in range(3)]
        job.await_note("commit", step=6)
        processes.append(start(0))
        job.await_note("started", 4)
        job.open_gate()
        assert codes(processes) == [-signal.SIGKILL, 0, 0, 0]
    job.check_every_fault_fired()
    job.check_no_step_repeated()
    assert steps_of(job, 0) == [1, 2, 3, 10, 11, 12]  # It applies step 10, and adds nothing to it.
    assert [len(note["members"]) for note in job.notes("commit", replica=1)] == 3 * [3] + 7 * [2] + 2 * [3]
    assert job.notes("commit", replica=0, step=10)[0]["members"] == [1, 2]
    assert (
        job.notes("rehearsal")[0]["position"] >= 3 * trainer.MICROBATCHES
    )  # Its loader is not at the start.
    assert not job.notes("diverged") + job.notes("warning")
    assert {note["step"] for note in job.notes("retry")} <= {4}
    results = job.results()
    assert len({(result["shared"], result["schedule"]) for result in results.values()}) == 1
    assert results[0, 0]["rng"] == rng_after(replica=0, steps=5)


def rng_after(replica, steps):
    """A replica's generators depend only on its seed and on how many steps it has taken."""
    state = trainer.build_state(trainer.build_model())
    trainer.seed(replica, 0)
    for _ in range(steps):
        trainer.backward(state, replica, 0)
    return trainer.digests(state)["rng"]


def test_a_checkpoint_saved_while_shrunk_keeps_the_absent_replica(tmp_path):
    first = Job(Script(tmp_path, 6, (Fault(1, 3, "optimizer"),), SHRINK), spares=0, refill=False).run()
    assert first.code == 0 and steps_of(first, 1) == [1, 2, 3]
    trainer.build_model().load_state_dict(mc.load(tmp_path / "root")["model"])
    second = Job(Script(tmp_path, TOTAL, options=SHRINK), spares=0).run()
    second.check_no_step_repeated()
    results = second.results()
    assert len({(result["shared"], result["schedule"]) for result in results.values()}) == 1
    assert results[1, 0]["rng"] == rng_after(replica=1, steps=7)


def test_a_replica_that_is_late_for_a_restart_gets_its_own_state_back(tmp_path):
    Job(Script(tmp_path, 3), spares=0).run()
    server = store.serve()
    script = Script(tmp_path, TOTAL, options={**SHRINK, "spare_timeout": 2}, gate_at=6, awaits_spare=True)
    job = Record(script)
    with cluster(script, store.address_of(server)) as start:
        processes = [start(0), start(1)]
        job.await_note("commit", step=5)
        processes.append(start(2))
        job.await_note("started", 6)
        job.open_gate()
        assert codes(processes) == [0, 0, 0]
    assert steps_of(job, 2) == [1, 2, 3, 9, 10]
    assert job.results()[2, 0]["rng"] == rng_after(replica=2, steps=4)


def test_the_absent_replicas_state_outlives_the_survivor_that_held_it(tmp_path):
    faults = (Fault(1, 3, "start"), Fault(0, 5, "start"))
    assert Job(Script(tmp_path, 6, faults, {"on_fault": "shrink"}), spares=0, refill=False).run().code == 0
    results = Job(Script(tmp_path, 7, options={"on_fault": "shrink"}), spares=0).run().results()
    assert [results[replica, 0]["rng"] for replica in (0, 1)] == [rng_after(0, 5), rng_after(1, 3)]


def test_below_the_minimum_the_group_waits_and_then_stops(tmp_path):
    faults = (Fault(0, 3, "forward"), Fault(1, 6, "forward"))
    job = Job(Script(tmp_path, TOTAL, faults, {**SHRINK, "spare_timeout": 4}), spares=0, refill=False).run()
    job.check_every_fault_fired()
    assert job.code == 1 and steps_of(job, 2) == [1, 2, 3, 4, 5]
    assert "Step 5 is saved" in job.notes("error")[0]["message"]


def test_with_no_spare_left_the_last_step_is_made_durable_and_a_restart_is_exact(tmp_path, reference):
    job = Job(
        Script(tmp_path, TOTAL, (Fault(1, 6, "forward"),), {"spare_timeout": 4}), spares=0, refill=False
    ).run()
    job.check_every_fault_fired()
    assert job.code == 1 and job.notes("waiting")
    assert [(note["error"], "replicas [1]" in note["message"]) for note in job.notes("error")] == 2 * [
        ("GroupStopped", True)
    ]
    assert mc.load(tmp_path / "root")["sched"]["last_epoch"] == 5
    again = Job(Script(tmp_path, TOTAL), spares=0).run()  # The agents are gone, so it reads from the root.
    again.check_no_step_repeated()
    assert again.results() == reference.results()


def test_a_preempted_group_saves_instead_of_waiting_for_a_spare(tmp_path):
    script = Script(tmp_path, TOTAL, (Fault(1, 6, "forward"),), {"spare_timeout": 3600}, should_stop=True)
    with Job(script, spares=0, refill=False) as job:
        job.await_note("waiting")
        job.launcher.preempt()
    job.check_every_fault_fired()
    assert job.code == 1 and saved_step(tmp_path) == 5


def test_losing_every_replica_ends_in_a_restart_from_the_newest_checkpoint(tmp_path, reference):
    faults = tuple(Fault(replica, 8, "start") for replica in range(3))
    with Job(Script(tmp_path, TOTAL, faults, {"save_every": 3}, gate_at=8), spares=0) as job:
        until(lambda: saved_step(tmp_path) == 6, "step 6 to be saved")
        job.open_gate()
    job.check_every_fault_fired()
    assert job.code == 0 and job.results() == reference.results()
    # Those who die last may have had time to snapshot step 7 for a spare.
    assert steps_of(job, 0) in ([1, 2, 3, 4, 5, 6, 7, 7, 8, 9, 10], [1, 2, 3, 4, 5, 6, 7, 8, 9, 10])


@pytest.mark.parametrize(("killed_at", "resumed_at"), [(8, {7, 8}), (4, {4})])
def test_a_restart_repeats_a_rollback_only_if_that_left_no_step(tmp_path, reference, killed_at, resumed_at):
    options = {"ckpt_options": {"keep": None}, "options": {"save_every": 3}}
    Job(Script(tmp_path, TOTAL, **options), spares=0).run()
    (tmp_path / "notes").unlink()
    options["options"]["resume_from"] = 3
    faults = tuple(Fault(replica, killed_at, "start") for replica in range(3))
    with Job(Script(tmp_path, TOTAL, faults, gate_at=killed_at, **options), spares=0) as job:
        until(lambda: killed_at < 6 or saved_step(tmp_path) == 6, "step 6 to be saved again")
        job.open_gate()
    job.check_every_fault_fired()
    assert job.code == 0 and job.results() == reference.results()
    assert steps_of(job, 0)[killed_at - 4] in resumed_at


def saved_step(folder):
    try:
        return mc.load(folder / "root", keys=["sched"])["sched"]["last_epoch"]
    except mc.CheckpointError:
        return None


@contextmanager
def store_process():
    with subprocess.Popen([*MITHRIL, "store", "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server, server.stdout.readline().strip().removeprefix("MITHRIL_STORE=")
        finally:
            server.kill()


def check_saved_without_the_store(job, step, ranks):
    errors = job.notes("error")
    assert all(note["error"] == "GroupStopped" and "store is lost" in note["message"] for note in errors)
    assert sum(f"Step {step} is saved" in note["message"] for note in errors) == ranks


def test_when_the_store_is_lost_the_committed_step_is_saved_and_a_restart_is_exact(tmp_path, reference):
    """By then a replica is lost too, and its private state is only with the survivors' agents."""
    job = Record(script := Script(tmp_path, TOTAL, (Fault(0, 8, "forward"),), {"save_every": 3}))
    with store_process() as (server, address), cluster(script, address) as start:
        processes = [start(replica) for replica in range(3)]
        job.await_note("waiting")
        server.terminate()
        assert server.wait() == 0 and codes(processes) == [-signal.SIGKILL, 1, 1]
    check_saved_without_the_store(job, 7, 2)
    assert Job(Script(tmp_path, TOTAL), spares=0).run().results() == reference.results()
    job.check_no_step_repeated()


def test_a_commit_that_only_some_saw_before_the_store_was_lost_counts_for_all(tmp_path):
    not_last = Fault(1, 3, "voted", "sleep", None), Fault(0, 3, "vote", "follow the first", None)
    faults = (*not_last, Fault(1, 3, "bell", "hold"))
    job = Record(script := Script(tmp_path, TOTAL, faults, fsdp=True, gate_at=2))
    with store_process() as (server, address), cluster(script, address, ranks=2) as start:
        processes = [start(replica) for replica in (0, 1, 2, "spare")]
        job.await_note("started", 8)
        job.open_gate()
        job.await_note("commit", 4, step=3)
        server.kill()
        server.wait()
        assert not job.notes("commit", step=3, replica=1)
        (tmp_path / "let go").touch()
        assert codes(processes) == [1, 1, 1, 1]
        job.await_note("error", 8)
    job.check_every_fault_fired()
    check_saved_without_the_store(job, 3, 6)
    assert saved_step(tmp_path) == 3


def test_the_step_is_saved_when_the_store_is_lost_as_a_catch_up_begins(tmp_path):
    """One rank meets the loss on its way into the step, in which its sibling already waits for it."""
    faults = Fault(0, 2, "forward"), Fault(1, 6, "catch-up", "hold")
    job = Record(script := Script(tmp_path, TOTAL, faults, SHRINK, fsdp=True, gate_at=4, **CATCHING_UP))
    with store_process() as (server, address), cluster(script, address, ranks=2) as start:
        survivors = [start(replica) for replica in range(3)][1:]
        job.await_note("commit", 4, step=3)
        start(0)
        job.await_note("started", 8)
        job.open_gate()
        job.await_note("fault", len(faults))
        server.kill()
        server.wait()
        (tmp_path / "let go").touch()
        assert codes(survivors) == [1, 1]
    assert saved_step(tmp_path) == 6


def test_a_store_serves_the_next_attempt_after_a_failed_one(tmp_path, reference):
    server = store.serve()
    script = Script(tmp_path, TOTAL, (Fault(2, 5, "forward"),), {"spare_timeout": 4})
    job = Record(script)
    with cluster(script, store.address_of(server)) as start:
        assert codes([start(replica) for replica in range(3)]) == [1, 1, -signal.SIGKILL]
        assert codes([start(replica) for replica in range(3)]) == [0, 0, 0]
    job.check_no_step_repeated()
    assert job.results() == reference.results()


@pytest.mark.parametrize("should_stop", [True, False])
def test_a_preempted_group_goes_on_when_it_is_requeued_at_the_same_store(tmp_path, reference, should_stop):
    """Without `should_stop`, all die at once, and the store still shows them training."""
    server = store.serve()
    script = Script(tmp_path, TOTAL, options={"save_every": 3}, gate_at=5, should_stop=should_stop)
    job = Record(script)
    with cluster(script, store.address_of(server)) as start:
        processes = [start(replica) for replica in range(3)]
        job.await_note("commit", 3, step=4)
        until(lambda: saved_step(tmp_path) == 3, "step 3 to be saved")
        for number in (signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT):
            for process in processes:
                os.kill(process.pid, number)
        job.open_gate()
        assert codes(processes) == 3 * [0 if should_stop else -signal.SIGTERM]
        assert saved_step(tmp_path) in (3, 4, 5)
        assert codes([start(replica) for replica in range(3)]) == [0, 0, 0]
    assert not job.notes("error") and job.results() == reference.results()


def test_a_break_on_one_replica_ends_the_job_for_all(tmp_path):
    job = Job(Script(tmp_path, TOTAL, break_at=4)).run()
    assert job.code == 0 and not job.notes("fenced") and saved_step(tmp_path) == 4
    assert [steps_of(job, replica) for replica in range(3)] == 3 * [[1, 2, 3, 4]]
    assert job.results()[0, 0]["rng"] == rng_after(replica=0, steps=4)
