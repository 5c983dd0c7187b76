"""Times how long each of several saves blocks training. They take turns, on every rank of one job."""

import statistics
import time

import torch.distributed as dist

TARGET = 0.5  # Of the stack's fastest save.
WARM_UP = 4  # Until every slot has been written to.


def take_turns(contenders, between=lambda: None, samples=7):
    """Seconds by name. A sample is the slowest rank's, since the others would wait for it.

    Each contender is a function of the step. It saves, and returns a function that waits for whatever it
    left running, or None. That wait is not timed, and nor is `between`, which trains a step.
    """
    seconds, step = {name: [] for name in contenders}, 0
    for turn in range(WARM_UP + samples):
        for name, save in contenders.items():
            between()
            dist.barrier()
            started = time.perf_counter()
            finish = save(step := step + 1)
            blocked = [None] * dist.get_world_size()
            dist.all_gather_object(blocked, time.perf_counter() - started)
            if finish:
                finish()
            if turn >= WARM_UP:
                seconds[name].append(max(blocked))
    return seconds


def report(title, seconds, ours="Mithril"):
    """Prints on rank 0. The contenders whose names start with `ours` are compared with the best other."""
    if dist.is_initialized() and dist.get_rank():
        return
    medians = {name: statistics.median(samples) for name, samples in seconds.items()}
    fastest = min(median for name, median in medians.items() if not name.startswith(ours))
    print(f"{title}: time blocked, median (least to most) of {len(next(iter(seconds.values())))}")
    for name, samples in seconds.items():
        spread = f"{min(samples) * 1e3:.1f} to {max(samples) * 1e3:.1f}"
        line = f"  {name:44} {medians[name] * 1e3:8.1f} ms ({spread})"
        if name.startswith(ours):
            ratio = medians[name] / fastest
            line += f"  {ratio:.2f} of the fastest other: {'met' if ratio <= TARGET else 'MISSED'}"
        print(line, flush=True)
