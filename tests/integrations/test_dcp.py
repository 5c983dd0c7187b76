import io
import pickle
import threading
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import mithril_ckpt as mc
from mithril_ckpt.integrations.dcp import MithrilReader, MithrilWriter
from mithril_ckpt.state import codecs
from tests.support.sameness import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class App:
    """The wrapper of DCP's tutorials."""

    def __init__(self, seed, sharded=False):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
        if sharded:
            fully_shard(self.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01 * (seed + 1))

    def train(self):
        self.model(torch.ones(2, 5)).square().sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self

    def state_dict(self):
        model, optim = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optim": optim}

    def load_state_dict(self, state):
        set_state_dict(
            self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )

    def contents(self):
        tensors = list(self.model.parameters())
        tensors += [v for p in self.model.parameters() for _, v in sorted(self.optimizer.state[p].items())]
        whole = [(t.full_tensor() if isinstance(t, DTensor) else t).detach().numpy().copy() for t in tensors]
        return whole, self.optimizer.param_groups[0]["lr"]


@pytest.fixture
def ckpt(tmp_path):
    with mc.Checkpointer(tmp_path / "run", remote_every=100, overlap=True) as checkpointer:
        yield checkpointer


def cause_of(call, *args, **kwargs):
    """DCP wraps each rank's error in one of its own."""
    with pytest.raises(CheckpointException) as caught:
        call(*args, **kwargs)
    return caught.value.failures[0][0]


def test_saves_and_loads_through_the_tiers_without_pickle(ckpt, tmp_path, monkeypatch):
    for module, name in ((torch, "save"), (torch, "load"), (pickle, "dumps"), (pickle, "dump")):
        monkeypatch.setattr(module, name, lambda *a, **k: pytest.fail("something was pickled"))
    app = App(0).train()
    plain = {"seen": [1, 2, 3], "pair": (torch.ones(2), "x"), "counts": Counter({4: 1}), "rate": 0.5}
    assert "no checkpoint" in str(cause_of(dcp.load, {"app": app}, storage_reader=MithrilReader(ckpt)))
    dcp.save({"app": app, "blob": io.BytesIO(b"abc"), **plain}, storage_writer=MithrilWriter(ckpt, 1))
    first = app.contents()
    dcp.save({"app": app.train()}, storage_writer=MithrilWriter(ckpt, 2, tier="remote"))
    assert [(s.step, s.tiers) for s in ckpt.steps()] == [(1, ("memory",)), (2, ("memory", "remote"))]
    assert_same(mc.load(tmp_path / "run")["app"]["model"]["0.weight"], app.model[0].weight)

    fresh, reader = App(1), MithrilReader(ckpt, 1)
    state = {"seen": [], "pair": (torch.zeros(2), ""), "counts": Counter({4: 0}), "rate": None}
    given = {"app": fresh, "blob": io.BytesIO(), **state}
    dcp.load(given, storage_reader=reader)
    assert_same(fresh.contents(), first)
    assert_same({key: given[key] for key in plain}, plain)
    assert given["blob"].getvalue() == b"abc"
    assert reader.restored.step == 1 and reader.restored.bytes_by_tier["memory"] > 0


def test_async_save_copies_once_before_it_returns(ckpt, monkeypatch):
    threads, save = [], ckpt.save
    weight = torch.arange(1000.0)

    def spy(step, state, **options):
        threads.append((threading.current_thread(), state["w"] is weight))
        return save(step, state, **options)

    monkeypatch.setattr(ckpt, "save", spy)
    futures = []
    for step in (1, 2):
        futures.append(dcp.async_save({"w": weight}, storage_writer=MithrilWriter(ckpt, step, tier="remote")))
        weight += 1
    for future in futures:
        future.result()
    assert threads == [(threading.main_thread(), True)] * 2
    assert all("remote" in step.tiers for step in ckpt.steps())

    stager = dcp.staging.BlockingAsyncStager()
    dcp.async_save({"w": weight}, storage_writer=MithrilWriter(ckpt, 3), async_stager=stager).result()
    for step in (1, 2, 3):
        dcp.load({"w": weight}, storage_reader=MithrilReader(ckpt, step))
        assert_same(weight, torch.arange(1000.0) + step - 1)


def test_a_fresh_optimizer_gets_its_state_by_either_restore(ckpt):
    app = App(0).train()
    dcp.save({"model": app.model, "optim": app.optimizer}, storage_writer=MithrilWriter(ckpt, 1))
    ckpt.save(2, {"model": app.model, "optim": app.optimizer})
    for step in (1, 2):
        by_dcp, by_restore = App(1), App(2)
        dcp.load({"model": by_dcp.model, "optim": by_dcp.optimizer}, storage_reader=MithrilReader(ckpt, step))
        ckpt.restore({"model": by_restore.model, "optim": by_restore.optimizer}, step)
        assert_same(by_dcp.contents(), app.contents())
        assert_same(by_restore.contents(), app.contents())


