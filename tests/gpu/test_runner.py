"""`make test-gpu` itself. Small files stand for the checks, and a script for the probe of the machine."""

import json
import os
import signal
import subprocess
import sys
from textwrap import dedent

import pytest
import torch

from tests.gpu.runner.children import PROJECT
from tests.support.agents import eventually, is_running

A_GPU = {"cards": [{"name": "Double"}], "driver": "1", "torch": "2", "copy_paths": {"cuda:0": "native"}}
DRIVER = """
import pathlib, sys
from tests.gpu.runner.session import *
probe = "-c", "import sys; open(sys.argv[1], 'w').write(%r)" % {machine!r}
sys.exit(run(Plan([{stages}], {limit_s}, build=False, probe=probe), pathlib.Path({report!r})))
"""
PASSES = "def test_passes(): pass\n"
HANGS = "def test_hangs(): threading.Event().wait()\n"


class Runner:
    def __init__(self, folder):
        self.folder, self._stages, self._report = folder, [], folder / "out" / "report.json"
        (folder / "pytest.ini").write_text("[pytest]\nmarkers = gpu")

    def add_checks(self, source, limit_s=60, check_limit_s=30):
        path = self.folder / f"test_{len(self._stages)}.py"
        imports = "import os, signal, subprocess, sys, threading, pytest\npytestmark = pytest.mark.gpu\n"
        path.write_text(imports + dedent(source))
        self._stages.append(f"Checks({path.stem!r}, {str(path)!r}, {limit_s}, {check_limit_s})")

    def add_benchmark(self, source, limit_s=60):
        (path := self.folder / "figures.py").write_text(f"import pathlib, sys, threading\n{dedent(source)}")
        self._stages.append(f"Benchmark('benchmark', {str(path)!r}, {limit_s})")

    def start(self, machine=A_GPU, limit_s=120, **variables):
        values = {"machine": json.dumps(machine), "stages": ", ".join(self._stages), "limit_s": limit_s}
        command = [sys.executable, "-c", DRIVER.format(**values, report=str(self._report))]
        return subprocess.Popen(command, cwd=PROJECT, env=os.environ | variables)

    def run(self, *args, **kwargs):
        """The report. The exit status must agree with it."""
        status, report = self.start(*args, **kwargs).wait(), self.report()
        assert status == (report["outcome"] == "failed") and report["outcome"] != "unfinished"
        return report

    def report(self):
        return json.loads(self._report.read_text()) if self._report.exists() else {"checks": []}


@pytest.fixture
def runner(tmp_path):
    return Runner(tmp_path)


def checks(report):
    return {check["name"].rpartition("::")[2]: check for check in report["checks"]}


def outcomes(report):
    return {name: check["outcome"] for name, check in checks(report).items() if name.startswith("test_")}


def test_a_good_run_reports_the_machine_each_check_and_the_figures(runner):
    runner.add_checks("""
        def test_scaled(record_property): record_property("scaled_down", "a small card")
        def test_two_cards(): pytest.skip("this machine has one GPU")
    """)
    runner.add_benchmark("""pathlib.Path(sys.argv[2]).write_text('{"verdict": "missed"}')""")
    report = runner.run()
    assert report["outcome"] == "passed" and report.items() >= A_GPU.items()
    assert outcomes(report) == {"test_scaled": "passed", "test_two_cards": "skipped"}
    assert checks(report)["test_scaled"]["scaled_down"] == "a small card"
    assert report["benchmark"] == {"verdict": "missed"}


def test_the_checks_go_on_after_a_failure_a_crash_a_skip_and_a_hang(runner):
    source = f"""
        def test_fails(): assert "these bytes" == "those bytes"
        def test_crashes(): os.kill(os.getpid(), signal.SIGKILL)
        def test_skips(): pytest.skip("no kernel")
        {HANGS}
        {PASSES}
    """
    runner.add_checks(source, check_limit_s=2)
    report = runner.run()
    assert report["outcome"] == "failed"
    assert list(outcomes(report).values()) == ["failed", "failed", "failed", "timed out", "passed"]
    texts = [checks(report)[name]["text"] for name in list(outcomes(report))[:4]]
    for text, part in zip(texts, ["those bytes", "status -9", "no kernel", "in test_hangs"], strict=True):
        assert part in text


