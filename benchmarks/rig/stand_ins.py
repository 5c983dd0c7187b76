"""Stand-ins for torch.distributed, so that a process can play all ranks of a node, a thread each.

Every thread belongs to the rank that started it. A replica's process group is a stand-in whose collectives go
through one process, the switch. So is the Gloo group between replicas, when the real one would not fit.
"""

import secrets
import selectors
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from multiprocessing.connection import Client, Listener
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist

_REDUCERS = {"SUM": np.add, "MAX": np.maximum, "MIN": np.minimum}


def switch(line, address):
    """Reduces what the members of each group send. When one leaves, all lose their connection, as in Gloo."""
    listener, selector = Listener(address, backlog=4096), selectors.DefaultSelector()
    members, sent, broken = defaultdict(dict), defaultdict(dict), set()

    def accept():
        while True:
            connection = listener.accept()
            selector.register(connection, selectors.EVENT_READ, SimpleNamespace(round=0))

    def hear(connection, member):
        group, index, size, operation, array = connection.recv()
        member.group, member.round, members[group][index] = group, member.round + 1, connection
        arrays = sent[group, member.round]
        arrays[index] = array
        if group in broken:
            raise EOFError
        if len(arrays) == size:
            result = _REDUCERS[operation].reduce([arrays[index] for index in range(size)], dtype=array.dtype)
            del sent[group, member.round]
            for other in members[group].values():
                with suppress(OSError):
                    other.send(result)

    threading.Thread(target=accept, daemon=True).start()
    line.tell("ready")
    while True:
        for key, _ in selector.select():
            try:
                if not key.fileobj.closed:
                    hear(key.fileobj, key.data)
            except (EOFError, OSError):
                broken.add(group := getattr(key.data, "group", None))
                for connection in {key.fileobj, *members.pop(group, {}).values()}:
                    selector.unregister(connection)
                    connection.close()


class StandInGroup:
    """One member's connection to the switch."""

    address = ""

    def __init__(self, name, index, size):
        self._member, self._connection = (name, index, size), Client(self.address)

    def allreduce(self, tensors, options=None):
        return self.reduce(tensors[0], options.reduceOp if options else dist.ReduceOp.SUM)

    def reduce(self, tensor, operation):
        name = next(name for name in _REDUCERS if operation == getattr(dist.ReduceOp, name))
        try:
            self._connection.send((*self._member, name, tensor.numpy()))
        except OSError:
            raise RuntimeError("a member of the stand-in group has left") from None
        return _StandInWork(self._connection, tensor)


class _StandInWork:
    """A group's works must be waited for in order."""

    def __init__(self, connection, tensor):
        self._connection, self._tensor, self._done = connection, tensor, False

    def is_completed(self):
        return self._done or self._connection.poll()

    def wait(self, timeout=None):
        if not self._done:
            if timeout and not self._connection.poll(timeout.total_seconds()):
                raise RuntimeError("timed out")
            try:
                self._tensor.copy_(torch.from_numpy(np.asarray(self._connection.recv())))
            except (EOFError, OSError):
                raise RuntimeError("a member of the stand-in group has left") from None
            self._done = True


class StandInGloo(StandInGroup):
    """In place of `ProcessGroupGloo`. Its members meet as NCCL's do: the first puts a name in the store."""

    _Options = SimpleNamespace
    create_device = staticmethod(lambda **_: None)

    def __init__(self, store, index, size, options):
        if index == 0:
            store.set("name", secrets.token_hex(64))
        super().__init__(store.get("name"), index, size)


class StandInWorld(dist.ProcessGroup):
    """A replica's default process group, as one rank sees it. Its store is a real one."""

    def __init__(self, store, name, rank, size):
        super().__init__(rank, size)
        self._store, self._group, self._collectives = store, StandInGroup(name, rank, size), 0

    def get_group_store(self):
        return self._store

    def all_reduce(self, tensor, op=dist.ReduceOp.SUM):
        self._collectives += 1
        self._group.reduce(tensor, op).wait()

    def _get_sequence_number_for_group(self):
        return self._collectives


class RankThreads:
    """Knows the rank of each Python thread of this process, and so each rank's CPU time."""

    def __init__(self):
        self.worlds = {}
        self._lock, self._running, self._ended_s = threading.Lock(), {}, Counter()

    def install(self, switch_address, *, real_gloo):
        start, threads = threading.Thread.start, self

        def start_in_rank(thread):
            run = thread.run
            thread.rank = getattr(thread, "rank", getattr(threading.current_thread(), "rank", None))
            thread.run = lambda: self._account(thread, run)
            start(thread)

        class Groups:
            WORLD = property(lambda _: threads.worlds[threading.current_thread().rank])

        threading.Thread.start, StandInGroup.address, dist.group = start_in_rank, switch_address, Groups()
        dist.is_initialized = lambda: True
        dist.get_backend_config = lambda: "cpu:gloo"
        dist.get_rank = lambda: dist.group.WORLD.rank()
        dist.get_world_size = lambda: dist.group.WORLD.size()
        dist.get_process_group_ranks = lambda group: list(range(group.size()))
        dist.all_reduce = lambda *args, **options: dist.group.WORLD.all_reduce(*args, **options)
        if not real_gloo:
            dist.ProcessGroupGloo = StandInGloo

    def start(self, rank, work):
        thread = threading.Thread(target=work, args=(rank,), daemon=True)
        thread.rank = rank
        thread.start()

    def cpu_s(self):
        with self._lock:
            spent_s = self._ended_s.copy()
            for thread, clock in self._running.items():
                spent_s[thread.rank] += time.clock_gettime(clock)
        return spent_s

    def _account(self, thread, run):
        with self._lock:
            self._running[thread] = time.pthread_getcpuclockid(thread.ident)
        try:
            run()
        finally:
            del thread.run
            with self._lock:
                del self._running[thread]
                self._ended_s[thread.rank] += time.thread_time()
