"""Records a rollback in the root: a claim that resumes from the step, and that no job writes under."""

import secrets
import time
from contextlib import suppress
from itertools import count

from mithril_ckpt.errors import CheckpointError, Fenced
from mithril_ckpt.format import history
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.format.records import Claim
from mithril_ckpt.restore import pinning
from mithril_ckpt.restore.catalog import Catalog


def roll_back(
    catalog: Catalog,
    snapshot: SnapshotId,
    progress: pinning.Progress = lambda _: None,
    clock: pinning.Clock = time,
) -> list[SnapshotId]:
    """Returns the snapshots that leave the run's line, oldest first.

    The step is copied to the root first, since the next start may be on other machines. A pin keeps a running
    job's retention off it until the claim does. One that a kill leaves behind goes when this is repeated.
    """
    root, run, token = catalog.root, catalog.run or "", secrets.token_hex(16)
    before = catalog.restorable()
    after = history.lineage([s for s in catalog.snapshots() if s <= snapshot], catalog.claim_of)
    guard = f"rollback to {snapshot.epoch}.{snapshot.generation}.{snapshot.step}"
    try:
        pinning.pin(catalog, snapshot, guard, progress=progress, clock=clock)
        for epoch in count(catalog.highest_epoch + 1):
            with suppress(Fenced):  # A job has started since the survey. The rollback comes after it.
                root.claim(Claim(run, epoch, token, snapshot, rollback=True, by_command=True))
                break
    except BaseException:
        with suppress(CheckpointError):
            root.unpin(guard, missing_ok=True)
        raise
    root.unpin(guard, missing_ok=True)
    return sorted({*before} - {*after})
