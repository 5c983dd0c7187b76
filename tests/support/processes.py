"""Real trainer processes that a test drives call by call. They fork from a server that has torch loaded."""

import faulthandler
import multiprocessing
import os
import signal
import subprocess
import traceback
import warnings
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist

from mithril_ckpt.recovery.store import serve
from tests.support.agents import agent_of, kill
from tests.support.forks import set_up_fork

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
        "mithril_ckpt.recovery.group",
        "psutil",
        "pytest",
    ]
)
_REPLY_TIMEOUT_S = 120


@contextmanager
def started(command, **variables):
    """A command with all its output in `stdout`. It gets SIGTERM at the end, and must obey that."""
    environment = {**os.environ, **variables}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            process.stdout.close()
            try:
                process.wait(60)
            finally:
                process.kill()


def _serve(pipe, environment):
    set_up_fork(environment)
    faulthandler.register(signal.SIGURG)  # `make test-gpu` asks a check that hangs where it is.
    me = SimpleNamespace()
    while True:
        try:
            function, args, kwargs = pipe.recv()
        except EOFError:
            os._exit(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                reply = True, function(me, *args, **kwargs)
            except Exception as error:
                error.add_note(traceback.format_exc())
                reply = False, error
        pipe.send((*reply, [str(w.message) for w in caught if w.category.__name__ == "CheckpointWarning"]))


class Process:
    """`call(f, ...)` runs `f(me, ...)` there; `me` is a namespace that lasts between calls.

    `fresh` starts a new interpreter in place of a fork, for variables that torch reads as it is imported.
    """

    def __init__(self, node=None, *, fresh=False, **environment):
        self.node, self.warnings = node, []
        self._pipe, theirs = FORKS.Pipe()
        named = {"MITHRIL_NODE": node} if node else {}
        whole = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **named, **environment}
        context = multiprocessing.get_context("spawn") if fresh else FORKS
        self._process = context.Process(target=_serve, args=(theirs, whole))
        with mock.patch.dict(os.environ, whole) if fresh else nullcontext():
            self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def start(self, function, *args, **kwargs):
        self._pipe.send((function, args, kwargs))

    def has_replied(self):
        return self._pipe.poll()

    def outcome(self):
        """The result, or the exception as a value."""
        assert self._pipe.poll(_REPLY_TIMEOUT_S), f"process {self.pid} hangs"
        _, value, warned = self._pipe.recv()
        self.warnings += warned
        return value

    def result(self):
        if isinstance(value := self.outcome(), Exception):
            raise value
        return value

    def call(self, function, *args, **kwargs):
        self.start(function, *args, **kwargs)
        return self.result()

    def kill(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def freeze(self):
        os.kill(self.pid, signal.SIGSTOP)

    def kill_node(self):
        """The trainer and its agent at once: neither gets to react to the other's death."""
        agent = agent_of(self.node).pid
        self.freeze()
        os.kill(agent, signal.SIGSTOP)
        self.kill()
        kill(agent)


def _init_group(me, port, prefix, rank, world):
    store = dist.PrefixStore(prefix, dist.TCPStore("127.0.0.1", port))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timedelta(seconds=60))


class Job(list):
    """Ranks in one Gloo group."""

    def outcomes(self, function, *args, **kwargs):
        for process in self:
            process.start(function, *args, **kwargs)
        return [process.outcome() for process in self]

    def call(self, function, *args, **kwargs):
        results = self.outcomes(function, *args, **kwargs)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def kill(self):
        for process in self:
            process.freeze()
        for process in self:
            process.kill()


class Launcher:
    def __init__(self):
        self._processes = []
        self._store = None

    def process(self, node=None, **environment):
        self._processes.append(Process(node, **environment))
        return self._processes[-1]

    @property
    def store(self):
        """One store outlives all of a test's jobs, as torchrun's does."""
        self._store = self._store or serve()
        return self._store

    def job(self, nodes, **environment):
        """One rank for each node name in `nodes`; "aab" is two ranks on node a and one on b."""
        prefix = f"job-{len(self._processes)}"
        job = Job(self.process(node, **environment) for node in nodes)
        for rank, process in enumerate(job):
            process.start(_init_group, self.store.port, prefix, rank, len(job))
        for process in job:
            process.result()
        return job

    def close(self):
        for process in self._processes:
            process.kill()


@pytest.fixture
def launch(sockets):
    launcher = Launcher()
    yield launcher
    launcher.close()
