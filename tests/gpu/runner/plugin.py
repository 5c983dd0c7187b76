"""A pytest plugin that appends a line of JSON to the file `--events` as each check begins and ends."""

import faulthandler
import json
import os
import signal
import sys

import pytest

# A skip with any other reason fails the run.
CANNOT_RUN = "this machine has "


def pytest_addoption(parser):
    parser.addoption("--events", required=True)
    parser.addoption("--leave-out", action="append", default=[], help="the id of a check that has run")


def pytest_configure(config):
    faulthandler.register(signal.SIGURG, sys.__stderr__)
    config.pluginmanager.register(Events(config))


class Events:
    def __init__(self, config):
        self._path, self._left_out = config.getoption("events"), config.getoption("leave_out")
        self._phases = []

    def _tell(self, event, **fields):
        position = os.fstat(sys.__stderr__.fileno()).st_size  # How much output there is so far.
        with open(self._path, "a") as file:
            print(json.dumps({"event": event, "position": position, **fields}, default=str), file=file)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if item.nodeid not in self._left_out]

    def pytest_collection_finish(self, session):
        self._tell("collected", names=[item.nodeid for item in session.items])

    def pytest_runtest_logstart(self, nodeid):
        self._phases.clear()
        self._tell("began", name=nodeid)

    def pytest_runtest_logreport(self, report):
        self._phases.append(report)
        if report.failed:  # The teardown may hang, or crash.
            print(report.longreprtext, file=sys.__stderr__)

    def pytest_runtest_logfinish(self, nodeid):
        outcome, text = "passed", ""
        if any(phase.failed for phase in self._phases):
            outcome = "failed"
        elif skip := next((phase for phase in self._phases if phase.skipped), None):
            reason = skip.longrepr[2] if isinstance(skip.longrepr, tuple) else "it is expected to fail"
            outcome, text = "skipped", reason.removeprefix("Skipped: ")
            if not text.startswith(CANNOT_RUN):
                outcome, text = "failed", f"It was skipped on a machine that should run it: {text}"
        seconds = sum(phase.duration for phase in self._phases)
        facts = dict(self._phases[-1].user_properties)
        self._tell("ended", name=nodeid, outcome=outcome, seconds=seconds, text=text, facts=facts)
