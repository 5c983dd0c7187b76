"""`cast=True` gives what `saved.to(dtype)` gives, and without it the error says so."""

from itertools import permutations

import numpy as np
import pytest
import torch
from torch import nn, optim

import mithril_ckpt as mc
from mithril_ckpt.snapshot.casting import FLOATS, Cast
from mithril_ckpt.snapshot.copier import Copier
from tests.support.commands import save_once
from tests.support.images import BLOCK_BYTES, Image
from tests.support.runs import flip_bit, piece_folder
from tests.support.sameness import assert_same
from tests.support.saved_images import save

pytestmark = pytest.mark.filterwarnings("error", "ignore:Sparse invariant checks")


def built(dtype, kind=optim.AdamW, steps=0):
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4)).to(dtype, memory_format=torch.channels_last)
    model.scale = nn.Parameter(torch.ones((), dtype=dtype))
    state = {"model": model, "optim": kind(model.parameters())}
    for _ in range(steps):
        train(state)
    return state


def train(state):
    for parameter in state["model"].parameters():
        parameter.grad = torch.randn_like(parameter)
    state["optim"].step()


def converted(tensors, dtype):
    return {key: one.to(dtype) if one.is_floating_point() else one for key, one in tensors.items()}


def test_every_pair_of_floating_dtypes():
    values = torch.randn(70_001) * 3
    saved = {f"{old} {new}": values.to(old) for old, new in permutations(FLOATS, 2)}
    wanted = {key: one.to(getattr(torch, key.rpartition(".")[2])) for key, one in saved.items()}
    live = {key: torch.zeros_like(one) for key, one in wanted.items()}
    before = dict(live)
    save(saved).restore(live, cast=True)
    assert_same(before, wanted)


@pytest.mark.parametrize("kind", [optim.AdamW, optim.NAdam, optim.ASGD, optim.Adafactor])
@pytest.mark.parametrize("steps", [0, 1], ids=["fresh", "in use"])
def test_optimizer_state_follows_its_parameter_but_counters_do_not(kind, steps):
    saved, live = built(torch.float32, kind, 3), built(torch.float32, kind, steps)
    live["model"].bfloat16()
    assert save(saved).restore(live, cast=True) == []
    assert_same(dict(live["model"].state_dict()), converted(saved["model"].state_dict(), torch.bfloat16))
    for new, old in zip(live["model"].parameters(), saved["model"].parameters(), strict=True):
        state = saved["optim"].state[old]
        counters = {key: state[key] for key in state.keys() & {"step", "mu_product", "mu", "eta"}}
        assert_same(live["optim"].state[new], converted(state, torch.bfloat16) | counters)
    train(live)


def test_moments_that_were_kept_wider_than_their_parameter_stay_so():
    saved = built(torch.bfloat16, steps=1)
    for state in saved["optim"].state.values():
        state |= converted(state, torch.float32)
    for dtype in (torch.bfloat16, torch.float16):
        save(saved).restore(live := built(dtype), cast=True)
        assert_same(live["optim"].state_dict()["state"], saved["optim"].state_dict()["state"])


def test_master_weights_keep_their_own_dtype():
    def mixed(dtype):
        model = nn.Linear(2, 2).to(dtype)
        return {"model": model, "optim": optim.AdamW([p.detach().float() for p in model.parameters()])}

    saved, live = mixed(torch.float16), mixed(torch.bfloat16)
    for master in (masters := saved["optim"].param_groups[0]["params"]):
        master.grad = torch.randn_like(master)
    saved["optim"].step()
    save(saved).restore(live, cast=True)
    assert_same(live["optim"].param_groups[0]["params"], masters)
    assert_same(live["optim"].state_dict()["state"], saved["optim"].state_dict()["state"])


def test_tied_weights_gradients_arrays_views_and_objects():
    class Average:
        def __init__(self, dtype):
            self.shadow = torch.randn(5).to(dtype)

        def state_dict(self):
            return {"shadow": self.shadow}

        def load_state_dict(self, state):
            self.shadow = state["shadow"]

    def state_in(dtype):
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).to(dtype)
        model[1].weight = model[0].weight
        tensors = {
            "strided": torch.randn(4, 6).to(dtype)[:, ::2],
            "sparse": torch.eye(3).to(dtype).to_sparse(),
        }
        rest = {"array": torch.randn(7).to(dtype).numpy(), "average": Average(dtype), "any": None}
        return {"model": model, "grads": mc.Gradients(model), "best": model.state_dict(), **tensors, **rest}

    saved, live = state_in(torch.float32), state_in(torch.float16)
    saved["model"](torch.ones(3)).sum().backward()
    saved |= {"any": torch.ones(1), "best": {key: one + 1 for key, one in saved["best"].items()}}
    saved["sparse"] *= 0.1
    save(saved).restore(live, cast=True)
    assert live["model"][1].weight is live["model"][0].weight
    assert_same(dict(live["model"].state_dict()), converted(saved["model"].state_dict(), torch.float16))
    assert_same(live["best"], converted(saved["best"], torch.float16))
    assert_same(live["model"][0].weight.grad, saved["model"][0].weight.grad.half())
    assert_same(live["strided"], saved["strided"].half())
    assert_same(live["sparse"].to_dense(), saved["sparse"].to_dense().half())
    assert_same(live["array"], saved["array"].astype(np.float16))
    assert_same(live["average"].shadow, saved["average"].shadow.half())
    assert_same(live["any"], saved["any"])


