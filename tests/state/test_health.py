"""Which NaN and infinity make a step unhealthy, and which do not."""

import copy
from math import inf, nan

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.tensor import Shard

import mithril_ckpt as mc
from mithril_ckpt.state.capture import Capturer
from mithril_ckpt.state.unchanged import Unchanged
from tests.state.test_master_weights import Holder, MixedPrecision, Nested
from tests.support.meshes import mesh_seen_by, shard_of
from tests.support.saved_images import ALONE, judge, place_of
from tests.support.subclasses import scaled


def saver(place=ALONE, overlap=False):
    """One process's saves: each gives the path of its first fault."""
    capturer = Capturer(place, overlap, Unchanged())
    return lambda state: judge(capturer.capture(state))


def fault(state, place=ALONE):
    return saver(place)(state)


def spoil(tensor, value):
    tensor.detach()[(-1,) * tensor.ndim] = value


def trained(kind=optim.AdamW, **options):
    """With a frozen layer that the optimizer lists, and a mask."""
    model = nn.Sequential(nn.Linear(5, 9).requires_grad_(False), nn.Linear(9, 33))
    model.register_buffer("mask", torch.full((4, 4), -inf).triu(1))
    optimizer = kind(model.parameters(), **options)
    model(torch.ones(5)).sum().backward()
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("value", [nan, inf, -inf])
def test_the_first_faulty_tensor_is_named_for_as_long_as_it_is_faulty(value, overlap):
    (model, optimizer), save = trained(), saver(overlap=overlap)
    state, moments = {"model": model, "optim": optimizer}, optimizer.state[model[1].bias]
    assert save(state) == ""
    spoil(moments["step"], value)  # It is copied first under overlap, but comes later in the state.
    assert save(state) == "state['optim']['state']['1.bias']['step']"
    spoil(model[1].weight, value)
    assert save(state) == save(state) == "state['model']['1.weight']"
    spoil(moments["step"], 1), spoil(model[1].weight, 1)
    assert save(state) == ""


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    "name",
    ["float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz", "float16", "float64", "complex32", "complex128"],
)
def test_parameters_of_every_dtype(name):
    values, dtype = torch.ones(3, 7, dtype=torch.cfloat if "complex" in name else None), getattr(torch, name)
    assert fault({"p": nn.Parameter(values.to(dtype).t())}) == ""
    spoil(values, complex(1, nan) if dtype.is_complex else nan)
    assert fault({"p": nn.Parameter(values.to(dtype).t())}) == "state['p']"


@pytest.mark.parametrize("marker", [lambda value: value, mc.PerRank, mc.Replicated])
def test_what_training_does_not_write_is_never_a_fault(marker):
    model, optimizer = trained()
    for tensor in (model.mask, model[0].weight, model[1].weight.grad):
        spoil(tensor, nan)
    state = {"model": marker(model), "optim": marker(optimizer), "state_dict": mc.Gradients(model)}
    state |= {"loss": model[1].bias.sum() * nan, "array": np.array([nan]), "best": inf}
    state |= {"grads": {name: one.grad for name, one in model.named_parameters()}}
    assert fault(state) == ""
    spoil(optimizer.state[model[1].bias]["exp_avg"], inf)
    assert fault(state) == "state['optim']['state']['1.bias']['exp_avg']"
    spoil(model[1].bias, inf)
    assert fault(state) == "state['model']['1.bias']"


def test_merged_stages_and_a_frozen_base():
    model, optimizer = trained()
    spoil(model[0].weight, nan)
    state = {"model": mc.FrozenBase(mc.Merged([model])), "optim": mc.Merged([optimizer])}
    assert fault(state) == ""
    spoil(optimizer.state[model[1].bias]["exp_avg_sq"], inf)
    assert fault(state) == "state['optim']['state']['1.bias']['exp_avg_sq']"
    spoil(model[1].bias, inf)
    assert fault(state) == "state['model']['1.bias']"


