"""Tiny random Transformers models, and what test_hf_import.py runs on several ranks."""

import os

import pytest
import torch
import transformers as hf
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import mithril_ckpt as mc
from mithril_ckpt.integrations.transformers import MithrilTrainer

IS_LONG = os.environ.get("MITHRIL_LONG") == "1"
TOKENS = {"vocab_size": 32, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


def long_only(*values):
    """A slow repeat of a test."""
    return pytest.param(
        *values, marks=[pytest.mark.long, pytest.mark.skipif(not IS_LONG, reason="slow: set MITHRIL_LONG=1")]
    )


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=8, **TOKENS))


def t5():
    config = hf.T5Config(vocab_size=32, d_model=16, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    return hf.T5ForConditionalGeneration(config)


def bert():
    return hf.BertForPreTraining(hf.BertConfig(**TOKENS, **LAYERS))


def qwen3_moe(**sizes):
    """Over ten experts, so that their order as text is not their order."""
    experts = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    config = hf.Qwen3MoeConfig(num_key_value_heads=1, **TOKENS | LAYERS | experts | sizes)
    return hf.Qwen3MoeForCausalLM(config)


def load_sharded(me, root):
    model, mesh = qwen3_moe(), init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    with mc.Checkpointer(root) as ckpt:
        ckpt.restore({"model": model})
    return {key: value.full_tensor().numpy() for key, value in model.state_dict().items()}


def _labelled(rows):
    return dict.fromkeys(("input_ids", "labels"), torch.stack(rows))


def train(me, out, *, root=None, resume=None, make=gpt2, scaler=False, keywords=None, **arguments):
    """Ten steps with dropout, four to an epoch. With a `root`, under MithrilTrainer."""
    hf.set_seed(0)
    model, world = make(), int(os.environ.get("WORLD_SIZE", 1))
    rows = list(torch.randint(32, (16 * world, 8)))
    args = hf.TrainingArguments(
        str(out),
        use_cpu=True,
        ddp_backend="gloo" if world > 1 else None,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=10,
        learning_rate=0.01,
        weight_decay=0.1,
        max_grad_norm=0.0,
        save_steps=1,
        seed=1,
        disable_tqdm=True,
        remove_unused_columns=False,
        report_to=[],
        **arguments,
    )

    def run(kind, **more):
        trainer = kind(model, args, train_dataset=rows, data_collator=_labelled, **more)
        if scaler:  # Accelerate makes one only on a GPU.
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        torch.manual_seed(args.process_index)
        trainer.train(resume and str(resume))
        weights = {key: value.numpy().tobytes() for key, value in model.state_dict().items()}
        scale = scaler and trainer.accelerator.scaler.state_dict()
        return {"weights": weights, "scale": scale, "sched": trainer.lr_scheduler.state_dict()}

    if root is None:
        return run(hf.Trainer)
    with mc.Checkpointer(root) as ckpt:
        return run(MithrilTrainer, checkpointer=ckpt, **keywords or {})


def moe_with_dropout():
    return qwen3_moe(attention_dropout=0.1, experts_implementation="eager")


def name_ranks(me):
    """As a launcher does, for Accelerate."""
    rank, world = str(torch.distributed.get_rank()), str(torch.distributed.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=world, LOCAL_WORLD_SIZE=world)
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
