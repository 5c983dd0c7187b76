"""The record in a root that says where a job with `serve=True` is.

Each generation has a key of its own, so that a slow writer never replaces a newer job's record. Only the
newest counts, and only until another job claims the run.
"""

import hashlib
import os
from contextlib import suppress

from mithril_ckpt.format import paths, records
from mithril_ckpt.format.records import Serving
from mithril_ckpt.tiers.root import Root


def identity(root: Root, epoch: int) -> list[str]:
    """A hash of its URL, and for a folder an inode, which is the same wherever a machine mounts it."""
    marks = [hashlib.sha256(os.fsencode(root.where)).hexdigest()[:16]]
    with suppress(OSError):
        if root.where.startswith("/"):
            marks.append(f"inode {os.stat(f'{root.where}/{paths.claim(epoch)}').st_ino}")
    return marks


def publish(root: Root, record: Serving) -> None:
    """Unless its run has been deleted. The records of earlier jobs and generations go."""
    if _is_claimed(root, record):
        root.store.put(paths.serving(*record.term), records.encode_group(record))
        terms = _terms(root)
        stale = terms[:-1] if _is_claimed(root, record) else [record.term]
        root.store.delete([paths.serving(*term) for term in stale])


def withdraw(root: Root, record: Serving) -> None:
    if root.intact_record(key := paths.serving(*record.term), Serving) == record:  # Else it is another run's.
        root.store.delete([key])


def current(root: Root) -> Serving | None:
    """Raises `Damaged` for a record that is."""
    if not (terms := _terms(root)) or _is_superseded(root, terms[-1][0]):
        return None
    record = root.record(paths.serving(*terms[-1]), Serving)
    return record if record and _is_claimed(root, record) else None


def outdated(root: Root) -> list[str]:
    """The keys of records that no reader will use again."""
    terms = _terms(root)
    stale = terms if terms and _is_superseded(root, terms[-1][0]) else terms[:-1]
    return [paths.serving(*term) for term in stale]


def _terms(root: Root) -> list[tuple[int, int]]:
    return sorted(filter(None, map(paths.parse_serving, root.store.walk(paths.EPOCHS))))


def _is_claimed(root: Root, record: Serving) -> bool:
    claim = root.claim_of(record.epoch)
    return claim is not None and claim.run == record.run


def _is_superseded(root: Root, epoch: int) -> bool:
    """Not by `mithril rollback`: the agents then still hold the steps that undoing it needs."""
    while (claim := root.claim_of(epoch := epoch + 1)) and claim.by_command:
        continue
    return claim is not None
