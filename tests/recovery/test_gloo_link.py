"""How a Gloo link connects: with few requests, and so that no peer can hang it."""

import os
import signal
import subprocess
import sys
from concurrent import futures

import pytest
import torch
import torch.distributed as dist

from mithril_ckpt.recovery import averaging, store
from mithril_ckpt.recovery.averaging import Exchange, Interrupted, LinkFailed
from mithril_ckpt.recovery.gloo_link import GlooLink
from tests.support.processes import FORKS

CPU, PATIENCE_S = torch.device("cpu"), 120
FATES = signal.SIGKILL, signal.SIGSTOP


class CountingStore(dist.Store):
    def __init__(self):
        super().__init__()
        self.real, self.requests = dist.HashStore(), []

    def set(self, key, value):
        self.requests.append(key)
        self.real.set(key, value)

    def get(self, key):
        self.requests.append(key)
        return self.real.get(key)

    def wait(self, keys, *timeout):
        self.requests.append(keys)
        self.real.wait(keys, *timeout)


@pytest.mark.parametrize("size", [3, 12])
@pytest.mark.parametrize(("variable", "value"), [("GLOO_SOCKET_IFNAME", "lo"), ("MITHRIL_HOST", "127.0.0.1")])
def test_a_replica_makes_five_requests_however_many_there_are(monkeypatch, size, variable, value):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv(variable, value)
    counting = CountingStore()
    links = [GlooLink(index, size, lambda: False) for index in range(size)]
    tensors = [torch.ones(100_000) for _ in links]
    with futures.ThreadPoolExecutor(size) as pool:
        list(pool.map(lambda link: link.connect(counting), links))
    for finish in [link.begin_sum(tensor) for link, tensor in zip(links, tensors, strict=True)]:
        finish()
    for link in links:
        link.close()
    assert all((tensor == size).all() for tensor in tensors) and len(counting.requests) == 5 * size


def publish_an_address_and_fall_silent(address, fate):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    GlooLink.begin_sum = lambda *_: os.kill(os.getpid(), fate)
    GlooLink(1, 2, lambda: False).connect(dist.PrefixStore(fate.name, store.connect(address, PATIENCE_S)))


def walk_away_from_each_peer_and_exit(address):
    averaging._FINISH_PATIENCE_S = 0.05
    for scope in (*(fate.name for fate in FATES), "never came"):
        keys = dist.PrefixStore(scope, store.connect(address, PATIENCE_S))
        exchange = Exchange(lambda keys=keys: keys, 0, 2, CPU, lambda f: futures.wait([f], 0.2).done, bool)
        dist.PrefixStore(scope, store.connect(address, PATIENCE_S)).wait(["0/0"])
        with pytest.raises((Interrupted, LinkFailed)):
            exchange.average([])
        exchange.close()
        assert exchange.ended(PATIENCE_S / 4)


def test_a_peer_that_is_killed_frozen_or_absent_as_the_ring_connects_holds_up_no_exit(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    address = store.address_of(server := store.serve())
    peers = [FORKS.Process(target=publish_an_address_and_fall_silent, args=(address, fate)) for fate in FATES]
    try:
        for peer in peers:
            peer.start()
        peers[0].join(PATIENCE_S)
        assert peers[0].exitcode == -signal.SIGKILL
        server.wait(["SIGSTOP/0/1"])
        program = f"from {__name__} import *; walk_away_from_each_peer_and_exit({address!r})"
        subprocess.run([sys.executable, "-c", program], check=True, timeout=PATIENCE_S)
    finally:
        for peer in peers:
            peer.kill()
