"""An exchange on a GPU, against the double of NCCL. Its one peer is played by the test."""

import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import mithril_ckpt as mc
from mithril_ckpt.recovery import averaging, libnccl, nccl_link
from mithril_ckpt.recovery.averaging import Exchange, Interrupted, LinkFailed
from mithril_ckpt.recovery.monitor import Monitor
from mithril_ckpt.threads import background
from tests.recovery.jobs import Job
from tests.recovery.test_averaging import DTYPES, parameter
from tests.recovery.trainer import Fault, Script
from tests.support.agents import eventually
from tests.support.nccl_double import INIT_BYTES, RING_BYTES, NcclDouble

GPU = torch.device("cuda", 0)
PATIENCE_S = 30


@pytest.fixture
def nccl(tmp_path, monkeypatch):
    monkeypatch.setattr(averaging, "BUCKET_BYTES", 64)
    libnccl.library.cache_clear()
    double = NcclDouble(tmp_path, monkeypatch)
    yield double
    for communicator in double.communicators:
        communicator.aborted = True
    libnccl.library.cache_clear()


class Generation:
    """Our exchange, and a peer that sends back whatever we send, until it falls silent at `lost_at`."""

    def __init__(self, nccl, lost_at=None, *, index=0, earlier=(), parameters=()):
        self.over, self.lost, self._nccl = threading.Event(), threading.Event(), nccl
        self._lost_at, self._number = lost_at, len(nccl.communicators)
        store = dist.HashStore()
        self.exchange = Exchange(
            lambda: store, index, 2, GPU, self._wait, self.over.is_set, earlier, parameters
        )
        background("peer", self._play_peer)

    @property
    def communicator(self):
        return eventually(lambda: self._nccl.communicators[self._number :], PATIENCE_S)[0]

    def lose_peer(self):
        self._lost_at = "kernel"

    def average(self, parameters):
        """On a training thread of its own, which may hang."""
        outcome = Future()

        def train():
            try:
                outcome.set_result(self.exchange.average(parameters))
            except Exception as error:
                outcome.set_exception(type(error)(str(error)))

        background("training", train)
        return outcome

    def _wait(self, future):
        eventually(lambda: future.done() or self.over.is_set())
        return not self.over.is_set()

    def _play_peer(self):
        while not self.over.wait(0.002):
            ours = self._nccl.communicators[self._number :][:1]
            for sent in ours[0].folder.glob("*-*-0") if ours else ():
                phase, reply = sent.name.partition("-")[0], sent.with_name(sent.name[:-1] + "1")
                if reply.exists():
                    continue
                if phase == self._lost_at:
                    return self.lost.set()
                reply.symlink_to(sent if phase != "init" else __file__)  # Another card than ours.


@pytest.fixture
def begin(nccl):
    begun = []

    def begin(*args, **options):
        begun.append(Generation(nccl, *args, **options))
        return begun[-1]

    yield begin
    for generation in begun:
        generation.over.set()
        generation.exchange.abandon()


def check_averages(generation):
    parameters = [parameter(3, dtype) for dtype in (*DTYPES, torch.float64)]
    generation.average(parameters).result(PATIENCE_S)
    assert all((each.grad == 3).all() for each in parameters)  # Halved, and then doubled by the peer.


def check_aborts(nccl, generation, outcome, free):
    """With no word from the training thread, which may be waiting for the device."""
    assert generation.lost.wait(PATIENCE_S) and not outcome.done()
    generation.over.set()
    assert isinstance(outcome.exception(PATIENCE_S), Interrupted)
    eventually(lambda: generation.communicator.aborted, PATIENCE_S)
    nccl.card.synchronize()
    generation.exchange.abandon()
    assert generation.exchange.ended(PATIENCE_S)
    assert nccl.card.free + nccl.card.cached == free


def test_rings_are_connected_before_the_first_step_and_not_by_it(nccl, begin):
    free, generation = nccl.card.free, begin()
    eventually(lambda: generation.communicator.sums, PATIENCE_S)
    generation.exchange.make_way()
    assert not generation.communicator.blocking and generation.communicator.phase is None
    assert nccl.card.free + nccl.card.cached == free - INIT_BYTES - RING_BYTES
    check_averages(generation)


@pytest.mark.parametrize("phase", ["init", "rings", "kernel"])
def test_a_peer_that_is_lost_before_the_first_all_reduce_has_ended_hangs_nobody(nccl, begin, phase):
    free, generation = nccl.card.free, begin(phase)
    check_aborts(nccl, generation, generation.average([parameter(1)]), free)


