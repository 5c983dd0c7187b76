"""Stand-ins for what Megatron-Core takes from CUDA, so that its real training code runs on CPUs with Gloo.

Call `install()` once in each rank, before building anything. None of them touches a checkpoint's code.
"""

import functools
import logging
from contextlib import nullcontext

import torch


class GroupStepAdam(torch.optim.Optimizer):
    """Stands in for Apex's FusedAdam, which counts steps in the parameter group.

    Megatron's fallback, torch's Adam, cannot be loaded into a distributed optimizer that has never stepped.
    """

    def __init__(self, params, lr, weight_decay, betas, eps, **_):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "betas": betas, "eps": eps})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["step"] = step = group.get("step", 0) + 1
            first, second = group["betas"]
            for parameter in (one for one in group["params"] if one.grad is not None):
                if not (state := self.state[parameter]):
                    state.update(exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
                state["exp_avg"].lerp_(parameter.grad, 1 - first)
                state["exp_avg_sq"].lerp_(parameter.grad.square(), 1 - second)
                scale = (state["exp_avg_sq"] / (1 - second**step)).sqrt_().add_(group["eps"])
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.addcdiv_(state["exp_avg"], scale, value=-group["lr"] / (1 - first**step))


class IdleStream:
    """Stands in for a CUDA stream and for an event. On a CPU, work has ended when its call returns."""

    def __init__(self, *args, **kwargs):
        pass

    def record_event(self):
        return self

    wait_stream = wait_event = synchronize = record = wait = __init__


def cpu_as_cuda():
    """The device "cuda" is the CPU, and a CPU tensor names its type as a CUDA one does."""

    def on_cpu(make):
        @functools.wraps(make)
        def made(*args, **kwargs):
            if str(kwargs.get("device")).startswith("cuda"):
                kwargs["device"] = "cpu"
            return make(*args, **kwargs)

        return made

    for name in ("tensor", "zeros", "ones", "empty", "full", "arange"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    real_type, stream = torch.Tensor.type, IdleStream()

    def cuda_type(tensor, *args, **kwargs):
        given = real_type(tensor, *args, **kwargs)
        return given.replace("torch.", "torch.cuda.") if isinstance(given, str) else given

    torch.Tensor.type = cuda_type
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *args, **kwargs: None
    torch.cuda.set_device = lambda device: None
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.Stream, torch.cuda.current_stream = IdleStream, lambda *args: stream
    torch.cuda.stream = lambda _: nullcontext()


def cpu_generator_as_cudas():
    """Megatron's tracker of CUDA generators then forks the CPU's, so dropout depends on its state."""
    from megatron.core.tensor_parallel import random

    logging.getLogger(random.__name__).setLevel(logging.ERROR)  # It would say that the CPU's has changed.
    torch.cuda.manual_seed = torch.default_generator.manual_seed
    torch.cuda.get_rng_state = random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    torch.cuda.set_rng_state = random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)


def splits_as_lists():
    """Megatron turns the sizes of the experts' all-to-all into numbers only if they are on a GPU."""
    real = torch.distributed.all_to_all_single

    def all_to_all_single(*args, **kwargs):
        sizes = {
            name: one.tolist() for name, one in kwargs.items() if torch.is_tensor(one) and "split" in name
        }
        return real(*args, **kwargs | sizes)

    torch.distributed.all_to_all_single = all_to_all_single


def group_step_adam_as_fused():
    from megatron.core import optimizer
    from megatron.core.optimizer import distrib_optimizer

    optimizer.Adam = distrib_optimizer.Adam = GroupStepAdam
    optimizer.USING_PYTORCH_OPTIMIZER = False
    distrib_optimizer.HAVE_APEX_OR_TE = distrib_optimizer.USING_APEX_OPTIMIZER = True


@functools.cache
def install():
    torch.compiler.set_stance("force_eager")  # Megatron compiles its small fused functions.
    group_step_adam_as_fused()
    cpu_generator_as_cudas()
    splits_as_lists()
    cpu_as_cuda()
