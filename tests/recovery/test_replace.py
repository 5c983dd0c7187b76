"""A replica fails, a spare takes its place, and the run ends as if nothing had happened."""

import os
import random
import signal
import time

import pytest
import torch
from torch import nn

import mithril_ckpt as mc
from mithril_ckpt.recovery import launcher
from mithril_ckpt.recovery.rules.membership import Stage
from tests.faults.trainer import SEED
from tests.recovery import trainer
from tests.recovery.jobs import Job, until
from tests.recovery.trainer import Fault, Script

pytestmark = pytest.mark.usefixtures("sockets")
TOTAL = 12


@pytest.fixture(scope="module")
def reference(tmp_path_factory, sockets):
    job = Job(Script(tmp_path_factory.mktemp("reference"), TOTAL)).run()
    assert job.code == 0 and not job.notes("fenced") and not job.notes("warning")
    return job


def check_exact(job, reference, fenced, *, overlapping=False):
    """With `overlapping` faults, the rank that fences a replica may be killed before it logs that."""
    assert job.code == 0
    job.check_every_fault_fired()
    job.check_no_step_repeated()
    assert job.results() == reference.results()
    assert sorted((fault.replica for fault in job.launcher.view.faults), key=str) == fenced
    unlogged = len(fenced) - len(job.notes("fenced"))
    assert unlogged == 0 or (overlapping and unlogged == 1)


def train_in_one_process(total):
    """What three replicas should compute, without the engine."""
    states, generators = [], []
    for replica in range(3):
        torch.manual_seed(0)
        states.append(trainer.build_state(trainer.build_model()))
        trainer.seed(replica, 0)
        generators.append(mc.RNG().state_dict())
    for _ in range(total):
        for replica, state in enumerate(states):
            mc.RNG().load_state_dict(generators[replica])
            state["optim"].zero_grad()
            trainer.backward(state, replica, 0)
            generators[replica] = mc.RNG().state_dict()
        for copies in zip(*(state["model"].parameters() for state in states), strict=True):
            mean = sum(copy.grad for copy in copies) / 3
            for copy in copies:
                copy.grad = mean.clone()
        for state in states:
            nn.utils.clip_grad_norm_(state["model"].parameters(), 0.5)
            state["optim"].step()
            state["sched"].step()
    return states[0]["model"]


def test_replicas_train_like_one_process_that_averages_their_gradients(reference):
    model = trainer.build_model()
    model.load_state_dict(mc.load(reference.script.folder / "root", TOTAL)["model"])
    expected = train_in_one_process(TOTAL)
    # The bias before BatchNorm has no true gradient, so AdamW only magnifies its rounding errors.
    for name in ("0.weight", "1.weight", "1.bias", "4.weight", "4.bias"):
        torch.testing.assert_close(model.get_parameter(name), expected.get_parameter(name))
    results = reference.results().values()
    assert len({result["shared"] for result in results}) == 1
    assert all(len({result[private] for result in results}) == 3 for private in ("buffers", "rng", "data"))


@pytest.mark.parametrize(
    ("faults", "fenced"),
    [
        pytest.param([Fault(1, 4, "forward")], [1], id="forward"),
        pytest.param([Fault(1, 1, "forward")], [1], id="before the first commit"),
        pytest.param([Fault(2, 4, "all-reduce"), Fault(1, 8, "reduced")], [1, 2], id="all-reduce"),
        pytest.param([Fault(1, 4, "vote"), Fault(2, 8, "voted")], [1, 2], id="vote"),
        pytest.param([Fault(1, 4, "optimizer"), Fault(2, TOTAL, "optimizer")], [1, 2], id="optimizer step"),
        pytest.param([Fault(0, 4, "forward"), Fault(0, 8, "optimizer")], [0, 0], id="replica 0"),
        pytest.param([Fault(0, 4, "start"), Fault(2, 4, "start")], [0, 2], id="two at once"),
        pytest.param([Fault(1, 4, "optimizer"), Fault(None, 4, "restore")], [1, 1], id="the spare's restore"),
        pytest.param([Fault(1, 4, "forward"), Fault(0, 3, "save")], [0, 1], id="a donor's snapshot"),
        pytest.param([Fault(1, 0, "restore")], [1], id="seeding"),
        pytest.param([Fault(2, TOTAL, "save")], [2], id="the last save"),
        pytest.param([Fault(0, 4, "forward", "kill agent")], [0], id="the coordinating agent"),
        pytest.param([Fault(0, 4, "forward", "kill node")], [0], id="a whole node"),
        pytest.param([Fault(1, 4, "forward", "raise")], [1], id="an exception"),
    ],
)
def test_a_fault_changes_nothing(tmp_path, reference, faults, fenced):
    with Job(Script(tmp_path, TOTAL, tuple(faults), gate_at=TOTAL)) as job:
        if faults[-1].step == TOTAL:  # A job that is ending waits for no spare.
            job.await_note("started", 3 + len(faults))
        job.open_gate()
    check_exact(job, reference, fenced, overlapping=len(faults) > 1 and faults[1].step <= faults[0].step)
    assert len(job.processes) <= 4 + len(fenced), "a survivor was restarted"


