"""Snapshots of a GPT-2-small AdamW state on a GPU, beside a bare pinned copy and DCP.

python benchmarks/gpu.py [--steps 20] [--tokens 65536] [--json FILE]
"""

import argparse
import json
import statistics
import tempfile
import time
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import StagingOptions

import mithril_ckpt as mc
from mithril_ckpt.bench.competitors import reusable_stager
from mithril_ckpt.snapshot.copier import describe_copy_paths

DEVICE = torch.device("cuda", 0)
VOCABULARY, CONTEXT, WIDTH, LAYERS = 50257, 1024, 768, 12
MICROBATCH = 8
WARM_UP = 3
# The slower tiers are not what is measured here, and a timed schedule never stalls training.
RARELY = timedelta(days=1)


class Transformer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.positions = torch.nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        layers = (
            torch.nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.layers = torch.nn.Sequential(*layers, torch.nn.LayerNorm(WIDTH))

    def forward(self, tokens):
        logits = self.layers(self.tokens(tokens) + self.positions) @ self.tokens.weight.T
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def median_s(work, repeats, settle=lambda result: None):
    """Times `work` from an idle device. `settle` gets its result, outside the timing."""
    times = []
    for _ in range(WARM_UP + repeats):
        torch.cuda.synchronize()
        started = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - started)
        settle(result)
    return statistics.median(times[WARM_UP:])


def mean_step_s(step, steps):
    """No synchronisation between steps, as in a real loop, where the host runs ahead of the device."""
    for count in (WARM_UP, steps):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(count):
            step()
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / steps


def bare_copy_s(nbytes, repeats):
    on_device = torch.empty(nbytes, dtype=torch.uint8, device=DEVICE)
    on_host = torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)
    return {
        "bare pinned copy to the host": median_s(lambda: on_host.copy_(on_device), repeats),
        "bare pinned copy to the device": median_s(lambda: on_device.copy_(on_host), repeats),
    }


def mithril_s(state, train, steps, folder):
    seconds, counter = {}, iter(range(1, 1 << 30))
    with mc.Checkpointer(folder / "blocking", remote_every=RARELY) as ckpt:
        ckpt.restore(state)
        seconds["mithril snapshot with checksums"] = median_s(
            lambda: ckpt.save(next(counter), state), steps, lambda handle: handle.wait("memory")
        )
        seconds["mithril restore from memory"] = median_s(lambda: ckpt.restore(state), 3)
    with mc.Checkpointer(folder / "overlap", remote_every=RARELY, overlap=True) as ckpt:
        ckpt.restore(state)
        seconds["step with mithril"] = mean_step_s(lambda: (train(), ckpt.save(next(counter), state)), steps)
        logged = torch.zeros((), device=DEVICE)  # Reading a loss shares the copy engine with the snapshot.
        seconds["step with mithril, then item()"] = mean_step_s(
            lambda: (train(), ckpt.save(next(counter), state), logged.item()), steps
        )
    return seconds


def dcp_s(state, folder):
    options = StagingOptions(use_pinned_memory=True, use_async_staging=True, use_non_blocking_copy=True)
    tensors = {name: value.state_dict() for name, value in state.items()}
    with closing(reusable_stager(options)) as stager:

        def stage():
            response = dcp.async_save(
                tensors, checkpoint_id=folder / "dcp", async_stager=stager, no_dist=True
            )
            response.staging_completion.result()
            return response

        return {"DCP pinned async staging": median_s(stage, 3, lambda r: r.upload_completion.result())}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=20, help="timed repeats")
    parser.add_argument("--tokens", type=int, default=65536, help="tokens per optimizer step")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    if (steps := arguments.steps) < 1:
        parser.error("--steps must be at least 1")
    if not torch.cuda.is_available():
        print("skipped: torch sees no CUDA device")
        return

    model = Transformer().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    state = {"model": model, "optim": optimizer}
    tokens = torch.randint(VOCABULARY, (MICROBATCH, CONTEXT), device=DEVICE)

    def train():
        optimizer.zero_grad()
        for _ in range(max(1, arguments.tokens // tokens.numel())):
            with torch.autocast(DEVICE.type, torch.bfloat16):
                loss = model(tokens)
            loss.backward()
        optimizer.step()

    nbytes = 3 * sum(parameter.nbytes for parameter in model.parameters())
    before_s = mean_step_s(train, steps)
    with tempfile.TemporaryDirectory() as folder:
        seconds = bare_copy_s(nbytes, steps) | mithril_s(state, train, steps, Path(folder))
        # Measured on both sides, since a card slows as it warms.
        seconds["step alone"] = (before_s + mean_step_s(train, steps)) / 2
        seconds["step alone, then item()"] = mean_step_s(lambda: (train(), tokens[0, 0].item()), steps)
        seconds |= dcp_s(state, Path(folder))
    figures = {
        "card": torch.cuda.get_device_name(DEVICE),
        "path": describe_copy_paths()[str(DEVICE)],
        "state_bytes": nbytes,
        "seconds": seconds,
        "share_of_bare_rate": seconds["bare pinned copy to the host"]
        / seconds["mithril snapshot with checksums"],
        "step_overhead": seconds["step with mithril"] / seconds["step alone"] - 1,
    }
    print(f"{figures['card']}, {figures['path']}, {nbytes / 1e9:.2f} GB")
    for name, value in seconds.items():
        rate = "" if name.startswith("step") else f"{nbytes / value / 1e9:8.1f} GB/s"
        print(f"{name:36}{value * 1e3:9.1f} ms{rate}")
    print(f"share of the bare rate {figures['share_of_bare_rate']:.0%} (target: 90% or more)")
    print(f"step overhead {figures['step_overhead']:.2%} (target: under 1%)")
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
