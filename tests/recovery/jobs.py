"""Runs the real launcher over ranks that are forked from one server, which has imported torch once."""

import json
import multiprocessing
import sys
import threading
import time
from functools import partial
from multiprocessing import forkserver
from unittest import mock

from mithril_ckpt.recovery import store
from mithril_ckpt.recovery.launcher import GroupShape, Launcher
from tests.recovery import trainer
from tests.support.agents import kill_agents
from tests.support.processes import FORKS

MITHRIL = [sys.executable, "-c", "from mithril_ckpt.cli.main import main; main()"]
PATIENCE_S = 120


class Forked:
    def __init__(self, environment, script):
        context = multiprocessing.get_context("spawn") if script.device == "cuda" else FORKS
        self._process = context.Process(target=trainer.main, args=(environment, script))
        self._process.start()
        self.pid = self._process.pid
        self._polling = threading.Lock()

    def poll(self):
        with self._polling:
            return self._process.exitcode


def until(ready, what):
    deadline = time.monotonic() + PATIENCE_S
    while not (found := ready()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.01)
    return found


class Record:
    """What a script's ranks have noted so far."""

    def __init__(self, script):
        self.script = script
        script.folder.mkdir(exist_ok=True)
        (script.folder / "notes").touch()

    def notes(self, kind, **wanted):
        lines = (self.script.folder / "notes").read_text().split("\n")[:-1]
        notes = map(json.loads, filter(lambda line: line.startswith(f'{{"kind": "{kind}"'), lines))
        return [note for note in notes if wanted.items() <= note.items()]

    def await_note(self, kind, count=1, **wanted):
        until(lambda: len(self.notes(kind, **wanted)) >= count, f"{count} of {kind} {wanted}")
        return self.notes(kind, **wanted)[count - 1]

    def open_gate(self):
        (self.script.folder / "gate").touch()

    def results(self):
        """The final state's digests, by replica and rank."""
        finished = [note for note in self.notes("finished") if note["replica"] is not None]
        return {(note["replica"], note["rank"]): note["digests"] for note in finished}

    def check_no_step_repeated(self):
        """A rank that was killed may not have noted its last commit, but none is ever noted twice."""
        commits = [(note["replica"], note["rank"], note["step"]) for note in self.notes("commit")]
        assert len(set(commits)) == len(commits)
        assert {step for *_, step in commits} == set(range(1, self.script.total + 1))

    def check_every_fault_fired(self):
        assert sorted(note["index"] for note in self.notes("fault")) == list(range(len(self.script.faults)))


class Job(Record):
    def __init__(self, script, replicas=3, spares=1, ranks=1, **options):
        super().__init__(script)
        self.processes = []
        self.code = None
        self.launcher = Launcher(self._spawn, GroupShape(replicas, spares, ranks), **options)
        self._thread = threading.Thread(target=lambda: setattr(self, "code", self.launcher.run()))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, kind, *_):
        if kind is None:
            self._thread.join(PATIENCE_S)
        hung = self._thread.is_alive()
        self.launcher.stop()
        self._thread.join()
        kill_agents()
        assert kind or not hung, f"the job hangs in {self.launcher.view}"

    def run(self):
        with self:
            return self

    def _spawn(self, environment):
        self.processes.append(Forked(environment, self.script))
        return self.processes[-1]


class JobOnNetwork(Job):
    """Each node is a network namespace. One that is started again is plugged in again."""

    def __init__(self, script, network, **options):
        super().__init__(script, **options)
        self.network = network
        forkserver.ensure_running()  # From this thread, which is in no namespace of ours.
        self._thread = threading.Thread(target=self._run)

    def _run(self):
        self.network.enter_switch()
        with mock.patch.object(store, "serve", partial(store.serve, self.network.SWITCH)):
            self.code = self.launcher.run()

    def _spawn(self, environment):
        node = int(environment["MITHRIL_NODE"].rpartition("-")[2])
        self.network.mend(node)
        return super()._spawn(environment | self.network.environment(node))
