"""The part of `mithril demo` that kills a replica. It runs the same launcher as `mithril run`."""

import hashlib
import json
import logging
import multiprocessing
import os
import signal
import time
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from mithril_ckpt.errors import CheckpointError

_REPLICAS, _STEPS, _VICTIM, _KILLED_AT = 3, 30, 1, 17
Events = list[dict[str, Any]]


def show(folder: Path) -> bool:
    """Print the timeline of one fault. True if the run ended exactly as one without it."""
    print(f"4. Train {_REPLICAS} replicas with a warm spare, and SIGKILL replica {_VICTIM}.", flush=True)
    reference = _run(folder / "calm", kill_at=0)
    events = _run(folder / "replicas", kill_at=_KILLED_AT)
    killed_at = next(event["at"] for event in events if event["kind"] == "killed")
    for event in sorted(events, key=lambda event: event["at"]):
        if event["at"] >= killed_at and "message" in event:
            print(f"   {1000 * (event['at'] - killed_at):+7.1f} ms  {event['kind']:<10}  {event['message']}")
    steps = [(event["replica"], event["step"]) for event in events if event["kind"] == "committed"]
    repeated = len(steps) - len(set(steps))
    identical = _digests(events) == _digests(reference) and len(_digests(events)) == _REPLICAS
    print(f"   committed steps repeated: {repeated}")
    print(f"   all replicas against a run with no fault: {'bit-identical' if identical else 'DIFFERENT'}\n")
    return identical and not repeated


def _digests(events: Events) -> dict[int, str]:
    return {event["replica"]: event["digest"] for event in events if event["kind"] == "finished"}


class _ForkedRank:
    """Forked from a server that has imported torch, which saves a few seconds. CUDA needs a fresh start."""

    def __init__(self, environment: dict[str, str], folder: Path, kill_at: int) -> None:
        on_gpu = bool(environment.get("CUDA_VISIBLE_DEVICES"))
        context: Any = multiprocessing.get_context("spawn" if on_gpu else "forkserver")
        context.set_forkserver_preload(["mithril_ckpt.recovery.group", "torch._dynamo"])
        self._process: BaseProcess = context.Process(target=_train, args=(environment, folder, kill_at))
        self._process.start()
        self.pid = self._process.pid or 0

    def poll(self) -> int | None:
        return self._process.exitcode


def _run(folder: Path, kill_at: int) -> Events:
    from mithril_ckpt.recovery import launcher

    folder.mkdir()
    layout = launcher.GroupShape(_REPLICAS, spares=1 if kill_at else 0)
    # On one GPU, since a spare on another could change NCCL's ring, and with it the order of the sums.
    job = launcher.Launcher(
        lambda env: _ForkedRank(env, folder, kill_at), layout, refill=False, max_restarts=0, most_gpus=1
    )
    level = launcher.logger.level
    launcher.logger.setLevel(logging.ERROR)  # The timeline says the same.
    try:
        code = job.run()
    finally:
        launcher.logger.setLevel(level)
    if code:
        raise CheckpointError(f"the demo's replicas ended with status {code}; their errors are above")
    return [json.loads(line) for line in (folder / "events").read_text().splitlines()]


class _Journal(logging.Handler):
    """A file of events that all replicas append to: the demo's own, and the engine's log records."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path

    def note(self, **event: object) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps({"at": time.time(), **event}) + "\n")

    def emit(self, record: logging.LogRecord) -> None:
        self.note(**getattr(record, "event", {"kind": "log"}), message=record.getMessage())


def _train(environment: dict[str, str], folder: Path, kill_at: int) -> None:
    import torch
    from torch import nn

    import mithril_ckpt as mc

    os.setsid()
    os.environ.update(environment)
    torch.set_num_threads(1)
    journal = _Journal(folder / "events")
    logging.getLogger("mithril_ckpt").addHandler(journal)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(256, 1024), nn.BatchNorm1d(1024), nn.GELU(), nn.Dropout(), nn.Linear(1024, 256)
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
    state = {"model": model, "optim": optimizer, "sched": scheduler, "rng": mc.RNG()}
    with mc.Checkpointer(folder / "root") as ckpt, mc.ReplicaGroup(ckpt, state) as job:
        doomed = job.replica == _VICTIM
        if job.replica is None:
            (folder / "spare is warm").touch()
        else:
            torch.manual_seed(job.replica)
        for step in job.steps(_STEPS):
            optimizer.zero_grad()
            inputs = torch.randn(32, 256, device=device)
            nn.functional.mse_loss(model(inputs), inputs.sin()).backward()
            if doomed and step == kill_at:
                while not (folder / "spare is warm").exists():
                    time.sleep(0.01)
                journal.note(kind="killed", message=f"Replica {_VICTIM} gets SIGKILL in step {step}.")
                os.kill(os.getpid(), signal.SIGKILL)
            if job.commit(model):
                optimizer.step()
                scheduler.step()
                journal.note(kind="committed", replica=job.replica, step=step)
    moments = (tensor for p in model.parameters() for tensor in optimizer.state[p].values())
    tensors = [*model.state_dict().values(), *moments]
    digest = hashlib.sha256(b"".join(tensor.cpu().numpy().tobytes() for tensor in tensors)).hexdigest()
    journal.note(kind="finished", replica=job.replica, digest=digest)
