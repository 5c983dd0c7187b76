import os

import pytest
import torch.distributed as dist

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