def test_nor_does_one_that_is_lost_later_with_two_buckets_under_way(nccl, begin):
    free, generation = nccl.card.free, begin()
    check_averages(generation)
    generation.lose_peer()
    check_aborts(nccl, generation, generation.average([parameter(1) for _ in range(4)]), free)


def test_nor_does_a_first_rank_that_never_sends_its_id(nccl, begin):
    generation = begin(index=1)
    outcome = generation.average([parameter(1)])
    generation.over.set()
    assert isinstance(outcome.exception(PATIENCE_S), Interrupted)
    generation.exchange.abandon()
    assert generation.exchange.ended(PATIENCE_S) and not nccl.communicators


def test_a_rank_asks_for_the_id_ever_more_rarely(nccl, begin, monkeypatch):
    def pause(link, seconds):
        pauses.append(seconds)
        if sum(pauses) > 10:
            raise RuntimeError("waited for ten seconds")

    pauses = []
    monkeypatch.setattr(nccl_link.NcclLink, "_pause", pause)
    with pytest.raises(LinkFailed, match="ten seconds"):
        begin(index=1).exchange.make_way()
    assert len(pauses) < 20 and pauses == sorted(pauses) and pauses[0] <= 0.01


def fail_in_the_network(generation):
    check_averages(generation)
    generation.lose_peer()
    outcome = generation.average([parameter(1) for _ in range(4)])
    assert generation.lost.wait(PATIENCE_S)
    (generation.communicator.folder / "broken").touch()
    return outcome.exception(PATIENCE_S)


def test_a_network_error_is_a_failed_link_and_frees_the_device(nccl, begin):
    generation = begin()
    error = fail_in_the_network(generation)
    assert isinstance(error, LinkFailed) and "Connection closed by remote peer" in str(error)
    assert not any(kernel.is_alive() for kernel in nccl.card.kernels)


def test_no_watchdog_sees_our_failure_and_the_user_s_groups_keep_theirs(nccl, begin, monkeypatch):
    def make_group():
        theirs.append(dist.ProcessGroupNCCL(dist.HashStore(), 0, 1))

    def set_variable(name, value):  # Another thread could construct a group at just this moment.
        putenv(name, value)
        changed.append(name)

    theirs, changed, putenv = [], [], os.putenv
    monkeypatch.setattr(os, "putenv", set_variable)
    make_group()
    nccl.reach = lambda phase: make_group()
    assert isinstance(fail_in_the_network(begin()), LinkFailed)
    make_group()
    assert len(theirs) > 3 and all(group.watchdog.ends_process for group in theirs) and not changed
    assert [group.watchdog for group in nccl.groups if group not in theirs] == []


def test_a_regroup_on_a_full_card_reuses_the_old_communicator_s_memory_and_torch_s_cache(nccl, begin):
    nccl.card.free = INIT_BYTES + RING_BYTES + (40 << 20)
    nccl.card.fill_cache()
    old = begin()
    check_averages(old)
    nccl.card.fill_cache()
    old.exchange.abandon()
    check_averages(begin(earlier=[old.exchange]))
    assert nccl.pinned == 0


def test_an_algorithm_that_only_some_buckets_use_is_connected_before_the_card_fills(nccl, begin):
    parameters = [torch.nn.Parameter(torch.ones(count)) for count in (40_000, 500_000)]
    generation = begin(parameters=parameters)
    generation.exchange.make_way()
    nccl.card.fill_cache()
    for each in parameters:
        each.grad = torch.full_like(each, 3)
    generation.average(parameters).result(PATIENCE_S)
    assert generation.communicator.has_tree and all((each.grad == 3).all() for each in parameters)


def test_an_abort_that_hangs_holds_up_one_generation_only(nccl, begin, monkeypatch):
    stuck, release = begin(), threading.Event()
    check_averages(stuck)
    stuck.communicator.abort = release.wait
    stuck.exchange.abandon()
    try:
        for patience_s in (0.1, 3600):
            monkeypatch.setattr(nccl_link, "_EARLIER_PATIENCE_S", patience_s)
            check_averages(begin(earlier=[stuck.exchange]))
        assert not stuck.exchange.ended()
    finally:
        release.set()


def test_a_lost_store_ends_the_generation_for_the_thread_that_aborts():
    def lose_store(keys):
        raise mc.GroupStopped("the store is lost")

    settings = SimpleNamespace(stuck_after_s=1)
    view, observer = SimpleNamespace(generation=4), SimpleNamespace(pulse=None)
    monitor = Monitor(("me", 0), view, observer, settings, SimpleNamespace(last=None), None)
    assert not monitor.has_left(4) and monitor.has_left(3)
    monitor._guard(lose_store, SimpleNamespace(close=lambda: None))
    assert monitor.has_left(4)


