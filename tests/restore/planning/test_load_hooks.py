"""Where a module's or an optimizer's own load works, a restore does; and a refusal still changes nothing."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import mithril_ckpt as mc
from mithril_ckpt.errors import CheckpointWarning, StateMismatch, UnsupportedState
from mithril_ckpt.state.markers import RNG, Gradients, Merged
from tests.support.sameness import assert_same
from tests.support.saved_images import save

pytestmark = pytest.mark.filterwarnings("error::mithril_ckpt.CheckpointWarning", "ignore::FutureWarning")


class Holder:
    def __init__(self, held):
        self.held = held

    def state_dict(self):
        return {"held": self.held.state_dict()}

    def load_state_dict(self, state):
        self.held.load_state_dict(state["held"])


WRAPPERS = {
    "bare": lambda model: model,
    "checkpointed": checkpoint_wrapper,
    "compiled parallel": lambda model: torch.compile(nn.DataParallel(model), backend="eager"),
    "merged": lambda model: Merged([model]),
}


def normed(kind, outputs=2):
    return nn.Sequential(kind(nn.Linear(3, 4)), nn.Linear(4, outputs))


@pytest.mark.parametrize("wrap", [*WRAPPERS.values(), Holder], ids=[*WRAPPERS, "held"])
def test_old_weight_norm_keys_load_into_the_parametrized_form(wrap):
    old, new = normed(nn.utils.weight_norm), normed(nn.utils.parametrizations.weight_norm)
    assert save({"m": Holder(old) if wrap is Holder else old}).restore({"m": wrap(new)}) == []
    assert_same(new(torch.ones(3)), old(torch.ones(3)))


def test_a_mismatch_elsewhere_undoes_the_rehearsal_and_a_loose_restore_keeps_its_work():
    old, new = normed(nn.utils.weight_norm), normed(nn.utils.parametrizations.weight_norm, 5)
    images, before = save({"m": old}), copy.deepcopy(new.state_dict())
    with pytest.raises(StateMismatch, match=r"written: state\['m'\]\['1.weight'\] has the shape"):
        images.restore({"m": new})
    assert_same(new.state_dict(), before)
    with pytest.warns(CheckpointWarning, match="left out"):
        assert images.restore({"m": new}, strict=False) == ["m['1.weight']", "m['1.bias']"]
    assert_same(new[0](torch.ones(3)), old[0](torch.ones(3)))


def test_an_old_batch_norm_may_lack_its_counter():
    saved, live = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    saved(torch.randn(4, 2))
    save({"m": {k: v for k, v in saved.state_dict().items() if "num" not in k}}).restore({"m": live})
    assert_same(live.running_var, saved.running_var)


class Growing(nn.Module):
    """The number of its layers is a value in its state, and its table has as many rows."""

    def __init__(self, count):
        super().__init__()
        self.register_buffer("count", torch.tensor(count))
        self.table = nn.Parameter(torch.randn(count, 2))
        self.layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(count))

    def _load_from_state_dict(self, state, prefix, *rest):
        count = int(state[prefix + "count"])
        self.table.data = torch.empty(count, 2)
        self.layers.extend(nn.Linear(2, 2) for _ in range(len(self.layers), count))
        super()._load_from_state_dict(state, prefix, *rest)


class Regrouping(optim.Adam):
    def __init__(self, model):
        super().__init__([model.table])
        self.layers = model.layers

    def load_state_dict(self, state):
        for layer in self.layers[len(self.param_groups) - 1 : len(state["param_groups"]) - 1]:
            self.add_param_group({"params": layer.parameters()})
        super().load_state_dict(state)


def train(state):
    state["optim"].zero_grad()
    sum(layer(state["model"].table).square().sum() for layer in state["model"].layers).backward()
    state["optim"].step()
    return copy.deepcopy([one.state_dict() for one in state.values()])


def grown(count, groups=0):
    model = Growing(count)
    optimizer = Regrouping(model)
    for index in range(groups):
        optimizer.add_param_group({"params": model.layers[index].parameters(), "lr": 0.1 + index})
    return {"model": model, "optim": optimizer}


def test_a_module_grows_and_its_optimizer_takes_the_new_groups():
    running, fresh = grown(3, groups=3), grown(1)
    train(running)
    images, before = (
        save(running),
        (copy.deepcopy([one.state_dict() for one in fresh.values()]), RNG().state_dict()),
    )
    with pytest.raises(StateMismatch, match=r"written: state\['other'\] is not in"):
        images.restore(fresh | {"other": 1})
    assert_same(([one.state_dict() for one in fresh.values()], RNG().state_dict()), before)
    assert images.restore(fresh) == []
    assert_same(train(fresh), train(running))


def test_a_hook_that_does_not_mend_the_mismatch_leaves_it_named():
    live = Growing(3)
    before = copy.deepcopy(live.state_dict())
    with pytest.raises(StateMismatch, match=r"\['layers.2.weight'\] is not in the checkpoint"):
        save({"m": Growing(2)}).restore({"m": live})
    with pytest.raises(StateMismatch, match=r"\['table'\] is float32, but float64 was saved"):
        save({"m": Growing(4).double()}).restore({"m": live})
    assert_same(live.state_dict(), before)


@pytest.mark.parametrize("adder", ["hook", "other key", "script"])
def test_a_group_added_in_training(adder):
    def make():
        model = Growing(1)
        optimizer = optim.Adam([model.table])
        return {"model": model, "optim": optimizer}, lambda *_: optimizer.add_param_group(
            {"params": model.layers.parameters(), "lr": 0.5}
        )

    (running, add), (fresh, add_to_fresh) = make(), make()
    add(), train(running)
    images, unfreezer = save(running | {"unfreezer": {}}), Holder(None)
    unfreezer.load_state_dict = add_to_fresh
    with pytest.raises(StateMismatch, match="add its group, or first restore alone the key that adds it"):
        images.restore(fresh)
    if adder == "hook":
        fresh["optim"].register_load_state_dict_pre_hook(add_to_fresh)
    else:
        add_to_fresh() if adder == "script" else images.restore({"unfreezer": unfreezer})
    images.restore(fresh)
    assert_same(train(fresh), train(running))


def test_what_a_lenient_override_lets_pass_is_named():
    class Lenient(nn.Linear):
        def load_state_dict(self, state):
            super().load_state_dict(state, strict=False)

    saved, live = nn.Linear(2, 2, bias=False), Lenient(2, 2)
    with pytest.warns(CheckpointWarning, match=r"\['bias'\] is not in the checkpoint; the module's own load"):
        assert save({"m": saved}).restore({"m": live}) == ["m['bias']"]
    assert_same(live.weight, saved.weight)
    assert not live._load_state_dict_post_hooks


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("wrap", ["bare", "compiled parallel"])
def test_a_4_bit_layer_gets_its_scales(nested, wrap):
    bnb = pytest.importorskip("bitsandbytes")

    def make(seed):
        torch.manual_seed(seed)
        layer = bnb.nn.Linear4bit(128, 64, compress_statistics=nested, quant_type="nf4")
        return nn.Sequential(layer.to("cpu"), nn.Linear(64, 1))

    saved, x = make(1), torch.randn(2, 128)
    for live in map(make, range(2, 6)):
        assert save({"m": saved}).restore({"m": WRAPPERS[wrap](live)}) == []
        assert_same(live(x), saved(x))
        assert_same(live.state_dict(), saved.state_dict())


def test_a_key_that_a_module_saves_and_cannot_load():
    def make(value, copied):
        model = nn.Linear(1, 1)
        model.extra = torch.tensor(value)
        extra = model.extra.clone if copied else model.extra.detach
        model.register_state_dict_post_hook(lambda _, state, *rest: state.update(extra=extra()))
        return model

    images, filled, unfilled = save({"m": make(1.0, False)}), make(2.0, False), make(2.0, True)
    images.restore({"m": filled})
    with pytest.raises(
        UnsupportedState, match=r"saves 'extra' but does not load it.* give the module a load hook"
    ):
        images.restore({"m": unfilled})
    unfilled.register_load_state_dict_pre_hook(lambda m, state, *_: m.extra.copy_(state.pop("extra")))
    images.restore({"m": unfilled})
    assert filled.extra == unfilled.extra == 1


class Resetting(nn.Linear):
    def load_state_dict(self, state):
        self.reset_parameters()
        super().load_state_dict(state)


class Transposing(nn.Linear):
    def _load_from_state_dict(self, state, *rest):
        state["weight"] = state["weight"].t()
        super()._load_from_state_dict(state, *rest)


class Swapping(nn.ParameterList):
    def _load_from_state_dict(self, state, *rest):
        state["0"], state["1"] = state["1"], state["0"]
        super()._load_from_state_dict(state, *rest)


class Clearing(Holder):
    def state_dict(self):
        return {"sums": self.held}

    def load_state_dict(self, state):
        sums = state["sums"]
        self.held[:] = 0
        self.held += sums


@pytest.mark.parametrize(
    "make",
    [
        lambda: Resetting(3, 3),
        lambda: Holder(Resetting(3, 3)),
        lambda: Transposing(3, 3),
        lambda: Swapping([torch.randn(2), torch.randn(2)]),
        lambda: Clearing(torch.randn(3)),
        lambda: Clearing(np.random.randn(3)),
    ],
)
def test_a_loader_that_writes_to_its_tensors_still_sees_the_saved_values(make):
    saved, live, reference = make(), make(), make()
    reference.load_state_dict(copy.deepcopy(saved.state_dict()))
    save({"x": saved}).restore({"x": live})
    assert_same(live.state_dict(), reference.state_dict())


class Keeping(Holder):
    def state_dict(self):
        return dict(self.held)

    def load_state_dict(self, state):
        self.held = state


def test_an_objects_tensors_stay_in_their_memory_unless_it_is_not_theirs():
    data, counter, twin = torch.zeros(8), torch.zeros(2), torch.ones(2)
    live = Keeping({"batch": data[:2], "counter": counter, "a": torch.zeros(2), "b": torch.zeros(2)})
    saved = Keeping({"batch": torch.ones(2), "counter": torch.ones(2), "a": twin, "b": twin})
    save({"x": saved}).restore({"x": live})
    assert_same(live.held, saved.held)
    assert not data.any() and live.held["counter"].is_set_to(counter) and live.held["a"] is live.held["b"]


@pytest.mark.parametrize(
    "view", [torch.flatten, torch.t, lambda weight: weight[1], lambda weight: weight[:, 0]]
)
@pytest.mark.parametrize("still_viewed", [False, True])
def test_a_view_of_part_of_a_weight_does_not_spoil_it(view, still_viewed):
    saved, live = nn.Linear(3, 3), nn.Linear(3, 3)
    value, own = (
        view(saved.weight.detach() if still_viewed else torch.randn(3, 3)),
        view(live.weight.detach()),
    )
    state = {"v": own, "m": live}
    save({"m": saved, "v": value}).restore(state)
    assert_same([live.weight, state["v"]], [saved.weight, value])
    assert (state["v"] is own) == still_viewed


def test_a_copy_with_equal_values_does_not_stay_a_view():
    saved, live = nn.Linear(3, 3), nn.Linear(3, 3)
    state = {"m": live, "average": live.weight.detach().flatten()}
    save({"m": saved, "average": saved.weight.detach().flatten().clone()}).restore(state)
    live.weight.detach().zero_()
    assert_same(state["average"], saved.weight.detach().flatten())


def test_an_optimizer_and_gradients_follow_the_keys_that_a_hook_renames():
    def make(kind):
        model = normed(kind)
        return {"m": model, "o": optim.Adam(model.parameters()), "g": Gradients(model)}

    old, new = make(nn.utils.weight_norm), make(nn.utils.parametrizations.weight_norm)
    old["m"](torch.ones(3)).sum().backward()
    old["o"].step()
    save(old).restore(new)
    old["o"].step(), new["o"].step()
    assert_same(list(new["m"].parameters()), list(old["m"].parameters()))


def test_what_an_optimizer_keeps_for_no_parameter_is_loaded_in_torchs_form():
    model = nn.Linear(1, 1)
    saved, fresh = optim.SGD(model.parameters()), optim.SGD(model.parameters())
    saved.state["k"] = torch.tensor(3)
    fresh.load_state_dict(save({"m": model, "o": saved}).load()["o"])
    assert fresh.state["k"] == 3


def test_a_scalar_tensor_may_have_become_a_number():
    state = {"best": torch.tensor(float("inf"))}
    save({"best": 0.25}).restore(state)
    assert_same(state, {"best": 0.25})


@pytest.mark.parametrize("edit", [lambda x: x[0].zero_(), lambda x: x.data.clamp_(0, 0.1), torch.Tensor.neg_])
def test_a_hook_may_edit_the_state_through_a_view(edit):
    saved, live, reference = (nn.Linear(3, 3) for _ in range(3))
    for model in (live, reference):
        model.register_load_state_dict_pre_hook(lambda _, state, *rest: [edit(state["weight"])].clear())
    reference.load_state_dict(copy.deepcopy(saved.state_dict()))
    save({"m": saved}).restore({"m": live})
    assert_same(live.state_dict(), reference.state_dict())


def test_an_objects_views_of_its_flat_buffer_fill_that_buffer():
    flat = torch.zeros(5)
    save({"x": Keeping({"a": torch.ones(2), "b": torch.ones(2)})}).restore(
        {"x": Keeping({"a": flat[:2], "b": flat[2:4]})}
    )
    assert flat.tolist() == [1, 1, 1, 1, 0]


@pytest.mark.parametrize("layer", [0, 1], ids=["hooked", "plain"])
@pytest.mark.parametrize("change", [lambda: nn.Linear(2, 3), lambda: nn.Linear(2, 2).bfloat16()])
def test_a_hooked_module_inside_an_object_is_still_checked(layer, change):
    def make(*layers):
        return Holder(nn.Sequential(nn.utils.spectral_norm(layers[0]), layers[1]))

    layers = [nn.Linear(2, 2), nn.Linear(2, 2)]
    layers[layer] = change()
    saved, live = make(nn.Linear(2, 2), nn.Linear(2, 2)), make(*layers)
    images, before = save({"x": saved}), copy.deepcopy(live.state_dict())
    with pytest.raises(StateMismatch, match=rf"\['{layer}\.bias'\] (has the shape|is bfloat16)"):
        images.restore({"x": live})
    assert_same(live.state_dict(), before)
    with pytest.warns(CheckpointWarning, match="left out"):
        images.restore({"x": live}, strict=False)
    assert_same(live.held[1 - layer].state_dict(), saved.held[1 - layer].state_dict())


def test_an_objects_other_attributes_are_not_looked_into():
    class Settings(dict):
        __getattr__ = dict.__getitem__

    saved, live = (Holder(nn.Linear(2, 2, bias=bias)) for bias in (True, False))
    live.settings = Settings(decay=0.9)
    with pytest.raises(StateMismatch, match="bias"):
        save({"x": saved}).restore({"x": live})
    with pytest.raises(UnsupportedState, match="Settings, which cannot be saved"):
        save({"x": live.settings})


def test_a_rehearsal_leaves_no_trace_in_extra_state_or_in_other_hooked_layers():
    class Noisy(nn.Linear):
        def __init__(self, seed):
            super().__init__(2, seed)
            self.noise, self.sums = torch.Generator().manual_seed(seed), torch.randn(2)

        def get_extra_state(self):
            return self.noise.get_state(), self.sums

        def set_extra_state(self, state):
            self.noise.set_state(state[0]), self.sums.copy_(state[1])

    saved, live = (nn.Sequential(Noisy(seed), nn.Linear(2, 2)) for seed in (1, 2))
    live[1].register_load_state_dict_post_hook(lambda layer, _: [layer.weight.data.neg_()].clear())
    before = copy.deepcopy(live.state_dict())
    with pytest.raises(StateMismatch, match="has the shape"):
        save({"m": saved}).restore({"m": live})
    assert_same(live.state_dict(), before)


def test_a_hook_that_notes_the_new_size_in_its_config_resizes_in_the_real_load_too():
    class Table(nn.Module):
        def __init__(self, rows):
            super().__init__()
            self.table, self.config = nn.Embedding(rows, 2), SimpleNamespace(rows=rows)

        def _load_from_state_dict(self, state, *rest):
            if (rows := len(state["table.weight"])) != self.config.rows:
                self.table, self.config.rows = nn.Embedding(rows, 2), rows

    saved, live = Table(5), Table(3)
    save({"m": saved}).restore({"m": live})
    assert_same(live.state_dict(), saved.state_dict())


def test_a_state_dicts_versions_are_saved_as_they_are_now(tmp_path):
    state = {"m": nn.Linear(1, 1).state_dict()}
    with mc.Checkpointer(tmp_path) as ckpt:
        for step, version in enumerate([1, 1, 2]):
            state["m"]._metadata[""]["version"] = version
            ckpt.save(step, state, durable=True).wait("remote")
            assert mc.load(tmp_path, step)["m"]._metadata == {"": {"version": version}}


def test_a_rehearsal_leaves_another_module_of_the_same_form_alone():
    class FrozenDict(dict):
        clear = update = None

    saved = Holder(normed(nn.utils.weight_norm))
    live, teacher = Holder(None), normed(nn.utils.parametrizations.weight_norm)
    vars(live).clear()
    live.teacher, live.held = teacher, normed(nn.utils.parametrizations.weight_norm)
    live.held.settings, before = FrozenDict(a=1), copy.deepcopy(teacher.state_dict())
    save({"x": saved}).restore({"x": live})
    assert_same(teacher.state_dict(), before)
    assert_same(live.held(torch.ones(3)), saved.held(torch.ones(3)))
