"""Whatever an optimizer steps is saved, and saved once."""

import pytest
import torch
from torch import nn, optim

from mithril_ckpt.errors import CheckpointWarning, StateMismatch
from mithril_ckpt.state.markers import Replicated
from tests.support.sameness import assert_same
from tests.support.saved_images import as_revision_0, save


class Nested(optim.Optimizer):
    """A wrapper whose state_dict is not in torch's form."""

    def __init__(self, optimizer):
        self.optimizer, self.step = optimizer, optimizer.step

    def state_dict(self):
        return {"inner": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        assert list(state) == ["inner"]
        self.optimizer.load_state_dict(state["inner"])


class Holder:
    """No optimizer itself."""

    def __init__(self, optimizer):
        self.optimizer, self.step = optimizer, optimizer.step

    state_dict, load_state_dict = Nested.state_dict, Nested.load_state_dict


class MixedPrecision:
    def __init__(self, seed, wrap=lambda optimizer: optimizer, width=8):
        torch.manual_seed(seed)
        self.model = nn.Linear(width, 1).bfloat16()
        self.masters = [p.detach().float().requires_grad_() for p in self.model.parameters()]
        self.state = {"optim": wrap(optim.Adam(self.masters, lr=0.05)), "model": self.model}

    def train(self, steps):
        for step in range(steps):
            x = torch.randn(16, 8, generator=torch.Generator().manual_seed(step)).bfloat16()
            self.model.zero_grad()
            (self.model(x) - x.sum(1, keepdim=True)).square().mean().backward()
            for master, parameter in zip(self.masters, self.model.parameters(), strict=True):
                master.grad = parameter.grad.float()
            self.state["optim"].step()
            for master, parameter in zip(self.masters, self.model.parameters(), strict=True):
                parameter.data.copy_(master.data)
        return [master.detach().clone() for master in self.masters]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, Nested, Holder])
def test_master_weights_resume_exactly(wrap):
    running, fresh = MixedPrecision(1, wrap), MixedPrecision(2, wrap)
    running.train(5)
    images, want = save(running.state, overlap=True), running.train(3)
    for job in (fresh, running):
        assert images.restore(job.state) == []
        assert_same(job.train(3), want)
    named = r"\['other_params'\]\[0\] (has the|was left out: .* another) shape"
    with pytest.raises(CheckpointWarning if wrap is Holder else StateMismatch, match=named):
        images.restore({"optim": MixedPrecision(2, wrap, width=3).state["optim"]})


def test_a_load_gives_them_only_where_the_loader_is_known_to_allow_the_key():
    running, held = MixedPrecision(1), MixedPrecision(1, Holder)
    saved = running.train(2)
    assert_same(save(running.state).load()["optim"]["other_params"], dict(enumerate(saved)))
    with pytest.warns(CheckpointWarning, match="mc.load leaves them out"):
        held.state["optim"].load_state_dict(save(held.state).load()["optim"])


@pytest.mark.filterwarnings("error")
def test_an_object_may_build_its_parameters_anew_at_the_saved_size():
    class Splats:
        def __init__(self, points):
            self.points = nn.Parameter(points)
            self.optimizer = optim.Adam([self.points])

        def state_dict(self):
            return {"points": self.points.detach().clone(), "optim": self.optimizer.state_dict()}

        def load_state_dict(self, state):
            self.__init__(state["points"])
            self.optimizer.load_state_dict(state["optim"])

    saved, live = Splats(torch.randn(9, 3)), Splats(torch.randn(4, 3))
    save({"x": saved}).restore({"x": live})
    assert_same(live.points, saved.points)


def test_a_checkpoint_without_them_restores_with_a_warning_whose_cure_works():
    running, fresh = MixedPrecision(1), MixedPrecision(2)
    running.train(5)
    # With the masters under a key of their own the optimizer is stored without them, as it used to be.
    old = as_revision_0(save(running.state | {"masters": running.masters}))
    for images in (old, save(running.state | {"optim": running.state["optim"].state_dict()})):
        with pytest.warns(CheckpointWarning, match=r"steps 2 tensors .* copy the model's weights"):
            images.restore(fresh.state)
    for master, parameter in zip(fresh.masters, fresh.model.parameters(), strict=True):
        master.data.copy_(parameter.data)
    torch.testing.assert_close(fresh.train(1), running.train(1), atol=0.01, rtol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "held",
    [
        lambda model: model,
        lambda model: model.state_dict(),
        lambda model: Replicated(model.state_dict()),
        lambda model: list(model.parameters()),
    ],
)
def test_what_the_state_holds_elsewhere_is_not_saved_again(held):
    model = nn.Linear(4, 4)
    state = {"optim": optim.SGD(model.parameters()), "model": held(model)}
    images = save(state)
    assert list(images.load()["optim"]) == ["state", "param_groups"] and images.stored_bytes(0) == 80
    images.restore({"optim": state["optim"]})
    as_revision_0(images).restore(state)


