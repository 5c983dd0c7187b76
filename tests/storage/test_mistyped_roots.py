"""A mistyped URL does not become a folder or another run, and a run that is at one already goes on."""

import os
from pathlib import Path

import pytest

import mithril_ckpt as mc
from mithril_ckpt.storage.locations import canonical, open_store
from tests.support.commands import attempt
from tests.support.runs import assert_holds, local_folder, restore_and_check, save_steps, state_at

FOLDERS = {
    "/home/me/s3:/b/a": "'s3:/' like a URL",  # From os.path.abspath.
    "out/s3://b/a": "'s3:/' like a URL",  # From os.path.join.
    "./gs://b/a": "'gs:/' like a URL",
    " s3://b/a": "like a URL",
    "\ufeffs3://b/a": "like a URL",
    "s\u200b3://b/a": "like a URL",
    "s3\uff1a//b/a": "like a URL",
    '"s3://b/a"': "like a URL",
    "'az://b/a'": "like a URL",
    "\u201cs3://b/a\u201d": "like a URL",
    "<s3://b/a>": "like a URL",
    "--root=s3://b/a": "like a URL",
    "S3:/b/a": "'S3:/' like a URL",
    "s3:b/a": "'s3:' like a URL",
    "s3:\\\\b\\a": "like a URL",
    "s3//b/a": "'s3//' like a URL",
    "s3 ://b/a": "like a URL",
    "://b/a": "'://' like a URL",
    "arn:aws:s3:::b/a": "like a URL",
    "dbfs:/runs/a": "like a URL",
    " s3://me:hunter2@b/a": "like a URL",
    "run\n": r"ends with '\\n'",
    "run\r/": r"ends with '\\r'",
    "run\u00a0": r"ends with '\\xa0'",
    "runs /a": "ends with ' '",
    " /data/run": "ends with ' '",
    "\ufeffrun": r"starts with '\\ufeff'",
    '"/data/run"': "in quotes",
    "'run'": "in quotes",
}
PATHS_IN_A_BUCKET = {
    "a\n": r"ends with '\\n'",
    "a/\r\n": r"ends with '\\n'",
    "a /b": "ends with ' '",
    "a\u200b": r"ends with '\\u200b'",
    'a"': "ends with the quote",
    "'a'": "in quotes",
    "s3://b/a": "one URL is joined to another",
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("given", FOLDERS, ids=ascii)
def test_a_folder_that_is_a_near_miss_is_refused_by_name(given):
    with pytest.raises(mc.InvalidArgument, match=f"^The root .*{FOLDERS[given]}") as caught:
        mc.Checkpointer(given)
    assert "hunter2" not in str(caught.value)
    with pytest.raises(mc.InvalidArgument, match=f"^local_dir .*{FOLDERS[given]}"):
        mc.Checkpointer("run", local_dir=given)
    assert os.listdir() == []


def test_a_url_that_is_a_near_miss_is_refused_by_name(s3):
    for path, cause in PATHS_IN_A_BUCKET.items():
        with pytest.raises(mc.InvalidArgument, match=cause):
            mc.Checkpointer(f"{s3.url}/{path}", storage_options=s3.options)
    with pytest.raises(mc.InvalidArgument, match=r"ends with.*could not be listed"):
        mc.load("s3://no-such-bucket/a\n", storage_options=s3.options)
    assert s3.keys() == []


@pytest.mark.parametrize("kind", ["folder", "url"])
def test_every_way_in_refuses_one(s3, monkeypatch, kind):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    root = os.path.abspath("s3://b/a") if kind == "folder" else f"{s3.url}/a\n"
    if kind == "folder":
        os.makedirs(f"{root}/logs")  # As a script does before it opens its Checkpointer.
    for call in (mc.load, mc.open_zarr, lambda root: mc.load_into(state_at(0), root)):
        with pytest.raises(mc.InvalidArgument, match="The root h"):
            call(root)
    Path("weights.pt").touch()
    commands = [[name, root] for name in ("ls", "status", "report", "verify", "gc", "flush", "doctor")]
    for command in [*commands, ["export", root, "out"], ["import", "weights.pt", root]]:
        outcome = attempt(*command)
        assert outcome.status == 2 and "The root h" in outcome.err, command
    assert "--local-dir holds 's3:/'" in attempt("ls", "run", "--local-dir", "./s3://b/a").err


@pytest.mark.parametrize(
    "name", ["gs:128", "12:30:00", "my-s3:1", "it's", 'run "a"', "a\tb", "$RUN", "./s3//run", "old /new"]
)
def test_other_odd_names_are_plain_text(name):
    os.mkdir("old ")
    assert canonical(name) == os.path.abspath(name)


@pytest.mark.parametrize("root", ["s3:bucket/run", "s3:bucket/new/run", "multirun/data=s3:/b/x/ckpt"])
def test_a_run_starts_under_a_mount_point_or_a_setting_that_is_named_after_a_bucket(root):
    os.mkdir("s3:bucket")
    with mc.Checkpointer(root) as ckpt:
        save_steps(ckpt, [1])
    assert_holds(mc.load(root), 1)
    with pytest.raises(mc.InvalidArgument, match="'s3:/' like a URL"):
        mc.Checkpointer(f"{root}/s3:/b/a")


def test_a_run_that_is_in_such_a_folder_goes_on():
    with mc.Checkpointer("run", local_dir="local") as ckpt:
        save_steps(ckpt, [1])
    os.makedirs("s3:/b")
    os.rename("run", "s3:/b/a")
    os.rename("local", "local\n")
    assert local_folder("local\n")
    with (
        pytest.warns(mc.CheckpointWarning, match="holds checkpoints already"),
        mc.Checkpointer(os.path.abspath("s3://b/a"), local_dir="local\n") as ckpt,
    ):
        restore_and_check(ckpt)
        save_steps(ckpt, [2])
        with pytest.raises(mc.InvalidArgument, match="like a URL"):
            mc.Checkpointer(os.path.abspath("s3://b/another"))
    with pytest.warns(mc.CheckpointWarning, match="'s3:/' like a URL"):
        assert_holds(mc.load("./s3:/b/a"), 2)


def test_a_run_that_is_at_such_a_url_goes_on(s3):
    with mc.Checkpointer("run") as ckpt:
        save_steps(ckpt, [1])
    for key in open_store("run").walk(""):
        s3.client.upload_file(f"run/{key}", s3.name, f"a /{key}")
    with (
        pytest.warns(mc.CheckpointWarning, match="holds checkpoints already.*ends with ' '"),
        mc.Checkpointer(f"{s3.url}/a ", storage_options=s3.options) as ckpt,
    ):
        restore_and_check(ckpt)
        save_steps(ckpt, [2]).wait("remote")
    assert "a /commits/e2-g0-s2/zarr.json" in set(s3.keys())
