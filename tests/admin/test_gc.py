import threading
from types import SimpleNamespace

import mithril_ckpt as mc
from mithril_ckpt.admin import gc
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.storage.store import temporary_key
from mithril_ckpt.tiers import notices
from mithril_ckpt.tiers.root import Root
from tests.support.commands import attempt, files_in, flip_bit, make_run, mithril, mithril_json, state_at

NOW = ("--delete", "--grace", 0)


def put(root, *keys):
    for key in keys:
        (root / key).parent.mkdir(parents=True, exist_ok=True)
        (root / key).write_text("x")
    return set(keys)


def steps(root):
    return [step["step"] for step in mithril_json("ls", root)]


def test_only_the_engines_leftovers_go_and_only_when_asked(tmp_path):
    root = make_run(tmp_path / "run", [2, 4])
    garbage = put(
        root,
        "snapshots/e1-g0-s3/rank-0/c/0",
        temporary_key("snapshots/e1-g0-s3/rank-0/c/1"),
        temporary_key("snapshots/e1-g0-s4/rank-0/c/0"),
        temporary_key("commits/e1-g0-s3/zarr.json"),
    )
    put(
        root,
        "notes.txt",
        temporary_key("notes.txt"),
        "snapshots/mine/zarr.json",
        "snapshots/e1-g0-s3/eval.json",
    )
    put(root, "snapshots/e1-g0-s5/rank-0/c/0", temporary_key("snapshots/e1-g0-s5/rank-0/c/1"))
    (root / "commits/e1-g0-s2/zarr.json").unlink()
    before = files_in(root)
    assert "Would delete step 3" in mithril("gc", root) and "dry run" in mithril("gc", root, "--keep", 1)
    assert files_in(root) == before
    report = mithril_json("gc", root, *NOW)
    assert [s["step"] for s in report["unfinished"]] == [3] and [s["step"] for s in report["spared"]] == [
        2,
        5,
    ]
    assert files_in(root) == {key: data for key, data in before.items() if key not in garbage}
    assert "Nothing to delete" in mithril("gc", root) and steps(root) == [2, 4]


def test_the_notice_of_a_delete_elsewhere_goes_only_after_a_long_grace(tmp_path, monkeypatch):
    root = make_run(tmp_path / "run", [2, 4])
    notice = put(root, f"snapshots/e1-g0-s3/retiring-{'0' * 16}/by-{'f' * 16}-1")
    before = files_in(root).keys()
    put(root, "snapshots/e1-g0-s3/rank-0/c/0")
    (spared,) = mithril_json("gc", root, *NOW)["spared"]
    assert "--grace 3600" in spared["reason"] and files_in(root).keys() == before
    monkeypatch.setattr(notices, "LIFE_S", 0.05)
    assert mithril_json("gc", root, "--delete", "--grace", 0.05)["spared"] == []
    assert files_in(root).keys() == before - notice


def test_keep_spares_pins_and_milestones(tmp_path):
    root = make_run(tmp_path / "run", range(1, 8))
    mithril("pin", root, 1, "first")
    mithril("gc", root, *NOW)
    assert steps(root) == [*range(1, 8)]
    report = mithril_json("gc", root, "--keep", 2, "--keep-every", 4, *NOW)
    assert [s["step"] for s in report["expired"]] == [2, 3, 5] and steps(root) == [1, 4, 6, 7]
    mithril("verify", root)


def test_keep_refuses_to_count_a_step_whose_records_are_lost(tmp_path):
    root = make_run(tmp_path / "run")
    for key in ("commits/e1-g0-s3", "snapshots/e1-g0-s3/rank-0"):
        flip_bit(root / key / "zarr.json", -9)
    before = files_in(root)
    assert "Nothing was deleted" in attempt("gc", root, "--keep", 1, *NOW).err
    assert files_in(root) == before


def test_keep_spares_the_step_that_a_rollback_rests_on(tmp_path):
    root = make_run(tmp_path / "run")
    with mc.Checkpointer(root, remote_every=100) as ckpt:
        ckpt.restore(state_at(0), step=1)
        ckpt.save(2, state_at(2)).wait()
        report = mithril_json("gc", root, "--keep", 1, *NOW)
        assert report["expired"] == [] and mc.load(root)["step"] == 1


def test_what_grows_or_is_pinned_during_the_grace_stays(tmp_path, monkeypatch):
    root = make_run(tmp_path / "run", [9])
    put(root, *(f"snapshots/e1-g0-s{step}/rank-0/c/0" for step in (1, 2, 3)))

    def meanwhile(seconds):
        put(root, "snapshots/e1-g0-s1/rank-0/c/1")
        Root.at(root).pin("coming", SnapshotId(1, 0, 2))

    monkeypatch.setattr(gc, "time", SimpleNamespace(sleep=meanwhile))
    assert [s["step"] for s in mithril_json("gc", root, "--delete")["unfinished"]] == [3]
    assert sorted(path.name[-1] for path in (root / "snapshots").glob("e1*")) == ["1", "2", "9"]


def test_a_live_run_on_another_machine_is_unharmed(tmp_path, monkeypatch):
    root, failures, finished = tmp_path / "run", [], threading.Event()
    with mc.Checkpointer(root, keep=None) as ckpt:
        ckpt.save(1, state_at(1)).wait("remote")
        monkeypatch.setattr("mithril_ckpt.restore.outside.agents", list)

        def train():
            try:
                for step in range(2, 60):
                    ckpt.save(step, state_at(step))
                ckpt.save(60, state_at(60)).wait("remote")
            except Exception as error:
                failures.append(error)
            finished.set()

        trainer = threading.Thread(target=train)
        trainer.start()
        expired = []
        while not finished.is_set():
            report = mithril_json("gc", root, "--keep", 2, "--keep-every", 5, *NOW)
            assert not report["unfinished"]
            expired += report["expired"]
            mithril("verify", root)
        trainer.join()
    assert expired and not failures and set(steps(root)) >= {*range(5, 61, 5), 59}
    assert all(mc.load(root, step)["model"]["w"][0] == step for step in steps(root))
