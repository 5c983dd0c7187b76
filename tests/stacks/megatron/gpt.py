"""A small GPTModel that trains with Megatron's own DDP, optimizers and schedules. It has no Mithril in it."""

import argparse
from dataclasses import dataclass

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_config import TransformerConfig

LENGTH, BATCH = 8, 2


@dataclass(frozen=True)
class Setup:
    """`sharding` is that of the distributed optimizer. Without one, each rank has the whole optimizer."""

    tp: int = 1
    pp: int = 1
    ep: int = 1
    experts: int | None = None
    sharding: str | None = None
    gathers_on_one: bool = False
    bf16: bool = True
    vocabulary: int = 96
    hidden: int = 40  # No multiple of 64, so the optimizer's buffers have gaps.
    layers: int = 2
    seed: int = 1


class Gpt:
    def __init__(self, setup):
        self.setup, self.iteration = setup, 0
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(setup.tp, setup.pp, expert_model_parallel_size=setup.ep)
        torch.manual_seed(setup.seed)
        tensor_parallel.model_parallel_cuda_manual_seed(setup.seed)
        dtype = torch.bfloat16 if setup.bf16 else torch.float32
        config = TransformerConfig(
            num_layers=setup.layers,
            hidden_size=setup.hidden,
            num_attention_heads=4,
            gated_linear_unit=True,
            activation_func=torch.nn.functional.silu,
            add_bias_linear=False,
            tensor_model_parallel_size=setup.tp,
            pipeline_model_parallel_size=setup.pp,
            expert_model_parallel_size=setup.ep,
            num_moe_experts=setup.experts,
            bf16=setup.bf16,
            params_dtype=dtype,
            pipeline_dtype=dtype,
            finalize_model_grads_func=finalize_model_grads,
        )
        model = GPTModel(
            config,
            get_gpt_layer_local_spec(num_experts=setup.experts),
            setup.vocabulary,
            LENGTH,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=True,
        ).cuda()
        self.module = Float16Module(config, model) if setup.bf16 else model
        distributed = {"use_distributed_optimizer": setup.sharding is not None}
        self.ddp = DistributedDataParallel(config, DistributedDataParallelConfig(**distributed), self.module)
        settings = OptimizerConfig(lr=0.01, bf16=setup.bf16, params_dtype=dtype, **distributed)
        self.optimizer = get_megatron_optimizer(settings, [self.ddp])
        self.metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
        self.metadata["chained_optim_avoid_prefix"] = True
        if setup.sharding:
            self.metadata["distrib_optim_sharding_type"] = setup.sharding
            self.metadata["distrib_optim_fully_reshardable_mem_efficient"] = setup.gathers_on_one

    def train(self):
        """One step. Returns the losses, which only the last stage has."""
        self.iteration += 1
        draws = torch.Generator().manual_seed(100 * self.iteration + parallel_state.get_data_parallel_rank())
        device = torch.cuda.current_device()

        def forward(_, model):
            tokens = torch.randint(64, (BATCH, LENGTH + 1), generator=draws).to(device)
            positions = torch.arange(LENGTH, device=device).expand(BATCH, -1)
            losses = model(tokens[:, :-1], positions, None, labels=tokens[:, 1:])
            return losses, lambda losses: (losses.float().mean(), {"loss": losses.float().mean().item()})

        self.ddp.zero_grad_buffer()
        self.optimizer.zero_grad()
        losses = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=None,
            model=[self.ddp],
            num_microbatches=2,
            seq_length=LENGTH,
            micro_batch_size=BATCH,
        )
        self.optimizer.step()
        return [one["loss"] for one in losses]

    def sharded_state_dict(self, *, is_loading=False, rng=True):
        """In the form that Megatron-LM gives it."""
        state = {"model": self.module.sharded_state_dict(metadata=self.metadata)}
        metadata = self.metadata | {"checkpoint_version": 99.0}
        state["optimizer"] = self.optimizer.sharded_state_dict(
            state, is_loading=is_loading, metadata=metadata
        )
        state["args"] = argparse.Namespace(
            backend=AttnBackend.local, dtype=torch.bfloat16, rank=dist.get_rank()
        )
        state["iteration"], state["rank"] = self.iteration, LocalNonpersistentObject(dist.get_rank())
        if rng:
            tracked = tensor_parallel.get_cuda_rng_tracker().get_states()
            generators = [{"default": torch.cuda.get_rng_state(), "tracked": tracked}]
            state["rng"] = ShardedObject(
                "rng_state", generators, (dist.get_world_size(),), (dist.get_rank(),)
            )
        return state

    def load_state_dict(self, loaded):
        self.module.load_state_dict(loaded["model"])
        self.optimizer.load_state_dict(loaded["optimizer"])
        self.iteration = loaded["iteration"]
        for generators in loaded.get("rng", ()):
            torch.cuda.set_rng_state(generators["default"])
            tensor_parallel.get_cuda_rng_tracker().set_states(generators["tracked"])

    def tensors(self):
        """Copies of all that training changes, read from the live objects."""
        found = [*self.module.parameters()]
        for optimizer in self.optimizer.chained_optimizers:
            for parameter in optimizer.get_parameters():
                state = optimizer.optimizer.state[parameter]
                found += [parameter, state["exp_avg"], state["exp_avg_sq"]]
        return [tensor.detach().cpu().clone() for tensor in found]
