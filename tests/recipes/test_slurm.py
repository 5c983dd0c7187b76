"""The batch script under a real Slurm, on two nodes."""

import pytest

from tests.recipes.jobs import PATIENCE_S, RECIPES, TRAIN, Log, assert_lost_nothing, container, only_when_long
from tests.support.agents import eventually
from tests.support.slurm import slurm_cluster

pytestmark = [pytest.mark.long, only_when_long, pytest.mark.timeout(900)]


@pytest.fixture
def slurm(root, tmp_path_factory):
    with slurm_cluster(tmp_path_factory.mktemp("slurm"), container) as cluster:
        yield cluster


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "job.log")


def submit(slurm, log, *arguments, partition="abrupt"):
    options = "--nodes=2", "--gpus-per-node=1", f"--partition={partition}", f"--output={log.path}"
    return slurm.submit(*options, "train.sbatch", *arguments, cwd=RECIPES)


@pytest.mark.parametrize("should_stop", [False, True], ids=["dies", "should_stop"])
@pytest.mark.parametrize("partition", ["abrupt", "graceful"])
def test_a_preempted_job_is_requeued_and_loses_nothing(slurm, root, log, partition, should_stop):
    job = submit(slurm, log, TRAIN, root.url, *["--should-stop"] * should_stop, partition=partition)
    log.await_training()
    urgent = slurm.submit("--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    root.catch_up(when=lambda: should_stop or log.waits() == 2)
    assert slurm.outcome(job) == ("COMPLETED", 0, 1)
    assert_lost_nothing(log, tiers=["remote", "remote"])
    assert slurm.outcome(urgent) == ("COMPLETED", 0, 0)
    assert (f"preempted JobId={job} has been requeued" in slurm.log()) == (partition == "abrupt")
    assert all(log.said("stopped")) == should_stop


def test_a_job_near_its_time_limit_requeues_itself(slurm, root, log):
    job = submit(slurm, log, TRAIN, root.url, "--should-stop")
    log.await_training()
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=3:00")
    eventually(lambda: root.stall.fired, PATIENCE_S)
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=60:00")  # Or the next turn is warned at once.
    root.catch_up()
    assert slurm.outcome(job) == ("COMPLETED", 0, 1)
    assert_lost_nothing(log, tiers=["remote", "remote"])


def test_a_cancelled_job_keeps_its_snapshot_and_stays_cancelled(slurm, root, log):
    job = submit(slurm, log, TRAIN, root.url)
    log.await_training()
    slurm.run("scancel", job)
    root.catch_up(when=lambda: log.waits() == 2)
    assert slurm.outcome(job) == ("CANCELLED", 143, 0)
    assert root.committed()[-1] >= log.snapshotted()


def test_a_killed_rank_resumes_from_memory_in_the_same_step(slurm, root, log):
    root.stall.stop()
    job = submit(slurm, log, TRAIN, root.url)
    log.await_training()
    processes = slurm.machines["n2"].init.children(recursive=True)
    (rank,) = [process for process in processes if process.cmdline()[1:3] == ["-u", str(TRAIN)]]
    rank.kill()
    assert slurm.outcome(job) == ("COMPLETED", 0, 0)
    assert_lost_nothing(log, tiers=["memory", "memory"])


def test_a_job_that_fails_is_not_requeued(slurm, log):
    assert slurm.outcome(submit(slurm, log, "--no-python", "false")) == ("FAILED", 1, 0)
