"""Replica recovery against a bare Gloo regroup and torchft, all in one run on one machine.

    python benchmarks/recovery.py regroup     # from SIGKILL to the survivors' next committed step
    python benchmarks/recovery.py restore     # a GPT-2 sized replica with its AdamW state, to a spare
    python benchmarks/recovery.py restart     # a whole group resumes, in a pool and each replica alone

Every process is forked from one server that has imported torch, and everything listens on loopback.
`restore` needs 14 GB of free memory, and most of a minute for each trial.
"""

import argparse
import logging
import multiprocessing
import os
import random
import signal
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from contextlib import contextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import torch.distributed as dist
from torch import nn

import mithril_ckpt as mc
from mithril_ckpt.recovery import store
from mithril_ckpt.restore import restorer
from mithril_ckpt.wire.local_agents import agents

REPLICAS, RESTARTED = 3, 6
EVENTS = []  # In a worker, what its replica group has reported.
TIMEOUT = timedelta(seconds=120)
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["__main__", "torch._dynamo", "torchft", "mithril_ckpt.recovery.group"])


class Workers:
    """Processes that each report (kind, time, value) tuples to the parent. Leaving kills them."""

    def __init__(self, worker, count, *args):
        self.pipes = [FORKS.Pipe() for _ in range(count)]
        self.processes = [
            FORKS.Process(target=_work, args=(worker, dict(os.environ), pipe, index, *args))
            for index, (_, pipe) in enumerate(self.pipes)
        ]
        for process in self.processes:
            process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        for agent in agents():  # The socket folder is this run's own.
            os.kill(agent.pid, signal.SIGKILL)

    def wait_for(self, index, kind, accept=lambda value: True):
        while True:
            if not self.pipes[index][0].poll(TIMEOUT.total_seconds()):
                raise TimeoutError(f"Worker {index} never reported {kind!r}.")
            heard, at, value = self.pipes[index][0].recv()
            if heard == kind and accept(value):
                return at, value

    def kill(self, index):
        at = time.time()
        os.kill(self.processes[index].pid, signal.SIGKILL)
        return at


def _work(worker, environment, pipe, index, *args):
    os.environ.update(environment)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The given buffer is not writable")
    BaseHTTPRequestHandler.log_message = lambda *_: None
    logging.getLogger("torchft").setLevel(logging.CRITICAL)
    events = logging.Handler()
    events.emit = lambda record: hasattr(record, "event") and EVENTS.append(record.event)
    logging.getLogger("mithril_ckpt").addHandler(events)
    worker(lambda kind, value=None: pipe.send((kind, time.time(), value)), index, *args)


def small_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256))
    return model, torch.optim.AdamW(model.parameters())


def large_model():
    """GPT-2 small's parameters. Only a bias trains, so that steps are quick and gradients take no room."""
    layer = [(2304, 768), (768, 768), (3072, 768), (768, 3072), *8 * [(1248,)]]
    shapes = [(50257, 768), (1024, 768), *12 * layer]
    model = nn.ParameterList(nn.Parameter(torch.full(shape, 0.5), requires_grad=False) for shape in shapes)
    model[-1].requires_grad_()
    return model, torch.optim.AdamW(model.parameters())


def fill_moments(model, optimizer):
    """As a first step would, this moves every parameter too, so no later snapshot shares the seed's bytes."""
    for parameter in model:
        parameter.detach().add_(0.125)
        moments = {name: torch.full_like(parameter, 0.25) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(1.0), **moments}


def backward(model):
    model.zero_grad()
    is_large = isinstance(model, nn.ParameterList)
    loss = model[-1].sum() if is_large else model(torch.randn(32, 256)).square().mean()
    loss.backward()


def set_gradients(model, flat):
    spans = flat.split([parameter.numel() for parameter in model.parameters()])
    for parameter, span in zip(model.parameters(), spans, strict=True):
        parameter.grad.copy_(span.view_as(parameter))


def bare_gloo(report, index, address, victim):
    """The floor: it is told who died, and has no vote, no private state and no fencing."""
    model, optimizer = small_model()
    members, client = list(range(REPLICAS)), store.connect(address, 60)
    while True:
        prefix = dist.PrefixStore(str(len(members)), client)
        dist.init_process_group("gloo", store=prefix, rank=members.index(index), world_size=len(members))
        try:
            while True:
                backward(model)
                flat = torch.cat([parameter.grad.view(-1) for parameter in model.parameters()])
                dist.all_reduce(flat)
                report("commit", (len(members), []))
                set_gradients(model, flat / len(members))
                optimizer.step()
        except RuntimeError:
            members.remove(victim)
        dist.destroy_process_group()


def loopback_http_transport():
    """torchft's own transport, which would listen on every interface."""
    from torchft.checkpointing import http_transport

    class Transport(http_transport.HTTPTransport):
        def address(self):
            return f"http://127.0.0.1:{self._server.server_port}/checkpoint/"

    http_transport._IPv6HTTPServer = lambda _, handler: ThreadingHTTPServer(("127.0.0.1", 0), handler)
    return Transport(TIMEOUT, num_chunks=0)


