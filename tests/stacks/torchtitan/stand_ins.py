"""What torchtitan needs in order to train on a CPU, without a network. Import this before its trainer.

None of it touches a checkpoint.
"""

import inspect
import json
import random
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import torch
import torchtitan
from torch.distributed import pipelining
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining import ScheduleInterleaved1F1B as Interleaved
from torch.nn.functional import scaled_dot_product_attention
from torchtitan.tools import utils

IS_0_3 = torchtitan.__version__.startswith("0.3")


class CpuAsDevice:
    """Stands in for `torch.cuda`, which torchtitan asks for memory statistics."""

    def get_device_name(self, device=None):
        return "CPU"

    def get_device_properties(self, device=None):
        return SimpleNamespace(total_memory=1 << 30)

    def memory_stats(self, device=None):
        return {}

    def reset_peak_memory_stats(self):
        pass

    empty_cache = reset_peak_memory_stats

    def current_device(self):
        return 0

    def __getattr__(self, name):
        return getattr(torch.cpu, name)


def _sum_gradients(module, factor):
    """Gloo has no premultiplied sum."""
    _set_factor(module, factor)
    module.set_force_sum_reduction_for_comms(True)


def _step_of_torch_2_14(schedule, *, arg_mbs, kwarg_mbs, target_mbs, **options):
    """It takes microbatches, where 2.13's splits a whole batch itself."""
    schedule._split_inputs = lambda *_: (arg_mbs or [()] * len(kwarg_mbs), kwarg_mbs)
    return _step(schedule, target=target_mbs and torch.cat(target_mbs), **options)


def _step_of_torch_2_15(schedule, *, loss_kwarg_mbs, finalize_gradients, **options):
    """It takes the loss's keywords for each microbatch."""
    assert finalize_gradients
    compute = partial(type(schedule)._maybe_compute_loss, schedule)
    schedule._maybe_compute_loss = lambda *args: compute(*args[:4], loss_kwarg_mbs[args[3]])
    return _step(schedule, loss_kwargs=loss_kwarg_mbs[0], **options)


def _init_of_torch_2_15(schedule, stages, **options):
    """It has more settings for overlap, which are dropped here."""
    _init(schedule, stages, **{k: v for k, v in options.items() if k in inspect.signature(_init).parameters})


def _policy_of_torch_2_15(*, param_dtype_override_fn, **settings):
    assert param_dtype_override_fn is None
    return torch.distributed.fsdp.MixedPrecisionPolicy(**settings)


_set_factor, _init, _step = FSDPModule.set_gradient_divide_factor, Interleaved.__init__, Interleaved.step
if not torch.cuda.is_available():
    utils.device_type, utils.device_module = "cpu", CpuAsDevice()
    utils.get_local_device = lambda: torch.device("cpu")
    FSDPModule.set_gradient_divide_factor = _sum_gradients
# Each release of torchtitan is written for a newer torch than its tests here have.
if IS_0_3 and torch.__version__ < "2.14":
    torch.distributed.set_timeout = torch.distributed.distributed_c10d._set_pg_timeout
    Interleaved.step = _step_of_torch_2_14
if not IS_0_3 and torch.__version__ < "2.15":
    pipelining.PipelineStageInfo = pipelining.analyze_pipeline_activation_liveness = object  # Only imported.
    Interleaved.__init__, Interleaved.step = _init_of_torch_2_15, _step_of_torch_2_15
    import_module("torchtitan.distributed.fsdp").MixedPrecisionPolicy = _policy_of_torch_2_15
    import_module("torchtitan.distributed.utils").dist_config = SimpleNamespace(pipeline_per_edge_p2p=False)


def _sdpa(self, q_THK, k_THK, v_THV, *, scale=None, enable_gqa=False, **_):
    heads = (one.transpose(0, 1) for one in (q_THK, k_THK, v_THV))
    attended = scaled_dot_product_attention(*heads, is_causal=True, scale=scale, enable_gqa=enable_gqa)
    return attended.transpose(0, 1)


def use_sdpa(model):
    """SDPA in place of FlexAttention, which has no backward pass on a CPU. Nothing is compiled."""
    from torchtitan.models.common import attention

    if IS_0_3:
        for layer in model.layers:
            layer.attention.inner_attention = attention.ScaledDotProductAttention.Config()
    else:
        attention.FlexInnerAttention.forward = _sdpa
        attention.FlexInnerAttention.Config.build_attention_metadata = lambda *args, **kwargs: None
        model.local_compile_regions = []


def write_assets(folder):
    """A tokenizer and a data set where torchtitan's debug configs look for them, below `folder`."""
    words, draw = [f"w{number}" for number in range(200)], random.Random(0)
    vocabulary = {word: number for number, word in enumerate(["<s>", "</s>", *words])}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"},
    }
    texts = [" ".join(draw.choices(words, k=draw.randint(5, 40))) for _ in range(300)]
    files = {
        "tokenizer/tokenizer.json": json.dumps(tokenizer),
        "tokenizer/tokenizer_config.json": json.dumps({"bos_token": "<s>", "eos_token": "</s>"}),
        "c4_test/data.json": "\n".join(json.dumps({"text": text}) for text in texts),
    }
    for name, text in files.items():
        path = folder / "tests/assets" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
