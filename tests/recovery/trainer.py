"""The training script of the recovery tests, with faults scripted by replica, step and phase."""

import hashlib
import json
import logging
import os
import random
import signal
import sys
import threading
import time
import traceback
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import torch
import torch._dynamo  # The first optimizer imports it, which would take every forked rank a second.
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import mithril_ckpt as mc
from mithril_ckpt.recovery import (
    averaging,
    group,
    keepers,
    libnccl,
    links,
    nccl_link,
    replica_pool,
    store,
    watchdog,
)
from mithril_ckpt.recovery.group_keys import GroupKeys
from mithril_ckpt.recovery.incarnation import Incarnation
from mithril_ckpt.recovery.rules import membership
from mithril_ckpt.recovery.rules.membership import Stage
from mithril_ckpt.restore import pool
from mithril_ckpt.restore.pieces import Pieces
from mithril_ckpt.state.markers import undeclared
from mithril_ckpt.state.tensors import local_tensor
from mithril_ckpt.wire.local_agents import agents
from tests.support import network
from tests.support.forks import set_up_fork
from tests.support.nccl_double import NcclDouble

MICROBATCHES = 2


@dataclass(frozen=True)
class Fault:
    """Fires once, in the first process that gets there. A replica or a rank of None stands for any."""

    replica: int | None
    step: int
    phase: str
    action: str = "kill"
    rank: int | None = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class Script:
    folder: Path
    total: int
    faults: tuple[Fault, ...] = ()
    options: dict = field(default_factory=dict)
    fsdp: bool = False
    ckpt_options: dict = field(default_factory=dict)
    # Training holds at this step until the file `gate` exists; it marks progress meanwhile.
    gate_at: int | None = None
    break_at: int | None = None
    step_s: float = 0.0
    # Keeps a count that differs by replica and changes after the commit.
    late_counter: bool = False
    should_stop: bool = False
    # "cpu", "cuda", or "double" for the CPU with the double of NCCL between the replicas.
    device: str = "cpu"
    # The first layer is frozen: "undeclared", or in a `FrozenBase` that is "stored" or a "fingerprint".
    frozen: str | None = None
    # The last micro-batch goes through `job.backward`.
    overlap: bool = False
    # All replicas start with the same weights.
    alike: bool = False
    # No step is committed while a spare rehearses.
    awaits_spare: bool = False
    # The learning rate and a shared count change before the commit.
    early_changes: bool = False
    # Whatever starts on the node with this number fails at once.
    broken_node: int | None = None
    # The loop itself saves the steps that this divides.
    own_saves: int | None = None
    lr: float = 0.01
    dtype: torch.dtype = torch.float32  # Only this one can train.


class Batches:
    """A loader whose position differs by replica and cannot be worked out from the step."""

    def __init__(self):
        self.position = 0

    def next(self, replica, rank):
        self.position += 1 + replica + random.randrange(3)
        generator = torch.Generator().manual_seed(1000 * self.position + 10 * replica + rank)
        x = torch.randn(8, 12, generator=generator)
        return x, x[:, :4].sin()

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def build_model():
    return nn.Sequential(nn.Linear(12, 33), nn.BatchNorm1d(33), nn.ReLU(), nn.Dropout(0.3), nn.Linear(33, 4))


def build_state(model, lr=0.01):
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    return {
        "model": model,
        "optim": optimizer,
        "sched": scheduler,
        "data": Batches(),
        "rng": mc.RNG(),
        "loss": 0.0,
    }


def seed(replica, rank):
    torch.manual_seed(100 * replica + rank)
    random.seed(100 * replica + rank)


def backward(state, replica, rank, last=torch.Tensor.backward):
    model = undeclared(state["model"])
    for number in range(1, MICROBATCHES + 1):
        x, y = (each.to(model[0].weight.device) for each in state["data"].next(replica, rank))
        loss = nn.functional.mse_loss(model(x), y) / MICROBATCHES
        state["loss"] += loss.item()
        (last if number == MICROBATCHES else torch.Tensor.backward)(loss)


def digest(*values):
    sha = hashlib.sha256()
    for value in values:
        if isinstance(value, torch.Tensor):
            value = value.to_local() if isinstance(value, DTensor) else value
            sha.update(value.detach().cpu().numpy().tobytes())
        else:
            sha.update(repr(value).encode())
    return sha.hexdigest()[:16]


