"""A small Megatron-Core GPT with the distributed optimizer. It needs a GPU for each rank.

torchrun --nproc-per-node 2 examples/megatron_gpt.py runs/gpt --tp 2 --crash-at 4   # Killed.
torchrun --nproc-per-node 2 examples/megatron_gpt.py runs/gpt --pp 2                # Resumes, resharded.
"""

import argparse
import os
import signal

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.transformer_config import TransformerConfig

import mithril_ckpt as mc
from mithril_ckpt.integrations import megatron

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("root")
parser.add_argument("--tp", type=int, default=1, help="the tensor-parallel size")
parser.add_argument("--pp", type=int, default=1, help="the pipeline-parallel size")
parser.add_argument("--crash-at", type=int, help="SIGKILL every rank after this step")
args = parser.parse_args()
VOCABULARY, LENGTH, BATCH, STEPS = 256, 16, 4, 6

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
parallel_state.initialize_model_parallel(args.tp, args.pp)
tensor_parallel.model_parallel_cuda_manual_seed(0)
config = TransformerConfig(
    num_layers=2,
    hidden_size=64,
    num_attention_heads=4,
    hidden_dropout=0.0,  # So that there is no generator to save.
    attention_dropout=0.0,
    tensor_model_parallel_size=args.tp,
    pipeline_model_parallel_size=args.pp,
    pipeline_dtype=torch.float32,
    finalize_model_grads_func=finalize_model_grads,
)
first, last = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
model = GPTModel(
    config, get_gpt_layer_local_spec(), VOCABULARY, LENGTH, pre_process=first, post_process=last
).cuda()
ddp = DistributedDataParallel(config, DistributedDataParallelConfig(use_distributed_optimizer=True), model)
optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-3, use_distributed_optimizer=True), [ddp])


def sharded_state_dict(is_loading=False):
    # 'dp_reshardable' saves much faster, but then only the data-parallel size may change.
    metadata = {"distrib_optim_sharding_type": "fully_reshardable", "checkpoint_version": 3.1}
    state = {"model": model.sharded_state_dict()}
    return state | {
        "optimizer": optimizer.sharded_state_dict(state, is_loading=is_loading, metadata=metadata)
    }


def forward(batches, model):
    tokens = next(batches).cuda()
    positions = torch.arange(LENGTH, device=tokens.device).expand(BATCH, -1)
    losses = model(tokens[:, :-1], positions, None, labels=tokens[:, 1:])
    return losses, lambda losses: (losses.mean(), {"loss": losses.mean().item()})


def train(step):
    draws = torch.Generator().manual_seed(step * 100_000 + parallel_state.get_data_parallel_rank())
    ddp.zero_grad_buffer()
    optimizer.zero_grad()
    losses = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=iter(torch.randint(VOCABULARY, (2, BATCH, LENGTH + 1), generator=draws)),
        model=[ddp],
        num_microbatches=2,
        seq_length=LENGTH,
        micro_batch_size=BATCH,
    )
    optimizer.step()
    if dist.get_rank() == dist.get_world_size() - 1:
        print(f"step {step}: loss {losses[-1]['loss']:.4f}", flush=True)


with mc.Checkpointer(args.root, remote_every=100) as ckpt:
    if loaded := megatron.load(ckpt, lambda common: sharded_state_dict(is_loading=True)):
        model.load_state_dict(loaded["model"])
        optimizer.load_state_dict(loaded["optimizer"])
    for step in range(loaded.restored.step + 1 if loaded else 1, STEPS + 1):
        train(step)
        saved = megatron.save(ckpt, step, sharded_state_dict(), optimizer=optimizer)
        if step == args.crash_at:
            saved.wait("memory")
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
dist.destroy_process_group()
