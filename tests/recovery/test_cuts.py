"""Nodes in network namespaces lose their data network, and still reach the store."""

import random

import pytest

from tests.faults.trainer import LONG, SEED
from tests.recovery.jobs import Job, JobOnNetwork
from tests.recovery.trainer import Fault, Script
from tests.support.network import Network

pytestmark = pytest.mark.usefixtures("sockets")
TOTAL = 6


@pytest.fixture(scope="module")
def reference(tmp_path_factory, sockets):
    return Job(Script(tmp_path_factory.mktemp("reference"), TOTAL), spares=0).run()


def cut_off(tmp_path, nodes):
    """Of three replicas and two spares, at step 4. Returns the job, and the nodes that were fenced."""
    script = Script(tmp_path, TOTAL, options={"lease": 2}, gate_at=4)
    with Network(5) as network, JobOnNetwork(script, network, spares=2, refill=False) as job:
        job.await_note("started", 5)
        job.await_note("commit", 3, step=3)
        network.cut(*nodes)
        job.await_note("fenced", 2)
        job.open_gate()
    assert job.code == 0
    job.check_no_step_repeated()
    return job, sorted(int(fault.name.split(":")[0].rpartition("-")[2]) for fault in job.launcher.view.faults)


def test_two_idle_spares_that_are_cut_off_disturb_nobody(tmp_path, reference):
    job, fenced = cut_off(tmp_path, [3, 4])
    assert fenced == [3, 4] and not job.notes("retry") and job.results() == reference.results()


def test_the_side_that_can_go_on_wins_though_it_has_fewer_replicas(tmp_path, reference):
    job, fenced = cut_off(tmp_path, [2, 3, 4])
    assert fenced == [0, 1] and job.results() == reference.results()


def mixed_faults(count, dice):
    """One every three steps, on any replica and rank."""
    kills = [(phase, "kill") for phase in ("start", "forward", "all-reduce", "optimizer")]
    others = [("start", "cut"), ("start", "flip weight"), ("start", "nan"), ("start", "flip moment")]
    kinds = [kind for pair in zip(kills, others, strict=True) for kind in pair]
    return tuple(
        Fault(dice.randrange(3), 3 * (number + 1), *kinds[number % len(kinds)], rank=dice.randrange(2))
        for number in range(count)
    )


@pytest.mark.long
@pytest.mark.timeout(900)
def test_replicas_of_two_fsdp2_ranks_end_bit_identical_after_mixed_faults(tmp_path):
    count = 20 if LONG else 6
    faults, total = mixed_faults(count, random.Random(str(SEED))), 3 * count + 3
    reference = Job(Script(tmp_path / "reference", total, fsdp=True), ranks=2, spares=0).run()
    options = {"lease": 3, "check_every": 1, "save_every": 10}
    script = Script(tmp_path / "faulty", total, faults, options, fsdp=True, overlap=True)
    with Network(4) as network, JobOnNetwork(script, network, ranks=2) as job:
        for fault in faults:
            job.await_note("commit", step=fault.step + 1)
    job.check_every_fault_fired()
    job.check_no_step_repeated()
    assert job.code == 0 and job.results() == reference.results()
    for kind, actions in (("diverged", ("flip weight", "flip moment")), ("non-finite", ("nan",))):
        assert [note["replica"] for note in job.notes(kind)] == [
            fault.replica for fault in faults if fault.action in actions
        ]
