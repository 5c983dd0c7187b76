import random

import numpy as np
import pytest
import torch
from torch import nn

import mithril_ckpt as mc
from mithril_ckpt.recovery import private_state, spare_memory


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

    private_state.apply(state, before)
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
    private_state.apply(state, before)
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
    private_state.apply({"model": torch.compile(model, backend="eager")}, units)
    assert model[0].calls == 7 and model[1].num_batches_tracked == 1
    assert units.keys() == private_state.capture({"model": model}).keys()
