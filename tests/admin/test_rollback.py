"""`mithril rollback`."""

import shlex

import pytest

import mithril_ckpt as mc
from mithril_ckpt.admin.rollback import roll_back
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.restore.catalog import Catalog
from mithril_ckpt.restore.sources import Sources
from mithril_ckpt.tiers.root import Root
from tests.support.agents import eventually
from tests.support.commands import attempt, files_in, make_run, mithril, mithril_json, state_at
from tests.support.runs import NEVER, committed, flip_bit, local_folder, open_run, piece_folder, save_and_wait

pytestmark = [
    pytest.mark.filterwarnings("error::mithril_ckpt.CheckpointWarning"),
]


def start(root, steps=0, **options):
    """The unchanged script. Returns the step that it resumed from."""
    with mc.Checkpointer(root, **options) as ckpt:
        state = state_at(0)
        first = ckpt.restore(state).step
        assert state["model"]["w"][0] == first
        for step in range(first + 1, first + steps + 1):
            ckpt.save(step, state_at(step))
    return first


@pytest.mark.parametrize("place", ["folder", "s3"])
def test_the_next_start_goes_back_and_later_ones_go_on(tmp_path, request, monkeypatch, place):
    root = tmp_path
    if place == "s3":
        bucket = request.getfixturevalue("s3")
        root = f"{bucket.url}/run"
        for name, value in bucket.env.items():
            monkeypatch.setenv(name, value)
    make_run(root, [10, 20, 30])
    told = mithril_json("rollback", root, "--step", 10)
    assert (told["step"], [step["step"] for step in told["superseded"]]) == (10, [20, 30])
    listed = [(step["status"], step["pins"]) for step in mithril_json("ls", root)]
    assert listed == [("ok", []), ("superseded", []), ("superseded", [])]
    assert mc.load(root)["step"] == 10
    assert [start(root), start(root, 2), start(root, 1), start(root)] == [10, 10, 12, 13]
    assert committed(root) == [11, 12, 13]
    mithril("verify", root)
    assert "nothing on epoch" not in mithril("report", root)


def test_a_pin_names_the_step_and_the_printed_command_undoes_the_rollback(tmp_path):
    root = make_run(tmp_path / "it's a run")
    mithril("pin", root, 1, "before the spike")
    undo = mithril("rollback", root, "--step", "before the spike").partition("To undo this: mithril")[2]
    status = mithril_json("status", root)
    assert "rolled back to step 1" in " ".join(status["unseen"]) and start(root) == 1
    assert "--epoch" in attempt("rollback", root, "--step", 2).err
    mithril(*shlex.split(undo))
    assert start(root) == 3 and Root.at(root).pins().keys() == {"before the spike"}


def test_a_running_job_is_stopped_and_its_step_is_taken_from_memory(tmp_path):
    with pytest.raises(ZeroDivisionError), mc.Checkpointer(tmp_path, remote_every=NEVER, keep=1) as ckpt:
        ckpt.save(1, state_at(1))
        ckpt.save(2, state_at(2), durable=True).wait()
        assert committed(tmp_path) == [2]
        mithril("rollback", tmp_path, "--step", 1)
        with pytest.raises(mc.Fenced, match=r"`mithril rollback` has set .* back to step 1"):
            ckpt.save(3, state_at(3), durable=True).wait()
        assert mc.load(tmp_path)["step"] == ckpt.restore(state_at(0)).step == 1
        raise ZeroDivisionError
    mithril("wait")
    assert start(tmp_path) == 1


def test_a_job_that_restored_before_the_rollback_cannot_save(tmp_path):
    with mc.Checkpointer(make_run(tmp_path)) as ckpt:
        assert ckpt.restore(state_at(0)).step == 3
        mithril("rollback", tmp_path, "--step", 2)
        with pytest.raises(mc.Fenced, match="back to step 2"):
            ckpt.save(4, state_at(4))
        assert ckpt.restore(state_at(0)).step == 2
        ckpt.save(3, state_at(3))


