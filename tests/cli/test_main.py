"""What holds for all commands on a run."""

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
from mithril_ckpt.wire import local_agents
from tests.support.commands import (
    attempt,
    make_run,
    mithril,
    mithril_json,
    state_at,
)

COMMANDS = [["ls"], ["inspect"], ["verify"], ["pin", "1", "x"], ["unpin", "x"], ["flush"], ["gc"]]


@pytest.mark.parametrize(
    "command", [*COMMANDS, ["export", "out"], ["cp", "out"]], ids=lambda command: command[0]
)
def test_a_wrong_root_is_an_error(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "run-7").mkdir(parents=True)
    (tmp_path / "file").write_text("x")
    for name, cause in ("absent", "does not exist"), ("file", "is a file"), ("runs", "it holds run-7"):
        outcome = attempt(command[0], name, *command[1:])
        assert (outcome.status, outcome.out) == (1, "") and cause in outcome.err
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "run-7", "runs"]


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
    commands = json.dumps([*COMMANDS, ["export", "--help"], ["cp", str(tmp_path / "copy")]])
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
