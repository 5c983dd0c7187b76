"""Tensors that stay the same are sent and stored once, with no declaration; and one that changes is saved."""

import hashlib
import json
import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import mithril_ckpt as mc
from mithril_ckpt._native import crc32c
from tests.support.agents import agent_of, eventually, in_agents, kill
from tests.support.frozen import LITTLE_MEMORY, MIB, FineTune, after, shared_memory, shared_parts
from tests.support.nodes import from_ram, lose_nodes
from tests.support.rank_calls import tiers_of
from tests.support.runs import NEVER, damage_slots, local_folder, open_run, piece_folder

EARLIER_AGENT = """
import sys

if "mithril_ckpt.agent" in sys.orig_argv:
    from mithril_ckpt.wire import messages

    messages.ABILITY = 1  # A test double of an earlier release's agent.
"""


def own_bytes(root, step):
    return sum(chunk.stat().st_size for chunk in (piece_folder(root, step) / "c").iterdir())


def versions(root):
    nodes = (json.loads(path.read_text()) for path in root.rglob("*.json"))
    records = (node.get("attributes", {}).get("mithril", {}).get("record", node) for node in nodes)
    return {record["version"] for record in records if "version" in record}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("declared", [False, True])
def test_a_base_is_written_once_for_all_steps_and_epochs(tmp_path, declared, overlap):
    root, options = tmp_path / "run", {"local_dir": tmp_path / "local", "overlap": overlap}
    written = []
    for steps in (range(4), range(4, 8)):
        run = FineTune(declared=declared, blank=bool(written))
        run.optimizer.add_param_group({"params": [run.model["base0"]]})  # As scripts do, though it is frozen.
        with mc.Checkpointer(root, **options) as ckpt:
            if not ckpt.restore(run.state):
                ckpt.save(0, run.state).wait()  # Before the optimizer has any state.
                written.append(shared_parts(root))
            run.train(ckpt, steps[1:])
        written.append(shared_parts(root))
    assert written[0] == written[1] == written[2] != {}
    assert own_bytes(root, 7) < run.base_bytes / 100
    after(6).assert_equals(mc.load(root)["model"])


def test_a_disk_that_steps_only_pass_through_keeps_their_part(tmp_path):
    run, written = FineTune(), []
    with mc.Checkpointer(
        tmp_path / "run", local_dir=tmp_path / "local", local_every=NEVER, remote_every=5
    ) as ckpt:
        for step in range(5, 25, 5):
            run.train(ckpt, [step])
            run.train(ckpt, range(step + 1, step + 5))  # Its slot is used again.
            local = local_folder(tmp_path / "local")
            eventually(lambda local=local: not list(local.glob("snapshots/e*")))
            written.append(shared_parts(local))
    assert written == written[:1] * 4 and len(written[0]) == 1


def test_a_part_is_named_by_its_content(tmp_path):
    with mc.Checkpointer(tmp_path) as ckpt:
        FineTune(rows=8192).train(ckpt, [1])
    ((name, chunks),) = shared_parts(tmp_path).items()
    digests = [hashlib.sha256((tmp_path / f"shared/{name}/c/{at}").read_bytes()).digest() for at in (0, 1)]
    assert (len(chunks), hashlib.sha256(b"".join(digests)).hexdigest()) == (2, name)


def test_a_change_that_keeps_every_checksum_is_saved(tmp_path):
    run = FineTune()
    memory = run.model["base2"].detach().numpy().view(np.uint8).reshape(-1)
    with mc.Checkpointer(tmp_path, keep=None) as ckpt:
        run.train(ckpt, [1, 2, 3])
        before = crc32c(memory)
        memory[5000:5005] ^= np.frombuffer((0x105EC76F1).to_bytes(5, "little"), np.uint8)  # The polynomial.
        assert crc32c(memory) == before
        run.train(ckpt, [4, 5])
    assert mc.load(tmp_path, 4)["model"]["base2"].numpy().tobytes() == memory.tobytes()
    after(3).assert_equals(mc.load(tmp_path, 3)["model"])
    assert len(shared_parts(tmp_path)) == 2


