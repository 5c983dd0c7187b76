"""What Megatron-Bridge needs on CPUs, beyond Megatron-Core's stand-ins. None touches a checkpoint's code.

Import this before Bridge, and call `install()` in each rank.
"""

import builtins
import functools
import importlib
import sys
from collections import defaultdict
from unittest import mock

import torch

from tests.stacks.megatron import stand_ins as core


class Absent(type):
    """Stands in for a module that Bridge imports and the tests never call. Its members are empty classes."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(name, (torch.nn.Module,), {})


def import_without_transformer_engine():
    """Two of Bridge's modules import it outright. All other code must see that it is missing."""
    real = builtins.__import__

    def importing(name, globals=None, *args, **kwargs):
        importer = (globals or {}).get("__name__", "")
        if name.startswith("transformer_engine") and importer.endswith(("lora_layers", "muse_glimmer")):
            return Absent(name, (), {})
        return real(name, globals, *args, **kwargs)

    # This model's classes derive from Transformer Engine's.
    sys.modules["megatron.bridge.models.beam.modeling_beam"] = Absent("modeling_beam", (), {})
    with mock.patch.object(builtins, "__import__", importing):
        importlib.import_module("megatron.bridge.training.pretrain")
    # Bridge's PEFT code takes Megatron-Core's placeholders for the real classes.
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.bridge.peft.") and hasattr(module, "HAVE_TE"):
            module.HAVE_TE = False


def start_without_a_gpu():
    """Bridge wants to see a GPU, warms up fused kernels, and runs a Makefile that the wheel lacks."""
    from megatron.bridge.training import initialize, setup

    setup.initialize_megatron = functools.partial(initialize.initialize_megatron, allow_no_cuda=True)
    setup.set_jit_fusion_options = initialize.compile_helpers = lambda *args: None
    torch.cuda.device_count = lambda: 1
    torch.cuda.memory_stats = lambda *args: defaultdict(int)


@functools.cache
def install():
    if not torch.cuda.is_available():
        core.install()
        start_without_a_gpu()


if not torch.cuda.is_available():
    import_without_transformer_engine()
