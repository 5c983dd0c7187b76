"""Calls `mithril` in this process, and makes the runs that commands are tried on."""

import io
import json
import signal
import sys
import warnings
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import nn

import mithril_ckpt as mc
from mithril_ckpt.cli.main import main
from tests.support.processes import Launcher
from tests.support.runs import flip_bit as flip_bit


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@contextmanager
def _signals_put_back():
    """`mithril wait` ignores these, and so would every process that a later test starts."""
    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)}
    try:
        yield
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler)


def attempt(*args):
    """Through the real entry point, so an error that would reach a user as a traceback fails the test."""
    out, err = io.StringIO(), io.StringIO()
    with (
        patch.object(sys, "argv", ["mithril", *map(str, args)]),
        patch.object(warnings, "formatwarning", warnings.formatwarning),
        _signals_put_back(),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as ending:
            return Outcome(ending.code or 0, out.getvalue(), err.getvalue())
    return Outcome(0, out.getvalue(), err.getvalue())


def mithril(*args):
    outcome = attempt(*args)
    assert outcome.status == 0, outcome
    return outcome.out


def mithril_json(*args):
    return json.loads(mithril(*args, "--json"))


def state_at(step):
    return {"model": {"w": torch.full((3000,), float(step))}, "step": step}


def make_run(root, steps=(1, 2, 3), **options):
    with mc.Checkpointer(root, **{"keep": None, **options}) as ckpt:
        for step in steps:
            ckpt.save(step, state_at(step))
    return root


def save_once(root, state, step=1):
    with mc.Checkpointer(root) as ckpt:
        ckpt.save(step, state)
    return root


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tied_model(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(37, 10), nn.Linear(10, 10), nn.LayerNorm(10), nn.Linear(10, 37))
    model[3].weight = model[0].weight
    return model


def train_step(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(37)).square().mean().backward()
    optimizer.step()


def _save_sharded(me, root):
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh

    mesh, model = init_device_mesh("cpu", (3,)), tied_model()
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    train_step(model, optimizer)
    # Over one Zarr chunk, cut across its rows, and uneven both ways.
    wide = torch.arange(1201 * 1000, dtype=torch.float32).view(1201, 1000)
    extra = {"wide": distribute_tensor(wide, mesh, [Shard(1)]), "same": mc.Replicated(torch.arange(50))}
    private = {"mine": torch.full((4,), dist.get_rank())}
    save_once(
        root, {"model": model, "optim": optimizer, "extra": extra, "private": private, "rng": mc.RNG()}, 7
    )

    def gathered(tensors):
        return {k: (v.full_tensor() if isinstance(v, DTensor) else v).numpy() for k, v in tensors.items()}

    moments = {name: gathered(optimizer.state[p]) for name, p in model.named_parameters()}
    return {"model": gathered(model.state_dict()), "moments": moments, "wide": wide.numpy()}


@cache
def sharded_run(base):
    """Step 7 of three FSDP ranks, to be left unchanged; and its whole tensors, gathered by torch."""
    with closing(Launcher()) as launcher:
        return base / "sharded", launcher.job("aaa").call(_save_sharded, base / "sharded")[0]
