"""From a trainer's death under torchrun to the end of the first new step, beside DCP, split into its parts.

    python benchmarks/torchrun_restart.py [FOLDER] [--trials 5]

Two FSDP2 ranks train GPT-2 small with AdamW. They save a step, one gets SIGKILL, and torchrun starts both
again. Each contender has stored that very step, so neither repeats any work. DCP reads the page cache.
"""

import time

STARTED_AT = time.time()

import argparse  # noqa: E402
import json  # noqa: E402
import os  # noqa: E402
import signal  # noqa: E402
import statistics  # noqa: E402
import subprocess  # noqa: E402
import sys  # noqa: E402
import tempfile  # noqa: E402
from collections import defaultdict  # noqa: E402
from pathlib import Path  # noqa: E402

RANKS = 2
CONTENDERS = ("Mithril", "DCP")
# Each ends when the slower rank has done it.
PARTS = ("torchrun starts the ranks", "imports", "process group and model", "open and restore")
PARTS += ("forward and backward", "optimizer step")


def with_mithril(root, model, optimizer):
    """Restores, and returns a function that saves."""
    import mithril_ckpt as mc

    state, ckpt = {"model": model, "optim": optimizer}, mc.Checkpointer(root, remote_every=10**6)
    restored = ckpt.restore(state)
    assert not restored or list(restored.bytes_by_tier) == ["memory"], restored
    return lambda: (ckpt.reserve(state), ckpt.save(1, state).wait())


def with_dcp(root, model, optimizer):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state():
        return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))

    if root.exists():
        dcp.load(loaded := state(), checkpoint_id=root)
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optim"])
    return lambda: dcp.save(state(), checkpoint_id=root)


def trainer(contender, folder, scale):
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    from mithril_ckpt.bench.workloads import Transformer

    def digest():
        held = (one for p in model.parameters() for one in (p, *optimizer.state[p].values()))
        return sum(getattr(one, "_local_tensor", one).detach().view(-1)[::97].sum().item() for one in held)

    def step():
        model(
            torch.randint(model.tokens.num_embeddings, (1, min(64, model.positions.num_embeddings)))
        ).backward()
        ends.append(time.time())
        optimizer.step()
        optimizer.zero_grad()

    ends, attempt = [STARTED_AT, time.time()], int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    store, rank, world = next(dist.rendezvous("env://"))
    dist.init_process_group("gloo", store=dist.PrefixStore(str(attempt), store), rank=rank, world_size=world)
    with torch.device("meta"):
        model = Transformer(scale)
    for module in (*model.layers[:-1], model):
        fully_shard(module)
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.detach().to_local().fill_(0.0 if attempt else 0.01)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ends.append(time.time())
    save = (with_mithril if contender == "Mithril" else with_dcp)(folder / "run", model, optimizer)
    ends.append(time.time())
    if attempt:
        assert repr(digest()) == (folder / f"digest-{rank}").read_text(), "other values were restored"
        step()
        (folder / f"ends-{rank}").write_text(json.dumps([*ends, time.time()]))
        dist.barrier()
        os._exit(0)
    step()
    save()
    (folder / f"digest-{rank}").write_text(repr(digest()))
    dist.barrier()
    if rank == 0:
        (folder / "death").write_text(repr(time.time()))
        os.kill(os.getpid(), signal.SIGKILL)
    signal.pause()


def one_restart(contender, parent, scale):
    """The seconds of each part."""
    from mithril_ckpt.wire.local_agents import agents, await_exit

    with tempfile.TemporaryDirectory(dir=parent) as name, tempfile.TemporaryDirectory() as sockets:
        folder, environment = Path(name), {"MITHRIL_SOCKET_DIR": sockets, "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command += [f"--nproc-per-node={RANKS}", "--max-restarts=1", __file__, folder, f"--scale={scale}"]
        try:
            ran = subprocess.run(
                [*command, f"--trainer={contender}"],
                env=os.environ | environment,
                capture_output=True,
                text=True,
            )
        finally:
            for agent in agents(Path(sockets)):
                os.kill(agent.pid, signal.SIGKILL)
                await_exit(agent.pid, timeout_s=60)
        if ran.returncode:
            sys.exit(ran.stderr)
        by_rank = [json.loads((folder / f"ends-{rank}").read_text()) for rank in range(RANKS)]
        ends = [float((folder / "death").read_text()), *map(max, *by_rank)]
    return {part: ends[at + 1] - ends[at] for at, part in enumerate(PARTS)} | {"in all": ends[-1] - ends[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, help="on the disk that DCP is to use")
    parser.add_argument("--trials", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1.0, help="of the model's width")
    parser.add_argument("--trainer", choices=CONTENDERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.trainer:
        return trainer(arguments.trainer, arguments.folder, arguments.scale)
    samples = defaultdict(lambda: defaultdict(list))
    for _ in range(arguments.trials):
        for contender in CONTENDERS:
            for part, seconds in one_restart(contender, arguments.folder, arguments.scale).items():
                samples[part][contender].append(seconds)
    print(f"{'Seconds: median and range':28}" + "".join(f"{name:>24}" for name in CONTENDERS))
    for part, by_contender in samples.items():
        cells = (f"{statistics.median(s):.2f} ({min(s):.2f} to {max(s):.2f})" for s in by_contender.values())
        print(f"{part:28}" + "".join(f"{cell:>24}" for cell in cells))


if __name__ == "__main__":
    main()
