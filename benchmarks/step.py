"""The healthy step of a replica group beside DDP, HSDP and torchft, all in one run on one machine.

    python benchmarks/step.py [--samples 5] [--gbits 2] [plain] [fsdp] [buffer]

Two replicas train a 100 MB model with SGD, as one rank each or as two FSDP2 ranks each. All contenders stay
alive and take turns. A sample is one turn's time a step, and the tables give the median. The group has
its default options, so the run ends before its first scheduled snapshot.

It runs in network namespaces of its own. For the limited link each replica has one, and `tc` holds the link
between them to the rate in each direction. It needs util-linux, iproute2 and 12 GB of free memory.
"""

import argparse
import ctypes
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from recovery import FORKS, Workers, loopback_http_transport
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

import mithril_ckpt as mc
from mithril_ckpt.recovery import store
from mithril_ckpt.wire.local_agents import agents

REPLICAS, WIDTH, ROWS = 2, 1024, 128
OVERLAPPED, AT_COMMIT = "ReplicaGroup, `job.backward`", "ReplicaGroup, `loss.backward`"
_CLONE_NEWNET = 0x40000000


class Scene(NamedTuple):
    title: str
    ranks: int  # In a replica.
    steps: int  # In a sample.
    has_buffer: bool = False


SCENES = {
    "plain": Scene("100 MB, one rank a replica", ranks=1, steps=2),
    "fsdp": Scene("100 MB, two FSDP2 ranks a replica", ranks=2, steps=1),
    "buffer": Scene("A constant 50 MB buffer, CPU time a rank", ranks=1, steps=10, has_buffer=True),
}


class Place(NamedTuple):
    """Where a replica runs."""

    host: str = "127.0.0.1"
    interface: str = "lo"
    namespace: str | None = None


