"""The rig's processes: forked from one that has done the imports, and each with a line to the driver."""

import faulthandler
import gc
import importlib
import os
import signal
import threading
import time
import traceback
from collections import Counter
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Client

from benchmarks.rig import thrift


class Forker:
    """Forks processes that share the pages of `module`, so that hundreds fit in memory."""

    def __init__(self, module, driver_address):
        self._orders, orders = Pipe()
        if os.fork():
            return
        try:
            functions = importlib.import_module(module)
            functions.warm_up()
            thrift.apply()
            faulthandler.enable(all_threads=False)
            gc.freeze()
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            while True:
                name, function, env, args = orders.recv()
                if not os.fork():
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    os.environ.update(env)
                    line = Line(name, driver_address)
                    try:
                        getattr(functions, function)(line, *args)
                    except BaseException:
                        line.fail()
                    threading.Event().wait()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def start(self, name, function, *args, env=None):
        """Call `function(line, *args)` in a new process, which stays until it is killed."""
        self._orders.send((name, function, env or {}, args))


class Line:
    """A process's end of its line. A thread answers the driver, and its CPU time is left out."""

    def __init__(self, name, driver_address):
        self.orders = {"read": self._read}
        self.read_counts = self._own_counts
        self.split_cpu = lambda total_s: {"": total_s}
        self._counts, self._lock = Counter(), threading.Lock()
        self._connection = Client(driver_address)
        self._connection.send((name, os.getpid()))
        threading.Thread(target=self._answer, daemon=True).start()

    def tell(self, kind, value=None):
        with self._lock:
            self._connection.send((kind, value))

    def fail(self):
        account = traceback.format_exc()
        with suppress(OSError):  # The driver has ended.
            self.tell("failed", account)

    def count_calls(self, owner, method, key):
        """Count the calls of a class's method under `key(self, *args)`, unless that is None."""
        real = getattr(owner, method)

        def counted(*args, **options):
            if found := key(*args):
                with self._lock:
                    self._counts[found] += 1
            return real(*args, **options)

        setattr(owner, method, counted)

    def count_root_requests(self):
        from mithril_ckpt.storage.disk import DiskStore
        from mithril_ckpt.storage.store import Store

        # A bucket needs no `sync`, and a folder's `stamps` calls `children`.
        for method in {name for name in vars(Store) if name[0] != "_"} - {"sync", "stamps"}:
            self.count_calls(DiskStore, method, lambda *_, method=method: ("root requests", method))

    def _own_counts(self):
        with self._lock:
            return dict(self._counts)

    def _read(self):
        cpu_s = self.split_cpu(time.process_time() - time.thread_time())
        threads = len(os.listdir("/proc/self/task")) - 1
        self.tell("reading", {"counts": self.read_counts(), "cpu_s": cpu_s, "threads": threads})

    def _answer(self):
        try:
            while True:
                order, *args = self._connection.recv()
                self.orders[order](*args)
        except BaseException:
            self.fail()
