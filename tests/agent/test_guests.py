"""A reader from outside the job keeps its slot for as long as the trainer can do without it."""

from contextlib import closing

import pytest

import mithril_ckpt as mc
from mithril_ckpt.tiers.peer import AgentTier
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.tiers.tier import check_window, checked_crcs
from mithril_ckpt.wire.local_agents import Address, node_name
from tests.support.runs import NEVER, state_at


def open_as_guest(root, step):
    root = Root.at(root)
    tier = AgentTier("here", Address.of(root.where, node_name()).connect, "memory", guest=True)
    (receipt,) = [r for r in tier.holdings(root.claim_of(1).run).receipts if r.snapshot.step == step]
    return tier.open(receipt), receipt


def read_all(reader, receipt):
    crcs, at = checked_crcs(reader.manifest(), receipt, "here"), 0
    for window in reader.stream(0, receipt.nbytes):
        check_window(window, at, crcs, receipt, "here")
        at += len(window)
    assert at == receipt.nbytes


def test_a_guests_slot_is_spared_while_the_trainer_has_others(tmp_path):
    with mc.Checkpointer(tmp_path, remote_every=NEVER) as ckpt:
        ckpt.save(1, state_at(1)).wait()
        reader, receipt = open_as_guest(tmp_path, 1)
        with closing(reader):
            for step in range(2, 9):
                ckpt.save(step, state_at(step)).wait()
            read_all(reader, receipt)


@pytest.mark.parametrize("slots", [1, 2])
def test_a_guest_is_evicted_once_the_trainer_needs_its_slot(tmp_path, slots):
    with mc.Checkpointer(tmp_path, remote_every=NEVER, slots=slots, timeout=20) as ckpt:
        ckpt.save(1, state_at(1)).wait()
        reader, receipt = open_as_guest(tmp_path, 1)
        with closing(reader):
            for step in range(2, slots + 1):
                ckpt.save(step, state_at(step)).wait()
            read_all(reader, receipt)
            ckpt.save(9, state_at(9)).wait()
            with pytest.raises(mc.Damaged, match="gave way to a newer step"):
                read_all(reader, receipt)
