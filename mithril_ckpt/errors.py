"""Every error that the engine raises. Each message says what happened, where, and what to do."""

import warnings
from collections.abc import Collection

RANKS_NAMED = 16


class CheckpointError(Exception):
    """Base of every error."""


class InvalidArgument(CheckpointError, ValueError):
    """An option or a call is wrong in itself, or comes in the wrong order."""


class UnsupportedState(CheckpointError, TypeError):
    """The state holds something that cannot be saved or restored into."""


class StateMismatch(CheckpointError, ValueError):
    """The state and the checkpoint differ in keys, shapes or dtypes. Nothing was written."""


class StepNotFound(CheckpointError, LookupError):
    """The step or pin that was asked for is in no tier."""


class Damaged(CheckpointError):
    """Stored bytes are missing, malformed, or do not match their checksum."""


class UnsupportedFormat(CheckpointError):
    """A record was written by a newer release."""


class StorageError(CheckpointError):
    """A tier failed. `transient` is false when trying again cannot help until someone acts."""

    def __init__(self, message: str, *, transient: bool = False) -> None:
        super().__init__(message)
        self.transient = transient


class OutOfMemory(CheckpointError, MemoryError):
    """The node has too little memory for the slots."""


class Timeout(CheckpointError, TimeoutError):
    """A wait made no progress in the time allowed."""


class Fenced(CheckpointError):
    """Another writer has taken over the run or the replica; this process must stop saving."""


class GroupStopped(CheckpointError):
    """The replicas cannot go on together. Restarting the job resumes from the newest checkpoint."""


class SnapshotDropped(CheckpointError):
    """A step that `save` accepted can never become complete. Earlier steps are untouched."""


class CheckpointWarning(UserWarning):
    """Something went wrong or is slow, and the engine carried on."""


def warn(message: str) -> None:
    warnings.warn(message, CheckpointWarning, stacklevel=2)


def name_ranks(ranks: Collection[int], count: int | None = None) -> str:
    """`rank 3` or `ranks 1, 2 and 40 more`."""
    shown = sorted(ranks)[:RANKS_NAMED]
    more = (count or len(ranks)) - len(shown)
    return f"rank{'s' * (len(shown) > 1)} {', '.join(map(str, shown))}" + (
        f" and {more} more" if more else ""
    )
