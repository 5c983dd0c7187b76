"""Checks `mithril plan`'s model, and `mithril report`, against real jobs that are really killed.

    python benchmarks/goodput.py storage    # SIGKILL the trainer and its agent; resume from the root
    python benchmarks/goodput.py memory     # SIGKILL the trainer; resume from the agent's memory
    python benchmarks/goodput.py fencing    # SIGKILL one of three replicas; the others go on
    python benchmarks/goodput.py overhead   # what the event log adds to `save`

A short run with two kills gives the model its times. A second run is killed at seeded random moments, and
the model predicts it from the first run's times and those moments alone. A step sleeps, as a host does
while its GPU works. Trainers fork from a server that has imported torch, and a restarted one sleeps for two
seconds in place of its start-up. Saves, agents' starts, restores and regrouping are real.
"""

import argparse
import json
import logging
import multiprocessing
import os
import signal
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, pairwise, repeat
from pathlib import Path
from statistics import mean, median

from mithril_ckpt.admin.evidence import gather
from mithril_ckpt.admin.goodput import account
from mithril_ckpt.fleet.simulation import Fault, Fencing, Policy, Tier, random_faults, simulate
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire.local_agents import agents

STEP_S = 0.05
STATE_BYTES = 8 << 20
REPLICAS = 3
SAVE_EVERY = {"storage": 40, "memory": 2, "fencing": 40}
REMOTE_EVERY = 40
START_UP_S = 2.0
TIMEOUT_S = 120
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch._dynamo", "mithril_ckpt.recovery.group"])


