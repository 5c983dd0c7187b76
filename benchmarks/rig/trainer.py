"""The processes that need torch: the real store, and a stand-in for the trainers of one node."""

import os
import threading
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
from torch.distributed import TCPStore

import mithril_ckpt as mc
from benchmarks.rig.stand_ins import RankThreads, StandInWorld, switch  # noqa: F401
from mithril_ckpt.recovery.store import serve
from mithril_ckpt.wire.channel import Channel

# The machine is overloaded, so nothing may count as a fault but a death.
# Real ranks are processes. Many threads at once in their first backward pass have crashed in torch.
_ONE_BACKWARD = threading.Lock()
_PATIENCE_S = 7200


def warm_up():
    """Before the fork: whatever a first step imports."""
    torch.set_num_threads(1)
    assert mc.Checkpointer and mc.ReplicaGroup
    shard = StandInShard(0, 1)
    shard.backward(0, 1)
    shard.optimizer.step()


def store(line, port):
    line.store = serve("127.0.0.1", port)
    line.tell("ready")


class StandInShard:
    """One rank's part of a tiny model. All its values are whole numbers, which a formula gives."""

    def __init__(self, rank, replicas):
        self._rank, self._replicas = rank, replicas
        self.model = torch.nn.ParameterList(torch.zeros(256) for _ in range(4))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1, momentum=1)
        # Private to the replica, and changing at every step: 5 KB, as with `mc.RNG()`.
        private = {"generator": torch.Generator(), "seen": torch.zeros(1)}
        self.state = {"model": self.model, "optimizer": self.optimizer, **private}

    def backward(self, replica, step):
        self.optimizer.zero_grad()
        self.state["generator"].manual_seed(self._sample(replica, step))
        self.state["seen"] += self._sample(replica, step)
        with _ONE_BACKWARD:
            (sum(part.sum() for part in self.model) * self._replicas * self._sample(replica, step)).backward()

    def check(self, replica, done):
        """That the state is what `done` steps leave, with every replica's gradient in each."""
        steps, replicas = range(1, done + 1), self._replicas
        first = self._sample(0, 0) * replicas + replicas * (replicas - 1) // 2
        weight = -sum((first + replicas * step) * (done + 1 - step) for step in steps)
        wanted = {weight}, sum(self._sample(replica, step) for step in steps), self._sample(replica, done)
        weights = {value for part in self.model for value in part.tolist()}
        found = weights, self.state["seen"].item(), self.state["generator"].initial_seed()
        if done and found != wanted:
            raise AssertionError(f"after step {done}, replica {replica} has {found} in place of {wanted}")

    def _sample(self, replica, step):
        return self._rank + replica + step


class _Gate:
    """Holds each rank at the start of a step until the driver allows it, and says when all are held."""

    def __init__(self, line, ranks):
        self._line, self._ranks, self._allowed = line, ranks, 0
        self._at, self._changed = {}, threading.Condition()
        line.orders["allow"] = self._allow

    def note(self, rank, step):
        with self._changed:
            self._at[rank] = step
            if list(self._at.values()) == [step] * self._ranks:
                self._line.tell("at", step)

    def wait(self, rank, step):
        with self._changed:
            if step > self._allowed:
                self.note(rank, step)
            self._changed.wait_for(lambda: step <= self._allowed)

    def _allow(self, step):
        with self._changed:
            self._allowed = step
            self._changed.notify_all()


def node(line, setup, launcher_port, ranks):
    """Plays `ranks` of a replica. Its first node also serves the store that torchrun would."""
    torch.set_num_threads(1)  # After a fork, torch remakes its thread pool at first use, without a lock.
    threads, gate = RankThreads(), _Gate(line, len(ranks))
    threads.install(setup.switch, real_gloo=setup.real_gloo)
    line.split_cpu = lambda total_s: _split_cpu(total_s, threads, ranks)
    line.count_root_requests()
    line.count_calls(
        Channel,
        "send",
        lambda channel, message, *_: channel.is_local and ("own agent requests", type(message).__name__),
    )

    def train(rank):
        patience = timedelta(seconds=_PATIENCE_S)
        launcher = TCPStore("127.0.0.1", launcher_port, timeout=patience, wait_for_workers=False)
        threads.worlds[rank] = StandInWorld(launcher, launcher_port, rank, setup.size.replica_ranks)
        shard = StandInShard(rank, setup.size.replicas)
        limits = dict.fromkeys(("spare_timeout", "stuck_after", "lease"), _PATIENCE_S)
        ckpt = mc.Checkpointer(setup.root, timeout=_PATIENCE_S)
        job = mc.ReplicaGroup(ckpt, shard.state, save_every=setup.save_every, **limits)
        if os.environ["MITHRIL_REPLICA"] == "spare":
            gate.note(rank, 0)
        for step in job.steps(1000):
            shard.check(job.replica, step - 1)
            gate.wait(rank, step)
            shard.backward(job.replica, step)
            if job.commit(shard.model):
                shard.optimizer.step()
        raise AssertionError("the loop has ended")

    def guarded(rank):
        try:
            train(rank)
        except BaseException:
            line.fail()

    if ranks[0] == 0:
        line.store = serve("127.0.0.1", launcher_port)
    line.orders["begin"] = lambda: [threads.start(rank, guarded) for rank in ranks]
    line.tell("ready")


def _split_cpu(total_s, threads, ranks):
    """By rank. The threads that serve stores count apart, and the ranks share the rest, such as Gloo's."""
    stores_s = 0.0
    for task in Path("/proc/self/task").iterdir() if ranks[0] == 0 else ():
        with suppress(OSError):
            if (task / "comm").read_text().startswith("pt_tcpstore"):
                stores_s += int((task / "schedstat").read_text().split()[0]) / 1e9
    own_s = threads.cpu_s()
    rest_s = (total_s - stores_s - sum(own_s[rank] for rank in ranks)) / len(ranks)
    return {rank: own_s[rank] + rest_s for rank in ranks} | ({"stores": stores_s} if ranks[0] == 0 else {})
