"""Tensor subclasses that are made of several tensors, alone and as the shards of DTensors."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard

from mithril_ckpt.errors import CheckpointWarning, StateMismatch, UnsupportedState
from mithril_ckpt.state.capture import Capturer
from tests.support.meshes import mesh_seen_by, wrap
from tests.support.sameness import assert_same
from tests.support.saved_images import ALONE, Images, piece_of, place_of, save, save_ranks
from tests.support.subclasses import Scaled, scaled

low_bit = pytest.importorskip("torchao.optim")
quantization = pytest.importorskip("torchao.quantization")
pytestmark = pytest.mark.filterwarnings("error::mithril_ckpt.CheckpointWarning")
LOW_BIT = ["AdamW8bit", "AdamW4bit", "AdamWFp8"]


@pytest.fixture(autouse=True)
def _no_compiler():
    with torch.compiler.set_stance("force_eager"):
        yield


def parts(value):
    """Plain data that is equal only if the subclasses in `value` are."""
    if isinstance(value, dict):
        return {key: parts(member) for key, member in value.items()}
    if hasattr(value, "_local_tensor"):
        return [value.dtype, value.shape, parts(value._local_tensor)]
    if not hasattr(value, "__tensor_flatten__"):
        return value.clone() if torch.is_tensor(value) else value
    names, context = value.__tensor_flatten__()
    return [type(value).__name__, context, [parts(getattr(value, name)) for name in names]]


@pytest.mark.parametrize("route", ["restore", "load", "rollback"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", LOW_BIT)
def test_a_low_bit_optimizer_resumes_exactly(name, dtype, route):
    def make():
        model = nn.Linear(64, 64).to(dtype)
        return {"model": model, "optim": getattr(low_bit, name)(model.parameters())}

    def train(state):
        for step in range(2):
            state["optim"].zero_grad()
            state["model"](torch.arange(64, dtype=dtype).sin() + step).square().sum().backward()
            state["optim"].step()
        return parts({"model": state["model"].state_dict(), "optim": state["optim"].state_dict()["state"]})

    running = make()
    train(running)
    images, want = save(running, overlap=True), train(running)
    assert want["optim"][0]["exp_avg"][0].startswith("OptimState")
    live = running if route == "rollback" else make()
    if route == "load":
        for key, loaded in images.load().items():
            live[key].load_state_dict(loaded)
    else:
        assert images.restore(live) == []
    assert_same(train(live), want)


@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def test_quantised_weights_are_filled_in_place(config):
    def make():
        model = nn.Sequential(nn.Linear(32, 32))
        quantization.quantize_(model, getattr(quantization, config)())
        return model

    saved, live, loaded, x = make(), make(), make(), torch.randn(20, 32)
    images, weight = save({"m": saved}), live[0].weight
    images.restore({"m": live})
    loaded.load_state_dict(images.load()["m"])
    assert live[0].weight is weight
    assert_same([live(x), loaded(x)], [saved(x)] * 2)
    plain = nn.Sequential(nn.Linear(32, 32))
    with pytest.raises(StateMismatch, match=r"is a Parameter, but a \w+ was saved"):
        images.restore({"m": plain})
    with pytest.raises(StateMismatch, match="of several parts, but a plain tensor was saved"):
        save({"m": plain}).restore({"m": live})


def test_a_context_comes_back_and_its_functions_are_the_live_ones():
    saved, live = scaled({"zero": 0.5, "apply": torch.relu}), scaled({"zero": 0.0, "apply": torch.tanh})
    images, state = save({"t": saved}), {"t": live}
    images.restore(state)
    assert state["t"] is live and live.context == {"zero": 0.5, "apply": torch.tanh}
    assert_same([live.codes, live.scales], [saved.codes, saved.scales])
    with torch.serialization.safe_globals([Scaled]), pytest.raises(StateMismatch, match="was a function"):
        images.restore({"t": None})


def test_a_function_in_optimizer_state_is_refused_since_a_fresh_optimizer_cannot_supply_it():
    optimizer = torch.optim.SGD([weight := nn.Parameter(torch.ones(4, 6))])
    optimizer.state[weight]["moment"] = scaled([torch.relu])
    with pytest.raises(UnsupportedState, match=r"\['moment'\]\['context'\]\[0\]"):
        save({"o": optimizer})


def test_a_misfit_in_one_part_leaves_all_parts_alone():
    live = Scaled(torch.zeros(4, 6, dtype=torch.int8), torch.zeros(1))
    with pytest.warns(CheckpointWarning, match="has a part 'scales' that has the shape"):
        assert save({"t": scaled()}).restore({"t": live}, strict=False) == ["t"]
    assert not live.codes.any()


def test_without_its_class_a_load_gives_the_parts_and_says_so():
    saved = scaled()
    with pytest.warns(CheckpointWarning, match=r"add_safe_globals\(\[Scaled\]\)"):
        assert_same(save({"t": saved}).load()["t"]["tensors"], {"codes": saved.codes, "scales": saved.scales})


def test_parts_that_are_replaced_between_saves_are_seen():
    capturer, state = Capturer(ALONE, True), {"t": [scaled() for _ in range(9)]}
    for _ in range(2):
        state["t"][3].codes, live = scaled().codes, {"t": [scaled() for _ in range(9)]}
        Images([piece_of(capturer.capture(state))]).restore(live)
        assert_same(parts(dict(enumerate(live["t"]))), parts(dict(enumerate(state["t"]))))


def sharded(whole, world, copies=1):
    states = []
    for rank in range(world * copies):
        mesh = mesh_seen_by(rank, torch.arange(world * copies).view(copies, world))
        codes, scales = (one.chunk(world)[rank % world].clone() for one in (whole.codes, whole.scales))
        states.append({"t": wrap(Scaled(codes, scales), mesh, [Replicate(), Shard(0)], whole.shape)})
    return states


@pytest.mark.parametrize(
    ("saved", "live"), [((2, 1), (2, 1)), ((2, 2), (4, 1)), ((4, 1), (3, 1)), ((2, 1), (2, 2))]
)
def test_shards_restore_at_any_layout_that_the_live_ones_explain(saved, live):
    whole = scaled(rows=12)
    images, states = save_ranks(sharded(whole, *saved)), sharded(scaled(rows=12), *live)
    for rank, (state, want) in enumerate(zip(states, sharded(whole, *live), strict=True)):
        tensor = state["t"]
        images.restore(state, place_of(rank, len(states)))
        assert state["t"] is tensor
        assert_same(parts(state), parts(want))


def test_shards_with_a_scale_each_restore_only_at_their_own_layout():
    def make(world):
        states = sharded(scaled(rows=8), world)
        for state in states:
            state["t"]._local_tensor.scales = torch.randn(())
        return states

    states, live = make(4), make(4)
    images = save_ranks(states)
    with pytest.raises(StateMismatch, match=r"each shard has its own 'scales' \(restore it at the layout"):
        images.restore(make(2)[0], place_of(0, 2))
    images.restore(live[3], place_of(3, 4))
    assert_same(parts(live[3]), parts(states[3]))
    with torch.serialization.safe_globals([Scaled]), pytest.warns(CheckpointWarning, match="list of shards"):
        shards = images.load()["t"]
    assert shards[3]["patches"] == [((6, 0), (2, 6))]
    assert_same(parts(shards[3]["local"]), parts(states[3]["t"]._local_tensor))


def sharded_jobs(name, world, moments=None, shape=(48, 512)):
    jobs = []
    for rank in range(world):
        mesh, local = mesh_seen_by(rank, torch.arange(world)), torch.zeros(shape).chunk(world)[rank].clone()
        # No Parameter: torch caches the result of any operator on a DTensor, with the first rank's mesh.
        model = [wrap(local, mesh, [Shard(0)], shape)]
        jobs.append({"model": model, "optim": getattr(low_bit, name)(model)})
        if moments is not None:
            state = jobs[-1]["optim"]._new_buffer(local, True).copy_(moments.chunk(world)[rank])
            jobs[-1]["optim"].state[model[0]].update(
                step=torch.tensor(1.0), exp_avg=wrap(state, mesh, [Shard(0)], shape)
            )
    return jobs


def state_of(job):
    return parts(job["optim"].state_dict()["state"])


@pytest.mark.parametrize("world", [1, 2, 3, 4])
@pytest.mark.parametrize("name", LOW_BIT)
def test_sharded_low_bit_state_reshards_into_a_fresh_optimizer(name, world):
    moments = torch.randn(48, 512)
    images = save_ranks(sharded_jobs(name, 2, moments))
    for rank, (job, want) in enumerate(
        zip(sharded_jobs(name, world), sharded_jobs(name, world, moments), strict=True)
    ):
        images.restore(job, place_of(rank, world))
        assert_same(state_of(job), state_of(want))
    whole = state_of(sharded_jobs(name, 1, moments)[0])[0]["exp_avg"][2]
    assert_same(parts(images.load()["optim"]["state"][0]["exp_avg"]), whole)


def test_an_uneven_parameter_may_be_quantised_on_some_ranks_only():
    shape = (31, 256)
    running, fresh = (
        sharded_jobs("AdamW8bit", 2, torch.randn(shape), shape),
        sharded_jobs("AdamW8bit", 2, None, shape),
    )
    want = copy.deepcopy(list(map(state_of, running)))
    assert [torch.is_tensor(one[0]["exp_avg"][2]) for one in want] == [False, True]
    images = save_ranks(running)
    for rank, job in enumerate(fresh):
        images.restore(job, place_of(rank, 2))
    assert_same(list(map(state_of, fresh)), want)
    with pytest.raises(StateMismatch, match="not all of one kind"):
        images.restore(sharded_jobs("AdamW8bit", 1, None, shape)[0])
