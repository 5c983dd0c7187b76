"""Storage settings that depend on a process's folder, and a broken botocore."""

import json
import os
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest

import mithril_ckpt as mc
from mithril_ckpt.errors import StorageError
from mithril_ckpt.storage.locations import open_store, portable_options
from tests.support.agents import agent_of, sidecar
from tests.support.proxy import FaultyProxy
from tests.support.runs import assert_holds, save_steps
from tests.support.s3 import https_moto_server, new_bucket
from tests.support.stores import read_range

KEYS = "aws_access_key_id=dummy-from-file\naws_secret_access_key=dummy\n"
ROLE = "arn:aws:iam::123456789012:role/dummy"
ISSUED = {"AccessKeyId": "dummy-from-file", "SecretAccessKey": "dummy", "Expiration": "2099-01-01T00:00:00Z"}
STS_REPLY = (
    "<Reply><AssumeRoleWithWebIdentityResult><Credentials><SessionToken>dummy</SessionToken>"
    + "".join(f"<{name}>{value}</{name}>" for name, value in ISSUED.items())
    + "</Credentials></AssumeRoleWithWebIdentityResult></Reply>"
)
# The trainer's variables, and the files in its folder.
WAYS = {
    "credentials file": ({"AWS_SHARED_CREDENTIALS_FILE": "file"}, f"[default]\n{KEYS}"),
    "config file": ({"AWS_CONFIG_FILE": "file", "AWS_PROFILE": "job"}, f"[profile job]\n{KEYS}"),
    "boto's file": ({"BOTO_CONFIG": "file"}, f"[Credentials]\n{KEYS}"),
    "EC2's file": ({"AWS_CREDENTIAL_FILE": "file"}, "AWSAccessKeyId=dummy-from-file\nAWSSecretKey=dummy"),
    "process": ({"AWS_CONFIG_FILE": "file"}, "[default]\ncredential_process=cat 'my keys.json'"),
    "web identity": ({"AWS_WEB_IDENTITY_TOKEN_FILE": "token", "AWS_ROLE_ARN": ROLE}, ""),
    "web identity of a profile": (
        {"AWS_CONFIG_FILE": "file"},
        f"[default]\nrole_arn={ROLE}\nweb_identity_token_file=token",
    ),
    "container": (
        {
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": "token",
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": "{proxy}/role",
        },
        "",
    ),
}


@pytest.fixture
def trainers_folder(tmp_path, monkeypatch):
    """The test itself goes on in another folder, with no credentials at all."""
    for name in [name for name in os.environ if name.startswith("AWS_") or name.endswith("_CA_BUNDLE")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "the trainer's $folder"
    folder.mkdir()
    return folder


def handed_over(folder, variables, url, options):
    with pytest.MonkeyPatch.context() as patch, chdir(folder):
        for name, value in variables.items():
            patch.setenv(name, value)
        return json.loads(json.dumps(portable_options(url, options)))


@pytest.mark.parametrize("way", WAYS)
def test_aws_files_are_found_from_another_folder(s3, trainers_folder, monkeypatch, way):
    variables, text = WAYS[way]
    (trainers_folder / "file").write_text(text)
    (trainers_folder / "token").write_text("dummy-token")
    (trainers_folder / "my keys.json").write_text(json.dumps(ISSUED | {"Version": 1}))
    with FaultyProxy(s3.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)  # For STS too.
        proxy.inject((200, STS_REPLY.encode()), None, method="POST")
        role = json.dumps(ISSUED | {"Token": "dummy"}).encode()
        proxy.inject((200, role), None, when=lambda seen: seen.headers.get("authorization") == "dummy-token")
        variables = {name: value.format(proxy=proxy.endpoint) for name, value in variables.items()}
        options = handed_over(trainers_folder, variables, s3.url, {})
        open_store(s3.url, options).put("a", b"")
        assert "Credential=dummy-from-file/" in proxy.requests[-1].headers["authorization"]


def test_an_agent_that_cannot_see_the_trainers_file_uses_its_own(s3, trainers_folder, monkeypatch):
    variables = {"AWS_SHARED_CREDENTIALS_FILE": "not-mounted-here"}
    options = handed_over(trainers_folder, variables, s3.url, {"endpoint_url": s3.endpoint})
    Path("own").write_text(f"[default]\n{KEYS}")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "own")
    open_store(s3.url, options).put("a", b"")
    assert s3.keys() == ["a"]