def test_a_tensor_that_keeps_changing_leaves_the_part_and_its_neighbours_stay(tmp_path):
    run = FineTune()
    with mc.Checkpointer(tmp_path, keep=2) as ckpt:
        for step in range(1, 7):
            run.model["base1"].data[0, 0] = step
            run.train(ckpt, [step])
            assert mc.load(tmp_path)["model"]["base1"][0, 0] == step
    assert run.base_bytes / 4 < own_bytes(tmp_path, 6) < run.base_bytes / 3
    assert len(parts := shared_parts(tmp_path)) == 1
    with mc.Checkpointer(tmp_path, keep=2) as ckpt:
        ckpt.restore(run.state)
        run.model["base1"].data[0, 0] = 7
        run.train(ckpt, [7])
    assert shared_parts(tmp_path) == parts


@pytest.mark.parametrize("form", ["live", "state dicts", "model alone"])
def test_a_state_in_which_everything_trains_is_stored_as_ever(tmp_path, form):
    model = nn.Linear(1024, 1024)
    optimizer = torch.optim.AdamW(model.parameters())
    with mc.Checkpointer(tmp_path, keep=None) as ckpt:
        for step in range(1, 5):
            model(torch.randn(2, 1024)).square().sum().backward()
            optimizer.step()
            state = {"model": model} if form == "model alone" else {"model": model, "optim": optimizer}
            ckpt.save(step, {k: v.state_dict() for k, v in state.items()} if form == "state dicts" else state)
    assert versions(tmp_path) == {1}
    assert not (tmp_path / "shared").exists()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64, torch.bool])