class Rank:
    """What the contenders share: the model, the data, and waiting for their turn."""

    def __init__(self, report, index, scene, places, address, orders):
        self.report, self.index, self.scene, self.orders = report, index, scene, orders[index]
        self.replica, self.rank = divmod(index, scene.ranks)
        self.place, self.address = places[self.replica], address
        if self.place.namespace:
            with open(self.place.namespace) as namespace:
                if ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET):
                    raise OSError(f"Cannot enter {self.place.namespace}.")
        os.environ.update(MITHRIL_HOST=self.place.host, GLOO_SOCKET_IFNAME=self.place.interface)
        self.store = store.connect(address, 60)
        torch.manual_seed(0)
        if scene.has_buffer:
            self.model = nn.Sequential(nn.Linear(WIDTH, 16))
            self.model.register_buffer("table", torch.randn(50_000_000 // 4))
        else:
            blocks = (nn.Sequential(*self._layer(), *self._layer()) for _ in range(11))
            self.model = nn.Sequential(nn.Linear(WIDTH, WIDTH), *blocks, nn.Linear(WIDTH, WIDTH))
        self.batch = torch.randn(ROWS // scene.ranks, WIDTH, generator=torch.Generator().manual_seed(index))

    @staticmethod
    def _layer():
        return nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.ReLU()

    def shard(self, mesh):
        for module in (*self.model[1:-1], self.model):
            fully_shard(module, mesh=mesh)

    def shard_in_replica(self):
        if (ranks := self.scene.ranks) > 1:
            own = dist.PrefixStore(f"replica {self.replica}", self.store)
            dist.init_process_group("gloo", store=own, rank=self.rank, world_size=ranks)
            self.shard(init_device_mesh("cpu", (ranks,)))

    def optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.001)

    def loss(self, model=None):
        self.model.zero_grad()
        return (model or self.model)(self.batch).square().mean()

    def turns(self):
        """Yields once for each step to take."""
        while True:
            yield from range(self.orders.get())
            self.report("done")


def with_torch(*args):
    me = Rank(*args)
    dist.init_process_group("gloo", store=me.store, rank=me.index, world_size=REPLICAS * me.scene.ranks)
    if me.scene.ranks > 1:
        me.shard(init_device_mesh("cpu", (REPLICAS, me.scene.ranks), mesh_dim_names=("replicate", "shard")))
        model = me.model
    else:  # A replica group does not broadcast buffers either.
        model = nn.parallel.DistributedDataParallel(me.model, broadcast_buffers=False)
    optimizer = me.optimizer()
    for _ in me.turns():
        me.loss(model).backward()
        optimizer.step()


def with_torchft(*args):
    """Through its DDP wrapper, or FSDP2's hook as torchtitan sets it."""
    import torchft

    me = Rank(*args)
    me.shard_in_replica()
    host, server = me.place.host, torchft.manager.ManagerServer
    torchft.manager.ManagerServer = lambda **options: server(**{**options, "bind": f"{host}:0"})
    if me.rank == 0:
        own_store = store.serve(host)
        me.store.set(f"port {me.replica}", str(own_store.port))
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        me.model.load_state_dict,
        me.model.state_dict,
        min_replica_size=REPLICAS,
        rank=me.rank,
        world_size=me.scene.ranks,
        store_addr=host,
        store_port=int(me.store.get(f"port {me.replica}")),
        lighthouse_addr=me.store.get("lighthouse").decode(),
        replica_id=f"replica{me.replica}",
        hostname=host,
        checkpoint_transport=loopback_http_transport(),
        init_sync=False,
    )
    model = me.model if me.scene.ranks > 1 else torchft.DistributedDataParallel(manager, me.model)
    for module in me.model.modules():
        if isinstance(module, FSDPModule):
            module.set_all_reduce_hook(lambda shard: manager.allreduce(shard).wait())
    optimizer = me.optimizer()
    for _ in me.turns():
        manager.start_quorum()
        me.loss(model).backward()
        if not manager.should_commit() or manager.num_participants() != REPLICAS:
            raise RuntimeError("torchft did not commit a step on all replicas.")
        optimizer.step()


def with_mithril(*args):
    me = Rank(*args)
    os.environ.update(
        MITHRIL_STORE=me.address,
        MITHRIL_REPLICAS=str(REPLICAS),
        MITHRIL_REPLICA=str(me.replica),
        MITHRIL_NODE=f"node-{me.replica}",
    )
    me.shard_in_replica()
    state = {"model": me.model, "optim": (optimizer := me.optimizer()), "rng": mc.RNG()}
    root, overlap = me.store.get("root").decode(), me.store.check(["overlap"])
    with mc.Checkpointer(root) as ckpt, mc.ReplicaGroup(ckpt, state) as job:
        for _ in zip(job.steps(10**6), me.turns(), strict=False):
            job.backward(me.loss()) if overlap else me.loss().backward()
            if not job.commit(me.model):
                raise RuntimeError("The replica group did not commit a step.")
            optimizer.step()


class System:
    """One job's processes, which step when they are told to."""

    def __init__(self, stack, worker, scene, places, **keys):
        self._server, count = store.serve(places[0].host), REPLICAS * scene.ranks
        for key, value in keys.items():
            self._server.set(key, value)
        self._orders = [FORKS.SimpleQueue() for _ in range(count)]
        self._workers = stack.enter_context(
            Workers(worker, count, scene, places, store.address_of(self._server), self._orders)
        )
        self._root = keys.get("root")

    def run(self, steps):
        """A step's time, and its CPU time a rank, with the store and any agents."""
        pids = [os.getpid(), *(process.pid for process in self._workers.processes)]
        pids += [agent.pid for agent in agents() if agent.root == self._root]
        cpu_s, started = sum(map(cpu_time_s, pids)), time.time()
        for orders in self._orders:
            orders.put(steps)
        ended = max(self._workers.wait_for(index, "done")[0] for index in range(len(self._orders)))
        return (ended - started) / steps, (sum(map(cpu_time_s, pids)) - cpu_s) / steps / len(self._orders)


def cpu_time_s(pid):
    return time.clock_gettime(~pid << 3 | 2)  # As clock_getcpuclockid makes it.


def measure(scene, places, samples):
    from torchft._torchft import LighthouseServer

    host = places[0].host
    with ExitStack() as stack:
        root = stack.enter_context(tempfile.TemporaryDirectory())
        contenders = {"HSDP" if scene.ranks > 1 else "DDP": System(stack, with_torch, scene, places)}
        if not scene.has_buffer:
            lighthouse = LighthouseServer(f"{host}:0", REPLICAS, join_timeout_ms=100, quorum_tick_ms=10)
            stack.callback(lighthouse.shutdown)
            address = f"http://{host}:{lighthouse.address().rpartition(':')[2]}"
            contenders["torchft"] = System(stack, with_torchft, scene, places, lighthouse=address)
            contenders[AT_COMMIT] = System(stack, with_mithril, scene, places, root=f"{root}/at-commit")
        contenders[OVERLAPPED] = System(
            stack, with_mithril, scene, places, root=f"{root}/overlapped", overlap="1"
        )
        for system in contenders.values():
            system.run(2)  # DDP and the group both settle their buckets in the second step.
        taken = {name: [] for name in contenders}
        for _ in range(samples):
            for name, system in contenders.items():
                taken[name].append(system.run(scene.steps))
    return taken


def print_table(title, taken, by_cpu):
    samples = {name: [1000 * pair[by_cpu] for pair in pairs] for name, pairs in taken.items()}
    medians = {name: statistics.median(values) for name, values in samples.items()}
    first = next(iter(taken))
    print(f"\n| {title} | Median, ms | Least | Most | Against {first} | CPU a rank, ms |")
    print("| --- |" + " ---: |" * 5)
    for name, values in samples.items():
        cpu_ms = 1000 * statistics.median(cpu_s for _, cpu_s in taken[name])
        times = f"{medians[name]:.1f} | {min(values):.1f} | {max(values):.1f}"
        print(f"| {name} | {times} | {medians[name] / medians[first]:.2f} | {cpu_ms:.1f} |")
    print()
    if not by_cpu:
        for other, limit, target in ((first, 1.05, "within 5%"), ("torchft", 1, "ahead")):
            ratio = medians[OVERLAPPED] / medians[other]
            verdict = "met" if ratio < limit else "MISSED"
            print(
                f"With `job.backward`, {ratio:.2f} times the step of {other} (target: {target}; {verdict})."
            )
    sys.stdout.flush()


def shell(*commands, namespace=None):
    for command in commands:
        subprocess.run(
            [*(["nsenter", f"--net={namespace}"] if namespace else []), *command.split()], check=True
        )


@contextmanager
def limited_link(gbits):
    """Two places. The first is in this process's namespace, with the stores."""
    holding = ["unshare", "--net", "sh", "-c", "echo; read line"]
    with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        places = [Place("10.0.0.1", "near"), Place("10.0.0.2", "far", f"/proc/{holder.pid}/ns/net")]
        shell(f"ip link add near type veth peer name far netns {holder.pid}")
        for host, interface, namespace in places:
            shell(
                "ip link set lo up",
                f"ip address add {host}/24 dev {interface}",
                f"ip link set {interface} up",
                f"tc qdisc add dev {interface} root tbf rate {gbits}gbit burst 1mb latency 50ms",
                namespace=namespace,
            )
        yield places


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenes", nargs="*", metavar="|".join(SCENES), type=SCENES.__getitem__)
    parser.add_argument("--samples", type=int, default=5)
    parser.add_argument("--gbits", type=float, default=2, help="the limited link's rate")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.inside:
        unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        os.environ.setdefault(
            "TORCH_CPP_LOG_LEVEL", "ERROR"
        )  # There is no DNS inside, which it would report.
        os.execvp("unshare", [*unshare, sys.executable, *sys.argv, "--inside"])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that workers and agents are ended too.
    with tempfile.TemporaryDirectory() as sockets, limited_link(arguments.gbits) as apart:
        os.environ.update(MITHRIL_SOCKET_DIR=sockets, OMP_NUM_THREADS="1", RUST_LOG="error")
        os.environ.update(PYTHONWARNINGS="ignore::FutureWarning")
        links = {"loopback": [Place()] * REPLICAS, f"{arguments.gbits:g} Gbit/s": apart}
        for scene in arguments.scenes or SCENES.values():
            for link, places in list(links.items())[: 1 if scene.has_buffer else None]:
                taken = measure(scene, places, arguments.samples)
                print_table(f"{scene.title}, {link}", taken, by_cpu=scene.has_buffer)


if __name__ == "__main__":
    main()
