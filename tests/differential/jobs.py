"""A random training job, and the state that its script would save."""

import random

import numpy as np
import torch
from bitsandbytes.nn import Linear4bit
from torch.nn.functional import cross_entropy
from torch.nn.parameter import is_lazy
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import mithril_ckpt as mc
from tests.differential import optimizers
from tests.differential.models import TOKENS, WRAPPERS, Growing, LateBuffer, draw_model
from tests.differential.values import VALUES

DTYPES = ("float32", "bfloat16", "bfloat16", "float64", "float16")
_UNFREEZE_AT = 2


class Holder:
    """An object of the user's, with others inside."""

    def __init__(self, parts):
        self.parts = parts

    def state_dict(self):
        return state_dicts(self.parts)

    def load_state_dict(self, saved):
        load_state_dicts(self.parts, saved)


class Tensors:
    def __init__(self, tensors):
        self.tensors = tensors

    def state_dict(self):
        return {"tensors": [tensor.detach() for tensor in self.tensors]}

    def load_state_dict(self, saved):
        for tensor, value in zip(self.tensors, saved["tensors"], strict=True):
            tensor.detach().copy_(value)


class Anchor:
    """The running average of a weight, flat. Until the first update it is a view of that weight."""

    def __init__(self, weight):
        self.weight, self.flat = weight, weight.detach().reshape(-1)

    def update(self):
        self.flat = self.weight.detach().reshape(-1) / 2 + self.flat / 2

    def state_dict(self):
        return {"flat": self.flat}

    def load_state_dict(self, saved):
        self.flat = saved["flat"]


def state_dicts(parts):
    """What a script gives to `torch.save`."""
    return {key: _state_of(part) for key, part in parts.items()}


def _state_of(part):
    if isinstance(part, mc.Gradients):
        return {name: parameter.grad for name, parameter in part.model.named_parameters()}
    return part.state_dict() if hasattr(part, "state_dict") else part


def load_state_dicts(parts, saved):
    """What a script does with the result of `torch.load`."""
    for key, part in parts.items():
        if isinstance(part, mc.Gradients):
            for parameter, gradient in zip(part.model.parameters(), saved[key].values(), strict=True):
                parameter.grad = gradient
        elif isinstance(part, torch.nn.Module) and any(isinstance(one, Linear4bit) for one in part.modules()):
            part.load_state_dict(saved[key], strict=False)  # As the Trainer does. Its own keys surprise it.
        elif hasattr(part, "load_state_dict"):
            part.load_state_dict(saved[key])
        else:
            parts[key] = saved[key]