def test_a_step_on_a_local_tier_goes_to_the_root_and_a_damaged_one_changes_nothing(tmp_path):
    root, nvme = tmp_path / "run", tmp_path / "nvme"
    make_run(root, local_dir=nvme, remote_every=NEVER)
    assert "does not have step 2" in attempt("rollback", root, "--step", 2).err
    flip_bit(piece_folder(local_folder(nvme), 1) / "c" / "0")
    assert "checksum" in attempt("rollback", root, "--step", 1, "--local-dir", nvme).err
    assert (Root.at(root).epochs(), Root.at(root).pins()) == ([1], {})
    mithril("rollback", root, "--step", 2, "--local-dir", nvme)
    assert start(root) == start(root, local_dir=nvme) == 2


def test_retention_and_gc_keep_the_step_until_the_run_has_newer_ones(tmp_path):
    root = make_run(tmp_path / "run")
    mithril("rollback", root, "--step", 2)
    mithril("gc", root, "--keep", 1, "--delete", "--grace", 0)
    assert committed(root) == [2, 3]
    assert start(root, 1, keep=1) == 2
    assert Root.at(root).committed() == [SnapshotId(3, 0, 3)]


def test_a_crashed_jobs_agent_does_not_undo_the_rollback(tmp_path, launch):
    trainer = launch.process()
    trainer.call(open_run, tmp_path, remote_every=2)
    trainer.call(save_and_wait, [2, 4], "remote")
    trainer.call(save_and_wait, [5])
    trainer.kill()
    eventually(lambda: 5 in committed(tmp_path))
    mithril("rollback", tmp_path, "--step", 2)
    with mc.Checkpointer(tmp_path) as ckpt:
        assert ckpt.restore({"step": None}).step == 2


@pytest.mark.parametrize("retention_at", ["claim", "end"])
def test_retention_that_chose_the_step_before_the_rollback_spares_it(tmp_path, retention_at):
    root, pruner = Root.at(make_run(tmp_path)), Root.at(tmp_path)
    expired, claim = pruner.expired(1, None, 1, is_final=lambda _: False), root.claim
    if retention_at == "claim":
        root.claim = lambda made: (pruner.retire(expired, epoch=1), claim(made))
    roll_back(Catalog.survey(Sources(root)), expired[0])
    if retention_at == "end":
        pruner.retire(expired, epoch=1)
    assert committed(tmp_path) == [1, 3] and mc.load(tmp_path)["step"] == 1


def test_a_job_that_starts_during_the_rollback_is_rolled_back_too(tmp_path):
    catalog = Catalog.survey(Sources(Root.at(make_run(tmp_path))))
    start(tmp_path, 1, keep=None)
    roll_back(catalog, SnapshotId(1, 0, 1))
    assert (Root.at(tmp_path).epochs(), start(tmp_path)) == ([1, 2, 3], 1)


def test_bad_input_changes_nothing(tmp_path):
    root = make_run(tmp_path / "run")
    before = files_in(tmp_path)
    for arguments, status, cause in [
        ([root], 2, "Missing option"),
        ([root, "--step", 7], 1, "newest steps are [1, 2, 3]"),
        ([root, "--step", -1], 1, "no pin named '-1'"),
        ([root, "--step", ""], 2, "a pin's name must be"),
        ([root, "--step", "9" * 30], 2, "too large"),
        ([root, "--step", 1, "--epoch", 2], 1, "step 1 of epoch 2"),
        ([tmp_path / "typo", "--step", 1], 1, "does not exist"),
        ([tmp_path, "--step", 1], 1, "is not a run"),
    ]:
        outcome = attempt("rollback", *arguments)
        assert (outcome.status, cause in outcome.err) == (status, True), outcome
    assert files_in(tmp_path) == before
