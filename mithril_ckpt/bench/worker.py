"""One rank of a benchmark: `RANK LOG_FOLDER`, with a `WorkerConfig` on stdin. Rank 0 prints the results."""

import gc
import os
import shutil
import sys
import threading
import time
import warnings
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist

from mithril_ckpt.bench import (
    follow_row,
    frozen_rows,
    memory_row,
    new_processes,
    parity_row,
    rows,
    training_row,
)
from mithril_ckpt.bench.harness import Bench
from mithril_ckpt.bench.results import RowResult
from mithril_ckpt.bench.settings import WorkerConfig
from mithril_ckpt.errors import CheckpointError

_OTHER_ROWS = {
    "first": new_processes.first,
    "save_anew": new_processes.save_anew,
    "restore_anew": new_processes.restore_anew,
    "training": training_row.training,
    "memory": memory_row.memory,
    "follow": follow_row.follow,
    "frozen": frozen_rows.frozen,
    "frozen-peer": frozen_rows.frozen_peer,
    "parity": parity_row.parity,
}


def _leave_with_launcher() -> None:
    os.read(0, 1)
    os._exit(1)


def main(rank: int, log_folder: str) -> None:
    config = msgspec.json.decode(sys.stdin.buffer.readline(), type=WorkerConfig)
    threading.Thread(target=_leave_with_launcher, daemon=True).start()
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints goes to the log.
    warnings.simplefilter("ignore")
    store = dist.FileStore(os.path.join(log_folder, "store"), config.world)
    # Alone, DCP is faster without a process group.
    if config.world > 1:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=config.world)
    bench = Bench(config, rank)
    torch.set_num_threads(bench.threads)
    for row in config.rows:
        started_s, folder = time.monotonic(), Path(config.folder, row)
        folder.mkdir(exist_ok=True)
        bench.folder, bench.skipped = folder, []
        comparisons = (_OTHER_ROWS.get(row) or getattr(rows, row))(bench)
        bench.cleanup.close()
        gc.collect()
        bench.barrier()
        if rank == 0:
            shutil.rmtree(folder)
            result = RowResult(row, comparisons, bench.skipped, time.monotonic() - started_s)
            answers.write(msgspec.json.encode(result) + b"\n")
            answers.flush()
    if config.world > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]), sys.argv[2])
    except CheckpointError as error:
        sys.exit(str(error))
