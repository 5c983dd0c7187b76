"""Fail each storage call of save, retention, rollback, cp and restore: once, for good, and as a power cut."""

import errno
import math
import os
import random
import re
import tempfile
import warnings
from contextlib import nullcontext, suppress
from pathlib import Path
from unittest import mock

import pytest

import mithril_ckpt as mc
from mithril_ckpt.admin.copy import copy_step
from mithril_ckpt.admin.gc import collect
from mithril_ckpt.format import paths
from mithril_ckpt.format.models import pack_tokenizer, tokenizer_name
from mithril_ckpt.format.records import Commit
from mithril_ckpt.storage import disk, retry
from mithril_ckpt.storage.store import is_temporary
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.tiers.tokenizers import read_tokenizer, write_tokenizer
from tests.faults.failing_disk import FailingDiskDouble, lay_out
from tests.faults.stepped_job import SteppedJob, movable, restore, sources
from tests.faults.trainer import LONG, SEED

pytestmark = [pytest.mark.long, pytest.mark.usefixtures(movable.__name__)]
# The short run takes a sample, which the seed shifts.
STRIDE, STRIDE_WITH_PARTS = (1, 1) if LONG else (37, 149)
TOKENIZER = pack_tokenizer({"vocab.txt": b"one two"})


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


def rescue_of_many(job):
    """As among more ranks than an agent may read the receipts of."""
    with mock.patch("mithril_ckpt.tiers.rescue._FEW_RANKS", 1):
        rescue(job)


def rollback(job):
    """From step 4 in the root to step 3, which only the local tier has."""
    job.roll_back(3)


def new_run_with_parts(job):
    new_run(job)
    job.save(2)


def resumed_run_with_parts(job):
    """In each tier it writes one part, reads one back, and deletes one."""
    resumed_run(job)


def rescue_with_parts(job):
    rescue(job)


def mending(job):
    """The part that every step needs is damaged in the root, and marked."""
    resumed_run(job)


def thinning(job):
    """`mithril gc` takes step 2, and the part that only it needs."""
    collect(sources(job.top, local=False), 1, None, delete=True, grace_s=0)


def copying(job):
    """`mithril cp` takes step 2, from the local tier and the root, to a new run in `top/copy`."""
    copy_step(sources(job.top), 2, None, f"{job.top}/copy/run", {}, lambda *_: None)


def copying_with_parts(job):
    copying(job)


def keeping_a_tokenizer(job):
    """As rank 0 does, here in a root whose folder and parent are new."""
    write_tokenizer(Root.at(f"{job.top}/copy/run").store, TOKENIZER)


STORIES = [
    new_run,
    resumed_run,
    rescue,
    resumed_run_with_parts,
    *[rescue_of_many, new_run_with_parts, rescue_with_parts] * LONG,
]
WITH_PARTS = [
    resumed_run_with_parts,
    new_run_with_parts,
    rescue_with_parts,
    mending,
    thinning,
    copying_with_parts,
]


def lasting_part(root):
    """Rank 1's."""
    (use,) = root.glob("snapshots/e1-g0-s1/rank-1/uses-*")
    return use.name.removeprefix("uses-")


def tiers_in(top):
    return list(map(Root.at, [top / "run", *top.glob("local/*"), *top.glob("copy/run")]))


