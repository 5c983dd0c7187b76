"""What DeepSpeed needs to train on a CPU with Gloo. Only tests, and the benchmark, use these."""

import os

import torch
import torch.distributed as dist

# For the "zero_optimization" section. The defaults are 500 million elements each.
SMALL_BUCKETS = {"reduce_bucket_size": 1 << 16, "allgather_bucket_size": 1 << 16}


def use_cpu():
    """Call it before anything imports DeepSpeed. It returns that package."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    if dist.is_initialized():  # As a launcher would.
        rank, world = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=world, LOCAL_SIZE=world)
    import deepspeed
    from deepspeed.accelerator import get_accelerator

    # Gloo in place of an all-reduce through shared memory, which would have to be compiled.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # DeepSpeed allows these only on CPUs with instructions for them, but torch computes them on any.
    get_accelerator().is_fp16_supported = lambda: True
    return deepspeed


def use_cpu_in_accelerate():
    """Accelerate starts DeepSpeed, and Transformers allows bf16, only where they find a GPU."""
    from accelerate import DistributedType, PartialState
    from transformers import training_args

    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    training_args.is_torch_bf16_gpu_available = lambda: True


def fused_adam_double():
    """torch's Adam, which DeepSpeed takes for its own compiled FusedAdam and so flattens without ZeRO too."""
    from deepspeed.ops.adam import FusedAdam

    class FusedAdamDouble(torch.optim.Adam, FusedAdam):
        def __init__(self, params, lr):
            torch.optim.Optimizer.__init__(self, params, torch.optim.Adam([torch.zeros(1)], lr).defaults)

        def step(self):
            """FusedAdam counts its steps in plain integers."""
            super().step()
            for state in self.state.values():
                state["count"] = state.get("count", 0) + 1

    return FusedAdamDouble
