"""Restores at another world size or layout, from RAM and from storage, compared by `full_tensor()`."""

import pytest
import torch
import torch.distributed as dist

import mithril_ckpt as mc
from mithril_ckpt.tiers.root import Root
from tests.support.rank_calls import build, digest, resume, train
from tests.support.runs import Training, close_run, open_run


def seed_alike(me):
    torch.manual_seed(0)


def load_into(me, root):
    return mc.load_into(me.run.state, root)


def test_fsdp_reshards_from_ram_4_to_3_to_2_then_to_tp_and_to_4(tmp_path, launch):
    expected, step = None, 0
    for nodes, layout in [("aabb", "fsdp"), ("abb", "fsdp"), ("ab", "fsdp"), ("ba", "tp"), ("abab", "fsdp")]:
        job = launch.job(nodes)
        job.call(build, layout, seed=step)
        job.call(open_run, tmp_path)
        results = job.call(resume)
        if expected:
            assert all(restored.bytes_by_tier.keys() <= {"memory", "peer"} for restored in results)
            assert job.call(digest, buffers=False) == [expected] * len(job)
        if layout == "tp":
            job.call(seed_alike)  # Its ranks must see the same batch.
        job.call(train, [step + 1, step + 2], wait="remote")
        expected, step = job.call(digest, buffers=False)[0], step + 2
        job.kill()
    whole = Training(9)
    assert mc.load_into(whole.state, tmp_path).step == step
    assert whole.digest(buffers=False) == expected


def test_every_layout_resumes_exactly_and_loads_into_every_other(tmp_path, launch):
    job, layouts, saved = launch.job("aabb"), ["ddp", "hsdp", "fsdp over tp"], {}
    for layout in layouts:
        job.call(build, layout)
        job.call(open_run, tmp_path / layout)
        job.call(train, [1, 2])
        saved[layout] = job.call(digest, buffers=False)
        job.call(train, [3], save=False)
        reference = job.call(digest)
        job.call(build, layout, seed=1)
        job.call(resume)
        job.call(train, [3], save=False)
        assert job.call(digest) == reference, layout
        job.call(close_run)
    for source, target in zip(layouts, layouts[1:] + layouts[:1], strict=True):
        job.call(build, target, seed=2)
        job.call(load_into, tmp_path / source)
        assert job.call(digest, buffers=False) == saved[source], (source, target)


def big_state(fill):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    values = torch.arange(6_000_000.0).reshape(3000, 2000) * fill
    shards = dist.tensor.distribute_tensor(values, mesh, [dist.tensor.Shard(0)], src_data_rank=None)
    return {"sharded": shards, "shared": mc.Replicated(values[:1000].clone())}


def save_big(me):
    me.ckpt.save(1, big_state(1))


def load_big(me, root, key):
    """Also counts the manifests that this rank reads from storage."""
    state, opened = {key: big_state(0)[key]}, set()
    with pytest.MonkeyPatch.context() as patch:
        store = type(Root.at(root).store)
        get = store.get
        patch.setattr(store, "get", lambda self, name, limit: opened.add(name) or get(self, name, limit))
        restored = mc.load_into(state, root)
    got, expected = state[key], big_state(1)[key]
    assert torch.equal(*(v.value if key == "shared" else v.to_local() for v in (got, expected)))
    return restored.bytes_by_tier["remote"], sum(name.endswith("manifest.json") for name in opened)


def test_shared_bytes_are_stored_once_and_a_restore_reads_only_what_it_needs(tmp_path, launch):
    job = launch.job("aaaa")
    job.call(open_run, tmp_path)
    job.call(save_big)
    job.call(close_run)
    root = Root.at(tmp_path)
    images = [r.geometry.image_bytes for r in root.holdings(root.claim_of(1).run).receipts]
    assert images == pytest.approx([(24e6 + 8e6) / 4] * 4, rel=0.01)
    assert job.call(load_big, tmp_path, "shared") == [(pytest.approx(8e6, rel=0.01), 1)] * 4
    for nbytes, manifests in launch.job("aaa").call(load_big, tmp_path, "sharded"):
        assert nbytes == pytest.approx(24e6 / 3, rel=0.01) and manifests <= 3


def stage(index, seed):
    torch.manual_seed(seed + index)
    model = torch.nn.ModuleDict({f"layer{index}": torch.nn.Linear(4, 4)})
    return model, torch.optim.AdamW(model.parameters(), lr=0.1 * (index + 1))


def pipeline_state(stages):
    return {
        "model": mc.Merged([model for model, _ in stages]),
        "optim": mc.Merged([optim for _, optim in stages]),
    }


def trained_stage(index):
    model, optimizer = stage(index, 0)
    model[f"layer{index}"](torch.ones(4)).sum().backward()
    optimizer.step()
    return model, optimizer


def save_stages(me):
    state = pipeline_state([trained_stage(index) for index in (dist.get_rank(), dist.get_rank() + 2)])
    me.ckpt.save(1, state | {"cursor": mc.PerRank(dist.get_rank()), "loss": float(dist.get_rank())})


def test_pipeline_stages_merge_and_private_values_do_not(tmp_path, launch):
    job = launch.job("ab")
    job.call(open_run, tmp_path)
    job.call(save_stages)
    job.call(close_run)
    stages = [stage(index, 50) for index in range(4)]
    state = pipeline_state(stages) | {"cursor": mc.PerRank(7)}
    with mc.Checkpointer(tmp_path) as ckpt:
        ckpt.restore(state)
        with pytest.raises(mc.StateMismatch, match="loss"):
            ckpt.restore({"loss": None})
    for index, (model, optimizer) in enumerate(stages):
        trained, trained_optimizer = trained_stage(index)
        for got, expected in zip(model.parameters(), trained.parameters(), strict=True):
            assert torch.equal(got, expected)
            assert torch.equal(optimizer.state[got]["exp_avg"], trained_optimizer.state[expected]["exp_avg"])