def test_reads_only_what_is_asked_for_and_checks_it_first(ckpt):
    dcp.save({"a": {"x": torch.ones(3), "big": torch.ones(1 << 22)}}, storage_writer=MithrilWriter(ckpt, 1))
    reader, x = MithrilReader(ckpt), torch.zeros(3)
    for wrong, words in (({"y": 0}, "['y'] is not in the checkpoint"), ({"big": torch.zeros(2)}, "shape")):
        error = cause_of(dcp.load, {"a": {"x": x, **wrong}}, storage_reader=reader)
        assert isinstance(error, mc.StateMismatch) and words in str(error)
        assert not x.any()

    state = {"a": {"x": x, "y": 7}, "b": 8}
    dcp.load(state, storage_reader=reader, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert_same(state, {"a": {"x": torch.ones(3), "y": 7}, "b": 8})
    assert reader.restored.skipped == ["a['y']", "b"]
    assert sum(reader.restored.bytes_by_tier.values()) < 1 << 22


def test_refuses_what_it_would_otherwise_ignore(ckpt, tmp_path):
    class Halving(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return value.half()

    class Scaling(dcp.DefaultLoadPlanner):
        def commit_tensor(self, item, tensor):
            tensor *= 2

    state, writer, reader = {"w": torch.ones(2)}, MithrilWriter(ckpt, 1), MithrilReader(ckpt)
    assert "transform_object" in str(cause_of(dcp.save, state, storage_writer=writer, planner=Halving()))
    assert "commit_tensor" in str(cause_of(dcp.load, state, storage_reader=reader, planner=Scaling()))
    error = cause_of(dcp.save, {"a": {"f": object()}}, storage_writer=writer)
    assert isinstance(error, mc.UnsupportedState) and "['a']['f']" in str(error)
    for call, words in (
        (lambda: dcp.save(state, storage_writer=writer, checkpoint_id=tmp_path), "checkpoint_id"),
        (lambda: dcp.load(state, storage_reader=reader, checkpoint_id=tmp_path), "checkpoint_id"),
        (lambda: MithrilWriter(str(tmp_path), 1), "takes a Checkpointer"),
        (lambda: MithrilWriter(ckpt, 1, tier="disk"), "tier must be"),
        (lambda: pickle.dumps(writer), "async_checkpointer_type"),
    ):
        with pytest.raises(mc.InvalidArgument, match=words):
            call()
    assert ckpt.steps() == []

    # As each of them advises.
    halved = {"w": state["w"].half()}
    dcp.async_save(halved, storage_writer=MithrilWriter(ckpt, 1, tier="remote")).result()
    dcp.load(loaded := {"w": torch.zeros(2).half()}, storage_reader=reader, planner=dcp.DefaultLoadPlanner())
    assert_same(loaded, halved)
    error = cause_of(
        _load_state_dict, {}, storage_reader=reader, planner=_EmptyStateDictLoadPlanner(), no_dist=True
    )
    assert "call mc.load" in str(error)
    assert_same(mc.load(tmp_path / "run"), halved)


def table(placement, fill=1.0):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return distribute_tensor(torch.arange(35.0).view(5, 7) * fill, mesh, [placement])


def save_sharded(me, root):
    me.ckpt, app, rank = mc.Checkpointer(root, remote_every=100), App(0, sharded=True), dist.get_rank()
    extras = {"table": table(Shard(0)), "own": rank, "stages": {f"layer{rank}": torch.full((2,), rank)}}
    dcp.save({"app": app.train(), **extras}, storage_writer=MithrilWriter(me.ckpt, 1))
    first = app.contents()
    future = dcp.async_save({"app": app.train(), **extras}, storage_writer=MithrilWriter(me.ckpt, 2))
    future.result()
    return first, app.contents()


def load_sharded(me, root):
    ckpt, rank, found = mc.Checkpointer(root), dist.get_rank(), []
    for step in (1, 2):
        app, reader = App(1, sharded=True), MithrilReader(ckpt, step)
        other = f"layer{(rank + 1) % 2}"
        state = {"app": app, "table": table(Shard(1), 0.0), "stages": {other: torch.full((2,), -1)}}
        state |= {"own": None} if dist.get_world_size() == 2 else {}
        dcp.load(state, storage_reader=reader)
        assert_same(state["table"].full_tensor(), torch.arange(35.0).view(5, 7))
        assert state["stages"][other].tolist() == [(rank + 1) % 2] * 2
        assert state.get("own", rank) == rank
        found.append(app.contents())
    return tuple(found), reader.restored.bytes_by_tier


def test_shards_survive_a_kill_and_reshard(launch, tmp_path):
    job = launch.job("aa")
    saved, _ = job.call(save_sharded, tmp_path / "run")
    job.kill()
    for nodes in ("aa", "aaa", "a"):
        job = launch.job(nodes)
        for loaded, bytes_by_tier in job.call(load_sharded, tmp_path / "run"):
            assert_same(loaded, saved)
            assert bytes_by_tier["memory"] > 0
        job.kill()


def test_restore_reads_milestones_and_generators_that_dcp_saved(ckpt):
    def scheduler():
        return torch.optim.lr_scheduler.MultiStepLR(App(0).optimizer, [2, 5])

    listed, fresh = [nn.ParameterList([torch.ones(2)]).state_dict(), {"0": {"w": torch.ones(2)}}], scheduler()
    dcp.save({"sched": scheduler(), "list": listed, "rng": mc.RNG()}, storage_writer=MithrilWriter(ckpt, 1))
    expected = torch.rand(1)
    ckpt.restore({"sched": fresh, "list": listed, "rng": mc.RNG()})
    assert fresh.milestones == {2: 1, 5: 1} and torch.rand(1) == expected


def test_markers_and_generators_are_filled_though_dcp_drops_them_from_the_state(ckpt):
    def state_of(seed):
        app = App(seed)
        app.model(torch.ones(5)).sum().backward()
        generator = torch.Generator().manual_seed(seed)
        inside = {"own": [mc.PerRank(app.optimizer)], "generator": generator}
        marked = {"m": mc.Replicated(app.model.state_dict()), "grads": mc.Gradients(app.model)}
        return app, generator, {**marked, "inside": inside}

    (old, old_generator, saved), (new, new_generator, state) = state_of(0), state_of(1)
    dcp.save(saved, storage_writer=MithrilWriter(ckpt, 1))
    dcp.load(state, storage_reader=MithrilReader(ckpt))
    assert_same(new.contents(), old.contents())
    assert_same(new.model[0].weight.grad, old.model[0].weight.grad)
    assert_same(new_generator.get_state(), old_generator.get_state())
    assert state["inside"]["own"][0].value is new.optimizer


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("back", [False, True])
def test_an_optimizer_gets_exactly_the_members_that_were_saved(ckpt, by_name, back):
    def state_of(app):
        return {"optim": app.state_dict()["optim"] if by_name else app.optimizer.state_dict()}

    early, late = App(0).train(), App(0).train().train()
    late.optimizer.param_groups[0]["step"] = 2  # As most of pytorch_optimizer count.
    late.optimizer.state[late.model[0].bias]["slow"] = torch.ones(7)
    del early.optimizer.state[early.model[0].weight]
    saved, state = map(state_of, (early, late) if back else (late, early))
    dcp.save(saved, storage_writer=MithrilWriter(ckpt, 1))
    dcp.load(state, storage_reader=MithrilReader(ckpt))
    assert_same(state, saved)


def test_extra_state_takes_the_shape_that_was_saved(ckpt):
    saved = {"model": {"w": torch.ones(1), "_extra_state": {"seen": torch.ones(3), "n": 3}}}
    state = {"model": {"w": torch.zeros(1), "_extra_state": {"seen": torch.ones(0)}}}
    dcp.save(saved, storage_writer=MithrilWriter(ckpt, 1))
    dcp.load(state, storage_reader=MithrilReader(ckpt))
    assert_same(state, saved)


def test_a_buffer_that_was_saved_through_the_former_codec_still_loads(ckpt, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(codecs.by_class, io.BytesIO, codecs.by_name["io.BytesIO"])
        ckpt.save(1, {"blob": io.BytesIO(b"abc")})
    dcp.load(state := {"blob": io.BytesIO()}, storage_reader=MithrilReader(ckpt))
    assert state["blob"].getvalue() == b"abc"


def test_a_wrapped_optimizer_keeps_empty_settings_and_gets_its_wrappers_state(ckpt):
    def state_of(app, own):
        base = app.optimizer.state_dict()
        base["param_groups"][0]["options"] = {}
        return {"optim": {"base": base, "own": own}}

    saved, state = (
        state_of(App(0).train(), {0: torch.ones(1), (0, 1): 0.25}),
        state_of(App(1), {0: torch.zeros(1)}),
    )
    dcp.save(saved, storage_writer=MithrilWriter(ckpt, 1))
    dcp.load(state, storage_reader=MithrilReader(ckpt))
    assert_same(state, saved)


def test_a_value_that_views_the_weights_gets_its_own_and_unread_weights_are_named(ckpt):
    old, new, best = App(0).train().model, App(1).model, App(2).model.state_dict()
    old.register_buffer("late", torch.ones(1))
    dcp.save({"best": best, "model": old}, storage_writer=MithrilWriter(ckpt, 1))
    with pytest.warns(mc.CheckpointWarning, match="such as 'late', so dcp.load leaves them out"):
        dcp.load(state := {"best": new.state_dict(), "model": new}, storage_reader=MithrilReader(ckpt))
    assert_same((state["best"], new[0].weight), (best, old[0].weight))
