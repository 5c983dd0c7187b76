"""`mc.open_zarr`: a step as a read-only Zarr group. No torch."""

import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mithril_ckpt.convert.contents import Contents, is_under_any, warn_of
from mithril_ckpt.convert.extras import require
from mithril_ckpt.convert.open_step import OpenStep, with_snapshot
from mithril_ckpt.convert.zarr_layout import ZarrLayout
from mithril_ckpt.integrations.zarr_address import StepAddress
from mithril_ckpt.options import DEFAULT_TIMEOUT_S, Duration, wait_seconds
from mithril_ckpt.restore.sources import Sources
from mithril_ckpt.storage.option_checks import checked_options
from mithril_ckpt.tiers.root import Root

if TYPE_CHECKING:
    import zarr


def open_zarr(
    root: str | os.PathLike[str],
    step: int | str | None = None,
    *,
    epoch: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    timeout: Duration = DEFAULT_TIMEOUT_S,
) -> "zarr.Group":
    """A step from `root` with each tensor as a lazy array of its global shape, however it was sharded.

    Indexing reads and verifies only the chunks that it touches. A dtype that Zarr lacks, such as bfloat16,
    comes as unsigned integers with the same bits; `array.attrs["dtype"]` names the real one.
    `timeout` is the longest wait for a service that throttles. The group and its arrays pickle, with
    `storage_options` in the pickle, and stay on this step.

    >>> mc.open_zarr("s3://bucket/run-7")["model/embed.weight"][:8]
    """
    require("zarr", "open_zarr")
    import zarr

    from mithril_ckpt.integrations.zarr_store import StepStore

    timeout_s = wait_seconds(timeout, "timeout")
    source = Root.at(root, storage_options, timeout_s=timeout_s)
    opened = with_snapshot(Sources(source), step, epoch, OpenStep)
    contents = Contents(opened.saved, ())
    tensors = contents.whole_tensors(opened.tensors)
    warn_of(contents.split, "are left out, since their shards were saved apart. mc.load reads them.")
    if opened.saved.world > 1:
        private = contents.private()
        paths = (tensor.path for tensor in tensors if is_under_any(tensor.path, private))
        warn_of(paths, "differed between ranks or are per rank, and only the lowest rank's is shown")
    layout = ZarrLayout(opened.snapshot, [(tensor.path, tensor) for tensor in tensors], opened.read)
    run, options = opened.pieces.choice.receipts[0].run, json.dumps(checked_options(storage_options))
    store = StepStore(StepAddress(source.where, run, opened.snapshot, options, timeout_s), layout)
    return zarr.open_group(store, mode="r", zarr_format=3, use_consolidated=False)
