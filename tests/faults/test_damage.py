"""Damage to every stored object and to slots: never a wrong value, and never mistaken for a new run."""

import os
import random
import re
import shutil

import pytest

import mithril_ckpt as mc
from mithril_ckpt.admin.verify import verify_run
from mithril_ckpt.restore.catalog import Catalog
from mithril_ckpt.storage import disk
from tests.faults.failing_disk import FailingDiskDouble, lay_out
from tests.faults.stepped_job import SteppedJob, movable, restore, sources
from tests.faults.trainer import LONG, SEED
from tests.support.agents import agent_of
from tests.support.runs import (
    NEVER,
    assert_holds,
    open_run,
    restore_and_check,
    save_and_wait,
    save_steps,
    slot_files,
    state_at,
)

pytestmark = [pytest.mark.long, pytest.mark.usefixtures(movable.__name__)]
chance = random.Random(SEED)
KINDS = {
    "claim": r"epochs/\d+/zarr.json",
    "commit record": r"commits/.*/zarr.json",
    "pin": r"pins/.*/zarr.json",
    "run record": r"(run|local/[\w-]+)/zarr.json",
    "group metadata": r"(epochs|commits|pins|events|snapshots|snapshots/[^/]+)/zarr.json",
    "array metadata": r"rank-\d/zarr.json",
    "manifest": r"manifest.json",
    "chunk": r"rank-\d/c/\d",
}
KINDS_OF_SHARING = {
    "use": r"/uses-\w+",
    "group of parts": r"shared/zarr.json",
    "part's metadata": r"shared/\w+/zarr.json",
    "part's chunk": r"shared/\w+/c/\d",
}


def flip(path, _):
    data = bytearray(path.read_bytes())
    data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
    path.write_bytes(data)


def swap(path, other):
    mine, theirs = path.read_bytes(), other.read_bytes()
    path.write_bytes(theirs)
    other.write_bytes(mine)


DAMAGES = {
    "a flipped bit": flip,
    "truncation": lambda path, _: os.truncate(path, chance.randrange(1, path.stat().st_size)),
    "no bytes": lambda path, _: os.truncate(path, 0),
    "zeros": lambda path, _: path.write_bytes(bytes(path.stat().st_size)),
    "deletion": lambda path, _: path.unlink(),
    "a swap": swap,
    "a named pipe": lambda path, _: (path.unlink(), os.mkfifo(path)),
}


@pytest.fixture(scope="module")
def intact(tmp_path_factory, request):
    """Steps 1 and 2, both pinned, in epoch 1; step 3 in epoch 2. Two ranks, on both tiers."""
    request.getfixturevalue(movable.__name__)
    return three_steps(tmp_path_factory.mktemp("intact"), shares=False)


@pytest.fixture(scope="module")
def sharing(tmp_path_factory, request):
    """The same with shared parts: rank 0 has one for each step, and rank 1 one for all."""
    request.getfixturevalue(movable.__name__)
    return three_steps(tmp_path_factory.mktemp("sharing"), shares=True)


def three_steps(top, shares):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk, "os", double := FailingDiskDouble(top))
        job = SteppedJob(top, {}, keep=3, shares=shares)
        job.start()
        for step, name in ((1, "first"), (2, "second")):
            job.save(step)
            job.pin(step, name)
        job.start()
        job.save(3)
    return double.after_power_cut(lambda: False)


def objects(contents, kind):
    return [
        path for path, data in contents if data and re.search(f"{(KINDS | KINDS_OF_SHARING)[kind]}$", path)
    ]


def counterpart(path):
    """The same object of another step, epoch or pin; or itself."""
    for old, new in (("e2-g0-s3", "e1-g0-s1"), ("epochs/2", "epochs/1"), ("pin-second", "pin-first")):
        path = path.replace(old, new)
    return path


def test_the_kinds_cover_every_stored_object(intact, sharing):
    for contents, kinds in ((intact, KINDS), (sharing, KINDS | KINDS_OF_SHARING)):
        covered = [path for kind in kinds for path in objects(contents, kind)]
        assert sorted(covered) == sorted(path for path, data in contents if data)


