"""`ls` and `inspect`, and what all commands on a run share."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version

import pytest
import torch

import mithril_ckpt as mc
from mithril_ckpt.cli.arguments import parse_storage_options
from mithril_ckpt.wire import local_agents
from tests.support.commands import (
    attempt,
    files_in,
    flip_bit,
    make_run,
    mithril,
    mithril_json,
    save_once,
    sharded_run,
    state_at,
)

COMMANDS = [["ls"], ["inspect"], ["verify"], ["pin", "1", "x"], ["unpin", "x"], ["flush"], ["gc"]]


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


def test_every_spelling_names_the_same_run(tmp_path, monkeypatch):
    root = tmp_path / "my [run] é"
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with mc.Checkpointer(root, remote_every=10) as ckpt:
        ckpt.save(1, state_at(1)).wait()
        for spelling in (f"{root}/", root.name, f"~/{root.name}", root.as_uri(), f"file://{root}"):
            assert [step["tiers"] for step in mithril_json("ls", spelling)] == [["memory"]]


@pytest.mark.parametrize("command", [*COMMANDS, ["export", "out"]], ids=lambda command: command[0])
def test_a_wrong_root_is_an_error(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "run-7").mkdir(parents=True)
    (tmp_path / "file").write_text("x")
    for name, cause in ("absent", "does not exist"), ("file", "is a file"), ("runs", "it holds run-7"):
        outcome = attempt(command[0], name, *command[1:])
        assert (outcome.status, outcome.out) == (1, "") and cause in outcome.err
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "run-7", "runs"]


def test_wrong_options_exit_with_2(tmp_path):
    root = make_run(tmp_path / "run", [1])
    before = files_in(root)
    for args in (
        ["ls", root, "--local-dir", tmp_path / "absent"],
        ["ls", root, "--storage-option", "hunter2"],
        ["inspect", root, "--step", "9" * 5000],
        ["inspect", root, "--step", ""],
        ["pin", root, 1, 12],
        ["gc", root, "--keep", 0, "--delete"],
        ["gc", root, "--keep-every", 2],
        ["gc", root, "--grace", "nan"],
        ["export", root, "s3://bucket/out"],
        ["export", root, tmp_path / "out", "--max-shard-size", "big"],
        ["export", root, tmp_path / "out", "--dtype", "int8"],
    ):
        outcome = attempt(*args)
        assert outcome.status == 2 and outcome.err and "hunter2" not in outcome.err, args
    assert files_in(root) == before and not (tmp_path / "out").exists()


def test_storage_options_take_json_and_nest():
    pairs = ["endpoint_url=http://h:1/?a=b", "anon=true", "config_kwargs.read_timeout=5", 'key="123"']
    assert parse_storage_options(pairs) == {
        "endpoint_url": "http://h:1/?a=b",
        "anon": True,
        "config_kwargs": {"read_timeout": 5},
        "key": "123",
    }


def test_commands_reach_a_bucket(tmp_path, s3):
    options = [part for k, v in s3.options.items() for part in ("--storage-option", f"{k}={json.dumps(v)}")]
    root = f"{s3.url}/run"
    assert "not a run" in attempt("ls", root, *options).err
    torch.save(state_at(4), tmp_path / "in.pt")
    mithril("import", tmp_path / "in.pt", root, "--step", 4, *options)
    mithril("pin", root, 4, "a/b c", *options)
    assert [(step["step"], step["pins"]) for step in mithril_json("ls", root, *options)] == [(4, ["a/b c"])]
    s3.client.put_object(Bucket=s3.name, Key="run/snapshots/e1-g0-s2/rank-0/c/0", Body=b"x")
    assert len(mithril_json("gc", root, "--delete", "--grace", 0, *options)["unfinished"]) == 1
    mithril("export", root, tmp_path / "out.pt", "--format", "torch", *options)
    assert torch.equal(torch.load(tmp_path / "out.pt")["model"]["w"], state_at(4)["model"]["w"])
    assert mc.open_zarr(root, storage_options=s3.options)["model/w"][5] == 4
    assert mithril_json("verify", root, *options)["ok"]
    s3.client.delete_object(Bucket=s3.name, Key="run/snapshots/e1-g0-s4/rank-0/c/0")
    assert attempt("verify", root, *options).status == 1


def test_commands_without_tensors_never_import_torch_or_start_an_agent(tmp_path):
    root = make_run(tmp_path / "run")
    script = """if True:
        import json, sys
        import mithril_ckpt as mc
        from mithril_ckpt.cli.main import app
        for name, *rest in json.loads(sys.argv[2]):
            assert not app([name, sys.argv[1], *rest], standalone_mode=False)
        assert mc.open_zarr(sys.argv[1])["model/w"][0] == 3
        assert "torch" not in sys.modules
    """
    commands = json.dumps([*COMMANDS, ["export", "--help"]])
    subprocess.run([sys.executable, "-c", script, root, commands], check=True)
    assert local_agents.agents() == []


def test_a_terminal_gets_a_progress_bar_and_stdout_stays_json(tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "mithril_ckpt", "verify", make_run(tmp_path / "run"), "--json"]
    environment = {**os.environ, "TERM": "xterm", "TTY_INTERACTIVE": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=environment) as process:
        os.close(theirs)
        drawn = b""
        with suppress(OSError):
            while part := os.read(ours, 65536):
                drawn += part
        os.close(ours)
        assert json.load(process.stdout)["ok"] and b"verifying" in drawn


def test_the_version_is_the_installed_one():
    assert mithril("--version") == f"mithril {version('mithril-ckpt')}\n"
