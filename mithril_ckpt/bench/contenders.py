"""What a row needs from any checkpointer, and the engine in that form."""

import inspect
import os
import shutil
import time
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from mithril_ckpt.bench.harness import Bench, Trial
from mithril_ckpt.bench.limits import sync_path
from mithril_ckpt.bench.results import Role
from mithril_ckpt.bench.workloads import Workload
from mithril_ckpt.checkpointer import Checkpointer
from mithril_ckpt.errors import CheckpointError
from mithril_ckpt.format.pieces import MAX_STEP
from mithril_ckpt.loading import load_into
from mithril_ckpt.restore.restorer import Restored
from mithril_ckpt.save.handle import SaveHandle
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire.local_agents import agents, node_name

_RETENTION_TIMEOUT_S = 60.0
_OPTIONS: dict[str, Any] = {"slots": 2, "remote_every": MAX_STEP, "keep": 1}
# Given to `Mithril`, these leave its Checkpointer as a user gets it.
DEFAULT_OPTIONS = {name: inspect.signature(Checkpointer).parameters[name].default for name in _OPTIONS}


class Contender(ABC):
    """A checkpointer with a folder of its own, and the trials that time it. The row's end closes it."""

    role: Role = "peer"

    def __init__(self, name: str, bench: Bench, work: Workload) -> None:
        self.name, self.bench, self.work = name, bench, work
        self.folder = bench.folder / "".join(c if c.isalnum() else "-" for c in name)
        self.step = self.fingerprint = 0  # Of the last save.
        bench.cleanup.callback(self.close)

    @abstractmethod
    def save(self) -> None:
        """Save as the next step, and return when training may go on."""

    @abstractmethod
    def load(self) -> None:
        """The last step, into the workload's own tensors."""

    def prepare(self) -> None:  # noqa: B027
        """What a new run does before its first step."""

    def guard(self) -> AbstractContextManager[object]:
        """What an optimizer step has to run inside."""
        return nullcontext()

    def wait(self) -> None:  # noqa: B027
        """Until the work that `save` left to the background has ended."""

    def delete_old_steps(self) -> None:
        self.bench.barrier()
        if self.bench.rank == 0 and self.folder.exists():
            for path in self.folder.iterdir():
                if path != self.path:
                    shutil.rmtree(path)
            sync_path(self.folder)

    def close(self) -> None:
        self.wait()

    @property
    def path(self) -> Path:
        return self.folder / str(self.step)

    def save_and_wait(self) -> None:
        self.save()
        self.wait()

    def save_trial(self, rounds: int | None = None) -> Trial:
        """The time in `save`."""
        return Trial(self.name, self.role, self.save, self.work.change, self._settle, rounds)

    def store_trial(self) -> Trial:
        """From the call until the step is stored."""
        return Trial(self.name, self.role, self.save_and_wait, self.change_state, self.delete_old_steps)

    def load_trial(self, *, cold: bool = False) -> Trial:
        def before() -> None:
            self.work.change()
            if cold:
                _drop_from_page_cache(self.folder)

        return Trial(self.name, self.role, self.load, before, self.check)

    def _settle(self) -> None:
        self.wait()
        self.delete_old_steps()

    def change_state(self) -> None:
        self.work.change()
        self.fingerprint = self.work.fingerprint()

    def check(self) -> None:
        self.work.check(self.fingerprint, self.name)


class Mithril(Contender):
    """Steps stay in RAM unless `durable` is set. Two slots will do where every save is waited for."""

    role: Role = "mithril"

    def __init__(
        self, bench: Bench, work: Workload, root: str | None = None, *, name: str = "Mithril", **options: Any
    ) -> None:
        super().__init__(name, bench, work)
        self.root = root or str(self.folder)
        self.durable = False
        self._storage_options = options.get("storage_options")
        self._node, self._saved_changes = node_name(), -1
        self.ckpt = Checkpointer(self.root, **_OPTIONS | options)
        self._handle: SaveHandle | None = None

    def agent_pid(self) -> int:
        return next(agent.pid for agent in agents() if (agent.root, agent.node) == (self.root, self._node))

    def save(self) -> None:
        if self._saved_changes == self.work.changes:
            raise CheckpointError(
                "the same state was saved twice. Its bytes would move once, which is unfair"
            )
        self._saved_changes = self.work.changes
        self.step += 1
        self._handle = self.ckpt.save(self.step, self.work.state, durable=self.durable)

    def wait(self, tier: str | None = None) -> None:
        if self._handle:
            self._handle.wait(tier)

    def load(self) -> None:
        require_tier(self.ckpt.restore(self.work.state), "memory")

    def prepare(self) -> None:
        self.ckpt.restore(self.work.state)

    def load_stored(self) -> None:
        require_tier(load_into(self.work.state, self.root, storage_options=self._storage_options), "remote")

    def load_stored_trial(self, *, cold: bool = False) -> Trial:
        return replace(self.load_trial(cold=cold), run=self.load_stored)

    def delete_old_steps(self) -> None:
        """The agent deletes old steps by itself, and must not do so in another contender's time.

        Nor must it make the slots that the first save did not wait for.
        """
        if self.step == 1:
            self.ckpt.reserve(self.work.state)
        root, deadline_s = Root.at(self.root, self._storage_options), time.monotonic() + _RETENTION_TIMEOUT_S
        while self.durable and len(root.started()) > 1 and time.monotonic() < deadline_s:
            time.sleep(0.02)
        if self.durable and self.folder.exists():
            sync_path(self.folder)

    def close(self) -> None:
        if self.step:
            self.ckpt.save(self.step + 1, {"ended": True})  # Closing stores the newest step: make it small.
        self.ckpt.close()


def require_tier(restored: Restored | None, tier: str) -> None:
    """Rank by rank, only that tier may have served bytes."""
    tiers = list(restored.bytes_by_tier) if restored else []
    if tiers != [tier]:
        raise CheckpointError(f"a restore that was to measure the {tier} tier read from {tiers or 'nowhere'}")


def _drop_from_page_cache(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