@pytest.mark.parametrize("phase", ["tally", "ring"])
def test_the_last_voter_dies_just_before_or_after_it_decides(tmp_path, reference, phase):
    job = Job(Script(tmp_path, TOTAL, (Fault(None, 5, phase),))).run()
    check_exact(job, reference, [job.notes("fault")[0]["replica"]])
    assert job.notes("fenced")[0]["step"] == (4 if phase == "tally" else 5)


def test_faults_among_saves_at_every_step(tmp_path, reference):
    faults = (Fault(0, 3, "save"), Fault(1, 6, "forward", "kill node"), Fault(2, 9, "optimizer"))
    tiers = {"overlap": True, "local_dir": tmp_path / "local", "remote_every": 4}
    job = Job(Script(tmp_path, TOTAL, faults, {"save_every": 1}, ckpt_options=tiers)).run()
    check_exact(job, reference, [0, 1, 2])


def test_an_idle_spare_is_replaced_without_a_pause(tmp_path, reference):
    with Job(Script(tmp_path, TOTAL, (Fault(1, 8, "forward"),), gate_at=4)) as job:
        job.await_note("commit", step=3)
        os.kill(job.await_note("started", replica=None)["pid"], signal.SIGKILL)
        job.await_note("fenced")
        job.open_gate()
    check_exact(job, reference, [1, None])
    assert {note["step"] for note in job.notes("retry")} <= {8}


@pytest.mark.parametrize(("phase", "step"), [("all-reduce", 4), ("vote", 4), ("save", 5)])
def test_a_frozen_replica_that_wakes_up_adds_nothing(tmp_path, reference, monkeypatch, phase, step):
    monkeypatch.setattr(launcher, "_FENCED_GRACE_S", 600)
    options = {"lease": 2, "save_every": 5}
    with Job(Script(tmp_path, TOTAL, (Fault(1, step, phase, "freeze"),), options, gate_at=7)) as job:
        zombie = job.await_note("fault")["pid"]
        job.await_note("commit", step=6)
        os.kill(zombie, signal.SIGCONT)
        woke = job.await_note("woke")
        assert job.await_note("error", pid=zombie)["error"] == "Fenced"
        job.open_gate()
    check_exact(job, reference, [1])
    assert "frozen" in job.notes("detected")[0]["cause"]
    assert all(note["time"] < woke["time"] for note in job.notes("commit", pid=zombie))


def test_the_launcher_ends_a_frozen_replica_and_starts_a_spare_there(tmp_path, reference, monkeypatch):
    monkeypatch.setattr(launcher, "_FENCED_GRACE_S", 0.1)
    job = Job(Script(tmp_path, TOTAL, (Fault(1, 4, "forward", "freeze"),), {"lease": 2}), spares=0).run()
    check_exact(job, reference, [1])
    assert job.notes("waiting") and not job.notes("woke")


def test_a_private_value_that_changes_after_the_commit_is_kept_or_named(tmp_path):
    faults = (Fault(1, 3, "start"), Fault(2, 6, "optimizer"))
    job = Job(Script(tmp_path, TOTAL, faults, late_counter=True)).run()
    job.check_every_fault_fired()
    counts = {
        note["replica"]: note["counter"] for note in job.notes("finished") if note["replica"] is not None
    }
    assert counts == {0: TOTAL, 1: 2 * TOTAL, 2: 3 * (TOTAL - 1)}
    warnings = {note["message"] for note in job.notes("warning")}
    assert len(warnings) == 1 and all("Replica 2" in text and "['counter']" in text for text in warnings)


