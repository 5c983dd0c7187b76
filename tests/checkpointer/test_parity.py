"""Parity in place of whole copies, on several nodes of one machine."""

import hashlib
import os
import signal
from contextlib import closing
from dataclasses import replace
from itertools import combinations, count

import pytest
import torch.distributed as dist

import mithril_ckpt as mc
from mithril_ckpt.restore.catalog import Catalog
from mithril_ckpt.restore.pieces import Pieces
from mithril_ckpt.wire import local_agents
from tests.support.agents import StalledRootDouble, agent_of, eventually, freeze, is_running, kill
from tests.support.frozen import MIB, FineTune, after, shared_memory
from tests.support.nodes import from_ram, lose_nodes
from tests.support.rank_calls import build, digest, restore_own, resume, save_own, tiers_of, train
from tests.support.runs import NEVER, close_run, committed, damage_slots, open_run

LONG = os.environ.get("MITHRIL_LONG") == "1"


def own_shape():
    """Images of many sizes, some with a declared part, some with a guessed one and some with none."""
    rank = dist.get_rank()
    return {"rows": (64, 1500, 700, 2900)[rank % 4], "salt": rank}


def tune(me, steps, wait="peer"):
    me.run = FineTune(declared=dist.get_rank() % 3 == 1, **own_shape())
    me.run.train(me.ckpt, steps, wait)


def resume_tuning(me):
    run = FineTune(blank=True, **own_shape())
    restored = me.ckpt.restore(run.state)
    after(restored.step, **own_shape()).assert_equals(run.model)
    return restored


def is_protected(me):
    catalog = me.ckpt._catalog()
    choice = catalog.choose(catalog.restorable()[0])
    in_memory = all(any(tier == "memory" for tier, _ in held) for held in choice.holders)
    return in_memory and all(all(names) for _, names in choice.keepers)


def images_without(me, lost):
    """Each rank's image of the newest step, as a restore would read it if those nodes did not answer."""
    sources = me.ckpt._sources()
    others = {node.name: node for node in me.ckpt._world.readable() if node.name not in lost}
    catalog = Catalog.survey(replace(sources, node="elsewhere", agent=None, others=others))
    if not catalog.restorable():
        return None
    with closing(Pieces(catalog.sources, catalog.choose(catalog.restorable()[0]))) as pieces:
        images = []
        for rank, receipt in enumerate(pieces.choice.receipts):
            image = hashlib.sha1(pieces.manifest_bytes(rank))
            pieces.read(rank, (0, receipt.nbytes), lambda window, _, image=image: image.update(window) or [])
            images.append(image.digest())
        assert pieces.bytes_by_tier.keys() == {"peer"}
    return images


def test_any_two_of_eight_nodes_can_be_rebuilt_and_three_cannot(tmp_path, launch):
    job = launch.job("abcdefgh")
    job.call(open_run, tmp_path, remote_every=NEVER, parity_group=8, peers=2, slots=2)
    job.call(tune, [1, 2, 3])
    whole = job[0].call(images_without, "")
    for lost in [*"abcdefgh", *combinations("abcdefgh", 2)]:
        assert job[0].call(images_without, lost) == whole, lost
    assert job[0].call(images_without, "adf") is None


@pytest.mark.long
@pytest.mark.parametrize("peers", [1, 2] if LONG else [2])
def test_nodes_are_lost_again_and_again_with_no_save_between(tmp_path, launch, peers):
    """So each restore but the first depends on parity that was rebuilt."""
    size = 8 if LONG else 4
    losses = [lost for n in range(1, peers + 1) for lost in combinations(range(size), n)]
    names, fresh = [f"first{at}" for at in range(size)], (f"new{number}" for number in count())
    options = {"remote_every": NEVER, "parity_group": size, "peers": peers, "slots": 2}
    job = launch.job(names)
    job.call(open_run, tmp_path, **options)
    job.call(tune, [1, 2])
    for lost in losses if LONG else [(0, 1), (2, 3)]:
        lose_nodes(job, [names[at] for at in lost])
        names = [next(fresh) if at in lost else name for at, name in enumerate(names)]
        job = launch.job(names)
        job.call(open_run, tmp_path, **options)
        tiers = from_ram(job.call(resume_tuning), 2)
        assert [at for at, used in enumerate(tiers) if "peer" in used] == list(lost)
        eventually(lambda job=job: job[0].call(is_protected))


def test_fsdp2_loses_a_node_and_resumes_on_fewer(tmp_path, launch):
    """Five nodes in groups of two are a group of three and one of two."""
    options = {"remote_every": NEVER, "parity_group": 2}
    job = launch.job("abcde")
    job.call(build, "fsdp")
    job.call(open_run, tmp_path, **options)
    job.call(train, range(1, 4), wait="peer")
    reference = job.call(digest, buffers=False)[0]
    lose_nodes(job, "cd")
    job = launch.job("abe")
    job.call(build, "fsdp", seed=1)
    job.call(open_run, tmp_path, **options)
    from_ram(job.call(resume), 3)
    assert job.call(digest, buffers=False) == [reference] * 3
    job.call(train, range(4, 7), wait="peer")
    job.call(close_run)
    assert local_agents.agents() == []


