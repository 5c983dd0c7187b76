"""Megatron-Bridge pretrains a tiny GPT on mock data, saves every step, and resumes. It needs GPUs.

torchrun --nproc-per-node 2 examples/megatron_bridge_pretrain.py runs/bridge --crash-at 5   # Killed.
torchrun --nproc-per-node 2 examples/megatron_bridge_pretrain.py runs/bridge                # Resumes.
"""

import argparse
import os
import signal

import torch
from megatron.bridge.models.gpt_provider import GPTModelProvider, local_layer_spec
from megatron.bridge.training import config as bridge
from megatron.bridge.training.callbacks import Callback
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain

from mithril_ckpt.integrations.megatron_bridge import use_mithril

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("root")
parser.add_argument("--crash-at", type=int, help="SIGKILL the ranks in this step")
args = parser.parse_args()


class Crash(Callback):
    def on_train_step_end(self, context):
        if context.state.train_state.step + 1 == args.crash_at:
            os.kill(os.getpid(), signal.SIGKILL)


config = bridge.ConfigContainer(
    model=GPTModelProvider(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        seq_length=32,
        # Megatron's own layers, which need neither Transformer Engine's kernels nor Apex's.
        transformer_layer_spec=local_layer_spec,
        transformer_impl="local",
        gradient_accumulation_fusion=False,
        masked_softmax_fusion=False,
        persist_layer_norm=False,
        cross_entropy_loss_fusion=False,
    ),
    mixed_precision="bf16_mixed",
    train=bridge.TrainingConfig(train_iters=8, micro_batch_size=1, global_batch_size=4),
    validation=bridge.ValidationConfig(eval_iters=0, eval_interval=1000),
    optimizer=bridge.OptimizerConfig(lr=0.01, min_lr=0.001, use_distributed_optimizer=True),
    scheduler=bridge.SchedulerConfig(start_weight_decay=0.1, end_weight_decay=0.1),
    dataset=bridge.MockGPTDatasetConfig(
        seq_length=32,
        random_seed=1,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        dataloader_type="single",
        num_workers=1,
    ),
    tokenizer=bridge.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=127),
    logger=bridge.LoggerConfig(log_interval=1),
    dist=bridge.DistributedInitConfig(distributed_backend="nccl" if torch.cuda.is_available() else "gloo"),
    checkpoint=bridge.CheckpointConfig(save=args.root, load=args.root, save_interval=1),
)
use_mithril(config, remote_every=4)
pretrain(config, forward_step, callbacks=[Crash()])
