"""The commands on a machine that has no part in a job with `serve=True`. Each is a network namespace."""

import subprocess
from datetime import timedelta

import pytest
import torch.distributed as dist

from mithril_ckpt.restore import served_job
from mithril_ckpt.wire.local_agents import agents
from tests.support import network
from tests.support.agents import StalledRootDouble, kill, kill_agents
from tests.support.commands import mithril, mithril_json
from tests.support.processes import Job
from tests.support.rank_calls import save_own
from tests.support.runs import NEVER, committed, open_run, save_and_wait
from tests.support.serving import records_in, served


@pytest.fixture
def machines(launch, tmp_path):
    """Starts a process on machine a, b or c, each with a socket folder of its own."""

    def start(name, **variables):
        own = switch.environment("abc".index(name)) | {"MITHRIL_SOCKET_DIR": str(tmp_path / name)}
        process = launch.process(name, **own | variables)
        process.call(enter)
        return process

    with network.Network(3) as switch:
        start.cut = switch.cut
        yield start
        launch.close()
        for name in "abc":
            kill_agents(tmp_path / name)


def enter(me):
    network.enter_own_node()


def meet(me, file, rank):
    store = dist.FileStore(str(file), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60))


def two_nodes(machines, root, **options):
    job = Job(map(machines, "ab"))
    for rank, process in enumerate(job):
        process.start(meet, root.parent / "store", rank)
    for process in job:
        process.result()
    job.call(open_run, root, serve=True, remote_every=NEVER, **options)
    return job


def command(me, *args):
    return mithril_json(*args)


def printed(me, *args):
    return mithril(*args)


def lose_patience(me):
    served_job.PATIENCE_S = 1.0


def tiers_listed(outsider, root):
    return {step["step"]: step["tiers"] for step in outsider.call(command, "ls", root)}


def test_a_live_job_is_seen_whole(machines, tmp_path):
    root, outsider = tmp_path / "run", machines("c")
    job = two_nodes(machines, root, peers=0, local_dir=tmp_path / "disks", local_every=2, slots=2)
    job.call(save_own, [1, 2], "local")
    job.call(save_own, [3, 5], "memory")
    served(root)
    listed = tiers_listed(outsider, root)
    assert (listed[2], listed[5]) == (["local"], ["memory"])

    status = outsider.call(command, "status", root)
    assert (status["state"], status["unseen"], status["tiers"]["memory"]["source"]) == (
        "running",
        [],
        "agent",
    )
    assert {name: (node["writers"], node["step"]) for name, node in status["nodes"].items()} == {
        "a": (1, 5),
        "b": (1, 5),
    }
    assert outsider.call(command, "inspect", root)["ranks"] == 2
    copies = outsider.call(command, "verify", root, "--step", 5)["copies"]
    assert [(copy["tier"], copy["status"]) for copy in copies] == [("memory", "ok")] * 2

    assert outsider.call(command, "flush", root)["step"] == 5
    outsider.call(command, "pin", root, 2, "from the disks")
    assert committed(root) == [2, 5] and not outsider.warnings

    job.call(save_own, [7], "memory")
    machines.cut(1)
    outsider.call(lose_patience)
    assert 7 not in tiers_listed(outsider, root)
    assert len(outsider.warnings) == 1 and "b did not answer" in outsider.warnings[0]
    assert "it does not answer" in outsider.call(printed, "status", root)


def test_after_a_crash_a_step_is_spared_and_flushed_without_the_coordinator(machines, tmp_path, monkeypatch):
    root = tmp_path / "run"
    StalledRootDouble(monkeypatch, tmp_path, root).stall(0, 1)  # So that the agents store nothing themselves.
    outsider, job = machines("c"), two_nodes(machines, root)
    job.call(save_own, [1], "peer")
    job.call(save_own, [2], "peer")
    served(root)
    job.kill()
    (coordinator,) = agents(tmp_path / "a")
    kill(coordinator.pid)

    assert tiers_listed(outsider, root)[2] == ["memory"] and committed(root) == []
    assert outsider.call(command, "flush", root)["step"] == 2 and committed(root) == [2]
    assert outsider.warnings and all("node a did not answer" in warning for warning in outsider.warnings)

    (begun := root / "snapshots/e1-g0-s1/rank-1/c/0").parent.mkdir(parents=True)
    begun.touch()
    (spared,) = outsider.call(command, "gc", root, "--delete", "--grace", 0)["spared"]
    assert (spared["step"], spared["reason"]) == (1, "an agent holds it, and may be uploading it")
    assert begun.exists() and records_in(root) == ["1/serving-0"]


def test_a_job_on_one_machine_finds_an_address_that_others_reach(machines, tmp_path):
    root, trainer, outsider = tmp_path / "run", machines("a", MITHRIL_HOST=""), machines("c")
    trainer.call(open_run, root, serve=True, remote_every=NEVER)
    trainer.call(save_and_wait, [1])
    assert served(root).nodes["a"].host == "10.1.0.1" and tiers_listed(outsider, root) == {1: ["memory"]}


def with_only_loopback(me):
    for name in ("control", "data"):
        subprocess.run(["ip", "link", "delete", name], check=True)


def test_with_no_such_address_it_serves_on_loopback_and_says_so(machines, tmp_path):
    trainer = machines("a", MITHRIL_HOST="")
    trainer.call(with_only_loopback)
    trainer.call(open_run, root := tmp_path / "run", serve=True)
    trainer.call(save_and_wait, [1])
    assert served(root).nodes["a"].host == "127.0.0.1" and "serves on loopback" in trainer.warnings[0]
