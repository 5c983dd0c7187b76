"""Sharded PyTorch checkpoints in host memory, peer RAM, NVMe and object storage."""

from importlib import import_module
from typing import TYPE_CHECKING

from mithril_ckpt.errors import (
    CheckpointError,
    CheckpointWarning,
    Damaged,
    Fenced,
    GroupStopped,
    InvalidArgument,
    OutOfMemory,
    SnapshotDropped,
    StateMismatch,
    StepNotFound,
    StorageError,
    Timeout,
    UnsupportedFormat,
    UnsupportedState,
)

if TYPE_CHECKING:
    from mithril_ckpt.checkpointer import Checkpointer
    from mithril_ckpt.following import follow
    from mithril_ckpt.format.metrics import Best
    from mithril_ckpt.integrations.zarr_view import open_zarr
    from mithril_ckpt.loading import load, load_into
    from mithril_ckpt.recovery.group import ReplicaGroup
    from mithril_ckpt.restore.restorer import Restored
    from mithril_ckpt.save.handle import SaveHandle
    from mithril_ckpt.state.codecs import register_codec
    from mithril_ckpt.state.markers import RNG, FrozenBase, Gradients, Merged, PerRank, Replicated
    from mithril_ckpt.state.shards import Shards

# Imported on first use, because the agent and most commands must start without torch.
_HOMES = {
    "Best": "format.metrics",
    "Checkpointer": "checkpointer",
    "FrozenBase": "state.markers",
    "Gradients": "state.markers",
    "Merged": "state.markers",
    "PerRank": "state.markers",
    "RNG": "state.markers",
    "ReplicaGroup": "recovery.group",
    "Replicated": "state.markers",
    "Restored": "restore.restorer",
    "SaveHandle": "save.handle",
    "Shards": "state.shards",
    "follow": "following",
    "load": "loading",
    "load_into": "loading",
    "open_zarr": "integrations.zarr_view",
    "register_codec": "state.codecs",
}

__all__ = [
    "RNG",
    "Best",
    "CheckpointError",
    "CheckpointWarning",
    "Checkpointer",
    "Damaged",
    "Fenced",
    "FrozenBase",
    "Gradients",
    "GroupStopped",
    "InvalidArgument",
    "Merged",
    "OutOfMemory",
    "PerRank",
    "ReplicaGroup",
    "Replicated",
    "Restored",
    "SaveHandle",
    "Shards",
    "SnapshotDropped",
    "StateMismatch",
    "StepNotFound",
    "StorageError",
    "Timeout",
    "UnsupportedFormat",
    "UnsupportedState",
    "follow",
    "load",
    "load_into",
    "open_zarr",
    "register_codec",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)
