"""`pin`, `unpin` and `flush`."""

import shutil
from contextlib import closing

import torch

import mithril_ckpt as mc
from mithril_ckpt.tiers.root import Root, local_tier
from tests.support.commands import attempt, flip_bit, make_run, mithril, mithril_json, sharded_run, state_at
from tests.support.processes import Launcher
from tests.support.runs import committed


def drop_from_root(root, step):
    for group in ("commits", "snapshots"):
        shutil.rmtree(root / group / f"e1-g0-s{step}")


def test_a_step_pinned_from_memory_outlasts_retention(tmp_path):
    root = tmp_path / "run"
    with mc.Checkpointer(root, remote_every=2, keep=1) as ckpt:
        ckpt.save(1, state_at(1)).wait()
        assert mithril_json("pin", root, 1, "best") == {
            "name": "best",
            "step": 1,
            "epoch": 1,
            "generation": 0,
        }
        for step in (2, 4, 6):
            ckpt.save(step, state_at(step)).wait("remote")
    assert [step["step"] for step in mithril_json("ls", root)] == [1, 6]
    assert mc.load(root, "best")["step"] == 1
    assert attempt("pin", root, 6, "best").status == 2 and attempt("pin", root, 5, "other").status == 1
    mithril("unpin", root, "best")
    assert [step["pins"] for step in mithril_json("ls", root)] == [[], []]
    assert "no pin named 'best'" in attempt("unpin", root, "best").err


def test_flush_takes_a_step_from_a_local_folder_and_never_spreads_damage(tmp_path):
    root, local = make_run(tmp_path / "run", local_dir=tmp_path / "nvme"), tmp_path / "nvme"
    drop_from_root(root, 2)
    drop_from_root(root, 3)
    assert mithril_json("flush", root)["step"] == 1
    assert [mithril_json("flush", root, "--local-dir", local)["copied"] for _ in range(2)] == [True, False]
    assert mc.load(root)["step"] == 3
    flip_bit(next(local.glob("*/snapshots/e1-g0-s2/rank-0/c/0")), 0)
    for command in (["flush", root, "--step", 2], ["pin", root, 2, "bad"]):
        outcome = attempt(*command, "--local-dir", local)
        assert outcome.status == 1 and "checksum" in outcome.err
    assert [(step["step"], step["pins"]) for step in mithril_json("ls", root)] == [(1, []), (3, [])]


def test_flush_says_that_it_copied_the_pieces_that_a_committed_step_had_lost(tmp_path):
    root, local = make_run(tmp_path / "run", local_dir=tmp_path / "nvme"), tmp_path / "nvme"
    shutil.rmtree(root / "snapshots/e1-g0-s3/rank-0")
    assert [mithril_json("flush", root, "--local-dir", local)["copied"] for _ in range(2)] == [True, False]
    assert mc.load(root, 3)["step"] == 3


def _save_to_memory(me, root):
    me.ckpt = mc.Checkpointer(root, remote_every=100, peers=0)
    me.ckpt.save(1, {"rank": torch.tensor(torch.distributed.get_rank())}).wait()


def test_flush_gathers_a_step_from_several_agents_of_this_machine(tmp_path):
    root = tmp_path / "run"
    with closing(Launcher()) as launcher:
        launcher.job("ab").call(_save_to_memory, root)
        assert [(step["tiers"], step["ranks"]) for step in mithril_json("ls", root)] == [(["memory"], 2)]
        assert len({copy["where"] for copy in mithril_json("verify", root)["copies"]}) == 2
        assert committed(root) == []
        assert mithril_json("flush", root)["copied"]
        assert committed(root) == [1] and mc.load(root)["rank"] == 0


def test_each_machine_flushes_its_share_and_the_last_commits(tmp_path, tmp_path_factory):
    whole, expected = sharded_run(tmp_path_factory.getbasetemp())
    root, run = shutil.copytree(whole, tmp_path / "run"), Root.at(whole).claim_of(1).run
    for machine, ranks in ("a", (0, 1)), ("b", (2,)):
        for piece in (f"snapshots/e1-g0-s7/rank-{rank}" for rank in ranks):
            shutil.copytree(
                root / piece, f"{local_tier(str(tmp_path / machine), str(root), run).where}/{piece}"
            )
    drop_from_root(root, 7)
    assert mithril_json("ls", root, "--local-dir", tmp_path / "a") == []
    assert [s["status"] for s in mithril_json("ls", root, "--local-dir", tmp_path / "a", "--all")] == [
        "partial"
    ]
    assert "flush --step 7" in attempt("flush", root, "--local-dir", tmp_path / "a").err
    first = attempt("flush", root, "--step", 7, "--local-dir", tmp_path / "a")
    assert first.status == 1 and "still lacks rank 2" in first.err
    mithril("flush", root, "--step", 7, "--local-dir", tmp_path / "b")
    assert (mc.load(root)["extra"]["wide"].numpy() == expected["wide"]).all()
