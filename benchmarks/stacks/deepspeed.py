"""How long a save blocks a DeepSpeed job: python -m benchmarks.stacks.deepspeed [--stages 1 2 3]

Two ranks train a bf16 model on the CPU. DeepSpeed's own saves write to the temporary folder, with no fsync.
Its decoupled save copies nothing, and makes the next optimizer step wait for the files, so that wait is shown
too. Its "fast" writer is left out: that has to be compiled against libaio.
"""

import argparse
import logging
import os
import shutil
import socket
import tempfile
import time
from functools import partial
from operator import add
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn

import mithril_ckpt as mc
from benchmarks.stacks.turns import WARM_UP, report, take_turns
from tests.stacks.deepspeed.stand_ins import use_cpu

WIDTH, LAYERS, TOKENS, RANKS = 384, 12, 16, 2


def engine_for(deepspeed, stage, **config):
    torch.manual_seed(0)
    layers = (
        nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        for _ in range(LAYERS)
    )
    config |= {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "torch_adam": True}},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1 << 22},
    }
    return deepspeed.initialize(model=nn.Sequential(*layers), config=config)[0]


def contender(engine, save, later):
    """`save` returns what the optimizer's next step must wait for, and what is left after that.

    A forward and a backward pass run before the first wait, whose time goes into `later`.
    """

    def begin(step):
        wait, rest = save(step)

        def finish():
            engine.backward(engine(torch.randn(TOKENS, WIDTH, dtype=torch.bfloat16)).float().square().mean())
            started, waits = time.perf_counter(), [None] * RANKS
            wait()
            dist.all_gather_object(waits, time.perf_counter() - started)
            later.append(max(waits))
            engine.step()
            rest()

        return finish

    return begin


def ours(engine, ckpt, step):
    handle = ckpt.save(step, {"model": engine})
    return handle.wait_copied, handle.wait


def own(engine, folder, step):
    engine.save_checkpoint(folder, tag=str(step))
    wait = engine._commit_decoupled_checkpoint if engine.checkpoint_engine.is_decoupled() else lambda: None
    return wait, lambda: dist.get_rank() or shutil.rmtree(folder)


def measure(deepspeed, stage, folder):
    plain = engine_for(deepspeed, stage)
    engines = {"save_checkpoint": plain}
    for name, decoupled in ("Python writer", False), ("decoupled", True):
        # Below ZeRO-3, DeepSpeed 0.20 fails to build a writer that is not data-parallel.
        writer = {"type": "python", "decoupled": decoupled, "data_parallel": "replica"}
        engines[f"save_checkpoint, {name}"] = engine_for(deepspeed, stage, checkpoint={"writer": writer})
    with (
        mc.Checkpointer(folder / f"run-{stage}", keep=1) as ckpt,
        mc.Checkpointer(folder / f"overlapped-{stage}", keep=1, overlap=True) as overlapped,
    ):
        saves = {"Mithril": (plain, partial(ours, plain, ckpt))}
        saves["Mithril, overlap=True"] = plain, partial(ours, plain, overlapped)
        saves |= {name: (engine, partial(own, engine, folder / "own")) for name, engine in engines.items()}
        later = {name: [] for name in saves}
        calls = take_turns({name: contender(*pair, later[name]) for name, pair in saves.items()})
    engines["save_checkpoint, decoupled"].checkpoint_engine.cleanup()
    title = f"DeepSpeed ZeRO-{stage}, {RANKS} ranks, {14 * LAYERS * 8 * WIDTH**2 / 1e6:.0f} MB"
    report(f"{title}, the call alone", calls)
    totals = {name: list(map(add, some, later[name][WARM_UP:])) for name, some in calls.items()}
    report(f"{title}, with the wait at the next step", totals)


def run_rank(rank, port, stages, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=RANKS)
    deepspeed = use_cpu()
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    for stage in stages:
        measure(deepspeed, stage, folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", type=int, nargs="+", default=[1, 2, 3])
    stages = parser.parse_args().stages
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CROSS_RANK="0", CROSS_SIZE="1")  # One machine.
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(run_rank, (port, stages, Path(folder)), RANKS)
