"""Runs threads as generators, in an order that a seed decides."""

import heapq
import itertools
from contextlib import contextmanager

_DEEPEST_PAUSE = 3
_TICKS_PER_S = 10.05  # For `monotonic`. Not whole, or a deadline could fall on a tick and hang on rounding.


class Violation(AssertionError):
    """A guarantee does not hold."""


class Killed(BaseException):
    """Unwinds a thread whose process died while it was in a storage call."""


class ConditionDouble:
    """Wakes only the threads that wait on it, so a missing notify shows as a job that is stuck."""

    def __init__(self, clock):
        self._clock, self.waiting, self._number = clock, [], next(clock.numbers)

    def __hash__(self):
        return self._number  # Not its address, or the order of a set would differ between replays.

    def __enter__(self):
        self._clock.locks_held += 1

    def __exit__(self, kind, error, traceback):
        self._clock.locks_held -= 1

    def wait_for(self, ready, timeout_s=None):
        """Times out at once."""
        return ready()

    def notify_all(self):
        if self.waiting:
            woken, self.waiting = self.waiting, []
            self._clock.wake(woken)

    notify = notify_all


class Thread:
    """Its generator yields None to let others run, a number of ticks to sleep, or conditions to wait on."""

    __slots__ = ("name", "process", "slowness", "steps", "waits")

    def __init__(self, name, process, steps, slowness):
        self.name, self.process, self.steps, self.slowness = name, process, steps, slowness
        self.waits = False


class Clock:
    def __init__(self, rng, limit):
        self.now = 0
        self.running = None
        self.locks_held = 0
        self.numbers = itertools.count()
        self.idle = ConditionDouble(self)  # Notified when nothing else can happen.
        self._random, self._limit = rng.random, limit
        self._pause_chance = rng.choice((0.0, 0.03, 0.15))
        self._slow_share = rng.choice((0.0, 0.1, 0.3))
        self._ready, self._timers = [], []
        self._depth = 0
        self._stands_still = False

    def start(self, name, process, steps):
        slowness = 150 * self._random() if self._random() < self._slow_share else 0
        self._ready.append(Thread(name, process, steps, slowness))

    def wake(self, threads):
        for thread in threads:
            if thread.waits:
                thread.waits = False
                if thread.slowness:
                    self._sleep(thread, thread.slowness * self._random())
                else:
                    self._ready.append(thread)

    def monotonic(self):
        return self.now / _TICKS_PER_S

    def sleep(self, seconds):
        """For a caller that polls on its own stack, and so cannot yield."""
        self.now += 10
        self.pause(1)

    @contextmanager
    def standing_still(self):
        """Storage calls take no time."""
        self._stands_still = True
        yield
        self._stands_still = False

    def pause(self, chance=None):
        """Inside a storage call: at times, let the rest of the cluster run on before it returns."""
        if self.locks_held:
            raise Violation(f"{self.running.name} calls storage with the agent's lock held")
        if self._stands_still:
            return
        thread = self.running
        if self._random() < (chance or self._pause_chance) and self._depth < _DEEPEST_PAUSE:
            self._depth += 1
            self.run(self.now + 200 * self._random() ** 2)
            self._depth -= 1
            self.running = thread
            if not thread.process.alive:
                raise Killed

    def run(self, until=float("inf")):
        ready, timers, random = self._ready, self._timers, self._random
        while self.now < until:
            self.now += 1
            while timers and timers[0][0] <= self.now:
                ready.append(heapq.heappop(timers)[2])
            if not ready:
                if timers:
                    self.now = min(timers[0][0], int(until) + 1) if self._depth else timers[0][0]
                elif self._depth or not self.idle.waiting:
                    return
                else:
                    self.idle.notify_all()
                continue
            if self.now > self._limit:
                raise Violation(f"the cluster never comes to rest: {[thread.name for thread in ready]}")
            index = int(random() * len(ready))
            thread, ready[index] = ready[index], ready[-1]
            ready.pop()
            if not thread.process.alive:
                continue
            self.running = thread
            try:
                wish = next(thread.steps)
            except (StopIteration, Killed):
                continue
            if wish is None:
                ready.append(thread)
            elif type(wish) is tuple:
                thread.waits = True
                for condition in wish:
                    condition.waiting.append(thread)
            else:
                self._sleep(thread, wish)

    def _sleep(self, thread, ticks):
        heapq.heappush(self._timers, (self.now + int(ticks), next(self.numbers), thread))
