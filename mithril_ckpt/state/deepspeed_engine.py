"""Where a DeepSpeed engine keeps what its own `save_checkpoint` writes. DeepSpeed is never imported.

The engine's module is saved under the engine's key. All else goes under a top-level key of its own:

    "model"             the module's state_dict, whole under ZeRO-3 too
    "model.deepspeed"   optimizer (by parameter name, with the masters), scheduler, loss scale and counters
"""

import re
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module

from mithril_ckpt.errors import InvalidArgument, UnsupportedState, warn
from mithril_ckpt.format.tree import Path, show
from mithril_ckpt.state.flat_optimizer import FlatOptimizer, Row, Stretch
from mithril_ckpt.state.modules import ModuleSurvey
from mithril_ckpt.state.optimizers import unwrap
from mithril_ckpt.state.shards import Shards

OLDEST = [0, 20]
COUNTERS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")
SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")  # The rest is configuration.
# In place of the engine's optimizer under another key, where that has no state_dict that could be saved.
SAVED_WITH_ENGINE = ["object", "saved with its DeepSpeed engine"]
_ZERO_3 = "DeepSpeedZeroOptimizer_Stage3"
_UNFUSED = "FP16_UnfusedOptimizer"  # It has a master for each parameter.
# By the class that flattens each group: its lists of parameters, of flat weights, and of this rank's masters.
_FLATTENED = {
    "DeepSpeedZeroOptimizer": ("bit16_groups", "bit16_groups_flat", "single_partition_of_fp32_groups"),
    "BF16_Optimizer": ("bf16_groups", "bf16_groups_flat", "fp32_groups_flat_partition"),
    "FP16_Optimizer": ("fp16_groups", "fp16_groups_flat", "fp32_groups_flat"),
}
_KEPT = "_mithril_parts"


@cache
def _is_engine_class(kind: type) -> bool:
    return any(one.__module__ == "deepspeed.runtime.engine" for one in kind.__mro__)


def is_engine(value: object) -> bool:
    kind: Any = type(value)
    return isinstance(value, Module) and _is_engine_class(kind)


@dataclass
class WeightsOnly:
    """In a state, an engine's weights without its optimizer, scheduler or counters.

    A restore sets the engine's master weights to them, as `load_checkpoint(load_module_only=True)` does.

    >>> mc.load_into({"model": WeightsOnly(engine)}, "s3://bucket/pretrained")
    """

    engine: Any

    def __post_init__(self) -> None:
        if not is_engine(self.engine):
            raise InvalidArgument(
                f"WeightsOnly takes the engine from deepspeed.initialize, not a {type(self.engine).__name__}"
            )


def key_of_rest(path: Path) -> str:
    """The top-level key for all but the weights of the engine at `path`."""
    return "".join(f"{part[0] if isinstance(part, tuple) else part}." for part in path) + "deepspeed"


def optimizer_of(engine: Any) -> Any:
    """The torch optimizer inside, or None. It need not be the one that the engine was given."""
    return next(iter(unwrap(vars(engine).get("optimizer"))), None)


def is_partitioned(engine: Any) -> bool:
    return hasattr(next(engine.parameters(), None), "ds_tensor")


def lacks_whole_weights(engine: Any) -> bool:
    """Whether its module could not load its own state_dict."""
    return is_partitioned(engine) or bool(vars(engine).get("optimized_linear_base_weight_sharding"))


def refusal(path: Path, feature: str) -> UnsupportedState:
    return UnsupportedState(
        f"{show(path)} is a DeepSpeed engine with {feature}, which Mithril cannot save or restore; use the "
        "engine's own save_checkpoint"
    )


def unsupported(engine: Any, ranks: int | None = None) -> str | None:
    """What it has that `EngineParts` cannot describe, in words. `ranks` is how many save together."""
    release = getattr(sys.modules.get("deepspeed"), "__version__", "unknown")
    if [int(number) for number in re.findall(r"\d+", release)[:2]] < OLDEST:
        return f"the release {release} (the oldest that is supported is {OLDEST[0]}.{OLDEST[1]})"
    try:
        if ranks not in (None, dist.get_world_size()):
            return "ranks outside the Checkpointer's process_group"
        return _unsupported_feature(engine) or EngineParts.of(engine).fault()
    except AttributeError as error:
        return f"the release {release} ({error})"