def test_certificates_are_found_from_another_folder(trainers_folder, monkeypatch):
    (trainers_folder / "config").write_text("[default]\nca_bundle=tls.crt")
    with https_moto_server(trainers_folder) as (endpoint, authority):
        with monkeypatch.context() as patch:
            patch.setenv("AWS_CA_BUNDLE", authority)
            bucket = new_bucket(endpoint)
        client_cert = {"client_cert": ["tls.crt", "tls.key"]}
        for variables, given in [
            ({"AWS_CA_BUNDLE": "tls.crt"}, {}),
            ({"REQUESTS_CA_BUNDLE": "tls.crt"}, {}),
            ({"AWS_CONFIG_FILE": "config"}, {}),
            ({}, {"client_kwargs": {"verify": "tls.crt"}, "config_kwargs": client_cert}),
        ]:
            store = open_store(
                bucket.url, handed_over(trainers_folder, variables, bucket.url, bucket.options | given)
            )
            store.put("a", b"x")
            assert read_range(store, "a", 0, memoryview(bytearray(1))) == b"x"
        with pytest.raises(StorageError, match="CERTIFICATE_VERIFY_FAILED"):
            open_store(bucket.url, bucket.options).put("a", b"x")


def test_the_files_of_other_plugins_are_handed_over_with_full_paths(trainers_folder):
    (trainers_folder / "key.json").write_text('{"type": "service_account"}')
    (trainers_folder / "federated.json").write_text('{"type": "external_account"}')
    (trainers_folder / "anon").touch()
    key, variable = str(trainers_folder / "key.json"), "GOOGLE_APPLICATION_CREDENTIALS"
    for variables, url, given, expected in [
        ({}, "gs://b", {"token": "key.json"}, {"token": key}),
        ({variable: "key.json"}, "gs://b", {}, {"token": key}),
        ({variable: "key.json"}, "gs://b", {"token": "anon"}, {"token": "anon"}),
        ({variable: "federated.json"}, "gs://b", {}, {}),
        ({}, "gs://b", {"token": "ya29.dummy"}, {"token": "ya29.dummy"}),
        (
            {},
            "sftp://h/a",
            {"key_filename": ["key.json"], "username": "anon"},
            {"key_filename": [key], "username": "anon"},
        ),
    ]:
        assert handed_over(trainers_folder, variables, url, given) == expected


def test_a_sidecar_in_another_folder_uses_the_trainers_files(s3, trainers_folder, monkeypatch):
    (trainers_folder / "creds.ini").write_text(f"[default]\n{KEYS}")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "creds.ini")
    with sidecar(s3.url) as process:
        assert agent_of().pid == process.pid
        with chdir(trainers_folder):
            ckpt = mc.Checkpointer(s3.url, storage_options={"endpoint_url": s3.endpoint})
        with ckpt:  # The trainer has moved as well, as it does under Hydra.
            save_steps(ckpt, [1]).wait("remote")
            assert agent_of().pid == process.pid
    assert_holds(mc.load(s3.url, storage_options=s3.options), 1)


WITH_ANOTHER_BOTOCORE = """
import sys
import mithril_ckpt as mc

with mc.Checkpointer("run", local_dir="local") as ckpt:
    ckpt.save(1, {"step": 1}).wait("remote")
print(mc.load("run"))
try:
    mc.load(sys.argv[1])
except mc.StorageError as error:
    print(error.transient, error)
"""


def test_a_broken_botocore_is_named_and_folders_do_not_need_it(s3, tmp_path):
    double = tmp_path / "double"
    double.mkdir()
    (double / "botocore.py").touch()  # So every import from it fails, in the trainer and in the agent.
    env = os.environ | s3.env | {"PYTHONPATH": os.pathsep.join([str(double), *sys.path])}
    command = [sys.executable, "-c", WITH_ANOTHER_BOTOCORE, s3.url]
    folder, bucket = subprocess.check_output(command, env=env, cwd=tmp_path, text=True).splitlines()
    assert folder == "{'step': 1}"
    assert bucket.startswith("False Cannot list") and "pip install --upgrade botocore" in bucket
