"""What a capture copies when, what it freezes, and what its caches notice."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from mithril_ckpt.state.capture import Capturer
from mithril_ckpt.state.markers import PerRank
from tests.state.test_training import FakeAccelerated
from tests.support.sameness import assert_same
from tests.support.saved_images import ALONE, Images, copy_out, piece, piece_of


def job():
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Sequential(nn.Linear(32, 32)))
    optimizer = torch.optim.Adam(model[:2].parameters(), lr=torch.tensor(0.1))
    model(torch.randn(4, 32)).sum().backward()
    optimizer.step()
    many = {f"t{index}": torch.full((2, 2), float(index)) for index in range(10)}
    return {"m": model, "o": optimizer, "d": many, "l": [torch.ones(1) for _ in range(10)], "n": [1]}


def addresses(tensors):
    return {tensor.data_ptr() for tensor in tensors}


def test_only_what_an_optimizer_owns_is_deferred():
    state = job()
    capture = Capturer(ALONE, overlap=True).capture(state)
    moments = [one[key] for one in state["o"].state.values() for key in ("exp_avg", "exp_avg_sq")]
    assert addresses(capture.deferred.tensors) == addresses([*state["m"][:2].parameters(), *moments])
    assert (capture.eager.start, capture.eager.stop) == (0, capture.deferred.start)
    assert capture.deferred.start % capture.geometry.block_bytes == 0
    assert capture.deferred.stop == capture.geometry.image_bytes
    assert (capture.optimizers, capture.devices) == ([state["o"]], {torch.device("cpu")})


def test_nothing_is_deferred_without_overlap_or_without_an_optimizer():
    for state, overlap in ((job(), False), ({"m": job()["m"]}, True), ({}, True)):
        capture = Capturer(ALONE, overlap).capture(state)
        assert not capture.deferred.tensors
        assert capture.eager.stop == capture.deferred.start == capture.geometry.image_bytes


def test_the_real_optimizer_is_the_one_to_hook():
    wrapper = FakeAccelerated(nn.Linear(1, 1).parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(nn.Linear(1, 1).parameters()), 1)
    assert Capturer(ALONE, True).capture({"o": wrapper, "s": scheduler}).optimizers == [wrapper.optimizer]


def test_a_write_to_a_deferred_tensor_is_named():
    state = job()
    capture = Capturer(ALONE, True).capture(state)
    state["m"](torch.randn(4, 32)).sum().backward()
    assert capture.changed() is None
    state["o"].state[state["m"][1].bias]["exp_avg"].zero_()
    assert capture.changed() == "state['o']['state']['1.bias']['exp_avg']"


def test_values_are_those_of_the_capture_however_late_it_is_described():
    state = job() | {"b": bytearray(3), "p": PerRank({"at": [1]}), "a": np.array(["x"])}
    want, capture = Images([piece(state)]).load(), Capturer(ALONE, True).capture(state)
    image, crcs = copy_out(capture)
    state["o"].step()
    state["o"].param_groups[0]["eps"] = state["b"][0] = state["p"].value["at"][0] = 7
    state["n"].append(2)
    state["a"][0] = "y"
    manifest = capture.describe(image.data, crcs).manifest
    assert_same(Images([(piece_of(capture)[0], image, manifest)]).load(), want)


def set_data(tensor, data):
    tensor.data = data


def rename(state, _prefix):
    state["renamed"] = state.pop("2.0.bias")


CHANGES = {
    "nothing": lambda s: None,
    "a value": lambda s: s["d"]["t1"].add_(1),
    "a tensor": lambda s: s["d"].update(t1=torch.zeros(2, 2)),
    "a shape": lambda s: s["d"]["t1"].resize_(4),
    "a dtype": lambda s: set_data(s["d"]["t1"], s["d"]["t1"].view(torch.complex32).view(torch.float16)),
    "a dtype of equal size": lambda s: s["d"].update(t1=s["d"]["t1"].view(torch.int32)),
    "strides": lambda s: s["m"][0].weight.data.t_(),
    "a sign": lambda s: s["d"].update(t1=torch._neg_view(s["d"]["t1"])),
    "a layout": lambda s: s["d"].update(t1=s["d"]["t1"].to_sparse()),
    "a key": lambda s: s["d"].update(other=s["d"].pop("t9")),
    "an order": lambda s: s["d"].update(t0=s["d"].pop("t0")),
    "a tensor for a number": lambda s: s["d"].update(t1=1),
    "an alias": lambda s: s["d"].update(t1=s["d"]["t2"]),
    "a length": lambda s: s["l"].append(torch.ones(3)),
    "a marker": lambda s: s.update(d=PerRank(s["d"])),
    "a parameter": lambda s: setattr(s["m"][2][0], "bias", nn.Parameter(torch.ones(5))),
    "a parameter's data": lambda s: set_data(s["m"][0].bias, torch.ones(32)),
    "a tie": lambda s: setattr(s["m"][2][0], "weight", s["m"][0].weight),
    "no parameter": lambda s: setattr(s["m"][2][0], "bias", None),
    "a buffer": lambda s: s["m"][2].register_buffer("new", torch.ones(1)),
    "persistence": lambda s: s["m"][1].register_buffer(
        "running_var", s["m"][1].running_var, persistent=False
    ),
    "a module": lambda s: s["m"][2].append(nn.PReLU()),
    "a module's name": lambda s: s["m"][2].add_module("x", s["m"][2]._modules.pop("0")),
    "precision": lambda s: s["m"].half(),
    "a hook": lambda s: s["m"].register_state_dict_post_hook(
        lambda _, state, prefix, __: rename(state, prefix)
    ),
    "a pre-hook": lambda s: s["m"][1].register_state_dict_pre_hook(lambda m, *_: m.running_mean.zero_()),
    "an override": lambda s: setattr(s["m"][2], "state_dict", lambda **_: None),
    "optimizer state": lambda s: s["o"].state.pop(s["m"][0].bias),
    "a moment": lambda s: s["o"].state[s["m"][0].bias].update(extra=torch.ones(99)),
    "a group": lambda s: s["o"].add_param_group({"params": s["m"][2].parameters()}),
    "no optimizer": lambda s: s.pop("o"),
}


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_reused_capturer_notices(name, hooked):
    state, capturer = job(), Capturer(ALONE, overlap=True)
    if hooked:
        state["m"][0].register_state_dict_pre_hook(lambda *_: None)
    capturer.capture(state), capturer.capture(state)
    CHANGES[name](state)
    (_, image, manifest), (_, new_image, new_manifest) = (
        piece_of(capturer.capture(state)),
        piece(state, overlap=True),
    )
    assert manifest == new_manifest
    assert np.array_equal(image, new_image)


def test_an_unchanged_state_reuses_its_layout_and_skips_state_dict(monkeypatch):
    state, capturer = job(), Capturer(ALONE, True)
    first = capturer.capture(state)
    monkeypatch.setattr("mithril_ckpt.state.walk_modules.state_dict_of", None)
    assert capturer.capture(state).eager.offsets is first.eager.offsets


def test_a_capturer_keeps_nothing_alive():
    state, capturer = job(), Capturer(ALONE, True)
    capturer.capture(state)
    watched = [weakref.ref(one) for one in (state["m"], state["m"][0].weight, state["o"], state["d"]["t0"])]
    del state
    gc.collect()
    assert [ref() for ref in watched] == [None] * 4


@pytest.mark.parametrize(
    "alter",
    [
        lambda t: t.view(torch.int8),
        lambda t: t.view(torch.uint4),
        lambda t: t.view(2, 8),
        torch.Tensor.t,
        lambda t: t[:2],
    ],
)
def test_another_view_of_the_same_address_in_the_same_object_is_noticed(alter):
    state, capturer = {"t": torch.arange(16, dtype=torch.uint8).view(4, 4)}, Capturer(ALONE, False)
    for _ in range(2):
        capturer.capture(state)
    state["t"].data = alter(state["t"])
    loaded = Images([piece_of(capturer.capture(state))]).load()["t"]
    assert loaded.dtype == state["t"].dtype
    assert torch.equal(loaded.view(torch.uint8), state["t"].view(torch.uint8))