def with_torchft(report, index, lighthouse):
    import torchft

    server = torchft.manager.ManagerServer
    torchft.manager.ManagerServer = lambda **options: server(**{**options, "bind": "127.0.0.1:0"})
    model, optimizer = small_model()
    own_store = store.serve()
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        lambda saved: (model.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1])),
        lambda: (model.state_dict(), optimizer.state_dict()),
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr=own_store.host,
        store_port=own_store.port,
        lighthouse_addr=lighthouse,
        replica_id=f"replica{index}",
        hostname="127.0.0.1",
        checkpoint_transport=loopback_http_transport(),
    )
    while True:
        manager.start_quorum()
        backward(model)
        flat = torch.cat([parameter.grad.view(-1) for parameter in model.parameters()])
        manager.allreduce(flat).wait()
        if manager.should_commit():
            report("commit", (manager.num_participants(), []))
            set_gradients(model, flat)
            optimizer.step()


def take_place(index, replicas, address):
    os.environ.update(
        MITHRIL_STORE=address,
        MITHRIL_REPLICAS=str(replicas),
        MITHRIL_REPLICA=str(index) if index < replicas else "spare",
        MITHRIL_NODE=f"node-{index}",
    )


def with_mithril(report, index, address, root, large):
    take_place(index, REPLICAS, address)
    model, optimizer = large_model() if large else small_model()
    state = {"model": model, "optim": optimizer, "rng": mc.RNG()}
    options = {"on_fault": "replace" if large else "shrink", "save_every": 10**6, "lease": 30}
    ckpt = mc.Checkpointer(root, remote_every=10**6, peers=0, slots=2)
    reserve = ckpt.reserve
    ckpt.reserve = lambda state: (reserve(state), large and report("prepared"))
    with ckpt, mc.ReplicaGroup(ckpt, state, **options) as job:
        for step in job.steps(10**6):
            if large and (step == 3 or EVENTS):
                report("step", {event["kind"]: event for event in EVENTS})
                EVENTS.clear()
            if large and not optimizer.state:
                fill_moments(model, optimizer)
            backward(model)
            if job.commit(model):
                if not large:
                    report("commit", (len(job.members), [e["at"] for e in EVENTS if e["kind"] == "detected"]))
                optimizer.step()
                time.sleep(0.05 * large)


@contextmanager
def start_replicas(system, victim):
    server = store.serve()
    if system == "torchft":
        from torchft._torchft import LighthouseServer

        lighthouse = LighthouseServer(
            "127.0.0.1:0", 2, join_timeout_ms=100, quorum_tick_ms=10, heartbeat_timeout_ms=500
        )
        port = lighthouse.address().rpartition(":")[2]
        try:
            with Workers(with_torchft, REPLICAS, f"http://127.0.0.1:{port}") as workers:
                yield workers
        finally:
            lighthouse.shutdown()
    elif system == "bare Gloo":
        with Workers(bare_gloo, REPLICAS, store.address_of(server), victim) as workers:
            yield workers
    else:
        with (
            tempfile.TemporaryDirectory() as root,
            Workers(with_mithril, REPLICAS, store.address_of(server), root, False) as workers,
        ):
            yield workers


def kill_one(system, victim):
    """The time until the survivors have committed a step, and the times of detection that they report."""
    with start_replicas(system, victim) as workers:
        for _ in range(30):
            for index in range(REPLICAS):
                workers.wait_for(index, "commit", lambda value: value[0] == REPLICAS)
        time.sleep(random.uniform(0.02, 0.04))
        killed_at = workers.kill(victim)
        time.sleep(0.2)  # Reading the reports now would take CPU from the survivors.
        survivors = set(range(REPLICAS)) - {victim}
        ends = [workers.wait_for(index, "commit", lambda value: value[0] < REPLICAS) for index in survivors]
    return max(at for at, _ in ends) - killed_at, [at - killed_at for _, (_, seen) in ends for at in seen]


def regroup(trials):
    taken_s = {"bare Gloo": [], "torchft": [], "mithril": []}
    detected_s = []
    for trial in range(trials):
        for system, samples in taken_s.items():
            try:
                seconds, detections = kill_one(system, trial % REPLICAS)
            except TimeoutError as error:
                if system != "torchft":
                    raise
                print(f"torchft hung in trial {trial}, which is left out: {error}")
            else:
                samples.append(seconds)
                detected_s += detections
    print(f"From SIGKILL of one of {REPLICAS} replicas to the next committed step, {trials} trials:")
    medians = print_table({**taken_s, "  of which detection": detected_s})
    print(f"mithril / bare Gloo = {medians['mithril'] / medians['bare Gloo']:.2f} (target: at most 1.5)")
    print(f"mithril / torchft   = {medians['mithril'] / medians['torchft']:.2f} (target: below 1)")


def warm_free_memory():
    """A virtual machine may hand free pages back to its host, which makes first touches very slow."""
    torch.ones(4 << 30, dtype=torch.uint8)


