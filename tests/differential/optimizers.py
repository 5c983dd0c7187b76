"""Random optimizers of four libraries, with their settings, groups, wrappers and schedules."""

import inspect
from functools import cache, partial

import bitsandbytes as bnb
import pytorch_optimizer as po
import torch
import torchao.optim
from pytorch_optimizer.optimizer import OPTIMIZERS
from torch.optim import lr_scheduler as schedules
from torch.optim.swa_utils import SWALR


def _optimizers_in(values, package):
    kinds = (one for one in values if isinstance(one, type) and issubclass(one, torch.optim.Optimizer))
    found = {kind.__name__: kind for kind in kinds if kind.__module__.startswith(package)}
    return {name: found[name] for name in sorted(found, key=lambda name: (name != "AdamW", name))}


LIBRARIES = {
    "torch": _optimizers_in(vars(torch.optim).values(), "torch.optim"),
    "pytorch_optimizer": _optimizers_in(OPTIMIZERS.values(), "pytorch_optimizer"),
    "torchao": _optimizers_in(vars(torchao.optim).values(), "torchao.optim.adam"),
    "bitsandbytes": _optimizers_in(vars(bnb.optim).values(), "bitsandbytes"),
}
del LIBRARIES["torch"]["Optimizer"], LIBRARIES["torch"]["SparseAdam"]  # That one steps sparse embeddings.
NEED_A_PROCESS_GROUP = {"DeMo", "DistributedMuon"}
NEEDS_CLOSURE = {"LBFGS", "AliG", "BSAM"}
NEEDS_GRAPH = {"AdaHessian", "SophiaH"}
STEPS_IN_BACKWARD = {"LOMO", "AdaLOMO"}
_MATRICES_ONLY = {torch.optim.Muon, po.SpectralSphere}
# So that what happens every few hundred steps happens on both sides of a save.
_SETTINGS = {
    **dict.fromkeys(("warmup_steps", "update_interval", "update_proj_gap", "precondition_frequency"), 2),
    **dict.fromkeys(("steps_before_using_centered", "lookahead_merge_time", "grad_accu_steps"), 2),
    **dict.fromkeys(("inverse_steps", "preconditioning_compute_steps", "warmup_epoch", "max_iter"), 2),
    **dict.fromkeys(("history_size", "memory_length", "keep_num", "rank", "leading_basis", "threshold"), 3),
} | {"num_iterations": 20, "num_data": 100, "momentum": 0.9, "lr": 0.01, "solver_max_iterations": 3}
_NOT_DRAWN = {"differentiable", "capturable", "is_paged", "maximize", "foreach", "fused"}
WRAPPERS = {
    "bare": None,
    "Lookahead": partial(po.Lookahead, k=3),
    "OrthoGrad": po.OrthoGrad,
    "TRAC": po.TRAC,
    "ScheduleFree": po.ScheduleFreeWrapper,
    "SAM": po.SAM,
    "LookSAM": partial(po.LookSAM, k=2),
    "FriendlySAM": po.FriendlySAM,
    "Forwarding": lambda optimizer: Forwarding(optimizer),
}
TWO_PASSES = {"SAM", "LookSAM", "FriendlySAM"}
SCHEDULES = {
    "none": lambda o: None,
    "step": lambda o: schedules.StepLR(o, 2),
    "multi_step": lambda o: schedules.MultiStepLR(o, [2, 5]),
    "lambda": lambda o: schedules.LambdaLR(o, lambda step: 1 / (1 + step)),
    "cosine": lambda o: schedules.CosineAnnealingLR(o, 9),
    "restarts": lambda o: schedules.CosineAnnealingWarmRestarts(o, 2, 2),
    "one_cycle": lambda o: schedules.OneCycleLR(o, 0.02, total_steps=30, cycle_momentum=False),
    "cyclic": lambda o: schedules.CyclicLR(o, 0.001, 0.02, 2, cycle_momentum="betas" in o.defaults),
    "plateau": lambda o: schedules.ReduceLROnPlateau(o, patience=0),
    "sequential": lambda o: schedules.SequentialLR(
        o, [schedules.LinearLR(o, total_iters=3), schedules.ExponentialLR(o, 0.9)], [3]
    ),
    "chained": lambda o: schedules.ChainedScheduler([schedules.ConstantLR(o), schedules.PolynomialLR(o, 20)]),
    "swa": lambda o: SWALR(o, 0.005, anneal_epochs=4),
    "warm_restarts": lambda o: po.CosineAnnealingWarmupRestarts(o, 5, max_lr=0.01, warmup_steps=2),
}