def new_state():
    """Only "model" has gradients to average. "weights" is not frozen either, so every save moves it."""
    import torch

    tensors = {"model": torch.zeros(8), "weights": torch.randn(STATE_BYTES // 4)}
    return {key: torch.nn.ParameterList([tensor]) for key, tensor in tensors.items()}


def update(state):
    for module in state.values():
        module[0].detach().add_(1)


def train(strategy, folder, environment, delay_s):
    import mithril_ckpt as mc

    os.environ.update(environment)
    time.sleep(delay_s)
    logging.disable(logging.WARNING)
    state = new_state()
    model = state["model"]

    def note(kind, **fields):
        with open(folder / "notes", "a") as notes:
            notes.write(json.dumps({"kind": kind, "at_s": time.time(), "pid": os.getpid(), **fields}) + "\n")

    with mc.Checkpointer(folder / "root", remote_every=REMOTE_EVERY, peers=0) as ckpt:
        if strategy == "fencing":
            with mc.ReplicaGroup(ckpt, state, on_fault="shrink", save_every=SAVE_EVERY[strategy]) as job:
                for step in job.steps(10**9):
                    note("begin", step=step)
                    time.sleep(STEP_S)
                    model.zero_grad()
                    model[0].sum().backward()
                    if job.commit(model):
                        update(state)
                        note("step", step=step, share=len(job.members) / REPLICAS)
                        if (folder / "stop").exists():
                            break
            return
        restored = ckpt.restore(state)
        step = restored.step if restored else 0
        while not (folder / "stop").exists():
            step += 1
            note("begin", step=step)
            time.sleep(STEP_S)
            update(state)
            note("step", step=step, share=1.0)
            if step % SAVE_EVERY[strategy] == 0:
                ckpt.save(step, state)


@dataclass
class Run:
    """Times count from the first step's beginning."""

    duration_s: float
    begins: list
    steps: list
    kills: list  # (when, the pid that replaced the victim)
    reported: float
    lags_s: list


class Job:
    """The trainer processes. They append what they do to one file of notes."""

    def __init__(self, strategy, folder):
        self.strategy, self.folder = strategy, folder
        self.environment = dict(os.environ)
        (folder / "notes").touch()
        if strategy == "fencing":
            from mithril_ckpt.recovery import store

            self.store = store.serve()
            self.environment |= {
                "MITHRIL_STORE": store.address_of(self.store),
                "MITHRIL_REPLICAS": str(REPLICAS),
            }
        self.node_numbers = count() if strategy == "fencing" else repeat(0)
        self.processes = [self.start(str(i)) for i in range(REPLICAS if strategy == "fencing" else 1)]

    def start(self, replica="spare"):
        """A group's spare is on a new node, as in the model. One that keeps failing would have to wait."""
        node = f"node-{next(self.node_numbers)}"
        environment = self.environment | {"MITHRIL_NODE": node, "MITHRIL_REPLICA": replica}
        delay_s = START_UP_S if replica == "spare" else 0
        process = FORKS.Process(target=train, args=(self.strategy, self.folder, environment, delay_s))
        process.start()
        return process

    def notes(self, kind):
        notes = map(json.loads, (self.folder / "notes").read_text().split("\n")[:-1])
        return [note for note in notes if note["kind"] == kind]

    def training(self):
        return {note["pid"] for note in self.notes("begin")}

    def await_training(self):
        deadline_s = time.time() + TIMEOUT_S
        while not self.training() >= {process.pid for process in self.processes}:
            if time.time() > deadline_s or any(process.exitcode is not None for process in self.processes):
                raise SystemExit("A trainer did not start.")
            time.sleep(0.1)

    def kill_and_replace(self, place):
        """The replacement's pid. As in the model, a fault that finds an absent replica misses."""
        training = self.training()
        order = sorted(range(len(self.processes)), key=lambda i: self.processes[i].pid in training)
        index = order[min(int(place * len(order)), len(order) - 1)]
        if self.strategy == "fencing" and self.processes[index].pid not in training:
            return None
        if self.strategy == "storage":
            os.kill(self.processes[index].pid, signal.SIGSTOP)
            kill_agents()
        self.processes[index].kill()
        self.processes[index].join()
        self.processes[index] = self.start()
        return self.processes[index].pid


def kill_agents():
    for agent in agents():  # The socket folder is this benchmark's own.
        with suppress(ProcessLookupError):
            os.kill(agent.pid, signal.SIGKILL)


def run(strategy, faults, duration_s):
    with tempfile.TemporaryDirectory() as folder:
        job = Job(strategy, Path(folder))
        root, kills, committed_s = Root.at(job.folder / "root"), [], {}

        def wait_until(at_s):
            while (left_s := at_s - time.time()) > 0:
                for snapshot in root.committed():
                    committed_s.setdefault(snapshot.step, time.time())
                time.sleep(min(left_s, 0.05))

        try:
            job.await_training()
            zero_s = job.notes("begin")[0]["at_s"]
            for fault in faults:
                wait_until(zero_s + fault.at_s)
                if pid := job.kill_and_replace(fault.place):
                    kills.append((fault.at_s, pid))
            wait_until(zero_s + duration_s)
            job.await_training()
            (job.folder / "stop").touch()
            if any(process.join(TIMEOUT_S) or process.exitcode != 0 for process in job.processes):
                raise SystemExit("The job failed.")
            evidence = gather(root)
        finally:
            for process in job.processes:
                process.kill()
                process.join()
            kill_agents()
        begins, steps = (
            [note | {"at_s": note["at_s"] - zero_s} for note in job.notes(kind)] for kind in ("begin", "step")
        )
    done_s = {note["step"]: note["at_s"] + zero_s for note in steps}
    lags_s = [at_s - done_s[step] for step, at_s in committed_s.items() if at_s > done_s.get(step, at_s)]
    return Run(duration_s, begins, steps, kills, account(evidence.pages, evidence.now_s).goodput, lags_s)


def step_and_stall_s(strategy, run):
    """From one beginning to the next in one process, without a save between and with."""
    cycles = {False: [], True: []}
    for a, b in pairwise(sorted(run.begins, key=lambda note: (note["pid"], note["at_s"]))):
        if a["pid"] == b["pid"] and b["step"] == a["step"] + 1:
            cycles[a["step"] % SAVE_EVERY[strategy] == 0].append(b["at_s"] - a["at_s"])
    step_s = mean(cycles[False])
    return step_s, max(0.0, mean(cycles[True]) - step_s)


def policy_from(strategy, run):
    step_s, stall_s = step_and_stall_s(strategy, run)
    first_s = {note["pid"]: note["at_s"] for note in reversed(run.begins)}
    restarts_s = [first_s[pid] - at_s for at_s, pid in run.kills if pid in first_s]
    if not restarts_s or not run.lags_s:
        raise SystemExit("The run had no restart or no upload to time. Make it longer.")
    storage = Tier(REMOTE_EVERY, median(run.lags_s), mean(restarts_s))
    if strategy == "fencing":
        pause_s = mean(min(n["at_s"] for n in run.begins if n["at_s"] > at_s) - at_s for at_s, _ in run.kills)
        return Policy(step_s, stall_s, storage, fencing=Fencing(1 / REPLICAS, pause_s, storage.recovery_s))
    memory = Tier(SAVE_EVERY[strategy], 0.0, storage.recovery_s) if strategy == "memory" else None
    return Policy(step_s, stall_s, storage, memory)


def measured_goodput(strategy, run):
    """From the trainers' own notes: the last time that each kept step ran, by the share that took part."""
    steps = [note for note in run.steps if note["at_s"] <= run.duration_s]
    kept = {note["step"]: note["share"] for note in steps if note["step"] <= steps[-1]["step"]}
    return sum(kept.values()) * step_and_stall_s(strategy, run)[0] / run.duration_s


def check_model(arguments):
    strategy, first_s, duration_s = arguments.which, arguments.calibration_s, arguments.duration_s
    policy = policy_from(strategy, run(strategy, [Fault(0.2 * first_s), Fault(0.65 * first_s)], first_s))
    # The last restart has to end in time for the log to hold it.
    faults = random_faults(arguments.mtbi_s, duration_s - 2 * policy.storage.recovery_s, 0.0, arguments.seed)
    second = run(strategy, faults, duration_s)
    measured = measured_goodput(strategy, second)
    print(f"{strategy}: {duration_s:g} s, killed at {', '.join(f'{at_s:.1f}' for at_s, _ in second.kills)} s")
    print(f"  measured         {measured:.1%}")
    # The second line separates the model's own error from the machine's drift between the runs.
    for name, times in (("first", policy), ("same", policy_from(strategy, second))):
        pause = f", pause {times.fencing.pause_s * 1e3:.0f} ms" if times.fencing else ""
        print(
            f"  modelled         {simulate(times, faults, duration_s).goodput:.1%} from the {name} run's "
            f"step {times.step_s * 1e3:.1f} ms, stall {times.stall_s * 1e3:.1f} ms, "
            f"upload {times.storage.lag_s:.2f} s, restart {times.storage.recovery_s:.2f} s{pause}"
        )
    print(f"  mithril report   {second.reported:.1%}")


def overhead():
    import torch

    import mithril_ckpt as mc

    state, taken_s, checkpointers = {"weights": torch.zeros(1024)}, {"on": [], "off": []}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name in taken_s:
            os.environ["MITHRIL_LOG_INTERVAL"] = "30" if name == "on" else "0"
            checkpointers[name] = mc.Checkpointer(f"{folder}/{name}", remote_every=10**9)
        for step in range(1, 3001):
            for name in sorted(taken_s, reverse=step % 2):
                started_s = time.perf_counter()
                checkpointers[name].save(step, state)
                taken_s[name].append(time.perf_counter() - started_s)
                time.sleep(0.002)
        for ckpt in checkpointers.values():
            ckpt.close()
        log_bytes = sum(path.stat().st_size for path in Path(folder, "on", "events").glob("*/zarr.json"))
    on_us, off_us = (median(taken_s[name]) * 1e6 for name in ("on", "off"))
    print(f"save of 4 KiB, median of 3,000: {on_us:.0f} us with the log, {off_us:.0f} us without")
    print(f"the log after 3,000 saves: {log_bytes:,} bytes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("which", choices=[*SAVE_EVERY, "overhead"])
    parser.add_argument("--duration-s", type=float, default=120)
    parser.add_argument("--calibration-s", type=float, default=24)
    parser.add_argument("--mtbi-s", type=float, default=15)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as sockets:
        os.environ.update(MITHRIL_SOCKET_DIR=sockets, MITHRIL_HOST="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
        os.environ.update(OMP_NUM_THREADS="1")
        overhead() if arguments.which == "overhead" else check_model(arguments)
