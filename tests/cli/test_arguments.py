"""The arguments that commands share."""

import mithril_ckpt as mc
from mithril_ckpt.cli.arguments import parse_storage_options
from tests.support.commands import (
    attempt,
    files_in,
    make_run,
    mithril_json,
    state_at,
)


def test_every_spelling_names_the_same_run(tmp_path, monkeypatch):
    root = tmp_path / "my [run] é"
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with mc.Checkpointer(root, remote_every=10) as ckpt:
        ckpt.save(1, state_at(1)).wait()
        for spelling in (f"{root}/", root.name, f"~/{root.name}", root.as_uri(), f"file://{root}"):
            assert [step["tiers"] for step in mithril_json("ls", spelling)] == [["memory"]]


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