def test_the_bytes_go_straight_into_the_live_tensors():
    live = {"model": nn.Linear(300, 300).bfloat16()}
    plan = save({"model": nn.Linear(300, 300)}).plan(live, cast=True)
    assert [one.tensor.data_ptr() for one in plan.targets] == [
        p.data_ptr() for p in live["model"].parameters()
    ]


def test_a_refusal_names_cast_only_where_it_helps():
    images = save({"w": torch.ones(2), "n": torch.ones(2, dtype=torch.int32)})
    with pytest.raises(mc.StateMismatch, match=r"is float16, but float32 was saved.*cast=True.*strict=False"):
        images.restore({"w": torch.ones(2).half()})
    for live in ({"n": torch.zeros(2)}, {"w": torch.zeros(2, dtype=torch.int32)}):
        with pytest.raises(mc.StateMismatch) as caught:
            images.restore(live)
        assert "cast" not in str(caught.value)
        with pytest.raises(mc.StateMismatch, match="only between floating dtypes"):
            images.restore(live, cast=True)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(7e4, torch.float16), (-7e4, torch.float16), (3.4e38, torch.bfloat16), (1e5, torch.float8_e5m2)],
)
def test_an_overflow_is_named_but_a_saved_infinity_is_not(value, dtype):
    saved = {"large": torch.tensor([1.0, value]), "mask": torch.tensor([-torch.inf, torch.nan, 1.0])}
    live = converted(saved, dtype)
    with pytest.warns(mc.CheckpointWarning, match=r"finite values in state\['large'\], since"):
        save(saved).restore(live, cast=True)
    assert live["large"][1].float().isinf()


def test_a_value_too_large_for_a_float8_without_infinity_is_named():
    live = {"w": torch.zeros(2, dtype=torch.float8_e4m3fn)}
    with pytest.warns(mc.CheckpointWarning, match=r"finite values in state\['w'\]"):
        save({"w": torch.tensor([1.0, 1e6])}).restore(live, cast=True)


@pytest.mark.parametrize("really", [False, True])
def test_only_good_blocks_can_overflow(really):
    image = Image([torch.cat([torch.ones(5000), torch.tensor([1e9 if really else 1.0])])])
    cast, at = Cast(torch.zeros(5001).half(), torch.float32), int(image.batch.offsets[0])
    image.expected[at + 3] = 0x70
    assert image.scatter(Copier().sink([cast])) == [at // BLOCK_BYTES]
    assert cast.tensor[0].isinf() and cast.overflowed == really


def test_damage_is_found_and_the_run_goes_on_in_the_new_dtype(tmp_path):
    saved, live = built(torch.float32, steps=1), built(torch.bfloat16)
    wanted = converted(saved["model"].state_dict(), torch.bfloat16)
    with mc.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, saved)
        train(saved)
        ckpt.save(2, saved)
    flip_bit(next(piece_folder(tmp_path, 2).rglob("c/0")), 1)
    with mc.Checkpointer(tmp_path) as ckpt:
        with pytest.raises(mc.InvalidArgument, match="cast must be True or False, not 'yes'"):
            ckpt.restore(live, cast="yes")
        with pytest.warns(mc.CheckpointWarning, match="restored the older"):
            assert ckpt.restore(live, cast=True).step == 1
        assert_same(dict(live["model"].state_dict()), wanted)
        train(live)
        ckpt.save(2, live)
    mc.load_into(again := built(torch.bfloat16), tmp_path)
    assert_same(again["optim"].state_dict(), live["optim"].state_dict())


def test_a_stored_base_is_cast_and_a_fingerprint_cannot_be(tmp_path):
    def frozen(dtype, store):
        torch.manual_seed(0)
        model = nn.Linear(300, 300).to(dtype)
        model.weight.requires_grad_(False)
        return {"model": mc.FrozenBase(model, store=store)}

    for store in (True, False):
        save_once(tmp_path / str(store), frozen(torch.float32, store))
    live = frozen(torch.bfloat16, True)
    weight = live["model"].model.weight.zero_()
    with mc.Checkpointer(tmp_path / "True") as ckpt:
        ckpt.save(ckpt.restore(live, cast=True).step + 1, live)
    assert_same(weight, frozen(torch.bfloat16, True)["model"].model.weight)
    assert_same(mc.load(tmp_path / "True")["model"]["weight"], weight)
    with pytest.raises(mc.StateMismatch, match="only its fingerprint, which cannot be cast"):
        mc.load_into(frozen(torch.bfloat16, False), tmp_path / "False", cast=True)
