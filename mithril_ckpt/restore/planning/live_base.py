"""Compares live tensors with the fingerprints that a step has in place of their bytes.

A rank settles its own part wherever that is made of whole saved boxes, as at the layout that saved it. After
resharding, a saved box may lie across several ranks. Each of those then has a `Residue`: its own sums, less
those of the boxes that begin in its part. Over the ranks that make up one tensor, the residues must cancel.
"""

from collections import defaultdict
from collections.abc import Iterable
from math import prod
from typing import Any, NamedTuple

import torch

from mithril_ckpt.format.boxes import Patch
from mithril_ckpt.format.manifest import Entry, Fingerprint
from mithril_ckpt.format.tree import Path
from mithril_ckpt.restore.saved_state import SavedState
from mithril_ckpt.state.batches import box_of
from mithril_ckpt.state.fingerprints import Sums, fingerprint
from mithril_ckpt.state.layout import BoxKey
from mithril_ckpt.state.meshes import cuts_of

DIFFERS = "differs from the frozen base that was saved, of which store=False kept only a fingerprint"
NO_TENSOR = "was saved with store=False, so only a live tensor can supply its values"
_APART = (
    "cannot be checked against its fingerprint, since some ranks of its mesh take no part in this restore"
)


class LiveBase(NamedTuple):
    """A live tensor that a restore leaves alone, and the saved entry that it has to match."""

    path: Path
    local: torch.Tensor
    patches: list[Patch]
    spec: Any  # If it is a DTensor.
    rank: int
    entry: Entry


class Residue(NamedTuple):
    path: Path
    group: int  # The torch rank that has the first shard of this copy of the tensor.
    elements: int
    sums: Sums


class Comparison(NamedTuple):
    differing: list[Path]
    residues: list[Residue]  # What only all ranks together can settle.
    fingerprints: dict[BoxKey, str]  # Of the live tensors.


def compare(saved: SavedState, bases: Iterable[LiveBase]) -> Comparison:
    differing, residues, live = comparison = Comparison([], [], {})
    for base in bases:
        saved.progress()
        entry = base.entry
        found = [
            (one, patch) for patch in base.patches for one in saved.fingerprints(base.rank, entry, patch)
        ]
        begun = [one for one, patch in found if _begins_in(one, patch)]
        own = [fingerprint(box_of(base.local, patch), patch.offset, entry.shape) for patch in base.patches]
        for patch, sums in zip(base.patches, own, strict=True):
            live[BoxKey(base.path, entry.dtype, patch.offset, patch.shape)] = str(sums)
        sums = Sums.total(own, less=(Sums.parse(one.sums) for one in begun))
        elements = base.local.numel() - sum(prod(one.shape) for one in begun)
        if elements or len(begun) < len(found):
            residues.append(Residue(base.path, _group_of(base), elements, sums))
        elif any(sums):
            differing.append(base.path)
    return comparison


def settle(by_rank: list[list[Residue]]) -> list[tuple[Path, str]]:
    """The paths whose residues do not cancel, each with the reason."""
    groups: dict[tuple[Path, int], list[Residue]] = defaultdict(list)
    for residue in (one for residues in by_rank for one in residues):
        groups[residue.path, residue.group].append(residue)
    faults = {}
    for (path, _), residues in groups.items():
        if sum(one.elements for one in residues):
            faults[path] = _APART
        elif any(Sums.total(one.sums for one in residues)):
            faults[path] = DIFFERS
    return list(faults.items())


def _begins_in(one: Fingerprint, patch: Patch) -> bool:
    return all(0 <= at - start < size for at, start, size in zip(one.offset, *patch[:2], strict=True))


def _group_of(base: LiveBase) -> int:
    cut, mesh = {one.axis for one in cuts_of(base.spec, base.path)}, base.spec.mesh
    return int(mesh.mesh[tuple(0 if axis in cut else at for axis, at in enumerate(mesh.get_coordinate()))])