def digests(state):
    model, optimizer = undeclared(state["model"]), state["optim"]
    moments = [value for p in model.parameters() for _, value in sorted(optimizer.state.get(p, {}).items())]
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return {
        "shared": digest(*model.parameters(), *moments),
        "schedule": digest(optimizer.param_groups[0]["lr"], state["sched"].last_epoch),
        "buffers": digest(*model.buffers()),
        "rng": digest(torch.get_rng_state(), random.getstate(), *on_gpu),
        "data": digest(state["data"].position, state["loss"]),
    }


def refuse_the_card(*_, device=None, **__):
    """To buckets alone, since a full card still has room in torch's pool of small blocks."""
    if str(device).startswith("cuda") and sys._getframe(2).f_globals is vars(nccl_link):
        raise torch.OutOfMemoryError("scripted")


def refuse_connection(*_):
    raise ConnectionRefusedError("scripted")


class Trainer:
    def __init__(self, script):
        self.script, self.rank, self.job, self.step = script, int(os.environ["RANK"]), None, 0
        self.restoring, self.poisons, self.slow_s = -1, 0, 0.0

    def note(self, kind, **fields):
        replica = self.job.replica if self.job else None
        line = {"kind": kind, "pid": os.getpid(), "replica": replica, "rank": self.rank, "time": time.time()}
        with open(self.script.folder / "notes", "a") as notes:
            notes.write(json.dumps({**line, **fields}) + "\n")

    def reach(self, phase, step=None):
        if self.job is None and phase != "enrol":
            return
        here = (self.step if step is None else step, phase)
        for index, fault in enumerate(self.script.faults):
            is_mine = fault.rank in (None, self.rank) and fault.replica in (
                None,
                self.job and self.job.replica,
            )
            if (fault.step, fault.phase) != here or not is_mine:
                continue
            try:
                (self.script.folder / f"fired-{index}").touch(exist_ok=False)
            except FileExistsError:
                continue
            self.note("fault", index=index)
            self.fire(fault)

    def fire(self, fault):
        match fault.action:
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "freeze":
                signal.raise_signal(signal.SIGSTOP)  # Sent to the process, it would let this thread run on.
                self.note("woke")
            case "hang":
                threading.Event().wait()
            case "raise":
                raise ZeroDivisionError("scripted")
            case "sleep":
                time.sleep(fault.seconds)
            case "crawl":
                for _ in range(int(fault.seconds * 10)):
                    time.sleep(0.1)
                    self.job.progress()
            case "kill agent" | "kill node" | "freeze node":
                pid = next(agent.pid for agent in agents() if agent.node == os.environ["MITHRIL_NODE"])
                self.note("agent", agent=pid)
                number = signal.SIGSTOP if fault.action == "freeze node" else signal.SIGKILL
                os.kill(pid, number)
                if fault.action == "kill agent":
                    self.job._monitor.wait(lambda: False)
                os.kill(os.getpid(), number)
            case "flip weight" | "flip moment":
                weight = undeclared(self.state["model"])[4].weight
                tensor = (
                    weight if fault.action == "flip weight" else self.state["optim"].state[weight]["exp_avg"]
                )
                local_tensor(tensor, ()).detach().view(torch.int32)[0, 0] ^= 1 << 24  # Of the exponent.
            case "flip word":
                self.words[0] ^= 1
            case "nan":
                self.poisons = 1
            case "overflow":
                self.poisons = 2
            case "slow down":
                self.slow_s = fault.seconds
            case "cut":
                network.cut_this_node()
            case "hold" | "follow the first":
                while not (self.script.folder / ("let go" if fault.action == "hold" else "fired-0")).exists():
                    time.sleep(0.02)
            case "lose keepers":
                self.tap(keepers, "KeepPrivate", before=refuse_connection)
            case "no room":
                self.tap(torch, "empty", before=refuse_the_card)
            case "break link":
                raise averaging.LinkFailed("scripted")
            case _:
                raise ValueError(fault.action)

    def tap(self, owner, name, before=None, after=None):
        """Put fault points around a real function of the engine."""
        real = getattr(owner, name)

        def tapped(*args, **kwargs):
            before and before(*args, **kwargs)
            result = real(*args, **kwargs)
            after and after(*args, **kwargs)
            return result

        setattr(owner, name, tapped)

    def set_traps(self, ckpt, model):
        def in_step(phase):
            return lambda *_: self.job and self.job._phase == "aborted" and self.reach(phase)

        def note_vote(*_):
            """The step may have ended by the time that the store answers."""
            self.voting = self.step if self.job and self.job._phase == "aborted" else -1
            self.reach("vote", self.voting)

        def note_join(*_):
            if self.job and (view := self.job._monitor.view).catching_up and view.stage is Stage.RUN:
                self.reach("catch-up")

        waits = {"aborted": "device, commit", "between": "device, save"}
        averaging.BUCKET_BYTES = 256  # Several buckets, so that a rank can die between two.
        watchdog.FIRST_STEP_FACTOR = 3  # For a rehearsal alone.
        self.tap(averaging.Exchange, "_land", after=lambda *_: self.reach("all-reduce"))
        self.tap(averaging.Exchange, "average", after=lambda *_: self.reach("reduced"))
        # Before a generation's first step, `step` is still the last one's, or 0.
        self.tap(libnccl.Communicator, "connect", lambda *_: self.reach("connect"), self.note_link)
        self.tap(libnccl.Communicator, "all_reduce", lambda *_: self.reach("NCCL call"))
        # Where a rank would wait for its GPU: in `commit`, and between steps before a save.
        self.tap(Incarnation, "_await_device", lambda _: self.job and self.reach(waits.get(self.job._phase)))
        self.tap(GroupKeys, "await_version", after=in_step("bell"))
        self.tap(GroupKeys, "count", before=note_vote, after=lambda *_: self.reach("voted", self.voting))
        self.tap(
            membership,
            "advance",
            after=lambda view, *_, **__: view.stage is Stage.RUN and self.reach("tally"),
        )
        self.tap(
            GroupKeys, "ring", before=lambda keys, _: keys.last[1].step == self.step and self.reach("ring")
        )
        self.tap(Incarnation, "enrol", lambda _: self.reach("enrol"))
        self.tap(Incarnation, "join", note_join)
        self.tap(watchdog.Watchdog, "first_rank_is_still", after=lambda _: self.note("looked at rank 0"))
        # A resume has the step -1.
        pool.FEW_REPLICAS = 2
        self.tap(replica_pool.ReplicaPool, "agree", before=lambda *_: self.reach("share", -1))
        self.tap(replica_pool.ReplicaPool, "gather", after=lambda *_: self.note("gathered"))
        self.tap(replica_pool._CheckedLoad, "unpack", before=self.receive)
        self.tap(Pieces, "close", before=self.note_reads)
        self.tap(ckpt, "save", lambda step, *_, **__: self.reach("save", step))
        self.tap(
            ckpt,
            "restore",
            lambda _, step=None, **__: setattr(self, "restoring", -1 if step is None else step),
        )
        # The weights are in by now, and the rest is not.
        model.register_load_state_dict_post_hook(lambda *_: self.reach("restore", self.restoring))

    def receive(self, load, words):
        self.words = words
        self.reach("gather", -1)

    def note_reads(self, pieces):
        self.note("read", step=pieces.choice.snapshot.step, ranks=sorted(pieces._sources))

    def note_link(self, communicator, unique_id, index, size):
        self.note("nccl", size=size)

    def use_nccl_double(self):
        patch = SimpleNamespace(setattr=lambda owner, name, value, **_: setattr(owner, name, value))
        NcclDouble(self.script.folder, patch)
        group.device_for = links.device_for = lambda _: torch.device("cuda", 0)

    def run(self):
        script = self.script
        if os.environ["MITHRIL_NODE"].endswith(f"-{script.broken_node}"):
            raise OSError("scripted")
        # Only replica 0's weights count, so all others start with different ones.
        torch.manual_seed(0 if os.environ["MITHRIL_REPLICA"] == "0" or script.alike else os.getpid())
        model = build_model().to("cuda" if script.device == "cuda" else "cpu", script.dtype)
        if script.frozen:
            # Only where it is stored can one replica give another its base.
            is_given = script.frozen == "fingerprint" or os.environ["MITHRIL_REPLICA"] == "0"
            torch.manual_seed(1 if is_given else os.getpid())
            model[0].reset_parameters()
            model[0].requires_grad_(False)
        if script.device == "double":
            self.use_nccl_double()
        if script.fsdp:
            dist.init_process_group("gloo")
            for module in (model[0], model[4], model):
                fully_shard(module)
        self.state = state = {**build_state(model, script.lr), "counter": 0}
        if script.early_changes:
            state["tokens"] = mc.Replicated(0)
        if script.frozen in ("stored", "fingerprint"):
            state["model"] = mc.FrozenBase(model, store=script.frozen == "stored")
        options = {"save_every": 1000, "lease": 20, **script.options}
        with mc.Checkpointer(script.folder / "root", **script.ckpt_options) as ckpt:
            self.ckpt = ckpt
            self.set_traps(ckpt, model)
            with mc.ReplicaGroup(ckpt, state, **options) as job:
                self.job = job
                self.note("started")
                if job.replica is not None:
                    seed(job.replica, self.rank)
                self.train(job, state)
            self.note("finished", digests=digests(state), counter=state["counter"])

    def save_by_itself(self):
        handle = self.ckpt.save(self.step, self.state)
        try:
            handle.wait()
        except mc.SnapshotDropped as error:
            self.note("dropped", step=self.step, message=str(error))

    def is_finite(self):
        gradient = undeclared(self.state["model"])[4].weight.grad
        return bool(local_tensor(gradient, ()).isfinite().all())

    def last_backward(self, loss):
        if self.poisons:
            loss, self.poisons = loss * float("nan"), self.poisons - 1
        (self.job.backward if self.script.overlap else torch.Tensor.backward)(loss)

    def await_rehearsal(self):
        """Real steps are long enough for a spare to be in time. Ours are not."""
        own = self.job._monitor
        if self.job._rehearsal is None:
            own.wait(lambda: all(not s.rehearsal or s.rehearsal.done for s in own.view.spares))

    def train(self, job, state):
        script, model = self.script, undeclared(state["model"])
        for self.step in job.steps(script.total):
            while self.step == script.gate_at and not (script.folder / "gate").exists():
                time.sleep(0.02)
                job.progress()
            if job._rehearsal:
                self.note("rehearsal", step=self.step, position=state["data"].position)
            self.reach("start")
            if script.early_changes:
                state["optim"].param_groups[0]["lr"] = 0.01 / self.step
                state["tokens"].value += 8
            backward(state, job.replica, self.rank, self.last_backward)
            self.reach("forward")
            time.sleep(script.step_s + self.slow_s)
            if script.awaits_spare:
                self.await_rehearsal()
            if job.commit(state["model"]):
                finite = script.fsdp or self.is_finite()
                self.note("commit", step=self.step, members=job.members, finite=finite)
                if not finite:  # As a GradScaler does.
                    state["optim"].zero_grad()
                    continue
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                state["optim"].step()
                self.reach("optimizer")
                state["optim"].zero_grad()
                state["sched"].step()
                state["counter"] += script.late_counter * (1 + job.replica)
                if script.own_saves and self.step % script.own_saves == 0:
                    self.save_by_itself()
                if script.should_stop and self.ckpt.should_stop(self.step):
                    break
                if self.step == script.break_at and job.replica == 1:
                    break
            else:
                self.note("retry", step=self.step)