def backward(generation, parameters, stream=None):
    """Each gradient is 3. With a `stream`, its hooks are called on that one, as FSDP2 calls them."""
    with generation.exchange.overlapping(), torch.cuda.stream(stream or torch.cuda.current_stream()):
        for each in reversed(parameters):
            each.grad = None
            (3 * each).sum().backward()


def begin_overlapping(begin):
    parameters = [parameter(None) for _ in range(6)]
    generation = begin(parameters=parameters)
    backward(generation, parameters)
    generation.average(parameters).result(PATIENCE_S)
    return generation, parameters


def test_an_overlapped_step_reads_from_the_device_once_and_keeps_two_buckets(nccl, begin):
    generation, parameters = begin_overlapping(begin)
    free, reads = nccl.card.free + nccl.card.cached, nccl.count_reads()
    backward(generation, parameters)
    assert len(generation.exchange._sent) == 5 and not reads
    assert generation.average(parameters).result(PATIENCE_S) is True
    assert reads == ["tolist"] and all((each.grad == 3).all() for each in parameters)
    eventually(lambda: nccl.card.free + nccl.card.cached == free, PATIENCE_S)


def test_a_bucket_is_filled_on_the_stream_of_its_gradients_in_the_training_stream_s_memory(nccl, begin):
    generation, parameters = begin_overlapping(begin)
    ours, training, theirs = nccl_link._stream_of(GPU), torch.cuda.current_stream(), torch.cuda.Stream()
    nccl.allocated_on.clear()
    backward(generation, parameters, theirs)
    generation.average(parameters).result(PATIENCE_S)
    assert theirs in ours.waited_for and theirs.waited_for == {training} and not training.waited_for
    assert nccl.allocated_on == {training}


def test_a_peer_that_is_lost_in_the_backward_pass_hangs_nobody(nccl, begin):
    free = nccl.card.free
    generation, parameters = begin_overlapping(begin)
    generation.lose_peer()
    backward(generation, parameters)
    check_aborts(nccl, generation, generation.average(parameters), free)
    assert all((each.grad == 3).all() for each in parameters)


def test_buckets_that_do_not_fit_on_the_card_go_through_host_memory(nccl, begin):
    nccl.card.free = INIT_BYTES + RING_BYTES + 16
    with pytest.warns(mc.CheckpointWarning, match="no room for a bucket"):
        check_averages(begin())
    assert nccl.pinned


def test_a_communicator_that_does_not_fit_is_a_failed_link_that_keeps_no_memory(nccl, begin):
    nccl.card.free = free = INIT_BYTES + (40 << 20)
    generation = begin()
    error = generation.average([parameter(1)]).exception(PATIENCE_S)
    assert isinstance(error, LinkFailed) and "out of memory" in str(error)
    eventually(lambda: nccl.card.free + nccl.card.cached == free, PATIENCE_S)


@pytest.mark.parametrize(("chosen", "used"), [(None, "^NVLS"), ("Ring", "Ring")])
def test_deterministic_algorithms_rule_out_sums_in_the_switch(begin, monkeypatch, chosen, used):
    monkeypatch.setenv("NCCL_ALGO", chosen or "")
    if chosen is None:
        monkeypatch.delenv("NCCL_ALGO")
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    check_averages(begin())
    assert os.environ["NCCL_ALGO"] == used


def test_without_the_library_gloo_serves_a_gpu(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(libnccl, "library", lambda: None)
    store, parameters = dist.HashStore(), [[parameter(1)], [parameter(3)]]
    pair = [
        Exchange(lambda: store, index, 2, GPU, lambda future: wait([future], PATIENCE_S).done, lambda: False)
        for index in range(2)
    ]
    with ThreadPoolExecutor() as pool:
        list(pool.map(Exchange.average, pair, parameters))
    for exchange in pair:
        exchange.close()
    assert all((each.grad == 2).all() for (each,) in parameters)


def test_one_rank_of_a_sharded_replica_that_cannot_connect_costs_one_try(tmp_path, sockets, monkeypatch):
    """Its sibling has connected, and waits for it in the step's first collective."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    script = Script(tmp_path, 3, (Fault(1, 0, "connect", "break link", rank=1),), fsdp=True, device="double")
    job = Job(script, replicas=2, spares=0, ranks=2).run()
    job.check_every_fault_fired()
    job.check_no_step_repeated()
    assert job.code == 0 and not job.notes("fenced")
    assert [note["cause"] for note in job.notes("retrying")] == ["the replicas could not connect: scripted"]