def _unsupported_feature(engine: Any) -> str | None:
    wrapper, given, kinds = engine.optimizer, engine.basic_optimizer, type(engine).__mro__
    kind = next(one.__name__ for one in kinds if one.__module__.startswith("deepspeed."))
    known = (*_FLATTENED, _ZERO_3, _UNFUSED, "DeepSpeedZeRoOffload")
    wraps = wrapper is not None and wrapper is not given
    offloads = filter(None, (engine.zero_offload_optimizer(), engine.zero_offload_param()))
    is_split = engine.seq_dp_world_size != dist.get_world_size()
    features = {
        "an OptimizedLinear's base_weight_sharding": engine.optimized_linear_base_weight_sharding,
        "pipeline parallelism": engine.pipeline_parallelism,
        f"the class {kind}": kind != "DeepSpeedEngine",
        "MoE layers": engine.has_moe_layers,
        "tensor or model parallelism": engine.autotp_size() > 1 or is_split,
        "NVMe offload": any(one.device == "nvme" for one in offloads),
        f"the optimizer {type(wrapper).__name__}": wraps and type(wrapper).__name__ not in known,
        "an offload_optimizer ratio below 1": getattr(wrapper, "backup_optimizer", None) is not None,
        "states that offload_states() has moved away": getattr(wrapper, "offloaded_states", None),
        f"the optimizer {type(given).__name__}, which is not torch's": given is not None
        and not unwrap(given),
        "DeepCompile": engine.is_deepcompile_enabled(),
    }
    return next((name for name, has in features.items() if has), None)


class EngineParts:
    """One engine's tensors, by parameter name. It is kept on the engine until any of them moves."""

    def __init__(self, engine: Any) -> None:
        self._wrapper = wrapper = engine.optimizer
        kind, self.group = type(wrapper).__name__, engine.seq_data_parallel_group
        self.real = optimizer_of(engine)
        self.names = ModuleSurvey(engine.module).parameter_names
        self.flat: FlatOptimizer | None = None
        self.masters: list[tuple[Any, torch.Tensor]] = []  # Each with its parameter, unless they are flat.
        rows: list[Row] = []
        if kind == _ZERO_3:
            rows = list(map(self._sub_group, range(len(wrapper.fp16_groups))))
        elif kind in _FLATTENED:
            groups = zip(*(getattr(wrapper, name) for name in _FLATTENED[kind]), strict=True)
            rows = [self._flat_group(number, *group) for number, group in enumerate(groups)]
        elif kind == _UNFUSED:
            for pair in zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True):
                self.masters += zip(*pair, strict=True)
        if rows:
            everyone = tuple(range(dist.get_world_size())) if kind == "FP16_Optimizer" else None
            self.flat = FlatOptimizer(self.real, rows, everyone)
        # The parameters that training writes by way of a master.
        self.copied = [one.parameter for row in rows for one in row.stretches] + [p for p, _ in self.masters]
        stepped = set(map(id, self.copied))
        self._partitioned = [one for one in engine.module.parameters() if hasattr(one, "ds_tensor")]
        self.partitions = {id(one): self._partition(one, id(one) in stepped) for one in self._partitioned}
        self._has_strays = not stepped <= self.names.keys()
        self._has_experts = not all(getattr(one, "allreduce", True) for one in engine.module.parameters())
        self._is_quantized = any(hasattr(one.ds_tensor, "ds_quant_scale") for one in self._partitioned)
        self._seen = self._signature(engine)

    @staticmethod
    def of(engine: Any) -> "EngineParts":
        parts: EngineParts | None = vars(engine).get(_KEPT)
        if parts is None or parts._seen != parts._signature(engine):
            parts = vars(engine)[_KEPT] = EngineParts(engine)
        return parts

    def _signature(self, engine: Any) -> object:
        rows = self.flat.rows if self.flat else ()
        tensors = [one.ds_tensor for one in self._partitioned] + [row.master for row in rows]
        return id(engine.module), id(engine.optimizer), list(map(torch.Tensor.data_ptr, tensors))

    def fault(self) -> str | None:
        if self._has_strays:
            return "an optimizer that steps parameters outside its module"
        if self._has_experts:
            return "parameters that are marked as experts' by allreduce=False"
        if self._is_quantized:
            return "zero_quantized_nontrainable_weights"
        if self.flat and any(group.get("use_muon") for group in self.real.param_groups):
            return "the optimizer Muon"
        if self.flat and _quantizes_state(self.real):
            return f"the optimizer {type(self.real).__name__}, whose state is quantized"
        if self.flat and len(self.flat.names) != len(self.real.param_groups):
            return "a parameter group that was added after deepspeed.initialize"
        if key := self.flat and self.flat.odd_state():
            return f"the optimizer {type(self.real).__name__}, whose {key!r} cannot be split by parameter"
        return None

    def saves_itself(self, optimizer: Any) -> bool:
        """Whether the engine's optimizer, or a wrapper of it, can be saved under a key of its own."""
        return not self.partitions and (optimizer is self.real or not hasattr(self._wrapper, "loss_scaler"))

    def weights(self, parameters: list[Any]) -> dict[str, Any]:
        return {self.names[id(one)]: self.partitions.get(id(one), one) for one in parameters}

    def loss_scaler(self) -> Any:
        """None unless its scale changes."""
        attributes = getattr(self._wrapper, "__dict__", {})
        scaler = attributes.get("loss_scaler") or attributes.get("loss_scale_config")
        is_dynamic = getattr(scaler, "dynamic", False) or getattr(scaler, "dynamic_loss_scale", False)
        return scaler if is_dynamic else None

    def _flat_group(self, number: int, parameters: list[Any], weights: Any, master: Any) -> Row:
        """The parameters are views of `weights`, which is cut into one equal row for each rank, or none."""
        size, stretches = len(master), []
        first = 0 if size == len(weights) else size * dist.get_rank(self.group)
        for one in parameters:
            at = one.storage_offset() - weights.storage_offset() - first
            span = slice(*(min(max(end, 0), size) for end in (at, at + one.numel())))
            stretches.append(Stretch(self.names.get(id(one), ""), one, one.shape, max(-at, 0), span))
        return Row(master, number, stretches)

    def _sub_group(self, number: int) -> Row:
        """Each parameter is cut into one equal partition for each rank, and a row has one of each."""
        wrapper, at, stretches = self._wrapper, 0, []
        for one in wrapper.fp16_groups[number]:
            span = slice(at, at := at + one.partition_numel())
            stretches.append(Stretch(self.names.get(id(one), ""), one, one.ds_shape, _start_of(one), span))
        master = wrapper.fp32_partitioned_groups_flat[number]
        is_weights = number in wrapper.aliased_fp32_sub_groups
        return Row(master, wrapper.sub_group_to_group_id[number], stretches, is_weights)

    def _partition(self, parameter: Any, is_stepped: bool) -> Shards:
        own, real = parameter.ds_tensor, self.real if is_stepped else None
        return Shards(parameter.ds_shape, own.dtype, stepped_by=real).add_flat(own, _start_of(parameter))


