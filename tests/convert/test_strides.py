"""Fused AdamW pairs a parameter with its moments by their place in memory, so strides matter."""

from datetime import timedelta

import pytest
import torch
import torch.distributed.checkpoint as dcp

import mithril_ckpt as mc
from mithril_ckpt.integrations.dcp import MithrilReader, MithrilWriter
from mithril_ckpt.integrations.torchft import Transport
from tests.support.commands import mithril, save_once
from tests.support.sameness import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class App:
    """Its optimizer is inside another object, so nothing but the checkpoint tells the moments' strides."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.model = torch.nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01, fused=True)

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.model(torch.arange(150.0).view(2, 3, 5, 5).sin()).square().mean().backward()
            self.optimizer.step()
        return self

    def state_dict(self):
        return {"model": self.model.state_dict(), "optim": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optim"])


def through_torch_load(old, new, folder):
    mithril("export", save_once(folder / "run", {"app": old}), folder / "out.pt", "--dtype", "float32")
    new.load_state_dict(torch.load(folder / "out.pt")["app"])


def through_export_and_import(kind):
    def route(old, new, folder):
        mithril("export", save_once(folder / "run", {"app": old}), folder / "out", "--format", kind)
        mithril("import", folder / "out", folder / "imported", "--trust-pickle")
        mc.load_into({"app": new}, folder / "imported")

    return route


def through_the_dcp_adapter(old, new, folder):
    with mc.Checkpointer(folder / "run") as ckpt:
        dcp.save({"app": old}, storage_writer=MithrilWriter(ckpt, 1))
        dcp.load({"app": new}, storage_reader=MithrilReader(ckpt))


def through_the_transport(old, new, folder):
    transport, patience = Transport(), timedelta(seconds=60)
    try:
        transport.send_checkpoint([1], 1, old.state_dict(), patience)
        new.load_state_dict(transport.recv_checkpoint(0, transport.metadata(), 1, patience))
    finally:
        transport.shutdown()


ROUTES = {
    "torch.load": through_torch_load,
    "torch import": through_export_and_import("torch"),
    "dcp import": through_export_and_import("dcp"),
    "dcp adapter": through_the_dcp_adapter,
    "transport": through_the_transport,
}


@pytest.mark.parametrize("route", ROUTES)
def test_channels_last_with_fused_adamw_resumes_exactly(tmp_path, monkeypatch, route):
    monkeypatch.setenv("MITHRIL_HOST", "127.0.0.1")
    old, new = App(0).train(3), App(1)
    ROUTES[route](old, new, tmp_path)
    assert_same(new.train(5).model.state_dict(), old.train(5).model.state_dict())


@pytest.mark.parametrize("kind", ["safetensors", "zarr", "torch"])
def test_every_format_has_the_values_of_a_column_major_tensor(tmp_path, kind):
    import zarr
    from safetensors.torch import load_file

    columns = torch.arange(6.0).view(2, 3).t()
    state = {
        "w": columns,
        "narrow": torch.arange(6, dtype=torch.uint8).view(2, 3).t().view(torch.float8_e5m2),
    }
    mithril("export", save_once(tmp_path / "run", state), out := tmp_path / "out", "--format", kind)
    if kind == "torch":
        assert_same(loaded := torch.load(out), state)
        assert {tensor.stride() for tensor in loaded.values()} == {(1, 3)}
    elif kind == "zarr":
        assert zarr.open_group(out, mode="r")["w"][...].tolist() == columns.tolist()
    else:
        assert_same(load_file(out / "model.safetensors")["w"], columns)


@pytest.mark.parametrize("kind", ["torch", "dcp"])
def test_an_imported_optimizers_state_keeps_an_order_that_its_parameter_lacks(tmp_path, kind):
    old, new = (torch.optim.SGD([torch.zeros(3, 2, requires_grad=True)], momentum=0.5) for _ in range(2))
    old.state[old.param_groups[0]["params"][0]]["momentum_buffer"] = torch.ones(2, 3).t()
    mithril("export", save_once(tmp_path / "run", {"optim": old}), tmp_path / "out", "--format", kind)
    mithril("import", tmp_path / "out", tmp_path / "imported", "--trust-pickle")
    mc.load_into({"optim": new}, tmp_path / "imported")
    assert new.state_dict()["state"][0]["momentum_buffer"].stride() == (1, 3)
