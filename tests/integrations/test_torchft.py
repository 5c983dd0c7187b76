import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torchft
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torchft._torchft import LighthouseServer

import mithril_ckpt as mc
from mithril_ckpt.integrations.torchft import Transport
from mithril_ckpt.recovery import store

PATIENCE = timedelta(seconds=60)


@pytest.fixture
def transports(monkeypatch):
    monkeypatch.setenv("MITHRIL_HOST", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    made = []
    yield lambda *args: made.append(Transport(*args)) or made[-1]
    for transport in made:
        transport.shutdown()


def test_the_state_may_change_once_it_is_sent(transports):
    sender, receiver = transports(), transports()
    address = sender.metadata()
    weights = torch.arange(10_000_000, dtype=torch.int32)
    state = {"user": {"w": weights, "half": torch.ones(3).bfloat16(), 7: (0.5, None)}, "torchft": {"step": 5}}
    sender.send_checkpoint([1, 2], 5, state, PATIENCE)
    sender.disallow_checkpoint()
    weights.zero_()
    for _ in range(2):
        got = receiver.recv_checkpoint(0, address, 5, PATIENCE)
        assert torch.equal(got["user"]["w"], torch.arange(10_000_000, dtype=torch.int32))
        assert (got["user"]["half"].dtype, got["user"][7], got["torchft"]) == (
            torch.bfloat16,
            (0.5, None),
            {"step": 5},
        )
    assert sender.metadata() == address
    with pytest.raises(mc.Timeout):  # Both have read it, so its memory is free again.
        receiver.recv_checkpoint(0, address, 5, timedelta(seconds=0.5))


def test_a_receiver_that_comes_first_waits_for_exactly_its_step(transports):
    sender, receiver = transports(), transports()
    sender.send_checkpoint([1], 1, {"step": 1}, PATIENCE)
    with pytest.raises(mc.Timeout, match=r"timed out .* only step 1"):
        receiver.recv_checkpoint(0, sender.metadata(), 2, timedelta(seconds=0.5))
    with ThreadPoolExecutor() as pool:
        early = pool.submit(receiver.recv_checkpoint, 0, sender.metadata(), 2, PATIENCE)
        with pytest.raises(TimeoutError):
            early.result(0.1)
        sender.send_checkpoint([1], 2, {"step": 2}, PATIENCE)
        assert early.result() == {"step": 2}


def test_a_sender_that_is_silent_is_said_to_have_timed_out(transports):
    """torchft tells a timeout by its words."""
    receiver = transports()
    address = json.loads(receiver.metadata())
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address["node"]["port"] = silent.getsockname()[1]
        with pytest.raises(mc.StorageError, match="timed out"):
            receiver.recv_checkpoint(0, json.dumps(address), 1, timedelta(milliseconds=10))


def test_damage_a_wrong_secret_and_another_transport_are_errors(transports):
    sender, receiver = transports(), transports()
    sender.send_checkpoint([1], 1, {"w": torch.ones(100_000)}, PATIENCE)
    stranger = json.dumps({**json.loads(sender.metadata()), "secret": "guess"})
    with pytest.raises(mc.StorageError):
        receiver.recv_checkpoint(0, stranger, 1, PATIENCE)
    with pytest.raises(mc.InvalidArgument, match="another transport"):
        receiver.recv_checkpoint(0, "http://127.0.0.1/checkpoint/", 1, PATIENCE)
    sender._offer.image[5000] ^= 1
    with pytest.raises(mc.Damaged, match="checksum"):
        receiver.recv_checkpoint(0, sender.metadata(), 1, PATIENCE)


def test_dtensors_come_back_on_the_receivers_mesh(transports):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1, 1), mesh_dim_names=("dp", "tp"))
        sharded = distribute_tensor(torch.randn(5, 3), mesh["tp"], [Shard(1)])
        sender = transports()
        sender.send_checkpoint([1, 2], 1, {"w": sharded}, PATIENCE)
        got = transports(mesh).recv_checkpoint(0, sender.metadata(), 1, PATIENCE)["w"]
        assert got._spec == sharded._spec and torch.equal(got.to_local(), sharded.to_local())
        with pytest.raises(mc.InvalidArgument, match=r"Transport\(mesh\)"):
            transports().recv_checkpoint(0, sender.metadata(), 1, PATIENCE)
        elsewhere = DeviceMesh("cpu", 1)  # This rank is not in it, and has a shard all the same.
        sender.send_checkpoint([1], 7, {"w": distribute_tensor(torch.ones(3), elsewhere, [])}, PATIENCE)
        got = transports(elsewhere).recv_checkpoint(0, sender.metadata(), 7, PATIENCE)["w"]
        assert got._local_tensor.tolist() == [1, 1, 1]
        partial = DTensor.from_local(torch.ones(2), mesh["tp"], [Partial()])
        with pytest.raises(mc.UnsupportedState, match="Redistribute it"):
            sender.send_checkpoint([1], 2, {"w": partial}, PATIENCE)
        sender.send_checkpoint([1], 2, {"w": partial.redistribute(placements=[Shard(0)])}, PATIENCE)
        assert transports(mesh).recv_checkpoint(0, sender.metadata(), 2, PATIENCE)[
            "w"
        ].to_local().tolist() == [1, 1]
    finally:
        dist.destroy_process_group()


