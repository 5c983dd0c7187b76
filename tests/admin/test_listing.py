"""What `mithril ls` asks of a bucket as a run grows."""

import threading
from collections import Counter

import pytest

from mithril_ckpt.admin import listing
from mithril_ckpt.format import paths, records
from mithril_ckpt.format.records import Claim
from mithril_ckpt.restore.catalog import Catalog
from mithril_ckpt.restore.sources import Sources
from mithril_ckpt.tiers.root import Root
from tests.support.counted_bucket import BucketDouble
from tests.support.rules import RUN, receipt, snap


@pytest.mark.parametrize("waves", [1, 4])
def test_records_are_read_once_and_many_at_a_time(waves):
    """Every step has an epoch and a pin of its own. A read is answered only when a whole wave has asked."""
    root, steps = Root(BucketDouble({})), range(1, 1 + waves * listing._READS_AT_ONCE)
    for step in [*steps, steps.stop]:
        claim = Claim(RUN, step, "token", snap(step - 1, step - 1) if step > 1 else None)
        root.store.put(paths.claim(step), records.encode_group(claim))
    for step in steps:
        root.commit([receipt(step, epoch=step)])
        root.pin(f"at {step}", snap(step, step))
    catalog, wave = Catalog.survey(Sources(root)), threading.Barrier(listing._READS_AT_ONCE, timeout=60)
    requests = []

    def gather(kind, key):
        requests.append(key.partition("/")[0] if kind == "get" else kind)
        if kind == "get":
            wave.wait()

    root.store.before_request = gather
    listed = listing.list_steps(catalog, show_all=True)
    assert Counter(requests) == {"list": 2, **dict.fromkeys(("epochs", "pins", "commits"), len(steps))}
    rows = [(one["step"], one["status"], one["tiers"], one["bytes"], one["pins"]) for one in listed]
    assert rows == [(step, "ok", ["remote"], 4097, [f"at {step}"]) for step in steps]