def transport_end(report, index, which, handover):
    from mithril_ckpt.integrations.torchft import Transport

    transport = loopback_http_transport() if which == "http" else Transport()
    model, optimizer = large_model()
    if index == 0:
        fill_moments(model, optimizer)
        time.sleep(1)  # Until the receiver has built its model.
        warm_free_memory()
        report("sending")
        handover.put(transport.metadata())
        state = {"model": model.state_dict(), "optim": optimizer.state_dict()}
        transport.send_checkpoint([1], 1, state, TIMEOUT)
        signal.pause()
    saved = transport.recv_checkpoint(0, handover.get(), 1, TIMEOUT)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optim"])
    report("loaded", sum(p.nbytes + sum(t.nbytes for t in optimizer.state[p].values()) for p in model))


def restore(trials):
    taken_s = {"torchft HTTP": [], "mithril Transport": [], "mithril spare": [], "  of which restore()": []}
    for _ in range(trials):
        for name, which in (("torchft HTTP", "http"), ("mithril Transport", "mithril")):
            with Workers(transport_end, 2, which, handover := FORKS.Queue()) as workers:
                started_at, _ = workers.wait_for(0, "sending")
                ended_at, nbytes = workers.wait_for(1, "loaded")
                taken_s[name].append(ended_at - started_at)
            handover.close()
        server = store.serve()
        with (
            tempfile.TemporaryDirectory() as root,
            Workers(with_mithril, REPLICAS + 1, store.address_of(server), root, True) as workers,
        ):
            workers.wait_for(1, "step")
            workers.wait_for(REPLICAS, "prepared")
            time.sleep(4)  # The agents are still writing out the snapshot that seeded the replicas.
            killed_at = workers.kill(1)
            at, events = workers.wait_for(REPLICAS, "step")
            taken_s["mithril spare"].append(at - killed_at)
            taken_s["  of which restore()"].append(events["restored"]["seconds"])
    print(f"{nbytes / 1e9:.2f} GB into a replica that has built its model, {trials} trials.")
    print(
        "Transports: from send to loaded. Spare: from SIGKILL to its first step, with the donors' snapshot."
    )
    medians = print_table(taken_s)
    for name in ("mithril spare", "  of which restore()", "mithril Transport"):
        print(f"torchft HTTP / {name.strip()} = {medians['torchft HTTP'] / medians[name]:.2f}")


def until_step_2(report, index, address, root, pooled):
    take_place(index, RESTARTED, address)
    restorer.pays = lambda pool, *_: pooled and pool.is_open
    torch.manual_seed(0)
    model = nn.ParameterList(torch.rand(1 << 20) for _ in range(24))
    state = {"model": model, "optim": torch.optim.AdamW(model.parameters())}
    with mc.Checkpointer(root, peers=0, slots=2) as ckpt, mc.ReplicaGroup(ckpt, state, lease=30) as job:
        for step in job.steps(3):
            if step == 2:
                report("at step 2", ckpt.stats()["restore_seconds"])
                signal.pause()
            sum(part.sum() for part in model).backward()
            if job.commit(model):
                state["optim"].step()
                ckpt.save(step, state).wait("remote")


@contextmanager
def life(root, pooled):
    """Yields the slowest replica's time in `restore`, once the trainers are dead and their agents are not."""
    server = store.serve()
    with Workers(until_step_2, RESTARTED, store.address_of(server), root, pooled) as workers:
        seconds = max(workers.wait_for(index, "at step 2")[1] for index in range(RESTARTED))
        for index in range(RESTARTED):
            workers.kill(index)
        yield seconds


def restart(trials):
    taken_s = defaultdict(list)
    for _ in range(trials):
        for way in ("pool", "alone"):
            with tempfile.TemporaryDirectory() as root:
                with life(root, way == "pool"), life(root, way == "pool") as seconds:
                    taken_s[f"memory, {way}"].append(seconds)
                with life(root, way == "pool") as seconds:
                    taken_s[f"disk, {way}"].append(seconds)
    print(f"{RESTARTED} replicas of 302 MB resume, {trials} trials. The slowest replica's time in restore():")
    medians = print_table(dict(sorted(taken_s.items())))
    for tier in ("memory", "disk"):
        print(f"From {tier}: pool / alone = {medians[f'{tier}, pool'] / medians[f'{tier}, alone']:.2f}")


def print_table(taken_s):
    print(f"{'':24}{'median':>9}{'least':>9}{'most':>9}  ms")
    for name, samples in taken_s.items():
        figures = (statistics.median(samples), min(samples), max(samples))
        print(f"{name:24}" + "".join(f"{1000 * figure:9.1f}" for figure in figures))
    return {name: statistics.median(samples) for name, samples in taken_s.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("which", choices=["regroup", "restore", "restart"])
    parser.add_argument("--trials", type=int)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that workers and agents are ended too.
    with tempfile.TemporaryDirectory() as sockets:
        os.environ.update(MITHRIL_SOCKET_DIR=sockets, MITHRIL_HOST="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
        os.environ.update(OMP_NUM_THREADS="1", RUST_LOG="error")
        run, trials = {"regroup": (regroup, 9), "restore": (restore, 5), "restart": (restart, 5)}[
            arguments.which
        ]
        run(arguments.trials or trials)