def test_a_real_manager_heals_a_restarted_replica(transports, monkeypatch):
    server = torchft.manager.ManagerServer  # It would listen on every interface.
    monkeypatch.setattr(
        torchft.manager, "ManagerServer", lambda **kw: server(**{**kw, "bind": "127.0.0.1:0"})
    )
    lighthouse = LighthouseServer(
        "127.0.0.1:0", 2, join_timeout_ms=100, quorum_tick_ms=10, heartbeat_timeout_ms=2000
    )
    healed, building = [], threading.Lock()

    def train(name, seed, until_step):
        with building:
            torch.manual_seed(seed)
            model, inputs = nn.Linear(8, 8), torch.randn(4, 8)
        optimizer, own_store = torch.optim.AdamW(model.parameters()), store.serve()

        def load(saved):
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optim"])
            healed.append((seed, manager.current_step()))

        manager = torchft.Manager(
            torchft.ProcessGroupGloo(PATIENCE),
            load,
            lambda: {"model": model.state_dict(), "optim": optimizer.state_dict()},
            min_replica_size=2,
            use_async_quorum=False,
            rank=0,
            world_size=1,
            store_addr=own_store.host,
            store_port=own_store.port,
            lighthouse_addr=f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}",
            replica_id=name,
            hostname="127.0.0.1",
            checkpoint_transport=transports(),
        )
        try:
            while manager.current_step() < until_step:
                manager.start_quorum()
                optimizer.zero_grad()
                model(inputs).square().mean().backward()
                for parameter in model.parameters():
                    manager.allreduce(parameter.grad).wait()
                if manager.should_commit():
                    optimizer.step()
        finally:
            manager.shutdown()
        return model.state_dict(), optimizer.state_dict()["state"]

    try:
        with ThreadPoolExecutor() as pool:
            survivor = pool.submit(train, "replica0", 0, 6)
            train("replica1", 1, 3)
            restarted = train("replica1", 2, 6)
            torch.testing.assert_close(restarted, survivor.result(), rtol=0, atol=0)
    finally:
        lighthouse.shutdown()
    assert (2, 3) in healed


def test_an_address_that_cannot_be_listened_on_is_replaced_by_mithril_host(transports, monkeypatch):
    create_server = socket.create_server

    def one_address_double(address, **options):
        if address[0] != "127.0.0.1":
            raise OSError("Cannot assign requested address")
        return create_server(address, **options)

    monkeypatch.setattr(socket, "create_server", one_address_double)
    monkeypatch.setenv("MITHRIL_HOST", "127.0.0.2")
    with pytest.raises(mc.InvalidArgument, match="Set MITHRIL_HOST"):
        transports()
    monkeypatch.setenv("MITHRIL_HOST", "127.0.0.1")
    assert json.loads(transports().metadata())["node"]
