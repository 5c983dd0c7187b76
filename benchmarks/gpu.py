"""Snapshots of a billion parameters with AdamW on a GPU, beside a bare pinned copy and DCP's staging.

docs/performance.md has the method. A missed target is reported, and does not change the exit status.
"""

import argparse
import faulthandler
import json
import signal
import statistics
import sys
import tempfile
import time
import warnings
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

import torch
from torch import nn
from torch.distributed.checkpoint.staging import StagingOptions
from torch.nn import functional

import mithril_ckpt as mc
from mithril_ckpt.bench.competitors import reusable_stager
from mithril_ckpt.bench.contenders import require_tier
from mithril_ckpt.format.pieces import MAX_STEP
from mithril_ckpt.snapshot.copier import describe_copy_paths
from mithril_ckpt.tiers.shared_memory import available_bytes

LEAST_SHARE, MOST_OVERHEAD, LEAST_PARAMETERS = 0.95, 0.01, 10**9
LAYERS, SEQUENCES = 20, 8  # The second is the size of a microbatch.
SLOTS = 3
# Student's t for a two-sided 95% interval, by the number of samples. More samples take the last.
T_VALUES = {5: 2.78, 6: 2.57, 7: 2.45, 8: 2.36, 9: 2.31, 10: 2.26}