def test_a_silent_node_loses_its_lease(tmp_path, reference):
    with Job(Script(tmp_path, TOTAL, (Fault(0, 4, "all-reduce", "freeze node"),), {"lease": 2})) as job:
        agent = job.await_note("agent")["agent"]
        try:
            job.await_note("commit", step=TOTAL)
        finally:
            os.kill(agent, signal.SIGKILL)
            os.kill(job.notes("fault")[0]["pid"], signal.SIGKILL)
    check_exact(job, reference, [0])
    assert "lease" in job.notes("detected")[0]["cause"]


def test_a_stuck_rank_is_blamed_and_ends_itself(tmp_path, reference, monkeypatch):
    monkeypatch.setattr(launcher, "_FENCED_GRACE_S", 600)
    job = Job(Script(tmp_path, TOTAL, (Fault(0, 4, "forward", "hang"),), {"stuck_after": 2})).run()
    check_exact(job, reference, [0])
    assert "no progress" in job.notes("detected")[0]["cause"]
    assert "in fire" in (tmp_path / "log").read_text(), "the log should show where it was stuck"


def test_a_hung_device_is_blamed_though_the_host_has_run_ahead(tmp_path, reference):
    faults = (Fault(1, 3, "device, commit", "hang"), Fault(2, 7, "device, save", "hang"))
    job = Job(Script(tmp_path, TOTAL, faults, {"stuck_after": 2, "save_every": 1})).run()
    check_exact(job, reference, [1, 2])
    assert all("no progress" in note["cause"] for note in job.notes("detected"))


def test_slow_steps_are_no_fault(tmp_path, reference):
    long_first_step = Fault(1, 1, "forward", "sleep", seconds=3)
    slow_everywhere = [Fault(replica, 3, "forward", "sleep", seconds=3) for replica in range(3)]
    slow_but_moving = Fault(2, 5, "forward", "crawl", seconds=3)
    faults = (long_first_step, *slow_everywhere, slow_but_moving)
    job = Job(Script(tmp_path, TOTAL, faults, {"stuck_after": 2})).run()
    check_exact(job, reference, [])
    assert not job.notes("retry")


def test_a_broken_all_reduce_with_nobody_to_blame_is_tried_again(tmp_path, reference):
    job = Job(Script(tmp_path, TOTAL, (Fault(1, 4, "reduced", "break link"),), {"lease": 2})).run()
    check_exact(job, reference, [])
    assert [note["step"] for note in job.notes("retry")] == [4, 4, 4]


def test_replicas_of_two_ranks_with_fsdp2(tmp_path):
    layout = {"replicas": 2, "spares": 1, "ranks": 2}
    reference = Job(Script(tmp_path / "reference", TOTAL, fsdp=True), **layout).run()
    assert len({result["shared"] for result in reference.results().values()}) == 2  # One for each shard.
    faults = (
        Fault(0, 3, "start", rank=1),
        Fault(1, 5, "all-reduce", rank=0),
        Fault(1, 7, "optimizer", rank=1),
        Fault(0, 10, "start", "hang", rank=1),
    )
    job = Job(Script(tmp_path / "faulty", TOTAL, faults, {"stuck_after": 3}, fsdp=True), **layout).run()
    check_exact(job, reference, [0, 0, 1, 1], overlapping=True)  # A rank is killed when its partner dies.
    assert job.notes("detected")[-1]["rank"] == 1


def test_twenty_random_kills(tmp_path):
    total, kills, dice = 220, 20, random.Random(str(SEED))
    reference = Job(Script(tmp_path / "reference", total)).run()
    killed = []

    def victims():
        """Any process whose loss leaves someone who holds the step, even in the middle of a recovery."""
        view = job.launcher.view
        pids = {name: int(name.split(":")[1]) for name in view.names}
        if set(killed) & set(pids.values()) or view.stage is Stage.GATHER:
            return []
        return [
            pid for name, pid in pids.items() if any(seat.synced and seat.name != name for seat in view.seats)
        ]

    with Job(
        Script(tmp_path / "faulty", total, options={"save_every": 25}, gate_at=total, step_s=0.01)
    ) as job:
        for step in sorted(dice.choices(range(2, total - 20), k=kills)):
            job.await_note("commit", step=step)
            victim = dice.choice(until(victims, "a victim"))
            time.sleep(dice.uniform(0, 0.02))
            os.kill(victim, signal.SIGKILL)
            killed.append(victim)
        job.await_note("fenced", kills)
        job.open_gate()
    assert job.code == 0 and job.results() == reference.results()
    job.check_no_step_repeated()
    assert {int(note["incarnation"].split(":")[1]) for note in job.notes("fenced")} == set(killed)
    assert len(job.processes) <= 4 + kills, "a survivor was restarted"