def test_a_plain_tensor_is_shared_once_two_saves_have_seen_it_the_same(tmp_path, dtype):
    table = torch.randn(2048, 2049).clamp(min=0).to(dtype)[:, 1:].T
    for steps in (range(1, 4), range(4, 6)):
        with mc.Checkpointer(tmp_path, keep=None) as ckpt:
            ckpt.restore({"table": None})
            for step in steps:
                ckpt.save(step, {"table": table, "moving": torch.full((MIB // 4,), step * 1.0)})
    assert [own_bytes(tmp_path, step) > 2 * MIB for step in range(1, 6)] == [True] + [False] * 4
    assert len(shared_parts(tmp_path)) == 1
    assert torch.equal(mc.load(tmp_path)["table"], table)


def tune(me, steps, declared):
    me.run = getattr(me, "run", None) or FineTune(declared=declared, salt=dist.get_rank())
    me.run.train(me.ckpt, steps, "peer")


def resume_tuning(me, declared):
    me.run = FineTune(declared=declared, blank=True)
    restored = me.ckpt.restore(me.run.state)
    after(restored.step, salt=dist.get_rank()).assert_equals(me.run.model)
    return restored


@pytest.mark.parametrize("declared", [False, True])
def test_a_peer_holds_a_base_once_and_gives_it_back(tmp_path, launch, declared):
    job = launch.job("ab")
    job.call(open_run, tmp_path, remote_every=NEVER)
    job.call(tune, [1], declared)
    expected = (8 + 3 * 2 if declared else 3 * 10) * MIB + (8 + 2 * 2) * MIB
    eventually(lambda: sum(shared_memory(agent_of("b").pid).values()) == expected)
    regions = shared_memory(agent_of("b").pid)
    job.call(tune, [2, 3, 4], declared)
    assert shared_memory(agent_of("b").pid) == regions
    kill(agent_of("a").pid)
    job.call(tune, [5], declared)
    eventually(lambda: "peer" in job[0].call(tiers_of, 5))
    lose_nodes(job, "b")
    job = launch.job("ac")
    job.call(open_run, tmp_path, remote_every=NEVER)
    assert from_ram(job.call(resume_tuning, declared), 5) == [{"memory"}, {"peer"}]


@pytest.mark.parametrize("parity_group", [None, 2])
def test_a_peers_damaged_part_is_sent_again(tmp_path, launch, parity_group):
    job = launch.job("ab")
    job.call(open_run, tmp_path, remote_every=NEVER, parity_group=parity_group)
    job.call(tune, [1], False)
    assert damage_slots(agent_of("b").pid)
    job.call(tune, [2, 3, 4], False)
    lose_nodes(job, "a")
    job = launch.job("cb")
    job.call(open_run, tmp_path, remote_every=NEVER)
    from_ram(job.call(resume_tuning, False), 4)


def save_a_table(me, steps):
    for step in steps:
        me.ckpt.save(step, {"table": torch.arange(4 * MIB, dtype=torch.int32) + dist.get_rank()}).wait("peer")


@pytest.mark.parametrize("parity_group", [None, 2])
def test_a_peer_gives_up_its_large_slots_once_their_bytes_are_shared(tmp_path, launch, parity_group):
    job = launch.job("ab")
    job.call(open_run, tmp_path, remote_every=NEVER, parity_group=parity_group)
    job.call(save_a_table, [1, 2, 3, 4])
    expected = [2 * MIB] * 2 + [16 * MIB] + [18 * MIB] * 3
    eventually(lambda: sorted(shared_memory(agent_of("a").pid).values()) == expected)


def test_a_tensor_that_grows_leaves_the_part(tmp_path):
    run = FineTune()
    with mc.Checkpointer(tmp_path, keep=1) as ckpt:
        for step in range(1, 5):
            run.state["replay"] = torch.ones(MIB // 2 + step)
            run.train(ckpt, [step])
    assert own_bytes(tmp_path, 4) > 2 * MIB and len(shared_parts(tmp_path)) == 1


def test_a_base_that_does_not_fit_is_named(tmp_path, monkeypatch):
    in_agents(monkeypatch, tmp_path, LITTLE_MEMORY.format(room=10))
    with mc.Checkpointer(tmp_path / "run") as ckpt, pytest.raises(mc.OutOfMemory, match="store=False"):
        FineTune(declared=True).train(ckpt, [1])


def test_a_base_whose_copy_is_damaged_is_taken_again(tmp_path):
    run = FineTune(declared=True)
    with mc.Checkpointer(tmp_path, remote_every=NEVER) as ckpt:
        run.train(ckpt, [1])
        assert damage_slots(agent_of().pid)
        with pytest.warns(mc.CheckpointWarning, match="damaged, so it is taken again"):
            run.train(ckpt, range(2, 6))
    after(5).assert_equals(mc.load(tmp_path)["model"])


def resume_and_tune(me, steps):
    me.run = FineTune(declared=True)
    me.ckpt.restore(me.run.state)
    me.run.train(me.ckpt, steps)


def test_a_restarted_trainer_needs_no_second_base(tmp_path, launch):
    bases = []
    for steps in ([1, 2], [3, 4]):
        process = launch.process()
        process.call(open_run, tmp_path)
        process.call(resume_and_tune, steps[:1])
        bases.append(
            [key for key, size in shared_memory(agent_of().pid, process.pid).items() if size == 8 * MIB]
        )
        process.kill()
    assert bases[0] == bases[1] and len(bases[0]) == 1


def test_a_base_that_is_no_longer_used_is_freed(tmp_path):
    run, earlier = FineTune(declared=True), shared_memory(os.getpid())
    with mc.Checkpointer(tmp_path, keep=1) as ckpt:
        run.train(ckpt, [1])
        assert 8 * MIB in shared_memory(agent_of().pid).values()
        for step in range(2, 7):
            ckpt.save(step, {"head": run.model["head"]}).wait()
        eventually(
            lambda: set(shared_memory(agent_of().pid, os.getpid(), besides=earlier).values()) == {2 * MIB}
        )
    assert shared_parts(tmp_path) == {}


def test_an_earlier_releases_agent_gets_whole_steps_and_no_new_options(tmp_path, monkeypatch):
    in_agents(monkeypatch, tmp_path, EARLIER_AGENT)
    with mc.Checkpointer(tmp_path / "run") as ckpt, pytest.warns(mc.CheckpointWarning, match="SIGTERM"):
        FineTune(declared=True).train(ckpt, [1, 2])
    assert versions(tmp_path / "run") == {1}
    after(2).assert_equals(mc.load(tmp_path / "run")["model"])
    with (
        mc.Checkpointer(tmp_path / "other", slots=1) as ckpt,
        pytest.raises(mc.InvalidArgument, match="SIGTERM"),
    ):
        FineTune().train(ckpt, [1])
