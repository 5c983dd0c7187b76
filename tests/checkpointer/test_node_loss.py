"""Several nodes on one machine, with real Gloo groups and TCP on loopback."""

import shutil
import signal
from unittest import mock

import pytest

import mithril_ckpt as mc
from mithril_ckpt.restore import handout
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire import local_agents
from mithril_ckpt.world import world
from tests.support.agents import agent_of, eventually, kill
from tests.support.nodes import from_ram, lose_nodes
from tests.support.rank_calls import (
    build,
    digest,
    fewest_copies_in_ram,
    restore_own,
    resume,
    save_own,
    tiers_of,
    train,
)
from tests.support.runs import NEVER, close_run, committed, damage_slots, open_run


def test_fsdp2_loses_a_node_and_resumes_from_ram_bit_identically(tmp_path, launch):
    root, local = tmp_path / "run", tmp_path / "local"
    options = {"local_dir": local, "local_every": 2, "remote_every": 4, "overlap": True}
    job = launch.job("abc")
    job.call(build, "fsdp")
    job.call(train, range(1, 11), save=False)
    reference = job.call(digest)

    job.call(build, "fsdp")
    job.call(open_run, root, **options)
    assert job.call(resume) == [None] * 3
    job.call(train, range(1, 6), wait="peer")
    lose_nodes(job, "b", local)

    job = launch.job("adc")
    job.call(build, "fsdp", seed=1)
    job.call(open_run, root, **options)
    assert from_ram(job.call(resume), 5) == [{"memory"}, {"peer"}, {"memory"}]
    job.call(train, range(6, 11))
    assert job.call(digest) == reference
    job.call(close_run)
    assert local_agents.agents() == []
    assert committed(root)[-2:] == [8, 10]


def test_a_killed_trainer_resumes_from_memory_even_if_ranks_move(tmp_path, launch):
    job = launch.job("aab")
    job.call(open_run, tmp_path, remote_every=NEVER, peers=0)
    job.call(save_own, [1, 2], "memory")
    job.kill()
    eventually(lambda: committed(tmp_path) == [1, 2])  # By whichever agent finished last.
    job = launch.job("baa")
    job.call(open_run, tmp_path, peers=0)
    assert from_ram(job.call(restore_own), 2) == [{"peer"}, {"memory"}, {"peer"}]
    job.call(save_own, [3])
    job.call(close_run)
    assert local_agents.agents() == []


def test_a_node_lost_in_the_middle_of_replication_costs_only_that_step(tmp_path, launch):
    size, options = 1_000_000, {"remote_every": NEVER, "local_dir": tmp_path / "local", "local_every": NEVER}
    job = launch.job("abc")
    job.call(open_run, tmp_path / "run", peer_bytes_per_s=3e6, **options)
    job.call(save_own, [1], "peer", size)
    job.call(save_own, [2], "memory", size)
    assert "peer" not in job[0].call(tiers_of, 2)
    lose_nodes(job, "b", tmp_path / "local")
    job = launch.job("adc")
    job.call(open_run, tmp_path / "run", **options)
    from_ram(job.call(restore_own, size=size), 1)


@pytest.mark.parametrize("parity_group", [None, 3])
def test_the_last_steps_reach_their_peers_though_one_nodes_trainer_has_gone(tmp_path, launch, parity_group):
    job = launch.job("abc")
    job.call(open_run, tmp_path, remote_every=NEVER, parity_group=parity_group, timeout=30)
    job.call(save_own, [1], "peer")
    job[1].call(save_own, [2, 3])
    job.pop(1).kill()
    job.call(save_own, [2, 3], "peer")
    assert "peer" in job[0].call(tiers_of, 3)