class Bench:
    def __init__(self, folder, monkeypatch, story):
        self.top, self._spare, self._monkeypatch = folder / "top", folder / "after", monkeypatch
        self._story, self._contents, self._promised = story, (), {}
        self.shares = story in WITH_PARTS
        self.stride = STRIDE_WITH_PARTS if self.shares else STRIDE
        self.reset(keep=2 if story is thinning else 1)
        if story not in (new_run, new_run_with_parts):
            self.job.start()
            self.job.save(1)
            self.job.pin(1, "first")
            self.job.save(2)
            if story is rollback:
                self.job.save(3, ["local"])
                self.job.save(4, ["remote"])
            if story is thinning:
                self.job.save(3)
            if story in (copying, copying_with_parts):
                write_tokenizer(Root.at(self.top / "run").store, TOKENIZER)
            if story is mending:
                root = Root.at(self.top / "run")
                key = f"{paths.part_folder(part := lasting_part(self.top / 'run'))}/c/0"
                root.store.put(key, bytes(len(root.store.get(key, 1 << 20))))
                root.parts.mark_damaged(part)
            self._contents, self._promised = self.disk.after_power_cut(lambda: True), self.job.promised

    def reset(self, on_promise=lambda: None, keep=1):
        lay_out(self.top, self._contents)
        self.disk = FailingDiskDouble(self.top)
        self._monkeypatch.setattr(disk, "os", self.disk)
        self.job = SteppedJob(self.top, dict(self._promised), keep, on_promise, self.shares)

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
            for tier in tiers_in(top) if self.shares else ():
                for snapshot in tier.committed():
                    assert all(map(tier.has, tier.record(paths.commit(snapshot), Commit).receipts))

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

    def some(self, cuts):
        """States with shared parts are more, and larger."""
        return list(cuts.items())[SEED % 17 :: 17] if self.shares and not LONG else cuts.items()

    def leftovers(self):
        found = []
        for parent, folders, names in os.walk(self.top):
            found += [parent] if not folders and not names else filter(is_temporary, names)
        for tier in tiers_in(self.top):
            found += set(tier.started()) ^ set(tier.committed())
            found += tier.sweeper.unused(list(filter(paths.is_part, tier.store.children(paths.SHARED))))
            found += filter(paths.is_notice_key, tier.store.walk(paths.SHARED))
        return found


