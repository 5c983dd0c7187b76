"""What the Lightning adapter wraps and calls, and how it wraps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mithril_ckpt.integrations.framework_checks import Framework

LIGHTNING = Framework(
    "lightning",
    tested=("2.6", "2.6"),
    uses={
        "lightning.fabric.utilities.distributed": "DistributedSamplerWrapper",
        "lightning.fabric.utilities.distributed:_DatasetSamplerWrapper": "._sampler reset",
        "lightning.pytorch:LightningModule": """CHECKPOINT_HYPER_PARAMS_KEY CHECKPOINT_HYPER_PARAMS_NAME
            CHECKPOINT_HYPER_PARAMS_TYPE hparams on_load_checkpoint strict_loading""",
        "lightning.pytorch:Trainer": """._accelerator_connector ._checkpoint_connector ._logger_connector
            _run_stage ._signal_connector current_epoch early_stopping_callbacks .fit_loop global_step
            lightning_module model optimizers save_checkpoint .should_stop strategy training validating
            world_size""",
        "lightning.pytorch.callbacks:EarlyStopping": ".stopping_reason",
        "lightning.pytorch.callbacks:LearningRateFinder": "._early_exit",
        "lightning.pytorch.callbacks.early_stopping:EarlyStoppingReason": "NOT_STOPPED",
        "lightning.pytorch.loops:_EvaluationLoop": "._combined_loader on_iteration_done setup_data",
        "lightning.pytorch.loops:_FitLoop": """._combined_loader ._data_fetcher _load_combined_loader_states
            .epoch_loop on_iteration_done on_save_checkpoint""",
        "lightning.pytorch.loops:_TrainingEpochLoop": """_num_ready_batches_reached _should_accumulate advance
            .batch_progress on_iteration_done on_run_start reset run .val_loop""",
        "lightning.pytorch.loops.fetchers": "_DataFetcher",
        "lightning.pytorch.loops.fetchers:_DataLoaderIterDataFetcher": ".iterator_wrapper",
        "lightning.pytorch.loops.fetchers:_PrefetchDataFetcher": ".batches .done .fetched",
        "lightning.pytorch.loops.progress:_BatchProgress": ".current",
        "lightning.pytorch.loops.progress:_ProcessedTracker": "ready",
        "lightning.pytorch.plugins.environments:SLURMEnvironment": ".auto_requeue .requeue_signal",
        "lightning.pytorch.strategies:Strategy": """barrier launcher lightning_module_state_dict
            load_model_state_dict optimizer_state reduce_boolean_decision restore_checkpoint_after_setup""",
        "lightning.pytorch.strategies.launchers": "_MultiProcessingLauncher",
        "lightning.pytorch.strategies.launchers:_SubprocessScriptLauncher": ".procs",
        "lightning.pytorch.trainer.connectors.accelerator_connector:_AcceleratorConnector": """
            .cluster_environment""",
        "lightning.pytorch.trainer.call": "_call_lightning_module_hook",
        "lightning.pytorch.trainer.connectors.checkpoint_connector:_CheckpointConnector": """
            ._loaded_checkpoint dump_checkpoint restore_callbacks restore_datamodule
            _restore_modules_and_callbacks restore_training_state""",
        "lightning.pytorch.trainer.connectors.logger_connector:_LoggerConnector": "._callback_metrics",
        "lightning.pytorch.trainer.connectors.signal_connector": "_HandlersCompose",
        "lightning.pytorch.trainer.connectors.signal_connector:_SignalConnector": """
            _slurm_sigusr_handler_fn .received_sigterm register_signal_handlers""",
        "lightning.pytorch.utilities.exceptions": "SIGTERMException",
        "lightning.pytorch.utilities.model_helpers": "is_overridden",
        "lightning.pytorch.utilities:CombinedLoader": "flattened",
    },
)


@contextmanager
def replaced(owner: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Shadows a method on one instance."""
    fields = vars(owner)
    before = {name: fields[name]} if name in fields else {}
    fields[name] = method
    try:
        yield
    finally:
        del fields[name]
        fields.update(before)
