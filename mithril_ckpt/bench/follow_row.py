"""The row `follow`: how soon a follower on another node has a step, and what followers cost the trainer.

Rank 0 trains. The other ranks are followers, each on its own, which ask for the model and not the optimizer.
They have a socket folder of their own, so they find the agent through the root and read it over TCP.
"""

import os
import statistics
import time
from contextlib import closing
from functools import partial

import torch
import torch.distributed as dist

from mithril_ckpt.bench import limits
from mithril_ckpt.bench.contenders import DEFAULT_OPTIONS, Mithril, require_tier
from mithril_ckpt.bench.harness import Bench, Trial
from mithril_ckpt.bench.results import Comparison
from mithril_ckpt.bench.settings import FOLLOWERS
from mithril_ckpt.bench.workloads import Weights, Workload
from mithril_ckpt.following import follow as follow_run

_MOST_TIMES = 1.3
_TIMEOUT_S = 120.0


class _Run:
    """One rank's part in a run that is followed. Every rank makes each call."""

    def __init__(self, bench: Bench) -> None:
        self._bench, self._saved, self._held = bench, 0, 0
        root, nbytes = str(bench.folder / "run"), bench.settings.size_bytes
        alone = dist.new_subgroups(1)[0]
        self._trainer: Mithril | None = None
        if bench.rank == 0:
            work = Workload("gpt2", nbytes, torch.device("cpu"), 0)
            options = {"serve": True, "slots": DEFAULT_OPTIONS["slots"], "process_group": alone}
            self.weights, self._trainer = Weights(work.model), Mithril(bench, work, root, **options)
        else:
            os.environ["MITHRIL_NODE"] = f"follower-{bench.rank}"
            os.environ["MITHRIL_SOCKET_DIR"] = str(bench.folder / f"sockets-{bench.rank}")
            self.weights = Weights.blank(nbytes)
            steps = follow_run({"model0": self.weights.model}, root, timeout=_TIMEOUT_S, process_group=alone)
            self._steps = bench.cleanup.enter_context(closing(steps))

    def change(self) -> None:
        if self._trainer:
            self._trainer.work.change()

    def save(self) -> float:
        """The time in `save`, which on a follower is none."""
        self._saved += 1
        if not self._trainer:
            return 0.0
        started_s = time.perf_counter()
        self._trainer.save()
        return time.perf_counter() - started_s

    def save_one_ahead(self) -> None:
        """A step that the followers have yet to read when the next is saved."""
        self.change()
        self.save()
        self.change()

    def save_and_follow(self, followers: int) -> float:
        seconds = self.save()
        if 0 < self._bench.rank <= followers:
            self._read_newest()
        return seconds

    def delay(self) -> float:
        """From the return of `save`, just before the step is complete, until the first follower has it."""
        self.save_and_follow(1)
        saved_s, yielded_s, *_ = self._bench.gather(time.monotonic())[0]  # One clock for the machine.
        return yielded_s - saved_s

    def catch_up(self, followers: int) -> None:
        """And prove that those followers hold the trainer's weights."""
        if self._trainer:
            self._trainer.wait()
        fingerprint = int(self._bench.gather(self.weights.fingerprint() if self._trainer else 0)[0][0])
        if 0 < self._bench.rank <= followers:
            self._read_newest()
            self.weights.check(fingerprint, "a follower")

    def _read_newest(self) -> None:
        while self._held < self._saved:
            restored = next(self._steps)
            require_tier(restored, "peer")
            self._held = restored.step


def follow(bench: Bench) -> list[Comparison]:
    run, rounds = _Run(bench), 3 * bench.steady_rounds
    for _ in range(DEFAULT_OPTIONS["slots"]):  # The first write to a slot is slow.
        run.change()
        run.save()
    run.catch_up(1)
    trials = [Trial("Mithril", "mithril", run.delay, run.change, partial(run.catch_up, 1))]
    ours, *bare = bench.take_turns([*trials, *limits.transfers(bench, run.weights, (1, 2))], rounds)
    title = f"From the return of save until a follower has the model, {run.weights.nbytes / 1e6:.3g} MB"
    delay = Comparison("follow", title, [ours, *bare], nbytes=run.weights.nbytes)
    for limit in bare:
        times = ours.median / limit.median
        delay.expect(f"time over that of {limit.name}", times, _MOST_TIMES, "x", at_most=True)

    catch_up, followed = partial(run.catch_up, FOLLOWERS), partial(run.save_and_follow, FOLLOWERS)
    catch_up()
    trials = [
        Trial("no follower", "limit", run.save, run.change, catch_up),
        Trial(f"{FOLLOWERS} followers that keep up", "mithril", followed, run.change, catch_up),
        Trial(f"{FOLLOWERS} followers in mid-read", "mithril", followed, run.save_one_ahead, catch_up),
    ]
    alone, *others = series = bench.take_turns(trials, rounds)
    cost = Comparison("follow-save", "Time in save, with followers on the same cores", series)
    low_s, _, high_s = statistics.quantiles(alone.samples)
    for one in others:
        label = f"time added by {one.name}; the target is the interquartile range with none"
        cost.expect(label, one.median - alone.median, high_s - low_s, "s", at_most=True)
    return [delay, cost]
