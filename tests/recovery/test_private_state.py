import random
import tracemalloc
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from msgspec import msgpack
from torch import nn

import mithril_ckpt as mc
from mithril_ckpt.recovery import private_state, spare_memory
from tests.support.host_as_device import host_as_device
from tests.support.images import awkward_tensors, noise


class Counting(nn.Linear):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Loader:
    def __init__(self):
        self.position, self.loads = 0, 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position, self.loads = state["position"], self.loads + 1


def build():
    model = nn.Sequential(Counting(4, 4), nn.BatchNorm1d(4))
    model.register_buffer("seen", torch.zeros(0, dtype=torch.bfloat16))
    optimizer = torch.optim.AdamW(model.parameters())
    return {
        "nested": {"model": model, "note": "a"},
        "optim": optimizer,
        "data": mc.PerRank(Loader()),
        "rng": mc.RNG(),
        "tokens": mc.Replicated(0),
        "ema": mc.Replicated(torch.zeros(100_000)),
        "history": [1.5],
        "counts": np.zeros(3),
        "blob": b"x" * 100_000,
        "strided": torch.zeros(3, 2).t(),
    }


def test_a_rewind_puts_back_all_that_is_private_and_nothing_that_is_shared():
    state = build()
    model, history = state["nested"]["model"], state["history"]
    before = private_state.capture(state)
    draws = (torch.rand(1), random.random(), np.random.rand())
    model(torch.randn(8, 4)).sum().backward()
    state["optim"].step()
    weight = model[0].weight.detach().clone()
    model[0].calls, model.seen = 3, torch.ones(5, dtype=torch.bfloat16)
    state["optim"].param_groups[0]["lr"] = 7.0
    state["data"].value.position, state["tokens"].value, state["nested"]["note"], state["blob"] = (
        9,
        64,
        "b",
        b"",
    )
    for value in (state["ema"].value, state["counts"], state["strided"]):
        value += 1
    history.append(2.5)

    private_state.Capturer(state).apply(before)
    assert private_state.capture(state) == before
    assert (torch.rand(1), random.random(), np.random.rand()) == draws
    assert (model[0].calls, model.seen.shape, model[1].num_batches_tracked) == (0, (0,), 0)
    assert (state["optim"].param_groups[0]["lr"], state["tokens"].value, history) == (0.001, 0, [1.5])
    assert not state["counts"].any() and not state["strided"].any() and len(state["blob"]) == 100_000
    assert torch.equal(model[0].weight, weight) and state["ema"].value.all() and state["optim"].state


def test_only_what_changed_is_sent_or_loaded():
    state = build()
    before = private_state.capture(state)
    state["history"].append(2.5)
    assert list(private_state.changes(private_state.capture(state), before)) == ["history"]
    private_state.Capturer(state).apply(before)
    assert state["data"].value.loads == 0


def test_a_replica_that_died_after_its_vote_follows_the_schedule_and_keeps_its_own_values():
    ours = private_state.capture({"epoch": 1, "position": 10, "evals": 1})
    ours_later = private_state.capture({"epoch": 2, "position": 10, "evals": 2})
    theirs = private_state.capture({"epoch": 1, "position": 20, "evals": 5})
    guessed, unknown = private_state.extrapolate(theirs, ours, ours_later)
    assert guessed == private_state.capture({"epoch": 2, "position": 20, "evals": 5})
    assert unknown == ["evals"]


def test_marked_values_belong_to_their_replica_even_when_equal():
    units = private_state.capture({"epoch": 1, "rng": mc.RNG(), "seen": mc.PerRank(3)})
    assert list(private_state.own_part(units, units)) == ["rng", "seen"]


def test_what_cannot_be_saved_is_refused_by_its_key():
    with pytest.raises(mc.UnsupportedState, match="logger"):
        private_state.capture({"logger": object()})


def test_a_spare_allocates_the_moments_that_a_replica_describes():
    trained, spare = build(), build()
    trained["nested"]["model"][0](torch.randn(2, 4)).sum().backward()
    trained["optim"].step()
    spare_memory.allocate_moments(spare, spare_memory.describe_moments(trained))
    model = spare["nested"]["model"]
    assert {key: value.shape for key, value in spare["optim"].state[model[0].weight].items()} == {
        "exp_avg": (4, 4),
        "exp_avg_sq": (4, 4),
    }
    assert model[1].weight not in spare["optim"].state