@pytest.mark.parametrize("has_optimizer", [False, True])
def test_requires_grad_counts_as_it_was_at_the_capture(has_optimizer):
    (model, optimizer), capturer = trained(optim.SGD), Capturer(ALONE, True)
    state = {"model": model, "optim": optimizer if has_optimizer else None}
    spoil(model[0].bias, nan)
    captures = [capturer.capture(state) for flag in (False, True, False) if model[0].requires_grad_(flag)]
    assert captures[0].eager.offsets is captures[1].eager.offsets
    assert list(map(judge, captures)) == ["", "state['model']['0.bias']", ""]


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam])
def test_a_network_that_is_switched_off_between_its_steps_counts(kind):
    (model, optimizer), save = trained(kind), saver()
    assert save({"model": model, "optim": optimizer}) == ""
    spoil(model.requires_grad_(False)[1].bias, inf)
    assert save({"model": model, "optim": optimizer}) == "state['model']['1.bias']"
    assert save({"model": model}) == ""


@pytest.mark.parametrize("holder", [lambda optimizer: optimizer, Nested, Holder])
def test_master_weights_and_the_state_inside_wrappers(holder):
    job = MixedPrecision(1, holder)
    job.train(1)
    for master in job.masters:
        master.requires_grad_(False)
    assert fault(job.state) == ""
    spoil(job.masters[1], inf)
    assert fault(job.state) == "state['optim']['other_params'][1]"
    spoil(job.masters[1], 0)
    spoil(getattr(job.state["optim"], "optimizer", job.state["optim"]).state[job.masters[0]]["exp_avg"], inf)
    assert fault(job.state).endswith("['state'][0]['exp_avg']")


def test_a_parameter_that_is_stored_under_another_key_is_named_by_its_own():
    weight = nn.Parameter(torch.tensor([inf]))
    assert fault({"view": weight.detach(), "weight": weight}) == "state['weight']"


def test_a_parameter_in_a_shared_part_is_scanned():
    model, optimizer = trained()
    state = {"model": model, "optim": optimizer, "idle": nn.Parameter(torch.zeros(1 << 19))}
    spoil(state["idle"], nan)
    capture = Capturer(ALONE, False, Unchanged()).capture(state)
    assert capture.unchanged.tensors[0] is state["idle"] and judge(capture) == "state['idle']"


@pytest.mark.parametrize("name", ["Adam", "Adamax", "Adagrad", "Adadelta", "Adafactor", "RMSprop", "SGD"])
def test_an_overflow_in_torchs_optimizers_is_a_fault_at_a_first_save(name):
    options = {"Adam": {"amsgrad": True}, "RMSprop": {"centered": True}, "SGD": {"momentum": 0.9}}
    model, optimizer = trained(getattr(optim, name), **options.get(name, {}))
    for key in optimizer.state[model[1].weight].keys() - {"step"}:
        spoil(optimizer.state[model[1].weight][key], inf)
        assert fault({"m": model, "o": optimizer}) == f"state['o']['state']['1.weight']['{key}']"
        spoil(optimizer.state[model[1].weight][key], 0)


@pytest.mark.parametrize("as_given", [lambda optimizer: optimizer, lambda optimizer: optimizer.state_dict()])
@pytest.mark.parametrize("name", ["floor", "min_avg"])
def test_state_that_starts_at_infinity_is_a_fault_only_with_nan(name, as_given):
    (model, optimizer), save = trained(), saver()

    def state():
        return {"model": model, "optim": as_given(optimizer)}

    assert save(state()) == ""
    lowest = optimizer.state[model[1].bias][name] = torch.full((33,), inf)
    assert save(state()) == save(state()) == ""
    lowest[1:] = 1
    assert save(state()) == fault(state()) == ""  # The second is a restart.
    lowest[0] = 1
    assert save(state()) == ""
    lowest.fill_(inf)  # A new window.
    assert save(state() | {"new": torch.ones(1)}) == ""
    spoil(lowest, nan)
    assert save(state()).endswith(f"['{name}']") and fault(state()).endswith(f"['{name}']")


def test_unknown_state_that_was_finite_has_overflowed_whatever_the_layout():
    (model, optimizer), save = trained(), saver()
    state = {"model": model, "optim": optimizer}
    optimizer.state[model[1].bias]["curvature"] = curvature = torch.ones(33)
    assert save(state) == ""
    spoil(curvature, inf)
    path = "state['optim']['state']['1.bias']['curvature']"
    assert save(state) == save(state) == save(state | {"new": torch.ones(1)}) == path


