"""Runs the GPU checks and the benchmark with this interpreter's torch, and writes a report to send us."""

import argparse
import signal
import sys
from pathlib import Path

from tests.gpu.runner.session import USUAL_LIMIT_S, Benchmark, Checks, Plan, run

# The most telling first. The limits stop a hang or a run of failures; a healthy stage takes much less.
STAGES = (
    Checks("copier", "tests/snapshot/test_gpu.py", limit_s=90, check_limit_s=30),
    Checks("sizes", "tests/gpu/test_sizes.py", limit_s=140, check_limit_s=90),
    Checks("training", "tests/gpu/test_training.py", limit_s=140, check_limit_s=70),
    Checks("checksums", "tests/gpu/test_checksums.py", limit_s=40, check_limit_s=20),
    Checks("replicas", "tests/gpu/test_replicas.py", limit_s=180, check_limit_s=80),
    Benchmark("benchmark", "benchmarks/gpu.py", limit_s=200),
    Checks("stacks", "tests/gpu/stacks", limit_s=400, check_limit_s=150),
)


def main():
    names = [stage.name for stage in STAGES]
    parser = argparse.ArgumentParser("python -m tests.gpu.runner", description=__doc__)
    parser.add_argument("--report", type=Path, default="gpu-report.json", help="default: %(default)s")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="run these stages alone")
    parser.add_argument(
        "--limit",
        type=float,
        default=USUAL_LIMIT_S,
        metavar="SECONDS",
        help="for the whole run (default: %(default)s); more lengthens the other limits in proportion",
    )
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU at a tiny size instead")
    parser.add_argument("--no-build", action="store_true", help="use the C extensions that are there")
    arguments = parser.parse_args()
    if not 0 < arguments.limit < float("inf"):
        parser.error("--limit must be a number of seconds above zero")
    if sys.version_info < (3, 11):  # noqa: UP036
        parser.error(f"{sys.executable} is older than Python 3.11. Set PYTHON to a newer one.")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    stages = [stage for stage in STAGES if stage.name in arguments.only]
    plan = Plan(stages, arguments.limit, rehearse=arguments.rehearse, build=not arguments.no_build)
    return run(plan, arguments.report)


if __name__ == "__main__":
    sys.exit(main())
