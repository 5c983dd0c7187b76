"""Every figure of docs/performance.md in one command: `mithril bench` with MinIO on loopback, then scale.py.

python benchmarks/run.py [ROOT] [--docs] [--out FOLDER] [OPTIONS OF mithril bench]

Without `minio` on PATH or in MINIO_BIN, the object store's row is skipped.
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import msgspec

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from benchmarks import page  # noqa: E402
from mithril_ckpt.bench.results import BenchReport, RowResult  # noqa: E402
from mithril_ckpt.bench.settings import ROWS  # noqa: E402
from tests.support import s3  # noqa: E402


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("root", nargs="?", default=".", help="a folder on the disk to measure")
    parser.add_argument("--out", type=Path, default=HERE.parent / "build", help="where bench.json goes")
    parser.add_argument("--docs", action="store_true", help="refresh the tables and chart of the docs")
    arguments, options = parser.parse_known_args()
    if not os.path.isdir(arguments.root):
        parser.error(f"{arguments.root} is not a folder; give ROOT before the options")
    arguments.out.mkdir(parents=True, exist_ok=True)
    results, scale = arguments.out / "bench.json", arguments.out / "scale.json"
    options = ["--rows", ",".join(ROWS), *options]  # A later --rows takes its place.
    started_s, env = time.monotonic(), dict(os.environ)
    with ExitStack() as stack:
        if s3.minio_binary():
            bucket = s3.new_bucket(stack.enter_context(s3.minio_server(arguments.root)))
            options, env = ["--remote", bucket.url, *options], env | bucket.env
        call("-m", "mithril_ckpt", "bench", arguments.root, "--json", results, *options, env=env)
    call(HERE / "scale.py", arguments.root, "--json", scale)
    report = msgspec.json.decode(results.read_bytes(), type=BenchReport)
    report.outcomes.append(msgspec.json.decode(scale.read_bytes(), type=RowResult))
    report.seconds = time.monotonic() - started_s
    results.write_bytes(msgspec.json.format(msgspec.json.encode(report)))
    scale.unlink()
    if arguments.docs:
        page.refresh(report)
    print(f"\nAll rows took {report.seconds:.0f} s. Every sample is in {results}.")


def call(*arguments, env=None):
    if code := subprocess.run([sys.executable, *arguments], env=env).returncode:
        sys.exit(code)


if __name__ == "__main__":
    main()