def test_sparse_state_and_state_that_is_no_dict():
    table = nn.Embedding(9, 3, sparse=True)
    optimizer, fixed = optim.SGD(table.parameters(), momentum=0.9), nn.Parameter(torch.ones(2), False)
    optimizer.add_param_group({"params": [fixed]})
    table(torch.tensor([1])).sum().backward()
    optimizer.step()
    optimizer.state[fixed] = torch.ones(2)
    assert fault({"m": table, "o": optimizer}) == ""
    spoil(optimizer.state[table.weight]["momentum_buffer"]._values(), inf)
    assert "['momentum_buffer']" in fault({"m": table, "o": optimizer})


def plain(value):
    """As DCP's planner leaves a state."""
    return {key: plain(one) for key, one in value.items()} if isinstance(value, dict) else value


def by_dcp(model, optimizer, **options):
    weights, moments = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    return plain({"model": weights, "optim": moments})


# Each with whether it shows which of the module's tensors are trained.
STATE_DICTS = {
    "both": (lambda m, o: {"net": m.state_dict(), "optim": o.state_dict()}, False),
    "copied": (lambda m, o: copy.deepcopy({"all": [m.state_dict(), o.state_dict()]}), False),
    "plain": (lambda m, o: plain({"model": m.state_dict(), "optim": o.state_dict()}), False),
    "live optimizer": (lambda m, o: {"net": m.state_dict(), "optim": o}, True),
    "dcp": (by_dcp, True),
    "flattened": (lambda m, o: by_dcp(m, o, flatten_optimizer_state_dict=True), True),
    "at the top": (lambda m, o: {**m.state_dict(), "optim": by_dcp(m, o)["optim"]}, True),
}


@pytest.mark.parametrize("form", STATE_DICTS)
def test_state_dicts_in_place_of_the_objects(form):
    (model, optimizer), save, (make, shows_parameters) = trained(), saver(), STATE_DICTS[form]
    assert save(make(model, optimizer)) == ""
    spoil(model[1].weight, inf)
    assert save(make(model, optimizer)).endswith("['1.weight']") == shows_parameters
    spoil(model[1].weight, nan)
    assert save(make(model, optimizer)).endswith("['1.weight']")
    spoil(model[1].weight, 0), spoil(optimizer.state[model[1].bias]["exp_avg_sq"], inf)
    assert fault(make(model, optimizer)).endswith("exp_avg_sq']")


def test_a_state_that_is_a_modules_state_dict():
    model, _ = trained()
    assert fault(model.state_dict()) == ""
    spoil(model[1].bias, nan)
    assert fault(model.state_dict()) == "state['1.bias']"


def test_a_module_whose_hook_copies_its_tensors():
    model, _ = trained()
    model.register_state_dict_post_hook(lambda _, state, *rest: state.update(copy.deepcopy(plain(state))))
    model.register_state_dict_post_hook(lambda _, state, *rest: state.update(made=model[1].bias.detach() * 2))
    spoil(model.mask, nan)
    assert fault({"model": model}) == ""
    spoil(model[1].bias, 3e38)
    assert fault({"model": model}) == ""
    spoil(model[1].bias, nan)
    assert fault({"model": model}) == "state['model']['1.bias']"


def test_the_parts_of_a_subclass_count_as_the_whole_does():
    weight, save = scaled({"table": torch.tensor([nan])}).requires_grad_(), saver()
    assert save({"w": weight}) == ""
    spoil(weight.scales, inf)
    assert save({"w": weight}) == "state['w']['tensors']['scales']"
    assert save({"w": weight.requires_grad_(False)}) == ""
    moments = {"state": {0: {"exp_avg": weight}}, "param_groups": []}
    assert fault({"o": moments}) == "state['o']['state'][0]['exp_avg']['tensors']['scales']"


@pytest.mark.parametrize("sharded", [False, True], ids=["shares of copies", "shards"])
@pytest.mark.parametrize(("row", "ranks"), [(0, [True, False]), (-1, [False, True])])
def test_only_the_rank_that_stores_a_fault_names_it(sharded, row, ranks):
    whole = torch.ones(1024, 512)
    whole[row, row] = nan

    def state_of(rank):
        if not sharded:
            return {"w": mc.Replicated(nn.Parameter(whole))}
        return {"w": nn.Parameter(shard_of(whole, mesh_seen_by(rank, [0, 1]), [Shard(0)]))}

    assert [fault(state_of(rank), place_of(rank, 2)) == "state['w']" for rank in range(2)] == ranks
