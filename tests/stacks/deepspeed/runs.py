"""What the ranks of the engine's tests run. Each function takes the rank's namespace first."""

import copy
import logging
from contextlib import suppress

import torch
import torch.distributed as dist
from torch import nn

import mithril_ckpt as mc
from tests.stacks.deepspeed.stand_ins import SMALL_BUCKETS, fused_adam_double, use_cpu

PRECISIONS = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    # It overflows at first, and later each time that the scale has grown.
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 17, "loss_scale_window": 2, "hysteresis": 2}},
}
WARM_UP = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.02, "warmup_num_steps": 30}}


class Model(nn.Module):
    """With sizes that no number of ranks divides, a tie, a frozen layer, a scalar and a buffer."""

    def __init__(self, seed, width=13):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.frozen = nn.Embedding(23, 7), nn.Linear(7, 7).requires_grad_(False)
        self.up, self.down, self.head = nn.Linear(7, width), nn.Linear(width, 7), nn.Linear(7, 23)
        self.head.weight, self.gain = self.embed.weight, nn.Parameter(torch.tensor(0.5 + seed))
        self.register_buffer("passes", torch.zeros((), dtype=torch.int64))

    def forward(self, tokens):
        self.passes += 1
        hidden = nn.functional.dropout(self.frozen(self.embed(tokens)), 0.1, self.training)
        logits = self.head(self.down(self.up(hidden).tanh()) * self.gain)
        return nn.functional.cross_entropy(logits.float(), tokens.roll(1))


def engine_for(stage, precision="bf16", *, seed=0, lr=0.01, kind="AdamW", width=13, zero=(), **config):
    deepspeed = use_cpu()
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    model = Model(seed, width)
    groups = [
        {"params": [one for one in model.parameters() if (one.ndim > 1) == is_matrix]} for is_matrix in (1, 0)
    ]
    groups[1]["weight_decay"] = 0.0
    optimizer = kind and (fused_adam_double() if kind == "FusedAdamDouble" else getattr(torch.optim, kind))(
        groups, lr=lr
    )
    stage_3 = {"sub_group_size": 60, "stage3_param_persistence_threshold": 30} if stage == 3 else {}
    whole = {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_clipping": 1.0 if stage else 0.0,  # Without ZeRO, DeepSpeed cannot clip a scalar.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": stage, **SMALL_BUCKETS, **stage_3, **dict(zero)},
    }
    scheduler = None
    if optimizer and "scheduler" not in config:
        scheduler = lambda real: torch.optim.lr_scheduler.ExponentialLR(real, 0.9)  # noqa: E731
    whole = copy.deepcopy(whole | PRECISIONS[precision] | config)
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=whole)[0]


def build(me, *args, **kwargs):
    me.engine = engine_for(*args, **kwargs)
    me.state = {"model": me.engine, "rng": mc.RNG()}
    torch.manual_seed(dist.get_rank())


def train(me, steps, passes=None):
    losses = []
    for _ in range(passes or steps * me.engine.gradient_accumulation_steps()):
        loss = me.engine(torch.randint(23, (8,)))
        me.engine.backward(loss)
        me.engine.step()
        losses.append(loss.item())
    return losses


def open_run(me, root, **options):
    close(me)
    me.ckpt = mc.Checkpointer(root, **options)


def leave_open(me):
    me.__dict__.setdefault("left_open", []).append(vars(me).pop("ckpt"))


def evaluate(me, expression):
    return eval(expression, {"engine": me.engine})


def save(me, step, wait=True):
    handle = me.ckpt.save(step, me.state)
    if wait:
        handle.wait("memory")


def restore(me, *args, **options):
    return me.ckpt.restore(me.state, *args, **options)


def close(me):
    if ckpt := vars(me).pop("ckpt", None):
        ckpt.close()


def weights(me):
    """Whole, by DeepSpeed's own means."""
    module = me.engine.module
    with use_cpu().zero.GatheredParameters(list(module.parameters())):
        return {key: value.clone() for key, value in module.state_dict().items()}


def contents(me):
    """All that training has changed, whole, by DeepSpeed's own means."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    engine = me.engine
    real = getattr(engine.optimizer, "optimizer", engine.optimizer)
    found = {
        "weights": weights(me),
        "groups": [{k: g[k] for k in sorted(g) if k != "params"} for g in real.param_groups],
    }
    found["counters"] = [engine.global_steps, engine.skipped_steps, engine.lr_scheduler.state_dict()]
    trained = {name: one for name, one in engine.module.named_parameters() if one.requires_grad}
    if not engine.zero_optimization():
        found["optimizer"] = [
            (one.detach(), real.state.get(one)) for g in real.param_groups for one in g["params"]
        ]
        return copy.deepcopy(found)
    getattr(
        engine.optimizer, "_relink_hp_params_optimizer_state", lambda: None
    )()  # It links only the first group.
    found["masters"] = {name: safe_get_full_fp32_param(one) for name, one in trained.items()}
    for key in ("exp_avg", "exp_avg_sq") if any(real.state.values()) and "betas" in real.defaults else ():
        for name, one in trained.items():
            with suppress(KeyError):  # Its sub-group has no state.
                found.setdefault(key, {})[name] = safe_get_full_optimizer_state(one, key)
    return copy.deepcopy(found)
