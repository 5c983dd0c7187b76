"""The part of `mithril demo` that kills a trainer, and then its node."""

import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from mithril_ckpt.demo import replicas
from mithril_ckpt.errors import CheckpointError
from mithril_ckpt.wire.agent_listener import Listener
from mithril_ckpt.wire.local_agents import Address, agents

_STEPS, _KILLED_AT = 30, 17
_Reports = dict[str, list[dict[str, Any]]]  # What a trainer printed, by event.


def show_all() -> bool:
    """All four parts. True if each run ended exactly as one without a fault."""
    with tempfile.TemporaryDirectory(prefix="mithril-demo-") as name:
        folder = Path(name).resolve()
        try:
            return _show_restarts(folder) & replicas.show(folder)
        finally:
            _kill_agents(folder)


def _show_restarts(folder: Path) -> bool:
    print(f"1. Train {_STEPS} steps with no checkpoints, for reference.", flush=True)
    reference = _train(None)
    losses, finished = reference["losses"][0], reference["finished"][0]
    print(f"   {finished['parameters']:,} parameters; loss {losses['first']:.2f} -> {losses['last']:.2f}")
    print(f"   SHA-256 of weights and optimizer state: {finished['digest'][:16]}\n")

    print("2. Save every step, SIGKILL the trainer, and resume.", flush=True)
    _show_saves(_train(folder / "crash", kill_at=_KILLED_AT))
    from_memory = _show_resume(_train(folder / "crash"), finished["digest"], "memory")

    print("3. The same, but the node is lost: its agent is killed and its local folder deleted.", flush=True)
    _show_saves(_train(folder / "loss", kill_at=_KILLED_AT, with_agent=True))
    shutil.rmtree(folder / "loss" / "local")
    return _show_resume(_train(folder / "loss"), finished["digest"], "remote") and from_memory


def _train(folder: Path | None, kill_at: int = 0, with_agent: bool = False) -> _Reports:
    places = [str(folder / "root"), str(folder / "local")] if folder else ["", ""]
    command = [sys.executable, "-m", "mithril_ckpt.demo.trainer", *places, str(_STEPS), str(kill_at)]
    environment = {**os.environ, "MITHRIL_LINGER": "120"}  # The memory must last until the resume.
    events: _Reports = {}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as trainer:
        assert trainer.stdout
        try:
            for line in trainer.stdout:
                event = json.loads(line)
                events.setdefault(event["event"], []).append(event)
                if "paused" in events:
                    break
            else:
                trainer.wait()
            if folder and with_agent:
                # Frozen first, or it would start another agent; and killed last, or the agent would flush.
                trainer.send_signal(signal.SIGSTOP)
                os.waitpid(trainer.pid, os.WUNTRACED)
                _kill_agents(folder)
        finally:
            trainer.kill()
    if trainer.returncode != (-signal.SIGKILL if kill_at else 0):
        raise CheckpointError(
            f"the demo's trainer exited with status {trainer.returncode}; its error is above"
        )
    return events


def _kill_agents(folder: Path) -> None:
    for agent in agents():
        if Path(agent.root).is_relative_to(folder):
            with suppress(ProcessLookupError):
                os.kill(agent.pid, signal.SIGKILL)
            address = Address.of(agent.root, agent.node)
            while not (listener := Listener.take(address)):  # Its lock is free once it is gone.
                time.sleep(0.01)
            listener.vacate()
            listener.close()


def _show_saves(events: _Reports) -> None:
    first, *saves = events["saved"]
    stall_ms = 1000 * statistics.median(save["save_s"] for save in saves)
    step_ms = 1000 * statistics.median(save["step_s"] for save in saves)
    detail = f"median; first save {1000 * first['save_s']:.0f} ms"
    print(f"   save stalls a {step_ms:.0f} ms step by {stall_ms:.1f} ms ({detail})")
    print(f"   killed after step {saves[-1]['step']}", flush=True)


def _show_resume(events: _Reports, digest: str, expected_tier: str) -> bool:
    restored, ended = events["restored"][0], events["finished"][0]["digest"]
    sources = ", ".join(f"{nbytes / 1e6:.1f} MB from {tier}" for tier, nbytes in restored["tiers"].items())
    print(f"   restored step {restored['step']} in {1000 * restored['seconds']:.0f} ms: {sources}")
    print(f"   ends with {ended[:16]}: {'bit-identical' if ended == digest else 'DIFFERENT'}\n", flush=True)
    return bool(ended == digest) and set(restored["tiers"]) == {expected_tier}