@pytest.mark.parametrize("source", ["import no_such_framework", ""], ids=["does not import", "is empty"])
def test_a_file_without_checks_fails_the_run(runner, source):
    runner.add_checks(source)
    runner.add_checks(PASSES)
    report = runner.run()
    assert outcomes(report) == {"test_0": "failed", "test_passes": "passed"}
    assert source.removeprefix("import ") in checks(report)["test_0"]["text"]


def test_a_missing_native_path_fails_the_run(runner):
    runner.add_checks(PASSES)
    report = runner.run(A_GPU | {"copy_paths": {"cuda:0": "torch copies (it failed)"}})
    assert (report["outcome"], outcomes(report)) == ("failed", {"test_passes": "passed"})
    assert "it failed" in checks(report)["the native path"]["text"]


def test_a_gpu_that_torch_cannot_use_fails_the_run(runner):
    report = runner.run(A_GPU | {"cards": []})
    assert report["outcome"] == "failed" and "Set PYTHON" in report["summary"]


def test_the_limit_of_the_run_keeps_the_figures_so_far_and_names_what_did_not_run(runner):
    runner.add_benchmark("pathlib.Path(sys.argv[2]).write_text('[1]'); threading.Event().wait()")
    runner.add_checks(PASSES)
    report = runner.run(limit_s=3)
    assert (report["outcome"], report["benchmark"]) == ("failed", [1])
    assert [checks(report)[name]["outcome"] for name in ("benchmark", "test_1")] == ["timed out", "not run"]


def test_the_report_is_written_as_it_goes_and_ctrl_c_leaves_no_process(runner):
    note = runner.folder / "pid"
    source = f"""
        def test_passes():  # It leaves a process without a parent, as an agent is.
            subprocess.run("sleep 600 & echo $! > {note}", shell=True, start_new_session=True)
        {HANGS}
        def test_later(): pass
    """
    runner.add_checks(source)
    process = runner.start()
    try:
        so_far = {"test_passes": "passed", "test_hangs": "running", "test_later": "not run"}
        eventually(lambda: outcomes(runner.report()) == so_far)
        assert runner.report()["outcome"] == "unfinished" and is_running(int(note.read_text()))
    finally:
        process.send_signal(signal.SIGINT)
    assert process.wait() == 1 and "interrupted" in runner.report()["summary"]
    assert not is_running(int(note.read_text()))


def test_children_get_the_users_path_and_the_package_but_no_secret(runner):
    (runner.folder / "site").mkdir()
    (runner.folder / "site" / "carried.py").touch()
    runner.add_checks("""
        def test_imports():
            subprocess.run([sys.executable, "-S", "-c", "import carried, mithril_ckpt"], cwd="/", check=True)
        def test_prints_them(): pytest.fail(str({k: v for k, v in os.environ.items() if "value" in v}))
    """)
    secrets = {"HF_TOKEN": "secret-value", "PIP_INDEX_URL": "https://me:secret-value@localhost/"}
    path = os.pathsep.join([str(runner.folder / "site"), os.environ.get("PYTHONPATH", "")])
    report = runner.run(PYTHONPATH=path, PLAIN="plain-value", **secrets)
    assert outcomes(report) == {"test_imports": "passed", "test_prints_them": "failed"}
    assert "plain-value" in str(report) and "secret-value" not in str(report)


def make_test_gpu(folder, lacking, *arguments):
    """The real thing, under an interpreter that seems to lack some packages."""
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({lacking}))")
    path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    command = ["make", "test-gpu", f"PYTHON={sys.executable}", f"REPORT={folder}/report.json"]
    ran = subprocess.run(
        [*command, f"ARGS={' '.join(['--no-build', *arguments])}"],
        cwd=PROJECT,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    return ran, json.loads((folder / "report.json").read_text())


def test_missing_packages_are_named_at_once(tmp_path):
    ran, report = make_test_gpu(tmp_path, ["msgspec", "psutil"])
    assert ran.returncode and "lacks msgspec, psutil." in ran.stdout
    assert (report["outcome"], report["checks"]) == ("failed", [])


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run every GPU check")
def test_without_a_gpu_or_the_optional_packages_the_checks_collect_and_nothing_runs(tmp_path):
    optional = "boto3 botocore google_crc32c hypothesis lightning moto s3fs torchft transformers zarr"
    ran, report = make_test_gpu(tmp_path, optional.split())
    assert "sees no GPU" in ran.stdout and report["benchmark"] is None
    assert report["outcome"] == ("failed" if report["driver"] else "nothing ran"), ran.stdout
    assert checks(report)["collect the checks"]["outcome"] == "passed"
    assert report["torch"] == torch.__version__ and report["cards"] == []
