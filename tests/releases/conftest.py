"""The last release, built from this repository's history."""

import subprocess
import sys
from pathlib import Path

import pytest

LAST_RELEASE = "2ec5ca0"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A folder that gives that release when it is first on `PYTHONPATH`."""
    folder, checkout = tmp_path_factory.mktemp("release"), Path(__file__).parents[2]
    archive = subprocess.run(["git", "archive", LAST_RELEASE], cwd=checkout, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks commit {LAST_RELEASE}: {archive.stderr.decode()}")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    subprocess.run([sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"], cwd=folder, check=True)
    return folder
