"""Takes one job through its phases, and counts what each costs. This runs in namespaces of its own.

Every phase but the idle one ends with a committed step, before which each rank has checked its values.
Pulses and ticks go by the clock, and an overloaded machine stretches a phase. So the idle phase measures
them, with all ranks in the middle of a step, and the other phases leave out that much for each second.
"""

import os
import selectors
import signal
import time
from collections import Counter, defaultdict
from multiprocessing.connection import Listener
from pathlib import Path
from typing import NamedTuple

from benchmarks.rig.processes import Forker
from benchmarks.rig.services import LAUNCHER_PORTS, STORE_PORTS
from mithril_ckpt.tiers.root import Root

_VICTIM = 1
_QUIET_S, _MOST_QUIET_TRIES = 0.2, 10


class Size(NamedTuple):
    replicas: int
    replica_nodes: int
    node_ranks: int = 8

    nodes = property(lambda self: self.replicas * self.replica_nodes)
    replica_ranks = property(lambda self: self.replica_nodes * self.node_ranks)
    ranks = property(lambda self: self.replicas * self.replica_ranks)


class Setup(NamedTuple):
    size: Size
    folder: str
    real_gloo: bool
    steps: int
    idle_s: float
    timeout_s: float

    root = property(lambda self: f"{self.folder}/root")
    switch = property(lambda self: f"{self.folder}/switch")
    save_every = property(lambda self: self.steps + 1)


class Name(NamedTuple):
    """Of a process. A `team` is the nodes of one replica or spare, and `life` counts their restarts."""

    kind: str
    life: int = 0
    team: int = 0
    node: int = 0


class Failed(Exception):
    """A phase did not happen as it should."""


class Crew:
    """Owns the lines to the processes, and the last thing of each kind that they said."""

    def __init__(self, folder, timeout_s):
        self.listener = Listener(f"{folder}/driver", backlog=4096)
        self.lines, self.said = {}, defaultdict(dict)
        self._pids, self._selector, self._timeout_s = {}, selectors.DefaultSelector(), timeout_s
        self._selector.register(self.listener._listener._socket, selectors.EVENT_READ)

    def named(self, kind):
        return [name for name in self.lines if name.kind == kind]

    def order(self, names, *order):
        for name in names:
            self.lines[name].send(order)

    def kill(self, names):
        for number in (signal.SIGSTOP, signal.SIGKILL):  # So that none outlives another long enough to act.
            for name in names:
                os.kill(self._pids[name], number)
        for name in names:
            self._selector.unregister(self.lines[name])
            self.lines[name].poll(None)
            self.lines.pop(name).close()

    def read(self, names=None):
        names = list(names or self.lines)
        self.said["reading"] = {}
        self.order(names, "read")
        self.wait("a reading", lambda: len(self.said["reading"]) == len(names))
        return self.said["reading"]

    def wait(self, what, ready):
        deadline_s = time.monotonic() + self._timeout_s
        while not ready():
            if time.monotonic() > deadline_s:
                raise Failed(f"waited {self._timeout_s:g} s for {what}")
            _check_room()
            for key, _ in self._selector.select(0.1):
                self._hear(key.data) if key.data else self._admit()

    def _admit(self):
        line = self.listener.accept()
        name, pid = line.recv()
        self.lines[name], self._pids[name] = line, pid
        self._selector.register(line, selectors.EVENT_READ, name)

    def _hear(self, name):
        try:
            kind, value = self.lines[name].recv()
        except (EOFError, OSError):
            raise Failed(f"{name} has died") from None
        if kind == "failed":
            raise Failed(f"{name} failed:\n{value}")
        self.said[kind][name] = value


def _check_room():
    """Stop before the rest of the machine suffers."""
    threads = int(Path("/proc/loadavg").read_text().split()[3].split("/")[1])
    if threads > int(os.environ["RIG_MOST_THREADS"]):
        raise Failed(f"the machine has {threads} threads, which is near its kernel.pid_max")
    if int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) < 1 << 19:
        raise Failed("the machine is nearly out of memory")


