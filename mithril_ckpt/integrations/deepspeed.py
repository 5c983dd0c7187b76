"""DeepSpeed's engine goes into a state as it is, `{"model": engine}`. These are for what goes beyond that."""

from typing import Any

from mithril_ckpt.errors import InvalidArgument
from mithril_ckpt.integrations.framework_checks import Framework
from mithril_ckpt.state import deepspeed_engine as engines
from mithril_ckpt.state.deepspeed_engine import WeightsOnly

__all__ = ["WeightsOnly", "check"]

_DEEPSPEED = Framework(
    "deepspeed",
    tested=("0.20", "0.20"),
    uses={
        "deepspeed.runtime.engine:DeepSpeedEngine": """
            .basic_optimizer .global_samples .global_steps .lr_scheduler .micro_steps .skipped_steps
            .seq_data_parallel_group ._is_gradient_accumulation_boundary ._unmanaged_backward_count
            .optimized_linear_base_weight_sharding
            empty_partition_cache gradient_accumulation_steps managed_gradient_accumulation""",
        "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer": """
            .bit16_groups .bit16_groups_flat .loss_scaler .single_partition_of_fp32_groups
            _relink_hp_params_optimizer_state""",
        "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3": """
            .aliased_fp32_sub_groups .fp16_groups .fp32_partitioned_groups_flat .loss_scaler
            .sub_group_to_group_id""",
        "deepspeed.runtime.fp16.loss_scaler:DynamicLossScaler": """
            .cur_hysteresis .cur_iter .cur_scale .dynamic .last_overflow_iter""",
    },
)


def check(engine: Any = None) -> None:
    """Raise `InvalidArgument` unless this release of DeepSpeed, and `engine` if given, can resume exactly.

    A save refuses or warns by itself. This finds out before training, and warns of an untested release.
    """
    _DEEPSPEED.check()
    if engine is None:
        return
    if not engines.is_engine(engine):
        raise InvalidArgument(
            f"check takes the engine from deepspeed.initialize, not a {type(engine).__name__}"
        )
    if feature := engines.unsupported(engine):
        raise InvalidArgument(
            f"Mithril cannot resume a DeepSpeed engine with {feature}; use the engine's own save_checkpoint"
        )