class Forwarding(torch.optim.Optimizer):
    """A wrapper in the manner of Accelerate's, which adds a count of its own to the state."""

    def __init__(self, optimizer):
        self.optimizer, self.steps = optimizer, 0

    state = property(lambda self: self.optimizer.state)
    param_groups = property(lambda self: self.optimizer.param_groups)
    defaults = property(lambda self: self.optimizer.defaults)

    def zero_grad(self, set_to_none=True):
        self.optimizer.zero_grad(set_to_none)

    def step(self, closure=None):
        self.steps += 1
        return self.optimizer.step(closure) if self.steps % 3 else None

    def state_dict(self):
        return self.optimizer.state_dict() | {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]
        self.optimizer.load_state_dict({key: state[key] for key in state if key != "steps"})


def draw_kind(draws):
    library = draws.one("library", ["torch"] * 6 + ["pytorch_optimizer"] * 9 + [*LIBRARIES, "bitsandbytes"])
    return library, LIBRARIES[library][draws.one("optimizer", LIBRARIES[library])]


@cache
def _arguments(kind):
    return {name: one.default for name, one in inspect.signature(kind).parameters.items()}


def _settings(draws, library, kind):
    arguments = _arguments(kind)
    settings = {name: value for name, value in _SETTINGS.items() if name in arguments}
    if draws.made["dtype"] == "float16" and type(arguments.get("eps")) is float:
        settings["eps"] = 1e-3
    for name, default in arguments.items():
        if type(default) is bool and name not in _NOT_DRAWN and draws.flag(f"flip_{name}", 0.12):
            settings[name] = not default
    kernels = [name for name in ("foreach", "fused", "fused") if name in arguments]
    if kind is torch.optim.SGD and draws.made["dtype"] in ("bfloat16", "float16"):
        kernels = ["foreach"]  # On the CPU its fused kernel gives other momenta in each uninterrupted run.
    if kernels:
        kernel = draws.one("kernel", ["default", *kernels])
        settings |= {} if kernel == "default" else {kernel: True}
    if library == "torch" and draws.flag("tensor_lr", 0.15):
        settings["lr"] = torch.tensor(0.01)
    return settings


def _groups(draws, kind, named):
    if kind in _MATRICES_ONLY:
        named = [(name, parameter) for name, parameter in named if parameter.ndim == 2]
    if kind is po.LoRARite:
        return [parameter for name, parameter in named if name.endswith(("down.weight", "up.weight"))]
    parameters = [parameter for _, parameter in named]
    if _sorts_by_use_muon(kind):
        groups = [
            {"params": [p for p in parameters if (p.ndim > 1) == muon], "use_muon": muon}
            for muon in (True, False)
        ]
        return [group for group in groups if group["params"]]
    forms = {
        "one": parameters,
        "named": named,
        "reversed": parameters[::-1],
        "two": [{"params": parameters[::2]}, {"params": parameters[1::2], "lr": 0.003, "name": "slow"}],
        "each": [{"params": [parameter]} for parameter in parameters],
        "with_empty": [{"params": parameters}, {"params": []}],
    }
    return forms["one" if kind.__name__ == "LBFGS" else draws.one("groups", forms, plain=0.3)]


@cache
def _sorts_by_use_muon(kind):
    return not kind.__module__.startswith("torch.") and any(
        "use_muon" in inspect.getsource(base.__init__)
        for base in kind.__mro__[:-1]
        if "__init__" in vars(base)
    )


def draw_optimizer(draws, model, named):
    library, kind = draw_kind(draws)
    settings = _settings(draws, library, kind)
    if "model" in _arguments(kind):
        return kind(model, **settings)
    groups = _groups(draws, kind, named)
    wrapper = draws.one("optimizer_wrapper", WRAPPERS, plain=0.8)
    if wrapper in TWO_PASSES:
        return WRAPPERS[wrapper](groups, kind, **settings)
    optimizer = kind(groups, **settings)
    return optimizer if wrapper == "bare" else WRAPPERS[wrapper](optimizer)