class Job:
    """Owns which nodes hold which replica, and the readings around each phase."""

    def __init__(self, setup):
        self._setup, self._size, self._crew = setup, setup.size, Crew(setup.folder, setup.timeout_s)
        address = self._crew.listener.address
        self._light = Forker("benchmarks.rig.services", address)
        self._heavy = Forker("benchmarks.rig.trainer", address)
        self._life, self._launcher_ports = 0, iter(LAUNCHER_PORTS)
        self._seats = {team: str(team) for team in range(self._size.replicas)}
        self._spans, self._newest = {}, 0

    def run(self, tell):
        """`tell` hears of each phase as it ends."""
        setup, spare = self._setup, self._size.replicas
        every = setup.save_every
        self._start(self._light, [(Name("wiretap"), "wiretap", [64 + self._size.ranks // 2], {})])
        self._start(self._light, [(Name("yardstick"), "yardstick", [], {})])
        self._start(self._heavy, [(Name("switch"), "switch", [setup.switch], {})])
        self._seats[spare] = "spare"
        self._start_agents()
        self._start_store()
        for phase, play in {
            "start": lambda: self._start_trainers(first_step=1),
            "warm-up": lambda: self._train(every - 1),
            "first save": lambda: self._save(every),
            "idle": lambda: time.sleep(setup.idle_s),
            "step": lambda: self._train(2 * every - 1),
            "save": lambda: self._save(2 * every),
            "unsaved step": lambda: self._train(2 * every + 1),
            "recovery": lambda: self._recover(2 * every + 2),
            "restart": lambda: self._restart(agents=False),
            "restart from root": lambda: self._restart(agents=True),
        }.items():
            before, started_s = self._crew.read(), time.monotonic()
            play()
            self._settle()
            self._spans[phase] = before, self._crew.read(), time.monotonic() - started_s
            tell(phase, self._spans[phase][2])

    def costs(self):
        played = [phase for phase in self._spans if phase not in ("warm-up", "unsaved step")]
        return {phase: self._cost(phase) for phase in played if "idle" in played}

    def _start(self, forker, orders):
        for name, function, args, env in orders:
            forker.start(name, function, *args, env=env)
            self._crew.wait(f"{name} to start", lambda name=name: name in self._crew.lines)
        self._crew.wait("processes to start", lambda: all(o[0] in self._crew.said["ready"] for o in orders))

    def _nodes(self, kind):
        for team in self._seats:
            for node in range(self._size.replica_nodes):
                number = team * self._size.replica_nodes + node
                env = {"MITHRIL_NODE": f"node-{number:04}", "MITHRIL_HOST": "127.0.0.1"}
                yield Name(kind, self._life, team, node), env

    def _start_agents(self):
        self._start(self._light, [(n, "agent", [self._setup.root], env) for n, env in self._nodes("agent")])

    def _start_store(self):
        self._start(self._heavy, [(Name("store", self._life), "store", [STORE_PORTS[self._life]], {})])

    def _start_trainers(self, first_step):
        crew, size, orders = self._crew, self._size, []
        ports = {team: next(self._launcher_ports) for team in self._seats}
        for name, env in self._nodes("node"):
            env["MITHRIL_STORE"] = f"127.0.0.1:{STORE_PORTS[self._life]}"
            env["MITHRIL_REPLICAS"], env["MITHRIL_REPLICA"] = str(size.replicas), self._seats[name.team]
            ranks = range(name.node * size.node_ranks, (name.node + 1) * size.node_ranks)
            orders.append((name, "node", [self._setup, ports[name.team], ranks], env))
        self._start(self._heavy, orders)
        crew.order(crew.named("node"), "begin")
        crew.wait("the job to start", lambda: all(name in crew.said["at"] for name in crew.named("node")))
        if (found := {crew.said["at"][name] for name in self._training()}) != {first_step}:
            raise Failed(f"the job began at steps {found}, and not at {first_step}")
        self._train(first_step)

    def _training(self):
        return [name for name in self._crew.named("node") if self._seats[name.team] != "spare"]

    def _train(self, last):
        crew, names = self._crew, self._training()
        crew.order(crew.named("node"), "allow", last)
        crew.wait(f"step {last}", lambda: all(crew.said["at"][name] == last + 1 for name in names))

    def _stored(self):
        return max((snapshot.step for snapshot in Root.at(self._setup.root).committed()), default=0)

    def _save(self, step):
        self._train(step)
        self._crew.wait(f"the root to hold step {step}", lambda: self._stored() == step)

    def _recover(self, step):
        crew = self._crew
        crew.kill([name for name in crew.named("node") if name.team == _VICTIM])
        self._seats[self._size.replicas] = self._seats.pop(_VICTIM)
        self._train(step)
        self._newest = step - 1  # The survivors have saved it for the spare.

    def _restart(self, *, agents):
        """From the newest step, which the agents hold in memory and have stored in the root."""
        crew = self._crew
        crew.kill(crew.named("node") + crew.named("store") + crew.named("agent") * agents)
        crew.wait(f"the root to hold step {self._newest}", lambda: self._stored() == self._newest)
        self._life += 1
        if agents:
            self._start_agents()
        self._start_store()
        self._start_trainers(first_step=self._newest + 1)

    def _settle(self):
        """Give the agents time to do what the phase left them."""
        before = None
        for _ in range(_MOST_QUIET_TRIES):
            counts = self._crew.read([Name("wiretap")])[Name("wiretap")]["counts"]
            now = {key: count for key, count in counts.items() if key[0] == "agent messages"}
            if now == before:
                return
            before = now
            time.sleep(_QUIET_S)

    def _cost(self, phase):
        """By the second if idle, by the step for steps, and otherwise in all."""
        counts, cpu_s = _spent(*self._spans[phase][:2])
        before, after, seconds = self._spans[phase]
        gross = Counter()
        share = 1 / {"idle": seconds, "step": self._setup.steps}.get(phase, 1)
        for (what, _), count in counts.items():
            gross[what] += count * share
        if phase != "idle":
            idle_counts, idle_cpu_s = _spent(*self._spans["idle"][:2])
            stretch = seconds / self._spans["idle"][2]
            counts -= Counter({key: count * stretch for key, count in idle_counts.items()})
            # Not the store's: it does nothing by its own clock, and its requests cost less in a crowd.
            ticking = {name for name in before if name.kind != "store"}
            cpu_s -= Counter({key: s * stretch for key, s in idle_cpu_s.items() if key[0] in ticking})
        details, busiest_s = defaultdict(dict), Counter()
        for (what, detail), count in counts.most_common():
            details[what][detail] = round(count * share, 1)
        for (name, part), spent_s in cpu_s.items():
            role = self._role(name, part, phase)
            busiest_s[role] = max(busiest_s[role], spent_s * share)
        threads = {name: reading["threads"] for name, reading in after.items()}
        laps = Counter(after[Name("yardstick")]["counts"]) - Counter(before[Name("yardstick")]["counts"])
        return {
            "seconds": seconds,
            "yardstick_s": laps["ns"] / max(1, laps["laps"]) / 1e9,
            "counts": {what: sum(found.values()) for what, found in details.items()},
            "with_idle": dict(gross),
            "cpu_s": dict(busiest_s),
            "all_cpu_s": sum(cpu_s.values()) * share,
            "threads": sum(threads.values()),
            "agent_threads": max(count for name, count in threads.items() if name.kind == "agent"),
            "details": details,
        }

    def _role(self, name, part, phase):
        if name.kind == "store":
            return "store"
        if name.kind == "agent":
            return "other agent" if name.team or name.node else "coordinator's agent"
        if part == "stores":
            return "replica's stores"
        if name.team == self._size.replicas and not phase.startswith("restart"):
            return "spare's rank"
        return "other rank" if part else "replica's rank 0" if name.team else "first rank"


def _spent(before, after):
    """Counts in all, and CPU seconds by (process, part of it), between two readings."""
    counts, cpu_s = Counter(), Counter()
    for name, reading in after.items():
        earlier = before.get(name, {"counts": {}, "cpu_s": {}})
        if name.kind != "yardstick":
            counts += Counter(reading["counts"]) - Counter(earlier["counts"])
        if name.kind in ("store", "agent", "node"):
            for part, spent_s in reading["cpu_s"].items():
                cpu_s[name, part] = spent_s - earlier["cpu_s"].get(part, 0)
    return counts, cpu_s