@pytest.mark.parametrize("kind", KINDS | KINDS_OF_SHARING if LONG else ["array metadata", *KINDS_OF_SHARING])
def test_one_damaged_object_of_a_run_with_shared_parts(tmp_path, monkeypatch, sharing, kind, record_property):
    """A restore is right or refuses, `verify` tells, and the next job's step is whole in every tier."""
    top, paths = tmp_path / "top", objects(sharing, kind)
    cases = [(path, name) for path in paths for name in DAMAGES if name != "a swap"]
    cases += [(path, "a swap") for path in paths if kind == "part's chunk"]
    if not LONG:
        cases = chance.sample([case for case in cases if re.match("run/(shared|.*-s3/)", case[0])], 2)
    record_property("cases", len(cases))
    for path, name in cases:
        print(name, "in", path)
        lay_out(top, sharing)
        DAMAGES[name](top / path, top / (path[:-1] + str(1 - path.endswith("1"))))
        monkeypatch.setattr(disk, "os", os)
        assert restore(sources(top))[1] == 3, "the other tier has a good copy"
        try:
            assert restore(sources(top, local=False))[1] == 3 or kind in ("chunk", "manifest", "part's chunk")
        except mc.Damaged:
            assert kind == "part's chunk"
        if kind in KINDS_OF_SHARING:
            found = verify_run(Catalog.survey(sources(top)), None, None, lambda *_: None)
            assert found.record_faults or "damaged" in [copy["status"] for copy in found.copies]
            assert len(found.damaged_parts) == kind.startswith("part's")
        if (
            kind != "pin" and name != "a named pipe"
        ):  # Retention stops at the one, and the double at the other.
            monkeypatch.setattr(disk, "os", FailingDiskDouble(top))
            job = SteppedJob(top, {}, shares=True)
            job.start()
            job.save(4)
            found = verify_run(Catalog.survey(sources(top)), 4, None, lambda *_: None)
            assert [copy["status"] for copy in found.copies] == ["ok", "ok"]


@pytest.mark.parametrize("kind", KINDS)
def test_one_damaged_object(tmp_path, intact, kind, record_property):
    top, stored, cases, fallbacks = tmp_path / "top", dict(intact), 0, 0
    lay_out(top, intact)
    paths = objects(intact, kind)
    if not LONG:  # Those that the newest step does not need, and the local tier's, are left to the long run.
        paths = [p for p in paths if p.startswith("run") and not re.search("e1-g0|rank-0|events|pins/z", p)]
    for path in paths:
        for name, damage in DAMAGES.items():
            print(name, "in", path)
            other, cases = counterpart(path), cases + 1
            damage(top / path, top / other)
            assert restore(sources(top))[1] == 3, "the other tier has a good copy"
            root = sources(top, local=False)
            offer, step, warned = restore(root)  # Raises if a value is wrong.
            assert offer.claim.epoch == 3
            if step != 3:
                assert kind in ("chunk", "manifest") and step == 2 and "restored the older" in warned[-1]
                with pytest.raises(mc.Damaged):
                    restore(root, 3)
                fallbacks += 1
            if kind == "pin":
                for pin, pinned in (("first", 1), ("second", 2)):
                    try:
                        assert restore(root, pin)[1] == pinned
                    except (mc.Damaged, mc.StepNotFound) as error:
                        assert pin in str(error) and pin in path + other
            for repaired in (path, other):
                (top / repaired).unlink(missing_ok=True)
                (top / repaired).write_bytes(stored[repaired])
    record_property("cases", cases)
    assert cases and bool(fallbacks) == (kind in ("chunk", "manifest"))


