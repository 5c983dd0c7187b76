"""The processes that the runner starts. Each has a deadline, and nothing that it started outlives it."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[3]
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH|COOKIE|_PAT$|_DSN$", re.IGNORECASE)
_URL_WITH_USER = re.compile(r"://[^/\s]+@")
_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.05
_STACKS_S, _UNWIND_S = 0.5, 3.0
_EXIT_S = 10.0  # A process that is stuck in the driver may never go.


def adopt_orphans():
    """An agent leaves its parent and its session. This keeps it among our descendants."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def environment(scratch):
    """The user's, without its secrets: what a child does not have, it cannot print into the report."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not _SECRET_NAME.search(name) and not _URL_WITH_USER.search(value) and name != "PYTEST_ADDOPTS"
    }
    theirs = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    kept["PYTHONPATH"] = os.pathsep.join([str(PROJECT), *map(os.path.abspath, theirs)])
    kept |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"}
    kept["MITHRIL_SOCKET_DIR"] = str(scratch / "sockets")
    kept.setdefault("NCCL_DEBUG", "WARN")
    if not os.path.exists(find_spec("torch").cached or ""):  # Or every process might compile torch again.
        kept["PYTHONPYCACHEPREFIX"] = str(scratch / "bytecode")
        kept.pop("PYTHONDONTWRITEBYTECODE", None)
    return kept


class Child:
    """This interpreter with `arguments`, and all that it starts, until the block ends. One at a time."""

    def __init__(self, arguments, environment, log):
        self._log = log
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=PROJECT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        deadline_s = time.monotonic() + _EXIT_S
        while _signal_descendants(signal.SIGKILL) and time.monotonic() < deadline_s:
            time.sleep(_POLL_S)
            self.poll()

    def poll(self):
        """The exit status, or None. It also reaps orphans, as init would."""
        with suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if ended.si_pid == self._process.pid:
                    self._process.wait()
                else:
                    os.waitpid(ended.si_pid, 0)
        return self._process.returncode

    def wait(self, deadline_s, condition=lambda: False):
        """Until it exits or `condition` holds. False if the deadline came first."""
        while self.poll() is None and not condition():
            if time.monotonic() > deadline_s:
                return False
            time.sleep(_POLL_S)
        return True

    def interrupt(self):
        """Has it say where it hangs: SIGURG prints the stacks of those that listen, and Ctrl-C their logs."""
        _signal_descendants(signal.SIGURG)
        self.wait(time.monotonic() + _STACKS_S)
        self._process.send_signal(signal.SIGINT)
        self.wait(time.monotonic() + _UNWIND_S)

    def output(self, start=0, stop=None):
        return self._log.read_bytes()[start:stop].decode(errors="replace").strip()


def _signal_descendants(number):
    import psutil  # Not before the session has said which packages are missing.

    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    return len(descendants)