@pytest.fixture
def tmp_path():
    """In RAM. The double decides what is durable, and a real disk is slow to delete each layout."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture
def bench(tmp_path, monkeypatch, story):
    monkeypatch.setattr(retry, "PAUSES_S", (0,))
    monkeypatch.setattr(disk.DiskStore, "concurrency", 1)
    monkeypatch.setattr(disk, "_set_direct", lambda *_: None)  # It would only slow the sweep.
    return Bench(tmp_path, monkeypatch, story)


def sweep(bench, record_property, among=("open", "pwrite", "fsync", "rename", "link", "mkdir", "scandir")):
    calls = bench.calls()
    assert {*among} <= {name for name, _ in calls}
    assert bench.shares == any(name == "rename" and "/shared/" in path for name, path in calls)
    record_property("calls", len(calls))
    for index in range(SEED % bench.stride, len(calls), bench.stride):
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


@pytest.mark.parametrize("story", [rescue_of_many])
def test_a_rescue_commits_though_any_call_on_its_mark_or_its_seat_fails(bench):
    calls = [(at, name) for at, (name, path) in enumerate(bench.calls()) if re.search("stored-|seat-", path)]
    assert {"open", "rename", "link"} <= {name for _, name in calls}
    for index, _ in calls:
        bench.reset()
        bench.disk.error_for = {index: errno.ENOSPC}.get
        bench.run()
        assert bench.disk.fired and Root.at(bench.top / "run").committed()[-1].step == 3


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
    for contents, promised in bench.some(cuts):
        bench.check_power_cut(contents, promised)


@pytest.mark.parametrize("story", [mending])
def test_a_damaged_part_keeps_its_mark_until_it_is_whole(bench, record_property, tmp_path):
    def is_marked(top):
        root = Root.at(top / "run")
        folder = top / "run" / "shared" / lasting_part(top / "run")
        if (folder / "zarr.json").exists() and not (folder / "damaged").exists():
            bench.check(top, {"first": 1})
            return False
        assert root.committed()[-1].step == 2, "a new step refers to it"
        return True

    outcomes = set()
    for contents, _ in bench.some(bench.power_cuts()):
        lay_out(tmp_path / "cut", contents)
        with mock.patch.object(disk, "os", os):
            outcomes.add(is_marked(tmp_path / "cut"))
    assert outcomes == {True, False}
    bench.stride *= 1 if LONG else 3
    for index in sweep(bench, record_property):
        bench.disk.error_for = lambda call, index=index: errno.EIO if call >= index else None
        with pytest.raises(mc.StorageError):
            bench.run()
        bench.disk.error_for = {}.get
        is_marked(bench.top)
        bench.job.start()
        bench.job.save(4)
        assert not is_marked(bench.top) and bench.leftovers() == []


@pytest.mark.parametrize("story", [thinning])
def test_a_gc_that_is_cut_short_harms_no_step_and_can_be_repeated(bench, record_property):
    for contents, promised in bench.some(bench.power_cuts()):
        bench.check_power_cut(contents, promised)
    for index in sweep(bench, record_property, among=("unlink", "rmdir", "rename")):
        bench.disk.error_for = lambda call, index=index: errno.EIO if call >= index else None
        with pytest.raises(mc.StorageError), mock.patch("mithril_ckpt.restore.catalog.warn"):
            bench.run()
        bench.disk.error_for = {}.get
        bench.check(bench.top, bench.job.promised)
        bench.run()
        assert [snapshot.step for snapshot in Root.at(bench.top / "run").committed()] == [1, 3]
        assert len({chunk.parent for chunk in bench.top.glob("run/shared/*/c/*")}) == 3


def copy_in(top):
    """Only a root in which nothing was written may pass for a new run."""
    where = sources(top / "copy", local=False)
    with mock.patch.object(disk, "os", os):
        is_committed, keys = where.root.committed(), where.root.store.walk("")
        try:
            _, step, warned = restore(where)
        except mc.Damaged:
            assert not is_committed
            return "unfinished"
        assert not step or read_tokenizer(where.root.store, tokenizer_name(TOKENIZER)) == TOKENIZER
    assert (step, warned) == (0 if all(map(is_temporary, keys)) else 2, [])
    return "committed" if is_committed else "whole" if step else "nothing"


@pytest.mark.parametrize("story", [copying, copying_with_parts])
@pytest.mark.parametrize("for_good", [False, True])
def test_a_copy_that_meets_a_failing_disk_is_finished_by_the_next(bench, record_property, tmp_path, for_good):
    for index in sweep(bench, record_property):
        last, number = (math.inf, errno.EIO) if for_good else (index, errno.ENOSPC)
        bench.disk.error_for = lambda call, first=index, last=last, n=number: n * (first <= call <= last)
        with (
            pytest.raises(mc.StorageError) if for_good else suppress(mc.StorageError),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore", mc.CheckpointWarning)  # Of the source's other copy.
            bench.run()
        bench.disk.error_for = {}.get
        copy_in(bench.top)
        bench.run()
        assert bench.leftovers() == []
        lay_out(tmp_path / "cut", bench.disk.after_power_cut(lambda: False))
        assert copy_in(tmp_path / "cut") == "committed"


@pytest.mark.parametrize("story", [copying, *[copying_with_parts] * LONG])
def test_a_copy_that_meets_a_power_cut_is_whole_or_starts_no_job(bench, tmp_path):
    outcomes = set()
    for contents, _ in bench.some(bench.power_cuts()):
        lay_out(tmp_path / "cut", contents)
        outcomes.add(copy_in(tmp_path / "cut"))
    assert "unfinished" in outcomes and outcomes & {"whole", "committed"}


@pytest.mark.parametrize("story", [keeping_a_tokenizer])
def test_a_second_writer_makes_durable_the_tokenizer_and_the_root_that_it_finds(bench, record_property):
    bench.stride = 1
    bench.calls()
    whole = bench.disk.after_power_cut(lambda: True)
    assert TOKENIZER in dict(whole).values()
    for index in sweep(bench, record_property, among=("fsync", "rename", "mkdir")):
        bench.disk.error_for = lambda call, index=index: errno.EIO if call >= index else None
        with pytest.raises(mc.StorageError):
            bench.run()
        bench.disk.error_for = {}.get
        bench.run()
        assert bench.disk.after_power_cut(lambda: False) == whole
        assert bench.leftovers() == []


UNSYNCED = {
    "a chunk": (resumed_run, r"/c/\.1\."),
    "a manifest": (resumed_run, r"/\.manifest"),
    "the chunks' folder": (resumed_run, r"rank-1/c$"),
    "a snapshot's name": (resumed_run, r"^run/snapshots$"),
    "a deleted commit record": (resumed_run, r"^run/commits$"),
    "a part's chunks": (resumed_run_with_parts, r"shared/\w+/c$"),
    "a part's name": (resumed_run_with_parts, r"^run/shared$"),
    "a use": (resumed_run_with_parts, r"/\.uses-"),
}


@pytest.mark.parametrize(("story", "unsynced"), UNSYNCED.values(), ids=UNSYNCED)
def test_the_sweep_catches_a_missing_fsync(bench, unsynced):
    cuts = bench.power_cuts(re.compile(unsynced).search)
    with pytest.raises((AssertionError, mc.Damaged)):
        for contents, promised in reversed(cuts.items()):
            bench.check_power_cut(contents, promised)