def test_two_peers_survive_two_nodes_and_redundancy_comes_back_without_a_save(tmp_path, launch):
    job = launch.job("abcd")
    job.call(open_run, tmp_path, remote_every=NEVER, peers=2)
    job.call(save_own, [1, 2, 3], "peer")
    lose_nodes(job, "ab")
    job = launch.job("efcd")
    job.call(open_run, tmp_path, remote_every=NEVER, peers=2)
    from_ram(job.call(restore_own), 3)
    eventually(lambda: job[0].call(fewest_copies_in_ram) == 3)
    lose_nodes(job, "cd")
    job = launch.job("efgh")
    job.call(open_run, tmp_path, remote_every=NEVER, peers=2)
    from_ram(job.call(restore_own), 3)


def restore_as_in_a_large_job(me):
    """Also returns how many nodes are not in this rank's roster."""
    with mock.patch.object(handout, "_PAGE_RANKS", 1), mock.patch.object(world, "whole_roll") as whole_roll:
        restored = restore_own(me)
    assert not whole_roll.called
    return restored, me.ckpt._world._roster.left_out


def test_ranks_that_know_only_their_neighbours_find_their_pieces_on_other_nodes(tmp_path, launch):
    job = launch.job("abcd")
    job.call(open_run, tmp_path, remote_every=NEVER)
    job.call(save_own, [1], "peer")
    job.kill()
    job = launch.job("dcab")
    job.call(open_run, tmp_path, remote_every=NEVER)
    restored, left_out = zip(*job.call(restore_as_in_a_large_job), strict=True)
    assert from_ram(restored, 1) == [{"peer"}, {"memory"}, {"peer"}, {"peer"}] and left_out == (0, 1, 1, 2)
    assert job[3].call(tiers_of, 1)[:2] == ("memory", "peer")


def test_a_step_is_pieced_together_from_another_nodes_disk_and_the_root(tmp_path, launch):
    root, local = tmp_path / "run", tmp_path / "local"
    job = launch.job("ab")
    job.call(open_run, root, local_dir=local)
    job.call(save_own, [1, 2])
    job.call(close_run)
    shutil.rmtree(local / "b")
    remote = Root.at(root)
    remote.uncommit(remote.committed()[-1])
    shutil.rmtree(root / "snapshots" / "e1-g0-s2" / "rank-0")
    job = launch.job("ca")
    job.call(open_run, root, local_dir=local)
    results = job.call(restore_own)
    assert [(r.step, set(r.bytes_by_tier)) for r in results] == [(2, {"local"}), (2, {"remote"})]


def test_a_corrupt_copy_is_passed_over_on_every_rank_together(tmp_path, launch):
    job = launch.job("abc")
    job.call(open_run, tmp_path, remote_every=2)
    job.call(save_own, [2], "remote")
    job.call(save_own, [3], "peer")
    damage_slots(agent_of("a").pid)
    assert from_ram(job.call(restore_own), 3)[0] == {"memory", "peer"}
    damage_slots(agent_of("b").pid)
    assert [restored.step for restored in job.call(restore_own)] == [2, 2, 2]
    assert all("restored the older step 2" in process.warnings[-1] for process in job)


@pytest.mark.parametrize("name", ["a", "b"], ids=["coordinator", "follower"])
def test_a_killed_agent_rejoins_and_gets_its_peer_copies_back(tmp_path, launch, name):
    job = launch.job("abb")
    job.call(open_run, tmp_path, remote_every=2, keep=None)
    job.call(save_own, [1, 2, 3])
    kill(agent_of(name).pid)
    job.call(save_own, [4, 5], "peer")
    kill(agent_of(name).pid)
    agent_of(name)
    eventually(lambda: "peer" in job[0].call(tiers_of, 5))
    job.call(save_own, [6, 7])
    job.call(close_run)
    assert committed(tmp_path) == [2, 4, 6, 7]


def test_sigterm_to_the_agents_stores_a_dead_nodes_piece_from_its_peer(tmp_path, launch):
    job = launch.job("ab")
    job.call(open_run, tmp_path, remote_every=NEVER)
    job.call(save_own, [1, 2], "peer")
    job[0].kill_node()
    job[1].freeze()
    kill(agent_of("b").pid, signal.SIGTERM)
    assert committed(tmp_path)[-1] == 2
    assert mc.load(tmp_path)["step"] == 2
