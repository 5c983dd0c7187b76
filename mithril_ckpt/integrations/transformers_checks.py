"""What MithrilTrainer needs of Transformers and Accelerate, and the settings that it refuses."""

from typing import Any

from mithril_ckpt.errors import InvalidArgument
from mithril_ckpt.integrations import deepspeed
from mithril_ckpt.integrations.framework_checks import Framework
from mithril_ckpt.integrations.frozen_base_option import FrozenBaseOption, refuse_under_zero_3
from mithril_ckpt.integrations.loader_workers import LOADERS
from mithril_ckpt.integrations.worker_generators import ITERATORS

_TRANSFORMERS = Framework(
    "transformers",
    tested=("5.27", "5.27"),
    uses={
        "transformers:EarlyStoppingCallback": ".early_stopping_patience .early_stopping_patience_counter",
        "transformers:Trainer": """._eval_dataloaders .accelerator add_callback .args .callback_handler
            .control .eval_dataset get_batch_samples get_eval_dataloader .is_deepspeed_enabled
            .is_fsdp_xla_enabled is_world_process_zero .lr_scheduler .model .model_wrapped .optimizer
            .processing_class .state store_flos ._globalstep_last_logged ._total_loss_scalar ._tr_loss
            ._train_batch_size""",
        "transformers:TrainerControl": "should_epoch_stop should_save should_training_stop",
        "transformers:TrainerState": """best_global_step best_metric epoch global_step is_world_process_zero
            .log_history max_steps stateful_callbacks""",
        "transformers:TrainingArguments": """device eval_strategy greater_is_better load_best_model_at_end
            gradient_accumulation_steps ignore_data_skip metric_for_best_model world_size""",
        "transformers.trainer": "TRAINER_STATE_NAME",
        "transformers.trainer_callback": "ExportableState",
        "transformers.trainer_callback:CallbackHandler": ".callbacks pop_callback .train_dataloader",
    },
)
_ACCELERATE = Framework(
    "accelerate",
    tested=("1.16", "1.16"),
    uses={
        "accelerate:Accelerator": "free_memory reduce .scaler .state",
        "accelerate.data_loader:DataLoaderAdapter": """.base_dataloader load_state_dict state_dict
            .use_stateful_dataloader""",
        "accelerate.state:AcceleratorState": "deepspeed_plugin .fsdp_plugin",
        "accelerate.utils:DeepSpeedPlugin": "zero_stage",
        "accelerate.utils:FullyShardedDataParallelPlugin": "fsdp_version",
    },
)


def check_releases(*subclasses: type) -> None:
    _TRANSFORMERS.check(*subclasses)
    for framework in (_ACCELERATE, LOADERS, ITERATORS):
        framework.check()


def check_settings(trainer: Any, frozen_base: FrozenBaseOption) -> None:
    state = trainer.accelerator.state
    plugin = getattr(state, "fsdp_plugin", None)
    if trainer.is_fsdp_xla_enabled or (plugin and plugin.fsdp_version == 1):
        raise InvalidArgument(
            "MithrilTrainer cannot read the shards of FSDP1 or XLA. Use FSDP2 or DeepSpeed."
        )
    if trainer.is_deepspeed_enabled:
        deepspeed.check()
        if state.deepspeed_plugin.zero_stage == 3:
            refuse_under_zero_3(frozen_base)
