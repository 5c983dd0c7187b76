"""Fail each storage call of save, retention, rollback and restore: once, for good, and as a power cut."""

import errno
import math
import os
import random
import re
from contextlib import nullcontext, suppress
from unittest import mock

import pytest

import mithril_ckpt as mc
from mithril_ckpt.storage import disk, retry
from mithril_ckpt.storage.store import is_temporary
from mithril_ckpt.tiers.root import Root
from tests.faults.failing_disk import FailingDiskDouble, lay_out
from tests.faults.stepped_job import SteppedJob, movable, restore, sources
from tests.faults.trainer import LONG, SEED

pytestmark = [pytest.mark.long, pytest.mark.usefixtures(movable.__name__)]
STRIDE = 1 if LONG else 37  # The short run takes a sample, which the seed shifts.


def new_run(job):
    job.start()
    job.save(1, ["local"])
    job.pin(1, "first")


def resumed_run(job):
    job.start()
    job.save(3)


def rescue(job):
    job.start()
    job.save(3, [], crash=True)


def rollback(job):
    """From step 4 in the root to step 3, which only the local tier has."""
    job.roll_back(3)


STORIES = [new_run, resumed_run, rescue]


class Bench:
    def __init__(self, folder, monkeypatch, story):
        self.top, self._spare, self._monkeypatch = folder / "top", folder / "after", monkeypatch
        self._story, self._contents, self._promised = story, (), {}
        self.reset()
        if story is not new_run:
            self.job.start()
            self.job.save(1)
            self.job.pin(1, "first")
            self.job.save(2)
            if story is rollback:
                self.job.save(3, ["local"])
                self.job.save(4, ["remote"])
            self._contents, self._promised = self.disk.after_power_cut(lambda: True), self.job.promised

    def reset(self, on_promise=lambda: None):
        lay_out(self.top, self._contents)
        self.disk = FailingDiskDouble(self.top)
        self._monkeypatch.setattr(disk, "os", self.disk)
        self.job = SteppedJob(self.top, dict(self._promised), on_promise=on_promise)

    def run(self):
        self._story(self.job)

    def calls(self):
        self.reset()
        self.run()
        return self.disk.calls

    def check(self, top, promised):
        """Whole steps only, with no detour, and everything that was promised."""
        with self._monkeypatch.context() as patch:
            patch.setattr(disk, "os", os)
            everywhere, root_alone = sources(top), sources(top, local=False)
            for where, tiers in ((root_alone, ["remote"]), (everywhere, ["local", "remote"])):
                _, step, warned = restore(where)
                assert not warned
                assert step >= max(promised.get(tier, 0) for tier in tiers)
            for snapshot in root_alone.root.committed()[:-1]:
                with suppress(mc.StepNotFound):  # It is superseded.
                    assert restore(root_alone, snapshot.step)[1:] == (snapshot.step, [])
            if "first" in promised:
                assert restore(root_alone, "first")[1] == promised["first"]

    def check_power_cut(self, contents, promised):
        lay_out(self._spare, contents)
        self.check(self._spare, promised)

    def power_cuts(self, loses_sync=lambda path: False):
        """Each state that a cut could leave, with all that had been promised by the last moment it could."""
        chance, cuts = random.Random(SEED), {}

        def cut():
            for lands in (lambda: False, lambda: True, *[lambda: chance.random() < 0.5] * (5 if LONG else 1)):
                cuts[self.disk.after_power_cut(lands)] = dict(self.job.promised)

        self.reset(on_promise=cut)
        self.disk.after_change, self.disk.loses_sync = cut, loses_sync
        self.run()
        return cuts

    def leftovers(self):
        found = []
        for parent, folders, names in os.walk(self.top):
            found += [parent] if not folders and not names else filter(is_temporary, names)
        for tier in map(Root.at, [self.top / "run", *self.top.glob("local/*")]):
            found += set(tier.started()) ^ set(tier.committed())
        return found


@pytest.fixture
def bench(tmp_path, monkeypatch, story):
    monkeypatch.setattr(retry, "PAUSES_S", (0,))
    monkeypatch.setattr(disk.DiskStore, "concurrency", 1)
    monkeypatch.setattr(disk, "_set_direct", lambda *_: None)  # It would only slow the sweep.
    return Bench(tmp_path, monkeypatch, story)


def sweep(bench, record_property):
    calls = bench.calls()
    assert {"open", "pwrite", "fsync", "rename", "link", "mkdir", "scandir"} <= {name for name, _ in calls}
    record_property("calls", len(calls))
    for index in range(SEED % STRIDE, len(calls), STRIDE):
        bench.reset()
        print("call", index, *calls[index])
        yield index
        assert bench.disk.fired


@pytest.mark.parametrize("story", STORIES)
def test_a_call_that_fails_once_costs_nothing(bench, record_property):
    bench.calls()
    everything = bench.job.promised
    for index in sweep(bench, record_property):
        # A store retries the first by itself, and leaves the second to its caller.
        bench.disk.error_for = {index: (errno.EIO, errno.ENOSPC)[(index + SEED) % 2]}.get
        bench.run()
        assert bench.job.promised == everything
        bench.check_power_cut(bench.disk.after_power_cut(lambda: False), everything)


