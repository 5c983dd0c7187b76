"""What a stored step's receipts hold as a replica group grows."""

from contextlib import ExitStack

import torch.distributed as dist

import mithril_ckpt as mc
from mithril_ckpt.format import paths, records
from mithril_ckpt.format.pieces import SnapshotId


def test_the_members_are_stored_once_however_many_there_are(tmp_path):
    for members in ((3, 7), (1, 2, 3, 5, 7, 8)):
        root, store = tmp_path / str(len(members)), dist.HashStore()
        with ExitStack() as stack:
            ckpts = [mc.Checkpointer(root, peers=0) for _ in members]
            for replica, ckpt in zip(members, ckpts, strict=True):
                stack.callback(ckpt.__exit__, KeyError, KeyError(), None)
                ckpt.join(store, replica=replica, members=members, generation=0)
            for handle in [ckpt.save(1, {"cursor": at}) for at, ckpt in zip(members, ckpts, strict=True)]:
                handle.wait("remote")
            state = {"cursor": None}
            ckpts[-1].restore(state, 1, replica=7)
            assert state["cursor"] == 7

        record = (root / paths.commit(SnapshotId(1, 0, 1))).read_bytes()
        receipts = records.decode(record, records.Commit, "the commit record").receipts
        assert [receipt.members for receipt in receipts] == [members] + [()] * (len(members) - 1)
        assert b'"version":1' in record
