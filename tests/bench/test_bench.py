"""The benchmark at tiny sizes: what it reports and leaves behind, never how fast anything is."""

import os
import signal
import subprocess
import sys

import msgspec
import psutil
import pytest
from PIL import Image
from typer.testing import CliRunner

from benchmarks import page
from mithril_ckpt.bench.results import BenchReport
from mithril_ckpt.bench.settings import DEFAULT_ROWS
from mithril_ckpt.cli.arguments import parse_size
from mithril_ckpt.cli.main import app
from mithril_ckpt.errors import InvalidArgument, OutOfMemory, StorageError
from tests.support.agents import eventually

BENCH = [sys.executable, "-m", "mithril_ckpt", "bench"]
ROWS = [row for row in DEFAULT_ROWS if not row.startswith(("frozen", "follow"))]  # See test_costs.py.


def processes_in(folder):
    """Workers and agents both have the folder on their command line."""
    return [
        process.pid
        for process in psutil.process_iter(["cmdline"])
        if any(str(folder) in word for word in process.info["cmdline"] or ())
    ]


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "root" / "mine").write_text("kept")
    return tmp_path / "root"


@pytest.fixture
def without_torch_checkpointing(tmp_path, monkeypatch):
    """A double that fails as an absent package does. The real one starts a process for each contender."""
    if os.environ.get("MITHRIL_LONG") == "1":
        return False
    (tmp_path / "torch_checkpointing.py").write_text("raise ModuleNotFoundError(name='torch_checkpointing')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return True


@pytest.mark.long
def test_every_row_is_reported_and_nothing_is_left(root, tmp_path, s3, without_torch_checkpointing):
    s3.client.put_object(Bucket=s3.name, Key="scratch/mine", Body=b"kept")
    results, picture = tmp_path / "bench.json", tmp_path / "bench.png"
    options = [
        "--size",
        "200kB",
        "--mix",
        "large",
        "--repeats",
        "1",
        "--saves",
        "10",
        "--rows",
        ",".join(ROWS),
    ]
    options += ["--remote", f"{s3.url}/scratch", "--json", results, "--chart", picture]
    options += ["--ranks", "1" if without_torch_checkpointing else "2"]
    ran = subprocess.run([*BENCH, root, *options], env=os.environ | s3.env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert (os.listdir(root), s3.keys(), processes_in(root)) == (["mine"], ["scratch/mine"], [])

    report = msgspec.json.decode(results.read_bytes(), type=BenchReport)
    assert sorted(outcome.row for outcome in report.outcomes) == sorted(ROWS)
    assert all(outcome.comparisons for outcome in report.outcomes)
    for comparison in report.comparisons():
        assert comparison.title in ran.stdout and comparison.series[0].samples
    snapshot = report.comparisons()[0]
    ours, *others = snapshot.series
    assert len(ours.samples) == 3 and ours.first
    bare_s = min(one.median for one in others if one.role == "limit")
    assert snapshot.checks[0].value == pytest.approx(100 * bare_s / ours.median)
    assert ("torch_checkpointing is not installed" in ran.stdout) == without_torch_checkpointing
    assert Image.open(picture).width > 1000

    copy = tmp_path / "performance.md"
    copy.write_text(page.PAGE.read_text())
    page.refresh(report, copy)
    assert all(page.markdown(comparison) in copy.read_text() for comparison in report.comparisons())


def test_a_run_that_is_told_to_stop_leaves_nothing(root):
    with subprocess.Popen(
        [*BENCH, root, "--size=100kB", "--mix=large", "--rows=memory", "--saves=9999999"]
    ) as run:
        try:
            eventually(lambda: any(root.glob("*/memory/long/*")), 200)
            assert len(processes_in(root)) >= 3
        finally:
            run.terminate()
    assert run.returncode == 128 + signal.SIGTERM
    assert (os.listdir(root), processes_in(root)) == (["mine"], [])


# SIGTERM comes just as `Popen.poll` has taken its lock.
STOPPED_IN_A_POLL = """
import signal, sys
from mithril_ckpt.cli.main import main

def watch(frame, event, function):
    if event == "c_return" and (frame.f_code.co_name, function.__name__) == ("_internal_poll", "acquire"):
        if "mithril_ckpt.bench.worker" in frame.f_locals["self"].args:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGTERM)

sys.setprofile(watch)
main()
"""


def test_a_stop_in_the_middle_of_a_look_at_a_worker_does_not_hang(root):
    command = [sys.executable, "-c", STOPPED_IN_A_POLL, "bench", root, "--size=100kB", "--rows=memory"]
    assert subprocess.run(command, timeout=60).returncode == 128 + signal.SIGTERM
    assert (os.listdir(root), processes_in(root)) == (["mine"], [])


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        (["--size", "big"], InvalidArgument, "not a size"),
        (["--size", "1kB"], InvalidArgument, "at least 100 kB"),
        (["--size", "999999GB"], OutOfMemory | StorageError, "Give --size"),
        (["--rows", "disk,tape"], InvalidArgument, "'tape'"),
        (["--mix", "bert"], InvalidArgument, "gpt2, small, large"),
        (["--device", "tpu"], InvalidArgument, "cpu, cuda"),
        (["--ranks", "0"], InvalidArgument, "--ranks must be"),
        (["--chart", "a.gif"], InvalidArgument, ".png"),
        (["--json", "/no/such/a.json"], InvalidArgument, "cannot write"),
    ],
)
def test_bad_options_are_named_before_anything_runs(root, options, kind, words):
    error = CliRunner().invoke(app, ["bench", str(root), *options]).exception
    assert isinstance(error, kind) and words in str(error)
    assert os.listdir(root) == ["mine"]


@pytest.mark.parametrize("name", ["absent", "mine"])
def test_the_root_must_be_a_folder_that_exists(root, name):
    error = CliRunner().invoke(app, ["bench", str(root / name)]).exception
    assert isinstance(error, InvalidArgument) and "cannot make a folder" in str(error)


def test_sizes():
    sizes = [parse_size(text, "--size") for text in ("1.5GB", "2 MiB", "300k", "123")]
    assert sizes == [1_500_000_000, 2 << 20, 300_000, 123]