def _quantizes_state(optimizer: Any) -> bool:
    """As bitsandbytes' and torchao's say of themselves. They have no state to look at before a step."""
    bits = getattr(getattr(optimizer, "args", None), "optim_bits", 32)
    return bits in (4, 8) or bool(re.search(r"[48]bit|fp8", type(optimizer).__name__, re.IGNORECASE))


def _start_of(parameter: Any) -> int:
    return int(parameter.partition_numel() * dist.get_rank(parameter.ds_process_group))


def helpers_of(engine: Any) -> dict[str, Any]:
    """The objects with a `state_dict` that the engine drives."""
    has_curriculum = engine.training_dataloader is not None and engine.curriculum_learning_enabled()
    found = {
        "scheduler": engine.lr_scheduler,
        "grad_scaler": engine.torch_autocast_z0_gradscaler
        or getattr(engine.optimizer, "torch_autocast_gradscaler", None),
        "random_ltd": engine.random_ltd_scheduler if engine.random_ltd_enabled() else None,
        "data_sampler": engine.training_dataloader.data_sampler if has_curriculum else None,
    }
    return {name: one for name, one in found.items() if hasattr(one, "state_dict")}


def numbers_of(engine: Any, path: Path, *, has_gradients: bool) -> dict[str, Any]:
    """`has_gradients` says that the state has a `Gradients`, which finds none under ZeRO."""
    numbers = {name: getattr(engine, name) for name in COUNTERS}
    numbers["gradient_accumulation_steps"] = engine.gradient_accumulation_steps()
    if scaler := EngineParts.of(engine).loss_scaler():
        numbers |= {name: getattr(scaler, name) for name in SCALE}
    if is_accumulating(engine) and (engine.zero_optimization() or not has_gradients):
        numbers["lost_gradients"] = True
        warn(
            f"{show(path)} is in the middle of an accumulation, and its gradients are not saved. For an "
            "exact resume, save after the engine.step() that steps the optimizer."
        )
    return numbers


def is_accumulating(engine: Any) -> bool:
    """Whether backward passes have run since its optimizer last stepped."""
    if not engine.managed_gradient_accumulation():
        return bool(engine._unmanaged_backward_count)
    if engine._is_gradient_accumulation_boundary is not None:  # The loop says where, as Accelerate's does.
        return not engine._is_gradient_accumulation_boundary
    return bool(engine.micro_steps % engine.gradient_accumulation_steps())