@pytest.mark.parametrize("story", STORIES)
def test_a_disk_that_fails_for_good_leaves_a_run_that_the_next_job_carries_on(bench, record_property):
    """To the files, this is also a SIGKILL before that call."""
    for index in sweep(bench, record_property):
        bench.disk.error_for = lambda call, index=index: errno.EIO if call >= index else None
        with pytest.raises(mc.StorageError, match="Input/output error"):
            bench.run()
        bench.disk.error_for = {}.get
        bench.check(bench.top, bench.job.promised)
        bench.job.start()
        if Root.at(bench.top / "run").pins():  # A pin that was cut short stands, and can be repeated.
            bench.job.pin(1, "first")
        bench.job.save(4)
        assert bench.job.promised["local"] == bench.job.promised["remote"] == 4
        assert bench.leftovers() == []
        bench.check_power_cut(bench.disk.after_power_cut(lambda: False), bench.job.promised)


def resumed_steps(top):
    """From the root alone, and from all tiers."""
    with mock.patch.object(disk, "os", os):
        return {restore(sources(top, local=local))[1] for local in (False, True)}


@pytest.mark.parametrize("story", [rollback])
@pytest.mark.parametrize("for_good", [False, True])
def test_a_rollback_that_meets_a_failing_disk_happens_whole_or_not_at_all(bench, record_property, for_good):
    for index in sweep(bench, record_property):
        last = math.inf if for_good else index
        bench.disk.error_for = lambda call, first=index, last=last: errno.EIO * (first <= call <= last)
        with pytest.raises(mc.StorageError) if for_good else nullcontext():
            bench.run()
        assert resumed_steps(bench.top) in ([{3}, {4}] if for_good else [{3}])
        bench.disk.error_for = {}.get
        bench.run()
        assert resumed_steps(bench.top) == {3} and Root.at(bench.top / "run").pins().keys() == {"first"}


@pytest.mark.parametrize("story", [rollback])
def test_a_rollback_that_meets_a_power_cut_happens_whole_or_not_at_all(bench, tmp_path):
    outcomes = []
    for contents, promised in bench.power_cuts().items():
        lay_out(tmp_path / "cut", contents)
        outcomes.append(resumed_steps(tmp_path / "cut"))
        assert outcomes[-1] in ([{3}] if "rollback" in promised else [{3}, {4}])
    assert {3} in outcomes and {4} in outcomes


@pytest.mark.parametrize("story", [resumed_run])
def test_an_agent_that_takes_over_syncs_what_the_dead_one_had_only_written(bench):
    calls = bench.calls()
    renames = [i for i, (name, path) in enumerate(calls) if name == "rename" and "/rank-1/" in path]
    assert len(renames) == 8
    for index in [*renames, *(index + 1 for index in renames)]:
        bench.reset()
        bench.disk.error_for = lambda call, index=index: errno.EIO if call >= index else None
        with pytest.raises(mc.StorageError):
            bench.run()
        bench.disk.error_for = {}.get
        bench.job.start_agent()
        bench.job.save(3, replayed=True)
        assert bench.leftovers() == []
        assert bench.disk.after_power_cut(lambda: False) == bench.disk.after_power_cut(lambda: True)


@pytest.mark.parametrize("story", [new_run])
def test_a_claim_that_is_found_in_place_is_made_durable(bench):
    """Or a power cut would take the run's id, and with it the way to the steps on the local tier."""
    linked = next(index for index, (name, _) in enumerate(bench.calls()) if name == "link") + 1
    for index in range(linked, linked + 12):
        bench.reset()
        bench.disk.error_for = {index: errno.ENOSPC}.get
        bench.job.start()
        bench.job.save(1, ["local"])
        assert bench.disk.fired
        bench.check_power_cut(bench.disk.after_power_cut(lambda: False), {"local": 1})


@pytest.mark.parametrize("story", STORIES)
def test_a_power_cut_at_any_moment_leaves_a_whole_old_step_or_a_whole_new_one(bench, record_property):
    cuts = bench.power_cuts()
    record_property("states", len(cuts))
    assert len(cuts) > 30
    for contents, promised in cuts.items():
        bench.check_power_cut(contents, promised)


@pytest.mark.parametrize("story", [resumed_run])
@pytest.mark.parametrize(
    "unsynced",
    [r"/c/\.1\.", r"/\.manifest", r"rank-1/c$", r"^run/snapshots$", r"^run/commits$"],
    ids=["a chunk", "a manifest", "the chunks' folder", "a snapshot's name", "a deleted commit record"],
)
def test_the_sweep_catches_a_missing_fsync(bench, unsynced):
    cuts = bench.power_cuts(re.compile(unsynced).search)
    with pytest.raises((AssertionError, mc.Damaged)):
        for contents, promised in reversed(cuts.items()):
            bench.check_power_cut(contents, promised)
