"""Starts the worker processes of one launch, and passes on what rank 0 finds. No torch."""

import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Generator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from mithril_ckpt.bench.results import RowResult
from mithril_ckpt.bench.settings import WorkerConfig
from mithril_ckpt.errors import CheckpointError
from mithril_ckpt.save.interrupts import uninterrupted

_POLL_S = 0.1
_LOG_TAIL_BYTES = 3000


def launch(
    config: WorkerConfig, variables: Mapping[str, str] | None = None, *, own_sessions: bool = True
) -> Generator[RowResult, None, None]:
    """Close the iterator to end the workers early. With `own_sessions`, their children end too."""
    log_folder = Path(tempfile.mkdtemp(prefix="launch-", dir=config.folder))
    env = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "GLOO_SOCKET_IFNAME": "lo",
        "LOCAL_WORLD_SIZE": str(config.world),
        "MITHRIL_HOST": "127.0.0.1",
        "MITHRIL_NODE": "bench",
        "MITHRIL_SOCKET_DIR": os.path.join(config.folder, "sockets"),
        "MITHRIL_LINGER": "5",
        **(variables or {}),
    }
    with ExitStack() as stack:
        workers = []
        for rank in range(config.world):
            with open(log_folder / f"{rank}.log", "wb") as log:
                worker = subprocess.Popen(
                    [sys.executable, "-P", "-m", "mithril_ckpt.bench.worker", str(rank), str(log_folder)],
                    stdin=subprocess.PIPE,
                    stdout=log if rank else subprocess.PIPE,
                    stderr=log,
                    env=env,
                    start_new_session=own_sessions,
                )
            stack.callback(_end, worker, own_sessions)
            workers.append(worker)
            assert worker.stdin
            worker.stdin.write(msgspec.json.encode(config) + b"\n")
            worker.stdin.flush()  # It stays open: a worker leaves when its launcher does.
        assert workers[0].stdout
        answers, pending, ended = workers[0].stdout.fileno(), b"", False
        while True:
            with uninterrupted():  # Cut short, `poll` keeps a lock, and the wait in `_end` hangs.
                codes = [worker.poll() for worker in workers]
            if select.select([] if ended else [answers], [], [], _POLL_S)[0]:
                data = os.read(answers, 1 << 16)
                *lines, pending = (pending + data).split(b"\n")
                yield from (msgspec.json.decode(line, type=RowResult) for line in lines)
                ended = not data
            elif any(codes):
                raise _failure(codes, log_folder)
            elif None not in codes:
                return


def _failure(codes: list[int | None], log_folder: Path) -> CheckpointError:
    # The others usually fail because they lost this one, and a signal leaves no message.
    code, rank = min((code, rank) for rank, code in enumerate(codes) if code)
    tail = (log_folder / f"{rank}.log").read_bytes()[-_LOG_TAIL_BYTES:].decode(errors="replace").strip()
    how = "was killed; if memory ran out, lower --size" if code == -signal.SIGKILL else f"failed ({code})"
    return CheckpointError(f"rank {rank} of the benchmark {how}:\n{tail}")


def _end(worker: "subprocess.Popen[bytes]", with_group: bool) -> None:
    with suppress(ProcessLookupError, BrokenPipeError), worker:
        if with_group:
            os.killpg(worker.pid, signal.SIGKILL)
        worker.kill()