@dataclass(frozen=True)
class Shape:
    width: int
    layers: int
    context: int = 1024
    vocabulary: int = 32768

    @classmethod
    def fitting(cls, device):
        """With fewer layers if the card, or the host with four copies of the state, has too little room."""
        width, state_bytes = 2048, 12 * 12 * 2048**2
        # Gradients and casts are half as much again. Activations take about 40 bytes for each input.
        on_card = (torch.cuda.mem_get_info(device)[0] - 8e9) / (
            1.5 * state_bytes + 40 * SEQUENCES * cls.context * width
        )
        on_host = 0.8 * available_bytes() / ((SLOTS + 1) * state_bytes) - 2
        return cls(width, max(1, int(min(LAYERS, on_card, on_host))))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.inputs, self.output = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        query, key, value = self.inputs(self.norm(x)).unflatten(-1, (3, 16, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.tokens = nn.Embedding(shape.vocabulary, shape.width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.positions = nn.Parameter(torch.zeros(shape.context, shape.width))
        blocks = (Block(shape.width) for _ in range(shape.layers))
        self.layers = nn.Sequential(*blocks, nn.LayerNorm(shape.width))

    def forward(self, tokens):
        logits = self.layers(self.tokens(tokens) + self.positions) @ self.tokens.weight.T
        return functional.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


class Training:
    """float32 parameters and fused AdamW, with autocast on a GPU. It has taken one step."""

    def __init__(self, shape, device, microbatches):
        with device:
            self.model = Transformer(shape)
        self.device, self._microbatches = device, microbatches
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6, fused=True)
        self.state = {"model": self.model, "optim": self.optimizer}
        self._batch = torch.randint(shape.vocabulary, (SEQUENCES, shape.context), device=device)
        self.tokens_per_step = microbatches * self._batch.numel()
        self.parameters = sum(parameter.numel() for parameter in self.model.parameters())
        self._on_gpu = device.type == "cuda"
        old_card = self._on_gpu and torch.cuda.get_device_capability(device) < (8, 0)
        self._dtype = torch.float16 if old_card else torch.bfloat16
        self.backward()
        self.optimizer.step()
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors())

    def backward(self):
        self.optimizer.zero_grad()
        for _ in range(self._microbatches):
            with torch.autocast(self.device.type, self._dtype, enabled=self._on_gpu):
                loss = self.model(self._batch)
            loss.backward()
        return loss.detach()

    def tensors(self):
        return [t.detach() for p in self.model.parameters() for t in (p, *self.optimizer.state[p].values())]

    def fingerprint(self):
        return torch.stack([t.view(torch.int32).sum().to(self.device) for t in self.tensors()]).tolist()

    def drain(self):
        if self._on_gpu:
            torch.cuda.synchronize()

    def mark(self):
        """The moment at which the device gets here. The host does not wait for it."""
        if not self._on_gpu:
            return time.perf_counter()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def seconds_between(self, first, last):
        self.drain()
        return first.elapsed_time(last) / 1e3 if self._on_gpu else last - first


class Alone:
    """No checkpointer. The others do something at these three moments."""

    def save(self):
        pass

    def before_update(self):
        pass

    def settle(self):
        """Outside every timing: wait until the last snapshot has ended."""


class Mithril(Alone):
    def __init__(self, training, ckpt, slots):
        self._training, self._ckpt, self._steps = training, ckpt, count(1)
        ckpt.restore(training.state)
        for _ in range(slots):  # The first save into each slot waits until it is pinned.
            self.save()
            training.optimizer.step()
            self.settle()

    def save(self):
        self._handle = self._ckpt.save(next(self._steps), self._training.state)

    def copy(self):
        self.save()
        self._handle.wait_copied()

    def settle(self):
        self._handle.wait("memory")

    def restore(self):
        require_tier(self._ckpt.restore(self._training.state), "memory")
        self._training.drain()

    def check(self):
        """A figure counts only if the bytes are right, even when the optimizer follows at once."""
        saved = self._training.fingerprint()
        self.save()
        self._training.optimizer.step()
        self.settle()
        self.restore()
        if self._training.fingerprint() != saved:
            raise RuntimeError("the restored state is not the saved one")


@contextmanager
def mithril(training, *, overlap, slots):
    options = {"remote_every": MAX_STEP, "overlap": overlap, "slots": slots}
    # Closed after an error too, or its agent would keep the slots.
    with tempfile.TemporaryDirectory() as root, closing(mc.Checkpointer(root, **options)) as ckpt:
        contender = Mithril(training, ckpt, slots)
        try:
            yield contender
            contender.check()
        finally:
            ckpt.save(MAX_STEP - 1, {"ended": True})  # Closing stores the newest step, so make it small.


class Dcp(Alone):
    """The staging of `async_save`, into pinned buffers that it reuses. Like Mithril, it writes nothing."""

    def __init__(self, training):
        self._training, self._on_gpu = training, training.device.type == "cuda"
        options = StagingOptions(
            use_pinned_memory=self._on_gpu, use_shared_memory=False, use_non_blocking_copy=self._on_gpu
        )
        self._stager = reusable_stager(options)
        self.close = self._stager.close
        self.copy()

    def save(self):
        if self._on_gpu:  # Its stream waits for nothing, and would copy in the middle of the last update.
            self._stager._staging_stream.wait_stream(torch.accelerator.current_stream())
        state = {name: value.state_dict() for name, value in self._training.state.items()}
        self._staged = self._stager.stage(state)

    def settle(self):
        self._staged.result()

    before_update = settle

    def copy(self):
        self.save()
        self.settle()


def time_call(training, call, settle=lambda: None):
    """From an idle device, with a state that has just changed."""
    training.optimizer.step()
    training.drain()
    started_s = time.perf_counter()
    call()
    seconds = time.perf_counter() - started_s
    settle()
    return seconds


def time_steps(training, saver, item=None, *, steps=2):
    """The mean time from one update to the next, on the device's clock, in a loop that is under way.

    Each holds one whole snapshot, and no snapshot follows the last. The first step only fills the pipeline.
    """
    marks, loss = [], torch.zeros((), device=training.device)
    for _ in range(1 + steps):
        if item == "before":
            loss.item()
        saver.save()
        if item == "after":
            loss.item()
        loss = training.backward()
        saver.before_update()
        training.optimizer.step()
        marks.append(training.mark())
    saver.settle()
    return training.seconds_between(marks[0], marks[-1]) / steps


def take_turns(trials, rounds):
    """Every other round goes backwards, so that a card that slows as it warms favours nobody."""
    samples = {name: [] for name in trials}
    for number in range(rounds):
        for name in reversed(trials) if number % 2 else trials:
            samples[name].append(trials[name]())
    return samples


def overhead(times, alone):
    """The mean over the rounds of what a step takes longer, and half the width of its 95% interval."""
    shares = [ours / theirs - 1 for ours, theirs in zip(times, alone, strict=True)]
    margin = T_VALUES[min(len(shares), max(T_VALUES))] * statistics.stdev(shares) / len(shares) ** 0.5
    return {"overhead": statistics.mean(shares), "margin": margin}


def verdict_on(overhead, margin):
    if overhead + margin < MOST_OVERHEAD:
        return "met"
    return "missed" if overhead - margin >= MOST_OVERHEAD else "unresolved: take more --samples"


class Figures:
    """Prints each figure, and rewrites the JSON file, as soon as it is known. A rehearsal gives none."""

    def __init__(self, path, facts):
        self._path, self._rehearsal = path, "rehearsal" in facts
        self._content = facts | {"finished": False, "rows": {}, "targets": {}}
        print(", ".join(f"{name}: {value}" for name, value in facts.items()))
        self._write()

    def _write(self):
        if self._path:
            self._path.write_text(json.dumps(self._content, indent=2) + "\n")

    def _put(self, section, name, row, text):
        if self._rehearsal:
            row, text = {"rehearsed": len(row.get("seconds", ()))}, "rehearsed"
        self._content[section][name] = row
        self._write()
        print(f"{name:70} {text}")

    def add(self, name, seconds, **more):
        self._put("rows", name, {"seconds": seconds, **more}, f"{statistics.median(seconds) * 1e3:8.1f} ms")

    def add_rate(self, name, seconds, nbytes):
        rate = nbytes / statistics.median(seconds) / 1e9
        self._put("rows", name, {"seconds": seconds, "bytes": nbytes, "gb_per_s": rate}, f"{rate:8.1f} GB/s")
        return rate

    def add_overhead(self, name, seconds, alone):
        added = overhead(seconds, alone)
        self._put(
            "rows", name, {"seconds": seconds, **added}, "{overhead:+8.2%} +- {margin:.2%}".format(**added)
        )
        return added

    def judge_rate(self, name, rate, bare_rate):
        share = rate / bare_rate
        verdict = "met" if share >= LEAST_SHARE else "missed"
        self._judge(f"{name}: {LEAST_SHARE:.0%} of the bare rate", share, verdict)

    def judge_overhead(self, name, added):
        self._judge(f"{name}: under {MOST_OVERHEAD:.0%} longer", added["overhead"], verdict_on(**added))

    def _judge(self, name, value, verdict):
        if self._content["parameters"] < LEAST_PARAMETERS:
            verdict = "not judged: the card or the host has no room for a billion parameters"
        self._put("targets", name, {"value": value, "verdict": verdict}, f"{value:8.2%} {verdict}")

    def finish(self):
        self._content["finished"] = True
        self._write()


def measure_blocking_copies(training, figures, rounds):
    """Returns the bare rate."""
    timed, on_gpu = partial(time_call, training), training.device.type == "cuda"
    # Torch rounds a pinned buffer up to a power of two, so this is the largest one within the state.
    on_device = torch.zeros(1 << training.nbytes.bit_length() - 1, dtype=torch.uint8, device=training.device)
    on_host = torch.empty(on_device.shape, dtype=torch.uint8, pin_memory=on_gpu).copy_(on_device)
    with mithril(training, overlap=False, slots=2) as ours:
        trials = {
            "bare pinned copy": partial(timed, partial(on_host.copy_, on_device)),
            "blocking save": partial(timed, ours.save, ours.settle),
            "bare pinned copy to the device": partial(timed, partial(on_device.copy_, on_host)),
            "restore from memory": partial(timed, ours.restore),
        }
        samples = take_turns(trials, rounds)
    rates = {
        name: figures.add_rate(name, seconds, on_host.nbytes if name.startswith("bare") else training.nbytes)
        for name, seconds in samples.items()
    }
    figures.judge_rate("blocking save", rates["blocking save"], rates["bare pinned copy"])
    return rates["bare pinned copy"]


def measure_overlapped_copy(training, ours, figures, rounds, bare_rate):
    name = "overlapped save until copied"
    seconds = [time_call(training, ours.copy, ours.settle) for _ in range(rounds)]
    figures.judge_rate(name, figures.add_rate(name, seconds, training.nbytes), bare_rate)


def measure_save_call(training, ours, figures, rounds, name):
    seconds = [time_call(training, ours.save, ours.settle) for _ in range(rounds)]
    figures.add(f"time in an overlapped save, {name}", seconds, bytes=training.nbytes)


def measure_steps(training, ours, figures, rounds):
    """A save after `item()` finds the device idle. An `item()` after a save shares the link with its copy."""
    timed = partial(time_steps, training)
    loops = {
        "step": {"alone": partial(timed, Alone()), "then a save": partial(timed, ours)},
        "step with item()": {
            "alone": partial(timed, Alone(), "before"),
            "then a save": partial(timed, ours, "before"),
            "after a save": partial(timed, ours, "after"),
        },
    }
    for loop, trials in loops.items():
        samples = take_turns(trials, rounds)
        figures.add(f"{loop}, alone", alone := samples.pop("alone"))
        for name, seconds in samples.items():
            figures.judge_overhead(f"{loop}, {name}", figures.add_overhead(f"{loop}, {name}", seconds, alone))


def measure_dcp(training, figures, rounds):
    timed = partial(time_steps, training, steps=1)
    with closing(Dcp(training)) as dcp:
        seconds = [time_call(training, dcp.copy) for _ in range(rounds)]
        figures.add_rate("DCP's pinned asynchronous staging", seconds, training.nbytes)
        samples = take_turns({"alone": partial(timed, Alone()), "DCP": partial(timed, dcp)}, rounds)
    figures.add("step, alone in turn with DCP", samples["alone"])
    figures.add_overhead("step, then DCP's staging", samples["DCP"], samples["alone"])


def measure(device, shape, arguments):
    rounds = arguments.samples
    training = Training(shape, device, microbatches=-(-arguments.tokens // (SEQUENCES * Shape.context)))
    if arguments.rehearse:
        facts = {"rehearsal": "on the CPU at a tiny size, so there are no figures"}
    else:
        facts = {"card": torch.cuda.get_device_name(device), "path": describe_copy_paths()[str(device)]}
    facts |= {"torch": torch.__version__, "parameters": training.parameters, "state_bytes": training.nbytes}
    figures = Figures(arguments.json, facts | {"tokens_per_step": training.tokens_per_step})
    bare_rate = measure_blocking_copies(training, figures, rounds)
    with mithril(training, overlap=True, slots=SLOTS) as ours:
        measure_overlapped_copy(training, ours, figures, rounds, bare_rate)
        measure_save_call(training, ours, figures, rounds, "whole state")
        measure_steps(training, ours, figures, rounds)
    narrow = Training(replace(shape, width=shape.width // 4), device, microbatches=1)
    with mithril(narrow, overlap=True, slots=SLOTS) as ours:
        measure_save_call(narrow, ours, figures, rounds, "the same tensors at a quarter of the width")
    measure_dcp(training, figures, rounds)  # Last, so that a failure of its own costs no other figure.
    figures.finish()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=5, help="for each contender (default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=32768, help="for each step (default: %(default)s)")
    parser.add_argument("--json", type=Path, help="also write the figures and every sample here")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU at a tiny size instead")
    arguments = parser.parse_args(argv)
    if arguments.samples < min(T_VALUES) or arguments.tokens < 1:
        parser.error(f"--samples must be at least {min(T_VALUES)}, and --tokens at least 1")
    with warnings.catch_warnings():
        warnings.simplefilter("default", mc.CheckpointWarning)
        warnings.showwarning = partial(_note_warning, warnings.showwarning, said := [])
        if arguments.rehearse:
            measure(torch.device("cpu"), Shape(64, 2, context=8, vocabulary=64), arguments)
        elif torch.cuda.is_available():
            device = torch.device("cuda", 0)
            measure(device, Shape.fitting(device), arguments)
        else:
            print("torch sees no GPU, so nothing was measured.")
    if said:
        sys.exit(f"These are not the figures of a healthy native path. The engine warned: {said[0]}")


def _note_warning(show, said, message, category, *details):
    if category is mc.CheckpointWarning:
        said.append(message)
    show(message, category, *details)


if __name__ == "__main__":
    faulthandler.register(signal.SIGURG)  # `make test-gpu` asks a run that hangs where it is.
    main()
