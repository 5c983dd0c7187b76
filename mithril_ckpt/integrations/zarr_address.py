"""All that a pickle of an `mc.open_zarr` group holds of its step, and how a process opens it from that."""

import json
import os
import threading
from dataclasses import dataclass, field
from functools import cache, lru_cache

from mithril_ckpt.convert.contents import Contents
from mithril_ckpt.convert.open_step import OpenStep
from mithril_ckpt.convert.zarr_layout import ZarrLayout
from mithril_ckpt.errors import StepNotFound
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.restore.catalog import Catalog
from mithril_ckpt.restore.sources import Sources
from mithril_ckpt.tiers.root import Root

_STEPS_KEPT_OPEN = 32


@dataclass(frozen=True)
class StepAddress:
    """One snapshot of one run. Never a pin or "the newest", which may since mean another."""

    url: str
    run: str
    snapshot: SnapshotId
    storage_options_json: str = field(repr=False)
    timeout_s: float

    def __str__(self) -> str:
        return f"{self.snapshot} of {self.url}"

    def layout(self) -> ZarrLayout:
        """A process opens it once, although dask unpickles an array anew for each task."""
        with _opening(os.getpid()):
            return _open(self)


@cache
def _opening(pid: int) -> threading.Lock:
    """By process id, since a fork may have copied the parent's while it was held."""
    return threading.Lock()


@lru_cache(_STEPS_KEPT_OPEN)
def _open(address: StepAddress) -> ZarrLayout:
    root = Root.at(address.url, json.loads(address.storage_options_json), timeout_s=address.timeout_s)
    catalog = Catalog.survey(Sources(root))
    if catalog.run != address.run or address.snapshot not in catalog.snapshots():
        raise StepNotFound(
            f"{address} was opened by mc.open_zarr, and this process does not find it. Check that it reaches "
            "the same root, and pin a step that you keep open beside a live run."
        )
    opened = OpenStep(catalog, address.snapshot)
    tensors = Contents(opened.saved, ()).whole_tensors(opened.tensors)
    return ZarrLayout(opened.snapshot, [(tensor.path, tensor) for tensor in tensors], opened.read)
