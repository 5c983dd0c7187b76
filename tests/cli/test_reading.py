"""`ls` and `inspect`."""

import pytest
import torch

import mithril_ckpt as mc
from tests.support.commands import (
    attempt,
    flip_bit,
    make_run,
    mithril,
    mithril_json,
    save_once,
    sharded_run,
    state_at,
)


def test_ls_shows_superseded_steps_and_pins(tmp_path):
    root = make_run(tmp_path / "run")
    with mc.Checkpointer(root, keep=None) as ckpt:
        ckpt.restore(state_at(0), step=1)
        ckpt.save(2, state_at(20))
    mithril("pin", root, 3, "old best", "--epoch", 1)
    assert [
        (s["epoch"], s["step"], s["status"], s["pins"], s["tiers"]) for s in mithril_json("ls", root)
    ] == [
        (1, 1, "ok", [], ["remote"]),
        (1, 2, "superseded", [], ["remote"]),
        (1, 3, "superseded", ["old best"], ["remote"]),
        (2, 2, "ok", [], ["remote"]),
    ]
    assert "superseded" in next(row for row in mithril("ls", root).splitlines() if row.endswith("old best"))
    for options, value in ([], 20), (["--step", 2, "--epoch", 1], 2), (["--step", "old best"], 3):
        assert mithril_json("inspect", root, *options)["values"] == [{"name": "step", "value": value}]
    missing = attempt("inspect", root, "--step", 3)
    assert missing.status == 1 and "epochs [1]" in missing.err


def test_ls_survives_damaged_records(tmp_path):
    root = make_run(tmp_path / "run")
    mithril("pin", root, 1, "p")
    for key in ("pins/pin-p", "commits/e1-g0-s2", "snapshots/e1-g0-s2/rank-0"):
        flip_bit(root / key / "zarr.json", -9)
    with pytest.warns(mc.CheckpointWarning, match="pin 'p'"):
        assert [step["status"] for step in mithril_json("ls", root)] == ["ok", "damaged", "ok"]
    mithril("unpin", root, "p")


def test_a_live_run_is_seen_in_every_tier_and_not_fenced(tmp_path):
    root = tmp_path / "run"
    with mc.Checkpointer(root, local_dir=tmp_path / "nvme", local_every=2, remote_every=4, slots=4) as ckpt:
        for step in range(4, 8):
            ckpt.save(step, state_at(step)).wait()
        tiers = {step["step"]: step["tiers"] for step in mithril_json("ls", root)}
        assert tiers[7] == ["memory"] and "local" in tiers[6] and "remote" in tiers[4]
        assert {copy["tier"] for copy in mithril_json("verify", root)["copies"]} == {
            "memory",
            "local",
            "remote",
        }
        assert mithril_json("export", root, tmp_path / "7.pt", "--format", "torch")["step"] == 7
        for command in (["inspect"], ["flush"], ["pin", 6, "x"], ["unpin", "x"], ["gc", "--delete"]):
            mithril(command[0], root, *command[1:])
        ckpt.save(8, state_at(8)).wait("remote")
    assert [path.name for path in (root / "epochs").iterdir() if path.is_dir()] == ["1"]
    assert torch.load(tmp_path / "7.pt")["step"] == 7


def test_inspect_describes_a_sharded_step(tmp_path_factory):
    root, _ = sharded_run(tmp_path_factory.getbasetemp())
    found = mithril_json("inspect", root)
    tensors = {tensor["name"]: tensor for tensor in found["tensors"]}
    assert (found["step"], found["ranks"]) == (7, 3)
    assert (tensors["extra/wide"]["shape"], tensors["extra/wide"]["stored"]) == ([1201, 1000], "sharded")
    assert (tensors["extra/same"]["stored"], tensors["private/mine"]["stored"]) == ("replicated", "per rank")
    assert tensors["model/3.weight"]["tied_to"] == "model/0.weight"
    assert {"name": "optim/param_groups/0/betas", "value": [0.9, 0.999]} in found["values"]
    model = mithril_json("inspect", root, "--key", "model")
    assert (model["elements"], model["values"]) == (370 + 110 + 20 + 37, [])
    assert "1201, 1000" in mithril("inspect", root, "--key", "extra/wide")
    assert "'model'" in attempt("inspect", root, "--key", "modle").err


def test_names_stay_text(tmp_path):
    key, pin = "[bold]:smile:[/red]\x1b[2J\n", "[/b] :x: [link=y]"
    root = save_once(tmp_path / "[red]é", {key: torch.ones(1), "note": "[/i]\x1b"})
    assert pin in mithril("pin", root, 1, pin) and pin in mithril("ls", root)
    shown = mithril("inspect", root)
    assert "[bold]:smile:[/red]\\x1b[2J\\n" in shown and "\x1b" not in shown
    assert mithril_json("inspect", root)["tensors"][0]["name"] == key
    assert str(root) in mithril("verify", root)
