import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mithril_ckpt.errors import InvalidArgument
from mithril_ckpt.storage.locations import canonical, open_store, portable_options
from mithril_ckpt.tiers.root import Root, local_tier


@pytest.mark.parametrize("name", ["run", "my run [1]", "é中", "a#b?c=d", "50%", "a::b"])
def test_every_spelling_of_a_folder_names_the_same_run(tmp_path, monkeypatch, name):
    plain = tmp_path / name
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to(tmp_path)
    spellings = [plain, f"{plain}/", name, f"./x/../{name}", f"~/{name}", f"link/{name}", plain.as_uri()]
    spellings += [
        f"{start}{plain}" for start in ("file://", "FILE://", "file://localhost", "file:", "local://")
    ]
    assert {canonical(root) for root in spellings} == {str(plain)}
    assert not plain.exists()


def test_a_percent_sign_in_a_file_url_is_literal_if_that_folder_exists(tmp_path):
    assert canonical(f"file://{tmp_path}/a%20b/run") == f"{tmp_path}/a b/run"
    (tmp_path / "a%20b").mkdir()
    assert canonical(f"file://{tmp_path}/a%20b/run") == f"{tmp_path}/a%20b/run"


@pytest.mark.parametrize(
    ("root", "expected"),
    [
        ("s3://bucket/", "s3://bucket"),
        ("S3A://bucket//my run [1]/é/", "s3://bucket/my run [1]/é"),
        ("s3://bucket/a@b:c", "s3://bucket/a@b:c"),
        ("gcs://bucket/run/", "gs://bucket/run"),
        ("hdfs:///user/run", "hdfs:///user/run"),
        ("hdfs://host:8020/a@b", "hdfs://host:8020/a@b"),
        ("abfs://container@account/run", "abfs://container@account/run"),
    ],
)
def test_urls(root, expected):
    assert canonical(root) == canonical(expected) == expected


@pytest.mark.parametrize(
    ("root", "cause"),
    [
        ("", "empty"),
        (" ", "empty"),
        ("a\0", "NUL"),
        (None, "NoneType"),
        ("file://", "no usable path"),
        ("~no-such-user/run", "unknown user"),
        ("s3://", "must name a bucket"),
        ("s3://bucket/../x", "must name a bucket"),
        ("s3://127.0.0.1:9000/bucket", "endpoint_url"),
        (Path("s3://bucket/run"), "pathlib"),
        ("s4://bucket", "s4:// is unknown"),
        ("memory://run", "one process"),
        ("simplecache::s3://bucket", "chained"),
        ("https://127.0.0.1/bucket/run", "cannot be written"),
        ("s3://me:hunter2@bucket/run", "storage_options"),
        ("s3://me:hunter2/more@bucket/run", "storage_options"),
        ("az://container/run?sig=hunter2", "storage_options"),
    ],
)
def test_bad_roots(root, cause):
    with pytest.raises(InvalidArgument, match=cause) as caught:
        canonical(root)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "place"),
    [
        ({"session": object()}, "'session'"),
        ({"client_kwargs": {"secret": b"hunter2"}}, "'client_kwargs'.*'secret'"),
        ({"a": [float("nan")]}, r"'a'\]\[0"),
        ({"a": {1: 2}}, "'a'"),
        ({"config_kwargs": "fast"}, "'config_kwargs'"),
        ({"config_kwargs": {"s3": "path"}}, "'s3'"),
        ({"config_kwargs": {"read_timeout": "60"}}, "'read_timeout'"),
        ("key=hunter2", "must be a dict"),
    ],
)
def test_bad_options_are_named_but_not_quoted(options, place):
    for call in (open_store, portable_options):
        with pytest.raises(InvalidArgument, match=place) as caught:
            call("s3://bucket", options)
        assert "hunter2" not in str(caught.value)


def test_given_options_win_over_the_environment_as_a_whole_identity(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "env-key")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "env-token")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    given = {"key": "k", "secret": "s", "client_kwargs": {"endpoint_url": "http://127.0.0.1:2"}}
    options = portable_options("s3://bucket", given)
    assert options["key"] == "k" and not {"token", "endpoint_url"} & set(options)
    assert "key" not in portable_options("s3://bucket", {"profile": "job"})
    assert portable_options("/run") == {}


def test_portable_options_work_in_a_process_with_another_environment(s3, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    options = portable_options(s3.url)
    assert options["key"] == s3.options["key"]
    code = (
        "import json, sys; from mithril_ckpt.storage.locations import open_store;"
        "open_store(sys.argv[1], json.load(sys.stdin)).put('a', b'')"
    )
    elsewhere = {"AWS_ENDPOINT_URL_S3": f"{s3.endpoint}/wrong", "AWS_ACCESS_KEY_ID": "other"}
    command = [sys.executable, "-c", code, s3.url]
    subprocess.run(command, input=json.dumps(options).encode(), env=os.environ | elsewhere, check=True)
    assert s3.keys() == ["a"]


def test_opening_imports_nothing_heavy_and_touches_nothing(tmp_path):
    code = """
import sys
from mithril_ckpt.storage import locations, probe
locations.open_store(sys.argv[1])
assert not {"fsspec", "torch", "numpy"} & set(sys.modules)
locations.open_store("s3://bucket/run")
assert not {"s3fs", "botocore", "torch", "numpy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "run"], check=True)
    assert os.listdir(tmp_path) == []


def test_a_canonical_place_is_opened_without_a_call_on_it(tmp_path, monkeypatch):
    looked, lstat = [], os.lstat
    monkeypatch.setattr(os, "lstat", lambda path, **how: looked.append(path) or lstat(path, **how))
    place = str(tmp_path / "run")
    assert Root.at_canonical(place, {}).where == place
    assert local_tier(place, "s3://bucket/run", "a" * 32).where.startswith(f"{place}/{'a' * 32}-")
    assert looked == []
    assert Root.at(place).where == place and place in looked