class Events(logging.Handler):
    def __init__(self, trainer):
        super().__init__()
        self.trainer = trainer

    def emit(self, record):
        print(os.getpid(), record.getMessage(), file=sys.stderr)
        if event := getattr(record, "event", None):
            self.trainer.note(**event)


def main(environment, script):
    os.setsid()
    set_up_fork(environment)
    network.enter_own_node()
    # The fork server outlives a test, and with it the descriptors through which pytest captures output.
    log = os.open(script.folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1), os.dup2(log, 2)
    trainer = Trainer(script)
    logging.getLogger("mithril_ckpt").addHandler(Events(trainer))
    warnings.showwarning = lambda message, *_, **__: trainer.note("warning", message=str(message))
    try:
        trainer.run()
    except BaseException as error:
        trainer.note("error", error=type(error).__name__, message=str(error))
        traceback.print_exc()
        sys.exit(1)


def be_watched(environment, root, address):
    """A rank that has forked a worker, as a data loader does."""
    os.environ.update(environment)
    client, ckpt = store.connect(address, 60), mc.Checkpointer(root)
    ckpt.join(client, replica=1, members=[0, 1], generation=1)
    client.set("address", ckpt.watch(print).address)
    if child := os.fork():
        client.set("child", str(child))
    signal.pause()
