"""What Megatron-Bridge's configuration means for a Checkpointer, and which of its options are refused."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

from megatron.bridge.training.gtp import is_gtp_remat_active

from mithril_ckpt.checkpointer import Checkpointer
from mithril_ckpt.errors import InvalidArgument

_LOCAL_STEPS_KEPT = 3
_NOT_OPTIONS = {
    "root": "the root is checkpoint.save",
    "process_group": "all of Bridge's ranks save together",
    "keep_best": "Bridge gives a checkpoint manager no metrics",
}


def check_options(options: Mapping[str, Any]) -> None:
    for name in options:
        if name in _NOT_OPTIONS or name not in signature(Checkpointer).parameters:
            reason = _NOT_OPTIONS.get(name, "the Checkpointer has no such option")
            raise InvalidArgument(f"use_mithril does not take {name}: {reason}")


def check_checkpoint(config: Any) -> None:
    """Of a `CheckpointConfig`."""
    for name, is_refused, cure in (
        ("ckpt_format", config.ckpt_format != "torch_dist", "Use 'torch_dist'."),
        (
            "also_save_hf_checkpoint",
            config.also_save_hf_checkpoint,
            "Export from an on_train_end callback, with AutoBridge.save_hf_pretrained.",
        ),
        (
            "non_persistent_ckpt_type",
            config.non_persistent_ckpt_type == "global",
            "Use 'local', and remote_every to say which steps go to the root.",
        ),
        ("most_recent_k", config.most_recent_k == 0, "Keep at least one step, or all with -1."),
        ("dist_ckpt_strictness", config.dist_ckpt_strictness == "raise_all", "Use 'raise_unexpected'."),
    ):
        if is_refused:
            raise InvalidArgument(
                f"Mithril does not support checkpoint.{name}={getattr(config, name)!r}. {cure}"
            )


def check_run(config: Any) -> None:
    """Of a `ConfigContainer`."""
    for name, is_used in {
        "dist.use_torch_fsdp2": config.dist.use_torch_fsdp2,
        "model.restore_modelopt_state": getattr(config.model, "restore_modelopt_state", False),
        "model.megatron_mimo_parallelism_config": hasattr(config.model, "megatron_mimo_parallelism_config"),
        "model.gtp_weight_remat_size above 1": is_gtp_remat_active(config.model),
    }.items():
        if is_used:
            raise InvalidArgument(f"Mithril does not support {name}. Use Bridge's own manager for this run.")


def options_for(config: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """For the Checkpointer: those `given`, over those that do what a `CheckpointConfig` asks for."""
    options: dict[str, Any] = {"keep": None if config.most_recent_k in (None, -1) else config.most_recent_k}
    if config.save_retain_interval:
        options |= {"keep": 1, "keep_every": config.save_retain_interval}
    if config.non_persistent_save_interval and config.save_interval:
        options["remote_every"] = config.save_interval
    if config.non_persistent_ckpt_type == "local":
        options["local_dir"] = config.non_persistent_local_ckpt_dir
    if config.replication:
        options["peers"] = config.replication_factor - 1
    options |= given
    if options.get("local_dir") and options["keep"] is None:
        options.setdefault("keep_local", _LOCAL_STEPS_KEPT)  # Bridge's default keeps all, which fills a disk.
    return options


def is_strict(config: Any) -> bool:
    """Whether a key that the step lacks is an error."""
    return config.dist_ckpt_strictness in ("assume_ok_unexpected", "raise_unexpected")
