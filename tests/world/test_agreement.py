import gc
import os
import weakref
from contextlib import suppress

import pytest
import torch.distributed as dist

from mithril_ckpt.errors import Damaged
from mithril_ckpt.world import agreement, packed_values
from mithril_ckpt.world.bounded_store import BoundedStore


@pytest.mark.timeout(30)
def test_a_value_in_parts_is_deleted_from_a_file_store(tmp_path, monkeypatch):
    monkeypatch.setattr(packed_values, "_PART_BYTES", 100)
    alone, data = agreement.Agreement.alone(), os.urandom(250)
    alone.store = BoundedStore(dist.FileStore(str(tmp_path / "store"), 1), 30)
    alone.put("key", data)
    assert alone.get("key") == data and alone.has("key+2")
    alone.delete("key")
    assert not any(map(alone.has, ["key", "key+1", "key+2"]))


def test_failed_work_is_freed_without_the_collector():
    """A restore that follows would otherwise hold its new tensors beside those of the failed one."""
    made = []

    def work():
        made.append(weakref.ref(held := set()))
        raise Damaged(f"scripted, with {held}")

    gc.disable()
    try:
        with suppress(Damaged):
            agreement.Agreement.alone().all_or_none(work, "work", Damaged)
        assert made[0]() is None
    finally:
        gc.enable()
