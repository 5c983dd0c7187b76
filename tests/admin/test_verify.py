import json
import shutil

import pytest

import mithril_ckpt as mc
from mithril_ckpt.admin import verify
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire import local_agents
from tests.support.commands import attempt, flip_bit, make_run, mithril, mithril_json, sharded_run, state_at


def damaged(*args):
    outcome = attempt("verify", *args, "--json")
    report = json.loads(outcome.out)
    assert (outcome.status, report["ok"]) == (1, False)
    return [(copy["step"], copy["tier"]) for copy in report["copies"] if copy["status"] == "damaged"], report


def test_damage_to_any_stored_file_is_found_and_named(tmp_path):
    root, local = make_run(tmp_path / "run", [1], local_dir=tmp_path / "nvme"), tmp_path / "nvme"
    mithril("pin", root, 1, "best")
    # The event log is no part of a checkpoint.
    files = [f for f in tmp_path.rglob("*") if f.is_file() and "events" not in f.parent.parts[:-1]]
    assert len(files) > 20
    for file in files:
        good = file.read_bytes()
        for position in (2, len(good) // 2, -9, None):
            file.write_bytes(good[:-1]) if position is None else flip_bit(file, position)
            outcome = attempt("verify", root, "--local-dir", local)
            assert outcome.status == 1, (file, position)
            if "snapshots" in file.parent.parts[:-1]:
                assert damaged(root, "--local-dir", local)[0] == [
                    (1, "local" if local in file.parents else "remote")
                ]
            file.write_bytes(good)
    assert mithril("verify", root, "--local-dir", local).endswith("2 copies intact, 0 damaged.\n")


@pytest.mark.parametrize("key", ["rank-1/c/0", "rank-2/manifest.json", "rank-0/zarr.json", "rank-2", ""])
def test_a_missing_part_of_a_sharded_step_is_damage(tmp_path, tmp_path_factory, key):
    root = shutil.copytree(sharded_run(tmp_path_factory.getbasetemp())[0], tmp_path / "run")
    assert [copy["pieces"] for copy in mithril_json("verify", root)["copies"]] == [3]
    lost = root / "snapshots" / "e1-g0-s7" / key
    shutil.rmtree(lost) if lost.is_dir() else lost.unlink()
    copies, report = damaged(root)
    assert copies == [(7, "remote")] and str(lost) in report["copies"][0]["faults"][0]


def test_all_faults_are_reported_and_step_narrows_the_search(tmp_path):
    root = make_run(tmp_path / "run")
    for step in (1, 3):
        flip_bit(root / f"snapshots/e1-g0-s{step}/rank-0/c/0", -1)  # Padding, which no restore reads.
    assert damaged(root)[0] == [(1, "remote"), (3, "remote")]
    assert [copy["step"] for copy in mithril_json("verify", root, "--step", 2)["copies"]] == [2]
    assert "does not have step 9" in attempt("verify", root, "--step", 9).err


def test_a_lost_claim_and_a_dangling_pin_are_faults(tmp_path):
    root = make_run(tmp_path / "run", [1])
    Root.at(root).pin("gone", SnapshotId(1, 0, 9))
    (root / "epochs/1/zarr.json").unlink()
    claim, pin = damaged(root)[1]["record_faults"]
    assert "epochs/1" in claim and "'gone'" in pin


def test_damage_in_memory_is_found_behind_a_good_root(tmp_path):
    with mc.Checkpointer(tmp_path / "run") as ckpt:
        ckpt.save(1, state_at(1)).wait("remote")
        assert mithril_json("verify", tmp_path / "run")["ok"] and len(local_agents.agents()) == 1
        for slot in ckpt._session.regions.values():
            slot.view[100] ^= 1
        assert damaged(tmp_path / "run")[0] == [(1, "memory")]


def test_an_unfinished_step_is_no_damage(tmp_path):
    root = make_run(tmp_path / "run", [1, 2])
    for key in ("commits/e1-g0-s2/zarr.json", "snapshots/e1-g0-s2/rank-0/zarr.json"):
        (root / key).unlink()
    assert [copy["step"] for copy in mithril_json("verify", root)["copies"]] == [1]


def test_copies_that_a_live_run_drops_meanwhile_are_no_damage(tmp_path, monkeypatch):
    root, check_pieces = tmp_path / "run", verify._check_pieces
    with mc.Checkpointer(root, keep=1) as ckpt:
        ckpt.save(1, state_at(1)).wait("remote")
        steps = iter(range(2, 100))

        def after_more_training(copy, advance):
            while (root / "snapshots/e1-g0-s1").exists() or ckpt.steps()[0].step == 1:
                ckpt.save(step := next(steps), state_at(step)).wait("remote")
            check_pieces(copy, advance)

        monkeypatch.setattr(verify, "_check_pieces", after_more_training)
        assert [copy["status"] for copy in mithril_json("verify", root)["copies"]] == ["gone", "gone"]
