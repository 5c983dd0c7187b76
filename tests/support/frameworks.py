"""Forks of one process that has imported a training framework, which takes too long to repeat per launch."""

import faulthandler
import importlib
import multiprocessing
import os
import signal
import socket
import sys
import traceback
import warnings
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pytest
import torch

from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire import local_agents
from tests.support.agents import eventually
from tests.support.forks import set_up_fork
from tests.support.processes import Process

_PATIENCE_S = 100


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@dataclass
class Preempt:
    """Sends a real signal from the framework's `hook`, the first time that it runs with `step` steps done.

    `to` is "rank", "group" for its loaders' workers too, as torchrun does, or "all" for the agent as well.
    """

    hook: str
    step: int
    number: int = signal.SIGTERM
    rank: int = 0
    to: str = "rank"
    sent: bool = False

    def at(self, hook, step):
        if self.sent or (hook, step, int(os.environ.get("RANK", 0))) != (self.hook, self.step, self.rank):
            return
        self.sent = True
        if self.to == "rank":
            os.kill(os.getpid(), self.number)
            return
        assert multiprocessing.active_children(), "there is no worker to signal"
        os.killpg(0, self.number)
        if self.to == "all":
            (agent,) = local_agents.agents()
            os.kill(agent.pid, self.number)


@contextmanager
def stored_before_exit(root, current_step):
    """Looks at once, since the agent would store the step a moment later in any case."""
    try:
        yield
    except SystemExit:
        assert current_step() in [snapshot.step for snapshot in Root.at(root, None).committed()]
        raise


def _rank_main(pipe, environment, function, args, kwargs):
    os.setpgid(0, 0)  # So that its data loader's workers can be ended with it.
    set_up_fork(os.environ | environment)
    faulthandler.dump_traceback_later(_PATIENCE_S - 5, file=sys.__stderr__)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function(*args, **kwargs)
            result["warnings"] = [
                str(w.message) for w in caught if w.category.__name__ == "CheckpointWarning"
            ]
        except Exception as error:
            error.add_note(traceback.format_exc())
            result = error
    pipe.send(result)
    if torch.distributed.is_initialized() and not isinstance(result, Exception):
        with suppress(RuntimeError):  # Rank 0 hosts the store, and the first rank out closes the group.
            torch.distributed.barrier()
    os._exit(0)


def _outcome(process, pipe):
    eventually(lambda: pipe.poll() or not process.is_alive(), _PATIENCE_S)
    with suppress(EOFError):
        if pipe.poll():
            return pipe.recv()
    eventually(lambda: not process.is_alive())
    return process.exitcode


def _launch(me, world, environment, function, args, kwargs):
    with socket.socket() as held:  # So that no other process is given the port before rank 0 listens on it.
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        return _run_ranks(world, held.getsockname()[1], environment, function, args, kwargs)


def _run_ranks(world, port, environment, function, args, kwargs):
    context, ranks = multiprocessing.get_context("fork"), []
    for rank in range(world):
        torchrun = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "test"}
        torchrun |= {"WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world}
        torchrun |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": 1}
        own = environment | ({name: str(value) for name, value in torchrun.items()} if world > 1 else {})
        ours, theirs = context.Pipe()
        process = context.Process(target=_rank_main, args=(theirs, own, function, args, kwargs))
        process.start()
        theirs.close()
        ranks.append((process, ours))
    outcomes = []
    try:
        for process, pipe in ranks:
            outcomes.append(_outcome(process, pipe))
            if isinstance(outcomes[-1], Exception):
                raise outcomes[-1]
    finally:
        for process, _ in ranks:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
    return outcomes


def _warm_up(me):
    """The first torch.compile of a process takes seconds."""
    torch.compile(torch.nn.Linear(1, 1), backend="eager")(torch.ones(1))


def _import(me, name):
    importlib.import_module(name)


def _call(module, name, *args, **kwargs):
    return getattr(sys.modules[module], name)(*args, **kwargs)


class Zygote:
    def __init__(self):
        self._process = Process()
        self._process.call(_warm_up)

    def load(self, *modules):
        for module in modules:
            self._process.call(_import, module)

    def launcher(self, module, name):
        """`launch(world, ...)` calls that function on each rank, and gives its dict or its exit code."""
        self.load(module)

        def launch(world, *args, **kwargs):
            environment = {"MITHRIL_SOCKET_DIR": os.environ["MITHRIL_SOCKET_DIR"]}
            return self._process.call(_launch, world, environment, _call, (module, name, *args), kwargs)

        return launch


@pytest.fixture(scope="session")
def zygote():
    made = Zygote()
    yield made
    made._process.kill()
