"""Megatron-Core on a real device, with none of the stand-ins. It has not been run yet."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import mithril_ckpt as mc
from tests.gpu.card import needs
from tests.support.sameness import assert_same

pytestmark = needs("megatron-core", "transformer-engine")


@pytest.fixture
def one_rank():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    from megatron.core import parallel_state

    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


@pytest.mark.parametrize("sharding", [None, "dp_reshardable", "fully_reshardable"])
def test_an_overlapped_save_comes_back_bit_for_bit(one_rank, tmp_path, sharding):
    from tests.stacks.megatron import calls
    from tests.stacks.megatron.gpt import Setup

    me, setup = SimpleNamespace(), Setup(sharding=sharding, hidden=512)
    with mc.Checkpointer(tmp_path, overlap=True) as me.ckpt:
        calls.build(me, setup)
        calls.train(me, 2)
        saved = me.gpt.tensors()
        calls.save(me)
        calls.train(me, 1)
        calls.build(me, replace(setup, seed=2))
        assert calls.resume(me).bytes_by_tier["memory"]
    assert_same(me.gpt.tensors(), saved)


def test_fp8_weights_and_extra_state_come_back(one_rank, tmp_path):
    import transformer_engine.pytorch as te
    from megatron.core import parallel_state
    from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

    from mithril_ckpt.integrations import megatron

    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this machine has a GPU without FP8")
    parallel_state.initialize_model_parallel()
    with te.fp8_model_init():
        saved, fresh = (te.Linear(64, 64, params_dtype=torch.bfloat16) for _ in range(2))
    with te.fp8_autocast():
        saved(torch.randn(32, 64, dtype=torch.bfloat16, device="cuda")).sum().backward()

    def sharded(layer):
        return make_sharded_tensors_for_checkpoint(layer.state_dict(keep_vars=True), "")

    with mc.Checkpointer(tmp_path) as ckpt:
        megatron.save(ckpt, 1, state := sharded(saved))
        loaded = megatron.load(ckpt, sharded(fresh))
    assert_same(loaded["weight"].cpu(), saved.weight.dequantize().cpu())
    assert_same(loaded["_extra_state"].cpu(), state["_extra_state"].data.cpu())
    fresh.load_state_dict(loaded)