@pytest.mark.parametrize("damage", ["zeros", "deletion"])
def test_whole_kinds_of_object_are_lost_together(tmp_path, intact, damage):
    """Any mix of kinds, on the root alone: the newest step or an error."""
    top, stored = tmp_path / "top", dict(intact)
    lay_out(top, intact)
    kinds = ["claim", "run record", "commit record", "array metadata", "manifest"]
    for mix in range(1, 1 << len(kinds)):
        lost = {kind for bit, kind in enumerate(kinds) if mix >> bit & 1}
        paths = [path for kind in lost for path in objects(intact, kind) if path.startswith("run")]
        print(damage, "in every", lost)
        for path in paths:
            DAMAGES[damage](top / path, None)
        if "manifest" in lost or {"commit record", "array metadata"} <= lost:
            with pytest.raises(mc.Damaged):
                restore(sources(top, local=False))
        else:
            assert restore(sources(top, local=False))[1] == 3
        for path in paths:
            (top / path).write_bytes(stored[path])


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_goes_on_when_a_kind_of_object_is_ruined_on_both_tiers(tmp_path, monkeypatch, intact, kind):
    top = tmp_path / "top"
    lay_out(top, intact)
    for path in objects(intact, kind):
        if kind not in ("chunk", "manifest") or "e2-g0-s3" in path:
            DAMAGES["zeros"](top / path, None)
    monkeypatch.setattr(disk, "os", FailingDiskDouble(top))
    job = SteppedJob(top, {})
    assert job.start() == (2 if kind in ("chunk", "manifest") else 3)
    if kind == "pin":  # Nobody knows what it protected, so nothing is deleted.
        with pytest.raises(mc.StorageError, match="Remove or replace the pin"):
            job.save(4)
    else:
        job.save(4)
    root = sources(top, local=False)
    assert restore(root)[1:] == (4, [])
    assert [s.step for s in root.root.committed()] == ([1, 2, 3, 4] if kind == "pin" else [1, 2, 4])


def overwrite(path, data):
    with open(path, "r+b") as file:
        file.write(data)


@pytest.mark.filterwarnings("ignore::mithril_ckpt.CheckpointWarning")
def test_damaged_slots_give_way_to_the_root(tmp_path):
    with mc.Checkpointer(tmp_path, remote_every=2) as ckpt:
        ckpt.reserve(state_at(0))
        save_steps(ckpt, [2]).wait()
        save_steps(ckpt, [3]).wait()
        slots = slot_files(agent_of().pid)
        good = [slot.read_bytes() for slot in slots]
        flipped = [data[:150_000] + bytes([data[150_000] ^ 4]) + data[150_001:] for data in good]
        halved = [data[:100_000].ljust(len(data), b"\0") for data in good]
        for contents in (flipped, halved, good[1:] + good[:1], good[2:] + good[:2], good):
            for slot, data in zip(slots, contents, strict=True):
                overwrite(slot, data)
            restored = restore_and_check(ckpt)
            assert (restored.step, "remote" in restored.bytes_by_tier) == (
                (3, False) if contents is good else (2, True)
            )


def test_a_run_that_is_only_in_damaged_slots_is_no_new_run(tmp_path, launch):
    trainer = launch.process()
    trainer.call(open_run, tmp_path, remote_every=NEVER)
    trainer.call(save_and_wait, [1, 2])
    for slot in slot_files(agent_of().pid):
        overwrite(slot, b"\xff" * 10_000)
    trainer.kill()
    with pytest.raises(mc.Damaged, match="every checkpoint"), mc.Checkpointer(tmp_path) as ckpt:
        ckpt.restore(state_at(0))


def test_a_damaged_event_log_and_strange_names_stop_nothing(tmp_path):
    with mc.Checkpointer(tmp_path, keep=1) as ckpt:
        save_steps(ckpt, [1])
    (page,) = tmp_path.glob("events/*/zarr.json")
    flip(page, None)
    huge = "9" * 19
    strangers = [f"epochs/{huge}", "epochs/0", f"commits/e{huge}-g0-s1", f"snapshots/e1-g0-s{huge}"]
    strangers += ["pins/pin-", "pins/pin-7", "pins/pin-%00", "pins/pin-%ff", "pins/pin-" + "x" * 240]
    for name in strangers:
        (tmp_path / name).mkdir()
        shutil.copy(page, tmp_path / name)
    with mc.Checkpointer(tmp_path, keep=1, timeout=20) as ckpt:
        assert restore_and_check(ckpt).step == 1
        save_steps(ckpt, [2])
    assert_holds(mc.load(tmp_path), 2)
    assert not (tmp_path / "snapshots/e1-g0-s1").exists()
    assert all((tmp_path / name / "zarr.json").exists() for name in strangers)
