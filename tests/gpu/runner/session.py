"""Runs the stages in turn, so that whatever one check does, the next one runs and the report is written."""

import json
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from tests.gpu.runner import children
from tests.gpu.runner.progress import Progress
from tests.gpu.runner.report import Report

USUAL_LIMIT_S = 460  # Ending the last process may take some of the rest of eight minutes.
# The engine needs the others in pyproject.toml only for S3 and metrics.
_PACKAGES = "torch numpy msgspec fsspec rich typer setuptools pytest pytest-timeout psutil"
_OLDEST_SETUPTOOLS = 77  # Older ones reject pyproject.toml.
_START_LIMIT_S = 120  # For the build, and for the first import of torch from a cold disk.
_NO_TESTS = 5  # pytest's exit status.


@dataclass(frozen=True)
class Checks:
    """The tests with the marker `gpu` in one file; in a rehearsal, those without it."""

    name: str
    path: str
    limit_s: float
    check_limit_s: float


@dataclass(frozen=True)
class Benchmark:
    name: str
    path: str
    limit_s: float


@dataclass(frozen=True)
class Plan:
    stages: Sequence[Checks | Benchmark]
    limit_s: float = USUAL_LIMIT_S
    rehearse: bool = False
    build: bool = True
    probe: Sequence[str] = ("-m", "tests.gpu.runner.probe")


def run(plan, path):
    """Returns the exit status, which is 1 if the outcome is "failed"."""
    try:
        report = Report(path, rehearsal=plan.rehearse)
    except OSError as error:
        sys.exit(f"Cannot write the report to {path}: {error}. Set REPORT to another file.")
    if missing := _missing_packages():
        outcome = "failed"
        summary = (
            f"Nothing ran: {sys.executable} lacks {', '.join(missing)}. Install that, or put it in a folder "
            "on PYTHONPATH, which `pip install --target FOLDER` makes."
        )
    else:
        report.update(packages={name: _version(name) for name in _PACKAGES.split()})
        children.adopt_orphans()
        with tempfile.TemporaryDirectory(prefix="mithril-gpu-", ignore_cleanup_errors=True) as scratch:
            try:
                outcome, summary = Session(plan, report, Path(scratch)).run()
            except KeyboardInterrupt:
                outcome, summary = "failed", f"The run was interrupted: {report.tally()}."
    report.finish(outcome, summary)
    return int(outcome == "failed")


def _version(package):
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _missing_packages():
    missing = [name for name in _PACKAGES.split() if not find_spec(name.replace("-", "_"))]
    if (version := _version("setuptools")) and int(version.split(".")[0]) < _OLDEST_SETUPTOOLS:
        missing.append(f"setuptools>={_OLDEST_SETUPTOOLS} (it has {version})")
    return missing


def _read_json(path):
    with suppress(FileNotFoundError, ValueError):
        return json.loads(path.read_text())
    return None