def test_a_trained_parameter_that_its_module_leaves_out_is_saved():
    def make():
        model = nn.Linear(2, 2)
        model.register_state_dict_post_hook(lambda _, state, *rest: state.__delitem__("bias"))
        return {"model": model, "optim": optim.SGD(model.parameters())}

    running, fresh = make(), make()
    save(running).restore(fresh)
    assert_same(list(fresh["model"].parameters()), list(running["model"].parameters()))


def test_an_optimizer_with_no_place_for_them_is_named_until_they_are_in_the_state():
    class Listed(Nested):
        def state_dict(self):
            return [self.optimizer.state_dict()]

        def load_state_dict(self, state):
            self.optimizer.load_state_dict(*state)

    running, fresh = MixedPrecision(1, Listed), MixedPrecision(2, Listed)
    running.train(2)
    with pytest.warns(CheckpointWarning, match="nowhere in the state"):
        save(running.state)
    save(running.state | {"masters": running.masters}).restore(fresh.state | {"masters": fresh.masters})
    assert_same(fresh.train(2), running.train(2))


def test_an_object_that_saves_copies_of_its_model_or_only_a_schedule_adds_nothing():
    class App(Holder):
        def state_dict(self):
            return super().state_dict() | {
                "model": {k: v.clone() for k, v in self.model.state_dict().items()}
            }

    model = nn.Linear(2, 2)
    app = App(optim.SGD(model.parameters()))
    app.model = model
    assert "other_params" not in save({"app": app}).load()["app"]
    assert "other_params" not in save({"s": optim.lr_scheduler.StepLR(app.optimizer, 2)}).load()["s"]


def test_an_optimizer_of_its_own_form_restores_from_plain_data():
    running, fresh = MixedPrecision(1, Nested), MixedPrecision(2, Nested)
    running.train(2)
    exported = running.state["optim"].state_dict() | {"other_params": dict(enumerate(running.masters))}
    save(running.state | {"optim": exported}).restore(fresh.state)
    assert_same(fresh.train(2), running.train(2))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("plain", [False, True])
def test_frozen_parameters_that_an_optimizer_only_lists_are_left_alone(plain):
    def make(**options):
        base, adapter = nn.Linear(8, 8, **options).requires_grad_(False), nn.Linear(2, 2)
        return base, {"adapter": adapter, "optim": optim.SGD([*base.parameters(), *adapter.parameters()])}

    (_, running), (base, fresh) = make(device="meta"), make(dtype=torch.bfloat16)
    images = save({key: one.state_dict() if plain else one for key, one in running.items()})
    before = base.weight.clone()
    assert images.restore(fresh) == [] and images.stored_bytes(0) == 24
    assert_same(base.weight.data, before)


def test_masters_that_are_parameters_without_gradients_are_not_taken_for_frozen():
    saved, live = (nn.Parameter(torch.randn(2), requires_grad=False) for _ in range(2))
    save({"o": optim.SGD([saved])}).restore({"o": optim.SGD([live])})
    assert_same(live, saved)


def test_a_loader_that_keeps_its_masters_keeps_the_ones_that_are_stepped():
    class Keeper:
        def __init__(self):
            self.masters = [torch.randn(3)]
            self.optimizer = optim.SGD(self.masters)

        def state_dict(self):
            return {"masters": self.masters}

        def load_state_dict(self, state):
            self.masters = state["masters"]

    saved, live = Keeper(), Keeper()
    save({"x": saved}).restore({"x": live})
    assert live.masters[0] is live.optimizer.param_groups[0]["params"][0]
    assert_same(live.masters, saved.masters)


@pytest.mark.parametrize("value", [{"floor": 5}, {0: 5}, {0: torch.ones(1)}])
def test_an_object_may_have_a_key_called_other_params(value):
    saved, live = (optim.lr_scheduler.StepLR(optim.SGD(nn.Linear(1, 1).parameters()), 2) for _ in range(2))
    saved.other_params, live.other_params = value, {}
    save({"s": saved}).restore({"s": live})
    assert_same(live.other_params, value)
