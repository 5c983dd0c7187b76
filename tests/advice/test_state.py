"""A state is refused with advice; each cure is followed, and the value then comes back right."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.distributed.tensor import Shard

import mithril_ckpt as mc
from mithril_ckpt.state import capture, codecs, layout, plain_values
from tests.advice.following import refused
from tests.support.meshes import mesh_seen_by, shard_of
from tests.support.sameness import assert_same
from tests.support.saved_images import save, save_ranks


@pytest.fixture(autouse=True)
def _no_codecs(monkeypatch):
    monkeypatch.setattr(codecs, "by_class", {})
    monkeypatch.setattr(codecs, "by_name", {})


class Config:
    def __init__(self, width):
        self.width = width


class Opaque(torch.Tensor):
    """A subclass that keeps its values in an attribute, and does not say so."""

    def __new__(cls, inner):
        made = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        made.inner = inner
        return made

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return cls(function(*(arg.inner for arg in args)))


def freed():
    tensor = torch.ones(3)
    tensor.untyped_storage().resize_(0)
    return tensor


def put_back(tensor):
    tensor.untyped_storage().resize_(12)
    return tensor.fill_(2)


def deep():
    nest = [7]
    for _ in range(200):
        nest = [nest]
    return nest


def flatten(nest):
    return flatten(nest[0]) if isinstance(nest[0], list) else nest


def packed():
    return torch.quantize_per_tensor(torch.arange(4.0), 0.5, 1, torch.quint4x2)


def ragged(layout):
    return torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=layout)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "advice", "follow"),
    [
        (lambda: Config(3), "use plain data", vars),
        (lambda: {Config(3): 1}, "as a key.*use plain data", lambda old: {k.width: 1 for k in old}),
        (lambda: np.array([1, "a"], object), "use plain data", np.ndarray.tolist),
        (lambda: Opaque(torch.ones(2)), "inner tensors in the state", lambda old: old.inner),
        (lambda: ragged(torch.strided), r"use unbind\(\)", torch.Tensor.unbind),
        (lambda: torch.ones(2).to_mkldnn(), r"use to_dense\(\)", torch.Tensor.to_dense),
        (packed, r"use int_repr\(\)", lambda old: (old.int_repr(), old.q_scale(), old.q_zero_point())),
        (freed, "put it back", put_back),
        (deep, "flatten it", flatten),
    ],
)
def test_a_value_is_converted(make, advice, follow):
    value = make()
    with refused(advice):
        save({"value": value})
    cured, live = {"value": follow(value)}, {"value": None}
    save(cured).restore(live)
    assert_same(live, cured)


def give_state_dict(kind):
    kind.state_dict = lambda self: dict(vars(self))
    kind.load_state_dict = lambda self, saved: vars(self).update(saved)


def register(kind):
    mc.register_codec(kind, vars, lambda fields: kind(**fields))


@pytest.mark.parametrize(
    ("advice", "follow"), [("state_dict and load_state_dict", give_state_dict), ("register_codec", register)]
)
def test_a_class_is_taught(advice, follow):
    kind = type("Mine", (Config,), {})
    with refused(advice):
        save({"config": [kind(3)]})
    follow(kind)
    live = {"config": [kind(0)]}
    save({"config": [kind(3)]}).restore(live)
    assert (type(live["config"][0]), live["config"][0].width) == (kind, 3)


@pytest.mark.parametrize("in_a_module", [False, True])
def test_a_tensor_subclass_gets_a_codec(in_a_module):
    def holding(value):
        module = nn.Module()
        module.register_buffer("table", Opaque(torch.full((2,), value)))
        return {"owner": module if in_a_module else {"table": module.table}}

    with refused("register_codec"):
        save(holding(3.0))
    mc.register_codec(Opaque, lambda tensor: tensor.inner, Opaque)
    live = holding(0.0)
    save(holding(3.0)).restore(live)
    assert (live["owner"].table if in_a_module else live["owner"]["table"]).inner.tolist() == [3, 3]


@pytest.mark.parametrize(
    ("value", "encode", "decode"),
    [
        (torch.relu, lambda function: function.__name__, lambda name: getattr(torch, name)),
        (
            {Config},
            lambda kinds: [kind.__name__ for kind in kinds],
            lambda names: {*map(globals().get, names)},
        ),
        (np.array([1, "a"], object), np.ndarray.tolist, lambda members: np.array(members, object)),
    ],
    ids=["function", "set", "array"],
)
def test_what_cannot_be_taught_is_kept_in_a_class_of_ones_own(value, encode, decode):
    with refused("keep it in a class of your own that you give to mc.register_codec"):
        save({"value": value})
    mc.register_codec(Config, lambda config: encode(config.width), lambda saved: Config(decode(saved)))
    save({"value": Config(value)}).restore(live := {"value": None})
    assert np.all(live["value"].width == value)


def test_a_codec_gets_another_name_and_is_registered_before_the_restore():
    mc.register_codec(SimpleNamespace, vars, lambda fields: SimpleNamespace(**fields), name="Config")
    with refused("pass another name="):
        register(Config)
    mc.register_codec(Config, vars, lambda fields: Config(**fields), name="ours")
    images, live = save({"config": Config(3)}), {"config": None}
    codecs.by_name.clear()
    with refused("codec 'ours'.*register_codec"):
        images.restore(live)
    mc.register_codec(Config, vars, lambda fields: Config(**fields), name="ours")
    images.restore(live)
    assert live["config"].width == 3


def test_a_built_in_class_is_wrapped_in_ones_own():
    with refused("a class of your own"):
        mc.register_codec(int, str, int)
    mine, live = type("Mine", (int,), {}), {"n": None}
    mc.register_codec(mine, str, mine)
    save({"n": mine(3)}).restore(live)
    assert_same(live["n"], mine(3))


def test_a_module_on_the_meta_device_is_materialised():
    model, source = nn.Linear(2, 2, device="meta"), nn.Linear(2, 2)
    for call in (save, save({"model": source}).restore):
        with refused(r"to_empty\(\)"):
            call({"model": model})
    save({"model": source}).restore({"model": model.to_empty(device="cpu")})
    assert torch.equal(save({"model": model}).load()["model"]["weight"], source.weight)


def test_the_state_becomes_a_dict_and_its_keys_plain_data():
    model, live = nn.Linear(2, 2), nn.Linear(2, 2)
    with refused("such as {'model': model}"):
        save(model)
    images = save({"model": model})
    with refused("such as {'model': model}"):
        images.restore(live)
    with refused("as a key; use plain data"):
        images.restore({Config("model"): live})
    images.restore({"model": live})
    assert_same(live.state_dict(), model.state_dict())


def test_one_of_two_values_with_one_name_is_renamed():
    stages = [nn.ModuleDict({"layer": nn.Linear(2, 2)}) for _ in range(2)]
    with refused("rename one"):
        save({"model": mc.Merged(stages)})
    stages[1]["other"] = stages[1].pop("layer")
    loaded = save({"model": mc.Merged(stages)}).load()["model"]
    assert_same(dict(loaded), {**stages[0].state_dict(), **stages[1].state_dict()})


@pytest.mark.parametrize(
    ("module", "limit", "value", "advice", "follow"),
    [
        (layout, "MAX_ENTRIES", [torch.tensor(n) for n in range(3000)], "stack the small", torch.stack),
        (capture, "MAX_MANIFEST_BYTES", ["text"] * 3000, "in tensors or arrays", np.array),
        (capture, "MAX_MANIFEST_BYTES", [[n] for n in range(3000)], "in tensors or arrays", torch.tensor),
    ],
    ids=["stack", "array", "tensor"],
)
def test_a_state_over_a_limit_is_packed(monkeypatch, module, limit, value, advice, follow):
    monkeypatch.setattr(module, limit, 2000)
    monkeypatch.setattr("mithril_ckpt.state.tree.INLINE_BYTES", 1000)
    with refused(advice):
        save({"value": value})
    assert_same(save({"value": follow(value)}).load()["value"], follow(value))


def test_a_state_too_big_for_one_image_is_sharded(monkeypatch):
    monkeypatch.setattr(layout, "MAX_IMAGE_BYTES", 12_000)
    whole = torch.arange(2000.0)
    with refused("shard it"):
        save({"w": whole})
    images = save_ranks([{"w": shard_of(whole, mesh_seen_by(rank, [0, 1]), [Shard(0)])} for rank in (0, 1)])
    assert_same(images.load()["w"], whole)


def test_a_cuda_generator_is_left_out(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    as_if_on_cuda = lambda generator: ["generator", "cuda", generator.get_state().numpy().tobytes()]  # noqa: E731
    monkeypatch.setitem(plain_values._ENCODERS, torch.Generator, as_if_on_cuda)
    images = save({"noise": torch.Generator(), "step": 3})
    with refused("leave its key out"):
        images.load()
    assert images.load(["step"]) == {"step": 3}


def stepped(seed, names="ab"):
    """A stage for each name, and an optimizer over them that has taken a step."""
    torch.manual_seed(seed)
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in names})
    optimizer = optim.Adam(model.parameters())
    sum(layer(torch.randn(2)).sum() for layer in model.values()).backward()
    optimizer.step()
    return model, optimizer


def moments(*optimizers):
    return [one.state[p].get("exp_avg") for one in optimizers for g in one.param_groups for p in g["params"]]


def test_merged_optimizers_get_their_model():
    (stages, parts), (model, whole) = zip(stepped(1, "a"), stepped(2, "b"), strict=True), stepped(3)
    with refused(r"add the model, for example as mc.Merged\(stages\)"):
        save({"optim": mc.Merged(parts)})
    save({"optim": mc.Merged(parts), "model": mc.Merged(stages)}).restore({"optim": whole, "model": model})
    assert_same(moments(whole), moments(*parts))


def test_an_optimizer_is_restored_beside_its_module():
    (model, optimizer), (live_model, _) = stepped(1), stepped(2)
    live = optim.Adam([{"params": layer.parameters()} for layer in live_model.values()])
    images = save({"model": model, "optim": optimizer})
    with refused("put its module in the state"):
        images.restore({"optim": live})
    images.restore({"model": live_model, "optim": live})
    assert_same(moments(live), moments(optimizer))


@pytest.mark.parametrize(
    ("trained", "advice"), [(True, "in mc.Merged under a name"), (False, "save the optimizer in mc.Merged")]
)
def test_the_optimizers_of_pipeline_ranks_are_saved_as_merged(trained, advice):
    ranks, (model, whole) = [stepped(1, "a"), stepped(2, "b")], stepped(3)
    for _, part in ranks:
        part.param_groups[0]["lr"] = 0.5
        if not trained:
            part.state.clear()

    def resume(mark):
        images = save_ranks([{"model": mc.Merged([stage]), "optim": mark(part)} for stage, part in ranks])
        images.restore({"model": model, "optim": whole})

    with refused(advice):
        resume(lambda part: part)
    resume(lambda part: mc.Merged([part]))
    assert whole.param_groups[0]["lr"] == 0.5
    assert_same(moments(whole), moments(*(part for _, part in ranks)))


def test_stages_keep_the_whole_models_names():
    def load(names):
        stages = [stepped(seed, name)[0] for seed, name in enumerate(names)]
        return stages, save_ranks([{"model": mc.Merged([stage])} for stage in stages]).load()["model"]

    with pytest.warns(mc.CheckpointWarning, match="keep the whole model's names"):
        load("aa")
    stages, loaded = load("ab")
    assert_same(dict(loaded), {**stages[0].state_dict(), **stages[1].state_dict()})


class Several:
    """Holds optimizers as a pipeline's container does, and counts its steps."""

    def __init__(self, optimizer, calls):
        self.optimizers, self.calls = [optimizer], calls

    zero_grad = step = state_dict = load_state_dict = print


