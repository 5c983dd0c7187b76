"""The one file that a user sends us. It is whole JSON at every moment, and says if the run has ended."""

import json
import os
import platform
import subprocess
import time
from collections import Counter
from contextlib import suppress

from tests.gpu.runner.children import PROJECT

# All that the report takes from the environment.
_SETTINGS = (
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_MODULE_LOADING",
    "MITHRIL_COPY_BYTES_PER_S",
    "MITHRIL_COPY_THREADS",
    "MITHRIL_CUDA",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
)
_TEXT_CHARS = 20_000
_GOOD = ("passed", "skipped")


def _commit():
    if (PROJECT / ".git").exists():  # Otherwise git would describe a repository that this tree lies in.
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.check_output(command, cwd=PROJECT, text=True, timeout=10).strip()
    return None


def _shortened(text):
    half = _TEXT_CHARS // 2
    return text if len(text) <= _TEXT_CHARS else f"{text[:half]}\n[...]\n{text[-half:]}"


class Report:
    """Each change is written to `path` at once, and each outcome is printed."""

    def __init__(self, path, *, rehearsal):
        self.path, self._started_s, self._checks = path, time.monotonic(), {}
        self._content = {
            "outcome": "unfinished",
            "summary": "The run has not ended, or was killed.",
            "rehearsal": rehearsal,
            "started": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "seconds": 0,
            "commit": _commit(),
            "python": platform.python_version(),
            "system": platform.platform(),
            "settings": {name: os.environ[name] for name in _SETTINGS if name in os.environ},
            "benchmark": None,
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        self.update()

    def update(self, **fields):
        self._content |= {**fields, "seconds": round(time.monotonic() - self._started_s, 1)}
        draft = self.path.with_name(f".{self.path.name}.draft")
        draft.write_text(json.dumps(self._content | {"checks": [*self._checks.values()]}, indent=2) + "\n")
        draft.replace(self.path)

    def expect(self, names):
        """Lists checks as not run, until more is known."""
        for name in names:
            self._checks.setdefault(name, {"name": name, "outcome": "not run"})
        self.update()

    def begin(self, name):
        self._checks[name] = {"name": name, "outcome": "running"}
        self.update()

    def end(self, name, outcome, seconds=0.0, text="", facts=None):
        details = {"seconds": round(seconds, 1), **({"text": _shortened(text)} if text else {})}
        self._checks[name] = {"name": name, "outcome": outcome, **details, **(facts or {})}
        self.update()
        print(f"{outcome:9} {seconds:6.1f} s  {name}", flush=True)
        if text:
            print(*(f"    {line}" for line in text.splitlines()[-30:]), sep="\n", flush=True)

    def is_clean(self):
        return all(check["outcome"] in _GOOD for check in self._checks.values())

    def tally(self):
        counts = Counter(check["outcome"] for check in self._checks.values())
        return ", ".join(f"{count} {outcome}" for outcome, count in counts.items())

    def finish(self, outcome, summary):
        self.update(outcome=outcome, summary=summary)
        print(f"\n{outcome.upper()}: {summary}\nThe report is {self.path}", flush=True)
