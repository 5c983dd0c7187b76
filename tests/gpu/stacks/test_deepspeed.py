"""ZeRO on a card, with DeepSpeed's own FusedAdam and overlapped saves. This has not been run yet."""

import os

import pytest
import torch
import torch.distributed as dist

import mithril_ckpt as mc
from tests.gpu.card import needs

pytestmark = needs("deepspeed")


def _engine(stage, seed):
    import deepspeed

    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(64, 255), torch.nn.GELU(), torch.nn.Linear(255, 64))
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1 << 20},
    }
    return deepspeed.initialize(model=model, config=config)[0]


def _train(engine):
    batch = torch.randn(4, 64, device=engine.device, dtype=torch.bfloat16)
    loss = (engine(batch) - batch).float().square().mean()
    engine.backward(loss)
    engine.step()
    return loss.item()


def _check(me, stage, root):
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    alone = _engine(stage, 0)
    losses = [_train(alone) for _ in range(8)]
    for seed, steps in (0, range(4)), (1, range(4, 8)):
        state = {"model": _engine(stage, seed), "rng": mc.RNG()}
        with mc.Checkpointer(root, overlap=True) as ckpt:
            ckpt.restore(state)
            for step in steps:
                assert _train(state["model"]) == losses[step]
                ckpt.save(step, state)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_zero_resumes_exactly(launch, tmp_path, stage):
    launch.process(NCCL_SOCKET_IFNAME="lo").call(_check, stage, tmp_path)
