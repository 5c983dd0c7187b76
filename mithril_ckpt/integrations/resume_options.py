"""What an adapter passes to `Checkpointer.restore`, in each stage of a resume."""

from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

from mithril_ckpt.checkpointer import Checkpointer
from mithril_ckpt.options import flag
from mithril_ckpt.restore.in_place import checked_hyperparameters
from mithril_ckpt.restore.restorer import Restored


@dataclass(frozen=True)
class ResumeOptions:
    """Checked when the adapter is built, since a new run would not use them until its first restart."""

    step: int | str | None
    healthy: bool
    strict: bool
    cast: bool
    hyperparameters: str

    def __post_init__(self) -> None:
        for name in ("healthy", "strict", "cast"):
            flag(getattr(self, name), name)
        checked_hyperparameters(self.hyperparameters)

    @property
    def is_lenient(self) -> bool:
        return not self.strict

    def look(self, checkpointer: Checkpointer, state: MutableMapping[str, Any]) -> Restored | None:
        """For the first stage, which fills no live object. A step without the adapter's keys is refused."""
        return checkpointer.restore(state, self.step, healthy=self.healthy)

    def restore(
        self, checkpointer: Checkpointer, state: MutableMapping[str, Any], epoch: int | None = None
    ) -> Restored | None:
        return checkpointer.restore(
            state,
            self.step,
            epoch=epoch,
            healthy=self.healthy,
            strict=self.strict,
            cast=self.cast,
            hyperparameters=self.hyperparameters,
        )