def test_a_containers_counters_are_kept_elsewhere():
    (model, optimizer), (live_model, live_optimizer) = stepped(1), stepped(2)
    several = Several(optimizer, 5)
    with pytest.warns(mc.CheckpointWarning, match="keep them elsewhere in the state"):
        save({"model": model, "optim": several})
    live = {"model": live_model, "optim": Several(live_optimizer, 0), "calls": 0}
    with warnings.catch_warnings(action="ignore", category=mc.CheckpointWarning):
        save({"model": model, "optim": several, "calls": several.calls}).restore(live)
    assert_same([live["calls"], moments(live_optimizer)], [5, moments(optimizer)])


def named_apart(rank):
    stage = nn.Module()
    stage.register_buffer(f"seen{rank}", torch.tensor(10 + rank))
    return mc.Merged([stage])


@pytest.mark.parametrize(
    ("advice", "mark", "keys", "want"),
    [
        ("mc.PerRank", lambda rank: mc.PerRank(10 + rank), ["seen"], {"seen": mc.PerRank(10)}),
        (
            "mc.Merged under a name",
            named_apart,
            ["seen"],
            {"seen": {"seen0": torch.tensor(10), "seen1": torch.tensor(11)}},
        ),
        ("leave its key out", lambda rank: 10 + rank, ["step"], {"step": 3}),
    ],
)
@pytest.mark.filterwarnings("ignore::mithril_ckpt.CheckpointWarning")
def test_a_value_that_differs_between_ranks_survives_a_resize(advice, mark, keys, want):
    with refused(advice):
        save_ranks([{"seen": 10 + rank, "step": 3} for rank in (0, 1)]).restore({"seen": None, "step": None})
    live = dict.fromkeys(keys)
    save_ranks([{"seen": mark(rank), "step": 3} for rank in (0, 1)]).restore(live)
    assert live == want
