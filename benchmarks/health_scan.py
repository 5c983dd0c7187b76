"""The time in a blocking `save` with and without the scan for NaN and infinity.

python benchmarks/health_scan.py [--mib 1024] [--samples 15] [--kernel NAME]

The two take turns in one Checkpointer, on one state, with only the memory tier at work. The scan has no
switch, so for the saves without it this script replaces the methods of `HealthCheck` with empty ones.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from contextlib import nullcontext
from unittest.mock import patch

import torch

import mithril_ckpt as mc
from mithril_ckpt import _native
from mithril_ckpt.snapshot.copier import default_threads
from mithril_ckpt.state.health import HealthCheck

LARGE_PARAMETERS = 100
SMALL_TENSORS = 20_000
WARM_UP_SAVES = 6  # Until every slot has been written to.


def training_state(count, elements, dtype, moments):
    """`count` parameters, each with optimizer state of its own size: a name and a value for each."""
    model = torch.nn.ParameterList(torch.randn(elements, dtype=dtype) for _ in range(count))
    optimizer = torch.optim.SGD(model.parameters())
    for one in model.parameters():
        optimizer.state[one] = {name: torch.full_like(one, value) for name, value in moments.items()}
    return {"model": model, "optim": optimizer}


def cases(nbytes):
    """A title, whether the state is healthy, and the arguments of `training_state`."""
    adam = {"exp_avg": 0.1, "exp_avg_sq": 0.01}

    def large(dtype, moments):
        return LARGE_PARAMETERS, nbytes // (3 * LARGE_PARAMETERS * dtype.itemsize), dtype, moments

    yield "float32", True, large(torch.float32, adam)
    yield "bfloat16", True, large(torch.bfloat16, adam)
    yield "float32, a third harmless infinity", True, large(torch.float32, {"sum": 1, "floor": torch.inf})
    yield "float32, two thirds NaN", False, large(torch.float32, dict.fromkeys(adam, torch.nan))
    yield f"{SMALL_TENSORS:,} tensors of 4 KiB", True, (SMALL_TENSORS // 2, 1024, torch.float32, {"sum": 1})
    yield "the same, with no optimizer state", True, (SMALL_TENSORS, 1024, torch.float32, {})


def without_scan(is_healthy):
    """The verdict stays, or the agent would push a last healthy step to the root at every other save."""
    verdict = "" if is_healthy else "state"
    return patch.multiple(
        HealthCheck, fits=lambda *_: True, attach=lambda *_: None, first_fault=lambda *_: verdict
    )


def measure(state, is_healthy, samples):
    """The seconds of each save with the scan, and of each without."""
    seconds = {True: [], False: []}
    # In pairs of either order, so that neither always has the same slot or always comes first.
    turns = [True] * WARM_UP_SAVES + [scans == bool(pair % 2) for pair in range(samples) for scans in (0, 1)]
    with tempfile.TemporaryDirectory() as root, mc.Checkpointer(root, remote_every=1 << 30) as ckpt:
        for step, scans in enumerate(turns, 1):
            with nullcontext() if scans else without_scan(is_healthy):
                started_s = time.perf_counter()
                handle = ckpt.save(step, state)
                elapsed_s = time.perf_counter() - started_s
            handle.wait("memory")
            if step == WARM_UP_SAVES:
                assert ckpt.steps()[-1].healthy == is_healthy
            elif step > WARM_UP_SAVES:
                seconds[scans].append(elapsed_s)
    return seconds[True], seconds[False]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", type=int, default=1024, help="the size of the large states")
    parser.add_argument("--samples", type=int, default=15, help="saves of each kind, at least 5")
    parser.add_argument("--kernel", choices=_native.kernels(), help="by default the best")
    args = parser.parse_args()
    if args.samples < 5 or args.mib < 1:
        parser.error("--samples must be at least 5, and --mib at least 1")
    warnings.simplefilter("ignore", mc.CheckpointWarning)
    print(f"{_native.kernel(args.kernel)}, {default_threads()} threads, {args.mib} MiB")
    print(f"Milliseconds in save: median (least to most) of {args.samples}")
    print(f"{'':36}{'without the scan':>26}{'with it':>26}{'cost':>8}")
    for title, is_healthy, arguments in cases(args.mib << 20):
        scanned, bare = measure(training_state(*arguments), is_healthy, args.samples)
        cells = (
            f"{statistics.median(one) * 1e3:.2f} ({min(one) * 1e3:.2f} to {max(one) * 1e3:.2f})"
            for one in (bare, scanned)
        )
        cost = statistics.median(scanned) / statistics.median(bare) - 1
        print(f"{title:36}{''.join(f'{cell:>26}' for cell in cells)}{cost:>+8.1%}", flush=True)


if __name__ == "__main__":
    main()
