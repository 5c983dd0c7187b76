"""Runs of small Transformers models, which test_hf_export.py starts in other processes."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

import mithril_ckpt as mc


def save_wrapped(root, base):
    """The model in `base`, twice."""
    dist.init_process_group("gloo")
    copied, sharded = (AutoModelForCausalLM.from_pretrained(base) for _ in range(2))
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    with mc.Checkpointer(root) as ckpt:
        ckpt.save(1, {"ddp": torch.compile(DistributedDataParallel(copied)), "fsdp": sharded})
    return {}