class Session:
    """Owns the clock and the scratch folder."""

    def __init__(self, plan, report, scratch):
        self._plan, self._report, self._scratch = plan, report, scratch
        self._environment = children.environment(scratch)
        self._end_s = time.monotonic() + plan.limit_s
        self._patience = max(1, plan.limit_s / USUAL_LIMIT_S)

    def run(self):
        """Returns the outcome and a sentence about it."""
        plan, report = self._plan, self._report
        build = ["setup.py", "build_ext", "--inplace", "--force"]  # What is there may be another machine's.
        if plan.build and not self._command("build", build, _START_LIMIT_S):
            return (
                "failed",
                "Nothing ran: the C extensions did not build. They need gcc and Python's headers.",
            )
        file = self._scratch / "machine.json"
        self._command("describe the machine", [*plan.probe, file], _START_LIMIT_S)
        if (machine := _read_json(file)) is None:
            return "failed", "Nothing ran: torch or the package does not start."
        report.update(**machine)
        if plan.rehearse:
            print("REHEARSAL on the CPU at a tiny size. It says nothing about a GPU.", flush=True)
        elif machine["cards"]:
            self._require_native_path(machine)
        else:
            return self._without_a_gpu(machine)
        for stage in plan.stages:
            deadline_s = self._deadline_s(stage.limit_s)
            if time.monotonic() > deadline_s:
                report.end(stage.name, "not run", text=f"The {plan.limit_s:g} s of the run were spent.")
            elif isinstance(stage, Checks):
                self._run_checks(stage, deadline_s)
            else:
                self._run_benchmark(stage)
        if plan.rehearse:
            summary = f"A rehearsal on the CPU; nothing ran on a GPU. {report.tally()}."
            return "rehearsed" if report.is_clean() else "failed", summary
        stages = ", ".join(stage.name for stage in plan.stages)
        summary = f"{report.tally()} on {machine['cards'][0]['name']}. Stages: {stages}."
        return "passed" if report.is_clean() else "failed", summary

    def _deadline_s(self, limit_s):
        return min(time.monotonic() + limit_s * self._patience, self._end_s)

    def _start(self, arguments):
        work = self._scratch / "work"  # What the last child wrote may be tens of gigabytes.
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir(exist_ok=True)
        return children.Child(arguments, self._environment | {"TMPDIR": str(work)}, self._scratch / "log")

    def _command(self, name, arguments, limit_s, *, show=False, poll=lambda: False):
        """Runs a program as one check. True if it passed."""
        started_s, deadline_s = time.monotonic(), self._deadline_s(limit_s)
        self._report.begin(name)
        with self._start(arguments) as child:
            if child.wait(deadline_s, poll):
                outcome = "failed" if child.poll() else "passed"
            else:
                outcome = "timed out"
                child.interrupt()
        text = child.output() if show or outcome != "passed" else ""
        self._report.end(name, outcome, time.monotonic() - started_s, text)
        return outcome == "passed"

    def _require_native_path(self, machine):
        paths = machine.get("copy_paths", {})
        found = [paths.get(f"cuda:{index}", "unknown") for index in range(len(machine["cards"]))]
        outcome = "passed" if all(path.startswith("native") for path in found) else "failed"
        lines = (f"{card['name']}: {path}" for card, path in zip(machine["cards"], found, strict=True))
        self._report.end("the native path", outcome, text="\n".join(lines))

    def _without_a_gpu(self, machine):
        if paths := [stage.path for stage in self._plan.stages if isinstance(stage, Checks)]:
            self._command("collect the checks", self._pytest("--collect-only", *paths), _START_LIMIT_S)
        summary = f"torch {machine['torch']} sees no GPU, so no GPU check and no benchmark ran."
        if machine["driver"]:
            cure = "Set PYTHON to an interpreter whose torch can use it."
            return "failed", f"{summary} Yet there is one, with driver {machine['driver']}. {cure}"
        return "nothing ran" if self._report.is_clean() else "failed", summary

    def _pytest(self, *more):
        plugins = ["-p", "tests.gpu.runner.plugin", "-p", "pytest_timeout", "-p", "no:cacheprovider"]
        options = ["--quiet", "--capture=no", "--tb=short", "--color=no", "--timeout=0"]
        options.append(f"--events={self._scratch / 'events'}")
        return ["-m", "pytest", *plugins, *options, "-m", "not gpu" if self._plan.rehearse else "gpu", *more]

    def _run_checks(self, stage, deadline_s):
        """A failure may have broken the CUDA context, so the checks after one get a new pytest."""
        progress = Progress(self._report, self._scratch / "events")
        while True:
            done = len(progress.ended)
            progress.restart()
            left_out = [f"--leave-out={name}" for name in progress.ended]
            with self._start(self._pytest("--exitfirst", *left_out, stage.path)) as child:
                in_time = True
                while in_time and child.poll() is None:
                    # Starting pytest takes the import of torch, which is not the first check's fault.
                    limit_s = stage.check_limit_s if progress.has_collected else _START_LIMIT_S
                    in_time = child.wait(min(self._deadline_s(limit_s), deadline_s), progress.has_news)
                    progress.read(child)
                if not in_time:
                    child.interrupt()
            progress.read(child)
            outcome = "failed" if in_time else "timed out"
            if progress.running:
                progress.cut_short(outcome, child)
            elif self._plan.rehearse and child.poll() == _NO_TESTS:
                return self._report.end(stage.name, "skipped", text="It has no rehearsal.")
            elif not in_time or (child.poll() != 0 and not progress.has_failed):
                return self._report.end(stage.name, outcome, text=child.output())
            if not progress.waiting or len(progress.ended) == done:
                return None
            if time.monotonic() > deadline_s:
                text = f"Its time was spent with {len(progress.waiting)} checks to go."
                return self._report.end(stage.name, "timed out", text=text)

    def _run_benchmark(self, stage):
        """It writes its figures as it goes. Those of a rehearsal are not kept."""
        file, known = self._scratch / "benchmark.json", None

        def keep_figures():
            nonlocal known
            if not self._plan.rehearse and (figures := _read_json(file)) not in (None, known):
                known = figures
                self._report.update(benchmark=figures)

        arguments = [stage.path, "--json", file, *["--rehearse"] * self._plan.rehearse]
        self._command(stage.name, arguments, stage.limit_s, show=not self._plan.rehearse, poll=keep_figures)
        keep_figures()
