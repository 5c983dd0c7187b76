"""Tensors come back in their order in memory: fused kernels index by it, and others round by it."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn, optim

from mithril_ckpt.state.capture import Capturer
from tests.support.sameness import assert_same
from tests.support.saved_images import ALONE, Images, as_revision_0, piece_of, save


class Holder:
    def __init__(self, held):
        self.held = held

    def state_dict(self):
        return {"held": self.held.state_dict()}

    def load_state_dict(self, state):
        self.held.load_state_dict(state["held"])


def conv(seed, memory_format=torch.channels_last):
    torch.manual_seed(seed)
    model = nn.Conv2d(3, 4, 3).to(memory_format=memory_format)
    return model, optim.AdamW(model.parameters(), lr=0.01, fused=True)


def train(model, optimizer, steps):
    for step in range(steps):
        optimizer.zero_grad()
        x = torch.randn(2, 3, 5, 5, generator=torch.Generator().manual_seed(step))
        model(x).square().sum().backward()
        optimizer.step()
    return model.weight.detach().clone()


@pytest.mark.parametrize("route", ["restore", "load", "held", "held and stepped"])
def test_channels_last_with_a_fused_optimizer_resumes_exactly(route):
    (model, optimizer), (fresh, fresh_optimizer) = conv(1), conv(2)
    wrap = Holder if "held" in route else lambda optimizer: optimizer
    train(model, optimizer, 3)
    train(fresh, fresh_optimizer, int("stepped" in route))
    images = save({"model": model, "optim": wrap(optimizer)})
    if route == "load":
        loaded = images.load()
        fresh.load_state_dict(loaded["model"])
        fresh_optimizer.load_state_dict(loaded["optim"])
    else:
        images.restore({"model": fresh, "optim": wrap(fresh_optimizer)})
    assert_same(train(fresh, fresh_optimizer, 5), train(model, optimizer, 5))


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (4, 1, 3, 3), (4, 3, 1, 1), (1, 3, 2, 2), (3, 1, 2)])
def test_every_order_keeps_its_strides(shape):
    tensors = [
        torch.empty_permuted(shape, order).normal_() for order in itertools.permutations(range(len(shape)))
    ]
    loaded = save({"t": tensors}).load()["t"]
    assert_same(loaded, tensors)
    assert [one.stride() for one in loaded] == [one.stride() for one in tensors]


def test_views_come_back_dense_and_arrays_keep_their_order():
    state = {
        "sliced": torch.randn(6, 8).t()[::2],
        "expanded": torch.randn(3).expand(2, 3),
        "array": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    }
    loaded = save(state).load()
    assert_same(loaded, state)
    assert (loaded["sliced"].stride(), loaded["expanded"].stride()) == ((1, 4), (3, 1))
    assert loaded["array"].strides == state["array"].strides


@pytest.mark.parametrize("stepped", [False, True])
@pytest.mark.parametrize(("weight", "moment"), [((0, 1), (1, 0)), ((1, 0), (0, 1))])
def test_optimizer_state_with_an_order_of_its_own_keeps_it(weight, moment, stepped):
    def make(order):
        model = nn.ParameterList([torch.empty_permuted((3, 4), weight).normal_()])
        optimizer = optim.SGD(model.parameters())
        for name, shape in {"same": (3, 4), "other": (4, 4)}.items() if order else ():
            optimizer.state[model[0]][name] = torch.empty_permuted(shape, order).normal_()
        return {"model": model, "optim": optimizer}

    running, live = make(moment), make(stepped and weight)
    save(running).restore(live)
    got, want = (state["optim"].state_dict()["state"][0] for state in (live, running))
    assert_same(got, want)
    assert [one.stride() for one in got.values()] == [one.stride() for one in want.values()]


@pytest.mark.parametrize("stepped", [0, 1])
@pytest.mark.parametrize("change", ["to channels_last", "from channels_last", "revision 0"])
def test_other_moments_follow_the_live_parameter(change, stepped):
    model, optimizer = conv(1, torch.contiguous_format if change.startswith("to") else torch.channels_last)
    live, live_optimizer = conv(2, torch.contiguous_format if "from" in change else torch.channels_last)
    train(model, optimizer, 2), train(live, live_optimizer, stepped)
    images = save({"model": model, "optim": optimizer})
    (as_revision_0(images) if "0" in change else images).restore({"model": live, "optim": live_optimizer})
    assert_same(live_optimizer.state_dict(), optimizer.state_dict())
    assert live_optimizer.state[live.weight]["exp_avg"].stride() == live.weight.stride()


def test_an_order_that_changes_between_saves_is_noticed():
    capturer, tensor = Capturer(ALONE, False), torch.randn(3, 3)
    for _ in range(3):
        loaded = Images([piece_of(capturer.capture({"t": tensor}))]).load()["t"]
        assert torch.equal(loaded, tensor) and loaded.stride() == tensor.stride()
        tensor.t_()