def test_a_node_lost_in_the_middle_of_encoding_costs_only_that_step(tmp_path, launch):
    size, options = 1_000_000, {"remote_every": NEVER, "parity_group": 3, "slots": 2}
    job = launch.job("aabc")
    job.call(open_run, tmp_path, peer_bytes_per_s=5e6, **options)
    job.call(save_own, [1], "peer", size)
    job.call(save_own, [2], "memory", size)
    assert "peer" not in job[0].call(tiers_of, 2)
    lose_nodes(job, "a")
    job = launch.job("ddbc")
    job.call(open_run, tmp_path, **options)
    from_ram(job.call(restore_own, size=size), 1)


def test_a_killed_agent_makes_its_parity_again_and_a_bad_block_is_rebuilt(tmp_path, launch):
    job = launch.job("abc")
    job.call(open_run, tmp_path, remote_every=NEVER, parity_group=3)
    job.call(save_own, [1, 2], "peer")
    kill(agent_of("b").pid)
    agent_of("b")
    eventually(lambda: "peer" in job[0].call(tiers_of, 2))
    damage_slots(agent_of("a").pid)
    assert from_ram(job.call(restore_own), 2)[0] == {"memory", "peer"}


def test_the_survivors_store_a_lost_nodes_piece(tmp_path, launch):
    job = launch.job("abc")
    job.call(open_run, tmp_path, remote_every=NEVER, parity_group=3)
    job.call(tune, [1, 2])
    lose_nodes(job, "a")
    eventually(lambda: 2 in committed(tmp_path))
    for name in "bc":
        kill(agent_of(name).pid, signal.SIGTERM)
    with pytest.warns(mc.CheckpointWarning, match="values of their own"):
        after(2, rows=64).assert_equals(mc.load(tmp_path)["model"])


def test_a_silent_node_does_not_keep_its_piece_from_the_root(tmp_path, launch):
    job = launch.job("abc")
    job.call(open_run, tmp_path, remote_every=NEVER, parity_group=3)
    job.call(save_own, [1, 2], "peer")
    freeze(silent := agent_of("a").pid)
    try:
        job.kill()
        eventually(lambda: 2 in committed(tmp_path))
    finally:
        kill(silent)


def test_a_rescue_rebuilds_a_piece_with_a_bad_block(tmp_path, launch):
    job = launch.job("abc")
    job.call(open_run, tmp_path, remote_every=NEVER, parity_group=3)
    job.call(save_own, [1], "peer")
    assert damage_slots(job[0].pid)
    job.kill()
    eventually(lambda: 1 in committed(tmp_path))


DYING_OWNER_DOUBLE = """
if "mithril_ckpt.agent" in sys.orig_argv:
    from mithril_ckpt.agent.agent import Agent

    def open_piece(agent, request, real=Agent.open_piece):
        if agent.node == "a" and agent.orphaned:
            os._exit(1)
        return real(agent, request)

    Agent.open_piece = open_piece
"""


def test_a_rescue_rebuilds_a_piece_whose_node_dies_while_it_is_read(tmp_path, launch, monkeypatch):
    run = tmp_path / "run"
    root = StalledRootDouble(monkeypatch, tmp_path, run, also=DYING_OWNER_DOUBLE)
    job = launch.job("abc")
    job.call(open_run, run, remote_every=NEVER, parity_group=3)
    job.call(save_own, [1], "peer")
    root.stall(0, 1)
    owner = agent_of("a").pid
    job.kill()
    eventually(lambda: root.has_stalled(0, "a"))
    root.resume(1)  # Node b goes on to the piece of node a.
    eventually(lambda: not is_running(owner))
    root.resume(0)
    eventually(lambda: 1 in committed(run))


def test_a_node_is_protected_again_in_spite_of_a_bad_block_on_another(tmp_path, launch):
    options = {"remote_every": NEVER, "parity_group": 3, "peers": 2}
    job = launch.job("abc")
    job.call(open_run, tmp_path, **options)
    job.call(save_own, [1], "peer")
    assert damage_slots(job[0].pid)
    lose_nodes(job, "b")
    job = launch.job("adc")
    job.call(open_run, tmp_path, **options)
    assert from_ram(job.call(restore_own), 1)[0] == {"memory", "peer"}
    eventually(lambda: job[0].call(is_protected))


def test_parity_takes_a_third_of_a_copy_and_that_of_a_base_is_made_once(tmp_path, launch):
    job = launch.job("abcd")
    job.call(open_run, tmp_path, remote_every=NEVER, parity_group=4, slots=2)
    job.call(declare, [1])
    expected = [2 * MIB] * 4 + [8 * MIB, 24 * MIB]
    eventually(lambda: sorted(shared_memory(agent_of("a").pid).values()) == expected)
    first = shared_memory(agent_of("a").pid)
    job.call(declare, [2, 3, 4])
    assert shared_memory(agent_of("a").pid) == first


def declare(me, steps):
    me.run = getattr(me, "run", None) or FineTune(declared=True, rows=6144, salt=dist.get_rank())
    me.run.train(me.ckpt, steps, "peer")


def test_a_group_that_a_rack_could_take_down_is_warned_of(tmp_path, launch):
    job = launch.job("abcd")
    for rank, process in enumerate(job):
        process.call(set_rack, f"rack{rank // 2}")
    job.call(open_run, tmp_path, parity_group=4)
    job.call(save_own, [1])
    assert "2 nodes in rack 'rack0', and peers=1" in job[0].warnings[0]


def set_rack(me, name):
    os.environ["MITHRIL_RACK"] = name
