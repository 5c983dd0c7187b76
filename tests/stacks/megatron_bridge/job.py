"""A tiny GPT in Bridge's own `pretrain` loop, on mock data. It has no Mithril in it."""

import torch
from megatron.bridge.models.gpt_provider import GPTModelProvider, local_layer_spec
from megatron.bridge.training import config as bridge
from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset

LENGTH = 16
MockGPTLowLevelDataset.size = 300  # Documents. By default each launch shuffles millions of samples.


def tiny_gpt(steps, model=(), **checkpoint):
    shape = {"num_layers": 2, "hidden_size": 40, "num_attention_heads": 4, **dict(model)}
    return bridge.ConfigContainer(
        model=GPTModelProvider(
            **shape,
            seq_length=LENGTH,
            transformer_layer_spec=local_layer_spec,
            transformer_impl="local",
            gradient_accumulation_fusion=False,
            masked_softmax_fusion=False,
            persist_layer_norm=False,
            cross_entropy_loss_fusion=False,
        ),
        mixed_precision="bf16_mixed",
        train=bridge.TrainingConfig(train_iters=steps, micro_batch_size=1, global_batch_size=4),
        validation=bridge.ValidationConfig(eval_iters=0, eval_interval=1000),
        optimizer=bridge.OptimizerConfig(lr=0.01, min_lr=0.001, use_distributed_optimizer=True),
        scheduler=bridge.SchedulerConfig(
            lr_decay_style="cosine", lr_warmup_iters=1, start_weight_decay=0.1, end_weight_decay=0.1
        ),
        ddp=bridge.DistributedDataParallelConfig(use_distributed_optimizer=True),
        dataset=bridge.MockGPTDatasetConfig(
            seq_length=LENGTH,
            random_seed=1,
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
            dataloader_type="single",
            num_workers=0,
            persistent_workers=False,
            pin_memory=False,
        ),
        tokenizer=bridge.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=127),
        logger=bridge.LoggerConfig(log_interval=1),
        dist=bridge.DistributedInitConfig(
            distributed_backend="nccl" if torch.cuda.is_available() else "gloo"
        ),
        checkpoint=bridge.CheckpointConfig(**checkpoint),
    )
