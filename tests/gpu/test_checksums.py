"""The checksum of shared state and the capture of private state, which read tensors on their own device."""

import copy
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import mithril_ckpt as mc
from mithril_ckpt.recovery import private_state
from mithril_ckpt.recovery.checksums import shared_checksum
from tests.support.host_as_device import host_as_device


@contextmanager
def waits_for(device):
    """Gives a list that has, afterwards, an item for each time that the host waited for the device."""
    if device.type != "cuda":
        with host_as_device() as transfers:
            yield transfers
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "called a synchronizing")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def state(device):
    width = 4099 if device.type == "cuda" else 259
    model = nn.Sequential(nn.Linear(width, width), *(nn.BatchNorm1d(width) for _ in range(20))).to(device)
    model.register_buffer("table", torch.randn(width, width, device=device).t())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.randn(4, width, device=device)).square().sum().backward()
    optimizer.step()
    odd = torch.ones(1001, dtype=torch.bfloat16, device=device)[1:]
    return {"model": model, "optim": optimizer, "odd": mc.Replicated(odd), "rng": mc.RNG()}


def test_a_checksum_waits_once_and_sees_a_flipped_bit(device, state):
    with waits_for(device):
        before = shared_checksum(state)  # The first sends the device its constants.
    with waits_for(device) as waits:
        assert shared_checksum(state) == before
    assert len(waits) == 1
    with waits_for(device):
        moved = copy.deepcopy(state)
        for moments in moved["optim"].state.values():
            moments.update({key: value.cpu() for key, value in moments.items()})
        assert shared_checksum(moved) == before
        weight = state["model"][0].weight
        for tensor in (weight, state["optim"].state[weight]["exp_avg_sq"]):
            for bit in (1, 1 << 30, -1 << 31):
                tensor.data.view(torch.int32)[-1, -1] ^= bit
                assert shared_checksum(state) != before
                tensor.data.view(torch.int32)[-1, -1] ^= bit


def test_a_capture_waits_once_and_once_more_for_a_large_buffer_that_changed(device, state):
    model, capturer = state["model"], private_state.Capturer(state)
    with waits_for(device):
        before, table = capturer.capture(), model.table.clone()
    model[1].running_mean.data.add_(1)
    with waits_for(device) as waits:
        assert list(private_state.changes(capturer.capture(), before)) == ["model.1.running_mean"]
    assert len(waits) == 1
    model.table.data[-1, -1].neg_()
    with waits_for(device) as waits:
        assert "model.table" in private_state.changes(capturer.capture(), before)
    assert len(waits) == 2
    with waits_for(device):
        capturer.apply(before)
        assert capturer.capture() == before and torch.equal(model.table, table)
