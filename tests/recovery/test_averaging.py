"""Real Gloo groups, one thread for each replica."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import mithril_ckpt as mc
from mithril_ckpt.recovery import averaging
from mithril_ckpt.recovery.averaging import Exchange, Interrupted, LinkFailed
from tests.recovery.jobs import until

DTYPES = [torch.float32, torch.bfloat16, torch.float32, torch.complex64, torch.float16]


@pytest.fixture
def pair(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(averaging, "BUCKET_BYTES", 64)
    store, give_up = dist.HashStore(), threading.Event()

    def wait(future):
        until(lambda: future.done() or give_up.is_set(), "the exchange")
        return future.done()

    exchanges = [
        Exchange(lambda: store, index, 2, torch.device("cpu"), wait, give_up.is_set) for index in range(2)
    ]
    yield *exchanges, give_up
    for exchange in exchanges:
        exchange.abandon()
    assert all(exchange.ended(60) for exchange in exchanges)


def parameter(value, dtype=torch.float32, shape=(3, 5)):
    made = torch.zeros(shape, dtype=dtype, requires_grad=True)
    made.grad = None if value is None else torch.full(shape, value, dtype=dtype)
    return made


def test_means_of_every_dtype_layout_and_missing_gradient(pair):
    def build(replica):
        transposed = parameter(0)
        transposed.grad = (torch.arange(15.0) * (1 + 2 * replica)).view(5, 3).t()
        partial = [parameter(8 if replica else None), parameter(None), parameter(1, torch.float64, (0,))]
        large = parameter(60_000, torch.float16, shape=())
        return [*(parameter(1 + 2 * replica, dtype) for dtype in DTYPES), transposed, large, *partial]

    replicas = [build(0), build(1)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(Exchange.average, pair[:2], replicas))
    for *plain, transposed, large, one_sided, unused, _ in replicas:
        assert [(each.grad.dtype, bool((each.grad == 2).all())) for each in plain] == [
            (d, True) for d in DTYPES
        ]
        assert torch.equal(transposed.grad, (2 * torch.arange(15.0)).view(5, 3).t())
        assert large.grad == 60_000 and (one_sided.grad == 4).all() and unused.grad is None


def test_an_abandoned_all_reduce_that_finishes_later_touches_no_gradient(pair):
    early, late, give_up = pair
    mine, theirs = parameter(1), parameter(3)
    until(early._connected.done, "the connection")
    give_up.set()
    with pytest.raises(Interrupted):
        early.average([mine])
    early.abandon()
    give_up.clear()
    late.average([theirs])
    assert (theirs.grad == 2).all() and (mine.grad == 1).all()


def test_a_replica_that_leaves_frees_the_one_that_waits(pair):
    stays, leaves, _ = pair
    leaves.abandon()
    with pytest.raises(LinkFailed):
        stays.average([parameter(1)])


def test_closing_ends_the_thread_though_a_peer_is_stuck(pair):
    waits, stuck, give_up = pair
    until(lambda: waits._connected.done() and stuck._connected.done(), "the connection")
    give_up.set()
    with pytest.raises(Interrupted):
        waits.average([parameter(1)])
    waits.close()
    assert waits.ended(60)


def test_a_sparse_gradient_is_refused(pair):
    sparse = parameter(1)
    sparse.grad = sparse.grad.to_sparse()
    with pytest.raises(mc.UnsupportedState, match="sparse=False"):
        pair[0].average([sparse])
