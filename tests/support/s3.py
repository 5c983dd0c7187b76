"""S3 servers on loopback: moto and MinIO, as context managers and as the fixtures `s3` and `minio`."""

import os
import shutil
import sys
import threading
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

import pytest

from tests.support.servers import http_server

ACCESS_KEY = "dummy-access-key"
SECRET_KEY = "dummy-secret-key"
REGION = "us-east-1"

# Only the S3 application: moto's dispatcher for all services is slow to start and to route.
_MOTO = """
import logging, sys
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import run_simple
logging.getLogger("werkzeug").setLevel(logging.ERROR)
run_simple("127.0.0.1", int(sys.argv[1]), create_backend_app("s3"), threaded=True)
"""


@dataclass(frozen=True)
class Bucket:
    endpoint: str
    name: str

    @property
    def url(self):
        return f"s3://{self.name}"

    @property
    def options(self):
        """For `storage_options`."""
        return {
            "endpoint_url": self.endpoint,
            "key": ACCESS_KEY,
            "secret": SECRET_KEY,
            "client_kwargs": {"region_name": REGION},
        }

    @property
    def env(self):
        """Variables to add to the environment of a process that is given no options."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_SESSION_TOKEN": "",
            "AWS_DEFAULT_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @property
    def client(self):
        """A boto3 client, to look at the bucket without the engine."""
        return _client(self.endpoint)

    def keys(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return sorted(item["Key"] for page in pages for item in page.get("Contents", ()))

    def through(self, proxy):
        """The same bucket, reached through a `FaultyProxy`."""
        return replace(self, endpoint=proxy.endpoint)


def new_bucket(endpoint):
    bucket = Bucket(endpoint, f"bucket-{uuid.uuid4().hex[:12]}")
    bucket.client.create_bucket(Bucket=bucket.name)
    return bucket


def minio_binary():
    return shutil.which(os.environ.get("MINIO_BIN") or "minio")


@contextmanager
def moto_server():
    """Yields the endpoint URL."""
    with http_server(lambda port, _: [sys.executable, "-c", _MOTO, str(port)], {}, "/") as endpoint:
        yield endpoint


@contextmanager
def https_moto_server(folder):
    """In this process. Yields the endpoint URL, and the file of its self-signed certificate."""
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server, make_ssl_devcert

    files = make_ssl_devcert(f"{folder}/tls", cn="localhost")
    server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True, ssl_context=files)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"https://localhost:{server.server_port}", files[0]
    finally:
        server.shutdown()


@contextmanager
def minio_server(parent=None):
    """Yields the endpoint URL. The data lives in a temporary folder in `parent`."""
    env = {
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }

    def command(port, folder):
        places = ["--address", f"127.0.0.1:{port}", "--certs-dir", f"{folder}/certs", f"{folder}/data"]
        return [minio_binary(), "server", "--quiet", *places]

    with http_server(command, env, "/minio/health/cluster", parent) as endpoint:
        yield endpoint


@cache
def _client(endpoint):
    import boto3

    session = boto3.Session(ACCESS_KEY, SECRET_KEY, region_name=REGION)
    return session.client("s3", endpoint_url=endpoint)


@pytest.fixture(scope="session")
def moto_endpoint():
    with moto_server() as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def minio_endpoint():
    if minio_binary() is None:
        pytest.skip("no MinIO: install conda-forge's minio-server and put it on PATH or in MINIO_BIN")
    with minio_server() as endpoint:
        yield endpoint


@pytest.fixture
def s3(moto_endpoint, monkeypatch):
    """A fresh bucket on moto."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    return new_bucket(moto_endpoint)


@pytest.fixture
def minio(minio_endpoint, monkeypatch):
    """A fresh bucket on MinIO."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    return new_bucket(minio_endpoint)