def test_private_state_goes_back_whatever_wraps_the_model():
    saver, model = (nn.Sequential(Counting(4, 4), nn.BatchNorm1d(4)) for _ in range(2))
    saver[0].calls = 7
    saver(torch.randn(8, 4))
    units = private_state.capture({"model": nn.DataParallel(saver)})
    private_state.Capturer({"model": torch.compile(model, backend="eager")}).apply(units)
    assert model[0].calls == 7 and model[1].num_batches_tracked == 1
    assert units.keys() == private_state.capture({"model": model}).keys()


@pytest.fixture(params=["host", "device"])
def transfers(request):
    with host_as_device() if request.param == "device" else nullcontext() as sizes:
        yield sizes


def with_buffers(*buffers):
    model = nn.Module()
    for index, buffer in enumerate(buffers):
        model.register_buffer(f"b{index}", buffer)
    return model


def test_units_keep_their_stored_form(transfers):
    buffers = [*awkward_tensors(), torch.zeros(0, 2), torch.randn(3, dtype=torch.complex64).conj()]
    buffers += [noise(4).view(dtype) for dtype in (torch.uint4, torch.uint16, torch.bits16, torch.float16)]
    units = private_state.capture({"m": with_buffers(*buffers)})
    for (name, unit), buffer in zip(units.items(), buffers, strict=True):
        marked, node, [tensor] = msgpack.decode(unit)
        dtype = str(buffer.dtype).removeprefix("torch.")
        assert (marked, node, tensor[:4]) == (
            False,
            b'["tensor"]',
            [[name], dtype, list(buffer.shape), "cpu"],
        )
        assert (
            tensor[4]
            == buffer.detach().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        )


def test_a_unit_is_the_same_object_until_it_changes_in_any_way(transfers):
    model = with_buffers(torch.ones(2, 3), torch.ones(100, 200))
    state = {
        "rng": mc.RNG(),
        "blob": b"x" * 100_000,
        "m": model,
        "many": mc.PerRank([torch.ones(length) for length in (1, 2, 3, 20_000) * 2]),
    }
    capturer = private_state.Capturer(state)
    last = capturer.capture()

    def renewed():
        nonlocal last
        before, last = last, capturer.capture()
        assert last == private_state.capture(state)
        return [name for name, unit in last.items() if unit is not before.get(name)]

    assert renewed() == []
    for key in ("b0", "b1"):
        for write in (
            lambda buffer: buffer.data[-1, -1].mul_(-1),
            lambda buffer: setattr(buffer, "data", buffer + 1),
            lambda buffer: buffer.numpy().fill(0.0),
            lambda buffer: buffer.numpy().fill(-0.0),
            lambda buffer: buffer.data.fill_(float("nan")),
            lambda buffer: buffer.t_(),
            lambda buffer: setattr(buffer, "data", buffer.contiguous()),
            lambda buffer: setattr(buffer, "data", buffer.view(torch.int32)),
            lambda buffer: setattr(buffer, "data", buffer.view(-1)),
        ):
            write(getattr(model, key))
            assert renewed() == [f"m.{key}"] and renewed() == []
        setattr(model, key, getattr(model, key).clone())
        assert renewed() == []
    state["many"].value[3].data[7] = 2
    assert renewed() == ["many"]
    state["many"].value[4] = state["many"].value[4].to_sparse()
    assert renewed() == ["many"]
    del state["many"]
    assert renewed() == [] and "many" not in last


@pytest.mark.parametrize("transfers", ["device"], indirect=True)
def test_a_device_sends_all_in_one_transfer_and_a_large_tensor_only_once_it_has_changed(transfers):
    table = with_buffers(torch.randn(1 << 18), torch.randn(1 << 18))
    capturer = private_state.Capturer({"m": nn.Sequential(table, *(nn.BatchNorm1d(4) for _ in range(50)))})
    before, small = capturer.capture(), 50 * 40 + 2 * 64 * 8
    capturer.apply(before)
    table.b1.data[5] += 1
    capturer.capture()
    assert transfers == [small, 2 << 20, small, small, 1 << 20]
    capturer.apply(before)
    assert capturer.capture() == before


def test_a_large_constant_buffer_is_not_copied():
    state = {"m": with_buffers(torch.randn(1 << 20))}
    capturer = private_state.Capturer(state)
    units = capturer.capture()
    tracemalloc.start()
    try:
        capturer.capture()
        capturer.apply(units)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_captured_buffer_can_be_resized_and_is_refused_once_freed(transfers):
    model = with_buffers(torch.zeros(2))
    capturer = private_state.Capturer({"m": model})
    before = capturer.capture()
    model.b0.resize_(1000).zero_()
    assert capturer.capture() != before
    model.b0.untyped_storage().resize_(0)
    with pytest.raises(mc.UnsupportedState, match=r"m\.b0.*freed"):
        capturer.capture()