class Job:
    """`resumed` is another start of the same script: the same form, with other initial values."""

    def __init__(self, draws, *, resumed=False):
        self.draws, self.losses = draws, []
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(2 * draws.seed + resumed)
        library, kind = optimizers.draw_kind(draws)
        self.kind = kind.__name__
        width = 64 if library in ("torchao", "bitsandbytes") else 8  # They quantise from 4096 elements on.
        dtype = getattr(torch, draws.one("dtype", DTYPES, plain=0.55))
        self.model = draw_model(draws, width, dtype, resumed)
        self.parts = {"step": 0, "model": self.model}
        self._add_optimizers()
        can_average = not any(isinstance(one, Growing | LateBuffer) for one in self.model.modules())
        if average := can_average and draws.one("average", (None, "swa", "ema"), plain=0.8):
            self._materialise()
            self.parts["average"] = AveragedModel(
                self.model, multi_avg_fn=get_ema_multi_avg_fn(0.9) if average == "ema" else None
            )
        if draws.flag("accumulates", 0.12):
            self._materialise()
            self.parts["gradients"] = mc.Gradients(self.model)
        if draws.flag("best", 0.1):
            self._materialise()
            self.parts["best"] = {"head": self.model.head.state_dict()}  # At first it views the weights.
        if draws.flag("anchor", 0.05):
            self.parts["anchor"] = Anchor(self.model.head.weight)
        self.parts["rng"] = mc.RNG()
        self.values = dict.fromkeys(
            filter(None, (draws.one(f"value{n}", [None, *VALUES], 0.5) for n in "01"))
        )
        self._set_values(20 + resumed)
        self.called = WRAPPERS[draws.one("model_wrapper", ("bare", "compiled"), plain=0.8)](self.model)

    def _materialise(self):
        if any(map(is_lazy, self.model.parameters())):
            self.model(torch.zeros(2, 4, dtype=torch.long))

    def _add_optimizers(self):
        draws, model = self.draws, self.model
        has_masters = draws.flag("masters", 0.12)
        if has_masters or self.kind not in ("AdamW", "Adam", "SGD"):
            self._materialise()
        sparse = [model.embedding.weight] if model.embedding.sparse else []
        late = [model.head.bias] if not has_masters and draws.flag("unfreezes", 0.06) else []
        apart = set(map(id, sparse + late))
        named = [(n, p) for n, p in model.named_parameters() if p.requires_grad and id(p) not in apart]
        self.masters = {}
        if has_masters:
            self.masters = {
                p: p.detach().to(torch.promote_types(p.dtype, torch.float32), copy=True) for _, p in named
            }
            named = [(name, self.masters[p].requires_grad_()) for name, p in named]
            self.parts["masters"] = Tensors(list(self.masters.values()))
        self.optimizer = self.parts["optim"] = optimizers.draw_optimizer(draws, model, named)
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        self.late = late
        if late and hasattr(self.optimizer, "_optimizer_load_state_dict_pre_hooks"):
            self.optimizer.register_load_state_dict_pre_hook(self._follow_groups)
        if sparse:
            kind = draws.one("sparse_optimizer", ("SparseAdam", "Adagrad", "SGD"))
            settings = {"momentum": 0.9} if kind == "SGD" else {}
            self.parts["sparse_optim"] = getattr(torch.optim, kind)(sparse, lr=0.01, **settings)
        if not late:
            name = draws.one("schedule", optimizers.SCHEDULES, plain=0.4)
            if schedule := optimizers.SCHEDULES[name](self.optimizer):
                self.parts["schedule"] = schedule

    def _follow_groups(self, optimizer, saved):
        if len(saved["param_groups"]) > len(optimizer.param_groups):
            optimizer.add_param_group({"params": self.late})

    def _set_values(self, number):
        self.parts.update((name, VALUES[name](number)) for name in self.values)

    def train(self, steps):
        for _ in range(steps):
            self.parts["step"] += 1
            self._step(self.parts["step"])
            self._set_values(self.parts["step"])
        return self

    def _step(self, step):
        parts, optimizer = self.parts, self.optimizer
        tokens = torch.randint(TOKENS, (3, 4))
        weight = 1 + (random.random() + np.random.rand()) / 10
        if step == _UNFREEZE_AT and self.late:
            optimizer.add_param_group({"params": self.late})

        def forward():
            return cross_entropy(self.called(tokens).float().flatten(0, 1), tokens.flatten()) * weight

        def backward():
            loss = forward()
            loss.backward(create_graph=self.kind in optimizers.NEEDS_GRAPH)
            for parameter, master in self.masters.items():
                master.grad = None if parameter.grad is None else parameter.grad.to(master.dtype, copy=True)
            return loss

        def closure():
            self.model.zero_grad()
            with torch.enable_grad():
                return backward()

        if self.kind in optimizers.STEPS_IN_BACKWARD:
            loss = forward()
            optimizer.fused_backward(loss, 0.01)
        else:
            loss = backward()
        self.losses.append(loss.item())
        if "gradients" in parts and step % 2:
            return
        if self.kind in optimizers.NEEDS_CLOSURE or hasattr(optimizer, "first_step"):
            optimizer.step(closure)
        elif self.kind not in optimizers.STEPS_IN_BACKWARD:
            optimizer.step()
        if "sparse_optim" in parts:
            parts["sparse_optim"].step()
        self.model.zero_grad()
        for parameter, master in self.masters.items():
            parameter.detach().copy_(master.detach())
        if schedule := parts.get("schedule"):
            schedule.step(*[loss.item()] * isinstance(schedule, torch.optim.lr_scheduler.ReduceLROnPlateau))
        if "average" in parts:
            parts["average"].update_parameters(self.model)
        if "anchor" in parts:
            parts["anchor"].update()
        if "best" in parts and step % 2:
            parts["best"] = {"head": {k: v.clone() for k, v in self.model.head.state_dict().items()}}

    def writes_outside_its_optimizers(self):
        """To their parameters or state, which under `overlap=True` has to wait for the copy."""
        wrapped = self.draws.made.get("optimizer_wrapper", "bare") != "bare"
        return wrapped or self.kind in optimizers.STEPS_IN_BACKWARD or self.model.embedding.max_norm

    def state(self, *, live):
        """The parts, arranged as the script gives them to the engine. `live`: it also restores into them."""
        state, draws = dict(self.parts), self.draws
        if live:
            state["model"] = self.called
        held = draws.one("held", ("nothing", "optim", "model,optim,schedule"), plain=0.6).split(",")
        if inside := {key: self.parts[key] for key in held if key in state}:
            state = {key: state[key] for key in state if key not in inside}
            state = (
                {"holder": Holder(inside)} | state if "model" in held else state | {"holder": Holder(inside)}
            )
        elif live and self._steps_all_masters() and draws.flag("masters_unlisted", 0.5):
            del state["masters"]
        if live and draws.flag("reordered", 0.15):
            state = dict(reversed(state.items()))
        return state

    def _steps_all_masters(self):
        stepped = {parameter for group in self.optimizer.param_groups for parameter in group["params"]}
        return self.masters and stepped >= set(self.masters.values())

    def take(self, state):
        """After a restore, which has replaced the plain values in `state`."""
        for key, value in state.items():
            if key in self.parts and not hasattr(self.parts[key], "state_dict"):
                self.parts[key] = value


def marked(draws, state):
    """With markers, which change nothing in a job of one rank."""
    markers = {"none": lambda value: value, "PerRank": mc.PerRank, "Replicated": mc.Replicated}
    marker = markers[draws.one("marker", markers, plain=0.7)]
    return {key: value if key == "rng" else marker(value) for key, value in state.items()}


def unmarked(state):
    return {k: v.value if isinstance(v, mc.PerRank | mc.Replicated) else v for k, v in state.items()}
